"""Builds fields.csv: the score of each field of a JSON task, from the stored predictions."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from evalfleet_collector.results.score_tables import ScoreRow, build_estimate_row, build_table
from evalfleet_collector.statistics.score_matrix import CellResult
from evalfleet_schemas.columns import FIELD_COLUMNS
from evalfleet_tasks.metrics.estimate import FloatArray
from evalfleet_tasks.registry import get_task_type
lazy from evalfleet_tasks.metrics.json_matching import compute_field_scores

# Bounds the table of objects whose keys are data, such as names. The most frequent are kept.
MAX_FIELDS = 500


def build_field_table(cells_by_dataset: Mapping[str, Sequence[CellResult]]) -> pl.DataFrame:
    """Return a row for each cell of a JSON task and each field of its gold values."""
    rows = [row for cells in cells_by_dataset.values() for row in _iter_field_rows(cells)]
    return build_table(rows, next(iter(cells_by_dataset.values())), FIELD_COLUMNS)


def _iter_field_rows(cells: Sequence[CellResult]) -> Iterator[ScoreRow]:
    task_type = get_task_type(cells[0].score_matrix.task)
    if not task_type.task.json_schema:
        return
    metric = task_type.default_metrics[0]  # the mean over all fields
    paths = _list_field_paths(cells[0].items["gold"])
    for cell in cells:
        for path, scores in zip(paths, _build_score_array(cell, paths), strict=True):
            matrix = replace(cell.score_matrix, item_scores={metric: scores})
            matrix = matrix.select_items(~np.isnan(scores[0]))
            row = build_estimate_row(cell, matrix, metric, matrix.estimate_metric(metric))
            yield row | {"field": path}


def _list_field_paths(golds: pl.Series) -> list[str]:
    """Return the paths in order of first occurrence."""
    counts = Counter(path for gold in golds for path in _score_fields(None, gold))
    frequent_paths = dict(counts.most_common(MAX_FIELDS))
    return [path for path in counts if path in frequent_paths]


def _build_score_array(cell: CellResult, paths: Sequence[str]) -> FloatArray:
    """Return fields × seeds × items, with NaN where the item's gold value lacks the field."""
    path_indices = {path: index for index, path in enumerate(paths)}
    scores = np.full((len(paths), cell.answers.height), np.nan)
    pairs = cell.answers.select("prediction", "gold").with_row_index()
    for prediction, gold, rows in pairs.group_by("prediction", "gold").agg("index").iter_rows():
        for path, score in _score_fields(prediction, gold).items():
            if path in path_indices:
                scores[path_indices[path], rows] = score
    return scores.reshape(len(paths), *cell.score_matrix.is_answered.shape)


def _score_fields(prediction: str | None, gold: str) -> dict[str, float]:
    """Without a prediction every field is wrong, even one whose gold value is null."""
    if prediction:
        return compute_field_scores(json.loads(prediction), json.loads(gold))
    return dict.fromkeys(compute_field_scores(None, json.loads(gold)), 0.0)
