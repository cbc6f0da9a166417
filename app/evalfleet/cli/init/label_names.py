"""Gives numbered labels their names, from `ClassLabel` metadata or from a file of labels."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from evalfleet.cli.init.inference_types import InferenceOptions, InferredTask
from evalfleet_scheduler.config.label_files import resolve_label_file
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import InputError
from evalfleet_tasks.protocols import GoldSample
from evalfleet_tasks.registry import TASK_TYPES
from evalfleet_tasks.types.classify import list_labels

# Files that public datasets keep beside their data, such as AG News's classes.txt.
_SIBLING_NAMES = "labels.txt", "classes.txt", "label_names.txt", "emotions.txt", "mapping.txt"
_NUMBERED_LINE = re.compile(r"(\d+)(?:\t|[:,=.)] *| +- +)(\S.*)")


class LabelFile(NamedTuple):
    path: Path
    names: list[str]
    descriptions: dict[str, str]
    codes: list[str] | None  # the gold value of each name, if the file states them


def name_labels(
    inferred: InferredTask,
    sample: GoldSample,
    class_names: list[str] | None,
    given: InferenceOptions,
    data_path: Path,
) -> None:
    """Replace the labels found in the data with those of --labels, `ClassLabel` or a sibling."""
    type_name = inferred.task["type"]
    if "labels" not in TASK_TYPES[type_name].config_keys:
        raise InputError(f"--labels: a {type_name} task has no labels; give --task")
    labels = list(inferred.task.get("labels") or list_labels(sample))
    if given.labels_path:
        label_file = _read_label_file(Path(given.labels_path), type_name)
        _apply_label_file(inferred, label_file, labels, given.gold_is)
    elif class_names:
        # A reply that lists labels may number them, so there the indexes must not be labels.
        uses_names = TASK_TYPES[type_name].is_json or any(map(str.isdecimal, class_names))
        wordings = {str(index): [name] for index, name in enumerate(class_names)}
        inferred.task["labels"] = class_names if uses_names else wordings
        inferred.notes.append("the labels have the names in the file's ClassLabel metadata")
    elif "labels" in inferred.task and all(map(str.isdecimal, labels)):
        if sibling := _find_sibling_label_file(data_path, labels, type_name):
            _apply_label_file(inferred, sibling, labels, None)
    elif "range" not in inferred.task and "labels" not in inferred.task:
        raise InputError(
            f"--task {type_name}: the gold values are not numbers; list them in a file, from "
            "lowest to highest, and give it as --labels"
        )
    if "labels" in inferred.task:
        if inferred.task.pop("range", None) or not inferred.instruction:
            inferred.instruction = _build_scale_instruction(type_name)
        if inferred.task.get("positive") not in inferred.task["labels"]:
            inferred.task.pop("positive", None)


def _build_scale_instruction(type_name: str) -> str | None:
    if "range" not in TASK_TYPES[type_name].config_keys:
        return None
    return "Rate the input as one of: {{ wordings.values() | join(', ') }}."


def _apply_label_file(
    inferred: InferredTask, label_file: LabelFile, labels: Sequence[str], gold_is: str | None
) -> None:
    """Use the file's names as the labels. If the data's `labels` are numbers, map them."""
    names = label_file.names
    inferred.task["labels"] = names
    if label_file.descriptions:
        inferred.task["descriptions"] = label_file.descriptions
    if not all(map(str.isdecimal, labels)) or set(labels) <= set(names):
        return
    if gold_is in ("index", "number"):
        first = int(gold_is == "number")
        label_file = label_file._replace(codes=[str(first + index) for index in range(len(names))])
    codes = _find_codes(label_file, labels)
    if not codes:
        raise InputError(
            f"{label_file.path}: the gold values, {min(map(int, labels))} to "
            f"{max(map(int, labels))}, do not determine how its {len(names)} labels are numbered; "
            "give --gold-is index to count from 0, or --gold-is number to count from 1"
        )
    names_by_code = dict(zip(codes, names, strict=True))
    is_list = TASK_TYPES[inferred.task["type"]].is_json
    # The elements of a list are read as indexes by default, or as flags if each label has one.
    if not is_list or codes != [str(index) for index in range(len(names))]:
        inferred.dataset["map"] = names_by_code
    if positive := inferred.task.get("positive"):
        inferred.task["positive"] = names_by_code[positive]
    inferred.notes.append(
        f"the labels are named by {label_file.path}, where {codes[0]} is {names[0]}"
    )


def _read_label_file(path: Path, type_name: str) -> LabelFile:
    """Read a file in one of the forms of `task.labels`, or one that numbers its labels."""
    fields: dict[str, Any] = resolve_label_file(Task(type=type_name, labels=str(path)), Path())
    names = [str(name) for name in fields["labels"]]
    descriptions = {str(name): str(text) for name, text in fields["descriptions"].items()}
    if len(descriptions) == len(names) and all(map(str.isdecimal, names)):  # id2label
        return LabelFile(path, list(descriptions.values()), {}, names)
    if len(descriptions) == len(names) and all(map(str.isdecimal, descriptions.values())):
        return LabelFile(path, names, {}, list(descriptions.values()))
    matches = [match for name in names if (match := _NUMBERED_LINE.fullmatch(name))]
    if len(matches) == len(names):
        return LabelFile(path, [match[2] for match in matches], {}, [match[1] for match in matches])
    return LabelFile(path, names, descriptions, None)


def _find_sibling_label_file(
    data_path: Path, labels: Sequence[str], type_name: str
) -> LabelFile | None:
    """Return the file beside the data that evidently names the numbers in `labels`."""
    for file_name in _SIBLING_NAMES:
        with suppress(InputError):  # missing or unreadable
            label_file = _read_label_file(data_path.with_name(file_name), type_name)
            names = label_file.names
            # A file with a label for each row repeats them, and one of other data has too many.
            is_label_set = len(set(names)) == len(names) <= 2 * len(labels)
            if is_label_set and not set(labels) & set(names) and _find_codes(label_file, labels):
                return label_file
    return None


def _find_codes(label_file: LabelFile, labels: Sequence[str]) -> list[str] | None:
    """Return the number of each name. None unless `labels` fit exactly one way of numbering."""
    count = len(label_file.names)
    numberings = [[str(first + index) for index in range(count)] for first in (0, 1)]
    if label_file.codes:
        numberings = [label_file.codes]
    matching = [codes for codes in numberings if set(labels) <= set(codes)]
    return matching[0] if len(matching) == 1 else None
