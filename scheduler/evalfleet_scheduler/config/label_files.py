"""Reads a task's labels and their descriptions from a text, table, JSON or YAML file."""

from pathlib import Path
from typing import Any

from evalfleet_scheduler.config.yaml_loader import YamlLoader
from evalfleet_scheduler.datasets.files import read_file_text
from evalfleet_scheduler.datasets.loader import read_data_file
from evalfleet_scheduler.datasets.table import has_columns
from evalfleet_schemas.config.dataset import File, FileFormat
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import InputError


def resolve_label_file(task: Task, base_directory: Path) -> dict[str, object]:
    """Return the task's fields, with `labels` read from its file if it is a file name."""
    if not isinstance(task.labels, str):
        return dict(task)
    labels = _read_label_file(task.labels, base_directory)
    descriptions = {}
    if isinstance(labels, dict):
        descriptions = {label: description for label, description in labels.items() if description}
    return dict(task) | {"labels": list(labels), "descriptions": descriptions | task.descriptions}


def _read_label_file(file_name: str, base_directory: Path) -> list[Any] | dict[Any, Any]:
    """Return a list of labels, or a mapping from labels to descriptions."""
    path = base_directory / Path(file_name).expanduser()
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        content = YamlLoader(path).parse_file()
        if not isinstance(content, list | dict):
            raise InputError(
                f"{path}: expected a list of labels, or labels with their descriptions"
            )
        if isinstance(content, list) and all(isinstance(entry, dict) for entry in content):
            return {entry.get("label"): entry.get("description") for entry in content}
        return content
    if path.suffix.lower() in (".txt", ""):
        return [line.strip() for line in read_file_text(path).split("\n") if line.strip()]
    table, _ = read_data_file(File(path=file_name), FileFormat(), base_directory, ["label"])
    labels = table.get_texts("label")
    if has_columns(table.columns, ["description"]):
        return dict(zip(labels, table.get_texts("description"), strict=True))
    return labels
