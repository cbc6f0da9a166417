"""The numbers that a sentence asserts, as opposed to those that it repeats or mentions."""

import re
from enum import IntEnum, auto
from functools import cached_property
from typing import NamedTuple

from evalfleet_tasks.parsers.evidence import NO_ANSWERS, Answers
from evalfleet_tasks.parsers.mentions.number_literals import (
    NumberLiteral,
    find_literals,
    find_number_words,
    normalize_numbers,
)
from evalfleet_tasks.parsers.structure.sentences import get_content_words, split_sentences

# What follows a number that is one of several, the start of a range, or one of two units.
ALTERNATIVE = re.compile(
    r"[%°$]?(?:(?: [a-z]+){1,2}(?=,? or )| [a-z]+)?"
    r"(?:,? (?:or|to|and)(?: maybe| possibly)? |, ?| ?或者?)[$(]?-?\.?\d"
    r"| or (?:more|less|fewer)| (?:hours?|feet|foot|ft|minutes?),? \d"
)
_ASIDE = re.compile(
    r" \((?![^()]*\) ?[-+*/×=])(?<![-+*/×=] \()[^()]*\)(?<!is \(\d\))|<<[^<>]*>>"
    r"|\b(?:[Ff]ig(?:ure|\.)|[Tt]able|Step) \d+"
    r"|,? (?:because|since|although|while|whereas|as shown|compared (?:to|with))\b[^,]*"
)
_DEPENDENT_CLAUSE = re.compile(r": | (?:that|who|where) |, (?:which are|namely|including) ")
_COUNT_CLAUSE = re.compile(r"\b(?:is|are|be|were|with) (?:a total of )?\d[\d,.]* [a-z][a-z ]*$")
_INFERENCE = re.compile(r".*\b(?:so|therefore|thus|hence)\b(?! far| on)|.*(?:所以|因此)", re.I)
_RESULT_PREFIX = re.compile(
    r"(?:[=≈]|equals?|equal to|a total of|leaving|round(?:s|ed) to|等于)[ $(]*$"
)
_CONDITION_PREFIX = re.compile(r"\b(?:at|when|for|if|where|with) \$?[a-z] ?= ?$", re.I)
_PREDICATE_PREFIX = re.compile(
    r"(?:\b(?:is|are|was|were|be|ha[sd]|have|gives?|gets?|makes?|costs?|needs?|takes?|pays?"
    r"|earns?|leaves|left with|an? (?:value|total|sum) of|us)|'s|[是为有共])"
    r"(?:[ :$\"]|about|approximately|around|roughly|exactly|only|just|still|now|at|in)*$",
    re.I,
)
_MODIFIER_PREFIX = re.compile(
    r"\b(?:in|on|at|after|before|for|from|of|with|per|by|to|the|these|those|all|each|every|and"
    r"|when|during|step|day|year|[a-z]+ing) \$?$",
    re.I,
)
_MODIFIER_SUFFIX = re.compile(r"-[a-z]|st\b|nd\b|rd\b|th\b| (?:less|more|greater) than \d")
_DIGIT = re.compile(r"\d")
_MAX_QUESTION_LENGTH = 2000
_MAX_REQUEST_LENGTH = 400
_MAX_COUNT_PHRASE_WORDS = 5


class Role(IntEnum):
    """The grammatical role of a number, from the least to the most likely to be the answer."""

    MODIFIER = auto()  # "after 5 days"
    PLAIN = auto()
    PREDICATE = auto()  # "she has 7"
    RESULT = auto()  # "3 + 4 = 7"


class Claim(NamedTuple):
    answers: Answers
    role: Role


class NumberQuestion:
    """The numbers and words of an item's input, which are parsed only if they are needed."""

    def __init__(self, text: str) -> None:
        self._text = text[-_MAX_QUESTION_LENGTH:]

    @cached_property
    def contexts(self) -> dict[str, set[tuple[str, str]]]:
        """The words before and after each occurrence of a number in the question."""
        text = normalize_numbers(self._text)
        contexts: dict[str, set[tuple[str, str]]] = {}
        for literal in find_literals(text) + find_number_words(text):
            contexts.setdefault(literal.magnitude, set()).add(_get_adjacent_words(text, literal))
        return contexts

    @cached_property
    def request_words(self) -> set[str]:
        """The content words of the sentence that asks the question."""
        sentences = [
            sentence.text for sentence in split_sentences(self._text[-_MAX_REQUEST_LENGTH:])
        ]
        requests = [text for text in sentences if "?" in text or "？" in text] or sentences
        return get_content_words(requests[-1]) if requests else set()

    def is_repeated(
        self, text: str, literal: NumberLiteral, role: Role, is_conclusion: bool
    ) -> bool:
        """Return whether `literal` in `text` only repeats a number of the question."""
        if role == Role.RESULT and _DIGIT.search(text, 0, literal.start):
            return False
        leading_digits = literal.magnitude[:2].rstrip(".")
        if text[literal.start].isdigit() and leading_digits not in self._text.replace(",", ""):
            return False
        contexts = self.contexts.get(literal.magnitude)
        if not contexts:
            return False
        if role == Role.MODIFIER or literal.value is None:
            return True
        before, after = _get_adjacent_words(text, literal)
        if is_conclusion:
            return (before, after) in contexts and role < Role.PREDICATE
        return role < Role.PREDICATE or any(
            before == other_before or (after and after == other_after)
            for other_before, other_after in contexts
        )


def parse_claim(sentence: str, question: NumberQuestion, is_conclusion: bool) -> Claim:
    """Return the numbers of `sentence` that have the strongest role, and that role."""
    text = _ASIDE.sub("", normalize_numbers(sentence))
    inference = _INFERENCE.match(text)
    if inference and _DIGIT.search(text, inference.end()):
        text, is_conclusion = text[inference.end() :], True
    text = _remove_breakdown(text)
    literals_by_role = _group_literals(text)
    for role in sorted(literals_by_role, reverse=True):
        values = []
        for literal in literals_by_role[role]:
            if not question.is_repeated(text, literal, role, is_conclusion):
                is_one_of_several = role != Role.RESULT and ALTERNATIVE.match(text, literal.end)
                values.append(None if is_one_of_several else literal.value)
        if not values:
            continue
        if role == Role.RESULT and " or " not in text:
            return Claim({values[-1]}, role)
        answers = set(values)
        if len(answers) > 1:
            answers = answers - question.contexts.keys() or answers
        return Claim(answers, role)
    return Claim(NO_ANSWERS, Role.MODIFIER)


def _remove_breakdown(text: str) -> str:
    """Return the main clause of "There are 3 left: 2 cubes and 1 ball"."""
    if "=" not in text:
        for clause in _DEPENDENT_CLAUSE.finditer(text):
            if _COUNT_CLAUSE.search(text, 0, clause.start()):
                return text[: clause.start()]
    return text


def _group_literals(text: str) -> dict[Role, list[NumberLiteral]]:
    """Group the numbers of `text` by role. A number word counts only as the sole predicate."""
    literals: dict[Role, list[NumberLiteral]] = {}
    for literal in find_literals(text):
        literals.setdefault(_get_role(text, literal), []).append(literal)
    if max(literals, default=Role.MODIFIER) >= Role.PREDICATE:
        return literals
    is_short = text.count(" ") < _MAX_COUNT_PHRASE_WORDS
    for word in find_number_words(text):
        is_count = is_short and word.start == 0 and word.magnitude != "1"  # "Two cubes."
        if is_count or _get_role(text, word) >= Role.PREDICATE:
            literals.setdefault(Role.PREDICATE, []).append(word)
    return literals


def _get_role(text: str, literal: NumberLiteral) -> Role:
    before = text[max(0, literal.start - 30) : literal.start]
    if _RESULT_PREFIX.search(before[-14:]):
        return Role.MODIFIER if _CONDITION_PREFIX.search(before) else Role.RESULT
    if _MODIFIER_SUFFIX.match(text, literal.end):
        return Role.MODIFIER
    if _PREDICATE_PREFIX.search(before):
        return Role.PREDICATE
    return Role.MODIFIER if _MODIFIER_PREFIX.search(before[-16:]) else Role.PLAIN


def _get_adjacent_words(text: str, literal: NumberLiteral) -> tuple[str, str]:
    before = text[max(0, literal.start - 20) : literal.start].lower().split()
    after = re.match(r" ?(\w*)", text[literal.end : literal.end + 20].lower())
    return before[-1] if before else "", after[1] if after else ""
