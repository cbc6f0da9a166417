"""`ResponseCache`, the SQLite database with this machine's responses and metadata."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from errno import ENOSPC
from pathlib import Path
from typing import Any

from platformdirs import user_data_path

from evalfleet_schemas.errors import InputError, StoreError
from evalfleet_schemas.requests import STORAGE_FORMAT

# The table and column names are part of the storage format. `answers` holds responses, `presence`
# heartbeats, `budgets` named states and `notes` metadata; `deaths` is a crash count.
_CREATE_TABLES_SQL = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS answers (key TEXT NOT NULL UNIQUE, answer TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS claims (key TEXT PRIMARY KEY, worker TEXT, deaths INT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS presence (id TEXT PRIMARY KEY, kind TEXT, status TEXT, until REAL);
CREATE TABLE IF NOT EXISTS budgets (name TEXT PRIMARY KEY, state TEXT);
PRAGMA user_version = {STORAGE_FORMAT};
COMMIT;
"""
_HAS_NO_TEXT = """substr(answer, 1, 8) != '{"text":'"""
SQL_IN_JSON_ARRAY = "IN (SELECT value FROM json_each(?))"


def get_data_directory() -> Path:
    return Path(os.environ.get("EVALFLEET_HOME") or user_data_path("evalfleet")).expanduser()


class ResponseCache:
    """The database in EVALFLEET_HOME, which the machine's processes share.

    It is called directly from the event loop: a thread would wait for the GIL after every row.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self.path = (directory or get_data_directory()) / "answers.sqlite"
        with self._translate_errors():
            self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._database = sqlite3.connect(self.path, timeout=60, isolation_level=None)
            (stored_format,) = self._database.execute("PRAGMA user_version").fetchone()
            if stored_format > STORAGE_FORMAT:
                raise InputError(
                    f"{self.path} has storage format {stored_format}: upgrade evalfleet to read it"
                )
            if not stored_format:
                self._create_tables()
            self._database.executescript(
                "PRAGMA synchronous = NORMAL; PRAGMA cache_size = -32768;"
                "PRAGMA wal_autocheckpoint = 8000;"
                "CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, note TEXT);"
                "CREATE INDEX IF NOT EXISTS answers_without_text "
                f"ON answers (key) WHERE {_HAS_NO_TEXT}"
            )

    def _create_tables(self) -> None:
        # Switching to WAL does not wait for a lock. If two processes race, one sets it for both.
        try:
            self._database.execute("PRAGMA journal_mode = WAL")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
        self._database.executescript(_CREATE_TABLES_SQL)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot use {self.path}: {error}. {_suggest_fix(error)}") from error

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._translate_errors(), self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield self._database

    def execute_query(self, query: str, *parameters: object) -> list[Any]:
        with self._translate_errors():
            return self._database.execute(query, parameters).fetchall()

    def find_cached_keys(self, keys: Sequence[str]) -> set[str]:
        rows = self.execute_query(
            f"SELECT key FROM answers WHERE key {SQL_IN_JSON_ARRAY}", json.dumps(keys)
        )
        return {key for (key,) in rows}

    def read_responses(self, keys: Sequence[str]) -> list[tuple[str, str]]:
        return self.execute_query(
            f"SELECT key, answer FROM answers WHERE key {SQL_IN_JSON_ARRAY}", json.dumps(keys)
        )

    def find_keys_without_text(self, keys: Sequence[str]) -> list[str]:
        """Return those of `keys` whose stored response has no `text` field."""
        table = "answers INDEXED BY answers_without_text"
        query = f"SELECT key FROM {table} WHERE {_HAS_NO_TEXT} AND key {SQL_IN_JSON_ARRAY}"
        return [key for (key,) in self.execute_query(query, json.dumps(keys))]

    def sum_tokens(self, model_id: str) -> tuple[float, float]:
        """Return the input and output tokens of all stored responses of a model."""
        totals = "total(json_extract(answer, '$.input_tokens')), "
        totals += "total(json_extract(answer, '$.output_tokens'))"
        query = f"SELECT {totals} FROM answers WHERE json_extract(answer, '$.asked') = ?"
        ((input_tokens, output_tokens),) = self.execute_query(query, model_id)
        return input_tokens, output_tokens

    def delete_responses(self, keys: Sequence[str]) -> None:
        self.execute_query(f"DELETE FROM answers WHERE key {SQL_IN_JSON_ARRAY}", json.dumps(keys))

    def insert_responses(self, entries: Iterable[tuple[str, str]]) -> int:
        """Insert the (key, JSON) pairs whose keys are new, and return their count."""
        with self.transaction() as database:
            return database.executemany(
                "INSERT OR IGNORE INTO answers VALUES (?, ?)", entries
            ).rowcount

    def scan_metadata(self, prefix: str) -> dict[str, str]:
        """Return the metadata whose name starts with `prefix`, such as open batches, by name."""
        query = "SELECT name, note FROM notes WHERE name BETWEEN ? AND ?"
        return dict(self.execute_query(query, prefix, prefix + "\U0010ffff"))

    def set_metadata(self, name: str, text: str | None) -> None:
        """Set a metadata entry, or delete it if `text` is None."""
        if text is None:
            self.execute_query("DELETE FROM notes WHERE name = ?", name)
        else:
            self.execute_query("INSERT OR REPLACE INTO notes VALUES (?, ?)", name, text)

    def close(self) -> None:
        self._database.close()


def _suggest_fix(error: Exception) -> str:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # the primary result code
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return (
            "The file is corrupt. Move it aside to start a new one, or rebuild it with "
            "`sqlite3 OLD_FILE .recover | sqlite3 NEW_FILE` to keep its answers."
        )
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        return "Another process has held the database lock for 60 s; stop that process."
    if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR) or getattr(error, "errno", 0) == ENOSPC:
        return "Free some space there, or set EVALFLEET_HOME to another directory."
    return "Check its permissions and the limit on open files, or change EVALFLEET_HOME."
