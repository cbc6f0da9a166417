"""Measures a model's throughput, which `evalfleet plan` uses to estimate durations."""

import time

_MIN_DURATION_SECONDS = 0.02


class ThroughputMeter:
    """Measures the response rate over the later part of a run, to exclude the ramp-up."""

    def __init__(self) -> None:
        self._response_count = 0
        self._last_response_at = 0.0
        # Times and response counts. Each count is at least twice the previous one.
        self._checkpoints: list[tuple[float, int]] = []

    def record_responses(self, count: int) -> None:
        self._response_count += count
        self._last_response_at = time.monotonic()
        if not self._checkpoints or self._response_count >= 2 * self._checkpoints[-1][1]:
            self._checkpoints.append((self._last_response_at, self._response_count))

    @property
    def requests_per_second(self) -> float | None:
        if len(self._checkpoints) < 2:
            return None
        start_time, start_count = self._checkpoints[-2]
        duration = max(self._last_response_at - start_time, _MIN_DURATION_SECONDS)
        return (self._response_count - start_count) / duration
