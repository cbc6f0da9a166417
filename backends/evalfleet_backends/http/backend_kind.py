"""Resolves and validates models that are served by an HTTP API."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evalfleet_backends.http.apis.base import ProviderApi
from evalfleet_backends.http.apis.openai_completions import build_likelihood_params
from evalfleet_backends.http.apis.requests import build_response_format
from evalfleet_backends.http.backend import HttpBackend, build_capabilities
from evalfleet_backends.http.credentials import ProviderSettings
from evalfleet_backends.http.endpoint import Provider
from evalfleet_backends.http.providers import PROVIDERS, create_provider_api, get_provider
from evalfleet_backends.protocols import BackendKind, BindingContext, Capabilities
from evalfleet_schemas.errors import InputError
from evalfleet_schemas.price import Price
from evalfleet_schemas.requests import ModelBinding, Target

# With either parameter, the user controls prompt caching.
_PROMPT_CACHE_PARAMS = frozenset({"cache_control", "prompt_cache_options"})


class HttpBackendKind(BackendKind):
    def resolve_target(
        self, provider_name: str, model: str, settings: ProviderSettings, directory: Path
    ) -> Target:
        endpoint_id = settings.get_endpoint_id(provider_name)
        return Target(provider=provider_name, endpoint=endpoint_id, model=model)

    def complete_binding(self, binding: ModelBinding, context: BindingContext) -> ModelBinding:
        """Add the structured-output format, the price and the prompt-cache setting."""
        target, params = binding.target, binding.params
        api = _create_api(target)
        if binding.kind == "likelihood":
            _validate_prompt_logprobs_support(api.provider, target)
            params = build_likelihood_params(params)
        elif binding.kind != "chat":
            raise InputError("`rank` and `extract` run a Hugging Face model, named local/ID")
        if context.json_schema:
            params = {"response_format": build_response_format(context.json_schema)} | params
        if binding.price:
            price: Price | None = api.complete_price(binding.price)
        else:
            price = _look_up_listed_price(api.provider, target, context)

        def are_cache_writes_billed() -> bool:
            if price and price.cache_write is None:  # the experiment's own price may omit it
                listed_price = _look_up_listed_price(api.provider, target, context)
                return bool(listed_price and listed_price.cache_write)
            return bool(price and price.cache_write)

        use_cache_breakpoints = (
            context.allows_prompt_cache
            and _PROMPT_CACHE_PARAMS.isdisjoint(params)
            and api.needs_cache_breakpoints(are_cache_writes_billed)
        )
        changes = {"params": params, "price": price, "use_cache_breakpoints": use_cache_breakpoints}
        completed = ModelBinding.model_validate(dict(binding) | changes)
        api.build_shared_fields(completed, api.provider.max_tokens_field)  # validates the params
        return completed

    def validate_target(self, target: Target, settings: ProviderSettings) -> None:
        endpoint_id = settings.get_endpoint(target.provider).id
        if endpoint_id != target.endpoint:
            raise InputError(
                f"its {target.provider} endpoint is {endpoint_id}, not {target.endpoint}"
            )

    def create_backend(self, target: Target, settings: ProviderSettings) -> HttpBackend:
        return HttpBackend(settings.get_endpoint(target.provider), target.model)

    def get_capabilities(self, target: Target) -> Capabilities:
        return build_capabilities(get_provider(target.provider))

    def explain_ignored_param(
        self, target: Target, params: Mapping[str, Any], name: str
    ) -> str | None:
        return _create_api(target).explain_ignored_param(target.model, params, name)


def _create_api(target: Target) -> ProviderApi:
    return create_provider_api(get_provider(target.provider))


def _validate_prompt_logprobs_support(provider: Provider, target: Target) -> None:
    if not provider.supports_prompt_logprobs:
        patterns = [f"{name}/…" for name, row in PROVIDERS.items() if row.supports_prompt_logprobs]
        raise InputError(
            f"{target.provider} does not give a prompt's log-probabilities, which `method: "
            f"likelihood` needs; use local/…, {', '.join(patterns)}, or a provider name of your "
            "own for a server whose /completions supports `echo` with `logprobs`"
        )


def _look_up_listed_price(
    provider: Provider, target: Target, context: BindingContext
) -> Price | None:
    """Return None if the model is not in the price list, or its server is self-hosted."""
    if not provider.is_hosted:
        return None
    return context.look_up_listed_price(target, provider.price_list_id or target.provider)
