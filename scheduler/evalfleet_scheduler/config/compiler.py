"""Compiles an experiment: applies the options, loads and validates the data, builds the grid."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from evalfleet_backends.http.credentials import ProviderSettings
from evalfleet_scheduler.config.model_resolver import ModelResolver
from evalfleet_scheduler.config.overrides import override_models, resolve_tasks
from evalfleet_scheduler.config.scorer_factory import ScorerFactory
from evalfleet_scheduler.config.yaml_loader import YamlLoader, validate_experiment
from evalfleet_scheduler.datasets.items import DatasetSplits, load_dataset
from evalfleet_scheduler.datasets.reference_scores import read_reference_scores
from evalfleet_scheduler.grid.cell_filter import (
    GridScope,
    resolve_selections,
    select_grid_cells,
    select_prediction_cells,
)
from evalfleet_scheduler.grid.cells import Axes
from evalfleet_scheduler.grid.grid import Grid, build_grid
from evalfleet_scheduler.prompts.renderer import find_common_prompt_columns
from evalfleet_scheduler.steps.dataset_context import DatasetContext
from evalfleet_scheduler.steps.dependencies import StepDependencies
from evalfleet_schemas.config.dataset import Dataset
from evalfleet_schemas.config.experiment import Experiment
from evalfleet_schemas.errors import ExperimentError, InputError
from evalfleet_schemas.requests import Response
from evalfleet_tasks.registry import get_task_type
from evalfleet_tasks.scoring import Plugins, Scorer
lazy from evalfleet_scheduler.datasets.predictions import read_predictions

type ExperimentInput = str | os.PathLike[str] | Experiment | Mapping[str, Any]


@dataclass(frozen=True)
class GridOptions:
    """The options that decide which requests a run consists of.

    The field names are the keys of `options` in manifest.json.
    """

    models: Sequence[str] = ()  # model ids that replace the experiment's chat models
    limit: int | None = None  # the maximum number of items of each dataset
    only: Mapping[str, Sequence[str]] = field(default_factory=dict)  # values to keep, by axis
    fresh: str | None = None  # a tag that is hashed into every cache key
    data: str | None = None  # the directory of the data files that have a `local` name
    held_out: Sequence[Axes] = ()  # if set, only these cells are run, on the holdout
    predictions: Sequence[str] = ()  # files to score instead of the experiment's cells
    id: str | None = None  # the column that matches their rows to the dataset's
    column: str | None = None  # their column of predictions
    finish_column: str | None = None  # their column of finish reasons

    @classmethod
    def for_scoring(
        cls,
        files: Sequence[str | os.PathLike[str]],
        dataset: str | None,
        id: str | None,
        column: str | None,
        data: str | os.PathLike[str] | None,
        *,
        finish_column: str | None = None,
    ) -> GridOptions:
        """Return the options that the arguments of `evalfleet score` stand for."""
        return cls(
            only={"dataset": [dataset]} if dataset else {},
            data=os.fspath(data) if data else None,
            predictions=[os.fspath(file) for file in files],
            id=id,
            column=column,
            finish_column=finish_column,
        )


def compile_experiment(
    experiment_input: ExperimentInput, options: GridOptions, plugins: Plugins | None = None
) -> CompiledExperiment:
    """Load and validate an experiment and its data, and build its grid. No request is sent."""
    provider_settings = ProviderSettings.load()
    experiment, yaml_loader = _load_experiment(experiment_input)
    directory = yaml_loader.path.parent if yaml_loader else Path()
    with _attach_source_line(yaml_loader):
        experiment = resolve_tasks(experiment, directory, bool(options.predictions))
        experiment = override_models(experiment, options.models)
        scope = _select_scope(experiment, options)
        scorer_factory = ScorerFactory(experiment, plugins or {})
        scorers = {name: scorer_factory.make_scorer(name) for name in scope.dataset_names}
        reference_scores = read_reference_scores(experiment, directory)
        splits, holdouts = _load_datasets(experiment, scope.dataset_names, options, directory)
        if updated_datasets := _infer_task_fields(experiment, splits, holdouts):
            datasets = experiment.datasets | updated_datasets
            experiment = experiment.model_copy(update={"datasets": datasets})
            scorer_factory = replace(scorer_factory, experiment=experiment)
            scorers |= {name: scorer_factory.make_scorer(name) for name in updated_datasets}
        inputs = _ExperimentInputs(experiment, yaml_loader, directory, scorer_factory, holdouts)
        model_resolver = ModelResolver(experiment, provider_settings, directory, options.models)
        grid, notes = _compile_grid(inputs, options, scope, splits, model_resolver)
    return CompiledExperiment(
        options=options,
        provider_settings=provider_settings,
        scorers=scorers,
        reference_scores=reference_scores,
        model_resolver=model_resolver,
        grid=grid,
        notes=notes,
        _inputs=inputs,
    )


@dataclass(frozen=True)
class _ExperimentInputs:
    """What a run and its holdout share. It is loaded once, so later edits affect neither."""

    experiment: Experiment
    yaml_loader: YamlLoader | None  # None if the experiment was given as an object
    base_directory: Path
    scorer_factory: ScorerFactory
    holdouts: Mapping[str, DatasetSplits | None]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CompiledExperiment:
    """A validated experiment with its data and grid, as `compile_experiment` returns it."""

    options: GridOptions
    provider_settings: ProviderSettings
    scorers: dict[str, Scorer]  # by dataset name
    reference_scores: list[dict[str, Any]]
    model_resolver: ModelResolver
    grid: Grid
    notes: list[str]  # for the user, about the cells and the data
    _inputs: _ExperimentInputs

    @property
    def experiment(self) -> Experiment:
        """The experiment, with its label files read and `options.models` applied."""
        return self._inputs.experiment

    @property
    def path(self) -> Path | None:
        """The experiment's file; None if it was given as an object."""
        return self._inputs.yaml_loader.path if self._inputs.yaml_loader else None

    def attach_source_line(self) -> AbstractContextManager[None]:
        """Return a context manager that adds the file and line to an `ExperimentError`."""
        return _attach_source_line(self._inputs.yaml_loader)

    def compile_holdout(self, winners: Sequence[Axes]) -> CompiledExperiment:
        """Return the experiment of the cells `winners` on the holdout, without reloading files."""
        options = replace(self.options, held_out=winners, limit=None)
        model_resolver = copy(self.model_resolver)  # keeps its cache of resolved models
        model_resolver.bindings = {}
        model_resolver.targets = {}
        with self.attach_source_line():
            scope = _select_scope(self.experiment, options)
            splits = {name: self._get_holdout_splits(name) for name in scope.dataset_names}
            grid, notes = _compile_grid(self._inputs, options, scope, splits, model_resolver)
        return replace(
            self,
            options=options,
            scorers={name: self.scorers[name] for name in scope.dataset_names},
            model_resolver=model_resolver,
            grid=grid,
            notes=notes,
        )

    def _get_holdout_splits(self, dataset_name: str) -> DatasetSplits:
        splits = self._inputs.holdouts[dataset_name]
        if splits is None:
            raise ExperimentError(
                ("datasets", dataset_name, "holdout"), "too few items for this `holdout`"
            )
        return splits


def _load_experiment(experiment_input: ExperimentInput) -> tuple[Experiment, YamlLoader | None]:
    if not isinstance(experiment_input, str | os.PathLike):
        return validate_experiment(experiment_input), None
    yaml_loader = YamlLoader(Path(experiment_input))
    return yaml_loader.load_experiment(), yaml_loader


def _attach_source_line(yaml_loader: YamlLoader | None) -> AbstractContextManager[None]:
    return yaml_loader.attach_source_line() if yaml_loader else nullcontext()


def _select_scope(experiment: Experiment, options: GridOptions) -> GridScope:
    if options.predictions:
        return select_prediction_cells(experiment, options.only, options.predictions)
    scope = select_grid_cells(experiment, options.only)
    if options.held_out:
        return replace(scope, cells=[cell for cell in scope.cells if cell.axes in options.held_out])
    return scope


def _load_datasets(
    experiment: Experiment, names: Sequence[str], options: GridOptions, directory: Path
) -> tuple[dict[str, DatasetSplits], dict[str, DatasetSplits | None]]:
    """Return each dataset's splits, and the same with its holdout, if any, as the test items."""

    def load_splits(name: str, is_holdout: bool) -> DatasetSplits:
        dataset = experiment.datasets[name]
        if options.data:
            dataset = dataset.resolve_local_files(Path(options.data).absolute())
        task = experiment.get_task(name)
        prompt_columns = find_common_prompt_columns(experiment.get_prompts(name).values())
        return load_dataset(name, dataset, task, directory, is_holdout, prompt_columns)

    def load_holdout(name: str, splits: DatasetSplits) -> DatasetSplits | None:
        has_held_out_items = len(splits.test) != len(splits.test_content_hashes)
        if options.predictions or not (experiment.datasets[name].holdout and has_held_out_items):
            return None
        holdout = load_splits(name, is_holdout=True)
        if holdout.file_hashes != splits.file_hashes:
            raise InputError(f"{splits.test.table.name} changed while it was being read; run again")
        # Only the frame is kept, so that the table is in memory once.
        return replace(splits, test=replace(splits.test, frame=holdout.test.frame))

    splits_by_dataset = {name: load_splits(name, is_holdout=False) for name in names}
    holdouts = {name: load_holdout(name, splits) for name, splits in splits_by_dataset.items()}
    return splits_by_dataset, holdouts


def _infer_task_fields(
    experiment: Experiment,
    splits_by_dataset: Mapping[str, DatasetSplits],
    holdouts: Mapping[str, DatasetSplits | None],
) -> dict[str, Dataset]:
    """Return the datasets whose gold values imply task fields, each with a task of its own."""
    datasets = {}
    for name, splits in splits_by_dataset.items():
        item_sets = [splits.test, splits.pool, (holdouts[name] or splits).test]
        golds = chain.from_iterable(items.frame["gold"].unique() for items in item_sets)
        task = experiment.get_task(name)
        if fields := get_task_type(task).infer_task_fields(golds):
            task = task.model_copy(update=fields)
            datasets[name] = experiment.datasets[name].model_copy(update={"task": task})
    return datasets


def _compile_grid(
    inputs: _ExperimentInputs,
    options: GridOptions,
    scope: GridScope,
    splits_by_dataset: Mapping[str, DatasetSplits],
    model_resolver: ModelResolver,
) -> tuple[Grid, list[str]]:
    """Return the grid of `scope`, and the notes for the user about its cells and data."""
    experiment = inputs.experiment
    notes = list(scope.notes)
    datasets = []
    for name, full_splits in splits_by_dataset.items():
        splits = replace(full_splits, test=full_splits.test.head(options.limit))
        predictions, prediction_notes = _read_prediction_files(experiment, name, splits, options)
        notes += [*splits.notes, *prediction_notes]
        datasets.append(
            DatasetContext(
                StepDependencies(experiment, name),
                splits,
                max_shots=max(cell.shots for cell in scope.cells if cell.dataset == name),
                model_resolver=model_resolver,
                scorer_factory=inputs.scorer_factory,
                base_directory=inputs.base_directory,
                fresh_tag=options.fresh,
                predictions=predictions,
            )
        )
    selections, selection_notes = resolve_selections(
        experiment, scope.cells, is_holdout=bool(options.held_out)
    )
    grid = build_grid(datasets, scope.cells, scope.seeds, selections, model_resolver.bindings)
    return grid, notes + selection_notes


def _read_prediction_files(
    experiment: Experiment, dataset_name: str, splits: DatasetSplits, options: GridOptions
) -> tuple[dict[str, list[Response]], list[str]]:
    """Return each predictions file's responses by row, and notes on how the files were read."""
    dataset, task = experiment.datasets[dataset_name], experiment.get_task(dataset_name)
    if options.predictions and task.method == "likelihood":
        raise InputError("predictions have no log-likelihoods: remove `method: likelihood`")
    if options.predictions and task.shuffle:
        raise InputError("predictions name options in the data's order: turn `shuffle` off")
    columns = options.id, options.column, options.finish_column
    predictions: dict[str, list[Response]] = {}
    notes: list[str] = []
    for path in options.predictions:
        predictions[path], file_notes = read_predictions(
            path, splits.test.table, dataset, task, *columns
        )
        notes += file_notes
    return predictions, notes
