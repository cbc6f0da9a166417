"""Applies label files, default metrics and the `--model` option to a validated experiment."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evalfleet_backends.registry import BASELINE_PROVIDER
from evalfleet_scheduler.config.label_files import resolve_label_file
from evalfleet_scheduler.config.yaml_loader import validate_experiment
from evalfleet_schemas.config.dataset import Dataset
from evalfleet_schemas.config.experiment import Experiment
from evalfleet_schemas.config.step import Step
from evalfleet_schemas.errors import ExperimentError, InputError

# The fields that `--model` copies from the first chat model, and from a model with the same id.
_INHERITED_FIELDS = {"params", "vary", "timeout", "prompt_cache"}
_MODEL_SPECIFIC_FIELDS = {"limits", "price", "prompt_cache", "mixed_models"}


def resolve_tasks(experiment: Experiment, base_directory: Path, is_scoring: bool) -> Experiment:
    """Return the experiment with its label files read and its judges added to the metrics.

    With `is_scoring` (the `score` command), judges and `select` are removed instead.
    """
    judge_names = experiment.judge_names

    def resolve_section(section: Experiment | Dataset, has_gold: bool) -> dict[str, Any]:
        task = section.task
        if not task:
            return dict(section)
        default_metrics = [*judge_names, *task.metric_names] if has_gold else judge_names
        metrics = task.metrics or default_metrics
        if is_scoring:
            metrics = [name for name in metrics if name not in judge_names]
            if not metrics:
                raise InputError("`score` calls no judge, and the task has no other metric")
        task_fields = resolve_label_file(task, base_directory)
        if judge_names:
            task_fields["metrics"] = metrics
        return dict(section) | {"task": task_fields}

    datasets = {
        name: resolve_section(dataset, has_gold=bool(dataset.gold))
        for name, dataset in experiment.datasets.items()
    }
    steps = {
        name: _resolve_step_labels(step, base_directory) for name, step in experiment.steps.items()
    }
    has_gold = any(dataset.gold for dataset in experiment.datasets.values() if not dataset.task)
    fields = resolve_section(experiment, has_gold) | {"datasets": datasets, "steps": steps}
    if is_scoring:
        fields["select"] = {}
    return validate_experiment(fields)


def _resolve_step_labels(step: Step, base_directory: Path) -> dict[str, Any]:
    """Return the step's fields, with the label files of its task, variants and cases read."""
    fields = {name: getattr(step, name) for name in step.model_fields_set}
    if step.task:
        fields["task"] = resolve_label_file(step.task, base_directory)
    for field_name, children in (("variants", step.variants), ("cases", step.cases)):
        if children:
            fields[field_name] = {
                name: _resolve_step_labels(child, base_directory)
                for name, child in children.items()
            }
    return fields


def override_models(experiment: Experiment, model_ids: Sequence[str]) -> Experiment:
    """Replace the chat models with `model_ids`, which inherit the first one's parameters.

    Baselines are kept. An id that the experiment already has keeps its limits and price.
    """
    if not model_ids:
        return experiment
    chat_models = [model for model in experiment.models.values() if not model.is_baseline]
    inherited_fields = chat_models[0].model_dump(include=_INHERITED_FIELDS) if chat_models else {}
    fields_by_id = {
        model.id: model.model_dump(include=_MODEL_SPECIFIC_FIELDS) for model in chat_models
    }
    models: dict[str, Any] = {}
    for model_id in model_ids:
        if model_id.lower().startswith(f"{BASELINE_PROVIDER}/"):
            models[model_id] = model_id
        else:
            models[model_id] = inherited_fields | {"id": model_id} | fields_by_id.get(model_id, {})
    models |= {name: model for name, model in experiment.models.items() if model.is_baseline}
    try:
        return validate_experiment(dict(experiment) | {"models": models})
    except ExperimentError as error:
        raise InputError(f"--model: {str(error).partition('.id: ')[2] or error}") from None
