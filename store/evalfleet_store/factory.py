"""Opens a `RedisStore` if a Redis URL is given, and otherwise a `LocalStore`."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing

from evalfleet_store.cache_admin import CacheAdmin
from evalfleet_store.local_store import LocalStore
from evalfleet_store.protocols import Store
from evalfleet_store.response_cache import ResponseCache
lazy from evalfleet_store.redis_store import RedisStore


@asynccontextmanager
async def open_store(
    redis_url: str | None, response_cache: ResponseCache | None = None
) -> AsyncIterator[Store]:
    """Open a store. A `response_cache` that is passed in stays open afterwards."""
    store: Store
    with ExitStack() as stack:
        if redis_url:
            store = await RedisStore.connect(redis_url, response_cache)
        else:
            store = LocalStore(response_cache or stack.enter_context(closing(ResponseCache())))
        try:
            yield store
        finally:
            await store.close()


@asynccontextmanager
async def open_cache_admins(redis_url: str | None) -> AsyncIterator[list[CacheAdmin]]:
    """Open bulk access to each database of responses that a run reads, the store's own first."""
    with closing(ResponseCache()) as response_cache:
        async with open_store(redis_url, response_cache) as store:
            yield store.list_cache_admins()
