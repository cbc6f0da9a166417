"""The state that a worker shares with its queue consumers and their request executors."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from asyncio_throttle.throttler import Throttler

from evalfleet_backends.errors import BackendError
from evalfleet_schemas.requests import Chunk
from evalfleet_store.protocols import Store
from evalfleet_worker.response_writer import ResponseWriter
from evalfleet_worker.spend_limiter import SpendLimiter


@dataclass(frozen=True)
class WorkerContext:
    """The dependencies that all consumers of one worker share. The callbacks are `Worker`'s."""

    worker_id: str
    store: Store
    response_writer: ResponseWriter
    has_valid_lease: Callable[[], bool]
    # Returns the limiter of the chunk's run, or None if the worker does not serve the chunk.
    get_spend_limiter: Callable[[Chunk], Awaitable[SpendLimiter | None]]
    stop_serving: Callable[[Chunk, BackendError], None]
    throttler: Throttler | None  # enforces --max-rps
    is_run_nearly_done: Callable[[str], bool]


@dataclass(eq=False)
class LeasedChunk:
    """A chunk that this worker has dequeued."""

    chunk: Chunk
    spend_limiter: SpendLimiter | None = None  # set once the worker is known to serve the chunk
    is_dropped: bool = False
    # The request tasks that have no billed request in flight and no response to store.
    cancellable_tasks: set[asyncio.Task[Any]] = field(default_factory=set)

    def drop(self) -> None:
        """Send no more of the chunk's requests. Billed requests in flight finish and are stored."""
        self.is_dropped = True
        for task in self.cancellable_tasks:
            task.cancel()
