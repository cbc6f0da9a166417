"""Builds item records: a frame with a row for each trial and item, to join responses to."""

from collections.abc import Iterable

import polars as pl

from evalfleet_scheduler.grid.grid import Grid, SingleRequestPlan, Trial
from evalfleet_scheduler.requests.generator import GridRequestGenerator
from evalfleet_scheduler.steps.compiler import StepPlan

TRIAL_COLUMN = "_trial"  # the index of a row's trial in `Grid.trials`
_INTEGER_AXES = ("shots", "train_size", "seed")


def build_item_records(
    request_generator: GridRequestGenerator,
    trials: Iterable[Trial],
    for_calibration: bool = False,
    span: range | None = None,
) -> pl.DataFrame:
    """Return a row for each trial and item, with the item's columns and its request's `key`.

    Rows are in the data file's order, or, for a `span` of item indices, in the run's order.
    A baseline's items share a key, and `_prediction_index` is each one's index in that response.
    Items that went through steps have the columns of `step_records` instead.

    Rows have `TRIAL_COLUMN` in place of axes, whose names are the user's and could collide with
    working columns. Call `attach_axes` after scoring.
    """
    frames = []
    for trial in trials:
        plan = trial.calibration_plan if for_calibration else trial.test_plan
        if not plan:
            continue
        indices = span or range(len(plan.items))
        stop_index = request_generator.stop_indices.get(trial, indices.stop)
        if isinstance(plan, StepPlan):
            requests = request_generator.step_executor.build_records(plan, indices, stop_index)
        else:
            requests = _build_key_columns(request_generator, plan, indices, stop_index)
        trial_index = pl.lit(trial.index, pl.UInt32).alias(TRIAL_COLUMN)
        items = plan.items.frame[indices.start : indices.stop]
        frame = items.select(trial_index, "row", pl.exclude("row", "_content_hash")).hstack(
            requests
        )
        frames.append(frame if span else frame.sort("row"))
    return pl.concat(frames, how="diagonal") if frames else pl.DataFrame()


def attach_axes(answers: pl.DataFrame, grid: Grid) -> pl.DataFrame:
    """Replace `TRIAL_COLUMN` with the axes and the seed of each row's trial."""
    trial_indices = answers[TRIAL_COLUMN].unique().sort()
    trials = [grid.trials[index] for index in trial_indices]
    rows = [trial.cell.axes | {"seed": trial.seed} for trial in trials]
    schema = {axis: pl.Int64 if axis in _INTEGER_AXES else pl.String for axis in rows[0]}
    axes = pl.DataFrame(rows, schema)[trial_indices.search_sorted(answers[TRIAL_COLUMN])]
    return axes.hstack(answers.drop(TRIAL_COLUMN))


def _build_key_columns(
    request_generator: GridRequestGenerator,
    plan: SingleRequestPlan,
    indices: range,
    stop_index: int,
) -> pl.DataFrame:
    """Return `key`, `_binding` and `_prediction_index`. Keys from `stop_index` on are null."""
    plan_keys = request_generator.keys_by_plan[plan]
    binding_name = pl.lit(plan.binding_name).alias("_binding")
    if plan.is_training_request:
        return pl.select(
            binding_name, key=pl.lit(plan_keys[0]), _prediction_index=pl.int_range(len(indices))
        )
    keys = pl.Series("key", plan_keys[indices.start : stop_index], pl.String)
    padded_keys = keys.extend_constant(None, len(indices) - len(keys))
    return padded_keys.to_frame().with_columns(
        binding_name, _prediction_index=pl.lit(None, pl.Int64)
    )
