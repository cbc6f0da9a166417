"""The retry policy: the delay between attempts, their limit, and the detection of outages."""

import random
import time
from collections import Counter

from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode

# A request fails once the weights of its errors add up to this. Costlier errors weigh more.
MAX_RETRY_WEIGHT = 10
_TIMEOUT_WEIGHT = 4  # slow, and may be billed
_INCOMPLETE_RESPONSE_WEIGHT = 2  # billed

MAX_RETRY_DELAY_SECONDS = 300.0  # bounds Retry-After
_INITIAL_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 4.0
_MAX_BACKOFF_EXPONENT = 10

_OUTAGE_FAILURE_COUNT = 4  # different requests that fail with no success between them
_UNAVAILABLE_STATUSES = frozenset({502, 503, 504, 529})
_PROBE_INTERVAL_FRACTION = 0.1  # of the outage's duration, between probes that may be billed

# A binding without a success counts as misconfigured after this many rejected requests. The
# threshold rises with the requests in flight, which may have been accepted and only be slow.
_MISCONFIGURED_REJECTION_COUNT = 20
_EXTRA_REJECTIONS_PER_REQUEST_IN_FLIGHT = 4


class CircuitBreaker:
    """Tracks whether one consumer's endpoint is in an outage, during which only probes are sent."""

    def __init__(self) -> None:
        self.retry_counts: Counter[str] = Counter()  # by error summary
        self.success_count = 0
        self.last_error: BackendError | None = None
        self.outage_started_at: float | None = None
        self._next_probe_at = 0.0
        self._consecutive_failure_count = 0
        self._succeeded_binding_ids: set[str] = set()
        self._rejection_counts: Counter[str] = Counter()  # by binding id

    def record_success(self, binding_id: str, send_time: float) -> None:
        self.success_count += 1
        self._succeeded_binding_ids.add(binding_id)
        # A request that was sent before the outage began does not show that it has ended.
        if send_time > (self.outage_started_at or 0):
            self._end_outage()

    def record_failure(
        self, error: BackendError, is_first_attempt: bool, is_run_nearly_done: bool
    ) -> None:
        self.last_error = error
        self.retry_counts[error.summary] += 1
        if is_run_nearly_done and not _indicates_unavailability(error):
            # Requests that always fail are the last ones left, with no successes between them.
            self._end_outage()
            return
        if is_first_attempt and error.action is ErrorAction.RETRY:
            self._consecutive_failure_count += 1
        if (
            error.action is ErrorAction.OUTAGE
            or self._consecutive_failure_count >= _OUTAGE_FAILURE_COUNT
        ):
            self.outage_started_at = self.outage_started_at or time.monotonic()

    @property
    def outage_duration(self) -> float:
        """The seconds since the current outage began, or 0."""
        return time.monotonic() - self.outage_started_at if self.outage_started_at else 0

    def try_start_probe(self) -> bool:
        """Return whether a probe may be sent now.

        Probes that may be billed are spaced out, so that their number grows only logarithmically.
        """
        now = time.monotonic()
        if now < self._next_probe_at:
            return False
        if self.last_error and self.last_error.may_be_billed:
            self._next_probe_at = now + _PROBE_INTERVAL_FRACTION * self.outage_duration
        return True

    def get_retry_weight(self, error: BackendError) -> int:
        """Return how much an error counts toward its request's MAX_RETRY_WEIGHT.

        Throttling weighs nothing. Nor does an error during an outage, unless it is a timeout: the
        scheduler's outage timeout limits those retries.
        """
        if error.code is ErrorCode.TIMEOUT:
            return _TIMEOUT_WEIGHT
        if error.action is not ErrorAction.RETRY or self.outage_started_at:
            return 0
        return _INCOMPLETE_RESPONSE_WEIGHT if error.code is ErrorCode.RESPONSE_INCOMPLETE else 1

    def is_misconfigured(self, binding_id: str, error: BackendError, in_flight_count: int) -> bool:
        """Count a rejection, and return whether the binding's requests are all being rejected."""
        if error.code is ErrorCode.REQUEST_REJECTED:
            self._rejection_counts[binding_id] += 1
        threshold = (
            _MISCONFIGURED_REJECTION_COUNT
            + _EXTRA_REJECTIONS_PER_REQUEST_IN_FLIGHT * in_flight_count
        )
        return (
            binding_id not in self._succeeded_binding_ids
            and self._rejection_counts[binding_id] >= threshold
        )

    def _end_outage(self) -> None:
        self._consecutive_failure_count = 0
        self.outage_started_at = None


def _indicates_unavailability(error: BackendError) -> bool:
    """Return whether the error is about the endpoint, and not possibly about one request."""
    if error.action is not ErrorAction.RETRY or error.retry_after:
        return True
    if error.code is ErrorCode.SERVER_ERROR:
        return error.status in _UNAVAILABLE_STATUSES
    return error.code in (ErrorCode.CONNECTION_BROKEN, ErrorCode.TIMEOUT)


def compute_retry_delay(retry_count: int, error: BackendError) -> float:
    """Return the seconds to wait: exponential backoff with jitter, or a longer Retry-After."""
    backoff_seconds = _INITIAL_BACKOFF_SECONDS * 2.0 ** min(retry_count, _MAX_BACKOFF_EXPONENT)
    jittered_seconds = min(_MAX_BACKOFF_SECONDS, backoff_seconds) * random.uniform(0.5, 1)
    return min(MAX_RETRY_DELAY_SECONDS, max(error.retry_after or 0, jittered_seconds))
