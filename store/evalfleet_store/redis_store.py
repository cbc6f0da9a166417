"""`RedisStore`, which many machines share: Redis for the data, and RQ for the queue."""

import asyncio
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from pydantic import ValidationError
from redis.exceptions import ClusterCrossSlotError, ClusterDownError

from evalfleet_schemas.errors import InputError, StoreUnavailableError
from evalfleet_schemas.heartbeat import LEASE_SECONDS, Heartbeat, parse_heartbeat
from evalfleet_schemas.requests import STORAGE_FORMAT, CompletionEvent, Response
from evalfleet_store.cache_admin import REDIS_RESPONSES_KEY, CacheAdmin, RedisCacheAdmin
from evalfleet_store.local_store import LocalStore, get_stale_marker_key
from evalfleet_store.protocols import CLAIM_CACHED, CLAIM_TAKEN, POISON_CRASH_COUNT, StateUpdate
from evalfleet_store.redis_connection import RedisConnection
from evalfleet_store.response_cache import ResponseCache
from evalfleet_store.rq_queue import RqQueue

_FORMAT_KEY = "evalfleet:format"
_CLAIMS_KEY = "evalfleet:claims"  # a hash: cache key -> "CRASH_COUNT WORKER_ID"
_STATES_KEY = "evalfleet:budgets"  # a hash: name -> state
_HEARTBEAT_PREFIX = "evalfleet:alive:"  # before a process id: its status, until its lease ends
_COMPLETIONS_PREFIX = "evalfleet:outcomes:"  # before a run id: a list of completion events

_COMPLETIONS_TTL_SECONDS = 3600
_MAX_COMPLETIONS_PER_READ = 10_000
_MAX_CONFLICT_DELAY_SECONDS = 0.005

# Lua scripts. Many keys are passed as one string, since encoding arguments is most of a client's
# CPU time. The comment above each script lists its ARGV.

# Lines of "KEY RESPONSE_JSON"; the completion event.
_SAVE_RESULTS_SCRIPT = f"""
for key, response in string.gmatch(ARGV[1], '(%S+) ([^\\n]+)') do
  redis.call('HSETNX', '{REDIS_RESPONSES_KEY}', key, response)
end
redis.call('SETNX', '{_FORMAT_KEY}', {STORAGE_FORMAT})
redis.call('RPUSH', KEYS[1], ARGV[2])
redis.call('EXPIRE', KEYS[1], {_COMPLETIONS_TTL_SECONDS})
"""
# The number of events that were read; the last of them.
_ACKNOWLEDGE_COMPLETIONS_SCRIPT = """
if redis.call('LINDEX', KEYS[1], ARGV[1] - 1) == ARGV[2] then
  redis.call('LTRIM', KEYS[1], ARGV[1], -1)
end
"""
# The worker id; space-separated keys; 1 to include poison requests.
_CLAIM_KEYS_SCRIPT = f"""
local results = {{}}
for key in string.gmatch(ARGV[2], '%S+') do
  local claim = redis.call('HGET', '{_CLAIMS_KEY}', key) or ''
  local crash_count, owner_id = string.match(claim, '^(%d+) (.+)')
  crash_count = tonumber(crash_count) or 0
  if redis.call('HEXISTS', '{REDIS_RESPONSES_KEY}', key) == 1 then
    crash_count = {CLAIM_CACHED}
  elseif owner_id and owner_id ~= ARGV[1] then
    local is_alive = redis.call('EXISTS', '{_HEARTBEAT_PREFIX}' .. owner_id) == 1
    crash_count = is_alive and {CLAIM_TAKEN} or crash_count + 1
  end
  if crash_count >= 0 and (ARGV[3] == '1' or crash_count < {POISON_CRASH_COUNT}) then
    redis.call('HSET', '{_CLAIMS_KEY}', key, crash_count .. ' ' .. ARGV[1])
  end
  results[#results + 1] = crash_count
end
return results
"""
# The worker id; space-separated keys.
_RELEASE_KEYS_SCRIPT = f"""
for key in string.gmatch(ARGV[2], '%S+') do
  if string.match(redis.call('HGET', '{_CLAIMS_KEY}', key) or '', '^%d+ (.+)') == ARGV[1] then
    redis.call('HDEL', '{_CLAIMS_KEY}', key)
  end
end
"""
# The process id; its status.
_PUBLISH_HEARTBEAT_SCRIPT = f"""
local lease_ms = {int(LEASE_SECONDS * 1000)}
local previous = redis.call('SET', '{_HEARTBEAT_PREFIX}' .. ARGV[1], ARGV[2], 'PX', lease_ms, 'GET')
redis.call('SADD', KEYS[1], ARGV[1])
return previous and 1 or 0
"""
_LIST_HEARTBEATS_SCRIPT = f"""
local statuses = {{}}
for _, id in ipairs(redis.call('SMEMBERS', KEYS[1])) do
  local status = redis.call('GET', '{_HEARTBEAT_PREFIX}' .. id)
  if status then statuses[#statuses + 1] = status else redis.call('SREM', KEYS[1], id) end
end
return statuses
"""
# The name of the state.
_READ_STATE_SCRIPT = f"""
local state = redis.call('HGET', '{_STATES_KEY}', ARGV[1]) or ''
return {{state, redis.sha1hex(state), redis.call('TIME')}}
"""
# The name of the state; the SHA-1 that it must still have; its new value.
_SWAP_STATE_SCRIPT = f"""
if redis.sha1hex(redis.call('HGET', '{_STATES_KEY}', ARGV[1]) or '') ~= ARGV[2] then return 0 end
redis.call('HSET', '{_STATES_KEY}', ARGV[1], ARGV[3])
return 1
"""


class RedisStore:
    """A `Store` in Redis.

    A scheduler passes its `response_cache`, which is searched before Redis and receives a copy of
    each response that is read. A worker has none, and calls no method that needs it.
    """

    def __init__(self, url: str, response_cache: ResponseCache | None = None) -> None:
        self.connection = RedisConnection(url)
        self.queue = RqQueue(self.connection)
        self._response_cache = response_cache
        self._redis: Any = self.connection.async_client
        self._scripts: dict[str, Any] = {}

    @classmethod
    async def connect(cls, url: str, response_cache: ResponseCache | None = None) -> Self:
        """Raise InputError if the server is unreachable, a cluster, or of another format."""
        store = cls(url, response_cache)
        try:
            with store.connection.translate_errors():
                await store._reject_cluster()
                stored_format = await store._redis.get(_FORMAT_KEY)
            if stored_format not in (None, str(STORAGE_FORMAT).encode()):
                raise StoreUnavailableError(
                    f"Redis at {store.connection.address} has answers in storage format "
                    f"{stored_format.decode()}, but this version reads format {STORAGE_FORMAT}; "
                    "upgrade evalfleet"
                )
        except StoreUnavailableError as error:
            await store.close()
            raise InputError(str(error)) from None
        return store

    async def _reject_cluster(self) -> None:
        """Send a command on keys in two hash slots, which fails on a cluster, even via a proxy."""
        try:
            await self._redis.exists(_FORMAT_KEY, _CLAIMS_KEY)
        except ClusterCrossSlotError, ClusterDownError:
            raise StoreUnavailableError(
                f"Redis at {self.connection.address} is a Redis Cluster, which RQ does not "
                "support; use a single server (on Azure Managed Redis, the non-clustered policy)"
            ) from None

    async def _run_script(self, script: str, *args: object, key: str | None = None) -> Any:
        if script not in self._scripts:
            self._scripts[script] = self._redis.register_script(script)
        with self.connection.translate_errors():
            return await self._scripts[script]([key] if key else [], args)

    async def find_cached_keys(self, keys: Sequence[str]) -> set[str]:
        assert self._response_cache is not None
        cached_keys = self._response_cache.find_cached_keys(keys)
        if missing_keys := [key for key in keys if key not in cached_keys]:
            with self.connection.translate_errors():
                texts = await self._redis.hmget(REDIS_RESPONSES_KEY, missing_keys)
            pairs = zip(missing_keys, texts, strict=True)
            responses = {
                key: text.decode() for key, text in pairs if text and _is_valid_response(text)
            }
            if responses:
                self._response_cache.insert_responses(responses.items())
            cached_keys.update(responses)
        return cached_keys

    async def save_results(
        self, run_id: str, responses: Mapping[str, str], errors_by_key: Mapping[str, str]
    ) -> None:
        lines = "\n".join(f"{key} {response_json}" for key, response_json in responses.items())
        completion = CompletionEvent(
            succeeded_keys=list(responses), errors_by_key=dict(errors_by_key)
        )
        await self._run_script(
            _SAVE_RESULTS_SCRIPT,
            lines,
            completion.model_dump_json(),
            key=_COMPLETIONS_PREFIX + run_id,
        )

    async def delete_responses(self, keys: Sequence[str]) -> None:
        assert self._response_cache is not None
        with self.connection.translate_errors():
            await self._redis.hdel(REDIS_RESPONSES_KEY, *keys)
        self._response_cache.delete_responses(keys)

    async def pop_completions(self, run_id: str) -> list[CompletionEvent]:
        with self.connection.translate_errors():
            texts = await self._redis.lrange(
                _COMPLETIONS_PREFIX + run_id, 0, _MAX_COMPLETIONS_PER_READ - 1
            )
        if not texts:
            return []
        completions = [CompletionEvent.model_validate_json(text) for text in texts]
        # A response counts once it is in the response cache. If Redis has just lost it, the
        # scheduler requests it again.
        cached_keys = await self.find_cached_keys(
            [*completion.succeeded_keys for completion in completions]
        )
        # Events are removed only once they are read. If this fails, they are delivered again.
        with suppress(StoreUnavailableError):
            await self._run_script(
                _ACKNOWLEDGE_COMPLETIONS_SCRIPT,
                len(texts),
                texts[-1],
                key=_COMPLETIONS_PREFIX + run_id,
            )
        return [
            CompletionEvent(
                succeeded_keys=[key for key in completion.succeeded_keys if key in cached_keys],
                errors_by_key=completion.errors_by_key,
            )
            for completion in completions
        ]

    def list_cache_admins(self) -> list[CacheAdmin]:
        cache_admins: list[CacheAdmin] = [RedisCacheAdmin(self.connection)]
        if self._response_cache:
            cache_admins += LocalStore(self._response_cache).list_cache_admins()
        return cache_admins

    async def claim_keys(
        self, worker_id: str, keys: Sequence[str], include_poison: bool = False
    ) -> list[int]:
        return list(
            await self._run_script(
                _CLAIM_KEYS_SCRIPT, worker_id, " ".join(keys), int(include_poison)
            )
        )

    async def release_keys(self, worker_id: str, keys: Sequence[str]) -> None:
        await self._run_script(_RELEASE_KEYS_SCRIPT, worker_id, " ".join(keys))

    async def publish_heartbeat(self, status: Heartbeat) -> bool:
        id_set_key = f"evalfleet:{type(status).__name__}"
        return bool(
            await self._run_script(
                _PUBLISH_HEARTBEAT_SCRIPT, status.id, status.model_dump_json(), key=id_set_key
            )
        )

    async def delete_heartbeat(self, status: Heartbeat) -> None:
        with self.connection.translate_errors():
            await self._redis.delete(_HEARTBEAT_PREFIX + status.id, _COMPLETIONS_PREFIX + status.id)

    async def list_heartbeats[H: Heartbeat](self, status_class: type[H]) -> list[H]:
        texts = await self._run_script(
            _LIST_HEARTBEATS_SCRIPT, key=f"evalfleet:{status_class.__name__}"
        )
        return [status for text in texts if (status := parse_heartbeat(status_class, text))]

    async def update_state[T](self, name: str, update: StateUpdate[T]) -> T:
        """Compare and swap, and retry after a random delay if another process wrote first."""
        while True:
            old_state, digest, (seconds, microseconds) = await self._run_script(
                _READ_STATE_SCRIPT, name
            )
            new_state, result = update(old_state.decode(), int(seconds) + int(microseconds) / 1e6)
            if await self._run_script(_SWAP_STATE_SCRIPT, name, digest, new_state):
                return result
            await asyncio.sleep(random.uniform(0, _MAX_CONFLICT_DELAY_SECONDS))

    async def read_states(self) -> tuple[dict[str, str], float]:
        with self.connection.translate_errors():
            encoded_states = await self._redis.hgetall(_STATES_KEY)
            seconds, microseconds = await self._redis.time()
        states = {name.decode(): state.decode() for name, state in encoded_states.items()}
        return states, seconds + microseconds / 1e6

    async def update_remote_state[T](self, name: str, update: StateUpdate[T]) -> T:
        return await self.update_state(name, update)

    async def merge_mirrored_state[T](self, name: str, merge: StateUpdate[T]) -> T:
        assert self._response_cache is not None
        mirror = LocalStore(self._response_cache)
        await mirror.update_state(name, merge)
        try:
            return await self.update_state(name, merge)
        finally:
            await mirror.update_state(name, merge)

    async def mark_mirror_stale(self, name: str) -> None:
        assert self._response_cache is not None
        self._response_cache.set_metadata(get_stale_marker_key(name), "")

    async def mark_mirror_current(self, name: str) -> None:
        assert self._response_cache is not None
        self._response_cache.set_metadata(get_stale_marker_key(name), None)

    async def is_state_stale(self, name: str) -> bool:
        return False

    async def close(self) -> None:
        await self.queue.close()
        await self.connection.close()


def _is_valid_response(text: bytes) -> bool:
    try:
        Response.model_validate_json(text)
    except ValidationError:
        return False
    return True
