"""Decides whether rows without a gold value are unlabelled, or have no answer."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from evalfleet.cli.init.column_names import is_answer_name, make_name_key
from evalfleet.cli.init.column_profiles import Column, is_blank
from evalfleet_scheduler.datasets.table import Table, Unlabelled, to_text
from evalfleet_tasks.protocols import TaskType

_UNANSWERABLE_FLAG_NAMES = "is_impossible", "impossible", "unanswerable", "is_unanswerable"
_MIN_UNFINISHED_ROW_COUNT = 3


class EmptyGold(NamedTuple):
    value: str  # of the dataset's `empty_gold`
    note: str


def find_placeholders(gold: Column) -> set[str]:
    """Return the values that stand for a missing label, such as SNLI's `-` and -1."""
    is_result = is_answer_name(gold.key) and not gold.key.endswith("label")  # which may be -1
    if is_result or not gold.is_categorical:
        return set()
    labels = {str(value) for value in gold.values if not is_blank(value)}
    if "-1" in labels and labels - {"-1"} == set(map(str, range(len(labels) - 1))):
        return {"-1"} if len(labels) > 3 else set()  # -1, 0 and 1 are also a sentiment scale
    placeholders = labels & {"-", "?"}
    are_words = all(re.search(r"\w", label) for label in labels - placeholders)
    return placeholders if are_words and len(labels - placeholders) > 1 else set()


def infer_empty_gold(
    table: Table, golds: Sequence[Column], task_type: type[TaskType], placeholders: set[str]
) -> EmptyGold | None:
    """Return None if no key is needed. `golds` is the test file's column, then the train file's."""
    values = [value for gold in golds for value in gold.values]
    missing = [value for value in values if is_blank(value) or str(value) in placeholders]
    if not missing:
        return None
    found_placeholders = sorted(placeholders.intersection(map(str, missing)))
    state = " or ".join([*(["empty"] if any(map(is_blank, missing)) else []), *found_placeholders])
    subject = f"{golds[0].name} is {state} in {len(missing):,} of {len(values):,} rows"
    accepts_no_answer = task_type.is_free_text or task_type.is_json
    if accepts_no_answer and _means_no_answer(table, golds[0], missing, task_type):
        return EmptyGold(
            "keep",
            f"{subject}, so `empty_gold: keep` makes no answer the right one; "
            "if they are unlabelled, change it to `skip`",
        )
    hint = "; if no answer is the right one, change it to `keep`" if accepts_no_answer else ""
    return EmptyGold(
        "skip", f"{subject}, so `empty_gold: skip` leaves them out as unlabelled{hint}"
    )


def _means_no_answer(
    table: Table, gold: Column, missing: Sequence[Any], task_type: type[TaskType]
) -> bool:
    """An empty list states that there is no answer, and a null that nobody gave one."""
    missing = [value for value in missing if not isinstance(value, Unlabelled)]
    is_blank_by_row = list(map(is_blank, gold.values))
    for name in table.columns:
        if make_name_key(name) in _UNANSWERABLE_FLAG_NAMES:
            flags = [text.casefold() in ("true", "1") for text in table.get_texts(name)]
            return flags == is_blank_by_row
    if not missing or any(value is None for value in missing):
        return False
    if all(to_text(value).strip() for value in missing):  # lists
        return True
    # In a column of tags, blank cells mean no tags, unless the labelling stopped before them.
    is_unfinished = len(missing) >= _MIN_UNFINISHED_ROW_COUNT and is_blank_by_row == sorted(
        is_blank_by_row
    )
    return task_type.is_json and "labels" in task_type.config_keys and not is_unfinished
