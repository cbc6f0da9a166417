"""`evalfleet export`: one cell's predictions as JSON Lines, with caller-defined field names."""

import json
from collections.abc import Mapping, Sequence

import polars as pl

from evalfleet_collector.comparison import select_cells
from evalfleet_collector.option_texts import list_option_texts
from evalfleet_collector.results.result import Result
from evalfleet_collector.statistics.paired_test import EPSILON
from evalfleet_collector.statistics.ranking import format_cell_label, rank_cells
from evalfleet_collector.statistics.score_matrix import CellResult
from evalfleet_schemas.columns import DATA_COLUMN_PREFIX
from evalfleet_schemas.errors import InputError, format_suggestion

_DEFAULT_COLUMNS_BY_FIELD = {"row": "row", "prediction": "prediction"}


def export_predictions(
    result: Result, axis_filter: Mapping[str, str], columns_by_field: Mapping[str, str]
) -> tuple[str, str]:
    """Return the JSON Lines of the best cell that matches `axis_filter`, and its description.

    `axis_filter` may include `seed`; by default, the first seed is exported.
    """
    cell_filter = {axis: value for axis, value in axis_filter.items() if axis != "seed"}
    cells = select_cells(result, cell_filter)
    datasets = {cell.axes["dataset"] for cell in cells}
    if len(datasets) > 1:
        raise InputError(f"name one dataset, as in {result.folder}:dataset={min(datasets)}")
    cell, description = _select_best_cell(result, cells)
    if limit := result.manifest["options"]["limit"]:
        description += f" (a sample of up to {limit:,} items)"
    rows = _build_export_rows(result, cell, axis_filter.get("seed"))
    input_column = result.manifest["experiment"]["datasets"][cell.axes["dataset"]]["input"]
    records = _select_fields(rows, columns_by_field or _DEFAULT_COLUMNS_BY_FIELD, input_column)
    lines = (json.dumps(record) + "\n" for record in records.iter_rows(named=True))
    return "".join(lines), description


def _select_best_cell(result: Result, cells: Sequence[CellResult]) -> tuple[CellResult, str]:
    """Return the best cell and its description. Raises InputError if missing answers matter."""
    best, *others = rank_cells([[cell] for cell in cells])
    label = format_cell_label(best.cells[0].axes)
    hint = f"finish the run first, or name a complete cell, as in {result.folder}:model=NAME"
    if not others and not best.is_complete:
        raise InputError(f"{label} is incomplete; finish the run first")
    if others and best.standing != "best":
        raise InputError(f"no cell is best on the items answered so far; {hint}")
    if not best.is_complete:
        raise InputError(f"the best cell, {label}, is incomplete; {hint}")
    for entry in others:
        difference = entry.difference_from_best
        if not entry.is_complete and difference and difference.improvement < -EPSILON:
            raise InputError(
                f"{format_cell_label(entry.cells[0].axes)} is incomplete, and ahead of {label} on "
                f"the {difference.item_count:,} items that both have answered; {hint}"
            )
    if any(entry.depends_on_unusable for entry in others):
        label += " (no clear winner: unparsed or truncated replies could change the ranking)"
    return best.cells[0], label


def _build_export_rows(result: Result, cell: CellResult, seed: str | None) -> pl.DataFrame:
    """Return the cell's answers under `seed`, joined with the dataset's columns."""
    seeds = cell.answers["seed"].cast(pl.String)
    if seed is None:
        seed = seeds[0]
    if seed not in seeds:
        suggestion = format_suggestion(seed, seeds.unique())
        raise InputError(f"{result.folder}: no seed {seed!r}; {suggestion}")
    rows = cell.answers.filter(seeds == seed).join(
        result.items, ["dataset", "row"], "left", maintain_order="left"
    )
    if cell.score_matrix.task.shuffle:
        # The letter of a shuffled option is meaningless outside the run, so export its text.
        has_several_options = (rows["gold"].str.len_chars() > 1).any()
        for name in {"prediction", "prediction_norm", "gold"}.intersection(rows.columns):
            texts = list_option_texts(name)
            if not has_several_options:
                texts = texts.list.join(", ")
            rows = rows.with_columns(pl.when(pl.col(name).is_not_null()).then(texts).alias(name))
    return rows


def _select_fields(
    rows: pl.DataFrame, columns_by_field: Mapping[str, str], input_column: str
) -> pl.DataFrame:
    """Return a column for each field. Missing text becomes an empty string.

    A dataset's column may be named as in its file, where `input` is called `input_column`. If a
    column of answers.parquet has the same name, that takes precedence.
    """
    columns_by_alias = {
        name.removeprefix(DATA_COLUMN_PREFIX): name for name in reversed(rows.columns)
    }
    columns_by_alias[input_column] = "input"
    columns_by_alias |= {name: name for name in rows.columns}
    values_by_field = {}
    for field, alias in columns_by_field.items():
        if alias not in columns_by_alias:
            suggestion = format_suggestion(alias, columns_by_alias)
            raise InputError(f"{field}={alias}: the run has no such column; {suggestion}")
        values = rows[columns_by_alias[alias]]
        values_by_field[field] = values.fill_null("") if values.dtype == pl.String else values
    return pl.DataFrame(values_by_field)
