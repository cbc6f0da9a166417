"""Textual normalization and splitting of LaTeX expressions. Imports no SymPy."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

from evalfleet_tasks.normalization import normalize_notation

_TEXT_COMMAND = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox)\s*"
_UNICODE_TO_LATEX = str.maketrans(
    {
        "π": r"\pi ",
        "∞": r"\infty ",
        "×": r"\times ",
        "·": r"\cdot ",
        "÷": r"\div ",
        "±": r"\pm ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "∪": r"\cup ",
        "°": r"^\circ ",
        "√": r"\sqrt ",
    }
)
_SCALE_EXPONENTS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE_WORD = re.compile(rf"(?<=\d)\s*(?:{_TEXT_COMMAND}\{{\s*)?({'|'.join(_SCALE_EXPONENTS)})\b")
_REPEATING_DECIMAL = re.compile(r"(\d{0,50})\.(\d{0,50})\\(?:overline|bar) ?\{(\d{1,50})\}")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\[()\[\]](?<!\\\\.)|\\?\$|\\displaystyle|\\(?:left|right)(?![a-z])\.?", ""),
        (r"(?<=\d)(?:\{,\}|,\\!\s*|\\,)(?=\d{3}(?!\d))", ""),
        (r"(?:(?<=frac\{)|(?<=\}\{))(\d{1,3}),(\d{3})(?:,(\d{3}))?(?=\})", r"\1\2\3"),
        (r"(?<!\\)\\(?:[,;:! ]|q?quad\b)|~", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"(?<![\w.])(\d+) (\d+)/(\d+)(?![\w.])", r"\1\\frac{\2}{\3}"),
        (r"\*\*", "^"),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (r"(?<![\\A-Za-z])(sqrt|pi|sin|cos|tan|ln|log)(?![A-Za-z])", r"\\\1"),
        (r"(\\sqrt|\^) ?\(([^()]*)\)", r"\1{\2}"),
        (r"\\sqrt +(\d+)", r"\\sqrt{\1}"),
        (r"\^(-?\d+\.\d+|-\d+)", r"^{\1}"),
        (r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)$", r"\1\\times 10^{\2}"),
        (rf"\s*(?:{_TEXT_COMMAND}\{{\s*percent\s*\}}|\bpercent\b|\\?%)", r"\\%"),
        (rf",?\s*(?:{_TEXT_COMMAND}\{{\s*(?:and|or)\s*\}}|(?<= )(?:and|or)(?= ))\s*", ", "),
        (r"\s+", " "),
        (r"^ |[ .]+$", ""),
    )
]
_GROUPED_NUMBER = re.compile(r"(?:[a-z] ?= ?)?-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?(?![^\\ ])[^,]*")
_SPACE_GROUPED_NUMBER = re.compile(r"-?[1-9]\d{0,2}(?: \d{3})+(?:\.\d+)?")
_RATIONAL = re.compile(r"-?(?:\d{1,99}(?:\.\d{1,11})?|\.\d{1,11}|\d{1,99}/[1-9]\d{0,99})")
_INTEGER_FRACTION = re.compile(r"^(-?)\\frac\{(\d+)\}\{(\d+)\}$")

_UNIT = re.compile(
    rf"(?<=[\w}})]) ?{_TEXT_COMMAND}\{{ ?(?P<marked>[A-Za-z][A-Za-z ./]*)\}}(?:\^\{{?[23]\}}?)?$"
    r"|(?<=[\d}]) (?P<plain>(?:[a-z]{4,}|[ckm]m|kg|ft|mph|sq)(?: [a-z]{2,})?)(?:\^\{?[23]\}?)?$"
)
_NOT_A_UNIT = re.compile(r"\b(?:or|and|not|than|more|less|least|most|dozen|squared|cubed|[eix])\b")
_UNIT_SPELLINGS = {
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "in": "inch inche",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "g": "gram",
    "kg": "kilogram",
    "lb": "pound",
    "oz": "ounce",
    "s": "sec second",
    "min": "minute",
    "h": "hr hour",
    "day": "",
    "week": "",
    "month": "",
    "year": "yr",
    "cent": "",
    "dollar": "",
    "am": "",
    "pm": "",
}
_CANONICAL_UNITS = {
    spelling: unit
    for unit, spellings in _UNIT_SPELLINGS.items()
    for spelling in (unit, *spellings.split())
}


class Collection(NamedTuple):
    """A comma-separated sequence. `brackets` is `()`, `[)`, `{}` and so on, or empty."""

    brackets: str
    elements: list[str]


def normalize_latex(source: str) -> str:
    """Remove delimiters and spacing commands, and rewrite plain-text notation as LaTeX."""
    source = normalize_notation(source).translate(_UNICODE_TO_LATEX)
    source = _SCALE_WORD.sub(_expand_scale_word, source)
    source = _REPEATING_DECIMAL.sub(_expand_repeating_decimal, source)
    for pattern, replacement in _REWRITES:
        source = pattern.sub(replacement, source)
    if _GROUPED_NUMBER.fullmatch(source):
        return source.replace(",", "")
    if _SPACE_GROUPED_NUMBER.fullmatch(source):
        return source.replace(" ", "")
    return source


def _expand_scale_word(match: re.Match[str]) -> str:
    factor = rf"\times 10^{{{_SCALE_EXPONENTS[match[1]]}}}"
    has_open_text_command = "{" in match[0]
    return factor + r"\text{" if has_open_text_command else factor


def _expand_repeating_decimal(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    numerator = int(whole + fixed + period) - int(whole + fixed or "0")
    denominator = (10 ** len(period) - 1) * 10 ** len(fixed)
    return rf"\frac{{{numerator}}}{{{denominator}}}"


def get_canonical_text(source: str) -> str:
    """Return `source` without text commands or insignificant spaces, for string comparison."""
    source = re.sub(_TEXT_COMMAND + r"\{([^{}]*)\}", r"\1", source)
    source = re.sub(r"([_^])\{(\w)\}", r"\1\2", source)
    source = re.sub(r"(?<!\d) | (?!\d)", "", source)
    return re.sub(r"^\(([A-Za-z])\)$", r"\1", source)


def is_natural_language(source: str) -> bool:
    """Return whether `source` is words, which SymPy would read as a commutative product."""
    text = get_canonical_text(source)
    if not all(unicodedata.category(character)[0] in "LM" for character in text):
        return False
    if re.match(_TEXT_COMMAND, source):
        return True
    is_monomial = list(text) == sorted(text) or not re.search("[aeiou]", text, re.I)
    return not is_monomial


def parse_rational(source: str) -> Fraction | None:
    """Return the value of an integer, a short decimal or a fraction of integers, else None."""
    source = _INTEGER_FRACTION.sub(r"\1\2/\3", source)
    return Fraction(source) if _RATIONAL.fullmatch(source) else None


def split_unit(source: str) -> tuple[str, str | None]:
    """Return `source` without its trailing unit, and the unit's canonical name if it has one."""
    match = _UNIT.search(source)
    if not match:
        return source, None
    unit = (match["marked"] or match["plain"]).lower().replace(".", "").strip()
    if _NOT_A_UNIT.search(unit):
        return source, None
    canonical = _CANONICAL_UNITS.get(unit) or _CANONICAL_UNITS.get(unit.removesuffix("s"))
    return source[: match.start()].strip(), canonical


def split_collection(source: str) -> Collection | None:
    """Split a tuple, interval, set or bare list at its top-level commas; None if it is none."""
    elements = _split_at_commas(source)
    if elements and len(elements) > 1:
        return Collection("", elements)
    match = re.fullmatch(r"(\\?\{|[(\[]|\\langle)(.+?)(\\?\}|[)\]]|\\rangle)", source)
    if not match or not (elements := _split_at_commas(match[2])):
        return None
    brackets = (match[1] + match[3]).replace(r"\langle\rangle", "()").replace("\\", "")
    if len(elements) == 1 and brackets != "{}":
        return None
    return Collection(brackets, elements)


def _split_at_commas(source: str) -> list[str] | None:
    """Return None if `source` closes a bracket that it did not open."""
    elements, depth, start = [], 0, 0
    for match in re.finditer(r"([(\[{]|\\langle)|([)\]}]|\\rangle)|,", source):
        if match[1]:
            depth += 1
        elif match[2]:
            depth -= 1
            if depth < 0:
                return None
        elif depth == 0:
            elements.append(source[start : match.start()].strip())
            start = match.end()
    return [*elements, source[start:].strip()]
