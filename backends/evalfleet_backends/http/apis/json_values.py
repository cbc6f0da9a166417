"""Parses JSON from a server, tolerating invalid Unicode and unexpected types."""

import json
import math
from typing import Any

from pydantic_core import from_json

# What navigating parsed JSON of an unexpected shape raises.
MALFORMED_DATA_ERRORS = (LookupError, TypeError, AttributeError, ValueError, RecursionError)
_MAX_INTEGER_DIGITS = 100


def parse_json(content: bytes | str) -> Any:
    """Parse JSON, replacing invalid Unicode: a response cut inside a character is still billed."""
    try:
        return from_json(content)
    except ValueError:
        text = content.decode(errors="replace") if isinstance(content, bytes) else content
        value = json.loads(text, parse_int=_parse_integer)
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def _parse_integer(digits: str) -> float:
    return int(digits) if len(digits) <= _MAX_INTEGER_DIGITS else math.inf


def coerce_string(value: object) -> str:
    """Return `value` if it is a string, and otherwise the empty string."""
    return value if isinstance(value, str) else ""
