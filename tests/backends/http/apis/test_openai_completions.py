"""Log-likelihoods from /completions, in the forms in which servers echo a prompt."""

import pytest
from aiohttp import web

from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode
from evalfleet_backends.http.apis.openai_completions import build_likelihood_params
from evalfleet_backends.http.apis.token_alignment import find_continuation
from evalfleet_schemas.requests import Request
from tests.support.http_backend import create_backend
from tests.support.mock_api.server import make_error_response

pytestmark = pytest.mark.anyio

TOKENS = ["<s>", "Sky", ":", " light", " blue", "\n"]


async def send_likelihood_request(mock_api, **params):
    backend, binding = create_backend(mock_api.url, "x", build_likelihood_params(params))
    request = Request("0" * 32, [("user", "Sky:"), ("assistant", " light blue")])
    try:
        binding = binding.model_copy(update={"kind": "likelihood"})
        return (await backend.send_request(binding, request)).response
    finally:
        await backend.close()


def set_response(mock_api, logprobs, **body):
    body["choices"] = [{"text": "", "finish_reason": "length", "logprobs": logprobs}]
    mock_api.fault_hook = lambda request: web.json_response(body)


@pytest.mark.parametrize("echo_format", ["inline", "separate"])
async def test_only_the_continuation_is_summed(mock_api, echo_format):
    mock_api.echo_format = echo_format
    mock_api.logprob_hook = lambda prefix, token: {" light": -2, " blue": -0.25}.get(token, -100)
    response = await send_likelihood_request(mock_api, max_tokens=50, top_p=0.5, priority=1)
    assert (response.text, response.input_tokens, response.output_tokens) == ("-2.25", 5, 1)
    assert mock_api.requests[0].path == "/v1/completions"
    assert mock_api.requests[0].body == {
        "model": "m",
        "prompt": "Sky: light blue",
        "echo": True,
        "logprobs": 1,
        "max_tokens": 1,
        "temperature": 0,
        "priority": 1,
    }


@pytest.mark.parametrize("token_count", [5, 6])
async def test_generated_token_is_optional_without_usage(mock_api, token_count):
    logprobs = [None, -9, -9, -2, -0.25, -9][:token_count]
    set_response(mock_api, {"tokens": TOKENS[:token_count], "token_logprobs": logprobs})
    assert (await send_likelihood_request(mock_api)).text == "-2.25"


@pytest.mark.parametrize(
    "logprobs",
    [
        None,
        {"content": [{"token": "\n", "logprob": -1}]},
        {"tokens": ["\n"], "token_logprobs": [-1]},
        {"tokens": TOKENS, "token_logprobs": [-1]},
        {"tokens": TOKENS, "token_logprobs": [None] * 5 + [-1]},
        {"tokens": TOKENS, "token_logprobs": [0.0] * 5 + [-1]},
        {"tokens": TOKENS, "token_logprobs": [None, -1, -1, None, -1, -1]},
        {"tokens": TOKENS, "token_logprobs": [None, -1, -1, 0.7, -1, -1]},
    ],
)
async def test_server_without_prompt_logprobs_stops_the_model(mock_api, logprobs):
    set_response(mock_api, logprobs, usage={"prompt_tokens": 5, "completion_tokens": 1})
    with pytest.raises(BackendError, match="did not return the log-probabilities") as caught:
        await send_likelihood_request(mock_api)
    assert caught.value.action is ErrorAction.STOP
    assert caught.value.partial_response.input_tokens == 5  # it is billed


async def test_server_that_rejects_echo_stops_the_model(mock_api):
    mock_api.fault_hook = lambda request: make_error_response(400, "echo is not supported")
    with pytest.raises(BackendError) as caught:
        await send_likelihood_request(mock_api)
    assert caught.value.code is ErrorCode.UNSUPPORTED_PARAMETER


async def test_prompt_that_the_server_truncated_fails(mock_api):
    set_response(mock_api, {"tokens": TOKENS[2:], "token_logprobs": [None, -1, -1, -1]})
    with pytest.raises(BackendError, match="truncated") as caught:
        await send_likelihood_request(mock_api)
    assert caught.value.action is ErrorAction.FAIL


@pytest.mark.parametrize(
    ("context", "continuation", "context_tokens", "continuation_tokens"),
    [
        ("Q: a b", " a b", "Q|:| a| b", " a| b"),
        ("Q:", " 12", "<s>|Q|:", " |1|2"),
        ("Q: a", " b c", "<s>|Q|:|a", "b|c"),  # SentencePiece tokens, decoded singly
        ("Q: a", " b c", "<s>|▁Q|:|▁a", "▁b|▁c"),
        ("Q:", "\n b", "Q|:", "<0x0A>|Ġb"),
        ("Q:", "\n b", "Q|:\n", " b"),
        ("Q:", " 北京", "Q|:", " \ufffd|\ufffd|京"),
        ("Q:", " 北", "Q|:", "| 北"),
        ("Q:", " 北", "Q|:", "|||"),
        ("问 答：", " 北", "问| 答|\ufffd|\ufffd", " \ufffd|\ufffd"),
        ("答：", " 北", "答|bytes:\\xef\\xbc|bytes:\\x9a", "bytes: \\xe5|bytes:\\x8c\\x97"),
        ("答：", " 北", "答||：", "| 北"),
    ],
)
def test_continuation_is_found(context, continuation, context_tokens, continuation_tokens):
    expected_tokens = continuation_tokens.split("|")
    prompt_tokens = context_tokens.split("|") + expected_tokens
    tokens = [*prompt_tokens, "\n"]
    span = find_continuation(tokens, context, continuation, len(prompt_tokens))
    assert tokens[span] == expected_tokens


@pytest.mark.parametrize(
    ("context", "continuation", "tokens", "prompt_token_count"),
    [
        ("Q: a", " b", "Q|:| a b|\n", 3),  # one token spans the boundary
        ("Q:", " a b", "Q|:| a|\n", 3),
        ("问 答：", " 北", "问|答|\ufffd|\ufffd|\ufffd|\ufffd|\n", 6),
        ("Q:", " 北", "Q|:| \ufffd|\ufffd|\ufffd", None),  # the last token may be generated
        ("Q:", " a", "token_id:1|token_id:2|token_id:3|token_id:4", 3),
    ],
)
def test_ambiguous_continuation_is_not_guessed(context, continuation, tokens, prompt_token_count):
    assert find_continuation(tokens.split("|"), context, continuation, prompt_token_count) is None
