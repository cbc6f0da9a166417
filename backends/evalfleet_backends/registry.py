"""The backend kinds by provider name, and the functions that dispatch to them."""

from pathlib import Path

from evalfleet_backends.baselines.backend import BaselineBackendKind
from evalfleet_backends.http.backend_kind import HttpBackendKind
from evalfleet_backends.http.credentials import ProviderSettings
from evalfleet_backends.huggingface.backend import HuggingFaceBackendKind
from evalfleet_backends.protocols import Backend, BackendKind, Capabilities
from evalfleet_schemas.requests import Target

BASELINE_PROVIDER = "baseline"
BACKEND_KINDS: dict[str, BackendKind] = {
    "local": HuggingFaceBackendKind(),
    BASELINE_PROVIDER: BaselineBackendKind(),
}
_DEFAULT_BACKEND_KIND = HttpBackendKind()  # every other provider name is an HTTP API


def get_backend_kind(provider_name: str) -> BackendKind:
    return BACKEND_KINDS.get(provider_name, _DEFAULT_BACKEND_KIND)


def split_model_id(model_id: str) -> tuple[str, str]:
    """Split `provider/model`, and convert the provider name to lower case."""
    provider_name, _, model = model_id.partition("/")
    return provider_name.lower(), model


def resolve_target(model_id: str, settings: ProviderSettings, directory: Path) -> Target:
    """Return the target of `provider/model`. A model's path is relative to `directory`."""
    provider_name, model = split_model_id(model_id)
    return get_backend_kind(provider_name).resolve_target(provider_name, model, settings, directory)


def get_capabilities(target: Target) -> Capabilities:
    return get_backend_kind(target.provider).get_capabilities(target)


def validate_target(target: Target, settings: ProviderSettings) -> None:
    """Raise InputError unless this machine is configured to serve `target`."""
    get_backend_kind(target.provider).validate_target(target, settings)


def create_backend(target: Target, settings: ProviderSettings) -> Backend:
    """Validate `target` and create its backend. Raises MissingApiKeyError or another InputError."""
    validate_target(target, settings)
    return get_backend_kind(target.provider).create_backend(target, settings)
