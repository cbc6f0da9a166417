"""Single requests through the HTTP backend, without a worker."""

from evalfleet_backends.http.backend import HttpBackend
from evalfleet_backends.http.credentials import ProviderSettings
from evalfleet_schemas.requests import ModelBinding, Request, Target

TURNS = [("system", "Be brief."), ("user", "a"), ("assistant", "b"), ("user", "Input: news 1")]


def create_backend(url, provider_name, params, environment=None):
    """Return a backend, and a binding with `params` that it serves."""
    prefix = provider_name.upper()
    variables = {f"{prefix}_BASE_URL": url, f"{prefix}_API_KEY": "the-key"} | (environment or {})
    binding = ModelBinding(
        target=Target(provider=provider_name, endpoint=url, model="m"), params=params
    )
    return HttpBackend(ProviderSettings(variables).get_endpoint(provider_name), "m"), binding


async def send_request(url, provider_name="x", messages=TURNS, environment=None, **params):
    backend, binding = create_backend(url, provider_name, params, environment)
    try:
        return (await backend.send_request(binding, Request("0" * 32, messages))).response
    finally:
        await backend.close()
