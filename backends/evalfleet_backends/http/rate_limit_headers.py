"""Parses the rate-limit and Retry-After headers of a response."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from evalfleet_backends.errors import RateLimitHeaders

_LIMIT_HEADERS = {
    "x-ratelimit-limit-requests": "rpm",
    "x-ratelimit-limit-tokens": "tpm",
    "x-ratelimit-limit-project-tokens": "tpm",
    "anthropic-ratelimit-requests-limit": "rpm",
    "anthropic-ratelimit-input-tokens-limit": "input_tpm",
    "anthropic-ratelimit-output-tokens-limit": "output_tpm",
    "anthropic-ratelimit-tokens-limit": "tpm",
}
# Azure may state a limit for a period other than a minute, and gives that period in seconds.
_PERIOD_HEADERS = {
    "x-ratelimit-limit-requests": "x-ratelimit-renewalperiod-requests",
    "x-ratelimit-limit-tokens": "x-ratelimit-renewalperiod-tokens",
}
_SECONDS_BY_UNIT = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
_DURATION_COMPONENT = r"(\d{1,9}(?:\.\d+)?)(ms|h|m|s)"


def parse_rate_limit_headers(
    headers: Mapping[str, str], has_daily_request_limit: bool
) -> RateLimitHeaders | None:
    """Return the per-minute limits in OpenAI's or Anthropic's headers, or None."""
    limits: dict[str, float] = {}
    for header, meter in _LIMIT_HEADERS.items():
        if header in headers and (limit := _parse_number(headers[header])):
            period_header = _PERIOD_HEADERS.get(header, "")
            if period_header in headers:
                period_text = headers[period_header]
                limit *= 60 / (_parse_number(period_text) or parse_duration(period_text) or 60)
            limits[meter] = min(limit, limits.get(meter, math.inf))
    if has_daily_request_limit:
        limits.pop("rpm", None)
    if limits.get("tpm") in (limits.get("input_tpm", 0), limits.get("output_tpm", 0)):
        del limits["tpm"]  # Anthropic repeats its tightest limit under this name
    if not limits:
        return None
    token_limit = _parse_number(headers.get("x-ratelimit-limit-tokens"))
    remaining_tokens = _parse_number(headers.get("x-ratelimit-remaining-tokens"))
    if not token_limit or remaining_tokens is None:
        return RateLimitHeaders(limits)
    return RateLimitHeaders(limits, token_limit - remaining_tokens)


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds to wait before a retry, or None if the headers do not say."""
    if (milliseconds := _parse_number(headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    retry_after = headers.get("retry-after", "")
    if (seconds := _parse_number(retry_after)) is not None:
        return seconds
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None


def parse_duration(text: str) -> float | None:
    """Convert a duration such as `6m0s`, `1m20.5s` or `20ms` to seconds."""
    if not re.fullmatch(f"(?:{_DURATION_COMPONENT})+", text):
        return None
    return sum(
        float(number) * _SECONDS_BY_UNIT[unit]
        for number, unit in re.findall(_DURATION_COMPONENT, text)
    )


def _parse_number(text: str | None) -> float | None:
    try:
        number = float(text or "")
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None
