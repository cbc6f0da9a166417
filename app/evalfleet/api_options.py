"""Validates the Python API's options, and converts them to the types that the runner takes."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import timedelta
from typing import Any

from pydantic import TypeAdapter

from evalfleet.cli.plugin_loader import load_plugins
from evalfleet.durations import parse_duration
from evalfleet_schemas.errors import InputError, format_suggestion


def convert_options(options: Mapping[str, Any], valid_names: Collection[str]) -> dict[str, Any]:
    """Return the converted options, without those that are None. Raises InputError."""
    converted = {}
    for name, value in options.items():
        if name not in valid_names:
            raise InputError(f"unknown option {name!r}; {format_suggestion(name, valid_names)}")
        if value is None:
            continue
        convert, expected = _CONVERTERS[name]
        try:
            converted[name] = convert(value)
        except TypeError, ValueError, OverflowError:
            raise InputError(f"{name} must be {expected}, not {value!r:.100}") from None
    return converted


def _to_list(value: Any) -> list[Any]:
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return list(value) if is_collection else [value]


def _to_string(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _to_name(value: Any) -> str:
    return str(value) if type(value) is int else _to_string(value)


def _to_path(value: Any) -> str:
    return _to_string(os.fspath(value))


def _to_paths(value: Any) -> list[str]:
    if any(hasattr(entry, "shape") for entry in value):  # a frame iterates over its column names
        raise TypeError
    paths = [_to_path(path) for entry in value for path in _to_list(entry)]
    if not paths:
        raise ValueError
    return paths


def _to_boolean(value: Any) -> bool:
    return TypeAdapter(bool).validate_python(value)


def _to_number(value: Any, upper_bound: float = math.inf) -> float:
    if isinstance(value, bool) or not 0 <= float(value) < upper_bound:
        raise ValueError
    return float(value)


def _to_count(value: Any) -> int:
    number = _to_number(value)
    if number < 1 or not number.is_integer():
        raise ValueError
    return int(number)


def _to_dollars(value: Any) -> float:
    return _to_number(value.removeprefix("$") if isinstance(value, str) else value)


def _to_seconds(value: Any) -> float:
    if isinstance(value, str):
        return parse_duration(value)
    if isinstance(value, timedelta):
        value = value.total_seconds()
    return math.inf if value == math.inf else _to_number(value)


def _to_axis_values(value: Any) -> dict[str, list[str]]:
    if not isinstance(value, Mapping):
        raise TypeError
    return {_to_string(axis): list(map(str, _to_list(entry))) for axis, entry in value.items()}


def _to_plugins(value: Any) -> dict[str, Callable[..., Any]]:
    plugins: dict[str, Callable[..., Any]] = {}
    for entry in _to_list(value):
        if isinstance(entry, str | os.PathLike):
            plugins |= load_plugins([_to_path(entry)])
        elif callable(entry) and hasattr(entry, "__name__"):
            plugins[entry.__name__] = entry
        else:
            raise TypeError
    return plugins


# Each option has a converter, and a description of the expected value for error messages.
_BOOLEAN = _to_boolean, "True or False"
_PATH = _to_path, "a path"
_COLUMN = _to_name, "a column name"
_CONVERTERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "models": (lambda value: list(map(_to_string, _to_list(value))), "a list of model ids"),
    "limit": (_to_count, "an integer above 0"),
    "only": (_to_axis_values, "a mapping such as {'shots': [0, 5]}"),
    "fresh": (lambda value: None if value is False else _to_name(value), "a tag such as 'june'"),
    "data": _PATH,
    "redis": (_to_string, "a URL such as 'redis://localhost'"),
    "batch": _BOOLEAN,
    "plugins": (_to_plugins, "a list of named functions or paths of Python files"),
    "out": _PATH,
    "patience": (_to_seconds, "a number of seconds, a timedelta or a duration such as '5m'"),
    "holdout": _BOOLEAN,
    "max_cost": (_to_dollars, "a number of dollars, 0 or more"),
    "max_tokens": (lambda value: int(_to_number(value)), "a number of tokens, 0 or more"),
    "stop_early": _BOOLEAN,
    "margin": (lambda value: _to_number(value, upper_bound=1), "a number from 0 to below 1"),
    "progress": _BOOLEAN,
    "predictions": (_to_paths, "one or more paths (write a data frame to a file first)"),
    "dataset": (_to_name, "a dataset name"),
    "id": _COLUMN,
    "column": _COLUMN,
    "finish_column": _COLUMN,
}
