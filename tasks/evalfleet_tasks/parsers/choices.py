"""The option that a reply to a multiple-choice question selects."""

import re
from collections.abc import Iterator, Sequence

from evalfleet_tasks.parsers.answer_parser import AnswerParser
from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.parsers.evidence import NO_ANSWERS, UNUSABLE, Answers, Candidate, Strength
from evalfleet_tasks.parsers.mentions.option_mentions import (
    WORD_AFTER_LETTER,
    Mention,
    OptionIndex,
    normalize_option,
    remove_markup,
)
from evalfleet_tasks.parsers.structure.prose import Prose

_LETTER_ALONE = re.compile(r"(?:option |choice |选项?)?\(?([a-z])\)?[.:。]?", re.I)
_LEADING_LETTER = re.compile(
    r"(?:- )?(?:(?i:(?:the )?(?:option|choice|letter)):? |选项?)?"
    r"(?:\(([A-Za-z])\)|([A-Za-z])\)|([A-Z])(?:[.:](?![A-Za-z]\.)|(?![A-Za-z0-9'’+#°-])))"
)
_FIRST_CLAUSE = re.compile(
    r"([^,.]{2,100})(?:\.(?= [A-Z])"
    r"|,(?= (?:as|because|since|which|the|it|there)\b))"
)
_TEXT_THEN_LETTER = re.compile(r"(.{1,200}?) \(([A-Z])\)(?!,? (?:and|or) )")
_DELIMITED_REST = re.compile(r" *(?:$|\n|[,、。;]|[-–—(] ?| (?:because|as|since) )")
_FURTHER_LETTER = re.compile(
    r"(?:[ ,/&、]|and\b|or\b|和|或){1,6}(?:option )?\(?[A-Z](?:$|[^\w '’-]| (?:and|or|are) )"
)
_FURTHER_OPTION = re.compile(r"[^\n.]{0,80}?(?:,| and| or) (?:[Oo]ption )?\(?[A-Z]\)")
_NEXT_LIST_ITEM = re.compile(r"(?:\s\(?|\n[- ]*(?:Option|Choice) )([A-Za-z])(?:[.):] |\)$)")
_REJECTION = re.compile(
    r"[ :,-]*(?:(?:is|are|would be|seems) (?:\w+ly |also )?(?:not|wrong|incorrect|unlikely|too"
    r"|less|ruled out)|\w+n't|cannot|(?:does|can|would) not|incorrect|wrong)\b|错|不",
    re.I,
)
_SELECTING_PREFIX = re.compile(
    r"(?:\b(?:is|be|are|was|choose|select|pick|go with|say|think|matches|correspond(?:s|ing) to"
    r"|closest to|listed as|match(?:es)? (?:\w+ly )?with|leaves(?: us with)?)|it's|[是为选])"
    r"(?:[:, ]|therefore|thus|indeed|most likely|likely|probably|clearly|the |an? )*"
    r"(?:(?:option|choice|letter|answer) )?\(?$",
    re.I,
)
_SELECTING_SUFFIX = re.compile(
    r"\)?(?: \([^()]*\))?,? (?:is|would be|seems(?: to be)?|appears to be) "
    r"(?:\w+ly )?(?:the |our |my )?"
    r"(?:\w+ )?(?:correct|right|best|most|answer|closest)\b"
    r"|\)? (?:best|correctly|most \w+ly) \w+s\b|项?是?正确"
)
_CONJUNCTION = re.compile(r"[ (),.:/]*+(?:(?:[^()]*\) )?(?:and|or)(?: option| choice)?[ (]*)?")
_CALCULATION = re.compile(r" ?[+*×÷=] ?\d| [-/] \d")
_NEGATION = re.compile(r"\b(?:not|no|neither|none|cannot|never|unlikely)\b|n't\b|不|错", re.I)
_DISAPPROVAL = re.compile(r"\b(?:incorrect|wrong|false|least|except)\b", re.I)
_DOUBT = re.compile(
    r"\b(?:tempting|distractor|whether|if|either|another|rule out|eliminate)\b", re.I
)
_INFERRED_LETTER = re.compile(r"(?:Therefore|Thus|Hence|So),? (?:option )?\(?([A-Z])\)?\.?")
_SELECTION_WORD = re.compile(
    r"\b(?:most \w+|best|correct|closest|answer|choose|select|pick|go with|option|choice)\b", re.I
)
_SUBORDINATE_CLAUSE = re.compile(
    r"^(?:while|although|though)\b[^,]*,"
    r"|,? (?=[abfirsw])(?:because|since|whereas|while|although|rather than"
    r"|instead of|as opposed to|followed by)\b[^,]*|, (?:as|not|unlike)\b[^,]*",
    re.I,
)
_MAX_CONCLUSION_DISTANCE = 5  # sentences from the end


def parse_choice(reply: ParserInput) -> str | None:
    """Return the letter of the selected option."""
    return ChoiceParser(reply.options, reply.question)(reply)


class ChoiceParser(AnswerParser):
    def __init__(self, options: Sequence[str], question: str) -> None:
        self._options = OptionIndex(options, question)
        self._question = question
        self._selections: dict[str, Answers] = {}

    def parse_exact(self, text: str) -> str | None:
        if len(text) == 1 and text in self._options.letters:
            return text
        plain = remove_markup(text)
        alone = _LETTER_ALONE.fullmatch(plain)
        if alone and alone[1] in self._options.letters:
            return alone[1]
        letters = self._options.match_text(plain)
        if letters:
            return letters[0] if len(letters) == 1 else self._options.match_verbatim(text)
        if alone:
            return alone[1].upper() if alone[1].upper() in self._options.letters else None
        leading = _LEADING_LETTER.match(plain)
        if leading:
            rest = plain[leading.end() :]
            if rest.startswith(" (") and rest.endswith(")"):
                rest = rest[2:-1]
            if _get_letter(leading) in self._options.match_text(rest):
                return _get_letter(leading)
        return self._options.match_verbatim(text)

    def parse_value(self, text: str, is_truncated: bool) -> Answers:
        return self._parse_leading_option(text, is_truncated, has_cue=True)

    def parse_opening(self, text: str, is_truncated: bool) -> Answers:
        answers = self._parse_leading_option(text, is_truncated, has_cue=False)
        return NO_ANSWERS if None in answers else answers

    def _parse_leading_option(self, text: str, is_truncated: bool, has_cue: bool) -> Answers:
        plain = remove_markup(text)
        line, newline, _ = plain.partition("\n")
        leading = _LEADING_LETTER.match(plain)
        # Without a cue, an unpunctuated first line is a heading unless it starts with a letter.
        may_be_whole_line = has_cue or leading or (newline and line.endswith("."))
        if may_be_whole_line and (newline or not is_truncated):
            letter = self.parse_exact(line)
            if letter and not (leading and _starts_list(letter, plain[len(line) :])):
                return {letter}
        if not leading:
            return self._parse_leading_text(line, has_cue)
        if not self._is_option_letter(leading, has_cue):
            return NO_ANSWERS
        return self._check_leading_letter(leading, has_cue)

    def _parse_leading_text(self, line: str, has_cue: bool) -> Answers:
        """Parse "Paris (B), since ..." and "No, it is shorter"."""
        if has_cue and (marked := _TEXT_THEN_LETTER.match(line)):
            return {marked[2]}.intersection(self._options.match_text(marked[1]))
        if has_cue and line.endswith(")"):  # "Computed tomography (CT)"
            return set(self._options.match_text(line.rpartition(" (")[0]))
        clause = _FIRST_CLAUSE.match(line)
        if clause and (has_cue or clause[0].endswith(".") or clause[1].lower() in ("yes", "no")):
            return set(self._options.match_text(clause[1]))
        return NO_ANSWERS

    def _is_option_letter(self, leading: re.Match[str], has_cue: bool) -> bool:
        """Return False if the letter that starts a text is a word, an initial or an enumerator."""
        marker, rest = leading[0], leading.string[leading.end() :]
        if marker[-1].isalpha() and not _DELIMITED_REST.match(rest):
            is_word = marker in ("A", "I") and WORD_AFTER_LETTER.match(rest)
            return has_cue and not is_word
        is_heading = marker.islower() or (marker.endswith(":") and len(marker) > len("(A):"))
        if is_heading and not has_cue and "\n" in rest:
            return False  # "a) ..." and "Option A: ..." start the first of several parts
        is_initial = marker.endswith(".") and rest[1:2].islower()
        return not (is_initial and self._options.shares_prefix(leading.string))

    def _check_leading_letter(self, leading: re.Match[str], has_cue: bool) -> Answers:
        """Return the letter unless the text after it rejects it or names another option."""
        letter, rest = _get_letter(leading), leading.string[leading.end() :]
        rest_of_line = rest.partition("\n")[0]
        owners = self._options.match_text(rest_of_line)
        if letter not in self._options.letters or (owners and letter not in owners):
            return UNUSABLE
        own_text = self._options.texts.get(letter, "")
        if own_text and normalize_option(rest_of_line).lower().startswith(own_text.lower()):
            rest = rest.lstrip()[len(own_text) :]
        elif _FURTHER_LETTER.match(rest):
            return UNUSABLE
        # After "Answer: (B)", a negative sentence is the option's own wording.
        is_rejected = _REJECTION.match(rest) and (not has_cue or leading[0][-1].isalpha())
        if is_rejected or _starts_list(letter, rest) or _FURTHER_OPTION.match(rest):
            return UNUSABLE
        return {letter}

    def parse_sentence(self, text: str) -> Answers:
        text = remove_markup(text)
        selected = self._find_selected(text)
        if selected:
            return selected
        text = _SUBORDINATE_CLAUSE.sub("", text)
        mentions = self._options.find_mentions(text)
        if mentions and self._is_negated(text, mentions):
            return UNUSABLE
        return {mention.letter for mention in mentions}

    def find_conclusion(self, prose: Prose) -> Answers:
        for sentence in reversed(prose.sentences[-_MAX_CONCLUSION_DISTANCE:]):
            if not sentence.is_assertion:
                continue
            if sentence.is_abstention and not _SELECTION_WORD.search(sentence.text):
                return NO_ANSWERS
            is_conclusion = sentence.is_conclusion or _SELECTION_WORD.search(sentence.text)
            if not is_conclusion or sentence.is_list_item:
                continue
            text = remove_markup(sentence.text)
            if (inferred := _INFERRED_LETTER.fullmatch(text)) and inferred[
                1
            ] in self._options.letters:
                return {inferred[1]}
            if selected := self._find_selected(text):
                return selected
        return NO_ANSWERS

    def find_emphasized(self, prose: Prose) -> Answers:
        """An option in bold in the middle of an analysis is only being discussed."""
        edges = dict.fromkeys(prose.sentences[:1] + prose.sentences[-2:])
        return super().find_emphasized(prose._replace(sentences=list(edges)))

    def find_weak_candidates(self, prose: Prose) -> Iterator[list[Candidate]]:
        sentences = [s for s in prose.sentences if s.is_assertion and not s.is_list_item]
        if len(prose.sentences) == 1 and sentences and not _DOUBT.search(sentences[0].text):
            yield [Candidate(self.parse_sentence(sentences[0].text), Strength.ASSERTION)]
            return
        texts = [remove_markup(sentence.text) for sentence in sentences]
        if any(map(self._find_selected, dict.fromkeys(texts[:1] + texts[-2:]))):
            yield [Candidate(self._find_selected(text), Strength.ASSERTION) for text in texts]
        if texts and not prose.is_excerpt:
            # "Paris is the capital. It lies on the Seine."
            whole_text = remove_markup(prose.text)
            mentions = self._options.find_mentions(whole_text)
            is_subject = mentions and mentions[0].start <= len("The ")
            if is_subject and not self._is_negated(whole_text, mentions):
                yield [Candidate({mention.letter for mention in mentions}, Strength.MENTION)]

    def _find_selected(self, sentence: str) -> Answers:
        """Return the options that `sentence` selects, as in "it is (B)" or "B is correct"."""
        if sentence not in self._selections:
            main_clause = _SUBORDINATE_CLAUSE.sub("", sentence)
            self._selections[sentence] = self._parse_selection(main_clause)
        return self._selections[sentence]

    def _parse_selection(self, sentence: str) -> Answers:
        mentions = self._options.find_mentions(sentence)
        selected: set[str | None] = set()
        for index, mention in enumerate(mentions):
            before = sentence[: mention.start]
            is_predicate = _SELECTING_PREFIX.search(before[-40:])
            if not is_predicate and not _SELECTING_SUFFIX.match(sentence, mention.end):
                continue
            if _DOUBT.search(before) or _REJECTION.match(sentence, mention.end):
                continue
            if _CALCULATION.match(sentence, mention.end):
                continue
            is_negative = _DISAPPROVAL.search(before) or _NEGATION.search(before[-40:])
            if is_negative and not self._asks_for_exception():
                continue
            selected.add(mention.letter)
            for other in mentions[max(0, index - 1) : index + 2]:
                gap = sentence[min(mention.end, other.end) : max(mention.start, other.start)]
                if other != mention and _CONJUNCTION.fullmatch(gap):
                    selected.add(other.letter)
        return selected

    def _asks_for_exception(self) -> bool:
        request = self._question[-300:]
        return bool(_DISAPPROVAL.search(request) or re.search(r"\bnot\b", request, re.I))

    def _is_negated(self, text: str, mentions: list[Mention]) -> bool:
        for mention in reversed(mentions):
            text = text[: mention.start] + text[mention.end :]
        return bool(_NEGATION.search(text) or _DISAPPROVAL.search(text))


def _get_letter(match: re.Match[str]) -> str:
    return (match[1] or match[2] or match[3]).upper()


def _starts_list(letter: str, rest: str) -> bool:
    """Return whether `rest`, the text after option `letter`, goes on to list the next option."""
    item = _NEXT_LIST_ITEM.search(rest)
    if not item or item[1].upper() != chr(ord(letter) + 1):
        return False
    lines_between = rest[: item.start() + 1].split("\n")[1:]
    if letter == "A":
        return not any(line.rstrip().endswith(":") for line in lines_between)
    return len(lines_between) == 1 and not lines_between[0].strip()
