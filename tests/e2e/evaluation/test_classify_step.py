"""The `classify` step: a baseline that is trained on the pool, and whose label other steps read."""

import pytest

import evalfleet
from tests.support.project import DATASET, MODEL, make_headlines

STEP = {"classify": "{{ input }}", "label": "row.kind", "model": "baseline/tfidf"}
HEADER = ("title", "label", "kind")
ROUTER = {"by": "steps.kind", "cases": {"hard": "{{ steps.reply }}", "easy": "no"}}


def add_kinds(rows):
    return [(title, label, "hard" if label == "clickbait" else "easy") for title, label in rows]


@pytest.fixture(autouse=True)
def write_training_data(project):
    project.write_data(add_kinds(make_headlines(12, 1000)), "train.csv", HEADER)


def test_predicted_label_routes_items_that_have_no_such_column(in_process_project, mock_api):
    in_process_project.write_experiment(steps={"kind": STEP, "answer": ROUTER})
    plan = evalfleet.plan("e.yaml")
    assert plan.calls == 1 + 10
    result = in_process_project.run_in_process()
    assert set(result.answers.select("gold", "steps.kind").rows()) == {
        ("clickbait", "hard"),
        ("news", "easy"),
    }
    assert (mock_api.request_count, result.manifest["calls"]["bought"]) == (10, 11)

    # Copies of the test items are not trained on, so the training request is unchanged.
    copies = [(title, label, "other") for title, label in make_headlines(20)]
    in_process_project.write_data(add_kinds(make_headlines(12, 1000)) + copies, "train.csv", HEADER)
    assert evalfleet.plan("e.yaml").to_send == 0
    export = in_process_project.run_cli("cache", "export", "a.jsonl", "--run", "runs/study")
    assert "11 answers" in export.stdout


def test_step_equals_the_same_baseline_among_models_on_a_fleet(project, redis_server):
    project.write_experiment(
        prompts={},
        models={"answer": "baseline/tfidf", "unused": MODEL},
        steps={"answer": STEP | {"label": "gold"}},
    )
    project.start_worker(redis_server.url)
    project.run_experiment("--redis", redis_server.url)
    assert project.read_answers()["correct"].to_list() == [True] * 40
    assert project.read_manifest()["calls"]["total"] == 1


@pytest.mark.parametrize(
    ("step", "dataset", "message"),
    [
        ({}, {"train": None}, "has nothing to train on"),
        ({"label": None}, {}, "`classify` needs `label`"),
        ({"label": "row.knd"}, {}, "knd"),
        ({"label": "input"}, {}, "12 distinct values in the 12 rows"),
        ({"label": "''"}, {}, "`label` is empty for the item at train.csv"),
        ({"label": "steps.reply"}, {}, "cannot read steps"),
        ({"classify": "input"}, {}, "is a template of the text"),
        ({"classify": "{{ row.label }}"}, {}, "gives the answer away"),
        ({"classify": "{{ input }} {{ gold }}"}, {}, "gives the answer away"),
        ({"model": MODEL}, {}, "`classify` needs a baseline"),
        ({"model": {"id": "baseline/tfidf", "train_sizes": 5}}, {}, "no `train_sizes`"),
        ({"classify": None, "label": None, "prompt": "{{ input }}"}, {}, "only with `classify`"),
    ],
)
def test_invalid_step_is_rejected_before_any_request(project, mock_api, step, dataset, message):
    project.write_experiment(
        steps={"kind": STEP | step, "answer": ROUTER}, datasets={"mine": DATASET | dataset}
    )
    assert message in project.run_experiment(status=2).stderr
    assert mock_api.request_count == 0
