"""Generates the requests of `SingleRequestPlan`s: the fast path, which keeps no per-item state."""

import math
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import Any

import polars as pl

from evalfleet_scheduler.grid.grid import SingleRequestPlan
from evalfleet_scheduler.prompts.shared_prefix import SharedPrefixDetector
from evalfleet_scheduler.requests.request_index import RequestIndex
from evalfleet_schemas.requests import Request


class SingleRequestGenerator:
    """Generates each binding's requests in item order, across all of its plans."""

    def __init__(self, plans: Sequence[SingleRequestPlan]) -> None:
        self.max_item_index = math.inf  # no item from this index on is started
        # The keys generated so far, by item index: a list, and after `finalize_keys` a Series.
        self.keys_by_plan: dict[SingleRequestPlan, Any] = {plan: [] for plan in plans}
        self._plans = plans
        self._request_counts = {plan: len(plan) for plan in plans}  # reduced by cancellation
        self._skipped_count = 0  # of duplicate and cancelled requests
        self._request_index = RequestIndex()
        self._cancelled_keys: set[str] = set()

        # The remaining attributes are by binding name.
        self._active_plan_counts = Counter(plan.binding_name for plan in plans)
        self.binding_names = frozenset(self._active_plan_counts)
        self._iterators = {name: self._generate_requests(name) for name in self.binding_names}
        self._current_item_indices = dict.fromkeys(self.binding_names, 0.0)  # inf when exhausted
        # The item index of each request without an outcome, oldest first.
        self._pending_items = {name: OrderedDict[str, int]() for name in self.binding_names}

    @property
    def total_requests(self) -> int:
        return sum(self._request_counts.values()) - self._skipped_count

    def is_exhausted(self, binding_name: str) -> bool:
        return self._current_item_indices[binding_name] == math.inf

    def count_finished_items(self, binding_name: str) -> float:
        """Return the index of the binding's first unfinished item; inf if there is none."""
        pending_indices = self._pending_items[binding_name].values()
        return next(iter(pending_indices), self._current_item_indices[binding_name])

    def estimate_progress(self, binding_name: str) -> float:
        """Return how many items' worth of outcomes the binding has; inf if it has finished."""
        pending_count = len(self._pending_items[binding_name])
        if self.is_exhausted(binding_name) and not pending_count:
            return math.inf
        item_count = max(self._request_counts.values())
        started_count = min(self._current_item_indices[binding_name], item_count)
        return started_count - pending_count / self._active_plan_counts[binding_name]

    def take_ready_requests(self, binding_name: str, max_count: int) -> list[Request]:
        requests = takewhile(bool, islice(self._iterators[binding_name], max_count))
        return [request for request in requests if request]

    def record_finished(self, binding_name: str, keys: Iterable[str]) -> None:
        pending_items = self._pending_items[binding_name]
        for key in keys:
            pending_items.pop(key, None)

    def clear_pending(self, binding_name: str) -> None:
        self._pending_items[binding_name].clear()

    def retain_plans(self, active_plans: Collection[object]) -> set[str]:
        """Stop generating for all other plans, and return the pending keys that only they need."""
        needed_keys: set[str] = set()
        for plan, keys in self.keys_by_plan.items():
            if plan in active_plans:
                needed_keys.update(keys)
            else:
                self._request_counts[plan] = len(keys)
        unneeded_keys: set[str] = set()
        for pending_items in self._pending_items.values():
            for key in pending_items.keys() - needed_keys:
                del pending_items[key]
                unneeded_keys.add(key)
        self._cancelled_keys |= unneeded_keys
        self._skipped_count += len(unneeded_keys)
        return unneeded_keys

    def finalize_keys(self) -> None:
        """Compute the keys of all remaining requests, and compact them to free memory."""
        self.max_item_index = math.inf
        for requests in self._iterators.values():
            for _ in requests:
                pass
        self._request_index.freeze()
        self.keys_by_plan = {
            plan: pl.Series(keys, dtype=pl.String) for plan, keys in self.keys_by_plan.items()
        }

    def find_origin(self, key: str) -> tuple[SingleRequestPlan, int] | None:
        """Return the plan and item index that `key` was generated for, if it was generated here."""
        position = self._request_index.get_position(key)
        if position is None:
            return None
        item_index, plan_index = divmod(position, len(self._plans))
        return self._plans[plan_index], item_index

    def _generate_requests(self, binding_name: str) -> Iterator[Request | None]:
        """Yield each distinct request once, and None while `max_item_index` forbids the next."""
        plan_indices = {plan: index for index, plan in enumerate(self._plans)}
        plans = [plan for plan in self._plans if plan.binding_name == binding_name]
        prefix_detectors = {plan: SharedPrefixDetector() for plan in plans}
        request_counts = self._request_counts
        positions = self._request_index.positions
        pending_items = self._pending_items[binding_name]
        item_index = 0
        while plans := [plan for plan in plans if item_index < request_counts[plan]]:
            self._current_item_indices[binding_name] = item_index
            self._active_plan_counts[binding_name] = len(plans)
            while item_index >= self.max_item_index:
                yield None
            for plan in plans:
                if item_index >= request_counts[plan]:  # cancelled while this generator was paused
                    continue
                key, messages, _, payload = plan.build_request(item_index)
                self.keys_by_plan[plan].append(key)
                if key in positions and key not in self._cancelled_keys:
                    self._skipped_count += 1
                    continue
                self._cancelled_keys.discard(key)
                positions[key] = item_index * len(plan_indices) + plan_indices[plan]
                pending_items[key] = item_index
                prefix_length = prefix_detectors[plan].detect_length(messages)
                yield Request(key, messages, prefix_length, payload)
            item_index += 1
        self._current_item_indices[binding_name] = math.inf
