"""A seeded soak test: four workers, a fault every few seconds, and no lost or wrong answer.

python -m benchmarks.chaos [--calls N] [--seed N] [--namespace]

With --namespace, which needs root and iproute2, one worker runs in a separate network namespace,
and is also disconnected and reconnected.
"""

import argparse
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, contextmanager, nullcontext
from functools import partial

import polars as pl

from benchmarks.common import create_project, start_redis
from tests.support.mock_api.server import MockApiServer, make_error_response
from tests.support.mock_api.unusual_responses import RETRIED_BILLED, SCORE_PRESERVING
from tests.support.project import make_headlines

CONCURRENCY = 64
WORKER_COUNT = 4
PROVIDER_FAULT_RATE = 0.02
PROVIDER_FAULTS = (lambda request: make_error_response(503), *SCORE_PRESERVING)
TIMEOUT_SECONDS = 3600
HOST_ADDRESS = "10.213.0.1"
NAMESPACE_ADDRESS = "10.213.0.2"


def run_ip_command(command):
    subprocess.run(["ip", *command.split()], check=True)


@contextmanager
def create_network_namespace():
    run_ip_command("netns add evalfleet")
    try:
        run_ip_command("link add evalfleet0 type veth peer name evalfleet1 netns evalfleet")
        run_ip_command(f"addr add {HOST_ADDRESS}/30 dev evalfleet0")
        run_ip_command(f"-n evalfleet addr add {NAMESPACE_ADDRESS}/30 dev evalfleet1")
        run_ip_command("link set evalfleet0 up")
        run_ip_command("-n evalfleet link set evalfleet1 up")
        yield
    finally:
        run_ip_command("netns delete evalfleet")


class SoakTest:
    """Runs one experiment without faults, then again on a fleet while injecting faults."""

    def __init__(self, project, mock_api, redis, redis_host, options):
        self.project = project
        self.mock_api = mock_api
        self.redis = redis
        self.redis_url = f"redis://{redis_host}:{redis.port}"
        self.call_count = options.calls
        self.uses_namespace = options.namespace
        self.process_fault_rng = random.Random(options.seed)
        self.provider_fault_rng = random.Random(0)
        self.billed_fault_count = 0
        self.scheduled_recoveries = []  # (monotonic deadline, function)
        self.workers = [None] * WORKER_COUNT
        self.run_process = None
        project.write_data(make_headlines(options.calls))
        project.write_experiment(model={"limits": {"concurrency": CONCURRENCY}, "timeout": 20})

    def restart_dead_processes(self):
        for index, worker in enumerate(self.workers):
            if not worker or worker.poll() is not None:
                is_isolated = self.uses_namespace and index == 0
                prefix = ("ip", "netns", "exec", "evalfleet") if is_isolated else ()
                self.workers[index] = self.project.start_worker(
                    self.redis_url, wait=False, prefix=prefix
                )
        if not self.run_process or self.run_process.poll() not in (None, 0):
            self.run_process = self.project.start_cli("run", "e.yaml", "--redis", self.redis_url)

    def run_due_recoveries(self):
        for deadline, recover in self.scheduled_recoveries.copy():
            if deadline < time.monotonic():
                self.scheduled_recoveries.remove((deadline, recover))
                recover()

    def schedule_recovery(self, recover):
        deadline = time.monotonic() + self.process_fault_rng.uniform(2, 12)
        self.scheduled_recoveries.append((deadline, recover))

    def suspend_process(self, process):
        process.send_signal(signal.SIGSTOP)
        self.schedule_recovery(partial(process.send_signal, signal.SIGCONT))

    def disconnect_isolated_worker(self):
        run_ip_command("-n evalfleet link set evalfleet1 down")
        self.schedule_recovery(partial(run_ip_command, "-n evalfleet link set evalfleet1 up"))

    def restart_redis(self):
        self.redis.stop()
        self.redis.start()

    def build_process_faults(self):
        """Return a function for each fault name. Worker faults apply to one random worker."""
        worker = self.process_fault_rng.choice(self.workers)
        faults = {
            "worker killed": worker.kill,
            "worker drained": worker.terminate,
            "worker suspended": partial(self.suspend_process, worker),
            "scheduler killed": self.run_process.kill,
            "Redis restarted": self.restart_redis,
            "Redis suspended": partial(self.suspend_process, self.redis.process),
        }
        if self.uses_namespace:
            faults["worker disconnected"] = self.disconnect_isolated_worker
        return faults

    def inject_process_fault(self, fault_counts):
        """Inject one of the least used faults, unless the run is about to finish."""
        faults = self.build_process_faults()
        name = min(faults, key=lambda name: (fault_counts[name], self.process_fault_rng.random()))
        if self.mock_api.billed_count < 0.98 * self.call_count:
            faults[name]()
            fault_counts[name] += 1

    def inject_provider_fault(self, request):
        if self.provider_fault_rng.random() >= PROVIDER_FAULT_RATE:
            return None
        build_response = self.provider_fault_rng.choice(PROVIDER_FAULTS)
        if build_response in RETRIED_BILLED:
            self.billed_fault_count += 1
        return build_response(request)

    def execute(self):
        """Return the number of process faults by name, and the fleet run's duration in seconds."""
        self.project.run_experiment("--out", "reference", EVALFLEET_HOME="reference-home")
        self.mock_api.billed_requests.clear()
        self.mock_api.latency = 0.06
        self.mock_api.fault_hook = self.inject_provider_fault
        fault_counts = Counter()
        started_at = time.monotonic()
        next_fault_at = started_at + 5
        while not self.run_process or self.run_process.poll() != 0:
            elapsed_seconds = time.monotonic() - started_at
            assert elapsed_seconds < TIMEOUT_SECONDS, f"the run exceeded {TIMEOUT_SECONDS} s"
            self.restart_dead_processes()
            self.run_due_recoveries()
            if time.monotonic() > next_fault_at:
                self.inject_process_fault(fault_counts)
                next_fault_at = time.monotonic() + self.process_fault_rng.uniform(2, 6)
            time.sleep(0.1)
        return fault_counts, time.monotonic() - started_at

    def matches_reference(self):
        # Invalid usage, and invalid metadata, are stored as unknown.
        columns = pl.exclude("^.*_tokens$", "cost", "reported_model")
        expected = self.project.read_answers("reference").select(columns)
        return self.project.read_answers().select(columns).equals(expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--namespace", action="store_true")
    options = parser.parse_args()
    host = HOST_ADDRESS if options.namespace else "127.0.0.1"
    redis_options = ["--bind", "127.0.0.1", host, "--protected-mode", "no"]
    with (
        create_network_namespace() if options.namespace else nullcontext(),
        closing(MockApiServer(host=host, record=False)) as mock_api,
        start_redis(*redis_options if options.namespace else ()) as redis,
        create_project(mock_api) as project,
    ):
        soak_test = SoakTest(project, mock_api, redis, host, options)
        fault_counts, seconds = soak_test.execute()
        project.close()
        matches_reference = soak_test.matches_reference()
        logs = [process.stderr_text for process in project.processes]
    tracebacks = [log for log in logs if "Traceback" in log]
    duplicate_count = mock_api.billed_count - options.calls - soak_test.billed_fault_count
    print(f"{options.calls:,} calls in {seconds:.0f} s")
    print(f"{fault_counts.total()} faults: {dict(fault_counts)}")
    print(f"billed replies that had to be retried: {soak_test.billed_fault_count}")
    print(f"other calls billed twice: {duplicate_count} (concurrency {CONCURRENCY})")
    print(f"answers identical to a fault-free run's: {matches_reference}")
    print(f"tracebacks: {len(tracebacks)}", *tracebacks[:2])
    sys.exit(0 if matches_reference and not tracebacks else 1)


if __name__ == "__main__":
    main()
