"""Matches user-supplied regular expressions, written in `re` syntax, under a timeout."""

import re
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any

lazy import regex  # type: ignore[import-untyped]

from evalfleet_schemas.errors import InputError

TIMEOUT_SECONDS = 2.0

_ESCAPE = r"\\N\{[^}]*\}|\\."
_TOKEN = re.compile(
    rf"""{_ESCAPE}
    | \(\?\#[^)]*\)
    | (?P<character_class>\[\^?+\]?+(?:\\.|[^\]\\])*+\])
    | (?P<literal_brace>\{{(?!(?:\d+|\d*,\d*)\}}))""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)


def find_first_match(pattern: str, text: str) -> re.Match[str] | None:
    """Return the leftmost match. Raises InputError after TIMEOUT_SECONDS."""
    return _select_match(pattern, text, lambda matches: next(matches, None))


def find_last_match(pattern: str, text: str) -> re.Match[str] | None:
    """Return the last non-overlapping match. Raises InputError after TIMEOUT_SECONDS."""
    return _select_match(pattern, text, _get_last)


def _get_last(matches: Any) -> Any:
    last = deque(matches, maxlen=1)
    return last[0] if last else None


def _select_match(pattern: str, text: str, select: Callable[[Any], Any]) -> re.Match[str] | None:
    try:
        match: re.Match[str] | None = select(
            compile_pattern(pattern).finditer(text, timeout=TIMEOUT_SECONDS)
        )
    except TimeoutError, MemoryError:
        raise InputError(
            f"the regular expression `{pattern}` exceeded the time limit of {TIMEOUT_SECONDS:g} s "
            f"on a text of {len(text):,} characters; remove nested repetition such as (a+)+"
        ) from None
    return match


@lru_cache(maxsize=256)
def compile_pattern(pattern: str) -> Any:
    """Compile `pattern` with the `regex` library, which unlike `re` supports a timeout."""
    try:
        return regex.compile(_TOKEN.sub(_escape_extensions, pattern), regex.VERSION0)
    except regex.error as error:
        raise InputError(f"`{pattern}` is not a regular expression: {error}") from None


def _escape_extensions(token: re.Match[str]) -> str:
    """Escape literals that `regex` would read as fuzzy matching or as a POSIX class."""
    if token["literal_brace"]:
        return r"\{"
    if token["character_class"]:
        return "[" + re.sub(r"(\\.)|\[", lambda part: part[1] or r"\[", token[0][1:])
    return token[0]
