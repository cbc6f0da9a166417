"""Text items whose correct answer is that there is none (`empty_gold: keep`), as in SQuAD 2.

Their gold value is `NO_ANSWER`, and so is each prediction that states that there is no answer.
Few-shot examples, judges and plugins therefore need no special case.
"""

from collections.abc import Sequence

import polars as pl

from evalfleet_tasks.parsers.common import ParserInput
lazy from evalfleet_tasks.normalization import tokenize_answer
lazy from evalfleet_tasks.parsers.text import is_no_answer, parse_short_answer

NO_ANSWER = "No answer"  # few-shot examples show it, so it is part of cache keys
# A working column of the items of a dataset that has `empty_gold: keep`.
ALLOWS_NO_ANSWER_COLUMN = "_allows_no_answer"


def normalize_no_answers(answers: pl.DataFrame) -> pl.DataFrame:
    """Replace each prediction that states that there is no answer with `NO_ANSWER`."""
    keys = ["prediction", "references"]
    distinct = answers.select(keys).drop_nulls().unique()
    normalized = [_normalize_prediction(*row) for row in distinct.iter_rows()]
    distinct = distinct.with_columns(_normalized=pl.Series(normalized, dtype=pl.String))
    answers = answers.join(distinct, keys, "left", maintain_order="left")
    return answers.with_columns(prediction="_normalized").drop("_normalized")


def is_answerability_wrong(prediction: str, references: Sequence[str]) -> bool:
    """Return whether only one side is `NO_ANSWER`, in which case shared words earn no credit."""
    return (prediction == NO_ANSWER) != (NO_ANSWER in references)


def _normalize_prediction(prediction: str, references: Sequence[str]) -> str:
    stated_answer = parse_short_answer(ParserInput(prediction)) or prediction
    if not is_no_answer(stated_answer):
        return prediction
    # An answerable item's reference may itself be a word such as "none" or "unknown".
    is_reference = tokenize_answer(stated_answer) in map(tokenize_answer, references)
    return prediction if is_reference and NO_ANSWER not in references else NO_ANSWER
