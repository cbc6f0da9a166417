"""Anthropic's Messages protocol."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evalfleet_backends.http.apis.anthropic_schema import adapt_schema
from evalfleet_backends.http.apis.base import ProviderApi
from evalfleet_backends.http.apis.json_values import MALFORMED_DATA_ERRORS
from evalfleet_backends.http.apis.requests import (
    build_turns,
    get_response_schema,
    insert_cache_breakpoint,
    pop_stop_sequences,
)
from evalfleet_backends.http.apis.responses import ParsedResponse, build_tool_call, join_blocks
from evalfleet_backends.http.apis.usage import Usage, parse_token_count
from evalfleet_backends.http.endpoint import Endpoint
from evalfleet_schemas.errors import InputError
from evalfleet_schemas.messages import Message
from evalfleet_schemas.price import Price
from evalfleet_schemas.requests import ModelBinding
lazy from evalfleet_backends.http.apis.anthropic_batch import AnthropicBatchApi

API_VERSION = "2023-06-01"  # the later one rejects `temperature` for every model
DEFAULT_MAX_TOKENS = 8192  # the API requires a limit; this one allows for thinking tokens
_CACHE_BREAKPOINT = {"cache_control": {"type": "ephemeral"}}


class AnthropicMessagesApi(ProviderApi):
    def build_path(self, endpoint: Endpoint, model: str) -> str:
        return f"{endpoint.url.path.removesuffix('/v1')}/v1/messages"

    def build_auth_headers(self, endpoint: Endpoint) -> dict[str, str]:
        headers = {"anthropic-version": API_VERSION}
        if endpoint.api_key:
            headers["x-api-key"] = endpoint.api_key
        if endpoint.workspace_id:
            headers["anthropic-workspace-id"] = endpoint.workspace_id
        return headers

    def convert_params(self, params: dict[str, Any]) -> dict[str, Any]:
        params.setdefault("max_tokens", DEFAULT_MAX_TOKENS)
        if (stop_sequences := pop_stop_sequences(params)) is not None:
            params["stop_sequences"] = stop_sequences
        if schema := get_response_schema(params):
            output_config = params.get("output_config") or {}
            if not isinstance(output_config, dict):
                raise InputError(f"params.output_config must be a mapping, not {output_config!r}")
            output_format = {"type": "json_schema", "schema": adapt_schema(schema)}
            params["output_config"] = output_config | {"format": output_format}
        params.pop("response_format", None)
        return params

    def build_request(
        self,
        binding: ModelBinding,
        shared_fields: dict[str, Any],
        messages: Sequence[Message],
        prefix_length: int,
    ) -> dict[str, Any]:
        turns = build_turns(messages)
        if prefix_length:
            insert_cache_breakpoint(turns, prefix_length, _CACHE_BREAKPOINT)
        if turns[0]["role"] == "system":
            return shared_fields | {"system": turns[0]["content"], "messages": turns[1:]}
        return shared_fields | {"messages": turns}

    def parse_response(self, body: Mapping[str, Any]) -> ParsedResponse:
        blocks, usage = body["content"] or [], body.get("usage")
        return ParsedResponse(
            text=join_blocks(blocks, "text") if blocks else None,
            finish_reason=body.get("stop_reason"),
            usage=_parse_usage(usage),
            tool_calls=[
                build_tool_call(block["name"], block.get("input"))
                for block in blocks
                if block["type"] == "tool_use"
            ],
            reasoning=join_blocks(blocks, "thinking"),
            model=body.get("model"),
            service_tier=usage.get("service_tier") if isinstance(usage, dict) else None,
        )

    def needs_cache_breakpoints(self, are_cache_writes_billed: Callable[[], bool]) -> bool:
        return True  # without a breakpoint, nothing is cached

    def complete_price(self, price: Price) -> Price:
        """Apply the cache rates that all Claude models have, relative to the input rate."""
        default_rates = {
            "cached": price.input / 10,
            "cache_write": price.input * 1.25,
            "cache_write_1h": price.input * 2,
        }
        return Price.model_validate(default_rates | price.model_dump(exclude_none=True))

    def create_batch_api(self, endpoint: Endpoint) -> AnthropicBatchApi:
        base_url = endpoint.build_url(self.build_path(endpoint, "").removesuffix("/messages"))
        return AnthropicBatchApi(endpoint, base_url, self.build_headers(endpoint))


def _parse_usage(usage: Any) -> Usage | None:
    try:
        read_tokens = parse_token_count(usage.get("cache_read_input_tokens"))
        write_tokens = parse_token_count(usage.get("cache_creation_input_tokens"))
        writes_by_lifetime = usage.get("cache_creation") or {}
        return Usage(
            parse_token_count(usage["input_tokens"]) + read_tokens + write_tokens,
            parse_token_count(usage.get("output_tokens")),
            read_tokens,
            write_tokens,
            parse_token_count(writes_by_lifetime.get("ephemeral_1h_input_tokens")),
        )
    except MALFORMED_DATA_ERRORS:
        return None
