"""Reads the `references` file: external scores, such as a paper's, to show beside a run's."""

import math
from pathlib import Path
from typing import Any

from evalfleet_scheduler.datasets.loader import read_data_file
from evalfleet_scheduler.datasets.table import normalize_name
from evalfleet_schemas.config.dataset import File, FileFormat
from evalfleet_schemas.config.experiment import Experiment
from evalfleet_schemas.errors import InputError, format_suggestion
from evalfleet_tasks.registry import get_metric

MAX_REFERENCE_ROWS = 2000
_AXIS_TYPES = {"dataset": str, "model": str, "prompt": str, "shots": int, "train_size": int}
_REQUIRED_COLUMNS = ("dataset", "model")


def read_reference_scores(experiment: Experiment, base_directory: Path) -> list[dict[str, Any]]:
    """Return a dict for each row: its axis values, and its metric values under `scores`."""
    if not experiment.references:
        return []
    file = File(path=experiment.references)
    table, _ = read_data_file(file, FileFormat(), base_directory, _REQUIRED_COLUMNS)
    for name in _REQUIRED_COLUMNS:
        table.resolve_column(name)  # raises if it is missing
    if table.row_count > MAX_REFERENCE_ROWS:
        raise InputError(f"{table.name}: over the limit of {MAX_REFERENCE_ROWS:,} reference rows")
    columns = {normalize_name(name): table.get_texts(name) for name in table.columns}
    references: list[dict[str, Any]] = []
    for index in range(table.row_count):
        row = {name: values[index] for name, values in columns.items() if values[index]}
        try:
            references.append(_parse_reference(row, experiment, references))
        except ValueError as error:
            raise InputError(f"{table.get_row_location(index)}: {error}") from None
    return references


def _parse_reference(
    row: dict[str, str], experiment: Experiment, previous_references: list[dict[str, Any]]
) -> dict[str, Any]:
    """Convert a row's non-empty values to a reference. Raises ValueError if it is invalid."""
    axes = {
        axis: axis_type(row[axis]) if axis in row else None
        for axis, axis_type in _AXIS_TYPES.items()
    }
    scores = {name: float(value) for name, value in row.items() if name not in _AXIS_TYPES}
    if axes["dataset"] not in experiment.datasets:
        hint = format_suggestion(str(axes["dataset"]), experiment.datasets)
        raise ValueError(f"no such dataset; {hint}")
    is_duplicate = any(axes.items() <= other.items() for other in previous_references)
    if not axes["model"] or is_duplicate:
        raise ValueError("each row needs a model, and a cell of its own")
    task = experiment.get_task(axes["dataset"])
    metric_names = {normalize_name(name): name for name in task.metric_names}
    for name, value in scores.items():
        if name not in metric_names:
            hint = format_suggestion(name, metric_names)
            raise ValueError(f"the task has no metric {name!r}; {hint}")
        low, high = get_metric(task, metric_names[name]).bounds
        if not (math.isfinite(value) and low <= value <= high):
            raise ValueError(f"{name} is {value:g}, but scores must be from {low:g} to {high:g}")
    return axes | {"scores": {metric_names[name]: value for name, value in scores.items()}}
