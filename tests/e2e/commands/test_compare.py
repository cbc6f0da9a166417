"""Standings, the holdout, and `evalfleet compare`."""

import json

import pytest

from evalfleet.cli.output import format_comparisons
from evalfleet_collector.comparison import compare_cells
from tests.support.mock_api.server import NO, YES, make_error_response
from tests.support.project import DATASET, PROMPT, TASK, make_headlines

WRONG_ITEMS_BY_PROMPT = {"good": range(10, 12), "near": range(12, 15), "poor": range(20, 60)}


def make_reply(request):
    is_wrong = int(request.item_text.split()[1]) in WRONG_ITEMS_BY_PROMPT[request.prompt.split()[0]]
    return YES if request.item_text.startswith("bait") != is_wrong else NO


@pytest.fixture(autouse=True)
def three_prompts(in_process_project, mock_api):
    mock_api.reply_hook = make_reply
    in_process_project.write_data(make_headlines(200))
    in_process_project.write_experiment(
        prompts={name: f"{name} {PROMPT}" for name in WRONG_ITEMS_BY_PROMPT}
    )


def write_three_prompt_experiment(project, **overrides):
    project.write_experiment(
        **{"prompts": {name: f"{name} {PROMPT}" for name in WRONG_ITEMS_BY_PROMPT}} | overrides
    )


def test_standings_are_assigned_per_dataset_and_across_datasets(project):
    project.write_data(make_headlines(100), "few.csv")
    write_three_prompt_experiment(
        project, datasets={"a": DATASET, "b": DATASET | {"test": "few.csv"}}
    )
    stdout = project.run_experiment().stdout
    standings = (
        project.read_scores().filter(metric="accuracy", dataset="a").select("prompt", "standing")
    )
    assert dict(standings.rows()) == {"good": "best", "near": "tied", "poor": "worse"}
    assert "Over all datasets, good leads, with mean accuracy 0.985" in stdout
    assert "near is not significantly different (paired test, Holm-corrected)" in stdout


def test_cell_with_failed_requests_on_hard_items_is_not_best(in_process_project, mock_api):
    mock_api.fault_hook = lambda request: (
        make_error_response(400)
        if request.prompt.startswith("near") and " 1" in request.item_text
        else None
    )
    scores = in_process_project.run_in_process().scores.filter(metric="accuracy")
    assert scores.select("value", "standing").rows()[:2] == [(0.99, "best"), (1.0, "tied")]


def test_dominant_seed_variance_is_reported(project, mock_api):
    project.write_experiment(shots=[1], seeds=[1, 2, 3, 4, 5, 6])
    project.write_data([(f"news {n}", "news") for n in range(50)])
    mock_api.reply_hook = lambda request: YES if YES in request.prompt else NO
    assert "the variance between seeds exceeds" in project.run_experiment().stdout
    assert project.read_scores().filter(metric="accuracy").select("seed_min", "seed_max").row(
        0
    ) == (
        0,
        1,
    )


def test_holdout_is_unused_until_requested_and_scores_only_the_best_cell(project, mock_api):
    write_three_prompt_experiment(project, dataset={"holdout": 0.25, "train": None}, shots=[0, 4])
    project.run_experiment()
    tuning_inputs = set(project.read_answers()["input"])
    holdout_inputs = {title for title, _ in make_headlines(200)} - tuning_inputs
    assert 35 < len(holdout_inputs) < 65
    assert not any(
        f"Input: {title}\n" in request.prompt
        for request in mock_api.requests
        for title in holdout_inputs
    )
    previous_billed_count = mock_api.billed_count
    (winner,) = project.read_scores().filter(standing="best")["prompt"]
    assert "holdout, " in project.run_experiment("--holdout").stdout
    answers = project.read_answers("runs/study/holdout")
    assert (
        set(answers["input"]),
        set(answers["prompt"]),
        mock_api.billed_count - previous_billed_count,
    ) == (
        holdout_inputs,
        {winner},
        len(holdout_inputs),
    )


def test_cluster_column_widens_the_interval(in_process_project):
    in_process_project.write_data(
        [(title, gold, int(title.split()[1]) // 20) for title, gold in make_headlines(200)],
        header=("title", "label", "site"),
    )
    lower_bounds = []
    for cluster in (None, "site"):
        write_three_prompt_experiment(
            in_process_project, dataset={"cluster": cluster, "train": None}
        )
        lower_bounds.append(
            in_process_project.run_in_process()
            .scores.filter(prompt="poor", metric="accuracy")["low"]
            .item()
        )
    assert lower_bounds[1] < lower_bounds[0] - 0.2


@pytest.mark.parametrize(
    ("candidate", "margin", "status", "expected_text"),
    [
        ("near", 0.05, 0, "PASS"),
        ("poor", 0.05, 1, "FAIL"),
        ("near", 0.015, 4, "items are needed for a verdict"),
    ],
)
def test_gate_verdict_sets_the_exit_status(
    in_process_project, candidate, margin, status, expected_text
):
    in_process_project.run_in_process()
    sides = "runs/study:prompt=good", f"runs/study:prompt={candidate}"
    assert (
        expected_text
        in in_process_project.run_cli("compare", *sides, "--margin", margin, status=status).stdout
    )


def test_runs_are_paired_by_content_and_flips_are_listed(in_process_project):
    in_process_project.run_in_process(out="a", only={"prompt": "good"})
    in_process_project.write_data([("news 999", "news"), *reversed(make_headlines(200))])
    write_three_prompt_experiment(
        in_process_project,
        task=TASK | {"labels": dict(reversed(TASK["labels"].items()))},
        seeds=[1, 2],
    )
    in_process_project.run_in_process(out="b", only={"prompt": "near"})
    (pair,) = json.loads(
        in_process_project.run_cli("compare", "a", "b", "--json", "--metric", "recall").stdout
    )["pairs"]
    assert (pair["items"], pair["a_value"], pair["b_value"]) == (200, 0.99, 0.99)
    assert sorted(flip["winner"] for flip in pair["flips"]) == list("AAABB")
    stdout = in_process_project.run_cli("compare", "a", "b").stdout
    assert "'bait 13'" in stdout and "1 items are on one side only" in stdout


def test_identical_answers_are_reported_and_incomplete_run_never_passes(
    in_process_project, mock_api
):
    in_process_project.run_in_process(out="a")
    in_process_project.run_in_process(out="b")
    assert (
        in_process_project.run_cli("compare", "a", "b", "--margin", "0.01").stdout.count(
            "same stored answers"
        )
        == 3
    )
    in_process_project.run_in_process(out="few", limit=5)
    assert (
        "INCONCLUSIVE"
        in in_process_project.run_cli("compare", "a", "few", "--margin", "0.01", status=4).stdout
    )
    mock_api.fault_hook = lambda request: (
        make_error_response(400) if request.item_text == "news 0" else None
    )
    in_process_project.run_in_process(out="c", fresh="again")
    stdout = in_process_project.run_cli("compare", "a", "c", "--margin", "0.5", status=4).stdout
    assert "B is incomplete" in stdout and "same stored" not in stdout
    assert (
        "one side only"
        in in_process_project.run_cli("compare", "a", "b:prompt=good", status=2).stderr
    )


def test_same_requests_with_different_replies_are_not_identical_answers(project, mock_api):
    project.write_experiment(task={"type": "text", "metrics": "token_f1"})
    for output_directory, reply in (("a", "news or clickbait"), ("b", "garbage")):
        mock_api.reply_hook = lambda request, reply=reply: reply
        project.run_experiment("--out", output_directory, EVALFLEET_HOME=f"home-{output_directory}")
    assert (
        "same stored"
        not in project.run_cli("compare", "a", "b", "--margin", "0.02", status=1).stdout
    )


def test_items_with_equal_input_are_paired_by_their_prompt_columns(in_process_project, mock_api):
    rows = [("Which?", gold, title) for title, gold in make_headlines(40)]
    prompt = PROMPT.replace("example.input", "example.row.text").replace(
        "{{ input }}", "{{ row.text }}"
    )
    in_process_project.write_experiment(
        prompts={"p": "good " + prompt}, dataset={"train": None}, shots=[2]
    )
    for output_directory, ordered_rows in (("a", rows), ("b", rows[::-1])):
        in_process_project.write_data(ordered_rows, header=("title", "label", "text"))
        assert not in_process_project.run_in_process(out=output_directory).manifest["notes"]
    assert (
        mock_api.billed_count == 40
        and in_process_project.run_in_process(limit=8).answers["gold"].n_unique() == 2
    )
    assert in_process_project.run_cli("compare", "a", "b").stdout.count("better on 0 items") == 2


def test_multilabel_runs_are_compared_by_label_whatever_their_order(in_process_project, mock_api):
    in_process_project.write_data([(f"ticket {n}", '["bug", "billing"]') for n in range(30)])
    cells = []
    for labels, reply in ((["bug", "billing"], "billing, bug"), (["billing", "bug"], "billing")):
        in_process_project.write_experiment(
            task={"type": "multilabel", "labels": labels, "metrics": ["micro_f1"]},
            dataset={"train": None},
            prompts={"p": reply + " {{ input }}"},
        )
        mock_api.reply_hook = lambda request, reply=reply: reply
        result = in_process_project.run_in_process()
        cells.append(result.cells["mine"][0])
    assert result.classes.filter(metric="recall")["label", "value", "rows"].rows() == [
        ("billing", 1, 30),
        ("bug", 0, 30),
    ]
    (comparison,) = compare_cells([cells], None, 0.1)
    assert (comparison.items, comparison.verdict) == (30, "fail")
    assert comparison.labels.rows() == [("bug", 30, 1, 0), ("billing", 30, 1, 1)]
    assert "    bug: A 1.000  B 0.000  on 30 items" in format_comparisons([comparison], 0.1)
