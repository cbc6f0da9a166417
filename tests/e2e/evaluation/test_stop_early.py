"""`--stop-early`, through whole runs and by simulation."""

import random
from collections import namedtuple

import numpy as np
import pytest

import evalfleet
from tests.support.mock_api.server import NO, YES, make_error_response
from tests.support.project import MODEL, PRICE, TASK, make_headlines
from tests.support.redis_server import wait_until
from tests.support.simulations.early_stopping import simulate_early_stopping, simulate_item_scores

ACCURACIES = {"good": 0.9, "fair": 0.8, "poor": 0.6}
Standing = namedtuple("Standing", ["model", "standing", "rows", "value"])


@pytest.fixture
def early_stop_project(in_process_project, mock_api):
    def make_reply(request):
        name = request.body["model"]
        is_correct = random.Random(name + request.item_text).random() < ACCURACIES.get(name, 0.9)
        return YES if request.item_text.startswith("bait") == is_correct else NO

    mock_api.reply_hook = make_reply
    in_process_project.write_data(make_headlines(1200))
    in_process_project.models = {name: MODEL | {"id": f"myhost/{name}"} for name in ACCURACIES}
    in_process_project.write_experiment(models=in_process_project.models)
    return in_process_project


def get_standings(scores):
    rows = scores.filter(metric="accuracy").select(Standing._fields).rows()
    return [Standing(*row) for row in rows]


def test_dropped_cells_are_the_same_after_restart_and_rerun(
    early_stop_project, mock_api, redis_server
):
    early_stop_project.start_worker(redis_server.url)
    mock_api.latency = lambda: random.random() / 100
    run = early_stop_project.start_cli("run", "e.yaml", "--stop-early", "--redis", redis_server.url)
    wait_until(lambda: mock_api.billed_count > 150)
    run.kill()
    stdout = early_stop_project.run_experiment("--stop-early", "--redis", redis_server.url).stdout
    good, fair, poor = expected_standings = get_standings(early_stop_project.read_scores())
    assert [cell.standing for cell in expected_standings] == ["best", "dropped", "dropped"]
    assert poor.rows < fair.rows == good.rows < 600
    assert mock_api.billed_count < sum(cell.rows for cell in expected_standings) + 150
    assert f"stopped after {poor.rows} items" in stdout and "Stopped early" in stdout

    previous_billed_count = mock_api.billed_count
    mock_api.latency = 0
    repeated_result = early_stop_project.run_in_process(stop_early=True)
    assert (
        repeated_result.concluded
        and not repeated_result.complete
        and mock_api.billed_count == previous_billed_count
    )
    assert (
        early_stop_project.run_in_process(redis=redis_server.url).complete
        and mock_api.billed_count == 3600
    )
    assert (
        get_standings(early_stop_project.run_in_process(stop_early=True).scores)
        == get_standings(repeated_result.scores)
        == expected_standings
    )


@pytest.mark.parametrize("is_fleet", [False, True])
@pytest.mark.parametrize("has_steps", [False, True])
def test_requests_in_flight_at_the_decision_are_stored_and_counted(
    early_stop_project, mock_api, request, is_fleet, has_steps
):
    url = request.getfixturevalue("redis_server").url if is_fleet else None
    if is_fleet:
        early_stop_project.start_worker(url)

    mock_api.reply_hook = lambda api_request: (
        YES
        if api_request.item_text.startswith("bait") == (api_request.body["model"] == "good")
        else NO
    )
    # The first checkpoint, at 16 items of each cell, decides. Later requests are slow.
    mock_api.latency = lambda: 0.5 if mock_api.request_count > 32 else 0
    models = {name: early_stop_project.models[name] | {"price": PRICE} for name in ("good", "poor")}
    step_config = {"steps": {"answer": {"prompt": "Input: {{ input }}"}}, "prompts": {}}
    early_stop_project.write_experiment(models=models, **(step_config if has_steps else {}))
    result = early_stop_project.run_in_process(stop_early=True, redis=url)
    assert result.concluded and not mock_api.in_flight
    assert result.manifest["calls"]["bought"] == mock_api.billed_count == mock_api.request_count
    assert result.manifest["spending"]["dollars"] == pytest.approx(mock_api.dollars)


def test_decision_from_cached_responses_enqueues_nothing(
    early_stop_project, mock_api, redis_server
):
    decision_item_count = get_standings(
        early_stop_project.run_in_process(stop_early=True, fresh="trial").scores
    )[0].rows
    early_stop_project.run_in_process(limit=decision_item_count)
    previous_billed_count = mock_api.billed_count
    early_stop_project.start_worker(redis_server.url)
    assert (
        early_stop_project.run_in_process(stop_early=True, redis=redis_server.url).concluded
        and mock_api.billed_count == previous_billed_count
    )
    # No job was dequeued or cancelled.
    assert "cmdstat_lrem" not in redis_server.client.info("commandstats")


def test_margin_stops_equal_cells_despite_a_failed_request(early_stop_project, mock_api):
    mock_api.fault_hook = lambda request: (
        make_error_response(400, "too long, context length")
        if request.item_text == "bait 1"
        else None
    )
    early_stop_project.write_experiment(
        models={name: MODEL | {"id": f"myhost/{name}"} for name in "ab"}
    )
    result = early_stop_project.run_in_process(stop_early=True, margin=0.1)
    assert {cell.standing for cell in get_standings(result.scores)} == {
        "best",
        "tied",
    } and mock_api.billed_count < 1200


def test_cells_with_steps_stop_early(early_stop_project, mock_api):
    steps = {"first": {"prompt": "Input: {{ input }}"}, "answer": "{{ steps.first }}"}
    early_stop_project.write_experiment(models=early_stop_project.models, steps=steps, prompts={})
    result = early_stop_project.run_in_process(stop_early=True)
    assert result.concluded and mock_api.billed_count < 1500
    assert [cell.standing for cell in get_standings(result.scores)] == [
        "best",
        "dropped",
        "dropped",
    ]


def test_ranking_by_f1_is_rejected(early_stop_project, mock_api):
    early_stop_project.write_experiment(task=TASK | {"metrics": ["f1"]})
    with pytest.raises(evalfleet.InputError, match="ranked by f1"):
        early_stop_project.run_in_process(stop_early=True)


def test_false_drop_rate_of_equal_cells_is_at_most_alpha():
    sequential_tests = [
        simulate_early_stopping(simulate_item_scores([0.85] * 4, 1500, seed))[0]
        for seed in range(200)
    ]
    assert (
        np.mean([0 in sequential_test.dropped_at for sequential_test in sequential_tests]) <= 0.05
    )


def test_failed_request_never_counts_against_its_cell():
    item_scores = np.ones((2, 500))
    item_scores[1, ::2] = np.nan
    assert not simulate_early_stopping(item_scores)[0].dropped_at


def test_duplicate_items_have_the_same_weight_as_in_the_score(early_stop_project, mock_api):
    make_default_reply = mock_api.reply_hook

    def get_duplicate_reply(api_request):
        return YES if api_request.body["model"] == "fair" else NO

    mock_api.reply_hook = lambda api_request: (
        get_duplicate_reply(api_request)
        if api_request.item_text == "bait x"
        else make_default_reply(api_request)
    )
    early_stop_project.write_data(make_headlines(500) + [("bait x", "clickbait")] * 250)
    assert get_standings(early_stop_project.run_in_process(stop_early=True).scores)[1][:2] == (
        "fair",
        "best",
    )


def test_stopped_model_ends_the_run_without_a_conclusion(early_stop_project, mock_api):
    mock_api.fault_hook = lambda request: (
        make_error_response(404) if request.body["model"] == "poor" else None
    )
    assert (
        not early_stop_project.run_in_process(stop_early=True).concluded
        and mock_api.billed_count < 200
    )
