"""Computes the `cost` column of a frame of responses."""

from collections.abc import Mapping

import polars as pl

from evalfleet_schemas.price import BATCH_PRICE_FACTOR, Price
from evalfleet_schemas.requests import ModelBinding

# Columns of `load_responses` that only the cost depends on.
_BILLING_COLUMNS = (
    "batched",
    "_is_filtered",
    "cache_write_tokens",
    "cache_write_1h_tokens",
    "service_tier",
    "reported_cost",
)
_TOKEN_KINDS = ("input", "output", "cached", "cache_write", "cache_write_1h")


def add_cost_column(responses: pl.DataFrame, bindings: Mapping[str, ModelBinding]) -> pl.DataFrame:
    """Replace the billing columns with `cost`, in dollars at current prices.

    The column `_binding` names each row's binding. `cost` is null if the price or usage is unknown.
    """
    # Bindings that are priced identically share an expression: `vary` can create hundreds.
    names_by_pricing: dict[str, list[str]] = {}
    for name, binding in bindings.items():
        pricing = f"{binding.price} {binding.is_billed} {binding.service_tier}"
        names_by_pricing.setdefault(pricing, []).append(name)
    binding_costs = [
        pl.when(pl.col("_binding").is_in(names)).then(_build_binding_cost(bindings[names[0]]))
        for names in names_by_pricing.values()
    ]
    cost = pl.coalesce("reported_cost", *binding_costs, pl.lit(None, pl.Float64))
    return responses.with_columns(cost=cost).drop(_BILLING_COLUMNS)


def _build_binding_cost(binding: ModelBinding) -> pl.Expr:
    """Return the rules of `evalfleet_backends.cost.CostCalculator` as an expression."""
    if not binding.price:
        return pl.lit(None if binding.is_billed else 0, pl.Float64)
    standard_cost = _build_token_cost(binding.price)
    service_tier = pl.col("service_tier").fill_null(binding.service_tier)
    tier_costs = [
        pl.when(service_tier == name).then(_build_token_cost(price))
        for name, price in binding.price.service_tiers.items()
    ]
    return pl.coalesce(
        pl.when("batched").then(standard_cost * BATCH_PRICE_FACTOR),
        *tier_costs,
        standard_cost,
        pl.when("_is_filtered").then(0.0),
    )


def _build_token_cost(price: Price) -> pl.Expr:
    """Return the cost at the rates for the prompt's length; null without input tokens."""
    token_counts = [pl.col(f"{kind}_tokens") for kind in _TOKEN_KINDS]
    return pl.coalesce(
        pl.when(pl.col("input_tokens") > max(0, threshold)).then(rates.compute_cost(*token_counts))
        for threshold, rates in price.list_rates()
    )
