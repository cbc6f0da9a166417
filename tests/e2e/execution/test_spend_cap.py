"""The cap under providers that bill more than `max_tokens`, fail, or respond slowly."""

import asyncio
import sqlite3
import threading
from contextlib import closing

import pytest

import evalfleet
from tests.support.mock_api.server import NO, YES, make_default_reply, make_error_response
from tests.support.mock_api.unusual_responses import billed_bad_gateway
from tests.support.project import MODEL, PRICE, make_headlines
from tests.support.redis_server import wait_until

PRICED = {"price": PRICE}
OVERRUN_COST = 2020 * PRICE["output"] / 1e6


def reply_with_thinking(request):
    return {"content": make_default_reply(request), "thinking_tokens": 2000}


@pytest.mark.parametrize("worker_count", [0, 3])
def test_reasoning_billed_past_max_tokens_exceeds_the_cap_by_at_most_one_request(
    project, mock_api, request, worker_count
):
    options = ["--redis", request.getfixturevalue("redis_server").url] if worker_count else []
    for _ in range(worker_count):
        project.start_worker(options[1])
    project.write_data(make_headlines(1000))
    project.write_experiment(model=PRICED | {"limits": {"rpm": 60_000, "concurrency": 500}})
    mock_api.reply_hook, mock_api.latency = reply_with_thinking, 0.3
    project.run_experiment("--max-cost", 0.5, *options, status=3)
    assert 0.48 < mock_api.dollars <= 0.5 + OVERRUN_COST
    assert project.read_manifest()["spending"]["dollars"] == pytest.approx(mock_api.dollars)


def test_high_cap_neither_stops_nor_slows_a_provider_that_overruns(in_process_project, mock_api):
    in_process_project.write_data(make_headlines(300))
    in_process_project.write_experiment(
        model=PRICED | {"limits": {"concurrency": 64, "rpm": 600_000}}
    )
    mock_api.reply_hook, mock_api.latency = reply_with_thinking, 0.3
    assert in_process_project.run_in_process(max_cost=1000).complete
    assert mock_api.peak_in_flight > 32


@pytest.mark.parametrize("first_failing_request", [1, 100])
def test_an_outage_does_not_use_up_the_cap(in_process_project, mock_api, first_failing_request):
    in_process_project.write_data(make_headlines(400))
    in_process_project.write_experiment(model=PRICED | {"params": {"max_tokens": 8000}})
    mock_api.reply_hook = lambda request: {"content": YES, "thinking_tokens": 300}

    def fail_for_two_seconds(request):
        started_at = (
            mock_api.request_count >= first_failing_request
            and mock_api.requests[first_failing_request - 1].received_at
        )
        return (
            make_error_response(502)
            if started_at and request.received_at < started_at + 2
            else None
        )

    mock_api.fault_hook = fail_for_two_seconds
    result = in_process_project.run_in_process(max_cost=1)
    assert result.complete and mock_api.dollars > 0.48
    assert result.manifest["spending"]["unsure"] < 0.2


def test_gateway_errors_that_are_all_billed_still_reach_the_cap(in_process_project, mock_api):
    in_process_project.write_experiment(model=PRICED)
    mock_api.fault_hook = billed_bad_gateway
    assert in_process_project.run_in_process(max_cost=0.001).manifest["spend_limit_reached"]
    assert 0 < mock_api.dollars <= 0.001


@pytest.mark.parametrize(
    ("requested_tier", "reported_tier", "multiplier"),
    [
        ("priority", None, 2),
        ("flex", "flex", 0.5),
        (None, "priority", 2),
        ("priority", "default", 1),
    ],
)
def test_service_tiers_are_priced_as_billed(
    in_process_project, mock_api, requested_tier, reported_tier, multiplier
):
    in_process_project.env |= in_process_project.get_provider_env("openai")
    mock_api.prices = {"input": 0.1, "output": 0.5, "cache_write": 0.125}  # gpt-6-luna's
    reported = {"service_tier": reported_tier} if reported_tier else {}
    mock_api.reply_hook = lambda request: {"content": NO} | reported
    params = {"max_tokens": 16} | ({"service_tier": requested_tier} if requested_tier else {})
    in_process_project.write_experiment(model={"id": "openai/gpt-6-luna", "params": params})
    in_process_project.run_experiment()
    standard_cost = (0.1 * mock_api.tokens["input"] + 0.5 * mock_api.tokens["output"]) / 1e6
    assert mock_api.dollars == pytest.approx(multiplier * standard_cost)
    assert in_process_project.read_manifest()["spending"]["dollars"] == pytest.approx(
        mock_api.dollars
    )
    assert in_process_project.read_answers()["cost"].sum() == pytest.approx(mock_api.dollars)


def test_a_cost_that_openrouter_reports_is_used(in_process_project, mock_api):
    in_process_project.env |= in_process_project.get_provider_env("openrouter")
    mock_api.reply_hook = lambda request: {"content": NO, "usage": {"cost": 0.001}}
    in_process_project.write_experiment(model=PRICED | {"id": "openrouter/some/model"})
    in_process_project.run_experiment("--max-cost", 0.0105, status=3)
    assert mock_api.billed_count == 10
    assert in_process_project.read_manifest()["spending"]["dollars"] == pytest.approx(0.01)
    assert in_process_project.read_answers()["cost"].sum() == pytest.approx(0.01)


@pytest.mark.parametrize("is_itemized", [True, False])
def test_tokens_used_before_a_price_was_set_count(in_process_project, mock_api, is_itemized):
    in_process_project.write_data(make_headlines(200))
    in_process_project.run_in_process(limit=100)
    if not is_itemized:  # as release 0.2.0 wrote it
        state = f'{{"entries": {{"worker": [1, [0, {mock_api.tokens.total()}], [0, 0], 0]}}}}'
        with (
            closing(
                sqlite3.connect(in_process_project.directory / "home/answers.sqlite")
            ) as database,
            database,
        ):
            database.execute("UPDATE budgets SET state = ? WHERE name LIKE 'spent on %'", [state])
    max_cost = 1.5 * mock_api.dollars
    in_process_project.write_experiment(model=PRICED)
    for _ in range(2):
        result = in_process_project.run_in_process(max_cost=max_cost)
        assert 0.9 * max_cost < mock_api.dollars <= max_cost
        assert result.manifest["spending"]["dollars"] == pytest.approx(mock_api.dollars)


def test_capped_local_run_is_rejected_after_redis_was_lost(project, mock_api, redis_server):
    project.write_data(make_headlines(500))
    project.write_experiment(model=PRICED | {"limits": {"concurrency": 4}})
    mock_api.latency = 0.05
    project.start_worker(redis_server.url)
    run = project.start_cli("run", "e.yaml", "--redis", redis_server.url, "--patience", "1s")
    wait_until(lambda: mock_api.billed_count > 20)
    redis_server.stop()
    assert run.wait_for_result().exit_code == 3
    assert "resume it with --redis" in project.run_experiment("--max-cost", 1, status=2).stderr


def test_the_cap_names_another_experiment_that_shares_the_name(in_process_project, mock_api):
    in_process_project.write_experiment("other.yaml", model=PRICED)
    evalfleet.run("other.yaml", progress=False)
    in_process_project.write_experiment(model=PRICED | {"id": "myhost/another-model"})
    assert (
        "other.yaml"
        in in_process_project.run_experiment(
            "--max-cost", f"{mock_api.dollars:.6f}", status=3
        ).stdout
    )


def delay_one_response(mock_api, request_number, release_condition):
    """Delay one response until `release_condition` is true. The event is set if it became true."""
    was_released = threading.Event()

    async def wait_for_release():
        for _ in range(2000):
            if release_condition():
                return was_released.set()
            await asyncio.sleep(0.01)
        return None

    mock_api.fault_hook = lambda request: (
        wait_for_release() if mock_api.request_count == request_number else None
    )
    return was_released


@pytest.mark.parametrize("has_steps", [False, True])
@pytest.mark.parametrize("options", [{"max_cost": 100}, {"stop_early": True}])
def test_one_slow_request_blocks_no_other(in_process_project, mock_api, options, has_steps):
    in_process_project.write_data(make_headlines(300))
    models = {name: MODEL | PRICED | {"id": f"myhost/{name}"} for name in "ab"}
    steps = {"steps": {"answer": {"prompt": "Input: {{ input }}"}}, "prompts": {}}
    in_process_project.write_experiment(models=models, **(steps if has_steps else {}))
    was_released = delay_one_response(mock_api, 10, lambda: mock_api.request_count == 600)
    assert in_process_project.run_in_process(**options).complete
    assert was_released.is_set()


def test_early_stopping_pauses_when_a_slow_request_cannot_change_the_outcome(
    in_process_project, mock_api
):
    in_process_project.write_data(make_headlines(2000))
    in_process_project.write_experiment(
        models={name: MODEL | {"id": f"myhost/{name}"} for name in ("good", "poor")}
    )
    mock_api.reply_hook = lambda request: (
        YES if request.item_text.startswith("bait") == (request.body["model"] == "good") else NO
    )
    mock_api.fault_hook = lambda request: asyncio.sleep(4) if mock_api.request_count == 10 else None
    assert in_process_project.run_in_process(stop_early=True).concluded
    assert mock_api.billed_count < 600
