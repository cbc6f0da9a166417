"""The `Store` and `ChunkQueue` protocols, which `LocalStore` and `RedisStore` implement.

Callers never test which store they have: whatever differs between the two is a method here.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from evalfleet_schemas.errors import StoreUnavailableError
from evalfleet_schemas.heartbeat import HEARTBEAT_INTERVAL, Heartbeat
from evalfleet_schemas.requests import Chunk, CompletionEvent
from evalfleet_store.cache_admin import CacheAdmin

# The results of `Store.claim_keys` that are not crash counts.
CLAIM_CACHED = -2
CLAIM_TAKEN = -1
# A request that this many workers had claimed when they died may be what crashes them.
POISON_CRASH_COUNT = 2

# Takes the stored state ("" if there is none) and the store's time in seconds.
# Returns the new state and a result for the caller.
type StateUpdate[T] = Callable[[str, float], tuple[str, T]]


class ChunkStates(NamedTuple):
    """Chunk ids by state."""

    queued: set[str]
    leased: set[str]


class ChunkQueue(Protocol):
    """Named FIFO queues that carry chunks of requests from schedulers to workers."""

    async def enqueue_chunks(self, chunks: Sequence[Chunk]) -> None: ...

    async def dequeue_chunk(self, queue_name: str, worker_id: str) -> Chunk | None:
        """Lease the oldest chunk to the worker, or return None after a short wait."""

    async def renew_leases(self, worker_id: str, queue_names: Sequence[str]) -> None:
        """Extend the leases on the chunks that the worker has dequeued."""

    async def remove_chunks(self, queue_name: str, chunk_ids: Sequence[str]) -> None:
        """Delete chunks, whether they are queued, finished or lost."""

    async def get_chunk_states(
        self, queue_name: str, chunk_ids: Sequence[str], worker_ids: set[str]
    ) -> ChunkStates:
        """Return the queued chunks of all runs, and those of `chunk_ids` leased to `worker_ids`."""

    async def get_queue_depth(self, queue_name: str) -> int | None:
        """Count the chunks queued by all processes, or return None if each has its own queue."""


class Store(Protocol):
    """The responses, claims, heartbeats and named states that runs and workers share.

    Any operation may raise StoreError. After StoreUnavailableError it is safe to retry.
    The "response cache" is this machine's SQLite database, which a remote store also writes to.
    """

    @property
    def queue(self) -> ChunkQueue: ...

    # Responses

    async def find_cached_keys(self, keys: Sequence[str]) -> set[str]:
        """Return the keys that have a response, and copy those into the response cache."""

    async def save_results(
        self, run_id: str, responses: Mapping[str, str], errors_by_key: Mapping[str, str]
    ) -> None:
        """Store the responses whose keys are new, and add a completion event for the run."""

    async def delete_responses(self, keys: Sequence[str]) -> None:
        """Delete responses from the store and from the response cache."""

    async def pop_completions(self, run_id: str) -> list[CompletionEvent]:
        """Return the run's events since the last call. An event may be delivered twice."""

    def list_cache_admins(self) -> list[CacheAdmin]:
        """Return bulk access to each database of responses that the store reads, its own first."""

    # Claims, which keep two workers from sending the same request

    async def claim_keys(
        self, worker_id: str, keys: Sequence[str], include_poison: bool = False
    ) -> list[int]:
        """Claim keys for the worker, and return one result for each.

        The result is CLAIM_CACHED if the key has a response, CLAIM_TAKEN if another live worker
        has claimed it, and otherwise its crash count: how many workers died with a claim on it.
        A key whose crash count is POISON_CRASH_COUNT or more is claimed only with `include_poison`.
        """

    async def release_keys(self, worker_id: str, keys: Sequence[str]) -> None:
        """Delete the worker's claims on the keys."""

    # Heartbeats

    async def publish_heartbeat(self, status: Heartbeat) -> bool:
        """Publish a status for LEASE_SECONDS. Return False if the previous one had expired."""

    async def delete_heartbeat(self, status: Heartbeat) -> None: ...

    async def list_heartbeats[H: Heartbeat](self, status_class: type[H]) -> list[H]: ...

    # Named states: rate limits, spend ledgers and open batches

    async def update_state[T](self, name: str, update: StateUpdate[T]) -> T:
        """Apply `update` atomically and return its result. It may be called several times."""

    async def read_states(self) -> tuple[dict[str, str], float]:
        """Return all states by name, and the store's time."""

    async def update_remote_state[T](self, name: str, update: StateUpdate[T]) -> T:
        """Update a state that exists only to be read by other machines.

        A store that serves one machine applies `update` to "" and stores nothing.
        """

    async def merge_mirrored_state[T](self, name: str, merge: StateUpdate[T]) -> T:
        """Bring a state and its mirror in the response cache up to date with each other.

        `merge` is applied to each copy, and must return the union of all states that it has been
        given. The mirror is updated even if this raises StoreUnavailableError.
        """

    async def mark_mirror_stale(self, name: str) -> None:
        """Record that other machines may now change the state without updating its mirror."""

    async def mark_mirror_current(self, name: str) -> None:
        """Undo `mark_mirror_stale`, after the last change has been merged."""

    async def is_state_stale(self, name: str) -> bool:
        """Return whether this store has only a mirror of the state, which is marked as stale."""

    async def close(self) -> None: ...


async def retry_until_available[T](operation: Callable[[], Awaitable[T]]) -> T:
    """Retry a store operation until it succeeds. The heartbeat loop reports the outage."""
    while True:
        try:
            return await operation()
        except StoreUnavailableError:
            await asyncio.sleep(HEARTBEAT_INTERVAL)
