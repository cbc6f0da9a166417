"""Graceful shutdown on SIGINT, SIGTERM and SIGHUP."""

import asyncio
import signal
import sys
from collections.abc import Callable

from evalfleet.cli.log_config import get_logger


def install_signal_handlers(stop: Callable[[], object], abort: Callable[[], object]) -> None:
    """Call `stop` on SIGHUP and on the first SIGINT or SIGTERM, and `abort` on later ones."""
    loop = asyncio.get_running_loop()
    was_interrupted = False

    def handle_interrupt() -> None:
        nonlocal was_interrupted
        if was_interrupted:
            abort()
            return
        was_interrupted = True
        get_logger().warning(
            "stopping: waiting for the calls in flight; press Ctrl-C again to cancel them"
        )
        stop()

    def handle_hangup() -> None:
        # A closing terminal often sends SIGHUP twice, so it never escalates to `abort`.
        get_logger().warning("stopping after SIGHUP: waiting for the calls in flight")
        stop()

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        if sys.platform == "win32":
            signal.signal(signal_number, lambda *_: loop.call_soon_threadsafe(handle_interrupt))
        else:
            loop.add_signal_handler(signal_number, handle_interrupt)
    # Under nohup SIGHUP is ignored, and must stay so.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        loop.add_signal_handler(signal.SIGHUP, handle_hangup)
