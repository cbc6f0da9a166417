"""`RequestExecutor`: makes the attempts of each request, and handles their errors.

The backend classifies an error by its `ErrorAction`:

- THROTTLE (HTTP 429): report it to the rate limiter, and retry without a limit on attempts.
- RETRY (HTTP 5xx, timeouts): retry until the request's weight reaches MAX_RETRY_WEIGHT.
- OUTAGE: send only probes until one succeeds, or the scheduler's outage timeout stops the model.
- FAIL: record the request as failed.
- STOP: stop serving the model for the run.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from asyncio_throttle.throttler import Throttler

from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode
from evalfleet_backends.protocols import Backend, BackendResult
from evalfleet_backends.token_estimator import measure_prompt
from evalfleet_schemas.heartbeat import HEARTBEAT_INTERVAL
from evalfleet_schemas.requests import Chunk, ModelBinding, ModelIdentity, Request
from evalfleet_worker.context import LeasedChunk, WorkerContext
from evalfleet_worker.metered_request import MeteredRequest
from evalfleet_worker.rate_limit.limiter import MAX_PAUSE_SECONDS, Permit, RateLimiter
from evalfleet_worker.response_checks import ResponseChecks
from evalfleet_worker.retry import MAX_RETRY_WEIGHT, CircuitBreaker, compute_retry_delay

# Waits that are longer than these are reported, and count toward the outage timeout.
_MAX_THROTTLE_SECONDS = 65  # a per-minute limit never rejects requests for longer
_MAX_UNREPORTED_WAIT_SECONDS = 5  # after any other error

_MAX_PROBES_PER_SECOND = 2
_PROBE_POLL_SECONDS = 0.1
_PROBE_WAIT_TIMEOUT_SECONDS = 2 * HEARTBEAT_INTERVAL  # then checks whether the outage has ended
_MIN_OUTAGE_SECONDS_TO_PAUSE = 1
_DEFAULT_OUTAGE_PAUSE_SECONDS = 0.5


class RequestExecutor:
    """Executes the requests of one `QueueConsumer`."""

    def __init__(
        self,
        context: WorkerContext,
        backend: Backend,
        rate_limiter: RateLimiter,
        circuit_breaker: CircuitBreaker,
        on_permit_granted: Callable[[], None],
    ) -> None:
        self._context = context
        self._backend = backend
        self._rate_limiter = rate_limiter
        self._circuit_breaker = circuit_breaker
        self._on_permit_granted = on_permit_granted
        self._response_checks = ResponseChecks()
        self._probe_throttler = Throttler(
            _MAX_PROBES_PER_SECOND, period=1, retry_interval=_PROBE_POLL_SECONDS
        )
        self._long_wait_messages: dict[str, str] = {}  # by cache key

    def describe_current_error(self) -> str | None:
        """Describe the long Retry-After, outage or prolonged throttling that delays requests."""
        if self._long_wait_messages:
            return next(iter(self._long_wait_messages.values()))
        blocked_since = self._rate_limiter.blocked_since
        is_stalled = blocked_since and time.monotonic() - blocked_since > _MAX_THROTTLE_SECONDS
        if self._circuit_breaker.outage_started_at or is_stalled:
            return str(self._circuit_breaker.last_error)
        return None

    async def execute_with_retries(self, leased_chunk: LeasedChunk, request: Request) -> None:
        """Attempt a request until its response is stored, it fails, or its chunk is dropped."""
        task = asyncio.current_task()
        chunk = leased_chunk.chunk
        assert task is not None and leased_chunk.spend_limiter
        prompt_size = measure_prompt(request.messages)
        metered_request = None
        if chunk.binding.is_billed:
            metered_request = MeteredRequest(leased_chunk.spend_limiter, chunk.binding, request)
        retry_count = retry_weight = 0
        while True:
            is_probe = await self._wait_during_outage()
            permit = Permit(prompt_size, chunk.binding.max_output_tokens)
            try:
                await self._rate_limiter.acquire_permit(permit)
                self._on_permit_granted()
                if self._circuit_breaker.outage_started_at and not is_probe:
                    continue  # an outage began while it waited for the permit
                return await self._attempt_request(leased_chunk, request, permit, metered_request)
            except Exception as exception:  # one response must not crash the worker
                error = _to_backend_error(exception)
            finally:
                self._rate_limiter.release_permit(permit)

            if error.action is ErrorAction.STOP or self._circuit_breaker.is_misconfigured(
                chunk.binding.id, error, self._rate_limiter.active_count
            ):
                return self._context.stop_serving(chunk, error)
            if error.action is not ErrorAction.FAIL:
                self._record_failure(chunk, permit, error, is_first_attempt=not retry_count)
                retry_weight += self._circuit_breaker.get_retry_weight(error)
            if error.action is ErrorAction.FAIL or retry_weight >= MAX_RETRY_WEIGHT:
                return await self._context.response_writer.write_failure(
                    chunk.run_id, request.key, str(error)
                )
            if leased_chunk.is_dropped:
                return None
            leased_chunk.cancellable_tasks.add(task)
            await self._wait_before_retry(request.key, retry_count, error)
            retry_count += 1

    async def _attempt_request(
        self,
        leased_chunk: LeasedChunk,
        request: Request,
        permit: Permit,
        metered_request: MeteredRequest | None,
    ) -> None:
        """Send a request that holds a rate-limit permit, and store its response."""
        task = asyncio.current_task()
        chunk = leased_chunk.chunk
        if self._context.throttler:
            await self._context.throttler.acquire()
            permit.send_time = time.monotonic()
        if served_model := await self._backend.get_served_model():
            self._response_checks.check_identity(chunk, ModelIdentity(served=served_model))
        if metered_request:
            has_waited = await metered_request.reserve_spend()
            if has_waited:
                permit.send_time = time.monotonic()
            # A billed request is never cancelled in flight. A free one may be.
            leased_chunk.cancellable_tasks.discard(task)
            result = await self._send_metered_request(chunk.binding, request, metered_request)
        else:
            result = await self._backend.send_request(chunk.binding, request)
        leased_chunk.cancellable_tasks.discard(task)
        response = result.response
        response.requested_model = chunk.binding.target.id
        response.received_at = int(time.time())
        response.served_model = served_model
        self._circuit_breaker.record_success(chunk.binding.id, permit.send_time)
        self._rate_limiter.record_success(permit, result)
        self._response_checks.check_identity(chunk, response.identity)
        # The permit is kept until the response is stored, which bounds what a crash can lose.
        await self._context.response_writer.write_response(
            chunk.run_id, request.key, response.to_stored_json()
        )
        self._response_checks.check_output(chunk, response)

    async def _send_metered_request(
        self, binding: ModelBinding, request: Request, metered_request: MeteredRequest
    ) -> BackendResult:
        """Send a request whose spend is reserved, and settle the reservation on every path."""
        try:
            result = await self._backend.send_request(binding, request)
        except BackendError as error:
            metered_request.record_error(error)
            raise
        except BaseException:
            metered_request.record_unknown_outcome()
            raise
        metered_request.record_response(result.response)
        return result

    async def _wait_during_outage(self) -> bool:
        """Wait until an outage ends, or return True if this request is to probe the endpoint."""
        while self._circuit_breaker.outage_started_at:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PROBE_WAIT_TIMEOUT_SECONDS):
                    await self._probe_throttler.acquire()
                if self._circuit_breaker.try_start_probe():
                    return True
        return False

    async def _wait_before_retry(self, key: str, retry_count: int, error: BackendError) -> None:
        """Sleep. A long Retry-After is reported, and so counts toward the outage timeout."""
        is_throttled = error.action is ErrorAction.THROTTLE
        max_wait_seconds = _MAX_THROTTLE_SECONDS if is_throttled else _MAX_UNREPORTED_WAIT_SECONDS
        if error.retry_after and error.retry_after > max_wait_seconds:
            self._long_wait_messages[key] = (
                f"{error} (the provider asks to wait {error.retry_after:,.0f} s)"
            )
        try:
            await asyncio.sleep(compute_retry_delay(retry_count, error))
        finally:
            self._long_wait_messages.pop(key, None)

    def _record_failure(
        self, chunk: Chunk, permit: Permit, error: BackendError, is_first_attempt: bool
    ) -> None:
        """Report a retryable error to the circuit breaker and the rate limiter."""
        self._circuit_breaker.record_failure(
            error, is_first_attempt, self._context.is_run_nearly_done(chunk.run_id)
        )
        if error.action is ErrorAction.THROTTLE:
            self._rate_limiter.record_throttle(permit, error)
        else:
            self._rate_limiter.concurrency_limit.record_failure()
        if (
            self._circuit_breaker.outage_duration > _MIN_OUTAGE_SECONDS_TO_PAUSE
            or error.action is ErrorAction.OUTAGE
        ):
            pause_seconds = error.retry_after or _DEFAULT_OUTAGE_PAUSE_SECONDS
            self._rate_limiter.pause_sending(min(MAX_PAUSE_SECONDS, pause_seconds))


def _to_backend_error(exception: Exception) -> BackendError:
    if isinstance(exception, BackendError):
        return exception
    return BackendError(ErrorAction.FAIL, ErrorCode.INTERNAL_ERROR, type(exception).__name__)
