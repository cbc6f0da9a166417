"""OpenAI's Chat Completions protocol, which most providers and self-hosted servers implement."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evalfleet_backends.http.apis.base import ProviderApi
from evalfleet_backends.http.apis.json_values import MALFORMED_DATA_ERRORS, coerce_string
from evalfleet_backends.http.apis.requests import (
    build_turns,
    get_response_schema,
    insert_cache_breakpoint,
)
from evalfleet_backends.http.apis.responses import (
    ParsedResponse,
    classify_finish_reason,
    join_blocks,
    parse_function_calls,
)
from evalfleet_backends.http.apis.usage import Usage, parse_cost, parse_token_count
from evalfleet_backends.http.endpoint import Endpoint
from evalfleet_schemas.messages import Message, count_utf8_bytes
from evalfleet_schemas.requests import ModelBinding
lazy from evalfleet_backends.http.apis.openai_batch import OpenAIBatchApi

_CACHE_BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}
_MIN_CACHEABLE_BYTES = 1024
_SCHEMA_INSTRUCTION = "Reply with JSON only. It must conform to this JSON Schema:\n"


class OpenAIChatApi(ProviderApi):
    def build_path(self, endpoint: Endpoint, model: str) -> str:
        return f"{endpoint.url.path}/chat/completions"

    def convert_params(self, params: dict[str, Any]) -> dict[str, Any]:
        if not self.provider.supports_json_schema and (schema := get_response_schema(params)):
            if schema.get("type", "object") == "object":
                params["response_format"] = {"type": "json_object"}
            else:  # JSON mode would force an object
                del params["response_format"]
        if self.provider.is_router:
            # Otherwise the request may go to an upstream provider that ignores some parameters.
            routing = params.get("provider") or {}
            if isinstance(routing, dict):
                params["provider"] = {"require_parameters": True} | routing
        return params

    def build_request(
        self,
        binding: ModelBinding,
        shared_fields: dict[str, Any],
        messages: Sequence[Message],
        prefix_length: int,
    ) -> dict[str, Any]:
        turns = build_turns(messages)
        fields: dict[str, Any] = shared_fields | {"messages": turns}
        if not self.provider.supports_json_schema and (
            schema := get_response_schema(binding.params)
        ):
            instruction = _SCHEMA_INSTRUCTION + json.dumps(schema, ensure_ascii=False)
            if turns[0]["role"] == "system":
                turns[0]["content"] += f"\n\n{instruction}"
            else:
                turns.insert(0, {"role": "system", "content": instruction})
        if prefix_length:
            insert_cache_breakpoint(turns, prefix_length, _CACHE_BREAKPOINT)
        # In its implicit mode, the API would charge for caching the whole of each long prompt.
        if binding.use_cache_breakpoints and count_utf8_bytes(messages) > _MIN_CACHEABLE_BYTES:
            fields["prompt_cache_options"] = {"mode": "explicit"}
        return fields

    def parse_response(self, body: Mapping[str, Any]) -> ParsedResponse:
        choice = body["choices"][0]
        if choice.get("error"):
            raise ValueError("the choice is an error")
        message = choice.get("message") or {}
        text, finish_reason = message.get("content"), choice.get("finish_reason")
        if not message and classify_finish_reason(str(finish_reason)) == "stop":
            raise ValueError("the choice has no message")
        if refusal := coerce_string(message.get("refusal")):
            text, finish_reason = refusal, "refusal"
        elif isinstance(text, list):
            text = join_blocks(text, "text")
        elif not (text is None or isinstance(text, str)):
            raise TypeError("message.content is not text")
        logprobs = choice.get("logprobs")
        return ParsedResponse(
            text=text,
            finish_reason=finish_reason,
            usage=parse_usage(body.get("usage"), self.provider.is_router),
            tool_calls=parse_function_calls(message),
            reasoning=message.get("reasoning") or message.get("reasoning_content"),
            model=body.get("model"),
            logprobs=logprobs.get("content") if isinstance(logprobs, dict) else None,
            fingerprint=body.get("system_fingerprint"),
            service_tier=body.get("service_tier"),
        )

    def needs_cache_breakpoints(self, are_cache_writes_billed: Callable[[], bool]) -> bool:
        return self.provider.supports_cache_breakpoints and are_cache_writes_billed()

    def create_batch_api(self, endpoint: Endpoint) -> OpenAIBatchApi:
        base_url = endpoint.build_url(
            self.build_path(endpoint, "").removesuffix("/chat/completions")
        )
        return OpenAIBatchApi(endpoint, base_url, self.build_headers(endpoint))


def parse_usage(usage: Any, reports_cost: bool) -> Usage | None:
    try:
        input_tokens = parse_token_count(usage["prompt_tokens"])
        output_tokens = parse_token_count(usage.get("completion_tokens"))
        total_tokens = parse_token_count(usage.get("total_tokens"))
        details = usage.get("prompt_tokens_details") or {}
        cached_tokens = details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens")
        return Usage(
            input_tokens=input_tokens,
            # Gemini includes thinking tokens only in the total.
            output_tokens=max(output_tokens, total_tokens - input_tokens),
            cached_tokens=parse_token_count(cached_tokens),
            cache_write_tokens=parse_token_count(details.get("cache_write_tokens")),
            reported_cost=_parse_router_cost(usage) if reports_cost else None,
        )
    except MALFORMED_DATA_ERRORS:
        return None


def _parse_router_cost(usage: Mapping[str, Any]) -> float | None:
    cost = parse_cost(usage.get("cost"))
    if cost is None or not usage.get("is_byok"):
        return cost
    # With the user's own upstream key, `cost` is only the router's fee.
    upstream_cost = parse_cost((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    return None if upstream_cost is None else cost + upstream_cost
