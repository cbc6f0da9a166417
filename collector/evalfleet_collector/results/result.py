"""`Result`, the outcome of a run, and `load`, which reads it from an output directory."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from evalfleet_collector.results.field_scores import build_field_table
from evalfleet_collector.results.score_tables import (
    build_class_table,
    build_score_table,
    build_subset_table,
)
from evalfleet_collector.statistics.ranking import RankedCell, rank_cells
from evalfleet_collector.statistics.score_matrix import CellResult, split_cells
from evalfleet_schemas.columns import ANSWER_COLUMNS, sort_column_names
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import InputError
from evalfleet_schemas.requests import STORAGE_FORMAT


@dataclass(repr=False)
class Result:
    """The outcome of a run. Scores and rankings are computed from `answers` on first use."""

    folder: Path  # the output directory
    manifest: dict[str, Any]
    answers: pl.DataFrame  # a row for each cell, seed and item
    items: pl.DataFrame  # a row for each item, with the dataset's short columns

    def __post_init__(self) -> None:
        names = sort_column_names(self.answers.columns, self.manifest["axes"], ANSWER_COLUMNS)
        self.answers = self.answers[names]

    def __repr__(self) -> str:
        if self.complete:
            state = "complete"
        elif self.concluded:
            state = "stopped early"
        else:
            state = "INCOMPLETE"
        return f"Result in {self.folder}, {state}\n{self.scores}"

    @property
    def complete(self) -> bool:
        """Whether every cell has an answer for every item."""
        return bool(self.manifest["complete"])

    @property
    def concluded(self) -> bool:
        """Whether the run is complete, or early stopping reached its decision."""
        return self.complete or bool(self.manifest.get("concluded"))

    @property
    def stopped_early(self) -> list[dict[str, Any]]:
        """The manifest's record of each cell that stopped early."""
        return list(self.manifest.get("stopped_early", ()))

    @cached_property
    def scores(self) -> pl.DataFrame:
        """A row for each cell and metric."""
        entries = [entry for ranking in self.standings.values() for entry in ranking]
        return build_score_table(entries, self._all_cells)

    @cached_property
    def classes(self) -> pl.DataFrame:
        """Precision, recall and F1 of each label."""
        return build_class_table(self._all_cells)

    @cached_property
    def parts(self) -> pl.DataFrame:
        """The scores for each value of a dataset's `by` column, or each file of its pattern."""
        return build_subset_table(self._all_cells)

    @cached_property
    def fields(self) -> pl.DataFrame:
        """The score of each field of a JSON task."""
        return build_field_table(self.cells)

    @cached_property
    def cells(self) -> dict[str, list[CellResult]]:
        """The cells of each dataset."""
        experiment = self.manifest["experiment"]
        stop_statuses = {tuple(stop["axes"].values()): stop["as"] for stop in self.stopped_early}
        cells_by_dataset = {}
        for dataset, answers in _split_by_dataset(self.answers).items():
            task_config = experiment["datasets"][dataset].get("task") or experiment["task"]
            cells = split_cells(answers, self.manifest["axes"], Task.model_validate(task_config))
            cells_by_dataset[dataset] = [
                replace(cell, early_stop_status=stop_statuses.get(tuple(cell.axes.values()), ""))
                for cell in cells
            ]
        return cells_by_dataset

    @cached_property
    def standings(self) -> dict[str, list[RankedCell]]:
        """The ranking of each dataset's cells, best first."""
        return {
            dataset: rank_cells([[cell] for cell in cells]) for dataset, cells in self.cells.items()
        }

    @property
    def _all_cells(self) -> list[CellResult]:
        return [cell for cells in self.cells.values() for cell in cells]


def _split_by_dataset(answers: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """Partition `answers` with zero-copy slices, because `group_by` would copy every row."""
    slices_by_dataset: dict[str, list[pl.DataFrame]] = {}
    offset = 0
    for row_count, dataset in answers["dataset"].rle().struct.unnest().iter_rows():
        slices_by_dataset.setdefault(dataset, []).append(answers.slice(offset, row_count))
        offset += row_count
    return {dataset: pl.concat(slices) for dataset, slices in slices_by_dataset.items()}


def load(folder: str | os.PathLike[str]) -> Result:
    """Read the result that a run wrote into the output directory `folder`."""
    directory = Path(folder)
    manifest = read_result_file(directory / "manifest.json", _read_json_object)
    if manifest.get("format") != STORAGE_FORMAT:
        raise InputError(
            f"{directory} has format {manifest.get('format')}: upgrade evalfleet to read it"
        )
    answers = read_result_file(directory / "answers.parquet", read_parquet_file)
    items = read_result_file(directory / "items.parquet", read_parquet_file)
    return Result(directory, manifest, answers, items)


def _read_json_object(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


def read_parquet_file(path: Path) -> pl.DataFrame:
    return pl.read_parquet(path, glob=False)


def read_result_file[T](path: Path, read_file: Callable[[Path], T]) -> T:
    """Return `read_file(path)`. Raises InputError if the file is missing or invalid."""
    try:
        return read_file(path)
    except (OSError, ValueError, TypeError, pl.exceptions.PolarsError) as error:
        reason = "is missing" if isinstance(error, FileNotFoundError) else "cannot be read"
        raise InputError(f"{path.parent} is not a run directory: {path.name} {reason}") from None
