"""The baseline methods and their hyperparameters, all of which are part of the cache key."""

import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from evalfleet_backends.huggingface import weights
from evalfleet_schemas.errors import InputError, format_suggestion

TRAINING_REVISION = "1"  # increment it when a change to the training code alters predictions

_NETWORK_DEFAULTS = {"epochs": 12, "learning_rate": 0.003, "width": 100, "max_length": 256}
DEFAULT_HYPERPARAMETERS: dict[str, dict[str, Any]] = {
    "tfidf": {"c": 100.0},
    "fasttext": _NETWORK_DEFAULTS | {"learning_rate": 0.01},
    "textcnn": _NETWORK_DEFAULTS,
    "bilstm": _NETWORK_DEFAULTS,
    "gated_cnn": _NETWORK_DEFAULTS,
    "bert": {"epochs": 2, "learning_rate": 5e-5, "max_length": 128, "checkpoint": ""},
}
_ENGLISH_CHECKPOINT = "google-bert/bert-base-uncased"
_CHINESE_CHECKPOINT = "google-bert/bert-base-chinese"


def validate_baseline_method(method: str) -> None:
    if method not in DEFAULT_HYPERPARAMETERS:
        raise InputError(
            f"unknown baseline {method!r}; {format_suggestion(method, DEFAULT_HYPERPARAMETERS)}"
        )
    if method != "tfidf" and not (find_spec("torch") and find_spec("transformers")):
        raise InputError(f"baseline/{method} {weights.MISSING_EXTRA_MESSAGE}")


def resolve_hyperparameters(
    method: str, params: Mapping[str, Any], inputs: Sequence[str], directory: Path
) -> dict[str, Any]:
    """Return the defaults overridden by `params`, with any checkpoint pinned to a revision.

    The default checkpoint depends on the language of `inputs`, a sample of the training texts.
    """
    if method not in DEFAULT_HYPERPARAMETERS:
        validate_baseline_method(method)  # raises; only a worker needs the `local` extra
    defaults = DEFAULT_HYPERPARAMETERS[method]
    for name, value in params.items():
        if name not in defaults:
            raise InputError(
                f"baseline/{method} has no parameter {name!r}; {format_suggestion(name, defaults)}"
            )
        _validate_value(name, value, type(defaults[name]))
    hyperparameters = defaults | dict(params)
    if "checkpoint" in hyperparameters:
        name = hyperparameters["checkpoint"] or _choose_checkpoint(inputs)
        checkpoint, revision = weights.resolve_revision(name, directory)
        hyperparameters |= {"checkpoint": checkpoint, "revision": revision}
    return hyperparameters


def _validate_value(name: str, value: Any, expected_type: type) -> None:
    if expected_type is str and type(value) is not str:
        raise InputError(f"{name} must be a string, not {value!r}")
    if expected_type is int and not (type(value) is int and value > 0):
        raise InputError(f"{name} must be an integer above 0, not {value!r}")
    if expected_type is float and not (type(value) in (int, float) and value > 0):
        raise InputError(f"{name} must be a number above 0, not {value!r}")


def _choose_checkpoint(inputs: Sequence[str]) -> str:
    chinese_count = sum(1 for text in inputs if re.search("[\u3400-\u9fff]", text))
    return _CHINESE_CHECKPOINT if chinese_count > len(inputs) / 2 else _ENGLISH_CHECKPOINT
