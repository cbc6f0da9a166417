"""The names that an axis cannot have, because a column of the results has them."""

import re

from evalfleet_schemas.columns import COLUMN_NAMES
from evalfleet_schemas.config.experiment import Experiment

_BUILTIN_AXES = "dataset model prompt shots examples threshold train_size selected varied"
_JOIN_COLUMNS = "index order"  # added to results, which already have their axes
_RESERVED_NAMES = COLUMN_NAMES.union(_BUILTIN_AXES.split(), _JOIN_COLUMNS.split())
# The prefixes of step outputs, data columns and working columns, and Polars' column patterns.
_RESERVED_PATTERN = re.compile(r"steps\.|data\.|_|\^|\*$|$")


def is_reserved_axis_name(name: str, experiment: Experiment) -> bool:
    """Return whether a varied parameter or a step with variants may not be called `name`."""
    if name in _RESERVED_NAMES or _RESERVED_PATTERN.match(name):
        return True
    if not name.startswith("score_"):
        return False
    tasks = [experiment.get_task(dataset) for dataset in experiment.datasets]
    metrics = {metric for task in tasks for metric in (*task.builtin_metrics, *task.metric_names)}
    # `select` treats every column with this prefix as a score.
    return bool(experiment.select) or name.removeprefix("score_") in metrics
