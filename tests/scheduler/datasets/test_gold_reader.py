"""Parsing of gold values and options."""

import json
import re

import polars as pl
import pytest

from evalfleet_schemas.errors import InputError
from evalfleet_tasks.no_answer import NO_ANSWER
from tests.scheduler.datasets.helpers import CLASSIFY_TASK, get_columns


@pytest.mark.parametrize(
    ("task", "dataset_options", "raw_values", "expected"),
    [
        (CLASSIFY_TASK, {"map": {"0": "NA"}}, [0, "1.0", " na "], ["NA", "1", "NA"]),
        (
            {"type": "number"},
            {"extract": "#### (.*)"},
            ["2 #### 70,000", "#### $-3.5"],
            ["70000", "-3.5"],
        ),
        ({"type": "number"}, {"decimal": ","}, ["1.234,5"], ["1234.5"]),
        ({"type": "number"}, {}, ["1,5"], "set `decimal`"),
        ({"type": "choice"}, {"options": "o"}, [0, 2], ["A", "C"]),
        ({"type": "choice"}, {"options": "o"}, [1, 3, "b"], ["A", "C", "B"]),
        ({"type": "choice"}, {"options": "o"}, ["Y y", "z"], ["B", "C"]),
        ({"type": "choice"}, {"options": "o"}, [1, 2], "set `gold_is`"),
        ({"type": "choice"}, {"options": "o", "gold_is": "number"}, [1, 2], ["A", "B"]),
        ({"type": "choice"}, {"options": "o"}, ["A", "E"], "record 2: 'E'"),
        ({"type": "text"}, {}, [["a", "b"], "['c', 'd']"], ["a", "c"]),
    ],
)
def test_gold_values_are_parsed_or_rejected(
    load_test_dataset, task, dataset_options, raw_values, expected
):
    content = json.dumps(
        [{"text": "q", "label": value, "o": ["x x", "y y", "z"]} for value in raw_values]
    )
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            load_test_dataset("a.json", content, task, **dataset_options)
    else:
        assert (
            get_columns(load_test_dataset("a.json", content, task, **dataset_options), "gold")
            == expected
        )


def test_list_literal_in_option_column_is_one_option(load_test_dataset):
    content = """text,a,b,label\nq,"['y', 'x']",error,B\n"""
    splits = load_test_dataset("a.csv", content, {"type": "choice"}, options=["a", "b"])
    assert get_columns(splits, "options") == [["['y', 'x']", "error"]]


@pytest.mark.parametrize(
    ("cells", "dataset_options", "expected"),
    [
        (
            ['["Tom\'s" "Ann\'s"]', "['a' \"b's\"\n 'c']"],
            {},
            [["Tom's", "Ann's"], ["a", "b's", "c"]],
        ),
        (["['a, b', \"c's\"]", "[1969, 1970]"], {}, [["a, b", "c's"], ["1969", "1970"]]),
        (["[1, 2]", "[]", "[sic]", "[...]"], {}, [["[1, 2]"], ["[]"], ["[sic]"], ["[...]"]]),
        (["['a']", "[]"], {"empty_gold": "keep"}, [["a"], [NO_ANSWER]]),
        (["a; b;", "c"], {"separator": ";"}, [["a", "b"], ["c"]]),
        (["{'text': ['a', 'b']}", '{"text": "c"}'], {"gold": "label.text"}, [["a", "b"], ["c"]]),
        (["{'text': array(['a', 'b'], dtype=object)}"], {"gold": "label.text"}, [["a", "b"]]),
        (["['a' 'b' ... 'z']"], {}, "a.csv:2: .*abbreviated"),
        (["['a', 'b' 'c']"], {}, "a.csv:2: .*commas"),
    ],
)
def test_references_in_csv_cells(load_test_dataset, cells, dataset_options, expected):
    content = pl.DataFrame({"text": "q", "label": cells}).write_csv()
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            load_test_dataset("a.csv", content, {"type": "text"})
    else:
        splits = load_test_dataset("a.csv", content, {"type": "text"}, **dataset_options)
        assert get_columns(splits, "references") == expected


@pytest.mark.parametrize("cell", ["[2, -3, 9]", "[ 2 -3  9]", "[np.int64(2), np.int64(-3), 9]"])
def test_integer_list_holds_options(load_test_dataset, cell):
    content = f'text,o,label\nq,"{cell}",B\n'
    splits = load_test_dataset("a.csv", content, {"type": "choice"}, options="o")
    assert get_columns(splits, "options") == [["2", "-3", "9"]]


PARTLY_LABELLED = "text,label,group\na,1,x\nb,,y\nc,NA,z\n,,w\n"


def test_skipped_rows_are_reported_and_keep_row_indexes(load_test_dataset):
    splits = load_test_dataset("a.csv", PARTLY_LABELLED, empty_gold="skip", by="group")
    assert get_columns(splits, "row", "gold", "group") == [(0, "1", "x"), (2, "NA", "z")]
    assert len(splits.pool) == 2
    assert re.search("skipped 2 of 4 rows.*a.csv:3; a.csv:5", splits.notes[0])


@pytest.mark.parametrize("task", [CLASSIFY_TASK, {"type": "number"}, {"type": "math"}])
def test_keep_is_rejected_without_an_empty_answer(load_test_dataset, task):
    with pytest.raises(InputError, match=r"a.csv:3: 'label' is empty.*`empty_gold: skip`"):
        load_test_dataset("a.csv", "text,label\na,1\nb,\n", task, empty_gold="keep")


def test_empty_value_can_be_mapped_to_a_label(load_test_dataset):
    splits = load_test_dataset("a.csv", "text,label\na,1\nb,\n", map={"": "NA"})
    assert get_columns(splits, "gold") == ["1", "NA"]


def test_invalid_rows_are_listed_together(load_test_dataset):
    with pytest.raises(InputError) as error:
        load_test_dataset("a.csv", PARTLY_LABELLED + "d,8,x\n" + "e,,x\n" * 6)
    heading, empty_gold, empty_input, invalid_gold = str(error.value).splitlines()
    assert heading == "a.csv: 9 rows are invalid:"
    assert re.match("  a.csv:3; a.csv:5; .* and 3 more: 'label' is empty.*empty_gold", empty_gold)
    assert empty_input.startswith("  a.csv:5: 'text' is empty")
    assert invalid_gold.startswith("  a.csv:6: '8'")


@pytest.mark.parametrize(
    ("class_names", "labels", "expected"),
    [
        (["neg", "pos"], ["Pos", "Neg"], ["Pos", "Neg"]),
        (["neg", "pos"], ["0", "1"], ["1", "0"]),
        (["1", "2"], ["1", "2"], ["2", "1"]),
    ],
)
def test_class_indexes_match_labels_by_name(load_test_dataset, class_names, labels, expected):
    class_label = {"_type": "ClassLabel", "names": class_names}
    features = {"label": class_label, "tags": {"_type": "List", "feature": class_label}}
    pl.DataFrame({"text": ["a", "b", "c"], "label": [1, -1, 0], "tags": [[0]] * 3}).write_parquet(
        "a.parquet", metadata={"huggingface": json.dumps({"info": {"features": features}})}
    )
    task = {"type": "classify", "labels": labels}
    splits = load_test_dataset("a.parquet", None, task, empty_gold="skip")
    assert get_columns(splits, "gold") == expected
    assert splits.test.table.class_names == {"label": class_names, "tags": class_names}


def test_empty_gold_option_is_rejected(load_test_dataset):
    content = "text,a,b,c,label\nq,x,,z,A\nr,x,,z,B\n"
    with pytest.raises(InputError, match=r"a\.csv:3: the gold option B is empty"):
        load_test_dataset("a.csv", content, {"type": "choice"}, options=["a", "b", "c"])


def test_empty_list_of_labels_is_skipped(load_test_dataset):
    content = json.dumps([{"text": "a", "label": []}, {"text": "b", "label": ["NA"]}])
    task = CLASSIFY_TASK | {"type": "multilabel"}
    assert get_columns(load_test_dataset("a.json", content, task, empty_gold="skip"), "row") == [1]
