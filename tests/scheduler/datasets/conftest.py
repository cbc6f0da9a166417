"""Fixtures of the dataset tests."""

from pathlib import Path

import pytest

from evalfleet_scheduler.datasets import items
from evalfleet_schemas.config.dataset import Dataset
from evalfleet_schemas.config.task import Task
from tests.scheduler.datasets.helpers import CLASSIFY_TASK


@pytest.fixture
def load_test_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EVALFLEET_HOME", str(tmp_path / "home"))

    def load(name, content=None, task=CLASSIFY_TASK, **dataset_options):
        if content is not None:
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        dataset = Dataset(**{"test": name, "input": "text", "gold": "label"} | dataset_options)
        return items.load_dataset("d", dataset, Task(**task), Path())

    return load
