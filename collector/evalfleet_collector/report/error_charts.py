"""The data of the charts that replace the confusion matrix for numeric and multi-label tasks."""

from collections import Counter
from typing import Any

import numpy as np
import polars as pl

from evalfleet_collector.report.breakdowns import MAX_LABELS
from evalfleet_collector.statistics.score_matrix import CellResult
from evalfleet_tasks.metrics.estimate import FloatArray
from evalfleet_tasks.registry import get_task_type
from evalfleet_tasks.scoring import IS_ANSWERED

_BIN_COUNT = 26  # on each axis; it keeps steps of 0.2 from 0 to 5 apart
_OUTLIER_QUANTILES = (0.01, 0.99)


def build_prediction_scatter(cell: CellResult) -> dict[str, Any] | None:
    """Return `[gold, prediction, count]` for each occupied bin, if the task has a numeric scale.

    The most extreme predictions outside the scale are clipped, so that they do not set the axis.
    """
    task = cell.score_matrix.task
    values = get_task_type(task).get_numeric_values(cell.answers)
    if values is None:
        return None
    has_prediction = ~np.isnan(values.predicted)
    gold, predicted = values.gold[has_prediction], values.predicted[has_prediction]
    if not len(gold):
        return None
    low, high = np.quantile(predicted, _OUTLIER_QUANTILES, method="nearest")
    clipped = predicted.clip(min(low, values.low), max(high, values.high))
    points = (
        pl.DataFrame({"gold": gold, "prediction": clipped})
        .group_by(
            gold_bin=_assign_bins(gold), prediction_bin=_assign_bins(clipped), maintain_order=True
        )
        .agg(pl.col("gold", "prediction").mean().round_sig_figs(6), pl.len())
    )
    return {
        "points": points.select("gold", "prediction", "len").rows(),
        "scale": [float(values.low), float(values.high)],
        "ticks": list(zip(values.label_values, task.label_wordings, strict=True)),
        "clipped_count": int((clipped != predicted).sum()),
    }


def count_label_errors(cell: CellResult) -> list[tuple[str, int, int, int]] | None:
    """Return the labels with the most errors, if an item can have several labels.

    Each has its counts of true positives, false negatives and false positives.
    """
    task_type = get_task_type(cell.score_matrix.task)
    if task_type.is_categorical or not task_type.get_class_metrics():
        return None
    true_positives, false_negatives, false_positives = (Counter[str]() for _ in range(3))
    pairs = cell.answers.filter(IS_ANSWERED).group_by("gold", "prediction").len()
    for gold_value, prediction, count in pairs.iter_rows():
        gold = set(task_type.list_labels(gold_value))
        predicted = set(task_type.list_labels(prediction) if prediction else ())
        true_positives.update(dict.fromkeys(gold & predicted, count))
        false_negatives.update(dict.fromkeys(gold - predicted, count))
        false_positives.update(dict.fromkeys(predicted - gold, count))
    labels = sorted(
        task_type.task.label_wordings,
        key=lambda label: -false_negatives[label] - false_positives[label],
    )
    return [
        (label, true_positives[label], false_negatives[label], false_positives[label])
        for label in labels[:MAX_LABELS]
    ]


def _assign_bins(values: FloatArray) -> pl.Series:
    positions = (values - values.min()) / (np.ptp(values) or 1)
    return pl.Series(np.rint(positions * (_BIN_COUNT - 1)).astype(int))
