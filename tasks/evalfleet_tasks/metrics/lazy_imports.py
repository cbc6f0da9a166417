"""Imports of slow libraries, without the dependencies that evalfleet does not use.

`lazy import` defers a library's cost but does not reduce it. Importing `scipy.special` normally
takes three times as long, and `rouge_score` takes over a second because it imports NLTK.
"""

import sys
from functools import cache
from importlib import import_module
from typing import Any


@cache
def import_scipy_special() -> Any:
    """Return `scipy.special`, without importing `numpy.testing`."""
    return _import_with_lazy_dependencies("scipy.special", ("scipy.special", "scipy._lib"))


@cache
def import_rouge_scorer() -> Any:
    return _import_with_lazy_dependencies("rouge_score.rouge_scorer", ("rouge_score",))


def _import_with_lazy_dependencies(module_name: str, importer_prefixes: tuple[str, ...]) -> Any:
    """Treat the import statements of modules matching `importer_prefixes` as `lazy import`."""
    previous_mode, previous_filter = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
    sys.set_lazy_imports_filter(lambda importer, *_: (importer or "").startswith(importer_prefixes))
    sys.set_lazy_imports("all")
    try:
        return import_module(module_name)
    finally:
        sys.set_lazy_imports(previous_mode)
        sys.set_lazy_imports_filter(previous_filter)
