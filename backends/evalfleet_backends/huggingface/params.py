"""Validates the `params` of a local model."""

from collections.abc import Mapping
from typing import Any

from evalfleet_schemas.errors import InputError, format_suggestion
from evalfleet_schemas.requests import RequestKind

_SAMPLING_PARAMS = ("temperature", "top_p", "top_k", "stop", "logprobs", "top_logprobs")
_PARAMS_BY_KIND: dict[RequestKind, tuple[str, ...]] = {
    "chat": ("max_tokens", "max_completion_tokens", "reasoning_effort", *_SAMPLING_PARAMS),
    "extract": ("max_tokens", "window", "overlap"),
    "bertscore": ("layer",),
}
_DTYPES = ("float32", "bfloat16", "float16")
_INTEGER_MINIMUMS = {"window": 32, "overlap": 0, "top_k": 0, "top_logprobs": 0}


def validate_local_params(kind: RequestKind, params: Mapping[str, Any]) -> None:
    """Raise InputError for a parameter that is unknown for `kind`, or has an invalid value."""
    valid_names = (*_PARAMS_BY_KIND.get(kind, ()), "dtype")
    for name, value in params.items():
        if name not in valid_names:
            raise InputError(
                f"a local model has no parameter {name!r}; {format_suggestion(name, valid_names)}"
            )
        is_unset = value is None and name in _SAMPLING_PARAMS
        if not is_unset:
            _validate_value(name, value)


def _validate_value(name: str, value: Any) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    minimum = _INTEGER_MINIMUMS.get(name)
    if minimum is not None and not (type(value) is int and value >= minimum):
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    if name == "temperature" and not (is_number and value >= 0):
        raise InputError(f"temperature must be a number of at least 0, not {value!r}")
    if name == "top_p" and not (is_number and 0 <= value <= 1):
        raise InputError(f"top_p must be a number from 0 to 1, not {value!r}")
    if name == "dtype" and value not in _DTYPES:
        raise InputError(f"unknown dtype {value!r}; {format_suggestion(str(value), _DTYPES)}")
    if name == "reasoning_effort" and value != "none":
        raise InputError(f"reasoning_effort must be 'none' for a local model, not {value!r}")
