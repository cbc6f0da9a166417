"""The report's error analysis: confusion matrices, and scores grouped by a column of the data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from evalfleet_collector.report.number_formats import DEFAULT_DECIMAL_COUNT, choose_decimal_count
from evalfleet_collector.statistics.ranking import get_ranking_metric
from evalfleet_collector.statistics.score_matrix import CellResult
from evalfleet_tasks.metrics.estimate import IntArray
from evalfleet_tasks.registry import get_metric, get_task_type
from evalfleet_tasks.scoring import IS_ANSWERED

MAX_CELLS = 60  # only this many of the best cells get breakdowns
MAX_COLUMNS = 12
MAX_GROUPS = 60
MAX_LABELS = 30
NO_PREDICTION_LABEL = "(no label)"
OTHER_VALUES_LABEL = "(all others)"
_MAX_UNBINNED_NUMBERS = 12  # a numeric column with more distinct values is binned by quintile
_MIN_MEAN_GROUP_SIZE = 3


class ItemGroup(NamedTuple):
    label: str
    item_indices: IntArray


def build_confusion_matrix(cell: CellResult) -> dict[str, Any] | None:
    """Count answers by gold label (rows) and prediction (columns), if the task is categorical.

    Beyond MAX_LABELS, the labels with the fewest errors are merged into one.
    """
    task = cell.score_matrix.task
    if not get_task_type(task).is_categorical:
        return None
    counts = cell.answers.filter(IS_ANSWERED).group_by("gold", "prediction").len("count")
    labels = list(task.label_wordings) or sorted(
        {*counts["gold"], *counts["prediction"].drop_nulls()}
    )
    if len(labels) > MAX_LABELS:
        is_error = pl.col("gold").ne_missing(pl.col("prediction"))
        error_counts = counts.group_by("gold").agg(pl.col("count").filter(is_error).sum())
        by_error_count = error_counts.sort("count", "gold", descending=True)["gold"]
        labels = [*by_error_count.head(MAX_LABELS), OTHER_VALUES_LABEL]
    columns = [*labels, NO_PREDICTION_LABEL] if counts["prediction"].has_nulls() else labels
    indices = {label: index for index, label in enumerate(labels)} | {None: len(labels)}
    other_index = len(labels) - 1
    matrix = [[0] * len(columns) for _ in labels]
    for gold, prediction, count in counts.iter_rows():
        matrix[indices.get(gold, other_index)][indices.get(prediction, other_index)] += count
    return {"rows": labels, "columns": columns, "counts": matrix}


def group_items_by_column(
    items: pl.DataFrame, required_columns: Sequence[str]
) -> dict[str, list[ItemGroup]]:
    """Group `items` by `required_columns`, then by each numeric or low-cardinality column."""
    groups_by_column = {}
    for name in dict.fromkeys([*required_columns, *items.columns]):
        is_required = name in required_columns
        values = items[name].cast(pl.String).fill_null("")
        numbers = values.cast(pl.Float64, strict=False)
        is_numeric = not numbers.has_nulls() and numbers.is_finite().all()
        distinct_count = values.n_unique()
        max_group_count = min(MAX_GROUPS, len(values) / _MIN_MEAN_GROUP_SIZE)
        if is_numeric and distinct_count > _MAX_UNBINNED_NUMBERS:
            groups = _group_by_quintile(numbers)
        elif is_required or 1 < distinct_count <= max_group_count:
            groups = _group_by_frequent_value(values)
        else:
            continue
        if is_required or len(groups) > 1:
            groups_by_column[name] = groups
        if len(groups_by_column) >= MAX_COLUMNS + len(required_columns):
            break
    return groups_by_column


def score_groups(cell: CellResult, groups: Sequence[ItemGroup]) -> list[list[float] | None]:
    """Return `[value, low, high]` of the ranking metric for each group, or None if undefined."""
    metric = get_ranking_metric(cell)
    is_bounded = get_metric(cell.score_matrix.task, metric).is_bounded
    scores: list[list[float] | None] = []
    for group in groups:
        estimate = cell.score_matrix.select_items(group.item_indices).estimate_metric(metric)
        if estimate:
            decimal_count = choose_decimal_count(is_bounded, [estimate.value])
            values = estimate.value, *estimate.compute_interval()
            scores.append(
                [round(value, max(DEFAULT_DECIMAL_COUNT, decimal_count) + 1) for value in values]
            )
        else:
            scores.append(None)
    return scores


def _group_by_quintile(numbers: pl.Series) -> list[ItemGroup]:
    quintile = (pl.col("value").rank("min") - 1) * 5 // pl.len()
    bins = (
        numbers.to_frame("value")
        .with_row_index()
        .group_by(quintile=quintile)
        .agg("index", low=pl.min("value"), high=pl.max("value"))
        .sort("quintile")
    )
    return [
        ItemGroup(f"{low:g} to {high:g}", np.array(indices))
        for _, indices, low, high in bins.iter_rows()
    ]


def _group_by_frequent_value(values: pl.Series) -> list[ItemGroup]:
    """Return a group for each of the MAX_GROUPS most frequent values, and one for the rest."""
    frame = values.to_frame("value")
    by_frequency = frame.group_by("value").len().sort("len", "value", descending=True)["value"]
    is_frequent = pl.col("value").is_in(by_frequency.head(MAX_GROUPS).implode())
    group_label = pl.when(is_frequent).then("value").otherwise(pl.lit(OTHER_VALUES_LABEL))
    groups = frame.with_row_index().group_by(group_label).agg("index").sort("value")
    return [
        ItemGroup(label or "(empty)", np.array(indices)) for label, indices in groups.iter_rows()
    ]
