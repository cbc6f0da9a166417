"""`select`: builds a cell that takes each item's answer from the best cell for the item's group.

The best cell is determined on other items: by cross-validation, or on another dataset.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from evalfleet_collector.statistics.ranking import (
    format_cell_label,
    get_cell_setting,
    get_direction,
    get_ranking_metric,
)
from evalfleet_collector.statistics.score_matrix import BoolArray, CellResult
from evalfleet_schemas.columns import ITEM_SCORE_PREFIX
from evalfleet_tasks.metrics.estimate import IntArray


class SelectionCandidates(NamedTuple):
    """One dataset's cells. The other fields have one element for each item."""

    cells: Sequence[CellResult]
    groups: pl.Series  # null while the group is unknown
    folds: NDArray[Any]
    content_hashes: NDArray[Any]  # equal for duplicate items

    @property
    def is_item_complete(self) -> BoolArray:
        """For each item, whether it has a group, and an answer in every cell under every seed."""
        is_answered = [cell.score_matrix.is_answered.all(axis=0) for cell in self.cells]
        return np.asarray(np.all([*is_answered, self.groups.is_not_null().to_numpy()], axis=0))

    def get_group_mask(self, group: str) -> BoolArray:
        return (self.groups == group).fill_null(False).to_numpy()


def build_selected_cell(
    target: SelectionCandidates, validation: SelectionCandidates | None, axes: dict[str, Any]
) -> tuple[pl.DataFrame, dict[str, dict[str, int]]]:
    """Return the new cell's answers on `target`, and item counts by group and selected cell.

    Cells are selected on the `validation` dataset, or without one on the other folds of `target`.
    `axes` are the new cell's axis values.
    """
    settings = [get_cell_setting(cell) for cell in target.cells]
    reference = validation or target
    candidates = [cell for cell in reference.cells if get_cell_setting(cell) in settings]
    cell_indices = np.zeros(len(target.groups), int)
    is_decided = target.is_item_complete
    item_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for group in target.groups.drop_nulls().unique().sort():
        is_in_group = reference.get_group_mask(group)
        for is_target, is_validation in _iter_splits(target, validation, group):
            best = _find_best_cell(candidates, is_validation & is_in_group)
            best = best or _find_best_cell(candidates, is_validation)
            if best:
                setting = get_cell_setting(best)
                cell_indices[is_target] = settings.index(setting)
                item_counts[group][format_cell_label(setting)] += int(is_target.sum())
            else:  # no validation item has a score
                is_decided &= ~is_target
    if validation and not validation.is_item_complete.all():  # the selection may still change
        is_decided[:] = False
    answers = _gather_answers(target, cell_indices, is_decided, axes)
    return answers, {group: dict(counts.most_common()) for group, counts in item_counts.items()}


def _iter_splits(
    target: SelectionCandidates, validation: SelectionCandidates | None, group: str
) -> Iterator[tuple[BoolArray, BoolArray]]:
    """Yield masks of target items in `group`, each with the mask of the items to select on."""
    is_in_group = target.get_group_mask(group)
    if validation:
        is_duplicate = np.isin(validation.content_hashes, target.content_hashes)
        yield is_in_group, validation.is_item_complete & ~is_duplicate
        return
    for fold in np.unique(target.folds[is_in_group]):
        is_in_fold = target.folds == fold
        yield is_in_group & is_in_fold, target.is_item_complete & ~is_in_fold


def _find_best_cell(cells: Sequence[CellResult], item_mask: BoolArray) -> CellResult | None:
    """Return the first cell with the best score on the masked items, if any has a score."""
    scores = {}
    for index, cell in enumerate(cells):
        matrix = cell.score_matrix.select_items(item_mask)
        if estimate := matrix.estimate_metric(get_ranking_metric(cell)):
            scores[index] = get_direction(cell) * estimate.value
    return cells[max(scores, key=scores.__getitem__)] if scores else None


def _gather_answers(
    target: SelectionCandidates, cell_indices: IntArray, is_decided: BoolArray, axes: dict[str, Any]
) -> pl.DataFrame:
    """Take each item's answers from the cell in `cell_indices`. Undecided items are pending."""
    schema = target.cells[0].answers.schema
    rows_per_cell = target.cells[0].answers.height
    seed_count = rows_per_cell // len(cell_indices)
    row_indices = np.tile(cell_indices, seed_count) * rows_per_cell + np.arange(rows_per_cell)
    answers = pl.concat(cell.answers for cell in target.cells)[row_indices]
    is_row_decided = pl.lit(pl.Series(np.tile(is_decided, seed_count)))
    return answers.with_columns(
        *(pl.lit(value, schema[axis]).alias(axis) for axis, value in axes.items()),
        pl.when(is_row_decided).then(pl.col(f"^(prediction|correct|{ITEM_SCORE_PREFIX}.*)$")),
        status=pl.when(is_row_decided).then("status").otherwise(pl.lit("pending")),
        selected_by=pl.concat([target.groups] * seed_count),
    )
