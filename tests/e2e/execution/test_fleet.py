"""Runs through Redis, with worker processes."""

import json
import signal
import subprocess
import sys

import pytest

from tests.support.mock_api.server import MockApiServer
from tests.support.project import MODEL, make_headlines
from tests.support.redis_server import wait_until


def get_status(project, redis_server):
    return json.loads(project.run_cli("status", "--json", "--redis", redis_server.url).stdout)


def test_three_workers_match_a_local_run_without_duplicate_requests(
    project, mock_api, redis_server
):
    project.write_data(make_headlines(100))
    project.write_experiment(shots=[0, 4], seeds=[1, 2], model={"limits": {"concurrency": 12}})
    project.run_experiment("--out", "local", EVALFLEET_HOME="home2")
    mock_api.billed_requests.clear()
    mock_api.latency = 0.1
    mock_api.peak_in_flight = 0
    for worker_index in range(3):
        project.start_worker(redis_server.url, MYHOST_API_KEY=f"key{worker_index}")

    project.run_experiment("--redis", redis_server.url, MYHOST_API_KEY=None)
    assert project.read_scores().equals(project.read_scores("local"))
    assert project.read_answers().equals(project.read_answers("local"))
    assert len({request.headers["Authorization"] for request in mock_api.requests[300:]}) == 3
    assert mock_api.peak_in_flight <= 12

    project.run_experiment(EVALFLEET_REDIS_URL=redis_server.url, EVALFLEET_HOME="colleague")
    wait_until(
        lambda: (
            not redis_server.client.keys("rq:job:*")
            and not redis_server.client.hlen("evalfleet:claims")
        )
    )
    redis_server.stop()
    project.run_experiment()  # the collected responses are in the local cache
    assert mock_api.billed_count == 300


def test_workers_join_and_leave_in_mid_run(project, mock_api, redis_server):
    project.write_data(make_headlines(300))
    project.write_experiment(model={"limits": {"concurrency": 4}})
    mock_api.latency = 0.1
    run = project.start_cli("run", "e.yaml", "--redis", redis_server.url)
    wait_until(lambda: "no worker is alive" in run.stderr_text)
    first_worker = project.start_worker(redis_server.url)
    wait_until(lambda: mock_api.billed_count > 20)
    first_worker.send_signal(signal.SIGTERM)
    assert first_worker.wait_for_result().exit_code == 0
    mock_api.latency = 0.01
    project.start_worker(redis_server.url)
    assert run.wait_for_result().exit_code == 0
    assert mock_api.billed_count == 300


def test_status_and_rq_info_show_the_fleet_and_ctrl_c_stops_it(project, mock_api, redis_server):
    project.write_data(make_headlines(2000))
    project.write_experiment(model={"limits": {"rpm": 1200}})
    project.start_worker(redis_server.url)
    run = project.start_cli("run", "e.yaml", "--redis", redis_server.url)
    wait_until(lambda: mock_api.billed_count > 70)

    fleet_status = get_status(project, redis_server)
    assert [(r["name"], r["total"]) for r in fleet_status["runs"]] == [("study", 2000)]
    assert [w["model"] for w in fleet_status["workers"]] == [MODEL["id"]]
    assert fleet_status["queues"][0]["waiting_chunks"] > 0
    assert (
        fleet_status["budgets"][0]["limit"] == 1200
        and 0.3 < fleet_status["budgets"][0]["used"] < 1.1
    )
    assert "study" in project.run_cli("status", "--redis", redis_server.url).stdout
    rq_info = subprocess.check_output(
        [sys.executable, "-m", "rq.cli", "info", "-u", redis_server.url], text=True
    )
    assert "some-model" in rq_info and "1 workers" in rq_info

    run.send_signal(signal.SIGINT)
    assert run.wait_for_result().exit_code == 3
    assert project.read_answers().filter(status="ok").height == mock_api.billed_count
    assert get_status(project, redis_server)["runs"] == []


def test_status_shows_a_local_run(project, mock_api):
    assert "No runs." in project.run_cli("status").stdout
    mock_api.latency = 60
    project.start_cli("run", "e.yaml")
    wait_until(lambda: mock_api.in_flight)
    assert "study" in project.run_cli("status").stdout


def test_run_reports_that_no_worker_serves_its_model(project, mock_api, redis_server):
    project.start_worker(redis_server.url, MYHOST_BASE_URL=None)
    output = project.run_experiment(
        "--redis", redis_server.url, "--patience", "2s", status=3
    ).stdout
    assert "no worker serves this model" in output and "MYHOST_BASE_URL" in output


def test_each_worker_serves_only_its_models(project, mock_api, redis_server):
    project.write_experiment(models={name: MODEL | {"id": f"myhost/{name}"} for name in "ab"})
    for name in "ab":
        project.start_worker(
            redis_server.url, "--only", f"myhost/{name}", MYHOST_API_KEY=f"for-{name}"
        )
    project.run_experiment("--redis", redis_server.url)
    models_and_keys = {
        (request.body["model"], request.headers["Authorization"]) for request in mock_api.requests
    }
    assert models_and_keys == {("a", "Bearer for-a"), ("b", "Bearer for-b")}


def test_invalid_api_key_stops_only_its_worker(project, mock_api, redis_server):
    project.write_data(make_headlines(100))
    mock_api.api_key = "the-good-key"
    mock_api.latency = 0.05
    bad_key_worker = project.start_worker(redis_server.url)
    assert (
        "API key rejected" in project.run_experiment("--redis", redis_server.url, status=3).stdout
    )
    project.start_worker(redis_server.url, MYHOST_API_KEY=mock_api.api_key)
    project.run_experiment("--redis", redis_server.url)
    assert (
        mock_api.billed_count == 100
        and bad_key_worker.poll() is None
        and "stopped serving" in bad_key_worker.stderr_text
    )


@pytest.fixture
def second_mock_api():
    mock_api = MockApiServer()
    yield mock_api
    mock_api.close()


def test_two_servers_with_one_endpoint_id_share_the_work(
    project, mock_api, second_mock_api, redis_server
):
    project.write_data(make_headlines(400))
    project.write_experiment(model={"limits": {"concurrency": 8}})
    for server in (mock_api, second_mock_api):
        server.latency = 0.05
        project.start_worker(
            redis_server.url, MYHOST_BASE_URL=server.url, MYHOST_ENDPOINT_ID="gpus"
        )
    project.run_experiment(
        "--redis", redis_server.url, MYHOST_BASE_URL=None, MYHOST_ENDPOINT_ID="gpus"
    )
    assert mock_api.billed_count + second_mock_api.billed_count == 400
    assert min(mock_api.billed_count, second_mock_api.billed_count) > 100


def test_worker_releases_its_chunks_during_an_outage(
    project, mock_api, second_mock_api, redis_server
):
    project.write_data(make_headlines(100))
    second_mock_api.close()
    mock_api.latency = 0.2
    for server in (mock_api, second_mock_api):
        project.start_worker(
            redis_server.url, MYHOST_BASE_URL=server.url, MYHOST_ENDPOINT_ID="gpus"
        )
    project.run_experiment("--redis", redis_server.url, MYHOST_ENDPOINT_ID="gpus")
    assert mock_api.billed_count == 100


@pytest.mark.parametrize("uses_redis", [False, True])
def test_two_runs_share_the_rate_limit_and_send_common_requests_once(
    project, mock_api, redis_server, uses_redis
):
    options = ["--redis", redis_server.url] if uses_redis else []
    for name, start in (("a", 0), ("b", 200)):
        project.write_data(make_headlines(300, start), f"{name}.csv")
        project.write_experiment(
            f"{name}.yaml", {"limits": {"rpm": 3000}}, {"test": f"{name}.csv"}, name=name
        )
    runs = [project.start_cli("run", f"{name}.yaml", *options) for name in "ab"]
    if uses_redis:
        project.start_worker(redis_server.url)
    assert [run.wait_for_result().exit_code for run in runs] == [0, 0]
    assert mock_api.billed_count == 500
    assert mock_api.requests[-1].received_at - mock_api.requests[0].received_at > 499 / 50 - 0.5
    item_numbers = [int(request.item_text.split()[1]) for request in mock_api.requests[100:300]]
    assert min(sum(n < 200 for n in item_numbers), sum(n >= 300 for n in item_numbers)) > 40


def test_max_rps_paces_one_worker(project, mock_api, redis_server):
    project.start_worker(redis_server.url, "--max-rps", 10)
    project.run_experiment("--redis", redis_server.url)
    assert mock_api.requests[-1].received_at - mock_api.requests[0].received_at > 1.7


def test_worker_and_run_of_different_versions_reject_each_other(project, mock_api, redis_server):
    for class_name in ("RunStatus", "WorkerStatus"):
        redis_server.client.set(
            f"evalfleet:alive:{class_name}", json.dumps({"id": class_name, "protocol": 99})
        )
        redis_server.client.sadd(f"evalfleet:{class_name}", class_name)
    output = project.run_experiment("--redis", redis_server.url, "--patience", "1", status=3).stdout
    assert "no worker has this version" in output
    worker = project.start_worker(redis_server.url)
    wait_until(lambda: "another evalfleet version" in worker.stderr_text)
    redis_server.client.set("evalfleet:format", 99)
    assert "format 99" in project.run_cli("worker", "--redis", redis_server.url, status=2).stderr
