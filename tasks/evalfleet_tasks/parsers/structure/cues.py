"""Explicit statements of an answer: a cue such as `Answer:`, a tag, or a LaTeX box."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from evalfleet_tasks.parsers.evidence import Strength
from evalfleet_tasks.parsers.structure.sentences import LIST_MARKER, to_lowercase

type CueKind = Literal["box", "tag", "key", "heading", "phrase"]

ANSWER_WORDS = (
    "answer|antwort|réponse|respuesta|resposta|risposta|antwoord|odpowiedź|jawaban|cevap|đáp án"
    "|ответ|الإجابة|الجواب|उत्तर|คำตอบ|答案|回答|答え|正解|정답|답변|output|输出"
)
LABEL_WORDS = "label|verdict|classification|class|category|prediction|rating|score|grade|decision"
_KEYWORD = re.compile(
    rf"{ANSWER_WORDS}|{LABEL_WORDS}|ans(?=:)|option|choice|故选|应选|故選|\\boxed|\\fbox|####"
)
_LABEL_KEYWORDS = frozenset(LABEL_WORDS.split("|"))
# A long reply is searched for every keyword at its start and its end, and for these in between.
_MAIN_KEYWORDS = ("answer", "Answer", "ANSWER", "Verdict", "\\boxed", "答案", "option is")
_MAX_FULL_SEARCH_LENGTH = 4000
_HEAD_LENGTH, _TAIL_LENGTH = 120, 500
_MAX_MIDDLE_KEYWORDS = 3
_MAX_KEYWORDS = 60
_MAX_STATEMENTS = 6
_MAX_PREFIX_LENGTH = 100
MAX_VALUE_LENGTH = 500
MAX_CORRECTION_DISTANCE = 600

_COPULA = r"(?:is|(?:would|should|must|will|has to|seems to|appears to) be)\b"
# "The answer is based on ..." describes an answer without stating it.
_DESCRIPTION = r" (?:\w+ )?(?:\w+ed|different|consistent|given) (?:on|by|from|with|using)\b"
_SEPARATOR = re.compile(
    r"(?P<key>(?: letter| choice| option)?[*_\"'} ]{0,4}(?:[:：]|=(?!=)|(?<= )[-–—] ))"
    r"|(?P<heading>[*_ ]{0,4}\r?\n)"
    r"|(?P<phrase>(?:,? (?:to|for|that|which|based|here|among|from|in|given|of)\b"
    rf"(?:[^\n.]{{0,200}}(?= {_COPULA}[* ]{{0,3}}:)|[^\n.:\"]{{0,60}}?)| choice| option)?"
    rf"[*,]{{0,2}} {_COPULA}(?![* ]+(?:not|n't)\b|{_DESCRIPTION}|[^\n.,!?]{{0,30}}\?)"
    r"|(?: (?:correct[ae]|corret+a|finale?))? (?:ist|lautet|est|es|é|è|adalah|là)\b"
    r"|应?该?[是为為选]|は|은)",
    re.I,
)
_PADDING = re.compile(
    r"(?:[\s:：]|(?<!\n)[*_]{1,3}(?=[\s:：])|\\\[|\$\$|```\w*\n"
    r"|(?:therefore|thus|then|indeed|clearly|simply|most likely|likely|probably),? ){0,40}",
    re.I,
)
_SENTENCE_BOUNDARY = re.compile(r".*(?:\n|[.!?] |。)", re.S)
_OPTION_QUALIFIER = re.compile(
    r"\b(?:correct|best|right|final|closest|my|selected|chosen|most \w+|matching)(?: \w+)? $"
)
_SECONDARY_QUALIFIER = re.compile(
    r"\b(?:secondary|second|next|alternat\w+|other|another|wrong|incorrect|previous|earlier|initial"
    r"|original|reference|expected|confidence|example|sample|student's|your|their|no|an|sub)"
    r"[ _-](?:(?:best|possible|likely) )?$"
)
_FINAL_QUALIFIER = re.compile(r"(?:final|overall|最终|最終)[ _]?$")
_DOUBT = re.compile(
    r"\b(?:whether|tempt\w+|at first|initially|thought|(?:might|may|could) (?:think|say|assume)"
    r"|(?:n't|not) (?:think|mean|say)|(?:check|see|verify) if|format)\b|n't think"
)
_CONDITION = re.compile(r"\b(?:if|unless|suppose|assuming|otherwise|maybe|perhaps|says|claims)\b")
_TRAILING_CONDITION = re.compile(r"[^\n.]{0,40} (?:if|unless|only when) ")
CORRECTION = re.compile(
    r"(?:\n|[.!?] )[* ]*(?:(?:but |oh,? |no,? )?wait\b|actually\b|correction\b|oops\b|no, "
    r"|on second thought|i made a mistake|that(?:'s| is) (?:wrong|incorrect))",
    re.I,
)
_CONTRAST = re.compile(r"However, [^\n.]*$")
_PLACEHOLDER = re.compile(r"[(\"'*]*(?:\$?LETTER|<[a-z_ ]+>(?!.*</)|\[(?:your|answer|insert))")
_BOX_OPENING = re.compile(r"\s?\{")
_BOX_SEPARATOR = re.compile(
    r"\}(?:[ $,;]|\\[() ,]|\\quad|\\text\{|\}|\band\b|\bor\b|[a-z] ?=){1,16}\\boxed\{"
)
_CLOSING_TAG = re.compile("</answer>", re.I)
_BRACE = re.compile(r"\\.|[{}]")
_GSM8K_VALUE = re.compile(r" ?[-$]?\d[\d,.]{0,40} *(?:\n|$)")


class Statement(NamedTuple):
    kind: CueKind
    keyword: str
    prefix: str  # the lowercase text of the sentence before the keyword
    start: int  # of the value
    end: int  # of a box's or a tag's content; otherwise as far as a value can extend
    strength: Strength

    @property
    def is_delimited(self) -> bool:
        return self.kind in ("box", "tag")


def find_statements(text: str, include_label_keys: bool = False) -> list[Statement]:
    """Return the last statements of `text` in order. `Label:` needs `include_label_keys`."""
    statements: list[Statement] = []
    for start, keyword in reversed(_find_keywords(text)):
        if keyword in _LABEL_KEYWORDS and not include_label_keys:
            continue
        statement = _parse_statement(text, start, keyword)
        if statement and not _PLACEHOLDER.match(text, statement.start, statement.end):
            statements.append(statement)
            if len(statements) == _MAX_STATEMENTS:
                break
    statements.reverse()
    return list(_apply_corrections(text, statements)) if len(statements) > 1 else statements


def _find_keywords(text: str) -> list[tuple[int, str]]:
    """Return the index and the lowercase text of the last keywords, in order."""
    tail_start = len(text) - _TAIL_LENGTH if len(text) > _MAX_FULL_SEARCH_LENGTH else 0
    matches = _KEYWORD.finditer(to_lowercase(text[tail_start:]))
    occurrences = [(tail_start + match.start(), match[0]) for match in matches]
    if not tail_start:
        return occurrences[-_MAX_KEYWORDS:]
    matches = _KEYWORD.finditer(to_lowercase(text[:_HEAD_LENGTH]))
    occurrences += [(match.start(), match[0]) for match in matches]
    for keyword in _MAIN_KEYWORDS:
        if keyword[0] not in text:
            continue  # a search for one character is much faster
        index = tail_start + len(keyword)
        for _ in range(_MAX_MIDDLE_KEYWORDS):
            index = text.rfind(keyword, 0, index)
            if index < 0:
                break
            occurrences.append((index, keyword.lower().removesuffix(" is")))
    return sorted(set(occurrences))[-_MAX_KEYWORDS:]


def _parse_statement(text: str, start: int, keyword: str) -> Statement | None:
    """Return the statement that `keyword` at index `start` introduces, if it is a cue."""
    end = start + len(keyword)
    if keyword.startswith("\\"):
        return _parse_box(text, keyword, end)
    if keyword == "answer" and text.startswith(">", end) and text.endswith("<", 0, start):
        if closing_tag := _CLOSING_TAG.search(text, end):
            strength = Strength.FINAL_STATEMENT
            return Statement("tag", keyword, "", end + 1, closing_tag.start(), strength)
        return _create_statement(text, "key", keyword, "", end + 1, Strength.STATEMENT)
    if keyword in ("故选", "应选", "故選") or (keyword == "####" and _GSM8K_VALUE.match(text, end)):
        return _create_statement(text, "key", keyword, "", end, Strength.STATEMENT)
    separator = _SEPARATOR.match(text, end)
    if not separator or keyword == "####":
        return None
    prefix = to_lowercase(text[max(0, start - _MAX_PREFIX_LENGTH) : start])
    is_list_item = LIST_MARKER.match(prefix.rpartition("\n")[2]) is not None
    if boundary := _SENTENCE_BOUNDARY.match(prefix):
        prefix = prefix[boundary.end() :]
    kind: CueKind = "key" if separator["key"] else "heading" if separator["heading"] else "phrase"
    if not _is_cue(kind, keyword, prefix):
        return None
    is_conditional = _CONDITION.search(prefix) or _TRAILING_CONDITION.match(text, separator.end())
    is_weak_cue = keyword in ("option", "choice", "output")
    if is_conditional or (is_weak_cue and is_list_item):
        strength = Strength.CONCLUSION
    elif _FINAL_QUALIFIER.search(prefix[-9:]):
        strength = Strength.FINAL_STATEMENT
    elif is_list_item or is_weak_cue:
        strength = Strength.QUALIFIED_STATEMENT
    else:
        strength = Strength.STATEMENT
    return _create_statement(text, kind, keyword, prefix, separator.end(), strength)


def _is_cue(kind: CueKind, keyword: str, prefix: str) -> bool:
    if not prefix:
        return keyword not in ("option", "choice") or kind == "key"
    if prefix[-1].isascii() and prefix[-1].isalpha() and keyword.isascii():
        return False
    if _SECONDARY_QUALIFIER.search(prefix[-30:]) or _DOUBT.search(prefix):
        return False
    if keyword in ("option", "choice"):
        return _OPTION_QUALIFIER.search(prefix[-30:]) is not None
    if kind == "heading":
        return prefix.strip("#*_ ") in ("", "final", "correct")
    if kind == "key":  # "To find the answer:" introduces steps
        return not prefix.endswith("the ") or prefix.endswith(("is the ", "'s the "))
    return keyword not in ("output", "class", "score", "grade") or prefix.endswith("final ")


def _create_statement(
    text: str, kind: CueKind, keyword: str, prefix: str, cue_end: int, strength: Strength
) -> Statement:
    padding = _PADDING.match(text, cue_end)
    start = padding.end() if padding else cue_end
    return Statement(
        kind, keyword, prefix, start, min(len(text), start + MAX_VALUE_LENGTH), strength
    )


def _parse_box(text: str, keyword: str, command_end: int) -> Statement | None:
    opening = _BOX_OPENING.match(text, command_end)
    if not opening:
        return None
    depth = 1
    for brace in _BRACE.finditer(text, opening.end(), opening.end() + 4 * MAX_VALUE_LENGTH):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            if brace.start() == opening.end():
                return None  # an instruction such as "put the answer in \boxed{}"
            return Statement("box", keyword, "", opening.end(), brace.start(), Strength.STATEMENT)
    return None


def _apply_corrections(text: str, statements: list[Statement]) -> Iterator[Statement]:
    """Raise a box, or a statement after "Wait, ...", to the strength of the one that it revises."""
    strongest = statements[0]
    for statement in statements:
        if Strength.QUALIFIED_STATEMENT <= statement.strength < strongest.strength:
            span = max(strongest.start, statement.start - MAX_CORRECTION_DISTANCE), statement.start
            if (
                statement.kind == "box"
                or CORRECTION.search(text, *span)
                or _CONTRAST.search(text, *span)
            ):
                statement = statement._replace(strength=strongest.strength)
        if statement.strength >= strongest.strength:
            strongest = statement
        yield statement


def group_adjacent_boxes(text: str, statements: list[Statement], last: Statement) -> list[str]:
    """Return the contents of the box `last` and of the boxes listed directly before it."""
    contents = [text[last.start : last.end]]
    for statement in reversed(statements):
        if statement.kind != "box" or statement.end >= last.start:
            continue
        if not _BOX_SEPARATOR.fullmatch(text, statement.end, last.start):
            break
        contents.insert(0, text[statement.start : statement.end])
        last = statement
    return contents
