"""Mathematical expressions, usually LaTeX."""

import re
from collections.abc import Iterator
from itertools import pairwise

from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.parsers.evidence import (
    UNUSABLE,
    Answers,
    Candidate,
    Strength,
    select_answer,
)
from evalfleet_tasks.parsers.numbers import NumberParser
from evalfleet_tasks.parsers.structure.cues import Statement, find_statements, group_adjacent_boxes
from evalfleet_tasks.parsers.structure.fields import parse_json_fields
from evalfleet_tasks.parsers.structure.prose import extract_prose
from evalfleet_tasks.parsers.structure.refusals import is_abstention, is_refusal
from evalfleet_tasks.parsers.structure.sentences import get_first_sentence
from evalfleet_tasks.parsers.text import remove_invented_items, unwrap_value

_MATH_SPAN = re.compile(r"\$\$([^$]+)\$\$|\$([^$]+)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.S)
_LATEX_WORD = re.compile(r"\\(?:text\w*|mbox|begin|end)\{[^{}]*\}|\\[A-Za-z]+")
_PROSE_WORD = re.compile(
    r"\b(?!(?:sqrt|sinh?|cosh?|tanh?|log|exp|inf)\b)[A-Za-z]{3,}\b(?!\()|\b(?:is|it|so|no)\b"
    r"|[\u3400-\u9fff]"
)
_PREDICATE = re.compile(r".*(?:\b(?:is|are|be|equals|get|obtain|have|gives)\b|[是为得]):?\s*", re.S)
_SPAN_SEPARATOR = re.compile(r",? and |, ?|,? or ")
_NEGATION = re.compile(r"\b(?:not|than|least|most)\b|n't")
_MAX_EXPRESSION_LENGTH = 500


def parse_expression(reply: ParserInput) -> str | None:
    """Return the source text of the reply's final expression, without math delimiters."""
    text = reply.text.strip()
    own_text = remove_invented_items(text, reply.question)
    is_truncated = reply.is_truncated and own_text == text
    return select_answer(_find_candidates(own_text, reply.question, is_truncated)).answer


def _find_candidates(text: str, question: str, is_truncated: bool) -> Iterator[list[Candidate]]:
    yield [
        Candidate(_parse_value(field.value, question) or UNUSABLE, Strength.STATEMENT)
        for field in parse_json_fields(text) or ()
        if field.role == "answer"
    ]
    statements = find_statements(text)
    boxes = [statement for statement in statements if statement.kind == "box"]
    if boxes:
        # A later cue only counts if it is an expression: prose after a box paraphrases it.
        contents = dict.fromkeys(map(str.strip, group_adjacent_boxes(text, boxes, boxes[-1])))
        candidates = [Candidate({", ".join(contents) or None}, Strength.STATEMENT)]
        for statement in statements:
            value = unwrap_value(_get_value(text, statement))
            if statement.start > boxes[-1].end and _is_expression(value) and not is_truncated:
                candidates.append(Candidate({value}, statement.strength))
        yield candidates
    yield [
        Candidate(_parse_value(_get_value(text, statement), question), statement.strength)
        for statement in statements
        if not is_truncated or statement.is_delimited or "\n" in text[statement.start :]
    ]
    if is_truncated or is_refusal(text):
        return
    if len(text) <= _MAX_EXPRESSION_LENGTH and _is_expression(text) and "=" not in text:
        yield [Candidate({_remove_delimiters(text)}, Strength.CONCLUSION)]
    for sentence in reversed(extract_prose(text).sentences[-3:]):
        if sentence.is_assertion and sentence.text not in ("\\]", "$$"):
            yield [Candidate(_parse_sentence(sentence.text, question), Strength.ASSERTION)]
            if any(character.isdigit() for character in sentence.text):
                return


def _get_value(text: str, statement: Statement) -> str:
    value = text[statement.start : statement.end].strip()
    return value if statement.is_delimited else get_first_sentence(value.partition("\n")[0])


def _parse_value(value: str, question: str) -> Answers:
    value = unwrap_value(value[: 4 * _MAX_EXPRESSION_LENGTH])
    if value.isalpha() and value.istitle() and value not in ("Unknown", "None"):
        return {value}  # a name or a weekday
    return _parse_sentence(value, question)


def _parse_sentence(sentence: str, question: str) -> Answers:
    if is_abstention(sentence):
        return UNUSABLE
    sentence = unwrap_value(sentence)
    if _is_expression(sentence):
        return {_get_result(_remove_delimiters(sentence))}
    predicate = _PREDICATE.match(sentence)
    rest = unwrap_value(sentence[predicate.end() :]) if predicate else sentence
    if _NEGATION.search(rest):
        return UNUSABLE
    spans = list(_MATH_SPAN.finditer(rest))
    if spans:
        gaps = [rest[a.end() : b.start()] for a, b in pairwise(spans)]
        if not all(_SPAN_SEPARATOR.fullmatch(gap) for gap in gaps):
            return UNUSABLE
        results = [_get_result(span[span.lastindex or 0]) for span in spans]
        is_stated = predicate or spans[0].start() == 0 or "=" in spans[-1][0]
        return {", ".join(results)} if is_stated else UNUSABLE
    if _is_expression(rest):
        return {_get_result(rest)}
    return NumberParser(question).parse_sentence(sentence)


def _is_expression(text: str) -> bool:
    if not any(character.isalnum() for character in text):
        return False
    return not _PROSE_WORD.search(_LATEX_WORD.sub("", text))


def _remove_delimiters(text: str) -> str:
    text = _MATH_SPAN.sub(lambda span: span[span.lastindex or 0], unwrap_value(text))
    return text.removesuffix("\\]").removesuffix("$$").strip() or text


def _get_result(expression: str) -> str:
    """Return the last side of a calculation. An equation, which may be the answer, is kept."""
    sides = expression.split("=")
    is_arithmetic = not any(map(str.isalpha, _LATEX_WORD.sub("", sides[0])))
    is_chain = len(sides) > 2 and not re.search(",| or | and ", expression)
    result = sides[-1] if is_arithmetic or is_chain else expression
    return result.strip().removesuffix(".") or expression
