"""The reader of JSON and JSON Lines."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from evalfleet_scheduler.datasets import table as table_limits
from evalfleet_scheduler.datasets.formats.json_layouts import (
    Records,
    find_nested_path,
    find_records,
    flatten_records,
)
from evalfleet_scheduler.datasets.formats.label_studio import (
    flatten_label_studio_export,
    is_label_studio_export,
)
from evalfleet_scheduler.datasets.table import (
    RowSource,
    Table,
    check_line_count,
    check_row_count,
    check_value_count,
    has_columns,
    to_text,
)
from evalfleet_schemas.config.dataset import FileFormat
from evalfleet_schemas.errors import InputError

_MAX_COLUMNS = 10_000

# Returns the records of a document or of a list of lines, or None for the standard layouts.
type RecordParser = Callable[[Any], Records | None]


def read_json(
    content: str,
    name: str,
    file_format: FileFormat,
    required_columns: Sequence[str],
    parse_records: RecordParser | None = None,
) -> Table:
    """Parse JSON or JSON Lines, detected from `content` because file extensions are unreliable."""
    _check_json_size(content, name, file_format, required_columns)
    try:
        document = from_json(content)
    except ValueError as error:
        if not str(error).startswith("trailing characters") or not _starts_with_record(content):
            raise InputError(f"{name}: not valid JSON: {error}") from None
        records, row_source = _parse_json_lines(content, name)
        records = (parse_records and parse_records(records.rows)) or records
    else:
        custom_records = parse_records(document) if parse_records else None
        records = custom_records or find_records(document, name, file_format, required_columns)
        row_source = _number_records(records, name)
    table = _build_table(records, row_source, file_format, required_columns)
    if is_label_studio_export(table):
        return flatten_label_studio_export(table)
    has_items = bool(required_columns) and has_columns(table.columns, required_columns)
    if has_items or (file_format.records and not required_columns):
        return table
    if path := find_nested_path(records.rows, name, required_columns):
        records = flatten_records(records.rows, path)
        return _build_table(records, _number_records(records, name), file_format, required_columns)
    return table


def _check_json_size(
    content: str, name: str, file_format: FileFormat, required_columns: Sequence[str]
) -> None:
    """Reject an oversized document before all of it is parsed."""
    container_count = content.count("{") + content.count("[")
    # A container takes at least twice the memory of a scalar.
    check_value_count(content.count(",") + 2 * container_count, name)
    if container_count > 1.25 * table_limits.MAX_ROWS:
        # Parse only a prefix that is likely to have slightly over MAX_ROWS records.
        prefix = content[: int(1.1 * len(content) * table_limits.MAX_ROWS / container_count)]
        record_count = 0
        with suppress(ValueError, InputError):  # the full parse reports these
            partial_document = from_json(prefix, allow_partial=True)
            records = find_records(partial_document, name, file_format, required_columns)
            record_count = len(records.rows)
        check_row_count(record_count, name)


def _starts_with_record(content: str) -> bool:
    return content.lstrip().partition("\n")[0].rstrip().endswith(("}", "]", '"'))


def _parse_json_lines(content: str, name: str) -> tuple[Records, RowSource]:
    check_line_count(content, name)
    rows, line_numbers = [], []
    for line_number, line in enumerate(content.split("\n"), 1):
        if line and not line.isspace():
            try:
                rows.append(from_json(line))
            except ValueError as error:
                reason = str(error).replace("line 1 ", "")
                raise InputError(f"{name}:{line_number}: not valid JSON: {reason}") from None
            line_numbers.append(line_number)
    return Records(rows), RowSource(name, line_numbers)


def _number_records(records: Records, name: str) -> RowSource:
    return RowSource(name, range(1, len(records.rows) + 1), ", record ")


def _build_table(
    records: Records,
    row_source: RowSource,
    file_format: FileFormat,
    required_columns: Sequence[str],
) -> Table:
    """Return a table of the records' fields, their parents' fields and their keys."""
    rows = records.rows
    check_row_count(len(rows), row_source.name)
    list_columns = file_format.columns or []
    if not list_columns and rows and isinstance(rows[0], list):
        list_columns = [f"column{number}" for number in range(1, len(rows[0]) + 1)]
        if _starts_with_header(rows, required_columns):
            list_columns, rows = rows[0], rows[1:]
            row_source = row_source._replace(row_numbers=row_source.row_numbers[1:])
    columns = _transpose_rows(rows, row_source, list_columns)
    table = Table(columns, [row_source])
    if records.index_column in columns:
        table.index_column = records.index_column
    if records.parent_fields:
        parent_columns = _transpose_rows(records.parent_fields, row_source, [])
        for name, values in parent_columns.items():
            if not has_columns(columns, [name]):
                table.add_derived_column(name, values)
    if records.keys and len(records.keys) == len(rows):
        table.index_column = "index" if has_columns(columns, ["id"]) else "id"
        if not has_columns(columns, [table.index_column]):
            table.add_derived_column(table.index_column, list(map(to_text, records.keys)))
    return table


def _starts_with_header(rows: list[Any], required_columns: Sequence[str]) -> bool:
    """Return whether the first list has the required names, or text above other types."""
    if len(rows) < 2 or not all(isinstance(value, str) for value in rows[0]):
        return False
    if required_columns:
        return has_columns(rows[0], required_columns)
    return any(
        all(isinstance(value, int | float) for value in column)
        for column in zip(*(row for row in rows[1:] if isinstance(row, list)), strict=False)
    )


def _transpose_rows(
    rows: list[Any], row_source: RowSource, list_columns: list[str]
) -> dict[str, Sequence[Any]]:
    """Return a column for each key of any row. The keys of a list are `list_columns`."""
    names: dict[str, Any] = {}  # an ordered set; the values are unused
    for index, row in enumerate(rows):
        if type(row) is not dict:
            if not (isinstance(row, list) and len(row) == len(list_columns)):
                location = row_source.format_location(row_source.row_numbers[index])
                raise InputError(
                    f"{location}: expected an object, or a list with one value for each column"
                )
            row = rows[index] = dict(zip(list_columns, row, strict=True))
        names |= row
        if len(names) > _MAX_COLUMNS:
            raise InputError(f"{row_source.name}: over the limit of {_MAX_COLUMNS:,} columns")
    check_value_count(len(rows) * len(names), row_source.name)
    return {name: [row.get(name) for row in rows] for name in names}
