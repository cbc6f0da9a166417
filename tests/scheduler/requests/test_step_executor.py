"""An item's independent steps are requested together, and no step speculatively."""

import asyncio
import math
import time

import pytest

import evalfleet
from evalfleet_scheduler.config.compiler import GridOptions, compile_experiment
from evalfleet_scheduler.requests import step_executor
from evalfleet_scheduler.requests.step_executor import StepExecutor
from evalfleet_schemas.requests import Response
from tests.support.project import MODEL

STEPS = {name: {"prompt": name + ": {{ input }}"} for name in "abc"}
REPLY = Response(text="yes")
REFUSAL = Response(text="", finish="refusal")


class SingleItemRun:
    """Drives a `StepExecutor` for one item. Requests are named by their prompt's prefix."""

    def __init__(self, project, steps):
        project.write_experiment(task={"type": "text"}, steps=STEPS | steps)
        self.grid = compile_experiment("e.yaml", GridOptions(limit=1)).grid
        self.executor = StepExecutor(self.grid.step_plans, is_stored=lambda key: False)
        self.keys = {}

    def take_requests(self, binding_names=None):
        keys = {
            request.messages[0][1].split(":")[0]: request.key
            for name in binding_names or self.grid.bindings
            for request in self.executor.take_ready_requests(name, 100, 1)
        }
        self.keys |= keys
        return "".join(sorted(keys))

    def respond(self, **outcomes):
        self.executor.record_results({self.keys[name]: value for name, value in outcomes.items()})

    def get_record(self):
        return self.executor.build_records(self.grid.step_plans[0], range(1), 1).row(0, named=True)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("{{ steps.a }} {{ steps.b }} {{ steps.c }}", "abc"),
        ({"prompt": {"system": "{{ steps.a }}", "user": "{{ steps.b }}"}}, "ab"),
        (
            {
                "prompt": {
                    "user": "{{ steps.a }}{% if not input %}{{ steps.b }}{{ steps.c }}{% endif %}",
                    "fit": {"tokens": 50, "cut": "steps.b"},
                }
            },
            "ab",
        ),
        ("{% if steps.a == 'no' %}{{ steps.b }}{% endif %}{{ steps.c }}", "ac"),
        ({"text": "{{ steps.b }}!", "when": "steps.a", "otherwise": "{{ steps.c }}"}, "a"),
        ({"by": "steps.a", "cases": {"yes": "{{ steps.b }}", "no": "{{ steps.c }}"}}, "a"),
    ],
)
def test_first_requests_are_those_certain_to_be_needed(in_process_project, answer, expected):
    assert SingleItemRun(in_process_project, {"answer": answer}).take_requests() == expected


def test_steps_in_a_branch_are_requested_together_once_it_is_taken(in_process_project):
    answer = "{% if steps.a == 'yes' %}{{ steps.b }} {{ steps.c }}{% endif %}"
    run = SingleItemRun(in_process_project, {"answer": answer})
    assert run.take_requests() == "a"
    run.respond(a=REPLY)
    assert run.take_requests() == "bc"
    run.respond(c=REPLY)
    run.respond(b=REPLY)
    assert run.get_record()["reply"] == "yes yes" and not run.executor.has_unfinished_items


def test_failed_sibling_withdraws_unsent_requests(in_process_project):
    other_model_step = STEPS["b"] | {"model": MODEL | {"id": "myhost/other"}}
    steps = {"b": other_model_step, "answer": "{{ steps.a }}{{ steps.b }}"}
    run = SingleItemRun(in_process_project, steps)
    assert run.take_requests(["small"]) == "a" and len(run.executor.pending_keys) == 2
    run.respond(a=REFUSAL)
    assert (run.take_requests(), run.get_record()["_forced_status"]) == ("", "refused")


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_first_failure_in_template_order_decides_the_status(in_process_project, order):
    steps = {"d": {"prompt": "d: {{ steps.c }}"}}
    steps["answer"] = "{{ steps.a }}{{ steps.b }}{{ steps.d }}"
    run = SingleItemRun(in_process_project, steps)
    assert run.take_requests() == "abc"
    run.respond(c=REPLY)
    for name in order:
        run.respond(**{name: {"a": REFUSAL, "b": "HTTP 400"}[name]})
    record = run.get_record()
    assert (record["_forced_status"], record["keys"]) == ("refused", [run.keys["a"]])
    assert run.take_requests() == "" and not run.executor.has_unfinished_items


def test_cancelling_a_plan_cancels_all_sibling_requests(in_process_project):
    run = SingleItemRun(in_process_project, {"answer": "{{ steps.a }}{{ steps.b }}"})
    run.take_requests()
    assert run.executor.cancel_plans([]) == set()
    assert run.executor.cancel_plans(run.grid.step_plans) == set(run.keys.values())
    assert not run.executor.has_unfinished_items


def test_siblings_with_shared_inputs_are_not_reevaluated_exponentially(in_process_project):
    steps = {"x0": "{{ steps.a }}!", "y0": "{{ steps.b }}!"}
    for level in range(1, 26):
        template = f"{{{{ (steps.x{level - 1} ~ steps.y{level - 1})[:4] }}}}"
        steps |= {f"x{level}": template, f"y{level}": template}
    run = SingleItemRun(in_process_project, steps | {"answer": "{{ steps.x25 }}"})
    assert run.take_requests() == "ab"


def test_sibling_steps_and_judges_are_in_flight_together(in_process_project, mock_api):
    peak_counts = {}

    async def wait_for_sibling(group):
        deadline = time.monotonic() + 5
        while peak_counts.get(group, 0) < 2 and time.monotonic() < deadline:
            peak_counts[group] = max(peak_counts.get(group, 0), mock_api.in_flight)
            await asyncio.sleep(0.005)

    def is_judge(request):
        return request.prompt.startswith("Grade")

    def delay_reply(request):
        is_warm_up = request.prompt.startswith("c:")
        return None if is_warm_up else wait_for_sibling("judges" if is_judge(request) else "steps")

    mock_api.fault_hook = delay_reply
    mock_api.reply_hook = lambda request: "Verdict: pass" if is_judge(request) else "text"
    judges = {name: {"rubric": f"{name}?", "model": MODEL} for name in ("clear", "brief")}
    answer = "{% if steps.c %}{{ steps.a }} {{ steps.b }}{% endif %}"
    in_process_project.write_experiment(
        task={"type": "text"}, steps=STEPS | judges | {"answer": answer}
    )
    assert in_process_project.run_in_process(limit=1).complete
    assert (peak_counts, mock_api.request_count) == ({"steps": 2, "judges": 2}, 5)


def test_stored_refusal_prevents_sibling_requests(in_process_project, mock_api):
    mock_api.reply_hook = lambda request: {"refusal": "no"}
    in_process_project.write_experiment(steps=STEPS | {"answer": "{{ steps.a }}!"})
    in_process_project.run_in_process()
    in_process_project.write_experiment(steps=STEPS | {"answer": "{{ steps.a }}{{ steps.b }}"})
    assert evalfleet.plan("e.yaml").to_send == 0
    assert in_process_project.run_in_process().complete and mock_api.request_count == 20


def test_unread_sibling_counts_in_the_runs_cost(in_process_project, mock_api):
    mock_api.reply_hook = lambda request: {"refusal": "no"} if request.prompt[0] == "a" else "yes"
    in_process_project.write_experiment(steps=STEPS | {"answer": "{{ steps.a }}{{ steps.b }}"})
    result = in_process_project.run_in_process()
    assert result.complete and set(result.answers["status"]) == {"refused"}
    assert result.manifest["calls"]["bought"] == mock_api.request_count > 20


def test_items_waiting_for_shared_requests_are_bounded(in_process_project, monkeypatch):
    monkeypatch.setattr(step_executor, "MAX_READY_REQUESTS", 15)
    in_process_project.write_experiment(examples="errors", shots=2)
    grid = compile_experiment("e.yaml", GridOptions()).grid
    executor = StepExecutor(grid.step_plans, is_stored=lambda key: False)
    probes = executor.take_ready_requests("small", 100, math.inf)
    assert len(probes) == 12
    assert not executor.take_ready_requests("small", 100, math.inf)
    assert (executor.started_count, executor.cancel_plans([])) == (15, set())

    executor.record_results({probe.key: REPLY for probe in probes[1:]})
    assert not executor.take_ready_requests("small", 100, math.inf)
    executor.record_results({probes[0].key: REPLY})
    assert len(executor.take_ready_requests("small", 100, math.inf)) == 15
    assert len(executor.take_ready_requests("small", 100, math.inf)) == 5
