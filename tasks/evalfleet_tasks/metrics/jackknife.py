"""Influence values of an arbitrary statistic, by a jackknife with a bounded number of calls."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from evalfleet_tasks.metrics.estimate import FloatArray, IntArray

MAX_CALLS = 200

type Statistic = Callable[[IntArray], float]  # of the items with these indices


class Influences(NamedTuple):
    """One element per item. A group's values are at its first item, and its other items have 0."""

    values: FloatArray  # they sum to 0
    weights: FloatArray  # the group's fraction of the items


def compute_item_influences(
    statistic: Statistic, value: float, item_keys: Sequence[Hashable]
) -> Influences:
    """Leave out one item at a time. Items with equal keys are interchangeable and share a call."""
    indices = np.arange(len(item_keys))
    index_by_key = {key: index for index, key in enumerate(item_keys)}
    value_by_key = {
        key: statistic(np.delete(indices, index)) for key, index in index_by_key.items()
    }
    weights = np.full(len(indices), 1 / len(indices))
    return _center(value, np.array([value_by_key[key] for key in item_keys]), weights)


def compute_group_influences(statistic: Statistic, value: float, unit_ids: IntArray) -> Influences:
    """Leave out one of at most MAX_CALLS groups at a time.

    Items with equal `unit_ids` stay together. The ids must be in random order, and that order must
    be the same for any two cells that are compared, so that their groups are paired.
    """
    _, first_items, unit_ranks = np.unique(unit_ids, return_index=True, return_inverse=True)
    groups = unit_ranks % MAX_CALLS
    leave_out_values = np.full(len(groups), value)
    weights = np.zeros(len(groups))
    for group, first_item in enumerate(first_items[:MAX_CALLS]):
        remaining = np.flatnonzero(groups != group)
        leave_out_values[first_item] = statistic(remaining)
        weights[first_item] = 1 - len(remaining) / len(groups)
    return _center(value, leave_out_values, weights)


def _center(value: float, leave_out_values: FloatArray, weights: FloatArray) -> Influences:
    """Scale by group size, so that for a mean the result is the sum of the items' influences."""
    influence = (1 - weights) * (value - leave_out_values)
    return Influences(influence - weights * influence.sum(), weights)
