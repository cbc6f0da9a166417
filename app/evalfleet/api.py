"""The Python API: the `run`, `plan` and `score` commands as functions."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from datetime import timedelta
from typing import Any, TypedDict, Unpack

from evalfleet.cli.streams import get_error_stream
from evalfleet.execution.background import await_in_background, run_in_background
from evalfleet.execution.event_loop import check_open_file_limit
lazy from evalfleet.api_options import convert_options
lazy from evalfleet.cli.progress import ProgressReporter

# Lazy, so that they load on the background thread and not on the caller's event loop.
lazy from evalfleet.execution import planner
lazy from evalfleet.execution.options import ExecutionOptions
lazy from evalfleet.execution.planner import Plan
lazy from evalfleet.execution.runner import ExperimentRunner
lazy from evalfleet_collector.results.result import Result
lazy from evalfleet_scheduler.config.compiler import (
    CompiledExperiment,
    ExperimentInput,
    GridOptions,
    compile_experiment,
)

type Plugin = Callable[..., Any] | str | os.PathLike[str]  # a function or a Python file


class PlanOptions(TypedDict, total=False):
    """Options of `plan` and `run`, equivalent to the command-line options of the same names."""

    models: Sequence[str]
    limit: int
    only: Mapping[str, Any]  # a value or a list of values, by axis
    fresh: str
    data: str | os.PathLike[str]
    redis: str
    batch: bool
    plugins: Sequence[Plugin]


class RunOptions(PlanOptions, total=False):
    """The additional options of `run`."""

    out: str | os.PathLike[str]
    patience: float | str | timedelta  # seconds, or a duration such as "5m"
    holdout: bool
    max_cost: float
    max_tokens: int
    stop_early: bool
    margin: float
    progress: bool


def run(experiment: ExperimentInput, **options: Unpack[RunOptions]) -> Result:
    """Run or resume an experiment: a file, an Experiment, or a dict of the file's keys.

    It also works inside a running event loop. An interrupted run keeps its stored answers.
    """
    return run_in_background(lambda: _execute_run(experiment, options))


async def run_async(experiment: ExperimentInput, **options: Unpack[RunOptions]) -> Result:
    """Like `run`, without blocking the event loop. Cancelling waits for the calls in flight."""
    return await await_in_background(lambda: _execute_run(experiment, options))


def score(
    experiment: ExperimentInput,
    *predictions: str | os.PathLike[str],
    dataset: str | None = None,
    id: str | None = None,
    column: str | None = None,
    finish_column: str | None = None,
    data: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    plugins: Sequence[Plugin] = (),
) -> Result:
    """Score prediction files against an experiment's task and data.

    The only requests that it sends are those to the task's extractor, if there is one.
    """
    arguments = {
        "predictions": predictions,
        "dataset": dataset,
        "id": id,
        "column": column,
        "finish_column": finish_column,
        "data": data,
        "out": out,
        "plugins": plugins,
    }
    values = convert_options(arguments, arguments.keys())
    grid_options = GridOptions.for_scoring(
        values["predictions"],
        values.get("dataset"),
        values.get("id"),
        values.get("column"),
        values.get("data"),
        finish_column=values.get("finish_column"),
    )
    compiled = compile_experiment(experiment, grid_options, values.get("plugins"))
    runner = ExperimentRunner(compiled, ExecutionOptions.from_user_options(values))
    return run_in_background(runner.execute)[0]


def plan(experiment: ExperimentInput, **options: Unpack[PlanOptions]) -> Plan:
    """Estimate the calls, cost and duration of `run`, without sending anything."""
    return run_in_background(lambda: _create_plan(experiment, options))


async def plan_async(experiment: ExperimentInput, **options: Unpack[PlanOptions]) -> Plan:
    """Like `plan`, without blocking the event loop."""
    return await await_in_background(lambda: _create_plan(experiment, options))


async def _execute_run(experiment: ExperimentInput, options: RunOptions) -> Result:
    values = _resolve_options(options, RunOptions)
    check_open_file_limit()
    compiled = await _compile_in_thread(experiment, values)
    runner = ExperimentRunner(compiled, ExecutionOptions.from_user_options(values))
    with closing(ProgressReporter(is_interactive=get_error_stream().isatty())) as progress_reporter:
        on_progress = progress_reporter if values.get("progress", True) else None
        task = asyncio.create_task(runner.execute(on_progress))
        try:
            results = await asyncio.shield(task)
        except asyncio.CancelledError:
            runner.control.stop()
            await task  # waits for in-flight requests, unless this is cancelled too
            raise
    return results[-1]


async def _create_plan(experiment: ExperimentInput, options: PlanOptions) -> Plan:
    values = _resolve_options(options, PlanOptions)
    compiled = await _compile_in_thread(experiment, values)
    return await planner.plan_experiment(compiled, values.get("redis"), values.get("batch", False))


def _resolve_options(options: PlanOptions, option_type: type) -> dict[str, Any]:
    """Apply the environment's defaults, and validate against the TypedDict `option_type`."""
    defaults = {"redis": os.environ.get("EVALFLEET_REDIS_URL")}
    return convert_options({**defaults, **options}, option_type.__annotations__)


async def _compile_in_thread(
    experiment: ExperimentInput, values: Mapping[str, Any]
) -> CompiledExperiment:
    """Compile on another thread, so that a cancellation need not wait for a read or a download."""
    grid_options = GridOptions(
        models=values.get("models", ()),
        limit=values.get("limit"),
        only=values.get("only", {}),
        fresh=values.get("fresh"),
        data=values.get("data"),
    )
    plugins = values.get("plugins")
    return await asyncio.to_thread(compile_experiment, experiment, grid_options, plugins)
