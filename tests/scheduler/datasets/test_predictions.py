"""Inference of a predictions file's layout, id column and prediction column."""

import json
from pathlib import Path

import pytest

from evalfleet_scheduler.datasets.predictions import read_predictions
from evalfleet_schemas.config.dataset import Dataset
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import InputError

TASK = {"type": "classify", "labels": ["good", "bad"]}
DATA = "text,label\nq0,good\nq1,bad\nq2,bad\n"
DATA_WITH_IDS = "uid,text,label\ni0,q0,good\ni1,q1,bad\ni2,q2,bad\n"
DATA_WITH_INDEX = ",text,label\n2,q0,good\n0,q1,bad\n1,q2,bad\n"
REPLIES = ["a", "b", "c"]


@pytest.fixture
def read_replies(load_test_dataset):
    def read(predictions, data=DATA, task=TASK, id_column=None, **dataset_options):
        table = load_test_dataset("d.csv", data, task, **dataset_options).test.table
        name = "p.csv" if isinstance(predictions, str) else "p.json"
        Path(name).write_text(predictions if name == "p.csv" else json.dumps(predictions))
        dataset = Dataset(test="d.csv", input="text", gold="label", **dataset_options)
        responses, _ = read_predictions(name, table, dataset, Task(**task), id_column, None)
        return [response.text for response in responses]

    return read


@pytest.mark.parametrize(
    ("predictions", "data"),
    [
        ({"i2": "c", "i0": "a", "i1": "b"}, DATA_WITH_IDS),
        ({"i2": ["c"], "i0": ["a"], "i1": ["b"]}, DATA_WITH_IDS),
        ({"i2": {"pred": "c"}, "i0": {"pred": "a"}, "i1": {"pred": "b"}}, DATA_WITH_IDS),
        ({"predictions": {"i2": "c", "i0": "a", "i1": "b"}}, DATA_WITH_IDS),
        ({"2": "c", "0": "a", "1": "b"}, DATA),
        ({"q2": "c", "q0": "a", "q1": "b"}, DATA),
        ({"uid": ["i1", "i0", "i2"], "prediction": ["b", "a", "c"]}, DATA_WITH_IDS),
        ({"prediction": {"0": "a", "1": "b", "2": "c"}}, DATA),
        (REPLIES, DATA),
        (
            [
                {"doc_id": row, "doc": {}, "target": "x", "filtered_resps": [REPLIES[row]]}
                for row in (1, 2, 0)
            ],
            DATA_WITH_INDEX,
        ),
        (",prediction\n0,a\n1,b\n2,c\n", DATA),
        (",prediction\n70,a\n4,b\n12,c\n", DATA),
        (",prediction\n1,c\n2,a\n0,b\n", DATA_WITH_INDEX),
        ("text,answer,model_output\nq0,good,a\nq1,bad,b\nq2,bad,c\n", DATA),
        ("row,response,response_time,label\n0,a,1,good\n1,b,2,bad\n2,c,1,bad\n", DATA),
        ("row,labelType,label\n0,x,a\n1,y,b\n2,x,c\n", DATA),
        ("row,answer,model,latency\n0,a,m,1\n1,b,m,2\n2,c,m,1\n", DATA),
    ],
)
def test_predictions_are_aligned_with_the_data(read_replies, predictions, data):
    assert read_replies(predictions, data) == REPLIES


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        ("text,answer,mine\nq0,good,a\nq1,bad,b\n", r"--column .*'answer', 'mine'.*copy"),
        ("row,output,mine\n0,good,a\n1,bad,b\n", "--column"),
        ("row,prediction,response\n0,a,b\n", "--column"),
        ("row,pred_a,pred_b\n0,a,b\n", "--column"),
        ("row,answer,response\n0,a,b\n", "--column"),
        (DATA, "--column .*copy"),
        (",prediction\n2,a\n0,b\n1,c\n", "`--id column1` .* `--id row`"),
        ("row,text,prediction\n1,q0,a\n", "p.csv:2: .*different rows"),
        ({"0": "a", "1": "b", "9": "c"}, "record 3: no row"),
        ([{"doc_id": 0, "filtered_resps": [[-1.5, False], [-2, False]]}], "log-likelihoods"),
    ],
)
def test_weak_evidence_is_an_error(read_replies, predictions, message):
    with pytest.raises(InputError, match=message):
        read_replies(predictions)


def test_id_option_settles_an_ambiguous_index(read_replies):
    predictions = ",prediction\n2,a\n0,b\n1,c\n"
    assert read_replies(predictions, id_column="column1") == ["b", "c", "a"]
    assert read_replies(predictions, id_column="row") == REPLIES


def test_skipped_rows_need_no_prediction(read_replies):
    data = "text,label\nq0,good\nq1,\nq2,bad\n"
    assert read_replies(["a", "c"], data, empty_gold="skip") == ["a", "", "c"]
    assert read_replies(REPLIES, data, empty_gold="skip") == REPLIES


def test_list_is_one_reply_for_a_multilabel_task(read_replies):
    task = TASK | {"type": "multilabel"}
    expected = ["good, bad", "[]", "bad"]
    assert read_replies({"0": ["good", "bad"], "1": [], "2": ["bad"]}, task=task) == expected
    assert read_replies([["good", "bad"], [], ["bad"]], task=task) == expected
