"""Compare the working tree's CPU time, wall time and peak memory with an earlier commit's.

python -m benchmarks.regression REVISION [--calls N] [--rounds N]

The two trees alternate within each scenario, and swap order in each round, so that changes in
machine load affect both equally. Both use this environment's installed libraries.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.common import (
    CONCURRENCY,
    LATENCY_SECONDS,
    REPOSITORY_ROOT,
    compile_source,
    create_project,
    find_packages,
    print_table_header,
    print_table_row,
    read_process_usage,
    start_redis,
    write_sentences,
)
from tests.support.mock_api.server import MockApiServer, make_default_reply
from tests.support.simulations.fault_mixes import STEPS

START_UP_ITEM_COUNT = 20
# On Linux a child's peak RSS starts at its parent's, so a minimal process must be the parent.
# Arguments: the output file, then the command to measure.
LAUNCHER_SCRIPT = """
import os, sys, time
started_at = time.monotonic()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
values = [usage.ru_utime + usage.ru_stime, time.monotonic() - started_at, usage.ru_maxrss / 1000]
with open(sys.argv[1], "w") as file:
    print(values, file=file)
sys.exit(os.waitstatus_to_exitcode(status))
"""
LOCATE_PACKAGES_SCRIPT = """
import importlib.util, sys
for name in sys.argv[1:]:
    print(*importlib.util.find_spec(name).submodule_search_locations, sep="\\n")
"""


class Measurement(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    peak_megabytes: float


def extract_revision(revision, directory):
    archive = subprocess.run(
        ["git", "-C", REPOSITORY_ROOT, "archive", revision], stdout=subprocess.PIPE
    )
    if archive.returncode:
        sys.exit(f"git cannot archive revision {revision!r}")
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)


def build_python_path(source_root):
    """Return a PYTHONPATH for a tree, after verifying that it overrides the editable install."""
    packages = find_packages(source_root)
    python_path = os.pathsep.join(str(package.parent) for package in packages)
    import_paths = subprocess.check_output(
        [sys.executable, "-P", "-c", LOCATE_PACKAGES_SCRIPT, *(path.name for path in packages)],
        env=os.environ | {"PYTHONPATH": python_path},
        text=True,
    ).splitlines()
    if not packages or list(map(Path, import_paths)) != packages:
        sys.exit(f"Expected to import evalfleet from {source_root}, but found {import_paths}")
    return python_path


def build_reply(request):
    """Echo the item for the first of STEPS, and classify it for any other prompt."""
    return request.item_text if request.prompt.startswith("Repeat") else make_default_reply(request)


class TreeBenchmark:
    """Runs the scenarios on one source tree, and collects `measurements` by table row."""

    def __init__(self, source_root, mock_api, call_count):
        compile_source(source_root)
        self.python_path = build_python_path(source_root)
        self.mock_api = mock_api
        self.call_count = call_count
        self.measurements = defaultdict(list)
        self._exit_stack = ExitStack()
        self._cached_steps_project = None

    def close(self):
        self._exit_stack.close()

    @contextmanager
    def _create_project(self, item_count, **experiment_keys):
        with create_project(self.mock_api) as project:
            project.env["PYTHONPATH"] = self.python_path
            write_sentences(project, item_count)
            project.write_experiment(
                model={"limits": {"concurrency": CONCURRENCY}},
                **(experiment_keys or {"shots": [10]}),
            )
            yield project

    def _measure_command(self, project, *arguments, expected_request_count):
        output_path = project.directory / "measurement.json"
        launcher = (sys.executable, "-I", "-S", "-c", LAUNCHER_SCRIPT, output_path)
        initial_request_count = self.mock_api.request_count
        result = project.start_cli(*arguments, prefix=launcher).wait_for_result(timeout=None)
        request_count = self.mock_api.request_count - initial_request_count
        if result.exit_code or request_count != expected_request_count:
            sys.exit(
                f"`evalfleet {' '.join(arguments)}` with PYTHONPATH={self.python_path} exited with "
                f"status {result.exit_code} after {request_count} requests "
                f"(expected {expected_request_count})\n{result.stderr}"
            )
        return Measurement(*json.loads(output_path.read_text()))

    def _measure_run(self, project, expected_request_count, *options):
        return self._measure_command(
            project, "run", "e.yaml", *options, expected_request_count=expected_request_count
        )

    def measure_start_up(self):
        with self._create_project(START_UP_ITEM_COUNT) as project:
            self.measurements["`--help`"].append(
                self._measure_command(project, "--help", expected_request_count=0)
            )
            self.measurements[f"run, {START_UP_ITEM_COUNT} items"].append(
                self._measure_run(project, START_UP_ITEM_COUNT)
            )

    def measure_local_store(self):
        with self._create_project(self.call_count) as project:
            self.measurements[f"run, {self.call_count:,} calls"].append(
                self._measure_run(project, self.call_count)
            )
            self.measurements["the same, cached"].append(self._measure_run(project, 0))

    def measure_redis_store(self):
        with start_redis() as redis, self._create_project(self.call_count) as project:
            worker = project.start_worker(redis.url)
            start_up_cpu_seconds = read_process_usage(worker).cpu_seconds
            run_measurement = self._measure_run(project, self.call_count, "--redis", redis.url)
            worker_usage = read_process_usage(worker)
        self.measurements["through Redis: run process"].append(run_measurement)
        self.measurements["through Redis: worker"].append(
            Measurement(
                cpu_seconds=worker_usage.cpu_seconds - start_up_cpu_seconds,
                wall_seconds=run_measurement.wall_seconds,
                peak_megabytes=worker_usage.peak_megabytes,
            )
        )

    def measure_cached_steps(self):
        """Measure a cached run with steps. The first call fills the cache, unmeasured."""
        if self._cached_steps_project is None:
            item_count = self.call_count // len(STEPS)
            self._cached_steps_project = self._exit_stack.enter_context(
                self._create_project(item_count, steps=STEPS, prompts={})
            )
            self._measure_run(self._cached_steps_project, item_count * len(STEPS))
        self.measurements[f"{len(STEPS)} steps, cached"].append(
            self._measure_run(self._cached_steps_project, 0)
        )


SCENARIOS = (
    TreeBenchmark.measure_start_up,
    TreeBenchmark.measure_local_store,
    TreeBenchmark.measure_redis_store,
    TreeBenchmark.measure_cached_steps,
)


def print_comparison(baseline, current):
    print_table_header("Scenario", "CPU, s", "Ratio", "Wall, s", "Ratio", "Peak MB", "Ratio")
    for scenario_name in baseline.measurements:
        cells = []
        for field_name, digit_count in zip(Measurement._fields, (3, 3, 0), strict=True):
            before, after = (
                median(getattr(sample, field_name) for sample in tree.measurements[scenario_name])
                for tree in (baseline, current)
            )
            cells.append(f"{before:.{digit_count}f} → {after:.{digit_count}f}")
            cells.append(f"{after / before:.3f}" if before else "")
        print_table_row(scenario_name, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", help="the commit to compare with")
    parser.add_argument("--calls", type=int, default=20_000, help="calls in each large run")
    parser.add_argument("--rounds", type=int, default=5, help="measurements per scenario and tree")
    options = parser.parse_args()
    if options.calls <= START_UP_ITEM_COUNT or options.rounds < 1:
        parser.error(f"--calls must exceed {START_UP_ITEM_COUNT}, and --rounds must be positive")

    with ExitStack() as stack:
        baseline_root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        extract_revision(options.revision, baseline_root)
        mock_api = stack.enter_context(closing(MockApiServer(record=False)))
        mock_api.latency = LATENCY_SECONDS
        mock_api.reply_hook = build_reply
        baseline, current = (
            stack.enter_context(closing(TreeBenchmark(source_root, mock_api, options.calls)))
            for source_root in (baseline_root, REPOSITORY_ROOT)
        )
        for round_index in range(options.rounds):
            print(f"round {round_index + 1} of {options.rounds}", file=sys.stderr)
            for measure_scenario in SCENARIOS:
                for tree in (current, baseline) if round_index % 2 else (baseline, current):
                    measure_scenario(tree)
                    mock_api.charges.clear()  # grows with each request
    print(f"{options.revision} → working tree; medians of {options.rounds} rounds\n")
    print_comparison(baseline, current)


if __name__ == "__main__":
    main()
