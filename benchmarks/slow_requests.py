"""Measure how a few slow requests affect runs with a spend cap or early stopping.

python -m benchmarks.slow_requests [--items N] [--concurrency N] [--slow-seconds S]

Three priced models answer each item. 1% of the requests take --slow-seconds, and the rest 50 ms.
A hash of the request selects the slow ones, so they are the same in every scenario. Replies are
simulated.
"""

import argparse
import hashlib
import time
from contextlib import closing
from typing import NamedTuple

from benchmarks.common import (
    compile_source,
    create_project,
    print_table_header,
    print_table_row,
    write_sentences,
)
from tests.support.mock_api.server import NO, YES, MockApiServer
from tests.support.project import MODEL, PRICE

SLOW_FRACTION = 0.01
FAST_SECONDS = 0.05
EQUAL_ACCURACIES = {"first": 0.85, "second": 0.85, "third": 0.85}
UNEQUAL_ACCURACIES = {"first": 0.85, "second": 0.8, "third": 0.7}


class Scenario(NamedTuple):
    name: str
    cli_options: tuple
    accuracy_by_model: dict


SCENARIOS = (
    Scenario("plain run", (), EQUAL_ACCURACIES),  # the reference for the ratios
    Scenario("`--max-cost`, never reached", ("--max-cost", "1000000"), EQUAL_ACCURACIES),
    Scenario("`--stop-early`, equal cells", ("--stop-early",), EQUAL_ACCURACIES),
    Scenario("`--stop-early`, unequal cells", ("--stop-early",), UNEQUAL_ACCURACIES),
)


def hash_to_fraction(request, salt):
    """Map a request to a uniform number in [0, 1), independently for each `salt`."""
    digest = hashlib.sha256(f"{salt} {request.body['model']} {request.prompt}".encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48


def make_reply_hook(mock_api, accuracy_by_model, slow_seconds):
    def build_reply(request):
        # The server reads `latency` after this hook returns, before it handles another request.
        is_slow = hash_to_fraction(request, "latency") < SLOW_FRACTION
        mock_api.latency = slow_seconds if is_slow else FAST_SECONDS
        is_correct = hash_to_fraction(request, "reply") < accuracy_by_model[request.body["model"]]
        return YES if request.item_text.startswith("bait") == is_correct else NO

    return build_reply


def measure_scenario(scenario, options):
    """Return the command's wall time in seconds, and the number of billed calls."""
    with closing(MockApiServer(record=False)) as mock_api, create_project(mock_api) as project:
        mock_api.reply_hook = make_reply_hook(
            mock_api, scenario.accuracy_by_model, options.slow_seconds
        )
        model = MODEL | {"price": PRICE, "limits": {"concurrency": options.concurrency}}
        write_sentences(project, options.items)
        project.write_experiment(
            models={name: model | {"id": f"myhost/{name}"} for name in scenario.accuracy_by_model}
        )
        started_at = time.monotonic()
        process = project.start_cli("run", "e.yaml", *scenario.cli_options)
        result = process.wait_for_result(timeout=None)
        assert result.exit_code == 0, result.stdout + result.stderr
        return time.monotonic() - started_at, mock_api.billed_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=3000)
    parser.add_argument("--concurrency", type=int, default=64, help="for each model")
    parser.add_argument("--slow-seconds", type=float, default=6)
    options = parser.parse_args()
    compile_source()
    print_table_header("Scenario", "Seconds", "× plain run", "Calls billed")
    reference_seconds = None
    for scenario in SCENARIOS:
        seconds, billed_count = measure_scenario(scenario, options)
        reference_seconds = reference_seconds or seconds
        ratio = seconds / reference_seconds
        print_table_row(scenario.name, f"{seconds:.1f}", f"{ratio:.2f}", f"{billed_count:,}")


if __name__ == "__main__":
    main()
