"""pandas frames as datasets, and the files that pandas writes."""

import numpy as np
import pandas as pd
import pytest

from tests.scheduler.datasets.helpers import get_columns

FRAME = pd.DataFrame(
    {
        "text": ["a", "b", "c"],
        "label": [1, None, 1],
        "answers": [
            {"text": np.array(texts, dtype=object), "start": np.array([3], dtype=np.int32)}
            for texts in (["Tom's", "x y"], [], ["z"])
        ],
    },
    index=[7, 0, 3],
)


def test_missing_value_is_an_empty_gold_value(load_test_dataset):
    splits = load_test_dataset(FRAME.set_index("text"), empty_gold="skip")
    assert get_columns(splits, "input", "gold") == [("a", "1"), ("c", "1")]


@pytest.mark.parametrize("name", [None, "a.csv", "a.xlsx", "a.json"])
def test_nested_arrays_are_references(load_test_dataset, name):
    if name:
        writers = {"a.csv": FRAME.to_csv, "a.xlsx": FRAME.to_excel, "a.json": FRAME.to_json}
        writers[name](name)
    options = {"gold": "answers.text", "empty_gold": "skip"}
    splits = load_test_dataset(name or FRAME, None, {"type": "text"}, **options)
    assert get_columns(splits, "references") == [["Tom's", "x y"], ["z"]]
