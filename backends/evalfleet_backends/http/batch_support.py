"""Checks which models can be requested through a provider's batch API."""

from collections.abc import Mapping

from evalfleet_backends.http.providers import PROVIDERS
from evalfleet_backends.registry import get_capabilities
from evalfleet_schemas.errors import InputError
from evalfleet_schemas.requests import ModelBinding


def supports_batch_api(binding: ModelBinding) -> bool:
    return get_capabilities(binding.target).supports_batch_api


def validate_batch_support(bindings: Mapping[str, ModelBinding]) -> None:
    """Raise InputError if a billed model has no batch API, since it would cost the full price."""
    for name, binding in bindings.items():
        if binding.is_billed and not supports_batch_api(binding):
            patterns = [f"{key}/…" for key, row in PROVIDERS.items() if row.supports_batch_api]
            raise InputError(
                f"--batch is for {' and '.join(patterns)} models, and {name} is "
                f"{binding.target.id}; run that model separately, with --only"
            )
