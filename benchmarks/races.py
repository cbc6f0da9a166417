"""Estimate how many calls --stop-early saves, and its error rates, by seeded simulation.

python -m benchmarks.races [RUN] [--trials N]

Given the directory of a complete run, its item scores are also tested, in random orders.
"""

import argparse

import numpy as np

import evalfleet
from benchmarks.common import print_table_header, print_table_row
from tests.support.simulations.early_stopping import (
    PUBLISHED_ACCURACIES,
    simulate_early_stopping,
    simulate_item_scores,
)

ITEM_COUNT = 9600
CASES = {  # name: (true accuracies, margin)
    "Table 7": (PUBLISHED_ACCURACIES, None),
    "Table 7, margin 0.01": (PUBLISHED_ACCURACIES, 0.01),
    "near tie: 88.7, 88.6 and 88.5 lead": ((0.839, 0.886, 0.887, 0.815, 0.844, 0.885), None),
    "six equal cells": ((0.887,) * 6, None),
    "six equal cells, margin 0.02": ((0.887,) * 6, 0.02),
    "the best 1.1 above five, margin 0.01": ((0.887, *(0.876,) * 5), 0.01),
}


def print_simulation(name, trials, true_means, margin=None):
    """Print one table row. Each of `trials` is an array of scores, cells × items."""
    best_index = int(np.argmax(true_means))
    call_ratios = []
    best_dropped_count = wrong_winner_count = 0
    for item_scores in trials:
        sequential_test, call_count = simulate_early_stopping(item_scores, margin)
        call_ratios.append(item_scores.size / call_count)
        if best_index in sequential_test.dropped_at:
            best_dropped_count += 1
        regret = true_means[best_index] - true_means[sequential_test.active_cells[0]]
        if sequential_test.is_decided and regret > (margin or 0):
            wrong_winner_count += 1
    print_table_row(
        name,
        f"{np.median(call_ratios):.2f}×",
        f"{best_dropped_count / len(call_ratios):.1%}",
        f"{wrong_winner_count / len(call_ratios):.1%}",
    )


def print_run_simulations(run_directory, seeds):
    for dataset_name, cells in evalfleet.load(run_directory).cells.items():
        if len(cells) < 2:  # nothing to compare
            continue
        metric = cells[0].score_matrix.task.metric_names[0]
        item_scores = np.array(
            [cell.score_matrix.get_item_scores(metric).mean(axis=0) for cell in cells]
        )
        cell_count, item_count = item_scores.shape
        print_simulation(
            f"{dataset_name}: {cell_count} cells, {item_count:,} items",
            (np.random.default_rng(seed).permutation(item_scores, axis=1) for seed in seeds),
            item_scores.mean(axis=1),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?")
    parser.add_argument("--trials", type=int, default=500)
    options = parser.parse_args()
    seeds = range(options.trials)
    print_table_header("Case", "Fewer calls, median", "Best dropped", "Wrong winner")
    for name, (accuracies, margin) in CASES.items():
        trials = (simulate_item_scores(accuracies, ITEM_COUNT, seed) for seed in seeds)
        print_simulation(name, trials, accuracies, margin)
    if options.run:
        print_run_simulations(options.run, seeds)


if __name__ == "__main__":
    main()
