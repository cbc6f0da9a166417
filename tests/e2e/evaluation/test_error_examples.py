"""`examples: errors`, from the zero-shot probes to the prompts that show their mistakes."""

import re

import pytest

import evalfleet
from evalfleet_schemas.errors import InputError
from tests.support.mock_api.server import NO, YES, make_error_response
from tests.support.project import DATASET, MODEL, PRICE, PROMPT, TASK, make_headlines

POOL_START = 1000
MISTAKES = {"bait 1001", "bait 1013", "news 1002", "news 1024"}
JUDGE = {"rubric": "Is it right?", "model": MODEL}


def make_reply(request):
    """Answer correctly, except for `MISTAKES`."""
    text = request.item_text
    return YES if text.startswith("bait") != (text in MISTAKES) else NO


@pytest.fixture(autouse=True)
def configure_project(project, mock_api):
    mock_api.reply_hook = make_reply
    project.write_data(make_headlines(30, POOL_START), "train.csv")
    project.write_experiment(examples="errors", shots=4)


def get_examples(request):
    return re.findall("Input: (.*)", request.prompt)[:-1]


def list_example_sets(mock_api):
    return {frozenset(get_examples(request)) for request in mock_api.requests} - {frozenset()}


def list_probes(mock_api):
    return [request.item_text for request in mock_api.requests if not get_examples(request)]


def test_mistakes_are_drawn_first_and_probes_are_shared(in_process_project, mock_api):
    in_process_project.write_experiment(
        examples="errors",
        shots=[2, 4, 8],
        seeds=[1, 2],
        model={"params": {"max_tokens": 16}, "price": PRICE},
    )
    plan = evalfleet.plan("e.yaml")
    assert (plan.calls, mock_api.request_count) == (30 + 3 * 2 * 20, 0)
    assert [sample.shots for sample in plan.samples] == [2]
    assert "are estimates" in plan.notes[-1]

    result = in_process_project.run_in_process()
    assert result.complete and mock_api.request_count == plan.calls
    assert sorted(list_probes(mock_api)) == sorted(dict(make_headlines(30, POOL_START)))
    example_sets = list_example_sets(mock_api)
    for examples in example_sets:
        assert len(examples & MISTAKES) == min(4, len(examples))
        assert sum(text.startswith("bait") for text in examples) == len(examples) / 2
    assert sum(len(examples) == 8 for examples in example_sets) == 2  # each seed fills up anew
    assert result.manifest["cost"]["bought"] == pytest.approx(mock_api.dollars)
    assert result.answers["cost"].sum() < mock_api.dollars

    assert evalfleet.plan("e.yaml").to_send == 0
    export = in_process_project.run_cli("cache", "export", "a.jsonl", "--run", "runs/study")
    assert f"{plan.calls} answers" in export.stdout


def test_each_model_gets_its_own_mistakes(in_process_project, mock_api):
    mock_api.reply_hook = lambda request: (
        make_reply(request)
        if request.body["model"] == "some-model" or request.item_text[-4:] not in ("1005", "1006")
        else "I cannot tell"
    )
    in_process_project.write_experiment(
        examples="errors", shots=6, models={"a": MODEL, "b": MODEL | {"id": "myhost/other"}}
    )
    in_process_project.run_in_process()
    examples_by_model = {
        request.body["model"]: set(get_examples(request))
        for request in mock_api.requests
        if get_examples(request)
    }
    assert examples_by_model["other"] == MISTAKES | {"bait 1005", "news 1006"}
    assert MISTAKES < examples_by_model["some-model"] != examples_by_model["other"]


def test_probes_are_bounded_balanced_and_exclude_test_items(in_process_project, mock_api):
    rare_rows = [(f"bait {index}", "clickbait") for index in range(1000, 1010)]
    common_rows = [(f"news {index}", "news") for index in range(2000, 2500)]
    test_rows = make_headlines(20)
    in_process_project.write_data(rare_rows + common_rows + test_rows, "train.csv")
    in_process_project.write_experiment(examples="errors", shots=20)
    in_process_project.run_in_process(limit=2)
    probes = set(list_probes(mock_api))
    assert len(probes) == 200 and probes > dict(rare_rows).keys()
    (examples,) = list_example_sets(mock_api)
    assert (probes | examples).isdisjoint(dict(test_rows))


def test_failed_probe_fails_the_cell_until_it_is_retried(in_process_project, mock_api):
    in_process_project.write_experiment(examples=["first", "errors"], shots=4)
    mock_api.fault_hook = lambda request: (
        make_error_response(400) if request.item_text == "news 1024" else None
    )
    answers = in_process_project.run_in_process().answers
    assert set(answers.select("examples", "status").rows()) == {
        ("first", "ok"),
        ("errors", "failed"),
    }
    assert "train.csv:29" in answers.filter(examples="errors")["error"][0]
    assert len(list_example_sets(mock_api)) == 1

    mock_api.fault_hook = None
    mock_api.requests.clear()
    assert in_process_project.run_in_process().complete
    assert (list_probes(mock_api), list_example_sets(mock_api)) == (
        ["news 1024"],
        {frozenset(MISTAKES)},
    )


def test_cap_during_probes_selects_nothing_and_resumes(in_process_project, mock_api):
    result = in_process_project.run_in_process(max_tokens=500)
    assert 0 < len(list_probes(mock_api)) < 30 and not list_example_sets(mock_api)
    assert set(result.answers["status"]) == {"pending"}
    assert in_process_project.run_in_process().complete
    assert (mock_api.billed_count, list_example_sets(mock_api)) == (50, {frozenset(MISTAKES)})


def test_probes_and_items_take_one_batch_each(in_process_project, mock_api):
    in_process_project.write_experiment(examples="errors", shots=4, model={"id": "openai/m"})
    in_process_project.run_experiment("--batch", **in_process_project.get_provider_env("openai"))
    assert [len(batch.requests) for batch in mock_api.batches.created] == [30, 20]


def test_fleet_serves_the_probes(project, mock_api, redis_server):
    project.start_worker(redis_server.url)
    project.run_experiment("--redis", redis_server.url, MYHOST_API_KEY=None)
    assert (mock_api.billed_count, list_example_sets(mock_api)) == (50, {frozenset(MISTAKES)})


def test_early_stopping_and_holdout_reuse_the_probes(in_process_project, mock_api):
    mock_api.reply_hook = lambda request: (
        make_reply(request) if set(get_examples(request)) <= MISTAKES else NO
    )
    in_process_project.write_data(make_headlines(600))
    in_process_project.write_experiment(
        examples=["random", "errors"], shots=4, dataset={"holdout": 0.1}
    )
    in_process_project.run_experiment("--stop-early", "--holdout")
    assert in_process_project.read_manifest()["stopped_early"]
    holdout = in_process_project.read_answers("runs/study/holdout")
    assert set(holdout.select("examples", "correct").rows()) == {("errors", True)}
    assert len(list_probes(mock_api)) == 30


def test_adding_errors_reuses_the_responses_of_other_cells(in_process_project, mock_api):
    settings = {"shots": [0, 4], "seeds": [1, 2]}
    in_process_project.write_experiment(examples=["random", "similar"], **settings)
    in_process_project.run_in_process()
    in_process_project.write_experiment(examples=["random", "similar", "errors"], **settings)
    assert in_process_project.run_in_process().manifest["calls"]["bought"] == 30 + 2 * 20


def test_each_part_is_probed_with_shuffled_options(in_process_project, mock_api):
    header = ("title", "right", "wrong", "label")
    for part in ("x", "y"):
        for split, indices in (("test", range(3)), ("train", range(10, 20))):
            rows = [(f"{part} {index}", "good", "bad", "A") for index in indices]
            in_process_project.write_data(rows, f"{part}_{split}.csv", header)

    def choose_option(request):
        text = "bad" if request.item_text in ("x 11", "x 17", "y 12", "y 13") else "good"
        return re.search(rf"(\w)\. {text}", request.prompt)[1]

    mock_api.reply_hook = choose_option
    in_process_project.write_experiment(
        examples="errors",
        shots=2,
        seeds=[1, 2],
        task={"type": "choice", "shuffle": True},
        prompts={"p": "{{ options }}\n" + PROMPT},
        dataset={"test": "{s}_test.csv", "train": "{s}_train.csv", "options": ["right", "wrong"]},
    )
    in_process_project.run_in_process()
    assert len(list_probes(mock_api)) == 20
    assert list_example_sets(mock_api) == {frozenset({"x 11", "x 17"}), frozenset({"y 12", "y 13"})}


def test_answer_step_may_forward_the_reply(in_process_project, mock_api):
    answer = {"text": "{{ steps.reply }}", "when": "'bait' in input", "otherwise": "no"}
    in_process_project.write_experiment(examples="errors", shots=4, steps={"answer": answer})
    assert in_process_project.run_in_process().complete
    assert (mock_api.billed_count, list_example_sets(mock_api)) == (40, {frozenset(MISTAKES)})


@pytest.mark.parametrize(
    ("task", "gold", "wrong_reply"),
    [
        ({"type": "number"}, "12", "13"),
        ({"type": "text"}, "Oslo", "Bergen"),
        ({"type": "multilabel", "labels": ["red", "blue"]}, '["red", "blue"]', "red"),
        ({"type": "json", "schema": {"type": "object"}}, '{"a": 1}', '{"a": 2}'),
    ],
)
def test_task_decides_what_a_mistake_is(in_process_project, mock_api, task, gold, wrong_reply):
    in_process_project.write_data([("item", gold)])
    pool = [(title, gold) for title, _ in make_headlines(30, POOL_START)]
    in_process_project.write_data(pool, "train.csv")
    in_process_project.write_experiment(examples="errors", shots=4, task=task)
    mock_api.reply_hook = lambda request: wrong_reply if request.item_text in MISTAKES else gold
    in_process_project.run_in_process()
    assert list_example_sets(mock_api) == {frozenset(MISTAKES)}


def test_text_task_with_a_plugin_metric_is_rejected(in_process_project):
    def overlap(prediction, gold):
        return float(gold in prediction)

    task = {"type": "text", "metrics": ["overlap"]}
    in_process_project.write_experiment(examples="errors", shots=4, task=task)
    with pytest.raises(InputError, match="would ignore overlap"):
        in_process_project.run_in_process(overlap)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"datasets": {"mine": DATASET | {"train": None}}}, "would read test labels"),
        ({"task": {"type": "regression", "labels": ["news", "clickbait"]}}, "right or wrong"),
        ({"shots": 31}, "has only 30 distinct examples"),
        ({"task": TASK | {"extractor": MODEL}}, "`task.extractor`"),
        ({"task": TASK | {"metrics": ["good"]}, "steps": {"good": JUDGE}}, "needs calls: good"),
        ({"steps": {"answer": "{{ steps.reply | lower }}"}}, "must output it unchanged"),
        (
            {"steps": {"a": "{{ input }}"}, "prompts": {"p": PROMPT + "{{ steps.a }}"}},
            "it reads steps.a",
        ),
        ({"prompts": {"p": PROMPT + "{{ 1 / (input != 'news 1024') }}"}}, "train.csv:29"),
        ({"prompts": {"p": PROMPT + "{{ 1 / (input != 'news 4') }}"}}, "test.csv:14"),
        (
            {"threshold": "fitted", "model": {"params": {"logprobs": True}}},
            "`fitted` cannot be combined with `examples: errors`",
        ),
    ],
)
def test_unsupported_experiment_is_rejected_before_any_request(project, mock_api, keys, message):
    project.write_experiment(**{"examples": "errors", "shots": 4} | keys)
    assert message in project.run_experiment(status=2).stderr
    assert mock_api.request_count == 0
