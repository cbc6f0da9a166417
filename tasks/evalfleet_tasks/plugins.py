"""Functions that the user supplies through `--plugin`. `plugin_metrics` has the metrics."""

import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evalfleet_schemas.errors import InputError, format_suggestion
from evalfleet_tasks.parsers.json_values import as_json

type Plugins = Mapping[str, Callable[..., Any]]

_EXCERPT = reprlib.Repr(maxstring=100)


class UnknownPluginError(Exception):
    """The task names a function that no plugin defines."""


def get_plugin(plugins: Plugins, name: str, built_in: Sequence[str] = ()) -> Callable[..., Any]:
    """`built_in` has further valid names, to suggest if `name` is unknown."""
    if name not in plugins:
        valid_names = [*plugins, *built_in]
        hint = f"{format_suggestion(name, valid_names)} " if valid_names else ""
        raise UnknownPluginError(
            f"{name!r} is unknown; {hint}(your own function needs --plugin FILE.py)"
        )
    return plugins[name]


class PluginFunction:
    """A user's function, whose exceptions become InputError."""

    def __init__(self, name: str, function: Callable[..., Any], hint: str = "") -> None:
        """`hint` describes the arguments, in the message of an exception."""
        self.name = name
        self._function = function
        self._hint = hint

    def validate_signature(
        self, positional_count: int, keywords: Sequence[str], usage: str
    ) -> None:
        if not accepts_arguments(self._function, positional_count, keywords):
            raise InputError(f"the plugin {self.name} must take {usage}")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return self._function(*arguments, **keywords)
        except Exception as error:
            excerpt = _EXCERPT.repr((*arguments, *keywords.values()))
            raise InputError(
                f"the plugin {self.name} raised {error!r:.200} on {excerpt:.200}. "
                f"{self._hint}Any answers are stored: fix it and run again."
            ) from error


class PluginParser:
    """Reduces a reply to the text that the task's own parser then reads."""

    def __init__(self, plugins: Plugins, name: str) -> None:
        self._function = PluginFunction(name, get_plugin(plugins, name))
        self._function.validate_signature(1, (), "(reply)")

    def parse_reply(self, reply: str) -> str | None:
        value = self._function(reply)
        if value is None:
            return None
        return as_json(value) if isinstance(value, dict | list) else str(value)


def list_parameters(function: Callable[..., Any]) -> list[str]:
    """Return no names for a callable without a signature, such as some built-in functions."""
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        return []


def accepts_arguments(
    function: Callable[..., Any], positional_count: int, keywords: Sequence[str] = ()
) -> bool:
    try:
        inspect.signature(function).bind(*range(positional_count), **dict.fromkeys(keywords))
    except TypeError, ValueError:
        return False
    return True
