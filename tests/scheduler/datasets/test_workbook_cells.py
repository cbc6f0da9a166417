"""Percentages and merged cells of workbooks."""

import io
import zipfile

import xlsxwriter
import xlwt

from tests.scheduler.datasets.helpers import get_columns

TEXT_TASK = {"type": "text"}


def test_percentages_are_read_as_shown(load_test_dataset):
    cells = [(0.25, 9), (0.07, "0.00%"), (-1.125, "0.0%;[Red]-0.0%"), (25, '0"%"'), (0.25, "0.00")]
    with xlsxwriter.Workbook(buffer := io.BytesIO()) as workbook:
        workbook.add_worksheet("notes").write(1, 1, 1, workbook.add_format({"num_format": 9}))
        sheet = workbook.add_worksheet()
        sheet.write_row(1, 1, ["text", "label"])
        for row, (value, number_format) in enumerate(cells, 2):
            sheet.write_row(
                row, 1, ["q", value], workbook.add_format({"num_format": number_format})
            )
    splits = load_test_dataset("a.xlsx", buffer.getvalue(), TEXT_TASK)
    assert get_columns(splits, "gold") == ["25%", "7%", "-112.5%", "25", "0.25"]


def test_xls_percentages_are_read_as_shown(load_test_dataset):
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("data")
    sheet.write(1, 1, "text")
    sheet.write(1, 2, "label")
    cells = [(0.25, "0%"), (0.07, "0.0%"), (25, '0"%"'), (0.25, "0.00")]
    for row, (value, number_format) in enumerate(cells, 2):
        sheet.write(row, 1, "q")
        sheet.write(row, 2, value, xlwt.easyxf(num_format_str=number_format))
    workbook.save(buffer := io.BytesIO())
    splits = load_test_dataset("a.xls", buffer.getvalue(), TEXT_TASK)
    assert get_columns(splits, "gold") == ["25%", "7%", "25", "0.25"]


def test_merged_cell_applies_to_each_of_its_rows(load_test_dataset):
    with xlsxwriter.Workbook(buffer := io.BytesIO()) as workbook:
        sheet = workbook.add_worksheet()
        merged_cells = {
            "A1:C1": "Title",
            "A2:A3": "context",
            "B2:C2": "item",
            "A4:A5": "one",
            "A6:A7": "two",
            "B6:B7": "c",
            "C6:C7": "z",
        }
        for cell_range, value in merged_cells.items():
            sheet.merge_range(cell_range, value, None)
        for row, values in {2: ["text", "label"], 3: "ax", 4: "by", 7: "dw"}.items():
            sheet.write_row(row, 1, values)
    table = load_test_dataset("a.xlsx", buffer.getvalue(), TEXT_TASK).test.table
    assert table.get_values("text") == ["a", "b", "c", "d"]
    assert table.get_values("context") == ["one", "one", "two", ""]


def make_ods_cell(text, attributes='office:value-type="string"'):
    return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"


def test_ods_has_percentages_and_merged_cells(load_test_dataset):
    percentage = make_ods_cell("25%", 'office:value-type="percentage" office:value="0.25"')
    rows = [
        make_ods_cell("text") + make_ods_cell("label"),
        make_ods_cell("q", 'office:value-type="string" table:number-rows-spanned="2"') + percentage,
        "<table:covered-table-cell/>" + percentage,
    ]
    content = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml", f'<a><table:table table:name="s">{content}</table:table></a>'
        )
    splits = load_test_dataset("a.ods", buffer.getvalue(), TEXT_TASK)
    assert get_columns(splits, "input", "gold") == [("q", "25%")] * 2
