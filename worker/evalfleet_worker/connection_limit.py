"""Keeps the requests in flight, each of which holds a socket, within the open file limit."""

import sys
from typing import Protocol
from weakref import WeakSet
lazy import resource

_RESERVED_FILE_COUNT = 40  # for the event loop, SQLite, Redis, imports and results


class ConnectionUser(Protocol):
    active_count: int


connection_users: WeakSet[ConnectionUser] = WeakSet()


def count_free_connections() -> int:
    """Return how many more requests this process may have in flight, over all models."""
    if sys.platform == "win32":
        return sys.maxsize
    file_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if file_limit == resource.RLIM_INFINITY:
        return sys.maxsize
    # Half, because the idle connections of one model stay open while another opens its own.
    capacity = max(1, (file_limit - _RESERVED_FILE_COUNT) // 2)
    return capacity - sum(user.active_count for user in connection_users.copy())
