"""`Table`: unconverted column values with the file location of each row, and its size limits."""

import json
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Any, NamedTuple, Self

from evalfleet_schemas.errors import InputError, format_suggestion
from evalfleet_tasks.types.cell_values import parse_container

MAX_ROWS = 2_000_000
MAX_VALUES = 50_000_000  # rows × columns, with empty cells and the elements of nested values

type NumberedRow = tuple[int, list[str]]  # the line or row number, and the values


class RowSource(NamedTuple):
    """A file that contributes consecutive rows to a table."""

    name: str
    row_numbers: Sequence[int]  # the line, row or record number of each row in the file
    location_separator: str = ":"  # between the name and a number; the default is for lines

    def format_location(self, row_number: int) -> str:
        return f"{self.name}{self.location_separator}{row_number}"


class Unlabelled(str):
    """An empty value that cannot mean "no answer", such as that of a task nobody annotated."""

    reason: str

    def __new__(cls, reason: str) -> Self:
        value = super().__new__(cls)
        value.reason = reason
        return value


@dataclass
class Table:
    """Columns of equal length. Creating a table with no rows, or too many, raises InputError."""

    columns: dict[str, Sequence[Any]]
    row_sources: list[RowSource]
    uses_decimal_commas: bool = False  # the delimiter is `;`, as in locales that write 1,5
    # The records' own columns, if `columns` were derived from them. They can still be selected.
    source_columns: dict[str, Sequence[Any]] = field(default_factory=dict)
    index_column: str | None = None  # pandas' index, or the keys of records by id
    class_names: dict[str, list[str]] = field(default_factory=dict)  # of ClassLabel columns
    suggested_gold: list[str] = field(default_factory=list)  # the columns that are annotations
    column_notes: dict[str, str] = field(default_factory=dict)  # shown if it is the gold column
    _values_by_name: dict[str, Sequence[Any]] = field(default_factory=dict)  # get_values' cache

    def __post_init__(self) -> None:
        row_counts = (len(row_source.row_numbers) for row_source in self.row_sources)
        self._source_end_indexes = list(accumulate(row_counts))
        if not self.row_count:
            raise InputError(f"{self.name}: it has no rows")
        check_row_count(self.row_count, self.name)

    @property
    def name(self) -> str:
        suffix = f" and {len(self.row_sources) - 1} more" if len(self.row_sources) > 1 else ""
        return self.row_sources[0].name + suffix

    @property
    def row_count(self) -> int:
        return self._source_end_indexes[-1]

    def get_row_location(self, row_index: int) -> str:
        """Return a row's location for error messages, such as `test.csv:12`."""
        source_index = bisect_right(self._source_end_indexes, row_index)
        row_source = self.row_sources[source_index]
        negative_index = row_index - self._source_end_indexes[source_index]
        return row_source.format_location(row_source.row_numbers[negative_index])

    def copy_row(self, row_index: int) -> dict[str, Any]:
        """Return a row's values by column name. Changing them does not affect the table."""
        return deepcopy({name: values[row_index] for name, values in self.columns.items()})

    def resolve_column(self, name: str) -> tuple[str, list[str]]:
        """Split a path such as `answers.text` into an existing column and the keys inside it.

        The longest column name matches first. Raises InputError if none does.
        """
        names = self.source_columns | self.columns
        segments = split_column_path(name)
        candidates: list[tuple[str, list[str]]] = [(name, [])]
        for length in range(len(segments) - 1, 0, -1):
            candidates.append((".".join(segments[:length]), segments[length:]))
        for column, keys in candidates:
            if column in names:
                return column, keys
            normalized = normalize_name(column)
            matches = [other for other in names if normalize_name(other) == normalized]
            if len(matches) == 1:
                return matches[0], keys
        raise InputError(
            f"{self.name}: no column {name!r}; {format_suggestion(name, self.columns)}"
            " (a file with no header needs `columns`)"
        )

    def get_values(self, name: str) -> Sequence[Any]:
        """Return the values of a column, or of a path into its nested values."""
        if name not in self._values_by_name:
            column, keys = self.resolve_column(name)
            values = (self.source_columns | self.columns)[column]
            if keys:
                values = self._parse_containers(values)
            for key in keys:
                values = [get_nested_value(value, key) for value in values]
                if all(value is None for value in values):
                    raise InputError(f"{self.name}: no row has the key {key!r} of {name!r}")
            self._values_by_name[name] = values
        return self._values_by_name[name]

    def get_texts(self, name: str) -> list[str]:
        return [value if type(value) is str else to_text(value) for value in self.get_values(name)]

    def get_class_names(self, name: str) -> list[str] | None:
        """Return the names of the class indexes in a column, or at a path into its values."""
        column, keys = self.resolve_column(name)
        path = [column, *(key for key in keys if not key.isdecimal())]
        return self.class_names.get(".".join(path))

    def add_derived_column(self, name: str, values: Sequence[Any]) -> None:
        """Add a column that is not part of the records, and so does not affect their order."""
        self.source_columns = self.source_columns or self.columns
        self.columns = self.columns | {name: values}

    def parse_nested_column(self, name: str) -> None:
        """If `name` is a path, replace its column's text with the lists or mappings written in it.

        A prompt that shows the column can then omit the gold value inside it.
        """
        column, keys = self.resolve_column(name)
        if keys and column in self.columns:
            self.columns[column] = self._parse_containers(self.columns[column])

    def _parse_containers(self, values: Sequence[Any]) -> list[Any]:
        parsed = []
        for row, value in enumerate(values):
            try:
                parsed.append(parse_container(value))
            except ValueError as error:
                raise InputError(f"{self.get_row_location(row)}: {error}") from None
        return parsed


def concat_tables(tables: list[Table]) -> Table:
    """Concatenate the rows of `tables`, matching columns by normalized name."""
    if len(tables) == 1:
        return tables[0]
    combined = Table(
        _concat_columns(tables, [table.columns for table in tables]),
        [row_source for table in tables for row_source in table.row_sources],
        uses_decimal_commas=any(table.uses_decimal_commas for table in tables),
        index_column=tables[0].index_column,
        suggested_gold=list(
            dict.fromkeys(name for table in tables for name in table.suggested_gold)
        ),
    )
    if any(table.source_columns for table in tables):
        column_sets = [table.source_columns or table.columns for table in tables]
        combined.source_columns = _concat_columns(tables, column_sets)
    for table in tables:
        for name, note in table.column_notes.items():
            combined.column_notes.setdefault(name, f"{table.name}: {note}")
        for name, class_names in table.class_names.items():
            if combined.class_names.setdefault(name, class_names) != class_names:
                raise InputError(
                    f"{table.name}: the classes of {name!r} differ from those of earlier files"
                )
    return combined


def _concat_columns(
    tables: list[Table], column_sets: list[dict[str, Sequence[Any]]]
) -> dict[str, Sequence[Any]]:
    """Concatenate `column_sets`, which has the columns of each of `tables`."""
    names = {normalize_name(name): name for columns in reversed(column_sets) for name in columns}
    check_value_count(len(names) * sum(table.row_count for table in tables), tables[0].name)
    combined: dict[str, list[Any]] = {name: [] for name in names.values()}
    for table, columns in zip(tables, column_sets, strict=True):
        renamed = {names[normalize_name(name)]: values for name, values in columns.items()}
        for name, values in combined.items():
            values += renamed.get(name) or [None] * table.row_count
    return dict(combined)


def check_row_count(count: int, name: str) -> None:
    if count > MAX_ROWS:
        raise InputError(f"{name}: over the limit of {MAX_ROWS:,} rows")


def check_value_count(count: int, name: str) -> None:
    if count > MAX_VALUES:
        raise InputError(f"{name}: over the limit of {MAX_VALUES:,} values (rows × columns)")


def check_line_count(content: str, name: str) -> None:
    """Check the limits of a format with one row per non-blank line, before any row is built."""
    line_count = content.count("\n")
    if line_count >= MAX_ROWS:
        rows = islice(re.finditer(r"\S.*", content), MAX_ROWS + 1)
        check_row_count(sum(1 for _ in rows), name)
    check_value_count(line_count, name)


def has_columns(names: Iterable[object], required_columns: Sequence[str]) -> bool:
    """Return whether each required column, or the first segment of its path, is in `names`."""
    normalized_names = {normalize_name(str(name)) for name in names}
    return all(
        normalize_name(name) in normalized_names
        or normalize_name(split_column_path(name)[0]) in normalized_names
        for name in required_columns
    )


def normalize_name(name: str) -> str:
    """Return the form in which names are compared: `Gold Label ` becomes `gold_label`."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def split_column_path(name: str) -> list[str]:
    return name.replace("[", ".").replace("]", "").split(".")


def get_nested_value(value: Any, key: str) -> Any:
    """Return `value[key]` or None. On a list, a non-numeric `key` applies to each element."""
    if isinstance(value, dict):
        return value.get(key)
    if not isinstance(value, list):
        return None
    if key.isdecimal():
        return value[int(key)] if int(key) < len(value) else None
    return [get_nested_value(element, key) for element in value]


def to_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def unwrap_singleton(value: Any) -> str:
    """Return `value` as text, or its only element if it is a list of length 1."""
    return to_text(value[0] if isinstance(value, list) and len(value) == 1 else value)
