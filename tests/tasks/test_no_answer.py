"""Text items whose correct answer is that there is none."""

import polars as pl
import pytest

from evalfleet_schemas.config.task import Task
from evalfleet_tasks.no_answer import ALLOWS_NO_ANSWER_COLUMN, NO_ANSWER
from evalfleet_tasks.scoring import Scorer


def score_reply(reply, gold, metrics, finish="stop", allows_no_answer=True):
    scorer = Scorer(Task(type="text", metrics=metrics), {}, ())
    row = (*scorer.parse_reply(reply, finish), gold, [gold])
    schema = dict.fromkeys(["prediction", "status", "gold"], pl.String)
    answers = pl.DataFrame([row], schema | {"references": pl.List(pl.String)}, orient="row")
    if allows_no_answer:
        answers = answers.with_columns(pl.lit(True).alias(ALLOWS_NO_ANSWER_COLUMN))
    return scorer.score_answers(answers).select("^score_.*$").row(0)


@pytest.mark.parametrize("metrics", [["exact_match", "token_f1"], ["rouge2", "rougeL"]])
@pytest.mark.parametrize(
    ("reply", "finish", "gold", "expected"),
    [
        ("unanswerable", "stop", NO_ANSWER, 1),
        ("The passage does not say who the king was.", "stop", NO_ANSWER, 1),
        ("It names no year.\nAnswer: unanswerable", "stop", NO_ANSWER, 1),
        ("No", "stop", NO_ANSWER, 0),
        ("", "stop", NO_ANSWER, 0),
        ("I can't help with that.", "stop", NO_ANSWER, 0),
        ("No answer", "refusal", NO_ANSWER, 0),
        ("No answer", "length", NO_ANSWER, 0),
        ("The passage does not say who the king was.", "stop", "the king", 0),
        ("No answer", "stop", "no", 0),
        ("Not given", "stop", "not given", 1),
    ],
)
def test_only_a_stated_no_answer_matches_an_empty_gold(reply, finish, gold, expected, metrics):
    assert set(score_reply(reply, gold, metrics, finish)) == {expected}


def test_other_datasets_keep_the_plain_token_overlap():
    scores = score_reply("No answer", "no", ["token_f1"], allows_no_answer=False)
    assert scores == (0, pytest.approx(2 / 3))
