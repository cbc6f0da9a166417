"""`evalfleet cache`: show, export, import and prune."""

import json
import sqlite3

import pytest

from tests.support.project import MODEL


@pytest.fixture(autouse=True)
def completed_run_with_two_models(project):
    project.write_experiment(models={name: MODEL | {"id": f"myhost/{name}"} for name in "ab"})
    project.run_experiment()


@pytest.mark.parametrize("use_redis", [False, True])
def test_imported_answers_reproduce_a_run_without_requests(
    project, mock_api, redis_server, use_redis
):
    project.run_experiment("--fresh", "unrelated", "--out", "other")
    export = project.run_cli("cache", "export", "a.jsonl.gz", "--run", "runs/study")
    assert "40 answers" in export.stdout
    mock_api.close()
    other_env = {
        "EVALFLEET_HOME": "other-home",
        "EVALFLEET_REDIS_URL": redis_server.url if use_redis else None,
    }
    assert "Imported 40" in project.run_cli("cache", "import", "a.jsonl.gz", **other_env).stdout
    assert "40 were there" in project.run_cli("cache", "import", "a.jsonl.gz", **other_env).stdout
    project.run_experiment("--out", "again", MYHOST_API_KEY=None, **other_env)
    assert project.read_answers("again").equals(project.read_answers())

    project.run_cli("cache", "prune", "--model", "*/a", "--yes", **other_env)
    summary = project.run_cli("cache", **other_env).stdout
    assert summary.startswith("20 answers") and "myhost/b" in summary and "myhost/a" not in summary


def test_pruning_redis_and_local_cache_makes_next_run_resend(project, mock_api, redis_server):
    project.start_worker(redis_server.url)
    redis_option = "--redis", redis_server.url
    project.run_experiment(*redis_option, "--fresh", "fleet")
    model_option = "--model", "*/a"
    preview = project.run_cli("cache", "prune", *model_option, *redis_option).stdout
    assert "would delete 20 answers from" in preview and " and 40 answers from" in preview
    deleted = project.run_cli("cache", "prune", *model_option, *redis_option, "--yes").stdout
    assert deleted.startswith("Deleted 20 answers") and "answers.sqlite" in deleted
    project.run_experiment(*redis_option, "--fresh", "fleet")
    assert (project.read_manifest()["calls"]["bought"], mock_api.request_count) == (20, 100)


def test_run_filter_includes_keys_listed_only_in_manifest(project):
    project.run_experiment("--fresh", "other", "--out", "other")
    other_keys = project.read_answers("other")["key"][:5].to_list()
    manifest = project.read_manifest() | {"other_keys": other_keys}
    project.write_file("runs/study/manifest.json", json.dumps(manifest))
    export = project.run_cli("cache", "export", "a.jsonl", "--run", "runs/study")
    assert "45 answers" in export.stdout
    assert "Deleted 45" in project.run_cli("cache", "prune", "--run", "runs/study", "--yes").stdout


def test_prune_requires_a_filter_and_confirmation(project):
    project.run_cli("cache", "prune", "--yes", status=2)
    assert "would delete 40" in project.run_cli("cache", "prune", "--model", "*").stdout
    assert "Deleted 0" in project.run_cli("cache", "prune", "--older-than", "1d", "--yes").stdout
    assert project.run_cli("cache").stdout.startswith("40 answers")


def test_truncated_or_newer_export_imports_nothing(project):
    project.run_cli("cache", "export", "a.jsonl")
    text = (project.directory / "a.jsonl").read_text()
    contents_by_error = {"b.jsonl:41": text[:-9], "format 2": text.replace(": 1}", ": 2}")}
    for expected_error, content in contents_by_error.items():
        project.write_file("b.jsonl", content)
        result = project.run_cli("cache", "import", "b.jsonl", status=2, EVALFLEET_HOME="h")
        assert expected_error in result.stderr
    assert project.run_cli("cache", EVALFLEET_HOME="h").stdout.startswith("0 answers")


def test_cache_with_newer_format_is_rejected(project):
    sqlite3.connect(project.directory / "home/answers.sqlite").execute("PRAGMA user_version = 2")
    assert "format 2: upgrade" in project.run_experiment(status=2).stderr
