"""Reads a predictions file for `evalfleet score`, and aligns its rows with a dataset's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evalfleet_scheduler.datasets.finish_reasons import COLUMN_NAMES, read_finish_reasons
from evalfleet_scheduler.datasets.formats.json_layouts import Records
from evalfleet_scheduler.datasets.gold_reader import TableGoldReader
from evalfleet_scheduler.datasets.loader import read_data_file
from evalfleet_scheduler.datasets.prediction_columns import (
    infer_prediction_column,
    is_answer_name,
    is_prediction_name,
)
from evalfleet_scheduler.datasets.prediction_ids import (
    HARNESS_COLUMN,
    KEY_COLUMN,
    ROW_COLUMN,
    RowMatcher,
    strip_zero_decimal,
)
from evalfleet_scheduler.datasets.table import Table, has_columns, normalize_name, to_text
from evalfleet_schemas.config.dataset import Dataset, File, FileFormat
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import InputError
from evalfleet_schemas.requests import Response
from evalfleet_tasks.protocols import TaskType
from evalfleet_tasks.registry import get_task_type
lazy from evalfleet_tasks.no_answer import NO_ANSWER


def read_predictions(
    path: str,
    dataset_table: Table,
    dataset: Dataset,
    task: Task,
    id_column: str | None,
    prediction_column: str | None,
    finish_column: str | None = None,
) -> tuple[list[Response], list[str]]:
    """Return a response for each row of `dataset_table`, and notes for the user.

    A row without a prediction gets an empty response. Column names that are None are inferred.
    """
    reader = _PredictionReader(dataset_table, dataset, task, id_column, prediction_column)
    return reader.read_file(File(path=path), finish_column)


class _PredictionReader:
    def __init__(
        self,
        dataset_table: Table,
        dataset: Dataset,
        task: Task,
        id_column: str | None,
        prediction_column: str | None,
    ) -> None:
        self._dataset_table = dataset_table
        self._dataset = dataset
        self._task_type = get_task_type(task)
        self._id_column = id_column
        self._prediction_column = prediction_column
        self._named_columns = [name for name in (id_column, prediction_column) if name]
        self._matcher = RowMatcher(dataset_table, dataset.input)
        self._gold_reader = TableGoldReader(dataset_table, dataset, task)
        self._scored_rows = self._gold_reader.row_indexes

    def read_file(self, file: File, finish_column: str | None) -> tuple[list[Response], list[str]]:
        table = self._read_table(file, finish_column)
        reserved_columns = [*self._named_columns, self._dataset.input, *self._dataset.gold_columns]
        finish_columns = _find_finish_columns(table, finish_column, reserved_columns)
        finishes = read_finish_reasons(table, finish_columns[0]) if finish_columns else None
        columns = [name for name in table.columns if not has_columns(finish_columns, [name])]
        id_column = self._find_id_column(table, columns)
        notes = []
        if id_column:
            matches = self._matcher.match_rows(table, id_column, bool(self._id_column))
        else:
            matches = [[row] for row in self._match_by_position(table)]
            notes.append(f"{table.name} is matched to the data by position, as there is no --id")
        column = self._prediction_column
        if not column:
            column = self._infer_prediction_column(table, columns, id_column, matches)
            notes.insert(0, f"the predictions are the column {column!r} of {file.path}")
        responses = [
            Response(text=reply, finish=finishes[row] if finishes else "stop")
            for row, reply in enumerate(self._read_replies(table, column))
        ]
        responses_by_row = _align_responses(table, id_column, responses, matches)
        if missing_count := sum(row not in responses_by_row for row in self._scored_rows):
            notes.append(
                f"{table.name} has no prediction for {missing_count:,} rows; they count as wrong"
            )
        if finish_columns:
            notes.append(f"the finish reasons are the column {finish_columns[0]!r} of {file.path}")
        rows = range(self._dataset_table.row_count)
        return [responses_by_row.get(row) or Response() for row in rows], notes

    def _read_table(self, file: File, finish_column: str | None) -> Table:
        if finish_column and has_columns(self._named_columns, [finish_column]):
            raise InputError(f"--finish-column {finish_column} is also given as --id or --column")
        header = [name for name in (*self._named_columns, finish_column) if name]
        line_column = self._prediction_column or "prediction"
        return read_data_file(
            file, FileFormat(), Path(), header, line_column, self._parse_bare_predictions
        )[0]

    def _parse_bare_predictions(self, document: Any) -> Records | None:
        """Read a JSON list of answers, or an object from ids to answers. None if it is neither."""
        column = self._prediction_column or "prediction"
        if isinstance(document, dict) and len(document) == 1:
            ((key, value),) = document.items()
            if is_prediction_name(key) and isinstance(value, dict):
                document = value
        if isinstance(document, list) and document:
            is_bare = not any(isinstance(value, dict) for value in document) and (
                self._task_type.is_json or not any(isinstance(value, list) for value in document)
            )
            return Records([{column: value} for value in document]) if is_bare else None
        if not isinstance(document, dict) or not self._matcher.are_mostly_ids(document):
            return None
        key_column = self._id_column or KEY_COLUMN
        rows = [
            {key_column: key} | (value if self._is_record(value) else {column: value})
            for key, value in document.items()
        ]
        return Records(rows, index_column=key_column)

    def _is_record(self, value: Any) -> bool:
        """Return whether `value` contains a prediction, as opposed to being one."""
        if not isinstance(value, dict):
            return False
        if not self._task_type.is_json:
            return True
        return any(is_prediction_name(key) or key == self._prediction_column for key in value)

    def _find_id_column(self, table: Table, columns: list[str]) -> str | None:
        if self._id_column:
            is_position = self._id_column == ROW_COLUMN and not has_columns(columns, [ROW_COLUMN])
            return None if is_position else self._id_column
        answer_columns = [*self._dataset.gold_columns, self._prediction_column or ""]
        candidates = [
            name
            for name in columns
            if not (is_prediction_name(name) or is_answer_name(name))
            and not has_columns(answer_columns, [name])
        ]
        return self._matcher.infer_id_column(table, candidates if len(columns) > 1 else [])

    def _match_by_position(self, table: Table) -> Sequence[int]:
        """Return the dataset's rows: all of them, or those that `empty_gold` does not skip."""
        row_count = self._dataset_table.row_count
        if table.row_count == len(self._scored_rows):
            return self._scored_rows
        if table.row_count != row_count:
            raise InputError(
                f"{table.name} has {table.row_count:,} predictions and {self._dataset_table.name} "
                f"{row_count:,} rows; name a column that both have with --id"
            )
        return range(row_count)

    def _infer_prediction_column(
        self, table: Table, columns: list[str], id_column: str | None, matches: list[list[int]]
    ) -> str:
        key_columns = [name for name in (id_column, table.index_column) if name]
        candidates = [name for name in columns if not has_columns(key_columns, [name])]
        dataset_rows = [rows[0] for rows in matches]
        return infer_prediction_column(
            table, candidates, self._dataset_table, self._dataset, dataset_rows
        )

    def _read_replies(self, table: Table, column: str) -> list[str]:
        values = table.get_values(column)
        if normalize_name(column) == HARNESS_COLUMN:
            values = [_unwrap_harness_result(table, row, value) for row, value in enumerate(values)]
        if self._dataset.empty_gold == "keep":  # as in the gold column, empty means no answer
            values = [self._get_empty_answer() if value in ("", []) else value for value in values]
        values = self._task_type.convert_predictions(values, self._gold_reader)
        replies = [_convert_to_reply(value, self._task_type) for value in values]
        class_names = self._get_class_names(table, column)
        return [class_names.get(reply, reply) for reply in replies]

    def _get_empty_answer(self) -> object:
        if self._task_type.is_free_text:
            return NO_ANSWER
        return [] if self._task_type.is_json and self._task_type.task.labels else ""

    def _get_class_names(self, table: Table, column: str) -> dict[str, str]:
        """Return the ClassLabel name of each class index, unless an index could be a label."""
        names = table.get_class_names(column)
        if not names and self._dataset.gold_columns:
            names = self._dataset_table.get_class_names(self._dataset.gold_columns[0])
        names_by_index = {str(index): name for index, name in enumerate(names or ())}
        labels = self._task_type.task.label_wordings
        return names_by_index if labels and names_by_index.keys().isdisjoint(labels) else {}


def _find_finish_columns(
    table: Table, finish_column: str | None, reserved_columns: list[str]
) -> list[str]:
    """Return the columns of finish reasons, in order of precedence.

    A standard name is ignored if it is in `reserved_columns`, such as the gold column.
    """
    standard_columns = [
        name
        for name in COLUMN_NAMES
        if has_columns(table.columns, [name]) and not has_columns(reserved_columns, [name])
    ]
    return [finish_column, *standard_columns] if finish_column else standard_columns


def _align_responses(
    table: Table, id_column: str | None, responses: list[Response], matches: list[list[int]]
) -> dict[int, Response]:
    """Return `responses`, one per row of `table`, by the dataset's rows that `matches` gives."""
    responses_by_row: dict[int, Response] = {}
    for row, (response, dataset_rows) in enumerate(zip(responses, matches, strict=True)):
        previous = responses_by_row.get(dataset_rows[0])
        if previous is None:
            responses_by_row |= dict.fromkeys(dataset_rows, response)
        elif previous != response and id_column:
            row_id = to_text(table.get_values(id_column)[row])
            raise InputError(
                f"{table.get_row_location(row)}: "
                f"another prediction has the {id_column} {row_id!r:.80}"
            )
    return responses_by_row


def _unwrap_harness_result(table: Table, row: int, value: Any) -> Any:
    if not isinstance(value, list):
        return value
    if len(value) != 1 or isinstance(value[0], list):
        raise InputError(
            f"{table.get_row_location(row)}: {HARNESS_COLUMN!r} has log-likelihoods or several "
            "results, and not one reply; specify a column of replies with --column"
        )
    return value[0]


def _convert_to_reply(value: object, task_type: TaskType) -> str:
    if task_type.is_json:
        return to_text(value)
    if isinstance(value, list):
        return (", " if task_type.has_options else " ").join(map(to_text, value))
    if isinstance(value, str) and (
        task_type.is_free_text or value in task_type.task.label_wordings
    ):
        return value
    return strip_zero_decimal(value)
