"""Selects the input column, and the other columns that the prompts show."""

from collections.abc import Sequence
from typing import NamedTuple

from evalfleet.cli.init import column_names
from evalfleet.cli.init.column_profiles import Column, is_blank
from evalfleet.cli.init.inference_types import InferenceError
from evalfleet.cli.init.leakage import contains_gold, describe_leak, is_gold_copy

_MAX_UNNAMED_INPUT_COUNT = 3
_MIN_DOMINANT_LENGTH_RATIO = 4  # of mean lengths, for one text column to be the input
_MIN_FILLED_SHARE = 0.5
_MIN_OMITTED_LENGTH = 15  # mean characters from which an omitted column is reported
_MIN_CONFLICT_SHARE = 0.2
_MIN_CONFLICT_COUNT = 3


class InputSelection(NamedTuple):
    input_column: Column
    prompt_columns: list[Column]  # including `input_column`, in the order of the prompt
    omitted_columns: list[Column]
    notes: list[str]


def select_inputs(
    columns: Sequence[Column], given: Sequence[Column], gold: Column, options: Sequence[Column]
) -> InputSelection:
    """Return the columns that the model sees. Raises InferenceError."""
    answer_roots = [_get_answer_root(gold), *map(_get_answer_root, options)]
    columns = [
        column
        for column in columns
        if column.texts and not any(column.is_part_of(root) for root in answer_roots)
        if not any(other.parent is column for other in columns)
    ]
    defects = {column: _describe_input_defect(column, gold) for column in columns}
    usable = [column for column in columns if not defects[column]]
    notes = [_check_given_input(column, gold, usable) for column in given]
    inputs = (
        list(given) or _find_named_inputs(usable) or _find_unnamed_inputs(usable, defects, gold)
    )
    shown = inputs if len(given) > 1 else _add_context(inputs, usable, gold)
    omitted = [
        column for column in usable if not any(_are_redundant(column, other) for other in shown)
    ]
    if not given:
        _check_inputs_suffice(shown, omitted, gold, options)
    notes += _list_notes(shown, omitted, defects)
    # A row whose input is empty is an error, but an empty context is not.
    complete = (column for column in [*inputs, *shown] if not any(map(is_blank, column.values)))
    input_column = given[0] if given else next(complete, inputs[0])
    return InputSelection(input_column, shown, omitted, [note for note in notes if note])


def _get_answer_root(column: Column) -> Column:
    """Return `answers` for `answers.text`, because its other fields describe the answer too."""
    parent = column.parent
    if parent is None or column_names.is_language_name(column.key):
        return column
    is_answer = (
        column_names.is_gold_name(parent.key) or parent.key in column_names.OPTION_LIST_NAMES
    )
    return parent if is_answer else column


def _describe_input_defect(column: Column, gold: Column) -> str | None:
    if column.reference_kind:
        return f"it holds {column.reference_kind}"
    return describe_leak(column, gold)


def _check_given_input(column: Column, gold: Column, usable: Sequence[Column]) -> str | None:
    """Return a note if the user's choice is doubtful. Raises InferenceError if it is unusable."""
    defect = _describe_input_defect(column, gold)
    if _is_forbidden_input(column, gold):
        raise InferenceError(f"{column.name!r} cannot be the input: {defect}", "--input", usable)
    return defect and f"{column.name!r} may be a poor input: {defect}"


def _is_forbidden_input(column: Column, gold: Column) -> bool:
    """URLs, addresses, dates and codes are not: the user may say that they are the items."""
    if column.reference_kind in ("file names", "row numbers"):
        return True
    is_id = column.reference_kind is not None and column_names.is_identifier_name(column.key)
    return is_id or is_gold_copy(column, gold)


def _find_named_inputs(usable: Sequence[Column]) -> list[Column]:
    """Return the columns whose names say that they are inputs, the likeliest first."""
    texts = [column for column in usable if _could_be_input(column)]
    has_top_level_name = any(
        column.parent is None and column.key in column_names.INPUT_NAMES for column in texts
    )
    if has_top_level_name:
        texts = [column for column in texts if column.parent is None]
    pair = [column for column in texts if column_names.PAIR_MEMBER_NAME.fullmatch(column.key)]
    named = [column for column in texts if column.key in column_names.INPUT_NAMES]
    named.sort(key=lambda column: column_names.INPUT_NAMES.index(column.key))
    if named and named[0].key not in ("title", "headline", "source"):
        return [named[0], *pair]
    compound = [column for column in texts if _has_compound_input_name(column)]
    if pair:
        return pair
    if named:
        return [named[0], *compound]
    if len({column_names.get_last_word(column.key) for column in compound}) < len(compound):
        raise InferenceError("several columns could be the input", "--input", compound)
    return compound or [column for column in texts if column.key in column_names.CONTEXT_NAMES]


def _could_be_input(column: Column) -> bool:
    """`source` may hold a category, `title` Dr or Ms, and COPA's `question` cause or effect."""
    if column.key == "question":
        return not (column.is_categorical and column.matches(str.isalpha))
    return column.is_text or column.key not in ("source", "src", "title")


def _has_compound_input_name(column: Column) -> bool:
    """Return whether the name is one such as `review_body` or `postText`."""
    words = column.key.split("_")
    if not column.is_prose or len(words) < 2 or column.filled_share < _MIN_FILLED_SHARE:
        return False
    if not (column_names.ANSWER_WORDS | column_names.PREDICTION_WORDS).isdisjoint(words):
        return False
    is_input_word = words[-1] != "source" and column_names.is_input_name(words[-1])
    return is_input_word and not column_names.is_metadata_name(column.key)


def _find_unnamed_inputs(
    usable: Sequence[Column], defects: dict[Column, str | None], gold: Column
) -> list[Column]:
    """Return the only text column, or all those of a file without a header."""
    texts = [
        column
        for column in usable
        if column.is_text and column.filled_share >= _MIN_FILLED_SHARE
        if not column_names.is_metadata_name(column.key)
    ]
    texts = [column for column in texts if column.is_prose] or texts
    if not texts:
        reasons = [
            f"; not {column.name!r}, as {defect}" for column, defect in defects.items() if defect
        ]
        candidates = [column for column in defects if not _is_forbidden_input(column, gold)]
        raise InferenceError(
            f"no column is clearly the input{''.join(reasons[:5])}",
            "--input",
            candidates,
        )
    longest, *others = sorted(texts, key=lambda column: column.mean_length, reverse=True)
    is_numbered = len({column.key.rstrip("0123456789") for column in texts}) == 1
    if is_numbered and len(texts) <= _MAX_UNNAMED_INPUT_COUNT:
        return sorted(texts, key=lambda column: 2 * column.mean_length < longest.mean_length)
    if any(
        _MIN_DOMINANT_LENGTH_RATIO * other.mean_length > longest.mean_length for other in others
    ):
        reason = "several columns could be the input (repeat --input to show more than one)"
        raise InferenceError(reason, "--input", texts)
    return [longest]


def _add_context(inputs: list[Column], usable: Sequence[Column], gold: Column) -> list[Column]:
    """Return `inputs` and the context columns, in the order of the file."""
    context = [
        column
        for column in usable
        if _is_context(column, inputs[0]) and not any(_are_redundant(column, one) for one in inputs)
        # An answer is to be found in a passage, but a title that has it gives it away.
        if column.key != "title" or not contains_gold(column, gold)
    ]
    positions = {column.name: index for index, column in enumerate(usable)}
    return sorted([*inputs, *context], key=lambda column: positions.get(column.name, len(usable)))


def _are_redundant(first: Column, second: Column) -> bool:
    is_nested = first.is_part_of(second) or second.is_part_of(first)
    return is_nested or first.row_texts == second.row_texts


def _is_context(column: Column, input_column: Column) -> bool:
    parent = column.parent
    if parent and parent.key in ("context", "contexts"):
        return column.key in (*column_names.CONTEXT_NAMES, "sentences", "text")
    if parent and not input_column.is_part_of(parent):
        return False
    if column.key in ("text", "subject"):
        return column.is_prose
    is_pair_member = column_names.PAIR_MEMBER_NAME.fullmatch(column.key) is not None
    return is_pair_member or column.key in column_names.CONTEXT_NAMES


def _check_inputs_suffice(
    shown: Sequence[Column], omitted: Sequence[Column], gold: Column, options: Sequence[Column]
) -> None:
    """Raise if many items look the same to the model, yet differ in gold and in omitted text."""
    visible = [*shown, *options]
    conflict_count = _count_conflicts(visible, gold)
    if conflict_count < max(_MIN_CONFLICT_COUNT, _MIN_CONFLICT_SHARE * len(gold.texts)):
        return
    missing = [
        column
        for column in omitted
        if column.is_prose and 2 * _count_conflicts([*visible, column], gold) < conflict_count
        if column_names.ANSWER_WORDS.isdisjoint(column.key.split("_")) or column.key == "answer"
        if column.key not in ("reply", "prediction")
    ]
    names = ", ".join(repr(column.name) for column in shown)
    if missing or all(len(set(column.row_texts)) == 1 for column in visible):
        raise InferenceError(
            f"items that are equal in {names} have different gold values, so the prompts need "
            "another column (repeat --input to show more than one)",
            "--input",
            [*shown, *(missing or omitted)],
        )


def _count_conflicts(visible: Sequence[Column], gold: Column) -> int:
    """Count the distinct pairs of visible values and gold, beyond one for each visible value."""
    rows = list(zip(*(column.row_texts for column in visible), strict=True))
    return len(set(zip(rows, gold.row_texts, strict=True))) - len(set(rows))


def _list_notes(
    shown: Sequence[Column], omitted: Sequence[Column], defects: dict[Column, str | None]
) -> list[str]:
    notes = [
        f"the prompts omit {column.name}, because {defect}"
        for column, defect in defects.items()
        if defect and column_names.is_input_name(column.key)
        if all(column.name != other.name for other in shown)
    ]
    names = [
        column.name
        for column in omitted
        if column.mean_length > _MIN_OMITTED_LENGTH and not column.is_categorical
    ]
    if names:
        notes.append(
            f"the prompts omit {', '.join(names)}; include a column with {{{{ row.NAME }}}}"
        )
    return notes
