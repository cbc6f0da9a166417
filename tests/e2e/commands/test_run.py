"""`evalfleet run` and `plan`: requests sent, files written, output and interruption."""

import json
import os
import pty
import signal
import sqlite3
import subprocess
import sys

import polars as pl
import pytest
from sklearn.metrics import accuracy_score, f1_score

from tests.support.mock_api.server import NO, YES, make_error_response
from tests.support.project import API_KEY, DATASET, MODEL, PROMPT, TASK, make_headlines
from tests.support.redis_server import wait_until


def test_run_scores_every_cell_and_writes_its_files(project, mock_api):
    project.write_experiment(
        shots=[0, 4], seeds=[1, 2], prompts={"p1": PROMPT, "p2": "Hi. " + PROMPT}
    )
    stdout = project.run_experiment().stdout

    answers = project.read_answers()
    scores = project.read_scores()
    assert answers.height == 2 * 2 * 2 * 20
    # The seeds of a zero-shot cell share their requests.
    assert mock_api.billed_count == len(mock_api.billed_requests) == 2 * (1 + 2) * 20
    assert answers.filter(prompt="p1", shots=0, seed=1).select(
        "input", "gold"
    ).rows() == make_headlines(20)
    assert answers["row"].head(20).to_list() == list(range(20))
    answers_by_seed = answers.filter(prompt="p2", shots=4).partition_by("seed")
    label_pairs = [(frame["gold"], frame["prediction"]) for frame in answers_by_seed]
    expected_by_metric = {
        "accuracy": [accuracy_score(*pair) for pair in label_pairs],
        "f1": [f1_score(*pair, pos_label="clickbait") for pair in label_pairs],
    }
    for metric, expected in expected_by_metric.items():
        row = scores.filter(prompt="p2", shots=4, metric=metric).row(0, named=True)
        assert row["value"] == pytest.approx(sum(expected) / 2)
        assert row["low"] < row["value"] <= row["high"]
        assert (row["rows"], row["complete"]) == (20, True)
        assert f"{row['value']:.3f}" in stdout
    manifest = project.read_manifest()
    assert manifest["models"]["small"]["reported"] == ["some-model-simulated"]
    assert len(manifest["data"]["mine"]["test.csv"]) == 64
    assert manifest["experiment"]["prompts"]["p1"] == PROMPT


def test_only_the_users_parameters_and_prompt_are_sent(project, mock_api):
    project.write_data([("news 1", "news")])
    project.run_experiment()
    (request,) = mock_api.requests
    prompt = PROMPT.partition("\n")[0] + "\nInput: news 1\nOutput:"
    messages = [{"role": "user", "content": prompt}]
    assert request.body == {"model": "some-model", "messages": messages} | MODEL["params"]
    assert (request.path, request.headers["Authorization"]) == (
        "/v1/chat/completions",
        f"Bearer {API_KEY}",
    )


def test_complete_run_repeats_without_api_or_key(project, mock_api):
    project.run_experiment()
    first_scores = project.read_scores()
    mock_api.close()
    assert "0 sent now" in project.run_experiment(MYHOST_API_KEY=None).stdout
    assert project.read_scores().equals(first_scores)


def test_failed_requests_mark_cell_incomplete_and_next_run_retries_them(project, mock_api):
    project.write_data([(f"news {n}", "news") for n in range(10)])
    mock_api.reply_hook = lambda request: YES if request.item_text == "news 0" else NO
    mock_api.fault_hook = lambda request: (
        make_error_response(400, "invalid input") if request.item_text > "news 4" else None
    )
    stdout = project.run_experiment(status=3).stdout
    (line,) = (line for line in stdout.splitlines() if "0.800  " in line)
    assert "INCOMPLETE: 5 failed" in line
    assert "invalid input" in stdout
    assert project.read_scores().filter(metric="accuracy").select(
        "value", "rows", "complete"
    ).rows() == [(0.8, 5, False)]
    assert project.read_answers().filter(status="failed")["prediction"].null_count() == 5

    mock_api.fault_hook = None
    project.run_experiment()
    assert mock_api.billed_count == 10
    manifest = project.read_manifest()
    assert manifest["calls"] == {"total": 10, "bought": 5, "cached": 5, "failed": 0, "pending": 0}
    billed_tokens = sum(charge["input-tokens"] for _, charge in mock_api.charges)
    assert sum(tokens["input"] for tokens in manifest["tokens"].values()) == billed_tokens


def test_replies_without_a_label_count_as_wrong_and_are_counted_by_status(project, mock_api):
    project.write_data([(f"news {n}", "news") for n in range(4)])
    replies = [NO, "Who knows", {"refusal": "I will not"}, {"finish_reason": "length"}]
    mock_api.reply_hook = lambda request: replies[int(request.item_text[-1])]
    stdout = project.run_experiment().stdout
    assert project.read_answers()["status"].to_list() == ["ok", "unparsed", "refused", "truncated"]
    assert project.read_scores().filter(metric="accuracy")["value"].item() == 0.25
    assert "1 unparsed, 1 refused, 1 truncated" in stdout
    assert "max_tokens" in stdout


def test_sigint_keeps_billed_responses_and_prints_resume_hint(project, mock_api):
    project.write_data(make_headlines(400))
    project.write_experiment(model={"limits": {"concurrency": 8}})
    mock_api.latency = 0.2
    run = project.start_cli("run", "e.yaml")
    wait_until(lambda: mock_api.billed_count > 30)
    run.send_signal(signal.SIGINT)
    request_count_at_signal = mock_api.request_count
    result = run.wait_for_result()
    assert result.exit_code == 3
    assert "same command again" in result.stdout
    assert mock_api.request_count <= request_count_at_signal + 16
    assert project.read_answers().filter(status="ok").height == mock_api.billed_count

    mock_api.latency = 0
    project.run_experiment()
    assert mock_api.billed_count == 400


def test_second_sigint_cancels_in_flight_requests(project, mock_api):
    mock_api.latency = 600
    run = project.start_cli("run", "e.yaml")
    wait_until(lambda: mock_api.in_flight)
    run.send_signal(signal.SIGINT)
    wait_until(lambda: "stopping" in run.stderr_text)
    run.send_signal(signal.SIGINT)
    assert run.wait_for_result().exit_code == 3
    assert set(project.read_answers()["status"]) == {"pending"}
    assert project.read_scores()["value"].null_count() == 5
    database = sqlite3.connect(project.directory / "home/answers.sqlite")
    assert not database.execute("SELECT * FROM claims").fetchall()


def test_model_and_only_options_restrict_the_grid(project, mock_api):
    project.write_experiment(shots=[0, 2, 4])
    project.run_experiment(
        "--model", "myhost/a", "--model", "myhost/b", "--only", "shots=2", "--out", "x"
    )
    assert set(project.read_answers("x").select("model", "shots").rows()) == {
        ("myhost/a", 2),
        ("myhost/b", 2),
    }
    assert {
        (request.body["model"], request.body["max_tokens"]) for request in mock_api.requests
    } == {
        ("a", 16),
        ("b", 16),
    }


def test_fresh_tag_resends_once_and_is_then_cached(project, mock_api):
    for arguments in ([], ["--fresh", "march"], ["--fresh", "march"]):
        project.run_experiment(*arguments)
    assert mock_api.billed_count == 40


def test_dataset_overrides_task_and_prompts(project, mock_api):
    project.write_data([("1", "标题一"), ("0", "标题二")], "zh.csv", header=None)
    labels = {"1": ["是，这是一个点击诱饵"], "0": ["不，这不是一个点击诱饵"]}
    chinese_dataset = {"test": "zh.csv", "columns": ["y", "x"], "input": "x", "gold": "y"}
    chinese_dataset |= {
        "task": TASK | {"labels": labels, "positive": "1"},
        "prompts": {"zh": "输入: {{ input }}"},
    }
    project.write_experiment(datasets={"mine": DATASET, "中文": chinese_dataset})
    mock_api.reply_hook = lambda request: (
        "不，这不是一个点击诱饵" if "标题" in request.prompt else NO
    )
    project.run_experiment(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    rows = (
        project.read_answers()
        .filter(dataset="中文")
        .select("prompt", "input", "gold", "prediction")
        .rows()
    )
    assert rows == [("zh", "标题一", "1", "0"), ("zh", "标题二", "0", "0")]


def test_plan_counts_and_shows_prompts_and_sends_nothing(project, mock_api):
    project.write_experiment(shots=[0, 2], seeds=[1, 2], model={"limits": {"rpm": 6000}})
    assert "Output: Yes, it is a clickbait" in project.run_cli("plan", "e.yaml").stdout
    assert not mock_api.request_count
    project.run_experiment("--limit", 5)
    plan = json.loads(project.run_cli("plan", "e.yaml", "--json", MYHOST_API_KEY=None).stdout)
    assert (plan["calls"], plan["cached"], plan["to_send"]) == (60, 15, 45)
    assert plan["models"][0]["least_seconds"] == pytest.approx(0.45)


def test_json_log_reports_retry_reasons_and_totals(project, mock_api):
    mock_api.latency = 0.6
    mock_api.fault_hook = lambda request: (
        make_error_response(503) if mock_api.request_count == 1 else None
    )
    project.write_experiment(model={"limits": {"concurrency": 2}})
    events = [
        json.loads(line)
        for line in project.run_experiment("--log-format", "json").stderr.splitlines()
    ]
    assert {"HTTP 503": 1} in [event.get("retries") for event in events]
    assert events[-1] | {"event": "finished", "bought": 20} == events[-1]


def test_terminal_shows_live_progress_and_escapes_control_characters(project, mock_api):
    mock_api.latency = 0.4
    mock_api.reply_hook = lambda request: "\x1b]0;owned\x07"
    mock_api.fault_hook = lambda request: (
        make_error_response(400, "\x1b]0;owned\x07") if request.item_text == "bait 1" else None
    )
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "evalfleet", "run", "e.yaml"]
    env = project.env | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=project.directory, env=env, stdout=writer, stderr=writer):
        os.close(writer)
        screen = b""
        while b"Incomplete" not in screen:
            screen += os.read(reader, 65536)
    assert b"/20 " in screen and b"cached" in screen
    assert b"owned" in screen and b"\x1b]0" not in screen


def test_formula_like_names_are_escaped_in_csv_only(project):
    project.write_experiment(prompts={"=1+1": PROMPT})
    project.run_experiment()
    assert set(project.read_scores()["prompt"]) == {"'=1+1"}
    assert project.read_answers().select(pl.col("prompt").unique()).item() == "=1+1"
