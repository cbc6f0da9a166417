"""Decides whether the first row of a delimited file or a sheet is a header or an item."""

from evalfleet.cli.init import column_names
from evalfleet.cli.init.column_profiles import REFERENCE_PATTERNS, Column
from evalfleet_tasks.types.choice import are_option_letters
from evalfleet_tasks.types.number import FORMATTED_NUMBER

_VALUE_PATTERNS = FORMATTED_NUMBER, *REFERENCE_PATTERNS.values()
_MIN_CONTRAST_ROW_COUNT = 4
_MAX_NAME_LENGTH = 60  # characters
_MIN_SENTENCE_WORD_COUNT = 4


def detect_header(columns: list[Column]) -> bool | None:
    """Return whether the names of `columns` are a header, or None if nothing indicates either."""
    last = columns[-1]
    if last.texts and len(columns) > 3 and are_option_letters([last.name, *last.texts]):
        return False  # an option of the first question may be any word
    if any(map(_has_conventional_name, columns)) or _are_numbered(columns):
        return True
    if any(map(_differs_in_type_from_name, columns)):
        return True
    if any(column.name in column.values or _is_typed_value(column.name) for column in columns):
        return False
    if any(map(_has_closed_value_set, columns)):
        return True
    return False if any(map(_has_sentence_as_name, columns)) else None


def _has_conventional_name(column: Column) -> bool:
    is_conventional = column_names.is_gold_name(column.key) or column_names.is_input_name(
        column.key
    )
    return is_conventional and column.name not in column.values


def _are_numbered(columns: list[Column]) -> bool:
    """Return whether the names are 0, 1 and so on, which pandas writes for unnamed columns."""
    names = [column.name for column in columns if column.name != "column1"]
    return len(names) > 1 and names == [str(index) for index in range(len(names))]


def _differs_in_type_from_name(column: Column) -> bool:
    if len(column.texts) < _MIN_CONTRAST_ROW_COUNT or column.has_generated_name:
        return False
    return not _is_typed_value(column.name) and column.matches(_is_typed_value, min_share=1)


def _is_typed_value(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in _VALUE_PATTERNS)


def _has_closed_value_set(column: Column) -> bool:
    """Return whether every value repeats, so that the name is unlikely to be another one."""
    if not column.is_categorical or column.has_generated_name:
        return False
    return all(column.texts.count(text) > 1 for text in set(column.texts))


def _has_sentence_as_name(column: Column) -> bool:
    has_many_words = len(column.name.split()) >= _MIN_SENTENCE_WORD_COUNT
    return len(column.name) > _MAX_NAME_LENGTH or (column.is_prose and has_many_words)
