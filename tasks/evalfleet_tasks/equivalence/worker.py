"""Subprocess entry point: answers each JSON line `[prediction, gold, timeout]` with a boolean.

The process exits when a comparison exceeds a limit. An in-process timeout would not do: signal
handlers run only on the main thread, and not during one long integer operation.
"""

import faulthandler
import json
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from evalfleet_tasks.equivalence.symbolic import compare_symbolically

MAX_MEMORY_BYTES = 2**30


def limit_memory() -> None:
    if sys.platform == "linux":  # other systems do not enforce RLIMIT_AS
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
        if soft_limit == resource.RLIM_INFINITY or soft_limit > MAX_MEMORY_BYTES:
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, hard_limit))

    # math-verify catches MemoryError and reports "not equivalent", so intercept it when raised.
    monitoring = sys.monitoring
    monitoring.use_tool_id(monitoring.OPTIMIZER_ID, "evalfleet")
    monitoring.register_callback(monitoring.OPTIMIZER_ID, monitoring.events.RAISE, exit_on_overflow)
    monitoring.set_events(monitoring.OPTIMIZER_ID, monitoring.events.RAISE)


def exit_on_overflow(code: object, offset: int, error: BaseException) -> None:
    if isinstance(error, MemoryError | RecursionError):
        os._exit(1)


@contextmanager
def limit_time(seconds: float) -> Iterator[None]:
    """Terminate the process after `seconds` of CPU time, or of elapsed time on Windows."""
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(seconds, exit=True)
        yield
        faulthandler.cancel_dump_traceback_later()
    else:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        yield
        signal.setitimer(signal.ITIMER_PROF, 0)


def main() -> None:
    logging.disable()
    sys.set_int_max_str_digits(0)
    responses, sys.stdout = sys.stdout, sys.stderr  # libraries must not print into the protocol
    limit_memory()
    print("ready", file=responses, flush=True)
    for line in sys.stdin:
        prediction, gold, timeout = json.loads(line)
        with limit_time(timeout):
            is_equivalent = compare_symbolically(prediction, gold)
        print(json.dumps(is_equivalent), file=responses, flush=True)


if __name__ == "__main__":
    main()
