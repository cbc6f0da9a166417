"""The set of labels or options that a reply gives.

A set is read only as a whole. A list with an unknown or a doubtful element gives no answer,
because dropping that element would score a set that the reply did not give.
"""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.parsers.evidence import Strength
from evalfleet_tasks.parsers.sets.json_lists import SECONDARY_KEY, parse_json_members
from evalfleet_tasks.parsers.sets.lists import (
    HEDGE,
    NEGATION,
    ListLine,
    Members,
    Vocabulary,
    find_members,
    is_bullet,
    merge_lines,
    parse_line,
    remove_markup,
)
from evalfleet_tasks.parsers.structure.cues import (
    CORRECTION,
    LABEL_WORDS,
    Statement,
    find_statements,
    group_adjacent_boxes,
)
from evalfleet_tasks.parsers.structure.fields import remove_secondary_fields
from evalfleet_tasks.parsers.structure.prose import Prose, extract_prose
from evalfleet_tasks.parsers.structure.refusals import is_abstention, is_refusal
from evalfleet_tasks.parsers.structure.sentences import MAX_SENTENCE_LENGTH, split_sentences
from evalfleet_tasks.parsers.text import remove_invented_items

_PLURAL_CUE = re.compile(
    r"(?:^|(?<=[.!,] ))[-#*_ ]{0,8}(?:(?:so|thus|therefore|hence|i think) )?"
    r"(?:here are )?(?:the |my )?\**(?:(?P<final>final)[ _]|(?:most )?(?:correct|right|best"
    r"|applicable|relevant|appropriate|matching|predicted|selected|assigned|detected)[ _]"
    r"|(?!options|choices))"
    r"(?:(?:label|tag|topic|answer|option|choice|emotion|intent)(?:s|\(s\))|categories|classes|标签)"
    r"(?: that apply| (?:for|of|in) (?:this|the) \w+)?"
    r"(?:[*_ ]{0,4}(?:[:：]|(?=\n))| (?:are|would be)\b(?! not):?)(?:[*_]{1,3}(?=\s))?\s*",
    re.I | re.M,
)
_SELECTION_CUE = re.compile(
    r"\b[Tt]he (?:most \w+|best|correct|right|optimal|true)\b([^\n.:]{0,200}) (?:is|are):\**\s*"
)
_XML_CUE = re.compile(r"<(labels|tags|categories|answers)>([^<]*)</\1>", re.I)
_JSON_START = re.compile(r"(?:\A|\n|: )[ `]*(?:json\s*)?(?=[\[{])")
_FENCE_LINE = re.compile(r"^ *```\w* *$", re.M)
_TABLE_HEADER = re.compile(r"^\|.*\n\|[-:| ]+\n", re.M)
_TABLE_ROW = re.compile(r"^\| *([^|\n]*?) *\| *([^|\n]*?) *\|(.*)", re.M)
_KEY = re.compile(r"[-#* ]*([^\W\d][\w ]{0,30})\**[:：][* ]*")
_EXPLANATION_KEY = re.compile(r"\W*(?:reason|explanation|rationale|justification|confidence)", re.I)
_ADDITION = re.compile(
    r"\b(?:also|too|as well|addition\w*|add|plus|secondary|other \w+s:"
    r"|includ\w+|appl(?:y|ies)|fits?|relevant|correct"
    r"|another|along with|so (?:is|does|are))\b"
    r"|^\W*(?:and|or)\b",
    re.I,
)
_LEAD_IN_END = re.compile(
    r"(?:^(?:so|thus|therefore|hence|overall),?|\b(?:is|are|be"
    r"|about|as|under|express(?:es|ing)?|convey(?:s|ing)?|shows?|involves|covers"
    r"|concerns|choose|select|pick|assign|say|go with|(?:belongs|relates|related) to)|'s|:)"
    r" (?:a (?:mix|combination) of )?",
    re.I,
)
_QUALIFIED_LEAD_IN = re.compile(
    r"\b(?:at first|initially|opposite|least|less|missing|one of|some of|says|claims|tempt\w+)\b",
    re.I,
)
_MAX_REPLY_LENGTH = 20_000  # of a longer reply, only statements and JSON are read
_LABEL_KEYWORDS = (*LABEL_WORDS.split("|"), "labels")
_MAX_BLOCK_LINES = 1000
_MIN_COPIED_LINES = 4
_MAX_CUES = 6
_MAX_JSON_STARTS = 20
_DECODER = json.JSONDecoder(strict=False)


class Reading(NamedTuple):
    members: Members | None  # None if the text gives an answer that cannot be read
    strength: Strength
    start: int = 0  # the index of the answer in the reply
    rest: str = ""  # the text after the answer, with the comments inside it
    listed: Members = frozenset()  # the members that were read, even if `members` is None


class _Block(NamedTuple):
    lines: list[ListLine]
    rest: str
    is_complete: bool  # False if the line after `lines` looks like one more element


class SetParser:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def __call__(self, reply: ParserInput) -> Members | None:
        reading = self.read_reply(reply)
        return reading.members if reading else None

    def read_reply(self, reply: ParserInput) -> Reading | None:
        """Return the strongest reading of `reply`, or None if it has no list or statement."""
        text = reply.text.strip()
        own_text = remove_invented_items(text, reply.question) if "\n" in text else text
        is_truncated = reply.is_truncated and own_text == text
        text = _FENCE_LINE.sub("", own_text).strip()
        if "\n|" in text:
            text = _TABLE_ROW.sub(r"- \1: \2, \3", _TABLE_HEADER.sub("", text))
        readings = [*self._read_json(text)]
        if not (readings and readings[0].start == 0 and not readings[0].rest):
            readings += self._read_statements(text, is_truncated)
        if readings:
            return self._select_reading(text, readings)
        if is_truncated or is_refusal(text) or len(text) > _MAX_REPLY_LENGTH:
            return None
        prose = extract_prose(text)
        return (
            self._read_conclusion(prose)
            or self._read_unmarked_list(text)
            or self._read_assertion(prose)
        )

    def _select_reading(self, text: str, readings: list[Reading]) -> Reading:
        """Return the strongest reading, unless one as strong or the text after it disagrees."""
        last = max(readings, key=lambda reading: (reading.strength, reading.start))
        for other in readings:
            # "Label: a" and then "Label: b" may be a list, so a revision must be marked as one.
            is_replaced = other.start < last.start and (
                other.strength < last.strength
                or last.strength == Strength.FINAL_STATEMENT
                or CORRECTION.search(text, other.start, last.start)
            )
            if (other.listed or other.members) not in (None, last.members) and not is_replaced:
                return last._replace(members=None)
        if last.members is None or self._is_amended(last.members, last.rest):
            return last._replace(members=None)
        return last

    def _is_amended(self, members: Members, rest: str) -> bool:
        """Return whether the text after an answer corrects it, adds to it, or takes from it."""
        if not rest.strip():
            return False
        if CORRECTION.search(f"\n{rest}"):
            return True
        for sentence in extract_prose(rest).sentences:
            line = parse_line(sentence.text, self._vocabulary)
            clauses = re.split(r", | but ", sentence.text)
            for clause in (parse_line(clause, self._vocabulary) for clause in clauses):
                if clause and clause.excluded & members:
                    return True
            concluded = self._read_sentence(sentence.text) if sentence.is_conclusion else None
            if concluded not in (None, members):
                return True
            is_extension = (
                sentence.is_conclusion
                or _ADDITION.search(sentence.text)
                or HEDGE.search(sentence.text)
                or (line and not line.is_described)
            )
            if is_extension and find_members(sentence.text, self._vocabulary) - members:
                return True
        return False

    def _read_json(self, text: str) -> Iterator[Reading]:
        """Yield the JSON values that start the reply or a line. A cue's value is a statement."""
        end = 0
        for opening in list(_JSON_START.finditer(text))[:_MAX_JSON_STARTS]:
            start = opening.end()
            if start < end or not _is_answer_introduction(text[:start]):
                continue
            try:
                value, end = _DECODER.raw_decode(text, start)
            except ValueError, RecursionError:
                value = None
                with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                    value = json.loads(json.dumps(ast.literal_eval(text[start:])))
                if value is None and re.match(r"""\{\s*["']\w[^\n]*?["']:""", text[start:]):
                    yield Reading(None, Strength.STATEMENT, start)
                    return
                if value is None:
                    continue
                end = len(text)
            if not text[end:].partition("\n")[0].strip(" .`"):
                members = parse_json_members(value, self._vocabulary)
                yield Reading(members, Strength.STATEMENT, start, text[end:].strip(" .`"))

    def _read_statements(self, text: str, is_truncated: bool) -> Iterator[Reading]:
        statements = find_statements(text, include_label_keys=True)
        grouped_box_count = 0  # of the earlier boxes that were read with a later one
        for statement in [*reversed(statements), *_find_plural_statements(text)]:
            start, strength = statement.start, statement.strength
            if strength == Strength.STATEMENT and statement.keyword in _LABEL_KEYWORDS:
                strength = Strength.QUALIFIED_STATEMENT  # a draft, if "Answer:" follows
            if statement.kind == "box" and grouped_box_count:
                grouped_box_count -= 1
                continue
            if statement.is_delimited:
                contents = [text[start : statement.end]]
                if statement.kind == "box":
                    contents = group_adjacent_boxes(text, statements, statement)
                    grouped_box_count = len(contents) - 1
                block = self._read_block("\n".join(contents).strip())
                members = None if block.rest else self._merge_block(block, has_cue=True)
                yield Reading(members, strength, start, text[statement.end :])
                continue
            if text.startswith("\\boxed", start) or SECONDARY_KEY.search(statement.prefix[-20:]):
                continue
            block = self._read_block(text[start:])
            listed = frozenset(member for line in block.lines for member in line.included)
            members = self._merge_block(block, has_cue=True)
            if is_truncated and len(block.rest.split()) < 8:
                members = None  # the list may have continued
            if strength == Strength.CONCLUSION:
                members = None  # a conditional statement
            is_answer_key = statement.kind != "phrase" and statement.keyword in ("answer", "labels")
            if block.lines or is_answer_key or strength == Strength.FINAL_STATEMENT:
                if members is None and not block.lines and not is_truncated:
                    members = self._read_sentence(text[start:].partition("\n")[0])
                yield Reading(members, strength, start, _join_comments(block), listed)
            elif find_members(text[start:].partition("\n")[0], self._vocabulary):
                yield Reading(None, strength, start)

    def _read_block(self, text: str) -> _Block:
        """Return the list lines that `text` starts with."""
        lines: list[ListLine] = []
        raw_lines = text.split("\n", _MAX_BLOCK_LINES)
        follows_blank = False
        for index, raw_line in enumerate(raw_lines):
            if not raw_line.strip():
                follows_blank = True
                continue
            line = parse_line(remove_secondary_fields(raw_line).rstrip(" (|"), self._vocabulary)
            if lines and line and _starts_explanation(lines[-1], line, follows_blank):
                return _Block(lines, "\n".join(raw_lines[index:]), True)
            if not line:
                is_element = bool(lines) and _is_element(raw_line, lines[-1], follows_blank)
                return _Block(lines, "\n".join(raw_lines[index:]), not is_element)
            lines.append(line)
            follows_blank = False
        return _Block(lines, "", True)

    def _merge_block(self, block: _Block, has_cue: bool) -> Members | None:
        if not block.lines or not block.is_complete:
            return None
        members = merge_lines(block.lines, self._vocabulary)
        if members is None:
            return None
        comments = [line.comment for line in block.lines if line.comment]
        decided = members.union(*(line.excluded for line in block.lines))
        if any(find_members(comment, self._vocabulary) - decided for comment in comments):
            return None
        # A line for every member, without verdicts, may be a review or a copy of the candidates.
        unmarked = [line for line in block.lines if not line.has_verdict]
        lists_all = len(unmarked) > 1 and len(members) == len(self._vocabulary.members)
        if lists_all and (comments or (len(unmarked) >= _MIN_COPIED_LINES and not has_cue)):
            return None
        is_qualified = any(
            HEDGE.search(line.comment) or NEGATION.search(line.comment)
            for line in unmarked
            if line.is_described or len(block.lines) > 1
        )
        return None if is_qualified and not has_cue else members

    def _read_unmarked_list(self, text: str) -> Reading | None:
        """Read the list that opens the reply, follows its first line, or ends it."""
        block = self._read_block(text)
        introduction = ""
        if not block.lines and (key := _KEY.match(text) or re.match(r"(.{1,200}):\**\n", text)):
            introduction = key[1]
            if _is_answer_introduction(f"{introduction}:"):
                block = self._read_block(text[key.end() :])
        if block.lines:
            members = self._merge_block(block, has_cue=False)
            others = f"{introduction}\n{block.rest}"
            if members is not None and (
                self._find_mentions(others) - members or self._is_amended(members, block.rest)
            ):
                members = None
            if members is not None or not block.rest:
                return Reading(members, Strength.CONCLUSION)
        before, _, last_paragraph = text.rpartition("\n\n")
        closing = self._read_block(last_paragraph)
        if before and closing.lines and not closing.rest and self._is_set_apart(before, closing):
            return Reading(self._merge_block(closing, has_cue=False), Strength.CONCLUSION)
        return Reading(None, Strength.CONCLUSION) if block.lines else None

    def _is_set_apart(self, before: str, closing: _Block) -> bool:
        """Return whether `closing` is an answer of its own, and not the end of a longer list."""
        previous_line = before.rstrip().rpartition("\n")[2]
        if any(line.comment and not line.has_verdict for line in closing.lines):
            return False
        if parse_line(previous_line, self._vocabulary) or len(previous_line.split()) < 4:
            return False
        if closing.lines[0].is_bullet or closing.lines[0].has_verdict:
            members = merge_lines(closing.lines, self._vocabulary) or frozenset()
            if self._find_mentions(before) - members - closing.lines[0].excluded:
                return False
        return _is_answer_introduction(previous_line)

    def _read_conclusion(self, prose: Prose) -> Reading | None:
        """Read a last sentence such as "Therefore, it is a and b."."""
        if not prose.sentences:
            return None
        *earlier, last = prose.sentences
        if not last.is_conclusion or last.is_list_item or _ADDITION.search(last.text):
            return None
        members = self._read_sentence(last.text)
        if members is None:
            return None
        # A reply may conclude once for each member.
        conclusions = [sentence.text for sentence in earlier if sentence.is_conclusion]
        is_partial = self._find_mentions("\n".join(conclusions)) - members
        return Reading(None if is_partial else members, Strength.CONCLUSION)

    def _read_assertion(self, prose: Prose) -> Reading | None:
        """Read the first or the last sentence, if no other one adds a member to it."""
        text, sentences = prose.text, prose.sentences
        if not sentences or prose.is_excerpt or CORRECTION.search(text) or is_abstention(text):
            return None
        if len(sentences) > 1 and any(len(one.text.split()) < 3 for one in sentences):
            return None  # it may be an unknown element of a list
        for sentence in dict.fromkeys([sentences[0], sentences[-1]]):
            is_readable = sentence.is_assertion and not sentence.is_list_item
            members = self._read_sentence(sentence.text) if is_readable else None
            if members is None or self._find_mentions(prose.text) - members:
                continue
            if not self._is_amended(members, text.partition(sentence.text)[2]):
                return Reading(members, Strength.ASSERTION)
        return None

    def _read_sentence(self, sentence: str) -> Members | None:
        """Read the list that ends a sentence such as "The text is about a and b."."""
        if len(sentence) > MAX_SENTENCE_LENGTH:
            return None
        sentence = remove_markup(sentence)
        for start in [0, *(match.end() for match in _LEAD_IN_END.finditer(sentence))]:
            lead_in = sentence[:start]
            if _is_qualified(lead_in) or _QUALIFIED_LEAD_IN.search(lead_in):
                return None
            if line := parse_line(sentence[start:], self._vocabulary):
                members = merge_lines([line], self._vocabulary)
                others = self._find_mentions(f"{lead_in}\n{line.comment}")
                return None if members is None or others - members else members
        return None

    def _find_mentions(self, text: str) -> set[str]:
        sentences = split_sentences(remove_secondary_fields(text))
        return {member for one in sentences for member in find_members(one.text, self._vocabulary)}


def _find_plural_statements(text: str) -> Iterator[Statement]:
    """Yield statements such as `Labels: …` and `the correct answers are …`."""
    for cue in list(_PLURAL_CUE.finditer(text))[-_MAX_CUES:]:
        strength = Strength.FINAL_STATEMENT if cue["final"] else Strength.STATEMENT
        keyword = "answer" if "answer" in cue[0].lower() else "labels"
        yield Statement("key", keyword, "", cue.end(), len(text), strength)
    for cue in list(_SELECTION_CUE.finditer(text))[-_MAX_CUES:]:
        if not _is_qualified(cue[1]):
            yield Statement("phrase", "", "", cue.end(), len(text), Strength.QUALIFIED_STATEMENT)
    for tag in list(_XML_CUE.finditer(text))[-_MAX_CUES:]:
        yield Statement("tag", "answer", "", *tag.span(2), Strength.FINAL_STATEMENT)


def _is_answer_introduction(before: str) -> bool:
    """Return False if `before` ends by introducing a list of rejected or possible members."""
    last_line = before[-300:].rstrip(" \n*`").rpartition("\n")[2]
    if not last_line.endswith((":", "：")):
        return True
    clause = re.split(r"[.!?] ", last_line)[-1]
    return not _is_qualified(clause)


def _is_qualified(clause: str) -> bool:
    return bool(SECONDARY_KEY.search(clause) or NEGATION.search(clause) or HEDGE.search(clause))


def _starts_explanation(previous: ListLine, line: ListLine, follows_blank: bool) -> bool:
    """Return whether `line` goes over the members again after a list that was complete."""
    if previous.comment or previous.is_bullet or previous.has_verdict:
        return False
    return (follows_blank or line.is_bullet) and bool(line.comment)


def _is_element(raw_line: str, previous: ListLine, follows_blank: bool) -> bool:
    """Return whether a line that could not be read may be a further element of the list."""
    key = _KEY.match(raw_line)
    if _EXPLANATION_KEY.match(raw_line) or (key and SECONDARY_KEY.search(key[1])):
        return False
    if previous.is_bullet:
        return is_bullet(raw_line) or raw_line.startswith((" ", "\t"))
    if previous.has_verdict and previous.included | previous.excluded and not follows_blank:
        return True
    return re.fullmatch(r"(?:\W*+\w++){1,3}[*\s]*", raw_line) is not None


def _join_comments(block: _Block) -> str:
    return "\n".join([*(line.comment for line in block.lines if not line.has_verdict), block.rest])
