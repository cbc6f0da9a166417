"""Decides which cells, seeds and `select` entries a command runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from evalfleet_scheduler.grid.cells import Cell, build_all_cells
from evalfleet_scheduler.steps.dependencies import StepDependencies
from evalfleet_schemas.config.experiment import Experiment
from evalfleet_schemas.config.step import ANSWER_STEP, REPLY_STEP, SelectionConfig
from evalfleet_schemas.errors import ExperimentError, InputError, format_suggestion

type AxisFilter = Mapping[str, Sequence[str]]  # `--only`: the values to keep, by axis


@dataclass(frozen=True)
class GridScope:
    """The cells and seeds to run, with notes on the parts of the experiment that are not run."""

    cells: list[Cell]
    seeds: list[int]
    notes: list[str]

    @property
    def dataset_names(self) -> list[str]:
        return list(dict.fromkeys(cell.dataset for cell in self.cells))


def select_grid_cells(experiment: Experiment, axis_filter: AxisFilter) -> GridScope:
    """Expand and validate the experiment's grid, and keep what matches `axis_filter`."""
    if ANSWER_STEP not in experiment.steps:
        _validate_models_and_prompts(experiment)
    dataset_dependencies = [StepDependencies(experiment, name) for name in experiment.datasets]
    cells = build_all_cells(experiment, dataset_dependencies)
    for dependencies, (name, selection) in product(dataset_dependencies, experiment.select.items()):
        dependencies.build_grouping_step(name, selection)  # validates it, and marks its inputs
    reachable_steps = {name for graph in dataset_dependencies for name in graph.reachable_steps}
    notes = _describe_unused_config(experiment, cells, reachable_steps)

    _validate_axis_filter(axis_filter, cells, experiment.seeds)
    for axis, values in axis_filter.items():
        cells = [c for c in cells if c.axes.get(axis) is None or str(c.axes[axis]) in values]
    if not cells:
        raise InputError("--only: no cell has all of those values")
    seeds = list(experiment.seeds)
    if "seed" in axis_filter:
        seeds = [seed for seed in seeds if str(seed) in axis_filter["seed"]]
    return GridScope(cells, seeds, notes)


def select_prediction_cells(
    experiment: Experiment, axis_filter: AxisFilter, paths: Sequence[str]
) -> GridScope:
    """Return a cell for each predictions file, with the file's path on the `model` axis."""
    dataset_names = axis_filter.get("dataset", list(experiment.datasets))
    dataset_name = dataset_names[0]
    if len(dataset_names) > 1:
        raise InputError(f"name the predictions' dataset with --dataset: one of {dataset_names}")
    if dataset_name not in experiment.datasets:
        hint = format_suggestion(dataset_name, experiment.datasets)
        raise InputError(f"name the predictions' dataset with --dataset: {hint}")

    notes = [
        f"the judge {name} is left out: `score` sends no calls to judges"
        for name in experiment.judge_names
    ]
    if extractor := experiment.get_task(dataset_name).extractor:
        notes.append(
            f"replies that the rules leave unparsed are sent to the extractor {extractor.id}, "
            "unless its response is stored; remove `task.extractor` to score without those calls"
        )
    cells = [
        Cell(
            axes={"dataset": dataset_name, "model": path, "prompt": None, "shots": None},
            dataset=dataset_name,
            assignment={"model": path},
            model=path,
        )
        for path in paths
    ]
    return GridScope(cells, experiment.seeds[:1], notes)


def resolve_selections(
    experiment: Experiment, cells: Sequence[Cell], is_holdout: bool
) -> tuple[dict[str, SelectionConfig], list[str]]:
    """Return the entries of `select` that `cells` allow, and a note for each of the others."""
    settings_by_dataset: dict[str, set[object]] = {}
    for cell in cells:
        settings = tuple(value for axis, value in cell.axes.items() if axis != "dataset")
        settings_by_dataset.setdefault(cell.dataset, set()).add(settings)
    selections = {}
    notes = []
    for name, selection in experiment.select.items():
        if is_holdout or selection.source not in (None, *settings_by_dataset):
            notes.append(f"“{name}” is left out, as the cells to choose from are not run")
            continue
        if selection.source:
            source_settings = settings_by_dataset[selection.source]
            if any(map(source_settings.isdisjoint, settings_by_dataset.values())):
                raise ExperimentError(("select", name), "the datasets have no cell in common")
        selections[name] = selection
    return selections, notes


def _validate_models_and_prompts(experiment: Experiment) -> None:
    if not experiment.models:
        raise ExperimentError((), "`models` is missing")
    has_chat_model = not all(model.is_baseline for model in experiment.models.values())
    for name in experiment.datasets:
        if has_chat_model and not experiment.get_prompts(name):
            raise ExperimentError((), f"`prompts` is missing, here and in dataset {name!r}")


def _validate_axis_filter(
    axis_filter: AxisFilter, cells: Sequence[Cell], seeds: Sequence[int]
) -> None:
    values_by_axis: dict[str, Sequence[object]] = {
        axis: [cell.axes[axis] for cell in cells] for axis in cells[0].axes
    }
    values_by_axis["seed"] = seeds
    for axis, filter_values in axis_filter.items():
        if axis not in values_by_axis:
            hint = format_suggestion(axis, values_by_axis)
            raise InputError(f"--only: there is no axis {axis!r}; {hint}")
        valid_values = dict.fromkeys(str(v) for v in values_by_axis[axis] if v is not None)
        for value in filter_values:
            if value not in valid_values:
                hint = format_suggestion(value, valid_values)
                raise InputError(f"--only: there is no {axis} {value!r}; {hint}")


def _describe_unused_config(
    experiment: Experiment, cells: Sequence[Cell], reachable_steps: set[str]
) -> list[str]:
    """Return notes on the steps, models and prompts that no cell uses."""
    notes = []
    if unused_steps := [name for name in experiment.steps if name not in reachable_steps]:
        notes.append(f"nothing reads these steps, so they do not run: {', '.join(unused_steps)}")
    is_reply_used = REPLY_STEP in reachable_steps
    if experiment.models and not (is_reply_used or any(cell.model for cell in cells)):
        notes.append("no step uses `models`, so they are not run")
    if experiment.prompts and experiment.steps and not is_reply_used:
        notes.append("no step reads `steps.reply`, so `prompts` and `shots` are not run")
    return notes
