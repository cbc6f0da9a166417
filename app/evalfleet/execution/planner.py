"""`evalfleet plan`: estimates a run's requests, cost and duration by a dry run."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import polars as pl

from evalfleet.execution.cost_estimator import CostEstimator, ModelEstimate
from evalfleet_backends.http.batch_support import supports_batch_api, validate_batch_support
from evalfleet_collector.statistics.paired_test import compute_min_detectable_effect
from evalfleet_scheduler.config.compiler import CompiledExperiment
from evalfleet_scheduler.dispatch.batch_repository import BatchRepository
from evalfleet_scheduler.dispatch.spend_ledger import SpendLedger, build_spend_limit
from evalfleet_scheduler.grid.grid import Grid
from evalfleet_scheduler.prompts.few_shot import ERRORS_STRATEGY
from evalfleet_scheduler.requests.forecast import forecast_requests, get_throughput_key
from evalfleet_scheduler.requests.generator import GridRequestGenerator
from evalfleet_scheduler.requests.prompt_samples import PromptSample, collect_prompt_samples
from evalfleet_schemas.config.task import Task
from evalfleet_store.factory import open_store
from evalfleet_store.protocols import Store
from evalfleet_store.response_cache import ResponseCache
from evalfleet_tasks.metrics.estimate import UNIT_INTERVAL
from evalfleet_tasks.registry import get_metric
from evalfleet_worker.rate_limit.state import RateLimitState

ASSUMED_DISAGREEMENT = 0.2  # the fraction of items on which two cells are assumed to differ
_MODEL_TABLE_SCHEMA = {
    "model": pl.String,
    "calls": pl.Int64,
    "cached": pl.Int64,
    "to_send": pl.Int64,
    "input_tokens": pl.Int64,
    "output_tokens": pl.Int64,
    "most_output_tokens": pl.Int64,
    "cost": pl.Float64,
    "most_cost": pl.Float64,
    "least_seconds": pl.Float64,
    "pilot": pl.Int64,
}


@dataclass(frozen=True)
class Plan:
    """What a run would send. The field names are the keys of `plan --json`."""

    name: str
    cells: int
    calls: int
    cached: int
    to_send: int
    cost: float | None  # expected dollars; None if a price is unknown
    most_cost: float | None  # worst-case dollars; also None if a model has no `max_tokens`
    spent: float  # dollars spent so far under this experiment name
    models: pl.DataFrame  # tokens, cost and duration cover uncached requests only
    datasets: pl.DataFrame  # `detectable` is the minimum detectable difference in accuracy
    samples: list[PromptSample] = field(repr=False)
    notes: list[str]


class _EstimatorPair(NamedTuple):
    expected: CostEstimator
    contingent: CostEstimator  # requests that are sent only if a reply cannot be parsed


async def plan_experiment(
    compiled: CompiledExperiment, redis_url: str | None, use_batch_api: bool = False
) -> Plan:
    """Estimate the run of `compiled` from the stored responses. No request is sent."""
    grid = compiled.grid
    if use_batch_api:
        validate_batch_support(grid.bindings)
    with closing(ResponseCache()) as response_cache, compiled.attach_source_line():
        async with open_store(redis_url, response_cache) as store:
            request_generator = GridRequestGenerator(grid, response_cache, is_dry_run=True)
            estimators = await _collect_requests(request_generator, store, use_batch_api)
            models, contingent_count = await _build_model_table(
                grid, estimators, store, response_cache
            )
            spend_ledger = SpendLedger(build_spend_limit(compiled), store, response_cache)
            await spend_ledger.sync()
            batched_count = await _count_batched_requests(grid, store, response_cache)
    datasets = _build_dataset_table(compiled)
    uncached_count = _sum_column(models, "to_send")
    return Plan(
        name=compiled.experiment.name,
        cells=_sum_column(datasets, "cells"),
        calls=_sum_column(models, "calls"),
        cached=_sum_column(models, "cached"),
        to_send=uncached_count,
        cost=_sum_column(models, "cost"),
        most_cost=_sum_column(models, "most_cost"),
        spent=spend_ledger.ledger.charged_spend.dollars,
        models=models,
        datasets=datasets,
        samples=collect_prompt_samples(request_generator),
        notes=_build_notes(compiled, uncached_count, contingent_count, batched_count),
    )


async def _collect_requests(
    request_generator: GridRequestGenerator, store: Store, use_batch_api: bool
) -> dict[str, _EstimatorPair]:
    """Add every request of a dry run to an estimator, and return the estimators by binding name."""
    estimators = {
        name: _EstimatorPair(
            CostEstimator(binding, use_batch_api), CostEstimator(binding, use_batch_api)
        )
        for name, binding in request_generator.bindings.items()
    }
    # A request may be sent only with some probability. The probabilities are accumulated per
    # group, and a request is expected each time that the rounded sum increases.
    remainders: defaultdict[object, float] = defaultdict(float)
    async for name, requests, cached_keys in forecast_requests(request_generator, store):
        expected, contingent = estimators[name]
        group_ids = {
            request.key: request_generator.get_request_group(request.key) for request in requests
        }
        responses = request_generator.read_responses(
            [key for key in cached_keys if expected.needs_sample(group_ids[key])]
        )
        for request in requests:
            key = request.key
            group_id = group_ids[key]
            remainders[group_id] += request_generator.step_executor.estimate_probability(key)
            if remainders[group_id] >= 0.5:
                remainders[group_id] -= 1
                expected.add_request(group_id, request, key in cached_keys, responses.get(key))
            else:
                contingent.add_request(group_id, request, key in cached_keys, None)
    return estimators


async def _build_model_table(
    grid: Grid,
    estimators: Mapping[str, _EstimatorPair],
    store: Store,
    response_cache: ResponseCache,
) -> tuple[pl.DataFrame, int]:
    """Return `Plan.models`, and the number of uncached contingent requests."""
    rate_limit_states, _ = await store.read_states()
    rows = []
    contingent_count = 0
    for name, binding in grid.bindings.items():
        throughputs = response_cache.scan_metadata(get_throughput_key(binding)).values()
        requests_per_second = next(map(float, throughputs), None)
        state_json = rate_limit_states.get(binding.rate_limit_key, "{}")
        header_limits = RateLimitState.model_validate_json(state_json).header_limits
        estimate = estimators[name].expected.build_estimate(header_limits, requests_per_second)
        contingent = estimators[name].contingent.build_estimate(header_limits, requests_per_second)
        if contingent.to_send:
            contingent_count += contingent.to_send
            estimate = _add_upper_bounds(estimate, contingent)
        rows.append({"model": name} | asdict(estimate))
    return pl.DataFrame(rows, _MODEL_TABLE_SCHEMA), contingent_count


def _add_upper_bounds(estimate: ModelEstimate, other: ModelEstimate) -> ModelEstimate:
    """Return `estimate` with the worst-case cost and output tokens of `other` added to its own."""

    def add[T: (int, float)](first: T | None, second: T | None) -> T | None:
        return None if first is None or second is None else first + second

    return replace(
        estimate,
        most_cost=add(estimate.most_cost, other.most_cost),
        most_output_tokens=add(estimate.most_output_tokens, other.most_output_tokens),
    )


async def _count_batched_requests(grid: Grid, store: Store, response_cache: ResponseCache) -> int:
    """Count the requests in batches that earlier runs left open."""
    request_count = 0
    for binding in filter(supports_batch_api, grid.bindings.values()):
        repository = BatchRepository(binding, store, response_cache)
        await repository.sync_records()
        request_count += len(repository.batched_keys)
    return request_count


def _has_proportion_metric(task: Task) -> bool:
    return get_metric(task, task.metric_names[0]).bounds == UNIT_INTERVAL


def _build_dataset_table(compiled: CompiledExperiment) -> pl.DataFrame:
    grid = compiled.grid
    first_seed = grid.trials[0].seed
    cell_counts = Counter(trial.cell.dataset for trial in grid.trials if trial.seed == first_seed)
    rows = [
        {
            "dataset": name,
            "items": len(splits.test),
            "cells": cell_counts[name],
            "detectable": compute_min_detectable_effect(
                len(splits.test), cell_counts[name], ASSUMED_DISAGREEMENT
            ),
            "has_proportion_metric": _has_proportion_metric(compiled.scorers[name].task),
        }
        for name, splits in grid.splits.items()
    ]
    return pl.DataFrame(rows, schema_overrides={"detectable": pl.Float64})


def _sum_column(table: pl.DataFrame, column: str) -> Any:
    """Return the column's sum, or None if any of its values is unknown."""
    return None if table[column].has_nulls() else table[column].sum()


def _build_notes(
    compiled: CompiledExperiment, uncached_count: int, contingent_count: int, batched_count: int
) -> list[str]:
    notes = list(compiled.notes)
    has_dependent_requests = (
        compiled.experiment.steps
        or compiled.experiment.extractors
        or any(trial.cell.examples == ERRORS_STRATEGY for trial in compiled.grid.trials)
    )
    if uncached_count and has_dependent_requests:
        notes.append(
            "some calls depend on answers that are not stored yet, so their number and their "
            "maximum cost are estimates"
        )
    if contingent_count:
        notes.append(
            f"unparsed replies could cause up to {contingent_count:,} more calls to an extractor "
            "or a judge; only the maximum cost includes them"
        )
    if batched_count:
        notes.append(
            f"{batched_count:,} calls are in open batches: they count as spent, and will not be "
            "sent again"
        )
    return notes
