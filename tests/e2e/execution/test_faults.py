"""Retries, outages and rate limits, against a provider that returns errors."""

import asyncio
import random

import pytest
from aiohttp import web

from tests.support.mock_api.rate_limit import MockRateLimit
from tests.support.mock_api.server import NO, MockApiServer, make_error_response
from tests.support.project import API_KEY, MODEL, make_headlines
from tests.support.redis_server import wait_until


async def hang_forever(request):
    await asyncio.sleep(600)


async def send_slow_body(request):
    response = web.StreamResponse()
    await response.prepare(request.http_request)
    while True:
        await response.write(b"\n")
        await asyncio.sleep(0.1)


def drop_connection(request):
    request.http_request.transport.close()
    return web.Response()


def test_mixed_errors_on_20_percent_of_requests_change_no_score(project, mock_api):
    project.write_data(make_headlines(600))
    project.write_experiment(model={"timeout": 4})
    project.run_experiment("--out", "reference", EVALFLEET_HOME="reference-home")
    rng = random.Random(1)
    faults = [
        *(
            lambda request, status=status: make_error_response(status)
            for status in (408, 429, 500, 502, 503, 529)
        ),
        lambda request: make_error_response(429, headers={"retry-after": "1"}),
        lambda request: make_error_response(200, code=502),
        lambda request: web.Response(text="<html>Bad gateway"),
        lambda request: web.Response(text='{"choices": [{"mess'),
        lambda request: web.json_response({"choices": []}),
        drop_connection,
        hang_forever,
    ]
    mock_api.fault_hook = lambda request: (
        rng.choice(faults)(request) if rng.random() < 0.2 else None
    )
    project.run_experiment()
    assert project.read_answers().equals(project.read_answers("reference"))
    assert mock_api.billed_count == 1200


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        (lambda request: make_error_response(500), "HTTP 500"),
        (hang_forever, "request timed out"),
        (send_slow_body, "request timed out"),
    ],
)
def test_permanently_failing_request_does_not_affect_others(
    project, mock_api, fault, expected_message
):
    project.write_experiment(model={"timeout": 2})
    mock_api.fault_hook = lambda request: fault(request) if request.item_text == "bait 7" else None
    assert expected_message in project.run_experiment(status=3).stdout
    assert project.read_answers()["status"].value_counts(sort=True).rows() == [
        ("ok", 19),
        ("failed", 1),
    ]


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        (lambda request: make_error_response(503), "HTTP 503"),
        (
            lambda request: make_error_response(429, "Quota exceeded: requests per day"),
            "daily quota",
        ),
    ],
)
def test_outage_is_reported_and_stops_the_run_at_the_timeout(
    project, mock_api, fault, expected_message
):
    mock_api.fault_hook = fault
    result = project.run_experiment("--patience", "3s", status=3)
    assert expected_message in result.stderr and expected_message in result.stdout
    assert set(project.read_answers()["status"]) == {"pending"}
    assert mock_api.request_count < 80


def test_run_waits_for_a_server_restart(project, mock_api):
    mock_api.close()
    run = project.start_cli("run", "e.yaml")
    wait_until(lambda: "cannot connect" in run.stderr_text)
    restarted_api = MockApiServer(mock_api.port)
    assert run.wait_for_result().exit_code == 0
    restarted_api.close()


@pytest.mark.parametrize(
    ("make_response", "expected_message"),
    [
        (lambda: make_error_response(401, "bad key"), "API key rejected"),
        (lambda: make_error_response(404, code="model_not_found"), "model or URL not found"),
        (lambda: make_error_response(429, type="insufficient_quota"), "out of credit"),
    ],
)
def test_fatal_error_stops_only_its_model_and_the_run_resumes(
    project, mock_api, make_response, expected_message
):
    project.write_data(make_headlines(200))
    project.write_experiment(models={name: MODEL | {"id": f"myhost/{name}"} for name in "ab"})
    model_a_requests = []

    def fail_model_a_after_50_requests(request):
        if request.body["model"] != "a":
            return None
        model_a_requests.append(request)
        return make_response() if len(model_a_requests) > 50 else None

    mock_api.fault_hook = fail_model_a_after_50_requests
    assert expected_message in project.run_experiment(status=3).stdout
    assert dict(project.read_scores().select("model", "complete").unique().rows()) == {
        "a": False,
        "b": True,
    }
    mock_api.fault_hook = None
    project.run_experiment()
    assert mock_api.billed_count == 400


def test_model_that_rejects_every_request_is_stopped(project, mock_api):
    project.write_data(make_headlines(2000))
    mock_api.fault_hook = lambda request: make_error_response(400, "temperature must be odd")
    assert (
        "Stopped small: rejected: HTTP 400: temperature must be odd"
        in project.run_experiment(status=3).stdout
    )
    assert mock_api.request_count < 200


def test_max_tokens_is_renamed_when_the_provider_requires_it(project, mock_api):
    message = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    mock_api.fault_hook = lambda request: (
        make_error_response(400, message) if "max_tokens" in request.body else None
    )
    mock_api.reply_hook = lambda request: {
        "content": f"<think>yes?</think>{NO}",
        "reasoning_content": "hm",
    }
    project.run_experiment()
    assert set(project.read_answers()["prediction"]) == {"news"}


def test_rpm_limit_enforced_per_second_causes_no_initial_throttle(project, mock_api):
    project.write_data(make_headlines(40))
    project.write_experiment(model={"limits": {"rpm": 600}, "timeout": 1})
    mock_api.limits = {"requests": MockRateLimit(600)}
    project.run_experiment("--patience", "1s")  # a rate-limit wait is no outage or timeout
    assert not mock_api.throttle_times


@pytest.mark.parametrize("sends_headers", [True, False])
def test_limits_are_learned(project, mock_api, sends_headers):
    project.write_data(make_headlines(300))
    mock_api.limits = {"requests": MockRateLimit(3000)}
    mock_api.sends_limit_headers = sends_headers
    project.run_experiment()
    assert mock_api.billed_count == 300
    # without a learned rate, about 500 requests are throttled
    assert len(mock_api.throttle_times) <= (3 if sends_headers else 300)


def test_request_above_the_tpm_limit_fails_without_being_sent(project, mock_api):
    project.write_data([*make_headlines(10), ("news " + "long " * 100_000, "news")])
    project.write_experiment(model={"limits": {"tpm": 60_000}})
    assert "request exceeds the per-minute token limit" in project.run_experiment(status=3).stdout
    assert mock_api.request_count == mock_api.billed_count == 10


def test_concurrency_adapts_to_the_servers_capacity(project, mock_api):
    project.write_data(make_headlines(400))
    mock_api.latency = 0.04
    mock_api.slots = asyncio.Semaphore(2)
    project.run_experiment()
    assert mock_api.peak_in_flight <= 40
    mock_api.latency = 0.4
    mock_api.slots = None
    project.run_experiment("--fresh", "large")
    assert mock_api.peak_in_flight > 60


@pytest.mark.parametrize("status", [401, 400, 500])
def test_an_echoed_key_is_in_no_log_file_or_redis_value(project, mock_api, redis_server, status):
    mock_api.fault_hook = lambda request: make_error_response(
        status, f"Bad: {request.headers['Authorization']}"
    )
    project.start_worker(redis_server.url)
    assert (
        "Bad: Bearer ***"
        in project.run_experiment("--redis", redis_server.url, "--patience", "2", status=3).stdout
    )
    for path in project.directory.parent.rglob("*"):
        assert not path.is_file() or API_KEY.encode() not in path.read_bytes(), path


def test_throughput_recovers_after_an_outage(project, mock_api):
    project.write_data(make_headlines(1500))
    project.write_experiment(model={"limits": {"concurrency": 256}})
    mock_api.latency = 0.1
    mock_api.fault_hook = lambda request: (
        make_error_response(503)
        if mock_api.request_count > 400
        and request.received_at < mock_api.requests[400].received_at + 3
        else None
    )
    # at the rate of probes, this would take minutes
    assert project.start_cli("run", "e.yaml").wait_for_result(60).exit_code == 0


def test_rate_recovers_after_transient_throttles_at_the_start(project, mock_api):
    project.write_data(make_headlines(1000))
    mock_api.fault_hook = lambda request: (
        make_error_response(429, headers={"retry-after": "3"})
        if 5 < mock_api.request_count < 10
        else None
    )
    assert project.start_cli("run", "e.yaml").wait_for_result(40).exit_code == 0


def test_rejected_parameter_stops_only_the_cells_that_send_it(project, mock_api):
    project.write_experiment(model={"vary": {"effort": ["max", "low"]}})
    mock_api.latency = 0.2
    mock_api.fault_hook = lambda request: (
        make_error_response(400, "Unsupported value for effort")
        if request.body["effort"] == "max"
        else None
    )
    assert "Stopped small effort=max" in project.run_experiment(status=3).stdout
    assert mock_api.billed_count == 20


def test_group_limit_applies_after_the_model_that_sets_it_is_done(project, mock_api):
    project.run_experiment()
    models = {"small": MODEL | {"limits": {"rpm": 600, "group": "g"}}}
    project.write_experiment(
        models=models | {"other": {"id": "myhost/other", "limits": {"group": "g"}}}
    )
    project.run_experiment()
    assert mock_api.requests[-1].received_at - mock_api.requests[20].received_at > 1.7


def test_fast_rejections_among_slow_responses_do_not_stop_the_model(project, mock_api):
    project.write_data(make_headlines(200))
    project.write_experiment(model={"limits": {"rpm": 6000}})
    mock_api.latency = 3
    mock_api.fault_hook = lambda request: (
        make_error_response(400) if request.item_text[-1] in "05" else None
    )
    project.run_experiment(status=3)
    assert mock_api.billed_count == 160


def test_daily_quota_is_detected_while_earlier_requests_succeed(project, mock_api):
    mock_api.latency = 1
    mock_api.fault_hook = lambda request: (
        make_error_response(429, "per day", {"retry-after": "3000"})
        if mock_api.request_count > 4
        else None
    )
    assert (
        "daily quota"
        in project.start_cli("run", "e.yaml", "--patience", "2").wait_for_result(40).stdout
    )


def test_key_echoed_with_json_escapes_is_redacted(project, mock_api):
    mock_api.fault_hook = lambda request: web.Response(
        status=401, text='{"error": "Bad AbCd1234\\/Ef\\u002b"}'
    )
    assert "Bad ***" in project.run_experiment(status=3, MYHOST_API_KEY="AbCd1234/Ef+").stdout
