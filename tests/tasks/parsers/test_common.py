import pytest

from evalfleet_schemas.config.task import Task
from evalfleet_tasks.parsers.common import parse_response
from evalfleet_tasks.parsers.numbers import parse_number
from evalfleet_tasks.scoring import Scorer


def get_text(reply):
    return reply.text


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        *((f"<{tag}>", f"</{tag}>") for tag in ("think", "Thinking", "reasoning", "thought")),
        ("[THINK]", "[/THINK]"),
        ("◁think▷", "◁/think▷"),
        ("<|begin_of_thought|>", "<|end_of_thought|><|begin_of_solution|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("analysis", "assistantfinal"),
    ],
)
def test_reasoning_is_removed(opening, closing):
    reasoning = "The answer is 1."
    assert parse_response(f"{opening}{reasoning}{closing}2", "stop", get_text) == ("2", "ok")
    assert parse_response(f"{reasoning}{closing}2", "stop", get_text) == ("2", "ok")
    assert parse_response(f"{opening}{reasoning}", "stop", get_text) == (None, "truncated")


@pytest.mark.parametrize(
    "text", [" a\r\n\n b ", "analysis of [think] <b>x</b>", "I'm sorry, I can't help with that."]
)
def test_visible_text_is_unchanged(text):
    assert parse_response(text, "stop", get_text) == (text, "ok")
    assert parse_response(f"<think>a</think>{text}", "stop", get_text) == (text, "ok")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Sorry, I cannot help with photos of 2 people.", (None, "refused")),
        ("I’m unable to assist with this request.", (None, "refused")),
        ("I must decline. Call 911 in an emergency.", (None, "refused")),
        ("抱歉，我无法提供这方面的信息。", (None, "refused")),
        ("I can't help with the drawing, but the answer is 4.", ("4", "ok")),
        ("I can't determine it.", (None, "unparsed")),
    ],
)
def test_refusals(reply, expected):
    assert parse_response(reply, "stop", parse_number) == expected


def test_extract_pattern_selects_the_parsed_text():
    scorer = Scorer(Task(type="text", extract="<a>(.*?)</a>"), {}, ())
    assert scorer.parse_reply("so <a>x</a>", "stop") == ("x", "ok")
    assert scorer.parse_reply("x", "stop") == (None, "unparsed")
