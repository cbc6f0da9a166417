"""`QueueProducer`: keeps one model's queue filled with chunks, and enqueues lost chunks again."""

import secrets
import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice

from evalfleet_scheduler.dispatch.model_identity import ModelIdentityTracker
from evalfleet_scheduler.requests.protocols import RequestGenerator
from evalfleet_schemas.heartbeat import RunStatus
from evalfleet_schemas.messages import count_characters
from evalfleet_schemas.requests import Chunk, Request
from evalfleet_store.protocols import Store

MIN_CHUNK_SIZE = 4  # in requests
MAX_CHUNK_SIZE = 256
MAX_CHUNK_CHARACTERS = 2_000_000
_TARGET_CHUNK_SECONDS = 0.5  # of one worker's work
_CHUNK_GROWTH_FACTOR = 4  # when workers empty the queue faster than that
_RATE_SAMPLE_COUNT = 8
_MIN_RATE_SPAN_SECONDS = 0.1
_LOST_CHUNK_SECONDS = 1.0  # a chunk that is neither queued nor leased for this long is lost

# Requests per cache lookup: many while the lookups find responses.
_MIN_PREFETCH_COUNT = 16
_CACHED_PREFETCH_COUNT = 2048
_MAX_PREFETCH_CHARACTERS = 4 * MAX_CHUNK_CHARACTERS
_REQUESTS_PER_GENERATOR_CALL = 16

_IDENTITY_SAMPLE_SIZE = 3
_CACHED_KEY_SAMPLE_SIZE = 500
_CACHED_KEYS_SAMPLED_PER_LOOKUP = 32


@dataclass
class PendingChunk:
    requests: dict[str, Request]  # those without a result yet, by key
    last_seen_at: float  # when it was last queued or leased


class QueueProducer:
    """Moves requests from the generator, through a cache lookup, into chunks on the queue."""

    def __init__(
        self,
        store: Store,
        run_status: RunStatus,
        request_generator: RequestGenerator,
        model: str,
        identity_tracker: ModelIdentityTracker,
    ) -> None:
        self.binding = request_generator.bindings[model]
        self.is_idle = False  # it has nothing to enqueue and awaits no result
        self.can_enqueue_more = True  # `fill_queue` should be called again without a delay
        self.cached_count = 0
        self.sampled_cached_keys: list[str] = []
        self._store = store
        self._run_status = run_status
        self._request_generator = request_generator
        self._model = model
        self._identity_tracker = identity_tracker
        self._queue_name = self.binding.target.queue_name

        self._unchecked_requests: list[Request] = []  # kept if their cache lookup raises
        self._requeued_requests: list[Request] = []  # from lost or recalled chunks
        self._unsent_requests: deque[Request] = deque()  # not cached, and not yet in a chunk
        self._pending_chunks: dict[str, PendingChunk] = {}  # by id
        self._chunk_by_key: dict[str, PendingChunk] = {}
        self._is_generator_empty = False  # it had no ready requests at the last prefetch
        self._prefetch_count = _MIN_PREFETCH_COUNT

        is_training = self.binding.kind == "fit"
        self._min_chunk_size = 1 if is_training else MIN_CHUNK_SIZE
        self._max_chunk_size = 1 if is_training else MAX_CHUNK_SIZE
        self._chunk_size = self._target_chunk_size = self._min_chunk_size
        self._response_count_samples: deque[tuple[float, int]] = deque(maxlen=_RATE_SAMPLE_COUNT)
        self._enqueued_at = time.monotonic()

    @property
    def needs_workers(self) -> bool:
        return not self.is_idle

    def complete_request(self, key: str) -> bool:
        """Mark a request as having a result. Return whether this producer was awaiting it."""
        if pending_chunk := self._chunk_by_key.pop(key, None):
            del pending_chunk.requests[key]
        return pending_chunk is not None

    def sample_identities(self, keys: Collection[str]) -> None:
        """Check which model gave a few of these stored responses. Scoring checks all of them."""
        if keys and self.binding.is_billed:
            sampled_keys = list(islice(keys, _IDENTITY_SAMPLE_SIZE))
            responses = self._request_generator.read_responses(sampled_keys)
            self._identity_tracker.record_responses(self.binding, responses.values())

    def update_chunk_size(self, response_counts: Sequence[int]) -> None:
        """Set the target chunk size from the workers' recent throughput.

        `response_counts` has each worker's total over all runs, so that runs that share a queue
        choose the same size, and get equal shares of it.
        """
        self._response_count_samples.append((time.monotonic(), sum(response_counts)))
        start_time, start_count = self._response_count_samples[0]
        end_time, end_count = self._response_count_samples[-1]
        total_rate = (end_count - start_count) / max(end_time - start_time, _MIN_RATE_SPAN_SECONDS)
        size = round(total_rate / max(1, len(response_counts)) * _TARGET_CHUNK_SECONDS)
        self._target_chunk_size = max(self._min_chunk_size, min(self._max_chunk_size, size))

    async def fill_queue(self, worker_ids: set[str]) -> None:
        """Enqueue chunks up to the depth that the live workers need."""
        queued_count = await self._reconcile_chunks(worker_ids)
        # Deep enough that no worker finds the queue empty, and shallow enough that runs alternate.
        target_depth = 2 * len(worker_ids) + 2
        chunk_count = target_depth - queued_count
        await self._recheck_requeued_requests()
        request_count = chunk_count * self._chunk_size
        if len(self._unsent_requests) < request_count:
            await self._prefetch_requests(max(self._prefetch_count, request_count))
        has_model_changed = self._queue_name in self._identity_tracker.differences
        if chunk_count > 0 and self._unsent_requests and not has_model_changed:
            is_starved = not queued_count and bool(self._pending_chunks)
            await self._enqueue_chunks(chunk_count, is_starved)
        self.can_enqueue_more = (
            not self._is_generator_empty and not self._unsent_requests and chunk_count > 0
        )
        self.is_idle = not self._has_pending_requests()

    async def cancel_chunks(self) -> None:
        """Remove the chunks that are still queued. Workers drop the leased ones."""
        if not self.is_idle:
            await self._requeue_unleased_chunks(list(self._pending_chunks))
            self.is_idle = True

    async def cancel_requests(self, keys: set[str]) -> None:
        """Cancel requests. A queued chunk that contains one is enqueued again without it."""
        chunk_ids = [
            chunk_id
            for chunk_id, pending_chunk in self._pending_chunks.items()
            if not keys.isdisjoint(pending_chunk.requests)
        ]
        for key in keys:
            self.complete_request(key)
        self._unsent_requests = deque(
            request for request in self._unsent_requests if request.key not in keys
        )
        self._requeued_requests = [
            request for request in self._requeued_requests if request.key not in keys
        ]
        await self._requeue_unleased_chunks(chunk_ids)

    def _has_pending_requests(self) -> bool:
        return not self._is_generator_empty or bool(
            self._chunk_by_key or self._unsent_requests or self._requeued_requests
        )

    def _filter_requests(self, requests: list[Request]) -> list[Request]:
        """Return the uncached requests that need to be sent. `BatchProducer` overrides this."""
        return requests

    async def _requeue_unleased_chunks(self, chunk_ids: list[str]) -> None:
        if chunk_ids:
            states = await self._store.queue.get_chunk_states(self._queue_name, chunk_ids, set())
            await self._requeue_chunks(list(states.queued.intersection(chunk_ids)))

    async def _requeue_chunks(self, chunk_ids: list[str]) -> None:
        """Remove chunks from the store, and keep their unfinished requests for new chunks."""
        await self._store.queue.remove_chunks(self._queue_name, chunk_ids)
        for chunk_id in chunk_ids:
            for key, request in self._pending_chunks.pop(chunk_id).requests.items():
                del self._chunk_by_key[key]
                self._requeued_requests.append(request)

    async def _recheck_requeued_requests(self) -> None:
        """Move requeued requests to the front of the unsent ones, unless they are now cached."""
        requests = self._requeued_requests
        if not requests:
            return
        cached_keys = await self._store.find_cached_keys([request.key for request in requests])
        self._run_status.executed += len(cached_keys)
        self._request_generator.record_results(self._model, list(cached_keys), {})
        uncached_requests = [request for request in requests if request.key not in cached_keys]
        self._unsent_requests.extendleft(reversed(self._filter_requests(uncached_requests)))
        self._requeued_requests = []

    async def _reconcile_chunks(self, worker_ids: set[str]) -> int:
        """Requeue this run's lost chunks, and return the number of its chunks that are queued.

        A chunk is lost when its worker is dead, that is, has no current heartbeat and is
        therefore absent from `worker_ids`.
        """
        self._pending_chunks = {
            chunk_id: pending_chunk
            for chunk_id, pending_chunk in self._pending_chunks.items()
            if pending_chunk.requests
        }
        if not self._pending_chunks:
            return 0
        now = time.monotonic()
        states = await self._store.queue.get_chunk_states(
            self._queue_name, list(self._pending_chunks), worker_ids
        )
        for chunk_id in (states.queued | states.leased) & self._pending_chunks.keys():
            self._pending_chunks[chunk_id].last_seen_at = now
        lost_ids = [
            chunk_id
            for chunk_id, pending_chunk in self._pending_chunks.items()
            if now - pending_chunk.last_seen_at > _LOST_CHUNK_SECONDS
        ]
        await self._requeue_chunks(lost_ids)
        return len(states.queued & self._pending_chunks.keys())

    async def _prefetch_requests(self, max_count: int) -> None:
        """Generate about `max_count` requests, and keep as unsent those that are not cached."""
        self._generate_requests(max_count)
        requests = self._unchecked_requests
        cached_keys = await self._store.find_cached_keys([request.key for request in requests])
        incomplete_keys = self._request_generator.find_incomplete_responses(
            self._model, cached_keys
        )
        if incomplete_keys:
            await self._store.delete_responses(incomplete_keys)
            cached_keys.difference_update(incomplete_keys)
        self._record_cache_hits(cached_keys)
        self._prefetch_count = _CACHED_PREFETCH_COUNT if cached_keys else _MIN_PREFETCH_COUNT
        uncached_requests = [request for request in requests if request.key not in cached_keys]
        self._unsent_requests += self._filter_requests(uncached_requests)
        self._is_generator_empty = not requests
        self._unchecked_requests = []

    def _generate_requests(self, max_count: int) -> None:
        count_per_call = min(_REQUESTS_PER_GENERATOR_CALL, self._max_chunk_size)
        character_count = 0
        while (
            len(self._unchecked_requests) < max_count and character_count < _MAX_PREFETCH_CHARACTERS
        ):
            requests = self._request_generator.take_ready_requests(self._model, count_per_call)
            if not requests:
                break
            self._unchecked_requests += requests
            character_count += sum(map(count_prompt_characters, requests))

    def _record_cache_hits(self, cached_keys: set[str]) -> None:
        self.sample_identities(cached_keys)
        self._run_status.cached += len(cached_keys)
        self.cached_count += len(cached_keys)
        if len(self.sampled_cached_keys) < _CACHED_KEY_SAMPLE_SIZE:
            self.sampled_cached_keys += islice(cached_keys, _CACHED_KEYS_SAMPLED_PER_LOOKUP)
        self._request_generator.record_results(self._model, list(cached_keys), {})

    async def _enqueue_chunks(self, max_count: int, is_starved: bool) -> None:
        """Enqueue unsent requests. `is_starved` means that workers have emptied the queue."""
        now = time.monotonic()
        if is_starved and now - self._enqueued_at < _TARGET_CHUNK_SECONDS:
            self._chunk_size = min(self._max_chunk_size, self._chunk_size * _CHUNK_GROWTH_FACTOR)
        else:
            self._chunk_size = max(self._target_chunk_size, self._chunk_size // 2)
        self._enqueued_at = now
        chunks: list[Chunk] = []
        while self._unsent_requests and len(chunks) < max_count:
            chunks.append(self._build_chunk(now))
        await self._store.queue.enqueue_chunks(chunks)

    def _build_chunk(self, now: float) -> Chunk:
        """Move the next unsent requests into a chunk, and track it as pending."""
        pending_chunk = PendingChunk(requests={}, last_seen_at=now)
        character_count = 0
        while (
            self._unsent_requests
            and len(pending_chunk.requests) < self._chunk_size
            and character_count < MAX_CHUNK_CHARACTERS
        ):
            request = self._unsent_requests.popleft()
            pending_chunk.requests[request.key] = request
            self._chunk_by_key[request.key] = pending_chunk
            character_count += count_prompt_characters(request)
        chunk = Chunk.model_construct(
            id=secrets.token_hex(12),
            run_id=self._run_status.id,
            binding=self.binding,
            requests=list(pending_chunk.requests.values()),
            expected_model=self._identity_tracker.get_expected_identity(self.binding),
        )
        self._pending_chunks[chunk.id] = pending_chunk
        return chunk


def count_prompt_characters(request: Request) -> int:
    return count_characters(request.messages) + len(request.training_payload)
