"""Standard streams that can be closed at any time without ending a run."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

lazy from evalfleet_schemas.errors import EvalfleetError

# A hung-up terminal gives EIO, and a closed pipe on Windows EINVAL.
_DISCONNECTED_ERRNOS = (errno.EPIPE, errno.EIO, errno.EBADF, errno.ECONNRESET, errno.EINVAL)


class TolerantStream:
    """Proxy for a text stream that discards output once the stream is closed or disconnected.

    Other failures, such as a full disk, are raised only if `is_essential` is true.
    """

    def __init__(self, stream: TextIO | None, is_essential: bool = False) -> None:
        self._stream = io.StringIO() if stream is None else stream
        self._is_essential = is_essential

    def write(self, text: str, /) -> int:
        self._call_method("write", text)
        return len(text)

    def flush(self) -> None:
        self._call_method("flush")

    def isatty(self) -> bool:
        return not self._stream.closed and self._stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _call_method(self, name: str, *arguments: str) -> None:
        if self._stream.closed:
            return
        try:
            getattr(self._stream, name)(*arguments)
        except OSError as error:
            if self._is_essential and error.errno not in _DISCONNECTED_ERRNOS:
                raise EvalfleetError(f"cannot write to standard output: {error}") from None


def get_error_stream() -> TextIO:
    return cast(TextIO, TolerantStream(sys.stderr))


@contextmanager
def protect_standard_streams() -> Iterator[None]:
    """Replace sys.stdout and sys.stderr with tolerant proxies. For the command line only."""
    _reserve_standard_descriptors()
    original_streams = [stream for stream in (sys.stdout, sys.stderr) if stream is not None]
    for stream in original_streams:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    output = cast(TextIO, TolerantStream(sys.stdout, is_essential=True))
    try:
        with redirect_stdout(output), redirect_stderr(get_error_stream()):
            yield
    finally:
        for stream in original_streams:
            _flush_or_discard(stream)


def _reserve_standard_descriptors() -> None:
    """Open the null device on closed descriptors 0 to 2, so that no socket or file gets one."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _flush_or_discard(stream: TextIO) -> None:
    """Flush, or else redirect to the null device: a failed flush at exit would give status 120."""
    try:
        if not stream.closed:
            stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
