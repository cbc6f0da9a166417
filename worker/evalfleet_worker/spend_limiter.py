"""`SpendLimiter`: enforces a run's spend cap in one worker, by reserving before each attempt."""

import asyncio
import secrets
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode
from evalfleet_schemas.errors import StoreUnavailableError
from evalfleet_schemas.heartbeat import HEARTBEAT_INTERVAL, LEASE_SECONDS
from evalfleet_schemas.requests import ModelBinding
from evalfleet_schemas.spend import (
    Ledger,
    LedgerEntry,
    Spend,
    SpendLimit,
    TokenUsage,
    format_dollars,
)
from evalfleet_store.protocols import Store
from evalfleet_worker.spend_estimator import Reservation, SpendEstimator

_NO_RESERVATION = Reservation(Spend(), Spend())
# Credit drawn ahead to save round trips, as a fraction of the reservations in flight.
_PREFETCH_FRACTION_WITH_CAP = 0.25
_PREFETCH_FRACTION_WITHOUT_CAP = 1.0
_PREFETCH_MARGIN_FACTOR = 2  # prefetch only if the cap covers this multiple of those reservations
_MIN_SYNC_INTERVAL_SECONDS = 0.005
_ROUNDING_TOLERANCE = 1e-9


class _Waiter(NamedTuple):
    compute_reservation: Callable[[], Reservation]  # its value changes as responses arrive
    future: asyncio.Future[Reservation]


class _CreditGrant(NamedTuple):
    credit: Reservation
    unmeasured_counts: Counter[str]  # by binding id, including the waiters that `credit` covers
    has_attempts: bool  # in flight, or about to be sent
    is_insufficient: bool  # `credit` does not cover every waiter


class SpendLimiter:
    """Draws credit from the shared ledger in blocks, so that few requests wait for the store."""

    def __init__(self, store: Store, spend_limit: SpendLimit) -> None:
        self._store = store
        self._spend_limit = spend_limit
        self._owner_id = secrets.token_hex(6)  # of its entry in the ledger
        self._prefetch_fraction = (
            _PREFETCH_FRACTION_WITH_CAP if spend_limit.is_capped else _PREFETCH_FRACTION_WITHOUT_CAP
        )
        self._unmeasured_counts: Counter[str] = Counter()
        self._estimators: dict[str, SpendEstimator] = {}
        self._spent = Spend()
        self._unconfirmed = Spend()
        self._unpriced_usage: dict[str, TokenUsage] = {}
        self._in_flight = _NO_RESERVATION
        self._credit = _NO_RESERVATION  # its amount includes what is already spent
        self._in_flight_count = 0
        self._version = 0
        self._waiters: deque[_Waiter] = deque()
        self._is_dirty = False  # the ledger entry is out of date
        self._is_closing = False
        self._is_syncing = False
        self._wake_event = asyncio.Event()

    def get_estimator(self, binding: ModelBinding) -> SpendEstimator:
        if binding.id not in self._estimators:
            self._estimators[binding.id] = SpendEstimator(binding)
        return self._estimators[binding.id]

    def try_reserve(self, reservation: Reservation) -> bool:
        """Reserve without waiting, if the credit already drawn covers it."""
        if self._waiters or self._is_syncing or not self._has_credit(reservation):
            return False
        self._add_in_flight(reservation)
        return True

    async def reserve_spend(self, compute_reservation: Callable[[], Reservation]) -> Reservation:
        """Wait for credit. Raises BackendError when the cap is reached."""
        future = asyncio.Future[Reservation]()
        self._waiters.append(_Waiter(compute_reservation, future))
        self._wake_event.set()
        try:
            return await future
        except asyncio.CancelledError:
            if not future.cancelled() and not future.exception():
                self.release_reservation(future.result())
            raise

    def release_reservation(self, reservation: Reservation, spent: Spend | None = None) -> None:
        """End an attempt, and record the spend that its response confirms."""
        self._in_flight_count -= 1
        self._is_dirty = True
        self._in_flight = (
            _add_reservations(self._in_flight, reservation, -1)
            if self._in_flight_count
            else _NO_RESERVATION
        )
        if reservation.unmeasured_binding_id:
            self._unmeasured_counts[reservation.unmeasured_binding_id] -= 1
        if spent:
            self._spent = self._spent.add(spent)
        if self._waiters or not self._in_flight_count:
            self._wake_event.set()

    def charge_reservation(self, reservation: Reservation) -> None:
        """End an attempt whose usage is unknown, and keep its reservation charged."""
        self.record_unconfirmed(reservation.amount)
        self.release_reservation(reservation._replace(unmeasured_binding_id=""))

    def record_unconfirmed(self, amount: Spend) -> None:
        """Charge an estimate for an attempt without usage. A negative amount corrects one."""
        self._unconfirmed = self._unconfirmed.add(amount)
        self._is_dirty = True

    def record_unpriced(self, model_id: str, input_tokens: int, output_tokens: int) -> None:
        """Keep the usage of a model without a price, which is charged once it has one."""
        usage = TokenUsage(1, input_tokens, output_tokens)
        self._unpriced_usage[model_id] = usage.add(self._unpriced_usage.get(model_id))

    def close(self) -> None:
        """Make `run` return once every attempt is released and written to the ledger."""
        self._is_closing = True
        self._wake_event.set()

    async def run(self) -> None:
        while self._is_dirty or self._in_flight_count or not self._is_closing:
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_INTERVAL):
                    await self._wake_event.wait()
            self._wake_event.clear()
            try:
                await self.sync_ledger()
            except StoreUnavailableError:
                if self._is_closing and not self._in_flight_count:
                    return
            await asyncio.sleep(0 if self._is_closing else _MIN_SYNC_INTERVAL_SECONDS)

    async def sync_ledger(self) -> None:
        """Write this worker's ledger entry, draw credit, and admit the waiters that it covers."""
        if not (self._is_dirty or self._in_flight_count or self._waiters):
            return
        self._is_dirty = False
        self._is_syncing = True
        self._version += 1
        try:
            self._credit, is_exhausted = await self._store.update_state(
                self._spend_limit.ledger_key, self._draw_credit
            )
        except StoreUnavailableError:
            self._is_dirty = True
            self._credit = _NO_RESERVATION
            raise
        finally:
            self._is_syncing = False
        self._admit_waiters(is_exhausted)

    def _admit_waiters(self, is_exhausted: bool) -> None:
        """Admit waiters in order while the credit lasts. At the cap, fail the others."""
        while self._waiters:
            compute_reservation, future = self._waiters[0]
            if not future.done():
                reservation = compute_reservation()
                if self._has_credit(reservation):
                    self._add_in_flight(reservation)
                    future.set_result(reservation)
                elif is_exhausted:
                    future.set_exception(_make_cap_error(reservation.amount))
                else:
                    break
            self._waiters.popleft()

    @property
    def _committed_spend(self) -> Reservation:
        amount = self._spent.add(self._unconfirmed).add(self._in_flight.amount)
        return Reservation(amount, self._in_flight.headroom)

    def _has_credit(self, reservation: Reservation) -> bool:
        required = _add_reservations(self._committed_spend, reservation, 1 - _ROUNDING_TOLERANCE)
        return required.amount.is_within(self._credit.amount) and required.headroom.is_within(
            self._credit.headroom
        )

    def _add_in_flight(self, reservation: Reservation) -> None:
        if not self._in_flight_count:
            self._wake_event.set()  # the run waits while the ledger shows this worker as active
        self._in_flight = _add_reservations(self._in_flight, reservation)
        self._in_flight_count += 1
        if reservation.unmeasured_binding_id:
            self._unmeasured_counts[reservation.unmeasured_binding_id] += 1

    def _draw_credit(self, state: str, now: float) -> tuple[str, tuple[Reservation, bool]]:
        """Return the new ledger state, this worker's credit, and whether the cap is reached."""
        ledger = Ledger.from_json(state)
        max_overruns = {
            binding_id: estimator.max_overrun
            for binding_id, estimator in self._estimators.items()
            if any(estimator.max_overrun)
        }
        # With this placeholder, the ledger's total is all that this worker's credit does not cover.
        ledger.entries[self._owner_id] = LedgerEntry(
            unmeasured_counts=self._unmeasured_counts, max_overruns=max_overruns
        )
        are_others_active = ledger.has_active_reservations(now)
        grant = self._compute_credit(
            ledger.charged_spend, ledger.get_headroom(now), are_others_active
        )
        reserved = grant.credit.amount.add(self._spent, -1)
        ledger.entries[self._owner_id] = LedgerEntry(
            version=self._version,
            spent=self._spent,
            reserved=reserved if grant.has_attempts else self._unconfirmed,
            active_until=now + LEASE_SECONDS if grant.has_attempts else 0,
            headroom=grant.credit.headroom,
            unpriced_usage=self._unpriced_usage,
            origin=self._spend_limit.origin,
            unmeasured_counts=+grant.unmeasured_counts,  # the unary plus drops zeros
            max_overruns=max_overruns,
        )
        # While any attempt is in flight, its response may release part of its reservation.
        is_exhausted = grant.is_insufficient and not (grant.has_attempts or are_others_active)
        return ledger.model_dump_json(), (grant.credit, is_exhausted)

    def _compute_credit(
        self, charged_to_others: Spend, headroom_of_others: Spend, are_others_active: bool
    ) -> _CreditGrant:
        """Return credit for the spend so far, the waiters that fit under the cap, and a spare."""
        blocked_by_others = charged_to_others.add(headroom_of_others)

        def fits_under_cap(credit: Reservation) -> bool:
            total = blocked_by_others.add(credit.amount).add(credit.headroom)
            return self._spend_limit.allows_spend(total)

        credit = self._committed_spend
        unmeasured_counts = self._unmeasured_counts.copy()
        has_attempts = bool(self._in_flight_count)
        for compute_reservation, future in self._waiters:
            if future.done():
                continue
            reservation = compute_reservation()
            increased_credit = _add_reservations(credit, reservation)
            # A request that is alone in flight needs no headroom: only it can exceed the cap.
            is_only_request = not (has_attempts or are_others_active)
            fits_without_headroom = self._spend_limit.allows_spend(
                charged_to_others.add(increased_credit.amount)
            )
            if not (
                fits_under_cap(increased_credit) or (is_only_request and fits_without_headroom)
            ):
                return _CreditGrant(credit, unmeasured_counts, has_attempts, is_insufficient=True)
            credit = increased_credit
            has_attempts = True
            if reservation.unmeasured_binding_id:
                unmeasured_counts[reservation.unmeasured_binding_id] += 1
        if fits_under_cap(_add_reservations(credit, self._in_flight, _PREFETCH_MARGIN_FACTOR)):
            credit = _add_reservations(credit, self._in_flight, self._prefetch_fraction)
        return _CreditGrant(credit, unmeasured_counts, has_attempts, is_insufficient=False)


def _add_reservations(first: Reservation, second: Reservation, factor: float = 1) -> Reservation:
    return Reservation(
        first.amount.add(second.amount, factor), first.headroom.add(second.headroom, factor)
    )


def _make_cap_error(amount: Spend) -> BackendError:
    cost = f" ({format_dollars(amount.dollars)})" if amount.dollars else ""
    detail = f"the next call could use {amount.tokens:,.0f} tokens{cost}, including `max_tokens`"
    return BackendError(ErrorAction.STOP, ErrorCode.SPEND_LIMIT_REACHED, detail)
