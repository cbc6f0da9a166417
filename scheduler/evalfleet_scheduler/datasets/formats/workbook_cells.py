"""Reads a workbook's sheets as rows of text, with percentages and merged cells as shown."""

import io
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.parsers import expat

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from evalfleet_scheduler.datasets.files import check_file_size
from evalfleet_scheduler.datasets.formats.workbook_limits import check_workbook
from evalfleet_scheduler.datasets.formats.workbook_styles import (
    MergedRows,
    SheetStyle,
    read_sheet_styles,
    read_xls_styles,
)
from evalfleet_scheduler.datasets.formats.workbook_xml import list_paths
from evalfleet_scheduler.datasets.table import NumberedRow, to_text
from evalfleet_schemas.errors import InputError, format_suggestion


class Sheet(NamedTuple):
    rows: list[NumberedRow]  # those that are not blank
    continued_rows: set[int]  # the numbers of the rows that share a cell with the row above
    has_number_formats: bool  # if not, as in XLSB, percentages are read as fractions


def read_sheets(content: bytes, file_name: str, sheet_name: str | None) -> dict[str, Sheet]:
    """Return the sheet `sheet_name`, or all sheets. Empty sheets are omitted."""
    try:
        file = io.BytesIO(content)
        zip_file = zipfile.ZipFile(file) if zipfile.is_zipfile(file) else None
        if zip_file:
            check_workbook(zip_file, file_name, sheet_name)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        if sheet_name and sheet_name not in workbook.sheet_names:
            hint = format_suggestion(sheet_name, workbook.sheet_names)
            raise InputError(f"{file_name}: no sheet {sheet_name!r}; {hint}")
        names = [sheet_name] if sheet_name else workbook.sheet_names
        styles = read_sheet_styles(zip_file, names) if zip_file else read_xls_styles(content, names)
        is_ods = zip_file is not None and "content.xml" in list_paths(zip_file)
        sheets = {}
        for name in names:
            cells = workbook.get_sheet_by_name(name, load_merged_cells=not is_ods)
            style = styles[name] if styles else SheetStyle()
            rows = list(_iter_rows(cells, style))
            merges = style.merged_rows if is_ods else _list_merged_rows(cells)
            sheets[name] = Sheet(rows, _fill_merged_cells(rows, merges, file_name), bool(styles))
    except (CalamineError, zipfile.BadZipFile, expat.ExpatError, zlib.error, ValueError) as error:
        raise InputError(f"{file_name}: not a readable workbook: {error}") from None
    return {name: sheet for name, sheet in sheets.items() if sheet.rows}


def _iter_rows(cells: CalamineSheet, style: SheetStyle) -> Iterator[NumberedRow]:
    """Yield the rows that are not blank."""
    for row_number, row in enumerate(cells.to_python(skip_empty_area=False), 1):
        if row.count("") < len(row):
            values = [_format_cell_value(value) for value in row]
            for column in style.percent_columns.get(row_number, ()):
                value = row[column - 1] if column <= len(row) else None
                if type(value) is float or type(value) is int:
                    values[column - 1] = _format_cell_value(100.0 * value) + "%"
            if any(values):
                yield row_number, values


def _format_cell_value(value: Any) -> str:
    if isinstance(value, float):  # workbooks store every number as a float, and show 15 digits
        return f"{value:.15g}"
    return to_text(value).strip()


def _list_merged_rows(cells: CalamineSheet) -> list[MergedRows]:
    return [
        MergedRows(first_row + 1, last_row + 1, column + 1)
        for (first_row, column), (last_row, _) in cells.merged_cell_ranges
        if last_row > first_row
    ]


def _fill_merged_cells(
    rows: list[NumberedRow], merges: list[MergedRows], file_name: str
) -> set[int]:
    """Copy each merged cell's value into its other rows, and return the numbers of those rows.

    A value is not copied across columns, so that a merged title does not look like a header.
    """
    merges_by_row: dict[int, list[MergedRows]] = defaultdict(list)
    for merge in merges:
        merges_by_row[merge.first_row].append(merge)
    open_cells: dict[int, tuple[int, str]] = {}  # the last row and the value, by column index
    continued_rows = set()
    copied_size = 0
    for row_number, values in rows if merges else ():
        open_cells = {index: cell for index, cell in open_cells.items() if cell[0] >= row_number}
        for index, (_, value) in open_cells.items():
            values[index] = value  # also over a hidden value from before the cells were merged
            copied_size += len(value)
            continued_rows.add(row_number)
        for merge in merges_by_row.get(row_number, ()):
            if merge.column <= len(values) and values[merge.column - 1]:
                open_cells[merge.column - 1] = merge.last_row, values[merge.column - 1]
    check_file_size(copied_size, f"{file_name}, unpacked")
    return continued_rows
