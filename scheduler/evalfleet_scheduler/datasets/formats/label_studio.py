"""Flattens Label Studio's JSON export into the data's fields and a column for each control."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from evalfleet_scheduler.datasets.table import Table, Unlabelled, check_value_count, to_text

type Annotation = dict[str, list[Any]]  # the values of each control, by its `from_name`

_TEXT_TYPE = "textarea"
# The key of a result's `value`, by the result's type. Other types keep the whole object.
_VALUE_KEYS = {
    "choices": "choices",
    "taxonomy": "taxonomy",
    _TEXT_TYPE: "text",
    "rating": "rating",
    "number": "number",
    "datetime": "datetime",
    "pairwise": "selected",
}
_NOT_ANNOTATED = Unlabelled("the task has no annotation, or only cancelled ones")
_NO_MAJORITY = Unlabelled("the annotators disagree, with no majority and no ground truth")


def is_label_studio_export(table: Table) -> bool:
    if not table.columns.keys() >= {"data", "annotations"}:
        return False
    return all(isinstance(data, dict) for data in table.columns["data"]) and all(
        isinstance(annotations, list) and all(map(_is_annotation, annotations))
        for annotations in table.columns["annotations"]
    )


def flatten_label_studio_export(table: Table) -> Table:
    """Return the flat table. The export's own keys remain available as `source_columns`."""
    result_types: dict[str, str] = {}
    tasks = [_read_annotations(task, result_types) for task in table.columns["annotations"]]
    field_names = dict.fromkeys(name for data in table.columns["data"] for name in data)
    check_value_count(table.row_count * (len(field_names) + len(result_types)), table.name)
    columns: dict[str, Sequence[Any]] = {"id": table.columns["id"]} if "id" in table.columns else {}
    for name in field_names:
        column_name = f"data.{name}" if name in result_types else name
        columns[column_name] = [data.get(name) for data in table.columns["data"]]
    notes = {}
    for name, result_type in result_types.items():
        votes = [[annotation.get(name, []) for annotation in task] for task in tasks]
        values = [_merge_votes(task_votes, result_type) for task_votes in votes]
        columns[name] = _unwrap_singletons(values)
        disputed_count = sum(len(set(map(_get_vote_key, task_votes))) > 1 for task_votes in votes)
        if disputed_count:
            rule = "each text is a reference" if result_type == _TEXT_TYPE else "the majority wins"
            notes[name] = f"annotators disagree about {name!r} in {disputed_count:,} tasks; {rule}"
    return Table(
        columns,
        table.row_sources,
        source_columns=table.columns,
        suggested_gold=sorted(result_types, key=lambda name: result_types[name] not in _VALUE_KEYS),
        column_notes=notes,
    )


def _is_annotation(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("result"), list):
        return False
    return all(isinstance(result, dict) for result in value["result"])


def _read_annotations(
    annotations: list[dict[str, Any]], result_types: dict[str, str]
) -> list[Annotation]:
    """Return a task's ground truth, or else its annotations that were not cancelled.

    The type of each control is added to `result_types`.
    """
    submitted = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    ground_truth = [annotation for annotation in submitted if annotation.get("ground_truth")]
    parsed_annotations = []
    for annotation in ground_truth or submitted:
        values: Annotation = {}
        for result in annotation["result"]:
            if "from_name" in result and isinstance(result.get("value"), dict):  # not a relation
                name = str(result["from_name"])
                result_type = result_types.setdefault(name, str(result.get("type")).lower())
                values.setdefault(name, []).extend(_read_result(result["value"], result_type))
        parsed_annotations.append(values)
    return parsed_annotations


def _read_result(value: dict[str, Any], result_type: str) -> list[Any]:
    content = value.get(_VALUE_KEYS.get(result_type, ""), value)
    if not isinstance(content, list):
        return [content]
    # A taxonomy's choice is the path to a node.
    return [
        " / ".join(map(str, choice)) if isinstance(choice, list) else choice for choice in content
    ]


def _merge_votes(votes: list[list[Any]], result_type: str) -> list[Any] | Unlabelled:
    """Return all distinct texts, or the values that over half of the annotators gave."""
    if not votes:
        return _NOT_ANNOTATED
    if result_type == _TEXT_TYPE:
        return list(dict.fromkeys(to_text(text) for vote in votes for text in vote))
    majority_key, count = Counter(map(_get_vote_key, votes)).most_common(1)[0]
    if 2 * count <= len(votes):
        return _NO_MAJORITY
    return next(vote for vote in votes if _get_vote_key(vote) == majority_key)


def _get_vote_key(vote: list[Any]) -> frozenset[str]:
    return frozenset(map(to_text, vote))


def _unwrap_singletons(values: list[list[Any] | Unlabelled]) -> list[Any]:
    """Replace the lists with their elements, unless some row has several."""
    if any(len(value) > 1 for value in values):
        return values
    return [next(iter(value), None) if isinstance(value, list) else value for value in values]
