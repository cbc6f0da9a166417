"""`evalfleet.run`, `plan`, `score` and `load`, and their async forms."""

import asyncio
import signal
import subprocess
import sys
import threading
from datetime import timedelta

import polars as pl
import pytest

import evalfleet
from evalfleet.api import RunOptions
from evalfleet.api_options import convert_options
from evalfleet.cli.arguments import build_parser
from evalfleet.execution import planner
from evalfleet.execution.options import FIELDS_BY_OPTION_NAME, ExecutionOptions
from tests.support.project import PROMPT, TASK, make_headlines
from tests.support.redis_server import wait_until


def test_typed_experiment_with_frame_matches_cli_result(in_process_project, mock_api, capsys):
    in_process_project.run_experiment()
    experiment = evalfleet.Experiment(
        name="typed",
        task=evalfleet.Task(**TASK),
        datasets={
            "mine": evalfleet.Dataset(test=pl.read_csv("test.csv"), input="title", gold="label")
        },
        prompts={"p1": PROMPT},
        models={
            "small": evalfleet.Model(
                id="myhost/some-model", params={"max_tokens": 16, "temperature": 0}
            )
        },
    )
    plan = evalfleet.plan(experiment)
    assert (plan.calls, plan.to_send, plan.models["cached"].item()) == (20, 0, 20)
    result = evalfleet.run(experiment)
    assert result.complete and result.answers.equals(in_process_project.read_answers())
    assert evalfleet.load("runs/typed").scores.equals(result.scores)
    loaded_scores = evalfleet.load("runs/study").scores
    assert loaded_scores["value"].equals(in_process_project.read_scores()["value"])
    assert mock_api.billed_count == 20 and not capsys.readouterr().out


def test_run_and_run_async_work_inside_a_running_loop(in_process_project):
    async def run_both_forms():
        sync_result = evalfleet.run("e.yaml", limit=5)
        return sync_result, await evalfleet.run_async("e.yaml", only={"shots": 0})

    assert [result.answers.height for result in asyncio.run(run_both_forms())] == [5, 20]


def test_invalid_arguments_raise_input_error(in_process_project):
    with pytest.raises(evalfleet.InputError, match="did you mean 'limit'"):
        evalfleet.run("e.yaml", limt=5)
    with pytest.raises(evalfleet.InputError, match="datasets: this key is missing"):
        evalfleet.plan({"name": "x"})
    with pytest.raises(evalfleet.InputError, match="not a run directory"):
        evalfleet.load("nowhere")


def test_keyboard_interrupt_keeps_billed_responses(project, mock_api):
    project.write_data(make_headlines(2000))
    mock_api.latency = 0.3
    command = [sys.executable, "-c", "import evalfleet; evalfleet.run('e.yaml')"]
    with subprocess.Popen(
        command, cwd=project.directory, env=project.env, stderr=subprocess.PIPE
    ) as process:
        wait_until(lambda: mock_api.billed_count > 20)
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.stderr.read()
    assert project.read_answers().filter(status="ok").height == mock_api.billed_count < 2000


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("patience", "soon"),
        ("patience", -1),
        ("patience", float("nan")),
        ("limit", True),
        ("limit", 2.5),
        ("max_cost", "cheap"),
        ("max_cost", True),
        ("max_tokens", [5]),
        ("margin", 2),
        ("only", "shots=0"),
        ("models", [5]),
        ("fresh", True),
        ("out", 5),
        ("data", b"bytes"),
        ("redis", 6379),
        ("plugins", [5]),
        ("batch", "perhaps"),
        ("holdout", 0.2),
        ("stop_early", []),
        ("progress", "bar"),
    ],
)
def test_option_of_wrong_type_is_named(in_process_project, mock_api, name, value):
    with pytest.raises(evalfleet.InputError, match=f"^{name} must be"):
        evalfleet.run("e.yaml", **{name: value})
    assert mock_api.request_count == 0


def test_unambiguous_option_values_are_converted(in_process_project):
    options = {"limit": "5", "only": {"shots": range(1)}, "max_tokens": 1e6, "holdout": "false"}
    result = evalfleet.run("e.yaml", patience="5m", models=None, plugins=len, **options)
    assert result.complete and result.answers.height == 5
    for value in ("5m", "300", 300, timedelta(minutes=5)):
        assert convert_options({"patience": value}, ["patience"]) == {"patience": 300}


def test_every_execution_option_is_set_by_both_cli_and_api():
    cli_arguments = vars(build_parser().parse_args(["run", "e.yaml"]))
    assert FIELDS_BY_OPTION_NAME.keys() <= cli_arguments.keys() & RunOptions.__annotations__.keys()
    assert set(FIELDS_BY_OPTION_NAME.values()) == set(ExecutionOptions.__annotations__)


def test_score_without_predictions_calls_no_model(in_process_project, mock_api):
    with pytest.raises(evalfleet.InputError, match="predictions must be one or more paths"):
        evalfleet.score("e.yaml")
    assert mock_api.request_count == 0


def test_event_loop_stays_responsive_during_scoring(in_process_project):
    in_process_project.write_experiment(task=TASK | {"parser": "wait_for_heartbeat"})
    heartbeat = threading.Event()

    def wait_for_heartbeat(reply):
        heartbeat.clear()
        assert heartbeat.wait(5)
        return reply

    async def run_with_heartbeat():
        task = asyncio.create_task(evalfleet.run_async("e.yaml", plugins=[wait_for_heartbeat]))
        while not task.done():
            heartbeat.set()
            await asyncio.sleep(0.005)
        return task.result()

    assert asyncio.run(run_with_heartbeat()).complete


def test_plan_async_plans_on_another_thread(in_process_project, monkeypatch):
    create_plan = planner.plan_experiment
    threads = []

    async def record_thread(*arguments):
        threads.append(threading.current_thread())
        return await create_plan(*arguments)

    monkeypatch.setattr(planner, "plan_experiment", record_thread)
    assert asyncio.run(evalfleet.plan_async("e.yaml")).to_send == 20
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


def test_cancelling_run_async_drains_in_flight_requests(in_process_project, mock_api):
    in_process_project.write_data(make_headlines(2000))
    mock_api.latency = 0.3

    async def cancel_run():
        task = asyncio.create_task(evalfleet.run_async("e.yaml"))
        while not (mock_api.in_flight or task.done()):
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel_run())
    answer_count = in_process_project.read_answers().filter(status="ok").height
    assert 0 < answer_count == mock_api.request_count < 2000


def test_finish_column_reaches_the_scoring_options(in_process_project):
    rows = [("The answer is", "length")] + [("yes", "stop")] * 19
    in_process_project.write_data(rows, "replies.csv", header=("reply", "ending"))
    result = evalfleet.score("e.yaml", "replies.csv", column="reply", finish_column="ending")
    in_process_project.run_cli(
        "score", "e.yaml", "replies.csv", "--column", "reply", "--finish-column", "ending"
    )
    assert result.answers.filter(status="truncated").height == 1
    assert in_process_project.read_answers("runs/study-scored").equals(result.answers)
