"""`RunSummary`: the leaderboards, conclusion and notes that every report format displays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from evalfleet_collector.report.conclusion import build_conclusion
from evalfleet_collector.report.leaderboard import MAX_SUBSETS, Leaderboard, build_leaderboard
from evalfleet_collector.report.reference_tables import ReferenceTable, build_reference_tables
from evalfleet_collector.results.result import Result
from evalfleet_collector.statistics import numeric_caveats
from evalfleet_collector.statistics.ranking import have_common_scale, rank_across_datasets

_EARLY_STOPPING_NOTE = (
    "Cells that stopped early are scored on the items up to their decision, which biases a "
    "winner's score upward and a loser's downward; their intervals are not adjusted for that. A "
    "run without --stop-early completes them."
)
_DIFFERENT_SCALES_NOTE = (
    "There is no mean over datasets, because their first metrics differ in direction, range or "
    "units."
)


@dataclass(frozen=True)
class RunSummary:
    name: str
    is_concluded: bool
    conclusion: str
    boards: list[Leaderboard]  # the one across all datasets first, if there is one
    notes: list[str]
    tables: dict[str, list[ReferenceTable]]  # by title, one for each dataset


def summarize_result(result: Result) -> RunSummary:
    leaderboards = [
        build_leaderboard(dataset, entries) for dataset, entries in result.standings.items()
    ]
    notes = [
        *result.manifest["notes"],
        *_describe_seed_variance(leaderboards),
        *_describe_selections(result),
        *_describe_numeric_caveats(result, leaderboards),
    ]
    if result.stopped_early:
        notes.append(_EARLY_STOPPING_NOTE)
    if overall_entries := rank_across_datasets(list(result.cells.values())):
        leaderboards.insert(0, build_leaderboard(None, overall_entries))
    elif not have_common_scale([cells[0] for cells in result.cells.values()]):
        notes.append(_DIFFERENT_SCALES_NOTE)
    return RunSummary(
        name=result.manifest["experiment"]["name"],
        is_concluded=result.concluded,
        conclusion=build_conclusion(result, leaderboards),
        boards=leaderboards,
        notes=notes,
        tables=build_reference_tables(result),
    )


def _describe_seed_variance(leaderboards: Sequence[Leaderboard]) -> Iterator[str]:
    cell_count = sum(row.is_seed_variance_dominant for board in leaderboards for row in board.rows)
    if cell_count:
        yield (
            f"In {cell_count} of the cells (marked *) the variance between seeds exceeds the "
            "sampling variance of the items. Intervals are conditional on the seeds used: add "
            "more `seeds`."
        )


def _describe_numeric_caveats(result: Result, leaderboards: Sequence[Leaderboard]) -> Iterator[str]:
    for board, entries in zip(leaderboards, result.standings.values(), strict=True):
        cells = [entry.cells[0] for entry in entries]
        if imputed_count := sum(map(numeric_caveats.count_imputed_predictions, cells)):
            yield f"On {board.dataset}, {numeric_caveats.describe_imputation(imputed_count)}."
        labels = [
            row.label
            for row, cell in zip(board.rows, cells, strict=True)
            if row.value is None and numeric_caveats.is_undefined_by_constants(cell, board.metric)
        ]
        if labels:
            subject = labels[0] if len(labels) == 1 else f"{len(labels)} cells"
            reason = numeric_caveats.describe_undefined_metric(board.metric)
            yield f"On {board.dataset}, for {subject}, {reason}."


def _describe_selections(result: Result) -> Iterator[str]:
    """Yield which cells each `select` entry chose, for its first few groups."""
    for selection in result.manifest.get("selections", ()):
        for group, item_counts in islice(selection["groups"].items(), MAX_SUBSETS):
            cells = ", ".join(f"{label} ({count:,} items)" for label, count in item_counts.items())
            scope = f" for {group}" if group else ""
            yield f"On {selection['dataset']}, “{selection['name']}” chose{scope}: {cells}."
