"""HttpBackend's requests and connections, checked against the providers' SDKs."""

import socket
import ssl
from collections.abc import Iterator

import anthropic
import openai
import pytest
from aiohttp import web
from anthropic.types.message_create_params import MessageCreateParamsNonStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from pydantic import TypeAdapter

from evalfleet_backends.errors import BackendError, ErrorAction
from evalfleet_backends.http import transport
from evalfleet_backends.http.apis.requests import build_response_format
from tests.support.certificates import make_certificate
from tests.support.http_backend import send_request
from tests.support.mock_api.server import NO, MockApiServer

pytestmark = pytest.mark.anyio


def matches_sdk_type(body, sdk_type):
    adapter = TypeAdapter(sdk_type)
    validated = adapter.validate_python(body)  # it drops unknown keys, and checks lists lazily
    return {k: list(v) if isinstance(v, Iterator) else v for k, v in validated.items()} == body


def test_sdks_accept_mock_api_responses(mock_api):
    mock_api.reply_hook = lambda request: NO
    arguments = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 5}
    strict = {"api_key": "k", "_strict_response_validation": True}
    completion = openai.OpenAI(base_url=mock_api.url, **strict).chat.completions.create(**arguments)
    assert completion.choices[0].message.content == NO
    client = anthropic.Anthropic(base_url=mock_api.url.removesuffix("/v1"), **strict)
    assert client.messages.create(**arguments).content[1].text == NO


@pytest.mark.parametrize(
    ("provider", "max_tokens_field", "header"),
    [
        ("openai", "max_completion_tokens", ("Authorization", "Bearer the-key")),
        ("azure", "max_completion_tokens", ("api-key", "the-key")),
        ("deepseek", "max_tokens", ("Authorization", "Bearer the-key")),
    ],
)
async def test_request_matches_openai_sdk_types(mock_api, provider, max_tokens_field, header):
    for param_name in ("max_tokens", "max_completion_tokens"):
        await send_request(mock_api.url, provider, temperature=0, stop=["\n"], **{param_name: 9})
        assert matches_sdk_type(mock_api.requests[-1].body, CompletionCreateParamsNonStreaming)
        assert mock_api.requests[-1].body.keys() == {
            "model",
            "messages",
            "temperature",
            "stop",
            max_tokens_field,
        }
    assert mock_api.requests[0].headers[header[0]] == header[1]


async def test_request_matches_anthropic_sdk_types(mock_api):
    mock_api.reply_hook = lambda request: NO
    response = await send_request(mock_api.url, "anthropic", stop="\n")
    (request,) = mock_api.requests
    assert matches_sdk_type(request.body, MessageCreateParamsNonStreaming)
    assert (request.body["system"], request.body["stop_sequences"]) == ("Be brief.", ["\n"])
    assert (request.path, request.headers["x-api-key"]) == ("/v1/messages", "the-key")
    assert (response.text, response.reasoning) == (NO, "Let me see.")


async def test_leading_newlines_and_lone_surrogate_are_tolerated(mock_api):
    body = '\n\n{"choices": [{"message": {"content": "No \\ud83d"}}]}'
    mock_api.fault_hook = lambda request: web.Response(text=body)
    assert (await send_request(mock_api.url)).text == "No ?"


async def test_error_inside_choice_raises(mock_api):
    choice = {"message": {"content": "Ye"}, "finish_reason": "error", "error": {"code": 502}}
    mock_api.fault_hook = lambda request: web.json_response({"choices": [choice]})
    with pytest.raises(BackendError, match="HTTP 502"):
        await send_request(mock_api.url)


async def test_a_redirect_is_not_followed(mock_api):
    mock_api.fault_hook = lambda request: web.Response(
        status=307, headers={"location": f"{mock_api.url}/elsewhere"}
    )
    with pytest.raises(BackendError, match="redirected"):
        await send_request(mock_api.url)
    assert mock_api.request_count == 1


async def test_a_proxy_is_used_unless_bypassed(mock_api, monkeypatch):
    proxy = MockApiServer()
    monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
    for no_proxy in ("", "127.0.0.1"):
        monkeypatch.setenv("no_proxy", no_proxy)
        await send_request(mock_api.url)
        assert (proxy.request_count, mock_api.request_count) == (1, bool(no_proxy))
    proxy.close()


async def test_a_private_certificate_is_trusted_through_ssl_cert_file(tmp_path, monkeypatch):
    certificate, key = make_certificate(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    mock_api = MockApiServer(ssl=context)
    with pytest.raises(BackendError, match="SSL_CERT_FILE") as raised:
        await send_request(mock_api.url)
    assert raised.value.action is ErrorAction.STOP
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert (await send_request(mock_api.url)).text
    mock_api.close()


async def test_connections_have_tcp_keep_alive(mock_api, monkeypatch):
    keep_alive_flags = []
    create_socket = transport._create_socket

    def record_socket(address_info):
        connection = create_socket(address_info)
        keep_alive_flags.append(connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
        return connection

    monkeypatch.setattr(transport, "_create_socket", record_socket)
    await send_request(mock_api.url)
    assert len(keep_alive_flags) == 1 and keep_alive_flags[0]


async def test_a_corrupt_compressed_body_is_retried(mock_api):
    mock_api.fault_hook = lambda request: web.Response(
        body=b"not gzip", headers={"content-encoding": "gzip"}
    )
    with pytest.raises(BackendError) as raised:
        await send_request(mock_api.url)
    assert raised.value.action is ErrorAction.RETRY


async def test_the_workspace_id_is_sent_to_anthropic(mock_api):
    await send_request(
        mock_api.url, "anthropic", environment={"ANTHROPIC_WORKSPACE_ID": "wrkspc_1"}
    )
    await send_request(mock_api.url, "anthropic")
    assert [request.headers.get("anthropic-workspace-id") for request in mock_api.requests] == [
        "wrkspc_1",
        None,
    ]


async def test_openrouter_request_sets_require_parameters(mock_api):
    await send_request(mock_api.url, "openrouter")
    await send_request(mock_api.url, "openrouter", provider={"order": ["a"]})
    await send_request(mock_api.url, "openrouter", provider={"require_parameters": False})
    assert [request.body["provider"] for request in mock_api.requests] == [
        {"require_parameters": True},
        {"require_parameters": True, "order": ["a"]},
        {"require_parameters": False},
    ]


@pytest.mark.parametrize("first_index", [0, 1], ids=["system message", "no system message"])
async def test_deepseek_gets_json_mode_and_the_schema_in_the_system_message(mock_api, first_index):
    schema = {"type": "object", "properties": {"城市": {"type": "string"}}}
    messages = [("system", "Be brief."), ("user", "a")][first_index:]
    await send_request(
        mock_api.url, "deepseek", messages, response_format=build_response_format(schema)
    )
    (request,) = mock_api.requests
    assert request.body["response_format"] == {"type": "json_object"}
    (role, system_text), user_turn = request.turns
    assert role == "system" and "JSON" in system_text and '"城市"' in system_text
    assert system_text.startswith("Be brief.") == (first_index == 0)
    assert user_turn == ("user", "a")


async def test_deepseek_gets_no_json_mode_for_an_array(mock_api):
    await send_request(
        mock_api.url, "deepseek", response_format=build_response_format({"type": "array"})
    )
    assert (
        "response_format" not in mock_api.requests[0].body
        and '"array"' in mock_api.requests[0].prompt
    )
