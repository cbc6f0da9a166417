"""`method: likelihood`, through whole runs against the mock API's /completions."""

import json
from pathlib import Path

import polars as pl
import pytest

import evalfleet
from evalfleet_schemas.errors import InputError
from tests.backends.huggingface.test_checkpoints import create_llama, save_checkpoint
from tests.backends.huggingface.test_likelihood import compute_log_likelihood
from tests.support.mock_api.server import make_error_response
from tests.support.project import PRICE

EXAMPLE = Path(__file__).parents[3] / "examples/likelihood/experiment.yaml"
TASK = {"type": "choice", "method": "likelihood"}
DATASET = {"input": "question", "options": ["a", "b", "c"], "gold": "gold"}
HEADER = ("question", "a", "b", "c", "gold")
PROMPT = "Q: {{ input }}\nA:"
LOGPROBS = {" red": -3, " deep": -2, " blue": -2, " grey": -8}
JUDGE = {"rubric": "Is {{ steps.answer }} right?", "model": "myhost/judge"}


def write_experiment(project, rows=(), task=None, dataset=None, **keys):
    rows = rows or [("sea", "red", "deep blue", "grey", "B"), ("rose", "grey", "red", "", "B")]
    project.write_data(rows, header=HEADER)
    project.write_data([("ash", "blue", "grey", "red", "B")], "train.csv", HEADER)
    keys = {"prompts": {"p1": PROMPT}} | keys
    project.write_experiment(task=TASK | (task or {}), dataset=DATASET | (dataset or {}), **keys)


def make_rows(count):
    return [(f"sea {index}", "red", "deep blue", "grey", "B") for index in range(count)]


@pytest.fixture
def project(project, mock_api):
    mock_api.logprob_hook = lambda prefix, token: LOGPROBS.get(token, -50)
    return project


def test_options_are_ranked_by_sum_and_per_character(in_process_project, mock_api):
    write_experiment(in_process_project, model={"price": PRICE})
    plan = evalfleet.plan("e.yaml")
    result = in_process_project.run_in_process()
    answers = in_process_project.read_answers()
    assert answers["log_likelihoods"].to_list() == [[-3, -4, -8], [-8, -3]]
    assert answers.select("prediction", "prediction_norm").rows() == [("A", "B"), ("B", "B")]
    assert result.scores.select("metric", "value").rows() == [
        ("accuracy", 0.5),
        ("accuracy_norm", 1),
    ]
    assert answers["reply"][1] == (
        "B. red [-3.00; -1.000 per character]\nA. grey [-8.00; -2.000 per character]"
    )
    assert answers["cost"].sum() == pytest.approx(mock_api.dollars)
    assert plan.calls == mock_api.billed_count == 5
    assert 0 < plan.cost < plan.most_cost and mock_api.dollars < plan.most_cost
    assert plan.samples[0].messages[0][1].endswith("\nA:")

    # Neither the order of the options nor a generation parameter is part of a request.
    model = {"params": {"max_tokens": 99, "temperature": 1}}
    write_experiment(in_process_project, task={"shuffle": True}, seeds=[1, 2, 3], model=model)
    assert in_process_project.run_in_process().scores["value"].to_list() == [0.5, 1]
    assert mock_api.billed_count == 5


def test_cache_key_is_unchanged(in_process_project, monkeypatch):
    monkeypatch.setenv("MYHOST_ENDPOINT_ID", "endpoint")
    write_experiment(in_process_project)
    assert (
        in_process_project.run_in_process().answers["key"][0] == "5c72f9aa4491a4d053ea7b162f8b0ddc"
    )


def test_first_of_equal_options_is_chosen(in_process_project):
    write_experiment(in_process_project, [("sea", "grey", "blue", "deep", "C")])
    answers = in_process_project.run_in_process().answers
    assert answers.select("prediction", "prediction_norm").rows() == [("B", "B")]
    assert answers["reply"][0].startswith("B. blue")


@pytest.mark.parametrize(
    ("prompt", "expected_prompt"),
    [
        ({"system": "Colours.", "user": PROMPT}, "Colours.\n\nQ: ash\nA: grey\n\nQ: sea 0\nA: red"),
        (
            "{% for e in examples %}{{ e.input }}={{ e.answer }};{% endfor %}{{ input }}\n\n",
            "ash=grey;sea 0\n red",
        ),
    ],
)
def test_examples_show_the_options_text(in_process_project, mock_api, prompt, expected_prompt):
    write_experiment(in_process_project, make_rows(1), prompts={"p1": prompt}, shots=[1])
    answers = in_process_project.run_in_process().answers
    assert expected_prompt in [request.prompt for request in mock_api.requests]
    assert answers["status"].to_list() == ["ok"]


def test_prompt_reads_a_generated_step(in_process_project, mock_api):
    mock_api.reply_hook = lambda request: "It is wet."
    write_experiment(
        in_process_project,
        make_rows(1),
        steps={"fact": {"prompt": "Describe {{ input }}"}},
        prompts={"p1": "{{ steps.fact }} It is"},
    )
    answers = in_process_project.run_in_process().answers
    assert answers.select("steps.fact", "prediction").rows() == [("It is wet.", "A")]
    assert "It is wet. It is red" in [request.prompt for request in mock_api.requests]


def test_one_model_serves_both_methods(in_process_project, mock_api):
    mock_api.reply_hook = lambda request: "B"
    scored = DATASET | {"test": "test.csv"}
    generated = scored | {"task": {"type": "choice"}, "prompts": {"p2": PROMPT + "{{ options }}"}}
    write_experiment(in_process_project, datasets={"scored": scored, "generated": generated})
    scores = in_process_project.run_in_process().scores
    assert sorted(scores.select("dataset", "metric", "value").rows()) == [
        ("generated", "accuracy", 1),
        ("scored", "accuracy", 0.5),
        ("scored", "accuracy_norm", 1),
    ]


def test_item_with_a_failed_option_has_no_prediction_until_a_rerun(in_process_project, mock_api):
    write_experiment(in_process_project)
    too_long = "This model's maximum context length is 8 tokens"
    mock_api.fault_hook = lambda request: (
        make_error_response(400, too_long) if request.prompt.endswith("blue") else None
    )
    answers = in_process_project.run_in_process().answers
    assert answers.select("status", "prediction_norm").rows() == [("failed", None), ("ok", "B")]
    assert answers["error"][0].startswith("prompt too long")
    mock_api.fault_hook = None
    assert in_process_project.run_in_process().complete
    assert mock_api.billed_count == 5


def test_server_that_ignores_echo_stops_the_model(project, mock_api):
    mock_api.echo_format = "ignored"
    write_experiment(project, make_rows(100), model={"price": PRICE})
    result = project.run_experiment(status=3)
    assert "did not return the log-probabilities" in result.stdout + result.stderr
    assert mock_api.billed_count < 50
    assert project.read_answers()["prediction"].null_count() == 100
    assert project.read_manifest()["spending"]["dollars"] == pytest.approx(mock_api.dollars)


def test_capped_run_resumes_on_a_fleet_and_exports(project, mock_api, redis_server):
    mock_api.echo_format = "separate"
    write_experiment(project, make_rows(60), {"shuffle": True}, model={"price": PRICE})
    project.start_worker(redis_server.url)
    project.run_experiment("--redis", redis_server.url, "--max-cost", 0.001, status=3)
    assert 0 < mock_api.dollars <= 0.001
    project.run_experiment("--redis", redis_server.url, "--max-cost", 1)
    assert mock_api.billed_count == 180
    exported = project.run_cli("export", "runs/study", "sum=prediction", "norm=prediction_norm")
    assert json.loads(exported.stdout.splitlines()[0]) == {"sum": "red", "norm": "deep blue"}


def test_stop_early_and_compare_use_the_normalized_accuracy(project, mock_api):
    mock_api.logprob_hook = lambda prefix, token: (
        -40 if prefix.startswith("Bad") and token == " blue" else LOGPROBS.get(token, -50)
    )
    prompts = {"good": PROMPT, "bad": "Bad {{ input }}"}
    write_experiment(project, make_rows(500), {"metrics": ["accuracy_norm"]}, prompts=prompts)
    project.run_experiment("--stop-early")
    assert project.read_scores().sort("prompt")["value"].to_list() == [0, 1]
    assert mock_api.billed_count < 3000
    comparison = project.run_cli("compare", "runs/study:prompt=bad", "runs/study:prompt=good")
    assert "accuracy_norm" in comparison.stdout


def test_local_model_equals_a_direct_computation(in_process_project):
    model = create_llama()
    save_checkpoint(in_process_project.directory / "tiny", model)
    rows = [(f"w1 w2 w{index}", "w3 w4", "w5", f"w{index} w6 w7", "A") for index in range(20)]
    prompts = {"p1": "{{ input }}"}
    write_experiment(in_process_project, rows, prompts=prompts, model={"id": "local/tiny"})
    answers = in_process_project.run_in_process().answers
    for row, log_likelihoods in zip(rows, answers["log_likelihoods"].to_list(), strict=True):
        expected = [compute_log_likelihood(model, row[0], option) for option in row[1:4]]
        assert log_likelihoods == pytest.approx(expected, abs=1e-4)


def test_example_scores_one_when_the_gold_endings_are_likeliest(in_process_project, mock_api):
    rows = pl.read_csv(EXAMPLE.with_name("endings.csv")).to_dicts()
    sentences = [f"{row['beginning']} {row[row['answer'].lower()]}" for row in rows]
    mock_api.logprob_hook = lambda prefix, token: (
        -0.01 if any(sentence.startswith(prefix + token) for sentence in sentences) else -9
    )
    assert evalfleet.run(EXAMPLE, models=["myhost/oracle"]).scores["value"].to_list() == [1, 1]


@pytest.mark.parametrize(
    ("keys", "expected_message"),
    [
        ({"model": {"id": "openai/gpt-5"}}, "openai does not give a prompt's log-probabilities"),
        ({"model": {"vary": {"top_p": [0.5, 1]}}}, "ignores `top_p`"),
        ({"model": {"params": {"truncate_prompt_tokens": 9}}}, "`truncate_prompt_tokens` cannot"),
        ({"task": {"extractor": "myhost/small"}}, "task.extractor: it reads a reply"),
        ({"task": {"extract": "(.)"}}, "task.extract: it reads a reply"),
        ({"steps": {"grade": JUDGE}}, "steps.grade: it reads a reply"),
        ({"steps": {"answer": "{{ steps.reply }}"}}, "the answer is the most likely option"),
        ({"shots": [1], "examples": ["errors"]}, "cannot be combined with `method: likelihood`"),
        ({"rows": [("sea", "red", "grey", "blue", "AC")]}, "names several options"),
        ({"dataset": {"options": None}}, "`options` is missing"),
        (
            {"rows": [("sea", "red", "", "blue", "C")]},
            "option B of the item at test.csv:2 is empty",
        ),
        ({"prompts": {"p1": "{{ input[:0] }}"}}, "the prompt is empty"),
        (
            {"task": {"method": "generate", "metrics": ["accuracy_norm"]}},
            "accuracy_norm needs `method: likelihood`",
        ),
        (
            {
                "steps": {"pick": {"prompt": PROMPT, "task": TASK}},
                "prompts": {"p1": "{{ steps.pick }}"},
            },
            "the task of a dataset, not of a step",
        ),
    ],
)
def test_unsupported_use_is_refused(in_process_project, mock_api, keys, expected_message):
    write_experiment(in_process_project, **keys)
    with pytest.raises(InputError, match=expected_message):
        in_process_project.run_in_process()
    assert mock_api.request_count == 0


def test_batches_and_score_are_refused(project, mock_api):
    write_experiment(project)
    assert "--batch is for" in project.run_experiment("--batch", status=2).stderr
    project.write_data([("A",), ("B",)], "mine.csv", ("prediction",))
    result = project.run_cli("score", "e.yaml", "mine.csv", status=2)
    assert "predictions have no log-likelihoods" in result.stderr
    assert mock_api.request_count == 0
