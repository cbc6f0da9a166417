"""The label that a reply to a classification prompt gives."""

import re
from collections.abc import Iterator, Mapping, Sequence

from evalfleet_tasks.parsers.answer_parser import AnswerParser
from evalfleet_tasks.parsers.evidence import NO_ANSWERS, UNUSABLE, Answers, Candidate, Strength
from evalfleet_tasks.parsers.mentions.label_mentions import (
    CLAUSE_BREAKS,
    Mention,
    MentionFinder,
    normalize_text,
)
from evalfleet_tasks.parsers.structure.fields import (
    Field,
    find_line_fields,
    parse_boolean,
    remove_secondary_fields,
)
from evalfleet_tasks.parsers.structure.prose import Prose

_RATING_SUFFIX = re.compile(r"(?<=\d)(?:[ -]stars?)?\**(?: ?/ ?\d+| out of \d+)?(?: stars?)?")
_LATEX_TEXT = re.compile(r"\\(?:text|math)\w*")
_NUMBERED_ITEM = re.compile(r"\W{0,3}\d{1,2}[.)] +\S.*\n")
_KEY_PREFIX = re.compile(r"^(?:is|has|contains)(?: it| this)?(?: an?)? ")
_SCORE = re.compile(r"\d|(?:low|none|unlikely|n/a)\b", re.I)
_OPENING_SENTENCES = re.compile(r"(?:[^\n.!?。]*(?:[\n.!?。]+|$)){1,3}")
_REVERSAL = re.compile(r"\b(?:at first|initially|however|but|actually|yet|might|may|could)\b", re.I)


class LabelParser(AnswerParser):
    accepts_label_keys = True

    def __init__(self, wordings: Mapping[str, Sequence[str]]) -> None:
        """Raises ValueError if two labels share a wording."""
        self._exact_wordings: dict[str, str] = {}
        for label, label_wordings in wordings.items():
            for wording in label_wordings:
                owner = self._exact_wordings.setdefault(_strip_markup(wording), label)
                if owner != label:
                    raise ValueError(f"{wording!r} would mean both {owner!r} and {label!r}")
        for label in wordings:
            self._exact_wordings.setdefault(_strip_markup(label), label)
        self._finder = MentionFinder(wordings)
        self._has_ratings = "1" in self._exact_wordings or "5" in self._exact_wordings

    def parse_exact(self, text: str) -> str | None:
        return self._exact_wordings.get(_strip_markup(text))

    def parse_value(self, text: str, is_truncated: bool) -> Answers:
        label = self.parse_exact(text)
        if label is not None and not (is_truncated and self._may_continue(text, label)):
            return {label}
        if self._has_ratings and _NUMBERED_ITEM.match(text) and re.search(r"\n\W*\d[.)] ", text):
            return NO_ANSWERS
        opening = _OPENING_SENTENCES.match(text.partition("\n\n")[0])
        tokens = self._tokenize(remove_secondary_fields(opening[0] if opening else text))
        sentences = self._finder.find_mentions(tokens)
        first = next(sentences, [])
        if not first or not first[0].is_whole_clause:
            return NO_ANSWERS
        if is_truncated and self._is_incomplete(tokens, text):
            return NO_ANSWERS
        fields = find_line_fields(text.partition("\n")[0])
        has_label_key = fields and self._parse_key(fields[0].key) is not None
        if has_label_key and _is_flag_or_score(fields[0]):
            return NO_ANSWERS  # "Spam: no" is a field
        second = next(sentences, [])
        is_list = second and all(mention.is_whole_clause for mention in second)
        return _resolve_mentions(first + second if is_list else first)

    def parse_opening(self, text: str, is_truncated: bool) -> Answers:
        if text.startswith("#"):
            heading = text.lstrip("# ").partition("\n")[0]
            label = self.parse_exact(heading) if "\n#" not in text else None
            return NO_ANSWERS if label is None else {label}
        tokens = self._tokenize(text[:40])
        first_word = next((token for token in tokens if token not in CLAUSE_BREAKS), "")
        has_question = "?" in text[:200]
        if first_word in self._finder.phrases_by_first_word or has_question or is_truncated:
            return self.parse_value(text, is_truncated)
        return NO_ANSWERS

    def parse_box(self, content: str) -> Answers:
        return self.parse_value(_LATEX_TEXT.sub("", content), False)

    def parse_sentence(self, text: str) -> Answers:
        fields = find_line_fields(text)
        has_label_key = fields and self._parse_key(fields[0].key) is not None
        if has_label_key and (answers := self.parse_field(fields[0])):
            return answers
        return _resolve_mentions(self._find_mentions(text))

    def parse_field(self, field: Field) -> Answers:
        key_label = self._parse_key(field.key)
        if key_label is None:
            if len(field.value) > 100:
                return NO_ANSWERS
            return self.parse_value(field.value, False)
        is_true = parse_boolean(field.value)
        if is_true is None:
            return UNUSABLE if _SCORE.match(field.value) else NO_ANSWERS
        if is_true:
            return {key_label}
        opposite = self._finder.get_opposite(key_label)
        return NO_ANSWERS if opposite is None else {opposite}

    def find_field_candidates(self, prose: Prose) -> list[Candidate]:
        fields = [
            field for field in find_line_fields(prose.text) if field.role in ("answer", "other")
        ]
        candidates = [Candidate(self.parse_field(field), Strength.FIELD) for field in fields]
        if any(self._parse_key(f.key) and parse_boolean(f.value) is False for f in fields):
            candidates.append(Candidate(UNUSABLE, Strength.MENTION))  # the key is not a mention
        return candidates

    def find_conclusion(self, prose: Prose) -> Answers:
        for sentence in reversed(prose.sentences[-3:]):
            if not sentence.is_conclusion or not sentence.is_assertion:
                continue
            if sentence.is_abstention:
                return NO_ANSWERS
            mentions = self._find_mentions(sentence.text)
            if not any(mention.is_predicate or mention.is_whole_clause for mention in mentions):
                continue
            answers = _resolve_mentions(mentions)
            return answers if len(answers) == 1 else NO_ANSWERS
        return NO_ANSWERS

    def find_weak_candidates(self, prose: Prose) -> Iterator[list[Candidate]]:
        sentences = [sentence for sentence in prose.sentences if sentence.is_assertion]
        if not sentences:
            return
        mentions = [self._find_mentions(sentences[0].text)]
        if prose.is_excerpt and not mentions[0]:
            return
        mentions += [self._find_mentions(sentence.text) for sentence in sentences[1:]]
        predicates = [m for sentence in mentions for m in sentence if m.is_predicate]
        mentioning_text = " ".join(
            s.text
            for s, sentence_mentions in zip(sentences, mentions, strict=True)
            if sentence_mentions
        )
        if any(m.is_predicate for m in mentions[0]) and not _REVERSAL.search(mentioning_text):
            # "The proof is invalid. Fix it to obtain a valid proof."
            answers = _resolve_mentions(mentions[0] + predicates)
            yield [Candidate(answers, Strength.ASSERTION)]
        if not prose.is_excerpt:
            everything = [mention for sentence in mentions for mention in sentence]
            yield [Candidate(_resolve_mentions(everything), Strength.MENTION)]

    def _parse_key(self, key: str) -> str | None:
        """Return the label that a field's key names, as in `is_spam`."""
        key = _KEY_PREFIX.sub("", key)
        label = self.parse_exact(key)
        return self._finder.phrases.get(tuple(key.split())) if label is None else label

    def _tokenize(self, text: str) -> list[str]:
        text = normalize_text(text)
        return self._finder.tokenize(_RATING_SUFFIX.sub("", text) if self._has_ratings else text)

    def _find_mentions(self, text: str) -> list[Mention]:
        sentences = self._finder.find_mentions(self._tokenize(text))
        return [mention for sentence in sentences for mention in sentence]

    def _may_continue(self, text: str, label: str) -> bool:
        """Return whether the truncated `text` is also the start of another label's wording."""
        prefix = _strip_markup(text)
        return text[-1:].isalnum() and any(
            other != label and wording.startswith(prefix)
            for wording, other in self._exact_wordings.items()
        )

    def _is_incomplete(self, tokens: list[str], text: str) -> bool:
        """Return whether a reply was truncated before its first clause was complete."""
        words = tuple(token for token in tokens if token not in CLAUSE_BREAKS)
        if words in self._finder.phrases:
            return self._may_continue(text, self._finder.phrases[words])
        start = tokens.index(words[0])
        end = next((i for i in range(start, len(tokens)) if tokens[i] in CLAUSE_BREAKS), None)
        return end is None or not any(
            words[: len(phrase)] == phrase and len(phrase) >= end - start
            for phrase in self._finder.phrases_by_first_word.get(words[0], ())
        )


def _is_flag_or_score(field: Field) -> bool:
    return parse_boolean(field.value) is not None or _SCORE.match(field.value) is not None


def _strip_markup(text: str) -> str:
    normalized = " ".join(normalize_text(text).split())
    return normalized.strip(" *_`\"'“”.。![]{}") or normalized


def _resolve_mentions(mentions: list[Mention]) -> Answers:
    """Return the labels that `mentions` assert. Incidental ones count only if there is no other."""
    # Ruling out one of many labels says nothing against another that is asserted.
    relevant = [m for m in mentions if m.label is not None or not m.is_negated] or mentions
    return {m.label for m in relevant if not m.is_incidental} or {m.label for m in relevant}
