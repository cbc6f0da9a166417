"""Sandboxed Jinja, with a fast path for templates that only insert the item's text."""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jinja2
from jinja2 import meta, nodes

from evalfleet_scheduler.prompts.render_budget import TemplateError as TemplateError
from evalfleet_scheduler.prompts.sandbox import Sandbox
from evalfleet_schemas.errors import ExperimentError, format_suggestion

_ITEM_VARIABLES = ("input", "row", "options", "steps", "gold")
TEMPLATE_VARIABLES = (*_ITEM_VARIABLES, "examples", "labels", "wordings", "descriptions", "schema")
# Reserved names that a FieldGetter accepts besides column names.
INPUT_FIELD = "\0input"
OPTIONS_FIELD = "\0options"
GOLD_FIELD = "\0gold"
STEP_FIELD_PREFIX = "\0steps."  # followed by the step's name
# The input of the step `reply` under `examples: errors`. No step can have this name.
EXAMPLES_INPUT = "_examples"

type FieldGetter = Callable[[str], Any]  # returns one item's value of a column or reserved field
_INSERTABLE_VARIABLES = (nodes.Name("input", "load"), nodes.Name("options", "load"))
_PLACEHOLDER_PREFIX = secrets.token_hex(16)
_MAX_REPEATED_INSERTS = 16
_sandbox = Sandbox()


class RowProxy:
    """Exposes only an item's columns. With a dict, `row.items` would resolve to a method."""

    def __init__(self, get_field: FieldGetter) -> None:
        self.__get_field = get_field

    def __getitem__(self, name: str) -> Any:
        return self.__get_field(str(name))

    def __iter__(self) -> Iterator[str]:
        raise TemplateError("name a column, as in row.title")

    def __str__(self) -> str:
        raise TemplateError("name a column, as in row.title")

    __repr__ = __str__


class Template:
    """A compiled template, and the variables, columns and steps that it reads."""

    def __init__(self, source: str) -> None:
        try:
            tree = _sandbox.parse(source)
            self.variables = meta.find_undeclared_variables(tree)
            self._is_insertion_only = _is_insertion_only(tree)
            self._field_names = set(filter(None, map(_get_field_name, tree.find_all(nodes.Expr))))
            step_fields = {name for name in self._field_names if name.startswith(STEP_FIELD_PREFIX)}
            self.columns = self._field_names - step_fields
            self.steps = {name.removeprefix(STEP_FIELD_PREFIX) for name in step_fields}
            self.inspects_steps = _inspects_steps(tree)
            self.reads_example_rows = any(
                node.attr == "row" for node in tree.find_all(nodes.Getattr)
            )
            self._template = _sandbox.compile_limited(source)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"line {error.lineno} of the template: {error.message}") from None
        except RecursionError, SyntaxError:
            raise TemplateError("the template is nested too deeply") from None
        if unknown_names := self.variables - set(TEMPLATE_VARIABLES):
            name = min(unknown_names)
            hint = f"{format_suggestion(name, TEMPLATE_VARIABLES)} (a column is row.{name})"
            raise TemplateError(f"there is no variable {name!r}; {hint}")

    @property
    def can_fail_per_item(self) -> bool:
        return not self._is_insertion_only

    def render(self, context: Mapping[str, Any], get_field: FieldGetter) -> str:
        try:
            item_variables = {
                "input": get_field(INPUT_FIELD),
                "options": get_field(OPTIONS_FIELD),
                "row": RowProxy(get_field),
            }
            if "steps" in self.variables:
                item_variables["steps"] = RowProxy(lambda name: get_field(STEP_FIELD_PREFIX + name))
            if "gold" in self.variables:
                item_variables["gold"] = get_field(GOLD_FIELD)
            return _sandbox.render_limited(self._template, {**context, **item_variables})
        except ExperimentError:  # raised by a step that the template reads
            raise
        except Exception as error:  # a template's operations can raise any exception
            raise TemplateError(str(error) or type(error).__name__) from None

    def bind_context(self, context: Mapping[str, Any]) -> Callable[[FieldGetter], str]:
        """Return a function that renders an item with the variables in `context`.

        A template that only inserts fields is rendered once, with placeholders, so that rendering
        an item is a string concatenation.
        """
        render_with_jinja = partial(self.render, context)
        if not self._is_insertion_only:
            return render_with_jinja
        names = [INPUT_FIELD, OPTIONS_FIELD, *self._field_names]
        text = self.render(context, lambda name: f"{_PLACEHOLDER_PREFIX}{names.index(name)};")
        leading_text, *segments = re.split(rf"{_PLACEHOLDER_PREFIX}(\d+);", text)
        inserted_names = [names[int(index)] for index in segments[::2]]
        if len(inserted_names) - len(set(inserted_names)) > _MAX_REPEATED_INSERTS:
            return render_with_jinja  # which limits the output's size
        insertions = list(zip(inserted_names, segments[1::2], strict=True))
        return lambda get_field: (
            leading_text
            + "".join([f"{get_field(name)}{following_text}" for name, following_text in insertions])
        )


def _inspects_steps(tree: nodes.Template) -> bool:
    """Return whether `steps` is used in any other way than a plain `{{ steps.NAME }}`."""
    read_count = sum(node.name == "steps" for node in tree.find_all(nodes.Name))
    insertion_count = sum(
        (_get_field_name(node) or "").startswith(STEP_FIELD_PREFIX)
        for output in tree.find_all(nodes.Output)
        for node in output.nodes
    )
    return read_count > insertion_count


def _get_field_name(node: nodes.Node) -> str | None:
    """Return the field that `node` reads if it is `row.NAME` or `steps.NAME`, else None."""
    match node:
        case (
            nodes.Getattr(node=nodes.Name(name="row" | "steps" as variable), attr=name)
            | nodes.Getitem(
                node=nodes.Name(name="row" | "steps" as variable), arg=nodes.Const(value=str(name))
            )
        ):
            return name if variable == "row" else STEP_FIELD_PREFIX + name
    return None


def _is_insertion_only(node: nodes.Node) -> bool:
    """Return whether item values are only inserted in the output, and never used in logic."""
    if isinstance(node, nodes.Output):
        return all(
            child in _INSERTABLE_VARIABLES
            or _get_field_name(child)
            or not _reads_item_variable(child)
            for child in node.nodes
        )
    if isinstance(node, nodes.Template | nodes.If) or (
        isinstance(node, nodes.For) and not node.recursive
    ):
        return all(_is_insertion_only(child) for child in node.iter_child_nodes())
    return not _reads_item_variable(node)


def _reads_item_variable(node: nodes.Node) -> bool:
    names = [node] if isinstance(node, nodes.Name) else node.find_all(nodes.Name)
    return any(name.name in _ITEM_VARIABLES for name in names)
