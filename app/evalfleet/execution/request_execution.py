"""`execute_requests`: connects the scheduler, the store and a worker, and runs them to the end."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalfleet.execution.early_stopping import EarlyStopper
from evalfleet.execution.lookahead import LookaheadController
from evalfleet.execution.options import ExecutionOptions, validate_execution_options
from evalfleet.execution.response_loader import ResponseLoader
from evalfleet_backends.http.batch_support import supports_batch_api
from evalfleet_backends.registry import validate_target
from evalfleet_collector.results.manifest import ExecutionSummary
from evalfleet_collector.results.output_directory import ensure_writable_directory
from evalfleet_scheduler.config.compiler import CompiledExperiment
from evalfleet_scheduler.config.served_models import fetch_served_models
from evalfleet_scheduler.dispatch.batch_repository import BatchRepository
from evalfleet_scheduler.dispatch.model_identity import ModelIdentityTracker
from evalfleet_scheduler.dispatch.preflight import ensure_no_live_run, validate_backends
from evalfleet_scheduler.dispatch.scheduler import Scheduler
from evalfleet_scheduler.dispatch.spend_ledger import SpendLedger, build_spend_limit
from evalfleet_scheduler.requests.forecast import get_throughput_key
from evalfleet_scheduler.requests.generator import GridRequestGenerator
from evalfleet_schemas.errors import unwrap_exception_group
from evalfleet_schemas.heartbeat import RunStatus, generate_process_id
from evalfleet_schemas.spend import SpendLimit
from evalfleet_store.factory import open_store
from evalfleet_store.protocols import Store
from evalfleet_store.response_cache import ResponseCache
from evalfleet_worker.worker import Worker
lazy from evalfleet_scheduler.dispatch.batch_runner import BatchRunner

INTERRUPTED_REASON = "interrupted"
PROGRESS_INTERVAL_SECONDS = 0.2

type ProgressCallback = Callable[[Scheduler, SpendLedger], None]


class RunControl:
    """Lets a signal handler or another task interrupt `execute_requests`."""

    def __init__(self) -> None:
        self.stop_event = asyncio.Event()
        self.running_tasks: list[asyncio.Task[None]] = []

    def stop(self) -> None:
        """Stop sending requests. `execute_requests` returns when those in flight have finished."""
        self.stop_event.set()

    def abort(self) -> None:
        """Cancel the scheduler and worker tasks, discarding in-flight requests."""
        for task in self.running_tasks:
            task.cancel()


@dataclass(frozen=True)
class ExecutionResult:
    """What `execute_requests` passes to `score_responses`. The responses are in the cache."""

    request_generator: GridRequestGenerator  # maps each trial and item to its cache keys
    response_loader: ResponseLoader
    summary: ExecutionSummary


async def execute_requests(
    compiled: CompiledExperiment,
    options: ExecutionOptions,
    response_cache: ResponseCache,
    control: RunControl,
    on_progress: ProgressCallback | None = None,
) -> ExecutionResult:
    """Send every request that has no stored response, and store the responses.

    Bad input raises InputError before anything is sent. Failed requests, a reached spend cap and
    an interruption do not raise: they are reported in the result's `summary`.
    """
    validate_execution_options(compiled, options)
    spend_limit = build_spend_limit(compiled, options.max_dollars, options.max_tokens)
    served_models, conflicts = await fetch_served_models(
        compiled.grid.bindings, compiled.provider_settings
    )
    if not options.redis_url:
        await validate_backends(compiled, response_cache, conflicts)
    async with open_store(options.redis_url, response_cache) as store:
        if options.output_directory:
            ensure_writable_directory(Path(options.output_directory))
        session = _ExecutionSession(compiled, options, store, response_cache, spend_limit)
        return await session.run(ModelIdentityTracker(served_models), control, on_progress)


class _ExecutionSession:
    """The components of one `execute_requests` call, on an open store."""

    def __init__(
        self,
        compiled: CompiledExperiment,
        options: ExecutionOptions,
        store: Store,
        response_cache: ResponseCache,
        spend_limit: SpendLimit,
    ) -> None:
        self._compiled = compiled
        self._options = options
        self._store = store
        self._response_cache = response_cache
        self._spend_limit = spend_limit
        self._spend_ledger = SpendLedger(spend_limit, store, response_cache)
        self._request_generator = GridRequestGenerator(compiled.grid, response_cache)
        self._errors_by_key: dict[str, str] = {}  # written by the scheduler, read by the loader
        self._response_loader = ResponseLoader(
            self._request_generator, response_cache, self._errors_by_key
        )
        self._early_stopper: EarlyStopper | None = None
        if options.stop_early:
            self._early_stopper = EarlyStopper(
                compiled, self._response_loader, options.early_stop_margin
            )

    async def run(
        self,
        identity_tracker: ModelIdentityTracker,
        control: RunControl,
        on_progress: ProgressCallback | None,
    ) -> ExecutionResult:
        await self._spend_ledger.open()
        await self._spend_ledger.charge_unpriced_usage(self._compiled.grid.bindings.values())
        status = RunStatus(
            id=generate_process_id(),
            name=self._compiled.experiment.name,
            spend_limit=self._spend_ledger.spend_limit,
            uses_batch_api=self._options.use_batch_api,
        )
        if self._options.use_batch_api:
            await ensure_no_live_run(status, self._store)
        batch_runners = await self._create_batch_runners()
        scheduler = self._create_scheduler(status, batch_runners, identity_tracker)
        worker = None
        if not self._options.redis_url:
            worker = Worker(self._store, self._compiled.provider_settings, run_id=status.id)

        background_jobs = [batch_runner.run(status.id) for batch_runner in batch_runners.values()]
        progress_job = _poll_progress(scheduler, self._spend_ledger, on_progress)
        await _run_until_drained(scheduler, worker, [*background_jobs, progress_job], control)

        await self._spend_ledger.wait_until_settled(scheduler.is_drained)
        self._save_throughput(scheduler, batch_runners)
        summary = self._summarize_execution(scheduler, identity_tracker)
        return ExecutionResult(self._request_generator, self._response_loader, summary)

    async def _create_batch_runners(self) -> dict[str, BatchRunner]:
        """Return the batch runners by binding name.

        Batches that an earlier run left open are collected even without `--batch`.
        """
        settings = self._compiled.provider_settings
        submits_batches = self._options.use_batch_api
        batch_runners = {}
        for name, binding in self._compiled.grid.bindings.items():
            if not supports_batch_api(binding):
                continue
            repository = BatchRepository(binding, self._store, self._response_cache)
            open_batches = await repository.sync_records()
            if open_batches or submits_batches:
                validate_target(binding.target, settings)
                batch_runners[name] = BatchRunner(
                    binding,
                    settings.get_endpoint(binding.target.provider),
                    self._store,
                    self._response_cache,
                    self._spend_limit,
                    submits_batches,
                )
        return batch_runners

    def _create_scheduler(
        self,
        status: RunStatus,
        batch_runners: Mapping[str, BatchRunner],
        identity_tracker: ModelIdentityTracker,
    ) -> Scheduler:
        lookahead_controller = LookaheadController(
            self._request_generator,
            self._spend_ledger,
            self._early_stopper,
            self._options.use_batch_api,
        )
        return Scheduler(
            status,
            self._request_generator,
            self._store,
            self._options.outage_timeout,
            batch_runners,
            lookahead_controller,
            self._errors_by_key,
            identity_tracker,
        )

    def _save_throughput(
        self, scheduler: Scheduler, batch_runners: Mapping[str, BatchRunner]
    ) -> None:
        """Store each model's requests per second, from which `plan` estimates durations."""
        for name, meter in scheduler.throughput_meters.items():
            if meter.requests_per_second and name not in batch_runners:
                key = get_throughput_key(self._compiled.grid.bindings[name])
                self._response_cache.set_metadata(key, str(meter.requests_per_second))

    def _summarize_execution(
        self, scheduler: Scheduler, identity_tracker: ModelIdentityTracker
    ) -> ExecutionSummary:
        notes = []
        if scheduler.is_spend_limit_reached:
            origin_note = self._spend_ledger.describe_other_origins()
            notes = [origin_note] if origin_note else []
        early_stopper = self._early_stopper
        return ExecutionSummary(
            executed_keys=scheduler.executed_keys,
            stop_reasons=scheduler.stop_reasons,
            is_spend_limit_reached=scheduler.is_spend_limit_reached,
            has_model_changed=bool(identity_tracker.differences),
            early_stopped_cells=early_stopper.finalize_stopped_cells() if early_stopper else [],
            batched_request_count=scheduler.batched_request_count,
            spending=self._spend_ledger.summarize_spend(),
            notes=notes,
        )


async def _run_until_drained(
    scheduler: Scheduler,
    worker: Worker | None,
    background_jobs: Sequence[Coroutine[Any, Any, Any]],
    control: RunControl,
) -> None:
    """Run until the scheduler ends or `control` stops it, and wait for in-flight requests.

    `background_jobs` run alongside, and are cancelled at the end.
    """
    try:
        async with asyncio.TaskGroup() as task_group:
            stop_task = task_group.create_task(control.stop_event.wait())
            background_tasks = [task_group.create_task(job) for job in background_jobs]
            scheduler_task = task_group.create_task(scheduler.run())
            control.running_tasks = [scheduler_task]
            if worker:
                control.running_tasks.append(task_group.create_task(worker.run()))

            await asyncio.wait([stop_task, scheduler_task], return_when=asyncio.FIRST_COMPLETED)
            if stop_task.done():
                scheduler.stop(INTERRUPTED_REASON)
            if worker:
                worker.stop()
            await asyncio.wait(control.running_tasks)
            for task in (stop_task, *background_tasks):
                task.cancel()
    except ExceptionGroup as errors:
        raise unwrap_exception_group(errors) from None


async def _poll_progress(
    scheduler: Scheduler, spend_ledger: SpendLedger, on_progress: ProgressCallback | None
) -> None:
    """Refresh the spend ledger and call `on_progress` periodically, until cancelled."""
    while True:
        await asyncio.sleep(PROGRESS_INTERVAL_SECONDS)
        await spend_ledger.sync()
        if on_progress:
            on_progress(scheduler, spend_ledger)
