"""Measure what each cost-saving option saves on the detection study, by the mock API's bill.

python -m benchmarks.savings DATA [LIMIT]

DATA is as for benchmarks.detection. Replies are simulated: few-shot cells have the six accuracies
of the paper's Table 7, and zero-shot cells 70%, with a latent correlation of 0.6.
"""

import argparse
import math
import os
import random
import re
import tempfile
from contextlib import closing
from statistics import NormalDist
from typing import NamedTuple

import evalfleet
from benchmarks.common import print_table_header, print_table_row
from benchmarks.detection import AVAILABLE_TRAIN_SIZES, load_available_experiment
from evalfleet_scheduler.config.compiler import GridOptions, compile_experiment
from tests.support.mock_api.server import NO, YES, MockApiServer
from tests.support.project import PRICE
from tests.support.simulations.early_stopping import PUBLISHED_ACCURACIES

INPUT_LINE_PATTERN = re.compile(r"^(?:Input|Sentence|输入|句子) ?[:：] ?(.*)", re.M)
MODEL = {"id": "openai/simulated", "params": {"max_tokens": 16, "temperature": 0}, "price": PRICE}
ZERO_SHOT_ACCURACY = 0.7
LATENT_CORRELATION = 0.6


class Scenario(NamedTuple):
    name: str
    uses_prompt_cache: bool
    run_options: dict


class Bill(NamedTuple):
    call_count: int
    billed_dollars: float  # according to the mock API
    ledger_dollars: float  # according to evalfleet


SCENARIOS = (
    Scenario("none of them", False, {}),  # the reference for the savings
    Scenario("prompt caching", True, {}),
    Scenario("`--batch`", False, {"batch": True}),
    Scenario("`--stop-early`", False, {"stop_early": True}),
    Scenario("`--stop-early --margin 0.01`", False, {"stop_early": True, "margin": 0.01}),
    Scenario("prompt caching and `--batch`", True, {"batch": True}),
)


def get_cell_accuracy(prompt, example_count):
    """Return the accuracy to simulate. Table 7 lists 5, 10 and 20 shots for P1, then for P2."""
    if not example_count:
        return ZERO_SHOT_ACCURACY
    is_second_prompt = prompt.startswith(("Sentence", "句子"))
    five_shot, ten_shot, twenty_shot = (
        PUBLISHED_ACCURACIES[3:] if is_second_prompt else PUBLISHED_ACCURACIES[:3]
    )
    if example_count > 15:
        return twenty_shot
    return ten_shot if example_count > 7 else five_shot


def make_simulated_reply_hook(gold_by_input):
    def build_reply(request):
        *examples, item_text = INPUT_LINE_PATTERN.findall(request.prompt) or [""]
        item_difficulty = random.Random(item_text).gauss()
        noise = random.Random(request.prompt).gauss()
        latent_error = (
            math.sqrt(LATENT_CORRELATION) * item_difficulty
            + math.sqrt(1 - LATENT_CORRELATION) * noise
        )
        accuracy = get_cell_accuracy(request.prompt, len(examples))
        is_correct = latent_error < NormalDist().inv_cdf(accuracy)
        return YES if (gold_by_input.get(item_text) == "clickbait") == is_correct else NO

    return build_reply


def load_gold_labels(experiment, grid_options):
    """Return each test item's gold label, keyed by the first line of its input."""
    grid = compile_experiment(experiment, GridOptions(**grid_options)).grid
    return {
        input_text.partition("\n")[0]: gold
        for splits in grid.splits.values()
        for input_text, gold in splits.test.frame.select("input", "gold").rows()
    }


def measure_bill(scenario, grid_options):
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(MockApiServer(record=False)) as mock_api,
    ):
        os.environ.update(
            EVALFLEET_HOME=directory, OPENAI_BASE_URL=mock_api.url, OPENAI_API_KEY="-"
        )
        model = evalfleet.Model(
            **MODEL, prompt_cache=scenario.uses_prompt_cache, limits={"concurrency": 64}
        )
        experiment = load_available_experiment().model_copy(update={"models": {"chat": model}})
        mock_api.reply_hook = make_simulated_reply_hook(load_gold_labels(experiment, grid_options))
        mock_api.is_caching_enabled = True
        mock_api.min_cached_tokens = 1024 if scenario.uses_prompt_cache else math.inf
        result = evalfleet.run(
            experiment, out=directory, progress=False, **grid_options, **scenario.run_options
        )
        assert result.concluded
        return Bill(mock_api.billed_count, mock_api.dollars, result.manifest["spending"]["dollars"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("limit", nargs="?", type=int)
    options = parser.parse_args()
    grid_options = {
        "data": options.data,
        "only": {"dataset": list(AVAILABLE_TRAIN_SIZES)},
        "limit": options.limit,
    }
    print_table_header("With", "Calls", "Bill", "Saved", "evalfleet's ledger")
    reference_dollars = None
    for scenario in SCENARIOS:
        bill = measure_bill(scenario, grid_options)
        reference_dollars = reference_dollars or bill.billed_dollars
        print_table_row(
            scenario.name,
            f"{bill.call_count:,}",
            f"${bill.billed_dollars:.2f}",
            f"{1 - bill.billed_dollars / reference_dollars:.0%}",
            f"${bill.ledger_dollars:.2f}",
        )


if __name__ == "__main__":
    main()
