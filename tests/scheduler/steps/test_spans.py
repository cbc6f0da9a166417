"""Span selection, on fixed encoder responses. Later prompts include it, so its order is pinned."""

import json

import pytest

from evalfleet_scheduler.steps.kinds.spans import ExtractKind, RankKind
from evalfleet_schemas.config.step import Step
from evalfleet_schemas.requests import Response


def select_texts(kind, step, text, encoder_output):
    response = Response(text=json.dumps(encoder_output))
    return [span.text for span in kind.select_spans(step, text, lambda _: response)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "bca"), ({"top": 2}, "bc"), ({"above": 0.5}, "b"), ({"order": "text"}, "abc")],
)
def test_rank_filters_and_orders_lines(options, expected):
    step = Step(rank="{{ input }}", model="local/encoder", **options)
    assert select_texts(RankKind(), step, "a\nb\nc", [0.1, 0.9, 0.5]) == list(expected)


def test_extract_keeps_the_best_occurrence_and_a_fixed_tie_order():
    step = Step(extract="{{ input }}", model="local/encoder", top=5)
    ranges = [[0, 4, 0.2], [8, 12, 0.9], [5, 7, 0.5], [5, 12, 0.5]]
    assert select_texts(ExtractKind(), step, "Rome or rome", ranges) == ["rome", "or rome", "or"]
