"""Finds the columns that hold the options of multiple-choice items."""

import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

from evalfleet.cli.init import column_names
from evalfleet.cli.init.column_profiles import Column
from evalfleet_scheduler.datasets.table import Table, to_text
from evalfleet_tasks.types.choice import are_option_letters

_SECOND_OPTION_MARKER = re.compile(r"\sB[.)] |\(B\)")
_OPTION_POSITION = re.compile(r"\(?[A-Ja-j][.)]?|[A-J]+|\d(?:\.0)?")


def find_named_options(
    table: Table, columns: Sequence[Column], assigned: Sequence[Column]
) -> list[Column]:
    """Return the column that lists the options, or a column per option, or no columns.

    `assigned` are the columns that the user gave another role.
    """
    unassigned = [column for column in columns if column not in assigned]
    for column in unassigned:
        is_annotation = column.parent and column.parent.key not in ("question", "data")
        if column.key in column_names.OPTION_LIST_NAMES and not is_annotation and column.texts:
            return [select_text_field(table, column)]
    named = [column for column in unassigned if column_names.OPTION_NAME.fullmatch(column.key)]
    return named if 1 < len(named) < len(columns) - 1 else []


def find_positional_options(columns: Sequence[Column], gold: Column) -> list[Column]:
    """Return the options of MMLU's layout: the question, its options and the correct letter."""
    if not gold.texts or not are_option_letters(gold.texts):
        return []
    preceding = columns[: columns.index(gold)] if gold in columns else []
    question_index = next((index for index, column in enumerate(preceding) if column.is_text), None)
    if question_index is None or not gold.has_generated_name:
        return []
    options = list(preceding[question_index + 1 :])
    letter_count = max(LETTERS.index(text.strip("()")) for text in gold.texts) + 1
    return options if len(options) >= max(2, letter_count) else []


def has_inline_options(input_column: Column, gold: Column) -> bool:
    """Return whether most inputs list lettered options. ARC numbers those of a few items."""
    has_letters = gold.matches(lambda text: are_option_letters([text]))
    return has_letters and input_column.matches(_SECOND_OPTION_MARKER.search)


def refers_to_options(column: Column, options: Sequence[Column]) -> bool:
    """Return whether the values of `column` are the letters, numbers or texts of `options`."""
    if column.matches(_is_position_list):
        return True
    option_rows = zip(*(option.sample for option in options), strict=True)
    return all(
        to_text([text])[2:-2].casefold() in to_text(list(row)).casefold()
        for text, row in zip(column.row_texts, option_rows, strict=True)
    )


def _is_position_list(text: str) -> bool:
    return all(map(_OPTION_POSITION.fullmatch, re.findall(r"""[^\s,;|'"\[\]]+""", text)))


def select_text_field(table: Table, column: Column) -> Column:
    """Return a field such as `answers.text` if the values are objects, as in SQuAD or TriviaQA."""
    value = next((value for value in column.sample if value), None)
    if isinstance(value, list):
        value = value[0]
    if isinstance(value, dict):
        fields = {column_names.make_name_key(key): key for key in value}
        is_span = fields.keys() <= {"text", "spans", "label", "answer_start", "answer_end", "types"}
        for key in ("aliases", "text", "spans"):
            if key in fields and (key == "aliases" or is_span or len(fields) <= 2):
                return Column(table, f"{column.name}.{fields[key]}", column)
    return column
