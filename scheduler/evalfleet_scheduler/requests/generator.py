"""`GridRequestGenerator`: one interface to the requests of cells with and without steps."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from evalfleet_scheduler.grid.grid import Grid, SingleRequestPlan, Trial
from evalfleet_scheduler.requests.single_request import SingleRequestGenerator
from evalfleet_scheduler.requests.step_executor import StepExecutor
from evalfleet_schemas.messages import Message
from evalfleet_schemas.requests import Request, Response
from evalfleet_store.response_cache import ResponseCache

_FINALIZE_BATCH_SIZE = 1000


class RequestSample(NamedTuple):
    """A typical request, for estimating what an item costs."""

    binding_name: str
    messages: Sequence[Message]
    requests_per_item: float


class GridRequestGenerator:
    """Generates the requests that are ready, given the responses so far.

    Items advance in order across all cells, so that a partial run is a fair sample of each.
    Each binding is served either by a `SingleRequestGenerator` or by the `StepExecutor`.
    """

    def __init__(self, grid: Grid, response_cache: ResponseCache, is_dry_run: bool = False) -> None:
        self.grid = grid
        self.bindings = grid.bindings
        self.step_executor = StepExecutor(
            grid.step_plans, lambda key: bool(response_cache.find_cached_keys([key])), is_dry_run
        )
        # For each trial that stopped early, the number of items that count.
        self.stop_indices: dict[Trial, int] = {}
        self._response_cache = response_cache
        self._single_requests = SingleRequestGenerator(grid.single_request_plans)
        self._last_step_messages: dict[str, Sequence[Message]] = {}  # by binding name

    @property
    def max_item_index(self) -> float:
        """No item from this index on is started."""
        return self._single_requests.max_item_index

    @max_item_index.setter
    def max_item_index(self, index: float) -> None:
        self._single_requests.max_item_index = index

    @property
    def keys_by_plan(self) -> Mapping[SingleRequestPlan, Any]:
        """The keys generated so far, by item index: lists, or Series after `finalize_records`."""
        return self._single_requests.keys_by_plan

    @property
    def total_requests(self) -> int:
        """The number of distinct requests. Those of steps are extrapolated from started items."""
        executor = self.step_executor
        item_count = max(executor.item_counts.values(), default=0)
        scale = max(1, item_count / max(1, executor.started_count))
        step_request_count = round(executor.item_request_count * scale) + len(executor.shared_keys)
        return self._single_requests.total_requests + step_request_count

    @property
    def progress_marker(self) -> object:
        """A value that changes when requests may have become ready without any new response."""
        return self.step_executor.started_count, self.max_item_index

    def count_finished_items(self, stopped_bindings: Collection[str] = ()) -> float:
        """Return the index of the first item with an unfinished request; inf if there is none.

        Baselines and `stopped_bindings` are ignored, and so are steps if any binding has stopped.
        """
        names = self._list_paced_bindings(stopped_bindings)
        counts = [self._single_requests.count_finished_items(name) for name in names]
        if self.step_executor.has_unfinished_items and not stopped_bindings:
            counts.append(self.step_executor.finished_count)
        return min(counts, default=math.inf)

    def estimate_progress(self, stopped_bindings: Collection[str] = ()) -> float:
        """Return how many items' worth of outcomes the slowest binding has, in any order.

        Unlike `count_finished_items`, it is not limited by one slow request.
        """
        names = self._list_paced_bindings(stopped_bindings)
        estimates = [self._single_requests.estimate_progress(name) for name in names]
        executor = self.step_executor
        if executor.has_unfinished_items and not stopped_bindings:
            estimates.append(executor.started_count - executor.in_progress_count)
        return max(self.count_finished_items(stopped_bindings), min(estimates, default=math.inf))

    def expects_requests(self, binding_name: str) -> bool:
        """Return whether a binding that has no ready request may have one later."""
        if binding_name in self._single_requests.binding_names:
            return not self._single_requests.is_exhausted(binding_name)
        return self.step_executor.has_unfinished_items

    def take_ready_requests(self, binding_name: str, max_count: int) -> list[Request]:
        """Return new requests that can be sent now."""
        if binding_name in self._single_requests.binding_names:
            return self._single_requests.take_ready_requests(binding_name, max_count)
        requests = self.step_executor.take_ready_requests(
            binding_name, max_count, self.max_item_index
        )
        if requests:
            self._last_step_messages[binding_name] = requests[-1].messages
        return requests

    def record_results(
        self, binding_name: str, answered_keys: Sequence[str], errors_by_key: Mapping[str, str]
    ) -> None:
        """Record finished requests. The responses to `answered_keys` must be in the local cache."""
        if binding_name in self._single_requests.binding_names:
            self._single_requests.record_finished(binding_name, (*answered_keys, *errors_by_key))
        else:
            responses = self.read_responses(answered_keys)
            self.step_executor.record_results({**responses, **errors_by_key})

    def record_placeholders(self, binding_name: str, keys: Sequence[str]) -> None:
        """In a dry run, continue as if the remaining requests taken, `keys`, had been answered."""
        if binding_name in self._single_requests.binding_names:
            self._single_requests.clear_pending(binding_name)
        else:
            self.step_executor.record_results(dict.fromkeys(keys))

    def retain_trials(self, active_trials: Iterable[Trial]) -> set[str]:
        """Cancel all other trials, and return the keys of the requests that only they needed."""
        active_plans: set[object] = set(self.grid.selection_plans.values())
        for trial in active_trials:
            active_plans |= {trial.test_plan, trial.calibration_plan}
        cancelled_plans = [plan for plan in self.grid.step_plans if plan not in active_plans]
        step_keys = self.step_executor.cancel_plans(cancelled_plans)
        return step_keys | self._single_requests.retain_plans(active_plans)

    def finalize_records(self) -> None:
        """Advance every remaining item as far as stored responses allow, without sending."""
        self._single_requests.finalize_keys()
        executor = self.step_executor
        executor.record_results(self.read_responses(executor.pending_keys))
        step_binding_names = self.bindings.keys() - self._single_requests.binding_names
        has_progressed = True
        while has_progressed:
            has_progressed = executor.start_next_item(math.inf, ignore_backlog=True)
            for name in step_binding_names:
                requests = executor.take_ready_requests(name, _FINALIZE_BATCH_SIZE, 0)
                if requests:
                    keys = [request.key for request in requests]
                    executor.record_results(self.read_responses(keys))
                    has_progressed = True

    def read_responses(self, keys: Sequence[str]) -> dict[str, Response]:
        """Return the stored responses to `keys`, omitting keys that have none."""
        return {
            key: Response.model_validate_json(response_json)
            for key, response_json in self._response_cache.read_responses(keys)
        }

    def find_incomplete_responses(self, binding_name: str, keys: Collection[str]) -> list[str]:
        """Return the keys of stored responses that hold nothing of what the model generated.

        Release 0.2.0 stored a provider's empty replies, and dropped tool calls.
        """
        binding = self.bindings[binding_name]
        if not (keys and binding.is_billed):
            return []
        has_tools = bool(binding.params.keys() & {"tools", "functions"})
        responses = self.read_responses(self._response_cache.find_keys_without_text(list(keys)))
        return [
            key
            for key, response in responses.items()
            if response.finish == "stop"
            and not (response.is_empty or response.tool_calls)
            and (has_tools or not response.output_tokens)
        ]

    def sample_requests(self) -> Iterator[RequestSample]:
        """Yield a typical request of each single-request plan, and of each binding of steps."""
        for plan, messages in self._first_messages.items():
            yield RequestSample(plan.binding_name, messages, 1)
        executor = self.step_executor
        requests_per_item = executor.item_request_count / max(1, executor.started_count)
        for binding_name, messages in self._last_step_messages.items():
            yield RequestSample(binding_name, messages, requests_per_item)

    def list_keys(self, binding_names: Collection[str]) -> set[str]:
        """Return the keys of all requests generated so far for these bindings."""
        keys = {
            key
            for key, request in self.step_executor.submitted_requests.items()
            if request.binding_name in binding_names
        }
        for plan, plan_keys in self.keys_by_plan.items():
            if plan.binding_name in binding_names:
                keys.update(plan_keys)
        return keys

    def list_auxiliary_keys(self) -> list[str]:
        """Return the keys of steps' requests, and of requests past a trial's stop index."""
        keys = list(self.step_executor.submitted_requests)
        for trial, stop_index in self.stop_indices.items():
            if isinstance(trial.test_plan, SingleRequestPlan):
                keys.extend(self.keys_by_plan[trial.test_plan][stop_index:])
        return keys

    def get_binding_name(self, key: str) -> str:
        if origin := self._single_requests.find_origin(key):
            plan, _ = origin
            return plan.binding_name
        return self.step_executor.submitted_requests[key].binding_name

    def get_request_group(self, key: str) -> object:
        """Return the plan or node that built a request. A group's requests are of similar size."""
        if origin := self._single_requests.find_origin(key):
            plan, _ = origin
            return plan
        return self.step_executor.submitted_requests[key].node

    def get_messages(self, key: str) -> Sequence[Message]:
        """Render a request's messages again. An unknown key has none."""
        if origin := self._single_requests.find_origin(key):
            plan, item_index = origin
            return plan.render_messages(item_index)
        if key in self.step_executor.submitted_requests:
            return self.step_executor.get_messages(key)
        return []

    @cached_property
    def _first_messages(self) -> dict[SingleRequestPlan, Sequence[Message]]:
        return {
            plan: plan.render_messages(0)
            for plan in self.grid.single_request_plans
            if not plan.is_training_request
        }

    def _list_paced_bindings(self, stopped_bindings: Collection[str]) -> list[str]:
        """Return the running single-request bindings that advance item by item: not baselines."""
        return [
            name
            for name in self._single_requests.binding_names
            if name not in stopped_bindings and self.bindings[name].kind != "fit"
        ]
