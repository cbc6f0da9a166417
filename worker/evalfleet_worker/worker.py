"""`Worker`: finds the runs that it can serve, and keeps a consumer for each of their queues."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from asyncio_throttle.throttler import Throttler

from evalfleet_backends.errors import BackendError, ErrorCode, MissingApiKeyError
from evalfleet_backends.http.credentials import ProviderSettings
from evalfleet_backends.registry import create_backend
from evalfleet_schemas.config.model import Limits
from evalfleet_schemas.errors import InputError, StoreUnavailableError
from evalfleet_schemas.heartbeat import (
    HEARTBEAT_INTERVAL,
    LEASE_SECONDS,
    RunStatus,
    ServeError,
    WorkerStatus,
    generate_process_id,
)
from evalfleet_schemas.requests import PROTOCOL_VERSION, Chunk, ModelBinding
from evalfleet_store.protocols import Store, retry_until_available
from evalfleet_worker.consumer import QueueConsumer
from evalfleet_worker.context import WorkerContext
from evalfleet_worker.response_writer import ResponseWriter
from evalfleet_worker.spend_limiter import SpendLimiter

# Errors that stop a model only for one run, or only for one binding's parameters.
_RUN_SPECIFIC_CODES = ErrorCode.SPEND_LIMIT_REACHED, ErrorCode.MODEL_CHANGED
_PARAMETER_SPECIFIC_CODES = (
    ErrorCode.UNSUPPORTED_PARAMETER,
    ErrorCode.REQUEST_REJECTED,
    ErrorCode.NO_VISIBLE_OUTPUT,
)
_LEASE_MARGIN_SECONDS = 1  # sending stops this long before the lease expires
_THROTTLER_BURSTS_PER_SECOND = 20
_THROTTLER_POLL_SECONDS = 0.002


class _NullLogger:
    """The logger of a worker inside a run's process, where the run reports errors itself."""

    def __getattr__(self, level: str) -> Any:
        return lambda *event, **log_fields: None


class Worker:
    def __init__(
        self,
        store: Store,
        settings: ProviderSettings,
        log: Any = None,
        *,
        model_patterns: Sequence[str] = (),
        max_rps: float | None = None,
        run_id: str | None = None,
    ) -> None:
        """Serve all runs and models, unless `run_id` or `model_patterns` restricts them.

        A pattern is a glob on model ids, or the name of a provider.
        """
        self.id = generate_process_id()
        self._store = store
        self._settings = settings
        self._model_patterns = model_patterns
        self._only_run_id = run_id
        self._log = log or _NullLogger()
        self._response_writer = ResponseWriter(store)
        self._context = WorkerContext(
            worker_id=self.id,
            store=store,
            response_writer=self._response_writer,
            has_valid_lease=self._has_valid_lease,
            get_spend_limiter=self._get_spend_limiter,
            stop_serving=self._stop_serving,
            throttler=_create_throttler(max_rps) if max_rps else None,
            is_run_nearly_done=self._is_run_nearly_done,
        )
        self._runs: dict[str, RunStatus] = {}  # by id
        self._consumers: dict[str, QueueConsumer] = {}  # by queue name
        self._served_bindings: dict[tuple[str, str], ModelBinding] = {}  # by run id and binding id
        self._serve_errors: dict[str, dict[str, ServeError]] = {}  # by run id, then binding id
        self._spend_limiters: dict[str, SpendLimiter] = {}  # by run id
        self._lease_renewed_at = -LEASE_SECONDS
        self._is_stopping = False
        self._wake_event = asyncio.Event()

    def stop(self) -> None:
        """Send no more requests. `run` returns once those in flight are stored."""
        self._is_stopping = True
        for consumer in self._consumers.values():
            consumer.close()
        self._wake_event.set()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._tasks:
                writer_task = self._tasks.create_task(self._response_writer.run())
                await self._send_heartbeats_until_stopped()
                writer_task.cancel()
                for spend_limiter in self._spend_limiters.values():
                    spend_limiter.close()
        finally:
            with suppress(StoreUnavailableError):
                for spend_limiter in self._spend_limiters.values():
                    await spend_limiter.sync_ledger()
                # A claim that is left behind would count as a crash of this worker.
                for consumer in list(self._consumers.values()):
                    await self._store.release_keys(self.id, list(consumer.claimed_keys))
                await self._store.delete_heartbeat(WorkerStatus(id=self.id))

    async def _send_heartbeats_until_stopped(self) -> None:
        is_store_down = False
        while self._consumers or not self._is_stopping:
            self._wake_event.clear()
            try:
                await self._send_heartbeat()
                if is_store_down:
                    self._log.info("the store is available again")
                is_store_down = False
            except StoreUnavailableError as error:
                if not is_store_down:
                    self._log.warning("waiting for the store", cause=str(error))
                is_store_down = True
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_INTERVAL):
                    await self._wake_event.wait()

    def _has_valid_lease(self) -> bool:
        """Return False if other workers may take over its claims, or responses cannot be stored."""
        lease_age = time.monotonic() - self._lease_renewed_at
        return (
            lease_age < LEASE_SECONDS - _LEASE_MARGIN_SECONDS
            and not self._response_writer.is_stalled
        )

    async def _send_heartbeat(self) -> None:
        await self._sync_runs()
        started_at = time.monotonic()
        consumer_statuses = {
            queue_name: consumer.get_status()
            for queue_name, consumer in self._consumers.items()
            if not consumer.is_closing
        }
        served_run_ids = {run_id for run_id, _ in self._served_bindings}
        status = WorkerStatus(
            id=self.id,
            consumers=consumer_statuses,
            serve_errors=self._serve_errors,
            active_run_ids=served_run_ids | self._get_in_progress_run_ids(),
        )
        was_lease_valid = await self._store.publish_heartbeat(status)
        if not was_lease_valid:  # other workers may have claimed the requests in the meantime
            for consumer in self._consumers.values():
                consumer.drop_chunks()
        self._lease_renewed_at = started_at
        await self._store.queue.renew_leases(self.id, list(consumer_statuses))

    async def _sync_runs(self) -> None:
        """Start and stop consumers and spend limiters, to match the runs that are alive."""
        runs = await self._store.list_heartbeats(RunStatus)
        self._runs = {run.id: run for run in runs if self._only_run_id in (None, run.id)}
        previous_errors = self._serve_errors
        self._serve_errors = {}
        self._served_bindings = {}
        for run in self._runs.values():
            if run.protocol != PROTOCOL_VERSION and run.id not in previous_errors:
                self._log.error(
                    "rejecting a run of another evalfleet version; install the same on both",
                    run=run.id,
                    run_protocol=run.protocol,
                    worker_protocol=PROTOCOL_VERSION,
                )
            self._serve_errors[run.id] = previous_errors.get(run.id, {})
            self._serve_run(run)
        active_run_ids = self._runs.keys() | self._get_in_progress_run_ids()
        for run_id in self._spend_limiters.keys() - active_run_ids:
            self._spend_limiters.pop(run_id).close()
        self._update_consumers()

    def _serve_run(self, run: RunStatus) -> None:
        """Serve each of the run's bindings, except those that have a serve error."""
        if run.id not in self._spend_limiters:
            self._spend_limiters[run.id] = SpendLimiter(self._store, run.spend_limit)
            self._tasks.create_task(self._spend_limiters[run.id].run())
        serve_errors = self._serve_errors[run.id]
        for binding in run.bindings:
            if binding.id in serve_errors:
                continue
            if serve_error := self._ensure_consumer(binding):
                self._log.warning("not serving", model=binding.target.id, cause=serve_error.message)
                serve_errors[binding.id] = serve_error
            else:
                self._served_bindings[run.id, binding.id] = binding

    def _update_consumers(self) -> None:
        """Close the consumers that no run needs, and give the others their runs' limits."""
        limits_by_queue: dict[str, list[Limits]] = {}
        for run in self._runs.values():
            for binding in run.bindings:
                if (run.id, binding.id) in self._served_bindings:
                    limits_by_queue.setdefault(binding.target.queue_name, []).append(binding.limits)
        for queue_name, consumer in self._consumers.items():
            if queue_name in limits_by_queue:
                consumer.rate_limiter.limits = Limits.merge_strictest(limits_by_queue[queue_name])
                self._drop_unserved_chunks(consumer)
            else:
                consumer.close()

    def _get_in_progress_run_ids(self) -> set[str]:
        return {
            leased_chunk.chunk.run_id
            for consumer in self._consumers.values()
            for leased_chunk in consumer.leased_chunks
        }

    def _ensure_consumer(self, binding: ModelBinding) -> ServeError | None:
        """Start a consumer for the binding's queue if it has none, or return why that fails."""
        target = binding.target
        if target.queue_name in self._consumers or self._is_stopping:
            return None
        if self._model_patterns and not any(
            fnmatchcase(target.id, pattern) or pattern == target.provider
            for pattern in self._model_patterns
        ):
            return ServeError(message=f"it serves only {', '.join(self._model_patterns)}")
        try:
            backend = create_backend(target, self._settings)
        except InputError as error:
            is_key_missing = isinstance(error, MissingApiKeyError)
            return ServeError(message=str(error), is_key_missing=is_key_missing)
        consumer = QueueConsumer(self._context, binding, backend)
        self._consumers[target.queue_name] = consumer
        self._tasks.create_task(self._run_consumer(consumer))
        return None

    async def _run_consumer(self, consumer: QueueConsumer) -> None:
        self._log.info("serving", model=consumer.target.id, endpoint=consumer.target.endpoint)
        await consumer.run()
        self._log.info(
            "done serving", model=consumer.target.id, answered=consumer.get_status().answered
        )
        del self._consumers[consumer.target.queue_name]
        self._wake_event.set()

    def _is_serving(self, chunk: Chunk) -> bool:
        return (chunk.run_id, chunk.binding.id) in self._served_bindings

    def _drop_unserved_chunks(self, consumer: QueueConsumer) -> None:
        for leased_chunk in consumer.leased_chunks:
            if leased_chunk.spend_limiter and not self._is_serving(leased_chunk.chunk):
                leased_chunk.drop()

    async def _get_spend_limiter(self, chunk: Chunk) -> SpendLimiter | None:
        if not self._is_serving(chunk):  # its run may have started since the last heartbeat
            await retry_until_available(self._sync_runs)
        return self._spend_limiters[chunk.run_id] if self._is_serving(chunk) else None

    def _is_run_nearly_done(self, run_id: str) -> bool:
        return run_id in self._runs and self._runs[run_id].is_nearly_done

    def _stop_serving(self, chunk: Chunk, error: BackendError) -> None:
        """Stop serving the bindings that the error applies to. A later run tries them again."""
        queue_name = chunk.binding.target.queue_name
        for (run_id, binding_id), binding in list(self._served_bindings.items()):
            if error.code in _RUN_SPECIFIC_CODES and run_id != chunk.run_id:
                continue
            is_same_model = binding.target.queue_name == queue_name
            if binding_id == chunk.binding.id or (
                is_same_model and error.code not in _PARAMETER_SPECIFIC_CODES
            ):
                self._log.error(
                    "stopped serving", run=run_id, model=binding.target.id, cause=str(error)
                )
                self._serve_errors[run_id][binding_id] = ServeError(
                    message=str(error),
                    was_attempted=True,
                    is_spend_limit=error.code is ErrorCode.SPEND_LIMIT_REACHED,
                    is_model_change=error.code is ErrorCode.MODEL_CHANGED,
                )
                del self._served_bindings[run_id, binding_id]
        self._drop_unserved_chunks(self._consumers[queue_name])
        self._wake_event.set()


def _create_throttler(max_rps: float) -> Throttler:
    burst_size = max(1, round(max_rps / _THROTTLER_BURSTS_PER_SECOND))
    return Throttler(burst_size, burst_size / max_rps, _THROTTLER_POLL_SECONDS)
