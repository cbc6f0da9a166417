"""Multilabel tasks, and choice items with several right options, from a file to a result."""

import json
import re

import pytest

import evalfleet
from evalfleet_schemas.errors import InputError

OPTIONS = ["copper", "glass", "silver", "wood"]


def write_lines(project, name, rows):
    project.write_file(name, "".join(json.dumps(row) + "\n" for row in rows))


def build_experiment(project, golds, task, **dataset):
    rows = [
        {"id": index, "text": f"Item {index}", "answer": gold, "choices": OPTIONS}
        for index, gold in enumerate(golds)
    ]
    write_lines(project, "d.jsonl", rows)
    dataset |= {"test": "d.jsonl", "input": "text", "gold": "answer"}
    if task["type"] == "choice":
        dataset["options"] = "choices"
    return {"name": "sets", "task": task, "datasets": {"d": dataset}}


def score_predictions(project, experiment, predictions, out="out"):
    rows = [{"id": index, "prediction": value} for index, value in enumerate(predictions)]
    write_lines(project, "p.jsonl", rows)
    return evalfleet.score(experiment, "p.jsonl", out=out)


@pytest.mark.parametrize(
    "golds",
    [
        ["CA", "B", "D"],
        ["A, C", "(B)", "D"],
        [["C", "A"], ["B"], "D"],
        [[2, 0], [1], [3]],
        ["1,3", "2", "4"],
        [["silver", "Copper"], ["glass"], ["wood"]],
        ["copper; silver", "glass", "wood"],
    ],
)
def test_several_right_options_are_scored_as_a_set(in_process_project, golds):
    experiment = build_experiment(in_process_project, golds, {"type": "choice"})
    result = score_predictions(in_process_project, experiment, [["A", "C"], "B and C", "D"])
    rows = result.answers.sort("row").select("gold", "prediction", "correct").rows()
    assert rows == [("AC", "AC", True), ("B", "BC", False), ("D", "D", True)]


def test_two_letters_are_unparsed_without_such_items(in_process_project):
    experiment = build_experiment(in_process_project, ["A", "B"], {"type": "choice"})
    result = score_predictions(in_process_project, experiment, ["AC", "B and C"])
    assert result.answers["status"].to_list() == ["unparsed"] * 2


@pytest.mark.parametrize("gold", ["AF", "AA", "bad"])
def test_invalid_set_is_an_error(in_process_project, gold):
    experiment = build_experiment(in_process_project, ["AC", "B", gold], {"type": "choice"})
    with pytest.raises(InputError, match=f"'{gold}' is not the letter"):
        score_predictions(in_process_project, experiment, ["A"] * 3)


def test_shuffled_sets_in_examples_export_and_compare(in_process_project, mock_api):
    project = in_process_project
    experiment = build_experiment(project, ["AC"] * 6, {"type": "choice", "shuffle": True})
    experiment |= {"models": {"m": "myhost/m"}, "shots": [1]}
    experiment["prompts"] = {"p": {"user": "{{ input }}\n{{ options }}"}}

    def name_metals(text):
        return re.findall(r"([A-D])\. (?:copper|silver)", text)[-2:]

    prompts = []
    mock_api.reply_hook = lambda request: (
        prompts.append(request.prompt) or " and ".join(name_metals(request.prompt))
    )
    for seed in (1, 2):
        result = evalfleet.run(experiment | {"seeds": [seed]}, out=f"run{seed}")
        assert result.scores["value"][0] == 1 and result.answers["gold"].n_unique() > 1
    example = re.search(r"(.*)\b([A-D], [A-D])\b", prompts[0], re.S)
    assert example[2] == ", ".join(name_metals(example[1]))
    project.run_cli("export", "run1", "guess=prediction", "--out", "e.jsonl")
    exported = (project.directory / "e.jsonl").read_text().splitlines()
    assert [sorted(json.loads(line)["guess"]) for line in exported] == [["copper", "silver"]] * 6
    assert "one side only" not in project.run_cli("compare", "run1", "run2").stdout


def test_predictions_in_the_gold_notation(in_process_project):
    task = {"type": "multilabel", "labels": ["a", "b", "c"]}
    golds = ["0/2", "1", "", "2", "1"]
    experiment = build_experiment(in_process_project, golds, task, separator="/", empty_gold="keep")
    result = score_predictions(
        in_process_project, experiment, ["2/0", "b and c", "", [0, 0, 1], "7"]
    )
    predictions = result.answers.sort("row")["prediction"].to_list()
    assert predictions == ['["a", "c"]', '["b", "c"]', "[]", '["c"]', None]
    assert result.scores["value"].to_list() == pytest.approx([0.8, (1 + 2 / 3 + 0.8) / 3, 0.6])


def test_compare_pairs_runs_that_order_labels_differently(in_process_project):
    for out, labels in (("ab", ["a", "b"]), ("ba", ["b", "a"])):
        task = {"type": "multilabel", "labels": labels, "metrics": ["macro_f1"]}
        golds = [["a", "b"], ["a"], []]
        experiment = build_experiment(in_process_project, golds, task, empty_gold="skip")
        result = score_predictions(in_process_project, experiment, ["a", "a", "b"], out)
        assert result.answers.height == 2
    output = in_process_project.run_cli("compare", "ab", "ba").stdout
    assert "one side only" not in output and output.count("0.500") == 2


def test_extractor_reads_a_set_of_options(in_process_project, mock_api):
    task = {"type": "choice", "extractor": "myhost/small"}
    experiment = build_experiment(in_process_project, ["AC", "B"], task)
    mock_api.reply_hook = lambda request: "A, C" if "all options" in request.prompt else "A"
    result = score_predictions(in_process_project, experiment, ["The two metals", "B"])
    assert result.answers.sort("row")["prediction"].to_list() == ["AC", "B"]


def test_init_asks_for_several_letters(in_process_project):
    build_experiment(in_process_project, ["AC", "B", "BD"], {"type": "choice"})
    in_process_project.run_cli("init", "d.jsonl", "--model", "myhost/a", "--out", "new.yaml")
    experiment_text = (in_process_project.directory / "new.yaml").read_text()
    assert "Reply with the letters alone." in experiment_text
