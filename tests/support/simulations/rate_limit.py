"""Simulation of the client-side rate limiter against a provider's limit, on a virtual clock."""

import random
from dataclasses import dataclass
from itertools import takewhile
from operator import attrgetter

from evalfleet_schemas.config.model import Limits
from evalfleet_worker.rate_limit.state import RateLimitState, UsageReport
from tests.support.mock_api.rate_limit import MockRateLimit

NO_LIMITS = Limits()
QUEUE_LENGTH = 48
RESERVATION_COUNT = 24  # requests scheduled at a time
THROTTLES_BEFORE_PAUSE = 3  # consecutive


@dataclass
class Attempt:
    sent_at: float
    tokens: int
    is_throttled: bool


def simulate_rate_limit(
    seconds, tpm, limits=NO_LIMITS, kind="bucket", competing_usage=lambda now: 0, noise=0, seed=1
):
    """Return every Attempt of one client, over `seconds` of virtual time.

    The provider enforces `tpm` with the algorithm `kind`, and the client is configured with
    `limits`. `competing_usage(now)` returns the tokens per second that other clients use. `noise`
    is the probability that a request within the limit is throttled anyway.
    """
    rng = random.Random(seed)
    state = RateLimitState()
    report = UsageReport(has_response=True)
    queue = []
    attempts = []
    now = last_charged_at = 0.0
    provider_limit = MockRateLimit(tpm, 1, kind, clock=lambda: now)
    while now < seconds:
        while len(queue) < QUEUE_LENGTH:
            token_count = min(2000, 30 + int(rng.lognormvariate(5.6, 0.8)))
            queue.append({"rpm": 1, "tpm": token_count})
        state = RateLimitState.from_json(state.model_dump_json(), now)
        state.renew_lease("client", now, limits, len(queue), 0)
        state.apply_usage_report(report, now)
        report = UsageReport()
        schedule = state.schedule_requests(queue, RESERVATION_COUNT, now)
        reservations = [(send_at, queue[index]) for index, send_at in schedule]
        while reservations:
            send_at, usage = reservations.pop(0)
            queue.remove(usage)
            now = max(now + 0.001, send_at)
            provider_limit.get_wait_seconds(0)  # advances its clock
            provider_limit.charge(competing_usage(now) * (now - last_charged_at))
            last_charged_at = now
            is_throttled = provider_limit.get_wait_seconds(usage["tpm"]) > 0 or rng.random() < noise
            attempts.append(Attempt(now, usage["tpm"], is_throttled))
            if is_throttled:
                report.throttled_usage.append((now, usage))
            else:
                provider_limit.charge(usage["tpm"])
            if pause_seconds := _compute_pause_seconds(attempts):
                report.pause_until = now + pause_seconds
                report.unused_reservations = reservations
                break
    return attempts


def _compute_pause_seconds(attempts):
    """Return the exponential backoff for the trailing throttled attempts, or 0 if too few."""
    throttled_count = len(list(takewhile(attrgetter("is_throttled"), reversed(attempts))))
    if throttled_count < THROTTLES_BEFORE_PAUSE:
        return 0
    return 0.05 * 2 ** min(throttled_count - THROTTLES_BEFORE_PAUSE, 6)


def measure_utilization(attempts, tpm, start, end):
    """Return the fraction of `tpm` used, and of requests throttled, from `start` to `end`."""
    period_attempts = [attempt for attempt in attempts if start <= attempt.sent_at < end]
    accepted_tokens = sum(attempt.tokens for attempt in period_attempts if not attempt.is_throttled)
    throttled_count = sum(attempt.is_throttled for attempt in period_attempts)
    return accepted_tokens / (tpm * (end - start) / 60), throttled_count / len(period_attempts)
