"""Queries which models the self-hosted servers have loaded at the start of a run."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from evalfleet_backends.http.credentials import ProviderSettings
from evalfleet_backends.registry import create_backend, get_capabilities
from evalfleet_schemas.errors import InputError
from evalfleet_schemas.requests import ModelBinding, Target


async def fetch_served_models(
    bindings: Mapping[str, ModelBinding], settings: ProviderSettings
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the loaded models by queue name, and by binding name the reasons not to send requests.

    Several names may refer to models that one server loads in turn. Its current model then says
    nothing about their stored responses, and only one of them can be requested.
    """
    targets = {binding.target.queue_name: binding.target for binding in bindings.values()}.values()
    descriptions = await asyncio.gather(
        *(_fetch_served_model(target, settings) for target in targets)
    )
    loaded_models = [
        (target, description)
        for target, description in zip(targets, descriptions, strict=True)
        if description
    ]
    name_counts = Counter((target.endpoint, description) for target, description in loaded_models)
    served_models: dict[str, str] = {}
    conflicts: dict[str, str] = {}
    for target, description in loaded_models:
        if name_counts[target.endpoint, description] == 1:
            served_models[target.queue_name] = description
        elif get_capabilities(target).ignores_model_name:
            message = (
                f"the server has loaded only {description!r}, and would answer several of this "
                "run's models with it; load one model at a time, and run it with --only model=NAME"
            )
            for name, binding in bindings.items():
                if binding.target == target:
                    conflicts[name] = message
    return served_models, conflicts


async def _fetch_served_model(target: Target, settings: ProviderSettings) -> str:
    with suppress(InputError):  # a fleet's scheduler may know only the endpoint id
        backend = create_backend(target, settings)
        try:
            return await backend.get_served_model()
        finally:
            await backend.close()
    return ""
