"""Replies to regression tasks."""

import pytest

from evalfleet_schemas.config.task import Task
from evalfleet_tasks.scoring import Scorer

QUESTION = "3 dogs and 4 cats are running on a 2.5 km track."


def parse_reply(reply, finish="stop", **config):
    scorer = Scorer(Task(type="regression", **config), {}, ())
    return scorer.parse_reply(reply, finish, question=QUESTION)[0]


@pytest.mark.parametrize("scale", [None, (0, 5)])
@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("4", "4"),
        ("4.0", "4"),
        ("2.50", "2.5"),
        ("-0.2", "-0.2"),
        ("5.3", "5.3"),
        ("4/5", "4"),
        ("**4**/5", "4"),
        ("**3.5/5**", "3.5"),
        ("4.2 / 5.0", "4.2"),
        ("3/5.", "3"),
        ("Score: 3.5 out of 5", "3.5"),
        ("Rating: 3", "3"),
        ("Rating (0-5): 3", "3"),
        ("Similarity: 4", "4"),
        ("Similarity score: 2.5\nConfidence: 0.9", "2.5"),
        ("Similarity: 4\nReason: both mention 2 animals.", "4"),
        ("4 stars", "4"),
        ("Four out of five.", "4"),
        ("3 out of 5 stars", "3"),
        ("4 (out of 5)", "4"),
        ("3 (roughly equivalent)", "3"),
        ("3 - roughly equivalent", "3"),
        ("4. Both mention 2 dogs.", "4"),
        ("1. They share only a topic.", "1"),
        ("4/5\n\nBoth have 3 dogs, but one has 2 cats.", "4"),
        ("I would rate this a 3.", "3"),
        ("I'd say 4.", "4"),
        ("I'd give it a 4, since both mention 3 dogs.", "4"),
        ("The similarity is 3.", "3"),
        ("The score is 2.5", "2.5"),
        ("These sentences get a score of 4 on a scale of 0 to 5.", "4"),
        ("On a scale from 0 to 5, I would rate them 3.", "3"),
        ("On a scale of 0-5, where 0 is unrelated and 5 is identical, I'd say 2.", "2"),
        ("3 on a 5-point scale", "3"),
        ("Sentence 1 has 3 dogs and sentence 2 has 4. Overall 2/5.", "2"),
        ("Both mention 3 dogs. 2 out of 5 words differ.\nAnswer: 4", "4"),
        ("Fluency: 3/5\nAccuracy: 5/5\nOverall score: 4/5", "4"),
        ("1. Both have dogs.\n2. One has cats.\n\nFinal score: 3", "3"),
        ('{"score": 3.5, "confidence": 0.9}', "3.5"),
        ('{"similarity": 4, "reason": "2 of 3 match"}', "4"),
        ("<score>4</score>", "4"),
        ("Rating: [[4]]", "4"),
        (r"\boxed{3.5}", "3.5"),
        (r"\boxed{\frac{4}{5}}", "4"),
        ("Similarity: 4\nConfidence: 9/10", "4"),
        ("Score: 4/5. Confidence: 90%", "4"),
        ("4\n\nSentence 1: A cat sleeps.\nSentence 2: A dog barks.\nAnswer: 2/5", "4"),
        ("I'd rate it 4/5 as both are close.", "4"),
        ("It deserves less than 3/5.", None),
        ("Sentence 1: 3 dogs run.\nSentence 2: 4 cats run.", None),
        ("They're about a 3.", "3"),
        ("Probably 4", "4"),
        ("Score: +3", "3"),
        ("This is a 4-star review.", "4"),
        ("On a scale of 0 (different) to 5 (equivalent), this pair is a 3.", "3"),
        ("Both races start at 3.", None),
        ("3 or 4", None),
        ("3-4", None),
        ("3 or 4 out of 5", None),
        ("3-4/5", None),
        ("Score: 3/5 or 4/5", None),
        ("Between 3 and 4.", None),
        ("Fluency: 3/5\nAccuracy: 5/5", None),
        ("It is not a 5/5.", None),
        ("Sentence 1 and sentence 2 are similar.", None),
        ("Both mention 3 dogs.", None),
        ("I need more context to rate them on a scale of 0 to 5.", None),
        ("Please give me 2 sentences and a scale from 0 to 5.", None),
        ("9" * 60, None),
        ("NaN", None),
    ],
)
def test_rating_is_parsed(reply, expected, scale):
    assert parse_reply(reply, range=scale) == expected


@pytest.mark.parametrize(
    "reply", ["8/10", "Score: 4 out of 10", "4 on a scale of 1 to 10", "They share 7 words.", "80%"]
)
def test_number_on_another_scale_is_unparsed(reply):
    assert parse_reply(reply, range=(0, 5)) is None


@pytest.mark.parametrize(
    ("reply", "expected"),
    [("About 1,250 calories.", "1250"), ("$1.2 million", "1200000"), ("1/2", "0.5")],
)
def test_quantity_is_parsed_without_a_scale(reply, expected):
    assert parse_reply(reply) == expected


@pytest.mark.parametrize(("reply", "expected"), [("0,75", "0.75"), ("80%", "0.8"), (".5", "0.5")])
def test_fraction_is_parsed_on_the_unit_scale(reply, expected):
    assert parse_reply(reply, range=(0, 1)) == expected


@pytest.mark.parametrize(("reply", "expected"), [("Score: 3", None), ("4/5. Both have", "4")])
def test_truncated_number_is_not_parsed(reply, expected):
    assert parse_reply(reply, "length") == expected


@pytest.mark.parametrize(
    ("labels", "reply", "expected"),
    [
        (["low", "medium", "high"], "I'd say **medium**.", "medium"),
        (["low", "medium", "high"], "2", None),
        ([1, 2, 3, 4, 5], "4/5", "4"),
        ([1, 2, 3, 4, 5], "3.5", "3.5"),
        ([1, 2, 3, 4, 5], "7", None),
        (["1.0", "1.5", "2.0"], "2", "2.0"),
        ({"1": "bad", "2": "fair", "3": "good"}, "Good", "3"),
        ({"1": "bad", "2": "fair", "3": "good"}, "2/3", "2"),
        ({"1": "bad", "2": "fair", "3": "good"}, "2 (fair)", "2"),
    ],
)
def test_ordered_label_is_parsed(labels, reply, expected):
    assert parse_reply(reply, labels=labels) == expected
