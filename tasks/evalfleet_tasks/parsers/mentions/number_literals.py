"""The numbers written in a text, and whether each is complete or part of an expression."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

_SMALL_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
    " sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORD_VALUES = {word: value for value, word in enumerate(_SMALL_NUMBERS.split())} | {
    word: 10 * value for value, word in enumerate(_TENS.split(), 2)
}
_SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "lakh": 10**5,
    "crore": 10**7,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
    "百": 100,
    "千": 10**3,
    "万": 10**4,
    "萬": 10**4,
    "亿": 10**8,
    "億": 10**8,
}
_CURRENCY_SCALES = {"k": 10**3, "m": 10**6, "b": 10**9, "bn": 10**9}
_LITERAL = re.compile(
    r"(?=[-$€£¥\d.])(?:(?<![A-Za-z\d)%])(?P<minus>-) ?(?=[$€£¥]?[\d.]))?"
    r"(?P<currency>[$€£¥])?(?<![\d.A-Za-z_])"
    r"(?:(?P<whole>\d{1,99}) (?=\d{1,99}/\d))?"
    r"(?P<digits>\d{1,99}/[1-9]\d{0,99}"
    r"|(?:[1-9]\d{0,2}(?:(?:,\d{3}){1,30}|(?: \d{3}){1,30}(?!-))(?!\d)|\d{1,99}|(?=\.\d))"
    r"(?:\.\d{1,99})?(?:[eE][-+]?\d\d?)?)(?<=\d)(?!\d)",
    re.A,
)
_NUMBER_WORD = re.compile(
    r"\b(?=[efnostz][ehilnorw])"
    rf"(?:(?:{_TENS.replace(' ', '|')})[- ](?:{'|'.join(_SMALL_NUMBERS.split()[1:10])})"
    rf"|{'|'.join(_WORD_VALUES)})\b",
    re.I,
)
_WORD_FRAGMENT = re.compile(
    r"-|\s(?:of|and a|point|hundred|thousand|million|half|third|quarter|fourth|fifth)", re.I
)
_SCALE = re.compile(rf" {{0,2}}({'|'.join(_SCALES)})(?![a-z克米瓦卡分])", re.I)
_MAX_SCALED_VALUE = 10**18
_SCALED_REMAINDER = re.compile(r"(\d{1,4})([百千万萬])")
_SCALE_LETTER = re.compile(r"(bn|[kKMB])\b")
_OPERATOR = r"(?:[-+*/×÷·^]|\\(?:times|div|cdot|pm)|±)"
_OPERATOR_AFTER = re.compile(
    rf"[%°]?\)* ?(?:{_OPERATOR} ?[$€£(]*(?:-?\.?\d|\\|[√π])|[+*×^=]|- ?[a-z]\b|/[xyn]\b|x \d)"
    r"|,\d|\.\d|:\d|!(?=\S| [=a-z])|\(|[xyznabit]\b"
    r"| ?(?:\\(?:sqrt|pi|frac|ln|log|sin|cos)|[√π]|pi\b)"
    r"|' ?\d| (?:squared|cubed|factorial|to the power|times pi|and a (?:half|third|quarter))\b"
)
_OPERATOR_BEFORE = re.compile(
    r"(?:\d[,:']|[\d)%π] ?[-/] ?|\b[a-z] ?- ?|[/^_√] ?|[+*×÷·±] ?(?<!^[+*] )(?<!^\+)|\d x "
    r"|\\(?:sqrt|times|div|cdot|pm|ln|log|sin|cos|tan) ?|_\{?\w\}? "
    r"|\}\{|frac\{|(?:root|power) of |(?:sqrt|log|ln|sin|cos|tan)\()"
    r"[{(]?$"
)
_BOUND_BEFORE = re.compile(
    r"(?:[<>≤≥≠]=?|!=|\\[lgn]eq?|\b(?:not|than|least|most|over|under|above|below|between|up to)"
    r"|n't(?: be)?|not (?:be|equal to)|不是) ?$",
    re.I,
)
_DECIMAL_OR_GROUPED = re.compile(r"[1-9]\d{0,2}\.\d{3}")
# Words of languages that group thousands with a period.
_DECIMAL_COMMA_LANGUAGE = re.compile(
    r"\d ?(?:€|euros?\b)|\b(?:der|das|ist|sind|und|beträgt|antwort|el|los|es|respuesta|est|sont"
    r"|réponse|é|è|são|resposta|risposta|het|adalah)\b",
    re.I,
)
# Each pattern is only run on a text that contains one of its triggers.
_REWRITES = [
    (triggers, re.compile(pattern), replacement)
    for triggers, pattern, replacement in (
        ("{\\\u2009\u202f", r"(?<=\d)(?:\{,\}|\\,|,\\!|[\u2009\u202f])(?=\d{3})", ","),
        ("\\", r"\\[dt]?frac(?:\{(-?)(\d+)\}\{(\d+)\}|(\d)(\d))", r" \1\2\4/\3\5"),
        ("\\", r"\\(?:text\w*|math\w+|mbox|boxed)\{([^{}]*)\}", r"\1"),
        ("\\", r"\^\{?\\circ\}?|\\(?=[$%])|\\[()\[\]!]|\\(?:left|right|displaystyle)", ""),
        ("\\~", r"\\[,; ]|~", " "),
        ("\\", r"\\approx", "≈"),
        ("^²³", r"(?<=[a-z])(?:\^\{?[23]\}?|[²³])", ""),
        ("*`", r"\*\*(?:(?<!\d..)|(?!\d))|`", ""),
        ("⁰¹²³⁴⁵⁶⁷⁸⁹", r"[⁰¹²³⁴-⁹⁻]+", "^2"),
        ("¼½¾⅓⅔⅕⅖⅗⅘⅙⅚⅐⅑⅒⅛⅜⅝⅞", r"(?<=\d)(?=[¼-¾⅐-⅞])", " "),
        ("−–", r"[−–]", "-"),
    )
]
_TRIGGER = re.compile(f"[{re.escape(''.join(triggers for triggers, _, _ in _REWRITES))}]")
_SIGN_WORD = re.compile(r"(?:negative|minus(?:(?<=^minus)|(?<=is minus))) (?=\d)")
_NON_ASCII_DIGIT = re.compile(r"[^\D0-9]")


class NumberLiteral(NamedTuple):
    magnitude: str  # as an integer or a decimal, without its sign
    is_negative: bool
    is_usable: bool  # False for a part of an expression, a bound or an ambiguous format
    start: int
    end: int

    @property
    def value(self) -> str | None:
        if not self.is_usable:
            return None
        return f"-{self.magnitude}" if self.is_negative else self.magnitude


def normalize_numbers(text: str) -> str:
    """Rewrite LaTeX, Markdown and Unicode number formats in `text` as plain ASCII."""
    if present_triggers := set(_TRIGGER.findall(text)):
        for triggers, pattern, replacement in _REWRITES:
            if not present_triggers.isdisjoint(triggers):
                text = pattern.sub(replacement, text)
    text = _SIGN_WORD.sub("-", text)
    if text.isascii():
        return text
    text = unicodedata.normalize("NFKC", text).replace("⁄", "/").replace("٫", ".")
    return _NON_ASCII_DIGIT.sub(lambda digit: str(int(digit[0])), text)


def match_literal(text: str) -> NumberLiteral | None:
    """Return the number that the normalized `text` starts with."""
    if match := _LITERAL.match(text):
        return _parse_literal(match)
    match = _NUMBER_WORD.match(text)
    return _parse_word(match) if match else None


def find_literals(text: str) -> list[NumberLiteral]:
    """Return the numbers written with digits in the normalized `text`."""
    literals: list[NumberLiteral] = []
    for match in _LITERAL.finditer(text):
        if not literals or match.start() >= literals[-1].end:
            literals.append(_parse_literal(match))
    return literals


def find_number_words(text: str) -> list[NumberLiteral]:
    """Return the numbers below 100 that are spelled out in English."""
    return [_parse_word(match) for match in _NUMBER_WORD.finditer(text)]


def _parse_word(match: re.Match[str]) -> NumberLiteral:
    text, (start, end) = match.string, match.span()
    before = text[max(0, start - 14) : start]
    is_fragment = _WORD_FRAGMENT.match(text, end) or re.search("hundred|thousand", before)
    is_usable = not is_fragment and not _BOUND_BEFORE.search(before)
    value = sum(_WORD_VALUES.get(word, 0) for word in re.split("[- ]", match[0].casefold()))
    return NumberLiteral(str(value), False, is_usable, start, end)


def _parse_literal(match: re.Match[str]) -> NumberLiteral:
    text, (start, end) = match.string, match.span()
    digits = match["digits"].replace(",", "").replace(" ", "")
    value: int | Fraction = int(digits) if digits.isdigit() else Fraction(digits)
    value += int(match["whole"] or 0)
    is_usable = True
    if scale := _SCALE.match(text, end):
        while scale:
            value *= _SCALES.get(scale[1].lower(), 1)
            end = scale.end()
            scale = _SCALE.match(text, end) if value < _MAX_SCALED_VALUE else None
        while remainder := _SCALED_REMAINDER.match(text, end):
            value += int(remainder[1]) * _SCALES[remainder[2]]
            end = remainder.end()
        is_usable = not text[end : end + 1].isdigit()
    elif letter := _SCALE_LETTER.match(text, end):
        # Without a currency, "1.5M" may be molar and "300K" kelvin.
        is_usable = match["currency"] is not None
        value *= _CURRENCY_SCALES[letter[1].lower()]
        end = letter.end()
    if _DECIMAL_OR_GROUPED.fullmatch(digits) and _DECIMAL_COMMA_LANGUAGE.search(text):
        is_usable = False
    before = text[max(0, start - 14) : start]
    if before and (_OPERATOR_BEFORE.search(before) or _BOUND_BEFORE.search(before)):
        is_usable = False
    is_usable = is_usable and not _OPERATOR_AFTER.match(text, end)
    magnitude = str(value.numerator) if value.denominator == 1 else repr(float(value))
    return NumberLiteral(magnitude, bool(match["minus"] and value), is_usable, start, end)
