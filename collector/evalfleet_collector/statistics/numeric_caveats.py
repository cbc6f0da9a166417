"""Explains how missing and constant predictions affect a cell's scores on a numeric scale."""

from collections.abc import Iterator

import numpy as np

from evalfleet_collector.statistics.score_matrix import CellResult
from evalfleet_tasks.registry import get_task_type


def count_imputed_predictions(cell: CellResult) -> int:
    """Count the replies without a prediction, if the cell's task has a numeric scale."""
    values = get_task_type(cell.score_matrix.task).get_numeric_values(cell.answers)
    if values is None:
        return 0
    return int((np.isnan(values.predicted) & cell.score_matrix.is_answered.ravel()).sum())


def describe_imputation(count: int) -> str:
    subject = "1 reply" if count == 1 else f"{count:,} replies"
    verb = "is" if count == 1 else "are"
    return f"{subject} without a prediction {verb} scored as the worst value of the scale"


def is_undefined_by_constants(cell: CellResult, metric: str) -> bool:
    """Return whether the cell has numeric answers on which the built-in `metric` is undefined."""
    matrix = cell.score_matrix
    if metric not in matrix.task.builtin_metrics or not matrix.is_answered.any():
        return False
    is_numeric = get_task_type(matrix.task).get_numeric_values(cell.answers) is not None
    return is_numeric and matrix.estimate_metric(metric) is None


def describe_undefined_metric(metric: str) -> str:
    return f"{metric} is undefined, because all predictions or all gold values are equal"


def describe_numeric_caveats(cell: CellResult, metric: str) -> Iterator[str]:
    if imputed_count := count_imputed_predictions(cell):
        yield describe_imputation(imputed_count)
    if is_undefined_by_constants(cell, metric):
        yield describe_undefined_metric(metric)
