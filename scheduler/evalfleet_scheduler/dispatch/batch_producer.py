"""`BatchProducer`, for a model that uses a provider's batch API or has open batches."""

import time
from collections.abc import Sequence
from typing import Protocol

from evalfleet_scheduler.dispatch.model_identity import ModelIdentityTracker
from evalfleet_scheduler.dispatch.queue_producer import QueueProducer, count_prompt_characters
from evalfleet_scheduler.requests.protocols import RequestGenerator
from evalfleet_schemas.heartbeat import RunStatus
from evalfleet_schemas.requests import Request
from evalfleet_store.protocols import Store

_MAX_UNSENT_CHARACTERS = 200_000_000
_PREFETCH_COUNT = 2048
# A batch that later steps might add to is submitted after this long without a new request.
_DEBOUNCE_SECONDS = 1.0


class BatchSubmitter(Protocol):
    """The part of `BatchRunner` that the scheduler uses."""

    can_submit: bool  # False if it only collects the batches of earlier runs
    max_requests: int  # per batch
    current_error: str | None
    notice: str | None
    stop_reason: str | None
    is_spend_limit_reached: bool
    returned_keys: list[str]  # of requests that left a batch without a result, to be sent again
    batched_keys: set[str]  # of the requests in all open batches

    async def submit_requests(self, requests: Sequence[Request]) -> int:
        """Accept the first requests, as many as a batch and the cap allow. Return their count."""


class BatchProducer(QueueProducer):
    """Waits for requests that are in a batch, and submits or enqueues the others."""

    def __init__(
        self,
        store: Store,
        run_status: RunStatus,
        request_generator: RequestGenerator,
        model: str,
        identity_tracker: ModelIdentityTracker,
        batch_runner: BatchSubmitter,
    ) -> None:
        super().__init__(store, run_status, request_generator, model, identity_tracker)
        self.batch_runner = batch_runner
        self.pending_keys: set[str] = set()  # of this run's requests that are in a batch
        self._last_request_at = time.monotonic()
        self._unsent_character_count = 0

    @property
    def needs_workers(self) -> bool:
        if self.batch_runner.can_submit:
            return False
        return bool(self._chunk_by_key or self._unsent_requests or not self.pending_keys)

    def complete_request(self, key: str) -> bool:
        was_in_batch = key in self.pending_keys
        self.pending_keys.discard(key)
        return was_in_batch or super().complete_request(key)

    async def fill_queue(self, worker_ids: set[str]) -> None:
        returned_keys, self.batch_runner.returned_keys = self.batch_runner.returned_keys, []
        for key in returned_keys:
            if self.complete_request(key):
                messages = self._request_generator.get_messages(key)
                self._requeued_requests.append(Request(key, messages))
        if self.batch_runner.can_submit:
            await self._submit_batch()
        else:
            await super().fill_queue(worker_ids)
        self.is_idle = not (self._has_pending_requests() or self.pending_keys)

    def _filter_requests(self, requests: list[Request]) -> list[Request]:
        self.pending_keys.update(
            request.key for request in requests if request.key in self.batch_runner.batched_keys
        )
        requests = [request for request in requests if request.key not in self.pending_keys]
        if requests:
            self._last_request_at = time.monotonic()
            self._unsent_character_count += sum(map(count_prompt_characters, requests))
        return requests

    async def _submit_batch(self) -> None:
        """Collect more requests, and submit them once a batch is full or no more are expected."""
        await self._recheck_requeued_requests()
        is_full = (
            len(self._unsent_requests) >= self.batch_runner.max_requests
            or self._unsent_character_count > _MAX_UNSENT_CHARACTERS
        )
        if not is_full:
            await self._prefetch_requests(_PREFETCH_COUNT)
        self.can_enqueue_more = not (is_full or self._is_generator_empty)
        has_stopped_growing = self._is_generator_empty and (
            not self._request_generator.expects_requests(self._model)
            or time.monotonic() > self._last_request_at + _DEBOUNCE_SECONDS
        )
        if self._unsent_requests and (is_full or has_stopped_growing):
            accepted_count = await self.batch_runner.submit_requests(list(self._unsent_requests))
            for _ in range(accepted_count):
                request = self._unsent_requests.popleft()
                self.pending_keys.add(request.key)
                self._unsent_character_count -= count_prompt_characters(request)
