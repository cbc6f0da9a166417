"""Loads a dataset's local or remote files, in any supported format, into one table."""

import glob
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import urlsplit

from evalfleet_scheduler.datasets import downloads
from evalfleet_scheduler.datasets.files import decode_text, decompress_gzip, read_file_bytes
from evalfleet_scheduler.datasets.formats.csv_excel import read_delimited_text, read_workbook
from evalfleet_scheduler.datasets.table import (
    RowSource,
    Table,
    check_line_count,
    check_row_count,
    concat_tables,
)
from evalfleet_schemas.config.dataset import Dataset, File, FileFormat
from evalfleet_schemas.errors import InputError
lazy from evalfleet_scheduler.datasets.formats.frames import convert_frame, read_parquet
lazy from evalfleet_scheduler.datasets.formats.json_reader import RecordParser, read_json

_ENCODING_HINT = (
    "save it as UTF-8, or give its `encoding`: Excel's CSV is cp1252 in the West and gbk in China"
)
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


class LoadedTable(NamedTuple):
    table: Table
    subset_column: str | None  # the column added for a file pattern's placeholder
    file_hashes: dict[str, str]  # SHA-256 by path


def read_data_files(files: list[File], dataset: Dataset, base_directory: Path) -> LoadedTable:
    """Expand the patterns in `files`, and concatenate the tables of all matching files."""
    tables = []
    file_hashes = {}
    subset_column = None
    row_count = 0
    for pattern in files:
        for file, constant_columns in _expand_file_pattern(pattern, dataset, base_directory):
            for name in constant_columns:
                if name not in dataset.gold_columns:
                    subset_column = name
            if file.label and dataset.gold_columns:
                constant_columns[dataset.gold_columns[0]] = file.label
            table, sha256 = _read_dataset_file(file, constant_columns, dataset, base_directory)
            tables.append(table)
            file_hashes[file.path] = sha256
            row_count += table.row_count
            check_row_count(row_count, f"{table.name} with the files before it")
    return LoadedTable(concat_tables(tables), subset_column, file_hashes)


def _read_dataset_file(
    file: File, constant_columns: dict[str, str], dataset: Dataset, base_directory: Path
) -> tuple[Table, str]:
    """Return the file's table and SHA-256. `constant_columns` are added to every row."""
    required_columns = [
        name for name in (dataset.input, *dataset.gold_columns) if name not in constant_columns
    ]
    needs_gold = bool(dataset.gold_columns) and dataset.gold_columns[0] not in constant_columns
    line_column = None if needs_gold else dataset.input
    table, sha256 = read_data_file(file, dataset, base_directory, required_columns, line_column)
    for name in required_columns:
        table.parse_nested_column(name)  # raises if it is missing
    for name, value in constant_columns.items():
        table.columns[name] = [value] * table.row_count
        if table.source_columns:
            table.source_columns[name] = table.columns[name]
    return table, sha256


def read_data_file(
    file: File,
    file_format: FileFormat,
    base_directory: Path,
    required_columns: Sequence[str] = (),
    line_column: str | None = None,
    parse_records: RecordParser | None = None,
) -> tuple[Table, str]:
    """Return the file's table and SHA-256. Its extension selects the reader.

    `required_columns` identify the header row, sheet or JSON key. With `line_column`, a plain text
    file is read as that single column, one row per line. `parse_records` handles JSON
    layouts that only the caller knows.
    """
    if file.frame is not None:
        table = convert_frame(file.frame, "the frame")
        return table, hashlib.sha256(json.dumps(table.columns, default=str).encode()).hexdigest()
    if downloads.is_remote_path(file.path):
        path = downloads.fetch_remote_file(file.path, file.sha256)
        name = file.path
        lowercase_name = urlsplit(file.path).path.lower()
    else:
        path = base_directory / Path(file.path).expanduser()
        name = str(path)
        lowercase_name = path.name.lower()
    content = read_file_bytes(path)
    sha256 = hashlib.sha256(content).hexdigest()
    downloads.verify_sha256(sha256, file.sha256, name)
    if lowercase_name.endswith(".gz"):
        content = decompress_gzip(content, name)
    suffix = PurePosixPath(lowercase_name.removesuffix(".gz")).suffix
    if suffix in (".parquet", ".pq"):
        return read_parquet(content, name), sha256
    if suffix in _WORKBOOK_SUFFIXES:
        return read_workbook(content, name, file_format, required_columns), sha256
    text = decode_text(content, file_format.encoding, name, _ENCODING_HINT)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return read_json(text, name, file_format, required_columns, parse_records), sha256
    if line_column and suffix not in (".csv", ".tsv") and not file_format.columns:
        return _read_lines(text, name, line_column), sha256
    return read_delimited_text(text, name, file_format, required_columns), sha256


def _read_lines(text: str, name: str, column: str) -> Table:
    check_line_count(text, name)
    stripped_lines = map(str.strip, text.split("\n"))
    lines = {line_number: line for line_number, line in enumerate(stripped_lines, 1) if line}
    return Table({column: list(lines.values())}, [RowSource(name, list(lines))])


def _expand_file_pattern(
    file: File, dataset: Dataset, base_directory: Path
) -> Iterator[tuple[File, dict[str, str]]]:
    """Yield each file that matches, with a new dict from the placeholder's name to its value."""
    names = set(_PLACEHOLDER.findall(file.path))
    if len(names) > 1 or (names and file.sha256):
        raise InputError(f"{file.path}: a pattern must have one {{name}} and no sha256")
    if not names:
        yield file, {}
        return
    (name,) = names
    placeholder = f"{{{name}}}"
    for value in dataset.parts or _find_placeholder_values(file.path, placeholder, base_directory):
        path = file.path.replace(placeholder, value)
        yield file.model_copy(update={"path": path}), {name: value}


def _find_placeholder_values(pattern: str, placeholder: str, base_directory: Path) -> list[str]:
    if pattern.startswith("hf://"):
        paths = downloads.list_hub_files(pattern)
    elif downloads.is_remote_path(pattern):
        raise InputError(f"{pattern}: a web server cannot be listed, so set `parts`")
    else:
        pattern = (base_directory / Path(pattern).expanduser()).as_posix()
        glob_pattern = "*".join(map(glob.escape, pattern.split(placeholder)))
        paths = [Path(path).as_posix() for path in glob.glob(glob_pattern)]
    prefix, *suffixes = map(re.escape, pattern.split(placeholder))
    path_regex = re.compile(prefix + "(?P<part>[^/]+)" + "(?P=part)".join(suffixes))
    values = sorted(match[1] for match in map(path_regex.fullmatch, paths) if match)
    if not values:
        raise InputError(f"{pattern}: no file matches this pattern")
    return values
