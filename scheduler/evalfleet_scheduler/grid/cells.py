"""Expands an experiment's axes into cells."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from pydantic import JsonValue

from evalfleet_scheduler.config.scorer_factory import NEEDS_LOGPROBS_MESSAGE
from evalfleet_scheduler.config.yaml_loader import ConfigPath
from evalfleet_scheduler.grid.reserved_names import is_reserved_axis_name
from evalfleet_scheduler.steps.compile_context import AxisAssignment
from evalfleet_scheduler.steps.dependencies import StepDependencies
from evalfleet_schemas.config.experiment import Experiment
from evalfleet_schemas.config.model import Model
from evalfleet_schemas.errors import ExperimentError

type Axes = dict[str, str | int | None]  # None where an axis does not apply to a cell

MAX_CELLS = 10_000
SELECTED_AXIS = "selected"  # the axis of the cells that `select` adds


@dataclass(frozen=True)
class Cell:
    """One combination of axis values."""

    axes: Axes  # as the results show them
    dataset: str
    assignment: AxisAssignment  # as steps are compiled with them, including unused axes
    model: str | None
    prompt: str | None = None
    shots: int = 0
    examples: str | None = None
    has_fitted_threshold: bool = False
    is_baseline: bool = False
    train_size: int | None = None  # of a baseline; None for the whole pool


def build_all_cells(
    experiment: Experiment, dataset_dependencies: Sequence[StepDependencies]
) -> list[Cell]:
    """Return the distinct cells of every dataset."""
    has_fitted_axis = "fitted" in experiment.threshold
    if has_fitted_axis and experiment.steps:
        raise ExperimentError(("threshold",), "`fitted` is for experiments without steps")
    axis_names = _list_axis_names(experiment)
    cells_by_values: dict[object, Cell] = {}
    for dependencies in dataset_dependencies:
        for cell in _iter_dataset_cells(dependencies, axis_names):
            cells_by_values.setdefault(tuple(cell.axes.values()), cell)
            if len(cells_by_values) > MAX_CELLS:
                raise ExperimentError((), f"the grid has over {MAX_CELLS:,} cells")
    cells = list(cells_by_values.values())
    if has_fitted_axis and not any(cell.has_fitted_threshold for cell in cells):
        raise ExperimentError(("threshold",), NEEDS_LOGPROBS_MESSAGE)
    return cells


def _list_axis_names(experiment: Experiment) -> list[str]:
    """Return the names of the axes, in the order of the results' columns."""
    names = ["dataset", "model", "prompt", "shots"]
    if experiment.examples != ["random"]:
        names.append("examples")
    if experiment.threshold != ["none"]:
        names.append("threshold")
    if any(model.is_baseline for model in experiment.models.values()):
        names.append("train_size")
    names += _list_custom_axis_names(experiment)
    if experiment.select:
        names.append(SELECTED_AXIS)
    return names


def _list_custom_axis_names(experiment: Experiment) -> list[str]:
    """Return the names of the varied parameters, and then of the steps with variants."""
    parameter_paths: dict[str, ConfigPath] = {}
    for model_name, model in experiment.models.items():
        for name in model.vary:
            parameter_paths.setdefault(name, ("models", model_name, "vary", name))
    step_paths: dict[str, ConfigPath] = {
        name: ("steps", name) for name, step in experiment.steps.items() if step.variants
    }
    names: list[str] = []
    for name, config_path in (*parameter_paths.items(), *step_paths.items()):
        if name in names or is_reserved_axis_name(name, experiment):
            raise ExperimentError(
                config_path, "an output column has this name, so it cannot be an axis"
            )
        names.append(name)
    return names


def _iter_dataset_cells(dependencies: StepDependencies, axis_names: list[str]) -> Iterator[Cell]:
    """Yield a dataset's cells. Those that differ only in unused axes are yielded as duplicates."""
    experiment = dependencies.experiment
    models: dict[str | None, Model] = dict(experiment.models.items())
    if not models:  # every step has its own model, or none
        models[None] = Model(id="no/model")
    for model_name, model in models.items():
        if model.is_baseline and dependencies.judge_names:
            raise ExperimentError(("models", str(model_name)), "a judge does not grade a baseline")
        all_settings = _iter_model_settings(experiment, dependencies.dataset_name, model)
        for varied_params, settings in product(model.list_param_variations(), all_settings):
            has_logprobs = (model.params | varied_params).get("logprobs")
            if settings.get("threshold") == "fitted" and not has_logprobs:
                continue
            base_assignment = {"model": model_name, "varied": json.dumps(varied_params)} | settings
            assignments: Iterable[tuple[AxisAssignment, frozenset[str]]]
            if model.is_baseline:  # it goes through no steps
                assignments = [(base_assignment, frozenset(base_assignment))]
            else:
                assignments = dependencies.iter_assignments(base_assignment)
            for assignment, used_axes in assignments:
                values = {axis: assignment[axis] for axis in used_axes - {"varied"}}
                if "model" in used_axes:
                    values |= {name: _format_value(value) for name, value in varied_params.items()}
                values["dataset"] = dependencies.dataset_name
                values["threshold"] = settings.get("threshold")
                yield Cell(
                    axes={name: values.get(name) for name in axis_names},
                    dataset=dependencies.dataset_name,
                    assignment=assignment,
                    model=values.get("model"),
                    has_fitted_threshold=settings.get("threshold") == "fitted",
                    is_baseline=model.is_baseline,
                    **{axis: value for axis, value in settings.items() if axis != "threshold"},
                )


def _iter_model_settings(
    experiment: Experiment, dataset_name: str, model: Model
) -> Iterator[dict[str, Any]]:
    """Yield each combination of the built-in axes that apply to `model`."""
    if model.is_baseline:
        train_sizes = model.train_sizes or experiment.datasets[dataset_name].train_sizes
        yield from ({"train_size": size} for size in train_sizes or (None,))
        return
    prompt_names: list[str | None] = [*experiment.get_prompts(dataset_name)]
    for prompt, shots in product(prompt_names or [None], experiment.shots):
        strategies = experiment.examples if shots else [None]
        for strategy, threshold in product(strategies, experiment.threshold):
            yield {"prompt": prompt, "shots": shots, "examples": strategy, "threshold": threshold}


def _format_value(value: JsonValue) -> str:
    """Return the axis value that shows a varied parameter's value."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
