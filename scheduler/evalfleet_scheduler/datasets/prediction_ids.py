"""Matches the rows of a predictions file to a dataset's rows, by id or by position."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property

from evalfleet_scheduler.datasets.table import Table, has_columns, normalize_name, unwrap_singleton
from evalfleet_schemas.errors import InputError

ROW_COLUMN = "row"  # the zero-based row index, which a dataset need not have as a column
KEY_COLUMN = "key"  # of an object from ids to predictions
HARNESS_COLUMN = "filtered_resps"  # of lm-evaluation-harness: a result for each request

_ID_COLUMNS = ("uuid", "id", ROW_COLUMN)  # in order of precedence
_HARNESS_ID_COLUMN = "doc_id"  # the row index
_INDEX_COLUMNS = ("index", "idx")


class RowMatcher:
    """Finds the ids of `dataset_table` in the table of a predictions file."""

    def __init__(self, dataset_table: Table, input_column: str) -> None:
        self._dataset_table = dataset_table
        self._input_column = input_column
        self._row_numbers = list(map(str, range(dataset_table.row_count)))

    def are_mostly_ids(self, keys: Collection[str]) -> bool:
        """Return whether over half of `keys` are row numbers, or values of one column of ids."""
        id_sets = [set(self._row_numbers), *self._id_columns.values()]
        return any(2 * sum(key.strip() in ids for key in keys) > len(keys) for ids in id_sets)

    def infer_id_column(self, table: Table, candidates: Sequence[str]) -> str | None:
        """Return the column that identifies rows, or None if only their order can match them.

        `candidates` are the columns that may be ids without having a standard name.
        """
        if table.columns.keys() >= {_HARNESS_ID_COLUMN, HARNESS_COLUMN}:
            return _HARNESS_ID_COLUMN
        columns = [name for name in table.columns if name != table.index_column]
        for name in (*_ID_COLUMNS, self._input_column):
            if has_columns(columns, [name]) and (name == ROW_COLUMN or self._has_column(name)):
                return name
        candidates = [name for name in candidates if name != table.index_column]
        for name in candidates:
            if has_columns(self._id_columns, [name]):
                return name
        for name in candidates:
            if re.search(r"(^|_)(uu)?id$", normalize_name(name)):
                return name
        index_columns = (name for name in candidates if has_columns(_INDEX_COLUMNS, [name]))
        index_column = table.index_column or next(index_columns, None)
        return index_column if index_column and self._is_id_index(table, index_column) else None

    def match_rows(self, table: Table, id_column: str, is_explicit: bool) -> list[list[int]]:
        """Return the dataset's rows for each row of `table`. `is_explicit` is True for --id."""
        row_ids = read_ids(table, id_column)
        dataset_ids = self._find_dataset_ids(table, id_column, set(row_ids), is_explicit)
        rows_by_id: dict[str, list[int]] = {}
        for row, row_id in enumerate(dataset_ids):
            rows_by_id.setdefault(row_id, []).append(row)
        dataset_name = self._dataset_table.name
        if len(rows_by_id) < len(dataset_ids) and not self._are_inputs(dataset_ids):
            raise InputError(f"{dataset_name}: {id_column!r} repeats, so it cannot be the --id")
        for row, row_id in enumerate(row_ids):
            if row_id not in rows_by_id:
                raise InputError(
                    f"{table.get_row_location(row)}: "
                    f"no row of {dataset_name} has the {id_column} {row_id!r:.80}"
                )
        matches = [rows_by_id[row_id] for row_id in row_ids]
        self._check_inputs(table, id_column, matches)
        return matches

    @cached_property
    def _id_columns(self) -> dict[str, set[str]]:
        """The values of the input column, and of each column in which no value repeats."""
        table = self._dataset_table
        id_columns = {}
        for name in table.columns:
            if not isinstance(table.columns[name][0], dict):
                ids = set(read_ids(table, name))
                if len(ids) == table.row_count:
                    id_columns[name] = ids
        input_column, keys = table.resolve_column(self._input_column)
        name = self._input_column if keys else input_column
        return id_columns | {name: set(read_ids(table, name))}

    def _has_column(self, name: str) -> bool:
        return has_columns(self._dataset_table.columns, [name])

    def _are_inputs(self, dataset_ids: list[str]) -> bool:
        return dataset_ids == read_ids(self._dataset_table, self._input_column)

    def _find_columns_with_ids(self, ids: set[str]) -> list[str]:
        """Return the dataset's columns that have all of `ids`; only the id columns, if any do."""
        matches = [name for name, values in self._id_columns.items() if ids <= values]
        return [name for name in matches if self._is_id_name(name)] or matches

    def _is_id_name(self, name: str) -> bool:
        is_index = name == self._dataset_table.index_column
        return is_index or bool(re.search(r"(^|_)(q|uu)?id$|^(idx|index)$", normalize_name(name)))

    def _is_id_index(self, table: Table, column: str) -> bool:
        """Return whether an index identifies rows. Raises InputError if it may or may not.

        pandas writes an index that either refers to the data or merely counts the predictions.
        """
        row_ids = read_ids(table, column)
        id_columns = self._find_columns_with_ids(set(row_ids))
        if row_ids == self._row_numbers:
            is_ambiguous = any(
                self._is_id_name(name) and read_ids(self._dataset_table, name) != row_ids
                for name in id_columns
            )
        elif id_columns or column == KEY_COLUMN or len(row_ids) != len(self._row_numbers):
            is_counter = row_ids == self._row_numbers[: len(row_ids)] and column != KEY_COLUMN
            return not is_counter
        else:
            is_ambiguous = set(row_ids) == set(self._row_numbers)
        if is_ambiguous:
            id_name = id_columns[0] if id_columns and column == KEY_COLUMN else column
            raise InputError(
                f"{table.name}: {column!r} and the order of the rows match the predictions to "
                f"different rows of {self._dataset_table.name}; specify `--id {id_name}` to use "
                f"its values, or `--id {ROW_COLUMN}` to use the order"
            )
        return False

    def _find_dataset_ids(
        self, table: Table, id_column: str, row_ids: set[str], is_explicit: bool
    ) -> list[str]:
        """Return the dataset's ids: a column of that name or with those values, or row numbers."""
        is_index = id_column == table.index_column
        if self._has_column(id_column) and (is_explicit or not is_index):
            return read_ids(self._dataset_table, id_column)
        is_harness_id = id_column == _HARNESS_ID_COLUMN and HARNESS_COLUMN in table.columns
        if normalize_name(id_column) == ROW_COLUMN or is_harness_id:
            return self._row_numbers
        matches = self._find_columns_with_ids(row_ids)
        if len(matches) == 1:
            return read_ids(self._dataset_table, matches[0])
        is_row_number = is_index or has_columns([_HARNESS_ID_COLUMN, *_INDEX_COLUMNS], [id_column])
        if not matches and (is_row_number or (is_explicit and row_ids == set(self._row_numbers))):
            return self._find_closest_ids(row_ids)
        raise InputError(
            f"{table.name}: {self._dataset_table.name} has no column {id_column!r}, and no single "
            "other column with those values. Rename it to match the dataset's id column, or to "
            "`row` if it holds 0-based row indexes"
        )

    def _find_closest_ids(self, row_ids: set[str]) -> list[str]:
        """Return the row numbers, unless a column has more of `row_ids`, to report the others."""
        counts = {name: len(row_ids & ids) for name, ids in self._id_columns.items()}
        name = max(counts, key=counts.__getitem__)
        if counts[name] > len(row_ids.intersection(self._row_numbers)):
            return read_ids(self._dataset_table, name)
        return self._row_numbers

    def _check_inputs(self, table: Table, id_column: str, matches: list[list[int]]) -> None:
        """Raise InputError if a prediction's copy of the input is that of another row."""
        for column in (self._input_column, f"doc.{self._input_column}"):
            copies: list[str] = []
            with suppress(InputError):  # the file has no such column
                copies = read_ids(table, column)
            inputs = read_ids(self._dataset_table, self._input_column) if copies else []
            valid_inputs = set(inputs)
            for row, (copy, dataset_rows) in enumerate(zip(copies, matches, strict=False)):
                if copy in valid_inputs and copy != inputs[dataset_rows[0]]:
                    raise InputError(
                        f"{table.get_row_location(row)}: its {id_column!r} and its {column!r} "
                        f"belong to different rows of {self._dataset_table.name}; specify "
                        f"`--id {column}` to match the rows by their input"
                    )


def read_ids(table: Table, column: str) -> list[str]:
    return [strip_zero_decimal(value).strip() for value in table.get_values(column)]


def strip_zero_decimal(value: object) -> str:
    """Convert `1.0` to `1`: pandas writes integers as floats if their column has a null."""
    text = unwrap_singleton(value)
    return re.sub(r"^\s*(-?\d+)\.0\s*$", r"\1", text) if ".0" in text else text
