"""The exception hierarchy, arranged by how a caller handles each error."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_LISTED_CHOICES = 12


class EvalfleetError(Exception):
    """An expected error. The CLI prints its message without a traceback."""


class InputError(EvalfleetError):
    """An invalid experiment, data file or setting. The CLI exits with status 2."""


class ExperimentError(InputError):
    """An invalid value under one key path of the experiment, such as `("prompts", "p1")`."""

    def __init__(self, config_path: tuple[str | int, ...], message: str) -> None:
        dotted_path = ".".join(map(str, config_path))
        super().__init__(f"{dotted_path}: {message}" if config_path else message)
        self.config_path = config_path


class StoreError(EvalfleetError):
    """Responses or results cannot be written, so no further request may be sent."""


class StoreUnavailableError(StoreError):
    """The store is temporarily unreachable or full. The operation can be retried."""


def format_suggestion(unknown_name: str, choices: Iterable[str]) -> str:
    """Return the end of an error message about `unknown_name`: the closest choice, or a list."""
    names = list(choices)
    close_matches = get_close_matches(unknown_name[:100], names[:1000], n=1)
    if close_matches:
        return f"did you mean {close_matches[0]!r}?"
    listed_names = ", ".join(repr(name[:60]) for name in names[:_MAX_LISTED_CHOICES])
    ellipsis = ", …" if len(names) > _MAX_LISTED_CHOICES else ""
    return f"expected one of {listed_names}{ellipsis}"


def unwrap_exception_group(error: Exception) -> Exception:
    """Return the first EvalfleetError in nested exception groups, or else `error` itself."""
    current: Exception | None = error
    while isinstance(current, ExceptionGroup):
        subgroup = current.subgroup(EvalfleetError)
        current = subgroup.exceptions[0] if subgroup else None
    return current or error
