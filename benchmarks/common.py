"""Shared benchmark code: the standard workload, CPU pinning, process statistics and tables."""

import compileall
import os
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.support.project import Project
from tests.support.redis_server import RedisServer

REPOSITORY_ROOT = Path(__file__).parents[1]
CONCURRENCY = 256
LATENCY_SECONDS = 0.02
MEASURED_CORE = min(os.sched_getaffinity(0))
BACKGROUND_CORE = max(os.sched_getaffinity(0))  # for the mock API, Redis and the benchmark itself
PIN_PREFIX = ("taskset", "-c", str(MEASURED_CORE))


class ProcessUsage(NamedTuple):
    peak_megabytes: float
    cpu_seconds: float


def find_packages(source_root):
    return sorted(source_root.glob("*/evalfleet*/"))


def compile_source(source_root=REPOSITORY_ROOT):
    """Write bytecode, as installation does, so that no measured process has to compile."""
    for package in find_packages(source_root):
        compileall.compile_dir(package, quiet=1)


def make_sentences(count, start=0):
    """Yield `count` distinct (title, label) rows with alternating labels."""
    for index in range(start, start + count):
        prefix, label = ("bait", "clickbait") if index % 2 else ("news", "news")
        title = f"{prefix} {index}: council weighs a plan for the old harbour after a long summer"
        yield title, label


def write_sentences(project, item_count):
    """Write a test file of `item_count` rows, and a disjoint train file of 100."""
    project.write_data(make_sentences(item_count))
    project.write_data(make_sentences(100, start=10**8), "train.csv")


def prepare_project(directory, mock_api, call_count):
    """Create the standard workload: one ten-shot request for each of `call_count` items."""
    project = Project(directory, mock_api.url)
    write_sentences(project, call_count)
    project.write_experiment(shots=[10], model={"limits": {"concurrency": CONCURRENCY}})
    return project


@contextmanager
def create_project(mock_api):
    """Yield a project in a temporary directory, and kill its processes on exit."""
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Project(Path(directory), mock_api.url)) as project,
    ):
        yield project


@contextmanager
def start_redis(*options):
    """Yield a private Redis server with a temporary data directory."""
    with tempfile.TemporaryDirectory() as directory:
        server = RedisServer(Path(directory), *options)
        try:
            yield server
        finally:
            server.stop()


def read_process_usage(process):
    """Return the peak resident memory and the CPU time of a running process, from /proc."""
    status_lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in status_lines)
    stat_fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = map(int, stat_fields[11:13])
    return ProcessUsage(
        peak_megabytes=int(status.get("VmHWM", "0").split()[0]) / 1000,  # a zombie has no VmHWM
        cpu_seconds=(user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK"),
    )


def print_table_header(*columns):
    """Print the header of a Markdown table."""
    print_table_row(*columns)
    print("|---" * len(columns) + "|")


def print_table_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)
