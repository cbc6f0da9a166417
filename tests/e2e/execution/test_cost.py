"""Prices, the cap and prompt caching, checked against the mock API's bill."""

import asyncio
import json
import random

import pytest

import evalfleet
from tests.support.mock_api.server import make_error_response
from tests.support.project import MODEL, PRICE, PROMPT, make_headlines
from tests.support.redis_server import wait_until

PRICED = {"price": PRICE}
LONG_PROMPTS = {"p1": "Think of what makes a reader click.\n" * 200 + PROMPT}


def configure_hosted_model(project, monkeypatch, provider, **config):
    for name, value in project.get_provider_env(provider).items():
        monkeypatch.setenv(name, value)
    project.write_experiment(
        model=PRICED | {"id": f"{provider}/some-model"} | config.pop("model", {}), **config
    )


def test_unknown_price_gives_no_cost_and_rejects_max_cost(in_process_project):
    assert json.loads(in_process_project.run_cli("plan", "e.yaml", "--json").stdout)["cost"] is None
    assert in_process_project.run_in_process().manifest["cost"]["bought"] is None
    assert "price of small" in in_process_project.run_experiment("--max-cost", 1, status=2).stderr
    in_process_project.write_experiment(model=PRICED | {"params": {}})
    with pytest.raises(evalfleet.InputError, match="`max_tokens: 256`"):
        in_process_project.run_in_process(max_cost=1)


@pytest.mark.parametrize("model_id", ["openai/gpt-6-luna", "anthropic/claude-sonnet-4-5"])
def test_listed_prices_match_genai_prices(in_process_project, model_id):
    from genai_prices import Usage, calc_price

    from evalfleet_backends.cost import CostCalculator
    from evalfleet_scheduler.config.compiler import GridOptions, compile_experiment

    for _ in range(2):  # the second lookup is cached
        (binding,) = compile_experiment("e.yaml", GridOptions([model_id])).grid.bindings.values()
        for input_tokens in (3000, 300_000):
            usage = Usage(
                input_tokens=input_tokens,
                output_tokens=9,
                cache_read_tokens=70,
                cache_write_tokens=50,
            )
            expected = calc_price(usage, binding.target.model, provider_id=binding.target.provider)
            assert CostCalculator(binding).compute_cost(input_tokens, 9, 70, 50) == pytest.approx(
                float(expected.total_price)
            )


def test_estimate_after_a_pilot_is_within_10_percent(in_process_project, mock_api):
    rng = random.Random(1)
    in_process_project.write_data(
        [
            (f"{text} {'标题 word ' * rng.randrange(30)}", label)
            for text, label in make_headlines(300)
        ]
    )
    in_process_project.write_experiment(
        model=PRICED | {"params": {"max_tokens": 500}}, shots=[0, 5]
    )
    in_process_project.run_in_process(limit=15)
    pilot_cost = mock_api.dollars
    plan = evalfleet.plan("e.yaml")
    result = in_process_project.run_in_process()
    assert plan.cost == pytest.approx(mock_api.dollars - pilot_cost, rel=0.1)
    assert plan.most_cost > mock_api.dollars - pilot_cost and plan.spent == pytest.approx(
        pilot_cost
    )
    assert result.manifest["cost"] == pytest.approx(
        {"bought": mock_api.dollars - pilot_cost, "cached": pilot_cost}
    )
    assert result.manifest["spending"]["dollars"] == pytest.approx(mock_api.dollars)
    assert result.answers["cost"].sum() == pytest.approx(mock_api.dollars)


def test_the_cap_holds_over_resumes_and_leaves_an_even_sample(in_process_project, mock_api):
    in_process_project.write_data(make_headlines(1000))
    slow_model = MODEL | PRICED | {"id": "myhost/slow", "limits": {"concurrency": 4}}
    in_process_project.write_experiment(models={"fast": MODEL | PRICED, "slow": slow_model})
    mock_api.latency = 0.01
    output = in_process_project.run_experiment("--max-cost", 0.03, status=3).stdout
    assert 0.029 < mock_api.dollars <= 0.03 and "of $0.03" in output and "higher cap" in output
    fast_rows, slow_rows = in_process_project.read_scores().filter(metric="accuracy")["rows"]
    assert 0.7 * fast_rows < slow_rows <= fast_rows + 40
    assert (
        not in_process_project.run_in_process(max_cost=0.03).complete and mock_api.dollars <= 0.03
    )
    in_process_project.run_in_process(max_cost=0.04)
    assert 0.039 < mock_api.dollars <= 0.04
    in_process_project.run_in_process(max_cost=0.01, fresh="again")
    assert 0.048 < mock_api.dollars <= 0.05


def test_a_token_cap_needs_no_price(in_process_project, mock_api):
    assert not in_process_project.run_in_process(max_tokens=500).complete
    assert 200 < mock_api.tokens.total() <= 500


def test_an_attempt_whose_outcome_is_unknown_stays_charged(in_process_project, mock_api):
    def time_out_then_fail(request):
        if mock_api.request_count == 1:
            return asyncio.sleep(60)
        return make_error_response(503) if mock_api.request_count == 2 else None

    mock_api.fault_hook = time_out_then_fail
    in_process_project.write_experiment(model=PRICED | {"timeout": 3})
    spending = in_process_project.run_in_process(max_cost=1).manifest["spending"]
    assert 1 < spending["unsure"] / (mock_api.dollars / 20) < 6
    assert spending["dollars"] == pytest.approx(mock_api.dollars + spending["unsure"])


def test_the_cap_holds_across_workers_a_crash_and_a_change_of_store(
    project, mock_api, redis_server
):
    project.write_data(make_headlines(2000))
    project.write_experiment(model=PRICED | {"limits": {"concurrency": 30}})
    mock_api.latency = 0.1
    workers = [project.start_worker(redis_server.url, wait=False) for _ in range(3)]
    run = project.start_cli("run", "e.yaml", "--redis", redis_server.url, "--max-cost", 0.05)
    wait_until(lambda: mock_api.billed_count > 200)
    workers[0].kill()
    assert run.wait_for_result().exit_code == 3
    assert 0.035 < mock_api.dollars <= project.read_manifest()["spending"]["dollars"] + 1e-9 <= 0.05
    project.run_experiment("--max-cost", 0.05, status=3)
    assert mock_api.dollars <= 0.05


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_a_shared_prefix_is_written_once_and_priced_as_billed(
    in_process_project, mock_api, monkeypatch, provider
):
    mock_api.is_caching_enabled = True
    mock_api.latency = 0.02
    in_process_project.write_data(make_headlines(200))
    configure_hosted_model(
        in_process_project, monkeypatch, provider, prompts=LONG_PROMPTS, shots=[0, 4]
    )
    in_process_project.run_in_process(limit=20)
    pilot_cost = mock_api.dollars
    plan = evalfleet.plan("e.yaml")
    result = in_process_project.run_in_process()
    assert (
        mock_api.tokens["cached"] > 0.9 * mock_api.tokens.total()
        and mock_api.tokens["cache_write"] < 4000
    )
    assert result.manifest["spending"]["dollars"] == pytest.approx(mock_api.dollars)
    assert result.answers["cost"].sum() == pytest.approx(mock_api.dollars)
    assert plan.cost == pytest.approx(mock_api.dollars - pilot_cost, rel=0.25)
    assert {request.prompt for request in mock_api.requests} >= {
        sample.messages[0][1] for sample in plan.samples
    }


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_prompt_cache_is_not_written_without_reads(
    in_process_project, mock_api, monkeypatch, provider
):
    mock_api.is_caching_enabled = True
    in_process_project.write_data(make_headlines(100))
    configure_hosted_model(
        in_process_project, monkeypatch, provider, prompts={"p": "{{ input }}\n" + "Think. " * 1000}
    )
    in_process_project.run_in_process()
    assert not mock_api.tokens["cache_write"]
    mock_api.cache_ttl = 0
    configure_hosted_model(
        in_process_project,
        monkeypatch,
        provider,
        prompts=LONG_PROMPTS,
        model={"limits": {"concurrency": 1}},
    )
    in_process_project.run_in_process()
    assert mock_api.tokens["cache_write"] < 0.05 * mock_api.tokens.total()
