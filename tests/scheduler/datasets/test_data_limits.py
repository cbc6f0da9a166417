"""Files that decode to more than the limits are rejected before they are decoded."""

import gzip
import io
import json
import tracemalloc
import zipfile

import polars as pl
import pytest
import xlsxwriter

from evalfleet_scheduler.datasets import files, table
from evalfleet_scheduler.datasets.loader import read_data_file
from evalfleet_schemas.config.dataset import File, FileFormat
from evalfleet_schemas.errors import InputError

ROW_LIMIT, VALUE_LIMIT, SIZE_LIMIT = "1,000 rows", "100,000 values", "limit of 1 MiB"
RECORD = {"text": "a", "label": 1}
LONG_TEXT = "a" * 30_000


@pytest.fixture
def read_table(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 1000)
    monkeypatch.setattr(table, "MAX_VALUES", 100_000)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 2**20)

    def read(name, content, **format_options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_data_file(
            File(path=name), FileFormat(**format_options), tmp_path, ["text"], "text"
        )[0]

    return read


def build_parquet(values, dtype=None):
    pl.DataFrame({"text": pl.Series(values, dtype=dtype)}).write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def build_xlsx(**sheets):
    with xlsxwriter.Workbook(buffer := io.BytesIO()) as workbook:
        for name, cells in sheets.items():
            sheet = workbook.add_worksheet(name)
            sheet.write_blank("XFD1100", None, workbook.add_format({"bold": True}))
            for reference, value in {"A1": "text", "A2": "a", **cells}.items():
                sheet.write(reference, value)
    return buffer.getvalue()


def build_ods(text, row_count, column_count=1):
    def build_row(text, row_count):
        return (
            f'<table:table-row table:number-rows-repeated="{row_count}"><table:table-cell '
            f'office:value-type="string" table:number-columns-repeated="{column_count}">'
            f"<text:p>{text}</text:p></table:table-cell></table:table-row>"
        )

    padding = (
        '<table:table-row table:number-rows-repeated="1000000">'
        '<table:table-cell table:number-columns-repeated="1024"/></table:table-row>'
    )
    rows = build_row("text", 1) + build_row(text, row_count) + padding
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as zip_file:
        zip_file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        zip_file.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        zip_file.writestr("content.xml", f'<table:table table:name="a">{rows}</table:table>')
    return buffer.getvalue()


OVERSIZED_FILES = {
    "rows.csv": (lambda: "text,label\n" + "a,1\n" * 30_000, ROW_LIMIT),
    "rows.txt": (lambda: "ab\n" * 50_000, ROW_LIMIT),
    "rows.jsonl": (lambda: f"{json.dumps(RECORD)}\n" * 20_000, ROW_LIMIT),
    "rows.json": (lambda: json.dumps([RECORD] * 20_000), ROW_LIMIT),
    "keyed.json": (lambda: json.dumps({"data": [RECORD] * 20_000}), ROW_LIMIT),
    "rows.parquet": (lambda: build_parquet(["a"] * 100_000), ROW_LIMIT),
    "rows.ods": (lambda: build_ods("a", 10_000), ROW_LIMIT),
    "wide.csv": (lambda: "text" + "," * 500_000, VALUE_LIMIT),
    "blank.csv": (lambda: "text\na" + "\n" * 500_000, VALUE_LIMIT),
    "ragged.csv": (lambda: "text" + ",x" * 999 + "\na" * 900, VALUE_LIMIT),
    "nested.json": (lambda: json.dumps([{"text": [[]] * 100_000}]), VALUE_LIMIT),
    "sparse.json": (lambda: json.dumps([{f"k{n}": 1} for n in range(900)]), VALUE_LIMIT),
    "run_length.parquet": (lambda: build_parquet([[0] * 200_000]), VALUE_LIMIT),
    "far_cell.xlsx": (lambda: build_xlsx(data={"XFD900": 1}), f"column 16,384.*{VALUE_LIMIT}"),
    "repeated.ods": (lambda: build_ods("a", 900, 900), VALUE_LIMIT),
    "bomb.csv.gz": (lambda: gzip.compress(bytes(2**22)), SIZE_LIMIT),
    "compressed.parquet": (lambda: build_parquet(["a" * 2**22]), SIZE_LIMIT),
    "dictionary.parquet": (lambda: build_parquet([LONG_TEXT] * 900), SIZE_LIMIT),
    "binary.parquet": (lambda: build_parquet([LONG_TEXT.encode()] * 900), SIZE_LIMIT),
    "category.parquet": (lambda: build_parquet([LONG_TEXT] * 900, pl.Categorical), SIZE_LIMIT),
    "nested.parquet": (lambda: build_parquet([[{"a": LONG_TEXT}] * 30] * 30), SIZE_LIMIT),
    "shared_strings.xlsx": (
        lambda: build_xlsx(data={f"A{row}": LONG_TEXT for row in range(2, 900)}),
        SIZE_LIMIT,
    ),
    "long.ods": (lambda: build_ods(LONG_TEXT, 900), SIZE_LIMIT),
}


@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_oversized_file_is_rejected_in_bounded_memory(read_table, name):
    build_content, expected = OVERSIZED_FILES[name]
    content = build_content()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=expected):
            read_table(name, content)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * 2**20


FILES_AT_THE_LIMIT = {
    "multiline.csv": lambda: "text,label\n" + '"a\nb",1\n\n' * 1000,
    "spaced.jsonl": lambda: f"{json.dumps(RECORD)}\n\n" * 1000,
    "nested.json": lambda: json.dumps([{"text": [RECORD] * 5}] * 1000),
    "nested.parquet": lambda: build_parquet([[RECORD, None]] * 1000),
    "a.txt.gz": lambda: gzip.compress(b"a\n\n" * 500) * 2,
    "a.ods": lambda: build_ods("a", 1000),
    "a.xlsx": lambda: build_xlsx(data={f"A{row}": "a" for row in range(2, 1002)}),
}


@pytest.mark.parametrize("name", FILES_AT_THE_LIMIT)
def test_file_at_the_row_limit_is_read(read_table, name):
    assert read_table(name, FILES_AT_THE_LIMIT[name]()).row_count == 1000


def test_limits_apply_only_to_the_named_sheet(read_table):
    content = build_xlsx(notes={"XFD900": 1}, data={})
    assert read_table("a.xlsx", content, sheet="data").columns == {"text": ["a"]}
    with pytest.raises(InputError, match=VALUE_LIMIT):
        read_table("a.xlsx", content, sheet="notes")
