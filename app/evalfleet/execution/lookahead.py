"""Limits how far ahead requests are generated: near a spend cap, and during early stopping."""

import math

from evalfleet.execution.early_stopping import EarlyStopper
from evalfleet_backends.cost import CostCalculator
from evalfleet_collector.statistics.sequential_test import LOOKAHEAD_FRACTION
from evalfleet_scheduler.dispatch.scheduler import Scheduler
from evalfleet_scheduler.dispatch.spend_ledger import SpendLedger
from evalfleet_scheduler.requests.generator import GridRequestGenerator
from evalfleet_schemas.spend import Spend

MIN_LOOKAHEAD_REQUESTS = 64
# Under a spend cap, how far a fast model may lead, as a fraction of the slowest model's items.
_CAPPED_LOOKAHEAD_FRACTION = 0.2


class LookaheadController:
    """Sets the request generator's `max_item_index`. The scheduler calls it as responses arrive.

    Under a spend cap the limit keeps all cells on about the same items, so that they can be
    compared when the cap is reached. During early stopping it avoids requests for cells that are
    about to be dropped.

    In the methods, `finished_count` is the number of leading items whose requests have all
    finished, and `progress` is the estimated item count without waiting for slow requests.
    """

    def __init__(
        self,
        request_generator: GridRequestGenerator,
        spend_ledger: SpendLedger,
        early_stopper: EarlyStopper | None,
        use_batch_api: bool,
    ) -> None:
        self._request_generator = request_generator
        self._spend_ledger = spend_ledger
        self._early_stopper = early_stopper
        self._uses_batch_api = use_batch_api
        grid = request_generator.grid
        self._cost_calculators = {
            name: CostCalculator(binding)
            for name, binding in grid.bindings.items()
            if binding.is_billed
        }
        has_live_steps = bool(grid.step_plans) and not use_batch_api
        can_cells_diverge = len(self._cost_calculators) > 1 or has_live_steps
        self._is_capped = spend_ledger.spend_limit.is_capped and can_cells_diverge
        concurrency_limits = {
            binding.rate_limit_key: binding.limits.concurrency or 0
            for binding in grid.bindings.values()
        }
        self._min_request_count = max(MIN_LOOKAHEAD_REQUESTS, sum(concurrency_limits.values()))

    def __call__(self, scheduler: Scheduler) -> set[str]:
        """Update `max_item_index`, and return the keys of the requests to cancel."""
        early_stopper = self._early_stopper
        if not (early_stopper or self._is_capped):
            return set()
        if early_stopper and scheduler.stop_reasons:
            # No cell can be dropped any more, so continuing would execute the whole grid.
            scheduler.stop("--stop-early requires answers from every model")
            early_stopper = None

        finished_count = self._request_generator.count_finished_items(scheduler.stop_reasons)
        cancelled_keys: set[str] = set()
        if early_stopper:
            cancelled_keys = early_stopper.evaluate_due_checkpoints(finished_count)
        progress = self._request_generator.estimate_progress(scheduler.stop_reasons)

        item_limit = math.inf
        if early_stopper and early_stopper.next_checkpoint < math.inf:
            item_limit = early_stopper.next_checkpoint
            # Until a request has been executed, stored responses alone may reach a decision.
            if scheduler.status.executed > 0:
                item_limit = max(
                    item_limit,
                    self._compute_early_stopping_limit(early_stopper, finished_count, progress),
                )
        elif self._is_capped and finished_count < math.inf:
            item_limit = self._compute_capped_limit(finished_count, progress)
        self._request_generator.max_item_index = item_limit
        return cancelled_keys

    def _compute_early_stopping_limit(
        self, early_stopper: EarlyStopper, finished_count: float, progress: float
    ) -> float:
        """Return the maximum item index to send during early stopping.

        It includes no lookahead if slow requests are delaying an imminent decision.
        """
        min_items = self._min_request_count / max(1, len(early_stopper.active_trials))
        if progress - finished_count > min_items and early_stopper.is_decision_imminent(progress):
            return math.ceil(progress)
        lookahead = max(min_items, finished_count * LOOKAHEAD_FRACTION) + progress - finished_count
        return progress + lookahead

    def _compute_capped_limit(self, finished_count: float, progress: float) -> float:
        """Return the item limit, which includes all items that the cap covers in the worst case."""
        max_item_spend = self._compute_max_item_spend()
        affordable_items: float = 0
        if max_item_spend.tokens:
            affordable_items = self._spend_ledger.spend_limit.count_affordable(
                max_item_spend, self._spend_ledger.ledger.charged_spend
            )
            if self._uses_batch_api:  # a submitted batch cannot be paused
                return finished_count + max(1, affordable_items)
        min_items = MIN_LOOKAHEAD_REQUESTS / len(self._request_generator.grid.trials)
        lookahead = max(min_items, progress * _CAPPED_LOOKAHEAD_FRACTION)
        lookahead += min(lookahead, progress - finished_count)
        return progress + max(1, lookahead, affordable_items)

    def _compute_max_item_spend(self) -> Spend:
        """Return the worst-case spend of one item's requests, estimated from recent prompts."""
        spends = []
        for binding_name, messages, request_count in self._request_generator.sample_requests():
            if calculator := self._cost_calculators.get(binding_name):
                request_spend = calculator.compute_max_request_spend(messages, self._uses_batch_api)
                spends.append(Spend().add(request_spend, request_count))
        return Spend.sum_all(spends)
