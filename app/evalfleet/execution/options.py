"""Execution options, their user-facing names, and their validation against an experiment."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from evalfleet.defaults import DEFAULT_OUTAGE_TIMEOUT
from evalfleet.execution.early_stopping import validate_early_stopping
from evalfleet_backends.http.batch_support import validate_batch_support
from evalfleet_scheduler.config.compiler import CompiledExperiment
from evalfleet_schemas.errors import InputError

# The keys are the option names of the command line and of the Python API.
FIELDS_BY_OPTION_NAME = {
    "out": "output_directory",
    "redis": "redis_url",
    "patience": "outage_timeout",
    "holdout": "run_holdout",
    "max_cost": "max_dollars",
    "max_tokens": "max_tokens",
    "stop_early": "stop_early",
    "margin": "early_stop_margin",
    "batch": "use_batch_api",
}


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions:
    """How requests are executed and where results go. `GridOptions` selects the requests."""

    output_directory: str | os.PathLike[str] | None = None  # the runner defaults to runs/NAME
    redis_url: str | None = None  # None runs a worker in this process
    outage_timeout: float = DEFAULT_OUTAGE_TIMEOUT  # seconds
    run_holdout: bool = False
    max_dollars: float | None = None
    max_tokens: int | None = None
    stop_early: bool = False
    early_stop_margin: float | None = None
    use_batch_api: bool = False

    @classmethod
    def from_user_options(cls, values: Mapping[str, Any]) -> ExecutionOptions:
        """Build the options from values keyed by user-facing name. Other keys are ignored."""
        fields = {
            field: values[name] for name, field in FIELDS_BY_OPTION_NAME.items() if name in values
        }
        return cls(**fields)


def validate_execution_options(compiled: CompiledExperiment, options: ExecutionOptions) -> None:
    """Raise InputError if the options conflict with each other or with the experiment."""
    datasets = compiled.experiment.datasets
    if options.run_holdout and not any(datasets[name].holdout for name in compiled.scorers):
        raise InputError("--holdout: no dataset has a holdout; add `holdout: 0.2` to one")
    if options.early_stop_margin is not None and not options.stop_early:
        raise InputError("--margin requires --stop-early")
    if options.stop_early:
        validate_early_stopping(compiled)
    if options.use_batch_api:
        validate_batch_support(compiled.grid.bindings)
    if options.use_batch_api and options.stop_early:
        raise InputError(
            "--stop-early cannot be combined with --batch: it decides as answers arrive, "
            "and a batch can take a day"
        )
