"""Renders report.html, a single file with its styles, data and scripts inlined."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2
import polars as pl
from markupsafe import Markup

from evalfleet_collector.report import breakdowns, error_charts, text_formats
from evalfleet_collector.report.field_table import format_field_table
from evalfleet_collector.report.item_browser import (
    MessageLookup,
    build_item_sample,
    dump_script_json,
)
from evalfleet_collector.report.summary import summarize_result
from evalfleet_collector.results.result import Result
from evalfleet_collector.statistics.score_matrix import CellResult
from evalfleet_schemas.columns import DATA_COLUMN_PREFIX
from evalfleet_schemas.errors import InputError, format_suggestion

_ASSETS_DIRECTORY = Path(__file__).parent / "assets"
_SCRIPT_NAMES = ("charts.js", "item_browser.js", "main.js")  # in dependency order
_MIN_BREAKDOWN_CELLS = 3  # of each dataset
_MAX_TOTAL_BREAKDOWN_CELLS = 4 * breakdowns.MAX_CELLS  # of all datasets together
_MAX_GROUP_LABEL_CHARACTERS = 60
_MAX_FIELD_TABLE_CELLS = 12


def render_html_report(
    result: Result, get_messages: MessageLookup, breakdown_columns: Sequence[str] = ()
) -> bytes:
    """Return the report. `breakdown_columns` (`--by`) are charted whatever their cardinality."""
    summary = summarize_result(result)
    valid_columns = _select_data_columns(result.items).columns
    for name in breakdown_columns:
        if name not in valid_columns:
            suggestion = format_suggestion(name, valid_columns)
            raise InputError(f"--by: the run stored no column {name!r}; {suggestion}")
    script_data = [
        vars(board) | _build_dataset_details(result, board.dataset, get_messages, breakdown_columns)
        for board in summary.boards
    ]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string((_ASSETS_DIRECTORY / "report.html.jinja").read_text("utf-8"))
    html = template.render(
        summary=summary,
        field_tables=[
            format_field_table(result, board, _MAX_FIELD_TABLE_CELLS) for board in summary.boards
        ],
        manifest=result.manifest,
        formats=text_formats,
        stylesheet=Markup((_ASSETS_DIRECTORY / "report.css").read_text("utf-8")),
        script_data=Markup(dump_script_json(script_data)),
    )
    scripts = (b"<script>" + path.read_bytes() + b"</script>\n" for path in _list_script_paths())
    return b"".join([html.encode(), b"\n", *scripts, b"</body>\n</html>\n"])


def _list_script_paths() -> list[Path]:
    plotly_spec = find_spec("plotly")  # only its JavaScript is needed, and importing it is slow
    assert plotly_spec and plotly_spec.origin
    plotly_path = Path(plotly_spec.origin).with_name("package_data") / "plotly.min.js"
    return [plotly_path, *(_ASSETS_DIRECTORY / name for name in _SCRIPT_NAMES)]


def _select_data_columns(items: pl.DataFrame) -> pl.DataFrame:
    """Return the columns of `items` that come from a dataset, under their original names."""
    data_columns = items.select(pl.selectors.starts_with(DATA_COLUMN_PREFIX))
    return data_columns.rename(lambda name: name.removeprefix(DATA_COLUMN_PREFIX))


def _build_dataset_details(
    result: Result,
    dataset: str | None,
    get_messages: MessageLookup,
    breakdown_columns: Sequence[str],
) -> dict[str, Any]:
    """Return the data of a tab's error analysis and item browser; none across all datasets."""
    if dataset is None:
        return {}
    budget_fraction = 1 / len(result.cells)
    max_cell_count = min(breakdowns.MAX_CELLS, int(_MAX_TOTAL_BREAKDOWN_CELLS * budget_fraction))
    ranked_cells = [entry.cells[0] for entry in result.standings[dataset]]
    top_cells = ranked_cells[: max(_MIN_BREAKDOWN_CELLS, max_cell_count)]
    items = _select_data_columns(result.items.filter(dataset=dataset))
    return {
        "confusion_matrices": [breakdowns.build_confusion_matrix(cell) for cell in top_cells],
        "scatters": [error_charts.build_prediction_scatter(cell) for cell in top_cells],
        "label_errors": [error_charts.count_label_errors(cell) for cell in top_cells],
        "breakdowns": _build_breakdowns(top_cells, items, breakdown_columns),
        "sample": build_item_sample(ranked_cells, get_messages, budget_fraction),
    }


def _build_breakdowns(
    cells: Sequence[CellResult], items: pl.DataFrame, required_columns: Sequence[str]
) -> list[dict[str, Any]]:
    """Return each cell's scores grouped by the columns of `items` and by input length."""
    input_lengths = cells[0].items["input"].str.len_chars().alias("input length")
    items = pl.DataFrame([*items.drop(input_lengths.name, strict=False), input_lengths])
    charts: list[dict[str, Any]] = [
        {
            "column": column,
            "groups": [
                [group.label[:_MAX_GROUP_LABEL_CHARACTERS], len(group.item_indices)]
                for group in groups
            ],
            "scores": [breakdowns.score_groups(cell, groups) for cell in cells],
        }
        for column, groups in breakdowns.group_items_by_column(items, required_columns).items()
    ]
    # A plugin's dataset metric has no value on groups of items that it was not computed on.
    return [chart for chart in charts if any(map(any, chart["scores"]))]
