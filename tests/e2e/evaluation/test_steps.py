"""End-to-end runs of experiments with steps, judges and `select`."""

import asyncio
import json

import polars as pl
import pytest

import evalfleet
from evalfleet_scheduler.config.compiler import GridOptions, compile_experiment
from tests.support.mock_api.server import NO, YES, make_error_response
from tests.support.project import MODEL, PRICE, make_headlines
from tests.support.redis_server import wait_until

TEXT_TASK = {"type": "text"}
CLASSIFY_PROMPTS = {"ask": "Classify: {{ steps.clean }}"}
CLEAN_STEP = {"prompt": "Clean: {{ input }}"}


def make_assistant_reply(request):
    prefix, _, text = request.prompt.partition(": ")
    if prefix == "Clean":
        return f"<think>hm</think> {text.upper()}"
    return YES if "bait" in text.lower() else NO


@pytest.fixture(autouse=True)
def install_reply_hook(mock_api):
    mock_api.reply_hook = make_assistant_reply


def get_prompts(mock_api, prefix):
    return sorted(
        request.prompt for request in mock_api.requests if request.prompt.startswith(prefix)
    )


def test_changing_the_last_step_sends_only_its_requests(in_process_project, mock_api):
    in_process_project.write_experiment(steps={"clean": CLEAN_STEP}, prompts=CLASSIFY_PROMPTS)
    plan = evalfleet.plan("e.yaml")
    assert (plan.calls, plan.to_send, mock_api.request_count) == (40, 40, 0)
    result = in_process_project.run_in_process()
    assert "Classify: BAIT 1" in get_prompts(mock_api, "Classify")
    assert (mock_api.request_count, result.scores["value"][0]) == (40, 1)
    assert result.answers["steps.clean"][0] == "BAIT 1"
    token_count = result.answers.select(pl.sum("input_tokens") + pl.sum("output_tokens")).item()
    assert token_count == mock_api.tokens.total()

    in_process_project.write_experiment(
        steps={"clean": CLEAN_STEP}, prompts={"ask": "Judge: {{ steps.clean }}"}
    )
    assert evalfleet.plan("e.yaml").to_send == 20
    assert in_process_project.run_in_process().manifest["calls"]["bought"] == 20
    mock_api.close()
    assert in_process_project.run_in_process().complete
    assert (
        "40 answers"
        in in_process_project.run_cli("cache", "export", "a.jsonl", "--run", "runs/study").stdout
    )


def test_variants_are_axes_only_in_cells_that_depend_on_them(in_process_project, mock_api):
    steps = {
        "tidy": {"variants": {"a": CLEAN_STEP, "b": {"prompt": "Clean: {{ input }}!"}}},
        "clean": {"variants": {"raw": "{{ input }}", "tidied": "{{ steps.tidy }}"}},
        "answer": {"variants": {"asked": "{{ steps.reply }}", "always": "yes"}},
        "idle": "{{ input }}",
    }
    in_process_project.write_experiment(steps=steps, prompts=CLASSIFY_PROMPTS)
    result = in_process_project.run_in_process()
    cells = result.scores.filter(metric="accuracy").select(
        "model", "tidy", "clean", "answer", "value"
    )
    assert cells.rows() == [
        ("small", None, "raw", "asked", 1),
        ("small", "a", "tidied", "asked", 1),
        ("small", "b", "tidied", "asked", 1),
        (None, None, None, "always", 0.5),
    ]
    assert mock_api.request_count == 100
    assert "do not run: idle" in result.manifest["notes"][0]
    assert (
        in_process_project.run_in_process(only={"tidy": "a", "clean": "tidied"}).answers.height
        == 40
    )


def test_when_and_by_send_requests_only_for_matching_items(in_process_project, mock_api):
    rows = [(title, label, "AB"[n % 2]) for n, (title, label) in enumerate(make_headlines(20))]
    in_process_project.write_data(rows, header=("title", "label", "kind"))
    cases = {"a": {"text": "{{ steps.reply }}", "use": {"clean": "on"}}, "b": "no"}
    clean = CLEAN_STEP | {"when": "'bait' in input", "otherwise": "{{ input }}"}
    steps = {"clean": {"variants": {"on": clean, "off": "x"}}}
    in_process_project.write_experiment(
        steps=steps | {"answer": {"by": "row.kind", "cases": cases}}, prompts=CLASSIFY_PROMPTS
    )
    result = in_process_project.run_in_process()
    assert (len(get_prompts(mock_api, "Clean")), len(get_prompts(mock_api, "Classify"))) == (5, 10)
    assert result.scores.filter(metric="accuracy")["value"].to_list() == [0.75]


def test_slow_request_does_not_block_other_items(project, mock_api):
    async def wait_for_other_items():
        while len(get_prompts(mock_api, "Classify")) < 19:
            await asyncio.sleep(0.01)

    mock_api.fault_hook = lambda request: (
        wait_for_other_items() if request.prompt == "Clean: bait 1" else None
    )
    project.write_experiment(steps={"clean": CLEAN_STEP}, prompts=CLASSIFY_PROMPTS)
    project.run_experiment()
    assert mock_api.requests[-1].prompt == "Classify: BAIT 1"


def test_killed_fleet_run_resumes_without_duplicate_requests(project, mock_api, redis_server):
    project.write_data(make_headlines(100))
    other_model = MODEL | {"id": "myhost/other", "limits": {"concurrency": 4}}
    project.write_experiment(
        steps={"clean": CLEAN_STEP | {"model": other_model}}, prompts=CLASSIFY_PROMPTS
    )
    mock_api.latency = 0.05
    project.start_worker(redis_server.url)
    run = project.start_cli("run", "e.yaml", "--redis", redis_server.url)
    wait_until(lambda: len(get_prompts(mock_api, "Classify")) > 10)
    run.kill()
    project.run_experiment("--redis", redis_server.url)
    assert (mock_api.billed_count, project.read_scores()["value"][0]) == (200, 1)


def test_step_failure_becomes_the_item_status(in_process_project, mock_api):
    unusable_replies = {
        "Clean: bait 1": {"refusal": "no"},
        "Clean: bait 3": {"content": "BA", "finish_reason": "length"},
    }
    mock_api.reply_hook = lambda request: (
        unusable_replies.get(request.prompt) or make_assistant_reply(request)
    )
    mock_api.fault_hook = lambda request: (
        make_error_response(400, "too odd") if request.prompt == "Clean: bait 5" else None
    )
    in_process_project.write_experiment(steps={"clean": CLEAN_STEP}, prompts=CLASSIFY_PROMPTS)
    result = in_process_project.run_in_process()
    assert result.answers["status"][:4].to_list() == ["refused", "truncated", "failed", "ok"]
    assert not result.complete and "too odd" in result.answers["error"][2]
    in_process_project.write_experiment(
        steps={"clean": CLEAN_STEP | {"otherwise": "{{ input }}"}}, prompts=CLASSIFY_PROMPTS
    )
    assert in_process_project.run_in_process().answers["status"][:4].to_list() == [
        "ok",
        "ok",
        "failed",
        "ok",
    ]


def test_step_task_parses_the_reply(in_process_project, mock_api):
    mock_api.reply_hook = lambda request: json.dumps(
        {"kind": "yes" if "bait" in request.prompt else "no"}
    )
    facts_step = CLEAN_STEP | {"task": {"type": "json", "schema": {"type": "object"}}}
    in_process_project.write_experiment(
        steps={"facts": facts_step, "answer": "{{ steps.facts.kind }}"}, prompts={}
    )
    assert in_process_project.run_in_process().scores["value"][0] == 1
    assert "response_format" in mock_api.requests[0].body
    in_process_project.write_experiment(
        steps={"facts": facts_step, "answer": "{{ steps.facts.other }}"}, prompts={}
    )
    assert (
        "steps.answer: for the item at" in in_process_project.run_in_process().answers["error"][0]
    )


def test_judge_failure_excludes_the_item_from_the_score(in_process_project, mock_api):
    def make_reply(request):
        if not request.prompt.startswith("Grade"):
            return {"refusal": "no"} if request.prompt == "bait 3" else request.prompt.upper()
        if "BAIT 1<" in request.prompt:
            return "Who can say?"
        return f"Not bad at all.\nVerdict: {'good' if 'BAIT' in request.prompt else 'fair'}"

    mock_api.reply_hook = make_reply
    judge = {"rubric": "Is it loud?", "scale": ["bad", "fair", "good"], "model": MODEL}
    in_process_project.write_experiment(
        task=TEXT_TASK, prompts={"p": "{{ input }}"}, steps={"loud": judge}
    )
    result = in_process_project.run_in_process()
    score = result.scores.row(0, named=True)
    assert (score["metric"], score["rows"], score["complete"]) == ("loud", 19, False)
    assert score["value"] == pytest.approx((8 + 10 / 2) / 19)
    assert "the judge loud gave no verdict in 3 attempts" in result.answers["error"][0]
    assert "give it another `model`" in result.answers["error"][0]
    judge_prompts = get_prompts(mock_api, "Grade")
    assert (len(judge_prompts), mock_api.request_count) == (21, 41)
    assert all("Is it loud?" in prompt for prompt in judge_prompts)
    assert sum("<reference>clickbait</reference>" in prompt for prompt in judge_prompts) == 11
    assert not in_process_project.run_in_process().complete and mock_api.request_count == 41


@pytest.mark.parametrize(
    "first_reply", ["Who can say?", {"content": "", "finish_reason": "length"}]
)
def test_unreadable_verdict_triggers_a_follow_up_turn(in_process_project, mock_api, first_reply):
    def make_reply(request):
        if not request.prompt.startswith("Grade"):
            return request.prompt
        is_first_attempt = len(request.body["messages"]) == 1
        return first_reply if is_first_attempt and "bait" in request.prompt else "Verdict: pass"

    mock_api.reply_hook = make_reply
    model = MODEL | {"price": PRICE}
    judge = {"fine": {"rubric": "Fine?", "model": model | {"id": "myhost/judge"}}}
    in_process_project.write_experiment(
        task=TEXT_TASK, model=model, prompts={"p": "{{ input }}"}, steps=judge
    )
    plan = evalfleet.plan("e.yaml")
    assert plan.to_send == 40 and "up to 40 more calls" in plan.notes[-1]
    assert plan.models["most_output_tokens"].to_list() == [20 * 16, 60 * 16]
    result = in_process_project.run_in_process(max_cost=1)
    assert (result.complete, result.scores["value"][0], mock_api.request_count) == (True, 1, 50)
    assert result.manifest["cost"]["bought"] == pytest.approx(mock_api.dollars)
    assert mock_api.dollars <= plan.most_cost
    follow_up = next(
        request.body["messages"]
        for request in mock_api.requests
        if len(request.body["messages"]) > 1
    )
    assert [(message["role"], message["content"]) for message in follow_up[1:]] == [
        ("assistant", first_reply if isinstance(first_reply, str) else "(no reply)"),
        ("user", 'Reply with only one line: "Verdict: " and exactly one of: fail, pass.'),
    ]
    plan = evalfleet.plan("e.yaml")
    assert (plan.calls, plan.to_send, plan.most_cost) == (50, 0, 0)


def test_plan_counts_judge_requests_for_missing_answers(in_process_project):
    in_process_project.write_data([(f"question {n}", n) for n in range(20)])
    judge = {"fine": {"rubric": "Fine?", "model": MODEL}}
    in_process_project.write_experiment(
        task={"type": "number"}, dataset={"train": None}, steps=judge
    )
    assert evalfleet.plan("e.yaml").to_send == 40


@pytest.mark.parametrize("extract", [None, "(?s)BEGIN(.*)END"])
def test_judge_and_later_step_receive_the_full_text_answer(in_process_project, mock_api, extract):
    answer = "It is sensational.\nFinal answer: clickbait"
    reply = f"BEGIN{answer}END" if extract else answer
    mock_api.reply_hook = lambda request: (
        "Verdict: pass" if request.prompt.startswith("Grade") else reply
    )
    task = TEXT_TASK | {"extract": extract}
    steps = {"clean": CLEAN_STEP | {"task": task}, "fine": {"rubric": "Fine?", "model": MODEL}}
    in_process_project.write_experiment(task=task, prompts=CLASSIFY_PROMPTS, steps=steps)
    in_process_project.run_in_process(limit=1)
    assert get_prompts(mock_api, "Classify") == [f"Classify: {answer}"]
    assert f"<response>{answer}</response>" in get_prompts(mock_api, "Grade")[0]


def test_plan_mixes_stored_and_placeholder_responses(in_process_project, mock_api):
    """Placeholders take the mean length of stored ones, which changes during the forecast."""
    mock_api.reply_hook = lambda request: "word " * (1 + sum(request.prompt.encode()) % 90)
    steps = {"first": CLEAN_STEP, "clean": {"prompt": "Shorten: {{ steps.first }}"}}
    in_process_project.write_data(make_headlines(3))
    in_process_project.write_experiment(steps=steps, prompts=CLASSIFY_PROMPTS)
    in_process_project.run_in_process()
    in_process_project.write_data(make_headlines(2000))
    plan = evalfleet.plan("e.yaml")
    assert plan.cached >= 3 and plan.to_send > 5900
    prefixes = [sample.messages[-1][1].split(":")[0] for sample in plan.samples]
    assert prefixes == ["Clean", "Shorten", "Classify"]


def test_holdout_ignores_files_edited_during_the_run(in_process_project, mock_api):
    def write_files(prefix, labels, rows):
        in_process_project.write_file("labels.txt", "\n".join(labels))
        task = {"type": "classify", "labels": "labels.txt"}
        steps = {
            "kind": {"prompt": "Kind: {{ input }} {{ steps.noop }}", "task": task},
            "noop": "-",
        }
        prompt = prefix + ": {{ input }} {{ steps.kind }} {{ labels | join('/') }}"
        in_process_project.write_experiment(
            "base.yaml", task=task, dataset={"holdout": 0.5}, steps=steps, prompts={"p": prompt}
        )
        in_process_project.write_data(rows)

    def edit_files_and_reply(request):
        if mock_api.request_count == 1:
            write_files("Edited", ["x", "y"], [(f"edited {n}", "x") for n in range(40)])
        return "clickbait" if "bait " in request.prompt[:20] else "news"

    write_files("Classify", ["clickbait", "news"], make_headlines(40))
    in_process_project.write_file("e.yaml", "extends: base.yaml")
    mock_api.reply_hook = edit_files_and_reply
    holdout = in_process_project.run_in_process(holdout=True)
    assert "edited" in (in_process_project.directory / "test.csv").read_text()
    assert holdout.scores["value"][0] == 1
    assert sorted([*holdout.answers["row"], *in_process_project.read_answers()["row"]]) == list(
        range(40)
    )
    assert [prompt[-14:] for prompt in get_prompts(mock_api, "Classify")] == ["clickbait/news"] * 40
    assert (
        "80 answers"
        in in_process_project.run_cli("cache", "export", "a.jsonl", "--run", "runs/study").stdout
    )


def test_model_override_inherits_prompt_cache(in_process_project, monkeypatch):
    for name, value in in_process_project.get_provider_env("anthropic").items():
        monkeypatch.setenv(name, value)
    in_process_project.write_experiment(model={"prompt_cache": False})
    compiled = compile_experiment("e.yaml", GridOptions(models=["anthropic/other"]))
    assert [binding.use_cache_breakpoints for binding in compiled.grid.bindings.values()] == [False]
    in_process_project.write_experiment()
    compiled = compile_experiment("e.yaml", GridOptions(models=["anthropic/other"]))
    assert [binding.use_cache_breakpoints for binding in compiled.grid.bindings.values()] == [True]


def test_judge_does_not_affect_accuracy(in_process_project, mock_api):
    mock_api.reply_hook = lambda request: "pass" if request.prompt.startswith("Grade") else "yes"
    in_process_project.write_experiment(steps={"fine": {"rubric": "Fine?", "model": MODEL}})
    result = in_process_project.run_in_process()
    assert result.scores.select("metric", "value").rows()[:2] == [("fine", 1), ("accuracy", 0.5)]
    assert result.answers["correct"].mean() == 0.5


def test_judge_requires_no_gold_column(in_process_project, mock_api):
    mock_api.reply_hook = lambda request: "fail" if "<reference>" in request.prompt else "pass"
    judge = {"fine": {"rubric": "Fine?", "model": MODEL}}
    in_process_project.write_experiment(
        task=TEXT_TASK, dataset={"gold": None}, prompts={"p": "{{ input }}"}, steps=judge
    )
    assert in_process_project.run_in_process().scores.select("metric", "value").rows() == [
        ("fine", 1)
    ]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"clean": "{{ steps.claen }}"}, "no step 'claen'; did you mean 'clean'"),
        ({"clean": "{{ steps.b }}", "b": "{{ steps.clean }}"}, "clean reads b reads clean"),
        ({"clean": "{{ gold }}"}, "only a judge may read `gold`"),
        ({"clean": "{{ row.label }}"}, "gives the answer away"),
        ({"clean": {"prompt": "{{ row.nope }}"}}, "no column 'nope'"),
        ({"clean": {"prompt": "{{ examples }} {{ input }}"}}, "have `examples`"),
        (
            {"clean": CLEAN_STEP, "j": {"rubric": "{{ row.title.no }}", "model": MODEL}},
            "steps.j: for the",
        ),
        (
            {"clean": CLEAN_STEP, "j": CLEAN_STEP | {"scale": ["a", "b"], "model": MODEL}},
            "must be shown",
        ),
        ({"clean": {"text": "a", "prompt": "b"}}, "exactly one of"),
        ({"clean": {"text": "a", "top": 2}}, "`top` does not go with `text`"),
        ({"clean": {"by": "input", "cases": {"bait 1": "a"}}}, "there is no case"),
        ({"clean": {"text": "a", "use": {"prompt": "nope"}}}, "'nope' is unknown"),
        ({"clean": {"rank": "{{ input }}", "model": "myhost/m"}}, "named local/ID"),
        ({"clean": CLEAN_STEP | {"task": TEXT_TASK | {"extractor": "myhost/m"}}}, "not a step's"),
        ({"clean": "a", "status": {"variants": {"a": "b"}}}, "an output column has this name"),
    ],
)
def test_invalid_steps_are_rejected_before_any_request(
    in_process_project, mock_api, steps, message
):
    in_process_project.write_experiment(steps=steps, prompts=CLASSIFY_PROMPTS)
    with pytest.raises(evalfleet.InputError, match=message) as raised:
        in_process_project.run_in_process()
    assert "e.yaml:" in str(raised.value) and not mock_api.request_count


def test_truncation_keeps_the_prompt_suffix(in_process_project, mock_api):
    in_process_project.write_data([("bait " + "word " * 900, "clickbait"), ("news 1", "news")])
    fit = {"tokens": 40, "tokenizer": "google/flan-t5-small"}
    in_process_project.write_experiment(
        prompts={"p": {"user": "Text: {{ input }}\nAnswer:", "fit": fit}}
    )
    in_process_project.run_in_process()
    from tokenizers import Tokenizer

    long_prompt, short_prompt = get_prompts(mock_api, "Text")
    assert len(Tokenizer.from_pretrained(fit["tokenizer"]).encode(long_prompt)) == 40
    assert long_prompt.endswith("word\nAnswer:") and short_prompt == "Text: news 1\nAnswer:"


def write_grouped_data(project, name, count, start=0):
    rows = [(f"item {n}", "xy"[n % 2], "ab"[n % 2]) for n in range(start, start + count)]
    project.write_data(rows, name, ("title", "label", "kind"))


def test_select_picks_each_groups_best_cell_on_other_items(in_process_project):
    write_grouped_data(in_process_project, "test.csv", 60)
    write_grouped_data(in_process_project, "other.csv", 4, 100)
    dataset = {"input": "title", "gold": "label", "by": "kind"}
    in_process_project.write_experiment(
        task=TEXT_TASK,
        datasets={"mine": dataset | {"test": "test.csv"}, "other": dataset | {"test": "other.csv"}},
        steps={"answer": {"variants": {"x": "x", "y": "y"}}},
        select={"folds": {"by": "row.kind"}, "moved": {"by": "row.kind", "from": "mine"}},
    )
    result = in_process_project.run_in_process()
    scores = result.scores.filter(metric="exact_match").select("dataset", "selected", "value")
    assert {("mine", "folds", 1), ("other", "moved", 1), ("mine", None, 0.5)} <= set(scores.rows())
    assert "moved" not in scores.filter(dataset="mine")["selected"]
    write_grouped_data(in_process_project, "other.csv", 60)
    transferred_scores = in_process_project.run_in_process().scores.filter(
        selected="moved", metric="exact_match"
    )
    assert transferred_scores.select("dataset", "complete").rows() == [("other", False)]
    by_kind = result.parts.filter(dataset="mine", answer="x", metric="exact_match")
    assert dict(by_kind.select("part", "value").rows()) == {"a": 1, "b": 0}


def test_select_does_not_leak_an_items_own_score(in_process_project):
    """Each item is a group of its own, so only a leak could select its best cell."""
    write_grouped_data(in_process_project, "test.csv", 200)
    steps = {"answer": {"variants": {"x": "x", "y": "y"}}}
    in_process_project.write_experiment(
        task=TEXT_TASK, dataset={"train": None}, steps=steps, select={"own": {"by": "input"}}
    )
    assert in_process_project.run_in_process().scores.filter(selected="own")["value"][0] <= 0.5


def test_forwarded_truncated_reply_is_parsed_by_the_task(in_process_project, mock_api):
    mock_api.reply_hook = lambda request: {
        "content": f"{make_assistant_reply(request)}. For",
        "finish_reason": "length",
    }
    in_process_project.write_experiment(
        steps={"answer": "{{ steps.reply }}"}, prompts={"p": "Classify: {{ input }}"}
    )
    assert in_process_project.run_in_process().scores["value"][0] == 1


def test_false_step_output_stays_false_in_a_condition(in_process_project, mock_api):
    steps = {"long": "{{ input | length > 6 }}", "both": "{{ steps.long and true }}"}
    clean = CLEAN_STEP | {"when": "{{ steps.both }}", "otherwise": "{{ input }}"}
    in_process_project.write_experiment(steps=steps | {"clean": clean}, prompts=CLASSIFY_PROMPTS)
    in_process_project.run_in_process()
    assert len(get_prompts(mock_api, "Clean")) == 10


def test_identical_steps_are_separate_samples_above_temperature_zero(in_process_project, mock_api):
    steps = {"a": CLEAN_STEP, "b": CLEAN_STEP, "answer": "{{ steps.a }} {{ steps.b }}"}
    for temperature, request_count in ((0, 20), (1, 40)):
        in_process_project.write_experiment(
            steps=steps, model={"params": {"temperature": temperature}}
        )
        assert evalfleet.plan("e.yaml").calls == request_count


def test_json_output_prints_as_json_and_is_validated(in_process_project, mock_api):
    mock_api.reply_hook = lambda request: '{"ok": true}' if "bait" in request.prompt else "{}"
    facts_step = CLEAN_STEP | {"task": {"type": "json", "schema": {"required": ["ok"]}}}
    in_process_project.write_experiment(
        task=TEXT_TASK, steps={"facts": facts_step, "answer": "is {{ steps.facts }}"}
    )
    outcomes = set(
        in_process_project.run_in_process().answers.select("prediction", "status").rows()
    )
    assert outcomes == {('is {"ok": true}', "ok"), (None, "unparsed")}


def test_truncation_of_a_repeated_field_is_minimal(in_process_project, mock_api):
    in_process_project.write_data([("bait " + "word " * 200, "clickbait")])
    in_process_project.write_experiment(
        prompts={"p": {"user": "{{ input }}: {{ input }}", "fit": {"tokens": 150}}}
    )
    in_process_project.run_in_process()
    assert 140 < mock_api.requests[0].prompt.count("word") < 150


def test_untruncatable_item_is_rejected_before_any_request(in_process_project, mock_api):
    rows = [(title, label, "short") for title, label in make_headlines(300)]
    in_process_project.write_data(
        [*rows, ("bait", "clickbait", "word " * 99)], header=("title", "label", "note")
    )
    in_process_project.write_experiment(
        prompts={"p": {"user": "{{ row.note }}: {{ input }}", "fit": {"tokens": 50}}}
    )
    with pytest.raises(evalfleet.InputError, match=r"302.*without the text to cut"):
        in_process_project.run_in_process()
    assert not mock_api.request_count
