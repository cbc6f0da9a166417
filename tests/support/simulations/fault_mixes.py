"""Seeded mixes of store, steps, cap, early stopping, provider faults and kills."""

import json
import random
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import permutations

import evalfleet
from evalfleet_collector.statistics.paired_test import compute_paired_difference
from tests.support.mock_api.server import NO, YES, MockApiServer, make_error_response
from tests.support.mock_api.unusual_responses import SCORE_PRESERVING
from tests.support.project import MODEL, PRICE, Project, make_headlines
from tests.support.redis_server import RedisServer, wait_until

ITEM_COUNT = 120
MAX_INPUT_TOKENS = 100
ACCURACIES = {"good": 0.95, "fair": 0.85, "poor": 0.5}
STEPS = {
    "title": {"prompt": "Repeat.\nInput: {{ input }}"},
    "answer": {"prompt": "Input: {{ steps.title }}"},
}


def drop_connection(request):
    request.http_request.transport.close()
    return make_error_response(500)


TRANSIENT_FAULTS = (
    *SCORE_PRESERVING,
    drop_connection,
    lambda request: make_error_response(429),
    lambda request: make_error_response(503),
)


@dataclass(frozen=True)
class FaultMix:
    """The configuration of one randomized scenario."""

    seed: int
    worker_count: int  # 0 for the embedded store
    has_steps: bool
    cap_fraction: float | None  # of the fault-free run's bill
    stops_early: bool
    thinking_tokens: int  # billed beyond max_tokens
    fault_rate: float
    kill_count: int

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        return cls(
            seed=seed,
            worker_count=rng.choice([0, 0, 1, 3]),
            has_steps=rng.random() < 0.4,
            cap_fraction=rng.choice([None, 0.2, 0.5, 0.9]),
            stops_early=rng.random() < 0.4,
            thinking_tokens=rng.choice([0, 0, 2000]),
            fault_rate=rng.choice([0, 0.03, 0.12]),
            kill_count=rng.choice([0, 0, 1, 2]),
        )


def check_mix(mix, directory):
    """Raise AssertionError unless every invariant holds."""
    with ExitStack() as stack:
        mock_api = stack.enter_context(closing(MockApiServer(record=False)))
        redis_url = None
        if mix.worker_count:
            redis = RedisServer(directory / "redis")
            stack.callback(redis.stop)
            redis_url = redis.url
        project = stack.enter_context(
            closing(Project(directory / "project", mock_api.url, use_forkserver=True))
        )
        _MixRun(mix, project, mock_api, redis_url).check()


class _MixRun:
    """Runs a mix without faults, then with faults under its cap, then to completion."""

    def __init__(self, mix, project, mock_api, redis_url):
        self.mix = mix
        self.project = project
        self.mock_api = mock_api
        self.redis_url = redis_url
        self.rng = random.Random(mix.seed)
        self.fault_rng = random.Random(mix.seed + 1)
        self.options = ["--stop-early"] if mix.stops_early else []
        self.workers = []
        self.rejected_item = None
        max_output_tokens = MODEL["params"]["max_tokens"] + mix.thinking_tokens
        self.max_request_cost = (
            MAX_INPUT_TOKENS * PRICE["input"] + max_output_tokens * PRICE["output"]
        ) / 1e6
        model = MODEL | {"price": PRICE, "limits": {"concurrency": 12}}
        models = {name: model | {"id": f"myhost/{name}"} for name in ACCURACIES}
        project.write_data(make_headlines(ITEM_COUNT))
        project.write_experiment(
            models=models, **({"steps": STEPS, "prompts": {}} if mix.has_steps else {})
        )
        mock_api.reply_hook = self.build_reply

    def check(self):
        self.project.run_experiment("--fresh", "reference", "--out", "reference", *self.options)
        spend_limit = self.mix.cap_fraction and self.mix.cap_fraction * self.mock_api.dollars
        self.mock_api.dollars = 0.0
        self.mock_api.fault_hook = self.inject_fault
        self.mock_api.latency = lambda: self.fault_rng.expovariate(50)
        if self.redis_url:
            self.options += ["--redis", self.redis_url]
            self.workers = [self.start_worker() for _ in range(self.mix.worker_count)]

        self.rejected_item = f"bait {self.rng.randrange(1, ITEM_COUNT, 2)}"
        capped_options = (
            [*self.options, "--max-cost", f"{spend_limit:.9f}"] if spend_limit else self.options
        )
        for _ in range(self.mix.kill_count):
            self.run_and_kill(capped_options)
        self.run_to_end(capped_options)
        if spend_limit:
            assert self.mock_api.dollars <= spend_limit + self.max_request_cost, (
                "the bill exceeded the cap"
            )

        self.rejected_item = None
        assert self.run_to_end(self.options) == 0, "the final run is incomplete"
        columns = "model", "metric", "value", "low", "high", "rows", "standing"
        scores, expected = (
            self.project.read_scores(out)[columns] for out in ("runs/study", "reference")
        )
        assert scores.equals(expected), "the scores differ from a fault-free run's"

    def build_reply(self, request):
        model = request.body["model"]
        item = request.item_text
        is_correct = random.Random(f"{self.mix.seed} {model} {item}").random() < ACCURACIES[model]
        text = YES if item.startswith("bait") == is_correct else NO
        text = item if request.prompt.startswith("Repeat") else text
        return {"content": text, "thinking_tokens": self.mix.thinking_tokens}

    def inject_fault(self, request):
        """Fail at random, and always for one item of the best model, leaving it incomplete."""
        if (request.body["model"], request.item_text) == ("good", self.rejected_item):
            return make_error_response(400, "prompt is too long")
        if self.fault_rng.random() < self.mix.fault_rate:
            return self.fault_rng.choice(TRANSIENT_FAULTS)(request)
        return None

    def start_worker(self):
        return self.project.start_worker(self.redis_url)

    def run_and_kill(self, options):
        """Start a run, and kill it or one worker after a random number of requests."""
        run_process = self.project.start_cli("run", "e.yaml", *options)
        kill_at_count = self.mock_api.request_count + self.rng.randrange(20, 100)
        wait_until(
            lambda: self.mock_api.request_count >= kill_at_count or run_process.poll() is not None
        )
        if self.workers and self.rng.random() < 0.6:
            self.workers.pop(0).kill()
            self.workers.append(self.start_worker())
            run_process.wait_for_result()
        else:
            run_process.kill()
            run_process.wait()

    def run_to_end(self, options):
        """Run, check the ledger and the standings, and return the exit code."""
        result = self.project.start_cli("run", "e.yaml", *options).wait_for_result()
        assert result.exit_code in (0, 3), result.stdout + result.stderr
        wait_until(lambda: not self.mock_api.in_flight)
        redis_options = ["--redis", self.redis_url] if self.redis_url else []
        plan = json.loads(self.project.run_cli("plan", "e.yaml", "--json", *redis_options).stdout)
        assert plan["spent"] >= self.mock_api.dollars * (1 - 1e-9), "the ledger is below the bill"
        self.check_standings()
        return result.exit_code

    def check_standings(self):
        (ranked_cells,) = evalfleet.load(self.project.directory / "runs/study").standings.values()
        pair_count = len(ranked_cells) * (len(ranked_cells) - 1) / 2
        for ranked_cell, other_cell in permutations(ranked_cells, 2):
            if ranked_cell.standing == "best":
                difference = compute_paired_difference(
                    ranked_cell.cells[0].score_matrix, other_cell.cells[0].score_matrix, "accuracy"
                )
                is_worse = (
                    difference and difference.value > 0 and difference.p_value * pair_count < 0.05
                )
                assert not is_worse, "the best cell is significantly worse than another"
