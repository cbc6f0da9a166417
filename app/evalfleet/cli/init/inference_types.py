"""The arguments, results and error that the stages of `init`'s inference share."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from evalfleet.cli.init.column_profiles import Column
from evalfleet_schemas.errors import InputError

_MAX_LISTED_COLUMNS = 12
_MAX_EXAMPLE_LENGTH = 40


@dataclass(frozen=True)
class InferenceOptions:
    """What the command line sets. An empty field is inferred from the data."""

    input_columns: Sequence[str] = ()
    gold_column: str | None = None
    option_columns: Sequence[str] = ()
    gold_is: str | None = None
    task_type: str | None = None
    labels_path: str | None = None


class ColumnRoles(NamedTuple):
    input: Column
    gold: Column
    options: Sequence[Column]
    shown: Sequence[Column]  # by the prompts, including `input`
    omitted: Sequence[Column]


@dataclass
class InferredTask:
    task: dict[str, Any]  # the keys of the task section
    dataset: dict[str, Any]  # keys to add to the dataset section
    instruction: str | None = None
    answer_noun: str | None = None
    notes: list[str] = field(default_factory=list)


class InferenceError(InputError):
    """States `reason`, and lists each candidate as the `option` that selects it."""

    def __init__(self, reason: str, option: str, candidates: Sequence[Column] = ()) -> None:
        if not candidates:
            super().__init__(f"{reason}. No other column is a candidate for {option}")
            return
        lines = [f"{reason}. Choose with one of:"]
        for column in candidates[:_MAX_LISTED_COLUMNS]:
            lines.append(
                f"  {option} {shlex.quote(column.name)}  (such as {_format_examples(column)})"
            )
        if len(candidates) > _MAX_LISTED_COLUMNS:
            lines.append(f"  and {len(candidates) - _MAX_LISTED_COLUMNS:,} more")
        super().__init__("\n".join(lines))


def _format_examples(column: Column) -> str:
    examples = list(dict.fromkeys(column.texts))[: 3 if column.is_categorical else 1]
    return ", ".join(
        repr(text if len(text) <= _MAX_EXAMPLE_LENGTH else f"{text[:_MAX_EXAMPLE_LENGTH]}…")
        for text in examples
    )
