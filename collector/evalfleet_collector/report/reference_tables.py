"""Builds the experiment's `tables`: this run's scores and published ones, laid out as in a paper.

Each method is a row, and each amount of examples (shots or training rows) a group of columns.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from evalfleet_collector.results.result import Result
from evalfleet_collector.statistics.ranking import format_cell_label

SOURCE_THIS_RUN = ""
SOURCE_INCOMPLETE = "incomplete"
SOURCE_PUBLISHED = "published"
_AMOUNT_AXES = ("train_size", "shots")
_DEFAULT_TABLE_CONFIGS = {"Comparison with the reference scores": {"baselines": True}}


class _CellScores(NamedTuple):
    """A cell of this run, or a row of the experiment's `references`."""

    axes: dict[str, Any]
    scores: dict[str, float | None]  # by metric
    source: str

    @property
    def is_baseline(self) -> bool:
        return self.axes["shots"] is None

    def get_amount(self, axis: str) -> float | None:
        """Return the value of an amount axis. A baseline trained on all rows has infinity."""
        if axis == "train_size" and self.is_baseline:
            return self.axes.get(axis) or math.inf
        return self.axes.get(axis)


class ReferenceRow(NamedTuple):
    label: str
    source: str
    scores: list[float | None]  # for each column group, the score of each metric


@dataclass(frozen=True)
class ReferenceTable:
    """One dataset's section of a table."""

    dataset: str
    column_groups: list[str]  # such as "100 rows · 5 shots"
    metrics: list[str]
    rows: list[ReferenceRow]


def build_reference_tables(result: Result) -> dict[str, list[ReferenceTable]]:
    """Return the non-empty tables by title, each with a section for every dataset that it has."""
    table_configs = result.manifest["experiment"]["tables"]
    if not table_configs and not result.manifest["references"]:
        return {}
    all_cells = [*_iter_run_scores(result), *_iter_published_scores(result)]
    tables: dict[str, list[ReferenceTable]] = {}
    for title, config in (table_configs or _DEFAULT_TABLE_CONFIGS).items():
        for dataset, run_cells in result.cells.items():
            cells = [cell for cell in all_cells if _is_included(cell, dataset, config)]
            if cells:
                metric_names = run_cells[0].score_matrix.task.metric_names
                metrics = [name for name in metric_names if _is_allowed(config, "metrics", name)]
                tables.setdefault(title, []).append(_build_reference_table(dataset, cells, metrics))
    return tables


def _iter_run_scores(result: Result) -> Iterator[_CellScores]:
    axes = result.manifest["axes"]
    for _, rows in result.scores.group_by(axes, maintain_order=True):
        yield _CellScores(
            axes=rows[axes].row(0, named=True),
            scores=dict(rows.select("metric", "value").iter_rows()),
            source=SOURCE_THIS_RUN if rows["complete"][0] else SOURCE_INCOMPLETE,
        )


def _iter_published_scores(result: Result) -> Iterator[_CellScores]:
    for reference in result.manifest["references"]:
        axes = {key: value for key, value in reference.items() if key != "scores"}
        yield _CellScores(axes, reference["scores"], SOURCE_PUBLISHED)


def _is_allowed(config: Mapping[str, Any], key: str, value: object) -> bool:
    """Return whether the table's list `key` contains `value`. An absent list allows everything."""
    return key not in config or value in config[key]


def _is_included(cell: _CellScores, dataset: str, config: Mapping[str, Any]) -> bool:
    if cell.axes["dataset"] != dataset or not _is_allowed(config, "datasets", dataset):
        return False
    if cell.is_baseline:
        return bool(config["baselines"])
    return _is_allowed(config, "shots", cell.axes["shots"])


def _build_reference_table(
    dataset: str, cells: Sequence[_CellScores], metrics: list[str]
) -> ReferenceTable:
    # The smallest training size shares a column group with the fewest shots, and so on.
    amounts_by_axis = {
        axis: sorted({amount for cell in cells if (amount := cell.get_amount(axis)) is not None})
        for axis in _AMOUNT_AXES
    }
    group_count = max(1, *map(len, amounts_by_axis.values()))
    models = list(dict.fromkeys(cell.axes["model"] for cell in cells))
    rows: dict[tuple[str, bool], ReferenceRow] = {}
    for cell in sorted(cells, key=lambda c: (not c.is_baseline, models.index(c.axes["model"]))):
        label = format_cell_label(
            {axis: v for axis, v in cell.axes.items() if axis not in ("dataset", *_AMOUNT_AXES)}
        )
        row_key = (label, cell.source == SOURCE_PUBLISHED)
        row = rows.get(row_key) or ReferenceRow(label, "", [None] * (group_count * len(metrics)))
        start = _find_column_group(cell, amounts_by_axis) * len(metrics)
        row.scores[start : start + len(metrics)] = [cell.scores.get(metric) for metric in metrics]
        # One incomplete cell marks its whole row as incomplete.
        rows[row_key] = row._replace(source=row.source or cell.source)
    column_groups = [_format_column_group(index, amounts_by_axis) for index in range(group_count)]
    return ReferenceTable(dataset, column_groups, metrics, list(rows.values()))


def _find_column_group(cell: _CellScores, amounts_by_axis: Mapping[str, list[float]]) -> int:
    for axis, amounts in amounts_by_axis.items():
        amount = cell.get_amount(axis)
        if amount is not None:
            return amounts.index(amount)
    return 0


def _format_column_group(index: int, amounts_by_axis: Mapping[str, list[float]]) -> str:
    setting = {
        axis: amounts[index] for axis, amounts in amounts_by_axis.items() if index < len(amounts)
    }
    return format_cell_label(setting).replace("inf rows", "all rows")
