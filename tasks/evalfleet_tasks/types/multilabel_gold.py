"""Reads label sets in the forms in which files hold them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import InputError, format_suggestion
from evalfleet_tasks.protocols import GoldReader
from evalfleet_tasks.types.cell_values import parse_container, strip_zero_decimals
lazy from evalfleet_tasks.normalization import fold_text

type LabelSet = frozenset[str]

SEPARATORS = ("|", ";", ",")
_FLAGS = dict.fromkeys(["1", "true", "yes", "y", "x"], True)
_FLAGS |= dict.fromkeys(["0", "false", "no", "n", ""], False)


def read_label_sets(reader: GoldReader, task: Task) -> list[LabelSet]:
    """Return each row's labels, from one column of lists or from a 0/1 column for each label."""
    labels = _LabelResolver(reader, task)
    columns = reader.dataset.gold_columns
    rows = reader.get_rows(columns)
    if len(columns) > 1:
        return _read_columns(rows, reader, labels)
    lists = reader.parse_rows(lambda row: _split_cell(row[0], reader, labels), rows)
    if _are_indicator_vectors(lists, labels.names) and not reader.dataset.gold_is:
        return reader.parse_rows(lambda flags: _select_flagged(labels.names, flags), lists)
    resolve_values = cache(labels.resolve_values)
    # An object of flags that are all false says that no label applies; it is not an empty cell.
    return reader.parse_rows(
        lambda row: frozenset() if not row[1] and _is_object(row[0][0]) else resolve_values(row[1]),
        list(zip(rows, lists, strict=True)),
    )


def make_prediction_reader(reader: GoldReader, task: Task) -> Callable[[Any], LabelSet | None]:
    """Return a function that reads a cell in the gold column's notation, or else gives None."""
    labels = _LabelResolver(reader, task)

    def read_prediction(cell: Any) -> LabelSet | None:
        with suppress(ValueError):
            values = _split_cell(cell, reader, labels)
            if len(values) > 2 and _are_indicator_vectors([values], labels.names):
                return _select_flagged(labels.names, values)
            if values and not reader.dataset.extract:
                found = {labels.find_label_or_index(reader.clean_value(one)) for one in values}
                return None if None in found else frozenset(filter(None, found))
            return None if values else labels.resolve_values(values)
        return None

    return read_prediction


class _LabelResolver:
    def __init__(self, reader: GoldReader, task: Task) -> None:
        self.names = list(task.label_wordings)
        self._reader = reader
        self._labels_by_key = {fold_label(label): label for label in self.names}
        self._labels_by_key |= {label: label for label in self.names}
        gold_format = reader.dataset.gold_is
        if gold_format == "letter":
            raise InputError(f"{reader.file_name}: `gold_is: letter` is for choice tasks")
        if not gold_format:  # a number cannot be an index if it could also be a label
            gold_format = "text" if any(map(str.isdecimal, self.names)) else "index"
        self._first_index = {"index": 0, "number": 1}.get(gold_format)

    def find_label(self, value: str) -> str | None:
        keys = value, fold_label(value), strip_zero_decimals(value)
        return next((self._labels_by_key[key] for key in keys if key in self._labels_by_key), None)

    def resolve_values(self, values: Sequence[str]) -> LabelSet:
        """Return the labels that `values` name. No value is an error unless `empty_gold` is set."""
        cleaned_values = [self._reader.clean_value(value) for value in values or [""]]
        return frozenset(self._resolve_value(value) for value in cleaned_values if value)

    def find_label_or_index(self, value: str) -> str | None:
        index = self._parse_index(value)
        if (index is None or not self._reader.dataset.gold_is) and (
            label := self.find_label(value)
        ):
            return label
        return self.names[index] if index is not None and 0 <= index < len(self.names) else None

    def _parse_index(self, value: str) -> int | None:
        digits = strip_zero_decimals(value)
        if self._first_index is None or not digits.isdecimal():
            return None
        return int(digits) - self._first_index

    def _resolve_value(self, value: str) -> str:
        if label := self.find_label_or_index(value):
            return label
        location = f"{value!r:.80} in {self._reader.column_label}"
        if self._parse_index(value) is not None:
            raise ValueError(
                f"{location} is not the index of one of the task's {len(self.names)} labels; "
                "set `gold_is` (index counts from 0, number from 1)"
            )
        if separator := next((one for one in SEPARATORS if one in value), None):
            hint = f'if it is a list, set the dataset\'s `separator` to "{separator}"'
        else:
            hint = format_suggestion(value, self.names)
        raise ValueError(f"{location} is not one of the task's labels; {hint}")


def _split_cell(cell: Any, reader: GoldReader, labels: _LabelResolver) -> tuple[str, ...]:
    """Return the nonblank elements of a list, of separated text, or of an object of flags."""
    values = parse_container(cell)
    if isinstance(values, dict):
        flags = list(map(reader.format_value, values.values()))
        return tuple(sorted(_select_flagged(list(values), flags)))
    if not isinstance(values, list):
        text, separator = reader.format_value(cell).strip(), reader.dataset.separator
        if not separator and text.startswith("[") and text.endswith("]"):  # [billing, bug]
            text, separator = (text, None) if labels.find_label(text) else (text[1:-1], ",")
        is_one_label = not separator or separator not in text or labels.find_label(text)
        values = [text] if is_one_label else text.split(separator)
    return tuple(filter(None, (reader.format_value(value).strip() for value in values)))


def _is_object(cell: Any) -> bool:
    return isinstance(parse_container(cell), dict)


def _read_columns(
    rows: Sequence[tuple[Any, ...]], reader: GoldReader, labels: _LabelResolver
) -> list[LabelSet]:
    """Read a 0/1 column for each label, or columns that each hold a label or nothing."""
    columns = reader.dataset.gold_columns
    text_rows = [tuple(reader.format_value(cell).strip() for cell in row) for row in rows]
    names = [reader.dataset.map.get(column, column) for column in columns]
    column_labels = [
        labels.find_label(name) or labels.find_label(name.rpartition(".")[2]) for name in names
    ]
    values = {value for row in text_rows for value in row}
    if not any(column_labels) and any(_parse_flag(value) is None for value in values):
        return reader.parse_rows(lambda row: labels.resolve_values([*filter(None, row)]), text_rows)
    for name, label in zip(names, column_labels, strict=True):
        if label is None:
            raise InputError(
                f"{reader.file_name}: the gold column {name!r} is not named after one of the "
                f"task's labels, nor given one by `map`; {format_suggestion(name, labels.names)}"
            )
    flag_labels = [*filter(None, column_labels)]

    @cache
    def read_row(row: tuple[str, ...]) -> LabelSet:
        return _select_flagged(flag_labels, row) if any(row) else labels.resolve_values([])

    return reader.parse_rows(read_row, text_rows)


def _select_flagged(names: Sequence[str], flags: Sequence[str]) -> LabelSet:
    for name, flag in zip(names, flags, strict=True):
        if _parse_flag(flag) is None:
            raise ValueError(f"{flag!r:.80} for the label {name!r} is neither 0 nor 1")
    return frozenset(name for name, flag in zip(names, flags, strict=True) if _parse_flag(flag))


def _parse_flag(value: str) -> bool | None:
    return _FLAGS.get(strip_zero_decimals(value).lower())


def _are_indicator_vectors(lists: Sequence[Sequence[str]], labels: Sequence[str]) -> bool:
    """Return whether each list has a 0 or 1 for every label, rather than indexes."""
    return all(len(values) == len(labels) for values in lists) and all(
        _parse_flag(value) is not None for values in set(lists) for value in values
    )


def fold_label(label: str) -> str:
    return fold_text(label.replace("_", " "))
