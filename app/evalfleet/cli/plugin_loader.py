"""Loads user-defined parsers and metrics from the Python files given with `--plugin`."""

import runpy
from collections.abc import Callable, Sequence
from typing import Any

from evalfleet_schemas.errors import InputError


def load_plugins(paths: Sequence[str]) -> dict[str, Callable[..., Any]]:
    """Execute each file, and return its public callables by name. Later files take precedence."""
    functions: dict[str, Callable[..., Any]] = {}
    for path in paths:
        try:
            namespace = runpy.run_path(path, run_name="evalfleet_plugin")
        except (Exception, SystemExit) as error:
            raise InputError(f"--plugin {path}: {type(error).__name__}: {error}") from None
        for name, value in namespace.items():
            if callable(value) and not name.startswith("_"):
                functions[name] = value
    return functions
