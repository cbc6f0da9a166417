"""The time and memory that one rendering of a template may use."""

import time
from collections.abc import ItemsView, KeysView, ValuesView
from contextvars import ContextVar
from typing import Any

MAX_VALUE_SIZE = 20_000_000  # characters of the output, or of any intermediate value
MAX_TOTAL_SIZE = 250_000_000  # characters of all intermediate values together
MAX_INTEGER_BITS = 2**16
MAX_CPU_SECONDS = 2.0
ELEMENT_SIZE = 8  # characters counted for each element of a container, beside its content

_LARGE_VALUE_SIZE = 1_000_000
_MAX_CACHED_SIZES = 16
_CLOCK_INTERVAL_SECONDS = 0.05
_CONTAINERS = (list, tuple, set, frozenset, KeysView, ValuesView, ItemsView)


class TemplateError(Exception):
    """A template is invalid, or cannot be rendered for an item."""


def check_value_size(size: int) -> None:
    if size > MAX_VALUE_SIZE:
        raise TemplateError(
            f"a value in the template is too large: the limit is {MAX_VALUE_SIZE:,} characters"
        )


def check_integer_bits(bit_count: int) -> None:
    if bit_count > MAX_INTEGER_BITS:
        raise TemplateError(
            f"a number in the template is too large: the limit is {MAX_INTEGER_BITS:,} bits"
        )


class RenderBudget:
    def __init__(self) -> None:
        self._next_clock_check = time.monotonic() + _CLOCK_INTERVAL_SECONDS
        self._cpu_deadline: float | None = None
        self._total_size = 0
        self._cached_sizes: dict[int, tuple[Any, int]] = {}

    def check_deadline(self) -> None:
        """Limit CPU time, so that load cannot fail a template. That clock is slow to read."""
        if time.monotonic() < self._next_clock_check:
            return
        if self._cpu_deadline is None:
            self._cpu_deadline = time.thread_time() + MAX_CPU_SECONDS
        if time.thread_time() > self._cpu_deadline:
            raise TemplateError(f"the template exceeded the time limit of {MAX_CPU_SECONDS:g} s")
        self._next_clock_check = time.monotonic() + _CLOCK_INTERVAL_SECONDS

    def charge_size(self, size: int) -> None:
        self._total_size += size
        if size > MAX_VALUE_SIZE:
            check_value_size(size)
        if self._total_size > MAX_TOTAL_SIZE:
            raise TemplateError(
                "the template's values are too large: "
                f"the limit is {MAX_TOTAL_SIZE:,} characters in total"
            )
        self.check_deadline()

    def charge_copy(self, size: int) -> None:
        """Small copies are free: appending to a string in a loop releases each previous one."""
        if size > _LARGE_VALUE_SIZE:
            self.charge_size(size)

    def cache_size(self, container: Any, size: int) -> None:
        """Cache `size`, so that appending to a list in a loop does not remeasure its elements."""
        if len(self._cached_sizes) > _MAX_CACHED_SIZES:
            del self._cached_sizes[next(iter(self._cached_sizes))]
        self._cached_sizes[id(container)] = container, size  # the reference keeps the id unique

    def measure_size(self, value: Any) -> int:
        """Approximate len(str(value)). A value that is referenced twice counts twice."""
        if isinstance(value, str | bytes):
            return len(value)
        if isinstance(value, int):
            check_integer_bits(value.bit_length())
            return value.bit_length() // 3
        if cached := self._cached_sizes.get(id(value)):
            return cached[1]
        if isinstance(value, dict):
            value = [*value, *value.values()]
        elif not isinstance(value, _CONTAINERS):
            return 0
        self.check_deadline()
        size = ELEMENT_SIZE * len(value)
        for element in value:
            if size > MAX_VALUE_SIZE:
                break
            size += len(element) if type(element) is str else self.measure_size(element)
        return size


# Unset during compilation, where the LookupError stops Jinja from folding a checked operation.
current_budget: ContextVar[RenderBudget] = ContextVar("current_budget")
