"""The conclusion, `export` and the gate when answers are missing, unusable or unpaired."""

import json
from dataclasses import replace

import polars as pl
import pytest

from evalfleet.cli.output import format_result
from evalfleet_collector import comparison
from evalfleet_collector.report.summary import summarize_result
from evalfleet_collector.report.text_formats import render_json, render_markdown
from evalfleet_collector.results.export import export_predictions
from evalfleet_schemas.errors import InputError
from tests.support.mock_api.server import NO, YES, make_error_response
from tests.support.project import DATASET, MODEL, PROMPT, TASK, make_headlines

PROMPTS = {name: f"{name} {PROMPT}" for name in ("first", "second")}
UNPARSABLE_REPLY = "Hmm."


def get_item_number(request):
    return int(request.item_text.split()[1])


def configure_replies(mock_api, wrong=None, unparsed=None, failed=None):
    """Each argument maps a prompt's name to item numbers_by_prompt."""

    def is_listed(numbers_by_prompt, request):
        return get_item_number(request) in (numbers_by_prompt or {}).get(
            request.prompt.split()[0], ()
        )

    def make_reply(request):
        if is_listed(unparsed, request):
            return UNPARSABLE_REPLY
        return YES if request.item_text.startswith("bait") != is_listed(wrong, request) else NO

    mock_api.reply_hook = make_reply
    mock_api.fault_hook = lambda request: (
        make_error_response(400) if is_listed(failed, request) else None
    )


@pytest.fixture(autouse=True)
def two_prompts(in_process_project):
    in_process_project.write_data(make_headlines(100))
    in_process_project.write_experiment(prompts=PROMPTS)


def test_one_failed_request_leaves_the_stronger_cell_best(in_process_project, mock_api):
    configure_replies(
        mock_api, wrong={"first": range(40), "second": range(5)}, failed={"second": [99]}
    )
    result = in_process_project.run_in_process()
    scores = result.scores.filter(metric="accuracy").select("prompt", "standing", "complete")
    assert scores.rows() == [("first", "worse", True), ("second", "best", False)]
    output = "\n".join(format_result(result))
    assert "second is best" in output and "The best cell is incomplete, with 1 of" in output
    assert "0.596 vs 0.949 on 99 items" in output
    assert "0.596 vs 0.949 on 99 items" in (result.folder / "report.html").read_text("utf-8")
    with pytest.raises(InputError, match=r"the best cell, .*second.* is incomplete"):
        export_predictions(result, {}, {})
    assert "first" in export_predictions(result, {"prompt": "first"}, {})[1]


def test_one_unparsed_verdict_leaves_the_stronger_cell_best(in_process_project, mock_api):
    in_process_project.write_data(make_headlines(30))
    prompts = {name: name + " {{ input }}" for name in PROMPTS}
    judge = {"quality": {"rubric": "Is it good?", "model": MODEL}}
    in_process_project.write_experiment(task={"type": "text"}, prompts=prompts, steps=judge)

    def make_reply(request):
        if not request.prompt.startswith("Grade"):
            return request.prompt.upper() + "!"
        if "SECOND BAIT 1!" in request.prompt:
            return UNPARSABLE_REPLY
        return "fail" if "FIRST BAIT" in request.prompt else "pass"

    mock_api.reply_hook = make_reply
    scores = (
        in_process_project.run_in_process()
        .scores.filter(metric="quality")
        .select("prompt", "standing", "rows")
    )
    assert scores.rows() == [("first", "worse", 30), ("second", "best", 29)]


def test_overall_ranking_and_select_use_the_stronger_incomplete_cell(in_process_project, mock_api):
    in_process_project.write_data(make_headlines(60), "few.csv")
    datasets = {"a": DATASET, "b": DATASET | {"test": "few.csv"}}
    in_process_project.write_experiment(
        prompts=PROMPTS, datasets=datasets, select={"chosen": {"by": "1"}}
    )
    configure_replies(
        mock_api, wrong={"first": range(40), "second": range(5)}, failed={"second": [99]}
    )
    result = in_process_project.run_in_process()
    overall = summarize_result(result).boards[0]
    standings = {row.setting["prompt"]: row.standing for row in overall.rows}
    assert standings == {"second": "best", None: "tied", "first": "worse"}
    chosen = result.scores.filter(dataset="a", selected="chosen", metric="accuracy")
    assert chosen.select("value", "complete").row(0) == (pytest.approx(94 / 99), False)


def test_export_is_rejected_while_an_incomplete_cell_is_ahead(in_process_project, mock_api):
    configure_replies(mock_api, wrong={"first": range(2)}, failed={"second": range(10, 100)})
    with pytest.raises(InputError, match=r"second.* is incomplete, and ahead of .* the 10 items"):
        export_predictions(in_process_project.run_in_process(), {}, {})


def test_no_winner_is_named_if_unparsed_replies_could_change_the_ranking(
    in_process_project, mock_api
):
    configure_replies(mock_api, wrong={"first": range(10)}, unparsed={"second": range(40, 100)})
    result = in_process_project.run_in_process()
    summary = summarize_result(result)
    output = "\n".join(format_result(result))
    html = (result.folder / "report.html").read_text("utf-8")
    for text in (output, html, render_markdown(summary), render_json(summary)):
        assert "no clear winner" in text and "significantly ahead" not in text
        assert "second would have accuracy 1.000 with its 60 unparsed replies" in text
    assert json.loads(render_json(summary))["boards"][0]["winner"] is None
    assert (
        "`task.extractor`" in output and "no clear winner" in export_predictions(result, {}, {})[1]
    )
    scores = in_process_project.read_scores().filter(metric="accuracy", prompt="second")
    assert scores.select("value", "standing", "p", "best_case").row(0) == (0.4, "tied", 1, 1)


def test_few_unparsed_replies_leave_a_clear_winner(in_process_project, mock_api):
    configure_replies(mock_api, wrong={"second": range(40)}, unparsed={"second": range(40, 45)})
    summary = summarize_result(in_process_project.run_in_process())
    assert "significantly ahead" in summary.conclusion and "unparsed" not in summary.conclusion
    assert summary.boards[0].winner == "first"


def test_single_cell_and_its_holdout_state_the_best_case(in_process_project, mock_api):
    in_process_project.write_experiment(
        prompts={"first": PROMPTS["first"]}, dataset={"holdout": 0.4}
    )
    configure_replies(mock_api, unparsed={"first": range(50)})
    output = in_process_project.run_cli("run", "e.yaml", "--holdout").stdout
    assert output.count("would have accuracy 1.000") == 2 and "winner" not in output


@pytest.mark.parametrize("metric", ["bleu", "chrf", "token_f1", "rougeL"])
def test_best_case_of_text_metric_equals_score_of_gold_text(in_process_project, mock_api, metric):
    golds = [f"the {n} quick foxes jump over{' a' * (n % 5)} dog" for n in range(20)]
    in_process_project.write_data([(f"item {n}", gold) for n, gold in enumerate(golds)])
    task = {"type": "text", "metrics": [metric]}
    in_process_project.write_experiment(task=task, prompts=PROMPTS, dataset={"train": None})

    def make_reply(request):
        if get_item_number(request) < 8:
            return "the quick foxes jump over a cat"
        return (
            golds[get_item_number(request)] if request.prompt.startswith("first") else "<think>so"
        )

    mock_api.reply_hook = make_reply
    parsed_scores, truncated_scores = in_process_project.run_in_process().scores.to_dicts()
    assert (
        truncated_scores["truncated"] == 12
        and truncated_scores["value"] < parsed_scores["value"] < 1
    )
    assert (truncated_scores["best_case"], truncated_scores["standing"]) == (
        pytest.approx(parsed_scores["value"]),
        "tied",
    )


def compare_runs(first, second, margin, metric=None):
    cell_pairs = comparison.match_cells(
        comparison.select_cells(first, {}), comparison.select_cells(second, {})
    )
    (cell_comparison,) = comparison.compare_cells(cell_pairs, metric, margin)
    return cell_comparison.verdict, " ".join(cell_comparison.notes)


@pytest.mark.parametrize("column", ["input", "gold"])
def test_gate_is_inconclusive_with_too_many_unpaired_items(in_process_project, mock_api, column):
    in_process_project.write_data(make_headlines(400))
    configure_replies(mock_api, wrong={"second": range(200, 400)})
    baseline, regressed = (
        in_process_project.run_in_process(only={"prompt": name}) for name in PROMPTS
    )

    def edit_rows(result, count):
        edited = pl.col("input") + "!" if column == "input" else pl.lit("news")
        rows = pl.when(pl.col("row") < count).then(edited).otherwise(column).alias(column)
        return replace(result, answers=result.answers.with_columns(rows))

    for other, count, margin, expected in [
        (baseline, 170, 0.5, "inconclusive"),
        (regressed, 170, 0.05, "inconclusive"),
        (baseline, 21, 0.2, "inconclusive"),
        (baseline, 20, 0.2, "pass"),
        (baseline, 16, 0.02, "inconclusive"),  # 4% of the items could hide twice the margin
        (baseline, 4, 0.02, "pass"),
        (regressed, 16, 0.02, "fail"),
    ]:
        verdict, notes = compare_runs(baseline, edit_rows(other, count), margin)
        assert verdict == expected
        assert (f"only {400 - count} of the smaller side's" in notes) == (verdict == "inconclusive")
    subset = in_process_project.run_in_process(only={"prompt": "first"}, limit=100)
    assert compare_runs(baseline, subset, 0.1)[0] == "pass"


def test_gate_does_not_pass_with_items_unparsed_on_both_sides(in_process_project, mock_api):
    configure_replies(mock_api, unparsed=dict.fromkeys(PROMPTS, range(85)))
    first, second = (in_process_project.run_in_process(only={"prompt": name}) for name in PROMPTS)
    verdict, notes = compare_runs(first, second, 0.1)
    assert verdict == "inconclusive" and "85 of 100 items are unparsed or truncated" in notes
    configure_replies(mock_api)
    readable = in_process_project.run_in_process(only={"prompt": "first"}, fresh="again")
    assert compare_runs(readable, second, 0.1)[0] == "fail"


def test_gate_does_not_pass_with_metric_missing_on_many_items(in_process_project, mock_api):
    task = TASK | {"metrics": ["accuracy", "roc_auc"]}
    in_process_project.write_experiment(
        prompts=PROMPTS, task=task, model={"params": {"logprobs": True}}
    )

    def add_probabilities(result):
        probabilities = pl.concat_list(pl.col("gold") == "clickbait", pl.col("gold") == "news")
        probabilities = pl.when(pl.col("row") % 2 == 0).then(
            probabilities.cast(pl.List(pl.Float64))
        )
        return replace(result, answers=result.answers.with_columns(probabilities=probabilities))

    first, second = (
        add_probabilities(in_process_project.run_in_process(only={"prompt": name}))
        for name in PROMPTS
    )
    verdict, notes = compare_runs(first, second, 0.3, "roc_auc")
    assert verdict == "inconclusive" and "50 items have no roc_auc" in notes


def test_dataset_on_one_side_only_is_an_error(in_process_project):
    in_process_project.write_experiment(datasets={"a": DATASET})
    one_dataset_result = in_process_project.run_in_process()
    in_process_project.write_experiment(datasets={"a": DATASET, "b": DATASET})
    two_dataset_result = in_process_project.run_in_process()
    for sides, name in (
        ((one_dataset_result, two_dataset_result), "B"),
        ((two_dataset_result, one_dataset_result), "A"),
    ):
        with pytest.raises(InputError, match=f"dataset=b is on one side only, {name}"):
            compare_runs(*sides, 0.1)
