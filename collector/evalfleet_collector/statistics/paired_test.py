"""Paired comparison of two cells: interval, sign-flip test, Holm correction and power analysis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from evalfleet_collector.statistics.score_matrix import ScoreMatrix
from evalfleet_tasks.metrics.estimate import ALPHA, Estimate, FloatArray, compute_critical_value
from evalfleet_tasks.metrics.lazy_imports import import_scipy_special
from evalfleet_tasks.registry import get_metric

EPSILON = 1e-12  # a smaller difference between two scores is rounding error
# Pseudo-count of discordant pairs. Without it, observing none would give a zero-width interval.
_UNOBSERVED_DISCORDANT_PAIRS = 2
_Z_FOR_80_PERCENT_POWER = 0.8416  # the standard normal quantile at 0.8
_FIXED_POINT_ITERATIONS = 50


@dataclass(frozen=True)
class PairedDifference:
    """The second cell's score minus the first cell's, on the items that both have answered."""

    first_score: float
    second_score: float
    item_count: int
    # The contribution of each sampling unit (item or cluster) to the difference. Under the null
    # hypothesis of equal cells, its sign is random.
    paired_differences: FloatArray
    variance: float
    variance_padding: float  # added for discordant pairs that a small sample may have missed
    degrees_of_freedom: float
    max_magnitude: float = 1.0  # the distance between the metric's bounds; it may be infinite
    higher_is_better: bool = True

    @property
    def value(self) -> float:
        return self.second_score - self.first_score

    @property
    def improvement(self) -> float:
        """By how much the second cell is better than the first, in the metric's units."""
        return self.value if self.higher_is_better else self.first_score - self.second_score

    def compute_improvement_interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        low, high = self.compute_interval(alpha)
        return (low, high) if self.higher_is_better else (-high, -low)

    def compute_interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        """Return the two-sided Wald confidence interval, with Student's t for clustered items."""
        standard_error = math.sqrt(self.variance + self.variance_padding)
        half_width = compute_critical_value(alpha, self.degrees_of_freedom) * standard_error
        limit = self.max_magnitude
        return max(-limit, self.value - half_width), min(limit, self.value + half_width)

    def estimate_required_items(self, bound: float, alpha: float) -> int | None:
        """Return the sample size at which the interval of `improvement` would exclude `bound`.

        Return None if the improvement equals `bound`.
        """
        critical_value = compute_critical_value(alpha, self.degrees_of_freedom)
        target_variance = (self.improvement - bound) ** 2 / critical_value**2
        if target_variance < EPSILON:
            return None
        # With k times the items, the total variance is variance/k + padding/k². Solve for k.
        discriminant = self.variance**2 + 4 * target_variance * self.variance_padding
        scale_factor = (self.variance + math.sqrt(discriminant)) / (2 * target_variance)
        return max(self.item_count + 1, math.ceil(scale_factor * self.item_count))

    @property
    def p_value(self) -> float:
        """The two-sided p value of a sign-flip (paired permutation) test.

        The null distribution is approximated by the binomial with the same variance and kurtosis.
        For binary item scores under one seed, that is McNemar's exact test.
        """
        squares = self.paired_differences**2
        sum_of_squares = float(squares.sum())
        if sum_of_squares < 1e-20 or abs(self.value) < EPSILON:
            return 1.0
        trial_count = sum_of_squares**2 / float(squares @ squares)
        step_size = math.sqrt(sum_of_squares / trial_count)
        net_successes = abs(float(self.paired_differences.sum())) / step_size
        successes = min(trial_count, (trial_count + net_successes) / 2)
        # The binomial upper tail, by the incomplete beta function, which allows fractional counts.
        tail = import_scipy_special().betainc(successes, trial_count - successes + 1, 0.5)
        return min(1.0, 2 * float(tail))


def compute_paired_difference(
    first: ScoreMatrix, second: ScoreMatrix, metric: str
) -> PairedDifference | None:
    """Compare two cells with the same items. Return None if `metric` is undefined for either."""
    is_common = first.answered_mask & second.answered_mask
    if not is_common.all():
        first, second = first.select_items(is_common), second.select_items(is_common)
    first, second = _fill_missing_seeds(first), _fill_missing_seeds(second)
    first_estimate, second_estimate = first.estimate_metric(metric), second.estimate_metric(metric)
    if not (first_estimate and second_estimate):
        return None
    definition = get_metric(first.task, metric)
    unit_differences: FloatArray | None
    if definition.is_poolable:
        unit_differences = _compute_pooled_differences(first, second, metric)
    else:
        unit_differences = _compute_unpooled_differences(first, first_estimate, second_estimate)
    if unit_differences is None:
        return None

    # The largest change that one unit can cause. An item of a rare class moves F1 by far over 1/n.
    items_per_unit = first.item_count / len(unit_differences)
    effective_count = min(first_estimate.effective_count, second_estimate.effective_count)
    effective_count *= math.sqrt(items_per_unit)
    item_scale = max(first_estimate.item_scale, second_estimate.item_scale)
    typical_effect = item_scale / max(1.0, effective_count)
    max_unit_effect = max(typical_effect, float(np.abs(unit_differences).max()))

    influence_differences = second_estimate.influence - first_estimate.influence
    unpooled_variance = float(influence_differences @ influence_differences)
    pooled_variance = float(unit_differences.var() * len(unit_differences))
    return PairedDifference(
        first_score=first_estimate.value,
        second_score=second_estimate.value,
        item_count=int(is_common.sum()),
        paired_differences=unit_differences,
        variance=max(unpooled_variance, pooled_variance),
        variance_padding=_UNOBSERVED_DISCORDANT_PAIRS * max_unit_effect**2,
        degrees_of_freedom=first_estimate.degrees_of_freedom,
        max_magnitude=definition.bounds[1] - definition.bounds[0],
        higher_is_better=definition.higher_is_better,
    )


def _compute_pooled_differences(
    first: ScoreMatrix, second: ScoreMatrix, metric: str
) -> FloatArray | None:
    """Return each unit's difference in influence on the score of both cells' answers together."""
    pooled_estimate = first.concat_items(second).estimate_metric(metric)
    if not pooled_estimate:
        return None
    # The pooled sample is twice as large, so the values are doubled to be on one cell's scale.
    first_influence, second_influence = np.split(pooled_estimate.influence, 2)
    differences = 2 * (second_influence - first_influence)
    if first.clusters is None:
        return np.asarray(differences)
    return np.bincount(first.clusters, differences).astype(float)


def _compute_unpooled_differences(
    matrix: ScoreMatrix, first: Estimate, second: Estimate
) -> FloatArray:
    """Return each unit's difference in influence, plus its share of the difference in scores."""
    unit_sizes = 1 if matrix.clusters is None else np.bincount(matrix.clusters)
    shares = (second.value - first.value) * unit_sizes / matrix.item_count
    return second.influence - first.influence + shares


def _fill_missing_seeds(score_matrix: ScoreMatrix) -> ScoreMatrix:
    """Impute each item's missing answers from its answers under the other seeds, round-robin.

    A score is a mean over seeds, so a seed with three answers would otherwise weigh as much as a
    complete one. Every item of `score_matrix` must have an answer under at least one seed.
    """
    is_answered = score_matrix.is_answered
    if is_answered.all():
        return score_matrix
    seeds, items = np.indices(is_answered.shape)
    answered_seeds_first = np.argsort(~is_answered, axis=0, kind="stable")
    donor_seeds = answered_seeds_first[(seeds + items) % is_answered.sum(axis=0), items]
    source_seeds = np.where(is_answered, seeds, donor_seeds)
    return score_matrix.map_arrays(lambda array: array[source_seeds, items])


def average_differences(differences: Sequence[PairedDifference]) -> PairedDifference:
    """Return the unweighted mean of the differences of one scale on independent datasets."""
    count = len(differences)
    return replace(
        differences[0],
        first_score=sum(d.first_score for d in differences) / count,
        second_score=sum(d.second_score for d in differences) / count,
        item_count=sum(d.item_count for d in differences),
        paired_differences=np.concatenate([d.paired_differences for d in differences]) / count,
        variance=sum(d.variance for d in differences) / count**2,
        variance_padding=sum(d.variance_padding for d in differences) / count**2,
        degrees_of_freedom=min(d.degrees_of_freedom for d in differences),
    )


def apply_holm_correction(p_values: Sequence[float], cell_count: int) -> list[float]:
    """Adjust the p values of the best cell's comparisons by Holm's step-down method.

    The best cell was selected after observing the scores, so the family of tests is every pair of
    the `cell_count` cells, not only those in `p_values`.
    """
    family_size = math.comb(cell_count, 2)
    adjusted = [1.0] * len(p_values)
    running_max = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running_max = max(running_max, min(1.0, p_values[index] * (family_size - rank)))
        adjusted[index] = running_max
    return adjusted


def compute_min_detectable_effect(
    item_count: int, cell_count: int, disagreement_rate: float
) -> float | None:
    """Return the smallest accuracy difference that McNemar's test detects with 80% power.

    The significance level is Bonferroni-corrected for every pair of cells. `disagreement_rate` is
    the assumed fraction of discordant items. Return None if no difference is detectable.
    """
    z_alpha = compute_critical_value(ALPHA / max(1, math.comb(cell_count, 2)))
    # Solve d·n = z_alpha·√(q·n) + 1 + z_power·√((q − d²)·n) for the effect d, where q ≥ d is the
    # discordant fraction and 1 the continuity correction.
    effect = 0.0
    for _ in range(_FIXED_POINT_ITERATIONS):
        discordant_fraction = max(disagreement_rate, effect)
        null_deviation = math.sqrt(discordant_fraction)
        alternative_deviation = math.sqrt(max(0, discordant_fraction - effect**2))
        threshold = z_alpha * null_deviation + _Z_FOR_80_PERCENT_POWER * alternative_deviation
        effect = min(1.0, threshold / math.sqrt(item_count) + 1 / item_count)
    return effect if effect < 1 else None
