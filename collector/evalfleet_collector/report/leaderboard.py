"""Builds the leaderboard of one dataset, or of all datasets together, from a ranking."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from evalfleet_collector.report.number_formats import choose_decimal_count, format_score
from evalfleet_collector.results.score_tables import count_extracted
from evalfleet_collector.statistics.ranking import RankedCell, format_cell_label, get_ranking_metric
from evalfleet_collector.statistics.score_matrix import CellResult, ScoreMatrix
from evalfleet_schemas.columns import UNSUCCESSFUL_STATUSES
from evalfleet_tasks.protocols import ItemArrays
from evalfleet_tasks.registry import get_metric, get_task_type
from evalfleet_tasks.scoring import IS_ANSWERED

MAX_SUBSETS = 6  # a dataset with more subsets gets no leaderboard columns for them


class ScoreDifference(NamedTuple):
    """A difference between two scores, with its 95% confidence interval."""

    value: float
    low: float
    high: float


class MajorityBaseline(NamedTuple):
    """The most frequent gold value, or the best constant number, and the score of predicting it."""

    label: str
    score: float


@dataclass(frozen=True)
class CommonScores:
    """The scores of a cell and of the best cell, on the items that both have answered."""

    item_count: int
    value: float
    best_value: float


@dataclass(frozen=True)
class LeaderboardRow:
    """The displayed values of one `RankedCell`."""

    setting: dict[str, Any]
    label: str  # made of the axes that vary within the leaderboard
    standing: str
    is_complete: bool
    early_stop_status: str
    value: float | None  # of the ranking metric
    low: float | None  # the 95% confidence interval of `value`
    high: float | None
    seed_range: tuple[float, float] | None  # None for a single seed
    is_seed_variance_dominant: bool
    # By how much the best cell is better than this one.
    difference_from_best: ScoreDifference | None
    p_value: float | None
    secondary_scores: dict[str, float | None]  # by metric
    subset_scores: dict[str, float | None]  # of the ranking metric
    item_count: int
    tokens_per_item: float | None  # input plus output
    dollars_per_1000_items: float | None
    status_counts: dict[str, int]  # of UNSUCCESSFUL_STATUSES
    # Set if this cell or the best cell is incomplete.
    common_scores: CommonScores | None
    best_case: float | None  # the score if its unparsed and truncated replies were correct
    depends_on_unusable: bool  # such replies determine whether this cell is behind the best
    extracted_count: int | None  # None without `task.extractor`


@dataclass(frozen=True)
class Leaderboard:
    dataset: str | None  # None for the ranking across all datasets
    metric: str
    majority_baseline: MajorityBaseline | None
    rows: list[LeaderboardRow]  # best first
    winner: str | None  # the best cell's label, if there are others and it beats all significantly
    higher_is_better: bool
    decimal_counts: dict[str, int]  # for `metric` and the secondary metrics
    baseline_name: str  # of `majority_baseline`
    is_graded: bool  # a wrong prediction can be close to the gold value

    def format_score(self, value: float | None, metric: str | None = None) -> str:
        """Format a value of `metric`; by default, of the ranking metric."""
        return format_score(value, self.decimal_counts[metric or self.metric])

    @property
    def has_unsuccessful_items(self) -> bool:
        return any(any(row.status_counts.values()) for row in self.rows)

    @property
    def title(self) -> str:
        return "All datasets" if self.dataset is None else self.dataset


def build_leaderboard(dataset: str | None, entries: list[RankedCell]) -> Leaderboard:
    """Return the leaderboard of ranked `entries`. `dataset` is None if they span all datasets."""
    best = entries[0]
    label_axes = _find_label_axes([entry.setting for entry in entries])
    metric = "/".join(dict.fromkeys(get_ranking_metric(cell) for cell in best.cells))
    rows = [_build_leaderboard_row(entry, best, label_axes) for entry in entries]
    competitors = [row for row in rows[1:] if row.standing]
    is_contested = any(row.standing == "tied" or row.depends_on_unusable for row in competitors)
    cell = best.cells[0]
    task = cell.score_matrix.task
    task_type, definition = get_task_type(task), get_metric(task, get_ranking_metric(cell))
    metric = metric if dataset else f"mean {metric}"
    decimal_counts = {
        metric: choose_decimal_count(definition.is_bounded, (row.value for row in rows))
    }
    for name in rows[0].secondary_scores:
        values = (row.secondary_scores[name] for row in rows)
        decimal_counts[name] = choose_decimal_count(get_metric(task, name).is_bounded, values)
    baseline = None
    if dataset:
        baseline = _compute_majority_baseline(cell) or _compute_constant_baseline(cell)
    return Leaderboard(
        dataset=dataset,
        metric=metric,
        majority_baseline=baseline,
        rows=rows,
        winner=rows[0].label if competitors and not is_contested else None,
        higher_is_better=definition.higher_is_better,
        decimal_counts=decimal_counts,
        baseline_name="majority baseline" if task_type.is_categorical else "constant baseline",
        is_graded=task_type.has_graded_errors,
    )


def _find_label_axes(settings: Sequence[dict[str, Any]]) -> list[str]:
    """Return the axes that vary, extended so that a label always names a model or a prompt."""
    varying_axes = [axis for axis in settings[0] if len({s[axis] for s in settings}) > 1]
    if "model" in varying_axes or "prompt" in varying_axes:
        return varying_axes
    return ["model", *(varying_axes or ["prompt"])]


def _build_leaderboard_row(
    entry: RankedCell, best: RankedCell, label_axes: list[str]
) -> LeaderboardRow:
    estimate, difference = entry.estimate, entry.difference_from_best
    low, high = estimate.compute_interval() if estimate else (None, None)
    seed_scores = estimate.by_seed.tolist() if estimate else []
    difference_from_best = common_scores = None
    if difference:
        difference_from_best = ScoreDifference(
            difference.improvement, *difference.compute_improvement_interval()
        )
    if difference and not (entry.is_complete and best.is_complete):
        common_scores = CommonScores(
            difference.item_count, difference.first_score, difference.second_score
        )
    is_single_dataset = len(entry.cells) == 1
    mean_usage = _compute_mean_usage(entry.cells)
    extracted_counts = [count for count in map(count_extracted, entry.cells) if count is not None]
    return LeaderboardRow(
        setting=entry.setting,
        label=format_cell_label({axis: entry.setting[axis] for axis in label_axes}) or "the system",
        standing=entry.standing,
        is_complete=entry.is_complete,
        early_stop_status=entry.early_stop_status,
        value=estimate.value if estimate else None,
        low=low,
        high=high,
        seed_range=(min(seed_scores), max(seed_scores)) if len(seed_scores) > 1 else None,
        is_seed_variance_dominant=entry.is_seed_variance_dominant,
        difference_from_best=difference_from_best,
        p_value=entry.p_value,
        secondary_scores=_compute_secondary_scores(entry.cells[0]) if is_single_dataset else {},
        subset_scores=_compute_subset_scores(entry.cells[0]) if is_single_dataset else {},
        item_count=sum(entry.item_counts),
        tokens_per_item=mean_usage["input_tokens"] + mean_usage["output_tokens"] or None,
        dollars_per_1000_items=1000 * mean_usage.get("cost", 0) or None,
        status_counts={
            status: sum(cell.status_counts[status] for cell in entry.cells)
            for status in UNSUCCESSFUL_STATUSES
        },
        common_scores=common_scores,
        best_case=entry.best_case,
        depends_on_unusable=entry.depends_on_unusable,
        extracted_count=sum(extracted_counts) if extracted_counts else None,
    )


def _compute_score(matrix: ScoreMatrix, metric: str) -> float | None:
    estimate = matrix.estimate_metric(metric)
    return estimate.value if estimate else None


def _compute_secondary_scores(cell: CellResult) -> dict[str, float | None]:
    matrix = cell.score_matrix
    return {metric: _compute_score(matrix, metric) for metric in matrix.task.metric_names[1:]}


def _compute_subset_scores(cell: CellResult) -> dict[str, float | None]:
    matrices = cell.split_by_subset()
    if len(matrices) > MAX_SUBSETS:
        return {}
    metric = get_ranking_metric(cell)
    return {subset: _compute_score(matrices[subset], metric) for subset in sorted(matrices)}


def _compute_mean_usage(cells: Sequence[CellResult]) -> Mapping[str, float]:
    """Return the mean token counts and cost per answered item; 0 where they are unknown."""
    usage_columns = "^(input_tokens|output_tokens|cost)$"  # a pattern: old runs have no `cost`
    usage = pl.concat(
        cell.answers.lazy().filter(IS_ANSWERED).select(usage_columns) for cell in cells
    )
    return usage.select(pl.all().mean().fill_null(0)).collect().row(0, named=True)


def _compute_constant_baseline(cell: CellResult) -> MajorityBaseline | None:
    """Return None unless the task has a numeric scale, and its ranking metric a best constant."""
    matrix = cell.score_matrix
    metric = get_metric(matrix.task, get_ranking_metric(cell))
    values = get_task_type(matrix.task).get_numeric_values(cell.items)
    constant = metric.get_best_constant(values.gold) if values else None
    if values is None or constant is None:
        return None
    scores = metric.derive_item_scores(
        values._replace(predicted=np.full_like(values.gold, constant))
    )
    estimate = metric.estimate_score(ItemArrays(scores))
    labels = dict(zip(values.label_values, matrix.task.label_wordings, strict=True))
    return (
        MajorityBaseline(labels.get(constant, f"{constant:g}"), estimate.value)
        if estimate
        else None
    )


def _compute_majority_baseline(cell: CellResult) -> MajorityBaseline | None:
    """Return None unless the task is categorical and ranked by a built-in metric."""
    matrix, metric = cell.score_matrix, get_ranking_metric(cell)
    if not get_task_type(matrix.task).is_categorical or metric not in matrix.task.builtin_metrics:
        return None
    golds = cell.answers["gold"]
    majority_label = golds.mode().sort()[0]
    shape = matrix.is_answered.shape
    labels = list(matrix.task.label_wordings)
    constant_predictor = replace(
        matrix,
        is_answered=np.full(shape, True),
        correct=(golds == majority_label).to_numpy().reshape(shape).astype(float),
        item_scores={},
        predicted_labels=np.full(shape, labels.index(majority_label)) if labels else None,
        probabilities=None if matrix.probabilities is None else np.zeros_like(matrix.probabilities),
    )
    score = _compute_score(constant_predictor, metric)
    return None if score is None else MajorityBaseline(majority_label, score)
