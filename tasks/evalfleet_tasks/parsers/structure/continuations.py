"""Text after a reply's answer in which the model invents and answers further items."""

import re
from typing import NamedTuple

from evalfleet_tasks.parsers.structure.sentences import get_content_words

_ITEM_KEY = (
    r"(?:input|sentence|question|problem|headline|review|text|q|user|human|instruction"
    r"|输入|句子|问题)(?: \d{1,2})?\*{0,2} ?[:：]"
)
_ITEM_START = re.compile(
    r"\n[ \t#*]{0,8}+(?=[IiSsQqPpHhRrTtUuFfAa\[<输句问])"
    rf"(?i:{_ITEM_KEY}|\[(?:problem|question|input|inst)\]|<\|(?:im_start|user)\|>"
    r"|(?:as )?for the (?:earlier|previous|other) (?:examples|questions))"
)
_ITEM_LINE = re.compile(rf"^[ \t#*]{{0,8}}{_ITEM_KEY}.*", re.I | re.M)
_ANSWERED_ITEM = re.compile(r".*\n(?:answer|a|output|label|assistant|答案|回答|输出) ?[:：]", re.I)
_MAX_UNRELATED_OVERLAP = 0.5
_MAX_COMPARED_LENGTH = 2000


class ItemSplit(NamedTuple):
    before: str
    after: str  # from the line that starts the item
    overlap: float | None  # the share of that line's words that are in the question, if known

    @property
    def is_unrelated(self) -> bool:
        """Whether the item is known to differ from the question."""
        return self.overlap is not None and self.overlap < _MAX_UNRELATED_OVERLAP

    @property
    def is_answered(self) -> bool:
        """Whether an answer follows the item's line directly, as in few-shot examples."""
        return _ANSWERED_ITEM.match(self.after) is not None


def split_at_next_item(text: str, question: str) -> ItemSplit | None:
    """Split `text` at the first line such as `Question: ...`, which may also restate `question`."""
    match = _ITEM_START.search(text)
    if not match:
        return None
    line = text[match.end() : match.end() + 300].lstrip().partition("\n")[0]
    words = get_content_words(line)
    overlap = None
    if question and words:
        overlap = len(words & get_content_words(question[-_MAX_COMPARED_LENGTH:])) / len(words)
    return ItemSplit(text[: match.start()].rstrip(), text[match.start() + 1 :], overlap)


def remove_item_lines(text: str) -> str:
    """Remove the lines that quote an input, since the answers that they mention are not claims."""
    return _ITEM_LINE.sub("", text)
