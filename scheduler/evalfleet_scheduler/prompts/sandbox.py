"""A Jinja sandbox that also bounds time and memory, without changing the rendered text.

Every operation that creates a value is checked against the current RenderBudget, so operands
need no check. Loops and calls check the deadline.
"""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Macro, markup_join, str_join
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from evalfleet_scheduler.prompts.render_budget import (
    MAX_VALUE_SIZE,
    RenderBudget,
    TemplateError,
    check_integer_bits,
    check_value_size,
    current_budget,
)
from evalfleet_scheduler.prompts.size_estimates import (
    FILTER_ESTIMATORS,
    METHOD_ESTIMATORS,
    estimate_printf,
)

_SEQUENCES = (str, bytes, list, tuple)
_DICT_ATTRIBUTES = frozenset(dir(dict))
_NON_ALLOCATING_FILTERS = {"attr", "count", "d", "default", "first", "last", "length"}
# Python loops whose time can grow faster than their input.
_SLOW_FILTERS = {"groupby", "pprint", "sort", "striptags", "title", "urlize", "wordwrap"}
_SLOW_FILTER_INPUT_SIZE = 100_000
_BUFFERING_NODES = (nodes.Macro, nodes.CallBlock, nodes.AssignBlock, nodes.FilterBlock)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
        # A nondeterministic prompt would miss the cache in every run.
        del self.filters["random"], self.globals["lipsum"]
        self.globals["namespace"] = _OpaqueNamespace
        self.concat = _join_output  # type: ignore[method-assign]
        for name in self.filters.keys() - _NON_ALLOCATING_FILTERS:
            self.filters[name] = _limit_filter(name, self.filters[name])
        for check in (_check_deadline, _check_literal, _charge_slice, _charge_value, _concatenate):
            self.filters[check.__name__] = check

    def compile_limited(self, source: str) -> jinja2.Template:
        tree = self.parse(source)
        has_buffers = any(map(_buffers_output, tree.find_all(nodes.Stmt)))
        tree = _CheckInserter(has_buffers).visit(tree)
        return self.from_string(tree.set_environment(self))

    def render_limited(self, template: jinja2.Template, variables: Mapping[str, Any]) -> str:
        context = template.new_context({**self.globals, **variables}, shared=True)
        token = current_budget.set(RenderBudget())
        try:
            return _join_output(template.root_render_func(context))
        except RecursionError:
            raise TemplateError("the template exceeded the recursion limit") from None
        finally:
            current_budget.reset(token)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja reaches a key only after raising AttributeError, which costs more than the checks.
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        budget = current_budget.get()
        size = _estimate_binop(budget, operator, left, right)
        budget.charge_copy(size)
        result = self.binop_table[operator](left, right)
        if operator == "%":
            return _charge_value(result)
        if isinstance(result, list | tuple):
            budget.cache_size(result, size)
        return result

    def call(self, context: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        receiver = getattr(function, "__self__", None)
        if isinstance(receiver, str | bytes | int) and function.__name__ in METHOD_ESTIMATORS:
            if function.__name__ == "join":
                arguments = tuple(map(list, arguments))
            public_keywords = {key: value for key, value in keywords.items() if key[0] != "_"}
            _check_estimate(
                METHOD_ESTIMATORS[function.__name__], (receiver, *arguments), public_keywords
            )
        elif isinstance(function, Macro) and (function.catch_varargs or function.catch_kwargs):
            _check_literal((arguments, keywords))
        return _charge_value(super().call(context, function, *arguments, **keywords))

    def call_test(self, *arguments: Any, **keywords: Any) -> Any:
        _check_deadline()
        return super().call_test(*arguments, **keywords)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        format_string = super().wrap_str_format(value)
        if format_string is None:
            return None

        @wraps(format_string)
        def format_limited(*arguments: Any, **keywords: Any) -> str:
            formatter = _MeasuringFormatter(self)
            if value.__name__ == "format":
                formatter.vformat(value.__self__, arguments, keywords)
            elif arguments:
                formatter.vformat(value.__self__, (), arguments[0])
            return format_string(*arguments, **keywords)

        return format_limited


class _OpaqueNamespace(Namespace):
    """A namespace is mutable, so the size of its text could not be checked on creation."""

    def __repr__(self) -> str:
        raise TemplateError("a namespace cannot be printed; name one of its attributes")


class _MeasuringFormatter(SandboxedFormatter):
    _size = 0

    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, str | int | float):  # a date's format_spec has no width
            check_value_size(max(map(int, re.findall(r"\d+", format_spec)), default=0))
        text = format(value, format_spec)
        self._size += len(text)
        check_value_size(self._size)
        return text


class _CheckInserter(NodeTransformer):
    """Adds checks, as filter calls, to the operations for which the sandbox has no hook."""

    def __init__(self, has_buffers: bool) -> None:
        self._has_buffers = has_buffers

    def visit(self, node: nodes.Node, *arguments: Any, **keywords: Any) -> Any:
        node = self.generic_visit(node)
        match node:
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_apply_filter(_check_deadline)))
                if node.test:
                    node.test = nodes.And(_apply_filter(_check_deadline), node.test)
            case nodes.Concat():
                return _apply_filter(_concatenate, nodes.List(node.nodes))
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") if not _is_constant(node):
                return _apply_filter(_check_literal, node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _apply_filter(_charge_slice, node)
            case nodes.Output() if self._has_buffers:
                node.nodes = [
                    child if _is_constant(child) else _apply_filter(_charge_value, child)
                    for child in node.nodes
                ]
        return node


def _buffers_output(node: nodes.Node) -> bool:
    return isinstance(node, _BUFFERING_NODES) or (isinstance(node, nodes.For) and node.recursive)


def _is_constant(node: nodes.Node) -> bool:
    is_literal = isinstance(node, nodes.Literal | nodes.Pair)
    return is_literal and all(map(_is_constant, node.iter_child_nodes()))


def _apply_filter(function: Callable[..., Any], operand: nodes.Node | None = None) -> nodes.Filter:
    return nodes.Filter(operand or nodes.Const(None), function.__name__, [], [], None, None)


def _check_deadline(*_: Any) -> bool:
    current_budget.get().check_deadline()
    return True


def _check_literal(value: Any) -> Any:
    check_value_size(current_budget.get().measure_size(value))
    return value


def _charge_slice(value: Any) -> Any:
    if isinstance(value, _SEQUENCES):
        current_budget.get().charge_copy(len(value))
    return value


def _charge_value(value: Any) -> Any:
    budget = current_budget.get()
    budget.charge_size(len(value) if type(value) is str else budget.measure_size(value))
    return value


@jinja2.pass_eval_context
def _concatenate(evaluation: nodes.EvalContext, operands: list[Any]) -> str:
    budget = current_budget.get()
    budget.charge_copy(sum(map(budget.measure_size, operands)))
    return markup_join(operands) if evaluation.autoescape else str_join(operands)


def _join_output(chunks: Iterable[str]) -> str:
    collected = []
    length = 0
    for chunk in chunks:
        collected.append(chunk)
        length += len(chunk)
        if length > MAX_VALUE_SIZE:
            raise TemplateError(f"the prompt is over the limit of {MAX_VALUE_SIZE:,} characters")
    return "".join(collected)


def _estimate_binop(budget: RenderBudget, operator: str, left: Any, right: Any) -> int:
    if isinstance(left, int) and isinstance(right, int):
        if operator == "*":
            check_integer_bits(left.bit_length() + right.bit_length())
        elif operator == "**":
            check_integer_bits(left.bit_length() * right)
        return 0
    if operator == "+":
        return budget.measure_size(left) + budget.measure_size(right)
    if operator == "%" and isinstance(left, str | bytes):
        return estimate_printf(left, right)
    if operator == "*":
        count, sequence = (left, right) if isinstance(left, int) else (right, left)
        if isinstance(count, int):
            return max(count, 0) * budget.measure_size(sequence)
    return 0


def _check_estimate(
    estimate: Callable[..., int], arguments: Iterable[Any], keywords: Mapping[str, Any]
) -> None:
    try:
        check_value_size(estimate(*arguments, **keywords))
    except TypeError, AttributeError:  # invalid arguments, which the operation itself reports
        return


def _limit_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    estimate = FILTER_ESTIMATORS.get(name)
    value_index = 1 if hasattr(function, "jinja_pass_arg") else 0

    @wraps(function)
    def apply_and_charge(*arguments: Any, **keywords: Any) -> Any:
        current_budget.get()  # raises during compilation, before the filter runs
        return _charge_value(function(*arguments, **keywords))

    @wraps(function)
    def apply_limited(*original_arguments: Any, **keywords: Any) -> Any:
        budget = current_budget.get()
        arguments = list(original_arguments)
        if name == "join":
            arguments[value_index] = list(arguments[value_index])
        elif name == "sum":  # a sum of lists copies all previous ones for each
            arguments[value_index] = map(_charge_value, arguments[value_index])
        if estimate:
            _check_estimate(estimate, arguments[value_index:], keywords)
        if name in _SLOW_FILTERS and budget.measure_size(arguments) > _SLOW_FILTER_INPUT_SIZE:
            with _check_deadline_on_calls():
                return _charge_value(function(*arguments, **keywords))
        return _charge_value(function(*arguments, **keywords))

    needs_precheck = estimate or name == "sum" or name in _SLOW_FILTERS
    return apply_limited if needs_precheck else apply_and_charge


@contextmanager
def _check_deadline_on_calls() -> Iterator[None]:
    """Check the deadline inside library code, through this thread's profiling hook."""
    previous = sys.getprofile()
    sys.setprofile(_check_deadline)
    try:
        yield
    finally:
        sys.setprofile(previous)
