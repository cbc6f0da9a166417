"""Streaming access to the XML inside XLSX and ODS workbooks."""

from collections.abc import Callable
from functools import cache
from pathlib import PurePosixPath
from xml.parsers import expat
from zipfile import ZipFile

type Attributes = dict[str, str]


def list_paths(zip_file: ZipFile) -> dict[str, str]:
    """Return the archive's paths by normalized path: writers differ in case and separators."""
    return {path.lower().replace("\\", "/"): path for path in zip_file.namelist()}


def find_sheet_paths(zip_file: ZipFile, paths: dict[str, str]) -> dict[str, str]:
    """Return the path of each sheet of an XLSX workbook, by the sheet's name."""
    relationship_ids: dict[str, str] = {}
    file_names: dict[str, str] = {}

    def start_element(tag: str, attributes: Attributes) -> None:
        if tag == "sheet":
            ids = (value for key, value in attributes.items() if ":id" in key)
            relationship_ids[attributes.get("name", "")] = next(ids, "")
        elif tag == "Relationship":
            target = PurePosixPath(attributes.get("Target", "").lower())
            file_names[attributes.get("Id", "")] = "/".join(target.parts[-2:])

    for path in paths.keys() & {"xl/workbook.xml", "xl/_rels/workbook.xml.rels"}:
        parse_xml(zip_file, paths[path], start_element)
    sheet_paths = {name: f"xl/{file_names.get(key)}" for name, key in relationship_ids.items()}
    return {name: paths[path] for name, path in sheet_paths.items() if path in paths}


def parse_xml(
    zip_file: ZipFile,
    path: str,
    start_element: Callable[[str, Attributes], None],
    add_text: Callable[[str], None] | None = None,
) -> None:
    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = lambda tag, values: start_element(tag.rpartition(":")[2], values)
    parser.CharacterDataHandler = add_text
    with zip_file.open(path) as file:
        while chunk := file.read(2**16):
            parser.Parse(chunk)


class XlsxCursor:
    """The row and column, numbered from 1, of the last cell that started."""

    def __init__(self) -> None:
        self.row = self.column = 0

    def move(self, tag: str, attributes: Attributes) -> None:
        if tag == "c":
            if reference := attributes.get("r"):
                letters = reference.rstrip("0123456789")
                self.row, self.column = int(reference[len(letters) :]), _parse_column(letters)
            else:
                self.column += 1
        elif tag == "row":
            self.row, self.column = int(attributes.get("r", self.row + 1)), 0
        elif tag == "sheetData":
            self.row = 0


class OdsCursor:
    """The last row and column, numbered from 1, over which the last cell is repeated."""

    def __init__(self) -> None:
        self.row = self.column = 0
        self.row_repeat_count = self.column_repeat_count = 1

    def move(self, tag: str, attributes: Attributes) -> None:
        if tag in ("table-cell", "covered-table-cell"):
            self.column_repeat_count = int(attributes.get("table:number-columns-repeated", 1))
            self.column += self.column_repeat_count
        elif tag == "table-row":
            self.row_repeat_count = int(attributes.get("table:number-rows-repeated", 1))
            self.row += self.row_repeat_count
            self.column = 0
        elif tag == "table":
            self.row = 0


@cache
def _parse_column(letters: str) -> int:
    number = 0
    for letter in letters.upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    return number
