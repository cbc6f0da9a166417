"""Estimate the coverage of confidence intervals, and the false positive rate, by seeded simulation.

python -m benchmarks.coverage [TRIALS] [--task TYPE]

For each metric, the columns are percentages: the coverage of a cell's interval, the coverage of a
paired difference's interval, and the false positive rate (FPR) between equal cells.
"""

import argparse

import numpy as np

from tests.support.simulations.statistics import (
    MULTILABEL_SCENARIOS,
    REGRESSION_SCENARIOS,
    SCENARIOS,
    measure_coverage,
    measure_false_positive_rate,
)

SCENARIOS_BY_TASK = {
    "classify": SCENARIOS,
    "regression": REGRESSION_SCENARIOS,
    "multilabel": MULTILABEL_SCENARIOS,
}


def list_metrics(scenario):
    (matrix,) = scenario.draw_cells(np.random.default_rng(0), [scenario.accuracy])
    return matrix.task.metric_names


def print_table(scenarios, trial_count):
    metrics = list_metrics(next(iter(scenarios.values())))
    print(f"{'':42}" + "".join(f"{metric[:15]:>19}" for metric in metrics))
    print(f"{'':42}" + "  cell  pair    FPR" * len(metrics))
    for name, scenario in scenarios.items():
        line = f"{name:42}"
        metrics = list_metrics(scenario)
        coverages = measure_coverage(scenario, metrics, trial_count)
        false_positive_rates = measure_false_positive_rate(scenario, metrics, trial_count)
        for metric, (cell_coverage, pair_coverage) in coverages.items():
            line += f"{100 * cell_coverage:6.1f}{100 * pair_coverage:6.1f}"
            line += f"{100 * false_positive_rates[metric]:7.1f}"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="?", type=int, default=2000)
    parser.add_argument("--task", choices=SCENARIOS_BY_TASK, help="default: all")
    arguments = parser.parse_args()
    for task_type in [arguments.task] if arguments.task else SCENARIOS_BY_TASK:
        print_table(SCENARIOS_BY_TASK[task_type], arguments.trials)


if __name__ == "__main__":
    main()
