"""Builds scores.csv, classes.csv and parts.csv, with the columns that `columns` declares."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from evalfleet_collector.statistics.ranking import RankedCell, get_ranking_metric
from evalfleet_collector.statistics.score_matrix import CellResult, ScoreMatrix
from evalfleet_schemas.columns import (
    CLASS_COLUMNS,
    SCORE_COLUMNS,
    SUBSET_COLUMNS,
    Column,
    sort_column_names,
)
from evalfleet_tasks.metrics.estimate import Estimate
from evalfleet_tasks.registry import get_task_type
from evalfleet_tasks.scoring import IS_ANSWERED

type ScoreRow = dict[str, Any]  # values by column name


def build_score_table(entries: Sequence[RankedCell], cells: Sequence[CellResult]) -> pl.DataFrame:
    """Return a row for each cell and metric, in the order of `cells`, which `entries` rank."""
    entries_by_cell_id = {id(entry.cells[0]): entry for entry in entries}
    rows = [row for cell in cells for row in _iter_score_rows(cell, entries_by_cell_id[id(cell)])]
    return build_table(rows, cells, SCORE_COLUMNS)


def build_class_table(cells: Sequence[CellResult]) -> pl.DataFrame:
    """Return a row for each cell, label and per-class metric."""
    rows = [row for cell in cells for row in _iter_class_rows(cell)]
    return build_table(rows, cells, CLASS_COLUMNS)


def build_subset_table(cells: Sequence[CellResult]) -> pl.DataFrame:
    """Return a row for each cell, subset of its dataset, and metric."""
    rows = [row for cell in cells for row in _iter_subset_rows(cell)]
    return build_table(rows, cells, SUBSET_COLUMNS)


def count_extracted(cell: CellResult) -> int | None:
    """Return the number of answers that `task.extractor` parsed, or None without an extractor."""
    # Release 0.2.0 allowed an axis with this name.
    if "extracted" not in cell.answers.columns or "extracted" in cell.axes:
        return None
    return int(cell.answers.select((pl.col("extracted") & IS_ANSWERED).sum()).item())


def _iter_score_rows(cell: CellResult, entry: RankedCell) -> Iterator[ScoreRow]:
    counts = dict(cell.status_counts)
    extracted_count = count_extracted(cell)
    if extracted_count is not None:
        counts["extracted"] = extracted_count
    ranking = {"standing": entry.standing or None, "p": entry.p_value, "best_case": entry.best_case}
    for metric in cell.score_matrix.task.metric_names:
        estimate = cell.score_matrix.estimate_metric(metric)
        row = build_estimate_row(cell, cell.score_matrix, metric, estimate)
        row |= ranking if metric == get_ranking_metric(cell) else dict.fromkeys(ranking)
        yield row | _compute_seed_statistics(estimate) | counts


def _iter_class_rows(cell: CellResult) -> Iterator[ScoreRow]:
    matrix = cell.score_matrix
    class_metrics = get_task_type(matrix.task).get_class_metrics()
    if not class_metrics:
        return
    gold_counts = cell.count_gold_labels(matrix.answered_mask)
    for label in matrix.task.label_wordings:
        for name, metric in class_metrics.items():
            row = build_estimate_row(cell, matrix, name, matrix.estimate_metric(metric, label))
            yield row | {"label": label, "rows": gold_counts[label]}


def _iter_subset_rows(cell: CellResult) -> Iterator[ScoreRow]:
    for subset, matrix in cell.split_by_subset().items():
        for metric in matrix.task.metric_names:
            row = build_estimate_row(cell, matrix, metric, matrix.estimate_metric(metric))
            yield row | {"part": subset}


def build_estimate_row(
    cell: CellResult, score_matrix: ScoreMatrix, metric: str, estimate: Estimate | None
) -> ScoreRow:
    """Return the columns that all the tables have. `score_matrix` holds the row's items."""
    low, high = estimate.compute_interval() if estimate else (None, None)
    return cell.axes | {
        "metric": metric,
        "value": estimate.value if estimate else None,
        "low": low,
        "high": high,
        "rows": int(score_matrix.answered_mask.sum()),
        "complete": cell.is_complete,
    }


def _compute_seed_statistics(estimate: Estimate | None) -> ScoreRow:
    if not estimate or len(estimate.by_seed) < 2:
        return {"seed_sd": None, "seed_min": None, "seed_max": None}
    return {
        "seed_sd": round(estimate.by_seed.std(ddof=1), 12),  # equal scores must give exactly 0
        "seed_min": estimate.by_seed.min(),
        "seed_max": estimate.by_seed.max(),
    }


def build_table(
    rows: list[ScoreRow], cells: Sequence[CellResult], columns: Sequence[Column]
) -> pl.DataFrame:
    """Return `rows` as a frame with the axes of `cells`, then the declared `columns`."""
    if not rows:
        return pl.DataFrame()
    axes = list(cells[0].axes)
    table = pl.DataFrame(rows, infer_schema_length=None)
    declared_names = set(table.columns).difference(axes)
    dtypes = {column.name: column.dtype for column in columns if column.name in declared_names}
    table = table.cast(pl.Schema(dtypes)).with_columns(pl.col(pl.Null).cast(pl.String))
    return table[sort_column_names(table.columns, axes, columns)]
