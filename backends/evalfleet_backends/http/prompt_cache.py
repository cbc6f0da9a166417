"""Decides which requests get a cache breakpoint. Cache writes cost extra, and pay only if read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from evalfleet_schemas.messages import list_texts
from evalfleet_schemas.requests import Request, Response

MIN_PREFIX_BYTES = 1200  # a shorter prefix is below every provider's minimum token count
# After _MAX_MISSES consecutive writes without a read, only two consecutive requests in each
# _PROBE_INTERVAL get a breakpoint: one to write the cache, and one to read it.
_MAX_MISSES = 3
_PROBE_INTERVAL = 50


@dataclass
class PromptCacheEntry:
    """What is known about the provider's cache of one prefix."""

    request_count: int = 0
    miss_count: int = 0
    is_written: bool = False
    is_being_written: bool = False

    @property
    def needs_breakpoint(self) -> bool:
        if self.is_being_written:  # a concurrent write would be billed too
            return False
        return self.miss_count < _MAX_MISSES or self.request_count % _PROBE_INTERVAL < 2

    def record_response(self, response: Response) -> None:
        self.is_written = True
        if response.cached_tokens:
            self.miss_count = 0
        elif response.cache_write_tokens:
            self.miss_count += 1


def get_cacheable_prefix(request: Request) -> str:
    """Return the request's shared prefix, or "" if it is too short to be cached."""
    prefix = "".join(list_texts(request.messages))[: request.shared_prefix_length]
    return prefix if len(prefix.encode()) >= MIN_PREFIX_BYTES else ""


class PromptCachePolicy:
    def __init__(self) -> None:
        self._entries: dict[int, PromptCacheEntry] = {}  # by the hash of the prefix

    @contextmanager
    def acquire_entry(self, request: Request) -> Iterator[PromptCacheEntry | None]:
        """Yield the entry of the request's prefix, or None if it is to have no breakpoint."""
        prefix = get_cacheable_prefix(request)
        if not prefix:
            yield None
            return
        entry = self._entries.setdefault(hash(prefix), PromptCacheEntry())
        entry.request_count += 1
        if not entry.needs_breakpoint:
            yield None
        elif entry.is_written:
            yield entry
        else:
            entry.is_being_written = True
            try:
                yield entry
            finally:
                entry.is_being_written = False
