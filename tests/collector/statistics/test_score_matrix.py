"""`ScoreMatrix` keeps the metrics' item scores apart from its other arrays."""

import polars as pl
import pytest

from evalfleet_collector.statistics.score_matrix import split_cells
from evalfleet_schemas.config.task import Task


def build_score_matrix(metric, scores):
    answers = pl.DataFrame(
        {"gold": ["a", "b"], "prediction": ["a", "a"], "correct": [True, False]}
    ).with_columns(
        pl.Series(f"score_{metric}", scores, pl.Float64), model=0, seed=1, status=pl.lit("ok")
    )
    task = Task(type="classify", labels=["a", "b"], metrics=[metric, "accuracy", "recall"])
    (cell,) = split_cells(answers, ["model"], task)
    return cell.score_matrix


@pytest.mark.parametrize("metric", ["answered", "gold", "predicted", "probabilities", "correct"])
def test_metric_name_does_not_collide_with_other_arrays(metric):
    matrix = build_score_matrix(metric, [0.0, 0.25])
    assert matrix.get_item_scores(metric).tolist() == [[0, 0.25]]
    assert matrix.get_item_scores("accuracy").tolist() == [[1, 0]]
    values = [matrix.estimate_metric(name).value for name in matrix.task.metric_names]
    assert values == [0.125, 0.5, 0.5]


def test_metric_without_item_scores_has_no_estimate():
    assert build_score_matrix("judge", [None, None]).estimate_metric("judge") is None
