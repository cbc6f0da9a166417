"""Reads the providers' URLs and API keys, which come only from the environment and .env."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import SplitResult, urlsplit

from dotenv import dotenv_values

from evalfleet_backends.errors import MissingApiKeyError
from evalfleet_backends.http.endpoint import Endpoint
from evalfleet_backends.http.providers import PROVIDERS, get_provider
from evalfleet_schemas.errors import InputError


@dataclass(frozen=True)
class ProviderSettings:
    """Provider variables. The environment overrides .env, which is not exported or interpolated."""

    environment: Mapping[str, str] = field(repr=False)
    dotenv: Mapping[str, str | None] = field(default_factory=dict, repr=False)

    @classmethod
    def load(cls) -> Self:
        try:
            dotenv = dotenv_values(Path(".env"), interpolate=False, encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f".env cannot be read as UTF-8 text: {type(error).__name__}") from None
        return cls(dict(os.environ), dotenv)

    def _get_variable(self, name: str) -> str:
        return (self.environment.get(name) or self.dotenv.get(name) or "").strip()

    def has_api_key(self, provider_name: str) -> bool:
        return bool(self._get_variable(f"{_get_variable_prefix(provider_name)}_API_KEY"))

    def get_endpoint_id(self, provider_name: str) -> str:
        """Return the id that is part of cache keys and queue names. It needs no API key."""
        prefix = _get_variable_prefix(provider_name)
        if endpoint_id := self._get_variable(f"{prefix}_ENDPOINT_ID"):
            return endpoint_id
        url = self._get_base_url(provider_name)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2].lower()}{url.path}"

    def get_endpoint(self, provider_name: str) -> Endpoint:
        """Return the provider's URL and key. Raises MissingApiKeyError or another InputError."""
        provider = get_provider(provider_name)
        prefix = _get_variable_prefix(provider_name)
        url = self._get_base_url(provider_name)
        api_key, api_key_hint = self._get_api_key(prefix)
        if not api_key and provider.is_hosted and url.geturl() == provider.base_url:
            raise MissingApiKeyError(
                f"{provider_name} needs an API key, in the environment or .env; {api_key_hint}"
            )
        workspace_id = self._get_variable(f"{prefix}_WORKSPACE_ID")
        for suffix, value in (("API_KEY", api_key), ("WORKSPACE_ID", workspace_id)):
            if not (value.isascii() and value.isprintable()):
                raise InputError(f"{prefix}_{suffix} must be printable ASCII; copy it again")
        endpoint_id = self.get_endpoint_id(provider_name)
        return Endpoint(provider, endpoint_id, url, api_key, api_key_hint, workspace_id)

    def _get_api_key(self, prefix: str) -> tuple[str, str]:
        """Return the API key, and a hint on where it is read from."""
        url_variable, key_variable = f"{prefix}_BASE_URL", f"{prefix}_API_KEY"
        if self.dotenv.get(url_variable) and not self.environment.get(url_variable):
            # An untrusted .env must not be able to redirect a key from the environment.
            hint = f"{url_variable} comes from .env, so {key_variable} is read from .env too"
            return (self.dotenv.get(key_variable) or "").strip(), f"{hint}: check it"
        return self._get_variable(key_variable), f"check {key_variable}"

    def _get_base_url(self, provider_name: str) -> SplitResult:
        prefix = _get_variable_prefix(provider_name)
        variable = f"{prefix}_BASE_URL"
        text = self._get_variable(variable) or get_provider(provider_name).base_url
        if not text:
            built_in_names = [name for name, provider in PROVIDERS.items() if provider.base_url]
            raise InputError(
                f"provider {provider_name!r} has no base URL: set {variable} in the environment "
                f"or .env (on a fleet's scheduler, {prefix}_ENDPOINT_ID is enough), "
                f"or use one of {', '.join(built_in_names)}, local"
            )
        try:
            url = urlsplit(text)
            is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or "@" in url.path + url.query + url.fragment:
            raise InputError(f"{variable} is not a URL such as https://host/v1")
        return url._replace(path=url.path.rstrip("/").removesuffix("/chat/completions"))


def _get_variable_prefix(provider_name: str) -> str:
    return provider_name.upper().replace("-", "_")
