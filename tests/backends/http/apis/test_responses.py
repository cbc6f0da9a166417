"""Which responses are stored, and with what usage."""

import copy
import json

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode
from evalfleet_schemas.requests import Response, ToolCall
from tests.support.http_backend import create_backend, send_request
from tests.support.mock_api.server import NO
from tests.support.mock_api.unusual_responses import (
    ANSWERED,
    FAILED_GENERATION,
    INVALID_GENERATIONS,
    INVALID_USAGE,
    REFUSALS,
    RETRIED,
    RETRIED_BILLED,
    TOOL_ARGUMENTS,
    TOOL_NAME,
    aborted,
    empty_text,
    null_content,
    tool_call,
)

pytestmark = pytest.mark.anyio
LOGPROB = {"token": "No", "logprob": -0.5, "bytes": [78, 111]}
FUNCTION_CALL = {"function": {"name": "f", "arguments": "{}"}}
BODIES = {
    "openrouter": {
        "model": "m",
        "system_fingerprint": "fp",
        "service_tier": "flex",
        "choices": [
            {
                "message": {"content": "No", "reasoning": "Hm", "tool_calls": [FUNCTION_CALL]},
                "finish_reason": "stop",
                "logprobs": {"content": [LOGPROB | {"top_logprobs": [LOGPROB]}]},
            }
        ],
        "usage": {
            "prompt_tokens": 30,
            "completion_tokens": 2,
            "total_tokens": 32,
            "prompt_tokens_details": {"cached_tokens": 10, "cache_write_tokens": 5},
            "cost": 0.001,
        },
    },
    "anthropic": {
        "model": "m",
        "content": [{"type": "text", "text": "No"}, {"type": "tool_use", "name": "f", "input": {}}],
        "stop_reason": "end_turn",
        "usage": {
            "input_tokens": 5,
            "output_tokens": 2,
            "cache_read_input_tokens": 90,
            "cache_creation_input_tokens": 10,
            "cache_creation": {"ephemeral_1h_input_tokens": 4},
            "service_tier": "priority",
        },
    },
    "ollama": {
        "model": "m",
        "message": {"content": "No", "thinking": "Hm", "tool_calls": [FUNCTION_CALL]},
        "done": True,
        "done_reason": "stop",
        "logprobs": [LOGPROB],
        "prompt_eval_count": 30,
        "eval_count": 2,
    },
}
TOKEN_FIELDS = [name for name in Response.model_fields if name.endswith("_tokens")]


def parse_body(body, provider_name="x", **params):
    backend, binding = create_backend("http://mock.invalid", provider_name, params)
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return backend.parse_response(200, {}, content, binding, 200)


def build_body(text="No", finish_reason="stop", **usage):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": {"prompt_tokens": 30, "completion_tokens": 2} | usage}


def get_token_counts(response):
    return [getattr(response, name) for name in TOKEN_FIELDS]


@pytest.fixture(params=["openai", "anthropic"])
def send_with_fault(request, mock_api):
    mock_api.reply_hook = lambda request: NO

    def send(fault):
        mock_api.fault_hook = fault
        return send_request(mock_api.url, request.param)

    return send


async def test_retried_replies_are_possibly_billed_whenever_the_mock_bills(
    mock_api, send_with_fault
):
    errors = {}
    for fault in RETRIED:
        with pytest.raises(BackendError) as raised:
            await send_with_fault(fault)
        errors[fault] = raised.value
    assert {error.action for error in errors.values()} == {ErrorAction.RETRY}
    assert mock_api.billed_count == len(RETRIED_BILLED)
    assert all(errors[fault].may_be_billed for fault in RETRIED_BILLED)
    assert not errors[null_content].may_be_billed
    assert errors[aborted].partial_response.input_tokens > 0


async def test_response_is_kept_despite_invalid_usage(send_with_fault):
    expected = await send_with_fault(None)
    for fault in ANSWERED:
        response = await send_with_fault(fault)
        assert (response.text, response.finish) == (NO, "stop"), fault
        if fault in INVALID_USAGE:
            assert not any(get_token_counts(response)), fault
        else:
            assert response == expected, fault


async def test_filters_are_refusals(send_with_fault):
    for fault in REFUSALS:
        assert (await send_with_fault(fault)).finish == "refusal", fault


async def test_invalid_generation_is_stored_as_the_reply(send_with_fault):
    for fault in INVALID_GENERATIONS:
        assert await send_with_fault(fault) == Response(text=FAILED_GENERATION)


async def test_tool_calls_are_stored_and_empty_text_is_flagged(send_with_fault):
    response = Response.model_validate_json((await send_with_fault(tool_call)).to_stored_json())
    expected = ToolCall(name=TOOL_NAME, arguments=TOOL_ARGUMENTS)
    assert (response.tool_calls, response.is_empty) == ([expected], True)
    assert (await send_with_fault(empty_text)).is_empty
    assert "is_empty" not in (await send_with_fault(None)).to_stored_json()


@pytest.mark.parametrize(
    ("finish", "finish_reasons"),
    [
        ("stop", ["eos_token", "STOP", "stop_sequence", "COMPLETE", "", None, 7, "normal"]),
        ("length", ["length", "MAX_TOKENS", "model_length", "model_context_window_exceeded"]),
        ("refusal", ["content_filtered", "SAFETY", "sensitive", "guardrail_intervened"]),
    ],
)
def test_finish_reasons_are_normalized(finish, finish_reasons):
    for finish_reason in finish_reasons:
        assert parse_body(build_body(finish_reason=finish_reason)).finish == finish, finish_reason


@pytest.mark.parametrize(
    "body",
    [
        *(build_body("Ye", reason) for reason in ("error", "abort", "cancelled", "network_error")),
        *(build_body("", reason) for reason in (None, "tool_calls", "OTHER")),
        build_body("\n", None),
        build_body("", prompt_tokens=0, completion_tokens=0),
        build_body(None) | {"usage": None},
        build_body() | {"choices": [{"text": "No", "finish_reason": "stop"}]},
        build_body(["No"]),
    ],
)
def test_a_reply_without_a_finished_generation_is_retried(body):
    with pytest.raises(BackendError) as raised:
        parse_body(body)
    assert raised.value.action is ErrorAction.RETRY


def test_usage_is_read_by_each_providers_rule():
    assert get_token_counts(parse_body(BODIES["anthropic"], "anthropic")) == [105, 2, 90, 10, 4]
    assert get_token_counts(parse_body(BODIES["openrouter"])) == [30, 2, 10, 5, 0]
    assert parse_body(build_body(total_tokens=90)).output_tokens == 60  # Gemini's thinking
    filtered = build_body() | {"choices": [{"finish_reason": "content_filter"}]}
    assert parse_body(filtered).input_tokens == 30


@pytest.mark.parametrize(
    "usage",
    [
        {"completion_tokens": True},
        {"completion_tokens": None},
        {"completion_tokens": 10**7},
        {"total_tokens": 2**31},
        {"prompt_tokens": 10**6},
        {"prompt_tokens": float("nan")},
        {"prompt_tokens_details": {"cached_tokens": 20, "cache_write_tokens": 20}},
    ],
)
def test_one_implausible_count_makes_the_usage_unknown(usage):
    assert parse_body(build_body(cost=0.1, **usage), "openrouter") == Response(text="No")


def test_a_count_with_thousands_of_digits_is_unknown():
    content = json.dumps(build_body()).replace("30", "9" * 5000).encode()
    assert parse_body(content) == Response(text="No")


def test_thinking_and_server_tools_may_exceed_the_request():
    assert parse_body(build_body(completion_tokens=90_000), max_tokens=16).output_tokens == 90_000
    response = parse_body(build_body(prompt_tokens=10**6), web_search_options={})
    assert response.input_tokens == 10**6


@pytest.mark.parametrize(
    ("usage", "expected_cost"),
    [
        ({"cost": 0.25}, 0.25),
        ({"cost": "0.25"}, 0.25),
        ({"cost": 0}, 0),
        ({"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 1}}, 1.25),
        ({"cost": 0, "is_byok": True}, None),
        *(({"cost": cost}, None) for cost in (-1, 1000, 10**400, float("nan"), "inf", True, [])),
    ],
)
def test_only_openrouters_plausible_cost_is_read(usage, expected_cost):
    response = parse_body(build_body(**usage), "openrouter")
    assert (response.reported_cost, response.input_tokens) == (expected_cost, 30)
    assert parse_body(build_body(**usage), "openai").reported_cost is None


@pytest.mark.parametrize("provider_name", ["openai", "anthropic"])
async def test_the_service_tier_is_stored_unless_it_is_the_expected_standard(
    mock_api, provider_name
):
    for requested_tier, reported_tier, expected_tier in [
        (None, "priority", "priority"),
        ("auto", "flex", "flex"),
        (None, "default", ""),
        (None, "batch", ""),
        ("standard_only", "standard", ""),
        ("priority", "standard", "default"),
        ("flex", "default", "default"),
        ("priority", None, ""),
    ]:
        mock_api.reply_hook = lambda request, tier=reported_tier: {
            "content": NO,
            "service_tier": tier,
        }
        response = await send_request(mock_api.url, provider_name, service_tier=requested_tier)
        assert response.service_tier == expected_tier


def list_paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from list_paths(value[key], (*path, key))


def replace_at_path(value, path, replacement):
    if not path:
        return replacement
    value = copy.copy(value)
    value[path[0]] = replace_at_path(value[path[0]], path[1:], replacement)
    return value


EXTREME_VALUES = [None, True, -1, 2**63, 2**64 - 1, 10**400, 20.5, 1e308, float("inf")]
EXTREME_VALUES += ["", "20", "²", "\ud83d", "\0", [], [2**70], {}, {"content": [[]]}]
JSON_VALUES = st.recursive(
    st.sampled_from(EXTREME_VALUES) | st.integers() | st.floats() | st.text(),
    lambda children: (
        st.lists(children) | st.dictionaries(st.sampled_from(["type", "error"]), children)
    ),
    max_leaves=4,
)
METADATA_FIELDS = {"usage", "model", "logprobs", "system_fingerprint", "service_tier"}
METADATA_FIELDS |= {"prompt_eval_count", "eval_count"}
STORED_COLUMNS = pl.Struct(
    dict.fromkeys(TOKEN_FIELDS, pl.Int64) | {"text": pl.String, "reported_cost": pl.Float64}
)


def check_mutated_bodies(provider_name, replacement):
    body, stored_responses = BODIES[provider_name], []
    backend, binding = create_backend("http://mock.invalid", provider_name, {})
    for path in list_paths(body):
        content = json.dumps(replace_at_path(body, path, replacement)).encode()
        try:
            response = backend.parse_response(200, {}, content, binding, 200)
        except BackendError as error:
            assert METADATA_FIELDS.isdisjoint(path), path
            assert error.code is not ErrorCode.INTERNAL_ERROR and str(error).encode()
            continue
        stored_responses.append(response.to_stored_json())
        assert Response.model_validate_json(stored_responses[-1]).text == response.text
    responses = (
        pl.Series(stored_responses).str.json_decode(STORED_COLUMNS).struct.unnest().fill_null(0)
    )
    for name in (*TOKEN_FIELDS, "reported_cost"):
        assert responses[name].is_between(0, 10**6).all()


@pytest.mark.parametrize("provider_name", BODIES)
def test_extreme_value_in_any_field_gives_storable_response_or_backend_error(provider_name):
    for replacement in EXTREME_VALUES:
        check_mutated_bodies(provider_name, replacement)


@settings(max_examples=30)
@given(st.sampled_from(list(BODIES)), JSON_VALUES)
def test_arbitrary_value_in_any_field_gives_storable_response_or_backend_error(
    provider_name, value
):
    check_mutated_bodies(provider_name, value)
