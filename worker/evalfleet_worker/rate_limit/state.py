"""The rate-limit policy: pure updates to a state that all workers share through the store.

A meter is a limited quantity, such as "rpm" or "tpm". Each meter has a next send time, which a
request advances by its usage divided by the allowed rate, so that requests are sent evenly.
A client is one `RateLimiter`. All times are in seconds, by the store's clock.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from pydantic import BaseModel, ValidationError

from evalfleet_backends.protocols import TokenCountRule
from evalfleet_backends.token_estimator import QuotaUsage
from evalfleet_schemas.config.model import Limits
from evalfleet_schemas.heartbeat import LEASE_SECONDS
from evalfleet_worker.rate_limit.adaptive_rate import AdaptiveRate

METERS = ("rpm", "tpm", "input_tpm", "output_tpm")
PRIVATE_KEY_PREFIX = "private to "  # starts the name of a state that has only one client

# Scheduling
TARGET_UTILIZATION = 0.99  # of a limit; the rest absorbs network jitter
SCHEDULE_AHEAD_SECONDS = 0.1  # the span of send times that a client reserves at once
PROVIDER_WINDOW_SECONDS = 1.012  # a provider's one-second window, plus jitter
_CATCH_UP_FACTOR = 1.3  # see `_advance_send_times`
_MAX_CATCH_UP_INTERVAL_SECONDS = 0.5

# Slow start, while no limit is known. The rate rises with each request sent: slowly until the
# first response, and quickly after it. Rates are in requests per second.
SLOW_START_REQUESTS = 200
_SLOW_START_INITIAL_RATE = 8
_SLOW_START_INCREASE_BEFORE_RESPONSE = 0.7
_SLOW_START_INCREASE_AFTER_RESPONSE = 50

# History
_RECENT_SECONDS = 2
_HISTORY_SECONDS = 125
_USAGE_RESOLUTION_SECONDS = 0.004  # entries of `recent_usage` that are closer are merged
_IDLE_RESET_SECONDS = 65
_MAX_CLOCK_REWIND_SECONDS = 5

# Throttles
DECREASE_FACTOR = 0.95
JITTER_DECREASE_FACTOR = 0.99  # for an isolated throttle under a known limit
PAUSE_DECREASE_FACTOR = 0.8
PROPAGATION_SECONDS = 0.3  # for a decrease to reach every client
_MIN_REPEATED_THROTTLES = 3  # within _RECENT_SECONDS
_NOISE_RATE_FRACTION = 0.7  # of the period's mean rate; throttles at a lower rate may be noise
_MIN_SPAN_WITH_LIMITS_SECONDS = 0.1  # over which the accepted rate is measured
_MIN_SPAN_WITHOUT_LIMITS_SECONDS = 1.0
_BLOCK_GAP_SECONDS = 1  # a pause that starts later than this after the last one is a new block
_LONG_BLOCK_SECONDS = 2
_MIN_LONG_WINDOW_REQUESTS = 50  # fewer are too few to measure a rate

type TimedUsage = tuple[float, QuotaUsage]  # a send time, and the usage by meter


class ClientLease(BaseModel):
    """One client's configured limits, and its part of the concurrency limit."""

    expires_at: float
    limits: Limits
    requested_slots: int
    held_slots: int


@dataclass
class UsageReport:
    """What a client has observed since its last update of the state."""

    # sent without a scheduled time, because no rate applied
    unscheduled_usage: list[TimedUsage] = field(default_factory=list)
    # scheduled but not sent
    unused_reservations: list[TimedUsage] = field(default_factory=list)
    throttled_usage: list[TimedUsage] = field(default_factory=list)
    # the actual usage minus its estimate
    usage_corrections: list[TimedUsage] = field(default_factory=list)
    header_limits: dict[str, float] | None = None
    token_count_rule: TokenCountRule | None = None
    has_response: bool = False
    throttled_meter: str | None = None  # if the provider named it
    pause_until: float = 0  # set when all requests are being throttled


class RateLimitState(BaseModel):
    """The state of one rate limit. Limits and rates are per minute unless named otherwise."""

    started_at: float = 0
    updated_at: float = 0
    clients: dict[str, ClientLease] = {}
    header_limits: dict[str, float] = {}  # from the provider's response headers
    token_count_rule: TokenCountRule | None = None
    has_response: bool = False
    sent_count: int = 0
    next_send_times: dict[str, float] = {}  # by meter
    scheduled_limits: dict[str, float] = {}  # the limits that `next_send_times` assume
    recent_usage: list[TimedUsage] = []  # the last _RECENT_SECONDS and the schedule, in time order
    usage_by_second: dict[int, QuotaUsage] = {}  # the last _HISTORY_SECONDS
    throttle_times: list[float] = []  # the send times of recently throttled requests
    # No one-second window may exceed its share of the limit, for providers that count in windows.
    is_window_strict: bool = False
    paused_until: float = 0
    blocked_at: float = 0  # the start of the last block: consecutive pauses with nothing accepted
    long_window_until: float = 0  # until then, the accepted rate is measured over a minute
    adaptive_rate: AdaptiveRate = AdaptiveRate()

    @classmethod
    def from_json(cls, state_json: str, now: float) -> Self:
        """Parse a stored state. Start a new one if it is missing, invalid or out of date.

        Unknown fields are ignored, so a state of another version, a ledger or a batch list is read
        as out of date, or at most keeps a recent pause.
        """
        try:
            state = cls.model_validate_json(state_json)
        except ValidationError:
            return cls(started_at=now)
        busy_until = max(state.updated_at, state.paused_until, *state.next_send_times.values())
        if state.updated_at - _MAX_CLOCK_REWIND_SECONDS < now < busy_until + _IDLE_RESET_SECONDS:
            return state
        return cls(started_at=now)

    def get_effective_limits(self) -> dict[str, float]:
        """Return, by meter, the lowest limit that any client configures or the provider reports."""
        limits = dict(self.header_limits)
        for client in self.clients.values():
            for meter in METERS:
                if configured_limit := getattr(client.limits, meter):
                    limits[meter] = min(configured_limit, limits.get(meter, math.inf))
        return limits

    def get_allowed_rates(self, now: float) -> dict[str, float]:
        """Return the current send rates by meter. They are empty if requests need no pacing."""
        rates = {
            meter: limit * TARGET_UTILIZATION
            for meter, limit in self.get_effective_limits().items()
        }
        if learned_rate := self.adaptive_rate.get_rate(now):
            meter = self.adaptive_rate.meter
            rates[meter] = min(learned_rate, rates.get(meter, math.inf))
        if not rates and self.sent_count < SLOW_START_REQUESTS:
            increase = (
                _SLOW_START_INCREASE_AFTER_RESPONSE
                if self.has_response
                else _SLOW_START_INCREASE_BEFORE_RESPONSE
            )
            rates["rpm"] = 60 * (_SLOW_START_INITIAL_RATE + self.sent_count * increase)
        return rates

    def renew_lease(
        self, client_id: str, now: float, limits: Limits, requested_slots: int, active_count: int
    ) -> int | None:
        """Renew a client's lease, and return its share of the concurrency limit if there is one."""
        other_leases = {
            other_id: lease
            for other_id, lease in self.clients.items()
            if other_id != client_id and lease.expires_at > now
        }
        lease = ClientLease(
            expires_at=now + LEASE_SECONDS,
            limits=limits,
            requested_slots=requested_slots,
            held_slots=active_count,
        )
        self.clients = other_leases | {client_id: lease}
        self.updated_at = now
        self._rescale_send_times(now)
        concurrency_limits = [
            client.limits.concurrency
            for client in self.clients.values()
            if client.limits.concurrency
        ]
        if not concurrency_limits:
            return None
        share = 0
        if requested_slots:
            share = _compute_fair_share(min(concurrency_limits), list(other_leases.values()))
        lease.held_slots = max(share, active_count)
        return share

    def apply_usage_report(self, report: UsageReport, now: float) -> None:
        self.has_response |= report.has_response
        self.header_limits = report.header_limits or self.header_limits
        self.token_count_rule = report.token_count_rule or self.token_count_rule
        for send_time, usage in report.unscheduled_usage:
            self.sent_count += round(usage["rpm"])
            self._record_usage(send_time, usage)
        for send_time, usage in (*report.unused_reservations, *report.throttled_usage):
            self._record_usage(send_time, usage, sign=-1)
        self.sent_count -= len(report.unused_reservations)
        self._apply_usage_corrections(report.usage_corrections, now)
        self.throttle_times += [send_time for send_time, _ in report.throttled_usage]
        self._prune_history(now)
        if report.throttled_usage:
            self._handle_throttles(report, now)
        if report.pause_until > now:
            self._pause_clients(report, now)

    def schedule_requests(
        self, usages: Sequence[QuotaUsage], max_count: int, now: float
    ) -> list[tuple[int, float]]:
        """Reserve send times for waiting requests, given their estimated `usages`, oldest first.

        Return the index and the send time of each request that is to be sent next.
        """
        schedule: list[tuple[int, float]] = []
        waiting_indexes = list(range(len(usages)))
        rates = self.get_allowed_rates(now)
        while waiting_indexes and len(schedule) < max_count:
            if self.sent_count <= SLOW_START_REQUESTS:
                rates = self.get_allowed_rates(now)
            send_time = max(
                now, self.paused_until, *(self.next_send_times.get(meter, 0) for meter in rates)
            )
            index = waiting_indexes[0]
            if self.is_window_strict:
                index, send_time = self._find_best_fit(usages, waiting_indexes, rates, send_time)
            if schedule and send_time > schedule[0][1] + SCHEDULE_AHEAD_SECONDS:
                break
            self._advance_send_times(send_time, usages[index], rates)
            waiting_indexes.remove(index)
            schedule.append((index, send_time))
            self.sent_count += 1
            self._record_usage(send_time, usages[index])
        return schedule

    def sum_usage(self, meter: str, start: float, end: float) -> float:
        """Return the accepted usage of the whole seconds from `start` to before `end`."""
        return sum(
            usage.get(meter, 0)
            for second, usage in self.usage_by_second.items()
            if start <= second < end
        )

    def _advance_send_times(
        self, send_time: float, usage: QuotaUsage, rates: dict[str, float]
    ) -> None:
        for meter, rate in rates.items():
            interval = 60 * usage[meter] / rate
            # A strict window enforces the token rate by itself, so the send times may run faster,
            # to make up for the gaps in which no request fitted.
            is_short = interval < _MAX_CATCH_UP_INTERVAL_SECONDS
            if self.is_window_strict and meter != "rpm" and is_short:
                interval /= _CATCH_UP_FACTOR
            self.next_send_times[meter] = send_time + interval

    def _apply_usage_corrections(self, corrections: list[TimedUsage], now: float) -> None:
        """Delay later requests for usage above its estimate, or advance them for usage below it."""
        rates = self.get_allowed_rates(now)
        for send_time, excess_usage in corrections:
            self._record_usage(send_time, excess_usage)
            for meter in rates.keys() & excess_usage.keys():
                delay = 60 * excess_usage[meter] / rates[meter]
                if delay > 0 or not self.is_window_strict:
                    next_send_time = self.next_send_times.get(meter, 0)
                    next_send_time = max(next_send_time, now - SCHEDULE_AHEAD_SECONDS)
                    self.next_send_times[meter] = next_send_time + delay

    def _prune_history(self, now: float) -> None:
        cutoff = now - _RECENT_SECONDS
        self.recent_usage = [entry for entry in self.recent_usage if entry[0] > cutoff]
        self.throttle_times = [send_time for send_time in self.throttle_times if send_time > cutoff]
        self.usage_by_second = {
            second: usage
            for second, usage in self.usage_by_second.items()
            if second > now - _HISTORY_SECONDS
        }

    def _rescale_send_times(self, now: float) -> None:
        """Shorten the pending delay of each meter whose limit has been raised or removed."""
        limits = self.get_effective_limits()
        for meter, previous_limit in self.scheduled_limits.items():
            delay = self.next_send_times.get(meter, 0) - now
            if delay > 0:
                scale = min(1, previous_limit / limits.get(meter, math.inf))
                self.next_send_times[meter] = now + delay * scale
        self.scheduled_limits = limits

    def _record_usage(self, send_time: float, usage: QuotaUsage, sign: int = 1) -> None:
        """Add usage to both histories, or subtract it if `sign` is -1."""
        index = len(self.recent_usage)
        while index and self.recent_usage[index - 1][0] > send_time + _USAGE_RESOLUTION_SECONDS:
            index -= 1
        if not index or self.recent_usage[index - 1][0] < send_time - _USAGE_RESOLUTION_SECONDS:
            self.recent_usage.insert(index, (send_time, {}))
            index += 1
        recent_totals = self.recent_usage[index - 1][1]
        second_totals = self.usage_by_second.setdefault(int(send_time), {})
        for totals in (recent_totals, second_totals):
            for meter, amount in usage.items():
                totals[meter] = totals.get(meter, 0) + sign * round(amount)

    def _find_best_fit(
        self,
        usages: Sequence[QuotaUsage],
        waiting_indexes: list[int],
        rates: dict[str, float],
        send_time: float,
    ) -> tuple[int, float]:
        """Return the index and time of the request that fits soonest into a one-second window.

        The time is `send_time` or later. Of several requests that fit, the oldest is chosen.
        """
        window_start = send_time - PROVIDER_WINDOW_SECONDS
        window = [entry for entry in self.recent_usage if entry[0] > window_start]
        free_quota = {
            meter: rate / 60 / TARGET_UTILIZATION - sum(usage.get(meter, 0) for _, usage in window)
            for meter, rate in rates.items()
        }
        for oldest_time, oldest_usage in window:
            for index in waiting_indexes:
                if all(usages[index][meter] <= quota for meter, quota in free_quota.items()):
                    return index, send_time
            # Nothing fits, so slide the window past its oldest entry.
            send_time = oldest_time + PROVIDER_WINDOW_SECONDS
            free_quota = {
                meter: quota + oldest_usage.get(meter, 0) for meter, quota in free_quota.items()
            }
        return waiting_indexes[0], send_time

    def _measure_accepted_rate(self, meter: str, now: float) -> float:
        """Return the usage per second that the provider has recently accepted."""
        elapsed_seconds = now - self.started_at
        if now < self.long_window_until:
            return self.sum_usage(meter, now - 60, now) / min(60, elapsed_seconds)
        # Without limits, the first requests may have used a whole second's quota in one burst.
        min_span = (
            _MIN_SPAN_WITH_LIMITS_SECONDS
            if self.get_effective_limits()
            else _MIN_SPAN_WITHOUT_LIMITS_SECONDS
        )
        span = min(_RECENT_SECONDS, max(elapsed_seconds, min_span))
        total = sum(
            usage.get(meter, 0)
            for send_time, usage in self.recent_usage
            if now - span < send_time <= now
        )
        return total / span

    def _find_limiting_meter(self, report: UsageReport) -> str:
        """Return the meter that the provider named, or else the one nearest to its limit."""
        if report.throttled_meter:
            return report.throttled_meter
        limits = self.get_effective_limits()
        return max(
            limits,
            key=lambda meter: self.sum_usage(meter, 0, math.inf) / limits[meter],
            default="tpm",
        )

    def _handle_throttles(self, report: UsageReport, now: float) -> None:
        """Respond to HTTP 429s with the mildest measure that can explain them.

        1. Ignore noise: throttles that occur at any rate.
        2. Under a known limit, assume that the provider counts in one-second windows.
        3. Decrease the rate, unless the requests were sent before the last decrease took effect.
        """
        adaptive_rate = self.adaptive_rate
        recent_count = len(self.throttle_times)
        sent_per_second = self._measure_accepted_rate("rpm", now) + recent_count / _RECENT_SECONDS
        if adaptive_rate.is_noise(now, recent_count, _RECENT_SECONDS * sent_per_second):
            return
        meter = self._find_limiting_meter(report)
        period = adaptive_rate.record_throttles(now, len(report.throttled_usage), self.sent_count)
        start = max(period.started_at, now - 60)
        period_rate = self.sum_usage(meter, start, int(now)) / max(1, int(now) - math.ceil(start))
        has_slowed = self._measure_accepted_rate(meter, now) < _NOISE_RATE_FRACTION * period_rate
        last_send_time = max(send_time for send_time, _ in report.throttled_usage)
        if has_slowed and adaptive_rate.attribute_to_noise(now, period):
            self.is_window_strict = False
        elif self.get_effective_limits() and not self.is_window_strict:
            self.is_window_strict = True
            adaptive_rate.decreased_at = now + SCHEDULE_AHEAD_SECONDS
        elif last_send_time > adaptive_rate.decreased_at + PROPAGATION_SECONDS:
            self._decrease_rate_after_throttles(meter, now, sent_per_second)

    def _decrease_rate_after_throttles(
        self, meter: str, now: float, sent_per_second: float
    ) -> None:
        has_limits = bool(self.get_effective_limits())
        is_repeated = len(self.throttle_times) >= _MIN_REPEATED_THROTTLES
        is_rate_measurable = has_limits or now - self.started_at > _RECENT_SECONDS
        if has_limits and not is_repeated:  # probably network jitter
            rate = JITTER_DECREASE_FACTOR * self.get_allowed_rates(now).get(meter, 0)
            self.adaptive_rate.decrease_rate(now, meter, rate, sent_per_second)
        elif self.adaptive_rate.get_rate(now) or (is_repeated and is_rate_measurable):
            self._decrease_rate(meter, now, DECREASE_FACTOR)

    def _decrease_rate(self, meter: str, now: float, factor: float) -> None:
        """Set the rate just below the accepted rate, and at most to `factor` times its value."""
        requests_per_second = self._measure_accepted_rate("rpm", now)
        if requests_per_second <= 0:
            return
        rate = DECREASE_FACTOR * (60 * self._measure_accepted_rate(meter, now))
        if now >= self.long_window_until:
            rate = min(rate, factor * self.get_allowed_rates(now).get(meter, math.inf))
        self.adaptive_rate.decrease_rate(now, meter, rate, requests_per_second)
        self.adaptive_rate.doubling_seconds = max(
            self.adaptive_rate.doubling_seconds, self.long_window_until - now
        )
        self.is_window_strict = True

    def _pause_clients(self, report: UsageReport, now: float) -> None:
        """Pause all clients because every request is throttled. A new block decreases the rate."""
        meter = self._find_limiting_meter(report)
        has_accepted_requests = self.sum_usage("rpm", int(self.blocked_at) + 1, now) >= 1
        if has_accepted_requests or now > self.paused_until + _BLOCK_GAP_SECONDS:
            self.blocked_at = now
            if now > self.adaptive_rate.decreased_at + PROPAGATION_SECONDS:
                self._decrease_rate(meter, now, PAUSE_DECREASE_FACTOR)
        self.paused_until = max(self.paused_until, report.pause_until)
        self.next_send_times = {
            name: min(send_time, self.paused_until)
            for name, send_time in self.next_send_times.items()
        }
        if self.paused_until - self.blocked_at > _LONG_BLOCK_SECONDS:
            self._learn_long_window_rate(meter, now)

    def _learn_long_window_rate(self, meter: str, now: float) -> None:
        """Measure the rate over a minute, since a long block implies that the window is long."""
        self.adaptive_rate.base_rate = None
        block_seconds = self.paused_until - self.blocked_at
        start = self.blocked_at - 60
        request_count = self.sum_usage("rpm", start, now)
        span = min(60, self.paused_until - self.started_at)
        if request_count >= _MIN_LONG_WINDOW_REQUESTS and not self.get_effective_limits():
            rate = 60 * self.sum_usage(meter, start, now) / span
            self.adaptive_rate.decrease_rate(self.paused_until, meter, rate, request_count / span)
            self.adaptive_rate.doubling_seconds = block_seconds
            self.long_window_until = self.paused_until + block_seconds


def _compute_fair_share(concurrency_limit: int, other_leases: list[ClientLease]) -> int:
    """Return a client's max-min fair share of the limit, as far as other clients do not hold it."""
    remaining_slots = concurrency_limit
    demands = sorted(lease.requested_slots for lease in other_leases)
    while demands and demands[0] < remaining_slots / (len(demands) + 1):
        remaining_slots -= demands.pop(0)
    fair_share = math.ceil(remaining_slots / (len(demands) + 1))
    free_slots = concurrency_limit - sum(lease.held_slots for lease in other_leases)
    return max(0, min(fair_share, free_slots))
