"""Finds a continuation among the tokens that a server echoes, without the model's tokenizer.

The tokens need not concatenate to the prompt. Servers add a beginning-of-sequence token, drop or
replace spaces, and write the bytes of a split character in several ways. Their `text_offset` has
the same defects. The texts are therefore compared without the characters that may be affected.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

_WHITESPACE = re.compile(r"\s+")
_WHITESPACE_OR_NON_ASCII = re.compile(r"[^!-~]+")
_NON_ASCII = re.compile(r"[^\x00-\x7f]+")
_ESCAPED_BYTE = re.compile(r"\\x([0-9a-f]{2})|^<0x([0-9A-F]{2})>$")


def find_continuation(
    tokens: Sequence[str], context: str, continuation: str, prompt_token_count: int | None
) -> slice | None:
    """Return the continuation's tokens; None if they are ambiguous, or the prompt is incomplete.

    `context` does not end in whitespace, and `continuation` starts but does not end with it.
    If `prompt_token_count` is None, the last token may or may not be a generated one.
    """
    tokens = list(map(_unescape_bytes, tokens))
    ignored_patterns = [_WHITESPACE]
    # A pattern applies only if it keeps a character next to each of the two boundaries.
    if prompt_token_count or continuation[-1].isascii():
        if context[-1].isascii():
            ignored_patterns.append(_WHITESPACE_OR_NON_ASCII)
        elif continuation[0].isascii():
            ignored_patterns.append(_NON_ASCII)
    ends = [prompt_token_count] if prompt_token_count else [len(tokens) - 1, len(tokens)]
    for ignored in ignored_patterns:
        for end in ends:
            start = _find_start(tokens[:end], context, continuation, ignored)
            if start is not None and 0 < start < end:
                return slice(start, end)
    return None


def _find_start(
    tokens: Sequence[str], context: str, continuation: str, ignored: re.Pattern[str]
) -> int | None:
    """Return the index of the continuation's first token, comparing texts without `ignored`."""
    token_texts = [ignored.sub("", token) for token in tokens]
    echoed_text = "".join(token_texts)
    continuation_text = ignored.sub("", continuation)
    if not echoed_text.endswith(ignored.sub("", context.lstrip()) + continuation_text):
        return None
    boundary = len(echoed_text) - len(continuation_text)
    offsets = list(accumulate(map(len, token_texts), initial=0))
    # Tokens that have become empty belong to the side whose adjacent character is ignored.
    if ignored.match(context[-1]):
        index = bisect_right(offsets, boundary) - 1
    else:
        index = bisect_left(offsets, boundary)
    return index if offsets[index] == boundary else None


def _unescape_bytes(token: str) -> str:
    """Replace each byte of a token such as `bytes:\\xe2\\x80` or `<0x0A>` with one character."""
    if not token.startswith(("bytes:", "<0x")):
        return token
    return _ESCAPED_BYTE.sub(
        lambda match: bytes.fromhex(match[1] or match[2]).decode(errors="replace"),
        token.removeprefix("bytes:"),
    )
