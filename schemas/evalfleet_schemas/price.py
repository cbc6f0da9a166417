"""Token prices, and the cost of a request under them."""

from typing import Any, NamedTuple

from pydantic import Field, NonNegativeFloat, PositiveInt

from evalfleet_schemas.config.base import ConfigModel

BATCH_PRICE_FACTOR = 0.5  # of the live price


class TokenRates(NamedTuple):
    """Dollars per token."""

    input: float = 0
    output: float = 0
    cache_read: float = 0
    cache_write: float = 0
    cache_write_1h: float = 0

    def compute_cost(
        self, input: Any, output: Any, cache_read: Any, cache_write: Any, cache_write_1h: Any
    ) -> Any:
        """Return the cost of token counts, given as numbers or as Polars expressions.

        `input` includes `cache_read` and `cache_write`, which includes `cache_write_1h`.
        """
        return (
            (input - cache_read - cache_write) * self.input
            + output * self.output
            + cache_read * self.cache_read
            + (cache_write - cache_write_1h) * self.cache_write
            + cache_write_1h * self.cache_write_1h
        )


class Price(ConfigModel):
    """In dollars per million tokens."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cached: NonNegativeFloat | None = Field(None, description="Input read from the cache.")
    cache_write: NonNegativeFloat | None = Field(None, description="Input written to it.")
    cache_write_1h: NonNegativeFloat | None = Field(None, description="Written for one hour.")
    above: dict[PositiveInt, Price] = Field({}, description="For prompts over so many tokens.")
    service_tiers: dict[str, Price] = Field({}, description="For tiers such as priority or flex.")

    def list_rates(self) -> list[tuple[int, TokenRates]]:
        """Return (input token threshold, rates above it) pairs, highest threshold first."""
        prices = sorted(({-1: self} | self.above).items(), reverse=True)
        return [(threshold, price._get_token_rates()) for threshold, price in prices]

    def _get_token_rates(self) -> TokenRates:
        cache_read = self.input if self.cached is None else self.cached
        cache_write = self.input if self.cache_write is None else self.cache_write
        cache_write_1h = cache_write if self.cache_write_1h is None else self.cache_write_1h
        per_million = self.input, self.output, cache_read, cache_write, cache_write_1h
        return TokenRates(*(rate / 1e6 for rate in per_million))
