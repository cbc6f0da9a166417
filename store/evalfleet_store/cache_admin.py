"""Bulk scan, insert and delete of stored responses, in SQLite or Redis, for `evalfleet cache`."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from evalfleet_store.response_cache import ResponseCache
lazy from evalfleet_store.redis_connection import RedisConnection

type CacheEntries = Sequence[tuple[str, str]]  # cache keys and the JSON of their responses
ENTRIES_PER_BATCH = 5000
REDIS_RESPONSES_KEY = "evalfleet:answers"  # a Redis hash, by cache key


class CacheAdmin(Protocol):
    address: str

    def scan_responses(self) -> Iterator[CacheEntries]: ...

    def insert_responses(self, entries: CacheEntries) -> int:
        """Insert the responses whose keys are new, and return their count."""

    def delete_responses(self, keys: Sequence[str]) -> None: ...


class SqliteCacheAdmin:
    def __init__(self, response_cache: ResponseCache) -> None:
        self.address = str(response_cache.path)
        self._response_cache = response_cache

    def scan_responses(self) -> Iterator[CacheEntries]:
        query = "SELECT key, answer FROM answers WHERE key > ? ORDER BY key LIMIT ?"
        last_key = ""
        while batch := self._response_cache.execute_query(query, last_key, ENTRIES_PER_BATCH):
            yield batch
            last_key = batch[-1][0]

    def insert_responses(self, entries: CacheEntries) -> int:
        return self._response_cache.insert_responses(entries)

    def delete_responses(self, keys: Sequence[str]) -> None:
        self._response_cache.delete_responses(keys)
        self._response_cache.execute_query("VACUUM")


class RedisCacheAdmin:
    def __init__(self, connection: RedisConnection) -> None:
        self.address = connection.address
        self._translate_errors = connection.translate_errors
        self._redis: Any = connection.sync_client

    def scan_responses(self) -> Iterator[CacheEntries]:
        cursor = None
        seen_keys: set[bytes] = set()
        while cursor != 0:
            with self._translate_errors():
                cursor, page = self._redis.hscan(
                    REDIS_RESPONSES_KEY, cursor or 0, count=ENTRIES_PER_BATCH
                )
            # HSCAN may return a key twice.
            yield [
                (key.decode(), text.decode()) for key, text in page.items() if key not in seen_keys
            ]
            seen_keys.update(page)

    def insert_responses(self, entries: CacheEntries) -> int:
        pipeline = self._redis.pipeline(transaction=False)
        for key, response_json in entries:
            pipeline.hsetnx(REDIS_RESPONSES_KEY, key, response_json)
        with self._translate_errors():
            return sum(pipeline.execute())

    def delete_responses(self, keys: Sequence[str]) -> None:
        with self._translate_errors():
            for start in range(0, len(keys), ENTRIES_PER_BATCH):
                self._redis.hdel(REDIS_RESPONSES_KEY, *keys[start : start + ENTRIES_PER_BATCH])
