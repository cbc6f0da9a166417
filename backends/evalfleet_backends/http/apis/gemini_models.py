"""The parameters that Gemini ignores. Matched by model name, since gateways also serve it."""

import re

_SAMPLING_PARAMS = ("temperature", "top_p", "top_k")
_FIXED_SAMPLING_VERSION = (3, 5)


def explain_ignored_param(model: str, name: str) -> str | None:
    """Return the reason if `model` is a Gemini model that ignores the parameter `name`."""
    if name in _SAMPLING_PARAMS and _has_fixed_sampling(model):
        return "Gemini 3.5 and later use fixed sampling settings"
    return None


def _has_fixed_sampling(model: str) -> bool:
    base_name = model.lower().rpartition("/")[2]
    if re.match(r"gemini-flash(-lite)?-latest", base_name):
        return True
    match = re.match(r"gemini-(\d{1,2})(?:\.(\d{1,2}))?(?![\w.])", base_name)
    if not match:
        return False
    return (int(match[1]), int(match[2] or 0)) >= _FIXED_SAMPLING_VERSION
