"""Amounts of spend, their caps, and the ledger of what an experiment has spent."""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import NamedTuple, Self

from pydantic import BaseModel

SPEND_LIMIT_MESSAGE = "the spend cap is reached"


class Spend(NamedTuple):
    dollars: float = 0
    tokens: float = 0

    def add(self, other: Spend, times: float = 1) -> Spend:
        return Spend(self.dollars + times * other.dollars, self.tokens + times * other.tokens)

    def elementwise_max(self, other: Spend) -> Spend:
        return Spend(max(self.dollars, other.dollars), max(self.tokens, other.tokens))

    def is_within(self, limit: Spend) -> bool:
        return self.dollars <= limit.dollars and self.tokens <= limit.tokens

    @classmethod
    def sum_all(cls, amounts: Iterable[Spend]) -> Self:
        return cls(*map(sum, zip(*amounts, strict=True)))


class TokenUsage(NamedTuple):
    request_count: int = 0
    input_tokens: int = 0
    output_tokens: int = 0

    def add(self, other: TokenUsage | None) -> TokenUsage:
        return TokenUsage(*map(sum, zip(self, other, strict=True))) if other else self


class SpendLimit(BaseModel, frozen=True, defer_build=True):
    """The key of a run's ledger, and the caps on its total."""

    ledger_key: str = ""
    max_dollars: float | None = None
    max_tokens: int | None = None
    origin: str = ""  # the experiment's file, to show where a ledger's spend came from

    @property
    def is_capped(self) -> bool:
        return self.max_dollars is not None or self.max_tokens is not None

    def allows_spend(self, total: Spend) -> bool:
        within = self.max_dollars is None or total.dollars <= self.max_dollars
        return within and (self.max_tokens is None or total.tokens <= self.max_tokens)

    def count_affordable(self, unit_spend: Spend, charged_spend: Spend) -> float:
        """Return how many times `unit_spend` fits under the caps, on top of `charged_spend`."""
        caps = self.max_dollars, self.max_tokens
        counts = (
            (cap - charged) / unit
            for cap, unit, charged in zip(caps, unit_spend, charged_spend, strict=True)
            if cap is not None and unit
        )
        return min(counts, default=math.inf)


class LedgerEntry(NamedTuple):
    """The charges of one worker in one run, or of one batch. Only its owner changes it.

    It is stored as a JSON array, so new fields go at the end.
    """

    version: int = 0
    spent: Spend = Spend()
    reserved: Spend = Spend()  # for attempts with an unknown outcome; a crash leaves it charged
    active_until: float = 0  # by the store's clock; until then, some of `reserved` may be released
    headroom: Spend = Spend()  # kept free while active, in case requests exceed their reservations
    unpriced_usage: dict[str, TokenUsage] | None = None  # by model id; None if not itemized
    origin: str = ""
    # By binding id: the attempts in `reserved` that were sent before any usage was reported, and
    # the most by which a response has exceeded its ceiling.
    unmeasured_counts: dict[str, int] = {}
    max_overruns: dict[str, Spend] = {}


class Ledger(BaseModel, defer_build=True):
    entries: dict[str, LedgerEntry] = {}  # by owner

    @classmethod
    def from_json(cls, state: str) -> Self:
        return cls.model_validate_json(state or "{}")

    @property
    def reserved_spend(self) -> Spend:
        """The spend that no response has confirmed."""
        reserved = Spend.sum_all(entry.reserved for entry in self.entries.values())
        for entry in self.entries.values():
            for binding_id, count in entry.unmeasured_counts.items():
                reserved = reserved.add(self._find_max_overrun(binding_id), count)
        return reserved

    @property
    def charged_spend(self) -> Spend:
        spent = Spend.sum_all(entry.spent for entry in self.entries.values())
        return spent.add(self.reserved_spend)

    def get_headroom(self, now: float) -> Spend:
        active_entries = (entry for entry in self.entries.values() if entry.active_until > now)
        return Spend.sum_all(entry.headroom for entry in active_entries)

    def has_active_reservations(self, now: float) -> bool:
        return any(entry.active_until > now for entry in self.entries.values())

    def _find_max_overrun(self, binding_id: str) -> Spend:
        overruns = (entry.max_overruns.get(binding_id, Spend()) for entry in self.entries.values())
        return reduce(Spend.elementwise_max, overruns)


def make_ledger_merger(ledger: Ledger) -> Callable[[str, float], tuple[str, float]]:
    """Return a `Store.update_state` function that merges the stored ledger and `ledger`.

    Both end up with the newest version of each entry. The function's result is the store's time.
    """

    def merge_ledgers(state: str, now: float) -> tuple[str, float]:
        for owner, entry in Ledger.from_json(state).entries.items():
            if owner not in ledger.entries or entry[:4] > ledger.entries[owner][:4]:
                ledger.entries[owner] = entry
        return ledger.model_dump_json(), now

    return merge_ledgers


def format_dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    if amount >= 100 or amount == int(amount):
        return f"${amount:,.0f}"
    return f"${amount:.2f}" if amount >= 0.1 else f"${amount:.6f}".rstrip("0").rstrip(".")
