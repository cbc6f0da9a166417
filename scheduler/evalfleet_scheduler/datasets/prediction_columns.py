"""Infers which column of a predictions file holds the predictions, if the evidence is strong."""

import re
from collections.abc import Sequence

from evalfleet_scheduler.datasets.prediction_ids import read_ids
from evalfleet_scheduler.datasets.table import Table, has_columns, normalize_name
from evalfleet_schemas.config.dataset import Dataset
from evalfleet_schemas.errors import InputError


def _compile_words(words: str) -> re.Pattern[str]:
    """Return a pattern that finds one of `words`, or its plural, in a normalized name."""
    return re.compile(rf"(?<![a-z])({'|'.join(words.split())})s?(?![a-z])")


# Only a model's output has such a name.
_PREDICTION_NAME = _compile_words(
    r"""prediction predicted predict pred filtered_resp generated generation hypothesis
    (model|llm|actual)_?(output|answer|response|reply|label)"""
)
# Datasets use these for their gold values too.
_REPLY_NAME = _compile_words("reply response output completion")
_ANSWER_NAME = _compile_words("answer label class")
_GOLD_NAME = _compile_words("gold target reference expected truth true correct ideal")
_METADATA_NAME = re.compile(
    r"(^|_)(id|tokens?|time|timestamp|date|latency|ms|seconds|duration|cost|confidence|length|count"
    r"|prob|proba|probs|probability|logprobs?|hash|status|seed|temperature|model_name)$"
)


def is_prediction_name(name: str) -> bool:
    """Return whether the name alone suggests predictions, whatever the other columns are."""
    name = normalize_name(name)
    is_match = _PREDICTION_NAME.search(name) or _REPLY_NAME.search(name)
    return bool(is_match) and not _GOLD_NAME.search(name) and not _METADATA_NAME.search(name)


def is_answer_name(name: str) -> bool:
    return bool(_ANSWER_NAME.search(normalize_name(name)))


def infer_prediction_column(
    table: Table,
    columns: list[str],
    dataset_table: Table,
    dataset: Dataset,
    dataset_rows: Sequence[int],
) -> str:
    """Return the only plausible one of `columns`, or raise an InputError that lists them.

    `dataset_rows` has the index in `dataset_table` of each row of `table`.
    """

    def is_copy(name: str, dataset_column: str) -> bool:
        dataset_values = read_ids(dataset_table, dataset_column)
        pairs = zip(read_ids(table, name), dataset_rows, strict=True)
        are_equal = [
            value.casefold() == dataset_values[row].casefold() for value, row in pairs if value
        ]
        return bool(are_equal) and all(are_equal)

    gold_columns = dataset.gold_columns
    gold_copies = [name for name in columns if any(is_copy(name, gold) for gold in gold_columns)]
    data_copies = [
        name
        for name in columns
        if has_columns(dataset_table.columns, [name]) and is_copy(name, name)
    ]
    candidates = [name for name in columns if name not in data_copies]
    column = _select_column(table, candidates, gold_columns, gold_copies)
    # Beside the input, a lone column of gold values is more likely the data than a perfect run.
    may_be_data = bool(gold_copies) and has_columns(table.columns, [dataset.input])
    if not column and len(columns) == 1 and not may_be_data:
        column = columns[0]
    if column:
        return column
    message = f"{table.name}: specify with --column which of {columns} has the predictions"
    if gold_copies:
        message += f"; {gold_copies[0]!r} equals the gold column, and may be a copy of it"
    raise InputError(message)


def _is_metadata(table: Table, name: str) -> bool:
    if normalize_name(name) == "model":  # the model's name, or else its answers
        return len(set(read_ids(table, name))) == 1
    return bool(_METADATA_NAME.search(normalize_name(name)))


def _drop_attributes_of_answer(columns: list[str], gold_columns: Sequence[str]) -> list[str]:
    """Remove columns that describe one with the gold's name, as `spoilerType` does `spoiler`."""
    attribute_names = {
        normalize_name(f"{name}{separator}{suffix}")
        for name in columns
        if has_columns(gold_columns, [name])
        for separator in ("", "_")
        for suffix in ("type", "kind")
    }
    return [name for name in columns if normalize_name(name) not in attribute_names]


def _select_column(
    table: Table, columns: list[str], gold_columns: Sequence[str], gold_copies: list[str]
) -> str | None:
    columns = [name for name in columns if not _is_metadata(table, name)]
    columns = _drop_attributes_of_answer(columns, gold_columns)
    named_columns = list(filter(is_prediction_name, columns))
    if not named_columns:
        is_weak = len(columns) != 1 or bool(gold_copies)
        return None if is_weak or _GOLD_NAME.search(normalize_name(columns[0])) else columns[0]
    if len({tuple(read_ids(table, name)) for name in named_columns}) > 1:
        return None
    column = named_columns[0]
    if _PREDICTION_NAME.search(normalize_name(column)):
        return column
    other_columns = [name for name in columns if name not in (*named_columns, *gold_copies)]
    if column in gold_copies or has_columns(gold_columns, [column]):
        return None if other_columns else column
    has_other_answer = any(
        normalize_name(name) == "answer" or has_columns(gold_columns, [name])
        for name in other_columns
    )
    return None if has_other_answer else column
