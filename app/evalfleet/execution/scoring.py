"""`score_responses`: passes the scheduler's item records to the collector, and builds a Result."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from evalfleet.execution.request_execution import ExecutionResult
from evalfleet.execution.response_loader import ResponseLoader
from evalfleet_collector.exclusion import find_mixed_model_bindings, mark_excluded_as_failed
from evalfleet_collector.results.manifest import ExperimentMetadata, ScoredRun, build_manifest
from evalfleet_collector.results.request_table import build_request_table, select_request_columns
from evalfleet_collector.results.result import Result
from evalfleet_collector.selection import SelectionCandidates, build_selected_cell
from evalfleet_collector.selection_candidates import build_selection_candidates
from evalfleet_collector.statistics.score_matrix import split_cells
from evalfleet_collector.thresholds import apply_fitted_thresholds
from evalfleet_scheduler.config.compiler import CompiledExperiment
from evalfleet_scheduler.dispatch.model_identity import find_other_models
from evalfleet_scheduler.grid.cells import SELECTED_AXIS
from evalfleet_scheduler.requests.generator import GridRequestGenerator
from evalfleet_scheduler.requests.item_records import TRIAL_COLUMN, attach_axes
from evalfleet_schemas.config.experiment import Experiment
from evalfleet_tasks.scoring import IS_ANSWERED

_KEYS_PER_READ = 1000


class _ScoredDatasets(NamedTuple):
    answers_by_dataset: dict[str, pl.DataFrame]
    request_table: pl.DataFrame


def score_responses(
    compiled: CompiledExperiment, execution: ExecutionResult, output_directory: Path
) -> Result:
    """Parse and score the stored responses of every cell. Nothing is sent or written."""
    request_generator = execution.request_generator
    request_generator.finalize_records()
    summary = execution.summary
    scored = _score_datasets(compiled, execution.response_loader, exclusions={})
    exclusions = _find_responses_of_other_models(request_generator, scored.request_table)
    if exclusions:
        scored = _score_datasets(compiled, execution.response_loader, exclusions)
        reasons = {request_generator.get_binding_name(key): exclusions[key] for key in exclusions}
        summary = replace(summary, stop_reasons={**summary.stop_reasons, **reasons})
    selected_answers, selections = _build_selected_cells(
        compiled, request_generator, scored.answers_by_dataset
    )
    frames = [*scored.answers_by_dataset.values(), *selected_answers]
    frames = [_add_dataset_metrics(compiled, frame) for frame in frames]
    summary = replace(summary, notes=[*summary.notes, *_describe_untested_cells(compiled, scored)])
    answers = pl.concat(frames, how="diagonal")
    scored_run = ScoredRun(
        answers=answers,
        request_table=scored.request_table,
        selections=selections,
        auxiliary_keys=_list_auxiliary_keys(compiled, request_generator),
        skipped_answer_count=_count_skipped_answers(request_generator),
    )
    manifest = build_manifest(_build_experiment_metadata(compiled), summary, scored_run)
    return Result(output_directory, manifest, answers, _build_item_table(compiled))


def _score_datasets(
    compiled: CompiledExperiment, response_loader: ResponseLoader, exclusions: Mapping[str, str]
) -> _ScoredDatasets:
    """Score every dataset. `exclusions` gives, by key, why a stored response counts as failed."""
    answers_by_dataset = {}
    request_frames = []
    for dataset_name, scorer in compiled.scorers.items():
        trials = [trial for trial in compiled.grid.trials if trial.cell.dataset == dataset_name]
        calibrated_trials = [trial for trial in trials if trial.calibration_plan]
        calibration = None  # the answers on which thresholds are fitted
        if calibrated_trials:
            calibration = pl.concat(
                response_loader.load_trial_answers(calibrated_trials, scorer, for_calibration=True),
                how="diagonal",
            )
            request_frames.append(select_request_columns(calibration))
            calibration = mark_excluded_as_failed(calibration, exclusions)
        scored_frames = []
        get_row = compiled.grid.splits[dataset_name].test.table.copy_row
        for answers in response_loader.load_trial_answers(trials, scorer):
            if "_binding" in answers.columns:  # the requests of steps are loaded separately, below
                request_frames.append(select_request_columns(answers))
            answers = mark_excluded_as_failed(answers, exclusions)
            if calibration is not None:
                answers = apply_fitted_thresholds(answers, calibration, [TRIAL_COLUMN], scorer.task)
            answers = answers.drop("_binding", "served_model", strict=False)
            answers = scorer.score_answers(answers, get_row)
            scored_frames.append(attach_axes(answers, compiled.grid))
        answers_by_dataset[dataset_name] = pl.concat(scored_frames, how="diagonal")
    auxiliary_keys = response_loader.request_generator.list_auxiliary_keys()
    request_frames.append(select_request_columns(response_loader.load_requests(auxiliary_keys)))
    return _ScoredDatasets(answers_by_dataset, build_request_table(request_frames))


def _add_dataset_metrics(compiled: CompiledExperiment, answers: pl.DataFrame) -> pl.DataFrame:
    """`answers` has whole cells of one dataset."""
    dataset_name = answers["dataset"][0]
    get_row = compiled.grid.splits[dataset_name].test.table.copy_row
    trial_columns = [*_list_axis_names(compiled), "seed"]
    return compiled.scorers[dataset_name].score_trials(answers, trial_columns, get_row)


def _describe_untested_cells(
    compiled: CompiledExperiment, scored: _ScoredDatasets
) -> Iterator[str]:
    for dataset_name, scorer in compiled.scorers.items():
        metric_name = scorer.task.metric_names[0]
        answers = scored.answers_by_dataset[dataset_name]
        if (
            metric_name in scorer.dataset_metric_names
            and not answers.select(IS_ANSWERED.all()).item()
        ):
            yield (
                f"{dataset_name}: {metric_name} is a function of the whole dataset, so cells that "
                "have answered different items are not tested against each other"
            )


def _find_responses_of_other_models(
    request_generator: GridRequestGenerator, request_table: pl.DataFrame
) -> dict[str, str]:
    """Return, by key, why a response is not from the model that gave the oldest responses."""
    exclusions: dict[str, str] = {}
    for binding_names in find_mixed_model_bindings(request_table, request_generator.bindings):
        keys = request_generator.list_keys(binding_names)
        exclusions |= find_other_models(
            keyed_response
            for key_batch in batched(keys, _KEYS_PER_READ, strict=False)
            for keyed_response in request_generator.read_responses(key_batch).items()
        )
    return exclusions


def _build_selected_cells(
    compiled: CompiledExperiment,
    request_generator: GridRequestGenerator,
    answers_by_dataset: Mapping[str, pl.DataFrame],
) -> tuple[list[pl.DataFrame], list[dict[str, Any]]]:
    """Return the answers of the cells that `select` adds, and the manifest's record of each."""
    axis_names = _list_axis_names(compiled)

    def load_candidates(dataset_name: str, selection_name: str) -> SelectionCandidates:
        plan = compiled.grid.selection_plans[dataset_name, selection_name]
        task = compiled.scorers[dataset_name].task
        return build_selection_candidates(
            list(split_cells(answers_by_dataset[dataset_name], axis_names, task)),
            request_generator.step_executor.build_records(plan, range(len(plan)), len(plan)),
            plan.items.frame,
            plan.items.assign_folds(compiled.experiment.select[selection_name].folds),
        )

    frames = []
    selections = []
    for dataset_name, selection_name in compiled.grid.selection_plans:
        source_name = compiled.experiment.select[selection_name].source
        if source_name == dataset_name:  # it is only the dataset on which cells are chosen
            continue
        frame, groups = build_selected_cell(
            load_candidates(dataset_name, selection_name),
            load_candidates(source_name, selection_name) if source_name else None,
            dict.fromkeys(axis_names) | {"dataset": dataset_name, SELECTED_AXIS: selection_name},
        )
        frames.append(frame)
        selections.append({"dataset": dataset_name, "name": selection_name, "groups": groups})
    return frames, selections


def _list_axis_names(compiled: CompiledExperiment) -> list[str]:
    return list(compiled.grid.trials[0].cell.axes)


def _list_auxiliary_keys(
    compiled: CompiledExperiment, request_generator: GridRequestGenerator
) -> list[str]:
    """Return the keys of the requests made for steps and for threshold calibration."""
    plans = {trial.calibration_plan for trial in compiled.grid.trials if trial.calibration_plan}
    calibration_keys = (key for plan in plans for key in request_generator.keys_by_plan[plan])
    return [*request_generator.list_auxiliary_keys(), *calibration_keys]


def _count_skipped_answers(request_generator: GridRequestGenerator) -> int:
    """Count the answers that early stopping made unnecessary."""
    return sum(
        len(trial.test_plan.items) - stop_index
        for trial, stop_index in request_generator.stop_indices.items()
    )


def _build_experiment_metadata(compiled: CompiledExperiment) -> ExperimentMetadata:
    return ExperimentMetadata(
        experiment=_declare_plugin_metrics(compiled),
        grid_options=asdict(compiled.options),
        axis_names=_list_axis_names(compiled),
        file_hashes={name: splits.file_hashes for name, splits in compiled.grid.splits.items()},
        targets=compiled.model_resolver.targets,
        bindings=compiled.grid.bindings,
        reference_scores=compiled.reference_scores,
        notes=compiled.notes,
    )


def _declare_plugin_metrics(compiled: CompiledExperiment) -> Experiment:
    """Return the experiment with its scorers' tasks, which describe the plugin metrics."""
    experiment = compiled.experiment
    shared_task, datasets = experiment.task, dict(experiment.datasets)
    for name, scorer in compiled.scorers.items():
        if datasets[name].task:
            datasets[name] = datasets[name].model_copy(update={"task": scorer.task})
        else:
            shared_task = scorer.task
    return experiment.model_copy(update={"task": shared_task, "datasets": datasets})


def _build_item_table(compiled: CompiledExperiment) -> pl.DataFrame:
    """Return a row per test item, with the data columns by which scores can be broken down."""
    frames = []
    for name, splits in compiled.grid.splits.items():
        columns = splits.test.select_breakdown_columns(compiled.experiment.datasets[name].input)
        frames.append(columns.select(pl.lit(name).alias("dataset"), pl.all()))
    return pl.concat(frames, how="diagonal")
