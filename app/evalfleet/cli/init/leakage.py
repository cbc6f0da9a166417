"""Detects columns that give the gold value away.

A passage that merely contains the answer does not: that is what extractive questions are.
"""

import re
import string
from collections.abc import Callable, Iterator
from typing import Any

from evalfleet.cli.init import column_names
from evalfleet.cli.init.column_profiles import Column, is_blank
from evalfleet_scheduler.datasets.table import to_text

_MIN_LEAKING_SHARE = 0.9
_MIN_LABELLED_ROW_COUNT = 6
_WORD_DELIMITERS = r"\s" + re.escape(string.punctuation)
_MIN_UNMISTAKABLE_LENGTH = 20  # characters of a gold value that ends no text by coincidence
_CLOSING_PUNCTUATION = " \n.!\"'*)]}>"
_ANSWER_CUE = re.compile(
    r"(?:(?:answer|label|class|category|sentiment|gold|output|response)[\"']?(?: is|\s*[:=])"
    r"|__label__|####)[\s\"'*(\[]*"
)
_DELIMITER_AT_END = re.compile(r"(?:[\n\t:=?.!|(\[>#]| -)[\s\"'*]*$")
_DELIMITER_AT_START = re.compile(r"[:\t\])]| [-|] ")


def describe_leak(column: Column, gold: Column) -> str | None:
    """Return how `column` gives the gold value away, or None if it does not."""
    if is_gold_copy(column, gold):
        return f"it holds the gold value, {gold.name!r}"
    is_passage = column.key in column_names.PASSAGE_NAMES
    if is_passage and gold.parent and gold.key in ("text", "spans"):  # the gold is a span of it
        return None
    is_stated = _holds_for_most_rows(_states_gold, column, gold)
    if not (is_passage and column_names.is_answer_name(gold.key)):
        is_stated = is_stated or _mentions_own_label(column, gold)
    return f"its text states the gold value, {gold.name!r}" if is_stated else None


def contains_gold(column: Column, gold: Column) -> bool:
    return _holds_for_most_rows(
        lambda value, text: _compile_word_pattern([text]).search(to_text(value).casefold()),
        column,
        gold,
    )


def is_gold_copy(column: Column, gold: Column) -> bool:
    """Return whether `column` equals the gold column, or is an object with a field that does."""
    if gold.is_part_of(column) or column.is_part_of(gold):
        return True
    return _holds_for_most_rows(_has_equal_field, column, gold)


def _mentions_own_label(column: Column, gold: Column) -> bool:
    """Return whether searching `column` for the labels finds nearly every item's, and no other."""
    labels = sorted({text.casefold() for text in gold.texts}, key=len, reverse=True)
    if not gold.is_categorical or len(labels) < 2 or len(gold.texts) < _MIN_LABELLED_ROW_COUNT:
        return False
    pattern = _compile_word_pattern(labels)

    def has_only_label(value: Any, label: str) -> bool:
        return set(pattern.findall(to_text(value).casefold())) == {label}

    return _holds_for_most_rows(has_only_label, column, gold)


def _compile_word_pattern(words: list[str]) -> re.Pattern[str]:
    alternatives = "|".join(map(re.escape, words))
    return re.compile(rf"(?<![^{_WORD_DELIMITERS}])(?:{alternatives})(?![^{_WORD_DELIMITERS}])")


def _holds_for_most_rows(
    predicate: Callable[[Any, str], object], column: Column, gold: Column
) -> bool:
    """Apply `predicate` to each labelled row's value and its first gold value, case-folded."""
    allowed_misses = (1 - _MIN_LEAKING_SHARE) * len(gold.texts)
    for value, gold_value in zip(column.sample, gold.sample, strict=True):
        if is_blank(gold_value):
            continue
        reference = gold_value[0] if isinstance(gold_value, list) else gold_value
        if value != gold_value and not predicate(value, to_text(reference).strip().casefold()):
            allowed_misses -= 1
            if allowed_misses < 0:
                return False
    return bool(gold.texts)


def _has_equal_field(value: Any, gold_text: str) -> bool:
    if isinstance(value, list) and len(value) > 1 and not isinstance(value[0], dict):
        return False  # tokens or candidates, among which the answer has to be found
    return any(to_text(leaf).strip().casefold() == gold_text for leaf in _iter_leaves(value))


def _iter_leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _iter_leaves(child)
    else:
        yield value


def _states_gold(value: Any, gold_text: str) -> bool:
    """Return whether the gold value follows a cue such as `Answer:`, or is prefixed or appended."""
    text = to_text(value).casefold()
    gold_text = gold_text.rstrip(_CLOSING_PUNCTUATION)
    if not gold_text or gold_text not in text:
        return False
    for cue in _ANSWER_CUE.finditer(text):
        end = cue.end() + len(gold_text)
        if text.startswith(gold_text, cue.end()) and not text[end : end + 1].isalnum():
            return True
    text = text.lstrip("[(")
    if text.startswith(gold_text) and _DELIMITER_AT_START.match(text, len(gold_text)):
        return True
    text = text.rstrip(_CLOSING_PUNCTUATION)
    if not text.endswith(gold_text):
        return False
    is_delimited = _DELIMITER_AT_END.search(text.removesuffix(gold_text)[-10:]) is not None
    return is_delimited or len(gold_text) >= _MIN_UNMISTAKABLE_LENGTH
