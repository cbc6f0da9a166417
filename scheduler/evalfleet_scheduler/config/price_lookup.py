"""Looks up prices in the list that is bundled with genai-prices. Nothing is downloaded."""

from contextlib import closing
from datetime import UTC, date, datetime, time
from importlib.metadata import version
from typing import Any

lazy from genai_prices import Usage, calc_price

from evalfleet_schemas.price import Price
from evalfleet_schemas.requests import Target
from evalfleet_store.response_cache import ResponseCache

# The fields of Price, and their attribute names in genai-prices.
_RATE_ATTRIBUTES = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_1h": "cache_write_1h_mtok",
}


def look_up_listed_price(target: Target, price_list_id: str) -> Price | None:
    """Return the price of `target`, whose provider is listed as `price_list_id`, or None.

    Loading the list takes longer than a fully cached run, so the result is cached for the day.
    """
    key = f"prices {target.id}\n"
    version_prefix = f"{version('genai-prices')} {date.today()} "
    with closing(ResponseCache()) as response_cache:
        cached_value = response_cache.scan_metadata(key).get(key, "")
        if not cached_value.startswith(version_prefix):
            price = _read_listed_price(price_list_id, target.model)
            cached_value = version_prefix + (price.model_dump_json() if price else "")
            response_cache.set_metadata(key, cached_value)
    price_json = cached_value.removeprefix(version_prefix)
    return Price.model_validate_json(price_json) if price_json else None


def _read_listed_price(price_list_id: str, model: str) -> Price | None:
    try:
        model_info = calc_price(Usage(input_tokens=1), model, provider_id=price_list_id).model
    except LookupError:
        return None
    standard_price = _convert_price(model_info, {})
    if not standard_price:
        return None
    tier_prices = {}
    for variant in model_info.price_variants or ():
        for option, value in variant.when.items():
            if option not in ("service_tier", "speed"):
                continue
            if price := _convert_price(model_info, {option: value}):
                tier_prices[str(value) if option == "service_tier" else f"speed={value}"] = price
    return standard_price.model_copy(update={"service_tiers": tier_prices})


def _convert_price(model_info: Any, price_context: dict[str, Any]) -> Price | None:
    """Convert a listed price, or return None unless the model is billed by tokens alone.

    A rate that changes during the day is taken at its maximum, so that a spend cap holds.
    """
    hours = (datetime.combine(date.today(), time(hour), UTC) for hour in range(24))
    hourly_prices = [model_info.get_prices(hour, price_context) for hour in hours]
    hourly_rates = {
        name: [getattr(price, attribute, None) for price in hourly_prices]
        for name, attribute in _RATE_ATTRIBUTES.items()
    }
    has_request_fee = getattr(hourly_prices[0], "requests_kcount", None)
    if has_request_fee or None in hourly_rates["input"] + hourly_rates["output"]:
        return None

    def get_max_rates(input_tokens: int) -> dict[str, Any]:
        return {
            name: max(_get_tier_rate(rate, input_tokens) for rate in rates)
            for name, rates in hourly_rates.items()
            if None not in rates
        }

    thresholds = {
        tier.start
        for rates in hourly_rates.values()
        for rate in rates
        for tier in getattr(rate, "tiers", ())
    }
    tier_rates = {threshold: get_max_rates(threshold) for threshold in thresholds if threshold}
    return Price.model_validate(get_max_rates(0) | {"above": tier_rates})


def _get_tier_rate(rate: Any, input_tokens: int) -> float:
    """Return the value of a flat or tiered `rate` for a prompt of `input_tokens`."""
    tier_rates = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= input_tokens]
    return float(tier_rates[-1] if tier_rates else getattr(rate, "base", rate))
