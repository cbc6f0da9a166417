import pytest

from evalfleet_tasks.parsers.common import ParserInput, parse_response
from evalfleet_tasks.parsers.text import is_no_answer, parse_full_text, parse_short_answer

LONG_TEXT = "The council met on Monday and discussed the budget at length. " * 8


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Oslo", "Oslo"),
        ("Answer: Oslo", "Oslo"),
        ("It is in Norway.\n\n**Answer:** Oslo", "Oslo"),
        ("It is in Norway.\n\n**Final Answer: Oslo**", "Oslo"),
        ("It is in Norway. So the answer is **Oslo**.", "Oslo"),
        ("It is in Norway, so the answer is Oslo.", "Oslo"),
        ('The answer is "Oslo". It is in Norway.', "Oslo"),
        ("Answer: Oslo\nExplanation: it is the capital.", "Oslo"),
        ("Hmm. <answer> Oslo </answer>", "Oslo"),
        ("The final answer is $\\boxed{\\text{Oslo}}$", "Oslo"),
        ('{"answer": "Oslo", "confidence": 1}', "Oslo"),
        ("Oslo\n\nQuestion: And of Peru?\nAnswer: Lima", "Oslo"),
        ("Question: Capital of Norway?\nAnswer: Oslo", "Oslo"),
        ("The answer is St. Louis.", "St. Louis"),
        ("The answer is Washington, D.C.", "Washington, D.C."),
        ("We close both. So the answer is ) ].", ") ]"),
        ("Answer: red\ngreen\nblue", "red\ngreen\nblue"),
    ],
)
def test_stated_answer(reply, expected):
    assert parse_short_answer(ParserInput(reply)) == expected


@pytest.mark.parametrize(
    "reply",
    [
        LONG_TEXT + "The mayor said the answer is more buses.",
        "The answer is more buses. " + LONG_TEXT.strip(),
        LONG_TEXT + "Residents got one answer: wait.",
        "Love is the answer",
        "The best option is to wait.",
        "Output: 5 tonnes a day",
    ],
)
def test_text_that_only_contains_cue_words_is_not_cut(reply):
    assert parse_short_answer(ParserInput(reply)) == reply


def test_full_text_is_never_cut():
    reply = "He asked.\nQuestion: why?\nAnswer: because.\nSo the answer is \\boxed{no}."
    assert parse_full_text(ParserInput(reply)) == reply
    assert parse_full_text(ParserInput(f"Answer: {reply}\n")) == reply


@pytest.mark.parametrize("parse", [parse_full_text, parse_short_answer])
def test_statuses(parse):
    assert parse_response("Par", "length", parse) == (None, "truncated")
    assert parse_response(" ", "stop", parse) == (None, "unparsed")
    assert parse_response("I'm sorry, but I can't assist with that.", "stop", parse)[1] == "refused"
    for translation in (
        "I'm sorry, I can't come",
        "I can't help you.",
        "I cannot provide for them",
    ):
        assert parse_response(translation, "stop", parse) == (translation, "ok")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Unanswerable.", True),
        ("**N/A**", True),
        ("<no_answer>", True),
        ("The answer cannot be determined from the given context.", True),
        ("Based on the passage, there is no answer.", True),
        ("The text does not mention who built the bridge.", True),
        ("Not enough information. The passage is about rivers.", True),
        ("None of the players", False),
        ("No", False),
        ("the Unknown Soldier", False),
        ("The text does not say, but it is Lisbon.", False),
        ("Not stated. It is probably Lisbon.", False),
    ],
)
def test_is_no_answer(text, expected):
    assert is_no_answer(text) is expected
