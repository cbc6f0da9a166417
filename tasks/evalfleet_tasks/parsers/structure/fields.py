"""Replies that are a JSON object, or that contain `key: value` lines."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from evalfleet_tasks.parsers.structure.cues import ANSWER_WORDS, LABEL_WORDS

type FieldRole = Literal["answer", "secondary", "explanation", "other"]

_SECONDARY_WORDS = (
    r"confiden(?:ce|t)|certainty|probabilit(?:y|ies)|likelihood|secondary|alternat\w+|runner.up"
    r"|second choice|sub.?category|also considered|other (?:options|labels|categories)|置信度"
)
_SECONDARY_KEY = re.compile(rf"\b(?:{_SECONDARY_WORDS}|max\w*|id|input|question|text|scale)\b")
_EXPLANATION_KEY = re.compile(
    r"\b(?:reason\w*|explanation|rationale|justification|analysis|thoughts?|thinking|steps?"
    r"|evidence|notes?|comments?|feedback|summary|work)\b"
)
_ANSWER_KEY = re.compile(
    rf"(?:(?:final|overall|correct|primary|predicted) ?)?(?:{ANSWER_WORDS}|{LABEL_WORDS}|result"
    r"|choice|option)(?: (?:letter|choice))?"
)
_SECONDARY_FIELD = re.compile(
    r"\b(?:\w+ (?=probability|likelihood))?"
    rf"(?:{_SECONDARY_WORDS})(?: \w+){{0,3}}[*_]{{0,2}} ?[:：=][^\n;|)]*"
    r"|\b(?:with )?(?:\*\*)?(?:very )?(?:low|medium|high)(?:\*\*)? (?:confidence|certainty)"
    r"|\bconfidence is (?:\*\*)?\w+",
    re.I,
)
# A fast test for the texts in which `_SECONDARY_FIELD` can match.
_SECONDARY_HINT = re.compile(_SECONDARY_WORDS)
_FIELD_LINE = re.compile(
    r"(?:^|(?<=[.;|,] ))[-*#• ]{0,6}(\w[\w /'-]{0,40}?)[*_\"]{0,3} ?[:：=][*_ ]{0,4}"
    r"(?=([^\n]{1,200}))",
    re.M,
)
_XML_FIELD = re.compile(r"<(\w{1,30})>([^<]{1,200})</\1>")
_OBJECT_START = re.compile(r'(?:\A\[?|\n|```(?:json)?|: ) {0,3}(?=\{\s{0,20}["\'])')
_SINGLE_QUOTED = re.compile(r"'([^'\"\n]*)'|\b(True|False|None)\b")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, strict=False)
_MAX_DEPTH = 3
_MAX_FIELDS = 40
_BOOLEAN = re.compile(
    r"\W{0,4}(?:(?P<true>true|yes|是|✓|✅)|false|no|否|不是|✗|❌)[*_\"']{0,3}(?: ?[^\w\s/]|\s*$)",
    re.I,
)


class Field(NamedTuple):
    key: str  # lowercase, with spaces between words
    value: str

    @property
    def role(self) -> FieldRole:
        if _ANSWER_KEY.fullmatch(self.key):
            return "answer"
        if _SECONDARY_KEY.search(self.key):
            return "secondary"
        return "explanation" if _EXPLANATION_KEY.search(self.key) else "other"


def parse_json_fields(text: str) -> list[Field] | None:
    """Return the scalar fields of the JSON object that starts or ends `text`, if there is one."""
    if "{" not in text or not (text.endswith(("}", "```", "]")) or text.startswith(("{", "```"))):
        return None
    opening = _OBJECT_START.search(text, 0, 300) or _OBJECT_START.search(text, len(text) - 1000)
    if not opening:
        return None
    source = text[opening.end() :]
    if source[1:].lstrip().startswith("'"):
        source = _SINGLE_QUOTED.sub(_convert_python_token, source)
    try:
        value, end = _DECODER.raw_decode(source)
    except ValueError, RecursionError:
        return None
    has_text_after = source[end:].strip("]` \n") != ""
    if has_text_after and (opening.start() > 0 or "{" in source[end:]):
        return None
    return list(_flatten_fields("", value, 0))[:_MAX_FIELDS]


def _convert_python_token(match: re.Match[str]) -> str:
    return _PYTHON_CONSTANTS[match[2]] if match[2] else f'"{match[1]}"'


def _flatten_fields(key: str, value: Any, depth: int) -> Iterator[Field]:
    if isinstance(value, dict):
        if depth < _MAX_DEPTH and Field(key, "").role in ("answer", "other"):
            for child_key, child in value.items():
                yield from _flatten_fields(_normalize_key(child_key), child, depth + 1)
    elif isinstance(value, list):
        if all(isinstance(item, str) for item in value):
            yield Field(key, ", ".join(value))
    else:
        yield Field(key, value if isinstance(value, str) else json.dumps(value))


def find_line_fields(text: str) -> list[Field]:
    """Return the `key: value` and `<key>value</key>` pairs of `text`."""
    pairs = _XML_FIELD.findall(text)
    if ":" in text or "：" in text or "=" in text:
        pairs += _FIELD_LINE.findall(text)
    return [Field(_normalize_key(key), value.strip()) for key, value in pairs[-_MAX_FIELDS:]]


def remove_secondary_fields(text: str) -> str:
    """Remove confidence ratings and second choices, whose values may look like answers."""
    lowercase = text.lower()
    if not any(marker in lowercase for marker in (":", "：", "=", "confidence", "certainty")):
        return text
    if not _SECONDARY_HINT.search(lowercase):
        return text
    return "\n".join(
        _SECONDARY_FIELD.sub("", line) if _SECONDARY_HINT.search(line.lower()) else line
        for line in text.split("\n")
    )


def parse_boolean(value: str) -> bool | None:
    """Return the truth value that `value` opens with as a clause of its own."""
    match = _BOOLEAN.match(value)
    return match["true"] is not None if match else None


def _normalize_key(key: str) -> str:
    return key.replace("_", " ").strip().lower()
