"""Ollama's native chat protocol. Unlike its /v1 API, it can disable prompt truncation."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode
from evalfleet_backends.http.apis.base import ProviderApi
from evalfleet_backends.http.apis.json_values import MALFORMED_DATA_ERRORS, parse_json
from evalfleet_backends.http.apis.requests import (
    build_turns,
    get_response_schema,
    pop_stop_sequences,
)
from evalfleet_backends.http.apis.responses import ParsedResponse, parse_function_calls
from evalfleet_backends.http.apis.usage import Usage, parse_token_count
from evalfleet_backends.http.endpoint import Endpoint
from evalfleet_schemas.errors import InputError
from evalfleet_schemas.messages import Message
from evalfleet_schemas.requests import ModelBinding

_MIN_VERSION = (0, 12, 6)  # earlier ones ignore `truncate` and `shift`
_DEVELOPMENT_VERSION = (0, 0, 0)
_TOP_LEVEL_PARAMS = ("format", "think", "tools", "logprobs", "top_logprobs", "keep_alive")
# Ollama's /v1 API applies these instead of the Modelfile's, and its responses share cache keys.
_DEFAULT_OPTIONS = {"temperature": 1.0, "top_p": 1.0}
_IGNORED_PARAMS = (
    "logit_bias",
    "parallel_tool_calls",
    "repetition_penalty",
    "tool_choice",
    "verbosity",
)
_MISSING_API_STATUSES = (404, 405, 501)


class OllamaChatApi(ProviderApi):
    def build_path(self, endpoint: Endpoint, model: str) -> str:
        return f"{_get_root_path(endpoint)}/api/chat"

    def build_version_path(self, endpoint: Endpoint) -> str:
        return f"{_get_root_path(endpoint)}/api/version"

    def build_model_list_path(self, endpoint: Endpoint) -> str:
        return f"{_get_root_path(endpoint)}/api/tags"  # /v1/models has no digest of the weights

    def convert_params(self, params: dict[str, Any]) -> dict[str, Any]:
        # `truncate` drops earlier turns and cuts the prompt; `shift` evicts it during generation.
        fields: dict[str, Any] = {"stream": False, "truncate": False, "shift": False}
        if schema := get_response_schema(params):
            fields["format"] = schema
        if params.pop("response_format", None) == {"type": "json_object"}:
            fields["format"] = "json"

        effort = params.pop("reasoning_effort", None)
        if isinstance(reasoning := params.pop("reasoning", None), dict):
            effort = reasoning.get("effort", effort)
        if effort:
            fields["think"] = False if effort == "none" else effort
        for name in _TOP_LEVEL_PARAMS:
            if name in params:
                fields[name] = params.pop(name)

        if "max_tokens" in params:
            params["num_predict"] = params.pop("max_tokens")
        if stop_sequences := pop_stop_sequences(params):
            params["stop"] = stop_sequences
        native_options = params.pop("options", None) or {}
        if not isinstance(native_options, dict):
            raise InputError(f"params.options must be a mapping, not {native_options!r}")
        return fields | {"options": _DEFAULT_OPTIONS | native_options | params}

    def build_request(
        self,
        binding: ModelBinding,
        shared_fields: dict[str, Any],
        messages: Sequence[Message],
        prefix_length: int,
    ) -> dict[str, Any]:
        return shared_fields | {"messages": build_turns(messages)}

    def explain_ignored_param(self, model: str, params: Mapping[str, Any], name: str) -> str | None:
        if name in _IGNORED_PARAMS:
            return "Ollama has no such option"
        return super().explain_ignored_param(model, params, name)

    def parse_response(self, body: Mapping[str, Any]) -> ParsedResponse:
        if "choices" in body:
            raise _build_missing_api_error()
        message = body["message"]
        text = message.get("content")
        if not (text is None or isinstance(text, str)):
            raise TypeError("message.content is not text")
        return ParsedResponse(
            text=text,
            finish_reason="incomplete" if body.get("done") is False else body.get("done_reason"),
            usage=_parse_usage(body),
            tool_calls=parse_function_calls(message),
            reasoning=message.get("thinking"),
            model=body.get("model"),
            logprobs=body.get("logprobs"),
        )

    def check_version(self, content: bytes) -> None:
        """Raise BackendError if this version of Ollama cannot disable truncation."""
        try:
            version = tuple(map(int, re.findall(r"\d+", parse_json(content)["version"])[:3]))
        except MALFORMED_DATA_ERRORS:
            return
        if _DEVELOPMENT_VERSION < version < _MIN_VERSION:
            actual, required = (".".join(map(str, parts)) for parts in (version, _MIN_VERSION))
            detail = f"Ollama {actual} truncates prompts silently; upgrade to {required} or later"
            raise BackendError(ErrorAction.STOP, ErrorCode.UNSUPPORTED_SERVER, detail)

    def refine_error(self, error: BackendError, content: bytes) -> BackendError:
        """Add Ollama-specific advice to the `error` that a response with this body caused."""
        if error.code is ErrorCode.PROMPT_TOO_LONG:
            error.detail += " (raise `num_ctx` in the model's params, or OLLAMA_CONTEXT_LENGTH)"
        elif error.status in _MISSING_API_STATUSES and not re.search(rb"(?i)\bmodel\b", content):
            return _build_missing_api_error()
        return error


def _get_root_path(endpoint: Endpoint) -> str:
    return re.sub(r"/(v1|api|api/chat)$", "", endpoint.url.path)


def _parse_usage(body: Mapping[str, Any]) -> Usage | None:
    try:
        input_tokens = parse_token_count(body["prompt_eval_count"])
        return Usage(input_tokens, parse_token_count(body.get("eval_count")))
    except MALFORMED_DATA_ERRORS:
        return None


def _build_missing_api_error() -> BackendError:
    # Falling back to /v1 would score truncated prompts.
    return BackendError(
        ErrorAction.STOP,
        ErrorCode.UNSUPPORTED_SERVER,
        "OLLAMA_BASE_URL does not serve Ollama's /api/chat, which is needed to detect truncated "
        "prompts. Let the proxy forward /api/; or, if the server is not Ollama, use another "
        "provider name with the same URL, which keeps the stored answers",
    )
