"""The declared columns match the tables of real runs, and the manual."""

import re
from pathlib import Path
from typing import get_args

import polars as pl
import pytest

import evalfleet
from evalfleet_schemas.columns import COLUMNS_BY_FILE
from tests.support.project import DATASET, MODEL, TASK

MANUAL_PATH = Path(__file__).parents[3] / "docs/results.md"
COMMON_CONFIG = {
    "name": "study",
    "datasets": {"mine": DATASET | {"by": "label", "cluster": "title"}},
    "models": {"a": MODEL | {"params": MODEL["params"] | {"logprobs": True}}},
    "prompts": {"p": "Input: {{ input }}"},
    "seeds": [1, 2],
}
CONFIGS = {
    "threshold": {"task": TASK, "threshold": ["none", "fitted"], "select": {"best": {}}},
    "steps": {
        "task": TASK | {"extractor": "myhost/reader"},
        "prompts": {"p": "{{ steps.hint }}\nInput: {{ input }}"},
        "steps": {"hint": "-", "quality": {"rubric": "Fine?", "model": MODEL}},
    },
    "text": {"task": {"type": "text", "metrics": ["token_f1", "bleu"]}},
}


def make_reply(request):
    if request.prompt.startswith("Grade"):
        return "Verdict: pass"
    top = [{"token": "yes", "logprob": -0.1}, {"token": "no", "logprob": -2.4}]
    return {"content": "yes", "logprobs": {"content": [top[0] | {"top_logprobs": top}]}}


def get_python_type(dtype):
    return list[dtype.inner.to_python()] if dtype == pl.List else dtype.to_python()


@pytest.mark.parametrize("config_name", CONFIGS)
def test_output_tables_have_declared_columns_types_and_order(
    in_process_project, mock_api, config_name
):
    mock_api.reply_hook = make_reply
    result = evalfleet.run(COMMON_CONFIG | CONFIGS[config_name], progress=False)
    assert result.complete
    axes = result.manifest["axes"]
    for file_name, columns in COLUMNS_BY_FILE.items():
        path = result.folder / file_name
        table = getattr(result, path.stem)
        if (config_name, file_name) == ("text", "classes.csv") or file_name == "fields.csv":
            assert not path.exists()
            continue
        read_table = pl.read_csv if path.suffix == ".csv" else pl.read_parquet
        assert read_table(path).columns == table.columns
        assert table.columns[: len(axes)] == axes
        positions = []
        for name, dtype in table.drop(axes).schema.items():
            column = next((column for column in columns if column.matches(name)), None)
            assert column, f"{file_name} has the undeclared column {name}"
            valid_types = get_args(column.dtype) if column.is_prefix else ()
            assert get_python_type(dtype) in (column.dtype, *valid_types), name
            positions.append(columns.index(column))
        assert positions == sorted(positions)


@pytest.mark.parametrize("file_name", COLUMNS_BY_FILE)
def test_manual_lists_every_declared_column(file_name):
    sections = re.split(r"^#+ ", MANUAL_PATH.read_text("utf-8"), flags=re.MULTILINE)
    (section,) = (text for text in sections if file_name in text.partition("\n")[0])
    for column in COLUMNS_BY_FILE[file_name]:
        suffix = "[A-Z]+" if column.is_prefix else ""
        assert re.search(f"`{re.escape(column.name)}{suffix}`", section), column.name
