"""Chat messages. Only this module inspects a message's content; others use its functions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic_core import to_json

type Role = Literal["system", "user", "assistant"]


@dataclass(frozen=True)
class TextPart:
    text: str
    type: Literal["text"] = "text"


@dataclass(frozen=True)
class AttachmentPart:
    """An image or a document, identified by the hash of its bytes."""

    sha256: str
    media_type: str
    type: Literal["attachment"] = "attachment"


@dataclass(frozen=True)
class ToolCallPart:
    call_id: str
    name: str
    arguments: str  # JSON text
    type: Literal["tool_call"] = "tool_call"


@dataclass(frozen=True)
class ToolResultPart:
    call_id: str
    content: str
    type: Literal["tool_result"] = "tool_result"


type Part = TextPart | AttachmentPart | ToolCallPart | ToolResultPart
type Message = tuple[Role, str | tuple[Part, ...]]
type TextMessage = tuple[Role, str]


class UnsupportedPartError(ValueError):
    """A message has a part that is not text, and its receiver accepts only text."""


def require_text(messages: Sequence[Message]) -> list[TextMessage]:
    """Return the messages as text, for sending. Raises UnsupportedPartError for other parts."""
    for role, content in messages:
        for part in () if isinstance(content, str) else content:
            if not isinstance(part, TextPart):
                raise UnsupportedPartError(f"a {role} message has a part of type {part.type}")
    return format_messages(messages)


def format_messages(messages: Sequence[Message]) -> list[TextMessage]:
    """Return the messages as text, for display or measurement. Other parts are described."""
    return [
        (role, content if isinstance(content, str) else "".join(map(_format_part, content)))
        for role, content in messages
    ]


def list_texts(messages: Sequence[Message]) -> list[str]:
    """Return the text of each message, as `format_messages` gives it."""
    return [
        content if isinstance(content, str) else "".join(map(_format_part, content))
        for _, content in messages
    ]


def count_characters(messages: Sequence[Message]) -> int:
    return sum(map(len, list_texts(messages)))


def count_utf8_bytes(messages: Sequence[Message]) -> int:
    return sum([len(text if text.isascii() else text.encode()) for text in list_texts(messages)])


def serialize_for_key(messages: Sequence[Message]) -> Iterator[bytes]:
    """Yield an unambiguous encoding of each message. Cache keys hash it, so it never changes."""
    for role, content in messages:
        if isinstance(content, str):
            yield f"\n{role} {len(content)}\n{content}".encode()
        else:
            parts_json = to_json(content)
            yield f"\n{role} parts {len(parts_json)}\n".encode() + parts_json


def _format_part(part: Part) -> str:
    match part:
        case TextPart():
            return part.text
        case AttachmentPart():
            return f"[attachment: {part.media_type}, {part.sha256[:12]}]"
        case ToolCallPart():
            return f"[tool call: {part.name}({part.arguments})]"
        case ToolResultPart():
            return f"[tool result: {part.content}]"
