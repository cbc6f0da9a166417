"""The set of labels or options in a JSON reply."""

import re
from collections.abc import Iterator
from typing import Any

from evalfleet_tasks.parsers.sets.lists import (
    ListLine,
    Members,
    Vocabulary,
    find_members,
    merge_lines,
    parse_line,
    parse_verdict,
    remove_markup,
)
from evalfleet_tasks.parsers.structure.fields import Field

# Keys whose lists are not the answer, such as `rejected_labels` and `candidates`.
SECONDARY_KEY = re.compile(
    r"\b(?:not?|non|other|reject\w*|exclu\w+|absent|negative|incorrect|wrong|irrelevant|inapplicable"
    r"|possible|potential|candidates?|available|allowed|valid|all|consider\w*|uncertain|maybe|unused"
    r"|eliminated|ruled|false|missing|initial|draft|example|given|keywords?)\b",
    re.I,
)
_NAME_KEYS = ("label", "name", "tag", "category", "option", "letter")
_MAX_DEPTH = 3


def parse_json_members(value: Any, vocabulary: Vocabulary, depth: int = 0) -> Members | None:
    """Return the members of a list, of an object of flags, or of an object's answer field."""
    if isinstance(value, dict):
        return _parse_object(value, vocabulary, depth) if depth < _MAX_DEPTH else None
    if value == []:
        return frozenset()
    elements = value if isinstance(value, list) else [value]
    lines = [_parse_element(element, vocabulary) for element in elements]
    return None if None in lines else merge_lines(filter(None, lines), vocabulary)


def _parse_object(value: dict[str, Any], vocabulary: Vocabulary, depth: int) -> Members | None:
    flags = {key: _parse_flag(key, child, vocabulary) for key, child in value.items()}
    if any(flags.values()):
        fields = {key: value[key] for key in value if not flags[key]}
        if any(_is_answer_key(key) for key in fields):
            return None  # an unknown label, a score in place of a flag, or a second answer
        return merge_lines(filter(None, flags.values()), vocabulary)
    answers = set(_find_field_answers(value, vocabulary, depth))
    return answers.pop() if len(answers) == 1 else None


def _find_field_answers(
    value: dict[str, Any], vocabulary: Vocabulary, depth: int
) -> Iterator[Members | None]:
    """Yield the answer of each field that may hold one; None for one that cannot be read."""
    for key, child in value.items():
        if re.search("secondary|additional", key, re.I) and child:
            yield None  # it is not known whether these are part of the answer
        elif _is_answer_key(key):
            members = parse_json_members(child, vocabulary, depth + 1)
            is_named = _to_field(key).role == "answer" or re.search("label|tag|categor", key, re.I)
            if members or is_named or (isinstance(child, list) and len(value) == 1):
                yield members
            elif isinstance(child, list) and find_members(str(child), vocabulary):
                yield None
            elif child == [] and sum(map(_is_answer_key, value)) == 1:
                yield members


def _is_answer_key(key: str) -> bool:
    field = _to_field(key)
    return field.role in ("answer", "other") and not SECONDARY_KEY.search(field.key)


def _to_field(key: str) -> Field:
    return Field(re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", key).lower(), "")


def _parse_element(element: Any, vocabulary: Vocabulary) -> ListLine | None:
    if isinstance(element, dict):
        name = next((element[key] for key in _NAME_KEYS if key in element), None)
        others = [element[key] for key in element if key not in _NAME_KEYS]
        verdicts = {_parse_boolean(other) for other in others}
        if any(map(_is_low_confidence, others)):
            return None  # a low confidence may mean that the label does not apply
        if {True, False} <= verdicts:
            return None
        return _parse_flag(str(name), False not in verdicts, vocabulary)
    if isinstance(element, bool) or not isinstance(element, str | int):
        return None
    line = parse_line(str(element), vocabulary)
    return None if line and line.comment else line


def _is_low_confidence(value: Any) -> bool:
    if isinstance(value, str):
        return value.lower() in ("low", "very low", "weak", "unlikely", "maybe")
    return isinstance(value, int | float) and (0 < value < 0.5 or 1 < value < 50)


def _parse_flag(key: str, value: Any, vocabulary: Vocabulary) -> ListLine | None:
    is_true = _parse_boolean(value)
    name = remove_markup(key)
    element = vocabulary.match_element(name, 0)
    if is_true is None or not element or element[1] < len(name):
        return None
    return ListLine(element[0]) if is_true else ListLine(frozenset(), element[0])


def _parse_boolean(value: Any) -> bool | None:
    if isinstance(value, float) and value in (0, 1):
        return bool(value)
    return parse_verdict(str(value)) if isinstance(value, str | int) else None
