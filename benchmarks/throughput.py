"""Measure calls per second on one core, against a loopback mock API with 20 ms latency.

python -m benchmarks.throughput [CALLS]
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import aiohttp
import uvloop

from benchmarks.common import (
    BACKGROUND_CORE,
    CONCURRENCY,
    LATENCY_SECONDS,
    MEASURED_CORE,
    PIN_PREFIX,
    compile_source,
    prepare_project,
    start_redis,
)
from tests.support.mock_api.server import MockApiServer

REFERENCE_NAME = "bare aiohttp"
PYTHON_API_SCRIPT = "import evalfleet; evalfleet.run('e.yaml', fresh='api', progress=False)"


class Timing(NamedTuple):
    total_seconds: float
    sending_seconds: float | None  # from the first request to the last; None if there were none


def measure_timing(mock_api, run_workload):
    charges = mock_api.charges
    charges.clear()
    started_at = time.monotonic()
    run_workload()
    total_seconds = time.monotonic() - started_at
    return Timing(total_seconds, charges[-1][0] - charges[0][0] if charges else None)


async def send_bare_requests(url, call_count):
    """Send requests with aiohttp alone, without storing or scoring: the upper bound."""
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "word " * 260}]})
    remaining_requests = iter(range(call_count))
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def send_sequentially():
            for _ in remaining_requests:
                async with session.post(f"{url}/chat/completions", data=body) as response:
                    await response.json()

        await asyncio.gather(*(send_sequentially() for _ in range(CONCURRENCY)))


def run_bare_client(url, call_count, core):
    os.sched_setaffinity(0, {core})
    uvloop.run(send_bare_requests(url, call_count))


def measure_bare_client(mock_api, call_count):
    with ProcessPoolExecutor(1) as pool:
        submit_client = partial(pool.submit, run_bare_client, mock_api.url, core=MEASURED_CORE)
        submit_client(0).result()  # starts the process
        return measure_timing(mock_api, lambda: submit_client(call_count).result())


def measure_local_store(directory, mock_api, call_count):
    project = prepare_project(directory, mock_api, call_count)
    run_cli = partial(project.run_experiment, prefix=PIN_PREFIX)
    command = [*PIN_PREFIX, sys.executable, "-c", PYTHON_API_SCRIPT]
    run_script = partial(subprocess.run, command, cwd=directory, env=project.env, check=True)
    return {
        "embedded": measure_timing(mock_api, run_cli),
        "embedded, all cached": measure_timing(mock_api, run_cli),
        "Python API": measure_timing(mock_api, run_script),
    }


def measure_redis_store(directory, mock_api, call_count):
    with (
        start_redis() as redis,
        closing(prepare_project(directory, mock_api, call_count)) as project,
    ):
        project.start_worker(redis.url, prefix=PIN_PREFIX)
        return measure_timing(mock_api, partial(project.run_experiment, "--redis", redis.url))


def print_timings(timings, call_count):
    print(f"{'':22}{'total s':>9}{'calls/s':>9}{'while sending':>15}{'of bare':>9}")
    for name, (total_seconds, sending_seconds) in timings.items():
        line = f"{name:22}{total_seconds:9.2f}{call_count / total_seconds:9,.0f}"
        if sending_seconds:
            ratio = timings[REFERENCE_NAME].sending_seconds / sending_seconds
            line += f"{call_count / sending_seconds:15,.0f}{ratio:9.2f}"
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="?", type=int, default=20_000)
    call_count = parser.parse_args().calls
    compile_source()
    os.sched_setaffinity(0, {BACKGROUND_CORE})
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(MockApiServer(record=False)) as mock_api,
    ):
        mock_api.latency = LATENCY_SECONDS
        timings = {
            REFERENCE_NAME: measure_bare_client(mock_api, call_count),
            **measure_local_store(Path(directory, "embedded"), mock_api, call_count),
            "Redis, one worker": measure_redis_store(
                Path(directory, "fleet"), mock_api, call_count
            ),
        }
    print(f"{call_count:,} ten-shot calls, {mock_api.peak_in_flight} in flight at most")
    print_timings(timings, call_count)


if __name__ == "__main__":
    main()
