"""Formats scores, with more or fewer decimals for a metric in the units of the gold values."""

import math
from collections.abc import Iterable

DEFAULT_DECIMAL_COUNT = 3
_MAX_DECIMAL_COUNT = 12


def choose_decimal_count(is_bounded: bool, values: Iterable[float | None]) -> int:
    """Return the decimals that show three significant digits of every value of a metric."""
    smallest = min((abs(value) for value in values if value), default=1)
    if is_bounded or 0.1 <= smallest < 1000:
        return DEFAULT_DECIMAL_COUNT
    return min(_MAX_DECIMAL_COUNT, max(0, 2 - math.floor(math.log10(smallest))))


def format_score(value: float | None, decimal_count: int = DEFAULT_DECIMAL_COUNT) -> str:
    return "-" if value is None else f"{value:.{decimal_count}f}"
