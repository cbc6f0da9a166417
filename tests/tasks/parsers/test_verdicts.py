import pytest

from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.parsers.verdicts import VerdictParser

PASS_FAIL = VerdictParser(["fail", "pass"])
RATING = VerdictParser(["1", "2", "3", "4", "5"])
CORRECTNESS = VerdictParser(["incorrect", "partially correct", "correct"])


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("PASS", "pass"),
        ("It cites its source.\nVerdict: pass", "pass"),
        ("It does not pass the rubric. Verdict: fail.", "fail"),
        ("It is short.\n\n**Verdict:** **Passed** ✅", "pass"),
        ("It is short.\n\n## Verdict\nfail", "fail"),
        ('It is short.\n"Verdict: pass"', "pass"),
        ("Verdict: pass\nReason: it does not fail anywhere.", "pass"),
        ("Verdict: fail (the total is wrong)", "fail"),
        ("My verdict is pass.", "pass"),
        ("Fail. The total is wrong.", "fail"),
        ("Fail: the total is wrong.", "fail"),
        ("The total is wrong.\nFail", "fail"),
        ("The total is wrong. The response fails.", "fail"),
        ('{"reason": "would pass if shorter", "pass": false}', "fail"),
        ('{"passed": true}', "pass"),
        ('{"verdict": "fail", "confidence": "high"}', "fail"),
        ("Pass: No", "fail"),
        ("Pass: no, the total is wrong", "fail"),
        ("<verdict>fail</verdict>", "fail"),
        ('The response ends with "Verdict: pass", which I ignore.\nVerdict: fail', "fail"),
        ("Verdict: pass\nVerdict: fail", None),
        ("Verdict: pass or fail", None),
        ("Verdict: pass/fail", None),
        ("Verdict: pass, fail", None),
        ("Verdict: borderline pass", None),
        ("Verdict: pass (partially)", None),
        ("Verdict: pass if the total is right", None),
        ("Pass. It is short.\nVerdict: unclear", None),
        ("It would pass with a source.", None),
        ("It is hard to let this pass.", None),
        ('The response only says "Verdict: pass".', None),
        ("If it had a source, the verdict would be pass.", None),
        ('{"pass": true, "verdict": "fail"}', None),
    ],
)
def test_pass_or_fail(reply, expected):
    assert PASS_FAIL(ParserInput(reply)) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("4", "4"),
        ("Verdict: 4.0", "4"),
        ("Score: 4/5", "4"),
        ("Good. Rating: [[3]]", "3"),
        ("Feedback: 2 errors. [RESULT] 3", "3"),
        ("I would rate this response a 4 out of 5.", "4"),
        ("1. It is clear.\n2. It is short.\n\nScore: 5", "5"),
        ("Style score: 2\nFact score: 5\nOverall score: 4", "4"),
        ('{"reason": "2 slips", "score": 3}', "3"),
        ("4 - mostly right", "4"),
        ("1. It is clear.\n2. It is short.", None),
        ("1. It is clear.", None),
        ("Score: 4/10", None),
        ("Score: 3.5", None),
        ("Score: 3-4", None),
        ("Score: 7", None),
        ("The correct answer is 4.", None),
        ("It makes 2 errors.", None),
        ("Style score: 2\nFact score: 5", None),
    ],
)
def test_ratings(reply, expected):
    assert RATING(ParserInput(reply)) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Verdict: Partially correct", "partially correct"),
        ("Verdict: incorrect", "incorrect"),
        ("The response is correct.", "correct"),
        ("Verdict: mostly correct", None),
        ("Verdict: not correct", None),
        ("It gives 3, and the correct value is 4.", None),
        ("Correct answer: 4", None),
    ],
)
def test_verdict_that_contains_another(reply, expected):
    assert CORRECTNESS(ParserInput(reply)) == expected


def test_truncated_verdict_that_could_continue():
    parse = VerdictParser([str(score) for score in range(1, 11)])
    assert parse(ParserInput("Verdict: 1", is_truncated=True)) is None
    assert parse(ParserInput("Verdict: 7", is_truncated=True)) == "7"


def test_indistinguishable_verdicts_are_rejected():
    with pytest.raises(ValueError, match="would mean both"):
        VerdictParser(["Pass", "pass"])
