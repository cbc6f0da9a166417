"""Measure time and memory from 10,000 to 1,000,000 calls on both stores, or a fleet's capacity.

python -m benchmarks.scale [CALLS ...]     (default: 10000 100000 1000000)
python -m benchmarks.scale fleet [--size-factor F]
"""

import argparse
import os
import random
import time
from collections import deque
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple

from benchmarks.common import (
    BACKGROUND_CORE,
    CONCURRENCY,
    LATENCY_SECONDS,
    PIN_PREFIX,
    compile_source,
    create_project,
    print_table_header,
    print_table_row,
    read_process_usage,
    start_redis,
    write_sentences,
)
from tests.support.mock_api.server import MockApiServer
from tests.support.project import PROMPT

CALLS_PER_ITEM = 20  # as in the detection study: 2 prompts × (0 shots, or 3 shot counts × 3 seeds)
COLUMNS = (
    "Calls",
    "Store",
    "µs per call",
    "× mock API CPU",
    "First call, s",
    "Run, MB",
    "Worker, MB",
    "Cached calls/s",
    "Redis, bytes per answer",
)


class TimedMockApiServer(MockApiServer):
    """Records the times of the first and last request, in constant memory."""

    def __init__(self, latency):
        super().__init__(record=False)
        self.latency = latency
        self.charges = deque(maxlen=1)
        self.first_request_at = None
        self.fault_hook = self._record_request

    def _record_request(self, request):
        self.first_request_at = self.first_request_at or request.received_at
        self.billed_requests.clear()

    @property
    def active_seconds(self):
        last_request_at, _ = self.charges[-1]
        return last_request_at - self.first_request_at


class RunMeasurement(NamedTuple):
    started_at: float
    seconds: float
    peak_megabytes: float


class FleetSnapshot(NamedTuple):
    timestamp: float
    request_count: int
    cpu_seconds_by_component: dict


@contextmanager
def create_grid_project(call_count, latency=LATENCY_SECONDS, concurrency=CONCURRENCY, **limits):
    """Yield a project that makes `call_count` calls, its mock API and a Redis server."""
    with (
        closing(TimedMockApiServer(latency)) as mock_api,
        start_redis() as redis,
        create_project(mock_api) as project,
    ):
        write_sentences(project, call_count // CALLS_PER_ITEM)
        project.write_experiment(
            prompts={"p1": PROMPT, "p2": f"Be brief. {PROMPT}"},
            shots=[0, 5, 10, 20],
            seeds=[1, 2, 3],
            model={"limits": {"concurrency": concurrency, **limits}},
        )
        yield project, mock_api, redis


def measure_run(project, *options, prefix=()):
    """Run the experiment, and sample its peak memory until it exits."""
    started_at = time.monotonic()
    process = project.start_cli("run", "e.yaml", *options, prefix=prefix)
    peak_megabytes = 0
    while process.poll() is None:
        peak_megabytes = max(peak_megabytes, read_process_usage(process).peak_megabytes)
        time.sleep(0.02)
    assert process.returncode == 0, process.stderr_text
    return RunMeasurement(started_at, time.monotonic() - started_at, peak_megabytes)


def print_scaling_row(call_count, uses_redis):
    with create_grid_project(call_count) as (project, mock_api, redis):
        options = ["--redis", redis.url] if uses_redis else []
        worker = project.start_worker(redis.url, prefix=PIN_PREFIX) if uses_redis else None
        initial_cpu_seconds = time.process_time()
        first_run = measure_run(project, *options, prefix=() if uses_redis else PIN_PREFIX)
        # The mock API's work per call is constant, so its CPU time measures the machine's speed.
        mock_api_cpu_seconds = time.process_time() - initial_cpu_seconds
        assert mock_api.request_count == call_count
        cached_run = measure_run(project, *options, prefix=PIN_PREFIX)
        worker_memory_cell = redis_memory_cell = ""
        if uses_redis:
            worker_memory_cell = f"{read_process_usage(worker).peak_megabytes:.0f}"
            stored_bytes = redis.client.memory_usage("evalfleet:answers", samples=0)
            redis_memory_cell = f"{stored_bytes / call_count:.0f}"
        print_table_row(
            f"{call_count:,}",
            "Redis" if uses_redis else "embedded",
            f"{1e6 * first_run.seconds / call_count:.0f}",
            f"{first_run.seconds / mock_api_cpu_seconds:.2f}",
            f"{mock_api.first_request_at - first_run.started_at:.1f}",
            f"{max(first_run.peak_megabytes, cached_run.peak_megabytes):.0f}",
            worker_memory_cell,
            f"{call_count / cached_run.seconds:,.0f}",
            redis_memory_cell,
        )


def print_worker_capacity(call_count):
    with create_grid_project(call_count, latency=2, concurrency=2000) as (project, mock_api, redis):
        worker = project.start_worker(redis.url)
        measure_run(project, "--redis", redis.url)
        print(
            f"One worker had {mock_api.peak_in_flight:,} calls of 2 s in flight, "
            f"in {read_process_usage(worker).peak_megabytes:.0f} MB."
        )


def measure_fleet_rate(worker_count, calls_per_worker):
    """Return calls per second, with 100 calls of 1 s in flight for each worker."""
    with create_grid_project(
        calls_per_worker * worker_count, latency=1, concurrency=100 * worker_count
    ) as (project, mock_api, redis):
        for _ in range(worker_count):
            project.start_worker(redis.url)
        measure_run(project, "--redis", redis.url)
        return mock_api.request_count / mock_api.active_seconds


def print_cpu_per_call(case_name, worker_count, call_count, **grid_options):
    """Print each component's CPU time per call, between 20% and 90% of a run."""
    with create_grid_project(call_count, **grid_options) as (project, mock_api, redis):
        workers = [project.start_worker(redis.url, prefix=PIN_PREFIX) for _ in range(worker_count)]
        run_process = project.start_cli("run", "e.yaml", "--redis", redis.url)

        def take_snapshot_at(progress_fraction):
            while mock_api.request_count < progress_fraction * call_count:
                assert run_process.poll() is None, run_process.stderr_text
                time.sleep(0.05)
            redis_usage = redis.client.info("cpu")
            cpu_seconds = {
                "workers": sum(read_process_usage(worker).cpu_seconds for worker in workers),
                "the scheduler": read_process_usage(run_process).cpu_seconds,
                "Redis": redis_usage["used_cpu_sys"] + redis_usage["used_cpu_user"],
            }
            return FleetSnapshot(time.monotonic(), mock_api.request_count, cpu_seconds)

        start = take_snapshot_at(0.2)
        end = take_snapshot_at(0.9)
    request_count = end.request_count - start.request_count
    if not request_count:
        print(f"{case_name}: {call_count:,} calls are too few to measure; raise --size-factor.")
        return
    costs = ", ".join(
        f"{name} {1e6 * (seconds - start.cpu_seconds_by_component[name]) / request_count:.0f}"
        for name, seconds in end.cpu_seconds_by_component.items()
    )
    rate = request_count / (end.timestamp - start.timestamp)
    print(f"{case_name}, {rate:,.0f} calls per second; µs of CPU per call: {costs}.")


def print_fleet_capacity(size_factor):
    def scale_count(call_count):
        return CALLS_PER_ITEM * max(1, round(size_factor * call_count / CALLS_PER_ITEM))

    print_worker_capacity(scale_count(20_000))
    single_worker_rate = measure_fleet_rate(1, scale_count(6000))
    speedup = measure_fleet_rate(8, scale_count(6000)) / single_worker_rate
    print(f"With 100 calls of 1 s in flight each, eight workers are {speedup:.2f}× as fast as one.")
    print_cpu_per_call("One worker at full speed", 1, scale_count(100_000))
    print_cpu_per_call(
        "Eight workers under a token limit",
        8,
        scale_count(20_000),
        latency=partial(random.Random(1).uniform, 0.5, 1.5),
        concurrency=800,
        tpm=10**7,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="*", default=["10000", "100000", "1000000"])
    parser.add_argument("--size-factor", type=float, default=1, help="scales the calls of `fleet`")
    options = parser.parse_args()
    compile_source()
    if options.calls == ["fleet"]:
        print_fleet_capacity(options.size_factor)
        return
    if not all(text.isdecimal() and int(text) % CALLS_PER_ITEM == 0 for text in options.calls):
        parser.error(f"CALLS must be `fleet`, or multiples of {CALLS_PER_ITEM}")
    os.sched_setaffinity(0, {BACKGROUND_CORE})
    print_table_header(*COLUMNS)
    for call_count in map(int, options.calls):
        print_scaling_row(call_count, uses_redis=False)
        print_scaling_row(call_count, uses_redis=True)


if __name__ == "__main__":
    main()
