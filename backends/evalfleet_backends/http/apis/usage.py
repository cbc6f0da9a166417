"""Validates the token counts and the cost that a response reports."""

from typing import NamedTuple

from evalfleet_schemas.requests import ModelBinding

# Discarding true usage could undercount the bill, so these bounds are generous.
_MAX_INPUT_TOKENS_PER_BYTE = 4
_MAX_HIDDEN_INPUT_TOKENS = 200_000  # chat templates, and the provider's own prompts
_MAX_SERVER_TOOL_INPUT_TOKENS = 20_000_000  # each search result is billed as input, repeatedly
_SERVER_TOOL_PARAMS = frozenset({"tools", "mcp_servers", "plugins", "web_search_options"})
_MAX_HIDDEN_OUTPUT_TOKENS = 500_000  # some providers bill reasoning beyond `max_tokens`
_MAX_DOLLARS_PER_TOKEN = 0.002
_MAX_DOLLARS_PER_REQUEST = 5.0  # fees that do not depend on tokens


class Usage(NamedTuple):
    """Token counts as `Response` defines them. All are 0 if the usage is unknown."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0
    reported_cost: float | None = None


UNKNOWN_USAGE = Usage()


def parse_token_count(value: object) -> int:
    """Convert 20, 20.0 or "20" to 20, and null to 0. Raise ValueError for any other kind."""
    if type(value) is int and value >= 0:
        return value
    if value is None:
        return 0
    if isinstance(value, float) and value >= 0 and value.is_integer():
        return int(value)
    if isinstance(value, str) and value.isdecimal():
        return int(value)
    raise ValueError("not a token count")


def parse_cost(value: object) -> float | None:
    """Return a number of dollars, or None unless `value` is a non-negative number."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        cost = float(value)
    except ValueError, OverflowError:
        return None
    return cost if cost >= 0 else None


def validate_usage(
    usage: Usage, binding: ModelBinding, request_size: int, has_output: bool
) -> Usage:
    """Return UNKNOWN_USAGE if the counts are implausible, and drop an implausible cost."""
    input_tokens, output_tokens, cached_tokens, write_tokens, write_1h_tokens, cost = usage
    max_input_tokens = _MAX_INPUT_TOKENS_PER_BYTE * request_size + _MAX_HIDDEN_INPUT_TOKENS
    if not _SERVER_TOOL_PARAMS.isdisjoint(binding.params):
        max_input_tokens += _MAX_SERVER_TOOL_INPUT_TOKENS
    is_plausible = (
        0 < input_tokens <= max_input_tokens
        and output_tokens <= (binding.max_output_tokens or 0) + _MAX_HIDDEN_OUTPUT_TOKENS
        and (output_tokens > 0 or not has_output)
        and cached_tokens + write_tokens <= input_tokens
        and write_1h_tokens <= write_tokens
    )
    if not is_plausible:
        return UNKNOWN_USAGE
    if cost is not None:
        token_count = input_tokens + output_tokens
        if cost > _MAX_DOLLARS_PER_REQUEST + _MAX_DOLLARS_PER_TOKEN * token_count:
            return usage._replace(reported_cost=None)
    return usage
