"""Shuffles an item's options, unless one of them refers to the others by position."""

import random
import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

_RELATIVE_REFERENCE = re.compile(
    r"""\b(all|none|both|neither|either|any|one|each|some|two|more)\s+(of\s+)?(the\s+|these\s+)?
        ((options?|choices?|answers?|statements?)\s+)?((listed|mentioned|given)\s+)?
        (above|below|preceding|foregoing|previous|aforementioned)\b
        (?!\s+(\d|zero|average|the\b|an?\b))
    | \b(above|preceding|previous|first|second|third|last)\s+(two\s+|three\s+)?(options?|choices)\b
    | \b(options?|choices?|answers?)\s+\d\s*(,|&|and\b|or\b)
    | ^\W*(both|neither)\s+\(?[1-9]\)?\s+(and|nor)\s+\(?[1-9]\b
    | ^\W*(以上|上述|上記) | (以上|上述)(都|皆|均|全)
    | \b(las|das|as|los)\s+(\w+\s+)?anteriores\b | \bci-dessus\b | \bprecedenti\b | вышеперечисл
    | \boben\s?genannten\b""",
    re.IGNORECASE | re.VERBOSE,
)
_NAMED_LETTER = re.compile(
    r"\b(?i:options?|choices?|answers?) \(?([A-Z])\b"
    r"|\b(?i:both|neither|either) \(?([A-Z])\)? (?i:and|nor|or) \(?([A-Z])\b"
)
# The other words of an option that consists of references, such as `A and C only`.
_CONNECTIVES = frozenset(
    """all and answer answers are as both but choice choices correct either except false incorrect
    is neither none nor not of only option options or right same the true wrong
    und oder et ou""".split()  # noqa: SIM905
)
_WORD = re.compile(r"[^\W_和与與及或都均正确確对對]+")


def refers_to_positions(options: Sequence[str]) -> bool:
    """Return whether an option is like `Both A and B` or `none of the above`."""
    letters = set(LETTERS[: len(options)])
    return any(
        _RELATIVE_REFERENCE.search(option) or _refers_to_letters(option, letters)
        for option in options
    )


def shuffle_item_options(options: list[str], gold: str, seed: int) -> tuple[list[str], str]:
    """Return the permuted options, and `gold` with its letters updated."""
    if refers_to_positions(options):
        return options, gold
    rng = random.Random(seed)
    order = sorted(range(len(options)), key=lambda _: rng.random())
    letters = (LETTERS[new] for new, old in enumerate(order) if LETTERS[old] in gold)
    return [options[index] for index in order], re.sub("[A-Z]", lambda _: next(letters), gold)


def _refers_to_letters(option: str, letters: set[str]) -> bool:
    if any(set(filter(None, groups)) <= letters for groups in _NAMED_LETTER.findall(option)):
        return True
    if re.search(r"[=<>^*/\\{}\[\]$-]", option):  # a formula
        return False
    words = _WORD.findall(option.lower())
    names = [word.upper() for word in words if word not in _CONNECTIVES]
    has_connective = len(names) < len(words) or bool(re.search("[,&和与與及或、]", option))
    return bool(names) and has_connective and set(names) <= letters
