"""Measure the share of a provider's rate limit that a run uses, and the share of 429 responses.

python -m benchmarks.budget [--window 1 60] [--kind bucket ...] [--told given ...] [--workers 1 4]

--told is how evalfleet learns the limit: from the experiment file (given), from response headers
(headers), or only from 429 responses (blind).
"""

import argparse
import itertools
import math
import random
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from typing import NamedTuple

from benchmarks.common import create_project, start_redis
from tests.support.mock_api.rate_limit import MockRateLimit
from tests.support.mock_api.server import MockApiServer
from tests.support.redis_server import wait_until

TOKENS_PER_MINUTE = 1_000_000
ITEMS_PER_SECOND = 60  # more than the limit admits, so the run outlasts the measurement
ALGORITHMS = ["bucket", "fixed", "sliding"]
LIMIT_SOURCES = ["given", "headers", "blind"]


class Case(NamedTuple):
    window_seconds: int
    algorithm: str
    limit_source: str
    worker_count: int


def generate_mixed_items(count, rng):
    """Yield rows of 30 to 2,000 tokens, 400 on average. Every tenth is in Chinese."""
    for index in range(count):
        token_count = min(2000, 30 + int(rng.lognormvariate(5.6, 0.8)))
        if index % 10 == 0:
            filler = "新闻" * int(token_count / 2.6)
        else:
            filler = "word " * int(token_count / 1.14)
        yield f"news {index} {filler}", "news"


def measure_utilization(case, min_seconds):
    """Return the fraction of the limit used, and the fraction of requests throttled."""
    duration_seconds = max(min_seconds, 3 * case.window_seconds)
    rng = random.Random(1)
    with (
        closing(MockApiServer(record=False)) as mock_api,
        start_redis() as redis,
        create_project(mock_api) as project,
    ):
        rate_limit = MockRateLimit(TOKENS_PER_MINUTE, case.window_seconds, case.algorithm)
        mock_api.limits = {"tokens": rate_limit}
        mock_api.sends_limit_headers = case.limit_source == "headers"
        mock_api.latency = lambda: rng.lognormvariate(math.log(0.4), 0.6)
        item_count = ITEMS_PER_SECOND * (duration_seconds + case.window_seconds)
        project.write_data(generate_mixed_items(item_count, rng))
        limits = {"tpm": TOKENS_PER_MINUTE} if case.limit_source == "given" else {}
        project.write_experiment(model={"limits": limits})
        for _ in range(case.worker_count):
            project.start_worker(redis.url)
        project.start_cli("run", "e.yaml", "--redis", redis.url)
        wait_until(lambda: mock_api.charges)
        first_request_at, _ = mock_api.charges[0]
        deadline = first_request_at + duration_seconds
        time.sleep(deadline - time.monotonic())
    token_counts = [usage["tokens"] for sent_at, usage in mock_api.charges if sent_at < deadline]
    throttled_count = sum(sent_at < deadline for sent_at in mock_api.throttle_times)
    return (
        sum(token_counts) / (TOKENS_PER_MINUTE * duration_seconds / 60),
        throttled_count / (throttled_count + len(token_counts)),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--window", nargs="+", type=int, default=[1, 60])
    parser.add_argument("--kind", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    parser.add_argument("--told", nargs="+", choices=LIMIT_SOURCES, default=LIMIT_SOURCES)
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--at-once", type=int, default=2, help="cases to run in parallel")
    parser.add_argument(
        "--seconds", type=int, default=30, help="duration of a case; at least three windows"
    )
    options = parser.parse_args()
    combinations = itertools.product(options.window, options.kind, options.told, options.workers)
    cases = [Case(*values) for values in combinations]
    print("window  kind     limits   workers    used  throttled")
    with ProcessPoolExecutor(options.at_once) as pool:
        results = pool.map(partial(measure_utilization, min_seconds=options.seconds), cases)
        for case, (utilization, throttled_fraction) in zip(cases, results, strict=True):
            print(
                f"{case.window_seconds:4} s  {case.algorithm:8} {case.limit_source:8} "
                f"{case.worker_count:7} {utilization:7.1%} {throttled_fraction:10.2%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
