"""Builders for the parts of a request body that several protocols share."""

from collections.abc import Mapping, Sequence
from typing import Any

from evalfleet_schemas.messages import Message, require_text


def build_turns(messages: Sequence[Message]) -> list[dict[str, Any]]:
    return [{"role": role, "content": text} for role, text in require_text(messages)]


def insert_cache_breakpoint(
    turns: list[dict[str, Any]], prefix_length: int, breakpoint_fields: dict[str, Any]
) -> None:
    """Split the turn in which the prefix ends into two blocks, and mark the first as cached."""
    for turn in turns:
        text = turn["content"]
        if prefix_length <= len(text):
            prefix, suffix = text[:prefix_length], text[prefix_length:]
            if prefix.strip() and (suffix.strip() or not suffix):  # the APIs reject blank blocks
                blocks = [{"type": "text", "text": block} for block in (prefix, suffix) if block]
                turn["content"] = [blocks[0] | breakpoint_fields, *blocks[1:]]
            return
        prefix_length -= len(text)


def build_response_format(schema: dict[str, Any]) -> dict[str, Any]:
    """Return an OpenAI-style `response_format` for `schema`. It is part of cache keys."""
    json_schema = {"name": "answer", "schema": schema, "strict": _is_closed_schema(schema)}
    return {"type": "json_schema", "json_schema": json_schema}


def _is_closed_schema(node: Any) -> bool:
    """Return whether each object requires all its properties and allows no others (strict mode)."""
    if isinstance(node, list):
        return all(map(_is_closed_schema, node))
    if not isinstance(node, dict):
        return True
    if node.get("type") == "object":
        requires_all = set(node.get("required", ())) == set(node.get("properties", ()))
        if not requires_all or node.get("additionalProperties") is not False:
            return False
    return all(map(_is_closed_schema, node.values()))


def get_response_schema(params: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the JSON Schema in an OpenAI-style `response_format`, if there is one."""
    match params.get("response_format"):
        case {"json_schema": {"schema": dict(schema)}} if schema:
            return schema
    return None


def pop_stop_sequences(params: dict[str, Any]) -> Any:
    """Remove `stop`, and return its value with a single string wrapped in a list."""
    stop = params.pop("stop", None)
    return [stop] if isinstance(stop, str) else stop
