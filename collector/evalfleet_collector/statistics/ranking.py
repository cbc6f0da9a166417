"""Ranks cells, and tests which of them are significantly worse than the best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from evalfleet_collector.statistics.imputation import (
    count_unusable,
    impute_best_case,
    impute_worst_case,
)
from evalfleet_collector.statistics.paired_test import (
    EPSILON,
    PairedDifference,
    apply_holm_correction,
    average_differences,
    compute_paired_difference,
)
from evalfleet_collector.statistics.score_matrix import CellResult, ScoreMatrix
from evalfleet_tasks.metrics.estimate import ALPHA, Estimate
from evalfleet_tasks.registry import get_metric

# A cell that has answered less than this fraction of another's items is best only if it is
# significantly ahead.
MIN_COVERAGE = 0.9
_AXIS_LABEL_FORMATS = {
    "model": "{}",
    "prompt": "{}",
    "shots": "{} shots",
    "examples": "{} examples",
    "train_size": "{:,} rows",
}

# From the indices of two entries to the first one's score minus the second one's.
type LeadLookup = Callable[[int, int], PairedDifference | None]


@dataclass(frozen=True)
class RankedCell:
    """An entry of a ranking: one cell, or the cells that have one setting on all datasets."""

    cells: Sequence[CellResult]
    estimate: Estimate | None  # of the ranking metric, averaged over `cells`
    standing: str = ""  # "best", "tied", "worse" or "dropped"; empty if it cannot be ranked
    difference_from_best: PairedDifference | None = None  # the best entry's score minus this one's
    p_value: float | None = None  # of that difference, Holm-corrected
    best_case: float | None = None  # the score if its unparsed and truncated replies were correct
    depends_on_unusable: bool = False  # such replies decide whether it is behind the best

    @property
    def setting(self) -> dict[str, Any]:
        return get_cell_setting(self.cells[0])

    @property
    def is_complete(self) -> bool:
        return all(cell.is_complete for cell in self.cells)

    @property
    def early_stop_status(self) -> str:
        return self.cells[0].early_stop_status

    @property
    def is_dropped(self) -> bool:
        return self.early_stop_status == "dropped"

    @property
    def unusable_count(self) -> int:
        return sum(map(count_unusable, self.cells))

    @property
    def item_counts(self) -> list[int]:
        """The number of answered items in each dataset."""
        return [int(cell.score_matrix.answered_mask.sum()) for cell in self.cells]

    @property
    def is_seed_variance_dominant(self) -> bool:
        """Whether the score's standard error over seeds exceeds its standard error over items."""
        if not self.estimate or len(self.estimate.by_seed) < 2:
            return False
        by_seed = self.estimate.by_seed
        return bool(by_seed.var(ddof=1) / len(by_seed) > self.estimate.variance + EPSILON)


def get_cell_setting(cell: CellResult) -> dict[str, Any]:
    """Return the cell's axis values without its dataset."""
    return {axis: value for axis, value in cell.axes.items() if axis != "dataset"}


def format_cell_label(setting: dict[str, Any]) -> str:
    """Return a label such as `small · p1 · 5 shots · effort=low`."""
    formats = _AXIS_LABEL_FORMATS
    if setting.get("shots") == 1:
        formats = formats | {"shots": "{} shot"}
    return " · ".join(
        formats[axis].format(value) if axis in formats else f"{axis}={value}"
        for axis, value in setting.items()
        if value is not None
    )


def get_ranking_metric(cell: CellResult) -> str:
    return cell.score_matrix.task.metric_names[0]


def get_direction(cell: CellResult) -> int:
    """Return 1 if a higher value of the cell's ranking metric is better, and otherwise -1."""
    return (
        1 if get_metric(cell.score_matrix.task, get_ranking_metric(cell)).higher_is_better else -1
    )


def have_common_scale(cells: Sequence[CellResult]) -> bool:
    """Return whether the mean of the ranking metrics of `cells` is meaningful.

    An unbounded metric is in the units of its gold values. Those are known to be the same only if
    the tasks have the same `labels` or `range`.
    """
    scales: set[object] = set()
    for cell in cells:
        task, name = cell.score_matrix.task, get_ranking_metric(cell)
        metric = get_metric(task, name)
        units = None
        if not metric.is_bounded:
            units = name, task.range or tuple(task.label_wordings) or cell.axes["dataset"]
        scales.add((metric.bounds, metric.higher_is_better, units))
    return len(scales) == 1


def rank_cells(cell_groups: Sequence[Sequence[CellResult]]) -> list[RankedCell]:
    """Return an entry for each group, best first. Every group has one cell of each dataset.

    If the comparisons on common items form a cycle, no entry is best and none has a standing.
    """
    entries = [_build_ranked_cell(cells) for cells in cell_groups]
    unscored = [entry for entry in entries if not entry.estimate]
    scored = [entry for entry in entries if entry.estimate]
    if not scored:
        return entries
    max_item_counts = np.max([entry.item_counts for entry in scored], axis=0)

    def has_coverage(entry: RankedCell) -> bool:
        if entry.early_stop_status:
            return not entry.is_dropped
        return bool(np.all(entry.item_counts >= MIN_COVERAGE * max_item_counts))

    def get_sort_key(entry: RankedCell) -> tuple[bool, bool, float]:
        assert entry.estimate
        return (
            entry.is_dropped,
            not has_coverage(entry),
            -get_direction(entry.cells[0]) * entry.estimate.value,
        )

    scored.sort(key=get_sort_key)
    # No entry has coverage if each lacks answers in a different dataset.
    candidate_count = max(1, sum(map(has_coverage, scored)))

    @cache
    def get_lead(index: int, other_index: int) -> PairedDifference | None:
        return _compute_lead(scored[index], scored[other_index])

    best_index = _find_best_index(scored, candidate_count, get_lead)
    if best_index is None:
        return [*scored, *unscored]
    best = replace(scored[best_index], standing="best")
    others = [
        replace(entry, difference_from_best=get_lead(best_index, index))
        for index, entry in enumerate(scored)
        if index != best_index
    ]
    return [best, *_assign_standings(best, others), *unscored]


def rank_across_datasets(cells_by_dataset: Sequence[Sequence[CellResult]]) -> list[RankedCell]:
    """Rank the settings that ran on every dataset by the mean of the datasets' ranking metrics.

    Return no entries for one dataset, for metrics on different scales, or after early stopping,
    which is decided per dataset.
    """
    all_cells = [cell for cells in cells_by_dataset for cell in cells]
    if len(cells_by_dataset) < 2 or any(cell.early_stop_status for cell in all_cells):
        return []
    if not have_common_scale([cells[0] for cells in cells_by_dataset]):
        return []
    cells_by_setting: dict[object, list[CellResult]] = {}
    for cell in all_cells:
        cells_by_setting.setdefault(tuple(get_cell_setting(cell).values()), []).append(cell)
    return rank_cells(
        [cells for cells in cells_by_setting.values() if len(cells) == len(cells_by_dataset)]
    )


def _find_best_index(
    entries: Sequence[RankedCell], candidate_count: int, get_lead: LeadLookup
) -> int | None:
    """Return the index of an entry that no other is significantly ahead of, or None.

    A depth-first search starts at the leader of the first `candidate_count` entries. It reaches a
    later entry only if that is significantly ahead of one already visited.
    """
    leader_index = 0
    for index in range(1, candidate_count):
        lead = get_lead(leader_index, index)
        if lead and lead.improvement < -EPSILON:
            leader_index = index
    stack = [*reversed(range(candidate_count)), leader_index]
    visited = set()
    while stack:
        index = stack.pop()
        if index in visited or entries[index].is_dropped:
            continue
        visited.add(index)
        better_indices = _find_significantly_better(index, len(entries), get_lead)
        if not better_indices:
            return index
        stack.extend(reversed(better_indices))
    return None


def _find_significantly_better(index: int, entry_count: int, get_lead: LeadLookup) -> list[int]:
    """Return the indices of the entries that beat entry `index` after Holm correction."""
    leads = {other: get_lead(index, other) for other in range(entry_count) if other != index}
    p_values = apply_holm_correction([_get_p_value(lead) for lead in leads.values()], entry_count)
    return [
        other
        for (other, lead), p_value in zip(leads.items(), p_values, strict=True)
        if lead and lead.improvement < 0 and p_value < ALPHA
    ]


def _assign_standings(best: RankedCell, others: Sequence[RankedCell]) -> list[RankedCell]:
    """Test `others` against `best`. "worse" must hold however the unusable replies are imputed."""
    min_leads = [_compute_min_lead(best, entry) for entry in others]
    observed_p_values = [_get_p_value(entry.difference_from_best) for entry in others]
    conservative_p_values = [
        max(p_value, min_lead.p_value) if min_lead and min_lead.improvement > 0 else 1.0
        for p_value, min_lead in zip(observed_p_values, min_leads, strict=True)
    ]
    observed_p_values = apply_holm_correction(observed_p_values, len(others) + 1)
    conservative_p_values = apply_holm_correction(conservative_p_values, len(others) + 1)

    ranked = []
    for entry, min_lead, observed_p, conservative_p in zip(
        others, min_leads, observed_p_values, conservative_p_values, strict=True
    ):
        loses_significance = observed_p < ALPHA <= conservative_p
        lead = entry.difference_from_best
        could_lead = bool(
            min_lead and lead and min_lead.improvement < min(EPSILON, lead.improvement - EPSILON)
        )
        entry = replace(
            entry,
            standing="worse" if conservative_p < ALPHA else "tied",
            p_value=conservative_p if loses_significance else observed_p,
            depends_on_unusable=loses_significance or could_lead,
        )
        # A fixed-sample test is invalid between cells whose scores determined the stopping time.
        if entry.is_dropped:
            entry = replace(entry, standing="dropped", difference_from_best=None, p_value=None)
        elif not lead or (entry.early_stop_status and best.early_stop_status):
            entry = replace(entry, standing="tied", difference_from_best=None, p_value=None)
        ranked.append(entry)
    return ranked


def _get_p_value(difference: PairedDifference | None) -> float:
    return difference.p_value if difference else 1.0


def _build_ranked_cell(cells: Sequence[CellResult]) -> RankedCell:
    entry = RankedCell(cells, _average_estimates([cell.score_matrix for cell in cells]))
    if not (entry.estimate and entry.unusable_count):
        return entry
    best_case = _average_estimates([impute_best_case(cell) for cell in cells])
    return replace(entry, best_case=best_case.value if best_case else None)


def _average_estimates(matrices: Sequence[ScoreMatrix]) -> Estimate | None:
    """Return the unweighted mean of the datasets' ranking metrics, or None if one is undefined."""
    estimates = []
    for matrix in matrices:
        estimate = matrix.estimate_metric(matrix.task.metric_names[0])
        if not estimate:
            return None
        estimates.append(estimate)
    count = len(estimates)
    has_equal_seed_counts = len({len(e.by_seed) for e in estimates}) == 1
    seed_values = [e.by_seed if has_equal_seed_counts else np.array([e.value]) for e in estimates]
    return Estimate(
        by_seed=np.mean(seed_values, axis=0),
        influence=np.concatenate([e.influence for e in estimates]) / count,
        effective_count=count**2 / sum(1 / max(e.effective_count, 1e-9) for e in estimates),
        extra_variance=sum(e.extra_variance for e in estimates) / count**2,
        degrees_of_freedom=min(e.degrees_of_freedom for e in estimates),
        bounds=estimates[0].bounds,
        item_scale=max(e.item_scale for e in estimates),
    )


def _compute_lead(leader: RankedCell, other: RankedCell) -> PairedDifference | None:
    """Return the score of `leader` minus that of `other`, on the items that both have answered."""
    return _compare_score_matrices(
        [cell.score_matrix for cell in other.cells], [cell.score_matrix for cell in leader.cells]
    )


def _compute_min_lead(best: RankedCell, other: RankedCell) -> PairedDifference | None:
    """Return the lead of `best` if its unusable replies were wrong and those of `other` correct."""
    if not (best.unusable_count or other.unusable_count):
        return other.difference_from_best
    return _compare_score_matrices(
        [impute_best_case(cell) for cell in other.cells],
        [impute_worst_case(cell) for cell in best.cells],
    )


def _compare_score_matrices(
    first_matrices: Sequence[ScoreMatrix], second_matrices: Sequence[ScoreMatrix]
) -> PairedDifference | None:
    """Return second minus first, averaged over datasets, or None if it is undefined on one."""
    differences = []
    for first, second in zip(first_matrices, second_matrices, strict=True):
        difference = compute_paired_difference(first, second, first.task.metric_names[0])
        if not difference:
            return None
        differences.append(difference)
    return average_differences(differences)
