"""Regression tasks, from a run to the standings, `compare`, `export` and `select`."""

import json

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import cohen_kappa_score, mean_absolute_error

from evalfleet_collector.comparison import compare_cells
from evalfleet_collector.report.summary import summarize_result
from evalfleet_collector.results.export import export_predictions
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import InputError
from tests.support.project import DATASET

GOLD = np.random.default_rng(0).uniform(0, 5, 80).round(1)
NOISE = np.random.default_rng(1).normal(size=80)
PREDICTIONS = {"poor": (GOLD + 1.5 * NOISE).round(1), "good": (GOLD + 0.3 * NOISE).round(1)}
BY_ERROR = {"type": "regression", "metrics": ["mae", "spearman"]}


def make_reply(request):
    prompt, index = request.prompt.split()[0], int(request.prompt.split()[2])
    if prompt == "constant":
        return "3"
    if prompt == "selective":  # exact on the items that it answers
        return str(GOLD[index]) if abs(NOISE[index]) < 1 else "Hard to say."
    return f"Score: {PREDICTIONS[prompt][index]} out of 5"


@pytest.fixture
def run_prompts(in_process_project, mock_api):
    mock_api.reply_hook = make_reply
    in_process_project.write_data([(f"pair {index}", gold) for index, gold in enumerate(GOLD)])

    def run(*prompts, task=BY_ERROR, options=None, **keys):
        templates = {name: name + " {{ input }}" for name in prompts}
        in_process_project.write_experiment(
            task=task, dataset={"train": None}, prompts=templates, **keys
        )
        return in_process_project.run_in_process(**options or {})

    return run


def test_lowest_error_is_best_and_is_exported(run_prompts):
    result = run_prompts("poor", "good")
    scores = {
        row[:2]: row[2:] for row in result.scores["prompt", "metric", "value", "standing"].rows()
    }
    predicted = PREDICTIONS["good"]
    assert scores["good", "mae"] == (pytest.approx(mean_absolute_error(GOLD, predicted)), "best")
    assert scores["good", "spearman"][0] == pytest.approx(stats.spearmanr(GOLD, predicted)[0])
    assert scores["poor", "mae"][1] == "worse"
    assert result.classes.is_empty()
    summary = summarize_result(result)
    assert summary.conclusion.endswith("ahead of the other cell. Lower is better.")
    assert summary.boards[0].rows[1].difference_from_best.low > 0
    lines, _ = export_predictions(result, {}, {})
    assert [float(json.loads(line)["prediction"]) for line in lines.splitlines()] == [*predicted]


@pytest.mark.parametrize("metric", ["mae", "spearman"])
def test_cell_that_skips_hard_items_is_not_best(run_prompts, metric):
    result = run_prompts("selective", "good", task={"type": "regression", "metrics": [metric]})
    selective = result.scores.row(0, named=True)
    assert selective["standing"] == "tied"
    assert selective["best_case"] == pytest.approx(0 if metric == "mae" else 1)
    summary = summarize_result(result)
    assert "no clear winner" in summary.conclusion
    assert any("scored as the worst value of the scale" in note for note in summary.notes)


def test_constant_predictions_are_explained(run_prompts):
    notes = summarize_result(run_prompts("constant", "good", task={"type": "regression"})).notes
    assert any("for constant, spearman is undefined" in note for note in notes)
    conclusion = summarize_result(run_prompts("constant")).conclusion
    assert "not significantly below the constant baseline" in conclusion


def test_compare_gates_on_a_rising_error_and_lists_the_largest_changes(run_prompts):
    good, poor = run_prompts("good", "poor").cells["mine"]
    verdicts = [compare_cells([(good, poor)], None, margin)[0].verdict for margin in (0.1, 2)]
    assert verdicts == ["fail", "pass"]
    (comparison,) = compare_cells([(poor, good)], None, 0)
    assert comparison.verdict == "pass" and comparison.high < 0
    assert comparison.flips.row(0)[0] == np.abs(NOISE).argmax()
    assert set(comparison.flips["winner"]) == {"B"}
    with pytest.raises(InputError, match="margin for spearman must be below 1"):
        compare_cells([(good, poor)], "spearman", 2)


@pytest.mark.parametrize(
    ("first_task", "second_task", "has_mean"),
    [
        ({"type": "regression"}, {"type": "regression"}, True),
        (BY_ERROR | {"range": [0, 5]}, BY_ERROR | {"range": [0, 5]}, True),
        (BY_ERROR, BY_ERROR, False),
        (BY_ERROR, {"type": "regression"}, False),
        ({"type": "regression"}, {"type": "number"}, False),
    ],
)
def test_only_metrics_of_one_scale_are_averaged(run_prompts, first_task, second_task, has_mean):
    dataset = DATASET | {"train": None}
    datasets = {"a": dataset | {"task": first_task}, "b": dataset | {"task": second_task}}
    summary = summarize_result(run_prompts("poor", "good", datasets=datasets))
    assert (summary.boards[0].dataset is None) == has_mean
    assert any("no mean over datasets" in note for note in summary.notes) != has_mean
    assert summary.boards[0].rows[0].label == "good"


def test_select_takes_the_cell_with_the_lowest_error(run_prompts):
    result = run_prompts("poor", "good", select={"chosen": {}})
    assert result.manifest["selections"][0]["groups"] == {"": {"small · good · 0 shots": 80}}


def test_invalid_experiments_are_rejected_before_any_call(run_prompts, mock_api):
    with pytest.raises(InputError, match=r"--stop-early: .* ranked by mae"):
        run_prompts("poor", "good", options={"stop_early": True})
    with pytest.raises(InputError, match="quadratic_kappa needs ordered `labels`"):
        run_prompts("good", task={"type": "regression", "metrics": ["quadratic_kappa"]})
    with pytest.raises(InputError, match=r"test.csv:2.*outside the `range` 0 to 1"):
        run_prompts("good", task={"type": "regression", "range": [0, 1]})
    assert mock_api.billed_count == 0
    with pytest.raises(ValueError, match="numeric `labels` must be in order"):
        Task(type="regression", labels=[1, 10, 2])


@pytest.mark.parametrize("labels", [["poor", "fair", "good", "great"], ["8", "4", "2", "1"]])
def test_ordered_labels_have_scikit_learns_kappa(in_process_project, mock_api, labels):
    gold, predicted = np.random.default_rng(0).integers(0, 4, (2, 40))
    in_process_project.write_data([(index, labels[label]) for index, label in enumerate(gold)])
    in_process_project.write_experiment(
        task={"type": "regression", "labels": labels},
        dataset={"train": None},
        prompts={"p": "{{ input }}"},
    )
    mock_api.reply_hook = lambda request: labels[predicted[int(request.prompt)]]
    scores = dict(in_process_project.run_in_process().scores["metric", "value"].rows())
    kappa = cohen_kappa_score(gold, predicted, weights="quadratic")
    assert scores["quadratic_kappa"] == pytest.approx(kappa)
    values = np.array(labels, float) if labels[0].isdigit() else np.arange(4)
    assert scores["mae"] == pytest.approx(mean_absolute_error(values[gold], values[predicted]))


def test_holdout_scores_the_cell_with_the_lowest_error(run_prompts):
    datasets = {"mine": DATASET | {"train": None, "holdout": 0.25}}
    run_prompts("poor", "good", datasets=datasets)
    result = run_prompts("poor", "good", datasets=datasets, options={"holdout": True})
    assert result.scores["prompt", "rows"].row(0) == ("good", 20)


def test_references_and_margins_are_in_the_metrics_units(run_prompts, in_process_project):
    in_process_project.write_file("published.csv", "dataset,model,mae,spearman\nmine,x,2.5,-0.2\n")
    result = run_prompts("good", "poor", references="published.csv")
    assert result.manifest["references"][0]["scores"] == {"mae": 2.5, "spearman": -0.2}
    cells = "runs/study:prompt=good", "runs/study:prompt=poor"
    output = in_process_project.run_cli("compare", *cells, "--margin", "1.5").stdout
    assert "PASS: B is not more than 1.5 above A." in output
    assert "accuracy" not in in_process_project.run_cli("plan", "e.yaml").stdout
