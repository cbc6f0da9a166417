"""The part of a reply that is searched for an answer when no statement gives one."""

from typing import NamedTuple

from evalfleet_tasks.parsers.structure.continuations import remove_item_lines
from evalfleet_tasks.parsers.structure.fields import remove_secondary_fields
from evalfleet_tasks.parsers.structure.sentences import Sentence, split_sentences

_MAX_COMPLETE_LENGTH = 4000
_HEAD_LENGTH, _TAIL_LENGTH = 160, 400
_MAX_TAIL_SENTENCES = 3


class Prose(NamedTuple):
    text: str
    sentences: list[Sentence]
    is_excerpt: bool  # only the first and the last sentences of a long reply


def extract_prose(text: str) -> Prose:
    """Return the sentences of `text`, without quoted inputs and secondary fields."""
    if len(text) <= _MAX_COMPLETE_LENGTH:
        text = _remove_side_text(text)
        return Prose(text, split_sentences(text), is_excerpt=False)
    # Slicing leaves an incomplete sentence at the end of the head and at the start of the tail.
    head = split_sentences(_remove_side_text(text[:_HEAD_LENGTH]))[:-1]
    tail = split_sentences(_remove_side_text(text[-_TAIL_LENGTH:]))[1:]
    sentences = head[:1] + tail[-_MAX_TAIL_SENTENCES:]
    excerpt = "\n".join(sentence.text for sentence in sentences if not sentence.is_list_item)
    return Prose(excerpt, sentences, is_excerpt=True)


def _remove_side_text(text: str) -> str:
    if ":" in text or "：" in text:
        text = remove_item_lines(text)
    return remove_secondary_fields(text)
