"""Collection of candidate answers, shared by the label, choice and number parsers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator

from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.parsers.evidence import (
    NO_ANSWERS,
    UNUSABLE,
    Answers,
    Candidate,
    Decision,
    Strength,
    select_answer,
)
from evalfleet_tasks.parsers.structure.continuations import ItemSplit, split_at_next_item
from evalfleet_tasks.parsers.structure.cues import (
    CORRECTION,
    MAX_CORRECTION_DISTANCE,
    MAX_VALUE_LENGTH,
    Statement,
    find_statements,
    group_adjacent_boxes,
)
from evalfleet_tasks.parsers.structure.emphasis import find_bold_spans
from evalfleet_tasks.parsers.structure.fields import (
    Field,
    parse_json_fields,
    remove_secondary_fields,
)
from evalfleet_tasks.parsers.structure.prose import Prose, extract_prose
from evalfleet_tasks.parsers.structure.refusals import is_abstention, is_refusal
from evalfleet_tasks.parsers.structure.sentences import get_first_sentence, starts_list

_LEADING_CUE = re.compile(r"(?:(?:final )?answer|label): |the answer is ", re.I)
_NON_ANSWER = re.compile(r"\W*(?:unknown|unclear|undefined|undetermined|n/a|none|neither)\b", re.I)
_NON_ANSWER_OPENING = re.compile(
    r"(?:[\w *]{1,30}:)?\W{0,6}(?:unknown|unclear|uncertain|neither|neutral|mixed|both)\**[\n.,]",
    re.I,
)
_MIN_QUOTED_QUESTION_LENGTH = 25
_MAX_RESTATED_ITEMS = 3


class AnswerParser(ABC):
    """Finds a short answer in a reply. A subclass defines the syntax of its answers."""

    accepts_label_keys = False  # whether `Label:` and `Rating:` are cues

    def __call__(self, reply: ParserInput) -> str | None:
        text = reply.text.strip()
        if len(text) <= MAX_VALUE_LENGTH and not reply.is_truncated:
            cue = _LEADING_CUE.match(text)  # the most common replies need no search for candidates
            answer = self.parse_exact(text[cue.end() :] if cue else text)
            if answer is not None:
                return answer
        if len(reply.question) >= _MIN_QUOTED_QUESTION_LENGTH and text.startswith(reply.question):
            text = text.removeprefix(reply.question).lstrip()
        if reply.is_truncated and reply.text[-1:].isspace():
            text += reply.text[-1]  # shows that the last word is complete
        return self._parse_first_item(text, reply.question, reply.is_truncated).answer

    @abstractmethod
    def parse_exact(self, text: str) -> str | None:
        """Return the answer if `text` is that answer and nothing else, apart from markup."""

    @abstractmethod
    def parse_value(self, text: str, is_truncated: bool) -> Answers:
        """Return the answers that `text`, which follows a cue, starts with."""

    @abstractmethod
    def parse_opening(self, text: str, is_truncated: bool) -> Answers:
        """Return the answers that a reply starts with. With no cue, they must be set apart."""

    @abstractmethod
    def parse_sentence(self, text: str) -> Answers:
        """Return the answers that one sentence gives, assuming that it states an answer."""

    @abstractmethod
    def find_conclusion(self, prose: Prose) -> Answers:
        """Return the answers of the concluding sentence, if there is one."""

    @abstractmethod
    def find_weak_candidates(self, prose: Prose) -> Iterator[list[Candidate]]:
        """Yield groups of candidates for a reply without a statement or a conclusion."""

    def parse_box(self, content: str) -> Answers:
        """Return the answers in the LaTeX `content` of a box."""
        return self.parse_value(content.strip(), False)

    def parse_field(self, field: Field) -> Answers:
        """Return the answers of a field whose key is not known to name the answer."""
        answer = self.parse_exact(field.value[:MAX_VALUE_LENGTH])
        return NO_ANSWERS if answer is None else {answer}

    def find_field_candidates(self, prose: Prose) -> list[Candidate]:
        """Return candidates from `key: value` lines whose keys are not cues."""
        return []

    def find_emphasized(self, prose: Prose) -> Answers:
        """Return the answer that the prose has in bold."""
        return self._parse_bold_spans(
            [sentence.text for sentence in prose.sentences if not sentence.is_list_item]
        )

    def _parse_first_item(self, text: str, question: str, is_truncated: bool) -> Decision:
        """Parse `text` without the further items that the model may have invented."""
        start = 0
        for _ in range(_MAX_RESTATED_ITEMS):
            split = split_at_next_item(text[start:], question) if "\n" in text else None
            if not split:
                break
            item_start = len(text) - len(split.after)
            if split.overlap != 1:
                prefix_decision = select_answer(
                    self._find_candidates(text[:item_start].rstrip(), False)
                )
                if _is_decisive(prefix_decision, split):
                    return prefix_decision
                if prefix_decision.strength:
                    full_decision = select_answer(self._find_candidates(text, is_truncated))
                    return _reconcile_decisions(prefix_decision, full_decision, split)
            start = item_start
        return select_answer(self._find_candidates(text, is_truncated))

    def _find_candidates(self, text: str, is_truncated: bool) -> Iterator[list[Candidate]]:
        """Yield groups of candidates from the strongest evidence to the weakest."""
        fields = parse_json_fields(text)
        if fields:
            yield [self._parse_json_field(field) for field in fields]
            if text.startswith(("{", "[", "```")):
                return

        statements = find_statements(text, self.accepts_label_keys)
        closing = NO_ANSWERS if is_truncated else self._parse_closing_line(text)
        candidates = self._parse_statements(text, statements, is_truncated)
        stated = select_answer([candidates])
        tentative: list[Candidate] = []  # a stated answer that a conclusion can contradict
        if stated.strength and _is_tentative(stated, text, statements[-1], closing):
            can_conflict = stated.answer is not None or stated.strength > Strength.CONCLUSION
            strength = Strength.CONCLUSION if can_conflict else Strength.FIELD
            tentative.append(Candidate({stated.answer}, strength))
        else:
            yield candidates

        opening = self.parse_opening(text[:MAX_VALUE_LENGTH], is_truncated)
        if is_truncated:
            yield [Candidate(NO_ANSWERS if tentative else opening, Strength.CONCLUSION)]
            return
        if is_refusal(text):
            yield tentative
            return
        prose = extract_prose(text)
        yield [
            *tentative,
            Candidate(opening, Strength.CONCLUSION if len(opening) == 1 else Strength.FIELD),
            Candidate(closing, Strength.CONCLUSION),
            Candidate(self.find_conclusion(prose), Strength.CONCLUSION),
        ]
        yield self.find_field_candidates(prose)

        if _withholds_answer(text, statements, prose):
            yield [Candidate(UNUSABLE, Strength.FIELD)]
        yield [Candidate(self.find_emphasized(prose), Strength.EMPHASIS)]
        yield from self.find_weak_candidates(prose)

    def _parse_json_field(self, field: Field) -> Candidate:
        role = field.role
        if role == "answer":
            answers = self._parse_stated_value(field.value[:MAX_VALUE_LENGTH], False)
            if answers or field.key.endswith("answer"):
                is_final = field.key.startswith(("final", "overall"))
                strength = Strength.FINAL_STATEMENT if is_final else Strength.QUALIFIED_STATEMENT
                return Candidate(answers or UNUSABLE, strength)
        return Candidate(self.parse_field(field) if role == "other" else NO_ANSWERS, Strength.FIELD)

    def _parse_statements(
        self, text: str, statements: list[Statement], is_truncated: bool
    ) -> list[Candidate]:
        candidates: list[Candidate] = []
        decisive_strength = Strength.MENTION
        for statement in reversed(statements):
            if statement.strength <= decisive_strength:
                continue  # a later statement has replaced it
            if statement.kind == "box":
                answers: Answers = {
                    answer
                    for content in group_adjacent_boxes(text, statements, statement)
                    for answer in self.parse_box(content) or UNUSABLE
                }
            else:
                value = text[statement.start : statement.end]
                is_value_cut_off = (
                    is_truncated and not statement.is_delimited and statement.end == len(text)
                )
                answers = self._parse_stated_value(
                    value.lstrip(), is_value_cut_off and "\n" not in value
                )
            if answers and statement.strength >= Strength.STATEMENT:
                decisive_strength = statement.strength
            candidates.insert(0, Candidate(answers, statement.strength))
        return candidates

    def _parse_stated_value(self, value: str, is_truncated: bool) -> Answers:
        answers = self.parse_value(value, is_truncated)
        if answers or is_truncated or starts_list(value):
            return answers
        sentence = remove_secondary_fields(get_first_sentence(value.partition("\n")[0]))
        if is_abstention(sentence) or _NON_ANSWER.match(sentence):
            return UNUSABLE
        return self._parse_bold_spans([sentence]) or self.parse_sentence(sentence)

    def _parse_closing_line(self, text: str) -> Answers:
        """Return the answer that is alone on the last line, unless that line ends a list."""
        before, _, last_line = text[-MAX_VALUE_LENGTH:].rstrip("`]\\$ \n").rpartition("\n")
        answer = self.parse_exact(last_line.strip(" #>→✅")) if before else None
        if answer is None or last_line.startswith(("- ", "* ")):
            return NO_ANSWERS
        previous_line = before.rstrip().rpartition("\n")[2].strip()
        may_be_list = not before.endswith("\n") or self.parse_exact(previous_line)
        if may_be_list and self.parse_value(previous_line, False) - {answer}:
            return NO_ANSWERS
        return {answer}

    def _parse_bold_spans(self, sentences: list[str]) -> Answers:
        """Return the answer in bold if there is only one. Several are intermediate results."""
        spans = find_bold_spans(sentences)
        answers = {answer for span in spans for answer in self.parse_value(span, False)}
        return answers if len(answers) == 1 else NO_ANSWERS


def _is_tentative(stated: Decision, text: str, last: Statement, closing: Answers) -> bool:
    """Return whether a stated answer is conditional, or is put in doubt by the text after it."""
    if stated.strength == Strength.CONCLUSION:
        return True
    if closing - {stated.answer} and stated.strength != Strength.FINAL_STATEMENT:
        return True
    return CORRECTION.search(text, last.start, last.start + MAX_CORRECTION_DISTANCE) is not None


def _is_decisive(prefix_decision: Decision, split: ItemSplit) -> bool:
    """Return whether the evidence before an item makes the rest of the reply irrelevant."""
    if prefix_decision.strength is None:
        return False
    if prefix_decision.answer is None:
        return prefix_decision.strength >= Strength.QUALIFIED_STATEMENT
    return prefix_decision.strength >= Strength.CONCLUSION or split.is_unrelated


def _reconcile_decisions(
    prefix_decision: Decision, full_decision: Decision, split: ItemSplit
) -> Decision:
    """Decide between the whole reply and weak evidence before an item that may be a quote."""
    is_stated = (
        full_decision.strength is not None
        and full_decision.strength >= Strength.QUALIFIED_STATEMENT
    )
    if not is_stated or full_decision.answer == prefix_decision.answer:
        return prefix_decision
    if prefix_decision.answer is None and full_decision.strength == Strength.FINAL_STATEMENT:
        return full_decision
    if split.is_unrelated or (split.is_answered and prefix_decision.strength != Strength.MENTION):
        return prefix_decision
    return (
        full_decision if prefix_decision.answer is None else Decision(None, full_decision.strength)
    )


def _withholds_answer(text: str, statements: list[Statement], prose: Prose) -> bool:
    """Return whether a reply with no readable statement shows that it gives no valid answer."""
    if text.endswith(":") or _NON_ANSWER_OPENING.match(text):
        return True
    if any(s.kind == "key" and s.keyword in ("answer", "答案") for s in statements):
        return True
    edge_sentences = {*prose.sentences[:2], *prose.sentences[-2:]}
    return any(sentence.is_abstention for sentence in edge_sentences)
