"""`QueueConsumer`: leases chunks from one model's queue, and claims their requests.

Each claimed request is then sent and retried by `RequestExecutor`.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import batched

from evalfleet_backends.protocols import Backend
from evalfleet_schemas.errors import StoreUnavailableError
from evalfleet_schemas.heartbeat import HEARTBEAT_INTERVAL, ConsumerStatus
from evalfleet_schemas.requests import ModelBinding, Request
from evalfleet_store.protocols import POISON_CRASH_COUNT, retry_until_available
from evalfleet_worker.context import LeasedChunk, WorkerContext
from evalfleet_worker.rate_limit.limiter import RateLimiter
from evalfleet_worker.request_executor import RequestExecutor
from evalfleet_worker.retry import CircuitBreaker

# During an outage, chunks are released at this interval, since another worker's server may be up.
_OUTAGE_RELEASE_INTERVAL_SECONDS = 10.0
_OUTAGE_RELEASE_PAUSE_SECONDS = 3  # for other workers to dequeue the released requests
_INITIAL_TARGET_BACKLOG = 16
_MAX_RETRYING_REQUESTS = 2000
_POISON_GROUP_SIZE = 16
_MAX_CRASH_COUNT = POISON_CRASH_COUNT + 2  # a request with this crash count fails without a retry

type PoisonRequests = list[tuple[Request, int]]  # each with its crash count


class QueueConsumer:
    """Processes several chunks at once, with one task for each request."""

    def __init__(
        self,
        context: WorkerContext,
        binding: ModelBinding,
        backend: Backend,
    ) -> None:
        self.target = binding.target
        self.rate_limiter = RateLimiter(
            context.store,
            f"{context.worker_id} {self.target.queue_name}",
            binding,
            backend,
            context.has_valid_lease,
        )
        self.leased_chunks: set[LeasedChunk] = set()
        self.claimed_keys: set[str] = set()
        self.is_closing = False
        self._context = context
        self._backend = backend
        self._circuit_breaker = CircuitBreaker()
        self._executor = RequestExecutor(
            context,
            backend,
            self.rate_limiter,
            self._circuit_breaker,
            on_permit_granted=self._wake_if_backlog_is_low,
        )
        self._poison_lock = asyncio.Lock()
        self._wake_event = asyncio.Event()
        self._target_backlog = _INITIAL_TARGET_BACKLOG

    def get_status(self) -> ConsumerStatus:
        return ConsumerStatus(
            model=self.target.id,
            in_flight=self.rate_limiter.active_count,
            answered=self._circuit_breaker.success_count,
            retries=self._circuit_breaker.retry_counts,
            current_error=self._executor.describe_current_error(),
        )

    def close(self) -> None:
        """Drop all chunks. `run` returns once the requests in flight are stored."""
        self.is_closing = True
        self._wake_event.set()
        self.drop_chunks()

    def drop_chunks(self) -> None:
        for leased_chunk in self.leased_chunks:
            leased_chunk.drop()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as background_tasks:
                rate_limiter_task = background_tasks.create_task(self.rate_limiter.run())
                async with asyncio.TaskGroup() as chunk_tasks:
                    await self._consume_chunks(chunk_tasks)
                rate_limiter_task.cancel()
            await self.rate_limiter.close()
        finally:
            await self._backend.close()

    async def _consume_chunks(self, chunk_tasks: asyncio.TaskGroup) -> None:
        released_at = time.monotonic()
        while not self.is_closing:
            # the part of the current outage since the last release
            outage_seconds = min(
                self._circuit_breaker.outage_duration, time.monotonic() - released_at
            )
            if outage_seconds > _OUTAGE_RELEASE_INTERVAL_SECONDS:
                self.drop_chunks()
                await asyncio.sleep(_OUTAGE_RELEASE_PAUSE_SECONDS)
                released_at = time.monotonic()
            elif self._needs_chunk():
                await self._start_next_chunk(chunk_tasks)
            else:
                self._wake_event.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_INTERVAL):
                        await self._wake_event.wait()

    def _needs_chunk(self) -> bool:
        if self.leased_chunks and (
            self._circuit_breaker.outage_started_at
            or self._backend.capabilities.local_concurrency == 1
        ):
            return False  # another chunk would only wait here, while another worker might be free
        self._target_backlog = self.rate_limiter.target_backlog
        waiting_count = len(self.rate_limiter.waiting_permits)
        retrying_count = len(self.claimed_keys) - self.rate_limiter.active_count - waiting_count
        return (
            self._context.has_valid_lease()
            and waiting_count < self._target_backlog
            and retrying_count < _MAX_RETRYING_REQUESTS
        )

    def _wake_if_backlog_is_low(self) -> None:
        if len(self.rate_limiter.waiting_permits) < self._target_backlog:
            self._wake_event.set()

    async def _start_next_chunk(self, chunk_tasks: asyncio.TaskGroup) -> None:
        """Dequeue a chunk if there is one, and wait until its requests count as backlog."""
        try:
            chunk = await self._context.store.queue.dequeue_chunk(
                self.target.queue_name, self._context.worker_id
            )
        except StoreUnavailableError:
            await asyncio.sleep(HEARTBEAT_INTERVAL)
            return
        if chunk:
            started_event = asyncio.Event()
            chunk_tasks.create_task(self._process_chunk(LeasedChunk(chunk), started_event))
            await started_event.wait()

    async def _process_chunk(self, leased_chunk: LeasedChunk, started_event: asyncio.Event) -> None:
        """Execute a chunk and remove it. The scheduler enqueues any unfinished requests again."""
        chunk = leased_chunk.chunk
        self.leased_chunks.add(leased_chunk)
        try:
            leased_chunk.spend_limiter = await self._context.get_spend_limiter(chunk)
            if leased_chunk.spend_limiter and not self.is_closing:
                self._backend.open()
                poison_requests = await self._claim_and_execute(
                    leased_chunk, chunk.requests, started_event=started_event
                )
                if poison_requests:
                    async with self._poison_lock:
                        await self._retry_poison_requests(leased_chunk, poison_requests)
            started_event.set()
            with suppress(StoreUnavailableError):  # then the lease expires instead
                await self._context.store.queue.remove_chunks(self.target.queue_name, [chunk.id])
        finally:
            self.leased_chunks.discard(leased_chunk)
            self._wake_event.set()

    async def _claim_and_execute(
        self,
        leased_chunk: LeasedChunk,
        requests: Sequence[Request],
        *,
        include_poison: bool = False,
        started_event: asyncio.Event | None = None,
    ) -> PoisonRequests:
        """Execute the requests that are neither cached nor claimed by another worker.

        Poison requests, which several workers had claimed when they died, are returned instead,
        unless `include_poison` is set.
        """
        store, worker_id = self._context.store, self._context.worker_id
        requests = [request for request in requests if request.key not in self.claimed_keys]
        keys = [request.key for request in requests]
        self.claimed_keys.update(keys)
        crash_counts = await retry_until_available(
            lambda: store.claim_keys(worker_id, keys, include_poison)
        )
        poison_requests = []
        async with asyncio.TaskGroup() as request_tasks:
            for request, crash_count in zip(requests, crash_counts, strict=True):
                if crash_count < 0:  # CLAIM_CACHED or CLAIM_TAKEN
                    continue
                if crash_count >= POISON_CRASH_COUNT and not include_poison:
                    poison_requests.append((request, crash_count))
                elif crash_count >= _MAX_CRASH_COUNT:
                    message = f"{crash_count} workers died while making this call"
                    await self._context.response_writer.write_failure(
                        leased_chunk.chunk.run_id, request.key, message
                    )
                elif not leased_chunk.is_dropped:
                    execution = self._executor.execute_with_retries(leased_chunk, request)
                    leased_chunk.cancellable_tasks.add(request_tasks.create_task(execution))
            if started_event:
                await asyncio.sleep(0)  # lets the tasks queue for permits, and so count as backlog
                started_event.set()
        await retry_until_available(lambda: store.release_keys(worker_id, keys))
        self.claimed_keys.difference_update(keys)
        return poison_requests

    async def _retry_poison_requests(
        self, leased_chunk: LeasedChunk, poison_requests: PoisonRequests
    ) -> None:
        """Isolate the request that crashes workers: retry in small groups, and then singly."""
        untried_requests = [
            request for request, crash_count in poison_requests if crash_count == POISON_CRASH_COUNT
        ]
        groups = list(batched(untried_requests, _POISON_GROUP_SIZE, strict=False))
        groups += [
            (request,)
            for request, crash_count in poison_requests
            if crash_count > POISON_CRASH_COUNT
        ]
        for group in groups:
            if not leased_chunk.is_dropped:
                await self._claim_and_execute(leased_chunk, group, include_poison=True)
