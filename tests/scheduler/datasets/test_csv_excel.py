"""Detection of the delimiter and the quoting of delimited text."""

import csv
import io

from hypothesis import example, given
from hypothesis import strategies as st

from evalfleet_scheduler.datasets.formats.csv_excel import read_delimited_text
from evalfleet_schemas.config.dataset import FileFormat
from tests.scheduler.datasets.helpers import (
    get_columns,
)


def test_quotes_in_unquoted_tsv_are_literal(load_test_dataset):
    splits = load_test_dataset("a.tsv", 'text\tlabel\n"Well\t1\nhe said\t1\nno"\t1\n')
    assert get_columns(splits, "input") == ['"Well', "he said", 'no"']


CELL_VALUES = st.text('ab,;|\t"\n é', min_size=1).map(str.strip).filter(bool)


@given(
    st.lists(st.tuples(CELL_VALUES, st.sampled_from("xy")), min_size=1), st.sampled_from(",;\t|")
)
@example([(";", "x")] * 8 + [("a\nb", "x")], "\t")
def test_csv_writer_output_round_trips(records, delimiter):
    csv.writer(buffer := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(
        [("text", "label"), *records]
    )
    table = read_delimited_text(buffer.getvalue(), "a.csv", FileFormat(), ["text", "label"])
    assert list(zip(*table.columns.values(), strict=True)) == records


def test_tab_delimiter_takes_precedence_over_aligned_commas():
    table = read_delimited_text(
        "kind\thi, you, there\n" * 2 + "ham\ta, b, c", "a.tsv", FileFormat(), []
    )
    assert table.columns["kind"] == ["ham"]


def test_header_with_unnamed_index_column_is_not_a_title():
    table = read_delimited_text(",prediction\n0,good\n1,bad\n", "a.csv", FileFormat(), [])
    assert table.columns == {table.index_column: ["0", "1"], "prediction": ["good", "bad"]}


def test_unnamed_index_levels_differ_from_an_indented_title():
    table = read_delimited_text(",,a,b\nu,1,x,y\nu,2,x,y\n", "a.csv", FileFormat(), [])
    assert list(table.columns) == ["column1", "column2", "a", "b"]
    table = read_delimited_text(",Title\na,b\nx,y\nx,y\n", "a.csv", FileFormat(), [])
    assert list(table.columns) == ["a", "b"]


def test_index_header_is_found_below_a_title_and_above_empty_cells():
    table = read_delimited_text(
        "Run 1,,\n,guess,\n0,a,\n1,,\n2,b,\n3,c,\n4,d,\n", "a.csv", FileFormat(), []
    )
    assert table.columns == {"column1": list("01234"), "guess": ["a", "", "b", "c", "d"]}
