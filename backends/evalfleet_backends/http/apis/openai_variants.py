"""Variants of OpenAI's Chat Completions protocol that need more than a row of PROVIDERS."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from evalfleet_backends.http.apis.openai_chat import OpenAIChatApi
from evalfleet_backends.http.endpoint import Endpoint

_DEEPSEEK_IGNORED_PARAMS = ("temperature", "top_p", "presence_penalty", "frequency_penalty")


class AzureChatApi(OpenAIChatApi):
    """Azure has its own paths and key header."""

    def build_path(self, endpoint: Endpoint, model: str) -> str:
        if endpoint.url.path not in ("", "/openai"):
            return super().build_path(endpoint, model)
        if "api-version=" in endpoint.url.query:
            return f"/openai/deployments/{quote(model, safe='')}/chat/completions"
        return "/openai/v1/chat/completions"

    def build_auth_headers(self, endpoint: Endpoint) -> dict[str, str]:
        return {"api-key": endpoint.api_key} if endpoint.api_key else {}


class DeepSeekChatApi(OpenAIChatApi):
    """DeepSeek ignores the sampling parameters in thinking mode."""

    def explain_ignored_param(self, model: str, params: Mapping[str, Any], name: str) -> str | None:
        if name in _DEEPSEEK_IGNORED_PARAMS and _is_deepseek_thinking(model, params):
            return "it has no effect while thinking, which `thinking: {type: disabled}` turns off"
        return super().explain_ignored_param(model, params, name)


def _is_deepseek_thinking(model: str, params: Mapping[str, Any]) -> bool:
    match params:
        case {"thinking": {"type": thinking_type}}:
            return bool(thinking_type != "disabled")
        case {"reasoning_effort": "none"}:
            return False
    return model != "deepseek-chat"
