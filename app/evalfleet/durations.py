"""Parses and formats durations such as `90s` and `2d`."""

import re

_SECONDS_BY_SUFFIX = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(text: str) -> float:
    """Return the duration in seconds, which is also the default unit. Raises ValueError."""
    match = re.fullmatch(r"(\d*\.?\d+) ?([smhd]?)", text)
    if not match:
        raise ValueError(f"{text!r} is not a duration such as 90s, 10m, 3h or 2d")
    return float(match[1]) * _SECONDS_BY_SUFFIX[match[2]]


def format_duration(seconds: float) -> str:
    """Round to the largest unit in which the duration is at least 2."""
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} s"
