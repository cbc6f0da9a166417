"""Correlations and errors between numeric predictions and gold values.

An item's statistics are the columns PREDICTED, GOLD and BEST_CASE. A reply without a prediction is
imputed as the worst value of the scale, so that not answering a hard item never helps.
"""

import math
from dataclasses import replace

import numpy as np

from evalfleet_tasks.metrics.estimate import Estimate, FloatArray
from evalfleet_tasks.protocols import ItemArrays, Metric, NumericValues

PREDICTED, GOLD, BEST_CASE = range(3)


class RegressionMetric(Metric):
    is_item_mean = False
    has_item_scores = False

    def derive_item_scores(self, values: NumericValues) -> FloatArray:
        is_missing = np.isnan(values.predicted)
        predicted = np.where(is_missing, self._get_worst_predictions(values), values.predicted)
        return np.stack([predicted, values.gold, self._get_best_predictions(values)], axis=-1)

    def get_perfect_scores(self, scores: FloatArray) -> FloatArray:
        return scores[..., [BEST_CASE, GOLD, BEST_CASE]]

    def estimate_score(self, items: ItemArrays) -> Estimate | None:
        assert items.scores is not None
        return self._estimate(items.scores[:, PREDICTED], items.scores[:, GOLD])

    def _estimate(self, predicted: FloatArray, gold: FloatArray) -> Estimate | None:
        raise NotImplementedError

    def _get_worst_predictions(self, values: NumericValues) -> FloatArray:
        return values.farthest_from_gold

    def _get_best_predictions(self, values: NumericValues) -> FloatArray:
        return values.gold


class MeanAbsoluteError(RegressionMetric):
    bounds = (0.0, math.inf)
    higher_is_better = False
    exponent = 1

    def get_best_constant(self, gold: FloatArray) -> float:
        return float(np.median(gold))

    def _estimate(self, predicted: FloatArray, gold: FloatArray) -> Estimate:
        losses = np.abs(predicted - gold) ** self.exponent
        count, mean_loss = len(losses), float(losses.mean())
        value = mean_loss ** (1 / self.exponent)
        slope = value / (self.exponent * mean_loss) if mean_loss else 0.0
        # The loss of a typical error. If there is none, the spread of the gold values stands in.
        spread = gold.std() or abs(gold[0]) or 1
        typical_loss = losses[losses > 0].mean() if mean_loss else spread**self.exponent
        item_effect = (mean_loss + typical_loss / count) ** (1 / self.exponent) - value
        estimate = Estimate.from_value(value, slope * (losses - mean_loss) / count, count)
        return replace(estimate, item_scale=float(count * item_effect))


class RootMeanSquaredError(MeanAbsoluteError):
    exponent = 2

    def get_best_constant(self, gold: FloatArray) -> float:
        return float(gold.mean())


class Pearson(RegressionMetric):
    """Undefined if the predictions or the gold values are constant, as in SciPy."""

    bounds = (-1.0, 1.0)
    is_poolable = False  # two cells may predict on different scales
    undefined_seed_score = 0.0

    def _estimate(self, predicted: FloatArray, gold: FloatArray) -> Estimate | None:
        if not (np.ptp(predicted) and np.ptp(gold)):
            return None
        x, y = _standardize(predicted), _standardize(gold)
        correlation = float(x @ y) / len(x)
        # The jackknife, because the delta method underestimates the influence of outliers.
        count = len(x)
        weight = count / (count - 1)
        variances = (count - weight * x**2) * (count - weight * y**2)
        is_defined = variances > 1e-9 * count**2
        covariances = np.where(is_defined, count * correlation - weight * x * y, 0)
        leave_one_out = covariances / np.sqrt(np.where(is_defined, variances, 1))
        return _build_estimate(correlation, (count - 1) * (leave_one_out.mean() - leave_one_out))

    def _get_center(self, gold: FloatArray) -> float:
        return float(gold.mean())

    def _get_worst_predictions(self, values: NumericValues) -> FloatArray:
        """Return the end of the scale on the other side of the gold values' center.

        A correlation allows predictions on any scale, so their range extends the task's.
        """
        low = np.nanmin(values.predicted, initial=values.low)
        high = np.nanmax(values.predicted, initial=values.high)
        return np.where(values.gold > self._get_center(values.gold), low, high)

    def _get_best_predictions(self, values: NumericValues) -> FloatArray:
        """Return the gold values, mapped linearly to the scale of the cell's predictions."""
        has_prediction = ~np.isnan(values.predicted)
        predicted, gold = values.predicted[has_prediction], values.gold[has_prediction]
        if not (len(gold) and np.ptp(predicted) and np.ptp(gold)):
            return values.gold
        slope = predicted.std() / gold.std()
        return np.asarray(slope * values.gold + (predicted.mean() - slope * gold.mean()))


class Spearman(Pearson):
    """Pearson's correlation of the ranks. Tied values have their mean rank."""

    def _estimate(self, predicted: FloatArray, gold: FloatArray) -> Estimate | None:
        if not (np.ptp(predicted) and np.ptp(gold)):
            return None
        ones = np.ones(len(gold))
        predicted_ranks, gold_ranks = _sum_below(predicted, ones), _sum_below(gold, ones)
        x, y = _standardize(predicted_ranks), _standardize(gold_ranks)
        correlation = float(x @ y) / len(x)
        influence = x * y - correlation * (x**2 + y**2) / 2
        # An item also raises the rank of every item above it.
        influence -= _sum_below(predicted, y - correlation * x) / predicted_ranks.std()
        influence -= _sum_below(gold, x - correlation * y) / gold_ranks.std()
        return _build_estimate(correlation, influence - influence.mean())

    def _get_center(self, gold: FloatArray) -> float:
        """Return the highest gold value whose rank is not above the mean rank."""
        gold = gold.ravel()
        return float(gold[_sum_below(gold, np.ones(len(gold))) <= len(gold) / 2].max())


class QuadraticKappa(RegressionMetric):
    """Cohen's kappa, with the squared distance between label indices as the weights."""

    bounds = (-1.0, 1.0)
    is_poolable = False

    def prepare(self) -> None:
        if not self.task.labels:
            raise ValueError("the metric quadratic_kappa needs ordered `labels`")

    def derive_item_scores(self, values: NumericValues) -> FloatArray:
        order = np.argsort(values.label_values)
        scores = super().derive_item_scores(values)
        return np.asarray(np.interp(scores, np.array(values.label_values)[order], order))

    def _get_worst_predictions(self, values: NumericValues) -> FloatArray:
        return np.where(values.gold > values.gold.mean(), values.low, values.high)

    def _estimate(self, predicted: FloatArray, gold: FloatArray) -> Estimate | None:
        # Kappa is 1 - observed / expected, where expected pairs every prediction with every gold.
        observed = (predicted - gold) ** 2
        expected_by_prediction = (predicted - gold.mean()) ** 2 + gold.var()
        expected_by_gold = (gold - predicted.mean()) ** 2 + predicted.var()
        expected = float(expected_by_gold.mean())
        if not expected:
            return None
        ratio = float(observed.mean()) / expected
        influence = (ratio * (expected_by_prediction + expected_by_gold) - observed) / expected
        return _build_estimate(1 - ratio, influence - influence.mean())


def _standardize(values: FloatArray) -> FloatArray:
    return np.asarray((values - values.mean()) / values.std())


def _sum_below(values: FloatArray, weights: FloatArray) -> FloatArray:
    """Return, for each of `values`, the summed `weights` of the lower ones. Ties count half."""
    inverse = np.unique_inverse(values).inverse_indices
    totals = np.bincount(inverse, weights)
    return np.asarray((totals.cumsum() - totals / 2)[inverse])


def _build_estimate(correlation: float, influence: FloatArray) -> Estimate:
    """`influence` has the influence function's values. Fisher's n - 3 corrects their variance."""
    count = len(influence)
    influence = influence / math.sqrt(count * max(1, count - 3))
    return Estimate.from_value(min(1.0, max(-1.0, correlation)), influence, count)


METRICS: dict[str, type[Metric]] = {
    "spearman": Spearman,
    "pearson": Pearson,
    "mae": MeanAbsoluteError,
    "rmse": RootMeanSquaredError,
    "quadratic_kappa": QuadraticKappa,
}
