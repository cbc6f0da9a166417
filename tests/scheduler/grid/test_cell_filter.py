"""Expanding a grid, and filtering it with `--only`."""

import pytest

from evalfleet_scheduler.grid.cell_filter import select_grid_cells
from evalfleet_schemas.config.experiment import Experiment
from evalfleet_schemas.errors import InputError
from tests.support.project import DATASET, MODEL, PROMPT, TASK


@pytest.fixture
def experiment():
    return Experiment(
        name="grid",
        task=TASK,
        datasets={"mine": DATASET},
        prompts={"p": PROMPT},
        models={"chat": MODEL, "tfidf": "baseline/tfidf"},
        shots=[0, 2],
        seeds=[1, 2],
    )


def test_filter_keeps_cells_to_which_the_axis_does_not_apply(experiment):
    scope = select_grid_cells(experiment, {"shots": ["2"], "seed": ["2"]})
    cells = [(cell.axes["model"], cell.axes["shots"]) for cell in scope.cells]
    assert (cells, scope.seeds) == ([("chat", 2), ("tfidf", None)], [2])


@pytest.mark.parametrize(
    ("axis_filter", "message"),
    [({"shot": ["2"]}, "no axis 'shot'; did you mean 'shots'"), ({"seed": ["3"]}, "no seed '3'")],
)
def test_unknown_axis_or_value_is_rejected(experiment, axis_filter, message):
    with pytest.raises(InputError, match=message):
        select_grid_cells(experiment, axis_filter)
