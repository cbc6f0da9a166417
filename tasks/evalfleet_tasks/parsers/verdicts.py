"""A judge's verdict. It must be stated as such: a mention in the judge's prose does not count."""

import re
from collections.abc import Iterator, Sequence

from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.parsers.evidence import (
    NO_ANSWERS,
    UNUSABLE,
    Answers,
    Candidate,
    Strength,
    select_answer,
)
from evalfleet_tasks.parsers.mentions.label_mentions import normalize_text
from evalfleet_tasks.parsers.structure.continuations import split_at_next_item
from evalfleet_tasks.parsers.structure.cues import MAX_VALUE_LENGTH, Statement, find_statements
from evalfleet_tasks.parsers.structure.fields import (
    Field,
    find_line_fields,
    parse_boolean,
    parse_json_fields,
)

_INFLECTIONS = {"pass": ("passed", "passes"), "fail": ("failed", "fails")}
_MARKUP = re.compile(r"[*`\"“”\[\]{}✅❌✓✗]|\\(?:text|boxed)\w*|</?\w{1,12}>")
_VERDICT_END = r"(?=$|[!,;(。]|[.:](?!\d)| ?[—–(]| - (?!\d)| (?:because|since|as)\b)"
_SCALE_SUFFIX = r"(?: ?(?:/|out of) ?(?P<maximum>\d{1,9}))?(?: stars?| points?)?"
_RESERVATION = re.compile(r"\W*(?:partial|partly|almost|not really|or\b|if\b|unless\b|maybe\b)")
_BRACKETED = re.compile(r"\[\[([^\[\]\n]{1,40})\]\]|\[RESULT\] ?(\w{1,40})")
_SENTENCE_SUBJECT = re.compile(
    r"(?:(?:therefore|thus|so|overall|hence),? )?(?:(?:the|this) (?:response|answer|reply|output"
    r"|submission)|it|this)(?: is(?: an?)?)? "
    r"|i(?: would|'d)? (?:rate|give|score|grade) (?:th\w+ (?:response|answer)|it|this)"
    r"(?: an?| as)? "
)
_LINE_PREFIX = re.compile(r"[\W_]*(?:(?:final|overall|my)[ _])?")
_VERDICT_KEYWORDS = ("verdict", "rating", "score", "grade", "decision")
_TAIL_LENGTH = 600


class VerdictParser:
    def __init__(self, scale: Sequence[str]) -> None:
        """Raises ValueError if two verdicts of `scale` cannot be distinguished."""
        self._scale = list(scale)
        self._verdicts: dict[str, str] = {}
        for verdict in scale:
            owner = self._verdicts.setdefault(_normalize(verdict), verdict)
            if owner != verdict:
                raise ValueError(f"{verdict!r} would mean both {owner!r} and {verdict!r}")
        for wording, verdict in list(self._verdicts.items()):
            variants = [f"{wording}.0"] if wording.isdecimal() else _INFLECTIONS.get(wording, ())
            for variant in variants:
                self._verdicts.setdefault(variant, verdict)
        numbers = [int(verdict) for verdict in scale if verdict.isdecimal()]
        self._maximum = max(numbers, default=None)
        wordings = "|".join(map(re.escape, sorted(self._verdicts, key=len, reverse=True)))
        self._pattern = re.compile(
            rf"(?P<negation>not )?(?P<wording>{wordings}){_SCALE_SUFFIX}{_VERDICT_END}"
        )

    def __call__(self, reply: ParserInput) -> str | None:
        text = reply.text.strip()
        if not reply.is_truncated and text in self._verdicts:
            return self._verdicts[text]
        if reply.is_truncated and reply.text[-1:].isalnum() and self._may_continue(text):
            text = text.rpartition(" ")[0]
        split = split_at_next_item(text, "")
        if split:
            prefix_decision = select_answer(
                self._find_candidates(split.before, False), allow_revision=False
            )
            if prefix_decision.strength and prefix_decision.strength >= Strength.STATEMENT:
                return prefix_decision.answer
        groups = self._find_candidates(text, reply.is_truncated)
        return select_answer(groups, allow_revision=False).answer

    def _may_continue(self, text: str) -> bool:
        last_word = _normalize(text[-40:]).rpartition(" ")[2]
        return any(
            wording.startswith(last_word) and verdict != self._verdicts.get(last_word)
            for wording, verdict in self._verdicts.items()
        )

    def _find_candidates(self, text: str, is_truncated: bool) -> Iterator[list[Candidate]]:
        fields = parse_json_fields(text)
        if fields:
            yield [self._parse_field(field, is_json=True) for field in fields]
            if text.startswith(("{", "[", "```")):
                return
        tail = text[-_TAIL_LENGTH:]
        statements = find_statements(text, include_label_keys=True)
        candidates = [self._parse_statement(text, statement) for statement in statements]
        values = [first or second for first, second in _BRACKETED.findall(tail)]
        yield candidates + [Candidate(self._parse_value(v), Strength.STATEMENT) for v in values]

        first_line, newline, rest = text[:MAX_VALUE_LENGTH].partition("\n")
        last_line = tail.rpartition("\n")[2]
        edges = {first_line} if is_truncated else {first_line, last_line}
        if newline and re.match(r"\W*\d[.)] ", first_line) and re.search(r"(?m)^\W*\d[.)] ", rest):
            edges.discard(first_line)
        yield [Candidate(self._parse_line(line), Strength.CONCLUSION) for line in edges]
        if not is_truncated:
            yield [self._parse_field(field, is_json=False) for field in find_line_fields(tail)]
            sentences = {first_line.partition(". ")[0], last_line.rpartition(". ")[2]}
            yield [Candidate(self._parse_sentence(s), Strength.ASSERTION) for s in sentences]

    def _parse_statement(self, text: str, statement: Statement) -> Candidate:
        value = text[statement.start : statement.end].lstrip().partition("\n")[0]
        answers = self._parse_value(value)
        is_verdict_key = statement.keyword in _VERDICT_KEYWORDS
        if not is_verdict_key and statement.kind == "phrase":
            # "The correct answer is 4" is about the graded item.
            return Candidate(NO_ANSWERS, statement.strength)
        if statement.keyword == "verdict" and statement.kind == "key":
            answers = answers or UNUSABLE
        if '"' in statement.prefix[-2:] and statement.prefix.strip('{" '):
            return Candidate(NO_ANSWERS, statement.strength)  # quoted from the graded response
        if statement.kind == "box" or not is_verdict_key or statement.strength < Strength.STATEMENT:
            is_own_key = _LINE_PREFIX.fullmatch(statement.prefix)
            return Candidate(answers if is_own_key else NO_ANSWERS, Strength.QUALIFIED_STATEMENT)
        if statement.keyword != "verdict" and not _LINE_PREFIX.fullmatch(statement.prefix):
            return Candidate(answers, min(statement.strength, Strength.QUALIFIED_STATEMENT))
        return Candidate(answers, statement.strength)

    def _parse_field(self, field: Field, is_json: bool) -> Candidate:
        key_verdict = self._verdicts.get(field.key.removeprefix("is "))
        is_true = parse_boolean(field.value)
        if key_verdict is not None and is_true is not None:
            verdict = key_verdict if is_true else self._get_opposite(key_verdict)
            return Candidate({verdict}, Strength.QUALIFIED_STATEMENT)
        if field.role == "answer" and field.key != "answer":
            answers = self._parse_value(field.value)
            if field.key.endswith("verdict"):
                answers = answers or UNUSABLE
            return Candidate(answers, Strength.QUALIFIED_STATEMENT)
        is_verdict_key = field.key in (
            "overall",
            "judgment",
            "judgement",
            "evaluation",
            "assessment",
        )
        if is_verdict_key or (is_json and field.role in ("other", "answer")):
            return Candidate(self._parse_value(field.value), Strength.FIELD)
        return Candidate(NO_ANSWERS, Strength.FIELD)

    def _parse_line(self, line: str) -> Answers:
        """Return the verdict that the first or the last line of a reply starts with."""
        if re.match(r"\W*\d{1,2}[.):] +\S", line) and not line.startswith(tuple(self._scale[2:])):
            return NO_ANSWERS  # a numbered list
        key, colon, value = line.partition(":")
        if colon and len(key) < 40 and (parse_boolean(value) is not None or len(value.split()) < 2):
            return NO_ANSWERS  # "Pass: no" is a field
        return self._parse_value(line)

    def _parse_sentence(self, sentence: str) -> Answers:
        normalized = _normalize(sentence)
        subject = _SENTENCE_SUBJECT.match(normalized)
        if not subject or re.search(r"\b(?:but|however|although|except)\b", normalized):
            return NO_ANSWERS
        if self._maximum is not None and not normalized.startswith("i"):
            return NO_ANSWERS  # "The answer is 4" is about the graded item
        return self._parse_value(normalized[subject.end() :])

    def _parse_value(self, value: str) -> Answers:
        """Return the verdict that is the whole first clause of `value`."""
        value = _normalize(value[:MAX_VALUE_LENGTH])
        match = self._pattern.match(value)
        if not match:
            return NO_ANSWERS
        rest = value[match.end() :]
        following = self._pattern.match(rest.lstrip(",;( "))
        verdict = self._verdicts[match["wording"]]
        has_alternative = following and self._verdicts[following["wording"]] != verdict
        has_other_scale = match["maximum"] and int(match["maximum"]) != self._maximum
        if has_alternative or has_other_scale or _RESERVATION.match(rest):
            return UNUSABLE
        return {self._get_opposite(verdict) if match["negation"] else verdict}

    def _get_opposite(self, verdict: str) -> str | None:
        others = [other for other in self._scale if other != verdict]
        return others[0] if len(others) == 1 else None


def _normalize(text: str) -> str:
    normalized = _MARKUP.sub("", normalize_text(text)).replace("_", " ")
    return " ".join(normalized.split()).strip("'#. ") or text.strip()
