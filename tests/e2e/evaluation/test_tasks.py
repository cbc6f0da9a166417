"""End-to-end runs of task types, plugins, label probabilities and additional axes."""

import json
import math

import polars as pl
import pytest
from sklearn.metrics import f1_score, roc_auc_score

import evalfleet
from tests.support.mock_api.server import NO, YES, make_error_response
from tests.support.project import DATASET, MODEL, PROMPT, TASK, make_headlines

PLUGIN = """
def backwards(reply):
    return reply[::-1]

def same_start(prediction, gold):
    return prediction[0] == gold[0]
"""
WITH_LOGPROBS = {"params": MODEL["params"] | {"logprobs": True, "top_logprobs": 5}}


def get_score(result, metric, **axes):
    return result.scores.filter(metric=metric, **axes)["value"].item()


def test_plugins_are_loaded_only_on_request(project, mock_api):
    project.write_experiment(task=TASK | {"parser": "backwards", "metrics": ["same_start"]})
    project.write_file("mine.py", PLUGIN)
    mock_api.reply_hook = lambda request: "seY"
    assert "--plugin" in project.run_experiment(status=2).stderr and not mock_api.request_count
    project.run_experiment("--plugin", "mine.py")
    assert project.read_scores().select("metric", "value").rows() == [("same_start", 0.5)]
    assert "0.500" in project.run_cli("report", "runs/study", "--format", "md").stdout


def test_invalid_plugin_score_is_reported_and_responses_stay_cached(in_process_project, mock_api):
    def score_out_of_range(prediction, gold):
        return 100

    in_process_project.write_experiment(task=TASK | {"metrics": ["score_out_of_range"]})
    with pytest.raises(
        evalfleet.InputError, match="score_out_of_range must give a number from 0 to 1"
    ):
        in_process_project.run_in_process(score_out_of_range)
    in_process_project.write_experiment()
    assert in_process_project.run_in_process().complete and mock_api.billed_count == 20


def test_label_file_gives_descriptions_and_per_class_scores(in_process_project, mock_api):
    labels = [f"intent_{chr(97 + n)}" for n in range(20)]
    in_process_project.write_data(
        [(label, f"about {label}") for label in labels], "labels.csv", ("Label", "Description")
    )
    in_process_project.write_data([(f"text {n}", labels[n % 20]) for n in range(100)])
    prompt = "{% for l in labels %}{{ l }}: {{ descriptions[l] }}\n{% endfor %}Input: {{ input }}"
    in_process_project.write_experiment(
        task={"type": "classify", "labels": "labels.csv"},
        dataset={"train": None},
        prompts={"p": prompt},
    )
    mock_api.reply_hook = lambda request: labels[int(request.item_text.split()[1]) % 20 // 3 * 3]
    result = in_process_project.run_in_process()
    assert "intent_t: about intent_t" in mock_api.requests[0].prompt
    f1_by_class = f1_score(result.answers["gold"], result.answers["prediction"], average=None)
    assert get_score(result, "f1") == pytest.approx(f1_by_class.mean())
    assert pl.read_csv("runs/study/classes.csv").filter(metric="f1")[
        "value"
    ].to_list() == pytest.approx(f1_by_class)


def test_file_pattern_has_scores_and_examples_per_part(in_process_project, mock_api):
    for subject, answer in (("art", "A"), ("law", "B")):
        for split, count in (("test", 4), ("dev", 2)):
            rows = [(f"{subject} {split} {n}", "x", "y", answer) for n in range(count)]
            in_process_project.write_data(rows, f"{subject}_{split}.csv", header=None)
    dataset = {
        "test": "{subject}_test.csv",
        "train": "{subject}_dev.csv",
        "columns": ["q", "a", "b", "key"],
    }
    dataset |= {"input": "q", "gold": "key", "options": ["a", "b"]}
    prompt = {"system": "On {{ row.subject }}", "user": "{{ input }}\n{{ options }}"}
    in_process_project.write_experiment(
        task={"type": "choice"}, dataset=dataset, prompts={"p": prompt}, shots=[2], examples="first"
    )
    mock_api.reply_hook = lambda request: "(A)"
    result = in_process_project.run_in_process()
    assert "On law\nlaw dev 0\nA. x\nB. y\nB\nlaw dev 1\nA. x\nB. y\nB\nlaw test 3\nA. x\nB. y" in [
        request.prompt for request in mock_api.requests
    ]
    assert get_score(result, "accuracy") == 0.5
    assert result.parts.select("part", "value", "rows").rows() == [("art", 1, 4), ("law", 0, 4)]


def test_shuffled_options_give_constant_reply_chance_accuracy(in_process_project, mock_api):
    in_process_project.write_data(
        [(f"q{n}", "right", "x", "y", "z") for n in range(200)], header=list("qabcd")
    )
    dataset = {"train": None, "input": "q", "gold": "a", "options": list("abcd")}
    in_process_project.write_experiment(
        task={"type": "choice", "shuffle": True},
        dataset=dataset,
        prompts={"p": "{{ input }} {{ options }}"},
        seeds=[1, 2],
    )
    mock_api.reply_hook = lambda request: "A"
    assert get_score(in_process_project.run_in_process(), "accuracy") == pytest.approx(
        0.25, abs=0.07
    )
    assert mock_api.billed_count > 350


def test_json_task_requests_structured_output(in_process_project, mock_api):
    schema = {
        "type": "object",
        "properties": {"age": {"type": "integer"}, "city": {"type": "string"}},
        "additionalProperties": False,
    }
    in_process_project.write_data(
        [("a", "30", "Oslo"), ("b", "41", "Lima")], header=("title", "age", "city")
    )
    models = {"o": "myhost/m", "a": "anthropic/n"}
    in_process_project.write_experiment(
        task={"type": "json", "schema": schema},
        dataset={"train": None, "gold": ["age", "city"]},
        models=models,
    )
    mock_api.reply_hook = lambda request: (
        '```json\n{"age": 30, "city": "oslo"}\n```' if request.item_text == "a" else '{"age": "41"}'
    )
    in_process_project.run_experiment(ANTHROPIC_BASE_URL=mock_api.url)
    assert in_process_project.read_scores().filter(model="a")["value"].to_list() == [0.75, 0.5, 0.5]
    bodies = {request.path: request.body for request in mock_api.requests}
    assert bodies["/v1/chat/completions"]["response_format"]["json_schema"]["schema"] == schema
    assert bodies["/v1/messages"]["output_config"] == {
        "format": {"type": "json_schema", "schema": schema}
    }


def test_parameters_and_example_strategies_are_axes(in_process_project, mock_api):
    models = {"a": MODEL | {"vary": {"reasoning_effort": ["low", "high"]}}, "b": MODEL}
    in_process_project.write_experiment(
        models=models, shots=[0, 2], examples=["random", "first", "similar"], seeds=[1, 2]
    )
    cells = (
        in_process_project.run_in_process()
        .scores.select("model", "reasoning_effort", "shots", "examples")
        .unique()
    )
    assert cells.height == 3 * 4 and ("b", None, 0, None) in cells.rows()
    assert {request.body.get("reasoning_effort") for request in mock_api.requests} == {
        "low",
        "high",
        None,
    }
    assert mock_api.billed_count == len(mock_api.billed_requests) <= 3 * (1 + 2 + 1 + 1) * 20
    assert (
        in_process_project.run_in_process(
            only={"reasoning_effort": "low", "model": "a"}
        ).answers.height
        == 4 * 2 * 20
    )


def make_low_confidence_reply(request):
    """Return `No`, with a probability of `yes` below 0.5 that ranks most items correctly."""
    yes_probability = (
        0.1
        + 0.2 * request.item_text.startswith("bait")
        + int(request.item_text.split()[1]) % 7 * 0.04
        - 0.05
    )
    top_logprobs = [
        {"token": "No", "logprob": math.log(1 - yes_probability)},
        {"token": " yes", "logprob": math.log(yes_probability)},
    ]
    return {
        "content": NO,
        "logprobs": {"content": [top_logprobs[0] | {"top_logprobs": top_logprobs}]},
    }


def test_roc_auc_is_correct_and_threshold_is_fitted_on_pool_only(in_process_project, mock_api):
    in_process_project.write_data(make_headlines(100))
    in_process_project.write_data(make_headlines(60, start=1000), "train.csv")
    overrides = {
        "task": TASK | {"metrics": ["accuracy", "roc_auc"]},
        "threshold": ["none", "fitted"],
    }
    in_process_project.write_experiment(model=WITH_LOGPROBS, **overrides)
    mock_api.reply_hook = make_low_confidence_reply
    result = in_process_project.run_in_process()
    unfitted_answers = result.answers.filter(threshold="none")
    expected = roc_auc_score(
        unfitted_answers["gold"] == "clickbait", unfitted_answers["probability"]
    )
    assert get_score(result, "roc_auc", threshold="none") == pytest.approx(expected)
    assert get_score(result, "accuracy", threshold="none") == 0.5
    assert get_score(result, "accuracy", threshold="fitted") > 0.8
    assert mock_api.billed_count == result.manifest["calls"]["total"] == 160

    in_process_project.write_data(
        [(title, "news" if gold != "news" else "clickbait") for title, gold in make_headlines(100)]
    )
    assert in_process_project.run_in_process().answers["cutoff"].equals(result.answers["cutoff"])


def test_threshold_is_not_fitted_on_incomplete_calibration_data(in_process_project, mock_api):
    in_process_project.write_experiment(model=WITH_LOGPROBS, threshold="fitted")
    mock_api.reply_hook = make_low_confidence_reply
    mock_api.fault_hook = lambda request: (
        make_error_response(400) if request.item_text == "news 10000000" else None
    )
    assert not in_process_project.run_in_process().complete
    mock_api.reply_hook = lambda request: YES
    mock_api.fault_hook = None
    assert "no label probabilities" in str(
        in_process_project.run_in_process(fresh="x").manifest["failures"]
    )


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"threshold": "fitted"}, "logprobs: true"),
        ({"task": TASK | {"metrics": "roc_auc"}}, "logprobs: true"),
        (
            {"threshold": "fitted", "model": WITH_LOGPROBS, "dataset": {"train": None}},
            "`train` or `split`",
        ),
        ({"task": {"type": "number", "shuffle": True}}, "for choice tasks only"),
        ({"task": {"type": "json", "schema": {"type": "thing"}}}, "not a JSON Schema"),
        ({"task": {"type": "json", "schema": {"$ref": "other.json"}}}, "inside the schema"),
        ({"task": {"type": "json", "schema": {"$ref": "#/$defs/No"}}}, "inside the schema"),
        ({"model": {"vary": {"seed": [1, 2]}}}, "an output column"),
    ],
)
def test_unsupported_configuration_is_rejected(in_process_project, overrides, expected):
    in_process_project.write_experiment(**overrides)
    with pytest.raises(evalfleet.InputError, match=expected):
        in_process_project.run_in_process()


def test_datasets_of_different_tasks_share_a_run(in_process_project, mock_api):
    in_process_project.write_file(
        "qa.jsonl", "".join(json.dumps({"q": f"q{n}", "a": ["yes", "no"]}) + "\n" for n in range(5))
    )
    text = {
        "test": "qa.jsonl",
        "input": "q",
        "gold": "a",
        "task": {"type": "text", "metrics": ["bleu", "token_f1"]},
    }
    in_process_project.write_experiment(
        datasets={"mine": DATASET, "qa": text}, prompts={"a": PROMPT, "b": "Hi " + PROMPT}
    )
    mock_api.fault_hook = lambda request: (
        make_error_response(400)
        if request.item_text == "q1" or request.prompt.startswith("Hi")
        else None
    )
    result = in_process_project.run_in_process()
    assert result.scores.filter(dataset="qa")["rows"].to_list() == [4, 4, 0, 0]
    assert evalfleet.load(result.folder).scores.equals(result.scores)


def test_run_handles_100_000_items_and_megabyte_inputs(project, mock_api):
    project.write_data([(f"news {n % 500}", "news") for n in range(100_000)])
    project.write_data([(f"news {n} " + "x" * 2**20, "news") for n in range(100)], "large.csv")
    project.write_experiment(datasets={"many": DATASET, "large": DATASET | {"test": "large.csv"}})
    project.run_experiment()
    assert project.read_answers().height == 100_100
    assert (project.directory / "runs/study/report.html").stat().st_size < 20e6


def write_jsonl(project, name, rows):
    project.write_file(name, "".join(json.dumps(row) + "\n" for row in rows))


def test_json_fields_are_scored_and_rebuilt_from_the_run_directory(project):
    golds = [{"to": None, "lines": [{"n": 1}, {"n": 2}]}, {"to": "Al", "lines": []}, None]
    predictions = [{"lines": [{"n": 2}, {"n": 9}]}, "no JSON", {"to": None, "lines": []}]
    write_jsonl(project, "d.jsonl", [{"title": n, "label": gold} for n, gold in enumerate(golds)])
    write_jsonl(project, "p.jsonl", [{"prediction": value} for value in predictions])
    project.write_experiment(
        task={"type": "json", "schema": {"type": "object"}},
        dataset={"test": "d.jsonl", "train": None, "empty_gold": "keep"},
    )
    assert "lines[].n" in project.run_cli("score", "e.yaml", "p.jsonl", "--out", "out").stdout
    fields = evalfleet.load(project.directory / "out").fields
    assert fields.select("field", "value", "rows").rows() == [
        ("to", 0.5, 2),
        ("lines", 0.25, 2),
        ("lines[].n", 0.5, 1),
        ("$", 1, 1),
    ]
    assert pl.read_csv(project.directory / "out/fields.csv")["low"].equals(fields["low"])
    assert "<th>lines[].n</th>" in (project.directory / "out/report.html").read_text("utf-8")


def test_an_empty_prediction_is_no_answer_but_a_missing_one_is_wrong(project):
    golds = ["Oslo", "Oslo", [], [], [], [], []]
    predictions = ["Oslo", "", "", "Unanswerable.", "Oslo", None]
    rows = [{"id": n, "title": f"q{n}", "label": gold} for n, gold in enumerate(golds)]
    write_jsonl(project, "d.jsonl", rows)
    write_jsonl(project, "p.jsonl", [{"id": n, "prediction": p} for n, p in enumerate(predictions)])
    project.write_experiment(
        task={"type": "text"}, dataset={"test": "d.jsonl", "train": None, "empty_gold": "keep"}
    )
    project.run_cli("score", "e.yaml", "p.jsonl", "--out", "out")
    answers = project.read_answers("out")
    assert answers["correct"].to_list() == [True, False, True, True, False, False, False]
    assert not [name for name in answers.columns if name.startswith("_")]


def test_few_shot_examples_show_no_answer(in_process_project, mock_api):
    in_process_project.write_data([("q", "")])
    in_process_project.write_data([("other", "[]")], "train.csv")
    in_process_project.write_experiment(
        task={"type": "text"},
        dataset={"empty_gold": "keep"},
        prompts={"p": {"user": "{{ input }}"}},
        shots=1,
    )
    mock_api.reply_hook = lambda request: "The text does not say."
    assert get_score(in_process_project.run_in_process(), "token_f1") == 1
    assert mock_api.requests[0].prompt == "other\nNo answer\nq"
