"""Creates the event loop, and sets the process limits and GC thresholds that a run needs."""

import asyncio
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
lazy import resource

lazy import uvloop

from evalfleet.defaults import GC_THRESHOLDS
from evalfleet_schemas.errors import InputError

MIN_OPEN_FILES = 64
TARGET_OPEN_FILES = 65_536


def create_event_loop() -> asyncio.AbstractEventLoop:
    """Return a new loop, after raising the open-file limit: a request in flight holds a socket."""
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    with suppress(ValueError, OSError):
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        new_limit = TARGET_OPEN_FILES
        if hard_limit != resource.RLIM_INFINITY:
            new_limit = min(new_limit, hard_limit)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, new_limit), hard_limit))
    return uvloop.new_event_loop()


def check_open_file_limit() -> None:
    """Raise InputError if RLIMIT_NOFILE is too low even after `create_event_loop` raised it."""
    if sys.platform == "win32":
        return
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit != resource.RLIM_INFINITY and limit < MIN_OPEN_FILES:
        raise InputError(
            f"the limit on open files (ulimit -n) is {limit}, and each call in flight needs a "
            f"socket; raise the hard limit to at least {MIN_OPEN_FILES}"
        )


@contextmanager
def reduce_gc_frequency() -> Iterator[None]:
    """Apply `GC_THRESHOLDS`, and restore the caller's thresholds on exit."""
    previous_thresholds = gc.get_threshold()
    gc.set_threshold(*GC_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)
