"""Redis clients, and the translation of their errors into messages without the password."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff

from evalfleet_schemas.errors import InputError, StoreUnavailableError

_MAX_ERROR_LENGTH = 300
_CLIENT_OPTIONS: dict[str, Any] = {
    "socket_timeout": 5,
    "socket_connect_timeout": 5,
    "max_connections": 10_000,
}


class RedisConnection:
    """One server, through an async client for the hot path and a blocking one for RQ."""

    def __init__(self, url: str) -> None:
        try:
            url_parts = urlsplit(url)
            if "@" in url_parts.path + url_parts.query + url_parts.fragment:
                raise ValueError("part of the password would be parsed as the address")
            self.address = (
                f"{url_parts.scheme}://{url_parts.netloc.rpartition('@')[2]}{url_parts.path}"
            )
            self._password = unquote(url_parts.password or "")
            # Only callers know which operations are safe to retry, so the clients never do.
            self.async_client = redis.asyncio.Redis.from_url(
                url, retry=redis.asyncio.retry.Retry(NoBackoff(), 0), **_CLIENT_OPTIONS
            )
            self.sync_client = redis.Redis.from_url(
                url, retry=redis.retry.Retry(NoBackoff(), 0), **_CLIENT_OPTIONS
            )
        except ValueError:
            raise InputError(
                "the Redis URL is not of the form redis://[user:password@]host[:port][/db], "
                "or rediss:// for TLS; percent-encode any of /?#@ in the password"
            ) from None

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise Redis and socket errors as StoreUnavailableError, with the password masked."""
        try:
            yield
        except (redis.RedisError, OSError) as error:
            message = str(error).replace(self._password or "\0", "***")
            if isinstance(error, redis.OutOfMemoryError) or "maxmemory" in message:
                message = (
                    "out of memory; raise its maxmemory, or run `evalfleet cache prune --redis`"
                )
            raise StoreUnavailableError(
                f"Redis at {self.address}: {message[:_MAX_ERROR_LENGTH]}"
            ) from None

    async def close(self) -> None:
        await self.async_client.aclose()
        self.sync_client.close()
