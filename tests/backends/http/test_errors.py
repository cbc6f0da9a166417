import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet_backends.errors import BackendError, ErrorAction
from evalfleet_backends.http.errors import parse_error_response
from evalfleet_schemas.requests import Response

RETRY, OUTAGE, THROTTLE, FAIL, STOP = ErrorAction
OUT_OF_CREDIT_CODES = [
    "credit_balance_exhausted",
    "billing_not_active",
    "organization_usage_limit_exceeded",
]
OUT_OF_CREDIT_CODES += [
    f"{scope}_spend_limit_exceeded" for scope in ("organization", "project", "api_key")
]


def make_gemini_error(quota_id):
    details = [{"violations": [{"quotaId": quota_id}]}, {"retryDelay": "23s"}]
    return [{"error": {"code": 429, "message": "You exceeded your quota", "details": details}}]


@pytest.mark.parametrize(
    ("status", "error", "action"),
    [
        (429, {"code": "rate_limit_exceeded", "type": "tokens"}, THROTTLE),
        (429, {"code": "rate_limit_exceeded", "message": "Request too large for m"}, FAIL),
        (429, {"code": "slow_down"}, THROTTLE),
        (429, {"type": "insufficient_quota"}, STOP),
        *((429, {"code": code}, STOP) for code in OUT_OF_CREDIT_CODES),
        (429, {"message": "Limit reached on tokens per day (TPD)"}, OUTAGE),
        (400, {"code": "context_length_exceeded"}, FAIL),
        (400, {"code": 400, "type": "exceed_context_size_error"}, FAIL),
        (400, {"message": "prompt is too long: 300000 tokens"}, FAIL),
        (400, {"code": "unsupported_value", "param": "temperature"}, STOP),
        (400, {"message": 'Unknown name "seed": Cannot find field.'}, STOP),
        (400, {"message": "API key not valid. Please pass a valid API key."}, STOP),
        (400, {"message": "You have reached your specified API usage limits."}, STOP),
        (400, {"message": "something about this item"}, FAIL),
        (400, {"message": "Invalid input: Drink in moderation, or it was flagged"}, FAIL),
        (400, {"message": "Unrecognized character; images are not supported"}, FAIL),
        (200, {"code": "context_length_exceeded"}, FAIL),
        (422, {"message": "Invalid Parameters"}, FAIL),
        (429, {"details": {"error_code": "enforced_spend_limit_reached"}}, STOP),
        (402, {"type": "billing_error"}, STOP),
        (403, {"message": "Input token count must be less than the context length"}, FAIL),
        (403, {"message": "`inputs` tokens + `max_new_tokens` must be <= 4097"}, FAIL),
        (500, "the input length exceeds the context length", FAIL),
        (400, {"message": "anthropic-workspace-id is required for this key"}, STOP),
        (400, {"message": "Invalid character in: Content Exists Risk"}, FAIL),
        (413, {}, FAIL),
        (307, {}, STOP),
        *((status, {}, STOP) for status in (401, 403, 404)),
        *((status, {}, RETRY) for status in (408, 409, 500, 502, 503, 504, 529)),
        (200, {"code": 502, "message": "Provider returned error"}, RETRY),
        (200, {"code": 429}, THROTTLE),
        (200, {"code": 402}, STOP),
        (200, {"type": "overloaded_error"}, RETRY),
        (200, {"code": "rate_limit_exceeded"}, THROTTLE),
    ],
)
def test_error_response_maps_to_action(status, error, action):
    assert (
        parse_error_response(
            status, {}, json.dumps({"error": error}), ["temperature", "seed"]
        ).action
        is action
    )


def test_gemini_error_array_gives_retry_delay_and_quota_period():
    minute_error = parse_error_response(
        429, {}, json.dumps(make_gemini_error("GenerateRequestsPerMinutePerProject"))
    )
    assert (minute_error.action, minute_error.retry_after, minute_error.meter) == (
        THROTTLE,
        23,
        "rpm",
    )
    assert (
        parse_error_response(
            429, {}, json.dumps(make_gemini_error("GenerateRequestsPerDay"))
        ).action
        is OUTAGE
    )


def test_headers_can_change_the_action():
    assert parse_error_response(402, {"retry-after": "3"}, "").action is THROTTLE
    assert parse_error_response(400, {"x-should-retry": "true"}, "").action is RETRY
    assert parse_error_response(500, {"x-should-retry": "false"}, "").action is FAIL


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (400, {"code": "content_filter"}),
        (200, {"code": "invalid_prompt"}),
        (403, {"code": "cyber_policy"}),
        (400, {"code": 400, "metadata": {"raw": '{"error": {"code": "bio_policy"}}'}}),
        (403, {"message": "It requires moderation; input was flagged"}),
    ],
)
def test_content_filter_error_becomes_refusal(status, error):
    assert parse_error_response(status, {}, json.dumps({"error": error})).finish == "refusal"


JSON = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda children: (
        st.lists(children)
        | st.dictionaries(
            st.sampled_from(["error", "code", "type", "message", "choices"]), children
        )
    ),
    max_leaves=8,
)


@given(st.sampled_from([200, 400, 429, 500]), JSON.map(json.dumps) | st.text(), st.text())
def test_any_body_and_header_gives_an_action(status, body, header):
    assert isinstance(
        parse_error_response(status, {"retry-after": header}, body), BackendError | Response
    )
