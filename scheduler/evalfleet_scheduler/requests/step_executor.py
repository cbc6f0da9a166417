"""Runs items through their step plans. Each item resumes as soon as its own response arrives."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl

from evalfleet_scheduler.prompts.shared_prefix import SharedPrefixDetector
from evalfleet_scheduler.requests.placeholders import PlaceholderEstimator
from evalfleet_scheduler.requests.shared_requests import RequestOutcome, SharedRequestTracker
from evalfleet_scheduler.requests.step_records import (
    PENDING_RECORD,
    StepRecord,
    build_failure_record,
    build_record_frame,
    evaluate_step_plan,
)
from evalfleet_scheduler.steps.compiler import StepPlan
from evalfleet_scheduler.steps.graph import (
    ItemContext,
    ItemState,
    PlaceholderFactory,
    RequestOrigin,
    ResponsePending,
    SharedRequests,
    StepFailed,
)
from evalfleet_schemas.errors import ExperimentError
from evalfleet_schemas.messages import Message
from evalfleet_schemas.requests import Request, Response

# Backpressure: past either limit, no further item is started.
MAX_READY_REQUESTS = 2048  # submitted by nodes or about to be, and not yet taken by the dispatcher
MAX_PENDING_REQUESTS = 50_000  # submitted by nodes, and without an outcome
_SHARED_REQUEST_PRIORITY = -1  # ahead of every item index


class SubmittedRequest(NamedTuple):
    """The origin of a request: the first node and item that submitted its key.

    For a shared request, these are its group and its index in the group.
    """

    binding_name: str
    node: RequestOrigin
    item_index: int


@dataclass(slots=True, eq=False)
class _ItemTask:
    """The evaluation of one step plan for one item."""

    step_plan: StepPlan
    item: ItemState
    # The keys that it is registered for. It resumes on the outcome of the first; the others are
    # of sibling requests, whose outcomes it reads later.
    pending_keys: tuple[str, ...] = ()


class StepExecutor:
    """The `ResponseProvider` of a run: it queues the nodes' requests and resumes waiting items."""

    def __init__(
        self,
        step_plans: Sequence[StepPlan],
        is_stored: Callable[[str], bool],
        is_dry_run: bool = False,
    ) -> None:
        """`is_stored` tests whether the cache has a key. A dry run keeps no item records."""
        self.item_counts = {step_plan: len(step_plan) for step_plan in step_plans}  # 0 if cancelled
        self.started_count = 0  # of items
        self.submitted_requests: dict[str, SubmittedRequest] = {}
        self.shared_keys: set[str] = set()  # of the requests that belong to no item
        self._shared_trackers: dict[SharedRequests[Any], SharedRequestTracker[Any]] = {}
        self._is_stored = is_stored
        self._is_dry_run = is_dry_run
        self._max_item_count = max(self.item_counts.values(), default=0)
        self._records: dict[StepPlan, dict[int, StepRecord]] = {plan: {} for plan in step_plans}
        self._outcomes: dict[str, RequestOutcome] = {}
        self._placeholders = PlaceholderEstimator()
        # By binding name: a heap of (priority, request).
        self._ready_requests: defaultdict[str, list[tuple[int, Request]]] = defaultdict(list)
        # For each request without an outcome, the tasks that need it.
        self._tasks_by_key: dict[str, list[_ItemTask]] = {}
        self._tasks_awaiting_shared: set[_ItemTask] = set()
        self._unfinished_task_counts: dict[int, int] = {}  # by item index, in ascending order
        self._prefix_detectors = defaultdict[RequestOrigin, SharedPrefixDetector](
            SharedPrefixDetector
        )
        self._last_submitted_messages: Sequence[Message] = []

    @property
    def finished_count(self) -> int:
        """The index of the first item that has not finished."""
        return next(iter(self._unfinished_task_counts), self.started_count)

    @property
    def in_progress_count(self) -> int:
        """The number of items that have started and not finished."""
        return len(self._unfinished_task_counts)

    @property
    def has_unfinished_items(self) -> bool:
        return self.started_count < self._max_item_count or bool(self._unfinished_task_counts)

    @property
    def item_request_count(self) -> int:
        """The number of submitted requests, not counting shared ones."""
        return len(self.submitted_requests) - len(self.shared_keys)

    @property
    def pending_keys(self) -> list[str]:
        return list(self._tasks_by_key)

    def start_next_item(self, max_item_index: float, ignore_backlog: bool = False) -> bool:
        """Start the next item in every plan, unless a limit forbids it; return whether it did."""
        if self.started_count >= min(max_item_index, self._max_item_count):
            return False
        if not ignore_backlog and self._is_backlog_full():
            return False
        item = ItemState(self.started_count, self)
        self.started_count += 1
        step_plans = [plan for plan, count in self.item_counts.items() if item.index < count]
        self._unfinished_task_counts[item.index] = len(step_plans)
        for step_plan in step_plans:
            self._advance_task(_ItemTask(step_plan, item))
        return True

    def take_ready_requests(
        self, binding_name: str, max_count: int, max_item_index: float
    ) -> list[Request]:
        """Return requests, the earliest items' first, so that a partial run has complete items."""
        ready_heap = self._ready_requests[binding_name]
        for _ in range(max_count):
            if len(ready_heap) >= max_count or not self.start_next_item(max_item_index):
                break
        return [heapq.heappop(ready_heap)[1] for _ in range(min(max_count, len(ready_heap)))]

    def record_results(self, outcomes: Mapping[str, RequestOutcome]) -> None:
        """Store the outcomes, and resume the tasks that wait for them."""
        self._outcomes |= outcomes
        for key, outcome in outcomes.items():
            if outcome is None:
                self._placeholders.add_placeholder(self.submitted_requests[key].node, key)
            elif self._is_dry_run and isinstance(outcome, Response):
                node = self.submitted_requests[key].node
                self._placeholders.record_stored_reply(node, outcome.text)
        # Only now, because a resumed task may read any of the outcomes.
        for key in outcomes:
            for task in self._tasks_by_key.pop(key, ()):
                if task.pending_keys and task.pending_keys[0] == key:
                    self._advance_task(task)

    def cancel_plans(self, step_plans: Iterable[StepPlan]) -> set[str]:
        """Abandon the plans' unfinished items, and return the keys that no task needs any more."""
        self.item_counts |= dict.fromkeys(step_plans, 0)
        self._max_item_count = max(self.item_counts.values(), default=0)
        cancelled_tasks: set[_ItemTask] = set()
        for tasks in self._tasks_by_key.values():
            cancelled_tasks.update(task for task in tasks if not self.item_counts[task.step_plan])
            tasks[:] = [task for task in tasks if task not in cancelled_tasks]
        self._tasks_awaiting_shared -= cancelled_tasks
        for task in cancelled_tasks:
            self._count_finished_task(task)
        unneeded_keys = {key for key, tasks in self._tasks_by_key.items() if not tasks}
        unneeded_keys -= self.shared_keys
        self._remove_ready_requests(unneeded_keys)
        for key in unneeded_keys:
            del self._tasks_by_key[key]
        return unneeded_keys

    def estimate_probability(self, key: str) -> float:
        """Return the probability that a forecast request will be sent; below 1 for a follow-up."""
        if key not in self.submitted_requests:
            return 1
        _, node, item_index = self.submitted_requests[key]
        return self._placeholders.estimate_probability(node, item_index)

    def get_messages(self, key: str) -> Sequence[Message]:
        """Render a request's messages again; keeping every prompt would take too much memory."""
        _, node, item_index = self.submitted_requests[key]
        if isinstance(node, SharedRequests):
            return node.build_request(item_index).messages
        ItemState(item_index, self).evaluate_node(node)
        return self._last_submitted_messages

    def build_records(self, step_plan: StepPlan, span: range, stop_index: int) -> pl.DataFrame:
        """Return a row for each item index in `span`. Those from `stop_index` on are pending."""
        records = self._records[step_plan]
        rows = [records.get(i, PENDING_RECORD) if i < stop_index else PENDING_RECORD for i in span]
        return build_record_frame(step_plan, rows)

    # The methods of `ResponseProvider`.

    def submit_request(
        self, binding_name: str, key: str, messages: Sequence[Message], item_context: ItemContext
    ) -> None:
        self._last_submitted_messages = messages
        origin = SubmittedRequest(binding_name, item_context.node, item_context.item.index)
        self._enqueue_request(Request(key, messages), origin, priority=origin.item_index)

    def get_shared_result[T](self, group: SharedRequests[T]) -> T:
        if group not in self._shared_trackers:
            requests = [group.build_request(index) for index in range(group.request_count)]
            for index, request in enumerate(requests):
                origin = SubmittedRequest(group.binding_name, group, index)
                self._enqueue_request(request, origin, _SHARED_REQUEST_PRIORITY)
            keys = [request.key for request in requests]
            self.shared_keys.update(keys)
            self._shared_trackers[group] = SharedRequestTracker(group, keys, self._outcomes)
        tracker: SharedRequestTracker[T] = self._shared_trackers[group]
        return tracker.get_result()

    def get_response(self, key: str, make_placeholder: PlaceholderFactory) -> Response:
        if key not in self._outcomes:
            raise ResponsePending(key)
        outcome = self._outcomes[key]
        if isinstance(outcome, str):
            raise StepFailed("failed", outcome)
        if outcome is None:
            return Response(text=make_placeholder() or self._placeholders.build_text(key))
        return outcome

    def is_stored(self, key: str) -> bool:
        return self._is_stored(key)

    def get_placeholder_text(self, keys: Iterable[str]) -> str | None:
        placeholder_keys = list(filter(self._placeholders.has_placeholder, keys))
        return self._placeholders.build_text(placeholder_keys[-1]) if placeholder_keys else None

    def record_follow_up(self, item_context: ItemContext, is_needed: bool | None) -> None:
        if self._is_dry_run:
            item_index = item_context.item.index
            self._placeholders.record_follow_up(item_context.node, item_index, is_needed)

    def _enqueue_request(self, request: Request, origin: SubmittedRequest, priority: int) -> None:
        """Make a request ready, unless it has an outcome or is awaited. Low priorities go first."""
        key = request.key
        self.submitted_requests.setdefault(key, origin)
        if key not in self._outcomes and key not in self._tasks_by_key:
            self._tasks_by_key[key] = []
            prefix_length = self._prefix_detectors[origin.node].detect_length(request.messages)
            request = Request(key, request.messages, prefix_length, request.training_payload)
            heapq.heappush(self._ready_requests[origin.binding_name], (priority, request))

    def _is_backlog_full(self) -> bool:
        ready_count = sum(map(len, self._ready_requests.values()))
        ready_count += len(self._tasks_awaiting_shared)  # they all resume at the same time
        return ready_count >= MAX_READY_REQUESTS or len(self._tasks_by_key) > MAX_PENDING_REQUESTS

    def _advance_task(self, task: _ItemTask) -> None:
        """Evaluate the task until it finishes, or has to wait for a response."""
        task.item.pending_keys.clear()
        self._tasks_awaiting_shared.discard(task)
        try:
            record = evaluate_step_plan(task.step_plan, task.item)
        except ResponsePending as pending:
            self._suspend_task(task, pending.keys)
            return
        except ExperimentError as error:  # a template cannot handle a reply
            record = build_failure_record(str(error))
        if not self._is_dry_run:
            self._records[task.step_plan][task.item.index] = record
        self._release_sibling_requests(task)
        self._count_finished_task(task)

    def _suspend_task(self, task: _ItemTask, keys: tuple[str, ...]) -> None:
        """Register the task for `keys`, so that the outcome of the first one resumes it."""
        if not all(key in self._tasks_by_key for key in keys):
            # The request of a memoized node was withdrawn. Without the memo, it is resubmitted.
            task.item = ItemState(task.item.index, self)
            self._advance_task(task)
            return
        if keys[0] in self.shared_keys:
            self._tasks_awaiting_shared.add(task)
        registered_keys = [key for key in task.pending_keys if key in self._tasks_by_key]
        for key in keys:
            if key not in registered_keys:
                self._tasks_by_key[key].append(task)
        task.pending_keys = tuple(dict.fromkeys((*keys, *registered_keys)))

    def _release_sibling_requests(self, task: _ItemTask) -> None:
        """Withdraw the unsent requests that a finished task left unread after a failure."""
        unneeded_keys = set()
        for key in task.pending_keys:
            if key in self._tasks_by_key:
                self._tasks_by_key[key].remove(task)
                if not self._tasks_by_key[key] and key not in self.shared_keys:
                    unneeded_keys.add(key)
        task.pending_keys = ()
        if unneeded_keys:
            for key in self._remove_ready_requests(unneeded_keys):
                del self._tasks_by_key[key]

    def _remove_ready_requests(self, keys: Collection[str]) -> list[str]:
        """Remove `keys` from the ready heaps, and return those that were there."""
        removed_keys = []
        for ready_heap in self._ready_requests.values():
            removed_keys += [request.key for _, request in ready_heap if request.key in keys]
            ready_heap[:] = [entry for entry in ready_heap if entry[1].key not in keys]
            heapq.heapify(ready_heap)
        return removed_keys

    def _count_finished_task(self, task: _ItemTask) -> None:
        self._unfinished_task_counts[task.item.index] -= 1
        if not self._unfinished_task_counts[task.item.index]:
            del self._unfinished_task_counts[task.item.index]
