"""`--stop-early`: scores finished items during a run, and drops the cells that cannot win."""

import copy
import math
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from evalfleet.execution.response_loader import ResponseLoader
from evalfleet_collector.statistics.score_matrix import split_cells
from evalfleet_collector.statistics.sequential_test import SequentialTest, iter_checkpoints
from evalfleet_scheduler.config.compiler import CompiledExperiment
from evalfleet_scheduler.grid.grid import Trial
from evalfleet_scheduler.requests.item_records import attach_axes
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import InputError
from evalfleet_tasks.metrics.estimate import UNIT_INTERVAL
from evalfleet_tasks.registry import get_metric


def validate_early_stopping(compiled: CompiledExperiment) -> None:
    """Raise InputError if the sequential test would not be valid for this experiment."""
    if compiled.experiment.select:
        raise InputError(
            "--stop-early cannot be combined with `select`, which requires every cell's answer "
            "to every item"
        )
    for name, scorer in compiled.scorers.items():
        metric_name = scorer.task.metric_names[0]
        metric = get_metric(scorer.task, metric_name)
        if metric.bounds != UNIT_INTERVAL or not metric.higher_is_better:
            raise InputError(
                f"--stop-early: dataset {name!r} is ranked by {metric_name}, but the sequential "
                "test is valid only for a mean of item scores from 0 to 1; use --limit to "
                "compare the cells on a sample"
            )
        if not metric.is_item_mean:
            example = _find_item_mean_metric(scorer.task)
            raise InputError(
                f"--stop-early: dataset {name!r} is ranked by {metric_name}, which is not a mean "
                "over items, so the sequential test would be invalid; put a metric such as "
                f"{example} first in `metrics`"
            )
        if compiled.experiment.datasets[name].cluster:
            raise InputError(
                f"--stop-early requires independent items, but dataset {name!r} sets `cluster`"
            )


def _find_item_mean_metric(task: Task) -> str:
    names = (name for name in task.builtin_metrics if get_metric(task, name).is_item_mean)
    return next(names, "a judge")


class DatasetEarlyStopper:
    """Runs the sequential test over one dataset's cells.

    Baselines and cells with a fitted threshold are not tested, and run on all items. Duplicate
    items are not independent evidence, so each group of duplicates is one observation, weighted
    by its size.
    """

    def __init__(
        self, compiled: CompiledExperiment, dataset_name: str, margin: float | None
    ) -> None:
        trials_by_cell_id: dict[int, list[Trial]] = {}
        for trial in compiled.grid.trials:
            cell = trial.cell
            if cell.dataset == dataset_name and not (cell.is_baseline or cell.has_fitted_threshold):
                trials_by_cell_id.setdefault(id(cell), []).append(trial)
        self.trials_by_cell = list(trials_by_cell_id.values())
        self._scorer = compiled.scorers[dataset_name]
        self._get_row = compiled.grid.splits[dataset_name].test.table.copy_row

        content_hashes = compiled.grid.splits[dataset_name].test.frame["_content_hash"]
        group_sizes = content_hashes.rle().struct.field("len").to_numpy()
        self._group_starts = np.cumulative_sum(group_sizes, dtype=int, include_initial=True)
        self._max_group_size = group_sizes.max()
        self.item_count = int(self._group_starts[-1])

        cell_count = len(self.trials_by_cell)
        scaled_margin = margin and margin * group_sizes.mean() / self._max_group_size
        self.sequential_test = SequentialTest(cell_count, scaled_margin)
        group_counts = iter_checkpoints(len(group_sizes) if cell_count > 1 else 0)
        self._checkpoints = [int(self._group_starts[count]) for count in group_counts]

    @property
    def next_checkpoint(self) -> float:
        """The item count at which the test is next evaluated, or infinity if it has ended."""
        index = bisect_right(self._checkpoints, self.sequential_test.observed_count)
        has_ended = self.sequential_test.is_decided or index == len(self._checkpoints)
        return math.inf if has_ended else self._checkpoints[index]

    def fork(self) -> DatasetEarlyStopper:
        """Return a copy whose test can advance without affecting this one."""
        forked = copy.copy(self)
        forked.sequential_test = copy.deepcopy(self.sequential_test)
        return forked

    def get_stop_indices(self) -> dict[int, int]:
        """Return, by cell index, the item count at which each stopped cell stopped."""
        test = self.sequential_test
        finalists = test.active_cells if test.is_decided else ()
        return test.dropped_at | dict.fromkeys(finalists, test.observed_count)

    def evaluate_checkpoint(
        self, response_loader: ResponseLoader, allow_pending: bool = False
    ) -> bool:
        """Advance the test to the next checkpoint. Return False if a response is still pending."""
        item_range = range(self.sequential_test.observed_count, int(self.next_checkpoint))
        active_cells = sorted(self.sequential_test.active_cells)
        trials = [trial for index in active_cells for trial in self.trials_by_cell[index]]
        answers = pl.concat(
            response_loader.load_trial_answers(trials, self._scorer, item_range), how="diagonal"
        )
        if not allow_pending and (answers["status"] == "pending").any():
            return False
        answers = attach_axes(
            self._scorer.score_answers(answers, self._get_row),
            response_loader.request_generator.grid,
        )
        task = self._scorer.task
        cells = split_cells(answers, list(trials[0].cell.axes), task)
        item_scores = np.zeros((len(self.trials_by_cell), len(item_range)))
        for index, cell in zip(active_cells, cells, strict=True):
            scores_by_seed = cell.score_matrix.get_item_scores(task.metric_names[0])
            item_scores[index] = scores_by_seed.mean(axis=0)
        group_scores = self._compute_group_scores(item_scores, item_range)
        self.sequential_test.observe_scores(group_scores, item_range.stop)
        return True

    def _compute_group_scores(
        self, item_scores: NDArray[np.float64], item_range: range
    ) -> NDArray[np.float64]:
        """Sum cells × items scores over each group of duplicates, and scale the sums to [0, 1]."""
        first, last = self._group_starts.searchsorted([item_range.start, item_range.stop])
        offsets = self._group_starts[first:last] - item_range.start
        return np.add.reduceat(item_scores, offsets, axis=1) / int(self._max_group_size)


class _StoppedCell(NamedTuple):
    trials: list[Trial]
    stop_index: int
    is_dropped: bool  # otherwise it is a finalist
    finalist_count: int  # in its dataset


class EarlyStopper:
    """Runs a `DatasetEarlyStopper` per dataset, and applies its decisions to request generation."""

    def __init__(
        self, compiled: CompiledExperiment, response_loader: ResponseLoader, margin: float | None
    ) -> None:
        self.active_trials = compiled.grid.trials
        self._stoppers = [DatasetEarlyStopper(compiled, name, margin) for name in compiled.scorers]
        self._response_loader = response_loader
        self._request_generator = response_loader.request_generator
        self._margin = margin
        self._previews: dict[DatasetEarlyStopper, DatasetEarlyStopper] = {}

    @property
    def next_checkpoint(self) -> float:
        """The smallest item count at which a dataset's test is next evaluated."""
        return min(stopper.next_checkpoint for stopper in self._stoppers)

    def evaluate_due_checkpoints(self, finished_count: float) -> set[str]:
        """Evaluate checkpoints up to `finished_count` items, and return the keys to cancel."""
        for stopper in self._stoppers:
            while stopper.next_checkpoint <= min(finished_count, stopper.item_count):
                if not stopper.evaluate_checkpoint(self._response_loader):
                    break
        stopped_trials = {trial for cell in self._iter_stopped_cells() for trial in cell.trials}
        previous_stopped_count = len(self._request_generator.grid.trials) - len(self.active_trials)
        if len(stopped_trials) == previous_stopped_count:
            return set()
        self.active_trials = [trial for trial in self.active_trials if trial not in stopped_trials]
        return self._request_generator.retain_trials(self.active_trials)

    def is_decision_imminent(self, progress: float) -> bool:
        """Return whether every test would end by `progress` items, despite pending responses.

        Pending responses are assumed to favour the losing cells. The result only pauses sending:
        decisions use complete data, so that a repeated run reproduces them.
        """
        previews = [self._advance_preview(stopper, progress) for stopper in self._stoppers]
        return all(
            preview.next_checkpoint == math.inf or len(preview.sequential_test.active_cells) < 2
            for preview in previews
        )

    def _advance_preview(
        self, stopper: DatasetEarlyStopper, progress: float
    ) -> DatasetEarlyStopper:
        """Return a fork of `stopper`, advanced to `progress` items without waiting."""
        test = stopper.sequential_test
        preview = self._previews.get(stopper)
        if not preview or preview.sequential_test.observed_count <= test.observed_count:
            preview = self._previews[stopper] = stopper.fork()
        preview.sequential_test.dropped_at |= test.dropped_at
        while (
            preview.next_checkpoint <= min(progress, stopper.item_count)
            and len(preview.sequential_test.active_cells) > 1
        ):
            preview.evaluate_checkpoint(self._response_loader, allow_pending=True)
        return preview

    def finalize_stopped_cells(self) -> list[dict[str, Any]]:
        """Exclude each stopped cell's later items from scoring, and return its manifest entry."""
        entries = []
        for cell in self._iter_stopped_cells():
            self._request_generator.stop_indices |= dict.fromkeys(cell.trials, cell.stop_index)
            entries.append(
                {
                    "axes": cell.trials[0].cell.axes,
                    "items": cell.stop_index,
                    "as": "dropped" if cell.is_dropped else "finalist",
                    "margin": self._margin if cell.finalist_count > 1 else None,
                }
            )
        return entries

    def _iter_stopped_cells(self) -> Iterator[_StoppedCell]:
        """Yield the cells that stopped before their dataset's last item."""
        for stopper in self._stoppers:
            test = stopper.sequential_test
            finalist_count = len(test.active_cells)
            for cell_index, stop_index in stopper.get_stop_indices().items():
                if stop_index < stopper.item_count:
                    yield _StoppedCell(
                        trials=stopper.trials_by_cell[cell_index],
                        stop_index=stop_index,
                        is_dropped=cell_index in test.dropped_at,
                        finalist_count=finalist_count,
                    )
