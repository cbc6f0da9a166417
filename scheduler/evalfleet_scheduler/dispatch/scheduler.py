"""`Scheduler`: dispatches a run's requests until each has a result or its model is stopped."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from evalfleet_scheduler.dispatch.batch_producer import BatchProducer, BatchSubmitter
from evalfleet_scheduler.dispatch.model_identity import ModelIdentityTracker
from evalfleet_scheduler.dispatch.queue_producer import QueueProducer
from evalfleet_scheduler.dispatch.throughput import ThroughputMeter
from evalfleet_scheduler.requests.protocols import RequestGenerator
from evalfleet_schemas.errors import StoreUnavailableError
from evalfleet_schemas.heartbeat import (
    HEARTBEAT_INTERVAL,
    ConsumerStatus,
    RunStatus,
    ServeError,
    WorkerStatus,
)
from evalfleet_schemas.requests import PROTOCOL_VERSION, ModelBinding
from evalfleet_store.protocols import Store

_POLL_SECONDS = 0.02
_DRAIN_POLL_SECONDS = HEARTBEAT_INTERVAL / 4
_MIN_REPORTED_OUTAGE_SECONDS = 1
_MISSING_KEY_TIMEOUT = 10.0  # seconds for a worker that has the API key to join


class CacheHits(NamedTuple):
    binding: ModelBinding
    hit_count: int
    sampled_keys: list[str]


class Scheduler:
    def __init__(
        self,
        status: RunStatus,
        request_generator: RequestGenerator,
        store: Store,
        outage_timeout: float,
        batch_runners: Mapping[str, BatchSubmitter],
        get_cancelled_keys: Callable[[Scheduler], set[str]],
        errors_by_key: dict[str, str],
        identity_tracker: ModelIdentityTracker,
    ) -> None:
        """Create a producer for each model. Those in `batch_runners` use a provider's batch API.

        A model is stopped after `outage_timeout` seconds of outage. `get_cancelled_keys` is called
        in each iteration, and returns the keys of requests that are no longer needed. The error
        messages of failed requests are added to `errors_by_key`.
        """
        status.total = request_generator.total_requests
        self.status = status
        # Each string has many space-separated keys, which takes a fraction of the memory.
        self.executed_keys: list[str] = []
        self.errors_by_key = errors_by_key
        self.stop_reasons: dict[str, str] = {}  # by model
        self.current_errors: dict[str, str] = {}  # the ongoing outages, by model
        self.is_spend_limit_reached = False
        self.is_drained = False  # no worker can spend anything more on this run
        self.workers: list[WorkerStatus] = []
        self.throughput_meters = {model: ThroughputMeter() for model in request_generator.bindings}
        self._request_generator = request_generator
        self._store = store
        self._outage_timeout = outage_timeout
        self._get_cancelled_keys = get_cancelled_keys
        self._identity_tracker = identity_tracker
        self._producers = {
            model: QueueProducer(store, status, request_generator, model, identity_tracker)
            for model in request_generator.bindings
        }
        self._batch_producers = {
            model: BatchProducer(store, status, request_generator, model, identity_tracker, runner)
            for model, runner in batch_runners.items()
        }
        self._producers |= self._batch_producers
        self._outage_start_times: dict[str, float] = {}  # by model
        self._retry_counts: dict[tuple[str, str], Counter[str]] = {}  # by worker id and queue name
        self._heartbeat_sent_at = 0.0  # set to 0 to force a heartbeat
        self._has_cancelled_requests = False

    @property
    def retry_counts(self) -> Counter[str]:
        """The retries of all workers, by error summary."""
        return sum(self._retry_counts.values(), Counter())

    @property
    def batched_request_count(self) -> int:
        return sum(len(producer.pending_keys) for producer in self._batch_producers.values())

    @property
    def notices(self) -> dict[str, str]:
        """The outage or batch notice to display now, by model."""
        batch_notices = {
            model: producer.batch_runner.notice
            for model, producer in self._batch_producers.items()
            if producer.batch_runner.notice
        }
        return batch_notices | self.current_errors

    def iter_cache_hits(self) -> Iterator[CacheHits]:
        for producer in self._producers.values():
            yield CacheHits(producer.binding, producer.cached_count, producer.sampled_cached_keys)

    def stop(self, reason: str) -> None:
        """Enqueue no more requests. `run` returns once those in flight have finished."""
        for model in self._list_active_models():
            self._stop_model_now(model, reason)

    async def run(self) -> None:
        try:
            is_finished = False
            while not is_finished:
                try:
                    is_finished = await self._run_iteration()
                except StoreUnavailableError as error:
                    for model in self._list_active_models():
                        self._track_outage(model, str(error))
                    if not self._list_active_models():
                        return
                    await asyncio.sleep(HEARTBEAT_INTERVAL)
            if self._has_cancelled_requests or self.stop_reasons:
                try:
                    await self._drain_in_flight()
                except StoreUnavailableError:
                    return
            self.is_drained = True
        finally:
            with suppress(StoreUnavailableError):
                await self._store.delete_heartbeat(self.status)

    async def _run_iteration(self) -> bool:
        """Collect results and fill the queues. Return whether the run is finished.

        That takes a whole idle iteration, since `get_cancelled_keys` may release more requests
        once it has seen the last results.
        """
        progress_marker = self._request_generator.progress_marker
        was_idle = self._is_idle()
        await self._collect_completions()
        self._stop_changed_models()
        if cancelled_keys := self._get_cancelled_keys(self):
            self._has_cancelled_requests = True
            for producer in self._producers.values():
                await producer.cancel_requests(cancelled_keys)
        if time.monotonic() - self._heartbeat_sent_at > HEARTBEAT_INTERVAL:
            await self._send_heartbeat()
        worker_ids = {worker.id for worker in self.workers}
        for model, producer in self._producers.items():
            if model in self.stop_reasons:
                await producer.cancel_chunks()
            else:
                await producer.fill_queue(worker_ids)
        self.status.total = self._request_generator.total_requests
        has_progressed = progress_marker != self._request_generator.progress_marker
        has_more_work = has_progressed or any(
            self._producers[model].can_enqueue_more for model in self._list_active_models()
        )
        await asyncio.sleep(0 if has_more_work or self._is_idle() else _POLL_SECONDS)
        return was_idle and self._is_idle() and not has_progressed

    async def _drain_in_flight(self) -> None:
        """Wait for requests that were cancelled too late. They are billed, so they are counted."""
        self.status.bindings = []
        has_active_workers = True
        while has_active_workers:
            await self._store.publish_heartbeat(self.status)
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
            workers = await self._store.list_heartbeats(WorkerStatus)
            has_active_workers = any(self.status.id in worker.active_run_ids for worker in workers)
            await self._collect_completions()

    def _list_active_models(self) -> list[str]:
        """Return the models that are not stopped and have, or may yet get, requests."""
        return [
            model
            for model, producer in self._producers.items()
            if (not producer.is_idle or self._request_generator.expects_requests(model))
            and model not in self.stop_reasons
        ]

    def _is_idle(self) -> bool:
        return all(producer.is_idle for producer in self._producers.values())

    def _get_batch_runner(self, model: str) -> BatchSubmitter | None:
        producer = self._batch_producers.get(model)
        return producer.batch_runner if producer else None

    def _stop_model_now(self, model: str, reason: str) -> None:
        """Stop a model, and force a heartbeat so that workers drop its chunks."""
        self.stop_reasons[model] = reason
        self._heartbeat_sent_at = 0

    def _stop_changed_models(self) -> None:
        for model, producer in self._producers.items():
            difference = self._identity_tracker.differences.get(producer.binding.target.queue_name)
            if difference and model not in self.stop_reasons:
                self._stop_model_now(model, difference)

    async def _collect_completions(self) -> None:
        for completion in await self._store.pop_completions(self.status.id):
            self.executed_keys.append(" ".join(completion.succeeded_keys))
            for model, producer in self._producers.items():
                succeeded_keys = [
                    key for key in completion.succeeded_keys if producer.complete_request(key)
                ]
                if succeeded_keys:
                    self.status.executed += len(succeeded_keys)
                    producer.sample_identities(succeeded_keys)
                    self.throughput_meters[model].record_responses(len(succeeded_keys))
                    self._outage_start_times.pop(model, None)
                errors_by_key = {
                    key: error_message
                    for key, error_message in completion.errors_by_key.items()
                    if producer.complete_request(key)
                }
                self.status.failed += len(errors_by_key)
                self.errors_by_key |= errors_by_key
                if succeeded_keys or errors_by_key:
                    self._request_generator.record_results(model, succeeded_keys, errors_by_key)

    async def _send_heartbeat(self) -> None:
        """Read the workers' statuses, and publish the bindings that they are to serve."""
        self.workers = await self._store.list_heartbeats(WorkerStatus)
        for model in self._list_active_models():
            self._check_model_status(model)
        self.status.bindings = []
        for model in self._list_active_models():
            batch_runner = self._get_batch_runner(model)
            if not (batch_runner and batch_runner.can_submit):
                self.status.bindings.append(self._producers[model].binding)
        await self._store.publish_heartbeat(self.status)
        self._heartbeat_sent_at = time.monotonic()

    def _check_model_status(self, model: str) -> None:
        """Stop a model that cannot continue, and otherwise track its outage, if it has one."""
        producer = self._producers[model]
        serve_errors, consumers = self._read_worker_reports(producer.binding)
        producer.update_chunk_size([consumer.answered for consumer in consumers])
        batch_runner = self._get_batch_runner(model)
        spend_limit_errors = [error for error in serve_errors if error.is_spend_limit]
        model_change_errors = [error for error in serve_errors if error.is_model_change]
        request_errors = [error for error in serve_errors if error.was_attempted]
        worker_count = sum(worker.protocol == PROTOCOL_VERSION for worker in self.workers)
        if spend_limit_errors:
            self.is_spend_limit_reached = True
            self.stop(spend_limit_errors[0].message)
        elif model_change_errors:
            self.stop_reasons[model] = model_change_errors[0].message
        elif batch_runner and batch_runner.stop_reason:
            self.stop_reasons[model] = batch_runner.stop_reason
            self.is_spend_limit_reached |= batch_runner.is_spend_limit_reached
        elif not producer.needs_workers:
            self._track_outage(model, batch_runner.current_error if batch_runner else None)
        elif request_errors and len(serve_errors) == worker_count:
            self.stop_reasons[model] = request_errors[0].message
        elif consumers:
            error_messages = [consumer.current_error for consumer in consumers]
            self._track_outage(model, error_messages[0] if all(error_messages) else None)
        else:
            self._track_unserved_model(model, serve_errors)

    def _read_worker_reports(
        self, binding: ModelBinding
    ) -> tuple[list[ServeError], list[ConsumerStatus]]:
        """Return the errors of workers that reject a binding, and the consumers that serve it.

        The consumers' retry counts are recorded, so that they outlast their workers.
        """
        queue_name = binding.target.queue_name
        serve_errors, consumers = [], []
        for worker in self.workers:
            run_errors = worker.serve_errors.get(self.status.id)
            if run_errors is None:
                continue  # the worker has not seen this run yet
            if binding.id in run_errors:
                serve_errors.append(run_errors[binding.id])
            elif consumer := worker.consumers.get(queue_name):
                consumers.append(consumer)
                self._retry_counts[worker.id, queue_name] = Counter(consumer.retries)
        return serve_errors, consumers

    def _track_unserved_model(self, model: str, serve_errors: list[ServeError]) -> None:
        """Track the lack of a worker as an outage. A missing API key has a shorter timeout."""
        if serve_errors:
            message = f"no worker serves this model; one reports: {serve_errors[0].message}"
        elif any(worker.protocol != PROTOCOL_VERSION for worker in self.workers):
            message = "no worker has this version of evalfleet; install the same on all"
        else:
            message = "no worker is alive; start one with `evalfleet worker --redis URL`"
        self._track_outage(model, message)
        is_key_missing = serve_errors and all(error.is_key_missing for error in serve_errors)
        outage_seconds = time.monotonic() - self._outage_start_times[model]
        if is_key_missing and outage_seconds > _MISSING_KEY_TIMEOUT:
            self.stop_reasons[model] = message

    def _track_outage(self, model: str, error_message: str | None) -> None:
        """Record a model's current error, or None for none. Stop it after the outage timeout."""
        if not error_message:
            self._outage_start_times.pop(model, None)
            self.current_errors.pop(model, None)
            return
        now = time.monotonic()
        outage_seconds = now - self._outage_start_times.setdefault(model, now)
        if outage_seconds <= _MIN_REPORTED_OUTAGE_SECONDS:
            self.current_errors.pop(model, None)
            return
        self.current_errors[model] = error_message
        if outage_seconds > self._outage_timeout:
            self.stop_reasons[model] = (
                f"timed out after {outage_seconds:.0f} s (see --patience): {error_message}"
            )
