"""Lists matched by their elements, and scores by field."""

import json
import random
import re
import time
from itertools import permutations
from pathlib import Path

import pytest

from evalfleet_tasks.metrics.json_fields import are_values_equal
from evalfleet_tasks.metrics.json_matching import compute_field_accuracy, compute_field_scores

LINES = [{"item": f"part {n}", "price": n + 0.5} for n in range(10)]


@pytest.mark.parametrize(
    ("predicted", "expected", "score"),
    [
        (LINES[::-1], LINES, 1),
        (LINES[1:], LINES, 0.9),
        ([{"item": "other", "price": 0}, *LINES[1:]], LINES, 0.9),
        ([*LINES[1:], {"item": "part 0", "price": 99}], LINES, 0.95),
        (LINES * 2, LINES, 0.5),
        (["A", 12.5, None], [None, "12.50", "a"], 1),
        ([7], ["007"], 0),
        ([True], [1], 0),
        ([], [], 1),
        (["a"], [], 0),
        ([], [{"note": None}], 0),
        ("a", ["a"], 0),
        ([[3], [2, 1]], [[1, 2], [3, 4]], 0.75),
        ([1, {"a": 1, "b": 0}], [{"a": 1, "b": 2}, 1], 0.75),
    ],
)
def test_a_list_is_scored_by_its_elements(predicted, expected, score):
    assert compute_field_accuracy(predicted, expected) == pytest.approx(score)
    assert not are_values_equal(predicted, expected) or predicted == expected


def test_list_scores_in_the_manual_are_right():
    text = (Path(__file__).parents[2] / "docs/json.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\[.*)` \| `(.*)` \| ([\d.]+) \|$", text, re.MULTILINE)
    assert len(rows) == 4
    for gold, prediction, score in rows:
        assert compute_field_accuracy(json.loads(prediction), json.loads(gold)) == float(score)


def test_the_pairing_is_the_best_one_in_any_order():
    generator = random.Random(0)

    def make_list():
        length = generator.randint(1, 4)
        return [{key: generator.randrange(2) for key in "abc"} for _ in range(length)]

    for _ in range(200):
        predicted, expected = make_list(), make_list()
        length = max(len(predicted), len(expected))
        best_count = max(
            sum(len(first.items() & second.items()) for first, second in zip(order, expected))  # noqa: B905
            for order in permutations(predicted + [{}] * (length - len(predicted)))
        )
        scores = compute_field_scores(predicted, expected)
        assert scores["$"] == pytest.approx(best_count / 3 / length)
        assert compute_field_scores(predicted[::-1], expected[::-1]) == pytest.approx(scores)


def test_long_lists_are_paired_in_bounded_time():
    expected = [{"id": n, "unit": "kg", "price": n % 7, "note": "x"} for n in range(3000)]
    predicted = [element | {"note": "y"} for element in reversed(expected)]
    start = time.process_time()
    assert compute_field_accuracy(predicted, expected) == 0.75
    assert time.process_time() - start < 5


def test_a_deeply_nested_prediction_is_wrong():
    assert compute_field_accuracy(json.loads("[" * 900 + "]" * 900), [[1]]) == 0


def test_field_scores_have_paths_into_objects_and_lists():
    expected = {"to": {"city": "Oslo", "a.b": 1}, "tags": ["x", "y"], "lines": LINES[:3]}
    lines = [LINES[2], LINES[1] | {"price": 0}, LINES[0], LINES[9]]
    predicted = {"to": {"city": "OSLO"}, "tags": ["y"], "lines": lines, "extra": 1}
    assert compute_field_scores(predicted, expected) == {
        "to.city": 1,
        'to."a.b"': 0,
        "tags": 0.5,
        "lines": 2.5 / 4,
        "lines[].item": 3 / 4,
        "lines[].price": 2 / 4,
    }
    assert compute_field_accuracy(predicted, expected) == (1 + 0 + 0.5 + 2.5 / 4) / 4
    assert (
        compute_field_scores(None, expected).keys()
        == compute_field_scores(predicted, expected).keys()
    )


@pytest.mark.parametrize(
    ("predicted", "is_equal"),
    [({}, True), ({"a": None, "b": [], "c": {"d": ""}}, True), ({"a": 0}, False), ([], False)],
)
def test_an_empty_gold_object_matches_an_object_without_values(predicted, is_equal):
    assert are_values_equal(predicted, {}) == compute_field_accuracy(predicted, {}) == is_equal
