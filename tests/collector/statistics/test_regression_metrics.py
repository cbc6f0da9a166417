"""Estimates, intervals and paired tests of the regression metrics."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from evalfleet_collector.statistics.non_inferiority import evaluate_non_inferiority
from evalfleet_collector.statistics.paired_test import compute_paired_difference
from tests.support.score_matrices import make_regression_matrix
from tests.support.simulations.statistics import (
    MultilabelScenario,
    RegressionScenario,
    measure_coverage,
    measure_false_positive_rate,
)

REFERENCES = {
    "spearman": lambda gold, predicted: stats.spearmanr(gold, predicted).statistic,
    "pearson": lambda gold, predicted: stats.pearsonr(gold, predicted).statistic,
    "mae": metrics.mean_absolute_error,
    "rmse": metrics.root_mean_squared_error,
    "quadratic_kappa": lambda gold, predicted: metrics.cohen_kappa_score(
        gold, predicted, labels=range(6), weights="quadratic"
    ),
}


def draw_ratings(count, noise=1.0, seed=0):
    gold = np.random.default_rng(0).integers(0, 6, count).astype(float)
    errors = np.random.default_rng(seed + 1).normal(0.3, noise, count)
    return gold, np.rint(gold + errors).clip(0, 5)


def make_matrix(gold, *predictions_by_seed, label_count=6):
    return make_regression_matrix(gold, np.array(predictions_by_seed, float), label_count)


@pytest.mark.parametrize("metric", REFERENCES)
def test_value_equals_the_reference_and_variance_the_jackknifes(metric):
    gold, predicted = draw_ratings(120)
    estimate = make_matrix(gold, predicted).estimate_metric(metric)
    assert estimate.value == pytest.approx(REFERENCES[metric](gold, predicted), abs=1e-12)
    leave_one_out = [
        make_matrix(np.delete(gold, i), np.delete(predicted, i)).estimate_metric(metric).value
        for i in range(120)
    ]
    assert estimate.variance == pytest.approx(119 * np.var(leave_one_out), rel=0.05)


@pytest.mark.parametrize("metric", REFERENCES)
def test_skipping_the_hardest_items_does_not_improve_a_score(metric):
    gold, predicted = draw_ratings(200, noise=1.5)
    skipping = np.where(np.abs(predicted - gold) >= 3, np.nan, predicted)
    matrices = make_matrix(gold, predicted), make_matrix(gold, skipping)
    assert compute_paired_difference(*matrices, metric).improvement < 0


@pytest.mark.parametrize("metric", ["spearman", "pearson"])
def test_correlations_do_not_depend_on_the_scale_of_the_predictions(metric):
    gold, predicted = draw_ratings(200)
    predicted[:10] = np.nan
    matrices = [make_matrix(gold, scale * predicted, label_count=0) for scale in (1, 20)]
    difference = compute_paired_difference(*matrices, metric)
    assert (difference.value, difference.p_value) == (pytest.approx(0), 1)


def test_constant_predictions_have_no_correlation_and_count_as_zero_among_seeds():
    gold, _ = draw_ratings(30)
    constant = np.full(30, 3)
    assert make_matrix(gold, constant).estimate_metric("spearman") is None
    assert make_matrix(gold, constant, gold).estimate_metric("spearman").value == pytest.approx(0.5)


@pytest.mark.parametrize("count", [1, 2, 4, 25])
@pytest.mark.parametrize("metric", REFERENCES)
def test_interval_of_a_perfect_or_reversed_cell_contains_its_value(metric, count):
    gold = np.arange(count) % 6.0
    for predicted in (gold, 5 - gold):
        if estimate := make_matrix(gold, predicted).estimate_metric(metric):
            low, high = estimate.compute_interval()
            assert estimate.bounds[0] <= low <= estimate.value <= high <= estimate.bounds[1]
            assert low < high


@pytest.mark.parametrize("unit", [1e-7, 1, 1e9])
@pytest.mark.parametrize("metric", ["mae", "rmse"])
def test_gate_follows_the_direction_and_the_units_of_an_error(metric, unit):
    good, poor = (
        make_matrix(*(unit * np.array(draw_ratings(400, noise, seed))), label_count=0)
        for seed, noise in enumerate([0.5, 2])
    )
    improvement = compute_paired_difference(poor, good, metric)
    regression = compute_paired_difference(good, poor, metric)
    assert regression.p_value < 0.001 and regression.compute_interval()[0] > 0.5 * unit
    assert [
        evaluate_non_inferiority(difference, margin * unit, 0.05, 400, 0).verdict
        for difference, margin in [(improvement, 0), (regression, 0.2), (regression, 2)]
    ] == ["pass", "fail", "pass"]


@pytest.mark.parametrize(
    ("scenario", "metric_names"),
    [
        (RegressionScenario(60), list(REFERENCES)),
        (MultilabelScenario(60), ["micro_f1", "macro_f1"]),
    ],
)
def test_simulated_coverage_and_false_positive_rate_are_nominal(scenario, metric_names):
    assert np.min(list(measure_coverage(scenario, metric_names, 150).values())) >= 0.9
    assert max(measure_false_positive_rate(scenario, metric_names, 150).values()) <= 0.08
