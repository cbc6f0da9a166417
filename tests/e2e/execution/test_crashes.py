"""After a crash, scores equal a reference run's, and only in-flight requests are billed twice."""

import signal
import time

import pytest

from evalfleet_schemas.heartbeat import LEASE_SECONDS
from tests.support.project import make_headlines
from tests.support.redis_server import wait_until

REQUEST_COUNT = 400
CONCURRENCY = 8


@pytest.fixture(autouse=True)
def reference_run(project, mock_api):
    project.write_data(make_headlines(REQUEST_COUNT))
    project.write_experiment(model={"limits": {"concurrency": CONCURRENCY}})
    project.run_experiment("--out", "reference", EVALFLEET_HOME="reference-home")
    mock_api.billed_requests.clear()
    mock_api.latency = 0.05


def assert_run_recovers(project, mock_api, run, crash_count):
    result = run.wait_for_result()
    assert result.exit_code == 0, result.stdout
    assert project.read_answers().equals(project.read_answers("reference"))
    assert project.read_scores().equals(project.read_scores("reference"))
    assert REQUEST_COUNT <= mock_api.billed_count <= REQUEST_COUNT + crash_count * CONCURRENCY


def start_fleet_run(project, mock_api, redis_server, worker_count=2):
    workers = [project.start_worker(redis_server.url) for _ in range(worker_count)]
    run = project.start_cli("run", "e.yaml", "--redis", redis_server.url)
    wait_until(lambda: mock_api.billed_count > 100)
    return run, *workers


def test_local_run_resumes_after_being_killed_twice(project, mock_api):
    for billed_count in (150, 250):
        run = project.start_cli("run", "e.yaml")
        wait_until(lambda billed_count=billed_count: mock_api.billed_count > billed_count)
        run.kill()
    assert_run_recovers(project, mock_api, project.start_cli("run", "e.yaml"), crash_count=2)


def test_killed_workers_requests_are_requeued(project, mock_api, redis_server):
    run, worker, _ = start_fleet_run(project, mock_api, redis_server)
    worker.kill()
    assert_run_recovers(project, mock_api, run, crash_count=1)
    # Only a chunk that was killed between its last response and its removal may stay listed.
    assert sum(map(redis_server.client.zcard, redis_server.client.keys("rq:wip:*"))) <= 1


def test_workers_drop_the_chunks_of_a_killed_scheduler(project, mock_api, redis_server):
    run, *_ = start_fleet_run(project, mock_api, redis_server)
    mock_api.latency = 2
    run.kill()
    time.sleep(LEASE_SECONDS + 3)
    billed_count = mock_api.billed_count
    time.sleep(2)
    assert mock_api.billed_count == billed_count
    mock_api.latency = 0.01
    assert_run_recovers(
        project,
        mock_api,
        project.start_cli("run", "e.yaml", "--redis", redis_server.url),
        crash_count=0,
    )


def test_run_resumes_after_all_processes_are_killed(project, mock_api, redis_server):
    for process in start_fleet_run(project, mock_api, redis_server):
        process.kill()
    redis_server.stop()
    redis_server.start()
    project.start_worker(redis_server.url)
    assert_run_recovers(
        project,
        mock_api,
        project.start_cli("run", "e.yaml", "--redis", redis_server.url),
        crash_count=1,
    )


def test_worker_suspended_past_its_lease_overwrites_no_response(project, mock_api, redis_server):
    run, frozen_worker, other_worker = start_fleet_run(project, mock_api, redis_server)
    frozen_worker.send_signal(signal.SIGSTOP)
    mock_api.latency = 0.25
    time.sleep(LEASE_SECONDS + 2)
    stored_responses = redis_server.client.hgetall("evalfleet:answers")
    frozen_worker.send_signal(signal.SIGCONT)
    mock_api.latency = 0.01
    assert_run_recovers(project, mock_api, run, crash_count=1)
    assert stored_responses.items() <= redis_server.client.hgetall("evalfleet:answers").items()
    assert frozen_worker.poll() is None and other_worker.poll() is None


@pytest.mark.parametrize("downtime_seconds", [0, LEASE_SECONDS + 3])
def test_run_survives_a_redis_restart(project, mock_api, redis_server, downtime_seconds):
    run, *_ = start_fleet_run(project, mock_api, redis_server)
    redis_server.stop()
    time.sleep(downtime_seconds)
    redis_server.start()
    assert_run_recovers(project, mock_api, run, crash_count=1)


def test_run_survives_an_unresponsive_redis(project, mock_api, redis_server):
    run, *_ = start_fleet_run(project, mock_api, redis_server)
    redis_server.process.send_signal(signal.SIGSTOP)
    time.sleep(LEASE_SECONDS + 3)
    redis_server.process.send_signal(signal.SIGCONT)
    assert_run_recovers(project, mock_api, run, crash_count=0)


def test_run_survives_a_redis_flush(project, mock_api, redis_server):
    run, *_ = start_fleet_run(project, mock_api, redis_server)
    redis_server.client.flushall()
    # the requests in flight, and the responses stored but not yet collected
    assert_run_recovers(project, mock_api, run, crash_count=2)


def test_run_survives_redis_running_out_of_memory(project, mock_api, redis_server):
    run, *_ = start_fleet_run(project, mock_api, redis_server)
    redis_server.client.config_set("maxmemory", 1)
    wait_until(lambda: "out of memory" in run.stderr_text)
    redis_server.client.config_set("maxmemory", 0)
    assert_run_recovers(project, mock_api, run, crash_count=0)


def test_permanent_redis_outage_leaves_a_partial_result(project, mock_api, redis_server):
    project.start_worker(redis_server.url)
    run = project.start_cli("run", "e.yaml", "--redis", redis_server.url, "--patience", "2s")
    wait_until(lambda: mock_api.billed_count > 100)
    redis_server.stop()
    result = run.wait_for_result()
    assert result.exit_code == 3 and "Redis at" in result.stdout
    assert project.read_answers().filter(status="ok").height > 50


def test_full_disk_stops_the_run_without_corruption(project, mock_api):
    file_size_limit = ("prlimit", "--fsize=400000")
    assert "Free some space" in project.run_experiment(prefix=file_size_limit, status=3).stderr
    assert 0 < mock_api.billed_count < REQUEST_COUNT
    assert_run_recovers(project, mock_api, project.start_cli("run", "e.yaml"), crash_count=1)


def test_poison_request_is_isolated_and_fails(project, mock_api, redis_server):
    workers = [project.start_worker(redis_server.url)]
    mock_api.fault_hook = lambda request: (
        workers[-1].kill() if request.item_text == "bait 7" else None
    )
    run = project.start_cli("run", "e.yaml", "--redis", redis_server.url)
    while run.poll() is None:
        if workers[-1].poll() is not None:
            workers.append(project.start_worker(redis_server.url, wait=False))
        time.sleep(0.05)
    assert "workers died while making this call" in run.wait_for_result().stdout
    assert project.read_answers().filter(status="failed")["input"].to_list() == ["bait 7"]
    assert project.read_answers().filter(status="ok").height == REQUEST_COUNT - 1
