"""The JSON value in a reply."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.parsers.evidence import UNUSABLE, Candidate, Strength, select_answer

_FENCE_OPENING = re.compile(r"```(?:json)?\s*+(?=[\[{])")
_OBJECT_START = re.compile(r'\{\s*+["}]')
_ARRAY_START = re.compile(r'\[\s*+[\[{"\d\]-]')
_PROSE_BRACKETS = re.compile(r"\[[\d\s,.:;–-]{1,40}[\])]")  # a citation, a range or an interval
_DECODER = json.JSONDecoder()


def parse_json(reply: ParserInput) -> str | None:
    """Return the last fenced value, or else the last object, or else the last array, as JSON."""
    return select_answer(_find_candidates(reply.text)).answer


def as_json(value: Any) -> str:
    """Serialize `value`, replacing the lone surrogates that UTF-8 cannot encode."""
    return json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()


def _find_candidates(text: str) -> Iterator[list[Candidate]]:
    fences = list(_FENCE_OPENING.finditer(text))
    if fences:
        try:
            value, end = _DECODER.raw_decode(text, fences[-1].end())
        except ValueError, RecursionError:
            if "\n" in fences[-1][0]:  # otherwise the backticks may be inside a string
                yield [Candidate(UNUSABLE, Strength.FINAL_STATEMENT)]
        else:
            if text[end:].lstrip().startswith("```"):
                yield [Candidate({as_json(value)}, Strength.FINAL_STATEMENT)]

    last_values: dict[Strength, Any] = {}
    end = 0
    starts = sorted(m.start() for p in (_OBJECT_START, _ARRAY_START) for m in p.finditer(text))
    for start in starts:
        if start < end:
            continue
        brackets = _PROSE_BRACKETS.match(text, start)
        if brackets:
            with suppress(ValueError):
                last_values[Strength.MENTION] = json.loads(brackets[0])
            continue
        try:
            value, end = _DECODER.raw_decode(text, start)
        except ValueError, RecursionError:
            # Neither a value nested in a malformed one nor an earlier draft is the answer.
            yield [Candidate(UNUSABLE, Strength.STATEMENT)]
            return
        last_values[_get_strength(value)] = value
    yield [Candidate({as_json(value)}, strength) for strength, value in last_values.items()]


def _get_strength(value: Any) -> Strength:
    if not value:
        return Strength.ASSERTION if isinstance(value, dict) else Strength.MENTION
    return Strength.STATEMENT if isinstance(value, dict) else Strength.CONCLUSION
