import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet_tasks.parsers.common import ParserInput, parse_response
from evalfleet_tasks.parsers.labels import LabelParser
from tests.support.mock_api.server import NO, YES
from tests.support.project import TASK

ENGLISH = LabelParser(TASK["labels"])
NUMBERED = LabelParser({"1": [YES, "yes"], "0": [NO, "no"]})
CHINESE = LabelParser({"1": ["是，这是一个点击诱饵", "是"], "0": ["不，这不是一个点击诱饵", "不"]})
MOODS = LabelParser({mood: [mood] for mood in ("positive", "negative", "neutral", "very positive")})
BAIT, NEWS = "clickbait", "news"


@pytest.mark.parametrize(
    ("reply", "label"),
    [
        (YES, BAIT),
        (NO, NEWS),
        ("Not clickbait.", NEWS),
        ("Clickbait", BAIT),
        ("non-clickbait", NEWS),
        ("**Yes**", BAIT),
        ("No. It reports news, and is not a clickbait.", NEWS),
        ("Yes, this news headline is clickbait.", BAIT),
        ("Yes it is", BAIT),
        ("No it isn't", NEWS),
        ("This headline isn't really clickbait", NEWS),
        ("I don't think that it is clickbait.", NEWS),
        ("There is no doubt that this is clickbait", BAIT),
        ("It is not news but clickbait", BAIT),
        ("Is it clickbait? No.", NEWS),
        ("It looks like clickbait at first.\nAnswer: no", NEWS),
        ("The answer is yes.", BAIT),
        ('{"label": "news"}', NEWS),
        (f"Output: {NO}", NEWS),
        (f"{NO}\nInput: You won't believe it\nOutput: {YES}", NEWS),
        ("Nobody could say", None),
        ("Yes and no", None),
        ("Yes/No", None),
        ("Yes or no", None),
        ("No idea", None),
        ("No way to tell", None),
        ("Yes, it is not a clickbait", None),
        ("I cannot tell whether it is clickbait.", None),
        ("It might be clickbait, or it might be news.", None),
        ("I want you to detect whether the input sentence is clickbait or not.", None),
        ("Answer: don't know", None),
        ("", None),
    ],
)
def test_english(reply, label):
    assert ENGLISH(ParserInput(reply, False)) == label


@pytest.mark.parametrize(
    ("reply", "label"),
    [("Not clickbait.", "0"), ("It's clickbait", "1"), ("1", "1"), ("I see 1 reason", None)],
)
def test_numeric_label_names(reply, label):
    assert NUMBERED(ParserInput(reply, False)) == label


@pytest.mark.parametrize(
    ("reply", "label"),
    [
        ("不，这不是一个点击诱饵", "0"),
        ("是，这是一个点击诱饵。", "1"),
        ("不是", "0"),
        ("是的", "1"),
        ("这不是点击诱饵", "0"),
        ("非点击诱饵", "0"),
        ("这个标题是点击诱饵，因为它很夸张", "1"),
        ("回答：不是。", "0"),
        ("不确定", None),
        ("无法判断是否为点击诱饵", None),
        ("这是一个新闻标题吗", None),
    ],
)
def test_chinese(reply, label):
    assert CHINESE(ParserInput(reply, False)) == label


@pytest.mark.parametrize(
    ("reply", "label"),
    [
        ("Very positive!", "very positive"),
        ("The tone is negative, not neutral.", "negative"),
        ("Negative. There is nothing positive in it.", "negative"),
        ("It has a **positive** tone, and a few remarks are negative.", "positive"),
        ("It has a positive tone, although a few remarks are negative.", "positive"),
        ("Positive sentiment. The reviewer says nothing negative.", "positive"),
        ("This is neutral because nothing in it sounds positive.", "neutral"),
        ("Label: positive\n\nConclusion: the writer loved it.", "positive"),
        ("Neither positive nor negative.", None),
        ("It is not positive or negative.", None),
        ("falsely_positive", None),
        ("Not positive", None),
        ("positive, negative, neutral", None),
        ("positive\nnegative\nneutral", None),
        ("At first it seems positive. Overall it is negative.", "negative"),
    ],
)
def test_many_classes(reply, label):
    assert MOODS(ParserInput(reply, False)) == label


@pytest.mark.parametrize(
    "reply", ["4/5", "Rating: 4/5", "Answer: 4 out of 5", "**4 stars** out of 5", "4 stars"]
)
def test_ratings(reply):
    assert LabelParser({n: [n] for n in "12345"})(ParserInput(reply, False)) == "4"


def test_labels_that_differ_by_a_sign():
    parse = LabelParser(
        {name: [name] for name in ("C", "C++", "C#", "-1", "+1", "👍", "card_arrival")}
    )
    replies = ["c", "It is C++.", "C#", "-1", "👍", "Card arrival"]
    assert [parse(ParserInput(reply, False)) for reply in replies] == [
        "C",
        "C++",
        "C#",
        "-1",
        "👍",
        "card_arrival",
    ]


@pytest.mark.parametrize(
    ("reply", "finish", "expected"),
    [
        ("<think>yes</think>No", "stop", (NEWS, "ok")),
        ("yes</think>No", "stop", (NEWS, "ok")),
        ("<think>yes", "stop", (None, "truncated")),
        ("", "length", (None, "truncated")),
        ("Yes, it is a click", "length", (BAIT, "ok")),
        (f"{NO}. The headline", "length", (NEWS, "ok")),
        ("No", "length", (NEWS, "ok")),
        ("It might look like clickbait", "length", (None, "truncated")),
        ("Yes", "refusal", (None, "refused")),
    ],
)
def test_reasoning_and_truncated_replies(reply, finish, expected):
    assert parse_response(reply, finish, ENGLISH) == expected


def test_truncated_prefix_of_another_label_is_unparsed():
    parse = LabelParser({"card": ["card"], "card lost": ["card lost"]})
    assert [parse(ParserInput("card", True)), parse(ParserInput("card", False))] == [None, "card"]


WORDS = st.sampled_from(
    ["yes", "no", "not", "clickbait", "Answer:", "不", "是", ",", ".", "?", "\n", " "]
)


@given(st.text() | st.lists(WORDS).map(" ".join), st.booleans())
def test_any_reply_gives_a_label_or_none(reply, is_truncated):
    assert ENGLISH(ParserInput(reply, is_truncated)) in (BAIT, NEWS, None)
    assert CHINESE(ParserInput(reply, is_truncated)) in ("0", "1", None)


@given(
    st.lists(st.text("abcdefg", min_size=1), min_size=2, max_size=8, unique=True),
    st.sampled_from(["{}", " **{}**. ", "Answer: {}", '"{}"', "<think>a</think>{}", "`{}`\n"]),
    st.sampled_from([str.upper, str.lower]),
)
def test_label_is_parsed_through_any_markup(labels, template, case):
    parse = LabelParser({label: [label] for label in labels})
    for label in labels:
        assert parse_response(template.format(case(label)), "stop", parse) == (label, "ok")


FRAUD = LabelParser({"fraud": ["fraud"], "legitimate": ["legitimate"]})
TICKETS = LabelParser({name: [name] for name in ("refund", "delivery", "login", "other")})
SEVERITIES = LabelParser({name: [name] for name in ("low", "medium", "high")})


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Fraud: No", "legitimate"),
        ("**Fraud:** yes", "fraud"),
        ('{"is_fraud": false}', "legitimate"),
        ("{'fraud': True, 'reason': 'looks legitimate at first'}", "fraud"),
        ("Fraud: the sender asks for a password.", "fraud"),
        ("Es ist Fraud.", "fraud"),
        ("This message is fraud rather than legitimate.", "fraud"),
        ("I would classify this message as fraud.", "fraud"),
        ("Likely fraud.", "fraud"),
        ("I cannot tell yet.\nText: Hello\nIt is a greeting.\nLabel: legitimate", "legitimate"),
        ("It seems fraud.\nText: Hello\nIt is a greeting.\nLabel: legitimate", None),
        ("I'd say fraud.", "fraud"),
        ("Fraud 🚨", "fraud"),
        ("Fraud: the link\nLegitimate: the logo\nOverall: fraud", "fraud"),
        ("Unclear. The logo is legitimate.", None),
        ("It is fraud. No bank asks for this.\n\nA legitimate message would name you.", "fraud"),
        (
            "It has signs of fraud. But the domain is right.\n\nTherefore, it is legitimate.",
            "legitimate",
        ),
        (
            "Let me check for fraud.\n\nText: Pay now, it is fraud!\n\nLabel: legitimate",
            "legitimate",
        ),
        ("It is fraud.\n[QUESTION]\nHello\n[REPLY]\nIt is legitimate.", "fraud"),
        ("It is fraud.\n\nInput: Hello\nOutput: legitimate", "fraud"),
        *(
            (reply, None)
            for reply in (
                *("It is unlikely to be fraud.", "Fraud is unlikely.", "I doubt that it is fraud."),
                *("This is far from fraud.", "It is anything but fraud.", "It is fraud-free."),
                *(
                    "Das ist kein Fraud.",
                    "Ce n'est pas un fraud.",
                    "Это не fraud.",
                    "To neni fraud.",
                ),
                *("fraudではない。", "fraud가 아닙니다.", "Fraud değil.", "यह fraud नहीं है"),
                *("Fraud: 0.02", "Fraud probability: 2%", "Fraud? Hard to say."),
                *("I cannot determine the risk of fraud.", "Fraud: yes\nLegitimate: yes"),
            )
        ),
    ],
)
def test_negated_and_qualified_labels(reply, expected):
    assert FRAUD(ParserInput(reply)) == expected


@pytest.mark.parametrize(
    ("parse", "reply", "expected"),
    [
        (TICKETS, "Category: login\nSecondary category: refund", "login"),
        (TICKETS, "Intent: refund\nReason: the delivery was late", "refund"),
        (TICKETS, '{"topic": "login", "explanation": "not a refund"}', "login"),
        (TICKETS, 'Here it is:\n```json\n{"result": {"label": "login"}}\n```', "login"),
        (TICKETS, '{"labels": ["login", "refund"]}', None),
        (TICKETS, "Refund: no\nDelivery: yes\nLogin: no", "delivery"),
        (TICKETS, "Refund: no", None),
        (TICKETS, "<category>login</category>\n<reason>No refund is asked.</reason>", "login"),
        (TICKETS, "The refund is late, as the delivery was.\n\n**refund**", "refund"),
        (TICKETS, "The labels are:\n- refund\n- delivery\n- login", None),
        (TICKETS, "I can't help with another person's login.", None),
        (SEVERITIES, "Severity: low (confidence: **high**)", "low"),
        (SEVERITIES, "Confidence: high\nSeverity: medium", "medium"),
        (SEVERITIES, "It is medium, with high confidence.", "medium"),
        (SEVERITIES, '{"confidence": "high", "severity": "low"}', "low"),
        (SEVERITIES, "Impact: high\nUrgency: low", None),
        (SEVERITIES, "Confidence: high", None),
    ],
)
def test_structured_replies(parse, reply, expected):
    assert parse(ParserInput(reply)) == expected
