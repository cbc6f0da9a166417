"""Ranking with missing, unparsed and truncated answers."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from statsmodels.stats.contingency_tables import mcnemar

from evalfleet_collector.statistics.paired_test import (
    average_differences,
    compute_paired_difference,
)
from evalfleet_collector.statistics.ranking import rank_cells
from evalfleet_collector.statistics.score_matrix import CellResult
from evalfleet_schemas.columns import UNSUCCESSFUL_STATUSES
from evalfleet_schemas.config.task import Task
from evalfleet_tasks.metrics.classification import NO_LABEL
from tests.support.score_matrices import NO_ANSWER, make_score_matrix

GOLD = np.arange(300) % 2


def build_cell(name, *predictions, metric="accuracy", gold=GOLD, stop_status=""):
    """`predictions` has each seed's labels; NO_ANSWER is failed and NO_LABEL is unparsed."""
    matrix = make_score_matrix(gold, *predictions, classes=2)
    task = Task(type="classify", labels=["0", "1"], positive="1", metrics=[metric])
    statuses = np.select(
        [np.ravel(predictions) == NO_ANSWER, np.ravel(predictions) == NO_LABEL],
        ["failed", "unparsed"],
        "ok",
    )
    counts = {status: int((statuses == status).sum()) for status in UNSUCCESSFUL_STATUSES}
    answers = pl.DataFrame({"status": statuses})
    return CellResult({"model": name}, answers, replace(matrix, task=task), counts, stop_status)


def make_predictions(wrong=(), failed=(), unparsed=()):
    labels = GOLD.copy()
    labels[list(wrong)] ^= 1
    labels[list(failed)] = NO_ANSWER
    labels[list(unparsed)] = NO_LABEL
    return labels


def rank_single_dataset(*cells):
    return {entry.setting["model"]: entry for entry in rank_cells([[cell] for cell in cells])}


def get_standings(*cells):
    return {name: entry.standing for name, entry in rank_single_dataset(*cells).items()}


@pytest.mark.parametrize("metric", ["accuracy", "f1", "balanced_accuracy"])
@pytest.mark.parametrize("failed", [[299], range(60, 300)])
def test_significant_lead_on_common_items_is_best(metric, failed):
    weak = build_cell(
        "weak", make_predictions(wrong=np.flatnonzero(np.arange(300) % 5 < 2)), metric=metric
    )
    strong = build_cell(
        "strong", make_predictions(wrong=range(0, 300, 21), failed=failed), metric=metric
    )
    assert get_standings(weak, strong) == {"strong": "best", "weak": "worse"}


def test_one_failed_request_does_not_remove_a_small_lead():
    first = build_cell("a", make_predictions(wrong=range(20)))
    second = build_cell("b", make_predictions(wrong=range(3, 20), failed=[299]))
    assert get_standings(first, second) == {"b": "best", "a": "tied"}


def test_failed_requests_on_hard_items_give_no_lead():
    first = build_cell("a", make_predictions(wrong=range(20)))
    second = build_cell("b", make_predictions(wrong=range(22), failed=range(20)))
    assert get_standings(first, second) == {"a": "best", "b": "tied"}


def test_insignificant_lead_with_low_coverage_is_not_best():
    complete = build_cell("complete", make_predictions(wrong=range(30)))
    sparse = build_cell("sparse", make_predictions(failed=range(3, 300)))
    assert get_standings(sparse, complete) == {"complete": "best", "sparse": "tied"}


def test_seed_with_three_answers_does_not_outweigh_a_complete_seed():
    complete = build_cell(
        "complete", make_predictions(wrong=range(60)), make_predictions(wrong=range(60))
    )
    lucky = build_cell(
        "lucky", make_predictions(wrong=range(100)), make_predictions(failed=range(3, 300))
    )
    assert (
        lucky.score_matrix.estimate_metric("accuracy").value
        > complete.score_matrix.estimate_metric("accuracy").value
    )
    assert get_standings(lucky, complete) == {"complete": "best", "lucky": "worse"}


def test_cyclic_comparisons_give_no_standings():
    thirds = [range(start, start + 100) for start in (0, 100, 200)]
    cells = [
        build_cell(i, make_predictions(wrong=thirds[i], failed=thirds[i - 1])) for i in range(3)
    ]
    sparse = build_cell("sparse", make_predictions(failed=range(3, 300)))
    assert set(get_standings(*cells, sparse).values()) == {""}


def test_finalist_is_compared_with_baseline_on_common_items():
    finalist = build_cell(
        "f", make_predictions(range(10), failed=range(100, 300)), stop_status="finalist"
    )
    baseline = build_cell(
        "baseline", make_predictions(wrong=range(25))
    )  # 0.917, but 0.75 on those items
    assert get_standings(baseline, finalist) == {"f": "best", "baseline": "worse"}


@pytest.mark.parametrize(
    ("wrong", "unparsed", "standing", "depends_on_unusable"),
    [
        (range(0), range(100, 220), "tied", True),  # could lead
        (range(27), range(100, 220), "tied", True),  # could be insignificantly behind
        (range(100), range(100, 130), "worse", False),
        (range(33), range(100, 101), "tied", False),
    ],
)
def test_worse_standing_must_hold_in_the_best_case(wrong, unparsed, standing, depends_on_unusable):
    leader = build_cell("leader", make_predictions(wrong=range(280, 300)))
    other = rank_single_dataset(
        leader, build_cell("other", make_predictions(wrong, unparsed=unparsed))
    )["other"]
    assert (other.standing, other.depends_on_unusable) == (standing, depends_on_unusable)
    assert (other.p_value < 0.05) == (standing == "worse")
    assert other.best_case == pytest.approx(1 - len(wrong) / 300)


def test_unparsed_replies_cannot_win_by_inflating_precision():
    negatives = range(0, 80, 2)
    abstaining = build_cell("abstaining", make_predictions(unparsed=negatives), metric="precision")
    guessing = build_cell("guessing", make_predictions(wrong=negatives), metric="precision")
    other = rank_single_dataset(abstaining, guessing)["guessing"]
    assert (other.standing, other.depends_on_unusable) == ("tied", True)


def test_cell_dropped_for_unparsed_replies_depends_on_unusable():
    unrequested_items = range(40, 300)
    finalist = build_cell(
        "finalist", make_predictions(wrong=[0], failed=unrequested_items), stop_status="finalist"
    )
    dropped = build_cell(
        "dropped",
        make_predictions(failed=unrequested_items, unparsed=range(30)),
        stop_status="dropped",
    )
    other = rank_single_dataset(finalist, dropped)["dropped"]
    assert (other.standing, other.depends_on_unusable) == ("dropped", True)


def draw_predictions(rng, seed_count, has_unparsed):
    # Accuracy and the probability of a missing answer differ by block, which makes cycles possible.
    accuracy = np.repeat(rng.choice([0.3, 0.6, 0.9, 1.0], 3), 100)
    missing = np.repeat(rng.choice([0, 0, 0.01, 0.5, 0.97, 1], 3), 100)
    if rng.random() < 0.3:
        missing[:] = 0
    labels = np.where(rng.random((seed_count, 300)) < accuracy, GOLD, 1 - GOLD)
    if has_unparsed:
        labels[rng.random(labels.shape) < rng.choice([0, 0.02, 0.3])] = NO_LABEL
    labels[rng.random(labels.shape) < missing] = NO_ANSWER
    return labels


def test_no_cell_is_best_while_another_is_significantly_better():
    rng = np.random.default_rng(13)
    trial_count = 250
    best_count = 0
    for _ in range(trial_count):
        metric = rng.choice(["accuracy", "accuracy", "f1", "precision", "balanced_accuracy"])
        cell_count, seed_count, dataset_count = rng.integers([2, 1, 1], [6, 4, 3])
        has_unparsed, is_stopped_early = rng.random(2) < 0.3
        groups = []
        for name in range(cell_count):
            stop_status = rng.choice(["", "finalist", "dropped"]) if is_stopped_early else ""
            draws = [draw_predictions(rng, seed_count, has_unparsed) for _ in range(dataset_count)]
            groups.append(
                [build_cell(name, *d, metric=metric, stop_status=stop_status) for d in draws]
            )
        best, *others = rank_cells(groups)
        if best.standing != "best":
            assert not any(entry.standing for entry in others)
            continue
        best_count += 1
        assert best.early_stop_status != "dropped"
        threshold = 0.05 / (cell_count * (cell_count - 1) / 2)
        for other in others:
            assert other.standing != "best"
            if other.p_value is not None:
                assert (other.p_value < 0.05) == (other.standing == "worse")
            matrix_pairs = [
                (a.score_matrix, b.score_matrix)
                for a, b in zip(best.cells, other.cells, strict=True)
            ]
            differences = [compute_paired_difference(*pair, metric) for pair in matrix_pairs]
            if not all(differences):
                continue
            difference = average_differences(differences)
            assert difference.value < 0 or difference.p_value >= threshold
            assert difference.value < 0 or other.standing != "worse"
            if (metric, seed_count, dataset_count) == ("accuracy", 1, 1):  # an independent check
                is_common = matrix_pairs[0][0].answered_mask & matrix_pairs[0][1].answered_mask
                item_differences = np.subtract(
                    *(matrix.correct[0, is_common] for matrix in matrix_pairs[0])
                )
                wins, losses = (item_differences > 0).sum(), (item_differences < 0).sum()
                assert wins >= losses or mcnemar([[0, wins], [losses, 0]]).pvalue >= threshold
    assert best_count > 0.85 * trial_count
