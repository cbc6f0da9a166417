"""A name that equals a working or output column either works or is rejected before any request."""

import math
import re

import polars as pl
import pytest

import evalfleet
from evalfleet_scheduler.config.compiler import GridOptions, compile_experiment
from evalfleet_scheduler.grid.reserved_names import is_reserved_axis_name
from evalfleet_tasks.registry import METRICS
from tests.support.project import DATASET, MODEL, PRICE, TASK, make_headlines

LOGPROBS_MODEL = MODEL | {"params": MODEL["params"] | {"logprobs": True}, "price": PRICE}
JUDGE = {"rubric": "Fine?", "model": MODEL}
# Names in the experiments' internal mappings, which are no frame's columns.
NON_COLUMN_NAMES = {"varied", "answered", "predicted", "len", "count", "literal", "*", "^.*$"}


def make_reply(request):
    if request.prompt.startswith("Grade"):
        return "Verdict: pass"
    word, alternative = ("yes", "no") if request.item_text.startswith("bait") else ("no", "yes")
    top_logprobs = [
        {"token": word, "logprob": math.log(0.9)},
        {"token": alternative, "logprob": math.log(0.1)},
    ]
    return {
        "content": word,
        "logprobs": {"content": [top_logprobs[0] | {"top_logprobs": top_logprobs}]},
    }


@pytest.fixture(autouse=True)
def install_reply_hook(mock_api):
    mock_api.reply_hook = make_reply


def build_experiments(vary=(), steps=()):
    """Return experiments that together use every join: without steps, and with them."""
    common = {
        "name": "study",
        "datasets": {"mine": DATASET | {"by": "label", "cluster": "title"}},
        "prompts": {"p": "Input: {{ input }}"},
        "seeds": [1, 2],
        "select": {"best": {}},
    }
    model = LOGPROBS_MODEL | {"vary": {name: [1] for name in vary}}
    models = {"a": model, "b": LOGPROBS_MODEL}
    without_steps = common | {"task": TASK, "models": models, "threshold": ["none", "fitted"]}
    named_steps = {name: {"variants": {"only": "-"}} for name in steps}
    step_references = "".join(f"{{{{ steps.{name} }}}}" for name in ("shown", *steps))
    with_steps = common | {
        "task": TASK | {"extractor": "myhost/reader"},
        "models": {"a": model, "b": LOGPROBS_MODEL},
        "prompts": {"p": step_references + "\nInput: {{ input }}"},
        "steps": named_steps | {"shown": "-", "fine": JUDGE},
    }
    return without_steps, with_steps


def record_column_names(monkeypatch):
    """Return the column names of every frame that the two experiments' runs create."""
    names, create_frame = set(NON_COLUMN_NAMES), pl.DataFrame._from_pydf

    def record_columns(frame):
        names.update(frame.columns())
        return create_frame(frame)

    with monkeypatch.context() as patch:
        patch.setattr(pl.DataFrame, "_from_pydf", staticmethod(record_columns))
        for experiment in build_experiments():
            result = evalfleet.run(experiment, progress=False)
            for frame in (result.answers, result.scores, result.classes, result.parts):
                names.update(frame.columns)
    return names


def is_accepted(experiment):
    try:
        compile_experiment(experiment, GridOptions(limit=1))
    except evalfleet.InputError:
        return False
    return True


def test_axis_named_like_any_column_works_or_is_rejected(in_process_project, monkeypatch):
    names = record_column_names(monkeypatch)
    assert {"_binding", "logprobs", "_content_hash", "cutoff", "fit_status", "seed_sd"} <= names
    experiment = evalfleet.Experiment.model_validate(build_experiments()[1])
    names = sorted(name for name in names if not is_reserved_axis_name(name, experiment))
    names.append("source")
    assert {"logprobs", "service_tier"} <= set(names)
    steps = [name for name in names if re.fullmatch(r"[a-z]\w*", name) and name != "fine"]
    cases = [(experiment, names, "1") for experiment in build_experiments(vary=names)]
    cases.append((build_experiments(steps=steps)[1], steps, "only"))
    for experiment, axes, value in cases:
        result = evalfleet.run(experiment, progress=False)
        assert result.complete, (result.manifest["failures"], result.manifest["stopped"])
        for frame in (result.answers, result.scores, result.classes, result.parts):
            values = frame.filter(model="a").select(axes).unique().to_dicts()
            assert values == [dict.fromkeys(axes, value)]
        assert set(result.scores.filter(metric="accuracy", model="a")["value"]) == {1}


@pytest.mark.parametrize("steps", [{}, {"answer": "{{ steps.reply }}"}])
def test_parameters_named_like_working_columns_can_be_varied(in_process_project, mock_api, steps):
    vary = {"logprobs": [True, False], "max_tokens": [8, 16], "service_tier": ["auto", "flex"]}
    in_process_project.write_experiment(model={"vary": vary}, steps=steps)
    scores = in_process_project.run_in_process(stop_early=True).scores.filter(metric="accuracy")
    assert scores.select(list(vary)).n_unique() == 8 and set(scores["value"]) == {1}
    assert (set(scores["logprobs"]), mock_api.request_count) == ({"true", "false"}, 160)


@pytest.mark.parametrize("name", ["probability", "seed_sd", "score_fine", "varied"])
def test_reserved_axis_name_is_rejected(in_process_project, name):
    for experiment in (build_experiments(vary=[name])[0], build_experiments(steps=[name])[1]):
        with pytest.raises(evalfleet.InputError, match=f"{name}: an output column has this name"):
            evalfleet.plan(experiment)


@pytest.mark.parametrize("task", [TASK, {"type": "text"}])
def test_judge_named_like_any_metric_works_or_is_rejected(in_process_project, task):
    metrics = {name for names in METRICS.values() for name in names}
    names = metrics | {"gold", "answered", "predicted", "probabilities", "prediction", "source"}
    experiment = build_experiments()[1] | {"task": task, "prompts": {"p": "Input: {{ input }}"}}
    experiment |= {"seeds": [1], "select": {}, "models": {"a": LOGPROBS_MODEL}}
    judges = [name for name in sorted(names) if is_accepted(experiment | {"steps": {name: JUDGE}})]
    assert "valid" in judges
    steps = dict.fromkeys(judges, JUDGE)
    scores = evalfleet.run(experiment | {"steps": steps}, progress=False).scores
    assert scores.select("metric", "value").rows()[: len(judges)] == [(name, 1) for name in judges]


def test_data_columns_and_selections_may_have_any_name(in_process_project):
    names = ["row", "gold", "source", "logprobs", "index", "prediction", "dataset", "^.*$"]
    in_process_project.write_data(
        [(*row, *names) for row in make_headlines(20)], header=("title", "label", *names)
    )
    in_process_project.write_experiment(shots=[0, 1], select={name: {} for name in names})
    result = in_process_project.run_in_process()
    assert result.scores.filter(metric="accuracy")["value"].to_list() == [1] * (2 + len(names))
    assert result.items.row(0, named=True)["data.source"] == "source"
