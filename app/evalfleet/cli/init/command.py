"""`evalfleet init`: generates an experiment file from a file of labelled data."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from evalfleet.cli.init.dataset_inference import InferredDataset, infer_dataset
from evalfleet.cli.init.inference_types import InferenceOptions
from evalfleet.cli.init.starter_prompts import build_starter_prompts
from evalfleet.cli.init.yaml_writer import SCHEMA_FILE_NAME, dump_commented_yaml
from evalfleet_backends.http.credentials import ProviderSettings
from evalfleet_collector.results.output_directory import make_file_writer, write_files_atomically
from evalfleet_scheduler.config.yaml_loader import validate_experiment
from evalfleet_scheduler.datasets.downloads import is_remote_path
from evalfleet_scheduler.datasets.items import DatasetSplits, load_dataset
from evalfleet_scheduler.prompts.renderer import find_common_prompt_columns
from evalfleet_schemas.config.dataset import FileFormat
from evalfleet_schemas.config.experiment import Experiment
from evalfleet_schemas.errors import InputError
from evalfleet_tasks.scoring import Scorer

# The default model is the first of these whose provider has an API key, or else the local one.
_DEFAULT_API_MODELS = (
    "openai/gpt-6-luna",
    "anthropic/claude-haiku-5-5",
    "gemini/gemini-3.5-flash-lite",
    "deepseek/deepseek-flash",
    "groq/openai/gpt-oss-20b",
)
_DEFAULT_LOCAL_MODEL = "local/google/flan-t5-base"
_MIN_SHOTS_FOR_OPAQUE_LABELS = 8
_MAX_SETTING_LENGTH = 200  # characters in the summary
_DATASET_KEY_WITH_OPTION = re.compile(r"`(gold_is|encoding|sheet|records|columns)`")
_SUGGESTED_LIMIT = 200  # items; suggested for a dataset that has more than twice as many


@contextmanager
def _suggest_command_options() -> Iterator[None]:
    """Name the option of `init` in an error that asks for a dataset key, as no file exists yet."""
    try:
        yield
    except InputError as error:
        if match := _DATASET_KEY_WITH_OPTION.search(str(error)):
            option = f"--{match[1].replace('_', '-')}"
            raise InputError(f"{error}. For init, {match[0]} is {option}") from None
        raise


@_suggest_command_options()
def create_experiment_file(
    data_path: str,
    file_format: FileFormat,
    output_path: Path,
    *,
    model_id: str | None,
    given: InferenceOptions,
) -> list[str]:
    """Write the experiment and its JSON Schema, and return the lines of a summary.

    If `model_id` is None, a model whose API key is set is chosen.
    """
    if output_path.exists():
        raise InputError(f"{output_path} exists already; choose another file with --out")
    dataset_name = _derive_dataset_name(data_path)
    train_path = _find_train_file(data_path)
    inferred = infer_dataset(data_path, file_format, given, train_path)
    files = {"test": data_path}
    if train_path:
        files["train"] = train_path
    if not is_remote_path(data_path):
        files = {key: _make_relative_path(output_path.parent, Path(files[key])) for key in files}
    model_id = model_id or _choose_default_model()
    sections: dict[str, Any] = {
        "name": _make_experiment_name(dataset_name, output_path, inferred),
        "task": inferred.task,
        "datasets": {dataset_name: files | inferred.dataset},
        "prompts": build_starter_prompts(inferred),
        "models": {model_id.rpartition("/")[2]: {"id": model_id}},
        "shots": [_choose_shot_count(inferred)],
    }
    splits = _validate_and_load_dataset(sections, dataset_name, output_path.parent)
    schema = json.dumps(Experiment.build_file_schema(), indent=1)
    write_files_atomically(
        {
            output_path: make_file_writer(dump_commented_yaml(sections, model_id)),
            output_path.with_name(SCHEMA_FILE_NAME): make_file_writer(schema),
        }
    )
    return list(_format_summary(output_path, inferred, files, model_id, splits))


def _validate_and_load_dataset(
    sections: Mapping[str, Any], dataset_name: str, base_directory: Path
) -> DatasetSplits:
    """Check the experiment, its task and its data as a run would. Raises InputError."""
    experiment = validate_experiment(sections)
    task = experiment.get_task(dataset_name)
    Scorer(task, {}, ("task",))  # the constructor validates the task
    prompt_columns = find_common_prompt_columns(experiment.prompts.values())
    dataset = experiment.datasets[dataset_name]
    return load_dataset(dataset_name, dataset, task, base_directory, prompt_columns=prompt_columns)


def _format_summary(
    output_path: Path,
    inferred: InferredDataset,
    files: Mapping[str, str],
    model_id: str,
    splits: DatasetSplits,
) -> Iterator[str]:
    item_count = len(splits.test)
    yield f"Wrote {output_path}, with these settings inferred from {item_count:,} items:"
    roles = inferred.roles
    dataset_keys = "options", "gold", "extract", "decimal", "separator", "empty_gold"
    settings = {
        "input": roles.input.name,
        "context": [column.name for column in roles.shown if column is not roles.input],
        **{key: inferred.dataset.get(key) for key in dataset_keys},
        "task": inferred.task["type"],
        "labels": _list_label_wordings(inferred),
        "train": files.get("train"),
        "model": model_id,
    }
    for key, value in settings.items():
        if value:
            text = ", ".join(value) if isinstance(value, list) else value
            suffix = "…" if len(text) > _MAX_SETTING_LENGTH else ""
            yield f"  {key:10} {text[:_MAX_SETTING_LENGTH]}{suffix}"

    notes = list(inferred.notes)
    if _has_opaque_labels(inferred):
        notes.append(
            "the labels are not descriptive; add a wording for each under `task.labels`, "
            "or give a file of their names as --labels"
        )
        if len(inferred.task["labels"]) > 2 and roles.gold.is_numeric:
            notes.append("if the labels are a rating scale, give --task regression")
    if model_id == _DEFAULT_LOCAL_MODEL:
        notes.append("no API key was found, so a small local model is used; see --model")
    yield from (f"Note: {note}" for note in (*notes, *splits.notes))

    run_command = f"evalfleet run {output_path}"
    if item_count > 2 * _SUGGESTED_LIMIT:
        run_command += f" --limit {_SUGGESTED_LIMIT}"
    yield f"Preview the prompts with `evalfleet plan {output_path}`, then: {run_command}"


def _list_label_wordings(inferred: InferredDataset) -> list[str]:
    labels = inferred.task.get("labels", [])
    if isinstance(labels, dict):
        return [f"{label} ({wordings[0]})" for label, wordings in labels.items()]
    return list(labels)


def _has_opaque_labels(inferred: InferredDataset) -> bool:
    """Return whether all labels are codes such as 0 or A, which mean nothing to a model."""
    labels = inferred.task.get("labels")
    return isinstance(labels, list) and all(
        re.fullmatch(r"[-\d]+|[A-Z]|true|false", label) for label in labels
    )


def _choose_shot_count(inferred: InferredDataset) -> int:
    """Return 0, unless only examples can show the model what the labels mean."""
    if not _has_opaque_labels(inferred):
        return 0
    shot_count = max(_MIN_SHOTS_FOR_OPAQUE_LABELS, len(inferred.task["labels"]))
    return min(shot_count, len(inferred.roles.gold.texts) // 2)


def _derive_dataset_name(data_path: str) -> str:
    """Return the file's stem, or its directory's name if the stem is generic, as in `test.csv`."""
    path = Path(data_path).resolve()
    stem = path.name.partition(".")[0]
    name = path.parent.name if stem.lower() in ("test", "train", "dev", "validation") else stem
    return re.sub(r"[^\w.+()-]+", "-", name).strip(".+()-")[:80] or "data"


def _make_experiment_name(dataset_name: str, output_path: Path, inferred: InferredDataset) -> str:
    """Append a digest of the file's location and data, as spend is recorded by experiment name."""
    inputs = inferred.table.get_texts(inferred.dataset["input"])[:100]
    identity = json.dumps([str(output_path.resolve()), inputs]).encode()
    return f"{dataset_name[:70]}-{hashlib.blake2b(identity, digest_size=3).hexdigest()}"


def _make_relative_path(directory: Path, path: Path) -> str:
    """Return `path` relative to `directory`. An absolute path outside of it stays absolute."""
    if path.is_absolute() and not path.is_relative_to(directory.resolve()):
        return path.as_posix()
    return Path(os.path.relpath(path, directory)).as_posix()


def _find_train_file(data_path: str) -> str | None:
    """Return the sibling file that has "train" in place of "test" in its name, if it exists."""
    test_path = Path(data_path)
    train_path = test_path.with_name(test_path.name.replace("test", "train", 1))
    return str(train_path) if train_path != test_path and train_path.is_file() else None


def _choose_default_model() -> str:
    settings = ProviderSettings.load()
    for model_id in _DEFAULT_API_MODELS:
        if settings.has_api_key(model_id.partition("/")[0]):
            return model_id
    return _DEFAULT_LOCAL_MODEL
