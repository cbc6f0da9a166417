"""The backend extension point. A new backend defines both classes, and joins BACKEND_KINDS."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from evalfleet_backends.errors import RateLimitHeaders
from evalfleet_schemas.price import Price
from evalfleet_schemas.requests import ModelBinding, Request, Response, Target
lazy from evalfleet_backends.http.credentials import ProviderSettings

# What a provider counts against its token limit for one request.
type TokenCountRule = Literal[
    "sum",  # input tokens plus `max_tokens`; an upper bound on every other rule
    "larger",  # the larger of the input tokens and `max_tokens`
    "used",  # input tokens plus actual output tokens
    "input",  # input tokens only
]


class Capabilities(NamedTuple):
    """The properties of a backend that the scheduler and the worker depend on."""

    # The fixed number of requests in flight for an in-process model; None if it is adaptive.
    local_concurrency: int | None = None
    token_count_rule: TokenCountRule = "sum"
    exempts_cached_tokens: bool = False  # cached input does not count against the token limit
    supports_batch_api: bool = False
    ignores_model_name: bool = False  # the loaded model serves requests for any name


class BackendResult(NamedTuple):
    response: Response
    rate_limit_headers: RateLimitHeaders | None = None


class Backend(ABC):
    """Sends the requests of one target. Only `send_request` has no default."""

    capabilities = Capabilities()

    @abstractmethod
    async def send_request(self, binding: ModelBinding, request: Request) -> BackendResult:
        """Make one attempt, and raise BackendError if it fails."""

    def open(self) -> None:
        """Do slow setup that must not count as the first requests' latency. Idempotent."""
        return

    async def get_served_model(self) -> str:
        """Return a description of the model that the server has loaded, or "" if unknown."""
        return ""

    async def close(self) -> None:
        """Release connections, tasks and subprocesses."""
        return


class BindingContext(NamedTuple):
    """What a backend kind may read from the experiment to complete a binding."""

    directory: Path  # the base of relative paths
    json_schema: dict[str, Any] | None  # that replies must conform to
    allows_prompt_cache: bool
    sample_training_inputs: Callable[[], list[str]]
    # Takes a target, and its provider's id in the price list.
    look_up_listed_price: Callable[[Target, str], Price | None]


class BackendKind(ABC):
    """Resolves, validates and creates the backends of one kind. Failures raise InputError."""

    @abstractmethod
    def resolve_target(
        self, provider_name: str, model: str, settings: ProviderSettings, directory: Path
    ) -> Target:
        """Return the target of the model id `provider_name/model`, without needing an API key."""

    @abstractmethod
    def complete_binding(self, binding: ModelBinding, context: BindingContext) -> ModelBinding:
        """Validate a binding that has the experiment's own values, and apply the defaults."""

    @abstractmethod
    def validate_target(self, target: Target, settings: ProviderSettings) -> None:
        """Raise InputError unless this machine is configured to serve `target`."""

    @abstractmethod
    def create_backend(self, target: Target, settings: ProviderSettings) -> Backend:
        """Create the backend of a validated `target`."""

    @abstractmethod
    def get_capabilities(self, target: Target) -> Capabilities:
        """Return the capabilities of the backend that `create_backend` would create."""

    def explain_ignored_param(
        self, target: Target, params: Mapping[str, Any], name: str
    ) -> str | None:
        """Return why a request with `params` ignores the parameter `name`, or else None."""
        return None
