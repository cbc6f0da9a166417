"""Signals, closed standard streams, resource limits and exit statuses of real processes."""

import os
import pty
import signal
import subprocess
import sys
import time

import pytest

from evalfleet.cli import commands
from evalfleet.cli.main import main
from tests.support.project import TASK, make_headlines
from tests.support.redis_server import wait_until

EVALFLEET_COMMAND = [sys.executable, "-m", "evalfleet"]


def start_process(project, command, **streams):
    process = subprocess.Popen(command, cwd=project.directory, env=project.env, **streams)
    project.processes.append(process)
    return process


def count_answers(project):
    return project.read_answers().filter(status="ok").height


def test_closing_the_terminal_drains_requests_and_writes_results(project, mock_api):
    project.write_data(make_headlines(2000))
    project.env["TERM"] = "xterm"
    mock_api.latency = 0.5
    controller, terminal = pty.openpty()
    process = start_process(
        project, [*EVALFLEET_COMMAND, "run", "e.yaml"], stdout=terminal, stderr=terminal
    )
    os.close(terminal)
    wait_until(lambda: mock_api.billed_count > 0 and mock_api.in_flight > 0)
    assert os.read(controller, 1000)  # the live progress bar
    os.close(controller)
    for _ in range(2):  # from the kernel, and from the shell
        process.send_signal(signal.SIGHUP)
        time.sleep(0.05)
    assert process.wait(60) == 3
    assert count_answers(project) == mock_api.billed_count == mock_api.request_count < 2000


def test_sighup_stays_ignored_under_nohup(project, mock_api):
    mock_api.latency = 0.3
    process = project.start_cli("run", "e.yaml", prefix=["nohup"])
    wait_until(lambda: mock_api.request_count > 0)
    process.send_signal(signal.SIGHUP)
    assert process.wait_for_result().exit_code == 0
    assert count_answers(project) == 20


@pytest.mark.parametrize("redirection", ["", "<&- >&- 2>&-", "2>/dev/full"])
def test_run_completes_with_unwritable_streams(project, mock_api, redirection):
    project.write_file("plugin.py", "print('a plugin may print', flush=True)")
    command = [*EVALFLEET_COMMAND, "run", "e.yaml", "--log-format", "json", "--plugin", "plugin.py"]
    reader, writer = os.pipe()
    os.close(reader)
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
    process = start_process(project, [*shell, *command], stdout=writer, stderr=writer)
    os.close(writer)
    assert process.wait(60) == 0
    assert count_answers(project) == mock_api.billed_count == 20


def test_worker_with_closed_streams_drains_on_sighup(project, mock_api, redis_server):
    project.write_data(make_headlines(60))
    mock_api.latency = 0.3
    command = [*EVALFLEET_COMMAND, "worker", "--redis", redis_server.url]
    worker = start_process(project, command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    worker.stdout.close()
    run = project.start_cli("run", "e.yaml", "--redis", redis_server.url)
    wait_until(lambda: mock_api.in_flight > 0)
    worker.send_signal(signal.SIGHUP)
    assert worker.wait(60) == 0
    mock_api.latency = 0
    project.start_worker(redis_server.url)
    assert run.wait_for_result().exit_code == 0
    assert mock_api.request_count == 60


def test_output_lost_to_a_full_disk_is_an_error(project):
    result = project.run_cli("schema", prefix=["sh", "-c", 'exec "$@" >/dev/full', "sh"], status=3)
    assert "cannot write to standard output" in result.stderr


def test_unexpected_exception_exits_70_with_traceback(monkeypatch, capsys):
    async def divide_by_zero(arguments):
        return 1 // 0

    monkeypatch.setattr(commands, "_handle_schema", divide_by_zero)
    with pytest.raises(SystemExit) as raised:
        main(["schema"])
    assert raised.value.code == 70
    assert "ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize(
    "plugin_code", ["sys.exit(1)", "def mine(reply): sys.exit(1)", "def mine(reply): sys.exit(0)"]
)
def test_plugin_cannot_choose_the_exit_status(in_process_project, capsys, plugin_code):
    in_process_project.write_file("plugin.py", f"import sys\n{plugin_code}")
    in_process_project.write_experiment(task=TASK | {"parser": "mine"})
    with pytest.raises(SystemExit) as raised:
        main(["run", "e.yaml", "--plugin", "plugin.py"])
    assert raised.value.code in (2, 70)
    assert "SystemExit" in capsys.readouterr().err


def test_low_open_file_limit_is_reported_before_any_request(project, mock_api):
    result = project.run_experiment(prefix=["sh", "-c", 'ulimit -n 40; exec "$@"', "sh"], status=2)
    assert "open files (ulimit -n) is 40" in result.stderr
    assert mock_api.request_count == 0


def test_run_stays_within_a_low_open_file_limit(project, mock_api):
    project.write_data(make_headlines(100))
    models = {name: {"id": f"myhost/{name}", "limits": {"concurrency": 200}} for name in "ab"}
    project.write_experiment(models=models)
    mock_api.latency = 0.1
    project.run_experiment(prefix=["sh", "-c", 'ulimit -n 64; exec "$@"', "sh"])
    assert count_answers(project) == mock_api.request_count == 200
    assert mock_api.peak_in_flight <= 12
