"""Provider, the type of a row of PROVIDERS, and Endpoint, a provider with its URL and key."""

import base64
from dataclasses import dataclass, field
from urllib.parse import SplitResult, parse_qsl, unquote

from evalfleet_backends.protocols import TokenCountRule

_MIN_REDACTED_LENGTH = 4


@dataclass(frozen=True)
class Provider:
    """The differences between providers that need no code."""

    base_url: str = ""
    is_hosted: bool = True  # a commercial service: it needs a key, and may have listed prices
    api_name: str = "openai"  # a key of PROVIDER_APIS
    max_tokens_field: str = ""  # the only field in which it accepts an output limit; "" for either
    token_count_rule: TokenCountRule = "sum"
    exempts_cached_tokens: bool = False  # cached input does not count against the token limit
    has_daily_request_limit: bool = False  # its request-limit header is per day, not per minute
    supports_json_schema: bool = True  # otherwise the schema goes into the system message
    supports_batch_api: bool = False
    supports_cache_breakpoints: bool = False  # accepts OpenAI's `prompt_cache_breakpoint`
    supports_prompt_logprobs: bool = False  # /completions takes `echo` with `logprobs`
    is_router: bool = False  # takes OpenRouter's `provider` preferences, and reports `usage.cost`
    ignores_model_name: bool = False  # the loaded model serves requests for any name
    max_queue_seconds: float = 0  # how long it may queue a request before processing it
    price_list_id: str = ""  # its id in genai-prices, if that differs from its name


@dataclass(frozen=True)
class Endpoint:
    provider: Provider
    id: str  # part of cache keys and queue names
    url: SplitResult = field(repr=False)
    api_key: str = field(repr=False)
    api_key_hint: str  # appended to authentication errors
    workspace_id: str = ""  # for a key that belongs to several workspaces

    @property
    def basic_auth(self) -> str:
        """The URL's `user:password` in Base64, or "" if it has no user name."""
        login = f"{unquote(self.url.username or '')}:{unquote(self.url.password or '')}"
        return base64.b64encode(login.encode()).decode() if self.url.username else ""

    def build_url(self, path: str) -> str:
        """Return the endpoint's URL with another `path`, and without `user:password`."""
        return self.url._replace(netloc=self.url.netloc.rpartition("@")[2], path=path).geturl()

    def redact_secrets(self, text: str) -> str:
        """Replace the API key and the URL's password and query values in `text` with `***`."""
        query_values = [value for name, value in parse_qsl(self.url.query) if name != "api-version"]
        password = unquote(self.url.password or "")
        for secret in (self.api_key, self.basic_auth, password, *query_values):
            if len(secret) >= _MIN_REDACTED_LENGTH:
                text = text.replace(secret, "***")
        return text
