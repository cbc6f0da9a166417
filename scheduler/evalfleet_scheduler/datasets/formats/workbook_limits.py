"""Size checks for XLSX and ODS, made on their XML before the workbook reader allocates anything.

The reader holds a sheet as a dense grid up to its last cell, and copies a shared or repeated
string into every cell that uses it.
"""

import zlib
from xml.parsers import expat
from zipfile import ZipFile

from evalfleet_scheduler.datasets import files
from evalfleet_scheduler.datasets.formats.workbook_xml import (
    Attributes,
    OdsCursor,
    XlsxCursor,
    find_sheet_paths,
    list_paths,
    parse_xml,
)
from evalfleet_scheduler.datasets.table import check_row_count, check_value_count
from evalfleet_schemas.errors import InputError


def check_workbook(zip_file: ZipFile, name: str, sheet: str | None) -> None:
    """Raise InputError if `sheet`, or all sheets together when it is None, exceed a limit."""
    unpacked_size = sum(entry.file_size for entry in zip_file.infolist())
    files.check_file_size(unpacked_size, f"{name}, unpacked", files.MAX_FILE_BYTES)
    paths = list_paths(zip_file)
    try:
        if "content.xml" in paths:
            scanner = _OdsScanner(name)
            parse_xml(zip_file, paths["content.xml"], scanner.start_element, scanner.add_text)
        else:
            _check_xlsx(zip_file, paths, name, sheet)
    except (expat.ExpatError, zlib.error, ValueError, EOFError) as error:
        raise InputError(f"{name}: not a readable workbook: {error}") from None


def _check_xlsx(zip_file: ZipFile, paths: dict[str, str], name: str, sheet: str | None) -> None:
    scanner = _XlsxScanner(name)
    sheet_paths = find_sheet_paths(zip_file, paths) if sheet else {}
    skipped_paths = set(sheet_paths.values()) - {sheet_paths.get(sheet or "")}
    for path in sorted(paths, key=lambda path: not path.endswith("sharedstrings.xml")):
        is_sheet = "sheets/" in path and paths[path] not in skipped_paths
        if path.endswith("sharedstrings.xml") or (is_sheet and path.endswith(".xml")):
            parse_xml(zip_file, paths[path], scanner.start_element, scanner.add_text)


class _SizeCounter:
    def __init__(self, name: str) -> None:
        self._name = name
        self._finished_cell_count = self._text_size = 0
        self._height = self._width = 0

    def start_sheet(self) -> None:
        self._finished_cell_count += self._height * self._width
        self._height = self._width = 0

    def include_cell(self, row: int, column: int) -> None:
        if row <= self._height and column <= self._width:
            return
        self._height, self._width = max(self._height, row), max(self._width, column)
        location = f"{self._name}, with a cell in row {row:,} and column {column:,}"
        check_row_count(self._height - 1, location)  # without the header
        check_value_count(self._finished_cell_count + self._height * self._width, location)

    def include_text(self, size: int) -> None:
        self._text_size += size
        if self._text_size > files.MAX_FILE_BYTES:
            files.check_file_size(self._text_size, f"{self._name}, unpacked", files.MAX_FILE_BYTES)


class _XlsxScanner:
    def __init__(self, name: str) -> None:
        self._counter = _SizeCounter(name)
        self._shared_string_sizes: list[int] = []
        self._cursor = XlsxCursor()
        self._tag = self._cell_type = ""
        self._is_in_sheet = False

    def start_element(self, tag: str, attributes: Attributes) -> None:
        self._tag = tag
        self._cursor.move(tag, attributes)
        if tag == "c":
            self._cell_type = attributes.get("t", "")
        elif tag in ("v", "is"):  # a cell that has only a style takes no memory
            self._counter.include_cell(self._cursor.row, self._cursor.column)
        elif tag == "si":
            self._shared_string_sizes.append(0)
        elif tag == "sheetData":
            self._is_in_sheet = True
            self._counter.start_sheet()

    def add_text(self, text: str) -> None:
        sizes = self._shared_string_sizes
        if self._tag == "v" and self._cell_type == "s":
            if text.strip().isdecimal() and int(text) < len(sizes):
                self._counter.include_text(sizes[int(text)])
        elif sizes and not self._is_in_sheet:
            sizes[-1] += len(text.encode())


class _OdsScanner:
    def __init__(self, name: str) -> None:
        self._counter = _SizeCounter(name)
        self._cursor = OdsCursor()

    def start_element(self, tag: str, attributes: Attributes) -> None:
        self._cursor.move(tag, attributes)
        if tag in ("table-cell", "covered-table-cell"):
            if "office:value-type" in attributes:
                self._counter.include_cell(self._cursor.row, self._cursor.column)
                self.add_text(attributes.get("office:string-value", ""))
        elif tag == "s":  # a run of spaces
            self._include_repeated_text(int(attributes.get("text:c", 1)))
        elif tag == "table":
            self._counter.start_sheet()

    def add_text(self, text: str) -> None:
        if not text.isspace():  # indentation between elements
            self._include_repeated_text(len(text.encode()))

    def _include_repeated_text(self, size: int) -> None:
        self._counter.include_text(
            size * self._cursor.row_repeat_count * self._cursor.column_repeat_count
        )
