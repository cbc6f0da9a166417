"""--batch, against the mock server's batch APIs."""

import signal

import pytest
from aiohttp import web

from evalfleet_backends.http.apis.anthropic_batch import AnthropicBatchApi
from evalfleet_backends.http.apis.openai_batch import OpenAIBatchApi
from evalfleet_scheduler.dispatch import batch_runner
from tests.support.mock_api.server import make_error_response
from tests.support.mock_api.unusual_responses import (
    ANSWERED,
    INTERRUPTED,
    REFUSALS,
    aborted,
    null_content,
)
from tests.support.project import PRICE, make_headlines
from tests.support.redis_server import wait_until


@pytest.fixture(params=["openai", "anthropic"])
def provider(request, in_process_project, monkeypatch):
    in_process_project.env |= in_process_project.get_provider_env(request.param)
    for name, value in in_process_project.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(batch_runner, "LISTING_GRACE_SECONDS", 0.5)
    in_process_project.model = {"id": f"{request.param}/some-model", "price": PRICE}
    in_process_project.write_experiment(model=in_process_project.model)
    return request.param


def test_batches_cost_half_and_share_keys_with_live_calls(
    in_process_project, mock_api, provider, monkeypatch
):
    for api_class in (OpenAIBatchApi, AnthropicBatchApi):
        monkeypatch.setattr(api_class, "max_requests", 6)
    mock_api.batches.max_requests = 6
    in_process_project.run_in_process(limit=4)
    batched = in_process_project.run_in_process(batch=True)
    assert sorted(len(batch.requests) for batch in mock_api.batches.created) == [4, 6, 6]
    assert (mock_api.request_count, mock_api.billed_count) == (4, 20)
    assert batched.manifest["spending"]["dollars"] == pytest.approx(mock_api.dollars)
    assert batched.answers["cost"].sum() == pytest.approx(mock_api.dollars)
    live = in_process_project.run_in_process(fresh="live")
    assert live.answers["prediction"].equals(batched.answers["prediction"])
    assert batched.answers["cost"].sum() == pytest.approx(
        0.6 * live.answers["cost"].sum(), rel=0.03
    )


def test_failed_and_expired_requests_are_retried_by_next_run(
    in_process_project, mock_api, provider
):
    mock_api.batches.request_outcome_hook = lambda request: {
        "bait 1": "expired",
        "bait 3": (500, "oh"),
    }.get(request.item_text)
    result = in_process_project.run_in_process(batch=True)
    assert result.answers["status"][:3].to_list() == ["failed", "failed", "ok"]
    assert "expired" in result.answers["error"][0]
    mock_api.batches.request_outcome_hook = None
    assert in_process_project.run_in_process(batch=True).complete
    assert (len(mock_api.batches.created[-1].requests), mock_api.billed_count) == (2, 20)


@pytest.mark.parametrize("resume_options", [["--batch"], []])
def test_sigkill_after_submission_bills_nothing_twice(
    in_process_project, mock_api, provider, resume_options
):
    in_process_project.run_in_process(batch=True, fresh="another batch of the same size")
    mock_api.batches.processing_seconds = 1e9

    def kill_run(batch):
        run.kill()
        run.wait()

    mock_api.batches.after_create_hook = kill_run
    run = in_process_project.start_cli("run", "e.yaml", "--batch")
    assert run.wait(60) == -signal.SIGKILL
    mock_api.batches.after_create_hook = None
    mock_api.batches.processing_seconds = 1
    in_process_project.run_experiment(*resume_options)
    assert (len(mock_api.batches.created), mock_api.request_count, mock_api.billed_count) == (
        2,
        0,
        40,
    )
    assert in_process_project.read_manifest()["spending"]["dollars"] == pytest.approx(
        mock_api.dollars / 2
    )


def test_batch_is_recovered_after_lost_response_and_resent_after_lost_request(
    in_process_project, mock_api, provider
):
    mock_api.batches.after_create_hook = lambda batch: make_error_response(500)
    assert in_process_project.run_in_process(batch=True, limit=5).complete
    assert len(mock_api.batches.created) == 1
    faults = [make_error_response(500)]
    mock_api.batches.after_create_hook = None
    mock_api.batches.fault_hook = lambda method, path: (
        faults.pop() if faults and method == "POST" and path.endswith("batches") else None
    )
    result = in_process_project.run_in_process(batch=True)
    assert result.complete and (len(mock_api.batches.created), mock_api.billed_count) == (2, 20)
    assert result.manifest["spending"]["dollars"] == pytest.approx(mock_api.dollars)


def test_interrupted_run_leaves_batch_for_next_run(in_process_project, mock_api, provider):
    mock_api.batches.processing_seconds = 1e9
    run = in_process_project.start_cli("run", "e.yaml", "--batch")
    wait_until(lambda: mock_api.batches.created)
    run.send_signal(signal.SIGINT)
    assert "20 calls are in the provider's batches" in run.wait_for_result().stdout
    mock_api.batches.processing_seconds = 0
    assert in_process_project.run_in_process(batch=True).complete and mock_api.billed_count == 20


def test_batches_support_steps_and_spend_limit(in_process_project, mock_api, provider):
    steps = {"first": {"prompt": "Input: {{ input }}"}}
    in_process_project.write_experiment(
        model=in_process_project.model, steps=steps, prompts={"p": "{{ input }} {{ steps.first }}"}
    )
    assert (
        in_process_project.run_in_process(batch=True).complete
        and len(mock_api.batches.created) == 2
    )
    in_process_project.write_data(make_headlines(1000))
    in_process_project.write_experiment(model=in_process_project.model)
    mock_api.batches.processing_seconds = 0
    assert not in_process_project.run_in_process(batch=True, max_cost=0.003).complete
    assert 0.0025 < mock_api.dollars <= 0.003 and not mock_api.request_count


@pytest.mark.parametrize("provider", ["openai"], indirect=True)
def test_a_batch_over_the_queued_quota_is_split(in_process_project, mock_api, provider):
    mock_api.batches.batch_failure_hook = lambda batch: (
        len(batch.requests) > 10 and ("token_limit_exceeded", "")
    )
    assert in_process_project.run_in_process(batch=True).complete and mock_api.billed_count == 20
    mock_api.batches.batch_failure_hook = lambda batch: ("invalid_request", "no such model")
    assert (
        "no such model"
        in in_process_project.run_in_process(batch=True, fresh="x").answers["error"][0]
    )


def test_other_providers_are_refused(project):
    assert "--batch is for" in project.run_experiment("--batch", status=2).stderr


@pytest.mark.parametrize("provider", ["anthropic"], indirect=True)
def test_another_fleet_machine_collects_open_batch(
    in_process_project, mock_api, provider, redis_server
):
    mock_api.batches.processing_seconds = 1e9
    run = in_process_project.start_cli("run", "e.yaml", "--batch", "--redis", redis_server.url)
    wait_until(lambda: mock_api.batches.created)
    run.kill()
    assert (
        "resume it with --redis"
        in in_process_project.run_experiment("--max-cost", 1, status=2).stderr
    )
    mock_api.batches.processing_seconds = 0
    in_process_project.run_experiment(
        "--batch",
        "--redis",
        redis_server.url,
        EVALFLEET_HOME=str(in_process_project.directory / "other"),
    )
    assert (len(mock_api.batches.created), mock_api.billed_count) == (1, 20)


def test_unusual_replies_are_retried_or_kept_and_never_undercounted(
    in_process_project, mock_api, provider
):
    mock_api.batches.processing_seconds = 0
    faults = [null_content, *INTERRUPTED, *ANSWERED]
    retried_count = 1 + len(INTERRUPTED)
    mock_api.batches.request_fault_hook = lambda request: faults.pop()(request) if faults else None
    result = in_process_project.run_in_process(batch=True)
    assert [len(batch.requests) for batch in mock_api.batches.created] == [20, retried_count]
    assert result.answers["status"].to_list() == ["ok"] * 20
    spending = result.manifest["spending"]
    assert spending["dollars"] - spending["unsure"] < mock_api.dollars <= spending["dollars"]


def test_an_incomplete_reply_is_charged_and_fails_after_three_batches(
    in_process_project, mock_api, provider
):
    mock_api.batches.processing_seconds = 0
    mock_api.batches.request_fault_hook = aborted
    result = in_process_project.run_in_process(batch=True, limit=2)
    assert len(mock_api.batches.created) == 3
    assert all("aborted" in message for message in result.answers["error"])
    assert result.manifest["spending"]["dollars"] == pytest.approx(mock_api.dollars)


def test_filters_in_a_batch_are_refusals(in_process_project, mock_api, provider):
    faults = list(REFUSALS)
    mock_api.batches.processing_seconds = 0
    mock_api.batches.request_fault_hook = lambda request: faults.pop()(request)
    result = in_process_project.run_in_process(batch=True, limit=len(faults))
    assert result.complete and set(result.answers["status"]) == {"refused"}


@pytest.mark.parametrize(
    ("provider", "body"),
    [
        ("openai", '{"error": {"type": "invalid_request_error", "code": 404}}'),
        ("anthropic", '{"type": "error", "error": {"type": "overloaded_error"}}'),
        ("openai", "{}"),
        ("anthropic", ""),
    ],
    indirect=["provider"],
)
def test_http_200_with_an_unusable_body_is_retried_on_every_route(
    in_process_project, mock_api, provider, monkeypatch, body
):
    monkeypatch.setattr(batch_runner, "LISTING_GRACE_SECONDS", 0.05)
    failed_routes = set()

    def fail_once(method, path):
        if (method, path) in failed_routes:
            return None
        failed_routes.add((method, path))
        return web.Response(text=body)

    mock_api.batches.processing_seconds = 0
    mock_api.batches.fault_hook = fail_once
    assert in_process_project.run_in_process(batch=True, limit=3).complete
    assert len(failed_routes) >= 4  # create, list, poll and download
    assert (len(mock_api.batches.created), mock_api.billed_count) == (1, 3)


@pytest.mark.parametrize("provider", ["anthropic"], indirect=True)
def test_the_workspace_id_is_sent_with_a_batch(in_process_project, mock_api, provider, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_WORKSPACE_ID", "wrkspc_1")
    in_process_project.run_in_process(batch=True, limit=1)
    assert mock_api.batches.created[0].http_request.headers["anthropic-workspace-id"] == "wrkspc_1"
