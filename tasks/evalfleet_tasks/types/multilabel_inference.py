"""Recognizes a gold column of tags, for `init`."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from evalfleet_tasks.protocols import GoldSample, InferredConfig
from evalfleet_tasks.types.cell_values import parse_list
from evalfleet_tasks.types.multilabel_gold import SEPARATORS, fold_label

_TAG_COLUMN_NAME = re.compile(
    r"(?:^|[\W_])(?:labels|tags?|categories|classes|topics|genres?|emotions|intents|aspects|codes"
    r"|themes|keywords)$",
    re.I,
)
_QUESTION = r"(?i)[?？]|^(?:wh\w+|how)\b"
_WORD = r"(?<![\\a-z])[^\W\d_]{2}|[^\x00-\x7f]|^[A-Z]"  # not a variable or a LaTeX command
_MAX_TAG_LENGTH = 60
_MAX_MEAN_TAG_WORDS = 4


def infer_label_lists(sample: GoldSample) -> InferredConfig | None:
    """Return a configuration if the gold values are lists of tags, or tags joined in text."""
    is_list_column = any(value.startswith("[") and value.endswith("]") for value in sample.counts)
    if any(value.startswith("{") for value in sample.counts):
        return None
    for separator in [None] if is_list_column else SEPARATORS:
        lists = _split_sample(list(sample.counts), separator)
        if lists is None or not any(len(tags) > 1 for tags in lists):
            continue
        if _is_indicator_sample(lists):
            return InferredConfig({"labels": [str(index) for index in range(len(lists[0]))]})
        if separator == "," and _are_decimal_numbers(lists, sample):
            continue
        if not _has_tag_name(sample) and _are_numeric_answers(lists, sample):
            continue
        if not _are_tags(lists, sample, is_list_column):
            continue
        spellings: dict[str, str] = {}
        for tags in [*lists, *(_split_sample(sample.train_values, separator) or [])]:
            for tag in tags:
                spellings.setdefault(fold_label(tag), tag)
        labels = sorted(spellings.values(), key=lambda tag: (tag.isdecimal() and int(tag), tag))
        dataset = {"separator": separator} if separator else {}
        return InferredConfig(
            {"labels": labels}, dataset | ({} if all(lists) else {"empty_gold": "keep"})
        )
    return None


def _split_sample(values: Sequence[str], separator: str | None) -> list[list[str]] | None:
    """Return each value's elements, or None if one is neither a text nor an integer."""
    lists = []
    for value in values:
        try:
            elements = value.split(separator) if separator else parse_list(value)
        except ValueError:
            return None
        if elements is None:
            is_bracketed = value.startswith("[") and value.endswith("]")
            elements = value[1:-1].split(",") if is_bracketed else [value]
        if not all(isinstance(element, str | int) for element in elements):
            return None
        lists.append([*filter(None, (str(element).strip() for element in elements))])
    return lists


def _is_indicator_sample(lists: Sequence[list[str]]) -> bool:
    lengths = set(map(len, lists))
    return len(lengths) == 1 and {tag for tags in lists for tag in tags} == {"0", "1"}


def _are_decimal_numbers(lists: Sequence[list[str]], sample: GoldSample) -> bool:
    """Tell `3,5` and `1,200` from `4,27`: indexes ascend, and have no leading zeros."""
    if not all(re.fullmatch(r"\W{0,2}\d[\d.]*\W{0,2}", tag) for tags in lists for tag in tags):
        return False
    if not all(re.fullmatch(r"0|[1-9]\d?", tag) for tags in lists for tag in tags):
        return True
    if any(len(tags) > 2 for tags in lists):
        return False
    is_ascending = all(int(a) < int(b) for tags in lists for a, b in pairwise(tags))
    has_only_halves = {tags[1] for tags in lists if len(tags) > 1} <= {"5", "25", "75"}
    return sample.has_decimal_commas or has_only_halves or not is_ascending


def _are_numeric_answers(lists: Sequence[list[str]], sample: GoldSample) -> bool:
    """Tell coordinates, roots and sequences from label indexes, which are dense from 0 or 1."""
    tags = {tag for tags in lists for tag in tags}
    if 2 * sum(bool(re.search(_WORD, tag)) for tag in tags) > len(tags):
        return False
    if not all(map(str.isdecimal, tags)):
        return True
    return _matches_most_inputs(r"\d", sample) or max(map(int, tags)) > max(30, 2 * len(tags))


def _are_tags(lists: Sequence[list[str]], sample: GoldSample, is_list_column: bool) -> bool:
    """Tags recur in different combinations; alternative references and phrases do not.

    `lists` has the elements of each distinct gold value.
    """
    lists = [[fold_label(tag) for tag in tags] for tags in lists]
    counts = list(sample.counts.values())
    combinations = Counter(tag for tags in set(map(frozenset, lists)) for tag in tags)
    if _has_tag_name(sample):
        # "Food, drink" is one label if it recurs and its parts never occur apart.
        return is_list_column or max(combinations.values()) > 1 or max(counts) == 1
    if any(len(tag) > _MAX_TAG_LENGTH for tag in combinations):
        return False
    if sum(len(tag.split()) for tag in combinations) > _MAX_MEAN_TAG_WORDS * len(combinations):
        return False
    multiple = [tags for tags in lists if len(tags) > 1]
    if 10 * sum(len(set(tags)) < len(tags) for tags in multiple) > len(multiple):
        return False  # several annotators' answers
    listed_tags = [tag for tags in multiple for tag in tags]
    recurring_share = sum(combinations[tag] > 1 for tag in listed_tags) / len(listed_tags)
    if is_list_column and not _matches_most_inputs(_QUESTION, sample):
        return recurring_share > 0.2
    occurrence_count = sum(len(tags) * count for tags, count in zip(lists, counts, strict=True))
    return recurring_share > 0.5 and occurrence_count >= 1.5 * len(combinations)


def _has_tag_name(sample: GoldSample) -> bool:
    return _TAG_COLUMN_NAME.search(sample.column_topic or "") is not None


def _matches_most_inputs(pattern: str, sample: GoldSample) -> bool:
    return 2 * sum(bool(re.search(pattern, text)) for text in sample.inputs) > len(sample.inputs)
