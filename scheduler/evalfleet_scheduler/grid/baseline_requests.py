"""Builds a baseline's single request, which holds its training set and the test inputs."""

from collections.abc import Iterable

import polars as pl

from evalfleet_scheduler.config.yaml_loader import ConfigPath
from evalfleet_scheduler.datasets.items import DatasetSplits, Items
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import ExperimentError
from evalfleet_schemas.requests import TrainingPayload
from evalfleet_tasks.registry import get_task_type


def validate_trainable(
    dataset_name: str, splits: DatasetSplits, task: Task, train_size: int | None
) -> None:
    """Raise `ExperimentError` unless the dataset has labels and `train_size` training rows."""
    if not get_task_type(task).has_labels:
        raise ExperimentError(
            ("models",), f"a baseline classifies, and {dataset_name!r} has a {task.type} task"
        )
    validate_training_pool(("models",), dataset_name, splits, train_size)


def validate_training_pool(
    config_path: ConfigPath, dataset_name: str, splits: DatasetSplits, train_size: int | None
) -> None:
    """Raise `ExperimentError` unless the dataset has `train_size` rows that are no test items."""
    if not splits.has_train:
        raise ExperimentError(
            config_path,
            f"{dataset_name!r} has nothing to train on: give it a `train` file, or `split: 0.3`",
        )
    row_count = len(splits.training_pool)
    required_count = train_size or 1
    if row_count < required_count:
        raise ExperimentError(
            config_path,
            f"{dataset_name!r} has {row_count:,} rows to train on, too few for {required_count:,}",
        )


def build_training_payload(
    pool: Items, labels: Iterable[str], test_texts: list[str], train_size: int | None, seed: int
) -> str:
    """Return the JSON of a random sample of `pool`, and of `test_texts`, which have no labels.

    The response has a row for each of `test_texts`, and a column for each label in sorted order.
    Under one seed, a larger sample contains every smaller one.
    """
    labels = sorted(labels)
    sample = (
        pool.frame.with_columns(pool.compute_random_ranks(seed))
        .sort("rank", "input", "gold")
        .head(train_size or len(pool))
    )
    label_indices = sample["gold"].replace_strict(labels, range(len(labels)), return_dtype=pl.Int64)
    payload = TrainingPayload(
        texts=sample["input"].to_list(),
        labels=label_indices.to_list(),
        classes=len(labels),
        tests=test_texts,
        seed=seed,
    )
    return payload.model_dump_json()
