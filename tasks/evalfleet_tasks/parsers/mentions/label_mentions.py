"""Occurrences of a label's wordings in a text, with the negations and hedges around them."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from evalfleet_schemas.unicode_ranges import CJK_RANGES

type Phrase = tuple[str, ...]

_TOKEN = re.compile(
    rf"(?<![\w-])[-+]?\d+(?:\.\d+)?(?![^\W_{CJK_RANGES}])|[{CJK_RANGES}]|[^\W_{CJK_RANGES}]+[+#]*"
    r"|[.!?。\n,;:、()—–]| - |[^\x00-\u206f\u3000-\u303f\w\ufe0f]"
)
_CJK_CHARACTER = re.compile(f"[{CJK_RANGES}]")
_IDENTIFIER = re.compile(r"\b[a-z0-9]+(?:_[a-z0-9]+)+\b")
_SENTENCE_ENDS = frozenset(".!?。\n")
CLAUSE_BREAKS = _SENTENCE_ENDS | frozenset(",;:、()—–") | {" - "}


def _split_words(words: str) -> frozenset[str]:
    return frozenset(words.split())


NEGATIONS = _split_words("not never no non neither nor hardly nothing 不 非 没 无")
# Words after which a negation does not negate: "no doubt", "not only", "非常".
_NEGATION_IDIOMS = _split_words("doubt only just question 常 疑")
# Words that weaken or invert a label in a way that is not interpreted.
_UNRESOLVED_BEFORE = _split_words(
    "unlikely doubt doubtful scarcely barely partial partially partly almost nearly less least"
    " without lacks lack lacking fails fail far opposite false falsely wrongly mistaken anti semi"
    " half avoid avoids unlike than instead zero low"
)
_UNRESOLVED_AFTER = re.compile(
    r"free\b|(?:is|would be|seems|does) (?:\w+ )?(?:not|unlikely|wrong|incorrect|absent|low)\b"
    r"|(?:probability|score|likelihood)\b"
)
_FOREIGN_NEGATION = re.compile(
    r"\b(?:kein\w*|nicht|nie|pas|aucune?|jamais|não|nao|nunca|ningún|ninguna|niet|geen|inte|ikke"
    r"|değil\w*|bukan|tidak|không|не|нет|ليس\w*|لا|غير|לא|δεν)\b"
    r"|ま せ ん|な い|な く|아니|아닙|아님|않|없|ไม|नह"
)
# A label inside a clause counts only if another word shows a language whose negations are known.
_KNOWN_LANGUAGE_WORDS = _split_words(
    "the this that it its is are was be s as and but of with for a an has seems looks sounds"
    " very quite mostly mainly clearly definitely likely probably slightly somewhat strongly"
    " overall sentiment tone priority so thus say think would will not yes"
    " ist est es é è это 입니다"
)
_ENGLISH_SUFFIX = re.compile(r"[a-z]{3}(?:ly|ings?|ed)\b")
_HEDGES = re.compile(r"\b(whether|if|or not|unsure|unclear|not sure)\b|是 否|是 不 是|是 或|如 果")
_CONTRASTS = _split_words("but and 而 但")
_SUBORDINATORS = _split_words("although though despite because since while whereas")
_DETERMINERS = _split_words("this the in of for about their his her your my some any")
_ARTICLES = _split_words("a an the 一 个")
_COPULAS = _split_words("is s are was be as seems so say 是 为")
# Wordings that are also everyday words count only where they do not modify the next word.
_EVERYDAY_WORDS = _split_words("no none not other a i")
_AFTER_EVERYDAY_WORD = _split_words("it this that the because and or but 的")
_NEGATION_SCOPE = 6  # words


class Mention(NamedTuple):
    label: str | None  # None if a negation or a qualifier leaves it undetermined
    is_whole_clause: bool = False
    is_incidental: bool = False  # as in "this *news* headline is clickbait", or in a concession
    is_predicate: bool = False  # as in "it is *clickbait*"
    is_negated: bool = False


class MentionFinder:
    def __init__(self, wordings: Mapping[str, Sequence[str]]) -> None:
        """Raises ValueError if two labels share a wording."""
        self._labels = list(wordings)
        self.phrases: dict[Phrase, str] = {}
        for label, label_wordings in wordings.items():
            for wording in label_wordings:
                phrase = split_phrase(wording)
                if phrase and (owner := self.phrases.setdefault(phrase, label)) != label:
                    raise ValueError(f"{wording!r} would mean both {owner!r} and {label!r}")
        for label in wordings:
            if len(label) > 1 and any(character.isalpha() for character in label):
                self.phrases.setdefault(split_phrase(label), label)
        if subject := _find_shared_subject(wordings):
            self.phrases.setdefault(*subject)
        self.phrases_by_first_word: dict[str, list[Phrase]] = {}
        for phrase in sorted(filter(None, self.phrases), key=len, reverse=True):
            self.phrases_by_first_word.setdefault(phrase[0], []).append(phrase)

    def get_opposite(self, label: str) -> str | None:
        """Return the label that negating `label` means: there is one only among two labels."""
        if len(self._labels) != 2:
            return None
        return self._labels[1] if label == self._labels[0] else self._labels[0]

    def tokenize(self, normalized_text: str) -> list[str]:
        if "_" in normalized_text:
            normalized_text = _IDENTIFIER.sub(self._mask_unknown_identifier, normalized_text)
        return _TOKEN.findall(normalized_text)

    def find_mentions(self, tokens: list[str]) -> Iterator[list[Mention]]:
        """Yield the mentions of each sentence. Questions assert nothing and are skipped."""
        words: list[str] = []
        clause_bounds: list[tuple[int, int]] = []  # of each word's clause
        for token in [*tokens, "."]:
            if token not in CLAUSE_BREAKS:
                words.append(token)
                continue
            clause_start = len(clause_bounds)
            clause_bounds += [(clause_start, len(words))] * (len(words) - clause_start)
            if token in _SENTENCE_ENDS:
                if words and token != "?":
                    yield list(self._find_in_sentence(tuple(words), clause_bounds))
                words, clause_bounds = [], []

    def _mask_unknown_identifier(self, match: re.Match[str]) -> str:
        """Keep `virtual_card_lost` from being read as the label `card_lost`."""
        return match[0] if split_phrase(match[0]) in self.phrases else "identifier"

    def _find_in_sentence(
        self, words: Phrase, clause_bounds: list[tuple[int, int]]
    ) -> Iterator[Mention]:
        end = previous_end = 0
        is_negated = False
        for start, word in enumerate(words):
            if start < end or word not in self.phrases_by_first_word:
                continue
            phrases = self.phrases_by_first_word[word]
            phrase = next((p for p in phrases if words[start : start + len(p)] == p), None)
            if not phrase:
                continue
            end = start + len(phrase)
            clause_start, clause_end = clause_bounds[start][0], clause_bounds[end - 1][1]
            if phrase == ("不",) and words[end:clause_end] == ("是",):
                end += 1
            label = self.phrases[phrase]
            if start == clause_start and end == clause_end:
                previous_end, is_negated = end, False
                yield Mention(label, is_whole_clause=True)
                continue
            before = words[max(clause_start, start - 40) : start]
            after = words[end : min(clause_end, end + 20)]
            clause = " ".join((*before, *phrase, *after))
            if _HEDGES.search(clause) or _is_everyday_use(phrase, before, after):
                continue
            scope = words[max(clause_start, previous_end, start - _NEGATION_SCOPE) : start]
            is_negated = (is_negated and scope == ("or",)) or _has_negation(scope)
            previous_end = end
            is_incidental = not _SUBORDINATORS.isdisjoint(before) or (
                bool(before) and before[-1] in _DETERMINERS
            )
            is_predicate = not _COPULAS.isdisjoint(before[-3:])
            if _is_unresolved(scope, before, after):
                is_contrast = "than" in scope or "instead" in scope
                yield Mention(None, False, is_incidental, is_predicate, is_contrast)
            else:
                meaning = self.get_opposite(label) if is_negated else label
                yield Mention(meaning, False, is_incidental, is_predicate, is_negated)


def normalize_text(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
    return text.replace("n't", " not").replace("cannot", "can not")


def split_phrase(text: str) -> Phrase:
    return tuple(
        token for token in _TOKEN.findall(normalize_text(text)) if token not in CLAUSE_BREAKS
    )


def _find_shared_subject(wordings: Mapping[str, Sequence[str]]) -> tuple[Phrase, str] | None:
    """Return `clickbait` and its label, given `it is a clickbait` and `it is not a clickbait`."""
    if len(wordings) != 2:
        return None
    phrases = {label: split_phrase(texts[0]) for label, texts in wordings.items()}
    affirmative = [label for label, phrase in phrases.items() if NEGATIONS.isdisjoint(phrase)]
    suffix: list[str] = []
    for word, other_word in zip(*map(reversed, phrases.values()), strict=False):
        if word != other_word or word in _ARTICLES:
            break
        suffix.insert(0, word)
    return (tuple(suffix), affirmative[0]) if suffix and len(affirmative) == 1 else None


def _is_everyday_use(phrase: Phrase, before: Phrase, after: Phrase) -> bool:
    if len(phrase) > 1:
        return False
    if _CJK_CHARACTER.match(phrase[0]):  # one character is part of too many words
        return bool(before) or after[:1] not in ((), ("的",))
    if phrase[0] in _EVERYDAY_WORDS or phrase[0].lstrip("+-").isdigit():
        return bool(after) and after[0] not in _AFTER_EVERYDAY_WORD
    return False


def _has_negation(scope: Phrase) -> bool:
    is_negated = False
    for word, next_word in zip(scope, (*scope[1:], ""), strict=False):
        if word in _CONTRASTS:
            is_negated = False
        elif word in NEGATIONS and next_word not in _NEGATION_IDIOMS:
            is_negated = not is_negated
    return is_negated


def _is_unresolved(scope: Phrase, before: Phrase, after: Phrase) -> bool:
    """Return whether the words around a label may negate it in a way that is not interpreted."""
    qualifiers = _UNRESOLVED_BEFORE.intersection(scope[-4:])
    if qualifiers and not (qualifiers == {"doubt"} and "no" in scope):
        return True
    if scope[-2:] == ("anything", "but") or _UNRESOLVED_AFTER.match(" ".join(after)):
        return True
    context = " ".join(word for word in before + after if word[0].isalnum())
    if _FOREIGN_NEGATION.search(context):
        return True
    if not context or not _KNOWN_LANGUAGE_WORDS.isdisjoint(before + after):
        return False
    if (
        _ENGLISH_SUFFIX.search(context)
        or not NEGATIONS.isdisjoint(before)
        or _CJK_CHARACTER.search(context)
    ):
        return False
    return bool(before) or not context.isascii()
