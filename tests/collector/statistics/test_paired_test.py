"""Intervals and paired tests, against reference implementations and by simulation."""

import numpy as np
import pytest
from scipy.stats import binom
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests

from evalfleet_collector.statistics.paired_test import (
    apply_holm_correction,
    compute_min_detectable_effect,
    compute_paired_difference,
)
from evalfleet_collector.statistics.ranking import rank_cells
from evalfleet_collector.statistics.score_matrix import CellResult
from evalfleet_tasks.metrics.estimate import Estimate
from evalfleet_tasks.metrics.roc_auc import estimate_roc_auc
from tests.support.score_matrices import make_score_matrix
from tests.support.simulations.statistics import (
    SCENARIOS,
    Scenario,
    measure_coverage,
    measure_false_positive_rate,
)

TRIAL_COUNT = 500
SIMULATION_TOLERANCE = 2.5 * (0.05 * 0.95 / TRIAL_COUNT) ** 0.5  # 2.5 standard errors


def compare_discordant_pairs(wins, losses, ties=86):
    gold = [0] * (wins + losses + ties)
    first, second = [1] * wins + [0] * losses, [0] * wins + [1] * losses
    return compute_paired_difference(
        make_score_matrix(gold, first + [0] * ties),
        make_score_matrix(gold, second + [0] * ties),
        "accuracy",
    )


def test_twelve_wins_and_two_losses_give_p_0_013():
    difference = compare_discordant_pairs(12, 2)
    assert (round(difference.p_value, 3), difference.value) == (0.013, pytest.approx(0.1))


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (1, 0), (5, 5), (3, 9), (140, 100)])
def test_p_value_equals_mcnemars_exact_test(wins, losses):
    assert compare_discordant_pairs(wins, losses).p_value == pytest.approx(
        mcnemar([[0, wins], [losses, 0]]).pvalue
    )


def test_holm_correction_counts_every_pair_of_cells():
    p_values = [0.02, 0.001, 0.3]
    assert apply_holm_correction(p_values, 4) == pytest.approx(
        multipletests([*p_values, 1, 1, 1], method="holm")[1][:3]
    )


@pytest.mark.parametrize("item_count", [5, 25, 60, 100, 400])
def test_accuracy_interval_has_nominal_exact_coverage(item_count):
    correct_counts = np.arange(item_count + 1)
    bounds = np.array(
        [
            Estimate.from_item_scores((correct_counts[1:] <= k).astype(float)).compute_interval()
            for k in correct_counts
        ]
    )
    for true_accuracy in np.linspace(0, 1, 201):
        coverage = binom.pmf(correct_counts, item_count, true_accuracy)[
            (bounds[:, 0] <= true_accuracy) & (true_accuracy <= bounds[:, 1])
        ].sum()
        assert coverage >= 0.93
        assert coverage <= 0.97 or min(true_accuracy, 1 - true_accuracy) * item_count < 30


@pytest.mark.parametrize("name", SCENARIOS)
def test_simulated_coverage_and_false_positive_rate_are_nominal(name):
    arguments = SCENARIOS[name], ["accuracy", "f1"], TRIAL_COUNT
    assert np.min(list(measure_coverage(*arguments).values())) >= 0.93 - SIMULATION_TOLERANCE
    assert max(measure_false_positive_rate(*arguments).values()) <= 0.05 + SIMULATION_TOLERANCE


def test_ranking_of_equal_cells_controls_familywise_error_rate():
    rng = np.random.default_rng(3)
    false_positive_count = 0
    for _ in range(200):
        matrices = Scenario(400).draw_cells(rng, [0.8] * 8)
        entries = rank_cells(
            [[CellResult({}, None, matrix, {"failed": 0, "pending": 0})] for matrix in matrices]
        )
        false_positive_count += any(entry.standing == "worse" for entry in entries)
    assert false_positive_count / 200 <= 0.05


def test_intervals_cover_skewed_scores_and_roc_auc():
    rng = np.random.default_rng(4)
    covered_counts = np.zeros(2)
    for _ in range(TRIAL_COUNT):
        low, high = Estimate.from_item_scores(rng.beta(0.3, 2.7, 30)).compute_interval()
        gold = np.arange(80) % 4 // 3
        scores = rng.normal(gold * 2**0.5)
        auc_low, auc_high = estimate_roc_auc(gold, np.c_[-scores, scores], 1).compute_interval()
        covered_counts += low <= 0.1 <= high, auc_low <= 0.8413 <= auc_high
    assert min(covered_counts) / TRIAL_COUNT >= 0.93


def test_duplicates_within_a_cluster_do_not_narrow_the_interval():
    predicted = [0] * 70 + [1] * 30
    expected_interval = (
        make_score_matrix([0] * 100, predicted).estimate_metric("accuracy").compute_interval()
    )
    clustered_matrix = make_score_matrix(
        [0] * 1000, np.repeat(predicted, 10), clusters=np.arange(1000) // 10
    )
    assert clustered_matrix.estimate_metric("accuracy").compute_interval() == pytest.approx(
        expected_interval, abs=0.005
    )


def test_min_detectable_effect_has_80_percent_power():
    rng = np.random.default_rng(5)
    difference = compute_min_detectable_effect(500, 2, 0.2)
    probabilities = [0.1 + difference / 2, 0.1 - difference / 2, 0.8]
    is_significant = [
        compare_discordant_pairs(*rng.multinomial(500, probabilities)).p_value < 0.05
        for _ in range(TRIAL_COUNT)
    ]
    assert np.mean(is_significant) == pytest.approx(0.8, abs=0.05)
