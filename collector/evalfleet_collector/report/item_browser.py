"""Builds the data of the report's item browser: a size-limited sample of items and answers.

item_browser.js decodes it. To keep the report small, records are arrays of interned strings.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from pydantic_core import to_json

from evalfleet_collector.results.score_tables import count_extracted
from evalfleet_collector.statistics.score_matrix import BoolArray, CellResult
from evalfleet_schemas.columns import STEP_OUTPUT_PREFIX
from evalfleet_schemas.messages import Message, TextMessage, count_characters, format_messages
from evalfleet_tasks.metrics.estimate import FloatArray, IntArray

# These three limits are for all datasets together.
MAX_BYTES = 10_000_000
MAX_ANSWERS = 60_000
# Bounds the rendering time: prompts that share their examples add almost nothing to MAX_BYTES.
_MAX_PROMPT_CHARACTERS = 150_000_000

MAX_TEXT_CHARACTERS = 40_000  # of one text
_OMISSION_MARKER_CHARACTERS = 100
_RANDOM_ITEMS_PER_ALWAYS_WRONG_ITEM = 3
_ESCAPED_LESS_THAN = "\\u003c"

type MessageLookup = Callable[[str], Sequence[Message]]  # from a cache key to its request's prompt


class _AnswerRow(NamedTuple):
    key: str
    reply: str | None
    prediction: str | None
    gold: str
    error: str | None
    status: str
    correct: bool | None
    step_outputs: str
    is_extracted: bool
    is_close: bool


def truncate_text(text: str) -> str:
    """Replace the middle of a text longer than MAX_TEXT_CHARACTERS with a marker."""
    if len(text) <= MAX_TEXT_CHARACTERS:
        return text
    end_length = (MAX_TEXT_CHARACTERS - _OMISSION_MARKER_CHARACTERS) // 2
    omitted_count = len(text) - 2 * end_length
    return f"{text[:end_length]}\n[… {omitted_count:,} characters omitted …]\n{text[-end_length:]}"


def truncate_messages(messages: Sequence[Message]) -> list[TextMessage]:
    return [(role, truncate_text(content)) for role, content in format_messages(messages)]


def dump_script_json(value: object) -> str:
    """Return JSON with `<` escaped, so that it cannot close the enclosing script element."""
    return to_json(value).decode().replace("<", _ESCAPED_LESS_THAN)


class StringInterner:
    """Assigns an index to each distinct string or prompt, and tracks their serialized size."""

    def __init__(self) -> None:
        self.indices: dict[Hashable, int] = {}
        self.byte_count = 0

    def intern_value(self, value: Hashable) -> int:
        index = self.indices.get(value)
        if index is None:
            index = self.indices[value] = len(self.indices)
            encoded = to_json(value)
            escape_bytes = (len(_ESCAPED_LESS_THAN) - 1) * encoded.count(b"<")
            self.byte_count += len(encoded) + escape_bytes + len(",")
        return index

    def intern_prompt(self, messages: Sequence[Message], item_input: str) -> int:
        """Intern each message as its role and the fragments around `item_input`, which recur."""
        split_messages = [
            (role, *map(self.intern_value, content.split(item_input)))
            for role, content in format_messages(messages)
        ]
        return self.intern_value(tuple(split_messages))


def build_item_sample(
    cells: Sequence[CellResult], get_messages: MessageLookup, budget_fraction: float
) -> dict[str, Any]:
    """Return a random sample of one dataset's items, within `budget_fraction` of the size limits.

    Up to a quarter of the sample is reserved for items that every cell gets wrong.
    """
    errors = [cell.measure_errors() for cell in cells]
    # `fmin` skips the NaN of unanswered seeds, unless the cell has no answer for the item.
    is_always_wrong = np.all([np.fmin.reduce(one, axis=0) >= 1 for one in errors], axis=0)
    answers_per_item = sum(cell.score_matrix.seed_count for cell in cells)
    max_item_count = max(1, int(budget_fraction * MAX_ANSWERS) // answers_per_item)
    item_indices = _order_sample_items(is_always_wrong)[:max_item_count]
    answer_rows = _select_answer_rows(cells, errors, item_indices)

    interner = StringInterner()
    items = []
    prompt_characters = 0
    sampled_items = cells[0].items[item_indices].select("row", "input")
    for position, (row, full_input) in enumerate(sampled_items.iter_rows()):
        previous_value_count = len(interner.indices)
        item_input = truncate_text(full_input)
        answers = []
        for answer in map(_AnswerRow._make, answer_rows[position :: len(item_indices)]):
            messages = get_messages(answer.key)
            prompt_characters += count_characters(messages)
            answers.append(_encode_answer(answer, messages, item_input, interner))
        always_wrong_flag = int(is_always_wrong[item_indices[position]])
        item = [row, interner.intern_value(item_input), always_wrong_flag, answers]
        interner.byte_count += len(to_json(item))
        if (
            interner.byte_count > budget_fraction * MAX_BYTES
            or prompt_characters > budget_fraction * _MAX_PROMPT_CHARACTERS
        ):  # discard this item and the values that only it uses
            interner.indices = dict(islice(interner.indices.items(), previous_value_count))
            break
        items.append(item)
    return {
        "texts": list(interner.indices),
        "items": sorted(items),
        "seeds": cells[0].answers["seed"].unique(maintain_order=True).to_list(),
        "total_count": len(is_always_wrong),
        "always_wrong_count": int(is_always_wrong.sum()),
    }


def _order_sample_items(is_always_wrong: BoolArray) -> IntArray:
    """Return item indices in random order, interleaved with those of the always-wrong items."""
    # Unlike `default_rng`, `RandomState` yields the same stream in every NumPy version.
    shuffled = np.random.RandomState(1).permutation(len(is_always_wrong))
    always_wrong_items = shuffled[is_always_wrong[shuffled]][:MAX_ANSWERS]
    stride = _RANDOM_ITEMS_PER_ALWAYS_WRONG_ITEM
    random_items = [shuffled[offset:MAX_ANSWERS:stride] for offset in range(stride)]
    batches = zip_longest(always_wrong_items, *random_items)
    interleaved = (index for batch in batches for index in batch if index is not None)
    return np.array(list(dict.fromkeys(interleaved)))


def _select_answer_rows(
    cells: Sequence[CellResult], errors: Sequence[FloatArray], item_indices: IntArray
) -> list[tuple[Any, ...]]:
    """Return the fields of `_AnswerRow` for the given items, ordered by cell, seed and item."""
    answers = pl.concat(cell.answers[cell.get_answer_indices(item_indices)] for cell in cells)
    step_lines = [
        pl.format("{}: {}", pl.lit(name.removeprefix(STEP_OUTPUT_PREFIX)), name)
        for name in answers.columns
        if name.startswith(STEP_OUTPUT_PREFIX)
    ]
    has_extractor = count_extracted(cells[0]) is not None
    return answers.select(
        pl.col("key", "reply", "prediction", "gold", "error", "status", "correct"),
        # The null literal keeps the expression valid without steps.
        step_outputs=pl.concat_str(*step_lines, pl.lit(None), separator="\n", ignore_nulls=True),
        is_extracted=pl.col("extracted") if has_extractor else pl.lit(False),
        is_close=pl.Series(np.concatenate([one[:, item_indices].ravel() for one in errors]) < 1),
    ).rows()


def _encode_answer(
    answer: _AnswerRow, messages: Sequence[Message], item_input: str, interner: StringInterner
) -> list[int]:
    """Return the indices of outcome, reply, prediction, gold, prompt and step outputs.

    A seventh element, 1, marks an answer that the extractor parsed.
    """
    outcome = answer.status
    if outcome == "ok" and answer.correct:
        outcome = "correct"
    elif outcome == "ok":
        outcome = "close" if answer.is_close else "wrong"
    texts = (outcome, answer.error or answer.reply or "", answer.prediction or "", answer.gold)
    encoded = [interner.intern_value(truncate_text(text)) for text in texts]
    encoded.append(interner.intern_prompt(messages, item_input))
    encoded.append(interner.intern_value(answer.step_outputs))
    if answer.is_extracted:
        encoded.append(1)
    return encoded
