"""The options that a reply selects, where an item may have several right ones."""

import re
from collections.abc import Iterator, Sequence

from evalfleet_tasks.parsers.choices import parse_choice
from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.parsers.mentions.option_mentions import OptionIndex, normalize_option
from evalfleet_tasks.parsers.sets.lists import NEGATION, Members, find_members, remove_markup
from evalfleet_tasks.parsers.sets.set_parser import SetParser

_LETTER = re.compile(
    r"(?i:(?:the )?(?:option|choice|letter|statement)s? |选项?)?"
    r"(?:\(([A-Za-z])\)|([A-Za-z])\)|([A-Z])(?![A-Za-z0-9'+#°/-])|([a-z])(?=$|[,;.]| and ))"
)
_LETTER_RUN = re.compile(
    r"(?<![A-Za-z0-9])(?:\([A-Z]{2,}\)|[A-Z](?: ?[A-Z])+|\([A-Z]\)(?: ?\([A-Z]\))+)(?![A-Za-z0-9'])"
)
_LONE_CAPITAL = re.compile(r"(?<![\w'])(?!I )[A-Z](?![\w'])")
_LISTED_LETTER = re.compile(r"(?:[,;] |and )([A-Z])\.")
_TEXT_OPENING = re.compile(r"[.:]? ?(?:[-–—] |(\())?")
_TEXT_END = re.compile(r"(?![A-Za-z0-9]|[-./]\w|,\d{3})")
_OPEN_ENDED = re.compile(r"\b(?:and|also|both|all|except|others?|as well)\b|[和及与、]", re.I)


def parse_choice_set(reply: ParserInput) -> str | None:
    """Return the letters of the selected options in alphabetical order, such as `AC`."""
    vocabulary = OptionVocabulary(reply.options, reply.question)
    reading = SetParser(vocabulary).read_reply(reply)
    if reading or reply.is_truncated:
        return "".join(sorted(reading.members)) if reading and reading.members else None
    # The parser of one option knows more wordings, but would overlook a second option.
    mentioned = {*find_members(reply.text, vocabulary), *_LONE_CAPITAL.findall(reply.text)}
    if len(mentioned) > 1 or _OPEN_ENDED.search(reply.text):
        return None
    return parse_choice(reply)


class OptionVocabulary:
    def __init__(self, options: Sequence[str], question: str) -> None:
        self._index = OptionIndex(options, question)
        self.members = list(self._index.letters)
        texts = {letter: remove_markup(text) for letter, text in self._index.texts.items()}
        self._texts = {letter: normalize_option(text) for letter, text in texts.items() if text}

    def match_element(self, text: str, start: int) -> tuple[Members, int] | None:
        """Match a letter, letters such as `AC`, an option's text, or a letter with its text."""
        by_letter = self._match_letters(text, start)
        owners, end = self._match_text(text, start)
        if not owners or (by_letter and by_letter[1] >= end and len(by_letter[0]) == 1):
            return by_letter
        if by_letter and by_letter[1] >= end and by_letter[0] != set(owners):
            return None  # `AC` is also the text of an option
        return (frozenset(owners), end) if len(owners) == 1 else None

    def find_mentions(self, text: str) -> Iterator[tuple[str, int, int]]:
        yield from self._index.find_mentions(text)
        for run in _LETTER_RUN.finditer(text):
            yield from ((letter, *run.span()) for letter in self._parse_run(run[0]))
        for listed in _LISTED_LETTER.finditer(text):
            if listed[1] in self.members:
                yield listed[1], *listed.span(1)

    def _match_letters(self, text: str, start: int) -> tuple[Members, int] | None:
        run = _LETTER_RUN.match(text, start)
        if run and (letters := self._parse_run(run[0])):
            return letters, run.end()
        word = text.removesuffix(".")
        if start == 0 and word.isascii() and word.islower() and list(word) == sorted(word):
            letters = self._parse_run(word.upper())
            if len(letters) == len(word):
                return letters, len(word)
        marker = _LETTER.match(text, start)
        letter = marker[marker.lastindex or 0].upper() if marker else ""
        if not marker or letter not in self.members:
            return None
        end = marker.end()
        opening = _TEXT_OPENING.match(text, end)
        assert opening
        owners, text_end = self._match_text(text, opening.end())
        if letter in owners and (not opening[1] or text.startswith(")", text_end)):
            return frozenset(letter), text_end + bool(opening[1])
        rest = text[end:]
        if marker[0].endswith(")") and re.match(r" (?!and |or |is |are )\w", rest):
            is_paraphrase = not NEGATION.search(rest) and find_members(rest, self) <= {letter}
            end = len(text) if is_paraphrase else end
        return frozenset(letter), end

    def _match_text(self, text: str, start: int) -> tuple[list[str], int]:
        """Return the options whose text is the longest one at index `start`, and its end."""
        matches = {
            letter: option
            for letter, option in self._texts.items()
            if text[start : start + len(option)].lower() == option.lower()
            and _TEXT_END.match(text, start + len(option))
        }
        length = max(map(len, matches.values()), default=0)
        longest = [letter for letter in matches if len(matches[letter]) == length]
        same_case = [letter for letter in longest if text.startswith(matches[letter], start)]
        return same_case or longest, start + length

    def _parse_run(self, run: str) -> Members:
        """Return the letters of `AC` or `A C`, and none for a word such as `BAD`."""
        letters = re.findall("[A-Z]", run)
        is_word = len(letters) > 2 and run.isalpha() and letters != sorted(letters)
        is_valid = len(set(letters)) == len(letters) and set(letters) <= set(self.members)
        return frozenset(letters if is_valid and not is_word else ())
