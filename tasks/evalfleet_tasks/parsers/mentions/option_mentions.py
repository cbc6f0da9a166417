"""The options of a multiple-choice item, and their occurrences in a text."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from string import ascii_uppercase
from typing import NamedTuple

from evalfleet_tasks.parsers.structure.sentences import to_lowercase

_MARKUP = re.compile(r"[*_`$\"“”{}\[\]【】]|\\(?:text|math|boxed)\w*|\\[()\[\] ]|</?\w{1,9}>")
_MARKUP_START = re.compile(r"[*_`$\"“”{}\[\]【】\\<]")
WORD_AFTER_LETTER = re.compile(r" (?!(?:is|and|or|because|as|since|would|seems)\b)[a-z\d]")
_LETTER_MENTION = re.compile(
    r"[A-Z](?<![A-Za-z0-9'’°/-].)(?![A-Za-z0-9'’+#/-]|\.[A-Za-z]|\. [a-z])"
)
_LETTER_MARKER = re.compile(r"(?:\(|[Oo]ption |[Cc]hoice |[Aa]nswer |[Ll]etter |选项?)$")
_NAMED_BY_LETTER = re.compile(
    r"(?i:vitamin|hepatitis|type|group|class|point|figure|factor|protein|grade|stage|plan) $"
)
_LISTED_OPTION = re.compile(r"^\(?([A-Z])[.)] +(.+)", re.M)


class Mention(NamedTuple):
    letter: str
    start: int
    end: int


class OptionIndex:
    def __init__(self, options: Sequence[str], question: str) -> None:
        self._options = options
        self._question = question
        self.letters = ascii_uppercase[: len(options)]

    @cached_property
    def texts(self) -> dict[str, str]:
        """The normalized text of each option by letter, from the question if it lists them."""
        texts = dict(zip(self.letters, self._options, strict=False))
        if not any(self._options):
            texts = dict(_LISTED_OPTION.findall(self._question))
        texts = {letter: normalize_option(remove_markup(text)) for letter, text in texts.items()}
        return {letter: text for letter, text in texts.items() if text}

    @cached_property
    def _letters_by_text(self) -> dict[str, list[str]]:
        """The letters of the options with each lowercase text, from the longest text down."""
        letters: dict[str, list[str]] = {}
        for letter, text in sorted(self.texts.items(), key=lambda item: -len(item[1])):
            letters.setdefault(text.lower(), []).append(letter)
        return letters

    def match_verbatim(self, text: str) -> str | None:
        """Return the letter of the one option equal to `text`, such as `[1]` beside `{1}`."""
        if not text or self._options.count(text) != 1:
            return None
        index = self._options.index(text)
        return self.letters[index : index + 1] or None

    def find_mentions(self, text: str) -> list[Mention]:
        """Return the options that `text` names by letter or by text, in order."""
        mentions: list[Mention] = []
        remaining = to_lowercase(text)
        for needle in self._letters_by_text:
            start = remaining.find(needle) if len(needle) > 1 or needle.isdigit() else -1
            while start >= 0:
                end = start + len(needle)
                if _is_whole_phrase(remaining, start, end):
                    letters = self.match_text(text[start:end])
                    mentions += [Mention(letter, start, end) for letter in letters]
                    remaining = remaining[:start] + "\0" * len(needle) + remaining[end:]
                start = remaining.find(needle, end)
        for match in _LETTER_MENTION.finditer(text):
            is_in_option = remaining[match.start()] == "\0"
            if match[0] in self.letters and not is_in_option and _is_option_letter(match):
                mentions.append(Mention(match[0], *match.span()))
        return sorted(mentions, key=lambda mention: mention.start)

    def match_text(self, text: str) -> list[str]:
        """Return the letters of the options equal to `text`, ignoring case only if none is."""
        text = (
            normalize_option(text).lstrip(":-–— ") if text[:1] in " :" else normalize_option(text)
        )
        letters = self._letters_by_text.get(text.lower(), [])
        return [letter for letter in letters if self.texts[letter] == text] or letters

    def shares_prefix(self, text: str) -> bool:
        """Return whether `text` starts like an option's text, as "E. coli" may."""
        return any(option[:6] == text[:6] for option in self.texts.values())


def _is_whole_phrase(text: str, start: int, end: int) -> bool:
    before, after = text[start - 1 : start], text[end : end + 2]
    if not text[start].isascii():
        return True
    if after[:1] == "-" and after[1:].isalpha():
        return False  # "penicillin-resistant"
    if before.isalnum() or after[:1].isalnum() or before in (".", "-", "/", "^"):
        return False
    return not (after[:1] in ".,/" and after[1:].isdigit())


def _is_option_letter(match: re.Match[str]) -> bool:
    """Return False for the words "A" and "I", units, variables and names such as "vitamin C"."""
    text = match.string
    before = text[max(0, match.start() - 12) : match.start()]
    if before.endswith("(") and before[-2:-1].isalnum() and before.isascii():
        return False  # "P(A)"
    if _LETTER_MARKER.search(before):
        return True
    if _NAMED_BY_LETTER.search(before) or before.rstrip()[-1:].isdigit():
        return False
    if text.startswith(("=", " =", "("), match.end()):
        return False
    may_be_word = match[0] == "I" or (match[0] == "A" and before.rstrip(" ")[-1:] in ".!?:\n")
    return not (may_be_word and WORD_AFTER_LETTER.match(text, match.end()))


def remove_markup(text: str) -> str:
    text = unicodedata.normalize("NFKC", text)
    return (_MARKUP.sub("", text) if _MARKUP_START.search(text) else text).strip()


def normalize_option(text: str) -> str:
    return " ".join(text.split()).strip("'").rstrip(".。")
