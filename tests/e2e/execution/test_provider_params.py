"""Provider-specific handling of an experiment's parameters."""

import pytest

import evalfleet
from tests.support.project import PRICE, PROMPT, make_headlines

TEMPERATURES = {"temperature": [0, 1]}
THINKING_DISABLED = {"thinking": {"type": "disabled"}}


@pytest.fixture
def write_experiment(in_process_project, monkeypatch):
    def write(model, **sections):
        provider_name = model["id"].partition("/")[0]
        for name, value in in_process_project.get_provider_env(provider_name).items():
            monkeypatch.setenv(name, value)
        in_process_project.write_experiment(
            model={"params": {}, "price": PRICE} | model, **sections
        )

    return write


@pytest.mark.parametrize(
    ("model_id", "vary"),
    [
        ("gemini/gemini-3.5-flash", TEMPERATURES),
        ("gemini/models/gemini-4-pro", {"top_p": [0.5, 1]}),
        ("gemini/gemini-flash-latest", {"top_k": [1, 5]}),
        ("openrouter/google/gemini-3.10-flash", TEMPERATURES),
        ("deepseek/deepseek-flash", {"presence_penalty": [0, 1]}),
        ("deepseek/deepseek-flash", TEMPERATURES | {"reasoning_effort": ["none", "high"]}),
        ("ollama/llama", {"repetition_penalty": [1, 2]}),
    ],
)
def test_varying_an_ignored_parameter_is_refused(
    in_process_project, mock_api, write_experiment, model_id, vary
):
    write_experiment({"id": model_id, "vary": vary})
    with pytest.raises(evalfleet.InputError, match=f"ignores `{next(iter(vary))}`"):
        in_process_project.run_in_process()
    assert mock_api.request_count == 0


@pytest.mark.parametrize(
    "model",
    [
        {"id": "gemini/gemini-3.1-pro", "vary": TEMPERATURES},
        {"id": "gemini/gemini-3.5-flash", "vary": {"temperature": [0], "max_tokens": [8, 9]}},
        {"id": "deepseek/deepseek-flash", "vary": TEMPERATURES, "params": THINKING_DISABLED},
        {"id": "ollama/llama", "vary": {"top_k": [1, 5]}},
    ],
)
def test_varying_an_effective_parameter_runs(in_process_project, mock_api, write_experiment, model):
    write_experiment(model)
    assert (
        in_process_project.run_in_process(limit=1).complete and len(mock_api.billed_requests) == 2
    )


@pytest.mark.parametrize(
    "model",
    [
        {"id": "azure/deployment"},
        {"id": "azure/gpt-6-luna", "price": None},
        {"id": "openai/gpt-6-luna", "price": {"input": 1, "output": 4}},
    ],
)
def test_a_shared_prefix_is_marked_where_cache_writes_are_billed(
    in_process_project, mock_api, write_experiment, model
):
    mock_api.is_caching_enabled = True
    in_process_project.write_data(make_headlines(30))
    prompt = "Follow the editorial guidelines. " * 200 + PROMPT
    write_experiment(model | {"limits": {"concurrency": 1}}, prompts={"long": prompt})
    assert in_process_project.run_in_process().complete
    assert mock_api.tokens["cached"] > 0.8 * mock_api.tokens.total()


def test_claudes_schema_is_adapted_or_refused_before_any_call(
    in_process_project, mock_api, write_experiment
):
    schema = {"type": "object", "properties": {"count": {"type": "integer", "minimum": 1}}}
    in_process_project.write_data([("one", '{"count": 1}'), ("two", '{"count": 2}')])
    mock_api.reply_hook = lambda request: '{"count": 1}'
    model, dataset = {"id": "anthropic/claude"}, {"train": None}
    write_experiment(model, dataset=dataset, task={"type": "json", "schema": schema})
    assert in_process_project.run_in_process().complete
    sent_schema = mock_api.requests[0].body["output_config"]["format"]["schema"]
    assert sent_schema["additionalProperties"] is False
    assert "minimum" not in sent_schema["properties"]["count"]

    write_experiment(model, dataset=dataset, task={"type": "json", "schema": {"type": "object"}})
    with pytest.raises(evalfleet.InputError, match="structured: false"):
        in_process_project.run_in_process()
    assert mock_api.request_count == 2


@pytest.mark.parametrize("options", [{}, {"only": {"model": "cold"}}])
@pytest.mark.parametrize("other_params", [{"temperature": 1}, {"top_p": 0.5}])
def test_models_that_differ_only_in_ignored_params_are_refused(
    in_process_project, mock_api, write_experiment, other_params, options
):
    model = {"id": "gemini/gemini-3.5-flash", "price": PRICE}
    models = {
        "cold": model | {"params": {"temperature": 0}},
        "warm": model | {"params": other_params},
    }
    write_experiment(model, models=models)
    with pytest.raises(evalfleet.InputError, match=r"'cold' and 'warm' .* ignores `temperature`"):
        in_process_project.run_in_process(**options)
    assert mock_api.request_count == 0


def test_models_that_also_differ_in_an_effective_param_run(in_process_project, write_experiment):
    model = {"id": "deepseek/deepseek-flash", "price": PRICE}
    models = {
        "thinking": model | {"params": {"temperature": 1}},
        "direct": model | {"params": {"temperature": 0} | THINKING_DISABLED},
    }
    write_experiment(model, models=models)
    assert in_process_project.run_in_process(limit=1).complete
