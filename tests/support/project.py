"""A project directory with data and an experiment file, and helpers to run evalfleet in it."""

import csv
import itertools
import json
import os
import subprocess
import sys
from dataclasses import dataclass

import polars as pl
import yaml

import evalfleet
from tests.support.forkserver import run_forked_command
from tests.support.mock_api.server import NO, YES
from tests.support.redis_server import wait_until

PROMPT = """I want you to detect whether the input sentence is clickbait or not.
{% for example in examples %}
Input: {{ example.input }}
Output: {{ example.answer }}
{% endfor %}
Input: {{ input }}
Output:
"""
TASK = {
    "type": "classify",
    "labels": {"clickbait": [YES, "yes"], "news": [NO, "no"]},
    "positive": "clickbait",
}
MODEL = {"id": "myhost/some-model", "params": {"max_tokens": 16, "temperature": 0}}
DATASET = {"test": "test.csv", "train": "train.csv", "input": "title", "gold": "label"}
PRICE = {"input": 1.0, "output": 4.0, "cached": 0.1, "cache_write": 1.25}  # the mock API's
API_KEY = "sk-test-0123456789abcdef"
COMMAND_TIMEOUT_SECONDS = 120
_PROVIDER_ENV_SUFFIXES = ("_API_KEY", "_BASE_URL", "_ENDPOINT_ID")


def make_headlines(count, start=0):
    """Return `count` (title, label) rows, sorted by label as real files often are."""
    indices = range(start, start + count)
    clickbait_rows = [(f"bait {index}", "clickbait") for index in indices if index % 2]
    news_rows = [(f"news {index}", "news") for index in indices if not index % 2]
    return clickbait_rows + news_rows


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    @classmethod
    def from_logs(cls, exit_code, log_path):
        """Read a command's output files, and assert that it printed no traceback."""
        stdout = log_path.with_suffix(".out").read_text("utf-8")
        stderr = log_path.with_suffix(".err").read_text("utf-8")
        assert "Traceback" not in stderr, stderr
        return cls(exit_code, stdout, stderr)


class CommandProcess(subprocess.Popen):
    """A subprocess whose output goes to `log_path` with the suffixes .out and .err."""

    def __init__(self, command, log_path, **options):
        self._log_path = log_path
        with (
            log_path.with_suffix(".out").open("wb") as stdout,
            log_path.with_suffix(".err").open("wb") as stderr,
        ):
            super().__init__(
                command, stdout=stdout, stderr=stderr, stdin=subprocess.DEVNULL, **options
            )

    @property
    def stderr_text(self):
        return self._log_path.with_suffix(".err").read_text("utf-8")

    def wait_for_result(self, timeout=COMMAND_TIMEOUT_SECONDS):
        return CommandResult.from_logs(self.wait(timeout), self._log_path)


class Project:
    """A directory with test.csv, train.csv and e.yaml, whose provider `myhost` is at `url`.

    With `use_forkserver`, `run_cli` forks from a preloaded process where possible. `start_cli`
    always starts a new interpreter.
    """

    def __init__(self, directory, url, use_forkserver=False):
        self.directory = directory
        self.processes = []
        self._use_forkserver = use_forkserver
        self._log_numbers = itertools.count()
        (directory / "logs").mkdir(parents=True)
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.endswith(_PROVIDER_ENV_SUFFIXES) and not name.startswith("EVALFLEET_")
        } | {
            "EVALFLEET_HOME": str(directory / "home"),
            "MYHOST_BASE_URL": url,
            "MYHOST_API_KEY": API_KEY,
        }
        self.write_data(make_headlines(20))
        self.write_data(make_headlines(12, start=10_000_000), "train.csv")
        self.write_experiment()

    def get_provider_env(self, provider):
        """Return the environment variables that point a built-in provider at the mock API."""
        return {
            f"{provider.upper()}_BASE_URL": self.env["MYHOST_BASE_URL"],
            f"{provider.upper()}_API_KEY": API_KEY,
        }

    def write_data(self, rows, name="test.csv", header=("title", "label")):
        with (self.directory / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *rows] if header else rows)

    def write_experiment(self, file="e.yaml", model=None, dataset=None, **keys):
        """Write the default experiment, overriding its model, dataset and top-level keys."""
        content = {
            "name": "study",
            "task": TASK,
            "datasets": {"mine": DATASET | (dataset or {})},
            "prompts": {"p1": PROMPT},
            "models": {"small": MODEL | (model or {})},
        }
        self.write_file(file, yaml.safe_dump(content | keys, sort_keys=False, allow_unicode=True))

    def write_file(self, name, content):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def _make_log_path(self):
        return self.directory / "logs" / f"command{next(self._log_numbers)}"

    def _build_env(self, overrides):
        """Return the project's environment with `overrides`, in which None unsets a variable."""
        return {name: value for name, value in (self.env | overrides).items() if value is not None}

    def start_cli(self, *arguments, cwd=None, prefix=(), **env):
        """Start a command without waiting for it. `prefix` is a wrapper, such as taskset."""
        command = [*prefix, sys.executable, "-m", "evalfleet", *map(str, arguments)]
        process = CommandProcess(
            command, self._make_log_path(), cwd=cwd or self.directory, env=self._build_env(env)
        )
        self.processes.append(process)
        return process

    def run_cli(self, *arguments, status=0, cwd=None, prefix=(), **env):
        """Run a command, assert that its exit code is `status`, and return its CommandResult."""
        # Python reads some environment variables only at start-up, so `env` needs a new process.
        if self._use_forkserver and not (prefix or env):
            log_path = self._make_log_path()
            exit_code = run_forked_command(
                [*map(str, arguments)],
                log_path,
                cwd or self.directory,
                self._build_env(env),
                COMMAND_TIMEOUT_SECONDS,
            )
            result = CommandResult.from_logs(exit_code, log_path)
        else:
            result = self.start_cli(*arguments, cwd=cwd, prefix=prefix, **env).wait_for_result()
        assert result.exit_code == status, result.stdout + result.stderr
        return result

    def run_experiment(self, *arguments, **options):
        return self.run_cli("run", "e.yaml", *arguments, **options)

    def start_worker(self, url, *arguments, wait=True, **env):
        """Start a worker in an empty directory, as on another machine."""
        worker_directory = self.directory / f"machine{len(self.processes)}"
        worker_directory.mkdir()
        env = {"EVALFLEET_HOME": str(worker_directory)} | env
        worker = self.start_cli("worker", "--redis", url, *arguments, cwd=worker_directory, **env)
        if wait:
            wait_until(lambda: "joined" in worker.stderr_text or worker.poll() is not None)
        return worker

    def run_in_process(self, *plugins, **options):
        """Call `evalfleet.run`. Requires the `in_process_project` fixture."""
        return evalfleet.run("e.yaml", plugins=plugins, progress=False, **options)

    def read_answers(self, out="runs/study"):
        return pl.read_parquet(self.directory / out / "answers.parquet")

    def read_scores(self, out="runs/study"):
        return pl.read_csv(self.directory / out / "scores.csv")

    def read_manifest(self, out="runs/study"):
        return json.loads((self.directory / out / "manifest.json").read_text("utf-8"))

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
