"""The anytime-valid sequential test behind `--stop-early`, built on betting supermartingales.

For each cell, the null hypothesis is that no other cell has a higher mean score. Its e-process
("wealth") is the product over items of 1 + fraction × (competitor's score − cell's score), where
the competitor is the strongest other cell so far, averaged over several bet fractions. Under the
null hypothesis that is a nonnegative supermartingale, so by Ville's inequality it ever reaches
1/ALPHA with probability at most ALPHA, however often it is inspected.
"""

import math
from collections.abc import Iterator

import numpy as np

from evalfleet_tasks.metrics.estimate import ALPHA, FloatArray

BET_FRACTIONS = np.array([0.03, 0.06, 0.1, 0.15, 0.22, 0.33, 0.5, 0.85])  # of the current wealth
LOOKAHEAD_FRACTION = 0.04  # how far requests may run ahead, as a fraction of the finished items
_MIN_CHECKPOINT_INTERVAL = 16  # items
_CHECKPOINT_GROWTH_DIVISOR = 40  # later checkpoints are 1/40 of the observed items apart


def iter_checkpoints(item_count: int) -> Iterator[int]:
    """Yield the item counts at which the test is evaluated: fixed, for reproducible decisions."""
    checkpoint = 0
    while checkpoint < item_count:
        interval = max(_MIN_CHECKPOINT_INTERVAL, checkpoint // _CHECKPOINT_GROWTH_DIVISOR)
        checkpoint = min(item_count, checkpoint + interval)
        yield checkpoint


class SequentialTest:
    """Eliminates cells, identified by index, as their item scores are observed."""

    def __init__(self, cell_count: int, margin: float | None = None) -> None:
        """With `margin`, the test also ends once no active cell can beat the leader by more."""
        self.observed_count = 0
        self.dropped_at: dict[int, int] = {}  # cell index -> `observed_count` when it was dropped
        self.is_decided = False  # one cell is left, or the leader is non-inferior within `margin`
        self._margin = margin
        self._log_wealth = np.zeros((cell_count, len(BET_FRACTIONS)))
        self._score_totals = np.zeros(cell_count)
        self._score_history = np.zeros((cell_count, 0))  # only recorded with a margin

    @property
    def active_cells(self) -> list[int]:
        """The indices of the cells that have not been dropped, by descending total score."""
        cells = (cell for cell in range(len(self._score_totals)) if cell not in self.dropped_at)
        return sorted(cells, key=lambda cell: -self._score_totals[cell])

    def observe_scores(self, scores: FloatArray, observed_count: int) -> None:
        """Update the test with new `scores`: cells × sampling units, in [0, 1] or NaN if failed.

        `observed_count` is the total number of items observed, including these.
        """
        active_cells = self.active_cells
        leader, runner_up = active_cells[:2]
        rejected_cells = []
        for cell in active_cells:
            competitor = runner_up if cell == leader else leader
            path = self._log_wealth[cell] + _compute_log_wealth(scores[competitor], scores[cell])
            self._log_wealth[cell] = path[-1]
            if _reaches_threshold(path, 1 / ALPHA):
                rejected_cells.append(cell)
        self._score_totals += np.nansum(scores, axis=1)
        self.observed_count = observed_count
        leader = self.active_cells[0]
        self.dropped_at |= {cell: observed_count for cell in rejected_cells if cell != leader}
        if self._margin:
            self._score_history = np.hstack([self._score_history, scores])
        self.is_decided = all(self._is_non_inferior(leader, cell) for cell in self.active_cells[1:])

    def _is_non_inferior(self, leader: int, competitor: int) -> bool:
        """Return whether "`competitor` beats `leader` by at least the margin" is rejected."""
        if not self._margin:
            return False
        history = self._score_history
        path = _compute_log_wealth(history[leader], history[competitor], self._margin)
        # Union bound: any cell other than the truly best one could be the leader.
        return _reaches_threshold(path, (len(self._score_totals) - 1) / ALPHA)


def _compute_log_wealth(
    scores: FloatArray, opposing_scores: FloatArray, margin: float = 0
) -> FloatArray:
    """Return the cumulative log wealth of betting that `scores` + `margin` > `opposing_scores`.

    The result is (units + 1) × BET_FRACTIONS; its first row is zero.
    """
    # A failed request counts against the bet, so the test is valid whatever its score would be.
    payoffs = np.nan_to_num(scores, nan=0) - np.nan_to_num(opposing_scores, nan=1) + margin
    log_returns = np.log1p(np.outer(np.append(0, payoffs), BET_FRACTIONS / (1 - margin)))
    return np.asarray(log_returns.cumsum(axis=0))


def _reaches_threshold(log_wealth_path: FloatArray, threshold: float) -> bool:
    """Return whether the wealth, averaged over the bet fractions, ever reaches `threshold`."""
    max_log_sum = np.logaddexp.reduce(log_wealth_path, axis=1).max()
    return bool(max_log_sum >= math.log(threshold * len(BET_FRACTIONS)))
