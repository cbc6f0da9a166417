"""Best-case and worst-case imputation of a cell's unparsed and truncated ("unusable") replies."""

from dataclasses import replace

import numpy as np

from evalfleet_collector.statistics.score_matrix import BoolArray, CellResult, ScoreMatrix
from evalfleet_tasks.metrics.estimate import IntArray
from evalfleet_tasks.registry import get_metric

UNUSABLE_STATUSES = ("unparsed", "truncated")


def count_unusable(cell: CellResult) -> int:
    return sum(cell.status_counts.get(status, 0) for status in UNUSABLE_STATUSES)


def get_unusable_mask(cell: CellResult) -> BoolArray:
    """Return an array of seeds × items that is true where the reply is unparsed or truncated."""
    is_unusable = cell.answers["status"].is_in(UNUSABLE_STATUSES).to_numpy()
    return is_unusable.reshape(cell.score_matrix.is_answered.shape)


def impute_best_case(cell: CellResult) -> ScoreMatrix:
    """Return the cell's scores with every unusable reply replaced by the gold value."""
    matrix = cell.score_matrix
    if not count_unusable(cell):
        return matrix
    is_unusable = get_unusable_mask(cell)
    item_scores = {}
    for metric, scores in matrix.item_scores.items():
        perfect_scores = get_metric(matrix.task, metric).get_perfect_scores(scores)
        mask = is_unusable if scores.ndim == 2 else is_unusable[..., None]
        item_scores[metric] = np.where(mask, perfect_scores, scores)
    correct = np.where(is_unusable, 1.0, matrix.correct)
    matrix = replace(matrix, correct=correct, item_scores=item_scores)
    if matrix.gold_labels is None:
        return matrix
    return _impute_labels(matrix, is_unusable, matrix.gold_labels)


def impute_worst_case(cell: CellResult) -> ScoreMatrix:
    """Return the cell's scores with every unusable reply replaced by a wrong prediction.

    That lowers only the metrics in which a wrong label costs more than none, such as precision.
    """
    matrix = cell.score_matrix
    if not count_unusable(cell) or matrix.gold_labels is None:
        return matrix
    labels = list(matrix.task.label_wordings)
    wrong_labels = (matrix.gold_labels + 1) % len(labels)
    if matrix.task.positive:
        positive_label = labels.index(matrix.task.positive)
        wrong_labels = np.where(matrix.gold_labels == positive_label, wrong_labels, positive_label)
    return _impute_labels(matrix, get_unusable_mask(cell), wrong_labels)


def _impute_labels(matrix: ScoreMatrix, is_unusable: BoolArray, labels: IntArray) -> ScoreMatrix:
    """Make the unusable replies predict `labels`. Probabilities that the model gave are kept."""
    assert matrix.predicted_labels is not None
    predicted_labels = np.where(is_unusable, labels, matrix.predicted_labels)
    probabilities = matrix.probabilities
    if probabilities is not None:
        one_hot = labels[..., None] == np.arange(probabilities.shape[-1])
        is_unknown = is_unusable[..., None] & np.isnan(probabilities)
        probabilities = np.where(is_unknown, one_hot, probabilities)
    return replace(matrix, predicted_labels=predicted_labels, probabilities=probabilities)
