"""The concurrency limit for a model without a configured one, adapted to latency and errors."""

MIN_CONCURRENCY = 8
MAX_CONCURRENCY = 4096

# The slowdown is the recent latency divided by the baseline latency.
_MAX_SLOWDOWN_FOR_FAST_INCREASE = 1.4
_MAX_SLOWDOWN_FOR_INCREASE = 2
_MIN_SLOWDOWN_FOR_DECREASE = 3
_LATENCY_JITTER_SECONDS = 0.02  # added to the baseline, so that a very fast server seems no slower
_OVERLOAD_SLOWDOWN = 5
_OVERLOAD_EXTRA_SECONDS = 5

# The changes to the limit for each response.
_FAST_INCREASE = 1
_SLOW_INCREASE = 0.3
_LATENCY_DECREASE = 0.5

# The moving averages: their lengths in responses, and the error rate's weight of one response.
_BASELINE_SAMPLE_COUNT = 32
_RECENT_SAMPLE_COUNT = 8
_ERROR_RATE_WEIGHT = 0.05
_MAX_ERROR_RATE_FOR_INCREASE = 0.25
_OVERLOAD_ERROR_RATE = 0.4

_BURSTS_PER_SECOND = 100
_MIN_LATENCY_SECONDS = 0.001


class AdaptiveConcurrencyLimit:
    """Raises the limit until more concurrency only adds latency or errors."""

    def __init__(self) -> None:
        self.limit = float(MIN_CONCURRENCY)
        self._baseline_latency = 0.0  # the mean with at most MIN_CONCURRENCY requests in flight
        self._baseline_sample_count = 0
        self._recent_latency = 0.0
        self._error_rate = 0.0
        self._send_credit = float(MIN_CONCURRENCY)  # a token bucket, in requests
        self._refilled_at = 0.0

    def count_free_slots(self, active_count: int, now: float) -> int:
        """Return how many more requests may be sent now.

        Requests are spread over half of a response's latency, since an unknown rate limit would
        reject a whole burst.
        """
        requests_per_second = 2 * self.limit / (self._recent_latency + _MIN_LATENCY_SECONDS)
        max_credit = MIN_CONCURRENCY + requests_per_second / _BURSTS_PER_SECOND
        refill = requests_per_second * (now - self._refilled_at)
        self._send_credit = min(max_credit, self._send_credit + refill)
        self._refilled_at = now
        return min(int(self.limit) - active_count, int(self._send_credit))

    def record_send(self) -> None:
        self._send_credit = max(0, self._send_credit - 1)

    def record_success(self, latency_seconds: float, in_flight_at_send: int) -> None:
        self._error_rate *= 1 - _ERROR_RATE_WEIGHT
        if in_flight_at_send <= MIN_CONCURRENCY:
            self._baseline_sample_count += 1
            sample_count = min(self._baseline_sample_count, _BASELINE_SAMPLE_COUNT)
            self._baseline_latency += (latency_seconds - self._baseline_latency) / sample_count
        sample_count = _RECENT_SAMPLE_COUNT if self._recent_latency else 1
        self._recent_latency += (latency_seconds - self._recent_latency) / sample_count

        slowdown = self._recent_latency / (self._baseline_latency + _LATENCY_JITTER_SECONDS)
        # A limit far above the actual concurrency is untested, so it is not raised further.
        is_limit_in_use = self.limit < 2 * in_flight_at_send + MIN_CONCURRENCY
        if slowdown > _MIN_SLOWDOWN_FOR_DECREASE:
            self.limit = max(MIN_CONCURRENCY, self.limit - _LATENCY_DECREASE)
        elif (
            slowdown < _MAX_SLOWDOWN_FOR_INCREASE
            and self._error_rate < _MAX_ERROR_RATE_FOR_INCREASE
            and is_limit_in_use
        ):
            is_fast = slowdown < _MAX_SLOWDOWN_FOR_FAST_INCREASE
            increase = _FAST_INCREASE if is_fast else _SLOW_INCREASE
            self.limit = min(MAX_CONCURRENCY, self.limit + increase)

    def record_failure(self) -> None:
        """Decrease the limit only at a high error rate, which means that the server sheds load."""
        self._error_rate += _ERROR_RATE_WEIGHT * (1 - self._error_rate)
        if self._error_rate > _OVERLOAD_ERROR_RATE:
            self.limit = max(1, self.limit - 1)

    @property
    def is_overloaded(self) -> bool:
        max_latency = _OVERLOAD_SLOWDOWN * self._baseline_latency + _OVERLOAD_EXTRA_SECONDS
        return self._error_rate > _OVERLOAD_ERROR_RATE or self._recent_latency > max_latency
