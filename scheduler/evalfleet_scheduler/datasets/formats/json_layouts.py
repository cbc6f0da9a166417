"""Finds the records of a parsed JSON document: in a list, under a key, by id, or as columns."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from evalfleet_scheduler.datasets.table import (
    check_value_count,
    get_nested_value,
    has_columns,
    split_column_path,
    unwrap_singleton,
)
from evalfleet_schemas.config.dataset import FileFormat
from evalfleet_schemas.errors import InputError

_SAMPLE_SIZE = 20  # records whose keys decide a layout


class Records(NamedTuple):
    """A document's records, and what the document says about them outside of them."""

    rows: list[Any]
    keys: Sequence[Any] | None = None  # of records by id, or pandas' index
    parent_fields: list[dict[str, Any]] | None = None  # of the objects that enclose each record
    index_column: str | None = None  # the field of the records that is pandas' index


def find_records(
    document: Any, name: str, file_format: FileFormat, required_columns: Sequence[str]
) -> Records:
    """Return the records of `document`, whichever layout it has."""
    if file_format.records:
        path = split_column_path(file_format.records)
        while path and (isinstance(document, dict) or path[0].isdecimal()):
            document = get_nested_value(document, path.pop(0))
        if isinstance(document, list):
            records = flatten_records(_flatten_lists(document, file_format), path)
            if records.rows or not document:
                return records
            document = None
    if isinstance(document, list):
        return Records(document)
    if not isinstance(document, dict) or not document:
        suffix = f" under {file_format.records!r}" if file_format.records else ""
        raise InputError(f"{name}: no records{suffix}")
    return _read_pandas_object(document) or _read_object(document, name, required_columns)


def flatten_records(rows: list[Any], path: Sequence[str]) -> Records:
    """Return the records at `path` inside each of `rows`, with the fields of their parents."""
    if not path:
        return Records(rows)
    parent_fields: list[dict[str, Any]] = [{}] * len(rows)
    for key in path:
        children: list[Any] = []
        child_parent_fields = []
        for row, inherited in zip(rows, parent_fields, strict=True):
            if key.isdecimal() or not isinstance(row, dict) or row.get(key) is None:
                continue
            fields = inherited | {name: value for name, value in row.items() if name != key}
            elements = row[key] if _is_list_of_containers(row[key]) else [row[key]]
            children += elements
            child_parent_fields += [fields] * len(elements)
        rows, parent_fields = children, child_parent_fields
    return Records(rows, parent_fields=parent_fields)


def find_nested_path(rows: list[Any], name: str, required_columns: Sequence[str]) -> list[str]:
    """Return the path to records nested in `rows`, or an empty list if `rows` are the items.

    Nested records are the items if only they and their parents together have `required_columns`
    or, when none are required, a question and its answers, as in SQuAD.
    """
    levels: list[list[str]] = [[]]
    while levels:
        matches, next_levels = [], []
        for path in levels:
            sample = flatten_records(rows[:_SAMPLE_SIZE], path)
            records = [row for row in sample.rows if isinstance(row, dict)]
            names = {key for row in (*records, *(sample.parent_fields or ())) for key in row}
            if _has_item_fields(names, required_columns):
                matches.append(path)
            list_keys = {key: None for row in records for key in _find_record_lists(row)}
            next_levels += [[*path, key] for key in list_keys]
        if len(matches) > 1 and required_columns:
            raise _make_ambiguous_key_error(name, [".".join(path) for path in matches])
        if matches:
            return matches[0] if len(matches) == 1 else []
        levels = next_levels
    return []


def _has_item_fields(names: Collection[str], required_columns: Sequence[str]) -> bool:
    if required_columns:
        return has_columns(names, required_columns)
    return has_columns(names, ["question"]) and any("answer" in name.lower() for name in names)


def _flatten_lists(rows: list[Any], file_format: FileFormat) -> list[Any]:
    while not file_format.columns and rows and all(map(_is_list_of_containers, rows)):
        rows = [record for records in rows for record in records]
    return rows


def _is_list_of_containers(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(element, dict | list) for element in value)


def _find_record_lists(record: dict[str, Any]) -> list[str]:
    """Return the keys whose values are lists of objects."""
    return [
        key
        for key, value in record.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]


def _make_ambiguous_key_error(name: str, keys: list[str]) -> InputError:
    return InputError(f"{name}: specify which key has the `records`: {', '.join(map(repr, keys))}")


def _read_pandas_object(document: dict[str, Any]) -> Records | None:
    """Read pandas' orientations `split` and `table`. Return None for any other object."""
    rows, names, schema = document.get("data"), document.get("columns"), document.get("schema")
    if not isinstance(rows, list):
        return None
    if isinstance(schema, dict) and "pandas_version" in schema:
        return Records(rows, index_column=unwrap_singleton(schema.get("primaryKey")))
    if not isinstance(names, list):
        return None
    if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
        return None
    records = [dict(zip(map(str, names), row, strict=True)) for row in rows]
    keys = document.get("index")
    return Records(records, keys if isinstance(keys, list) and len(keys) == len(rows) else None)


def _read_object(document: dict[str, Any], name: str, required_columns: Sequence[str]) -> Records:
    if required_columns and has_columns(document, required_columns):
        return _transpose_columns(document, name) or Records([document])
    list_keys = _find_record_lists(document)
    matching_keys = [key for key in list_keys if has_columns(document[key][0], required_columns)]
    candidates = matching_keys or list_keys
    if len(candidates) > 1:
        raise _make_ambiguous_key_error(name, candidates)
    if candidates:
        return Records(list(document[candidates[0]]))
    if not all(isinstance(value, dict) for value in document.values()):
        return _transpose_columns(document, name) or Records([document])
    first_object = next(iter(document.values()))
    is_by_id = bool(required_columns) and has_columns(first_object, required_columns)
    if (
        not is_by_id
        and _has_column_keys(document)
        and (records := _transpose_columns(document, name))
    ):
        return records
    return Records(list(document.values()), list(document))


def _transpose_columns(document: dict[str, Any], file_name: str) -> Records | None:
    """Transpose columns that are lists, or objects as pandas writes. None if they are neither."""
    columns = list(document.values())
    if all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        rows = zip(*columns, strict=True)
        return Records([dict(zip(document, row, strict=True)) for row in rows])
    if not all(isinstance(column, dict) for column in columns):
        return None
    keys = list({key: None for column in columns for key in column})
    if any(len(column) < len(keys) for column in columns) and not all(map(str.isdecimal, keys)):
        return None
    check_value_count(len(keys) * len(columns), file_name)
    return Records([{name: document[name].get(key) for name in document} for key in keys], keys)


def _has_column_keys(document: dict[str, dict[str, Any]]) -> bool:
    """Return whether the outer keys of an object of objects are column names, and not row ids.

    Row ids are numbers or contain digits; a column's values have one type; and rows outnumber
    columns. The first of these that tells the two levels apart decides.
    """
    inner_keys = next(iter(document.values())).keys()
    outer_score, inner_score = _score_as_ids(document), _score_as_ids(inner_keys)
    if outer_score != inner_score:
        return inner_score > outer_score
    objects = list(document.values())[:_SAMPLE_SIZE]
    is_uniform_within = all(_has_one_type(inner.values()) for inner in objects)
    is_uniform_across = all(
        _has_one_type(inner.get(key) for inner in objects) for key in inner_keys
    )
    if is_uniform_within != is_uniform_across:
        return is_uniform_within
    return len(inner_keys) > len(document)


def _score_as_ids(keys: Collection[str]) -> int:
    """Return 2 if all keys are numbers, 1 if all contain a digit, and otherwise 0."""
    if all(key.isdecimal() for key in keys):
        return 2
    return int(all(re.search(r"\d", key) for key in keys))


def _has_one_type(values: Iterable[Any]) -> bool:
    types = {float if type(value) is int else type(value) for value in values if value is not None}
    return len(types) <= 1
