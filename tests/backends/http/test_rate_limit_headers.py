import time
from email.utils import formatdate

import pytest

from evalfleet_backends.http.rate_limit_headers import (
    parse_duration,
    parse_rate_limit_headers,
    parse_retry_after,
)


def test_retry_after_and_durations_parse_to_seconds():
    assert parse_retry_after({"retry-after-ms": "250", "retry-after": "1"}) == 0.25
    assert parse_retry_after({"retry-after": formatdate(time.time() + 60, usegmt=True)}) > 55
    assert parse_retry_after({"retry-after": "nan"}) is None
    assert [parse_duration(text) for text in ("6m0s", "1m20.5s", "20ms", "soon")] == [
        360,
        80.5,
        0.02,
        None,
    ]


def test_rate_limit_headers_parse_to_per_minute_limits():
    openai_headers = {"x-ratelimit-limit-requests": "500", "x-ratelimit-limit-tokens": "9000"}
    openai_headers |= {
        "x-ratelimit-limit-project-tokens": "8000",
        "x-ratelimit-remaining-tokens": "8900",
    }
    assert parse_rate_limit_headers(openai_headers, False) == ({"rpm": 500, "tpm": 8000}, 100)
    assert parse_rate_limit_headers(openai_headers, has_daily_request_limit=True).limits == {
        "tpm": 8000
    }
    limits = {"input-tokens": "2000", "output-tokens": "400", "tokens": "400"}
    anthropic_headers = {
        f"anthropic-ratelimit-{meter}-limit": limit for meter, limit in limits.items()
    }
    assert parse_rate_limit_headers(anthropic_headers, False).limits == {
        "input_tpm": 2000,
        "output_tpm": 400,
    }
    assert parse_rate_limit_headers({"x-ratelimit-limit-tokens": "-1"}, False) is None


@pytest.mark.parametrize(("period", "rpm"), [("10", 600), ("60", 100), ("0", 100), ("x", 100)])
def test_a_limit_is_scaled_by_its_renewal_period(period, rpm):
    headers = {"x-ratelimit-limit-requests": "100", "x-ratelimit-renewalperiod-requests": period}
    assert parse_rate_limit_headers(headers, False).limits == {"rpm": rpm}
