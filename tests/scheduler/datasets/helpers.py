"""Sample data and accessors that the dataset tests share."""

import csv
import io

ROWS = [('café, "so" 好\nagain', "007"), ("NA", "NA"), ("3", "1")]
CLASSIFY_TASK = {"type": "classify", "labels": ["007", "NA", "1"]}


def make_delimited_text(delimiter=",", header=("text", "label")):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *ROWS] if header else ROWS
    )
    return buffer.getvalue()


def get_columns(splits, *names):
    frame = splits.test.frame.sort("row")
    return frame.select(names).rows() if len(names) > 1 else frame[names[0]].to_list()


CSV_TEXT = make_delimited_text()
