"""`score` and `export`, and agreement with the SemEval-2023 Task 5 evaluator."""

import asyncio
import json
from pathlib import Path

import pytest

import evalfleet
from evalfleet.execution.runner import ExecutionOptions, ExperimentRunner
from evalfleet_scheduler.config.compiler import GridOptions, compile_experiment
from tests.support.project import make_headlines

SPOILING_DIRECTORY = Path(__file__).parents[3] / "examples/spoiling"


def to_json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def reference_data(shared_data_directory, in_process_project, monkeypatch):
    nltk_directory = shared_data_directory / "webis22-checks/nltk_data"
    in_process_project.env["NLTK_DATA"] = str(nltk_directory)
    monkeypatch.setattr("nltk.data.path", [str(nltk_directory)])
    return shared_data_directory / "webis22-checks"


def test_exported_predictions_score_the_same_as_the_run(in_process_project, mock_api):
    run_scores = in_process_project.run_in_process().scores["value"].to_list()
    in_process_project.run_cli(
        "export", "runs/study", "title=input", "guess=prediction", "--out", "run.jsonl"
    )
    mock_api.close()
    in_process_project.run_cli("score", "e.yaml", "run.jsonl")
    assert in_process_project.read_scores("runs/study-scored")["value"].to_list() == pytest.approx(
        run_scores
    )


def test_rows_are_matched_by_id_and_missing_ones_are_wrong(in_process_project):
    in_process_project.write_experiment(models={}, prompts={})
    in_process_project.write_file("p.csv", "Row;Prediction\n19.0;No\n0;YES\n1;no\n")
    result = evalfleet.score("e.yaml", "p.csv")
    assert result.scores["value"][0] == 2 / 20
    assert "no prediction for 17 rows" in result.manifest["notes"][1]
    in_process_project.write_file("p.txt", "".join(f"{label}\n" for _, label in make_headlines(20)))
    assert evalfleet.score("e.yaml", "p.txt").scores["value"][0] == 1


@pytest.mark.parametrize("id_column", ["Ticket", "id", "Post ID"])
def test_shuffled_rows_are_matched_by_inferred_id_column(in_process_project, id_column):
    rows = [(title, gold, f"t{n}") for n, (title, gold) in enumerate(make_headlines(6))]
    in_process_project.write_data(rows, header=("title", "label", "ticket"))
    in_process_project.write_file(
        "p.csv", f"{id_column},pred\n" + "".join(f"{n},{gold}\n" for _, gold, n in rows[::-1])
    )
    assert evalfleet.score("e.yaml", "p.csv").scores["value"][0] == 1


@pytest.mark.parametrize("labels", [["0", "1"], ["0.0", "1.0"]])
def test_integers_written_as_floats_match(in_process_project, labels):
    in_process_project.write_data(zip("ab", labels, strict=True))
    in_process_project.write_experiment(
        task={"type": "classify", "labels": labels}, dataset={"train": None}
    )
    in_process_project.write_file("p.csv", "row,prediction\n0.0,0.0\n1.0,1.0\n")
    assert evalfleet.score("e.yaml", "p.csv").scores["value"][0] == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("row,prediction\n20,yes\n", "p.csv:2: no row of"),
        ("row,prediction\n1,yes\n1,no\n", "p.csv:3: another prediction"),
        ("id,prediction\n7,yes\n", "no single other"),
        ("prediction\nyes\n", "has 1 predictions and"),
        ("row,label,guess\n0,clickbait,news\n", "specify with --column"),
        ("row,prediction,finish\n0,yes,stop\n1,no,aborted\n", "p.csv:3: unknown finish reason"),
        ("row,prediction,finish\n1,yes,stop\n1,yes,length\n", "p.csv:3: another prediction"),
        ("row,finish_reason\n1,stop\n", "specify with --column"),
        ("row,a,b\n1,yes,no\n", "specify with --column"),
    ],
)
def test_misaligned_predictions_are_rejected(in_process_project, content, message):
    in_process_project.write_file("p.csv", content)
    with pytest.raises(evalfleet.InputError, match=message):
        evalfleet.score("e.yaml", "p.csv")


FINISH_STATUSES = {
    "stop": "ok",
    "end_turn": "ok",
    "eos": "ok",
    "": "ok",
    "FinishReason.STOP": "ok",
    "length": "truncated",
    "max_tokens": "truncated",
    "MAX_TOKENS": "truncated",
    "content_filter": "refused",
    "content_filter: RECITATION": "refused",
    "refusal": "refused",
    "SAFETY": "refused",
}


@pytest.mark.parametrize("column", ["finish_reason", "Finish", "stop_reason", "why"])
def test_finish_reasons_give_the_statuses_of_a_run(in_process_project, column):
    in_process_project.write_data([(f"item {n}", "Paris") for n in range(len(FINISH_STATUSES))])
    in_process_project.write_experiment(task={"type": "text"}, dataset={"train": None})
    in_process_project.write_data(
        [(finish, "Paris") for finish in FINISH_STATUSES], "p.csv", (column, "guess")
    )
    finish_column = "why" if column == "why" else None
    options = GridOptions.for_scoring(
        ["p.csv"], None, None, None, None, finish_column=finish_column
    )
    (result,) = asyncio.run(
        ExperimentRunner(compile_experiment("e.yaml", options), ExecutionOptions()).execute()
    )
    assert result.answers["status"].to_list() == list(FINISH_STATUSES.values())
    assert result.scores["value"][0] == pytest.approx(5 / 12)


def test_a_finish_column_that_the_data_shares_is_not_the_id(in_process_project):
    in_process_project.write_data(
        [("a", "news", "stop"), ("b", "clickbait", "eos")], header=("title", "label", "finish")
    )
    in_process_project.write_file("p.csv", "finish,guess\neos,news\nstop,clickbait\n")
    assert evalfleet.score("e.yaml", "p.csv").scores["value"][0] == 1


def test_a_gold_column_named_finish_holds_predictions(in_process_project):
    in_process_project.write_data([("a", "matte"), ("b", "gloss")], header=("title", "finish"))
    task = {"type": "classify", "labels": ["matte", "gloss"]}
    in_process_project.write_experiment(task=task, dataset={"gold": "finish", "train": None})
    in_process_project.write_file("p.csv", "row,finish\n0,matte\n1,matte\n")
    assert evalfleet.score("e.yaml", "p.csv").scores["value"][0] == 0.5


def score_case(project, case, task):
    rows = [{"id": n, "post": f"post {n}", "gold": gold} for n, gold in enumerate(case["truth"])]
    project.write_file("d.jsonl", to_json_lines(rows))
    project.write_file(
        "p.jsonl",
        to_json_lines({"id": n, "gold": prediction} for n, prediction in enumerate(case["pred"])),
    )
    datasets = {"d": {"test": "d.jsonl", "input": "post", "gold": "gold"}}
    project.write_experiment(task=task, datasets=datasets)
    return evalfleet.score("e.yaml", "p.jsonl").scores["value"].to_list()


def test_semeval_bleu_equals_hand_computed_values(project):
    project.write_file("nltk/corpora/stopwords/english", "the\n")
    for name in ("abbrev_types.txt", "collocations.tab", "ortho_context.tab", "sent_starters.txt"):
        project.write_file(f"nltk/tokenizers/punkt_tab/english/{name}", "")
    project.write_file(
        "d.jsonl", to_json_lines([{"post": "p", "gold": ["red fox,", "the red fox"]}])
    )
    project.write_file("p.txt", "The red fox\n")
    datasets = {"d": {"test": "d.jsonl", "input": "post", "gold": "gold"}}
    project.write_experiment(
        task={"type": "text", "metrics": ["semeval_bleu", "token_f1"]}, datasets=datasets
    )
    project.write_file("q.txt", "the red, fox!\n")
    project.run_cli("score", "e.yaml", "p.txt", "q.txt", NLTK_DATA=str(project.directory / "nltk"))
    bleu = project.read_scores("runs/study-scored").filter(metric="semeval_bleu")["value"]
    # `The` is no stop word, so p has no trigram in common; q is correct, at half the length.
    assert bleu.to_list() == pytest.approx([0, 2.718281828**-1])


def test_semeval_baseline_reproduces_published_score(
    reference_data, in_process_project, shared_data_directory
):
    run = reference_data / "naive-baseline-validation/run.jsonl"
    in_process_project.run_cli(
        "score",
        SPOILING_DIRECTORY / "experiment.yaml",
        run,
        "--data",
        shared_data_directory,
        "--out",
        "out",
    )
    assert in_process_project.read_scores("out")["value"][0] == pytest.approx(
        0.021110111599912024, abs=1e-15
    )


def test_per_item_bleu_equals_official_evaluator(
    reference_data, in_process_project, shared_data_directory
):
    runs = ["naive-baseline-validation/run.jsonl", "unscored-runs/aryonmt_run.jsonl"]
    in_process_project.run_cli(
        "score",
        SPOILING_DIRECTORY / "experiment.yaml",
        *(reference_data / run for run in runs),
        "--data",
        shared_data_directory,
        "--out",
        "out",
    )
    expected = [
        json.loads(line)["bleu"] for line in (reference_data / "per-item-bleu.jsonl").open()
    ]
    assert in_process_project.read_answers("out")["score_semeval_bleu"].to_list() == pytest.approx(
        expected, abs=1e-12
    )


def test_scores_equal_official_evaluator_test_cases(reference_data, in_process_project):
    cases = json.loads((reference_data / "approval-cases.json").read_text())
    task = {"type": "classify", "labels": ["phrase", "passage", "multi"]}
    for case in cases["task1"]:
        scores = score_case(in_process_project, case, task | {"metrics": ["balanced_accuracy"]})
        assert scores == pytest.approx([case["balanced-accuracy"]])
    for case in cases["task2"]:
        scores = score_case(
            in_process_project, case, {"type": "text", "metrics": ["semeval_bleu", "bertscore"]}
        )
        assert scores == pytest.approx([case["bleu"], case["bertscore"]], abs=1e-6)


def test_empty_prediction_is_no_answer_but_a_missing_one_is_wrong(in_process_project):
    golds = {"a": ["Oslo"], "b": [], "c": [], "d": ["Lima"]}
    rows = [{"id": key, "post": f"post {key}", "gold": gold} for key, gold in golds.items()]
    in_process_project.write_file("d.jsonl", to_json_lines(rows))
    in_process_project.write_file("p.json", json.dumps({"a": "Oslo", "b": "", "d": ""}))
    dataset = {"test": "d.jsonl", "input": "post", "gold": "gold", "empty_gold": "keep"}
    in_process_project.write_experiment(task={"type": "text"}, datasets={"d": dataset})
    answers = evalfleet.score("e.yaml", "p.json").answers.sort("row")
    assert answers["score_exact_match"].to_list() == [1, 1, 0, 0]
