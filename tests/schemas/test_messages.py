"""Tests of multi-part message content: serialization, cache keys and conversion to text."""

import pytest

from evalfleet_schemas.cache_key import make_key_function
from evalfleet_schemas.messages import (
    AttachmentPart,
    TextPart,
    ToolCallPart,
    ToolResultPart,
    UnsupportedPartError,
    count_utf8_bytes,
    format_messages,
    require_text,
)
from evalfleet_schemas.requests import Chunk, ModelBinding, Request, Target

BINDING = ModelBinding(target=Target(provider="p", endpoint="e", model="m"))
PARTS = (
    TextPart("Read "),
    AttachmentPart("ab" * 32, "image/png"),
    ToolCallPart("1", "search", "{}"),
    ToolResultPart("1", "none"),
)


def test_parts_round_trip_through_chunk_json():
    request = Request("key", [("system", "你好"), ("user", PARTS)])
    chunk = Chunk(id="1", run_id="run", binding=BINDING, requests=[request])
    assert Chunk.model_validate_json(chunk.model_dump_json()) == chunk


def test_different_parts_have_different_cache_keys():
    contents = [
        "Read ",
        PARTS,
        PARTS[:1],
        PARTS[::-1],
        (AttachmentPart("ab" * 32, "image/png"),),
        (AttachmentPart("ab" * 31 + "ac", "image/png"),),
        format_messages([("user", PARTS)])[0][1],
    ]
    compute_key = make_key_function(BINDING, 1, None)
    assert len({compute_key([("user", content)]) for content in contents}) == len(contents)


def test_require_text_joins_text_parts_and_rejects_others():
    assert require_text([("user", (TextPart("a"), TextPart("b")))]) == [("user", "ab")]
    with pytest.raises(UnsupportedPartError, match="attachment"):
        require_text([("user", PARTS)])


def test_bytes_are_counted_in_utf8():
    assert count_utf8_bytes([("system", "ab"), ("user", (TextPart("你"),))]) == 5
