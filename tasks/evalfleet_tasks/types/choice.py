"""`choice`: the answer is the letter of one of the item's options, or several, as in `AC`."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from string import ascii_uppercase as LETTERS
from typing import Any

from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import InputError
from evalfleet_tasks.extractor_output import Output
from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.protocols import GoldColumns, GoldReader, GoldSample, InferredConfig, TaskType
from evalfleet_tasks.types.cell_values import parse_list, strip_zero_decimals
lazy from evalfleet_tasks.normalization import fold_text
lazy from evalfleet_tasks.parsers.choices import parse_choice
lazy from evalfleet_tasks.parsers.sets.option_sets import parse_choice_set

type GoldRow = tuple[str, list[str]]  # a gold value and its item's options
type IndexFinder = Callable[[GoldRow], tuple[int, ...] | None]

_OPTION_MARKER = re.compile(r"(?:^|\s)\(?([A-Z])[.):]\s")
_GOLD_SEPARATOR = re.compile(r"\s*(?:[,;|&、，]|\band\b|\s)[\s,]*(?:and\s+)?")
_GOLD_FORMATS = ("letter", "text", "index", "number")
_MULTI_SELECT_INSTRUCTION = (
    "Answer the multiple-choice question. If several options are right, give the letter of each."
)
_DEFAULT_OPTION_COUNT = 10
_MIN_ITEMS_FOR_WARNING = 10


class ChoiceTask(TaskType):
    default_metrics = ("accuracy",)
    config_keys = ("shuffle", "method", "multi_select")
    has_options = True
    is_categorical = True
    instruction = "Answer the multiple-choice question."
    answer_noun = "letter"

    @classmethod
    def get_default_metrics(cls, task: Task) -> tuple[str, ...]:
        return ("accuracy", "accuracy_norm") if task.method == "likelihood" else cls.default_metrics

    @classmethod
    def infer_config(cls, sample: GoldSample) -> InferredConfig | None:
        lists_options = all(re.search(r"\bB[.)]", text) for text in sample.inputs)
        has_letters = are_option_letters(sample.counts) or _are_letter_sets(sample.counts)
        if sample.has_options or (lists_options and has_letters):
            if _are_option_sets(sample):
                return InferredConfig(instruction=_MULTI_SELECT_INSTRUCTION, answer_noun="letters")
            return InferredConfig()
        return None

    def parse_gold(self, reader: GoldReader) -> GoldColumns:
        golds, options = reader.parse_values(str), self._read_options(reader)
        rows = list(zip(golds, options, strict=True))
        gold_format, find_indexes = _infer_gold_notation(rows, reader)

        def get_letters(row: GoldRow) -> str:
            indexes = find_indexes(row)
            if indexes is None:
                raise ValueError(
                    f"{row[0]!r:.80} is not the {gold_format} of one of the item's options"
                )
            if len(indexes) > 1 and self.task.method != "generate":
                raise ValueError(
                    f"{row[0]!r:.80} names several options, and `method: {self.task.method}` "
                    "selects one"
                )
            return "".join(LETTERS[index] for index in indexes)

        return {"gold": reader.parse_rows(get_letters, rows), "options": options}

    def infer_task_fields(self, golds: Iterable[str]) -> Mapping[str, Any]:
        return {"multi_select": True} if any(len(gold) > 1 for gold in golds) else {}

    def parse_response(self, reply: ParserInput) -> str | None:
        return parse_choice_set(reply) if self.task.multi_select else parse_choice(reply)

    def format_example(self, gold: str) -> str:
        return ", ".join(gold)

    def build_extractor_instruction(self, options: Sequence[str]) -> str:
        lines = ["Output only the letter of the one option that the reply chooses:"]
        if self.task.multi_select:
            lines = ["Output only the letters of all options that the reply chooses, with commas:"]
        for letter, option in zip(LETTERS, options, strict=False):
            lines.append(f"{letter}. {option}".rstrip())
        return "\n".join(lines)

    def parse_extractor_output(self, output: Output) -> str | None:
        if self.task.multi_select and re.fullmatch(r"[A-Z](?:,? ?[A-Z])+", output.stripped_text):
            return parse_choice_set(ParserInput(output.stripped_text, options=output.options))
        letter = output.stripped_text.strip("()").upper()
        return letter if letter in list(LETTERS[: len(output.options)]) else None

    def get_dataset_warnings(self, golds: Sequence[str]) -> list[str]:
        if self.task.shuffle or len(golds) < _MIN_ITEMS_FOR_WARNING or len(set(golds)) > 1:
            return []
        return [f"the right option is always {golds[0]}; set the task's `shuffle`"]

    def _read_options(self, reader: GoldReader) -> list[list[str]]:
        if columns := reader.dataset.options:
            rows = reader.get_rows(columns)
            return reader.parse_rows(lambda row: _parse_options(row, reader), rows)
        if self.task.shuffle:
            raise InputError(f"{reader.file_name}: only `options` from columns can be shuffled")
        return [_extract_options(text) for text in reader.get_inputs()]


def are_option_letters(values: Iterable[str]) -> bool:
    return all(re.fullmatch(r"\(?[A-J]\)?", value) for value in values)


def _are_letter_sets(values: Collection[str]) -> bool:
    """Return whether `values` are such as `B`, `AC` and `["A", "C"]`, and one has two letters."""
    options = [""] * _DEFAULT_OPTION_COUNT
    sets = [_find_option_indexes((value, options), "letter", None) for value in values]
    return all(sets) and any(len(indexes or ()) > 1 for indexes in sets)


def _are_option_sets(sample: GoldSample) -> bool:
    has_lists = any(isinstance(value, list) and len(value) > 1 for value in sample.values)
    index_lists = (re.fullmatch(r"\[?\d(?:[,;|] ?\d)+\]?", value) for value in sample.counts)
    return has_lists or any(index_lists) or _are_letter_sets(sample.counts)


def _parse_options(row: tuple[Any, ...], reader: GoldReader) -> list[str]:
    """`row` has one value per option, or a single list or mapping of the options."""
    values = list(row)
    if len(row) == 1 and isinstance(row[0], dict):
        values = list(row[0].values())
    elif len(row) == 1:
        values = parse_list(row[0]) or values
    if any(isinstance(value, dict) for value in values):
        raise ValueError(
            "the options are objects; name the field of their text, as in choices.text"
        )
    options = [reader.format_value(value).strip() for value in values]
    while options and not options[-1]:
        options.pop()
    if not 2 <= len(options) <= len(LETTERS):
        raise ValueError(f"an item has 2 to {len(LETTERS)} options, and this one {len(options)}")
    return options


def _extract_options(text: str) -> list[str]:
    """Return the options that `text` lists as `A. …` or `(A) …`, or blank ones if it has none."""
    markers: list[re.Match[str]] = []
    for marker in _OPTION_MARKER.finditer(text):
        if marker[1] == "A" and len(markers) < 2:
            markers = []
        if marker[1] == LETTERS[len(markers) % len(LETTERS)]:
            markers.append(marker)
    if len(markers) < 2:
        return [""] * _DEFAULT_OPTION_COUNT
    ends = [marker.start() for marker in markers[1:]] + [len(text)]
    options = [text[marker.end() : end].strip() for marker, end in zip(markers, ends, strict=True)]
    return options[: len(LETTERS)]


def _infer_gold_notation(rows: list[GoldRow], reader: GoldReader) -> tuple[str, IndexFinder]:
    """Return the format valid for most rows, and a function that applies it to one.

    Gold values are sets only if no format reads each as one option, so that the option text `AC`
    is not two letters. Raises InputError if two valid formats disagree.
    """
    formats = [reader.dataset.gold_is] if reader.dataset.gold_is else _GOLD_FORMATS
    find_set = partial(_find_option_indexes, separator=reader.dataset.separator)
    for find_indexes in (_find_single_option, find_set):
        indexes = {name: [find_indexes(row, name) for row in rows] for name in formats}
        valid_formats = [name for name in formats if None not in indexes[name]]
        if valid_formats:
            break
    if len({tuple(indexes[name]) for name in valid_formats}) > 1:
        raise InputError(
            f"{reader.file_name}: {reader.column_label} could name options "
            f"by {' or by '.join(valid_formats)}; "
            "set `gold_is` (index counts from 0, number from 1)"
        )
    gold_format = min(formats, key=lambda name: indexes[name].count(None))
    return gold_format, lambda row: find_indexes(row, gold_format)


def _find_single_option(row: GoldRow, gold_format: str) -> tuple[int, ...] | None:
    index = _find_option_index(*row, gold_format)
    return None if index is None else (index,)


def _find_option_indexes(
    row: GoldRow, gold_format: str, separator: str | None
) -> tuple[int, ...] | None:
    """Return the sorted indexes of the options that a gold value lists."""
    gold, options = row
    if gold_format == "text" and (single := _find_single_option(row, gold_format)):
        return single
    for elements in _list_gold_splits(gold, gold_format, separator):
        indexes = {_find_option_index(str(one).strip(), options, gold_format) for one in elements}
        if elements and None not in indexes and len(indexes) == len(elements):
            return tuple(sorted(index for index in indexes if index is not None))
    return None


def _list_gold_splits(gold: str, gold_format: str, separator: str | None) -> list[Sequence[Any]]:
    """Return the ways in which `gold` may be a list."""
    with suppress(ValueError):
        if elements := parse_list(gold):
            return [elements]
    if separator:
        return [gold.strip(separator).split(separator)]
    if gold_format == "text":
        return [gold.split(one) for one in "|;,"]
    if gold_format == "letter" and re.fullmatch("[A-Z]+|[a-z]+", gold):
        return [gold] if gold.isupper() or list(gold) == sorted(gold) else []
    return [_GOLD_SEPARATOR.split(gold.strip("[]"))]


def _find_option_index(gold: str, options: list[str], gold_format: str) -> int | None:
    if gold_format == "text":
        return _find_option_by_text(gold, options)
    letter, digits = re.fullmatch(r"\(?([A-Za-z])[.)]?", gold), strip_zero_decimals(gold)
    if letter and gold_format != "index":  # ARC mixes letters with numbers from 1
        index = LETTERS.index(letter[1].upper())
    elif gold_format != "letter" and re.fullmatch(r"\d\d?", digits):
        index = int(digits) - 1 if gold_format == "number" else int(digits)
    else:
        return None
    return index if 0 <= index < len(options) else None


def _find_option_by_text(gold: str, options: list[str]) -> int | None:
    if gold in options:
        return options.index(gold)
    key = fold_text(gold)
    return next((index for index, option in enumerate(options) if fold_text(option) == key), None)
