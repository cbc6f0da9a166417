"""The multilabel task's metrics, gold values and inference."""

import json
from collections import Counter

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from evalfleet_scheduler.datasets.items import load_dataset
from evalfleet_schemas.config.dataset import Dataset
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import InputError
from evalfleet_tasks.protocols import GoldSample, Item, ItemArrays
from evalfleet_tasks.registry import get_metric, infer_task_type
from evalfleet_tasks.scoring import Scorer

LABELS = ["bug", "billing", "feature_request"]
WIDE_LABELS = [f"label{index}" for index in range(70)]  # three words of bits, in unsorted order
SKLEARN_METRICS = {
    "micro_f1": (sklearn_metrics.f1_score, "micro"),
    "macro_f1": (sklearn_metrics.f1_score, "macro"),
    "macro_precision": (sklearn_metrics.precision_score, "macro"),
    "macro_recall": (sklearn_metrics.recall_score, "macro"),
}


def make_indicators():
    rng = np.random.default_rng(0)
    gold = rng.random((300, len(WIDE_LABELS))) < np.linspace(0, 0.2, len(WIDE_LABELS))
    return gold, gold ^ (rng.random(gold.shape) < np.linspace(0, 0.1, len(WIDE_LABELS)))


def compute_statistics(name, gold, predicted):
    metric = get_metric(Task(type="multilabel", labels=WIDE_LABELS), name)
    values = [
        [json.dumps(np.array(WIDE_LABELS)[row].tolist()) for row in matrix]
        for matrix in (predicted, gold)
    ]
    return metric, np.array([metric.score_item(Item(*pair)) for pair in zip(*values, strict=True)])


@pytest.mark.parametrize("name", SKLEARN_METRICS)
def test_score_and_influence_equal_scikit_learns(name):
    gold, predicted = make_indicators()
    metric, statistics = compute_statistics(name, gold, predicted)
    estimate = metric.estimate_score(ItemArrays(statistics))
    function, average = SKLEARN_METRICS[name]

    def score(weights):
        return function(gold, predicted, average=average, zero_division=0, sample_weight=weights)

    assert estimate.value == pytest.approx(score(None))
    step = 1e-6 * (np.arange(len(gold)) == 7)
    assert estimate.influence[7] == pytest.approx((score(1 + step) - score(None)) / 1e-6, rel=1e-3)
    perfect = metric.estimate_score(ItemArrays(metric.get_perfect_scores(statistics)))
    assert perfect.value == pytest.approx(function(gold, gold, average=average, zero_division=0))


def test_one_labels_score_equals_scikit_learns():
    gold, predicted = make_indicators()
    metric, statistics = compute_statistics("macro_f1", gold, predicted)
    values = [
        metric.estimate_score(ItemArrays(statistics, positive_label=index)).value
        for index in range(len(WIDE_LABELS))
    ]
    expected = sklearn_metrics.f1_score(gold, predicted, average=None, zero_division=0)
    assert values == pytest.approx(expected)


def read_gold(directory, cells, labels=LABELS, **keys):
    rows = [cell if "gold" in keys else {"tags": cell} for cell in cells]
    lines = [json.dumps(row | {"text": f"t{index}"}) for index, row in enumerate(rows)]
    (directory / "d.jsonl").write_text("\n".join(lines))
    dataset = Dataset(**{"test": "d.jsonl", "input": "text", "gold": "tags"} | keys)
    splits = load_dataset("d", dataset, Task(type="multilabel", labels=labels), directory)
    return [json.loads(gold) for gold in splits.test.frame.sort("row")["gold"]]


@pytest.mark.parametrize(
    ("cells", "keys"),
    [
        ([["billing", "Bug", "bug"], "Feature request"], {}),
        (["['billing' 'bug']", '["feature_request"]'], {}),
        (["[billing, bug]", "[feature_request]"], {}),
        (["billing; bug;", "feature_request"], {"separator": ";"}),
        (["0,1", 2], {"separator": ","}),
        ([[1, 0], [2]], {}),
        (["[1, 2]", "[3]"], {"gold_is": "number"}),
        ([[1, 1, 0], [0.0, 0.0, 1.0]], {}),
        ([{"bug": True, "billing": True}, {"bug": False, "feature_request": True}], {}),
        ([["pay", "bug"], ["feature_request"]], {"map": {"pay": "billing"}}),
        (
            [{"Bug": 1, "pay": "x", "feature_request": 0}, {"Bug": 0, "feature_request": True}],
            {"gold": ["pay", "Bug", "feature_request"], "map": {"pay": "billing"}},
        ),
        ([{"a": "billing", "b": "bug"}, {"a": "feature_request"}], {"gold": ["a", "b"]}),
    ],
)
def test_gold_forms(tmp_path, cells, keys):
    assert read_gold(tmp_path, cells, **keys) == [["bug", "billing"], ["feature_request"]]


def test_no_label_is_right(tmp_path):
    assert read_gold(tmp_path, ["bug", "", [], None], empty_gold="keep") == [["bug"], [], [], []]
    zeros = [dict.fromkeys(LABELS, 0)]
    assert read_gold(tmp_path, zeros, gold=LABELS) == read_gold(tmp_path, zeros) == [[]]


@pytest.mark.parametrize(
    ("cells", "keys", "message"),
    [
        (["bug", ""], {}, "empty_gold"),
        (["bug;billing"], {}, 'set the dataset\'s `separator` to ";"'),
        ([["bug", "biling"]], {}, "'biling' in 'tags' is not one of the task's labels"),
        ([[1, 3]], {}, "'3' in 'tags' is not the index of one of the task's 3 labels"),
        ([{"bug": 0.4, "billing": 1}], {"gold": LABELS[:2]}, "'0.4' for the label 'bug'"),
        ([{"bug": 0, "spam": 1}], {"gold": ["bug", "spam"]}, "'spam' is not named after"),
    ],
)
def test_gold_errors(tmp_path, cells, keys, message):
    with pytest.raises(InputError, match=message):
        read_gold(tmp_path, cells, **keys)


def test_numeric_labels_are_not_indexes(tmp_path):
    assert read_gold(tmp_path, [[1, 2]], labels=["2", "1", "5"]) == [["2", "1"]]
    with pytest.raises(InputError, match="'0' in 'tags' is not one of"):
        read_gold(tmp_path, [[0]], labels=["2", "1", "5"])


@pytest.mark.parametrize("labels", [LABELS, ["a, b", "a", "b"], ["none", "x", "y"]])
@pytest.mark.parametrize("indexes", [[], [0], [1, 2], [0, 1, 2]])
def test_example_is_parsed_as_its_gold_value(labels, indexes):
    scorer = Scorer(Task(type="multilabel", labels=labels), {}, ())
    gold = json.dumps([labels[index] for index in indexes])
    assert scorer.parse_reply(scorer.task_type.format_example(gold), "stop") == (gold, "ok")


def infer_type(values, topic=None, inputs=("Some text",)):
    counts = Counter(value if isinstance(value, str) else json.dumps(value) for value in values)
    return infer_task_type(GoldSample(values, counts, [], inputs, topic, False, False))


@pytest.mark.parametrize(
    ("values", "topic", "labels", "dataset"),
    [
        ([["bug", "ui"], ["bug"], ["ui", "db"], ["db"]], None, ["bug", "db", "ui"], {}),
        ([["bug", "ui"], ["bug"], ["db"]], None, ["bug", "db", "ui"], {}),
        ([["bug", "ui"], ["db"]], "tags", ["bug", "db", "ui"], {}),
        (["bug; ui", "bug", "UI;db", "db"], None, ["bug", "db", "ui"], {"separator": ";"}),
        (["bug|ui", "db"], "Genres", ["bug", "db", "ui"], {"separator": "|"}),
        (["4,27", "27", "4", "0,4", "0"], None, ["0", "4", "27"], {"separator": ","}),
        ([["bug", "ui"], [], ["db"]], "tags", ["bug", "db", "ui"], {"empty_gold": "keep"}),
    ],
)
def test_infers_tags(values, topic, labels, dataset):
    name, config = infer_type(values, topic)
    assert (name, config.task, config.dataset) == ("multilabel", {"labels": labels}, dataset)


@pytest.mark.parametrize(
    "values",
    [
        [["Oslo", "Oslo, Norway"], ["1912"], ["the Nile", "Nile"], ["Oslo", "Oslo, Norway"]],
        [["yes", "yes", "no"], ["no", "no", "no"], ["two", "yes", "two"]],
        ["Oslo, Norway", "Bergen, Norway", "Lyon, France", "Nice, France"],
        ["Food, drink", "Travel", "Food, drink", "Travel", "Sport", "Sport"],
        ["3,5", "4,5", "3", "4", "5", "2,5", "2"],
        ["1,200", "200", "1", "3,200", "3"],
        ["(1, 2)", "(2, 1)", "(1, 1)", "(2, 2)"],
        ["x+1, x-1", "x+1", "x-1", "x-1, 2x", "2x"],
        ['{"a": 1, "b": 2}', '{"a": 1, "b": 3}', '{"a": 2, "b": 2}', '{"a": 2, "b": 3}'],
    ],
)
def test_does_not_infer_tags(values):
    assert infer_type(values, inputs=["What is it?"])[0] != "multilabel"


def test_macro_interval_allows_for_rare_labels_that_the_sample_misses():
    gold = np.eye(len(WIDE_LABELS), dtype=bool)[:60]
    metric, statistics = compute_statistics("macro_f1", gold, gold)
    low, high = metric.estimate_score(ItemArrays(statistics)).compute_interval()
    assert low < 60 / 70 and high > 0.99
