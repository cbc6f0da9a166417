"""The syntax of a list of labels or options: on one line, or as lines with verdicts."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Set
from typing import NamedTuple, Protocol

type Members = frozenset[str]

_MARKUP = re.compile(
    r"[*`\"“”„«»「」【】\[\]{}$\ufe0f]|\\(?:text|math)\w*|\\[()\[\] ]|(?<!\w)['‘_]+|['’_]+(?!\w)"
)
_BULLET = re.compile(r"\s*(?:(?:[-*•+–·>]|#{1,4}|(?:\*\*)?\d{1,3}[.)](?:\*\*)?) +(?=\S))?")
_CHECKBOX = re.compile(r"(?:(?P<checked>\[[xX✓]\] |[✓✔✅☑☒])|\[ \] |[✗✘❌☐])\ufe0f? *")
_SEPARATOR = re.compile(
    r"(?: *(?:[,;|、&+和及]|\b(?:and also|and|as well as|plus|und|et|y)\b))+ *| +(?=#)", re.I
)
_ELEMENT_PREFIX = re.compile(r"(?:both |only |just |#)?", re.I)
_EXCLUSION = re.compile(r",? *\(?(?:(?:but|and) )?(?:not|rather than|no) ", re.I)
_EXCLUDED_SEPARATOR = re.compile(r",? (?:n?or|and not) |, not ", re.I)
_PARENTHESIS = re.compile(r" *\(([^()]*)\)")
_LIST_SUFFIX = re.compile(
    r"(?: (?:only|alone))?(?: (?:both |all )?(?:appl(?:y|ies)|(?:is|are) (?:both |all )?"
    r"(?:the )?(?:only )?(?:correct|right|true|applicable|relevant|present)"
    r"(?: (?:answer|option|choice|label|tag|statement|one)s?)?)(?: here)?)?",
    re.I,
)
_COMMENT_START = re.compile(
    r" *[.!。]* *$|(?P<sentence>[.!] +|。)| *: *| +[-–—=]+>? +| *[—→] *|,? (?=(?:because|since)\b)"
    r"|, (?=as (?!well))| *(?=[✓✔✅✗✘❌])|\? (?=yes|no)",
    re.I,
)
_VERDICT = re.compile(
    r"(?:(?P<true>yes|true|present|applies|applicable|correct|relevant|是|1|[✓✔✅])"
    r"|no|false|absent|incorrect|wrong|irrelevant|none|n/a|否|0|[✗✘❌]"
    r"|not (?:present|applicable|relevant|correct|mentioned|expressed)|does(?: not|n't) apply)"
    r"(?: *$|[.,;:!]+(?!\d)| *[(–—]| - |(?<=[✓✔✅✗✘❌]))",
    re.I,
)
_NONE = re.compile(
    r"(?:none(?: of (?:the|these|them|those)(?: (?:above|given|listed|provided))?"
    r"(?: labels| tags| categories| options| choices| \w+s)?)?"
    r"|(?:there (?:are|is) )?no (?:(?:applicable|relevant|matching) )?(?:labels?|tags?|categor\w+))"
    r"(?: appl(?:y|ies)| fits?| match(?:es)?| (?:is|are) (?:applicable|relevant|present|correct))?"
    r"(?: here| to (?:this|the) \w+)?|\(none\)|无|没有",
    re.I,
)
HEDGE = re.compile(
    r"\b(?:maybe|perhaps|possibl[ey]|potential(?:ly)?|arguably|might|may|could|unlikely|unclear"
    r"|unsure|uncertain|not sure|borderline|doubtful|optional(?:ly)?|if|unless|whether|either"
    r"|alternativ\w+|partial(?:ly)?|less likely|low confidence)\b|\?|可能",
    re.I,
)
NEGATION = re.compile(
    r"\b(?:not?|none|neither|nor|never|nothing|cannot|without|except|absent|lacks?|incorrect|wrong"
    r"|false|irrelevant|unrelated|exclud\w+|reject\w+|rule[sd]? out|eliminat\w+|instead|than"
    r"|kein\w*|nicht|pas|не)\b|n't\b|[不没无非]",
    re.I,
)
# A comment that denies its label, as opposed to one that describes the input with a negation.
_DENIAL = re.compile(
    r"^(?:not?|none|nothing|low|weak|there(?: is|'s| are) no)\b"
    r"|^[<~]?[\d.]+ ?(?:%|/ ?\d+)?(?:$|[ ,])(?![a-z])"
    r"|(?:\bnot|n't) (?:\w+ ){0,2}(?:appl|relevant|present|mention|express|fit|correct|true|select)"
    r"|\b(?:incorrect|irrelevant|absent|ruled out|excluded|rejected|is (?:wrong|false))\b"
    r"|\b(?:less likely|unlikely|maybe|perhaps|possibly|arguably|borderline|unsure|not sure)\b"
    r"|\b(?:might|may|could) (?:also )?(?:apply|fit|be (?:relevant|correct))",
    re.I,
)
_NEGATED_PREFIX = re.compile(
    r"(?:\b(?:not(?! only| just| sure)|no(?! doubt)|neither|nor|without|lacks?|than|instead of)"
    r"|n't)(?: (?!but\b|and\b)[\w']+){0,4} \(?$|[不没无非]\w{0,2}$",
    re.I,
)
_NEGATED_SUFFIX = re.compile(
    r"\)?(?: \([^()]*\))?(?: \w+)?:? (?:(?:is|are|does|do)(?: not|n't)(?! only| just)"
    r"|(?:is|are) (?:incorrect|wrong|false|absent|irrelevant))\b",
    re.I,
)
_MAX_LINE_LENGTH = 4000


class Vocabulary(Protocol):
    """The possible members of an answer, and how a reply names them."""

    @property
    def members(self) -> Collection[str]: ...

    def match_element(self, text: str, start: int) -> tuple[Members, int] | None:
        """Return the members that `text` names at index `start`, and the index after the name."""

    def find_mentions(self, text: str) -> Iterable[tuple[str, int, int]]:
        """Yield each member that `text` mentions, with the start and the end of its name."""


class ListLine(NamedTuple):
    """A line that starts with a list."""

    included: Members
    excluded: Members = frozenset()
    comment: str = ""  # the rest of the line
    has_verdict: bool = False  # it says yes, no or none explicitly
    is_described: bool = False  # `comment` is attached to the list, and may qualify it
    is_bullet: bool = False


def remove_markup(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).replace("’", "'")
    return " ".join(_MARKUP.sub("", text).split())


def find_members(text: str, vocabulary: Vocabulary, is_negated: bool = False) -> set[str]:
    """Return the members that `text` mentions without a negation, or else those with one."""
    text = remove_markup(text)
    return {
        member
        for member, start, end in vocabulary.find_mentions(text)
        if is_negated
        == bool(
            _NEGATED_PREFIX.search(text[max(0, start - 60) : start])
            or _NEGATED_SUFFIX.match(text, end)
        )
    }


def is_bullet(line: str) -> bool:
    return bool(_match_end(_BULLET, line, 0) > len(line) - len(line.lstrip()))


def parse_line(line: str, vocabulary: Vocabulary) -> ListLine | None:
    """Return the list that `line` starts with. None if an element is unknown or in doubt."""
    if len(line) > _MAX_LINE_LENGTH:
        return None
    text = line[_match_end(_BULLET, line, 0) :]
    if in_parentheses := re.fullmatch(r"\(([^()]*,[^()]*)\)\s*", text):
        text = in_parentheses[1]
    checkbox = _CHECKBOX.match(text)
    plain = remove_markup(text[checkbox.end() :] if checkbox else text)
    if re.fullmatch(r"\W*(?:\[ *\]|\{ *\})\W*", text):
        return ListLine(frozenset(), has_verdict=True)
    parsed = _parse_verdict_pairs(plain, vocabulary) or _parse_list(plain, vocabulary)
    if parsed and checkbox:
        members = parsed.included | parsed.excluded
        parsed = _apply_verdict(members, checkbox["checked"] is not None, parsed.comment)
    return parsed and parsed._replace(is_bullet=is_bullet(line))


def parse_verdict(text: str) -> bool | None:
    """Return the yes or no that `text` opens with as a clause of its own."""
    verdict = _VERDICT.match(text)
    return verdict["true"] is not None if verdict else None


def merge_lines(lines: Iterable[ListLine], vocabulary: Vocabulary) -> Members | None:
    """Return the members that `lines` include. None if they conflict, or only exclude some."""
    included: set[str] = set()
    excluded: set[str] = set()
    says_none = False
    for line in lines:
        included |= line.included
        excluded |= line.excluded
        says_none |= not (line.included or line.excluded)
    if included & excluded or (says_none and included):
        return None
    is_complete = included or says_none or len(excluded) == len(vocabulary.members)
    return frozenset(included) if is_complete else None


def _parse_list(text: str, vocabulary: Vocabulary) -> ListLine | None:
    """Parse "a, b and c", "a, not b" or "none", with an optional verdict or comment."""
    included, end = _scan_elements(text, 0, _SEPARATOR, vocabulary)
    excluded: Members = frozenset()
    if not included and (none := _NONE.match(text)):
        end = none.end()
    elif exclusion := _EXCLUSION.match(text, end):
        excluded, end = _scan_elements(text, exclusion.end(), _EXCLUDED_SEPARATOR, vocabulary)
        if not excluded:
            return None
        end += text.startswith(")", end)
    elif not included:
        return None
    if text[end:] in (",", ";"):  # the list continues on the next line
        end += 1
    suffix_end = _match_end(_LIST_SUFFIX, text, end)
    is_single = len(included) == 1 and not excluded
    if is_single and (verdict := re.match(r" ?\(| (?:is )?", text[end:])):
        is_true = parse_verdict(text[end + verdict.end() :].replace(")", ".", 1))
        if is_true is not None:
            return _apply_verdict(included, is_true, text[end:])
    delimiter = _COMMENT_START.match(text, suffix_end)
    if not delimiter:
        return None
    comment = text[delimiter.end() :]
    if (is_true := parse_verdict(comment)) is not None and included:
        return _apply_verdict(included, is_true, comment) if is_single else None
    is_described = bool(comment and included) and not delimiter["sentence"]
    if is_described and (_DENIAL.search(comment) or HEDGE.match(comment)):
        return None
    if is_described and included & find_members(comment, vocabulary, is_negated=True):
        return None
    if included and delimiter["sentence"] and re.fullmatch(r"[a-z]+\.?", comment, re.I):
        return None  # "a. b." may list an unknown element
    has_verdict = not included or ("only" not in text[end:suffix_end] and suffix_end > end)
    return ListLine(included, excluded, comment, has_verdict, is_described)


def _parse_verdict_pairs(text: str, vocabulary: Vocabulary) -> ListLine | None:
    """Parse "a: yes, b: no"."""
    pairs = re.split(r"[,;|] ", text)
    if len(pairs) < 2 or not all(re.search("[:=]", pair) for pair in pairs):
        return None
    lines = [_parse_list(pair.replace("=", ":"), vocabulary) for pair in pairs]
    verdicts = [line for line in lines if line and line.has_verdict]
    if len(verdicts) < len(lines):
        return None
    included = frozenset[str]().union(*(line.included for line in verdicts))
    excluded = frozenset[str]().union(*(line.excluded for line in verdicts))
    return ListLine(included, excluded, has_verdict=True)


def _apply_verdict(members: Members, is_true: bool, comment: str) -> ListLine:
    included, excluded = (members, frozenset[str]()) if is_true else (frozenset[str](), members)
    return ListLine(included, excluded, comment, has_verdict=True)


def _scan_elements(
    text: str, start: int, separator: re.Pattern[str], vocabulary: Vocabulary
) -> tuple[Members, int]:
    """Return the members listed from index `start`, and the index after the last one."""
    members: set[str] = set()
    end = start
    while element := (
        vocabulary.match_element(text, start)
        or vocabulary.match_element(text, _match_end(_ELEMENT_PREFIX, text, start))
    ):
        members |= element[0]
        end = element[1]
        remark = _PARENTHESIS.match(text, end)
        if remark and _is_neutral_remark(remark[1], members, vocabulary):
            end = remark.end()
        following = separator.match(text, end)
        if not following:
            break
        start = following.end()
    return frozenset(members), end


def _is_neutral_remark(remark: str, members: Set[str], vocabulary: Vocabulary) -> bool:
    """Return whether the text in parentheses after an element leaves the list as it is."""
    if parse_verdict(remark) is not None or _DENIAL.search(remark) or HEDGE.search(remark):
        return False
    return find_members(remark, vocabulary) <= members


def _match_end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
