"""Cache keys, spend ledgers and an open batch written by release 0.2.0. Never edit the fixtures.

The stored chat replies are simulated and measure no model.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
import polars as pl
import pytest

import evalfleet

FIXTURE_DIRECTORY = Path(__file__).parent / "format1-steps"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text("utf-8"))


@pytest.fixture
def restored_project(project):
    shutil.copytree(FIXTURE_DIRECTORY, project.directory, dirs_exist_ok=True)
    (project.directory / "home").mkdir()
    with closing(sqlite3.connect(project.directory / "home/answers.sqlite")) as database:
        database.executescript((FIXTURE_DIRECTORY / "archive.sql").read_text("utf-8"))
    project.env |= project.get_provider_env("openai")
    project.env |= {"MYHOST_ENDPOINT_ID": "stand-in", "OPENAI_ENDPOINT_ID": "stand-in-openai"}
    return project


@pytest.mark.parametrize("name", ["judge", "baseline", "rank", "json", "identical-steps"])
def test_cache_keys_are_unchanged(restored_project, mock_api, name):
    restored_project.run_cli("run", f"{name}.yaml")
    answers = restored_project.read_answers(f"runs/{name}")
    step_keys = answers["keys"].explode(empty_as_null=False) if "keys" in answers.columns else []
    assert sorted({*answers["key"], *step_keys}) == EXPECTED[name]["keys"]
    assert answers["prediction"].to_list() == EXPECTED[name]["predictions"]
    manifest = restored_project.read_manifest(f"runs/{name}")
    assert manifest["calls"]["bought"] == mock_api.request_count == 0


def test_run_directory_with_judge_loads():
    directory = FIXTURE_DIRECTORY / "judge-run"
    expected_values = pl.read_csv(directory / "scores.csv")["value"]
    assert evalfleet.load(directory).scores["value"].equals(expected_values)


def test_stored_spend_ledger_counts_toward_cap(restored_project, mock_api):
    restored_project.write_data([("bait 99", "clickbait")])
    restored_project.run_cli("run", "ledger.yaml", "--max-cost", 0.21, status=3)
    plan = json.loads(restored_project.run_cli("plan", "ledger.yaml", "--json").stdout)
    assert plan["spent"] == pytest.approx(EXPECTED["ledger"]["spending"]["dollars"])
    assert mock_api.request_count == 0


@pytest.mark.parametrize("options", [["--batch"], []])
def test_open_batch_is_collected_without_resubmission(restored_project, mock_api, options):
    upload = {"file": ("input.jsonl", (FIXTURE_DIRECTORY / "batch-input.jsonl").read_bytes())}
    file = httpx.post(f"{mock_api.url}/files", data={"purpose": "batch"}, files=upload).json()
    batch_fields = {"endpoint": "/v1/chat/completions", "completion_window": "24h"}
    created_batch = httpx.post(
        f"{mock_api.url}/batches", json=batch_fields | {"input_file_id": file["id"]}
    ).json()
    assert created_batch["id"] == "batch_2"  # the id in the stored record

    restored_project.run_cli("run", "batch.yaml", *options)
    assert len(mock_api.batches.created) == 1
    assert mock_api.request_count == 0
    assert mock_api.billed_count == 6
    spending = restored_project.read_manifest("runs/batch")["spending"]
    assert spending["dollars"] == pytest.approx(1000 * mock_api.dollars)
    assert spending["unsure"] == 0
