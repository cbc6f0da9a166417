"""ProviderApi, the extension point for provider protocols."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

from evalfleet_backends.errors import BackendError, RateLimitHeaders
from evalfleet_backends.http.apis import gemini_models
from evalfleet_backends.http.apis.responses import ParsedResponse
from evalfleet_backends.http.endpoint import Endpoint, Provider
from evalfleet_backends.http.rate_limit_headers import parse_rate_limit_headers
from evalfleet_schemas.messages import Message
from evalfleet_schemas.price import Price
from evalfleet_schemas.requests import ModelBinding
lazy from evalfleet_backends.http.batch_api import BatchApi


class ProviderApi(ABC):
    """Converts requests and responses to and from one protocol, without doing any I/O.

    A subclass implements the abstract methods. The others default to the behaviour of
    OpenAI-compatible servers.
    """

    def __init__(self, provider: Provider) -> None:
        self.provider = provider

    # URL and headers

    @abstractmethod
    def build_path(self, endpoint: Endpoint, model: str) -> str:
        """Return the URL path of the chat API."""

    def build_auth_headers(self, endpoint: Endpoint) -> dict[str, str]:
        """Return the authentication and version headers."""
        return {"authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}

    def build_url(self, endpoint: Endpoint, model: str) -> str:
        return endpoint.build_url(self.build_path(endpoint, model))

    def build_headers(self, endpoint: Endpoint) -> dict[str, str]:
        """Return all headers of a chat request."""
        headers = {"content-type": "application/json", "user-agent": "evalfleet"}
        if endpoint.basic_auth:
            headers["authorization"] = f"Basic {endpoint.basic_auth}"
        return headers | self.build_auth_headers(endpoint)

    # Requests

    @abstractmethod
    def convert_params(self, params: dict[str, Any]) -> dict[str, Any]:
        """Return the body fields for OpenAI-style `params`, whose top level may be modified."""

    def build_shared_fields(self, binding: ModelBinding, max_tokens_field: str) -> dict[str, Any]:
        """Return the body fields that all requests of `binding` share.

        The output limit is renamed to `max_tokens_field`, unless that is empty. Raises InputError
        if the protocol cannot express the params.
        """
        params: dict[str, Any] = dict(binding.params)
        if max_tokens_field and binding.max_output_tokens:
            params.pop("max_tokens", None)
            params.pop("max_completion_tokens", None)
            params[max_tokens_field] = binding.max_output_tokens
        return self.convert_params(params) | {"model": binding.target.model}

    @abstractmethod
    def build_request(
        self,
        binding: ModelBinding,
        shared_fields: dict[str, Any],
        messages: Sequence[Message],
        prefix_length: int,
    ) -> dict[str, Any]:
        """Return a request body, without modifying `shared_fields`.

        Unless `prefix_length` is 0, a cache breakpoint follows that many characters of `messages`.
        """

    def explain_ignored_param(self, model: str, params: Mapping[str, Any], name: str) -> str | None:
        """Return why a request with `params` ignores the parameter `name`, or else None."""
        return gemini_models.explain_ignored_param(model, name)

    # Responses

    @abstractmethod
    def parse_response(self, body: Mapping[str, Any]) -> ParsedResponse:
        """Parse a chat response, and raise one of MALFORMED_DATA_ERRORS for any other `body`."""

    def parse_rate_limits(self, headers: Mapping[str, str]) -> RateLimitHeaders | None:
        return parse_rate_limit_headers(headers, self.provider.has_daily_request_limit)

    def refine_error(self, error: BackendError, content: bytes) -> BackendError:
        """Return the error to raise for a response body `content` that was parsed as `error`."""
        return error

    # Prompt caching and prices

    def needs_cache_breakpoints(self, are_cache_writes_billed: Callable[[], bool]) -> bool:
        """Return whether to mark shared prefixes. The callback may load the price list."""
        return False

    def complete_price(self, price: Price) -> Price:
        """Return an experiment's own `price` with defaults for the rates that it omits."""
        return price

    # Batches

    def create_batch_api(self, endpoint: Endpoint) -> BatchApi:
        """Create the batch client of a provider that has `supports_batch_api`."""
        raise NotImplementedError(f"{type(self).__name__} has no batch API")

    # Self-hosted servers

    def build_version_path(self, endpoint: Endpoint) -> str | None:
        """Return the URL path whose body `check_version` needs, or None to skip the check."""
        return None

    def check_version(self, content: bytes) -> None:
        """Raise BackendError if `content` names an unsupported server version."""
        return

    def build_model_list_path(self, endpoint: Endpoint) -> str:
        return f"{endpoint.url.path}/models"

    def describe_served_model(self, listing: Any, model: str) -> str | None:
        """Describe the entry of a model list that would serve `model`, or return None.

        Raises one of MALFORMED_DATA_ERRORS if `listing` is no model list.
        """
        entries = listing.get("data") or listing["models"]
        names = model, f"{model}:latest"
        matches = [entry for entry in entries if entry.get("id", entry.get("name")) in names]
        if not matches:
            # vLLM and Ollama reject an unlisted name, so their only model would not serve it.
            if len(entries) > 1 or entries[0].get("owned_by") == "vllm" or "digest" in entries[0]:
                return None
            matches = entries
        entry = matches[0]
        if digest := entry.get("digest"):
            return f"{entry['name']} (digest {digest[:12]})"
        name = PureWindowsPath(entry.get("root") or entry["id"]).name  # splits at / and at \
        size_bytes = (entry.get("meta") or {}).get("size")
        return f"{name} ({size_bytes} bytes)" if size_bytes else name
