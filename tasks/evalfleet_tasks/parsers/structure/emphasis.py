"""Text that a reply sets in bold."""

import re
from collections.abc import Iterator, Sequence

_BOLD = re.compile(r"\*\*([^*\n]{1,200})\*\*")
_NEGATED_ENDING = re.compile(r"(?:not|n't|than|unlike|if) (?:an? |the |be )?$", re.I)
_NEGATED_CONTINUATION = re.compile(r" (?:\w+n't|cannot|\w+ (?:not|wrong|incorrect|unlikely))\b")


def find_bold_spans(sentences: Sequence[str]) -> Iterator[str]:
    """Yield the bold spans of `sentences` that are neither headings nor negated."""
    for sentence in sentences:
        for bold in _BOLD.finditer(sentence):
            before, after = sentence[: bold.start()], sentence[bold.end() :]
            is_key = bold[1].rstrip().endswith((":", "：")) or after.startswith((":", "："))
            is_title = before.startswith("#") or (bold[0] == sentence and len(sentences) > 1)
            is_negated = _NEGATED_ENDING.search(before[-12:]) or _NEGATED_CONTINUATION.match(after)
            if not (is_key or is_title or is_negated):
                yield bold[1]
