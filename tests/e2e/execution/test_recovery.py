"""Runs with unusable stored responses or states, or with requests that cannot succeed."""

import json
import sqlite3
import time
from contextlib import closing

import pytest

import evalfleet
from evalfleet_store.response_cache import ResponseCache
from tests.support.mock_api.server import make_error_response
from tests.support.project import MODEL, make_headlines


def overwrite_responses(project, keys, response):
    with closing(sqlite3.connect(project.directory / "home/answers.sqlite")) as database, database:
        rows = [(json.dumps(response, separators=(",", ":")), key) for key in keys]
        database.executemany("UPDATE answers SET answer = ? WHERE key = ?", rows)


@pytest.mark.parametrize("uses_redis", [False, True])
def test_stored_null_replies_are_requested_again(in_process_project, mock_api, request, uses_redis):
    redis = request.getfixturevalue("redis_server") if uses_redis else None
    first_answers = in_process_project.run_in_process().answers
    overwrite_responses(
        in_process_project, first_answers["key"][:3], {"asked": "myhost/some-model", "at": 1}
    )
    if redis:
        redis.client.hset("evalfleet:answers", first_answers["key"][0], '{"at":1}')
        in_process_project.start_worker(redis.url)
    assert evalfleet.plan("e.yaml").to_send == 3
    assert in_process_project.run_in_process(redis=redis and redis.url).answers.equals(
        first_answers
    )
    assert mock_api.billed_count == 23


@pytest.mark.parametrize("has_tools", [False, True])
def test_stored_empty_replies_are_requested_again_only_if_they_may_be_tool_calls(
    in_process_project, mock_api, has_tools
):
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}]} if has_tools else {}
    in_process_project.write_experiment(model={"params": MODEL["params"] | tools})
    keys = in_process_project.run_in_process().answers["key"][:3]
    overwrite_responses(in_process_project, keys, {"input_tokens": 20, "output_tokens": 9})
    mock_api.reply_hook = lambda request: ""
    for _ in range(2):
        in_process_project.run_in_process()
        assert mock_api.billed_count == (23 if has_tools else 20)


@pytest.mark.parametrize("token_count", [-1, 2**64 - 1, 2**62])
def test_invalid_usage_that_is_already_stored_is_unknown(in_process_project, token_count):
    in_process_project.write_experiment(model={"price": {"input": 1, "output": 1}})
    key = in_process_project.run_in_process().answers["key"][0]
    overwrite_responses(
        in_process_project, [key], {"text": "yes", "input_tokens": 20, "output_tokens": token_count}
    )
    row = in_process_project.run_in_process().answers.row(0, named=True)
    assert (row["prediction"], row["output_tokens"], row["cost"]) == ("clickbait", 0, None)


@pytest.mark.parametrize("pause_seconds", [-1000, 0.2])
def test_states_stored_by_release_0_2_0_break_no_command(
    in_process_project, mock_api, pause_seconds
):
    in_process_project.run_in_process(limit=5)
    now = time.time()
    member = {"until": now + 8, "limits": {"rpm": 1}, "wants": 1, "holds": 1}
    rate_limit_state = {
        "began": now - 10,
        "touched": now,
        "members": {"worker": member},
        "stated": {"rpm": 1},
        "clocks": {"rpm": now + 600},
        "paused_until": now + pause_seconds,
        "blocked_at": now - 1,
        "backoff": {"meter": "tpm"},
    }
    other_states = {
        "spent on other": {"entries": {"worker": [1, [0, 100], [0, 0], 0]}},
        "batch 0123 ": {"abcdef": json.dumps({"name": "abcdef", "keys": []})},
    }
    with closing(ResponseCache()) as response_cache:
        updated_rows = response_cache.execute_query(
            "UPDATE budgets SET state = ? WHERE name NOT LIKE 'spent on %' RETURNING name",
            json.dumps(rate_limit_state),
        )
        assert len(updated_rows) == 1
        for name, state in other_states.items():
            response_cache.execute_query(
                "INSERT INTO budgets VALUES (?, ?)", name, json.dumps(state)
            )
    assert json.loads(in_process_project.run_cli("status", "--json").stdout)["budgets"] == []
    assert evalfleet.plan("e.yaml").to_send == 15
    assert in_process_project.run_in_process().complete
    assert mock_api.billed_count == 20


def test_last_requests_that_always_fail_are_not_an_outage(in_process_project, mock_api):
    in_process_project.run_in_process()
    in_process_project.write_data(make_headlines(25))
    mock_api.fault_hook = lambda request: make_error_response(500)
    calls = in_process_project.run_in_process(patience=100).manifest["calls"]
    assert (calls["failed"], calls["pending"]) == (5, 0)


def test_long_retry_after_is_reported_and_counts_toward_the_outage_timeout(project, mock_api):
    mock_api.fault_hook = lambda request: (
        make_error_response(503, headers={"retry-after": "3600"})
        if mock_api.request_count == 5
        else None
    )
    result = project.run_experiment("--patience", "2s", status=3)
    assert "asks to wait 3,600 s" in result.stderr and "--patience" in result.stdout
    assert mock_api.billed_count == 19


def test_a_model_that_spends_max_tokens_on_reasoning_is_stopped(project, mock_api):
    project.write_data(make_headlines(2000))
    mock_api.reply_hook = lambda request: {
        "content": "",
        "finish_reason": "length",
        "thinking_tokens": 16,
    }
    mock_api.latency = 0.05
    assert "raise `max_tokens`" in project.run_experiment(status=3).stdout
    assert mock_api.billed_count < 150


def test_a_run_without_answers_replaces_no_results(project, mock_api):
    project.run_experiment()
    scores = project.read_scores()
    mock_api.fault_hook = lambda request: make_error_response(404, code="model_not_found")
    assert (
        "was not overwritten" in project.run_experiment("--model", "myhost/typo", status=3).stdout
    )
    assert project.read_scores().equals(scores)


def test_a_run_does_not_wait_for_a_key_that_no_worker_has(
    in_process_project, redis_server, monkeypatch
):
    monkeypatch.setattr("evalfleet_scheduler.dispatch.scheduler._MISSING_KEY_TIMEOUT", 0.5)
    in_process_project.write_experiment(model={"id": "openai/some-model"})
    in_process_project.start_worker(redis_server.url)
    result = in_process_project.run_in_process(redis=redis_server.url, patience=86_400)
    assert "OPENAI_API_KEY" in result.manifest["stopped"]["small"]
