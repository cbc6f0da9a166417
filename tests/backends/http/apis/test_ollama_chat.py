import pytest
from aiohttp import web

from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode
from evalfleet_backends.http.apis.requests import build_response_format
from evalfleet_backends.http.credentials import ProviderSettings
from evalfleet_schemas.requests import ToolCall
from tests.support.http_backend import TURNS, send_request
from tests.support.mock_api.server import NO

pytestmark = pytest.mark.anyio
SCHEMA = {"type": "object", "properties": {"label": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]


async def test_params_are_converted_to_the_native_format(mock_api):
    params = {"max_completion_tokens": 9, "temperature": 0, "seed": 1, "stop": "\n", "num_ctx": 99}
    params |= {"logprobs": True, "top_logprobs": 5, "tools": TOOLS, "reasoning_effort": "none"}
    await send_request(
        mock_api.url, "ollama", response_format=build_response_format(SCHEMA), **params
    )
    (request,) = mock_api.requests
    assert request.path == "/api/chat"
    assert request.body == {
        "model": "m",
        "messages": [{"role": role, "content": text} for role, text in TURNS],
        "stream": False,
        "truncate": False,
        "shift": False,
        "think": False,
        "format": SCHEMA,
        "tools": TOOLS,
        "logprobs": True,
        "top_logprobs": 5,
        "options": {
            "num_predict": 9,
            "temperature": 0,
            "top_p": 1,
            "seed": 1,
            "stop": ["\n"],
            "num_ctx": 99,
        },
    }


async def test_the_native_response_is_converted(mock_api):
    logprobs = [{"token": "No", "logprob": -0.1, "top_logprobs": [{"token": "Y", "logprob": -3}]}]
    mock_api.reply_hook = lambda request: {
        "content": NO,
        "reasoning": "Hm.",
        "finish_reason": "length",
        "logprobs": {"content": logprobs},
        "tool_calls": [{"function": {"name": "f", "arguments": '{"label": "é"}'}}],
    }
    response = await send_request(mock_api.url, "ollama")
    assert (response.text, response.reasoning, response.finish) == (NO, "Hm.", "length")
    assert response.logprobs == logprobs
    assert response.tool_calls == [ToolCall(name="f", arguments='{"label": "é"}')]
    assert {"input": response.input_tokens, "output": response.output_tokens} == mock_api.tokens


async def test_prompt_over_context_length_fails_only_that_request(mock_api):
    messages = [("user", "word " * 6000), ("assistant", "Yes"), ("user", "Input: news 1")]
    with pytest.raises(BackendError, match="OLLAMA_CONTEXT_LENGTH") as raised:
        await send_request(mock_api.url, "ollama", messages)
    assert raised.value.action is ErrorAction.FAIL
    assert (await send_request(mock_api.url, "ollama", messages, num_ctx=8192)).text


async def test_an_intact_prompt_of_exactly_2048_tokens_is_answered(mock_api):
    assert (await send_request(mock_api.url, "ollama", [("user", "x" * 8980)])).input_tokens == 2048


@pytest.mark.parametrize(
    ("status", "body", "expected_code"),
    [
        (404, "404 page not found", ErrorCode.UNSUPPORTED_SERVER),
        (200, '{"choices": [{"message": {"content": "No"}}]}', ErrorCode.UNSUPPORTED_SERVER),
        (404, '{"error": "model \'m\' not found"}', ErrorCode.MODEL_NOT_FOUND),
    ],
)
async def test_a_server_without_the_native_api_stops_the_model(
    mock_api, status, body, expected_code
):
    mock_api.fault_hook = lambda request: web.Response(status=status, text=body)
    with pytest.raises(BackendError) as raised:
        await send_request(mock_api.url, "ollama")
    assert (raised.value.action, raised.value.code) == (ErrorAction.STOP, expected_code)


async def test_unsupported_version_receives_no_request(mock_api):
    mock_api.ollama_version = "0.12.5"
    with pytest.raises(BackendError, match=r"upgrade to 0\.12\.6"):
        await send_request(mock_api.url, "ollama")
    assert mock_api.request_count == 0
    for mock_api.ollama_version in ("0.12.6", "1.0.0-rc1", "0.0.0", None):
        assert (await send_request(mock_api.url, "ollama")).text


def test_endpoint_id_is_the_v1_url():
    assert ProviderSettings({}).get_endpoint_id("ollama") == "http://localhost:11434/v1"
