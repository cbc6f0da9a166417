"""Influence values by the jackknife."""

import numpy as np
import pytest

from evalfleet_tasks.metrics import jackknife
from evalfleet_tasks.metrics.estimate import Estimate

SCORES = np.random.default_rng(0).integers(5, size=1000).astype(float)
MEAN_INFLUENCE = Estimate.from_item_scores(SCORES).influence


def make_mean(call_sizes):
    def compute_mean(indices):
        call_sizes.append(len(indices))
        return SCORES[indices].mean()

    return compute_mean


def test_equal_items_share_a_call():
    call_sizes = []
    influences = jackknife.compute_item_influences(make_mean(call_sizes), SCORES.mean(), SCORES)
    assert influences.values == pytest.approx(MEAN_INFLUENCE)
    assert call_sizes == [999] * 5


def test_a_group_has_the_summed_influence_of_its_units():
    call_sizes = []
    unit_ids = np.arange(1000) // 3
    influences = jackknife.compute_group_influences(make_mean(call_sizes), SCORES.mean(), unit_ids)
    expected = np.bincount(unit_ids % jackknife.MAX_CALLS, MEAN_INFLUENCE)
    assert influences.values[influences.weights > 0] == pytest.approx(expected)
    assert len(call_sizes) == jackknife.MAX_CALLS
