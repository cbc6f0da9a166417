"""Readers of delimited text and workbooks, which detect the delimiter, sheet and header row."""

import csv
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, dropwhile, islice
from operator import itemgetter
from typing import Any

from evalfleet_scheduler.datasets import table as table_limits
from evalfleet_scheduler.datasets.table import (
    NumberedRow,
    RowSource,
    Table,
    check_row_count,
    check_value_count,
    has_columns,
    normalize_name,
)
from evalfleet_schemas.config.dataset import FileFormat
from evalfleet_schemas.errors import InputError
lazy from evalfleet_scheduler.datasets.formats.workbook_cells import read_sheets

_LINE = re.compile(r".*\n|.+")
_DELIMITERS = "\t,;|"  # in order of precedence, if several match equally well
_HEADER_SEARCH_ROWS = 60
_INDEX_HEADERS = ("", "Unnamed: 0")  # of pandas' index, as written, and as read and written again


def read_delimited_text(
    content: str, file_name: str, file_format: FileFormat, required_columns: Sequence[str]
) -> Table:
    """Parse CSV or TSV. `required_columns` identify the delimiter and the header row."""
    csv.field_size_limit(2**31 - 1)
    delimiters = file_format.delimiter or _DELIMITERS
    if declaration := re.match(r'"?sep=(.)"?\n', content):  # as Excel writes it
        delimiters = declaration[1]
        content = content[declaration.end() - 1 :]  # with the newline, to keep line numbers
    line_count = content.count("\n")
    check_value_count(line_count + max(map(content.count, delimiters)), file_name)

    def score_delimiter(delimiter: str) -> tuple[bool, int]:
        first_rows: list[NumberedRow] = []
        with suppress(InputError):  # the full parse reports it, if this delimiter is selected
            rows = _parse_rows(content, file_name, delimiter, is_strict=False)
            first_rows += islice(rows, _HEADER_SEARCH_ROWS)
        return _score_header_match(first_rows, file_format, required_columns)

    delimiter = max(delimiters, key=score_delimiter)
    is_quoted = delimiter != "\t" or not _is_unquoted_tsv(content)
    max_row_count = table_limits.MAX_ROWS + _HEADER_SEARCH_ROWS
    if line_count > max_row_count:  # count the rows first, without keeping them in memory
        rows = _parse_rows(content, file_name, delimiter, is_quoted=is_quoted)
        row_count = sum(1 for _ in islice(rows, max_row_count + 1))
        check_row_count(row_count - _HEADER_SEARCH_ROWS, file_name)
    rows = _parse_rows(content, file_name, delimiter, is_quoted=is_quoted)
    table = _build_table(rows, RowSource(file_name, ()), file_format, required_columns)
    table.uses_decimal_commas = delimiter == ";"
    return table


def read_workbook(
    content: bytes, file_name: str, file_format: FileFormat, required_columns: Sequence[str]
) -> Table:
    """Read `file_format.sheet`, or else the only sheet that has `required_columns`."""
    sheets = read_sheets(content, file_name, file_format.sheet)
    matching_names = [
        name
        for name, sheet in sheets.items()
        if _find_named_header(sheet.rows[:_HEADER_SEARCH_ROWS], required_columns) is not None
    ]
    candidates = matching_names or list(sheets)
    if len(candidates) > 1:
        raise InputError(
            f"{file_name}: specify which `sheet` has the items: {', '.join(map(repr, candidates))}"
        )
    row_source = RowSource(file_name, (), ", row ")
    if not candidates:
        return Table({}, [row_source])  # raises the error for an empty table
    sheet = sheets[candidates[0]]
    table = _build_table(
        sheet.rows, row_source, file_format, required_columns, sheet.continued_rows
    )
    for name, values in () if sheet.has_number_formats else table.columns.items():
        if any(value.startswith("0.") for value in values):
            table.column_notes[name] = (
                f"{name!r} has fractions, and this file's number formats cannot be read; if its "
                "cells show percentages, save it as .xlsx"
            )
    return table


def _parse_rows(
    content: str, file_name: str, delimiter: str, is_strict: bool = True, is_quoted: bool = True
) -> Iterator[NumberedRow]:
    """Yield the rows that are not blank, each with the number of its first line."""
    lines = map(itemgetter(0), _LINE.finditer(content))  # a StringIO takes 4 bytes per character
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=delimiter, strict=is_strict, skipinitialspace=True, quoting=quoting
    )
    line_number = 1
    try:
        for row in reader:
            values = [value.strip() for value in row]
            if any(values):
                yield line_number, values
            line_number = reader.line_num + 1
    except csv.Error as error:
        hint = 'a value that starts with " must end with ", and each " inside it must be doubled'
        raise InputError(f"{file_name}:{line_number}: {error}; {hint}") from None


def _is_unquoted_tsv(content: str) -> bool:
    """Return whether quotes are literal characters, as in many published TSV files."""
    if '"' not in content:
        return False
    lines = [line for line in content.split("\n") if line.strip()]
    tab_counts = [line.count("\t") for line in lines]
    # Skip titles above the header. Skipping a fixed count could start inside a quoted value.
    if len(set(dropwhile(lambda count: count == 0, tab_counts))) > 1:
        return False
    quoted_values = (value for line in lines for value in line.split("\t") if value.startswith('"'))
    return not all(re.fullmatch(r'"(?:[^"]|"")*+"', value) for value in quoted_values)


def _score_header_match(
    first_rows: list[NumberedRow], file_format: FileFormat, required_columns: Sequence[str]
) -> tuple[bool, int]:
    """Return a sort key: whether the header is present, and how many rows have equal width."""
    width_counts = Counter(len(row) for _, row in first_rows if len(row) > 1)
    if file_format.columns:
        return False, width_counts[len(file_format.columns)]
    has_header = _find_named_header(first_rows, required_columns) is not None
    return has_header, max(width_counts.values(), default=0)


def _find_named_header(first_rows: list[NumberedRow], column_names: Sequence[str]) -> int | None:
    """Return the index of the first row that contains all of `column_names`."""
    for index, (_, row) in enumerate(first_rows):
        if column_names and has_columns(row, column_names):
            return index
    return None


def _find_first_full_row(first_rows: list[NumberedRow]) -> int:
    """Return the index of the first row after any titles, which have fewer non-empty cells."""
    cell_counts = [sum(map(bool, row)) for _, row in first_rows]
    modal_count = Counter(reversed(cell_counts)).most_common(1)[0][0]
    min_count = max(modal_count - 1, min(modal_count, 2))
    index = next(index for index, count in enumerate(cell_counts) if count >= min_count)
    rows = [row for _, row in first_rows]
    return index - 1 if index and _is_index_header(rows[index - 1], rows[index:]) else index


def _is_index_header(header: list[str], rows: list[list[str]]) -> bool:
    """Return whether `header` starts with empty cells that are above the row labels of `rows`."""
    names = list(dropwhile(lambda name: not name, header))
    if header[0] or not rows or not names:
        return False
    index_width = len(header) - len(names)
    used_columns = {index for row in rows for index, value in enumerate(row) if value}
    named_columns = {index for index, name in enumerate(header) if name}
    if any(index >= index_width for index in used_columns - named_columns):
        return False
    # A single name may be an indented title, above a header or text without digits.
    label_pattern = "." if sum(map(bool, names)) > 1 else r"\d"
    label_count = sum(bool(re.search(label_pattern, row[0])) for row in rows)
    return bool(re.search(label_pattern, rows[0][0])) and 2 * label_count > len(rows)


def _build_table(
    rows: Iterable[NumberedRow],
    row_source: RowSource,
    file_format: FileFormat,
    required_columns: Sequence[str],
    continued_rows: Container[int] = (),
) -> Table:
    """Find the header row, and transpose the rows below it into columns.

    `continued_rows` are the numbers of the rows that share a merged cell with the row above.
    """
    rows = iter(rows)
    first_rows = list(islice(rows, _HEADER_SEARCH_ROWS))
    if not first_rows:
        return Table({}, [row_source])  # raises the error for an empty table
    header_index = _find_named_header(first_rows, file_format.columns or required_columns)
    if header_index is None and file_format.columns is None:
        header_index = _find_first_full_row(first_rows)
    header = None
    if header_index is not None:
        header = first_rows[header_index][1]
        first_rows = first_rows[header_index + 1 :]
        while first_rows and first_rows[0][0] in continued_rows:  # a header of several rows
            lower_header = first_rows.pop(0)[1]
            header = [lower or upper for lower, upper in zip(lower_header, header, strict=True)]
    # A header that contains the configured `columns` takes precedence: its order may differ.
    column_names = header or file_format.columns or []
    width = len(column_names)
    row_numbers, records = [], []
    for row_number, row in chain(first_rows, rows):
        if len(row) != width:
            if any(row[width:]):
                raise InputError(
                    f"{row_source.format_location(row_number)}: {len(row)} values for {width} "
                    "columns; a value that contains the delimiter needs quotes"
                )
            row = (row + [""] * width)[:width]
        if row != header:  # concatenated files repeat the header
            row_numbers.append(row_number)
            records.append(row)
            check_value_count(len(records) * width, row_source.name)  # including the padding
    for name in required_columns:
        if sum(normalize_name(name) == normalize_name(other) for other in column_names) > 1:
            raise InputError(f"{row_source.name}: two columns are named {name!r}")
    columns = _transpose_records(records, column_names)
    table = Table(columns, [row_source._replace(row_numbers=row_numbers)])
    if header and header[0] in _INDEX_HEADERS and records and records[0][0]:
        table.index_column = next(iter(columns))
    return table


def _transpose_records(records: list[list[str]], names: list[str]) -> dict[str, Sequence[Any]]:
    """Return the columns by name. One with an empty or repeated name becomes `columnN`."""
    columns: dict[str, Sequence[Any]] = {}
    for index, name in enumerate(names):
        values = [record[index] for record in records]
        if name or any(values):
            columns[name if name and name not in columns else f"column{index + 1}"] = values
    return columns
