"""Computes the cost of a response, and the maximum cost of a request."""

import json
from collections.abc import Sequence

from evalfleet_schemas.messages import Message, count_utf8_bytes
from evalfleet_schemas.price import BATCH_PRICE_FACTOR, TokenRates
from evalfleet_schemas.requests import ModelBinding, Response
from evalfleet_schemas.spend import Spend

# Upper bounds on what the provider's chat template adds.
_REQUEST_OVERHEAD_TOKENS = 32
_MESSAGE_OVERHEAD_TOKENS = 8
_SCHEMA_OVERHEAD_TOKENS = 800  # the provider's instructions for a schema or for tools
_STANDARD_TIER = "default"


class CostCalculator:
    """Computes spend for one binding. Without a price, only tokens are counted."""

    def __init__(self, binding: ModelBinding) -> None:
        price = binding.price
        self._standard_rates = price.list_rates() if price else [(-1, TokenRates())]
        tier_prices = price.service_tiers if price else {}
        self._tier_rates = {tier: price.list_rates() for tier, price in tier_prices.items()}
        self._requested_tier = binding.service_tier
        self._max_output_tokens = binding.max_output_tokens or 0
        self._caches_for_1h = '"1h"' in json.dumps(binding.params.get("cache_control"))
        schemas = [binding.params[n] for n in ("response_format", "tools") if n in binding.params]
        self._overhead_tokens = _REQUEST_OVERHEAD_TOKENS + sum(
            _SCHEMA_OVERHEAD_TOKENS + len(json.dumps(schema)) for schema in schemas
        )

    def get_rates(self, input_tokens: float, service_tier: str = "") -> TokenRates:
        """Return the rates for a prompt of `input_tokens`, by default at the requested tier."""
        rates = self._tier_rates.get(service_tier or self._requested_tier, self._standard_rates)
        return next(rates for threshold, rates in rates if input_tokens > threshold)

    def compute_cost(
        self,
        input_tokens: float,
        output_tokens: float,
        cached_tokens: float = 0,
        cache_write_tokens: float = 0,
    ) -> float:
        """Return the cost in dollars at the requested tier. `input_tokens` includes cached ones."""
        cache_write_1h_tokens = cache_write_tokens if self._caches_for_1h else 0
        cost = self.get_rates(input_tokens).compute_cost(
            input_tokens, output_tokens, cached_tokens, cache_write_tokens, cache_write_1h_tokens
        )
        return float(cost)

    def compute_actual_spend(self, response: Response) -> Spend | None:
        """Return what the response was billed, or None if it reports no usage."""
        tokens = response.input_tokens + response.output_tokens
        if response.reported_cost is not None and response.input_tokens:
            return Spend(response.reported_cost, tokens)
        if not response.input_tokens:  # a content filter's rejection is not billed
            return Spend() if response.finish == "refusal" and not response.model else None
        tier = _STANDARD_TIER if response.batched else response.service_tier
        cost = self.get_rates(response.input_tokens, tier).compute_cost(
            response.input_tokens,
            response.output_tokens,
            response.cached_tokens,
            response.cache_write_tokens,
            response.cache_write_1h_tokens,
        )
        return Spend(cost * BATCH_PRICE_FACTOR if response.batched else cost, tokens)

    def count_max_input_tokens(self, messages: Sequence[Message]) -> int:
        """Return an upper bound: no tokenizer produces more tokens than a text has bytes."""
        message_overhead = _MESSAGE_OVERHEAD_TOKENS * len(messages)
        return self._overhead_tokens + message_overhead + count_utf8_bytes(messages)

    def compute_max_spend(self, input_tokens: float, output_tokens: float) -> Spend:
        """Return the spend if no input is read from the cache, at the costlier possible tier."""
        cost = 0.0
        for tier in {self._requested_tier or _STANDARD_TIER, _STANDARD_TIER}:
            rates = self.get_rates(input_tokens, tier)
            write_rate = rates.cache_write_1h if self._caches_for_1h else rates.cache_write
            input_cost = input_tokens * max(rates.input, write_rate)
            cost = max(cost, input_cost + output_tokens * rates.output)
        return Spend(cost, input_tokens + output_tokens)

    def compute_max_request_spend(
        self, messages: Sequence[Message], is_batched: bool = False
    ) -> Spend:
        """Return the maximum spend of a request if the provider honours `max_tokens`."""
        input_tokens = self.count_max_input_tokens(messages)
        cost, tokens = self.compute_max_spend(input_tokens, self._max_output_tokens)
        return Spend(cost * BATCH_PRICE_FACTOR if is_batched else cost, tokens)
