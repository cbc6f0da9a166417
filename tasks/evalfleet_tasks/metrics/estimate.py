"""Point estimates and 95% confidence intervals, with the item or cluster as the sampling unit."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import numpy as np
from numpy.typing import NDArray

from evalfleet_tasks.metrics.lazy_imports import import_scipy_special

type FloatArray = NDArray[np.float64]
type IntArray = NDArray[np.int64]

ALPHA = 0.05
# With fewer successes or failures than this, the Wilson interval's coverage can be below 93.5%.
_MIN_WILSON_COUNT = 20
_MAX_T_DEGREES_OF_FREEDOM = 500
UNIT_INTERVAL = (0.0, 1.0)
_CORRELATION_BOUNDS = (-1.0, 1.0)


@dataclass(frozen=True)
class Estimate:
    """A metric's value for one cell, with what its interval and paired tests need."""

    by_seed: FloatArray  # the value under each seed
    influence: FloatArray  # each item's contribution to the sampling error, averaged over seeds
    effective_count: float  # the sample size, which determines the interval at a value of 0 or 1
    # additional variance, for small classes whose sample variance is too low
    extra_variance: float = 0
    degrees_of_freedom: float = math.inf  # finite only for clustered items
    bounds: tuple[float, float] = UNIT_INTERVAL  # of the metric
    item_scale: float = 1  # one more wrong item moves the value by about this / effective_count

    @classmethod
    def from_value(
        cls, value: float, influence: FloatArray, count: float, extra_variance: float = 0
    ) -> Self:
        """Return the estimate of a single seed."""
        return cls(np.array([value]), influence, count, extra_variance)

    @classmethod
    def from_item_scores(cls, scores: FloatArray) -> Self:
        """Return the estimate of the mean of per-item `scores`."""
        mean = float(scores.mean())
        return cls.from_value(mean, (scores - mean) / len(scores), len(scores))

    @property
    def value(self) -> float:
        return float(self.by_seed.mean())

    @property
    def variance(self) -> float:
        return float(self.influence @ self.influence) + self.extra_variance

    def adjust_for_clusters(self, clusters: IntArray | None) -> Self:
        """Return the cluster-robust estimate. `clusters` has each item's cluster index."""
        if clusters is None:
            return self
        sizes = np.bincount(clusters)
        effective_count = sizes.sum() ** 2 / (sizes @ sizes)  # Kish's effective number of clusters
        small_sample_correction = math.sqrt(effective_count / max(effective_count - 1, 0.5))
        return replace(
            self,
            influence=np.bincount(clusters, self.influence).astype(float) * small_sample_correction,
            effective_count=self.effective_count * effective_count / sizes.sum(),
            degrees_of_freedom=max(1, effective_count - 1),
        )

    def compute_interval(self) -> tuple[float, float]:
        """Return the 95% confidence interval, by the method that suits the metric's bounds."""
        if self.bounds == UNIT_INTERVAL:
            return self._compute_binomial_interval()
        if self.bounds == _CORRELATION_BOUNDS:
            return self._compute_fisher_interval()
        if math.isinf(self.bounds[0]):
            return self._compute_wald_interval()
        if math.isinf(self.bounds[1]):
            return self._compute_gamma_interval()
        return self._compute_rescaled_interval()

    def _compute_wald_interval(self) -> tuple[float, float]:
        """Return a symmetric interval, which allows for two more items with a large influence."""
        variance = self.variance + 2 * (self.item_scale / self.effective_count) ** 2
        degrees_of_freedom = min(self.degrees_of_freedom, self._variance_degrees_of_freedom)
        half_width = compute_critical_value(ALPHA, degrees_of_freedom) * math.sqrt(variance)
        return self.value - half_width, min(self.bounds[1], self.value + half_width)

    def _compute_rescaled_interval(self) -> tuple[float, float]:
        """Return the binomial interval of the value as a fraction of the bounds."""
        minimum, width = self.bounds[0], self.bounds[1] - self.bounds[0]
        low, high = replace(
            self,
            by_seed=(self.by_seed - minimum) / width,
            influence=self.influence / width,
            extra_variance=self.extra_variance / width**2,
        )._compute_binomial_interval()
        return minimum + width * low, minimum + width * high

    def _compute_gamma_interval(self) -> tuple[float, float]:
        """Return Fay and Feuer's interval, whose upper end allows for one more large error."""
        minimum = self.bounds[0]
        excess, variance = self.value - minimum, self.variance * self._cluster_inflation
        unit_effect = max(self.item_scale / self.effective_count, float(self.influence.max()))
        low = _compute_gamma_quantile(excess, variance, ALPHA / 2)
        high = _compute_gamma_quantile(
            excess + unit_effect, variance + unit_effect**2, 1 - ALPHA / 2
        )
        return minimum + low, minimum + high

    def _compute_fisher_interval(self) -> tuple[float, float]:
        """Return a correlation's interval, which is symmetric after Fisher's transformation."""
        minimum, maximum = self.bounds
        center, radius = (minimum + maximum) / 2, (maximum - minimum) / 2
        correlation = (self.value - center) / radius
        count = self.effective_count
        if count <= 3:
            return self.bounds
        if 1 - abs(correlation) < 1e-9:  # there is no sample variance
            low, high = _compute_clopper_pearson_interval(round((correlation + 1) / 2), count)
            low, high = minimum + 2 * radius * low, minimum + 2 * radius * high
        else:
            degrees_of_freedom = min(self.degrees_of_freedom, self._variance_degrees_of_freedom)
            standard_error = math.sqrt(
                self.variance / (radius * (1 - correlation**2)) ** 2 + 2 / count**2
            )
            half_width = compute_critical_value(ALPHA, degrees_of_freedom) * standard_error
            z = math.atanh(correlation)
            low, high = (center + radius * math.tanh(z + sign * half_width) for sign in (-1, 1))
        return min(low, self.value), max(high, self.value)

    @property
    def _variance_degrees_of_freedom(self) -> float:
        """Satterthwaite's degrees of freedom, which are few if few items make up the variance."""
        squares = self.influence**2
        fourth_moment = float(squares @ squares)
        return 3 * float(squares.sum()) ** 2 / fourth_moment if fourth_moment else math.inf

    @property
    def _cluster_inflation(self) -> float:
        """The factor on the variance that widens a normal interval to Student's."""
        critical_value = compute_critical_value(ALPHA, self.degrees_of_freedom)
        return (critical_value / compute_critical_value(ALPHA)) ** 2

    def _compute_binomial_interval(self) -> tuple[float, float]:
        """Return the interval of a binomial proportion that has this value and variance."""
        value, sample_size = self.value, self.effective_count
        bernoulli_variance = value * (1 - value)
        if sample_size and bernoulli_variance > 1e-15:
            # Fractional scores vary less than binary ones. Allow for two unobserved extreme scores.
            variance_gap = max(0.0, bernoulli_variance / sample_size - self.variance)
            variance = self.variance + variance_gap * min(1, 2 / sample_size)
            sample_size = bernoulli_variance / variance
        sample_size *= (
            compute_critical_value(ALPHA) / compute_critical_value(ALPHA, self.degrees_of_freedom)
        ) ** 2
        if not sample_size:
            return 0.0, 1.0
        if min(value, 1 - value) * sample_size >= _MIN_WILSON_COUNT - 1e-9:
            return _compute_wilson_interval(value, sample_size)
        return _compute_clopper_pearson_interval(value, sample_size)


def _compute_gamma_quantile(mean: float, variance: float, probability: float) -> float:
    if mean <= 0 or variance <= (1e-9 * mean) ** 2:
        return mean
    quantile = import_scipy_special().gammaincinv(mean**2 / variance, probability)
    return float(quantile) * variance / mean


def _compute_wilson_interval(proportion: float, sample_size: float) -> tuple[float, float]:
    weight = compute_critical_value(ALPHA) ** 2 / sample_size
    center = (proportion + weight / 2) / (1 + weight)
    half_width = math.sqrt(weight * proportion * (1 - proportion) + weight**2 / 4) / (1 + weight)
    return center - half_width, center + half_width


def _compute_clopper_pearson_interval(proportion: float, sample_size: float) -> tuple[float, float]:
    def get_lower_bound(rate: float) -> float:
        successes = rate * sample_size
        if successes <= 1e-9:
            return 0.0
        bound = import_scipy_special().betaincinv(successes, sample_size - successes + 1, ALPHA / 2)
        return min(rate, float(bound))

    return get_lower_bound(proportion), max(proportion, 1 - get_lower_bound(1 - proportion))


def compute_critical_value(alpha: float, degrees_of_freedom: float = math.inf) -> float:
    """Return the two-sided critical value of Student's t distribution."""
    if degrees_of_freedom > _MAX_T_DEGREES_OF_FREEDOM:
        return NormalDist().inv_cdf(1 - alpha / 2)
    return float(import_scipy_special().stdtrit(degrees_of_freedom, 1 - alpha / 2))
