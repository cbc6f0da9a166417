"""Writes the files of a run's output directory, atomically."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

import polars as pl
from pydantic_core import to_json

from evalfleet_collector.report.html import render_html_report
from evalfleet_collector.report.item_browser import MessageLookup, truncate_messages
from evalfleet_collector.results.result import Result, read_parquet_file, read_result_file
from evalfleet_schemas.errors import InputError, StoreError
from evalfleet_schemas.messages import Message

type FileWriter = Callable[[Path], object]

_PARQUET_ROW_GROUP_SIZE = 25_000  # bounds memory use, because a row group is built in memory
_FORMULA_PATTERN = r"^([=@\t\r]|[+-]\d*\D)"


def ensure_writable_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(f"cannot write results to {directory}: {error.strerror}") from None


def write_output_directory(result: Result, get_messages: MessageLookup) -> None:
    """Write all output files. `get_messages` returns the messages of a cache key's request."""
    html, prompts = _render_report_with_prompts(result, get_messages)
    manifest_json = json.dumps(result.manifest, indent=2, ensure_ascii=False) + "\n"
    parquet_frames = {
        "answers.parquet": result.answers,
        "items.parquet": result.items,
        "prompts.parquet": prompts,
    }
    csv_tables = {
        "scores.csv": result.scores,
        "classes.csv": result.classes,
        "parts.csv": result.parts,
        "fields.csv": result.fields,
    }
    writers: dict[str, FileWriter] = {
        name: partial(frame.write_parquet, row_group_size=_PARQUET_ROW_GROUP_SIZE)
        for name, frame in parquet_frames.items()
    }
    for name, table in csv_tables.items():
        if not table.is_empty():
            writers[name] = escape_spreadsheet_formulas(table).write_csv
    writers["report.html"] = make_file_writer(html)
    writers["manifest.json"] = make_file_writer(manifest_json)
    write_files_atomically({result.folder / name: writer for name, writer in writers.items()})
    for name in csv_tables.keys() - writers.keys():
        (result.folder / name).unlink(missing_ok=True)  # written by an earlier run


def _render_report_with_prompts(
    result: Result, get_messages: MessageLookup
) -> tuple[bytes, pl.DataFrame]:
    """Return report.html and the prompts that it displays, which are needed to render it again."""
    json_by_key: dict[str, str] = {}

    def get_and_record_messages(key: str | None) -> Sequence[Message]:
        if not key:
            return []
        messages = truncate_messages(get_messages(key))
        json_by_key[key] = to_json(messages).decode()
        return messages

    html = render_html_report(result, get_and_record_messages)
    prompts = pl.DataFrame(
        {"key": list(json_by_key), "messages": list(json_by_key.values())},
        {"key": pl.String, "messages": pl.String},
    )
    return html, prompts


def load_saved_prompts(directory: Path) -> MessageLookup:
    """Return a lookup of the messages in prompts.parquet. An unknown key has no messages."""
    prompts = read_result_file(directory / "prompts.parquet", read_parquet_file)
    json_by_key = dict(prompts.iter_rows())
    return lambda key: json.loads(json_by_key.get(key, "[]"))


def make_file_writer(content: str | bytes) -> FileWriter:
    return lambda path: path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_files_atomically(writers: Mapping[Path, FileWriter]) -> None:
    """Write all files to temporary paths, then rename them, so a full disk corrupts no old file."""
    temporary_paths = {path: path.with_name(f".{path.name}.{os.getpid()}") for path in writers}
    try:
        for path, write_file in writers.items():
            write_file(temporary_paths[path])
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path)
    except (OSError, pl.exceptions.ComputeError) as error:
        raise StoreError(f"cannot write {path}: {error}") from None
    finally:
        for temporary_path in temporary_paths.values():
            temporary_path.unlink(missing_ok=True)


def escape_spreadsheet_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return frame.with_columns(pl.col(pl.String).str.replace(_FORMULA_PATTERN, "'$1"))
