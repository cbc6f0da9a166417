"""Formats the scores by field of a dataset's best cells, for the terminal and the report."""

import polars as pl

from evalfleet_collector.report.leaderboard import Leaderboard
from evalfleet_collector.report.number_formats import format_score
from evalfleet_collector.report.text_formats import TextTable
from evalfleet_collector.results.result import Result


def format_field_table(result: Result, leaderboard: Leaderboard, max_cell_count: int) -> TextTable:
    """Return a row for each field and a column for each cell. It is empty without fields."""
    if result.fields.is_empty() or leaderboard.dataset not in set(result.fields["dataset"]):
        return []
    fields = result.fields.filter(dataset=leaderboard.dataset)
    item_counts = fields.group_by("field", maintain_order=True).agg(pl.max("rows"))
    columns = [
        ["field", *item_counts["field"]],
        ["items", *(f"{count:,}" for count in item_counts["rows"])],
    ]
    for row in leaderboard.rows[:max_cell_count]:
        conditions = (pl.col(axis).eq_missing(value) for axis, value in row.setting.items())
        estimates = fields.filter(conditions).select("value", "low", "high").iter_rows()
        columns.append([row.label, *(_format_estimate(*estimate) for estimate in estimates)])
    return [list(row) for row in zip(*columns, strict=True)]


def _format_estimate(value: float | None, low: float | None, high: float | None) -> str:
    interval = "" if value is None else f" ({format_score(low)} to {format_score(high)})"
    return format_score(value) + interval
