"""One cell never mixes the responses of two models."""

import pytest

from tests.support.project import MODEL, make_headlines


@pytest.fixture
def piloted_project(in_process_project, mock_api):
    in_process_project.write_data(make_headlines(300))
    mock_api.reported_model = "weights-1"
    mock_api.models = [{"id": "first.gguf", "owned_by": "llamacpp"}]
    in_process_project.run_in_process(limit=20)
    return in_process_project


@pytest.mark.parametrize("uses_redis", [False, True])
def test_a_model_is_stopped_at_its_first_differing_reply(
    piloted_project, mock_api, request, uses_redis
):
    options = ["--redis", request.getfixturevalue("redis_server").url] if uses_redis else []
    if uses_redis:
        piloted_project.start_worker(options[1])
    mock_api.reported_model = "weights-2"
    mock_api.latency = 0.05
    output = piloted_project.run_experiment(*options, status=3).stdout
    assert "'weights-1'" in output and "'weights-2'" in output and "--fresh" in output
    assert set(piloted_project.read_answers()["reported_model"].drop_nulls()) == {"weights-1"}
    assert mock_api.billed_count < 60

    mock_api.latency = 0
    piloted_project.run_experiment("--fresh", "second", *options)
    mock_api.reported_model = "weights-1"
    piloted_project.run_experiment(*options)


@pytest.mark.parametrize("options", [[], ["--limit", 20]])
def test_self_hosted_model_change_is_detected_before_any_request(
    piloted_project, mock_api, options
):
    mock_api.models = [{"id": "second.gguf", "owned_by": "llamacpp"}]
    output = piloted_project.run_experiment(*options, status=3).stdout
    assert "'first.gguf'" in output and "'second.gguf'" in output
    assert mock_api.request_count == 20


def test_cached_run_needs_no_reachable_server(piloted_project, mock_api):
    mock_api.close()
    assert piloted_project.run_in_process(limit=20).complete


@pytest.mark.parametrize("has_steps", [False, True])
def test_mixing_is_opt_in_and_stored_mixtures_are_not_scored(
    in_process_project, mock_api, has_steps
):
    steps = {"steps": {"answer": "{{ steps.reply }}"}} if has_steps else {}
    in_process_project.write_experiment(model={"mixed_models": True}, **steps)
    mock_api.reported_model = "weights-1"
    in_process_project.run_in_process(limit=15)
    mock_api.reported_model = "weights-2"
    assert in_process_project.run_in_process().complete

    in_process_project.write_experiment(**steps)
    result = in_process_project.run_in_process()
    assert not result.concluded
    scored_answers = result.answers.filter(status="ok")
    assert scored_answers["reported_model"].to_list() == ["weights-1"] * 15


def test_two_names_for_one_llama_cpp_model_are_rejected(in_process_project, mock_api):
    in_process_project.env |= in_process_project.get_provider_env("llamacpp")
    in_process_project.write_experiment(
        models={name: MODEL | {"id": f"llamacpp/{name}"} for name in "ab"}
    )
    mock_api.models = [{"id": "a.gguf"}]
    assert "--only model=NAME" in in_process_project.run_experiment(status=2).stderr
    in_process_project.run_experiment("--only", "model=a")
    mock_api.models = [{"id": "b.gguf"}]
    in_process_project.run_experiment("--only", "model=b")
    in_process_project.run_experiment()
    assert mock_api.request_count == 40
