"""Submits one binding's requests to the provider's batch API, and collects the results.

Each batch is recorded before it is sent, so that a crash cannot cause it to be paid for twice.
"""

import asyncio
import json
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic_core import to_json

from evalfleet_backends.cost import CostCalculator
from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode
from evalfleet_backends.http.backend import HttpBackend
from evalfleet_backends.http.batch_api import (
    BatchNotCreatedError,
    BatchOutput,
    BatchResultLine,
)
from evalfleet_backends.http.endpoint import Endpoint
from evalfleet_backends.http.prompt_cache import get_cacheable_prefix
from evalfleet_backends.http.providers import create_provider_api
from evalfleet_scheduler.dispatch.batch_repository import BatchRecord, BatchRepository
from evalfleet_schemas.errors import StoreUnavailableError
from evalfleet_schemas.requests import ModelBinding, Request, Response
from evalfleet_schemas.spend import SPEND_LIMIT_MESSAGE, Ledger, LedgerEntry, Spend, SpendLimit
from evalfleet_store.protocols import Store
from evalfleet_store.response_cache import ResponseCache

# How long a new batch may take to appear in the provider's list of batches.
LISTING_GRACE_SECONDS = 20.0
_MAX_CLOCK_SKEW_SECONDS = 3600  # between this machine and the provider
_RESULT_RETENTION_SECONDS = 28 * 86_400  # providers delete results after about a month
_MIN_POLL_SECONDS = 0.1
_MAX_POLL_SECONDS = 30
_POLL_BACKOFF_FACTOR = 1.3
_RETRIED_CODES = (ErrorCode.EMPTY_RESPONSE, ErrorCode.RESPONSE_INCOMPLETE)
_MAX_ATTEMPTS = 3  # batches for one request in one run, since each may take a day
_SAVE_CHUNK_SIZE = 2000  # responses
# Relative to the price of uncached input.
_CACHE_READ_DISCOUNT = 0.9
_CACHE_WRITE_SURCHARGE = 0.25


class _UnsentBatch(NamedTuple):
    record: BatchRecord
    request_lines: list[bytes]


@dataclass
class _BatchResults:
    """Accumulates the outcomes of one batch while its results are downloaded."""

    errors_by_key: dict[str, str]  # initially has every key; a response removes its key
    unsaved_responses: dict[str, str] = field(default_factory=dict)  # stored JSON, by key
    retryable_keys: list[str] = field(default_factory=list)
    line_count: int = 0
    spend: Spend = field(default_factory=Spend)
    unknown_usage_count: int = 0  # of requests that may have been billed
    cached_tokens: int = 0
    cache_write_tokens: int = 0


class BatchRunner:
    def __init__(
        self,
        binding: ModelBinding,
        endpoint: Endpoint,
        store: Store,
        response_cache: ResponseCache,
        spend_limit: SpendLimit,
        can_submit: bool,
    ) -> None:
        """Without `can_submit`, only the batches that earlier runs left open are collected."""
        self._binding = binding
        self._store = store
        self._response_cache = response_cache
        self._spend_limit = spend_limit
        self._batch_api = create_provider_api(endpoint.provider).create_batch_api(endpoint)
        self._backend = HttpBackend(endpoint, binding.target.model)  # only converts bodies
        self._cost_calculator = CostCalculator(binding)
        self._repository = BatchRepository(binding, store, response_cache)
        self._use_cache_breakpoints = binding.use_cache_breakpoints
        self._unsent_batch: _UnsentBatch | None = None
        self._is_serialized = False  # one open batch at a time, after exceeding the quota
        self._next_submit_time = 0.0  # monotonic
        self._attempt_counts: Counter[str] = Counter()  # of retried requests, by key
        self._wake_event = asyncio.Event()

        self.can_submit = can_submit
        self.max_requests = self._batch_api.max_requests
        self.current_error: str | None = None  # a temporary error that is being retried
        self.stop_reason: str | None = None
        self.notice: str | None = None
        self.is_spend_limit_reached = False
        self.returned_keys: list[str] = []  # accepted, but in no batch: to be submitted again
        self.batched_keys = self._repository.batched_keys
        self._repository.load_local_records()

    async def submit_requests(self, requests: Sequence[Request]) -> int:
        """Accept as many leading `requests` as a batch and the spend limit allow; return the count.

        The batch is recorded here, and `run` sends it.
        """
        if not self._is_ready_for_batch():
            return 0
        batch_name = secrets.token_hex(6)
        request_lines = self._encode_requests(batch_name, requests)
        max_spends = [
            self._cost_calculator.compute_max_request_spend(request.messages, is_batched=True)
            for request in requests[: len(request_lines)]
        ]
        await self._repository.sync_records()
        count, reserved_spend = await self._reserve_spend(batch_name, max_spends)
        keys = [request.key for request in requests[:count]]
        # In a transaction, since another run on this machine may submit the same requests.
        with self._response_cache.transaction():
            self._repository.load_local_records()
            cached_keys = self._response_cache.find_cached_keys(keys)
            skipped_keys = self.batched_keys.intersection(keys) | cached_keys
            new_indices = [index for index, key in enumerate(keys) if key not in skipped_keys]
            record = BatchRecord(
                name=batch_name,
                keys=[keys[index] for index in new_indices],
                ledger=self._spend_limit.ledger_key,
                ceiling=reserved_spend,
                max_request_ceiling=Spend(*map(max, zip(*max_spends[:count], strict=True))),
                created_at=time.time(),
            )
            if new_indices:
                self._repository.save_record(record)
                new_lines = [request_lines[index] for index in new_indices]
                self._unsent_batch = _UnsentBatch(record, new_lines)
        if count and not new_indices:
            await self._repository.close_batch(record, Spend(), Spend())
        self.returned_keys += skipped_keys - self.batched_keys
        self._wake_event.set()
        return count

    async def run(self, run_id: str) -> None:
        """Send and poll batches until cancelled, saving results to the store as a worker does."""
        poll_seconds = _MIN_POLL_SECONDS
        try:
            while True:
                self._wake_event.clear()
                try:
                    if self._unsent_batch:
                        poll_seconds = _MIN_POLL_SECONDS
                        await self._create_batch(*self._unsent_batch)
                    for record in list(self._repository.open_batches.values()):
                        await self._poll_batch(record, run_id)
                    self.current_error = None
                except BackendError as error:
                    self.current_error = str(error)
                    if error.action in (ErrorAction.STOP, ErrorAction.FAIL):
                        self.stop_reason = str(error)
                except StoreUnavailableError as error:
                    self.current_error = str(error)
                poll_seconds = min(_MAX_POLL_SECONDS, poll_seconds * _POLL_BACKOFF_FACTOR)
                with suppress(TimeoutError):
                    async with asyncio.timeout(poll_seconds):
                        await self._wake_event.wait()
        finally:
            await self._batch_api.close()
            await self._backend.close()

    def _is_ready_for_batch(self) -> bool:
        if self._unsent_batch or self.stop_reason:
            return False
        if self._is_serialized and self._repository.open_batches:
            return False
        return time.monotonic() >= self._next_submit_time

    def _encode_requests(self, batch_name: str, requests: Sequence[Request]) -> list[bytes]:
        """Encode as many leading `requests` as fit in one batch, and at least one."""
        request_lines: list[bytes] = []
        total_bytes = 0
        for request in requests[: self.max_requests]:
            has_breakpoint = self._use_cache_breakpoints and bool(get_cacheable_prefix(request))
            body = self._backend.build_request_body(self._binding, request, has_breakpoint)
            line = to_json(self._batch_api.build_request_line(f"{batch_name}-{request.key}", body))
            total_bytes += len(line) + 1
            if total_bytes > self._batch_api.max_bytes and request_lines:
                break
            request_lines.append(line)
        return request_lines

    async def _reserve_spend(
        self, batch_name: str, max_spends: Sequence[Spend]
    ) -> tuple[int, Spend]:
        """Reserve the leading `max_spends` that the limit allows; return their count and sum."""

        def add_reservation(state: str, now: float) -> tuple[str, tuple[int, Spend, bool]]:
            ledger = Ledger.from_json(state)
            charged_spend = ledger.charged_spend
            count = 0
            total = Spend()
            for max_spend in max_spends:
                if not self._spend_limit.allows_spend(charged_spend.add(total).add(max_spend)):
                    break
                count += 1
                total = total.add(max_spend)
            if count:
                ledger.entries[batch_name] = LedgerEntry(reserved=total)
            return ledger.model_dump_json(), (count, total, ledger.has_active_reservations(now))

        count, total, has_active_reservations = await self._store.update_state(
            self._spend_limit.ledger_key, add_reservation
        )
        if 0 < count < len(max_spends):
            self.notice = (
                f"at their maximum cost, the cap covers {count:,} calls at once; more are sent as "
                "those finish. A lower `max_tokens` or a higher cap needs fewer batches"
            )
        if not count:
            self._next_submit_time = time.monotonic() + 1
            if not (has_active_reservations or self._repository.open_batches):
                self.stop_reason = SPEND_LIMIT_MESSAGE
                self.is_spend_limit_reached = True
        return count, total

    async def _create_batch(self, record: BatchRecord, request_lines: list[bytes]) -> None:
        """Send a batch. If it is uncertain whether that created it, its record stays open."""
        await self._repository.publish_record(record)
        create_task = asyncio.create_task(self._batch_api.create_batch(record.name, request_lines))
        try:
            await self._send_heartbeats(record, create_task)
            record.id = create_task.result()
            record.is_id_confirmed = True
            await self._repository.publish_record(record)
        except BackendError as error:
            self._next_submit_time = time.monotonic() + (error.retry_after or 1)
            record.last_upload_at = time.time()
            may_exist = error.action is ErrorAction.RETRY or error.code is ErrorCode.SERVER_ERROR
            if isinstance(error, BatchNotCreatedError) or not may_exist:
                await self._close_unbilled_batch(record)
            if error.code is ErrorCode.REQUEST_TOO_LARGE and len(record.keys) > 1:
                self.max_requests = len(record.keys) // 2
            else:
                raise
        finally:
            create_task.cancel()
            self._unsent_batch = None

    async def _send_heartbeats(self, record: BatchRecord, create_task: asyncio.Task[str]) -> None:
        """Refresh `record` until `create_task` ends, so that no other run treats it as unsent."""
        while True:
            await asyncio.wait([create_task], timeout=LISTING_GRACE_SECONDS / 4)
            if create_task.done():
                return
            record.last_upload_at = time.time()
            with suppress(StoreUnavailableError):
                await self._repository.publish_record(record)

    async def _poll_batch(self, record: BatchRecord, run_id: str) -> None:
        """Collect the results of a batch if it has ended."""
        if self._unsent_batch and record is self._unsent_batch.record:
            return
        try:
            if not record.id:
                await self._recover_batch_id(record)
            if record.id and (output := await self._batch_api.get_batch_output(record.id)):
                await self._collect_results(record, output, run_id)
        except BackendError as error:
            if not (record.is_id_confirmed and error.status == 404):
                raise
            if time.time() < record.created_at + _RESULT_RETENTION_SECONDS:
                message = (
                    f"its batch, {record.id}, is not found; use the API key that submitted it, "
                    "or --fresh to send its calls again"
                )
                await self._store.save_results(run_id, {}, dict.fromkeys(record.keys, message))
            else:  # the results are deleted, so no other key would find them either
                await self._close_batch(record, Spend(), record.ceiling, record.keys)

    async def _recover_batch_id(self, record: BatchRecord) -> None:
        """Set `record.id` from the provider's list, or close the record if it was never created."""
        listing_time = time.time()
        candidates = self._batch_api.find_candidate_batches(
            record.name, len(record.keys), record.created_at - _MAX_CLOCK_SKEW_SECONDS
        )
        batch_ids = [
            batch_id async for batch_id in candidates if batch_id not in record.rejected_ids
        ]
        if batch_ids:
            record.id = batch_ids[0]
            return
        last_send_time = max(
            record.last_upload_at, await self._repository.get_last_send_time(record)
        )
        if listing_time > last_send_time + LISTING_GRACE_SECONDS:
            await self._close_unbilled_batch(record)

    async def _collect_results(self, record: BatchRecord, output: BatchOutput, run_id: str) -> None:
        """Save the results of an ended batch, and close its record."""
        results = await self._download_results(record, output, run_id)
        if results is None:  # `record.id` was a wrong candidate, so try the next one
            record.rejected_ids = [*record.rejected_ids, str(record.id)]
            record.id = None
            self._wake_event.set()
            return
        if output.result_paths and not results.line_count:
            # Closing the record would lose results that have been paid for.
            raise BackendError(ErrorAction.RETRY, ErrorCode.EMPTY_RESPONSE, "the results are empty")
        if output.is_over_quota and len(record.keys) > 1:
            if self._is_serialized or len(self._repository.open_batches) == 1:
                self.max_requests = len(record.keys) // 2
            self._is_serialized = True
            await self._close_unbilled_batch(record)
            return
        cache_saving = _CACHE_READ_DISCOUNT * results.cached_tokens
        if cache_saving < _CACHE_WRITE_SURCHARGE * results.cache_write_tokens:
            self._use_cache_breakpoints = False
        self._attempt_counts.update(results.retryable_keys)
        retried_keys = [
            key for key in results.retryable_keys if self._attempt_counts[key] < _MAX_ATTEMPTS
        ]
        for key in retried_keys:
            results.errors_by_key.pop(key, None)
        await self._store.save_results(run_id, results.unsaved_responses, results.errors_by_key)
        unconfirmed_spend = record.compute_max_spend(results.unknown_usage_count)
        await self._close_batch(record, results.spend, unconfirmed_spend, retried_keys)

    async def _download_results(
        self, record: BatchRecord, output: BatchOutput, run_id: str
    ) -> _BatchResults | None:
        """Read the results, saving responses in chunks. Return None if they are another batch's."""
        default_error = f"its batch failed: {output.error or 'it has no result'}"
        results = _BatchResults(errors_by_key=dict.fromkeys(record.keys, default_error))
        for path in output.result_paths:
            async for line in self._batch_api.stream_results(path):
                results.line_count += 1
                batch_name, _, key = line.custom_id.partition("-")
                if batch_name != record.name and not record.is_id_confirmed:
                    return None
                if key in results.errors_by_key:
                    self._add_result(results, key, line, record)
                if len(results.unsaved_responses) == _SAVE_CHUNK_SIZE:
                    await self._store.save_results(run_id, results.unsaved_responses, {})
                    results.unsaved_responses = {}
        return results

    def _add_result(
        self, results: _BatchResults, key: str, line: BatchResultLine, record: BatchRecord
    ) -> None:
        if not line.status:
            results.errors_by_key[key] = f"its batch was {line.body} before it ran"
            return
        outcome = self._parse_result_line(line, record)
        spend = self._compute_spend(outcome, line)
        if spend is None:
            results.unknown_usage_count += 1
        else:
            results.spend = results.spend.add(spend)
        if isinstance(outcome, BackendError):
            results.errors_by_key[key] = str(outcome)
            if outcome.code in _RETRIED_CODES:
                results.retryable_keys.append(key)
            return
        del results.errors_by_key[key]
        results.unsaved_responses[key] = outcome.to_stored_json()
        results.cached_tokens += outcome.cached_tokens
        results.cache_write_tokens += outcome.cache_write_tokens

    def _parse_result_line(
        self, line: BatchResultLine, record: BatchRecord
    ) -> Response | BackendError:
        content = json.dumps(line.body, ensure_ascii=False).encode()
        request_size = int(record.compute_max_spend(1).tokens)  # it counts a token per byte
        try:
            response = self._backend.parse_response(
                line.status, {}, content, self._binding, request_size
            )
        except BackendError as error:
            return error
        response.requested_model = self._binding.target.id
        response.received_at = int(time.time())
        response.batched = True
        return response

    def _compute_spend(
        self, outcome: Response | BackendError, line: BatchResultLine
    ) -> Spend | None:
        """Return None if the request may have been billed, but its usage is unknown."""
        if isinstance(outcome, Response):
            return self._cost_calculator.compute_actual_spend(outcome)
        if outcome.partial_response:
            return self._cost_calculator.compute_actual_spend(
                outcome.partial_response.model_copy(update={"batched": True})
            )
        return None if outcome.may_be_billed and not line.is_unbilled else Spend()

    async def _close_batch(
        self, record: BatchRecord, spend: Spend, unconfirmed_spend: Spend, retried_keys: list[str]
    ) -> None:
        """Settle the batch's reservation, and return `retried_keys` for another submission."""
        await self._repository.close_batch(record, spend, unconfirmed_spend)
        self.returned_keys += retried_keys

    async def _close_unbilled_batch(self, record: BatchRecord) -> None:
        await self._close_batch(record, Spend(), Spend(), record.keys)
