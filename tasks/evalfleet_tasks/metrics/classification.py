"""Accuracy, and the metrics that are means over classes of a ratio of counts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalfleet_tasks.metrics.estimate import Estimate, FloatArray
from evalfleet_tasks.protocols import CutoffCounts, ItemArrays, Metric

NO_LABEL = -1


class Accuracy(Metric):
    """The mean of the `correct` column, which is the equality of prediction and gold value."""

    has_item_scores = False


class ClassRatios:
    """Each class's `true_positives / denominators`, which is 0 where the denominator is."""

    def __init__(
        self, true_positives: NDArray[Any], denominators: NDArray[Any], included: NDArray[np.bool_]
    ) -> None:
        """`included` marks the classes that the mean is taken over."""
        self._true_positives = true_positives
        self._denominators = denominators
        self._included = included
        zeros = np.zeros(len(denominators))
        self._reciprocals = np.divide(1, denominators, out=zeros, where=denominators > 0)
        self.ratios = true_positives * self._reciprocals
        # The derivative of the mean with respect to each class's true positives.
        self.slopes = np.where(included, self._reciprocals, 0) / included.sum()

    def estimate_mean(self, influence: FloatArray) -> Estimate:
        """Return the mean of the included ratios. `influence` has one value per item."""
        ratios, included, included_count = self.ratios, self._included, self._included.sum()
        # A small class with a ratio of 0 or 1 has no sample variance, so add a smoothed one.
        smoothed = (self._true_positives + 1) / (self._denominators + 2)
        corrections = (smoothed * (1 - smoothed) - ratios * (1 - ratios)) * self._reciprocals
        correction = corrections[included].sum() / included_count**2 if included_count > 1 else 0
        return Estimate.from_value(
            float(ratios[included].mean()),
            influence,
            float(self._denominators[included].sum()),
            float(correction),
        )


class ClassRatioMetric(Metric):
    """The positive class's ratio, or else the macro average, as in scikit-learn.

    A class's ratio is its true positives divided by
    `gold_weight * gold count + (1 - gold_weight) * predicted count`.
    """

    is_item_mean = False
    has_item_scores = False
    gold_weight: float

    def estimate_score(self, items: ItemArrays) -> Estimate:
        gold, predicted, weight = items.gold_labels, items.predicted_labels, self.gold_weight
        assert gold is not None and predicted is not None
        class_count = len(self.task.label_wordings)
        has_prediction, is_correct = predicted != NO_LABEL, predicted == gold
        gold_counts = np.bincount(gold, minlength=class_count)
        predicted_counts = np.bincount(predicted[has_prediction], minlength=class_count)
        true_positives = np.bincount(gold[is_correct], minlength=class_count)
        included = self._select_classes(gold_counts, predicted_counts, items.positive_label)
        denominators = weight * gold_counts + (1 - weight) * predicted_counts
        classes = ClassRatios(true_positives, denominators, included)

        # The delta method: an item affects the ratios of its gold class and its predicted class.
        slopes, ratios = classes.slopes, classes.ratios
        gold_influence = slopes[gold] * (is_correct - weight * ratios[gold])
        predicted_influence = np.where(has_prediction, (slopes * ratios)[predicted], 0)
        return classes.estimate_mean(gold_influence - predicted_influence * (1 - weight))

    def _select_classes(
        self, gold_counts: NDArray[Any], predicted_counts: NDArray[Any], positive: int | None
    ) -> NDArray[np.bool_]:
        if positive is None:
            return np.asarray(gold_counts + predicted_counts > 0)
        return np.asarray(np.arange(len(gold_counts)) == positive)


class Precision(ClassRatioMetric):
    gold_weight = 0.0


class Recall(ClassRatioMetric):
    gold_weight = 1.0


class F1(ClassRatioMetric):
    """The F1 score. `Estimate.compute_interval` gives its confidence interval."""

    gold_weight = 0.5

    def score_cutoffs(self, counts: CutoffCounts) -> NDArray[Any]:
        predicted_positives = counts.true_positives + counts.false_positives
        return np.asarray(2 * counts.true_positives / (predicted_positives + counts.positive_count))


class BalancedAccuracy(Recall):
    """The mean recall of all gold classes, whether or not the task has a positive class."""

    def score_cutoffs(self, counts: CutoffCounts) -> NDArray[Any]:
        false_positive_rate = counts.false_positives / counts.negative_count
        return np.asarray(counts.true_positives / counts.positive_count - false_positive_rate)

    def _select_classes(
        self, gold_counts: NDArray[Any], predicted_counts: NDArray[Any], positive: int | None
    ) -> NDArray[np.bool_]:
        return gold_counts > 0
