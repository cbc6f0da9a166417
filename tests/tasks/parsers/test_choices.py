import pytest

from evalfleet_tasks.parsers.choices import parse_choice
from evalfleet_tasks.parsers.common import parse_response

OPTIONS = ["Lyon", "Paris", "a cat", "Vitamin A"]


def parse(reply, options=OPTIONS, question="", finish="stop"):
    return parse_response(reply, finish, parse_choice, question, options)[0]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        *(
            (reply, "B")
            for reply in ("ANSWER: **B**", "(B)", "$B$", "b.", "B. Paris", "paris", "答案是B")
        ),
        ("<think>A</think>B", "B"),
        ("A</think>B", "B"),
        ("It looks like A at first.\nAnswer: C", "C"),
        ("So we get $\\boxed{\\text{D}}$.", "D"),
        ("The correct answer is (B) Paris, not (A).", "B"),
        ("A good choice would be C", "C"),
        ("I think B", "B"),
        ("B\n\nOption A is wrong.", "B"),
        ("Answer: A cat", "C"),
        ("It must be vitamin A.", "D"),
        ("B. Paris\nQuestion: And now?\nAnswer: D", "B"),
        ("Answer: A\n\nExplanation:\nA. Lyon - yes\nB. Paris - no", "A"),
        ("Answer: B\n\nExplanation: The answer is based on geography.", "B"),
        ("The correct option is B. Lyon is not the capital.", "B"),
        ("Lyon isn't it.\n\n**B**", "B"),
        ("The answer is B as Lyon is smaller.", "B"),
        ("正确答案是 **B**。A错误", "B"),
        ("Option A: Lyon is small, so no.\nOption C: no.\nSo Paris.", None),
        ("ANSWER: Don't know", None),
        ("Answer: A and C", None),
        ("Answer: A, B", None),
        ("B or C", None),
        ("It is not B", None),
        ("B. Lyon", None),
        ("A. Lyon\nB. Paris", None),
        ("A hard question", None),
        ("I do not know", None),
        ("E", None),
    ],
)
def test_short_replies(reply, expected):
    assert parse(reply) == expected


@pytest.mark.parametrize(
    "ending",
    [
        "The best answer is B.",
        "My answer is (B).",
        "Therefore, option B is correct.",
        "So the answer to this question would be:\n\n**(B) Paris**",
        "Hence the city in question is:\n\nB) Paris\n\nIt has been the capital for centuries.",
        "The most likely choice is **B**.",
        "I'll go with B.",
        "I would choose option (B), since A is too small.",
        "That leaves B.",
        "This corresponds to option B.",
        "Option B best describes it.",
        "**Correct Option:** B",
        "**Correct answer: B. Paris** ✅",
        "✅ **Answer: B**",
        "### Final Answer\n\n**B. Paris**",
        "## Step 4: Decide\nThe final answer is: $\\boxed{B}$",
        "**Final Answer**\n\\[\n\\boxed{\\textbf{(B)}\\ \\text{Paris}}\n\\]",
        "Final Answer: The final answer is B. I hope it is correct.",
        "The answer is $\\boxed{\\text{Paris}}$.",
        "<answer>\nB\n</answer>",
        "<answer>(b)</answer>",
        '```json\n{"answer": "B"}\n```',
        "Answer - B",
        "Answer: b",
        "Answer: Option B",
        "Answer: [B]",
        "Answer: B (Paris)",
        "Answer: B\nConfidence: A+",
        "Answer: B\nAlternative answer: C",
        "Answer: B\n\nIf it asked about silk, the answer would be A.",
        "Answer: B\n\nThe next best option is A.",
        "Answer: B\n\nA. Lyon is too small.\nC. A cat is no city.",
        "The answer is A. Wait, that is the silk city. The answer is B.",
        "Final answer: A\n\nWait, I misread it. The answer is B.",
        "One might think the answer is A. Still, the best answer is Paris.",
        "The answer is not A. The answer is B.",
        "\nB",
        "Therefore, B.",
        "It comes down to:\n\n**B (Paris)**",
        "I cannot tell yet.\nInput: 2 cities\nOutput: 1 city\n\nFinal answer: B",
        "Selected option: B",
        "Answer: B\nThe answer is different from A in size.",
        "The answer is A. Actually, the correct option is B.",
        "So the answer is A? No. It is B.",
        "Respuesta: B",
        "La réponse est B.",
        "Die richtige Antwort ist B.",
        "Ответ: B",
        "正解はBです。",
        "정답은 B입니다.",
        "所以答案选B。",
        "因此，应选B项。",
    ],
)
def test_final_statement_outranks_analysis(ending):
    analysis = "1. **Lyon**: not the seat of government.\n2. **A cat** is not a city.\n"
    assert parse(analysis + ending) == "B"


@pytest.mark.parametrize(
    "reply",
    [
        "The answer is either A or B.",
        "The answer is (A) or (B).",
        "Answer: (A) Lyon and (B) Paris",
        "\\boxed{A} or \\boxed{B}",
        "The answer is not B.",
        "I don't think the answer is B.",
        "Option B is incorrect.",
        "B is unlikely.",
        "The wrong answer is B.",
        "It could be Lyon. It could also be Paris.",
        "Begin with Lyon. Its population is listed in the table, from which we then",
        "The options are:\nA. Lyon\nB. Paris\nC. a cat\nD. Vitamin A",
        "(a) The distance is 400 km.\n\nNone of the options fits.",
        "Paris is large, but the answer cannot be determined.",
        "The answer is A. Wait, no. Therefore it is B.",
        "Lyon is out. The best fit is:",
        "Answer: E",
        "I think the answer is A. Or is it?\n\n**B**",
        "Answer: $LETTER",
        '{"answer": null, "reason": "B is close"}',
    ],
)
def test_no_single_answer(reply):
    assert parse(reply) is None


@pytest.mark.parametrize(
    ("reply", "options", "expected"),
    [
        ("Aa", ["aa", "Aa", "AA"], "B"),
        ("B. Aa", ["aa", "Aa", "AA"], "B"),
        ("aA", ["aa", "Aa", "AA"], None),
        ("{1}", ["[1]", "{1}", "[]"], "B"),
        ("[]", ["[1]", "{1}", "[]"], "C"),
        ("Answer: (A)\nIt is a list.", ["[1]", "{1}", "[]"], "A"),
        ("Both fit. So **insulin (INS)** is the best choice.", ["Insulin", "Glucagon"], "A"),
        ("We add. So the total is 2 + 6 = 8.", ["2", "6", "9"], None),
        ("It is near. So it is closest to A (5 m) or option B (6 m).", ["5", "6"], None),
        ("C. Rome", ["Rome", "Oslo", "Rome"], "C"),
        ("Rome", ["Rome", "Oslo", "Rome"], None),
        ("The answer is E. coli.", ["E. coli", "S. aureus", "x", "y", "z"], "A"),
        ("The answer is (B) C. difficile.", ["E. coli", "C. difficile", "x"], "B"),
        ("Answer: (C) A and B", ["one", "two", "A and B"], "C"),
        ("Answer: C. None of the above", ["one", "two", "None of the above"], "C"),
        ("So it is none of the above.", ["one", "two", "None of the above"], "C"),
        ("The answer is: cannot be determined", ["5", "Cannot be determined"], "B"),
        ("Half of 24 is what we need. Therefore, the length is 12.", ["1", "12", "2"], "B"),
        ("Therefore, the current is 3 A.", ["", "", "", ""], None),
        ("The answer is I think unclear.", [""] * 10, None),
        ("Answer: I", [""] * 10, "I"),
        ("Yes, the bar is taller.", ["yes", "no"], "A"),
        ("No, it is not taller.", ["yes", "no"], "B"),
    ],
)
def test_option_texts(reply, options, expected):
    assert parse(reply, options) == expected


def test_option_texts_are_taken_from_the_question():
    question = "Which is a fruit?\n(A) leek\n(B) plum"
    assert parse("The answer is plum.", [""] * 10, question) == "B"


def test_negative_conclusion_needs_a_negative_question():
    reply = "Three are fine. So the incorrect statement is (C)."
    assert parse(reply, question="Which statement is incorrect?") == "C"
    assert parse(reply, question="Which statement holds?") is None


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("B. Because the", "B"),
        ("Let us look at B", None),
        ("The answer is B. Wait, let me rec", None),
        ("If it is the capital, the answer is B. But", None),
    ],
)
def test_truncated_replies(reply, expected):
    assert parse(reply, finish="length") == expected
