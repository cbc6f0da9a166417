"""The values of the template variables, for a task and for each item."""

from collections.abc import Callable, Sequence
from functools import cache
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from evalfleet_scheduler.datasets.items import Items
from evalfleet_scheduler.datasets.table import Table, to_text
from evalfleet_scheduler.prompts.template import (
    GOLD_FIELD,
    INPUT_FIELD,
    OPTIONS_FIELD,
    STEP_FIELD_PREFIX,
    FieldGetter,
    TemplateError,
)
from evalfleet_schemas.config.task import Task


class ChoiceOption(NamedTuple):
    letter: str
    text: str

    def __str__(self) -> str:
        return f"{self.letter}. {self.text}"


class ChoiceOptions(list[ChoiceOption]):
    def __str__(self) -> str:
        return "\n".join(map(str, self))


def build_task_variables(task: Task) -> dict[str, Any]:
    """Return the variables that are the same for every item."""
    wordings = {label: texts[0] for label, texts in task.label_wordings.items()}
    return {
        "labels": list(wordings),
        "wordings": wordings,
        "descriptions": dict.fromkeys(wordings, "") | task.descriptions,
        "schema": to_text(task.json_schema),
    }


def make_field_getters(items: Items, hidden_columns: Sequence[str]) -> Callable[[int], FieldGetter]:
    """Return a function from an item's index to its FieldGetter.

    Reading one of `hidden_columns` raises TemplateError. A hidden nested field is removed from the
    values that contain it.
    """

    @cache
    def get_column_reader(name: str) -> Callable[[int], Any]:
        if name == INPUT_FIELD:
            return items.column_lists["input"].__getitem__
        if name == OPTIONS_FIELD:
            option_lists = items.column_lists.get("options")
            return lambda index: ChoiceOptions(
                map(
                    ChoiceOption, LETTERS, option_lists[index] if option_lists else (), strict=False
                )
            )
        if name == GOLD_FIELD:
            return lambda index: "\n".join(items.get_references(index))
        if name.startswith(STEP_FIELD_PREFIX):
            raise TemplateError("steps do not run on examples; show them in a loop over `examples`")
        hidden_paths = _find_hidden_paths(items.table, name, hidden_columns)
        values = items.table.get_values(name)
        rows = items.column_lists["row"]
        return lambda index: _remove_paths(values[rows[index]], hidden_paths)

    return lambda index: lambda name: get_column_reader(name)(index)


def _find_hidden_paths(table: Table, name: str, hidden_columns: Sequence[str]) -> list[list[str]]:
    """Return the hidden key paths inside the column `name`. Raises if `name` itself is hidden."""
    column, keys = table.resolve_column(name)
    hidden_paths = []
    for hidden_column, hidden_keys in map(table.resolve_column, hidden_columns):
        if hidden_column != column:
            continue
        if keys[: len(hidden_keys)] == hidden_keys:
            raise TemplateError(f"it reads {name!r}, the gold column, and so gives the answer away")
        if hidden_keys[: len(keys)] == keys:
            hidden_paths.append(hidden_keys[len(keys) :])
    return hidden_paths


def _remove_paths(value: Any, paths: list[list[str]]) -> Any:
    """Return `value` without the nested fields at `paths`. None becomes an empty string."""
    if not paths or not isinstance(value, dict | list):
        return "" if value is None else value
    if isinstance(value, dict):
        children = value
        inherited_paths = []
    else:
        children = {str(index): element for index, element in enumerate(value)}
        # A path that does not start with an index applies to every element.
        inherited_paths = [path for path in paths if not path[0].isdecimal()]
    remaining = {
        key: _remove_paths(child, inherited_paths + [path[1:] for path in paths if path[0] == key])
        for key, child in children.items()
        if [key] not in paths
    }
    return remaining if isinstance(value, dict) else list(remaining.values())
