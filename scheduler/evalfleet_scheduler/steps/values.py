"""Wrappers that make step outputs print and test in templates as users expect."""

import json
from typing import Any

from evalfleet_scheduler.datasets.table import to_text

_FALSE_TEXTS = ("", "false", "no", "none", "0", "0.0", "[]", "{}")


class _FalseString(str):
    """The rendered text of a false expression, which must stay false in a later condition."""

    def __bool__(self) -> bool:
        return False


class _JsonObject(dict[str, Any]):
    __str__ = to_text


class _JsonArray(list[Any]):
    __str__ = to_text


def wrap_text_output(rendered: str) -> str:
    """Strip a rendered template, and make it falsy if it is the text `False`."""
    text = rendered.strip()
    return _FalseString(text) if text == "False" else text


def wrap_json_output(json_text: str) -> Any:
    """Parse JSON into containers that print as JSON, not as Python literals."""
    value = json.loads(json_text, object_hook=_JsonObject)
    return _JsonArray(value) if isinstance(value, list) else value


def is_truthy(rendered_condition: str) -> bool:
    return rendered_condition.casefold() not in _FALSE_TEXTS
