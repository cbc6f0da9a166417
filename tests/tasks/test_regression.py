"""How `init` tells regression from other tasks with numeric gold values."""

from collections import Counter

import pytest

from evalfleet_tasks.protocols import GoldSample
from evalfleet_tasks.registry import infer_task_type

SENTENCES = ["A cat sleeps.", "Two dogs bark.", "3 birds sing."]
PROBLEMS = ["Ann cuts 3 cakes into 4 parts. How large is each?", "Halve 2.5."]


@pytest.mark.parametrize(
    ("values", "inputs", "topic", "expected"),
    [
        ("0.0 4.75 5.0 2.4 3.2", SENTENCES, None, ("regression", [0, 5])),
        ("1.5 4.75 3.0 2.4 3.2", PROBLEMS, "relatedness_score", ("regression", [1, 5])),
        ("-0.5 0.25 0.9 0.1", SENTENCES, "valence", ("regression", [-1, 1])),
        ("12 97 55 40 71", SENTENCES, "quality", ("regression", [0, 100])),
        ("0.75 1.25 4 2.5 3", PROBLEMS, None, ("number", None)),
        ("19.99 250.5 1200 7.25", SENTENCES, "total", ("number", None)),
        ("1 2 3 4 5 1 2 3 4 5", SENTENCES, "rating", ("classify", None)),
    ],
)
def test_only_scores_on_a_common_scale_are_regression(values, inputs, topic, expected):
    values = values.split()
    sample = GoldSample(values, Counter(values), [], inputs, topic, False, False)
    task_type, config = infer_task_type(sample)
    assert (task_type, config.task.get("range")) == expected
