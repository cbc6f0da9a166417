"""Selects the gold column, by its name or else by elimination, and rejects unusable ones."""

import re
from collections.abc import Sequence

from evalfleet.cli.init import column_names
from evalfleet.cli.init.column_profiles import Column, is_blank
from evalfleet.cli.init.inference_types import InferenceError
from evalfleet.cli.init.option_columns import refers_to_options, select_text_field
from evalfleet_scheduler.datasets.table import Table, to_text, unwrap_singleton
from evalfleet_tasks.types.choice import are_option_letters

# What published test sets have in place of a withheld label.
_HIDDEN_LABEL = re.compile(r"-1(?:\.0)?|-100|-|\?|<unk>|hidden|nan|null", re.I)
_MIN_CONSTANT_OPTION_COUNT = 10  # fewer items may have the same right option by chance
_MIN_FILLED_SHARE = 0.5
_MIN_INPUT_TO_ANSWER_RATIO = 2  # of mean lengths


def infer_gold_column(
    table: Table, columns: Sequence[Column], inputs: Sequence[Column], options: Sequence[Column]
) -> Column:
    """Return the gold column. `inputs` are those given by the user. Raises InferenceError."""
    reserved = [*inputs, *options]
    columns = [
        column
        for column in columns
        if not any(column.is_part_of(other) or other.is_part_of(column) for other in reserved)
    ]
    usable = [
        column
        for column in columns
        if not _describe_objection(column)
        if not options or refers_to_options(column, options)
    ]
    candidates = _list_candidates(usable)
    _reject_code_benchmark(columns, candidates)
    has_question = any(column.key in column_names.QUESTION_NAMES for column in inputs or columns)
    named = [column for column in columns if column.name in table.suggested_gold]
    if len(named) > 1:  # annotators may also have a field for comments
        named = [column for column in named if not _is_remark(column)] or named
    named = named or _find_named_columns(columns, usable, has_question and len(candidates) > 1)
    if options:
        named = [column for column in named if column in usable] or named
    if named:
        return _select_named_column(
            [select_text_field(table, one) for one in named], candidates, bool(options)
        )
    return _select_by_elimination(columns, candidates, inputs)


def check_given_gold(gold: Column, columns: Sequence[Column], has_options: bool) -> list[str]:
    """Return notes if the user's choice is doubtful. Raises InferenceError if it is unusable."""
    if defect := _describe_rejection(gold, has_options):
        usable = [one for one in columns if not _describe_objection(one)]
        raise InferenceError(
            f"the gold column {gold.name!r} {defect}", "--gold", _list_candidates(usable)
        )
    objection = _describe_objection(gold)
    return [f"the gold column {gold.name!r} {objection}"] if objection else []


def _describe_rejection(gold: Column, has_options: bool) -> str | None:
    """Return why `gold` is unusable even if the user names it, or None."""
    if gold.reference_kind == "row numbers" and not _holds_answers(gold):
        return "holds row numbers"
    # If the right option is always the same, the options can be shuffled.
    return _describe_defect(gold) or (None if has_options else describe_constant(gold))


def _is_remark(column: Column) -> bool:
    return column.key == "comment" or column_names.is_metadata_name(column.key)


def _describe_defect(column: Column) -> str | None:
    """Return why no experiment can have `column` as its gold, or None."""
    if not column.texts and all(map(is_blank, column.values)):
        return "is empty in every row, as in a test set whose labels are withheld"
    if column.is_schema:
        return "holds schemas, which describe an answer and are not one"
    if (value := _find_constant_value(column)) and _HIDDEN_LABEL.fullmatch(value):
        return f"is {value} in every row, as in a test set whose labels are hidden"
    return None


def describe_constant(column: Column) -> str | None:
    value = _find_constant_value(column)
    if value is None or (
        are_option_letters([value]) and len(column.values) < _MIN_CONSTANT_OPTION_COUNT
    ):
        return None
    return f"is {value!r:.60} in every labelled row"


def _describe_objection(column: Column) -> str | None:
    """Return why `init` does not choose `column` as the gold by itself, or None."""
    if defect := _describe_defect(column):
        return defect
    # A date or a code is a normal output for an input, but a row number is not.
    is_output = column.key in column_names.OUTPUT_NAMES and column.reference_kind != "row numbers"
    if column.reference_kind and not (is_output or _holds_answers(column)):
        return f"holds {column.reference_kind}"
    if _has_positional_lists(column):
        return "holds a value for each option or token, and not an answer"
    return describe_constant(column)


def _find_constant_value(column: Column) -> str | None:
    if len(set(column.texts)) > 1:
        return None
    texts = [unwrap_singleton(value).strip() for value in column.values if not is_blank(value)]
    is_single_answer = len(texts) == 1 and _holds_answers(column)
    return texts[0] if len(set(texts)) == 1 and not is_single_answer else None


def _holds_answers(column: Column) -> bool:
    """Return whether the column is named `answer` or the like, or is a field of such a column."""
    return any(column_names.is_answer_name(one.key) for one in (column, column.parent) if one)


def _has_positional_lists(column: Column) -> bool:
    """Return whether the values are masks such as [1, 0, 0], or tag sequences."""
    lists = [value for value in column.sample if isinstance(value, list)]
    if _holds_answers(column) or not column.is_categorical:
        return False  # several annotators may give the same answer
    return 2 * sum(len(set(map(to_text, value))) < len(value) for value in lists) > len(
        column.texts
    )


def _list_candidates(usable: Sequence[Column]) -> list[Column]:
    """Return the columns that could be the gold, with those that look like labels first."""
    candidates = [
        column
        for column in usable
        if not column_names.is_input_name(column.key) or column.is_categorical
        if not column.parent or column.parent not in usable or _is_container(column.parent, usable)
        if not _is_container(column, usable)
    ]
    return sorted(candidates, key=lambda column: not _looks_like_labels(column))


def _is_container(column: Column, columns: Sequence[Column]) -> bool:
    """Return whether the fields of `column` are the item's columns, and not one JSON answer."""
    keys = [other.key for other in columns if other.parent is column]
    if keys and all(map(column_names.is_language_name, keys)):
        return True
    if not keys or column_names.is_gold_name(column.key):
        return False
    if all(other.is_part_of(column) for other in columns):
        return True
    has_top_level_input = any(
        other.parent is None and other.key in column_names.INPUT_NAMES for other in columns
    )
    return not has_top_level_input and any(key in column_names.INPUT_NAMES for key in keys)


def _looks_like_labels(column: Column) -> bool:
    return column.is_categorical or column.is_numeric


def _reject_code_benchmark(columns: Sequence[Column], candidates: Sequence[Column]) -> None:
    for column in columns:
        if column.key in column_names.UNIT_TEST_NAMES and column.matches(
            lambda text: "assert" in text
        ):
            raise InferenceError(
                f"{column.name!r} holds unit tests, and evalfleet does not execute generated code; "
                "comparing it with a reference as text would not measure correctness",
                "--gold",
                [other for other in candidates if other is not column],
            )


def _find_named_columns(
    columns: Sequence[Column], usable: Sequence[Column], ignores_attributes: bool
) -> list[Column]:
    """Return the columns of the first tier of gold names that has any."""
    for tier in column_names.GOLD_NAME_TIERS:
        named = [column for column in columns if column.key in tier]
        named = [column for column in named if not _is_container(column, columns)]
        top_level = [column for column in named if column.parent is None]
        if tier is column_names.PLAUSIBLE_GOLD_NAMES:
            named = [
                column
                for column in top_level
                if column.key not in column_names.ATTRIBUTE_NAMES
                or (column in usable and not ignores_attributes)
            ]
        else:  # an object such as `context` may have `labels` of its own
            named = top_level or [column for column in named if _is_item_field(column, columns)]
        if named:
            return sorted(named, key=lambda column: tier.index(column.key))
    return [column for column in usable if _has_compound_gold_name(column, ignores_attributes)]


def _is_item_field(column: Column, columns: Sequence[Column]) -> bool:
    """Return whether a nested field is neither part of the input nor of a named gold column."""
    assert column.parent is not None
    parent_key = column.parent.key
    is_named = column_names.is_input_name(parent_key) or column_names.is_gold_name(parent_key)
    return not is_named or _is_container(column.parent, columns)


def _has_compound_gold_name(column: Column, ignores_attributes: bool) -> bool:
    words = column.key.split("_")
    last_word = column_names.get_last_word(column.key)
    if column.parent or not column_names.PREDICTION_WORDS.isdisjoint(words):
        return False
    if column_names.is_metadata_name(column.key) or words[0] in ("incorrect", "wrong"):
        return False
    if ignores_attributes and last_word in column_names.ATTRIBUTE_NAMES:
        return False
    return last_word in column_names.GOLD_SUFFIXES or words[0] in ("gold", "expected", "correct")


def _select_named_column(
    named: Sequence[Column], candidates: Sequence[Column], has_options: bool
) -> Column:
    defects = [_describe_objection(column) for column in named]
    usable = [column for column, defect in zip(named, defects, strict=True) if not defect]
    if not usable:
        permitted = [column for column in named if not _describe_rejection(column, has_options)]
        candidates = [*permitted, *candidates]
        raise InferenceError(
            f"the gold column {named[0].name!r} {defects[0]}", "--gold", candidates
        )
    if not all(_are_equivalent(usable[0], other) for other in usable[1:]):
        raise InferenceError("several columns could be the gold", "--gold", usable)
    return min(usable, key=lambda column: column.is_numeric)


def _are_equivalent(first: Column, second: Column) -> bool:
    """Return whether the columns are equal, or are two encodings of the same labels."""
    if first.row_texts == second.row_texts:
        return True
    pair_count = len(set(zip(first.row_texts, second.row_texts, strict=True)))
    is_one_to_one = pair_count == len(set(first.row_texts)) == len(set(second.row_texts))
    return is_one_to_one and first.is_categorical and second.is_categorical


def _select_by_elimination(
    columns: Sequence[Column], candidates: Sequence[Column], inputs: Sequence[Column]
) -> Column:
    """Return the only column that can be the gold, given what the input probably is."""
    plausible = [
        column
        for column in candidates
        if not column_names.is_metadata_name(column.key)
        if column_names.PREDICTION_WORDS.isdisjoint(column.key.split("_"))
        if not column_names.is_input_name(column.key)
    ]
    plausible = [
        column for column in plausible if column.filled_share >= _MIN_FILLED_SHARE
    ] or plausible
    texts = [column for column in columns if column.is_text]
    named_inputs = [column for column in texts if column_names.is_input_name(column.key)]
    probable_input = next(iter([*inputs, *named_inputs, *texts]), None)
    plausible = [column for column in plausible if column is not probable_input]
    labels = [column for column in plausible if _looks_like_labels(column)]
    has_named_question = probable_input and probable_input.key in column_names.QUESTION_NAMES
    if labels and not has_named_question:  # the other text columns may be inputs
        plausible = labels
    if len(plausible) > 1:
        raise InferenceError("several columns could be the gold", "--gold", plausible)
    if labels:
        is_attribute = has_named_question or labels[0].key in column_names.PROVENANCE_NAMES
        if not is_attribute or len(candidates) == 1:
            return labels[0]
    if plausible and probable_input and _can_answer(plausible[0], probable_input, bool(inputs)):
        return plausible[0]
    reasons = [
        f"; {column.name!r} {defect}"
        for column in columns
        if (defect := _describe_objection(column))
    ]
    raise InferenceError(
        f"no column is clearly the gold{''.join(reasons[:5])}", "--gold", candidates
    )


def _can_answer(column: Column, input_column: Column, is_input_given: bool) -> bool:
    """Return whether a free-form `column` is the output for `input_column`, not a second input."""
    if column.key in column_names.PROVENANCE_NAMES:
        return False
    if is_input_given or input_column.is_question or input_column.key in ("input", "source", "src"):
        return True
    is_object = all(isinstance(value, dict | None) for value in column.sample)
    if is_object or column_names.is_language_name(column.key):
        return True
    return input_column.mean_length >= _MIN_INPUT_TO_ANSWER_RATIO * column.mean_length
