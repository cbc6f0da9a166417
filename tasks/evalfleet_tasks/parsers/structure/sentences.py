"""Division of a reply's prose into sentences."""

import re
from dataclasses import dataclass
from functools import cached_property

from evalfleet_tasks.parsers.structure.refusals import is_abstention

LIST_MARKER = re.compile(r"\s{0,12}(?:[-*•+] |(?:\*\*)?(?:\d{1,2}[.)]|\(?[A-Ja-j]\)|[A-J]\.) )")
# A period does not end a sentence after an initial or a common abbreviation, or in a list marker.
_SENTENCE_END = re.compile(
    r"[.!?。！？](?:(?<![.!?])|(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|vs)\.)(?<!\b(?:Mrs|Fig)\.)(?<!\b[ei]\.[ge]\.)"
    r"[*\"”)]{0,3} +(?![a-z]))"
)
_INTRODUCTION_END = re.compile(
    r"\b(?:is|be|are|get|have)[*]{0,2}:[* ]*\r?\n\s*(?:(?:\\\[|\$\$)\s*)?"
)
_COLON_AT_LINE_END = re.compile(r":[* ]*\r?\n")
_CONCLUSION = re.compile(
    r"[\W_]{0,8}(?:(?:therefore|thus|hence|so(?! far)|(?:the )?overall|round(?:ed|ing)"
    r"|finally|consequently|ultimately"
    r"|in (?:conclusion|summary|short|total|all)|conclusion|to (?:conclude|sum)|altogether"
    r"|on balance|as a result|all in all|based on (?:th[ei]s|the above|the analysis)\w*"
    r"|given (?:th[ei]s|the)\w*|considering|among the)\b|因此|所以|综上|故|结论|总之)",
    re.I,
)
_PLAN = re.compile(
    r"\W{0,4}(?:let(?: me| us|'s)|(?:i|we)(?: need to| must| have to| will|'ll| want)"
    r"(?! (?:go with|choose|select|pick|say|classify|label))|to find"
    r"|for (?:example|instance)|suppose|note\b|please\b)",
    re.I,
)
_WORD = re.compile(r"[a-z]{3,}|\d+|[^\W\d_a-z]")
_STOP_WORDS = frozenset(
    [
        "the",
        "and",
        "are",
        "was",
        "were",
        "how",
        "many",
        "much",
        "what",
        "which",
        "who",
        "does",
        "did",
        "has",
        "have",
        "had",
        "for",
        "this",
        "that",
        "these",
        "those",
        "with",
        "from",
        "there",
        "will",
        "unit",
    ]
)
MAX_SENTENCE_LENGTH = 600


@dataclass(frozen=True)
class Sentence:
    text: str
    is_list_item: bool = False

    @cached_property
    def is_conclusion(self) -> bool:
        return _CONCLUSION.match(self.text) is not None

    @cached_property
    def is_assertion(self) -> bool:
        """False for a question, a plan or an example."""
        return not self.text.endswith(("?", "？")) and not _PLAN.match(self.text)

    @cached_property
    def is_abstention(self) -> bool:
        return is_abstention(self.text)


def split_sentences(text: str) -> list[Sentence]:
    """Split `text` into sentences, omitting tables. Lines of code count as list items."""
    if _COLON_AT_LINE_END.search(text):
        text = _INTRODUCTION_END.sub(_join_introduction, text)
    sentences = []
    is_code = False
    for line in text.splitlines():
        line = line.strip()
        if line.startswith("```"):
            is_code = not is_code
        if not line or line.startswith("```") or " | " in line:
            continue
        marker = LIST_MARKER.match(line)
        if marker and not any(map(str.isalpha, marker[0])):
            line = line[marker.end() :]
        start = 0
        for end in [*(match.end() for match in _SENTENCE_END.finditer(line)), len(line)]:
            if 0 < end - start <= MAX_SENTENCE_LENGTH:
                sentences.append(Sentence(line[start:end].strip(), is_code or bool(marker)))
            start = end
    return sentences


def _join_introduction(match: re.Match[str]) -> str:
    """Join a line such as "The result is:" with the next one, unless that starts a block."""
    following = match.string[match.end() : match.end() + MAX_SENTENCE_LENGTH]
    if following.startswith("```") or starts_list(following):
        return match[0]
    return match[0].partition(":")[0] + ": "


def starts_list(text: str) -> bool:
    """Return whether the first two non-empty lines of `text` are list items."""
    lines = [line for line in text.split("\n", 4) if line.strip()][:2]
    return len(lines) == 2 and all(LIST_MARKER.match(line) for line in lines)


def get_first_sentence(line: str) -> str:
    end = _SENTENCE_END.search(line)
    return line[: end.end()].rstrip() if end else line


def to_lowercase(text: str) -> str:
    """Return `text` in lowercase with the same length, so that indexes carry over."""
    return text.replace("İ", "I").lower()


def get_content_words(text: str) -> set[str]:
    """Return the lowercase words and numbers of `text`, without stop words or plural endings."""
    return {
        word.removesuffix("s") for word in _WORD.findall(text.lower()) if word not in _STOP_WORDS
    }
