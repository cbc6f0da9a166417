"""Reads a table's gold columns on behalf of the task type, which parses the values."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from string import ascii_uppercase as LETTERS
from typing import Any

import polars as pl

from evalfleet_scheduler.datasets.row_errors import RowErrors
from evalfleet_scheduler.datasets.table import (
    Table,
    Unlabelled,
    normalize_name,
    to_text,
    unwrap_singleton,
)
from evalfleet_schemas.config.dataset import Dataset
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import InputError
from evalfleet_schemas.user_patterns import find_first_match
from evalfleet_tasks.registry import get_task_type
from evalfleet_tasks.types.cell_values import parse_list, strip_zero_decimals

_UNLABELLED_CLASS = -1  # of a Hugging Face ClassLabel
_SKIP_HINT = "set `empty_gold: skip` to leave such rows out"


class TableGoldReader:
    """Implements `evalfleet_tasks.protocols.GoldReader`, without the rows that are skipped."""

    def __init__(self, table: Table, dataset: Dataset, task: Task) -> None:
        self.dataset = dataset
        self.file_name = table.name
        self.column_label = ", ".join(map(repr, dataset.gold_columns))
        self.has_decimal_commas = table.uses_decimal_commas
        self.errors = RowErrors(table)
        self._table = table
        self._task = task
        self._task_type = get_task_type(task)
        self._value_map = {normalize_name(raw): label for raw, label in dataset.map.items()}
        self._gold_values = {name: self._read_column(name) for name in dataset.gold_columns}

    @cached_property
    def row_indexes(self) -> Sequence[int]:
        """The indexes of the table's rows that `empty_gold` does not leave out."""
        rows = range(self._table.row_count)
        if not self.dataset.empty_gold or not self._gold_values:
            return rows
        if self.dataset.empty_gold == "skip":
            return [row for row in rows if not self._is_empty_row(row)]
        return [row for row in rows if not self._get_unlabelled_reason(row)]

    def read_gold_columns(self) -> dict[str, pl.Series]:
        """Return `gold`, and `options` or `references` if the task type has them."""
        if not self._gold_values:  # only judges score the dataset
            self.errors.raise_errors()
            golds = pl.Series([""] * self._table.row_count)
            return {"gold": golds, "references": golds.reshape((-1, 1)).arr.to_list()}
        if len(self._gold_values) > 1 and not self._task_type.allows_multiple_gold_columns:
            raise InputError(f"{self.file_name}: a {self._task.type} task has one gold column")
        if self.dataset.options and not self._task_type.has_options:
            raise InputError(f"{self.file_name}: `options` are for choice tasks")
        if not self.row_indexes:
            raise InputError(f"{self.file_name}: {self.column_label} is empty in every row")
        columns = self._task_type.parse_gold(self)
        if self.dataset.empty_gold == "keep" and not self._task_type.is_free_text:
            self.parse_rows(_check_gold_value, columns["gold"])
        if self.dataset.options:
            rows = list(zip(columns["gold"], columns["options"], strict=True))
            self.parse_rows(_check_gold_options, rows)
        return {name: pl.Series(values) for name, values in columns.items()}

    def parse_values[T](self, parse: Callable[[str], T]) -> list[T]:
        parsed: dict[str, T] = {}
        error_messages: dict[str, str] = {}

        def parse_cached(value: Any) -> T:
            if type(value) is not str:
                value = "" if _is_empty(value) else unwrap_singleton(value)
            if value in error_messages:
                raise ValueError(error_messages[value])
            if value not in parsed:
                try:
                    parsed[value] = parse(self.clean_value(value))
                except ValueError as error:
                    error_messages[value] = str(error)
                    raise
            return parsed[value]

        return self.parse_rows(parse_cached, self._get_values(self.dataset.gold_columns[0]))

    def parse_rows[R, T](self, parse: Callable[[R], T], rows: Sequence[R]) -> list[T]:
        results = []
        for row_index, row in zip(self.row_indexes, rows, strict=True):
            try:
                if self._table.suggested_gold and self._get_unlabelled_reason(row_index):
                    raise ValueError  # also for a task type that accepts empty values
                results.append(parse(row))
            except ValueError as error:
                self.errors.add_error(row_index, self._describe_error(row_index, error))
        self.errors.raise_errors()
        return results

    def get_rows(self, columns: Sequence[str]) -> list[tuple[Any, ...]]:
        return list(zip(*map(self._get_values, columns), strict=True))

    def get_inputs(self) -> list[str]:
        return [to_text(value) for value in self._get_values(self.dataset.input)]

    def clean_value(self, value: str) -> str:
        if value.strip() and self.dataset.extract:
            match = find_first_match(self.dataset.extract, value)
            if not match or not (match[match.lastindex or 0] or "").strip():
                raise ValueError(f"`extract` finds nothing in {value[-80:]!r}")
            value = match[match.lastindex or 0]
        value = value.strip()
        if not value and self.dataset.empty_gold != "keep" and "" not in self._value_map:
            raise ValueError(
                f"{self.column_label} is empty; fill it in, {_SKIP_HINT}, "
                "or set `empty_gold: keep` if no answer is the correct one"
            )
        if not self._value_map:
            return value
        mapped = self._value_map.get(normalize_name(value)) or self._value_map.get(
            strip_zero_decimals(value)
        )
        return mapped or value

    def format_value(self, value: Any) -> str:
        return to_text(value)

    def _get_values(self, name: str) -> Sequence[Any]:
        values = self._gold_values.get(name) or self._table.get_values(name)
        if len(self.row_indexes) == len(values):
            return values
        return [values[row] for row in self.row_indexes]

    def _is_empty_row(self, row: int) -> bool:
        values = [column[row] for column in self._gold_values.values()]
        if self._task_type.is_json and not self._task.labels:  # an empty array is a JSON value
            return not any(to_text(value).strip() for value in values)
        return all(map(_is_empty, values))

    def _get_unlabelled_reason(self, row: int) -> str | None:
        values = (column[row] for column in self._gold_values.values())
        return next((value.reason for value in values if isinstance(value, Unlabelled)), None)

    def _describe_error(self, row: int, error: ValueError) -> str:
        if reason := self._get_unlabelled_reason(row):
            return f"{self.column_label} is empty, because {reason}; {_SKIP_HINT}"
        if self.dataset.empty_gold == "keep" and self._is_empty_row(row):
            return (
                f"{self.column_label} is empty, and this {self._task.type} task has no empty "
                f"answer for `empty_gold: keep`; {_SKIP_HINT}"
            )
        return str(error)

    def _read_column(self, name: str) -> Sequence[Any]:
        """Return a gold column, with class indexes, list cells and NaN converted."""
        values = self._table.get_values(name)
        if float in set(map(type, values)):
            values = [None if _is_nan(value) else value for value in values]
        if placeholders := {raw for raw, label in self.dataset.map.items() if not label.strip()}:
            values = [None if to_text(value).strip() in placeholders else value for value in values]
        if class_names := self._table.get_class_names(name):
            replacements = self._get_class_replacements(class_names)
            values = [_replace_class_indexes(value, replacements) for value in values]
        if self._task_type.is_free_text:
            values = _split_references(values, self.dataset.separator)
        return values

    def _get_class_replacements(self, class_names: list[str]) -> dict[int, str | None]:
        """Map class indexes to their names, if the labels and `map` use these more than indexes."""
        valid_names = {*map(normalize_name, self._task.label_wordings), *self._value_map}
        name_count = sum(normalize_name(name) in valid_names for name in class_names)
        index_count = sum(str(index) in valid_names for index in range(len(class_names)))
        replacements: dict[int, str | None] = {}
        if name_count > index_count:
            replacements |= enumerate(class_names)
        if str(_UNLABELLED_CLASS) not in self._value_map:
            replacements[_UNLABELLED_CLASS] = None
        return replacements


def _check_gold_value(gold: str) -> None:
    if not gold:
        raise ValueError("the gold value is empty")


def _check_gold_options(row: tuple[str, list[str]]) -> None:
    gold, options = row
    for letter in re.findall("[A-Z]", gold):
        if not options[LETTERS.index(letter)]:
            raise ValueError(f"the gold option {letter} is empty; fill it in, or delete the row")


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _is_empty(value: Any) -> bool:
    """Return whether `value` is null, blank, or a list of such values, also written as text."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "['']", '[""]')
    if isinstance(value, list):
        return not any(to_text(element).strip() for element in value)
    return value is None


def _replace_class_indexes(value: Any, replacements: dict[int, str | None]) -> Any:
    if isinstance(value, list):
        elements = (_replace_class_indexes(element, replacements) for element in value)
        return [element for element in elements if element is not None]
    return replacements.get(value, value) if type(value) is int else value


def _split_references(values: Sequence[Any], separator: str | None) -> list[Any]:
    """Split each text at `separator`, and decide for the whole column whether it has list cells.

    Unless some cell is a list of strings, `[1, 2]` is one reference, and not two alternatives.
    """
    has_list_cells = any(map(_is_list_of_strings, values))

    def split_value(value: Any) -> Any:
        if type(value) is not str:
            return value
        may_be_list = value.lstrip().startswith(("[", "array("))
        if may_be_list and has_list_cells:
            return value
        if separator:
            return value.split(separator)
        return [value] if may_be_list else value

    return list(map(split_value, values))


def _is_list_of_strings(value: Any) -> bool:
    with suppress(ValueError):
        return any(isinstance(element, str) for element in parse_list(value) or ())
    return True  # an ambiguous list, which the task type reports with its row
