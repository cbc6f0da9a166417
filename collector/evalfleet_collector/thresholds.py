"""`threshold: fitted`: predicts from label probabilities, at a cutoff calibrated on the pool."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from evalfleet_collector.join import left_join
from evalfleet_schemas.config.task import Task
from evalfleet_tasks.metrics.roc_auc import fit_cutoff
from evalfleet_tasks.registry import get_metric
from evalfleet_tasks.scoring import IS_ANSWERED

NO_PROBABILITIES_MESSAGE = "the model gave no label probabilities, so no threshold could be fitted"


class _Calibration(NamedTuple):
    """A trial's cutoff, or the status and error that its answers get because it has none."""

    cutoff: float | None = None
    status: str | None = None
    error: str | None = None


_STATUS_COLUMN = "fit_status"
_ERROR_COLUMN = "fit_error"
_CALIBRATION_SCHEMA = pl.Schema(
    {"cutoff": pl.Float64, _STATUS_COLUMN: pl.String, _ERROR_COLUMN: pl.String}
)


def apply_fitted_thresholds(
    answers: pl.DataFrame,
    calibration_answers: pl.DataFrame,
    trial_columns: Sequence[str],
    task: Task,
) -> pl.DataFrame:
    """Add `cutoff`, and predict by it in the trials that have `calibration_answers`.

    `trial_columns` identify a trial (a cell under one seed) in both frames.
    """
    rows = [
        (*trial, *_calibrate_cutoff(trial_answers, task))
        for trial, trial_answers in calibration_answers.group_by(trial_columns)
    ]
    schema = {**calibration_answers.select(trial_columns).schema, **_CALIBRATION_SCHEMA}
    calibrations = pl.DataFrame(rows, schema, orient="row")

    has_probabilities = "probability" in answers.columns
    probability = pl.col("probability") if has_probabilities else pl.lit(None, pl.Float64)
    negative_label = next(label for label in task.label_wordings if label != task.positive)
    thresholded_label = (probability >= pl.col("cutoff")).replace_strict(
        {True: task.positive, False: negative_label}, default=None
    )
    thresholded_status = pl.when(thresholded_label.is_not_null()).then(pl.lit("ok"))
    return (
        left_join(answers, calibrations, trial_columns)
        .with_columns(
            prediction=pl.when(pl.col(_STATUS_COLUMN).is_null()).then(
                thresholded_label.fill_null(pl.col("prediction"))
            ),
            status=pl.coalesce(_STATUS_COLUMN, thresholded_status, "status"),
            error=pl.coalesce("error", _ERROR_COLUMN),
        )
        .drop(_STATUS_COLUMN, _ERROR_COLUMN)
    )


def _calibrate_cutoff(answers: pl.DataFrame, task: Task) -> _Calibration:
    """Find the cutoff that maximizes the ranking metric on one trial's calibration `answers`."""
    if not answers.select(IS_ANSWERED.all()).item():  # the missing answers could move the cutoff
        errors = answers["error"].drop_nulls()
        error = errors[0] if len(errors) else None
        return _Calibration(status="failed" if error else "pending", error=error)
    if "probability" not in answers.columns or answers["probability"].is_null().all():
        return _Calibration(status="failed", error=NO_PROBABILITIES_MESSAGE)
    answers = answers.drop_nulls("probability")
    is_positive = (answers["gold"] == task.positive).to_numpy()
    metric = get_metric(task, task.metric_names[0])
    return _Calibration(fit_cutoff(is_positive, answers["probability"].to_numpy(), metric))
