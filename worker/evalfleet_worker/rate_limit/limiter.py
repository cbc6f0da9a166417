"""`RateLimiter`: grants one consumer's requests their permits, as the shared state allows.

While a rate applies, each request gets a send time from `RateLimitState` ("paced"). Otherwise
permits are limited only by concurrency, and their usage is reported afterwards.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode, RateLimitHeaders
from evalfleet_backends.protocols import Backend, BackendResult
from evalfleet_backends.token_estimator import PromptSize, QuotaUsage, TokenEstimator
from evalfleet_schemas.errors import StoreUnavailableError
from evalfleet_schemas.heartbeat import HEARTBEAT_INTERVAL
from evalfleet_schemas.requests import ModelBinding
from evalfleet_store.protocols import Store
from evalfleet_worker.connection_limit import connection_users, count_free_connections
from evalfleet_worker.rate_limit.adaptive_concurrency import (
    MAX_CONCURRENCY,
    AdaptiveConcurrencyLimit,
)
from evalfleet_worker.rate_limit.state import (
    PRIVATE_KEY_PREFIX,
    SCHEDULE_AHEAD_SECONDS,
    RateLimitState,
    UsageReport,
)

_MIN_BACKLOG = 8
_STRICT_WINDOW_CANDIDATES = 48  # additional waiting requests among which the best fit is chosen

_MIN_SLEEP_SECONDS = 0.001
_POLL_SECONDS = 0.01
_SHARE_POLL_SECONDS = 0.02  # between syncs while requests wait and the concurrency share is 0
_CLOCK_SAMPLE_COUNT = 16
_CLOCK_JUMP_SECONDS = 1  # a larger change of the clock offset discards the earlier samples

# Pauses after consecutive throttles. Each pause doubles, until a request succeeds.
MAX_PAUSE_SECONDS = 60
_INITIAL_PAUSE_SECONDS = 0.05
_MAX_PAUSE_DOUBLINGS = 6
_MIN_CONSECUTIVE_THROTTLES = 3
_NOISE_STREAK_LOG_PROBABILITY = -10  # a streak that noise makes less likely than e**-10 is no noise
_THROTTLE_HISTORY_LENGTH = 64


@dataclass(slots=True, eq=False)
class Permit:
    """The permission to make one attempt."""

    prompt_size: PromptSize
    max_output_tokens: int | None
    granted: asyncio.Future[None] = field(default_factory=asyncio.Future)
    quota_usage: QuotaUsage = field(default_factory=dict)  # estimated
    send_time: float = 0  # by `time.monotonic`; 0 until it is scheduled
    sequence_number: int = 0  # from 1, in the order of granting; 0 until it is granted
    in_flight_at_send: int = 0
    is_first_request: bool = False  # of all clients of the shared state


type Schedule = list[tuple[Permit, float]]  # each with its send time, by the store's clock


class RateLimiter:
    """A client of the shared `RateLimitState`. It grants permits only while `run` is running."""

    def __init__(
        self,
        store: Store,
        client_id: str,
        binding: ModelBinding,
        backend: Backend,
        has_valid_lease: Callable[[], bool],
    ) -> None:
        self.limits = binding.limits
        self.waiting_permits: deque[Permit] = deque()
        self.active_count = 0  # requests that are scheduled, in flight, or being stored
        self.blocked_since: float | None = None  # since when every request has been throttled
        self.concurrency_limit = AdaptiveConcurrencyLimit()
        connection_users.add(self)
        self._store = store
        self._client_id = client_id
        self._has_valid_lease = has_valid_lease
        self._local_concurrency = backend.capabilities.local_concurrency
        self._state_name = binding.rate_limit_key
        if self._local_concurrency:  # a model in this process shares nothing with other workers
            self._state_name = PRIVATE_KEY_PREFIX + client_id
        self._token_estimator = TokenEstimator(backend.capabilities.exempts_cached_tokens)
        self._token_count_rule = backend.capabilities.token_count_rule
        self._wake_event = asyncio.Event()

        # As of the last sync
        self._state = RateLimitState()
        self._concurrency_share: int | None = 0  # None if no concurrency limit is configured
        self._is_paced = True
        self._synced_at = 0.0  # set to 0 to force a sync
        self._clock_offsets = deque([time.time() - time.monotonic()], maxlen=_CLOCK_SAMPLE_COUNT)
        self._next_schedule_at = 0.0

        # For the next sync
        self._usage_report = UsageReport()
        self._unscheduled_permits: list[Permit] = []

        self._granted_count = 0
        self._paused_until = 0.0
        self._consecutive_pause_count = 0
        self._granted_count_at_pause = 0
        self._throttled_sequence_numbers: deque[int] = deque(maxlen=_THROTTLE_HISTORY_LENGTH)

    async def acquire_permit(self, permit: Permit) -> None:
        """Wait until the request may be sent. Call `release_permit` after it, even if it raises."""
        self.waiting_permits.append(permit)
        self._wake_event.set()
        await permit.granted

    def release_permit(self, permit: Permit) -> None:
        if permit.sequence_number:
            self.active_count -= 1
            self._wake_event.set()

    @property
    def target_backlog(self) -> int:
        """How many requests should be waiting, so that no available permit goes unused."""
        if self._local_concurrency:
            return _MIN_BACKLOG
        min_backlog = _STRICT_WINDOW_CANDIDATES if self._state.is_window_strict else _MIN_BACKLOG
        return max(min_backlog, self._concurrency_share or 0, self.active_count)

    def pause_sending(self, seconds: float) -> None:
        """Grant no permits in this client for `seconds`."""
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    def record_success(self, permit: Permit, result: BackendResult) -> None:
        """Learn from a response's latency, rate-limit headers and actual token usage."""
        response, headers = result.response, result.rate_limit_headers
        self._record_header_limits(headers)
        self.concurrency_limit.record_success(
            time.monotonic() - permit.send_time, permit.in_flight_at_send
        )
        if permit.sequence_number > self._granted_count_at_pause:
            self._consecutive_pause_count = 0
            self.blocked_since = None
        has_usage = bool(response.input_tokens)
        if not has_usage:
            response = self._token_estimator.estimate_missing_usage(permit.prompt_size, response)
        self._token_estimator.record_usage(permit.prompt_size, response)
        # Only for the first request do the headers show the quota that it alone consumed.
        if has_usage and permit.is_first_request and headers and headers.consumed_tokens:
            self._usage_report.token_count_rule = self._token_estimator.infer_token_count_rule(
                headers.consumed_tokens, response, permit.max_output_tokens, self._token_count_rule
            )
        if self._is_paced:
            actual_usage = self._token_estimator.measure_quota_usage(
                response, permit.max_output_tokens, self._token_count_rule
            )
            excess_usage = {
                meter: amount - permit.quota_usage[meter] for meter, amount in actual_usage.items()
            }
            self._usage_report.usage_corrections.append(
                (permit.send_time + self._clock_offset, excess_usage)
            )

    def record_throttle(self, permit: Permit, error: BackendError) -> None:
        """Report an HTTP 429 to the shared state. Several in a row also pause all clients."""
        now = time.monotonic()
        self._record_header_limits(error.rate_limit_headers)
        self._usage_report.throttled_usage.append(
            (permit.send_time + self._clock_offset, permit.quota_usage)
        )
        self._usage_report.throttled_meter = error.meter
        self._throttled_sequence_numbers.append(permit.sequence_number)
        self._synced_at = 0
        was_sent_after_pause = permit.sequence_number > self._granted_count_at_pause
        if was_sent_after_pause and (
            self._consecutive_pause_count or self._completes_throttle_streak(permit, now)
        ):
            self._pause_all_clients(error.retry_after or 0, now)

    async def run(self) -> None:
        """Sync with the shared state and grant permits, until cancelled."""
        loop = asyncio.get_running_loop()
        while True:
            self._wake_event.clear()
            now = time.monotonic()
            while self.waiting_permits and self.waiting_permits[0].granted.done():
                self.waiting_permits.popleft()  # cancelled or failed
            resume_at = max(self._paused_until, self._next_schedule_at if self._is_paced else 0)
            may_send = now >= resume_at and self._has_valid_lease()
            free_slots = self._count_free_slots() if may_send else 0
            if self._is_sync_due(now) or (free_slots and self._is_paced):
                try:
                    await self._sync_state(may_schedule=may_send)
                except StoreUnavailableError:
                    await asyncio.sleep(HEARTBEAT_INTERVAL)
            elif free_slots:
                self._grant_unscheduled_permits(free_slots, now)
            else:
                delay = (
                    min(HEARTBEAT_INTERVAL, resume_at - now) if resume_at > now else _POLL_SECONDS
                )
                timer = loop.call_later(max(delay, _MIN_SLEEP_SECONDS), self._wake_event.set)
                await self._wake_event.wait()
                timer.cancel()
                continue
            await asyncio.sleep(0)

    async def close(self) -> None:
        """Release this client's lease, so that other clients can use its concurrency share."""

        def remove_client(state_json: str, now: float) -> tuple[str, None]:
            state = RateLimitState.from_json(state_json, now)
            state.clients.pop(self._client_id, None)
            return state.model_dump_json(), None

        with suppress(StoreUnavailableError):
            await self._store.update_state(self._state_name, remove_client)

    @property
    def _clock_offset(self) -> float:
        """The store's time minus `time.monotonic`. Latency lowers a sample, so use the largest."""
        return max(self._clock_offsets)

    def _record_clock_offset(self, store_time: float) -> None:
        offset = store_time - time.monotonic()
        if abs(offset - self._clock_offset) > _CLOCK_JUMP_SECONDS:
            self._clock_offsets.clear()
        self._clock_offsets.append(offset)

    def _is_sync_due(self, now: float) -> bool:
        needs_share = self._concurrency_share == 0 and self.waiting_permits
        return now > self._synced_at + (_SHARE_POLL_SECONDS if needs_share else HEARTBEAT_INTERVAL)

    def _completes_throttle_streak(self, permit: Permit, now: float) -> bool:
        """Return whether too many requests up to this one were throttled for it to be noise."""
        adaptive_rate = self._state.adaptive_rate
        streak_length = _MIN_CONSECUTIVE_THROTTLES
        if now + self._clock_offset < adaptive_rate.noise_until:
            noise_streak = _NOISE_STREAK_LOG_PROBABILITY / math.log(adaptive_rate.noise_ratio)
            streak_length = max(streak_length, math.ceil(noise_streak))
        # The range is one longer than the streak, so one request in it may be unthrottled.
        throttled_count = sum(
            permit.sequence_number - distance in self._throttled_sequence_numbers
            for distance in range(streak_length + 1)
        )
        return throttled_count >= streak_length

    def _pause_all_clients(self, retry_after: float, now: float) -> None:
        doublings = min(self._consecutive_pause_count, _MAX_PAUSE_DOUBLINGS)
        pause_seconds = _INITIAL_PAUSE_SECONDS * 2**doublings
        # Providers often round Retry-After up to 1 s, which would waste a per-second limit.
        if retry_after > 1:
            pause_seconds = max(pause_seconds, retry_after)
        pause_seconds = min(MAX_PAUSE_SECONDS, pause_seconds)
        self._consecutive_pause_count += 1
        self._granted_count_at_pause = self._granted_count
        self.blocked_since = self.blocked_since or now
        self.pause_sending(pause_seconds)
        self._usage_report.pause_until = now + pause_seconds + self._clock_offset

    def _estimate_quota_usage(self, permit: Permit) -> QuotaUsage:
        return self._token_estimator.estimate_quota_usage(
            permit.prompt_size, permit.max_output_tokens, self._token_count_rule
        )

    def _check_permit_fits_limits(self, permit: Permit, limits: dict[str, float]) -> bool:
        """Estimate a permit's usage. Fail it and return False if it exceeds a minute's limit."""
        permit.quota_usage = self._estimate_quota_usage(permit)
        permit.is_first_request = False
        for meter in limits.keys() & {"tpm", "input_tpm"}:
            token_count = permit.quota_usage[meter]
            if token_count > self._token_estimator.overestimate_factor * limits[meter]:
                detail = f"about {token_count:,.0f} tokens; {meter} is {limits[meter]:,.0f}"
                permit.granted.set_exception(
                    BackendError(ErrorAction.FAIL, ErrorCode.EXCEEDS_RATE_LIMIT, detail)
                )
                return False
        return True

    def _record_header_limits(self, headers: RateLimitHeaders | None) -> None:
        """Force a sync on the first response, and whenever the provider's limits change."""
        if not self._state.has_response or (
            headers and headers.limits != self._state.header_limits
        ):
            self._usage_report.has_response = True
            self._usage_report.header_limits = headers.limits if headers else None
            self._synced_at = 0

    def _count_free_slots(self) -> int:
        """Return how many of the waiting requests the concurrency limits allow."""
        max_concurrency = self._concurrency_share
        if max_concurrency is None:
            max_concurrency = self._local_concurrency
        # A provider can serve the rate that it allows, so a known rate is the only limit needed.
        has_known_rate = self._is_paced and (
            self._state.adaptive_rate.base_rate or self._state.get_effective_limits()
        )
        if max_concurrency is None and has_known_rate and not self.concurrency_limit.is_overloaded:
            max_concurrency = MAX_CONCURRENCY
        if max_concurrency is None:
            free_slots = self.concurrency_limit.count_free_slots(
                self.active_count, time.monotonic()
            )
        else:
            free_slots = max_concurrency - self.active_count
        if self._consecutive_pause_count:
            free_slots = min(free_slots, 1)  # one at a time, until a request succeeds
        return max(0, min(free_slots, count_free_connections(), len(self.waiting_permits)))

    def _grant_unscheduled_permits(self, free_slots: int, now: float) -> None:
        for _ in range(free_slots):
            permit = self.waiting_permits.popleft()
            if not permit.granted.done():
                permit.quota_usage = self._estimate_quota_usage(permit)
                permit.send_time = now
                self._unscheduled_permits.append(permit)
                self.active_count += 1
                self._grant_permit(permit)

    async def _sync_state(self, may_schedule: bool) -> None:
        """Report usage to the shared state, and schedule the next requests if they are paced."""
        report = self._take_usage_report()
        self._synced_at = time.monotonic()
        try:
            schedule = await self._store.update_state(
                self._state_name,
                lambda state_json, now: self._update_state(state_json, now, report, may_schedule),
            )
        except StoreUnavailableError:
            self._concurrency_share = 0
            raise
        loop = asyncio.get_running_loop()
        for permit, store_send_time in schedule:
            self.waiting_permits.remove(permit)
            self.active_count += 1
            permit.send_time = store_send_time - self._clock_offset
            # Schedule more before these run out, since a busy machine may be late.
            self._next_schedule_at = permit.send_time - 2 * SCHEDULE_AHEAD_SECONDS
            loop.call_later(max(0, permit.send_time - time.monotonic()), self._grant_permit, permit)

    def _take_usage_report(self) -> UsageReport:
        """Return the pending report, with the unscheduled permits' usage, and start a new one."""
        report, self._usage_report = self._usage_report, UsageReport()
        if self._unscheduled_permits:
            usages = [permit.quota_usage for permit in self._unscheduled_permits]
            total_usage = {meter: sum(usage[meter] for usage in usages) for meter in usages[0]}
            last_send_time = self._unscheduled_permits[-1].send_time + self._clock_offset
            report.unscheduled_usage.append((last_send_time, total_usage))
            self._unscheduled_permits = []
        return report

    def _update_state(
        self, state_json: str, now: float, report: UsageReport, may_schedule: bool
    ) -> tuple[str, Schedule]:
        """Return the new state and the schedule. The store repeats this after a write conflict."""
        self._record_clock_offset(now)
        self._state = state = RateLimitState.from_json(state_json, now)
        self._token_count_rule = (
            report.token_count_rule or state.token_count_rule or self._token_count_rule
        )
        requested_slots = self.active_count + len(self.waiting_permits)
        self._concurrency_share = state.renew_lease(
            self._client_id, now, self.limits, requested_slots, self.active_count
        )
        state.apply_usage_report(report, now)
        self._is_paced = bool(state.get_allowed_rates(now))
        self.pause_sending(state.paused_until - now)
        schedule = []
        if may_schedule and self._is_paced and state.paused_until <= now:
            schedule = self._schedule_permits(state, now)
        return state.model_dump_json(), schedule

    def _schedule_permits(self, state: RateLimitState, now: float) -> Schedule:
        free_slots = self._count_free_slots()
        candidate_count = free_slots
        if state.is_window_strict:
            candidate_count += _STRICT_WINDOW_CANDIDATES
        limits = state.get_effective_limits()
        candidates = [
            permit
            for permit in islice(self.waiting_permits, candidate_count)
            if not permit.granted.done() and self._check_permit_fits_limits(permit, limits)
        ]
        usages = [permit.quota_usage for permit in candidates]
        schedule = [
            (candidates[index], send_time)
            for index, send_time in state.schedule_requests(usages, free_slots, now)
        ]
        if schedule and state.sent_count == len(schedule):
            first_permit, _ = schedule[0]
            first_permit.is_first_request = True
        return schedule

    def _grant_permit(self, permit: Permit) -> None:
        """Grant a permit whose time has come, or return its quota if it cannot be used now."""
        is_paused = time.monotonic() < self._paused_until
        if permit.granted.done() or is_paused or not self._has_valid_lease():
            self.active_count -= 1
            self._usage_report.unused_reservations.append(
                (permit.send_time + self._clock_offset, permit.quota_usage)
            )
            self.waiting_permits.appendleft(permit)
            self._wake_event.set()
        else:
            self._granted_count += 1
            self.concurrency_limit.record_send()
            permit.sequence_number = self._granted_count
            permit.in_flight_at_send = self.active_count
            permit.granted.set_result(None)
