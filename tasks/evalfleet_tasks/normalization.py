"""Unicode normalization and tokenization for comparing text."""

import re
import unicodedata
from functools import lru_cache

import regex  # type: ignore[import-untyped]

from evalfleet_schemas.unicode_ranges import UNSPACED_SCRIPTS

# Full- and half-width letters and digits, ligatures, Arabic presentation forms and CJK radicals.
_PRESENTATION_FORMS = regex.compile(
    "[\u2f00-\u2fdf\ufb00-\ufdff\ufe70-\ufefc\uff10-\uff19\uff21-\uff3a\uff41-\uff5a\uff66-\uffdc]+"
)
# Soft hyphen, tatweel, zero-width characters, direction marks and variation selectors.
_INVISIBLE = regex.compile(
    "[\u00ad\u061c\u0640\u200b-\u200f\u202a-\u202e\u2060\u2066-\u2069\ufe00-\ufe0f\ufeff]"
)
_THAI_SARA_AM = regex.compile("\u0e4d([\u0e48-\u0e4b]?)\u0e32")
_SUPERSCRIPT = regex.compile("[⁺⁻]?[⁰¹²³⁴-⁹]+")
_BEFORE_VULGAR_FRACTION = regex.compile(r"(?<=\d)(?=[¼-¾⅐-⅞])")
_NON_ASCII_DIGIT = re.compile(r"[^\D0-9]")
_ASCII_EQUIVALENTS = str.maketrans("−‐‑‒–⁄∕٫٬", "-----//.,")

_UNSPACED_CHARACTER = regex.compile(rf"[{UNSPACED_SCRIPTS}]\p{{M}}*")
_SPACED_WORD = regex.compile(rf"[^\W{UNSPACED_SCRIPTS}]+")
_ALPHANUMERIC_RUN = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*")

_VARIABLE = r"(?<![a-z])[xyz](?![a-z])"
_LONE_LETTER = r"(?<![a-z'’])[a-z](?![a-z])"
_OPERAND_END = rf"(?:[\d)}}]|{_LONE_LETTER})"
_OPERAND_START = rf"(?:[\d(\\]|{_LONE_LETTER})"
_NUMBER = r"-?(?:[\d.]+|∞|\\infty)"
_SPACED_OPERATOR = regex.compile(
    rf"(?= ?[-+*/^=<>])(?<={_OPERAND_END}) ?([-+*/^=<>]) ?(?=-?{_OPERAND_START})"
)
_THOUSANDS = regex.compile(r"(?<![\d.,])\d{1,3}(?:,\d\d)*(?:,\d{3})+(?!\d)")
_BARE_DECIMAL_POINT = regex.compile(r"\.(?=\d)(?<![\w.]\.)")
_SIGNIFICANT_PUNCTUATION = "|".join(
    (
        r"(?<=\d)[.:](?=\d)",  # 3.5, 3:45
        rf"(?<=[\d)}}]|{_VARIABLE})-(?=[\d(\\]|{_VARIABLE})",  # 1-2, x-1; not F-16 or 3-D
        rf"(?<={_LONE_LETTER})-(?={_LONE_LETTER})",  # a-b
        rf"(?<![\w-])-(?=\p{{Sc}}?[\d(\\√π∞]|{_LONE_LETTER})",  # -5, -$5, -x
        rf"(?<=[{UNSPACED_SCRIPTS}])-(?=\d)",
        r"-(?=[.)]?$)(?<=\b[a-z]{1,2}-)",  # the grade A-, the blood type O-
        r"(?<=[\w)}+])\+|\+(?=[a-z(\\])",  # C++, x+1; not the sign of +5
        r"(?<=[a-z])#",  # C#
        rf"(?<={_OPERAND_END})(?:\*\*?|/)(?=-?{_OPERAND_START})",  # 2*3, 1/x
        r"(?<=[\w)}])\^",
        r"(?<![-=])[<>]=?(?= ?[-$]?\d)|(?<=\w)[<>!]?=(?=\S)",  # <5, x=1
        rf"(?<={_OPERAND_END})[<>](?={_OPERAND_START})",
        r"\)(?=[-+*/^(]\S)|(?<=[-+*/^])\(",  # (x+1)^2
        rf"\[(?={_NUMBER}, ?{_NUMBER}[\])])|(?<=[\[(]{_NUMBER}, ?{_NUMBER})\]",  # [2,5)
    )
)
_ANY_PUNCTUATION = r"[\p{P}$+<=>^`|~]"
_PUNCTUATION = regex.compile(
    rf"(?={_ANY_PUNCTUATION})(?:(?P<significant>{_SIGNIFICANT_PUNCTUATION})|.)"
)
_REMOVED = "\0"
_BETWEEN_DIGITS = regex.compile(rf"(?<=\d){_REMOVED}+(?=\d)")
_TOKEN_END = rf"{_REMOVED}*(?!\S)"
# `A` is a name, not an article, in "vitamin A", "A, B", "A and B" and "a b c".
_ARTICLE = regex.compile(
    rf"(?<!\S){_REMOVED}*(?:(?:an|the){_TOKEN_END}|a(?= (?!(?:and|or|[a-z]){_TOKEN_END})))"
)


def normalize_unicode(text: str) -> str:
    """Map different encodings of the same letters and digits to one. Punctuation is unchanged."""
    if text.isascii():
        return text
    text = _PRESENTATION_FORMS.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    text = _THAI_SARA_AM.sub("\\1\u0e33", _INVISIBLE.sub("", text))
    return unicodedata.normalize("NFC", text)


def normalize_notation(text: str) -> str:
    """Apply NFKC, and use ASCII digits and dashes, without turning `2³` into `23`."""
    if text.isascii():
        return text
    text = _SUPERSCRIPT.sub(r"^\g<0>", text)
    text = _BEFORE_VULGAR_FRACTION.sub(" ", text)
    text = normalize_unicode(unicodedata.normalize("NFKC", text)).translate(_ASCII_EQUIVALENTS)
    return _NON_ASCII_DIGIT.sub(lambda match: str(int(match[0])), text)


def fold_text(text: str) -> str:
    """Return a key that ignores letter case, repeated whitespace and Unicode form."""
    return " ".join(normalize_notation(text).casefold().split())


def segment_unspaced(text: str) -> str:
    """Put spaces around each character, with its combining marks, of an unspaced script."""
    return text if text.isascii() else _UNSPACED_CHARACTER.sub(r" \g<0> ", text)


def is_mostly_unspaced(text: str) -> bool:
    """Return whether `text` has at least as many unspaced-script characters as other words."""
    character_count = len(_UNSPACED_CHARACTER.findall(text))
    return character_count > 0 and character_count >= len(_SPACED_WORD.findall(text))


def tokenize_words(text: str) -> list[str]:
    """Return lowercase runs of letters and digits: rouge-score's tokens, for any script."""
    return list(_ALPHANUMERIC_RUN.findall(segment_unspaced(normalize_unicode(text).lower())))


@lru_cache(maxsize=4096)
def tokenize_answer(text: str) -> tuple[str, ...]:
    """Return SQuAD's tokens, but keep the punctuation that distinguishes answers.

    The result is never empty: `A` and `?` are answers, and differ from each other.
    """
    text = " ".join(normalize_notation(text).lower().split())
    marked = _THOUSANDS.sub(lambda match: match[0].replace(",", ""), text)
    marked = _BARE_DECIMAL_POINT.sub("0.", marked)
    marked = _SPACED_OPERATOR.sub(r"\1", marked)
    marked = _PUNCTUATION.sub(lambda match: match["significant"] or _REMOVED, marked)
    marked = _BETWEEN_DIGITS.sub(" ", marked)
    for candidate in (_ARTICLE.sub(" ", marked), marked):
        if tokens := segment_unspaced(candidate.replace(_REMOVED, "")).split():
            return tuple(tokens)
    return (text,)
