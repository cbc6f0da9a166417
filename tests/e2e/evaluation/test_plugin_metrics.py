"""Plugin metrics with further parameters, with declared bounds, and of the whole dataset."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
from sklearn.metrics import matthews_corrcoef, zero_one_loss

import evalfleet
from evalfleet_collector.comparison import compare_cells
from evalfleet_collector.report.summary import summarize_result
from evalfleet_tasks.metrics.jackknife import MAX_CALLS
from tests.support.mock_api.server import NO, YES, make_error_response
from tests.support.project import PROMPT, TASK, make_headlines

PROMPTS = {"good": PROMPT, "bad": "Guess. " + PROMPT}


def mcc(predictions, golds):
    return matthews_corrcoef(golds, predictions)


mcc.bounds = (-1, 1)


def hit_rate(predictions, golds):
    return sum(map(str.__eq__, predictions, golds, strict=True)) / len(golds)


hit_rate.bounds = (0, 1)


def reply_by_prompt(request):
    """Be wrong on a seventh of the items, or for the prompt `bad` on a third; rarely unparsed."""
    kind, number = request.item_text.split()
    if int(number) % 29 == 1:
        return "Hmm"
    is_wrong = int(number) % (3 if request.prompt.startswith("Guess") else 7) == 0
    return YES if (kind == "bait") != is_wrong else NO


@pytest.fixture
def two_cell_project(in_process_project, mock_api):
    rows = [(*row, "ab"[n % 5 == 0]) for n, row in enumerate(make_headlines(120))]
    in_process_project.write_data(rows, header=("title", "label", "source"))
    mock_api.reply_hook = reply_by_prompt
    return in_process_project


def write_metrics(project, *metrics, **keys):
    project.write_experiment(task=TASK | {"metrics": list(metrics)}, prompts=PROMPTS, **keys)


def compute_mcc(answers):
    return matthews_corrcoef(answers["gold"], answers["prediction"].fill_null(""))


def test_the_manuals_plugin_runs_and_is_not_needed_later(two_cell_project):
    text = (Path(__file__).parents[3] / "docs/plugins.md").read_text("utf-8")
    two_cell_project.write_file("mine.py", re.search("```python\n(.*?)```", text, re.S)[1])
    metrics = ["mcc", "same_start", "quotes_title"]
    write_metrics(two_cell_project, *metrics, dataset={"by": "source", "train": None}, seeds=[1, 2])
    result = two_cell_project.run_in_process("mine.py")
    loaded = evalfleet.load(result.folder)
    assert loaded.scores.equals(result.scores) and loaded.parts.equals(result.parts)
    answers = result.answers.filter(seed=1)
    for row in loaded.scores.filter(metric="mcc").to_dicts():
        assert row["value"] == compute_mcc(answers.filter(prompt=row["prompt"]))
        assert -1 < row["low"] < row["value"] < row["best_case"] < row["high"] < 1
        assert row["standing"] == {"good": "best", "bad": "worse"}[row["prompt"]]
    parts = loaded.parts.filter(metric="mcc").select("prompt", "part", "value").rows()
    assert len(parts) == 4
    for prompt, part, value in parts:
        assert value == compute_mcc(answers.filter(prompt=prompt, group=part))
    cell = loaded.cells["mine"][0]
    assert cell.score_matrix.select_items(list(range(60))).estimate_metric("mcc") is None
    is_answered = cell.score_matrix.is_answered.copy()
    is_answered[0, 0] = False
    assert replace(cell.score_matrix, is_answered=is_answered).estimate_metric("mcc") is None


@pytest.mark.parametrize("dataset", [{}, {"cluster": "title"}])
def test_a_mean_as_a_dataset_metric_has_the_statistics_of_accuracy(two_cell_project, dataset):
    write_metrics(two_cell_project, "hit_rate", "accuracy", dataset=dataset)
    result = two_cell_project.run_in_process(hit_rate)
    own, built_in = (
        result.scores.filter(metric=name).select("value", "low", "high").to_numpy()
        for name in ("hit_rate", "accuracy")
    )
    assert own == pytest.approx(built_in)
    own, built_in = (
        compare_cells([result.cells["mine"]], name, None)[0] for name in ("hit_rate", "accuracy")
    )
    assert (own.low, own.high, own.p) == pytest.approx((built_in.low, built_in.high, built_in.p))


def test_calls_are_bounded_and_groups_are_paired_across_row_orders(in_process_project, mock_api):
    call_sizes = []

    def reply_length(predictions, golds, replies, rows):
        call_sizes.append(len(rows))
        return sum(len(reply) + len(row["title"]) for reply, row in zip(replies, rows, strict=True))

    in_process_project.write_experiment(task=TASK | {"metrics": ["reply_length"]})
    cells = []
    for rows in (make_headlines(300), make_headlines(300)[::-1]):
        in_process_project.write_data(rows)
        cells += in_process_project.run_in_process(reply_length).cells["mine"]
    assert len(call_sizes) == 2 * (MAX_CALLS + 1) and max(call_sizes) == 300
    (comparison,) = compare_cells([cells], None, None)
    low, high = cells[0].score_matrix.estimate_metric("reply_length").compute_interval()
    assert comparison.difference == 0 and comparison.high - comparison.low < (high - low) / 2


def test_a_dataset_metric_is_not_compared_on_other_items(two_cell_project, mock_api):
    write_metrics(two_cell_project, "mcc")
    mock_api.fault_hook = lambda request: (
        make_error_response(400)
        if request.prompt.startswith("Guess") and request.item_text.endswith(" 4")
        else None
    )
    result = two_cell_project.run_in_process(mcc)
    answered = result.answers.filter(prompt="bad").remove(status="failed")
    assert result.scores.filter(prompt="bad")["value"].item() == compute_mcc(answered)
    assert result.scores["p"].is_null().all()
    assert "not tested against each other" in result.manifest["notes"][-1]
    conclusion = summarize_result(result).conclusion
    assert "could not be tested" in conclusion and "significantly" not in conclusion
    (comparison,) = compare_cells([result.cells["mine"]], None, 0.1)
    assert (comparison.difference, comparison.verdict) == (None, "inconclusive")


def test_a_selected_cell_gets_its_own_value(two_cell_project):
    write_metrics(two_cell_project, "accuracy", "mcc", select={"pick": {}})
    result = two_cell_project.run_in_process(mcc)
    value = result.scores.filter(selected="pick", metric="mcc")["value"].item()
    assert value == compute_mcc(result.answers.filter(selected="pick"))


def test_a_scikit_learn_loss_ranks_the_lowest_first(two_cell_project):
    write_metrics(two_cell_project, "zero_one_loss", "accuracy")
    scores = two_cell_project.run_in_process(zero_one_loss).scores.filter(prompt="good")
    assert scores["value"].sum() == pytest.approx(1) and scores["standing"][0] == "best"


def test_declared_bounds_and_direction_are_stored(two_cell_project):
    def error_percent(predicted, expected):
        return 100 * (predicted != expected)

    error_percent.bounds, error_percent.higher_is_better = (0, 100), False
    write_metrics(two_cell_project, "error_percent", "accuracy")
    folder = two_cell_project.run_in_process(error_percent).folder
    error, accuracy = evalfleet.load(folder).scores.filter(prompt="good").to_dicts()
    assert error["standing"] == "best" and accuracy["unparsed"]
    assert error["value"] == pytest.approx(100 * (1 - accuracy["value"]))
    assert error["low"] == pytest.approx(100 * (1 - accuracy["high"]))


def test_an_item_metric_gets_the_row_and_the_unaltered_reply(in_process_project, mock_api):
    calls = {}

    def record(a, b, references, reply, input, row):
        calls[input] = (a, b, references, reply, json.dumps(row))
        row["meta"]["tags"].clear()
        return 1

    rows = [
        {"title": f"q{n}", "label": ["x", "y"], "meta": {"tags": [n, None], "text": "z" * 999}}
        for n in range(3)
    ]
    in_process_project.write_file("qa.jsonl", "\n".join(map(json.dumps, rows)))
    in_process_project.write_experiment(
        task={"type": "text", "metrics": ["record"], "extract": "=(.*)"},
        dataset={"test": "qa.jsonl", "train": None},
        prompts=PROMPTS,
    )
    replies = {"q0": "<think>hm</think> =x ", "q1": "no sign"}
    mock_api.reply_hook = lambda request: replies.get(request.item_text, "")
    mock_api.fault_hook = lambda request: (
        make_error_response(400) if request.item_text == "q2" else None
    )
    assert in_process_project.run_in_process(record).scores["value"].to_list() == [1, 1]
    assert calls == {
        "q0": ("x", "x", ["x", "y"], replies["q0"], json.dumps(rows[0])),
        "q1": ("", "x", ["x", "y"], replies["q1"], json.dumps(rows[1])),
    }


def test_early_stopping_works_with_a_metric_of_the_row(two_cell_project):
    def by_row(prediction, gold, row):
        return prediction == row["label"]

    write_metrics(two_cell_project, "by_row", "accuracy", "hit_rate")
    result = two_cell_project.run_in_process(by_row, hit_rate, stop_early=True)
    assert result.concluded
    assert result.scores["value"].round(9).n_unique() == 2


def make_metric(signature, **attributes):
    function = eval(f"lambda {signature}: 0")
    function.__name__ = "mine"
    vars(function).update(attributes)
    return function


@pytest.mark.parametrize(
    ("function", "keys", "options", "expected"),
    [
        (make_metric("a, b, context"), {}, {}, "then any of row, reply"),
        (make_metric("predictions, golds, row"), {}, {}, "then any of rows, replies"),
        (make_metric("a, b", bounds=(1, 0)), {}, {}, "mine.bounds must be"),
        (make_metric("a, b", higher_is_better="no"), {}, {}, "True or False"),
        (make_metric("a, b", bounds=(-math.inf, 0)), {}, {}, "no worst score"),
        (make_metric("predictions, golds"), {}, {"stop_early": True}, "--stop-early"),
        (make_metric("predictions, golds"), {"select": {"pick": {}}}, {}, "`select` cannot"),
    ],
)
def test_an_unusable_metric_is_rejected_before_any_call(
    in_process_project, mock_api, function, keys, options, expected
):
    write_metrics(in_process_project, "mine", **keys)
    with pytest.raises(evalfleet.InputError, match=expected):
        in_process_project.run_in_process(function, **options)
    assert not mock_api.request_count


def test_a_negative_unbounded_score_is_reported(two_cell_project):
    def negative_error(predictions, golds):
        return 1000 * (hit_rate(predictions, golds) - 1)

    write_metrics(two_cell_project, "negative_error")
    result = two_cell_project.run_in_process(negative_error)
    good, bad = result.scores.to_dicts()
    assert bad["low"] < bad["value"] < good["low"] < good["value"] < good["high"] < 0
    assert f"{good['value']:.3f}" in (result.folder / "report.html").read_text("utf-8")
