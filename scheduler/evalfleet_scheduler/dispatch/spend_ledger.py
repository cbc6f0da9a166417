"""Builds a run's spend limit, and tracks the experiment's total spend across runs."""

import asyncio
import time
from collections.abc import Iterable

from evalfleet_backends.cost import CostCalculator
from evalfleet_scheduler.config.compiler import CompiledExperiment
from evalfleet_scheduler.dispatch.scheduler import Scheduler
from evalfleet_schemas.errors import InputError, StoreUnavailableError
from evalfleet_schemas.requests import ModelBinding, Response
from evalfleet_schemas.spend import (
    Ledger,
    LedgerEntry,
    Spend,
    SpendLimit,
    TokenUsage,
    format_dollars,
    make_ledger_merger,
)
from evalfleet_store.protocols import Store
from evalfleet_store.response_cache import ResponseCache

_SETTLE_TIMEOUT_SECONDS = 1
_SETTLE_POLL_SECONDS = 0.02


def build_spend_limit(
    compiled: CompiledExperiment, max_cost: float | None = None, max_tokens: int | None = None
) -> SpendLimit:
    """Return the run's spend limit. Raise InputError if a model's cost has no upper bound."""
    ledger_key = f"spent on {compiled.experiment.name}"  # stored, so it must not change
    if compiled.options.fresh is not None:
        ledger_key += f"/{compiled.options.fresh}"
    origin = str(compiled.path.resolve()) if compiled.path else "the Python API"
    spend_limit = SpendLimit(
        ledger_key=ledger_key, max_dollars=max_cost, max_tokens=max_tokens, origin=origin
    )
    if not spend_limit.is_capped:
        return spend_limit
    option = "--max-tokens" if max_cost is None else "--max-cost"
    for name, binding in compiled.grid.bindings.items():
        if binding.is_billed and max_cost is not None and not binding.price:
            raise InputError(
                f"{option}: the price of {name} ({binding.target.id}) is unknown; set the model's "
                "`price` in dollars per million tokens, such as `price: {input: 0.1, output: 0.4}`"
            )
        if binding.is_billed and not binding.max_output_tokens:
            raise InputError(
                f"{option} requires a limit on the reply length of {name}; "
                "set one in the model's `params`, such as `max_tokens: 256`"
            )
    return spend_limit


class SpendLedger:
    """The scheduler's view of the ledger that workers and batches write their spend to.

    The store's ledger and its mirror on this machine are merged in both directions, so the total
    survives a lost Redis or a change of store.
    """

    def __init__(
        self, spend_limit: SpendLimit, store: Store, response_cache: ResponseCache
    ) -> None:
        self.spend_limit = spend_limit
        self.ledger = Ledger()
        self._store = store
        self._response_cache = response_cache
        self._synced_at = 0.0  # by the store's clock

    async def open(self) -> None:
        """Load the ledger at the start of a run. Raise InputError if the cap cannot be enforced."""
        ledger_key = self.spend_limit.ledger_key
        if self.spend_limit.is_capped and await self._store.is_state_stale(ledger_key):
            raise InputError(
                "a fleet run of this experiment is in progress or was interrupted, and its spend "
                "is recorded only in Redis; resume it with --redis, so that the cap is enforced"
            )
        await self._store.mark_mirror_stale(ledger_key)
        await self.sync()

    async def charge_unpriced_usage(self, bindings: Iterable[ModelBinding]) -> None:
        """Charge for tokens that were used before their model had a price."""
        entries = list(self.ledger.entries.values())
        # These entries do not say which model used their tokens, so the stored responses must.
        unitemized_tokens = sum(
            entry.spent.tokens + entry.reserved.tokens
            for entry in entries
            if entry.unpriced_usage is None and not entry.spent.add(entry.reserved).dollars
        )
        priced_bindings = {binding.target.id: binding for binding in bindings if binding.price}
        for model_id, binding in priced_bindings.items():
            cost_calculator = CostCalculator(binding)
            usage = TokenUsage()
            for entry in entries:
                usage = usage.add((entry.unpriced_usage or {}).get(model_id))
            if request_count := usage.request_count:
                cost = request_count * cost_calculator.compute_cost(
                    usage.input_tokens / request_count, usage.output_tokens / request_count
                )
                self._set_charge(f"unpriced usage of {model_id}", cost)
            owner = f"unitemized usage of {model_id}"
            if unitemized_tokens and owner not in self.ledger.entries:
                input_tokens, output_tokens = self._response_cache.sum_tokens(model_id)
                unitemized_fraction = min(
                    1, unitemized_tokens / max(1, input_tokens + output_tokens)
                )
                cost = cost_calculator.get_rates(0).compute_cost(
                    input_tokens, output_tokens, 0, 0, 0
                )
                self._set_charge(owner, unitemized_fraction * cost)
        await self.sync()

    def _set_charge(self, owner: str, cost: float) -> None:
        previous = self.ledger.entries.get(owner, LedgerEntry())
        self.ledger.entries[owner] = LedgerEntry(
            previous.version + 1, Spend(cost), unpriced_usage={}, origin=self.spend_limit.origin
        )

    def describe_other_origins(self) -> str | None:
        """Return a message with the spend of each other origin in this ledger, if there is any.

        An origin is the path of an experiment file; files with the same `name` share a ledger.
        """
        totals: dict[str, Spend] = {}
        for entry in self.ledger.entries.values():
            if entry.origin != self.spend_limit.origin:
                origin = entry.origin or "batches or older runs"
                totals[origin] = totals.get(origin, Spend()).add(entry.spent).add(entry.reserved)
        descriptions = [
            f"{format_dollars(total.dollars)} and {total.tokens:,.0f} tokens by {origin}"
            for origin, total in totals.items()
            if total.tokens
        ]
        if not descriptions:
            return None
        return (
            f"the cap counts every run under this experiment's `name`, which includes "
            f"{'; '.join(descriptions)}. "
            "If that is another experiment, give this one its own `name`"
        )

    async def sync(self) -> bool:
        """Merge the ledger's copies. Return False if the store is unavailable."""
        try:
            self._synced_at = await self._store.merge_mirrored_state(
                self.spend_limit.ledger_key, make_ledger_merger(self.ledger)
            )
        except StoreUnavailableError:
            self._synced_at = time.time()
            return False
        return True

    def estimate_cache_savings(self, scheduler: Scheduler) -> float:
        """Estimate the cost of the run's cache hits in dollars, from a sample of them."""
        total = 0.0
        for binding, request_count, sampled_keys in scheduler.iter_cache_hits():
            if binding.price and sampled_keys:
                responses = (
                    Response.model_validate_json(text)
                    for _, text in self._response_cache.read_responses(sampled_keys)
                )
                costs = filter(None, map(CostCalculator(binding).compute_actual_spend, responses))
                total += Spend.sum_all(costs).dollars * request_count / len(sampled_keys)
        return total

    def summarize_spend(self, is_running: bool = False) -> dict[str, float | None]:
        """Return the total spend and the caps, under the keys that the manifest uses.

        "unsure" is the reserved spend that no response has confirmed, and is included in "dollars".
        With `is_running`, the totals exclude the reservations of requests in flight.
        """
        in_flight_reservations = [
            entry.reserved
            for entry in self.ledger.entries.values()
            if is_running and entry.active_until > self._synced_at
        ]
        cost, tokens = self.ledger.charged_spend.add(Spend.sum_all(in_flight_reservations), -1)
        caps = {"max_cost": self.spend_limit.max_dollars, "max_tokens": self.spend_limit.max_tokens}
        return {
            "dollars": cost,
            "tokens": round(tokens),
            "unsure": self.ledger.reserved_spend.dollars,
        } | caps

    async def wait_until_settled(self, have_workers_finished: bool) -> None:
        """Wait briefly for the workers' last ledger entries, which follow their last responses.

        If nothing more can be spent, the mirror is then marked as current.
        """
        deadline = time.monotonic() + _SETTLE_TIMEOUT_SECONDS
        is_current = await self.sync()
        while self.ledger.has_active_reservations(self._synced_at) and time.monotonic() < deadline:
            await asyncio.sleep(_SETTLE_POLL_SECONDS)
            is_current = await self.sync()
        if is_current and have_workers_finished:
            await self._store.mark_mirror_current(self.spend_limit.ledger_key)
