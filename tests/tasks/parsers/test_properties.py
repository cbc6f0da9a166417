"""Invariants that hold for every parser."""

import math
import time
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalfleet_tasks.parsers.choices import parse_choice
from evalfleet_tasks.parsers.common import ParserInput, parse_response
from evalfleet_tasks.parsers.expressions import parse_expression
from evalfleet_tasks.parsers.json_values import parse_json
from evalfleet_tasks.parsers.labels import LabelParser
from evalfleet_tasks.parsers.numbers import parse_number
from evalfleet_tasks.parsers.text import parse_full_text, parse_short_answer
from evalfleet_tasks.parsers.verdicts import VerdictParser

OPTIONS = ["red", "green", "blue", "12"]
QUESTION = "Which of the 3 lamps is green, if 12 are not?"
PARSERS = {
    "choice": parse_choice,
    "number": parse_number,
    "math": parse_expression,
    "label": LabelParser({color: [color] for color in OPTIONS[:3]}),
    "verdict": VerdictParser(["fail", "pass"]),
    "short_answer": parse_short_answer,
    "full_text": parse_full_text,
    "json": parse_json,
}
STATEMENTS = [
    *(("choice", statement, "B") for statement in ("Answer: B", "So the answer is (B).")),
    *(("number", statement, "7") for statement in ("Answer: 7", "We get \\boxed{7}.", "#### 7")),
    *(("math", statement, "2x") for statement in ("Final answer: $2x$", "\\boxed{2x}")),
    *(("label", statement, "green") for statement in ("Label: green", "The answer is green.")),
    *(
        ("short_answer", statement, "Oslo")
        for statement in ("Answer: Oslo", "<answer>Oslo</answer>")
    ),
    ("verdict", "Verdict: pass", "pass"),
]
REASONING_LINES = st.sampled_from(
    [
        "Let me think.",
        "A is not it, and (C) is unlikely.",
        "It could be **red**, or it could fail.",
        "1. **Blue**: 3 + 9 = 12",
        "If it were dark, the answer would be 5.",
        "At first I thought the answer is D.",
        "Is it blue? I cannot tell yet.",
        "Wait, let me check that.",
        "",
    ]
)
FRAGMENTS = [
    *(
        "Answer:",
        "the answer is ",
        "Verdict: ",
        "\\boxed{",
        "<answer>",
        "</answer>",
        "\nQuestion: ",
    ),
    *(
        "\\frac{",
        "\\(",
        "\\)",
        "```",
        "**",
        "red",
        "pass",
        "not ",
        "So ",
        " is:\n",
        "one",
        "9" * 100,
        "İ",
        "万",
    ),
    *"{}[]()\"'1209,.-/e$AbI \n=:<",
]
ANY_TEXT = st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join)


def parse(name, reply, finish="stop"):
    return parse_response(reply, finish, PARSERS[name], QUESTION, OPTIONS)[0]


@settings(derandomize=True, max_examples=60)
@given(st.lists(REASONING_LINES, max_size=6), st.sampled_from([1, 60]), st.booleans())
def test_reasoning_and_restated_question_do_not_change_a_stated_answer(lines, count, restates):
    reasoning = "\n".join(lines * count)
    restated = f"\nQuestion: {QUESTION}" if restates else ""
    for name, statement, expected in STATEMENTS:
        assert parse(name, f"{reasoning}{restated}\n{statement}") == expected
        assert parse(name, f"{QUESTION}\n{reasoning}\n{statement}") == expected
        assert parse(name, f"<think>{reasoning}\nAnswer: 1</think>{statement}") == expected


@settings(derandomize=True, max_examples=300)
@given(ANY_TEXT, st.sampled_from(["stop", "length"]))
def test_any_text_gives_a_valid_prediction_or_none(reply, finish):
    predictions = {name: parse(name, reply, finish) for name in PARSERS}
    assert "" not in predictions.values()
    assert predictions["choice"] in (*"ABCD", None)
    assert predictions["label"] in (*OPTIONS[:3], None)
    assert predictions["verdict"] in ("pass", "fail", None)
    assert math.isfinite(float(predictions["number"] or 0))


@settings(derandomize=True, max_examples=300)
@given(ANY_TEXT)
def test_short_answer_is_idempotent(reply):
    answer = parse("short_answer", reply)
    assert answer is None or parse_short_answer(ParserInput(answer)) == answer


@settings(derandomize=True)
@given(
    st.decimals(-(10**9), 10**9, places=2),
    st.sampled_from(
        ["{}", "{:,}", "Answer: **{:,}**.", "2 steps give {} apples", "\\boxed{{{}}} or so"]
    ),
)
def test_number_is_parsed_through_any_markup(number, template):
    assert Decimal(parse_number(ParserInput(template.format(number)))) == number


@pytest.mark.parametrize("name", PARSERS)
def test_repetitive_input_takes_linear_time(name):
    """At this length a linear parser takes milliseconds, and a quadratic one many seconds."""
    for fragment in (*FRAGMENTS, "[1]", "{} ", "1,", "A. ", "<think>", "\n\nInput: 1"):
        reply = "Answer: x" + fragment * (60_000 // len(fragment)) + "x"
        start = time.process_time()
        parse(name, reply)
        assert time.process_time() - start < 1, fragment
