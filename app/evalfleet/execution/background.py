"""Runs a coroutine on its own thread and event loop, for synchronous and async callers."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from typing import Any

from evalfleet.execution.event_loop import create_event_loop, reduce_gc_frequency

type CoroutineFactory[T] = Callable[[], Coroutine[Any, Any, T]]


class _BackgroundTask[T]:
    def __init__(self, create_coroutine: CoroutineFactory[T]) -> None:
        self.future: Future[T] = Future()
        self._loop = create_event_loop()
        self._task = self._loop.create_task(create_coroutine())
        threading.Thread(
            target=self._run_loop, name="evalfleet", context=contextvars.copy_context()
        ).start()

    def cancel(self) -> None:
        with suppress(RuntimeError):  # the task has finished, and its loop is closed
            self._loop.call_soon_threadsafe(self._task.cancel)

    def _run_loop(self) -> None:
        try:
            with closing(self._loop):
                result = self._loop.run_until_complete(self._task)
        except BaseException as error:
            self.future.set_exception(error)
        else:
            self.future.set_result(result)


def run_in_background[T](create_coroutine: CoroutineFactory[T]) -> T:
    """Block until the coroutine ends. Each KeyboardInterrupt cancels it, and is raised after it."""
    with reduce_gc_frequency():
        task = _BackgroundTask(create_coroutine)
        interrupt = None
        while not task.future.done():
            try:
                # With Polars loaded, SIGINT does not interrupt a wait without a timeout.
                wait([task.future], timeout=0.1)
            except KeyboardInterrupt as error:
                interrupt = error
                task.cancel()
    if interrupt:
        raise interrupt
    return task.future.result()


async def await_in_background[T](create_coroutine: CoroutineFactory[T]) -> T:
    """Await the coroutine. A first cancellation waits for its cleanup; a second one does not."""
    task = _BackgroundTask(create_coroutine)
    completion = asyncio.wrap_future(task.future)
    # Mark the exception as retrieved: after a cancellation nothing reads the result.
    completion.add_done_callback(lambda future: future.cancelled() or future.exception())
    try:
        await asyncio.wait([completion])
    except asyncio.CancelledError:
        task.cancel()
        try:
            await asyncio.wait([completion])
        finally:
            task.cancel()
        raise
    return completion.result()
