import pytest

from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.parsers.expressions import parse_expression


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("x^2 + 1", "x^2 + 1"),
        ("$\\frac{1}{2}$", "\\frac{1}{2}"),
        ("[0, 1)", "[0, 1)"),
        ("y = 2x + 1", "y = 2x + 1"),
        ("So \\boxed{\\frac{\\sqrt{a^{2}}}{3}}.", "\\frac{\\sqrt{a^{2}}}{3}"),
        ("So \\boxed{\\{1, 2\\}}.", "\\{1, 2\\}"),
        ("First \\boxed{1}. That is wrong; it is \\boxed{2}.", "2"),
        ("The roots are $\\boxed{1}$ and $\\boxed{-2}$.", "1, -2"),
        ("\\boxed{3}\n\nThe answer is in meters.", "3"),
        ("I put it in \\boxed{}.\nAnswer: 2\\pi", "2\\pi"),
        ("Final Answer: The final answer is $2\\sqrt{3}$. I hope it is correct.", "2\\sqrt{3}"),
        ("**Answer:** \\( (1, 2) \\)", "(1, 2)"),
        ("**Final Answer:**\n\\[\n\\frac{3}{4}\n\\]", "\\frac{3}{4}"),
        ("<answer>x - 1</answer>", "x - 1"),
        ("Answer: 3 + 4 = 7", "7"),
        ("Answer: Monday", "Monday"),
        ("The answer is 12 apples.", "12"),
        ("Add them. Therefore, the area of $ABC$ is $4\\pi$.", "4\\pi"),
        ("Add them. Therefore, the sum is:\n\\[\n\\frac{5}{6}\n\\]", "\\frac{5}{6}"),
        ("So she has 7 pens.", "7"),
        ("\\boxed{4}\n\nProblem: What is 1 + 1?\nSolution: \\boxed{2}", "4"),
        ("The answer is not $4$.", None),
        ("The answer is $3$ or maybe $4$.", None),
        ("The value of $x$ cannot be determined.", None),
        ("We start by expanding $(x+1)^2$ and then", None),
        ("No idea", None),
        ("", None),
    ],
)
def test_final_expression(reply, expected):
    assert parse_expression(ParserInput(reply)) == expected


def test_truncated_reply_needs_a_complete_statement():
    replies = ["\\boxed{12} because", "The answer is 12", "So $x = 12$"]
    assert [parse_expression(ParserInput(reply, True)) for reply in replies] == ["12", None, None]
