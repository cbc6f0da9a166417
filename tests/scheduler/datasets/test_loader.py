"""Loading a dataset from each file format, and errors for invalid files."""

import gzip
import io
import json
from pathlib import Path

import polars as pl
import pytest
import xlsxwriter

from evalfleet_scheduler.datasets import files
from evalfleet_scheduler.prompts.variables import make_field_getters
from evalfleet_schemas.errors import InputError
from tests.scheduler.datasets.helpers import CSV_TEXT, ROWS, get_columns, make_delimited_text

RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def make_workbook(**sheets):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer) as workbook:
        for name, lines in sheets.items():
            sheet = workbook.add_worksheet(name)
            for number, line in enumerate(lines):
                sheet.write_row(number, 1, line)
    return buffer.getvalue()


def make_parquet():
    pl.DataFrame(RECORDS).write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


SHEET = [["Survey"], [], ["text", "label"], *ROWS[:2], [3, 1]]
FILE_VARIANTS = {
    "clean": ("a.csv", CSV_TEXT, {}),
    "bom and crlf": ("a.csv", "\ufeff" + CSV_TEXT.replace("\n", "\r\n"), {}),
    "semicolons": ("a.csv", "sep=;\n" + make_delimited_text(";"), {}),
    "tabs": ("a.txt", make_delimited_text("\t"), {}),
    "title and empty rows": (
        "A.CSV",
        "Our data, v2\n,\n" + make_delimited_text(header=(" Text ", "LABEL")) + ",\n\n",
        {},
    ),
    "no header": ("a.csv", make_delimited_text(";", None), {"columns": ["text", "label"]}),
    "joined files": ("a.csv", CSV_TEXT.replace("NA,NA", "text,label\nNA,NA"), {}),
    "utf-16": ("a.csv", make_delimited_text("\t").encode("utf-16"), {"encoding": "utf-16"}),
    "utf-16 by its bom": ("a.txt", make_delimited_text("\t").encode("utf-16"), {}),
    "big-endian bom": ("a.json", ("\ufeff" + json.dumps(RECORDS)).encode("utf-16-be"), {}),
    "bom over encoding": ("a.csv", CSV_TEXT.encode("utf-8-sig"), {"encoding": "cp1252"}),
    "gbk": ("a.csv", CSV_TEXT.encode("gbk"), {"encoding": "gbk"}),
    "gzip": ("a.csv.gz", gzip.compress(CSV_TEXT.encode()), {}),
    "json": ("a.json", json.dumps(RECORDS, indent=1), {}),
    "json under a key": ("a.json", json.dumps({"by": [{"x": 1}], "data": RECORDS}), {}),
    "json by id": ("a.json", json.dumps(dict(enumerate(RECORDS))), {}),
    "json columns": ("a.json", json.dumps(pl.DataFrame(RECORDS).to_dict(as_series=False)), {}),
    "json deep": (
        "a.json",
        json.dumps({"a": [{"b": RECORDS[:1]}, {"b": RECORDS[1:]}]}),
        {"records": "a.b"},
    ),
    "json lines named json": ("a.json", "\n\n".join(map(json.dumps, RECORDS)), {}),
    "nested": (
        "a.jsonl",
        "\n".join(json.dumps({"x": [r]}) for r in RECORDS),
        {"input": "x[0].text", "gold": "x.label"},
    ),
    "parquet": ("a.parquet", make_parquet(), {}),
    "excel": ("a.xlsx", make_workbook(notes=[["read me"]], splits=SHEET), {}),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_every_file_format_gives_the_same_items(load_test_dataset, variant):
    name, content, dataset_options = FILE_VARIANTS[variant]
    assert get_columns(load_test_dataset(name, content, **dataset_options), "input", "gold") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", CSV_TEXT.encode("gbk"), "a.csv:2: this is not utf-8 text.*encoding"),
        ("a.csv", "text,label\ncafé,1".encode("cp1252"), "a.csv:2: this is not utf-8"),
        ("a.csv", CSV_TEXT.encode("utf-16-le"), "not utf-8"),
        ("a.csv", 'text,label\n"open,1\nb,1\n', "a.csv:2: unexpected end"),
        ("a.csv", "text,label,Label\na,1,NA\n", "two columns"),
        ("a.csv.gz", gzip.compress(CSV_TEXT.encode())[:-9], "truncated gzip"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": \n', "a.jsonl:2: not valid JSON"),
        ("a.json", "[" * 100_000, "recursion limit"),
        ("a.json", json.dumps({"train": RECORDS, "test": RECORDS}), "which key has the `records`"),
        ("a.json", json.dumps([RECORDS[0], {"text": "b"}]), "record 2: 'label' is empty"),
        ("a.xlsx", make_workbook(one=SHEET, two=SHEET), "which `sheet`"),
        ("a.xlsx", make_workbook(one=[*SHEET, ["x", "8"]]), "row 7: '8'"),
        ("a.xlsx", b"text", "not a readable workbook"),
        ("a.parquet", b"text", "not a readable Parquet"),
    ],
    ids=range(14),
)
def test_invalid_file_error_names_location_and_reason(load_test_dataset, name, content, expected):
    with pytest.raises(InputError, match=expected):
        load_test_dataset(name, content)


def test_oversized_file_is_rejected_before_reading(load_test_dataset):
    with open("big.csv", "wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 1,024 MiB"):
        load_test_dataset("big.csv")


def test_one_text_file_per_label_is_read_by_line(load_test_dataset):
    Path("1.txt").write_text('"one, two\n\nthree\n')
    Path("NA.txt").write_text("four")
    expected = [('"one, two', "1"), ("three", "1"), ("four", "NA")]
    assert get_columns(load_test_dataset("{label}.txt"), "input", "gold") == expected
    assert (
        get_columns(load_test_dataset({"1": "1.txt", "NA": "NA.txt"}), "input", "gold") == expected
    )


def test_dlc_and_sina_load_every_row(load_test_dataset, shared_data_directory):
    task = {"type": "classify", "labels": ["0", "1"]}
    for name, extra_columns, item_count in (("dlc", [], 717), ("sina", ["body", "source"], 496)):
        path = shared_data_directory / name / "test.csv"
        splits = load_test_dataset(path, None, task, columns=["label", "text", *extra_columns])
        assert len(splits.test) == item_count


def test_gold_inside_a_csv_cell_is_hidden_from_prompts(load_test_dataset):
    content = """text,meta\nq,"{'label': 1, 'topic': 'x'}"\n"""
    splits = load_test_dataset("a.csv", content, gold="meta.label")
    assert make_field_getters(splits.test, ["meta.label"])(0)("meta") == {"topic": "x"}
