"""Validates a parsed response of any protocol, and converts it to the stored Response."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import Field, TypeAdapter, ValidationError

from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode
from evalfleet_backends.http.apis.json_values import coerce_string
from evalfleet_backends.http.apis.usage import UNKNOWN_USAGE, Usage, validate_usage
from evalfleet_schemas.requests import ModelBinding, Response, ToolCall

type FinishKind = Literal["stop", "length", "refusal", "interrupted", "unknown"]

# Matched in order, against the finish reason in lower case and without punctuation.
_FINISH_PATTERNS: dict[FinishKind, str] = {
    "refusal": r"^(contentfilter|contentpolicy|refus|safety|imagesafety|recitation|prohibited"
    r"|blocked|blocklist|spii|sensitive|guardrail|moderation|errortoxic)",
    "length": r"length|max(output|new|completion)?tokens|tokenlimit|contextwindow",
    "interrupted": r"error|abort|fail|cancel|interrupt|incomplete|timeout|timedout|timelimit"
    r"|deadline|insufficient|overload|unavailable|disconnect|preempt|malformed|^pause",
    "stop": r"^(stop|eos|eot|end|complete|finished)",
}
_STANDARD_TIERS = frozenset({"default", "standard", "standard_only", "on_demand"})
_UNSPECIFIED_TIERS = frozenset({"", "auto", "batch"})


@dataclass(slots=True)
class ParsedResponse:
    """A chat response in no provider's format. Fields of type `object` are not yet validated."""

    text: str | None  # None if the response has no text field at all
    finish_reason: object
    usage: Usage | None  # None if it is missing or malformed
    tool_calls: list[ToolCall]
    reasoning: object = None
    model: object = None
    logprobs: object = None
    fingerprint: object = None
    service_tier: object = None


class _TopLogprob(TypedDict):
    token: str
    logprob: float | None
    bytes: NotRequired[list[Annotated[int, Field(ge=0, le=255)]] | None]


class _TokenLogprob(_TopLogprob):
    top_logprobs: NotRequired[list[_TopLogprob] | None]


def build_response(parsed: ParsedResponse, binding: ModelBinding, request_size: int) -> Response:
    """Validate `parsed`. Raise a retryable BackendError unless the generation finished."""
    finish_reason = coerce_string(parsed.finish_reason)[:100]
    finish = classify_finish_reason(finish_reason)
    text = parsed.text or ""
    has_output = bool(parsed.tool_calls or text.strip())
    usage = UNKNOWN_USAGE
    if parsed.usage is not None:
        # The text of a refusal may come from a filter, and so have no output tokens.
        usage = validate_usage(
            parsed.usage, binding, request_size, has_output and finish != "refusal"
        )
    response = Response(
        text=text,
        reasoning=coerce_string(parsed.reasoning),
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        cache_write_1h_tokens=usage.cache_write_1h_tokens,
        reported_cost=usage.reported_cost,
        service_tier=_normalize_service_tier(parsed.service_tier, binding),
        tool_calls=parsed.tool_calls,
        logprobs=_validate_logprobs(parsed.logprobs),
        model=coerce_string(parsed.model),
        fingerprint=coerce_string(parsed.fingerprint),
    )
    if finish == "length" or finish == "refusal":
        response.finish = finish
        return response
    if has_output and finish != "interrupted":
        if not text:
            response.is_empty = True
        return response

    detail = f"finish reason {finish_reason or None!r}"
    reports_zero_usage = parsed.usage is not None and not any(parsed.usage)
    if reports_zero_usage and not has_output:
        raise BackendError(ErrorAction.RETRY, ErrorCode.EMPTY_RESPONSE, detail)
    if finish == "stop" and (parsed.text is not None or usage.input_tokens):
        response.is_empty = not text
        return response
    raise BackendError(
        ErrorAction.RETRY, ErrorCode.RESPONSE_INCOMPLETE, detail, partial_response=response
    )


@lru_cache(maxsize=64)
def classify_finish_reason(finish_reason: str) -> FinishKind:
    letters = re.sub(r"[^a-z]", "", finish_reason.lower())
    for kind, pattern in _FINISH_PATTERNS.items():
        if re.search(pattern, letters):
            return kind
    return "unknown"


def _normalize_service_tier(reported_tier: object, binding: ModelBinding) -> str:
    """Return "" for the standard tier, or "default" if it was served instead of another one."""
    if not isinstance(reported_tier, str):
        return ""
    tier = reported_tier.lower()
    if tier in _UNSPECIFIED_TIERS:
        return ""
    if tier not in _STANDARD_TIERS:
        return tier
    requested_tier = coerce_string(binding.params.get("service_tier")).lower()
    if requested_tier in _UNSPECIFIED_TIERS or requested_tier in _STANDARD_TIERS:
        return ""
    return "default"


@cache
def _get_logprobs_adapter() -> TypeAdapter[list[_TokenLogprob]]:
    return TypeAdapter(list[_TokenLogprob])


def _validate_logprobs(logprobs: object) -> Any:
    if logprobs is None:
        return None
    try:
        return _get_logprobs_adapter().validate_python(logprobs)
    except ValidationError:
        return None


def join_blocks(blocks: Iterable[Mapping[str, Any]], block_type: str) -> str:
    """Concatenate the content blocks of one type, whose text is in a field of the same name."""
    return "".join([block[block_type] for block in blocks if block["type"] == block_type])


def build_tool_call(name: Any, arguments: Any) -> ToolCall:
    """`arguments` is JSON text, or its parsed value."""
    if arguments is None:
        arguments = "{}"
    elif not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return ToolCall(name=name, arguments=arguments)


def parse_function_calls(message: Mapping[str, Any]) -> list[ToolCall]:
    """Return the tool calls of an OpenAI-style message."""
    tool_calls = []
    for tool_call in message.get("tool_calls") or ():
        if custom := tool_call.get("custom"):
            tool_calls.append(build_tool_call(custom["name"], custom.get("input")))
        else:
            function = tool_call["function"]
            tool_calls.append(build_tool_call(function["name"], function.get("arguments")))
    if not tool_calls and (function := message.get("function_call")):
        tool_calls.append(build_tool_call(function["name"], function.get("arguments")))
    return tool_calls
