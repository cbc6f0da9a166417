"""Predicts what one model binding's requests can cost, from the usage that its responses report."""

from typing import NamedTuple

from evalfleet_backends.cost import CostCalculator
from evalfleet_schemas.requests import ModelBinding, Response
from evalfleet_schemas.spend import Spend

# Some providers bill reasoning tokens beyond `max_tokens`. Until responses show whether this one
# does, each request in flight is assumed to overrun by up to this many output tokens.
_INITIAL_OVERRUN_TOKENS = 32_768
_MAX_TOKENS_PER_SECOND = 500  # bounds what a failed attempt generated before it ended
_DEFAULT_OUTPUT_TOKENS = 256


class Reservation(NamedTuple):
    amount: Spend  # stays charged if the worker dies before the response arrives
    headroom: Spend  # limits the requests in flight, and is never charged
    unmeasured_binding_id: str = ""  # set if `amount` was computed before any usage was reported


class SpendEstimator:
    def __init__(self, binding: ModelBinding) -> None:
        self.binding = binding
        self.cost_calculator = CostCalculator(binding)
        self.response_count = 0
        self._longest_output_tokens: int | None = None  # of the responses so far
        self.max_overrun = Spend()  # the largest excess of a response over its maximum spend

    def compute_reservation(self, max_input_tokens: int) -> Reservation:
        max_spend = self._compute_max_spend(max_input_tokens)
        overrun_tokens = _INITIAL_OVERRUN_TOKENS / (1 + self.response_count) ** 2
        output_rate = self.cost_calculator.get_rates(max_input_tokens).output
        headroom = Spend(overrun_tokens * output_rate, overrun_tokens).add(self.max_overrun)
        unmeasured_binding_id = self.binding.id if self._longest_output_tokens is None else ""
        return Reservation(max_spend.add(self.max_overrun), headroom, unmeasured_binding_id)

    def record_response(self, max_input_tokens: int, response: Response) -> Spend | None:
        """Learn from a response and return its spend, or None if it reports no usage."""
        self.response_count += 1
        spend = self.cost_calculator.compute_actual_spend(response)
        if spend is not None and response.input_tokens:
            self._longest_output_tokens = max(
                self._longest_output_tokens or 0, response.output_tokens
            )
            # The slack in `max_input_tokens` varies by prompt, and must not hide extra output.
            input_tokens = min(max_input_tokens, response.input_tokens)
            overrun = spend.add(self._compute_max_spend(input_tokens), -1)
            self.max_overrun = self.max_overrun.elementwise_max(overrun)
        return spend

    def estimate_failed_attempt(self, input_tokens: int, elapsed_seconds: float) -> Spend:
        """Return the charge for an attempt that ended without a response but may be billed.

        Its output is taken to be the longest seen so far, or what it had time to generate.
        """
        generated_tokens = elapsed_seconds * _MAX_TOKENS_PER_SECOND
        if self._longest_output_tokens is None:
            generated_tokens = max(generated_tokens, _DEFAULT_OUTPUT_TOKENS)
        generated_tokens = min(
            generated_tokens, self.binding.max_output_tokens or _INITIAL_OVERRUN_TOKENS
        )
        output_tokens = max(generated_tokens, self._longest_output_tokens or 0)
        return self.cost_calculator.compute_max_spend(input_tokens, output_tokens)

    def _compute_max_spend(self, max_input_tokens: int) -> Spend:
        return self.cost_calculator.compute_max_spend(
            max_input_tokens, self.binding.max_output_tokens or 0
        )
