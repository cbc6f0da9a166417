"""JSON layouts: pandas' orientations, records inside parent records, and Label Studio's export."""

import json
from pathlib import Path

import pytest

from evalfleet_scheduler.datasets.loader import read_data_file
from evalfleet_schemas.config.dataset import File, FileFormat
from evalfleet_schemas.errors import InputError
from evalfleet_tasks.no_answer import NO_ANSWER
from tests.scheduler.datasets.helpers import get_columns

TEXT_TASK = {"type": "text"}
SENTIMENT_TASK = {"type": "classify", "labels": ["good", "bad"]}
COLUMNS = {"text": ["fine", "broken", "slow"], "label": ["good", "bad", "bad"]}
ROWS = list(zip(*COLUMNS.values(), strict=True))


@pytest.fixture
def read_table(tmp_path):
    def read(document):
        (tmp_path / "a.json").write_text(json.dumps(document))
        return read_data_file(File(path="a.json"), FileFormat(), tmp_path)[0]

    return read


def make_pandas_documents(index):
    records = [dict(zip(COLUMNS, row, strict=True)) for row in ROWS]
    return {
        "columns": {name: dict(zip(index, COLUMNS[name], strict=True)) for name in COLUMNS},
        "index": dict(zip(index, records, strict=True)),
        "split": {"columns": list(COLUMNS), "index": index, "data": ROWS},
        "table": {
            "schema": {"fields": [{"name": "index"}], "primaryKey": ["index"], "pandas_version": 1},
            "data": [{"index": key} | record for key, record in zip(index, records, strict=True)],
        },
    }


@pytest.mark.parametrize("orientation", ["columns", "index", "split", "table"])
@pytest.mark.parametrize("index", [["7", "0", "3"], ["q1", "q2", "q3"], ["x", "y", "z"]])
def test_pandas_orientation_is_detected(read_table, load_test_dataset, orientation, index):
    table = read_table(make_pandas_documents(index)[orientation])
    assert dict(table.columns) == COLUMNS | {table.index_column: index}
    assert get_columns(load_test_dataset("a.json", None, SENTIMENT_TASK), "input", "gold") == ROWS


def test_lists_have_numbered_columns_or_a_header(read_table, load_test_dataset):
    assert list(read_table(ROWS).columns.items()) == [
        ("column1", COLUMNS["text"]),
        ("column2", COLUMNS["label"]),
    ]
    splits = load_test_dataset("b.json", json.dumps([list(COLUMNS), *ROWS]), SENTIMENT_TASK)
    assert get_columns(splits, "input", "gold") == ROWS


def make_question(name, *answers):
    return {"id": name, "question": f"{name}?", "answers": [{"text": text} for text in answers]}


PARAGRAPHS = [
    {"context": "one", "qas": [make_question("a", "x", "y"), make_question("b")]},
    {"context": "two", "qas": [make_question("c", "z")]},
]
SQUAD = {"version": "2", "data": [{"title": "T", "paragraphs": PARAGRAPHS}]}


@pytest.mark.parametrize(
    ("content", "records"),
    [
        (json.dumps(SQUAD), "data.paragraphs.qas"),
        (json.dumps(SQUAD), None),
        ("\n".join(json.dumps({"title": "T"} | paragraph) for paragraph in PARAGRAPHS), None),
    ],
    ids=["records", "no records", "lines"],
)
def test_nested_records_have_the_fields_of_their_parents(load_test_dataset, content, records):
    options = {"input": "question", "gold": "answers.text", "empty_gold": "keep"}
    splits = load_test_dataset("a.json", content, TEXT_TASK, records=records, **options)
    assert get_columns(splits, "references") == [["x", "y"], [NO_ANSWER], ["z"]]
    unconfigured_table = read_data_file(File(path="a.json"), FileFormat(), Path())[0]
    for table in (splits.test.table, unconfigured_table):
        assert table.get_values("context") == ["one", "one", "two"]
        assert table.get_values("title") == ["T"] * 3


def annotate(*choices, **flags):
    result = {"from_name": "label", "type": "choices", "value": {"choices": choices}}
    return {"result": [result] if choices else [], **flags}


def make_export(*tasks):
    return [
        {"id": number, "data": {"text": f"t{number}"}, "annotations": annotations, "drafts": []}
        for number, annotations in enumerate(tasks)
    ]


EXPORT = make_export(
    [annotate("good")],
    [annotate("good", was_cancelled=True), annotate("bad")],
    [annotate("good"), annotate("bad"), annotate("bad")],
    [annotate("bad"), annotate("bad"), annotate("good", ground_truth=True)],
    [annotate("good"), annotate("bad")],
    [],
)


def test_label_studio_gold_is_the_ground_truth_or_majority(load_test_dataset):
    with pytest.raises(InputError, match=r"(?s)record 5: .*disagree.*record 6: .*no annotation"):
        load_test_dataset("a.json", json.dumps(EXPORT), SENTIMENT_TASK)
    splits = load_test_dataset("a.json", None, SENTIMENT_TASK, input="data.text", empty_gold="skip")
    assert get_columns(splits, "gold") == ["good", "bad", "bad", "good"]
    assert "disagree about 'label' in 2 tasks" in splits.notes[0]


def test_unannotated_task_is_not_an_item_without_an_answer(load_test_dataset):
    content = json.dumps(make_export([annotate("good")], [annotate()], []))
    splits = load_test_dataset("a.json", content, TEXT_TASK, empty_gold="keep")
    assert get_columns(splits, "gold") == ["good", NO_ANSWER]


def test_label_studio_has_a_column_for_each_control(read_table):
    results = [
        {"from_name": "notes", "type": "textarea", "value": {"text": ["ok"]}},
        {"from_name": "stars", "type": "rating", "value": {"rating": 4}},
        {"type": "relation", "from_id": "a"},
    ]
    table = read_table(make_export([annotate("a", "b")], [annotate("a")], [{"result": results}]))
    assert table.suggested_gold == ["label", "notes", "stars"]
    assert table.columns == {
        "id": [0, 1, 2],
        "text": ["t0", "t1", "t2"],
        "label": [["a", "b"], ["a"], []],
        "notes": [None, None, "ok"],
        "stars": [None, None, 4],
    }
    assert table.get_values("annotations[0].result[1].value.rating") == [None, None, 4]
