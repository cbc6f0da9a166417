"""Charges the attempts of one request to a run's ledger."""

import time

from evalfleet_backends.errors import BackendError, ErrorAction
from evalfleet_schemas.requests import ModelBinding, Request, Response
from evalfleet_schemas.spend import Spend
from evalfleet_worker.spend_estimator import Reservation
from evalfleet_worker.spend_limiter import SpendLimiter


class MeteredRequest:
    """Each successful `reserve_spend` must be followed by exactly one `record_` method."""

    def __init__(
        self, spend_limiter: SpendLimiter, binding: ModelBinding, request: Request
    ) -> None:
        self._spend_limiter = spend_limiter
        self._estimator = spend_limiter.get_estimator(binding)
        self._max_input_tokens = self._estimator.cost_calculator.count_max_input_tokens(
            request.messages
        )
        self._failed_attempts: list[tuple[float, Spend]] = []  # their durations and charges

    async def reserve_spend(self) -> bool:
        """Reserve the next attempt's spend, and return whether that required waiting."""
        self._reservation = self._compute_reservation()
        # Until the first response, the ledger must count each request before it is sent.
        has_waited = not (
            self._estimator.response_count and self._spend_limiter.try_reserve(self._reservation)
        )
        if has_waited:
            self._reservation = await self._spend_limiter.reserve_spend(self._compute_reservation)
        self._sent_at = time.monotonic()
        return has_waited

    def record_response(self, response: Response) -> None:
        binding = self._estimator.binding
        spend = self._estimator.record_response(self._max_input_tokens, response)
        if spend is None:
            return self.record_unknown_outcome()
        if response.input_tokens:
            attempt_count = 1 + len(self._failed_attempts)
            self._revise_failed_attempts(response.input_tokens, spend)
            if not binding.price and response.reported_cost is None:
                for _ in range(attempt_count):
                    self._spend_limiter.record_unpriced(
                        binding.target.id, response.input_tokens, response.output_tokens
                    )
        return self._spend_limiter.release_reservation(self._reservation, spend)

    def record_error(self, error: BackendError) -> None:
        """Charge an attempt's reported usage, an estimate if it may be billed, or nothing."""
        if error.partial_response:
            return self.record_response(error.partial_response)
        if error.may_be_billed and error.action is ErrorAction.FAIL:
            return self.record_unknown_outcome()
        if error.may_be_billed:
            elapsed_seconds = time.monotonic() - self._sent_at
            charge = self._estimator.estimate_failed_attempt(
                self._max_input_tokens, elapsed_seconds
            )
            self._failed_attempts.append((elapsed_seconds, charge))
            self._spend_limiter.record_unconfirmed(charge)
        return self._spend_limiter.release_reservation(self._reservation)

    def record_unknown_outcome(self) -> None:
        """Charge the whole reservation."""
        binding = self._estimator.binding
        if not binding.price:
            self._spend_limiter.record_unpriced(
                binding.target.id, self._max_input_tokens, binding.max_output_tokens or 0
            )
        self._spend_limiter.charge_reservation(self._reservation)

    def _compute_reservation(self) -> Reservation:
        return self._estimator.compute_reservation(self._max_input_tokens)

    def _revise_failed_attempts(self, input_tokens: int, spend: Spend) -> None:
        """Correct the charges of earlier attempts, using the usage of a successful retry."""
        for elapsed_seconds, charge in self._failed_attempts:
            estimate = self._estimator.estimate_failed_attempt(input_tokens, elapsed_seconds)
            self._spend_limiter.record_unconfirmed(estimate.elementwise_max(spend).add(charge, -1))
        self._failed_attempts.clear()
