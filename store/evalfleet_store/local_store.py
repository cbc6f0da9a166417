"""`LocalStore`, which needs no server: its queue is in memory and everything else in SQLite."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from evalfleet_schemas.heartbeat import LEASE_SECONDS, Heartbeat, parse_heartbeat
from evalfleet_schemas.requests import Chunk, CompletionEvent
from evalfleet_store.cache_admin import CacheAdmin, SqliteCacheAdmin
from evalfleet_store.protocols import (
    CLAIM_CACHED,
    CLAIM_TAKEN,
    POISON_CRASH_COUNT,
    ChunkStates,
    StateUpdate,
)
from evalfleet_store.response_cache import SQL_IN_JSON_ARRAY, ResponseCache

_DEQUEUE_TIMEOUT_SECONDS = 0.05


def get_stale_marker_key(state_name: str) -> str:
    """Return the metadata key that exists while a state in SQLite may lag behind Redis.

    The text is stored, so it must not change. The newline ends the name in a prefix scan.
    """
    return f"in a fleet: {state_name}\n"


class MemoryQueue:
    """A `ChunkQueue` between a scheduler and a worker in the same process."""

    def __init__(self) -> None:
        self._queues: defaultdict[str, dict[str, Chunk]] = defaultdict(dict)  # by name, then id
        self._worker_by_chunk_id: dict[str, str] = {}
        self._chunk_enqueued = asyncio.Event()

    async def enqueue_chunks(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            self._queues[chunk.binding.target.queue_name][chunk.id] = chunk
        self._chunk_enqueued.set()

    async def dequeue_chunk(self, queue_name: str, worker_id: str) -> Chunk | None:
        queued_chunks = self._queues[queue_name]
        if not queued_chunks:
            self._chunk_enqueued.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_DEQUEUE_TIMEOUT_SECONDS):
                    await self._chunk_enqueued.wait()
        if not queued_chunks:
            return None
        chunk = queued_chunks.pop(next(iter(queued_chunks)))
        self._worker_by_chunk_id[chunk.id] = worker_id
        return chunk

    async def renew_leases(self, worker_id: str, queue_names: Sequence[str]) -> None:
        """Do nothing: a lease in memory lasts as long as the process."""

    async def remove_chunks(self, queue_name: str, chunk_ids: Sequence[str]) -> None:
        for chunk_id in chunk_ids:
            self._queues[queue_name].pop(chunk_id, None)
            self._worker_by_chunk_id.pop(chunk_id, None)

    async def get_chunk_states(
        self, queue_name: str, chunk_ids: Sequence[str], worker_ids: set[str]
    ) -> ChunkStates:
        leased_ids = {
            chunk_id
            for chunk_id in chunk_ids
            if self._worker_by_chunk_id.get(chunk_id) in worker_ids
        }
        return ChunkStates(set(self._queues[queue_name]), leased_ids)

    async def get_queue_depth(self, queue_name: str) -> int | None:
        return None


class LocalStore:
    """A `Store` that the processes of one machine share through the response cache."""

    def __init__(self, response_cache: ResponseCache) -> None:
        self.queue = MemoryQueue()
        self._response_cache = response_cache
        self._completions: defaultdict[str, list[CompletionEvent]] = defaultdict(list)  # by run id

    async def find_cached_keys(self, keys: Sequence[str]) -> set[str]:
        return self._response_cache.find_cached_keys(keys)

    async def save_results(
        self, run_id: str, responses: Mapping[str, str], errors_by_key: Mapping[str, str]
    ) -> None:
        self._response_cache.insert_responses(responses.items())
        self._completions[run_id].append(
            CompletionEvent(succeeded_keys=list(responses), errors_by_key=dict(errors_by_key))
        )

    async def delete_responses(self, keys: Sequence[str]) -> None:
        self._response_cache.delete_responses(keys)

    async def pop_completions(self, run_id: str) -> list[CompletionEvent]:
        return self._completions.pop(run_id, [])

    def list_cache_admins(self) -> list[CacheAdmin]:
        return [SqliteCacheAdmin(self._response_cache)]

    async def claim_keys(
        self, worker_id: str, keys: Sequence[str], include_poison: bool = False
    ) -> list[int]:
        with self._response_cache.transaction() as database:
            claim_results = dict.fromkeys(keys, 0)
            for key, owner_id, crash_count, is_owner_alive in database.execute(
                "SELECT key, worker, deaths, until > ? FROM claims "
                f"LEFT JOIN presence ON id = worker WHERE key {SQL_IN_JSON_ARRAY}",
                (time.time(), json.dumps(keys)),
            ):
                if owner_id == worker_id:
                    claim_results[key] = crash_count
                elif is_owner_alive:
                    claim_results[key] = CLAIM_TAKEN
                else:
                    claim_results[key] = crash_count + 1
            claim_results.update(
                dict.fromkeys(self._response_cache.find_cached_keys(keys), CLAIM_CACHED)
            )
            database.executemany(
                "INSERT OR REPLACE INTO claims VALUES (?, ?, ?)",
                [
                    (key, worker_id, crash_count)
                    for key, crash_count in claim_results.items()
                    if crash_count >= 0 and (include_poison or crash_count < POISON_CRASH_COUNT)
                ],
            )
        return [claim_results[key] for key in keys]

    async def release_keys(self, worker_id: str, keys: Sequence[str]) -> None:
        query = f"DELETE FROM claims WHERE worker = ? AND key {SQL_IN_JSON_ARRAY}"
        self._response_cache.execute_query(query, worker_id, json.dumps(keys))

    async def publish_heartbeat(self, status: Heartbeat) -> bool:
        with self._response_cache.transaction() as database:
            now = time.time()
            database.execute("DELETE FROM presence WHERE until < ?", (now,))
            deleted_count = database.execute(
                "DELETE FROM presence WHERE id = ?", (status.id,)
            ).rowcount
            row = (status.id, type(status).__name__, status.model_dump_json(), now + LEASE_SECONDS)
            database.execute("INSERT INTO presence VALUES (?, ?, ?, ?)", row)
        return bool(deleted_count)

    async def delete_heartbeat(self, status: Heartbeat) -> None:
        self._response_cache.execute_query("DELETE FROM presence WHERE id = ?", status.id)

    async def list_heartbeats[H: Heartbeat](self, status_class: type[H]) -> list[H]:
        query = "SELECT status FROM presence WHERE kind = ? AND until > ?"
        rows = self._response_cache.execute_query(query, status_class.__name__, time.time())
        return [status for (text,) in rows if (status := parse_heartbeat(status_class, text))]

    async def update_state[T](self, name: str, update: StateUpdate[T]) -> T:
        with self._response_cache.transaction() as database:
            row = database.execute("SELECT state FROM budgets WHERE name = ?", (name,)).fetchone()
            state, result = update(row[0] if row else "", time.time())
            database.execute("INSERT OR REPLACE INTO budgets VALUES (?, ?)", (name, state))
        return result

    async def read_states(self) -> tuple[dict[str, str], float]:
        states = dict(self._response_cache.execute_query("SELECT name, state FROM budgets"))
        return states, time.time()

    async def update_remote_state[T](self, name: str, update: StateUpdate[T]) -> T:
        _, result = update("", time.time())
        return result

    async def merge_mirrored_state[T](self, name: str, merge: StateUpdate[T]) -> T:
        return await self.update_state(name, merge)

    async def mark_mirror_stale(self, name: str) -> None:
        """Do nothing: this store's workers write to the response cache directly."""

    async def mark_mirror_current(self, name: str) -> None:
        """Do nothing: only a run on the remote store can merge what the mirror lacks."""

    async def is_state_stale(self, name: str) -> bool:
        return bool(self._response_cache.scan_metadata(get_stale_marker_key(name)))

    async def close(self) -> None:
        """Do nothing: the response cache is closed by the code that opened it."""
