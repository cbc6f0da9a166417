"""Reads a data file, and infers the dataset and task sections of an experiment from it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalfleet.cli.init import column_names
from evalfleet.cli.init.column_profiles import Column, profile_columns
from evalfleet.cli.init.gold_column import check_given_gold, infer_gold_column
from evalfleet.cli.init.header_detection import detect_header
from evalfleet.cli.init.inference_types import ColumnRoles, InferenceError, InferenceOptions
from evalfleet.cli.init.input_columns import select_inputs
from evalfleet.cli.init.option_columns import (
    find_named_options,
    find_positional_options,
    select_text_field,
)
from evalfleet.cli.init.task_inference import infer_task
from evalfleet_scheduler.datasets.loader import read_data_file
from evalfleet_scheduler.datasets.table import Table
from evalfleet_schemas.config.dataset import File, FileFormat
from evalfleet_schemas.errors import InputError, format_suggestion
from evalfleet_tasks.registry import TASK_TYPES
from evalfleet_tasks.types.choice import are_option_letters

_RECORD_FILE_NAME = re.compile(r"\.(?:jsonl?|ndjson|parquet|pq)(?:\.gz)?(?:\?.*)?$", re.I)


@dataclass(frozen=True)
class InferredDataset:
    table: Table
    roles: ColumnRoles
    dataset: dict[str, Any]  # the keys of the experiment's dataset section
    task: dict[str, Any]  # the keys of its task section
    instruction: str | None  # for the prompts, if the data suggests a specific one
    answer_noun: str | None  # likewise
    notes: list[str]


def infer_dataset(
    path: str, file_format: FileFormat, given: InferenceOptions, train_path: str | None = None
) -> InferredDataset:
    """Read the file at `path`, and infer what `given` leaves open. Raises InputError."""
    if given.task_type and given.task_type not in TASK_TYPES:
        hint = format_suggestion(given.task_type, TASK_TYPES)
        raise InputError(f"--task: no task type {given.task_type!r}; {hint}")
    table, file_format, notes = _read_table(path, file_format, given)
    with _attach_file_name(table):
        roles = _assign_roles(table, given, notes)
    dataset = file_format.model_dump(exclude_defaults=True)
    dataset |= {"input": _get_source_path(table, roles.input), "gold": roles.gold.name}
    if roles.options:
        dataset["options"] = [column.name for column in roles.options]
    train_gold = None
    if train_path:
        required_columns = [roles.input.name, roles.gold.name]
        train_table, _ = read_data_file(
            File(path=train_path), file_format, Path(), required_columns
        )
        train_gold = Column(train_table, roles.gold.name)
    inferred = infer_task(table, roles, train_gold, given, Path(path))
    if not given.task_type:
        with _attach_file_name(table):
            _check_no_options_omitted(roles, inferred.task)
    return InferredDataset(
        table,
        roles,
        dataset | inferred.dataset,
        inferred.task,
        inferred.instruction,
        inferred.answer_noun,
        notes + inferred.notes,
    )


@contextmanager
def _attach_file_name(table: Table) -> Iterator[None]:
    try:
        yield
    except InferenceError as error:
        raise InputError(f"{table.name}: {error}") from None


def _read_table(
    path: str, file_format: FileFormat, given: InferenceOptions
) -> tuple[Table, FileFormat, list[str]]:
    """Return the table, the format that reads it, and notes.

    The columns of a file without a header are named column1, column2 and so on.
    """
    names = [*given.input_columns, *filter(None, [given.gold_column]), *given.option_columns]
    header_names = [name for name in names if not re.fullmatch(r"column\d+", name)]
    table, _ = read_data_file(File(path=path), file_format, Path(), header_names)
    if header_names or file_format.columns or _RECORD_FILE_NAME.search(path):
        return table, file_format, []
    has_header = detect_header([Column(table, name) for name in table.columns])
    if has_header is None and not names:
        note = "the first row was read as the header; if it is an item, give --columns"
        return table, file_format, [note]
    if has_header:
        return table, file_format, []
    columns = [f"column{index + 1}" for index in range(len(table.columns))]
    file_format = file_format.model_copy(update={"columns": columns})
    table, _ = read_data_file(File(path=path), file_format, Path())
    return table, file_format, ["the file has no header; --columns names its columns"]


def _assign_roles(table: Table, given: InferenceOptions, notes: list[str]) -> ColumnRoles:
    """Select the gold, option and input columns, in that order, and append to `notes`."""
    columns = profile_columns(table)
    given_inputs = [_find_column(table, columns, name) for name in given.input_columns]
    options = [
        select_text_field(table, _find_column(table, columns, name))
        for name in given.option_columns
    ]
    gold = _find_column(table, columns, given.gold_column) if given.gold_column else None
    if len(columns) < 2 and not (gold and given_inputs):
        raise InputError(
            f"{table.name} has only one column; an input and a gold column are required"
        )
    may_have_options = not given.task_type or TASK_TYPES[given.task_type].has_options
    if may_have_options and not options:
        options = find_named_options(table, columns, [*given_inputs, *filter(None, [gold])])
    if gold:
        gold = select_text_field(table, gold)
        notes += check_given_gold(gold, columns, has_options=bool(options))
    else:
        gold = infer_gold_column(table, columns, given_inputs, options)
    if may_have_options and not options:
        options = find_positional_options(columns, gold)
    selection = select_inputs(columns, given_inputs, gold, options)
    notes += selection.notes
    is_named = column_names.is_gold_name(gold.key) or gold.name in table.suggested_gold
    if not (given.gold_column or is_named or gold.parent):
        notes.append(f"{gold.name} is taken as the gold column; if it is not, give --gold")
    return ColumnRoles(
        selection.input_column, gold, options, selection.prompt_columns, selection.omitted_columns
    )


def _find_column(table: Table, columns: Sequence[Column], name: str) -> Column:
    """Return the column that the user named, as the file spells it. Raises InputError."""
    column_name, keys = table.resolve_column(name)
    path = ".".join([column_name, *keys])
    return next((column for column in columns if column.name == path), None) or Column(table, path)


def _get_source_path(table: Table, column: Column) -> str:
    """Return the path in the file of a column that the reader took out of an object."""
    for name, values in table.source_columns.items():
        is_flattened = name not in table.columns and isinstance(values[0], dict)
        if is_flattened and column.name in values[0] and column.name.isidentifier():
            return f"{name}.{column.name}"
    return column.name


def _check_no_options_omitted(roles: ColumnRoles, task: dict[str, Any]) -> None:
    """Raise if the gold values are letters that may refer to columns which no prompt shows."""
    if roles.options or not task.get("labels") or not are_option_letters(roles.gold.texts):
        return
    texts = [column for column in roles.omitted if not column_names.is_metadata_name(column.key)]
    if roles.input.is_question and len(texts) >= len(task["labels"]):
        raise InferenceError(
            f"{roles.gold.name!r} holds letters, so the items may have options (repeat --options "
            "for each, in order, or give --task classify)",
            "--options",
            texts,
        )
