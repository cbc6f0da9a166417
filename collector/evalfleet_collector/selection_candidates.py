"""Prepares a dataset's cells and item groups for `selection.build_selected_cell`."""

from collections.abc import Sequence

import polars as pl

from evalfleet_collector.selection import SelectionCandidates
from evalfleet_collector.statistics.score_matrix import CellResult


def build_selection_candidates(
    cells: Sequence[CellResult], group_records: pl.DataFrame, items: pl.DataFrame, folds: pl.Series
) -> SelectionCandidates:
    """Return `cells` with each item's group, fold and content hash, in the data's row order.

    `group_records` holds the output of the step that names an item's group; the group is null
    while that step is pending or if it failed. It has the same order as `items` and `folds`.
    """
    is_unresolved = pl.col("_forced_status").is_in(["failed", "pending"]).fill_null(False)
    rows = group_records.select(
        group=pl.when(~is_unresolved).then(pl.col("reply").fill_null("").str.strip_chars()),
        fold=folds,
        row=items["row"],
        content_hash=items["_content_hash"],
    ).sort("row")
    return SelectionCandidates(
        cells, rows["group"], rows["fold"].to_numpy(), rows["content_hash"].to_numpy()
    )
