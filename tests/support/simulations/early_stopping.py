"""Simulation of early stopping, on cells with known accuracies and correlated errors."""

import math
from statistics import NormalDist

import numpy as np

from evalfleet.execution.lookahead import MIN_LOOKAHEAD_REQUESTS
from evalfleet_collector.statistics.sequential_test import (
    LOOKAHEAD_FRACTION,
    SequentialTest,
    iter_checkpoints,
)

# Table 7 of the detection study: 5, 10 and 20 shots with prompt P1, then with P2.
PUBLISHED_ACCURACIES = (0.839, 0.861, 0.887, 0.815, 0.844, 0.875)


def simulate_item_scores(accuracies, item_count, seed, correlation=0.6):
    """Return a cells × items array of 0 and 1, with a latent `correlation` between the cells."""
    rng = np.random.default_rng(seed)
    item_difficulty = math.sqrt(correlation) * rng.normal(size=item_count)
    noise = math.sqrt(1 - correlation) * rng.normal(size=(len(accuracies), item_count))
    thresholds = np.array([[NormalDist().inv_cdf(accuracy)] for accuracy in accuracies])
    return (item_difficulty + noise < thresholds).astype(float)


def simulate_early_stopping(item_scores, margin=None):
    """Return the finished SequentialTest and its call count, including the full lookahead."""
    cell_count, item_count = item_scores.shape
    sequential_test = SequentialTest(cell_count, margin)
    call_counts = np.zeros(cell_count)
    for checkpoint in iter_checkpoints(item_count):
        active_cells = sequential_test.active_cells
        lookahead = max(MIN_LOOKAHEAD_REQUESTS / len(active_cells), checkpoint * LOOKAHEAD_FRACTION)
        call_counts[active_cells] = min(item_count, checkpoint + lookahead)
        new_scores = item_scores[:, sequential_test.observed_count : checkpoint]
        sequential_test.observe_scores(new_scores, checkpoint)
        if sequential_test.is_decided:
            break
    return sequential_test, call_counts.sum()
