"""Data stored by any release must open in every later one.

Add a fixture directory for a new format, and never edit an existing one. The stored replies are
simulated, and measure no model.
"""

import shutil
import sqlite3
from pathlib import Path

import polars as pl
import pytest

import evalfleet

pytestmark = pytest.mark.parametrize(
    "fixture_directory", sorted(Path(__file__).parent.glob("format?"))
)


def test_run_directory_loads(project, fixture_directory):
    expected_values = pl.read_csv(fixture_directory / "scores.csv")["value"]
    assert evalfleet.load(fixture_directory).scores["value"].equals(expected_values)
    project.run_cli("report", fixture_directory, "--out", "report.html")
    assert "bait 1" in (project.directory / "report.html").read_text("utf-8")


@pytest.mark.parametrize("storage_format", ["sqlite", "export"])
def test_stored_responses_are_cache_hits(project, mock_api, fixture_directory, storage_format):
    shutil.copytree(fixture_directory, project.directory, dirs_exist_ok=True)
    if storage_format == "export":
        project.run_cli("cache", "import", "answers.jsonl")
    else:
        (project.directory / "home").mkdir()
        database = sqlite3.connect(project.directory / "home/answers.sqlite")
        database.executescript((fixture_directory / "archive.sql").read_text("utf-8"))
    project.run_experiment(MYHOST_ENDPOINT_ID="stand-in")
    assert not mock_api.request_count
    expected_replies = evalfleet.load(fixture_directory).answers["reply"]
    assert project.read_answers()["reply"].equals(expected_replies)
