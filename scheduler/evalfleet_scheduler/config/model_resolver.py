"""Resolves the models that cells and steps name to named ModelBinding objects."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from evalfleet_backends.http.credentials import ProviderSettings
from evalfleet_backends.likelihood import GENERATION_PARAMS
from evalfleet_backends.protocols import BindingContext
from evalfleet_backends.registry import get_backend_kind, resolve_target, split_model_id
from evalfleet_scheduler.config.price_lookup import look_up_listed_price
from evalfleet_scheduler.config.yaml_loader import ConfigPath
from evalfleet_scheduler.datasets.items import DatasetSplits
from evalfleet_scheduler.datasets.table import to_text
from evalfleet_schemas.config.experiment import Experiment
from evalfleet_schemas.config.model import Model
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import ExperimentError, InputError
from evalfleet_schemas.requests import ModelBinding, RequestKind, Target

_TRAINING_SAMPLE_SIZE = 100
_UNSET = object()


class ModelResolver:
    """Collects an experiment's bindings.

    A binding is named after its model or step, with suffixes if that has several bindings.
    """

    def __init__(
        self,
        experiment: Experiment,
        settings: ProviderSettings,
        directory: Path,
        cli_models: Sequence[str],
    ) -> None:
        """`cli_models` come from `--model`: their paths are relative to the working directory."""
        self.bindings: dict[str, ModelBinding] = {}
        self.targets: dict[str, Target] = {}  # by the name of the model or step
        self._experiment = experiment
        self._directory = directory
        self._cli_models = cli_models
        self._resolve_target = cache(
            lambda model_id, base_directory: resolve_target(model_id, settings, base_directory)
        )

    def register_model(
        self,
        config_path: ConfigPath,
        model: str | Model,
        kind: RequestKind,
        task: Task | None,
        varied: Mapping[str, Any],
        data: tuple[str, DatasetSplits],
    ) -> str:
        """Add a binding to `bindings`, and return its name.

        `model` is a key of the experiment's `models`, or a model defined inline at `config_path`.
        `varied` has the cell's values of the `vary` parameters, and does not apply to an inline
        model. `data` is the dataset's name and splits.
        """
        dataset_name, splits = data
        is_inline = not isinstance(model, str)
        if isinstance(model, str):
            config_path = ("models", model)
            model = self._experiment.models[model]
        else:
            varied = {}
        label = str(config_path[-1] if config_path[0] == "task" else config_path[1])
        is_from_cli = not is_inline and label in self._cli_models
        params = model.params | dict(varied)
        try:
            target = self._resolve_target(model.id, Path() if is_from_cli else self._directory)
            binding = self._build_binding(model, target, kind, params, task, splits)
            if not is_inline:
                _validate_varied_params(model, binding, params)
                self._validate_distinct_model(label, binding, params)
        except InputError as error:
            if is_from_cli:
                raise InputError(f"--model {label}: {error}") from None
            raise ExperimentError(config_path, str(error)) from None

        while self.targets.setdefault(label, target) != target:
            label += f" {config_path[-1]}"
        if is_inline and binding.kind == "fit":
            # A baseline of `models` bypasses the steps, so it cannot share a binding with one.
            label = f"steps.{label}"
        elif is_inline:
            for name, existing_binding in self.bindings.items():
                if existing_binding == binding:
                    return name
        name = " ".join([label, *(f"{key}={to_text(value)}" for key, value in varied.items())])
        while self.bindings.setdefault(name, binding) != binding:
            name += f" {config_path[-1]}" if is_inline else f" on {dataset_name}"
        return name

    def _build_binding(
        self,
        model: Model,
        target: Target,
        kind: RequestKind,
        params: dict[str, Any],
        task: Task | None,
        splits: DatasetSplits,
    ) -> ModelBinding:
        def sample_training_inputs() -> list[str]:
            return splits.pool.frame["input"].head(_TRAINING_SAMPLE_SIZE).to_list()

        binding = ModelBinding(
            kind=kind,
            target=target,
            params=params,
            limits=self._experiment.resolve_limits(model),
            timeout=model.timeout,
            price=model.price,
            mixed_models=model.mixed_models,
        )
        context = BindingContext(
            directory=self._directory,
            json_schema=task.json_schema if task and task.structured else None,
            allows_prompt_cache=model.prompt_cache,
            sample_training_inputs=sample_training_inputs,
            look_up_listed_price=look_up_listed_price,
        )
        return get_backend_kind(target.provider).complete_binding(binding, context)

    def _validate_distinct_model(
        self, name: str, binding: ModelBinding, params: dict[str, Any]
    ) -> None:
        """Raise InputError if another entry of `models` differs only in ignored parameters.

        Entries that `--only` excludes count too, since a later run would compare with them.
        """
        target = binding.target
        for other_name, other in self._experiment.models.items():
            if other_name == name or split_model_id(other.id) != (target.provider, target.model):
                continue
            for variation in other.list_param_variations():
                other_params = other.params | variation
                reasons = {
                    param: _explain_ignored_param(binding, params, param)
                    for param in params | other_params
                    if params.get(param, _UNSET) != other_params.get(param, _UNSET)
                }
                if reasons and all(reasons.values()):
                    param, reason = next(iter(reasons.items()))
                    raise InputError(
                        f"models {name!r} and {other_name!r} would compare identical settings, "
                        f"because {target.id} ignores `{param}`: {reason}"
                    )


def _validate_varied_params(model: Model, binding: ModelBinding, params: dict[str, Any]) -> None:
    """Raise InputError if a request with `params` ignores a parameter that `model` varies."""
    for name, values in model.vary.items():
        if len(values) > 1 and (reason := _explain_ignored_param(binding, params, name)):
            raise InputError(
                f"`vary` would compare identical settings, because {binding.target.id} ignores "
                f"`{name}`: {reason}"
            )


def _explain_ignored_param(binding: ModelBinding, params: dict[str, Any], name: str) -> str | None:
    if binding.kind == "likelihood" and name in GENERATION_PARAMS:
        return "`method: likelihood` generates no text"
    target = binding.target
    return get_backend_kind(target.provider).explain_ignored_param(target, params, name)
