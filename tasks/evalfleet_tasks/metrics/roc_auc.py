"""ROC AUC, and decision thresholds fitted on label probabilities."""

import numpy as np
from numpy.typing import NDArray

from evalfleet_tasks.metrics.estimate import Estimate, FloatArray, IntArray
from evalfleet_tasks.protocols import CutoffCounts, ItemArrays, Metric

_DEFAULT_CUTOFF = 0.5


class RocAuc(Metric):
    is_item_mean = False
    has_item_scores = False
    needs_probabilities = True

    def estimate_score(self, items: ItemArrays) -> Estimate | None:
        assert items.gold_labels is not None and items.probabilities is not None
        return estimate_roc_auc(items.gold_labels, items.probabilities, items.positive_label)


def estimate_roc_auc(
    gold: IntArray, probabilities: FloatArray, positive: int | None
) -> Estimate | None:
    """Return the AUC of class `positive`, or else the one-vs-rest macro average.

    Items whose `probabilities` are NaN count as uniform. None if the AUC is undefined.
    """
    if np.isnan(probabilities).all():
        return None
    class_count = probabilities.shape[1]
    scores = np.nan_to_num(probabilities, nan=1 / class_count)
    estimates = [
        _estimate_binary_auc(gold == label, scores[:, label])
        for label in (range(class_count) if positive is None else [positive])
        if 0 < (gold == label).sum() < len(gold)
    ]
    if not estimates:
        return None
    return Estimate.from_value(
        float(np.mean([estimate.value for estimate in estimates])),
        np.mean([estimate.influence for estimate in estimates], axis=0),
        min(estimate.effective_count for estimate in estimates),
    )


def _estimate_binary_auc(is_positive: NDArray[np.bool_], scores: FloatArray) -> Estimate:
    """The influence values are DeLong's."""
    positives, negatives = scores[is_positive], scores[~is_positive]
    positive_ranks = _get_percentile_ranks(positives, negatives)
    negative_ranks = _get_percentile_ranks(negatives, positives)
    auc = float(positive_ranks.mean())
    influence = np.empty(len(scores))
    influence[is_positive] = (positive_ranks - auc) / len(positives)
    influence[~is_positive] = (1 - negative_ranks - auc) / len(negatives)
    return Estimate.from_value(auc, influence, min(len(positives), len(negatives)))


def _get_percentile_ranks(values: FloatArray, population: FloatArray) -> FloatArray:
    """Return the fraction of `population` below each value, with ties counting half."""
    ordered = np.sort(population)
    midranks = (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2
    return midranks / len(ordered)


def fit_cutoff(is_positive: NDArray[np.bool_], scores: FloatArray, metric: Metric) -> float:
    """Return the cutoff that maximizes `metric.score_cutoffs`; among ties, the nearest to 0.5."""
    distinct_scores = np.unique(scores)
    midpoints = (distinct_scores[1:] + distinct_scores[:-1]) / 2
    cutoffs = np.concatenate([[0.0, _DEFAULT_CUTOFF], midpoints])
    positives, negatives = np.sort(scores[is_positive]), np.sort(scores[~is_positive])
    counts = CutoffCounts(
        true_positives=len(positives) - positives.searchsorted(cutoffs),
        false_positives=len(negatives) - negatives.searchsorted(cutoffs),
        positive_count=max(1, len(positives)),
        negative_count=max(1, len(negatives)),
    )
    objective = metric.score_cutoffs(counts)
    best_cutoffs = cutoffs[objective == objective.max()]
    return float(min(best_cutoffs, key=lambda cutoff: abs(cutoff - _DEFAULT_CUTOFF)))
