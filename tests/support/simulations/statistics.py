"""Monte Carlo checks of interval coverage and false-positive rates, on simulated cells."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from evalfleet_collector.statistics.paired_test import compute_paired_difference
from tests.support.score_matrices import (
    make_multilabel_matrix,
    make_regression_matrix,
    make_score_matrix,
)

LATENT_CORRELATION = 0.6


def mix_latent_noise(difficulty, noise):
    return LATENT_CORRELATION**0.5 * difficulty + (1 - LATENT_CORRELATION) ** 0.5 * noise


@dataclass(frozen=True)
class Scenario:
    item_count: int
    class_probabilities: tuple = (0.5, 0.5)  # of two classes, the first is the positive one
    accuracy: float = 0.8
    seed_count: int = 1
    cluster_size: int = 1  # the number of items that share a label and a difficulty
    population_size = 1_000_000  # the sample from which the true scores are taken

    def draw_cells(self, rng, accuracies, item_count=None):
        """Yield a `ScoreMatrix` for each accuracy, from a probit model with shared difficulties."""
        item_count = item_count or self.item_count
        class_count = len(self.class_probabilities)
        clusters = np.arange(item_count) // self.cluster_size
        cluster_count = clusters[-1] + 1
        gold = rng.choice(class_count, cluster_count, p=self.class_probabilities)[clusters]
        difficulty = rng.normal(size=cluster_count)[clusters]
        for accuracy in accuracies:
            noise = rng.normal(size=(self.seed_count, item_count))
            latent = mix_latent_noise(difficulty, noise)
            wrong_labels = (gold + rng.integers(1, class_count, noise.shape)) % class_count
            yield make_score_matrix(
                gold,
                *np.where(latent < ndtri(accuracy), gold, wrong_labels),
                positive=0 if class_count == 2 else None,
                classes=class_count,
                clusters=clusters if self.cluster_size > 1 else None,
            )


@dataclass(frozen=True)
class RegressionScenario:
    item_count: int
    accuracy: float = 0.8  # the correlation of the latent gold values and predictions
    label_count: int = 6  # 0 for log-normal values, whose errors have a heavy tail
    unparsed_rate: float = 0
    seed_count: int = 1
    cluster_size: int = 1
    population_size = 300_000

    def draw_cells(self, rng, accuracies, item_count=None):
        item_count = item_count or self.item_count
        clusters = np.arange(item_count) // self.cluster_size
        gold, difficulty = rng.normal(size=(2, clusters[-1] + 1))[:, clusters]
        for accuracy in accuracies:
            noise = mix_latent_noise(difficulty, rng.normal(size=(self.seed_count, item_count)))
            predictions = self._to_scale(accuracy * gold + (1 - accuracy**2) ** 0.5 * noise)
            predictions[rng.random(predictions.shape) < self.unparsed_rate] = np.nan
            yield make_regression_matrix(
                self._to_scale(gold),
                predictions,
                self.label_count,
                clusters if self.cluster_size > 1 else None,
            )

    def _to_scale(self, latent):
        if not self.label_count:
            return np.exp(0.7 * latent)
        return np.floor(ndtr(latent) * self.label_count)


@dataclass(frozen=True)
class MultilabelScenario:
    item_count: int
    label_probabilities: tuple = (0.4, 0.3, 0.3, 0.2, 0.1)
    accuracy: float = 0.8  # each label's recall, and its precision
    cluster_size: int = 1
    population_size = 300_000

    def draw_cells(self, rng, accuracies, item_count=None):
        """All labels of an item share its difficulty, so their errors are correlated."""
        item_count = item_count or self.item_count
        probabilities = np.array(self.label_probabilities)
        clusters = np.arange(item_count) // self.cluster_size
        gold = (rng.random((clusters[-1] + 1, len(probabilities))) < probabilities)[clusters]
        difficulty = rng.normal(size=(clusters[-1] + 1, 1))[clusters]
        for accuracy in accuracies:
            latent = mix_latent_noise(difficulty, rng.normal(size=(1, *gold.shape)))
            specificity = 1 - (1 - accuracy) * probabilities / (1 - probabilities)
            is_correct = latent < np.where(gold, ndtri(accuracy), ndtri(specificity))
            yield make_multilabel_matrix(
                gold, gold == is_correct, clusters if self.cluster_size > 1 else None
            )


SCENARIOS = {
    "25 items": Scenario(25),
    "200 items": Scenario(200),
    "1,000 items": Scenario(1000),
    "100 items at 97%": Scenario(100, accuracy=0.97),
    "100 items, 10% positive": Scenario(100, (0.1, 0.9)),
    "1,000 items, 3% positive, at 95%": Scenario(1000, (0.03, 0.97), 0.95),
    "200 items, 3 seeds": Scenario(200, seed_count=3),
    "30 items, 5 seeds, at 90%": Scenario(30, accuracy=0.9, seed_count=5),
    "100 items, classes of 70, 20 and 10%": Scenario(100, (0.7, 0.2, 0.1)),
    "600 items, 20 classes": Scenario(600, (0.05,) * 20),
    "400 items in 40 clusters": Scenario(400, cluster_size=10),
    "120 items in 12 clusters": Scenario(120, cluster_size=10),
}
REGRESSION_SCENARIOS = {
    "25 ratings": RegressionScenario(25),
    "200 ratings": RegressionScenario(200),
    "50 ratings, correlation 0.98": RegressionScenario(50, accuracy=0.98),
    "100 ratings, 3% unparsed": RegressionScenario(100, unparsed_rate=0.03),
    "100 ratings, 3 seeds": RegressionScenario(100, seed_count=3),
    "200 ratings in 20 clusters": RegressionScenario(200, cluster_size=10),
    "200 log-normal values": RegressionScenario(200, label_count=0),
}
LONG_TAIL = tuple(0.3 / rank for rank in range(1, 29))
MULTILABEL_SCENARIOS = {
    "30 items, 5 labels": MultilabelScenario(30),
    "200 items, 5 labels": MultilabelScenario(200),
    "200 items in 20 clusters, 5 labels": MultilabelScenario(200, cluster_size=10),
    "500 items, 28 labels of 30% to 1%": MultilabelScenario(500, LONG_TAIL),
}


def measure_coverage(scenario, metrics, trial_count):
    """Return, by metric, the coverage of a cell's interval and of its lead over a worse cell."""
    rng = np.random.default_rng(1)
    accuracies = (scenario.accuracy - 0.05, scenario.accuracy)
    worse_scores, true_scores = (
        {metric: population.estimate_metric(metric).value for metric in metrics}
        for population in scenario.draw_cells(rng, accuracies, scenario.population_size)
    )
    covered_counts = {metric: np.zeros(2) for metric in metrics}
    for _ in range(trial_count):
        first, second = scenario.draw_cells(rng, accuracies)
        for metric, counts in covered_counts.items():
            low, high = second.estimate_metric(metric).compute_interval()
            counts[0] += low <= true_scores[metric] <= high
            low, high = compute_paired_difference(first, second, metric).compute_interval()
            counts[1] += low <= true_scores[metric] - worse_scores[metric] <= high
    return {metric: counts / trial_count for metric, counts in covered_counts.items()}


def measure_false_positive_rate(scenario, metrics, trial_count):
    """Return, by metric, how often the paired test rejects the equality of two equal cells."""
    rng = np.random.default_rng(2)
    rejection_counts = dict.fromkeys(metrics, 0)
    for _ in range(trial_count):
        first, second = scenario.draw_cells(rng, [scenario.accuracy] * 2)
        for metric in metrics:
            difference = compute_paired_difference(first, second, metric)
            rejection_counts[metric] += difference.p_value < 0.05
    return {metric: count / trial_count for metric, count in rejection_counts.items()}
