"""Run one job through evalfleet and other tools, each on one core with its cache enabled.

python -m benchmarks.peers [--calls N] [--repeats N] [--only TOOL] [--envs DIR]

Peers receive the prompts that evalfleet rendered, and write no report. Peak memory is that of a
tool's largest process, as reported by GNU time. promptfoo needs Node.js 26, and lm-deluge's cache
is built against LevelDB's headers (Debian's libleveldb-dev).
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import NamedTuple

from platformdirs import user_cache_path

from benchmarks.common import (
    BACKGROUND_CORE,
    CONCURRENCY,
    LATENCY_SECONDS,
    MEASURED_CORE,
    PIN_PREFIX,
    compile_source,
    make_sentences,
    prepare_project,
    print_table_header,
    print_table_row,
)
from tests.support.mock_api.server import NO, YES, MockApiServer, make_default_reply

PEER_PACKAGES = {  # the pinned package, then the dependencies of its fastest configuration
    "lm-deluge": ["lm-deluge==0.0.168", "plyvel==1.5.1"],
    "lm-eval": ["lm-eval[api]==0.4.13"],
    "inspect": ["inspect-ai==0.3.299", "openai==3.77.0"],
    "promptfoo": ["promptfoo@0.126.0"],
}
LM_DELUGE_SQLITE = "lm-deluge, SQLite cache"  # needs no compiler, but commits after each reply
NON_SCORING_TOOLS = {"lm-deluge", LM_DELUGE_SQLITE}
MAX_REPEATED_SECONDS = 40  # a peer whose first run takes longer is not repeated


class RequestSummary(NamedTuple):
    item_text: str
    prompt: str
    max_tokens: int | None
    temperature: float | None


class ToolRun(NamedTuple):
    seconds: float
    peak_megabytes: float
    accuracy: float | None


class RoundResult(NamedTuple):
    first_seconds: float
    first_megabytes: float
    cached_seconds: float
    cached_megabytes: float


def require_condition(condition, error_message):
    if not condition:
        sys.exit(f"FAILED: {error_message}")


def install_tool(tool, environments_directory):
    """Install a peer in its own environment if necessary, and return its job's command."""
    environment = environments_directory / tool
    job_path = Path(__file__).with_name(f"{tool.replace('-', '_')}_job.py")
    python = environment / "bin/python"
    job_command = [python, job_path]
    if tool == "promptfoo":
        setup_commands = [
            ["npm", "install", "--prefix", environment, "--no-audit", "--ignore-scripts"]
        ]
        job_command = ["node", job_path.with_suffix(".cjs"), environment / "node_modules/promptfoo"]
    elif shutil.which("uv"):
        setup_commands = [
            ["uv", "venv", "--allow-existing", "-p", sys.executable, environment],
            ["uv", "pip", "install", "--compile-bytecode", "-p", python],
        ]
    else:
        setup_commands = [
            [sys.executable, "-m", "venv", environment],
            [python, "-m", "pip", "install"],
        ]
    packages = PEER_PACKAGES[tool]
    stamp_path = environment / "installed"
    if not stamp_path.exists() or stamp_path.read_text().split() != packages:
        setup_commands[-1] += packages
        for command in setup_commands:
            subprocess.run(command, check=True, stdout=sys.stderr)
        stamp_path.write_text(" ".join(packages))
    return job_command


class PeerBenchmark:
    """Runs each tool's command, and verifies that all tools do the same work."""

    def __init__(self, mock_api, command_by_tool):
        self.mock_api = mock_api
        self.command_by_tool = command_by_tool
        self.received_requests = []
        mock_api.reply_hook = self.record_request

    def record_request(self, request):
        body = request.body
        for message in body["messages"]:
            if isinstance(message["content"], list):  # lm-deluge sends text as content blocks
                message["content"] = "".join(block["text"] for block in message["content"])
        max_tokens = body.get("max_tokens") or body.get("max_completion_tokens")
        self.received_requests.append(
            RequestSummary(request.item_text, request.prompt, max_tokens, body.get("temperature"))
        )
        return make_default_reply(request)

    def run_tool(self, tool, project, expected_call_count):
        mock_api = self.mock_api
        directory = project.directory
        self.received_requests.clear()
        mock_api.billed_requests.clear()
        mock_api.request_count = mock_api.peak_in_flight = 0
        command = [*PIN_PREFIX, "time", "-f", "%M", "-o", "peak", *self.command_by_tool[tool]]
        env = project.env | {"XDG_CACHE_HOME": str(directory), "XDG_DATA_HOME": str(directory)}
        started_at = time.monotonic()
        process = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)
        seconds = time.monotonic() - started_at
        require_condition(
            process.returncode == 0,
            f"{tool} exited with status {process.returncode}\n{process.stdout}{process.stderr}",
        )
        require_condition(
            mock_api.request_count == mock_api.billed_count == expected_call_count,
            f"{tool} sent {mock_api.request_count} calls and was billed for "
            f"{mock_api.billed_count}; expected {expected_call_count}",
        )
        require_condition(
            mock_api.peak_in_flight <= CONCURRENCY,
            f"{tool} had {mock_api.peak_in_flight} calls in flight; the limit is {CONCURRENCY}",
        )
        if tool == "evalfleet":
            accuracy = project.read_scores().filter(metric="accuracy")["value"].item()
        else:
            accuracy = json.loads(process.stdout.splitlines()[-1])
        peak_kibibytes = int((directory / "peak").read_text())
        return ToolRun(seconds, peak_kibibytes * 1024 / 1e6, accuracy)

    def run_round(self, tool, call_count, expected_requests, expected_accuracy):
        """Run a tool with an empty cache, and then again with the filled cache."""
        label_by_item = dict(make_sentences(call_count))
        reply_by_label = {"clickbait": YES, "news": NO}
        rows = [
            {"prompt": request.prompt, "gold": reply_by_label[label_by_item[request.item_text]]}
            for request in expected_requests
        ]
        job = {"url": self.mock_api.url, "in_flight": CONCURRENCY, "rows": rows}
        with tempfile.TemporaryDirectory() as directory:
            project = prepare_project(Path(directory), self.mock_api, call_count)
            project.write_file("job.json", json.dumps(job))
            first_run = self.run_tool(tool, project, call_count)
            require_condition(
                Counter(self.received_requests) == expected_requests,
                f"{tool} sent different prompts or parameters than evalfleet",
            )
            cached_run = self.run_tool(tool, project, 0)
        if tool not in NON_SCORING_TOOLS:
            for run in (first_run, cached_run):
                require_condition(
                    abs(run.accuracy - expected_accuracy) < 0.1 / call_count,
                    f"{tool} scored {run.accuracy}; expected {expected_accuracy}",
                )
        return RoundResult(
            first_run.seconds,
            first_run.peak_megabytes,
            cached_run.seconds,
            cached_run.peak_megabytes,
        )

    def run_rounds(self, call_count, repeat_count):
        """Yield (tool, RoundResult) pairs, alternating between the tools."""
        with tempfile.TemporaryDirectory() as directory:
            project = prepare_project(Path(directory), self.mock_api, call_count)
            expected_accuracy = self.run_tool("evalfleet", project, call_count).accuracy
        expected_requests = Counter(self.received_requests)
        slow_tools = set()
        for tool in list(self.command_by_tool) * repeat_count:
            if tool in slow_tools:
                continue
            result = self.run_round(tool, call_count, expected_requests, expected_accuracy)
            if tool in PEER_PACKAGES and result.first_seconds > MAX_REPEATED_SECONDS:
                slow_tools.add(tool)
            yield tool, result


def print_report(results_by_tool):
    medians = {
        tool: RoundResult(*map(median, zip(*results, strict=True)))
        for tool, results in results_by_tool.items()
    }
    print_table_header("Tool", "Runs", "First run, s", "Peak MB", "Cached run, s", "Peak MB")
    for tool, values in medians.items():
        columns = zip(values, medians["evalfleet"], (2, 0, 2, 0), strict=True)
        cells = [
            f"{value:.{digit_count}f} ({value / reference:.2f}×)"
            for value, reference, digit_count in columns
        ]
        print_table_row(PEER_PACKAGES.get(tool, [tool])[0], len(results_by_tool[tool]), *cells)


def parse_options():
    parser = argparse.ArgumentParser("python -m benchmarks.peers")
    parser.add_argument("--calls", type=int, default=5000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--only", action="append", choices=["evalfleet", *PEER_PACKAGES], help="repeatable"
    )
    parser.add_argument("--envs", type=Path, default=user_cache_path("evalfleet-peers"))
    options = parser.parse_args()
    if options.calls < 1 or options.repeats < 1:
        parser.error("--calls and --repeats must be at least 1")
    return options


def main():
    options = parse_options()
    require_condition(
        MEASURED_CORE != BACKGROUND_CORE and shutil.which("time"),
        "this benchmark needs two cores and GNU time",
    )
    peers = [tool for tool in PEER_PACKAGES if tool in (options.only or PEER_PACKAGES)]
    require_condition("promptfoo" not in peers or shutil.which("npm"), "promptfoo needs Node.js 26")
    command_by_tool = {"evalfleet": [sys.executable, "-m", "evalfleet", "run", "e.yaml"]}
    command_by_tool |= {tool: install_tool(tool, options.envs.resolve()) for tool in peers}
    if "lm-deluge" in peers:
        command_by_tool[LM_DELUGE_SQLITE] = [*command_by_tool["lm-deluge"], "SQLite"]

    compile_source()
    os.sched_setaffinity(0, {BACKGROUND_CORE})
    results_by_tool = {tool: [] for tool in command_by_tool}
    with closing(MockApiServer(record=False)) as mock_api:
        mock_api.latency = LATENCY_SECONDS
        benchmark = PeerBenchmark(mock_api, command_by_tool)
        list(benchmark.run_rounds(10, 1))  # warm-up: compiles bytecode and fills the page cache
        for tool, result in benchmark.run_rounds(options.calls, options.repeats):
            print(
                f"{tool}: {result.first_seconds:.2f} s, cached {result.cached_seconds:.2f} s",
                file=sys.stderr,
            )
            results_by_tool[tool].append(result)
    print(
        f"{options.calls:,} ten-shot calls, up to {CONCURRENCY} in flight; medians (× evalfleet)\n"
    )
    print_report(results_by_tool)


if __name__ == "__main__":
    main()
