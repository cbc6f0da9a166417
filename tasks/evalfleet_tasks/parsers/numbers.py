"""The number that a reply gives as its answer."""

import re
from collections.abc import Iterator

from evalfleet_tasks.parsers.answer_parser import AnswerParser
from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.parsers.evidence import NO_ANSWERS, UNUSABLE, Answers, Candidate, Strength
from evalfleet_tasks.parsers.mentions.number_literals import (
    find_literals,
    match_literal,
    normalize_numbers,
)
from evalfleet_tasks.parsers.mentions.number_sentences import (
    ALTERNATIVE,
    Claim,
    NumberQuestion,
    Role,
    parse_claim,
)
from evalfleet_tasks.parsers.structure.prose import Prose
from evalfleet_tasks.parsers.structure.sentences import Sentence, get_content_words

_PLAIN_INTEGER = re.compile(r"-?[1-9][0-9]{0,99}|0")
_VALUE_PREFIX = re.compile(
    r"(?:[ *_\"'(\[{≈~]|\$(?![\d.])|(?:about|approximately|around|roughly|exactly) |约){0,9}", re.I
)
_ENUMERATOR = re.compile(r"\d{1,2}[.)] +\S.*\n\s*(?:.*\n\s*){0,9}\d{1,2}[.)] |1[.)] +\S")
_CALCULATION_CONTINUES = re.compile(
    r"[^\d,;(=.\n]{0,25}(?:[+*×÷=]| [-/x] |\\times|\\div|\b(?:plus|minus|times)\b) *[$(]?\d"
)
_WORD_FOLLOWS = re.compile(r"\W* [^\W\d]")
_STANDALONE_DIGIT = re.compile(r"\d(?<![A-Za-z]\d)")
_MAX_SENTENCES = 12


def parse_number(reply: ParserInput) -> str | None:
    """Return the answer as an integer or a decimal."""
    return NumberParser(reply.question)(reply)


class NumberParser(AnswerParser):
    def __init__(self, question: str) -> None:
        self._question = NumberQuestion(question)

    def parse_exact(self, text: str) -> str | None:
        if _PLAIN_INTEGER.fullmatch(text):
            return text
        if len(text) > 120 or "\n" in text:
            return None
        text = normalize_numbers(text).strip(" $*").rstrip(".%°")
        literal = match_literal(text)
        return literal.value if literal and literal.end == len(text) else None

    def parse_value(self, text: str, is_truncated: bool) -> Answers:
        if _ENUMERATOR.match(text) and "\n" in text:
            return NO_ANSWERS
        line = normalize_numbers(text.partition("\n")[0])
        prefix = _VALUE_PREFIX.match(line)
        line = line[prefix.end() :] if prefix else line
        literal = match_literal(line)
        if not literal or _CALCULATION_CONTINUES.match(line, literal.end):
            return NO_ANSWERS
        if literal.value is None:
            return NO_ANSWERS if "=" in line or "≈" in line or line[0].isalpha() else UNUSABLE
        if ALTERNATIVE.match(line, literal.end):
            return UNUSABLE
        if is_truncated and not _WORD_FOLLOWS.match(line, literal.end):
            return NO_ANSWERS
        return {literal.value}

    def parse_box(self, content: str) -> Answers:
        value = re.split(r"=|\\approx", content)[-1].strip()
        if len(find_literals(normalize_numbers(value))) > 1:
            return UNUSABLE
        return self.parse_value(value, False)

    def parse_opening(self, text: str, is_truncated: bool) -> Answers:
        first_line, newline, rest = text.partition("\n")
        answer = self.parse_exact(first_line.strip()) if newline else None
        if answer is None or self.parse_exact(rest.partition("\n")[0]) not in (None, answer):
            return NO_ANSWERS
        return {answer}

    def parse_sentence(self, text: str) -> Answers:
        return parse_claim(text, self._question, is_conclusion=True).answers

    def find_conclusion(self, prose: Prose) -> Answers:
        is_followed_by_list = False
        for sentence in reversed(prose.sentences[-_MAX_SENTENCES:]):
            if not sentence.is_assertion:
                continue
            if sentence.is_abstention:
                break
            is_intermediate = is_followed_by_list and sentence.is_list_item
            if sentence.is_conclusion and not is_intermediate:
                answers = self.parse_sentence(sentence.text)
                if answers:
                    return answers
            if _STANDALONE_DIGIT.search(sentence.text):
                if not sentence.is_list_item or "=" in sentence.text:
                    break
                is_followed_by_list = True
        return NO_ANSWERS

    def find_weak_candidates(self, prose: Prose) -> Iterator[list[Candidate]]:
        """Yield the sentence that best responds to the question, then the last with a number."""
        sentences = [sentence for sentence in prose.sentences if sentence.is_assertion]
        if len(sentences) > _MAX_SENTENCES:
            sentences = sentences[:3] + sentences[3 - _MAX_SENTENCES :]
        last = next(self._find_claims(sentences), None)
        if not last:
            return
        last_sentence, last_claim = last
        is_calculated = last_claim.role == Role.RESULT and not last_sentence.is_list_item
        if len(sentences) > 1 and not is_calculated and not prose.is_excerpt:
            is_asserted = last_claim.role >= Role.PREDICATE and not last_sentence.is_list_item
            yield self._find_response(sentences, last_claim.answers if is_asserted else NO_ANSWERS)
            is_incidental = last_sentence.is_list_item or last_claim.role == Role.MODIFIER
            if is_incidental and last_claim.role != Role.RESULT:
                claims = self._find_claims(sentences)
                yield [Candidate(claim.answers, Strength.MENTION) for _, claim in claims]
        yield [Candidate(last_claim.answers, Strength.MENTION)]

    def _find_response(self, sentences: list[Sentence], last_answers: Answers) -> list[Candidate]:
        """Return the claim that repeats most words of the request.

        If it repeats few of them it may be an intermediate step, and `last_answers` must agree.
        """
        request_words = self._question.request_words
        shared_counts = {
            sentence: len(request_words & get_content_words(sentence.text))
            for sentence in sentences
            if not sentence.is_list_item
        }
        minimum = max(1, len(request_words) / 2)
        relevant = [sentence for sentence, count in shared_counts.items() if count >= minimum]

        def get_rank(pair: tuple[Sentence, Claim]) -> tuple[int, bool, Role]:
            sentence, claim = pair
            return shared_counts[sentence], None not in claim.answers, claim.role

        best = max(self._find_claims(relevant), key=get_rank, default=None)
        if not best:
            return []
        sentence, claim = best
        candidates = [Candidate(claim.answers, Strength.ASSERTION)]
        if shared_counts[sentence] <= minimum:
            candidates.append(Candidate(last_answers, Strength.ASSERTION))
        return candidates

    def _find_claims(self, sentences: list[Sentence]) -> Iterator[tuple[Sentence, Claim]]:
        """Yield the sentences that give a number, from the last to the first."""
        for sentence in reversed(sentences):
            claim = parse_claim(sentence.text, self._question, sentence.is_conclusion)
            if claim.answers:
                yield sentence, claim
