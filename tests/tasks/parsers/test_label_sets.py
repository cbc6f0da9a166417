import time

import pytest

from evalfleet_tasks.parsers.common import parse_response
from evalfleet_tasks.parsers.sets.label_sets import LabelVocabulary
from evalfleet_tasks.parsers.sets.set_parser import SetParser

WORDINGS = {"billing": ["billing", "payment"], "bug": ["bug"]} | {
    label: [label] for label in ("feature_request", "account", "shipping")
}
BOTH = {"billing", "bug"}


def parse_labels(text, finish="stop", wordings=WORDINGS):
    return parse_response(text, finish, SetParser(LabelVocabulary(wordings)))[0]


@pytest.mark.parametrize(
    "text",
    [
        "billing, bug",
        "Bug and Billing.",
        "bug; payment",
        "bug|billing",
        "bug,billing,bug",
        "billing & bug",
        "billing + bug",
        "billing、bug",
        "billing和bug",
        "#billing #bug",
        "**billing**, **bug**",
        "'billing', 'bug'",
        "[billing, bug]",
        "(billing, bug)",
        "billing\nbug",
        "billing,\nbug",
        "billing\n\nbug",
        "- billing\n- bug",
        "1. Billing\n2. Bug",
        "* **Billing**: charged twice\n* **Bug**: the app crashes",
        "- [x] billing\n- [x] bug\n- [ ] account",
        "✅ billing\n✅ bug\n❌ account",
        "billing: yes\nbug: Yes\naccount: no\nshipping: No, nothing is sent.",
        "billing: 1\nbug: 1\naccount: 0",
        "billing: yes, bug: yes, account: no",
        "billing=true; bug=true; account=false",
        "Billing? Yes\nBug? Yes\nAccount? No",
        "- billing (yes)\n- bug (yes)\n- account (no)",
        "| Label | Applies |\n|---|---|\n| billing | yes |\n| bug | yes |\n| account | no |",
        "billing: yes\nbug: yes\naccount: no\nConfidence: high",
        '["billing", "bug"]',
        "['bug', 'billing']",
        '```json\n[\n  "billing",\n  "bug"\n]\n```',
        '{"labels": ["billing", "bug"], "reason": "not about the account or shipping"}',
        '{"labels": ["billing", "bug"], "rejected_labels": ["account"]}',
        '{"answer": "billing, bug"}',
        '{"issues": ["billing", "bug"], "language": "en"}',
        '{"billing": true, "bug": true, "account": false, "reasoning": "charged twice"}',
        '{"labels": {"billing": "yes", "bug": "yes", "account": "no"}}',
        '[{"label": "billing", "confidence": 0.9}, {"label": "bug", "confidence": 0.8}]',
        'The account is fine.\n\n```json\n{"labels": ["billing", "bug"]}\n```',
        'Answer: ["billing", "bug"]',
        "Labels: billing, bug",
        "**Labels:** billing, bug\n**Reason:** the account was charged after a crash.",
        "Tags:\n- billing\n- bug",
        "Issues: billing, bug",
        "The following labels apply:\n\n- billing\n- bug",
        "Labels:\n- billing: the refund did not arrive\n- bug: the app does not start",
        "The applicable labels are billing and bug.",
        "The user mentions the account and shipping, but only in passing.\nAnswer: billing, bug",
        "Answer: billing, bug (confidence: high)",
        "Answer: billing, bug\n\nThe account is mentioned only in passing.",
        "Answer: account\nWait, that is wrong.\nAnswer: billing, bug",
        "Labels: billing, bug, account\nThe account is only the setting.\nAnswer: billing, bug",
        "Answer: account\n\nFinal answer: billing, bug",
        "Possible labels: billing, bug, account\nSelected labels: billing, bug",
        "Labels: billing, bug\nRejected labels: account",
        "<think>account?</think>billing, bug",
        "<answer>billing, bug</answer>",
        "<labels>billing, bug</labels>",
        r"So we get \boxed{\text{billing, bug}}",
        "billing, bug, not account",
        "billing and bug, but not account or shipping",
        "billing (charged twice), bug (a crash)",
        "Both billing and bug apply.",
        "This ticket is about billing and bug.",
        "The account is only the setting. Therefore, the labels are billing and bug.",
        "The user's account was charged twice after the app crashed.\n\nbilling, bug",
        "billing, bug\n\nThe user was charged twice. It is not about shipping.",
        "billing, bug\n\nInput: Where is my parcel?\nAnswer: shipping",
    ],
)
def test_reads_a_set(text):
    assert parse_labels(text) == BOTH


@pytest.mark.parametrize(
    "text",
    [
        "none",
        "None.",
        "[]",
        '{"labels": []}',
        "Answer: none",
        "Labels: []",
        "None of the labels apply.",
        "No labels apply to this text.",
        "It is not about billing or bug.\nFinal answer: None",
        "billing: no\nbug: no\nfeature request: no\naccount: no\nshipping: no",
    ],
)
def test_reads_the_empty_set(text):
    assert parse_labels(text) == set()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "refund",
        "billing, refund",
        "refund, billing",
        "billing\nrefund",
        "billing\n\nrefund",
        "- billing\n- refund\n- bug",
        "- refund\n- billing",
        "refund\nbilling",
        '["billing", "refund"]',
        '{"billing": true, "refund": true}',
        "billing: yes\nrefund: yes",
        "Answer: billing, refund",
        "Answer: refund and billing",
        "Answer: billing. Refund.",
        "The text is about refunds and billing.",
        "billing or bug",
        "billing / bug",
        "The user was charged. So it is billing.\nThe app crashed. So it is bug.",
        "billing, maybe bug",
        "billing, bug (possibly)",
        "billing, bug?",
        "billing, none",
        "billing: yes\nbug: maybe",
        "billing: yes\nbilling: no",
        "billing: 0.9\nbug: 0.1",
        "billing (90%), bug (10%)",
        '{"billing": 0.9, "bug": 0.1}',
        "billing: high\nbug: low",
        "not billing",
        "billing: no",
        "no bug",
        "Everything except billing",
        "It is not about billing and bug.",
        "Answer: not billing, bug",
        "Answer: billing\nIt could also be a bug.",
        "Answer: billing. Also bug.",
        "Answer: billing, bug\nOn reflection, bug does not apply.",
        "Answer: billing, bug\nActually, remove bug.",
        "Label: billing\nLabel: bug",
        "Category: billing\nTags: bug",
        "Primary label: billing\nSecondary label: bug",
        '{"label": "billing", "secondary_label": "bug"}',
        "Labels that do not apply:\n- billing\n- bug",
        "Possible labels: billing, bug",
        "The available labels are billing, bug and account.",
        "If the charge is wrong, the answer is billing.",
        "- billing: the user was charged\n- bug: there is no sign of one",
        "Labels:\n- billing: the user was charged\n- bug: does not apply here",
        "Labels:\n- billing: the user was charged\n- bug: this one is less likely",
        "It is about billing. There is a bug too.",
        "billing\n\nThe crash is a bug.",
        "I cannot determine the labels.",
        "At first it seems to be billing.",
        "The least likely is billing.",
        "Answer: billing\n\nI would include bug.",
        "Labels:\n- billing: the user was charged\n- bug: the text does not show a bug",
        '[{"label": "billing", "score": 90}, {"label": "bug", "score": 20}]',
        "Labels: billing, bug\n\nThe crash is a side issue. Therefore, it is billing.",
        "Unknown",
        '{"labels": ["billing", "bug"',
        "Answer:",
    ],
)
def test_leaves_a_doubtful_reply_unparsed(text):
    assert parse_labels(text) is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("billing, bug", None),
        ("Answer: billing, bug", None),
        ("Answer:\n- billing\n- bug\n", None),
        ('["billing", "bug"]\nThe user was', BOTH),
        ("Answer: billing, bug\n\nThe user was charged twice, and after that the app", BOTH),
    ],
)
def test_truncated_list_counts_only_if_it_has_ended(text, expected):
    assert parse_labels(text, "length") == expected


@pytest.mark.parametrize(
    ("labels", "text", "expected"),
    [
        (["arts, music", "arts", "R and D"], "R and D, arts, music", {"R and D", "arts, music"}),
        (["C", "C++", "C#"], "C++, C#", {"C++", "C#"}),
        (["toxic", "severe_toxic"], "Severe toxic", {"severe_toxic"}),
        (["toxic", "severe", "severe_toxic"], "non-toxic", None),
        (["none", "spam"], "none", {"none"}),
        (["1", "4", "27"], "4,27", {"4", "27"}),
        (["1", "4", "27"], "[4, 27]", {"4", "27"}),
        (["cs.AI", "cs.CL"], "cs.CL, cs.AI.", {"cs.AI", "cs.CL"}),
        (["体育", "财经", "科技"], "标签：体育，科技", {"体育", "科技"}),
        (["other", "joy"], "Labels: other", {"other"}),
        (["other", "joy"], '{"other": true, "joy": false}', {"other"}),
    ],
)
def test_labels_that_resemble_syntax(labels, text, expected):
    assert parse_labels(text, wordings={label: [label] for label in labels}) == expected


def test_shared_wording_is_an_error():
    with pytest.raises(ValueError, match="would mean both"):
        LabelVocabulary({"a": ["same"], "b": ["Same"]})


@pytest.mark.parametrize(
    "unit", ["bug, ", "bug\n", "Labels: ", "[", " ", "it is ", "Answer: bug\n"]
)
def test_repetitive_reply_is_parsed_quickly(unit):
    start = time.process_time()
    for length in (19_000, 200_000):
        parse_labels("So " + unit * (length // len(unit)) + "x")
        parse_labels(unit * (length // len(unit)) + "x")
    assert time.process_time() - start < 2
