"""Runs with `task.extractor`."""

import pytest
import yaml

import evalfleet
from tests.support.mock_api.server import make_error_response
from tests.support.project import DATASET, MODEL, PRICE, TASK, make_headlines

EXTRACTOR = MODEL | {"id": "myhost/reader", "price": PRICE}
EXTRACTING_TASK = TASK | {"extractor": "myhost/reader"}


def make_reply(request):
    """Return replies that the rules parse for `news` items, and only the extractor otherwise."""
    if request.body["model"] == "reader":
        return "clickbait" if "Sensational" in request.prompt else "NO_ANSWER"
    if request.prompt.startswith("Grade"):
        return "Verdict: pass"
    return (
        f"Sensational #{request.item_text.split()[1]}"
        if request.item_text.startswith("bait")
        else "news"
    )


@pytest.fixture(autouse=True)
def install_reply_hook(mock_api):
    mock_api.reply_hook = make_reply


def get_extractor_prompts(mock_api):
    return [request.prompt for request in mock_api.requests if request.body["model"] == "reader"]


def build_experiment(project, extractor=EXTRACTOR, **overrides):
    project.write_experiment(model={"price": PRICE}, **overrides)
    return yaml.safe_load((project.directory / "e.yaml").read_text()) | {
        "task": TASK | {"extractor": extractor}
    }


def test_adding_an_extractor_sends_only_its_requests(in_process_project, mock_api):
    grid = {"shots": [0, 2], "seeds": [1, 2], "examples": ["random", "first", "similar"]}
    in_process_project.write_experiment(model={"params": {"temperature": 1}}, **grid)
    before = in_process_project.run_in_process()
    assert before.scores["value"][0] == 0.5
    request_count = mock_api.request_count
    in_process_project.write_experiment(
        model={"params": {"temperature": 1}}, task=EXTRACTING_TASK, **grid
    )
    assert evalfleet.plan("e.yaml").to_send == 10
    after = in_process_project.run_in_process()
    assert (mock_api.request_count - request_count, after.manifest["calls"]["bought"]) == (10, 10)
    assert after.answers["key"].equals(before.answers["key"])
    assert set(after.scores.filter(metric="accuracy")["value"]) == {1}
    assert after.answers["extracted"].to_list() == (before.answers["status"] != "ok").to_list()
    assert after.answers["reply"].equals(before.answers["reply"])
    assert not any("bait 1" in prompt for prompt in get_extractor_prompts(mock_api))
    exported = in_process_project.run_cli(
        "cache", "export", "a.jsonl", "--run", "runs/study"
    ).stdout
    assert f"{mock_api.request_count} answers" in exported


def test_item_status_reflects_the_reply_and_the_extractor_response(in_process_project, mock_api):
    model_replies = {
        "bait 1": {"refusal": "no"},
        "bait 3": {"content": "Sensational", "finish_reason": "length"},
        "bait 5": "Mumble",
        "bait 7": "<think>Sensational</think> ",
    }
    extractor_replies = {
        "#11\n": "It might be clickbait",
        "#13\n": {"content": "clickbait", "finish_reason": "length"},
    }

    def make_unusable_reply(request):
        if request.body["model"] != "reader":
            return model_replies.get(request.item_text) or make_reply(request)
        return next(
            (reply for marker, reply in extractor_replies.items() if marker in request.prompt),
            make_reply(request),
        )

    mock_api.reply_hook = make_unusable_reply
    mock_api.fault_hook = lambda request: (
        make_error_response(400, "too odd") if "#9\n" in request.prompt else None
    )
    in_process_project.write_experiment(task=EXTRACTING_TASK)
    result = in_process_project.run_in_process()
    expected = ["refused", "truncated", "unparsed", "unparsed", "failed", "unparsed", "unparsed"]
    assert result.answers["status"][:8].to_list() == [*expected, "ok"]
    assert "too odd" in result.answers["error"][4] and not result.complete
    assert len(get_extractor_prompts(mock_api)) == 7
    mock_api.fault_hook = None
    assert in_process_project.run_in_process().complete


def test_extractor_is_planned_priced_and_capped(in_process_project, mock_api):
    in_process_project.write_data(make_headlines(100))
    experiment = build_experiment(in_process_project)
    plan = evalfleet.plan(experiment)
    assert plan.to_send == 100 and "up to 100 more calls" in plan.notes[-1]
    assert [sample.prompt for sample in plan.samples] == ["p1", "extractor"]

    evalfleet.run(experiment, limit=20, progress=False)
    expected_count = 4 * len(get_extractor_prompts(mock_api))
    to_send = evalfleet.plan(experiment).models.filter(model="extractor")["to_send"].item()
    assert to_send == pytest.approx(expected_count, abs=1)

    max_cost = mock_api.dollars * 2
    assert not evalfleet.run(experiment, max_cost=max_cost, progress=False).complete
    assert mock_api.dollars <= max_cost
    result = evalfleet.run(experiment, progress=False)
    assert sum(result.manifest["cost"].values()) == pytest.approx(mock_api.dollars)
    assert result.answers["cost"].sum() < mock_api.dollars <= plan.most_cost


def test_judge_grades_an_extracted_answer_on_a_fleet(project, mock_api, redis_server):
    judge = {"fine": {"rubric": "Fine?", "model": MODEL}}
    project.write_experiment(task=TASK | {"extractor": EXTRACTOR}, steps=judge)
    project.start_worker(redis_server.url)
    project.run_experiment("--redis", redis_server.url, "--model", "myhost/other")
    scores = project.read_scores().select("model", "metric", "value").rows()
    assert scores[:2] == [("myhost/other", "fine", 1), ("myhost/other", "accuracy", 1)]
    assert mock_api.billed_count == 50
    assert any(
        "<response>Sensational #1</response>" in request.prompt for request in mock_api.requests
    )


def test_stop_early_ranks_by_extracted_answers(in_process_project, mock_api):
    in_process_project.write_data(make_headlines(400))
    mock_api.reply_hook = lambda request: (
        "news" if request.body["model"] == "weak" else make_reply(request)
    )
    models = {"weak": MODEL | {"id": "myhost/weak"}, "strong": MODEL}
    in_process_project.write_experiment(task=EXTRACTING_TASK, models=models)
    stopped_cells = in_process_project.run_in_process(stop_early=True).stopped_early
    assert [(cell["axes"]["model"], cell["as"]) for cell in stopped_cells] == [
        ("weak", "dropped"),
        ("strong", "finalist"),
    ]


def test_extractor_uses_the_batch_api(in_process_project, mock_api, monkeypatch):
    for name, value in in_process_project.get_provider_env("openai").items():
        monkeypatch.setenv(name, value)
    experiment = build_experiment(in_process_project, EXTRACTOR | {"id": "openai/reader"})
    experiment["models"]["small"]["id"] = "openai/some-model"
    assert evalfleet.run(experiment, batch=True, progress=False).scores["value"][0] == 1
    assert (
        [len(batch.requests) for batch in mock_api.batches.created],
        mock_api.request_count,
    ) == ([20, 10], 0)


def test_dataset_extractor_works_with_steps_and_select(in_process_project):
    in_process_project.write_experiment(
        datasets={"plain": DATASET, "read": DATASET | {"task": EXTRACTING_TASK}},
        steps={"answer": {"variants": {"asked": "{{ steps.reply }}", "fixed": "news"}}},
        select={"best": {}},
    )
    result = in_process_project.run_in_process()
    selected = result.scores.filter(metric="accuracy", selected="best")
    assert dict(selected.select("dataset", "value").rows()) == {"plain": 0.5, "read": 1}
    assert result.answers.filter(selected="best")["extracted"].sum() == 10


def test_extractor_receives_options_in_shuffled_order(in_process_project, mock_api):
    def make_choice_reply(request):
        if request.body["model"] != "reader":
            return "The French capital"
        return next(line[0] for line in request.prompt.splitlines() if line.endswith(". Paris"))

    mock_api.reply_hook = make_choice_reply
    rows = [(f"Which, {n}?", "A", "Paris", "Rome", "Oslo") for n in range(8)]
    in_process_project.write_data(rows, header=("title", "label", "a", "b", "c"))
    settings = {
        "dataset": {"train": None, "options": ["a", "b", "c"]},
        "prompts": {"p": "{{ input }}\n{{ options }}"},
        "seeds": [1, 2],
    }
    in_process_project.write_experiment(task={"type": "choice", "shuffle": True}, **settings)
    keys = in_process_project.run_in_process().answers["key"]
    task = {"type": "choice", "shuffle": True, "extractor": "myhost/reader"}
    in_process_project.write_experiment(task=task, **settings)
    result = in_process_project.run_in_process()
    assert result.scores["value"][0] == 1 and result.answers["key"].equals(keys)


def test_score_announces_the_extractor_and_uses_it(in_process_project, mock_api):
    in_process_project.write_experiment(task=EXTRACTING_TASK)
    in_process_project.write_file(
        "p.csv", "row,reply,finish\n0,Sensational,\n1,Sensational!,length\n2,yes,stop\n"
    )
    assert (
        "sent to the extractor myhost/reader"
        in in_process_project.run_cli("score", "e.yaml", "p.csv").stderr
    )
    statuses = in_process_project.read_answers("runs/study-scored")["status"][:4].to_list()
    assert (statuses, mock_api.request_count) == (["ok", "truncated", "ok", "unparsed"], 1)


@pytest.mark.parametrize(
    ("extractor", "overrides", "message"),
    [
        ("baseline/tfidf", {}, "no baseline and no `vary`"),
        ({"id": "myhost/reader", "vary": {"top_p": [1]}}, {}, "no baseline and no `vary`"),
        ("otherhost/reader", {}, "model extractor: OTHERHOST_API_KEY"),
        (
            "myhost/reader",
            {"threshold": "fitted", "models": {"m": MODEL | {"params": {"logprobs": True}}}},
            "`fitted` cannot be combined with `task.extractor`",
        ),
    ],
)
def test_invalid_extractor_is_rejected_before_any_request(
    in_process_project, mock_api, monkeypatch, extractor, overrides, message
):
    monkeypatch.setenv("OTHERHOST_BASE_URL", mock_api.url)
    monkeypatch.setenv("OTHERHOST_API_KEY", "malformed\tkey")
    with pytest.raises(evalfleet.InputError, match=message):
        evalfleet.run(build_experiment(in_process_project, extractor, **overrides), progress=False)
    assert not mock_api.request_count
