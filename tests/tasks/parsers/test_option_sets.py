import pytest

from evalfleet_tasks.parsers.common import parse_response
from evalfleet_tasks.parsers.sets.option_sets import parse_choice_set

OPTIONS = ["copper", "glass", "silver", "dry wood"]


def parse_letters(text, options=OPTIONS, finish="stop"):
    return parse_response(text, finish, parse_choice_set, "Which conduct?", options)[0]


@pytest.mark.parametrize(
    "text",
    [
        "AC",
        "CA",
        "ac",
        "A,C",
        "A C",
        "a, c",
        "A and C",
        "(A) and (C).",
        "(A)(C)",
        "**A**, **C**",
        "A、C",
        '["A", "C"]',
        '{"answer": ["A", "C"]}',
        '{"A": true, "B": false, "C": true, "D": false}',
        "Copper and silver",
        "A. copper\nC. silver",
        "A) copper, C) silver",
        "A (copper) and C (silver)",
        "copper (A), silver (C)",
        "- A\n- C",
        "Options A and C",
        "Both A and C are correct.",
        "A and C are correct. B is not.",
        "The correct answers are A and C.",
        "The correct options are:\n\nA. copper\nC. silver",
        "B is an insulator, and so is D.\n\nAnswer: A, C",
        "The answer is (A) and (C), because metals conduct.",
        "Answer: AC\n\nGlass is an insulator.",
        "A: yes\nB: no\nC: yes\nD: no",
        "A. copper - correct\nB. glass - incorrect\nC. silver - correct\nD. dry wood - incorrect",
        r"\boxed{AC}",
        r"\boxed{A}, \boxed{C}",
        "The best conductors are:\n\n**A) copper**\n**C) silver**\n\nBoth are metals.",
        "答案是AC",
        "故选：AC。",
    ],
)
def test_reads_several_options(text):
    assert parse_letters(text) == "AC"


@pytest.mark.parametrize(
    "text",
    [
        "B",
        "(b)",
        "Glass.",
        "B. glass",
        "Only B",
        "Answer: B) the transparent one",
        "The answer is B.",
        "I would go with B",
        "B is the best choice here.",
        "B, not A",
    ],
)
def test_reads_one_option(text):
    assert parse_letters(text) == "B"


@pytest.mark.parametrize(
    "text",
    [
        "A or C",
        "A/C",
        "A-C",
        "A, F",
        "BAD",
        "A, maybe C",
        "A. silver",
        "Copper and gold",
        "Answer: A, gold",
        "Answer: A. a red metal, C. a white metal",
        "Answer: A\nC is also correct.",
        "Answer: A\nAnswer: C",
        "A is correct. C conducts well.",
        "A is correct, and so is C.",
        "All but B",
        "All except B",
        "Not A and C",
        "A and C are incorrect.",
        "None",
        "A. copper\nB. glass\nC. silver\nD. dry wood",
    ],
)
def test_leaves_a_doubtful_reply_unparsed(text):
    assert parse_letters(text) is None


def test_option_text_that_resembles_a_list():
    assert parse_letters("AC", ["DC", "AC", "both", "neither"]) is None
    assert parse_letters("salt and pepper", ["salt", "pepper", "salt and pepper"]) == "C"
    assert parse_letters("2, 11", ["2", "4", "11", "1"]) == "AC"


def test_truncated_list_has_no_prediction():
    assert parse_letters("Answer: A, ", finish="length") is None
