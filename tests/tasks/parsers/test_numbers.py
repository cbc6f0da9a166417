import pytest

from evalfleet_tasks.parsers.common import parse_response
from evalfleet_tasks.parsers.numbers import parse_number


def parse(reply, question="", finish="stop"):
    return parse_response(reply, finish, parse_number, question)[0]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("$29.00", "29"),
        ("70,000", "70000"),
        ("-3.5", "-3.5"),
        ("The answer is 72, in total", "72"),
        ("The answer is 72 for all 3 days.", "72"),
        ("Answer: 3 + 4 = 7", "7"),
        ("10 - 4 = 6\n#### 6\nThat took 2 steps", "6"),
        ("First 5, then 9-2, so she has 7.", "7"),
        ("\\boxed{1{,}200} over 3 years", "1200"),
        ("\\boxed{\\frac{3}{4}}", "0.75"),
        ("**Final answer:**\n\n-$40", "-40"),
        ("about 1.5 million", "1500000"),
        ("It is 24 cm²", "24"),
        ("答案是１２个", "12"),
        ("To find the answer:\n\n1. Add 3 and 4.\n2. Double it.\n\nShe has **14** apples.", "14"),
        ("The answer is 5, because 5 + 7 = 12.", "5"),
        ("Answer: 8 (since 8 + 4 = 12)", "8"),
        ("**Final answer:** After 5 days, he has **40** dollars.", "40"),
        ("### Final Answer\n**42** apples (6 boxes of 7)", "42"),
        ("72\n\nThat is for 2 months.", "72"),
        ("So she has 7.\n\nQuestion: And 4 + 5?\nAnswer: 9", "7"),
        ("\\boxed{18}\n\nThe answer is in dollars.", "18"),
        *((reply, "2.5") for reply in ("\\boxed{2\\frac{1}{2}}", "Answer: 2 1/2", "2½")),
        *((reply, "-18") for reply in ("\\boxed{-\\$18}", "Answer: –18")),
        ("\\boxed{-\\frac{1}{2}}", "-0.5"),
        ("The area is $24 \\text{ cm}^{2}$.", "24"),
        ("\\boxed{1.5 \\text{ Million}}", "1500000"),
        *(
            (reply, None)
            for reply in ("\\boxed{2^{10}}", "\\boxed{2\\sqrt{3}}", "Answer: 3 x 10^8")
        ),
        ("We have 10.\nQuestion: how many are left?\n10 - 3 = 7\nAnswer: 7", None),
        ("Answer: 3 or 4", None),
        ("1,5", None),
        ("Answer: unknown", None),
        ("no idea", None),
    ],
)
def test_short_replies(reply, expected):
    assert parse(reply) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("\\frac{-3}{4}", "-0.75"),
        ("\\dfrac12", "0.5"),
        ("12 500", "12500"),
        ("2万3千", "23000"),
        ("$2.5M", "2500000"),
        ("$40k", "40000"),
        ("3 hundred thousand", "300000"),
        ("35%", "35"),
        ("45^\\circ", "45"),
        ("x = 9", "9"),
        ("5 km/h", "5"),
        ("12cm", "12"),
        ("3.142", "3.142"),
        ("1e-3", "0.001"),
        ("twenty-one", "21"),
        ("negative 6", "-6"),
        ("٣٥", "35"),
        ("approximately 8.5 liters", "8.5"),
        *(
            (value, None)
            for value in (
                *("\\frac{\\pi}{4}", "\\frac{\\sqrt{5}}{5}", "\\frac{x}{2}", "\\sqrt{2}", "4\\pi"),
                *("(1, 2)", "[0, 1]", "2:30", "<7", "\\ge 7", "more than 7", "2x", "n + 1"),
                *("10-15", "10 to 15", "between 10 and 15", "1, 2, 3", "5 \\pm 2", "\\pm 2"),
                *("1/2/2020", "1.2.3", "2.5M", "45.000 €", "2 hours 30 minutes", "3 + 4", "2⁵"),
                *("one hundred", "e^2", "\\log_2 8", "1 - x", "4 squared", "2 and a half", "6'2"),
            )
        ),
    ],
)
@pytest.mark.parametrize("template", ["The answer is {}.", "So we get \\boxed{{{}}}", "{}"])
def test_number_formats(template, value, expected):
    assert parse(template.format(value)) == expected


@pytest.mark.parametrize(
    ("question", "reply", "expected"),
    [
        ("How many rows exceed 90?", "Thus, 3 rows exceed 90.", "3"),
        ("How many rows exceed 90?", "There are two rows that exceed 90.", "2"),
        ("How many rows exceed 90?", "I looked for rows that exceed 90.", None),
        ("How many rows exceed 90?", "Without the table, I cannot tell how many exceed 90.", None),
        ("How many jars remain?", "There are 5 jars remaining.\nThey are on shelves 2 and 3.", "5"),
        ("How many jars remain?", "So there are 3 jars left: 2 red and 1 blue.", "3"),
        ("How many dogs are there?", "There are 4 dogs. The first 3 dogs are brown.", "4"),
        ("What was the rate in 2019?", "The rate was 4.5% in 2019.", "4.5"),
        ("What was the peak?", "The peak was 80 in 2011, compared to 60 in 2010.", "80"),
        ("Which year had the most rain?", "The most rain fell in 2014.", "2014"),
        ("What is the mode of 4, 8, 8?", "The mode is 8.", "8"),
        ("What is the age gap?", "The age gap between the two people is about 6 years.", "6"),
        ("What is the age gap?", "The age gap is likely 5-10 years.", None),
        ("What is the age gap?", "It is hard to say. One looks 30. The other looks 40.", None),
        ("How long is the nail?", "The nail is 3 inches long. The ruler is 12 inches.", "3"),
        ("What is the largest value?", "The largest value is 9, which is the 2nd bar.", "9"),
        ("Ann has 5 pens and buys 3. How many has she?", "Ann has 5 pens.", None),
        ("Ann has 5 pens and buys 3. How many has she?", "She has 5. Now she has 8.", "8"),
        ("Ann has 5 pens. How many pens has Bo?", "Bo has twice her pens.\n5 * 2 = 10", "10"),
        ("Ann has 5 pens. How many pens has Bo?", "Bo has 5*2=<<5*2=10>>10 pens.", "10"),
        ("How much is left?", "Spent: $30\nLeft: $50 - $30 = $20", "20"),
        ("How much is left?", "Therefore, $20 is left after 3 days.", "20"),
        ("How much is left?", "The answer is 20.\n\nCheck: 20 + 30 = 50.", "20"),
        ("How much is left?", '{"steps": ["50 - 30"], "result": 20, "confidence": 0.9}', "20"),
        ("How much is left?", "So $20 is left.\nConfidence: 95%", "20"),
        ("How much is left?", "The answer is not 20.", None),
        ("How much is left?", "So x = 2 or x = 3.", None),
        ("How much is left?", "It is \\boxed{2} or \\boxed{3}.", None),
        ("How long is it?", "It is 6.8 cm long, which rounds to 7 cm.", "7"),
        ("How long is it?", "It is shown in Figure 2.", None),
        ("How many shapes are left?", "There are 8 shapes. Removing the cubes leaves 5.", None),
        ("What is f at x=4?", "So the value of f at x = 4 is 9.", "9"),
        ("How many pens?", "In detail, my answer:\n- There are 2 red.\n- And 1 blue.\nSo 3.", "3"),
        ("What is the median?", "We get:\n```\n1 5 9\n```\nIt is **5**.\nIt is not 9.", "5"),
        ("How many?", "So there are 3.\n- One weighs 20.\n- One weighs 30.", "3"),
        ("What comes next?", "So it must be 2 more than 30, which is 32.", "32"),
        ("How much is left?", "答案是20元。", "20"),
        (
            "A fan uses 60 W for 2 h. How many Wh?",
            "We need 1 step.\nInput: 60 W\nAnswer: 120",
            "120",
        ),
        ("How many has Ann?", "Ann has 7.\n\nQuestion: What is 4 + 5?\nAnswer: 9", "7"),
    ],
)
def test_answer_among_other_numbers(question, reply, expected):
    assert parse(reply, question) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("2 + 3 is 5, and then", None),
        ("The answer is 12", None),
        ("The answer is 12. To see why, take 3", "12"),
        ("So \\boxed{12}", "12"),
        ("So \\boxed{12", None),
    ],
)
def test_truncated_replies(reply, expected):
    assert parse(reply, finish="length") == expected
