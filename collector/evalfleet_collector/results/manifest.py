"""Builds manifest.json: what was run, how it ended, and what is needed to repeat it."""

import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import polars as pl

from evalfleet_collector.results.request_table import compute_totals
from evalfleet_schemas.cache_key import KEY_VERSION
from evalfleet_schemas.config.experiment import Experiment
from evalfleet_schemas.requests import STORAGE_FORMAT, ModelBinding, Target
from evalfleet_tasks.scoring import IS_ANSWERED

MAX_LISTED_FAILURES = 20


@dataclass(frozen=True, kw_only=True)
class ExperimentMetadata:
    """The inputs of a run, as known before any request is sent."""

    experiment: Experiment
    grid_options: Mapping[str, Any]
    axis_names: Sequence[str]
    file_hashes: Mapping[str, Mapping[str, str]]  # by dataset name, then by file
    targets: Mapping[str, Target]  # by model name
    bindings: Mapping[str, ModelBinding]
    reference_scores: Any
    notes: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class ExecutionSummary:
    """How the execution of a run's requests ended."""

    executed_keys: Sequence[str]  # each string holds one or more keys, separated by spaces
    stop_reasons: Mapping[str, str]  # by binding name, for models that did not finish
    is_spend_limit_reached: bool
    has_model_changed: bool  # the model behind a name differs from that of stored responses
    early_stopped_cells: Sequence[Mapping[str, Any]]
    batched_request_count: int  # requests in batches that are still open
    spending: Mapping[str, Any]
    notes: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class ScoredRun:
    """The output of scoring."""

    answers: pl.DataFrame  # a row per cell, seed and item
    request_table: pl.DataFrame  # a row per distinct request
    selections: Sequence[Mapping[str, Any]]  # the choices made by `select`
    auxiliary_keys: Sequence[str]  # of the requests for steps and threshold calibration
    skipped_answer_count: int  # rows of `answers` that early stopping made unnecessary


def build_manifest(
    metadata: ExperimentMetadata, execution: ExecutionSummary, scored: ScoredRun
) -> dict[str, Any]:
    """Return the contents of manifest.json. Its keys are a stored format and must not change."""
    unanswered_count = scored.answers.select((~IS_ANSWERED).sum()).item()
    required_requests = scored.request_table
    if unanswered_count <= scored.skipped_answer_count:  # the rest were skipped, and not pending
        required_requests = required_requests.filter(IS_ANSWERED)
    # After a model change every answer may be present, but they are not the current model's.
    is_current = not execution.has_model_changed
    return {
        "format": STORAGE_FORMAT,
        "complete": unanswered_count == 0 and is_current,
        "concluded": unanswered_count == scored.skipped_answer_count and is_current,
        "written": datetime.now(UTC).isoformat(timespec="seconds"),
        "experiment": metadata.experiment.model_dump(mode="json", exclude_none=True),
        "options": metadata.grid_options,
        "axes": metadata.axis_names,
        "data": metadata.file_hashes,
        "models": _describe_models(metadata, scored.request_table),
        **compute_totals(required_requests, execution.executed_keys),
        "references": metadata.reference_scores,
        "selections": scored.selections,
        "stopped": dict(execution.stop_reasons),
        "spend_limit_reached": execution.is_spend_limit_reached,
        "model_changed": execution.has_model_changed,
        "stopped_early": execution.early_stopped_cells,
        "in_batches": execution.batched_request_count,
        "spending": execution.spending,
        "other_keys": _list_keys_outside_answers(scored.auxiliary_keys, scored.answers),
        "failures": _count_failures(scored.answers),
        "notes": [*metadata.notes, *execution.notes],
        "versions": _collect_versions(metadata.bindings),
    }


def _describe_models(metadata: ExperimentMetadata, request_table: pl.DataFrame) -> dict[str, Any]:
    """Return each model's target, the model names that its responses reported, and its price."""
    reported_by_queue: dict[str, set[str]] = {}
    rows = request_table.select("_binding", "reported_model").drop_nulls().unique().iter_rows()
    for binding_name, reported_model in rows:
        queue_name = metadata.bindings[binding_name].target.queue_name
        reported_by_queue.setdefault(queue_name, set()).add(reported_model)
    prices = {binding.target: binding.price for binding in metadata.bindings.values()}
    descriptions = {}
    for model_name, target in metadata.targets.items():
        description = target.model_dump(exclude_defaults=True)
        description["reported"] = sorted(reported_by_queue.get(target.queue_name, ()))
        if price := prices.get(target):
            description["price"] = price.model_dump(exclude_defaults=True)
        descriptions[model_name] = description
    return descriptions


def _list_keys_outside_answers(keys: Sequence[str], answers: pl.DataFrame) -> list[str]:
    """Return the distinct `keys` that the `keys` column of `answers` does not list, sorted."""
    other_keys = pl.Series(keys, dtype=pl.String).unique()
    if keys and "keys" in answers.columns:
        listed_keys = answers["keys"].explode(empty_as_null=False)
        other_keys = other_keys.filter(~other_keys.is_in(listed_keys.implode()))
    return other_keys.sort().to_list()


def _count_failures(answers: pl.DataFrame) -> dict[str, int]:
    """Count the failed requests by error message, ignoring the item location in the message."""
    failed_rows = answers["status"].eq("failed").arg_true()  # a filter would copy every key
    errors = answers[failed_rows, ["key", "error"]].unique()["error"].drop_nulls()
    messages = errors.str.replace("for the item at .*?: ", "").sort()
    return dict(Counter(messages).most_common(MAX_LISTED_FAILURES))


def _collect_versions(bindings: Mapping[str, ModelBinding]) -> dict[str, Any]:
    packages = ["evalfleet", "jinja2", "polars"]
    if any(binding.target.revision for binding in bindings.values()):  # a local model
        packages += ["torch", "transformers"]
    versions = {"python": platform.python_version(), "key": KEY_VERSION}
    for package in packages:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
