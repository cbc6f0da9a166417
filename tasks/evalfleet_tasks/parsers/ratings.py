"""The number that a reply gives as a rating or an estimate, such as `Score: 3.5 out of 5`."""

import re
from collections.abc import Iterator
from decimal import Decimal

from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.parsers.evidence import NO_ANSWERS, UNUSABLE, Answers, Candidate, Strength
from evalfleet_tasks.parsers.mentions.number_literals import find_literals, normalize_numbers
from evalfleet_tasks.parsers.mentions.number_sentences import NumberQuestion, Role, parse_claim
from evalfleet_tasks.parsers.numbers import NumberParser
from evalfleet_tasks.parsers.structure.fields import find_line_fields, remove_secondary_fields
from evalfleet_tasks.parsers.structure.prose import Prose

_NUMBER = r"-?(?:\d{1,30}(?:\.\d{1,30})?|\.\d{1,30})"
_RANGE = rf"{_NUMBER}(?: \([^()\n]{{1,40}}\))?(?: to | ?- ?|-to-)(?P<maximum>{_NUMBER})"
# Numbers that describe the scale or name a part of the input. `maximum` is the top of the scale.
_DESCRIPTIONS = [
    re.compile(pattern, re.I)
    for pattern in (
        rf",? ?\(?\b(?:on |using )?(?:an? |the )?scale (?:of |from )?{_RANGE}(?: \([a-z ]+\))?\)?",
        rf",? ?\b(?:on |using )(?:an? |the ){_RANGE}(?: [a-z]+)? scale\b",
        r",? ?\b(?:on |using )(?:an? |the )(?P<maximum>\d{1,3})-(?:point|star) scale\b",
        rf"(?<=[a-z*]) ?[(\[](?:from )?{_RANGE}[)\]](?=\**(?::| is))",
        rf" ?\(out of (?P<maximum>{_NUMBER})\)",
        rf",? ?\(?\b(?:where|with) {_NUMBER} (?:is|being|means|meaning|indicates|=) "
        r"(?:[^,.;:)\n]|, (?=(?:and )?\d+ (?:is|being|means)\b))*\)?",
        r"(?<=\bsentence) ?[12]\b(?!:)|(?<=\btext) ?[12]\b(?!:)",
    )
]
# A number that is marked as a rating by what follows it. A date such as 3/5/2020 is not one.
_SCALED_RATING = re.compile(
    rf"(?<![\w./])(?<!\d[ ,])(?P<value>{_NUMBER}|zero|one|two|three|four|five|six|seven|eight|nine)"
    rf"(?:(?: stars?| points?)?(?: ?/ ?| out of (?:a possible )?)(?P<maximum>{_NUMBER}|five|ten)"
    r"(?![\d/]|\.\d)(?: stars?| points?)?|[ -]stars?\b)",
    re.I,
)
_PLURAL_NOUN = re.compile(r" \w+s\b(?<! as)(?<! is)")
_QUALIFIER = re.compile(r"(?:\d ?(?:-|or|to|and)|\b(?:not|than|least|most)(?: an?)?) ?$")
_PLUS_SIGN = re.compile(r"(?:^|(?<=: )|(?<=is ))\+(?=\d)")
_PLAIN_NUMBER = re.compile(_NUMBER)
_PERCENTAGE = re.compile(rf"(?<![\w.])({_NUMBER}) ?%")
_DECIMAL_COMMA = re.compile(r"(?<![\d,.])(\d),(\d\d?)(?!\d|,\d)")
_WORD_MAXIMUMS = {"five": "5", "ten": "10"}
_RATING_PHRASE = re.compile(
    r"\b(?:(?:rate|rated|give|score|scored|assign|grade)(?: [a-z']+){0,5}?"
    r"|(?:score|rating|similarity|grade) (?:of|is|would be)|i(?:'d| would) (?:say|go with))"
    r"(?: (?:an?|as|at|about|around|approximately|roughly))* \**(?=-?\.?\d)",
    re.I,
)
_CLAUSE_END = re.compile(
    r"[*\"')\]]*(?:[.!,;:]?\s*$|[.!,;:]\s| ?[—(]| - \D| (?:because|since|as) )"
)
_MAX_TEXT_LENGTH = 2000  # of the end of a reply, in which phrases and fields are searched
_MAX_SMALL_SCALE = 10  # on a scale up to this, 3,5 is a decimal and 80% is not the number 80
_MIN_SCALE_MAXIMUM = 3  # 1/2 is a fraction
_OTHER_SCALE = "1 or 2"  # replaces a rating on another scale; the parser reads it as no one number


def parse_rating(reply: ParserInput, scale_maximum: float | None) -> str | None:
    """Return the rating as an integer or a decimal. `scale_maximum` is None if it is unknown."""
    if _PLAIN_NUMBER.fullmatch(reply.text) and not reply.is_truncated:
        return _parse_exact(reply.text)
    text, ratings = remove_scale(reply.text, scale_maximum)
    parser = RatingParser(reply.question, ratings, has_scale=scale_maximum is not None)
    return parser(reply._replace(text=text))


def remove_scale(text: str, scale_maximum: float | None) -> tuple[str, Answers]:
    """Return `text` with `4` in place of `4 out of 5`, and the ratings that had that form.

    The text is empty if it describes a scale whose top is not `scale_maximum`.
    """
    text = _PLUS_SIGN.sub("", normalize_numbers(text))
    if not text.lstrip().startswith(("{", "[", "```")):
        text = remove_secondary_fields(text)
    for pattern in _DESCRIPTIONS:
        maximums = {match.groupdict().get("maximum") for match in pattern.finditer(text)}
        if any(top and scale_maximum not in (None, float(top)) for top in maximums):
            return "", NO_ANSWERS
        text = pattern.sub("", text) if maximums else text
    if scale_maximum is not None and scale_maximum <= _MAX_SMALL_SCALE:
        text = _DECIMAL_COMMA.sub(r"\1.\2", text)
        text = _PERCENTAGE.sub(lambda match: _convert_percentage(match, scale_maximum), text)
    ratings: set[str | None] = set()

    def replace_rating(match: re.Match[str]) -> str:
        if match["maximum"]:
            maximum = float(_WORD_MAXIMUMS.get(match["maximum"].lower(), match["maximum"]))
            if scale_maximum is None and maximum < _MIN_SCALE_MAXIMUM:
                return match[0]
            if scale_maximum not in (None, maximum):
                return _OTHER_SCALE
        value = _parse_exact(match["value"])
        if not _PLURAL_NOUN.match(text, match.end()):  # as in "2 out of 5 words"
            is_qualified = _QUALIFIER.search(text, max(0, match.start() - 12), match.start())
            ratings.add(None if is_qualified else value)
        return value or _OTHER_SCALE

    return _SCALED_RATING.sub(replace_rating, text).lstrip(", "), ratings


def _parse_exact(text: str) -> str | None:
    return NumberParser("").parse_exact(text)


def _convert_percentage(match: re.Match[str], scale_maximum: float) -> str:
    """Return 0.8 for 80% on a scale up to 1. On other small scales it is no rating."""
    return format(Decimal(match[1]) / 100, "f") if scale_maximum == 1 else _OTHER_SCALE


class RatingParser(NumberParser):
    """Also reads `Score:` and `Rating:`, and prefers ratings to the other numbers of the prose."""

    accepts_label_keys = True

    def __init__(self, question: str, scaled_ratings: Answers, has_scale: bool) -> None:
        super().__init__(question)
        self._scaled_ratings = scaled_ratings
        self._has_scale = has_scale

    def parse_opening(self, text: str, is_truncated: bool) -> Answers:
        """Also accept a number that is the first clause, as in `4. Both mention 2 dogs.`"""
        answers = super().parse_opening(text, is_truncated)
        text = text.lstrip("*")
        literals = find_literals(text[:40])
        if answers or not literals or literals[0].start:
            return answers
        clause_end = _CLAUSE_END.match(text, literals[0].end)
        if not clause_end or (is_truncated and clause_end.end() == len(text)):
            return NO_ANSWERS
        if text.startswith("1. ") and len(text) > 3 and "\n" not in text:
            return {"1"}  # not a numbered list, which has further lines
        return self.parse_value(text, False)

    def find_conclusion(self, prose: Prose) -> Answers:
        # The prose may be a part of the reply, such as the text before an invented item.
        values = {literal.value for literal in find_literals(_join_sentences(prose))}
        ratings = self._scaled_ratings & (values | UNUSABLE)
        return ratings or self._find_phrases(prose) or super().find_conclusion(prose)

    def find_field_candidates(self, prose: Prose) -> list[Candidate]:
        fields = find_line_fields(_join_sentences(prose))
        return [
            Candidate(self.parse_field(field), Strength.FIELD)
            for field in fields
            if field.role in ("answer", "other")
        ]

    def find_weak_candidates(self, prose: Prose) -> Iterator[list[Candidate]]:
        """On a rating scale, a number that is followed by a word counts something else."""
        text = _join_sentences(prose)
        literals = find_literals(text)
        final_values = {one.value for one in literals if _CLAUSE_END.match(text, one.end)}
        for candidates in super().find_weak_candidates(prose):
            if self._has_scale:
                candidates = [one for one in candidates if one.answers <= final_values | UNUSABLE]
            yield candidates
        # Those leave out the input's numbers, which a rating can equal by chance.
        claim = parse_claim(text.rpartition("\n")[2], NumberQuestion(""), is_conclusion=False)
        if claim.role > Role.MODIFIER and claim.answers <= final_values:
            yield [Candidate(claim.answers, Strength.MENTION)]

    def _find_phrases(self, prose: Prose) -> Answers:
        """Return the numbers of phrases such as `I would rate it a 4`."""
        text = _join_sentences(prose)
        answers: set[str | None] = set()
        for phrase in _RATING_PHRASE.finditer(text):
            value = text[phrase.end() :].partition("\n")[0]
            literals = find_literals(value)
            is_negated = re.search(r"(?:not|n't|never) $", text[: phrase.start()])
            if literals and _CLAUSE_END.match(value, literals[0].end) and not is_negated:
                answers.update(self.parse_value(value, False))
        return answers


def _join_sentences(prose: Prose) -> str:
    """Return the end of the prose with one asserted sentence per line."""
    text = "\n".join(sentence.text for sentence in prose.sentences if sentence.is_assertion)
    return text[-_MAX_TEXT_LENGTH:]
