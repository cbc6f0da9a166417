"""Configures logging. structlog is imported at the first log line, so short runs never load it."""

from collections.abc import Mapping
from functools import cache
from typing import Any

lazy import structlog

from evalfleet.cli.streams import get_error_stream
from evalfleet.cli.terminal import escape_control_characters

# Set by the command line only: a program that uses the Python API keeps its own configuration.
_log_format: str | None = None


def set_log_format(log_format: str) -> None:
    """Select "text" or "json". This must precede the first call of `get_logger`."""
    global _log_format
    _log_format = log_format


@cache
def get_logger() -> Any:
    if _log_format:
        _configure_structlog(_log_format)
    if structlog.is_configured():
        return structlog.wrap_logger(None)
    # By default structlog would write to the calling program's standard output.
    return structlog.wrap_logger(structlog.PrintLogger(get_error_stream()))


def _configure_structlog(log_format: str) -> None:
    renderer: structlog.typing.Processor
    if log_format == "json":
        timestamper = structlog.processors.TimeStamper("iso", utc=True)
        renderer = structlog.processors.JSONRenderer()
    else:
        timestamper = structlog.processors.TimeStamper("%H:%M:%S", utc=False)
        renderer = structlog.dev.ConsoleRenderer(
            colors=False, pad_level=False, sort_keys=False, pad_event_to=0
        )
    structlog.configure(
        [structlog.processors.add_log_level, timestamper, _escape_event_strings, renderer],
        wrapper_class=structlog.make_filtering_bound_logger("info"),
        logger_factory=lambda: structlog.PrintLogger(get_error_stream()),
    )


def _escape_event_strings(logger: object, level: str, event: Mapping[str, Any]) -> dict[str, Any]:
    """A structlog processor that escapes the control characters in each string value."""
    return {
        key: escape_control_characters(value) if isinstance(value, str) else value
        for key, value in event.items()
    }
