"""Estimates plugin metrics from their stored item scores, which does not require the plugin."""

import math
from dataclasses import replace

import numpy as np

from evalfleet_schemas.config.metric_declaration import MetricDeclaration
from evalfleet_schemas.config.task import Task
from evalfleet_tasks.metrics.estimate import Estimate, FloatArray
from evalfleet_tasks.protocols import ItemArrays, Metric

# A dataset metric stores a list for each answer. It has a block for each sample that the function
# was called on, and then a flag that `get_perfect_scores` sets. A block has the sample's id, item
# count and value, then the item's jackknife influence and weight.
CELL_BLOCK, SUBSET_BLOCK, BEST_CASE_BLOCK = slice(0, 5), slice(5, 10), slice(10, 15)
_IS_IMPUTED = 15
STORED_WIDTH = 16
_ID, _COUNT, _VALUE, _INFLUENCE, _WEIGHT = range(5)


def create_declared_metric(task: Task, declaration: MetricDeclaration) -> Metric:
    metric = _ItemMetric(task) if declaration.is_item_mean else _DatasetMetric(task)
    metric.bounds = declaration.bounds
    metric.higher_is_better = declaration.higher_is_better
    return metric


class _ItemMetric(Metric):
    def estimate_score(self, items: ItemArrays) -> Estimate | None:
        estimate = super().estimate_score(items)
        return estimate and _set_item_scale(estimate, self.bounds)

    def get_perfect_scores(self, scores: FloatArray) -> FloatArray:
        """In place of an infinite bound, use the best score of any item."""
        perfect_scores = super().get_perfect_scores(scores)
        if np.isfinite(perfect_scores).all():
            return perfect_scores
        return np.full_like(scores, (np.nanmax if self.higher_is_better else np.nanmin)(scores))


class _DatasetMetric(Metric):
    """Has a value only for exactly the items of a sample that the function was called on."""

    is_item_mean = False
    undefined_seed_score = math.nan  # the other seeds' mean is not the cell's score

    def estimate_score(self, items: ItemArrays) -> Estimate | None:
        if items.scores is None:
            return None
        if (sample := _find_sample(items.scores)) is not None:
            estimate = Estimate.from_value(sample[0, _VALUE], sample[:, _INFLUENCE], len(sample))
            return _set_item_scale(estimate, self.bounds)
        if len(items.scores) == 2 * items.scores[0, CELL_BLOCK][_COUNT]:
            return _estimate_pooled(*np.split(items.scores, 2))
        return None

    def get_perfect_scores(self, scores: FloatArray) -> FloatArray:
        imputed = scores.copy()
        imputed[..., _IS_IMPUTED] = 1
        return imputed


def _find_sample(scores: FloatArray) -> FloatArray | None:
    """Return the block that was computed on exactly these items, if it has a value."""
    is_imputed = scores[:, _IS_IMPUTED].any()
    for block in [BEST_CASE_BLOCK] if is_imputed else [CELL_BLOCK, SUBSET_BLOCK]:
        sample = scores[:, block]
        if sample[0, _COUNT] == len(sample) and (sample[:, _ID] == sample[0, _ID]).all():
            return None if math.isnan(sample[0, _VALUE]) else sample
    return None


def _estimate_pooled(first_scores: FloatArray, second_scores: FloatArray) -> Estimate | None:
    """Return the mean of two whole cells' values. The paired test uses its influence values."""
    first, second = _find_sample(first_scores), _find_sample(second_scores)
    if first is None or second is None:
        return None
    pooled = np.concatenate([first, second])
    value = float(pooled[:, _VALUE].mean())
    influence = pooled[:, _INFLUENCE] + pooled[:, _WEIGHT] * (pooled[:, _VALUE] - value)
    return Estimate.from_value(value, influence / 2, len(pooled))


def _set_item_scale(estimate: Estimate, bounds: tuple[float, float]) -> Estimate:
    """The scale is the distance between the bounds, or else the items' standard deviation."""
    scale = bounds[1] - bounds[0]
    if math.isinf(scale):
        deviation = math.sqrt(estimate.variance * estimate.effective_count)
        scale = deviation if deviation > 1e-9 * abs(estimate.value) else abs(estimate.value) or 1
    return replace(estimate, item_scale=scale)
