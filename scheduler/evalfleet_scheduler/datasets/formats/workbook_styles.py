"""Finds the cells of XLSX, XLS and ODS workbooks that are formatted as percentages, or merged.

The workbook reader exposes no number formats, and no merged cells of ODS.
"""

import io
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple
from zipfile import ZipFile

lazy import xlrd  # type: ignore[import-untyped]

from evalfleet_scheduler.datasets.formats.workbook_xml import (
    Attributes,
    OdsCursor,
    XlsxCursor,
    find_sheet_paths,
    list_paths,
    parse_xml,
)

_BUILT_IN_PERCENT_FORMATS = ("9", "10")
_FORMAT_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]')  # a % in these does not multiply


class MergedRows(NamedTuple):
    """A cell that spans several rows."""

    first_row: int
    last_row: int
    column: int  # its first one


@dataclass
class SheetStyle:
    """Rows and columns are numbered from 1. `percent_columns` is by row."""

    percent_columns: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    merged_rows: list[MergedRows] = field(default_factory=list)


def read_sheet_styles(zip_file: ZipFile, sheet_names: list[str]) -> dict[str, SheetStyle] | None:
    """Return the style of each sheet, or None if the workbook is not made of XML."""
    paths = list_paths(zip_file)
    styles = {name: SheetStyle() for name in sheet_names}
    if "content.xml" in paths:
        _read_ods_styles(zip_file, paths["content.xml"], styles)
    elif "xl/workbook.xml" not in paths:
        return None
    elif percent_styles := _find_percent_styles(zip_file, paths):
        for name, path in find_sheet_paths(zip_file, paths).items():
            if name in styles:
                _read_xlsx_percentages(zip_file, path, percent_styles, styles[name])
    return styles


def read_xls_styles(content: bytes, sheet_names: list[str]) -> dict[str, SheetStyle] | None:
    """Return the style of each sheet of an XLS file, or None if its formats are unreadable."""
    styles = {name: SheetStyle() for name in sheet_names}
    try:
        workbook = xlrd.open_workbook(
            file_contents=content,
            formatting_info=True,
            on_demand=True,
            ragged_rows=True,
            logfile=io.StringIO(),
        )
        percent_styles = {
            style.xf_index
            for style in workbook.xf_list
            if _is_percent_code(workbook.format_map[style.format_key].format_str or "")
        }
        for name in sheet_names if percent_styles else ():
            for row_number, cells in enumerate(workbook.sheet_by_name(name).get_rows(), 1):
                for column, cell in enumerate(cells, 1):
                    if cell.xf_index in percent_styles:
                        styles[name].percent_columns[row_number].append(column)
    except Exception:  # xlrd raises built-in errors of many types for records that it rejects
        return None
    return styles


def _is_percent_code(format_code: str) -> bool:
    return "%" in _FORMAT_LITERAL.sub("", format_code)


def _find_percent_styles(zip_file: ZipFile, paths: dict[str, str]) -> set[str]:
    """Return the indexes of the cell styles whose number format is a percentage."""
    is_percent_format = dict.fromkeys(_BUILT_IN_PERCENT_FORMATS, True)
    format_ids: list[str] = []
    section = ""

    def start_element(tag: str, attributes: Attributes) -> None:
        nonlocal section
        if tag in ("numFmts", "cellStyleXfs", "cellXfs", "dxfs"):
            section = tag
        elif tag == "numFmt" and section == "numFmts":
            code = attributes.get("formatCode", "")
            is_percent_format[attributes.get("numFmtId", "")] = _is_percent_code(code)
        elif tag == "xf" and section == "cellXfs":
            format_ids.append(attributes.get("numFmtId", "0"))

    if "xl/styles.xml" in paths:
        parse_xml(zip_file, paths["xl/styles.xml"], start_element)
    return {str(index) for index, key in enumerate(format_ids) if is_percent_format.get(key)}


def _read_xlsx_percentages(
    zip_file: ZipFile, path: str, percent_styles: set[str], style: SheetStyle
) -> None:
    cursor = XlsxCursor()
    is_percent = False

    def start_element(tag: str, attributes: Attributes) -> None:
        nonlocal is_percent
        cursor.move(tag, attributes)
        if tag == "c":
            is_percent = attributes.get("s", "0") in percent_styles
        elif tag == "v" and is_percent:
            style.percent_columns[cursor.row].append(cursor.column)

    parse_xml(zip_file, path, start_element)


def _read_ods_styles(zip_file: ZipFile, path: str, styles: dict[str, SheetStyle]) -> None:
    cursor = OdsCursor()
    style = SheetStyle()

    def start_element(tag: str, attributes: Attributes) -> None:
        nonlocal style
        cursor.move(tag, attributes)
        if tag == "table":
            style = styles.get(attributes.get("table:name", ""), SheetStyle())
        elif tag == "table-cell":
            row_span = int(attributes.get("table:number-rows-spanned", 1))
            if row_span > 1:
                style.merged_rows.append(
                    MergedRows(cursor.row, cursor.row + row_span - 1, cursor.column)
                )
            if attributes.get("office:value-type") == "percentage":
                for row in range(cursor.row, cursor.row - cursor.row_repeat_count, -1):
                    end_column = cursor.column - cursor.column_repeat_count
                    style.percent_columns[row] += range(cursor.column, end_column, -1)

    parse_xml(zip_file, path, start_element)
