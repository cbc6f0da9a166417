"""`evalfleet cache`: shows, exports, imports and prunes stored responses.

Each action is a function that returns the text to print.
"""

import gzip
import json
import re
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from fnmatch import fnmatchcase
from itertools import batched
from pathlib import Path
from typing import IO, Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from evalfleet.cli.terminal import format_table
from evalfleet_collector.results.output_directory import write_files_atomically
from evalfleet_schemas.errors import InputError
from evalfleet_schemas.requests import STORAGE_FORMAT, Response
from evalfleet_store.cache_admin import ENTRIES_PER_BATCH, CacheAdmin
lazy from evalfleet_collector.results.result import load

_EXPORT_HEADER = re.compile(r'\{"evalfleet": "answers", "format": (\d+)\}')
_MAX_HEADER_LENGTH = 200


class _ExportLine(BaseModel):
    key: str = Field(pattern="^[0-9a-f]{32}$")
    answer: Response


class CacheEntry(NamedTuple):
    key: str
    stored_json: str
    response: Response


@dataclass
class _ModelTotals:
    response_count: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    newest_timestamp: float = 0


@dataclass(frozen=True)
class CacheFilter:
    """Selects the stored responses that meet all of the given conditions."""

    model_patterns: Sequence[str] = ()
    run_directory: Path | None = None
    min_age_seconds: float | None = None

    @property
    def is_empty(self) -> bool:
        return self == CacheFilter()

    def iter_matches(self, cache_admin: CacheAdmin) -> Iterator[CacheEntry]:
        run_keys = _load_run_keys(self.run_directory) if self.run_directory else None
        now = time.time()
        for batch in cache_admin.scan_responses():
            for key, stored_json in batch:
                if run_keys is not None and key not in run_keys:
                    continue
                response = Response.model_validate_json(stored_json)
                if self._matches_response(response, now):
                    yield CacheEntry(key, stored_json, response)

    def _matches_response(self, response: Response, now: float) -> bool:
        if self.min_age_seconds and now - response.received_at < self.min_age_seconds:
            return False
        patterns = self.model_patterns
        return not patterns or any(
            fnmatchcase(response.requested_model, pattern) for pattern in patterns
        )


def _load_run_keys(run_directory: Path) -> set[str]:
    """Return the keys of all requests of a run and of its holdout."""
    result = load(run_directory)
    keys = {*result.answers["key"], *result.manifest.get("other_keys", ())}
    if "keys" in result.answers.columns:
        keys.update(result.answers["keys"].explode(empty_as_null=True))
    if (run_directory / "holdout" / "manifest.json").exists():
        keys |= _load_run_keys(run_directory / "holdout")
    return keys


def summarize_cache(cache_admin: CacheAdmin, cache_filter: CacheFilter) -> str:
    totals_by_model: defaultdict[str, _ModelTotals] = defaultdict(_ModelTotals)
    for _, _, response in cache_filter.iter_matches(cache_admin):
        totals = totals_by_model[response.requested_model]
        totals.response_count += 1
        totals.input_tokens += response.input_tokens
        totals.output_tokens += response.output_tokens
        totals.newest_timestamp = max(totals.newest_timestamp, response.received_at)
    rows = [
        [
            model,
            f"{totals.response_count:,}",
            f"{totals.input_tokens:,}",
            f"{totals.output_tokens:,}",
            date.fromtimestamp(totals.newest_timestamp),
        ]
        for model, totals in sorted(totals_by_model.items())
    ]
    response_count = sum(totals.response_count for totals in totals_by_model.values())
    heading = f"{response_count:,} answers in {cache_admin.address}"
    header = ["model", "answers", "tokens in", "tokens out", "newest"]
    return f"{heading}\n{format_table(header, rows)}" if rows else heading


def export_cache(cache_admin: CacheAdmin, cache_filter: CacheFilter, path: Path) -> str:
    exported_count = 0

    def write_export(temporary_path: Path) -> None:
        nonlocal exported_count
        with _open_export_file(temporary_path, "wt", is_gzipped=path.suffix == ".gz") as file:
            file.write(json.dumps({"evalfleet": "answers", "format": STORAGE_FORMAT}) + "\n")
            for entry in cache_filter.iter_matches(cache_admin):
                file.write(f'{{"key":"{entry.key}","answer":{entry.stored_json}}}\n')
                exported_count += 1

    write_files_atomically({path: write_export})
    return f"Exported {exported_count:,} answers to {path}"


def import_cache(cache_admin: CacheAdmin, path: Path) -> str:
    # The first pass validates the whole file before anything is inserted.
    total_count = sum(1 for _ in _read_export_file(path))
    inserted_count = 0
    for batch in batched(_read_export_file(path), ENTRIES_PER_BATCH, strict=False):
        inserted_count += cache_admin.insert_responses(list(batch))
    return (
        f"Imported {inserted_count:,} answers into {cache_admin.address}; "
        f"{total_count - inserted_count:,} were there already"
    )


def prune_cache(admins: Sequence[CacheAdmin], cache_filter: CacheFilter, is_confirmed: bool) -> str:
    """Delete the matching responses, or only count them unless `is_confirmed`."""
    if cache_filter.is_empty:
        raise InputError(
            "cache prune requires --model, --run or --older-than; use --model '*' for all answers"
        )
    # A fleet run also reads the local cache, so a response must be deleted from every database.
    matched_keys = {entry.key for admin in admins for entry in cache_filter.iter_matches(admin)}
    descriptions = []
    for admin in admins:
        stored_keys = (key for batch in admin.scan_responses() for key, _ in batch)
        keys = [key for key in stored_keys if key in matched_keys]
        if is_confirmed:
            admin.delete_responses(keys)
        descriptions.append(f"{len(keys):,} answers from {admin.address}")
    if not is_confirmed:
        return f"This would delete {' and '.join(descriptions)}. Add --yes to confirm."
    return f"Deleted {' and '.join(descriptions)}"


def _open_export_file(path: Path, mode: str, *, is_gzipped: bool) -> IO[str]:
    opener: Any = gzip.open if is_gzipped else open
    file: IO[str] = opener(path, mode, encoding="utf-8", newline="\n")
    return file


def _read_export_file(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each response's key and stored JSON. Raises InputError for an invalid file."""
    line_number = 1
    try:
        with _open_export_file(path, "rt", is_gzipped=path.suffix == ".gz") as file:
            header = _EXPORT_HEADER.match(file.readline(_MAX_HEADER_LENGTH))
            if not header:
                raise InputError(f"{path} was not written by `evalfleet cache export`")
            if int(header[1]) > STORAGE_FORMAT:
                raise InputError(f"{path} has format {header[1]}: upgrade evalfleet to read it")
            for line in file:
                line_number += 1
                export_line = _ExportLine.model_validate_json(line)
                yield export_line.key, export_line.answer.to_stored_json()
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise InputError(f"{path}:{line_number}: invalid answer record: {reason}") from None
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {error}") from None
