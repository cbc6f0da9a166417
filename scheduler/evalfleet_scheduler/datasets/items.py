"""Builds a dataset's test items and example pool from its tables, validated against the task."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from evalfleet_scheduler.datasets.content_hashes import (
    hash_column_values,
    hash_normalized_texts,
    hash_rows,
    mix_hashes,
)
from evalfleet_scheduler.datasets.gold_reader import TableGoldReader
from evalfleet_scheduler.datasets.loader import LoadedTable, read_data_files
from evalfleet_scheduler.datasets.row_errors import format_row_locations
from evalfleet_scheduler.datasets.splits import (
    compute_fold_indexes,
    compute_holdout_mask,
    compute_test_mask,
)
from evalfleet_scheduler.datasets.table import Table, to_text, unwrap_singleton
from evalfleet_schemas.config.dataset import Dataset
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import InputError
from evalfleet_tasks.registry import get_task_type
lazy from evalfleet_scheduler.datasets.option_order import refers_to_positions, shuffle_item_options

_MAX_BREAKDOWN_COLUMNS = 100
_MAX_BREAKDOWN_MEAN_LENGTH = 100  # characters; longer values are free text, not categories
_BREAKDOWN_SAMPLE_SIZE = 100  # rows over which the mean length is measured


@dataclass(frozen=True)
class Items:
    """Labelled items, sorted by content hash, so that any prefix is a random sample.

    The columns of `frame` are `row` (the index in `table`), `input`, `gold`, `_content_hash`
    (equal for duplicates) and `variant` (a hash of the other columns, which orders items with
    equal inputs). It may also have `part`, `cluster`, `group`, `options` and `references`.
    """

    table: Table
    frame: pl.DataFrame

    def __len__(self) -> int:
        return self.frame.height

    @cached_property
    def column_lists(self) -> dict[str, list[Any]]:
        """The frame's columns as lists, for fast access by item index."""
        return self.frame.to_dict(as_series=False)

    def get_item_location(self, index: int) -> str:
        return self.table.get_row_location(self.frame["row"][index])

    def get_references(self, index: int) -> list[str]:
        references = self.column_lists.get("references")
        return list(references[index]) if references else [self.column_lists["gold"][index]]

    def filter(self, predicate: pl.Expr | pl.Series) -> Items:
        return replace(self, frame=self.frame.filter(predicate))

    def head(self, limit: int | None) -> Items:
        return replace(self, frame=self.frame.head(limit)) if limit else self

    def select_breakdown_columns(self, input_column: str) -> pl.DataFrame:
        """Return `row`, and as `data.NAME` each column by which scores can be grouped."""
        rows = self.frame["row"].sort()
        columns = {"row": rows}
        for name in _list_flattened_columns(self.table)[:_MAX_BREAKDOWN_COLUMNS]:
            with suppress(InputError):  # a nested field that is null in every row
                values = self.table.get_values(name)
                if name != input_column and _has_short_values(values):
                    texts = [to_text(values[row]) for row in rows]
                    columns[f"data.{name}"] = pl.Series(texts, dtype=pl.String)
        return pl.DataFrame(columns)

    def compute_random_ranks(self, seed: int) -> pl.Series:
        """Return a sort key for each item that depends only on its content hash and `seed`."""
        return pl.Series("rank", mix_hashes(self.frame["_content_hash"].to_numpy(), seed))

    def assign_folds(self, fold_count: int) -> pl.Series:
        """Return each item's fold index. Duplicates, and the items of a cluster, share a fold."""
        return compute_fold_indexes(self.frame, fold_count)

    def shuffle_options(self, seed: int) -> Items:
        """Return the items with their options permuted by `seed`, and the gold letters updated."""
        shuffled_options, gold_letters = [], []
        rows = self.frame.select("_content_hash", "options", "gold").iter_rows()
        for content_hash, options, gold in rows:
            options, gold = shuffle_item_options(options, gold, content_hash ^ (seed << 64))
            shuffled_options.append(options)
            gold_letters.append(gold)
        frame = self.frame.with_columns(
            options=pl.Series(shuffled_options), gold=pl.Series(gold_letters)
        )
        return replace(self, frame=frame)


@dataclass(frozen=True)
class DatasetSplits:
    """A dataset's test items, and the pool from which few-shot examples are drawn."""

    test: Items
    pool: Items
    has_train: bool  # False if the pool consists of the test items
    test_content_hashes: pl.Series  # of all test items, before `--limit` and the holdout
    notes: list[str]  # warnings about the data
    file_hashes: dict[str, str]  # SHA-256 by path

    @cached_property
    def training_pool(self) -> Items:
        """The pool without duplicates of test items, for baselines and fitted thresholds."""
        return self.pool.filter(~pl.col("_content_hash").is_in(self.test_content_hashes.implode()))


def load_dataset(
    name: str,
    dataset: Dataset,
    task: Task,
    base_directory: Path,
    use_holdout: bool = False,
    prompt_columns: Sequence[str] = (),
) -> DatasetSplits:
    """Read and validate the dataset's files, and apply its `split` and `holdout`.

    `use_holdout` returns the held-out items as the test items. `prompt_columns` are the columns
    that every prompt shows: items that differ in them are not duplicates.
    """
    loaded_tables = [
        read_data_files(files, dataset, base_directory)
        for files in (dataset.test, dataset.train)
        if files
    ]
    item_sets = [_build_items(loaded_table, dataset, task) for loaded_table in loaded_tables]
    warnings = [note for items in item_sets for note in _describe_gold_values(items, dataset)]
    item_sets = _sort_by_content_hash(item_sets, dataset, prompt_columns)
    test = item_sets[0]
    train = item_sets[1] if dataset.train else None
    if dataset.split:
        has_labels = get_task_type(task).has_labels
        is_test = compute_test_mask(test.frame, dataset.split, dataset.seed, has_labels)
        train = test.filter(~is_test)
        test = test.filter(is_test)
    warnings += _find_data_warnings(test, train, task)
    notes = [f"{name}: {warning}" for warning in warnings]
    pool = test if train is None else train
    test_hashes = test.frame["_content_hash"]
    if dataset.holdout:
        is_held_out = compute_holdout_mask(test.frame, dataset.holdout, dataset.seed)
        pool = pool.filter(
            ~pl.col("_content_hash").is_in(test_hashes.filter(is_held_out).implode())
        )
        test = test.filter(is_held_out if use_holdout else ~is_held_out)
    if not len(test):
        raise InputError(f"{test.table.name}: too few items for this `split` or `holdout`")
    file_hashes: dict[str, str] = {}
    for loaded_table in loaded_tables:
        file_hashes |= loaded_table.file_hashes
    return DatasetSplits(test, pool, train is not None, test_hashes, notes, file_hashes)


def _list_flattened_columns(table: Table) -> list[str]:
    """Return the column names, with a column of objects replaced by `column.key` for each key."""
    names: list[str] = []
    for name, values in table.columns.items():
        if isinstance(values[0], dict) and "." not in name:
            names += [f"{name}.{key}" for key in values[0]]
        else:
            names.append(name)
    return names


def _has_short_values(values: Sequence[Any]) -> bool:
    sample = values[:_BREAKDOWN_SAMPLE_SIZE]
    return sum(len(to_text(value)) for value in sample) <= _MAX_BREAKDOWN_MEAN_LENGTH * len(sample)


def _build_items(loaded_table: LoadedTable, dataset: Dataset, task: Task) -> Items:
    """Return the items in file order, each hashed by its input and options."""
    table = loaded_table.table
    gold_reader = TableGoldReader(table, dataset, task)
    rows = pl.Series(gold_reader.row_indexes, dtype=pl.Int64)
    inputs = pl.Series(table.get_texts(dataset.input), dtype=pl.String).gather(rows)
    for row in rows.filter(inputs.str.strip_chars() == ""):
        gold_reader.errors.add_error(
            row, f"{dataset.input!r} is empty; fill it in, or delete the row"
        )
    frame = pl.DataFrame({"input": inputs} | gold_reader.read_gold_columns())
    for name, column in (("part", loaded_table.subset_column), ("cluster", dataset.cluster)):
        if column:
            frame = frame.with_columns(pl.Series(name, table.get_texts(column), pl.String)[rows])
    if dataset.by:
        groups = [unwrap_singleton(value).strip() for value in table.get_values(dataset.by)]
        frame = frame.with_columns(pl.Series("group", groups, pl.String)[rows])
    contents = inputs + frame["options"].list.sort().list.join(" ") if dataset.options else inputs
    content_hashes = pl.Series(hash_normalized_texts(contents))
    return Items(table, frame.with_columns(row=rows, _content_hash=content_hashes))


def _describe_gold_values(items: Items, dataset: Dataset) -> list[str]:
    """Return the reader's notes about the gold columns, and a note about any skipped rows."""
    table = items.table
    gold_columns = [table.resolve_column(name)[0] for name in dataset.gold_columns]
    notes = [table.column_notes[name] for name in gold_columns if name in table.column_notes]
    if len(items) < table.row_count:
        skipped_rows = sorted(set(range(table.row_count)) - set(items.frame["row"]))
        notes.append(
            f"empty_gold: skipped {len(skipped_rows):,} of {table.row_count:,} rows, which have no "
            f"gold value: {format_row_locations(table, skipped_rows)}"
        )
    return notes


def _sort_by_content_hash(
    item_sets: list[Items], dataset: Dataset, prompt_columns: Sequence[str]
) -> list[Items]:
    """Finalize the content hashes of the test and train items, and sort each set by them."""
    frames = [items.frame for items in item_sets]
    if prompt_columns:
        frames = _include_prompt_columns_in_hashes(item_sets, prompt_columns)
    sorted_sets = []
    for items, frame in zip(item_sets, frames, strict=True):
        frame = frame.with_columns(variant=_hash_duplicate_rows(items, dataset))
        sorted_sets.append(
            Items(items.table, frame.sort("_content_hash", "input", "variant", "row"))
        )
    return sorted_sets


def _include_prompt_columns_in_hashes(
    item_sets: list[Items], prompt_columns: Sequence[str]
) -> list[pl.DataFrame]:
    """Return frames in which equal inputs have different hashes if `prompt_columns` differ.

    Other items keep the hash of their input alone, so that editing a prompt does not reorder them.
    """
    frames = [
        items.frame.with_columns(
            columns_hash=hash_rows(items.table, items.frame["row"], prompt_columns)
        )
        for items in item_sets
    ]
    distinct_pairs = pl.concat(
        frame.select("_content_hash", "columns_hash") for frame in frames
    ).unique()
    input_hashes = distinct_pairs["_content_hash"]
    is_ambiguous = pl.col("_content_hash").is_in(
        input_hashes.filter(input_hashes.is_duplicated()).implode()
    )
    combined_hash = pl.col("_content_hash") ^ pl.col("columns_hash")
    content_hash = pl.when(is_ambiguous).then(combined_hash).otherwise("_content_hash")
    return [frame.with_columns(_content_hash=content_hash).drop("columns_hash") for frame in frames]


def _hash_duplicate_rows(items: Items, dataset: Dataset) -> pl.Series:
    """Return a hash of the non-gold columns for each item whose input repeats, and 0 for others."""
    table = items.table
    gold_columns = [table.resolve_column(name)[0] for name in dataset.gold_columns]
    columns = table.source_columns or table.columns
    other_columns = [values for name, values in columns.items() if name not in gold_columns]
    duplicate_indexes = items.frame["_content_hash"].is_duplicated().arg_true()
    row_hashes = hash_column_values(other_columns, items.frame["row"][duplicate_indexes])
    return pl.zeros(len(items), pl.UInt64, eager=True).scatter(duplicate_indexes, row_hashes)


def _find_data_warnings(test: Items, train: Items | None, task: Task) -> list[str]:
    warnings = []
    duplicates = test.frame.filter(pl.col("_content_hash").is_duplicated())
    groups = duplicates.group_by("_content_hash").agg(pl.n_unique("gold"))
    if duplicate_count := duplicates.height - groups.height:
        warnings.append(
            f"duplicates: {duplicate_count:,} test items repeat another's input; each is scored"
        )
    if conflict_count := (groups["gold"] > 1).sum():
        warnings.append(
            f"conflicting labels: {conflict_count:,} test inputs have more than one gold value"
        )
    if train and (
        overlap_count := test.frame.join(train.frame, on="_content_hash", how="semi").height
    ):
        warnings.append(
            f"overlap: {overlap_count:,} test items are also in the train file; "
            "none is used as its own example"
        )
    if task.shuffle and (
        fixed_count := sum(map(refers_to_positions, test.frame["options"].to_list()))
    ):
        warnings.append(
            f"shuffle: {fixed_count:,} test items keep their order, because an option refers to "
            'the others by position, as in "A and B" or "none of the above"'
        )
    return warnings + get_task_type(task).get_dataset_warnings(test.frame["gold"].to_list())
