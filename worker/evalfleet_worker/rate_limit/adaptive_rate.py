"""The rate learned from throttles: decreased to what the provider accepted, then raised again.

"Noise" means throttles that occur at any rate, such as those of an overloaded provider.
"""

from pydantic import BaseModel

# The rate is dropped after this many times `doubling_seconds`, at about 1,600 times `base_rate`.
_MAX_RELATIVE_AGE = 2.2
_INITIAL_DOUBLING_SECONDS = 2.0
# Repeated decreases lengthen `doubling_seconds` to the duration of this many requests, in a range.
_REQUESTS_PER_DOUBLING = 150
_MIN_STEADY_DOUBLING_SECONDS = 7.0
_MAX_STEADY_DOUBLING_SECONDS = 30.0

# A throttle period ends once more than both of these have passed without a throttle.
_PERIOD_GAP_SECONDS = 3
_PERIOD_GAP_REQUESTS = 40

_MIN_NOISE_THROTTLES = 6
_MAX_NOISE_RATIO = 0.3
_NOISE_TTL_SECONDS = 60
_NOISE_TOLERANCE_FACTOR = 1.5
_NOISE_TOLERANCE_DEVIATIONS = 3


class ThrottlePeriod(BaseModel):
    """A sequence of throttles with no long gap between them."""

    started_at: float
    sent_count_at_start: float
    last_throttle_at: float = 0
    sent_count_at_last_throttle: float = 0
    throttle_count: int = 0


class AdaptiveRate(BaseModel):
    meter: str = "tpm"
    base_rate: float | None = None  # per minute, at the last decrease
    decreased_at: float = 0
    doubling_seconds: float = 0  # from a decrease until the rate is twice `base_rate`
    throttle_period: ThrottlePeriod | None = None
    noise_ratio: float = 0  # the fraction of requests that are throttled at any rate
    noise_until: float = 0

    def get_rate(self, now: float) -> float | None:
        """Return the learned rate per minute, or None if there is none.

        Its exponent is cubic in the time since the last decrease: the rate stays near the
        provider's last known limit, and then rises quickly in case that limit was raised.
        """
        if not self.base_rate:
            return None
        relative_age = max(0.0, now - self.decreased_at) / self.doubling_seconds
        return self.base_rate * 2 ** (relative_age**3) if relative_age < _MAX_RELATIVE_AGE else None

    def decrease_rate(
        self, now: float, meter: str, rate: float, requests_per_second: float
    ) -> None:
        """Set the rate of `meter`, per minute.

        A first decrease may be due to a transient error, so it is short. Later ones last longer.
        """
        if self.get_rate(now):
            steady_seconds = _REQUESTS_PER_DOUBLING / max(requests_per_second, 1)
            steady_seconds = max(_MIN_STEADY_DOUBLING_SECONDS, steady_seconds)
            steady_seconds = min(_MAX_STEADY_DOUBLING_SECONDS, steady_seconds)
            self.doubling_seconds = min(steady_seconds, 2 * self.doubling_seconds)
        else:
            self.doubling_seconds = _INITIAL_DOUBLING_SECONDS
        self.meter = meter
        self.base_rate = rate
        self.decreased_at = now

    def is_noise(self, now: float, throttle_count: float, request_count: float) -> bool:
        """Return whether known noise explains `throttle_count` among `request_count` requests."""
        expected_count = self.noise_ratio * request_count if now < self.noise_until else 0
        standard_deviation = expected_count**0.5  # of a Poisson distribution
        max_count = (
            _NOISE_TOLERANCE_FACTOR * expected_count
            + _NOISE_TOLERANCE_DEVIATIONS * standard_deviation
            + 1
        )
        return expected_count > 0 and throttle_count < max_count

    def record_throttles(
        self, now: float, throttle_count: int, sent_count: float
    ) -> ThrottlePeriod:
        """Add throttles to the current period, or start one. `sent_count` is a running total."""
        period = self.throttle_period
        if not period or (
            now - period.last_throttle_at > _PERIOD_GAP_SECONDS
            and sent_count - period.sent_count_at_last_throttle > _PERIOD_GAP_REQUESTS
        ):
            period = ThrottlePeriod(started_at=now, sent_count_at_start=sent_count)
            self.throttle_period = period
        period.last_throttle_at = now
        period.sent_count_at_last_throttle = sent_count
        period.throttle_count += throttle_count
        return period

    def attribute_to_noise(self, now: float, period: ThrottlePeriod) -> bool:
        """Treat a period as noise and drop the learned rate, if few of its requests were throttled.

        This is for throttles that continue far below a rate that was just accepted. If they are a
        minority they do not depend on the rate, and further decreases would stall the run.
        """
        request_count = period.sent_count_at_last_throttle - period.sent_count_at_start
        if not _MIN_NOISE_THROTTLES <= period.throttle_count < _MAX_NOISE_RATIO * request_count:
            return False
        self.noise_ratio = period.throttle_count / request_count
        self.noise_until = now + _NOISE_TTL_SECONDS
        self.base_rate = None
        self.throttle_period = None
        return True
