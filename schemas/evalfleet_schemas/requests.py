"""Requests, the models that they are sent to, and their responses."""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from evalfleet_schemas.config.model import Limits
from evalfleet_schemas.messages import Message
from evalfleet_schemas.price import Price

# The version of stored responses, exports and output directories. A new one needs a migration.
STORAGE_FORMAT = 1
# The version of chunks, heartbeats and rate-limit states, which a scheduler and its workers share.
PROTOCOL_VERSION = 3

RequestKind = Literal[
    "chat",
    "fit",  # trains a baseline on a TrainingPayload
    "likelihood",  # the log-probability of the second message as a continuation of the first
    # For the other kinds, the messages are a query and texts, and the response's text is JSON:
    "embed",  # each text's cosine to the query
    "extract",  # [start, end, probability] of the spans of one text that may answer the query
    "bertscore",  # the query's F1 against each text
]


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Target(FrozenModel):
    """A model at an endpoint. Each target has one queue."""

    provider: str
    endpoint: str
    model: str
    revision: str = ""  # a local model's commit, or "sha256:…" of its directory

    @property
    def id(self) -> str:
        return f"{self.provider}/{self.model}"

    @property
    def is_remote(self) -> bool:
        """False for a model that runs inside a worker."""
        return not self.revision

    @property
    def identity(self) -> list[str]:
        """The target's part of a cache key. A model directory is identified by its hash alone."""
        name = "" if self.revision.startswith("sha256:") else self.model
        return [self.endpoint, name, self.revision]

    @cached_property
    def slug(self) -> str:
        """A short identifier that is safe in a Redis key."""
        readable_name = re.sub(r"[^A-Za-z0-9]+", "-", self.model)[-40:].strip("-")
        digest = hashlib.sha256(json.dumps(self.identity).encode()).hexdigest()
        return f"{readable_name}-{digest[:12]}"

    @cached_property
    def queue_name(self) -> str:
        return f"evalfleet{PROTOCOL_VERSION}-{self.slug}"


class ModelBinding(FrozenModel):
    """A target with the parameters, limits and price that apply to its requests."""

    kind: RequestKind = "chat"
    target: Target
    params: dict[str, JsonValue] = {}
    limits: Limits = Limits()
    timeout: float | None = None
    price: Price | None = None
    use_cache_breakpoints: bool = False  # the provider caches only prefixes that are marked
    mixed_models: bool = False  # responses may come from different models

    @property
    def is_billed(self) -> bool:
        """False for a model that runs inside a worker."""
        return self.target.is_remote

    @property
    def has_token_estimates(self) -> bool:
        """Whether a plan estimates its tokens; false for a local model that generates no text."""
        return self.kind == "chat" or self.is_billed

    @property
    def service_tier(self) -> str:
        """The requested tier, as a key of `Price.service_tiers`; "" for the standard one."""
        if speed := self.params.get("speed"):
            return f"speed={speed}"
        return str(self.params.get("service_tier") or "")

    @cached_property
    def max_output_tokens(self) -> int | None:
        """The `max_tokens` or `max_completion_tokens` parameter, if it is set."""
        limit = self.params.get("max_completion_tokens", self.params.get("max_tokens"))
        return limit if isinstance(limit, int) else None

    @property
    def canonical_params(self) -> JsonValue:
        """The params with whole floats as integers, so that 1.0 and 1 give the same key."""
        return _canonicalize_json(self.params)

    @cached_property
    def id(self) -> str:
        """Open batches are stored under this id, so it must not depend on PROTOCOL_VERSION."""
        params = json.dumps(self.canonical_params, sort_keys=True)
        digest = hashlib.sha256(params.encode()).hexdigest()
        return f"evalfleet2-{self.target.slug}-{self.kind}-{digest[:12]}"

    @property
    def rate_limit_key(self) -> str:
        """Bindings with the same key share one rate limit."""
        return f"{self.limits.group or self.target.model} at {self.target.endpoint}"

    def get_sampling_seed(self, seed: int) -> int | None:
        """Return `seed` if responses are sampled, or None if the seed cannot affect them."""
        is_sampled = self.kind in ("chat", "fit") and self.params.get("temperature") != 0
        return seed if is_sampled else None


class Request(NamedTuple):
    key: str
    messages: Sequence[Message]
    # The number of leading characters that other requests of the same cell share, for caching.
    shared_prefix_length: int = 0
    training_payload: str = ""  # a TrainingPayload as JSON, which a `fit` request has for messages


class TrainingPayload(FrozenModel):
    """The input of a `fit` request, whose response has class probabilities for each test text.

    The field names and their order are hashed into cache keys.
    """

    texts: list[str]
    labels: list[int]  # the task's labels are numbered in sorted order
    classes: int
    tests: list[str]
    seed: int


class ModelIdentity(NamedTuple):
    """What is known about the model behind a name. An empty field is unknown."""

    reported: str = ""  # as responses name it
    served: str = ""  # as a self-hosted server's model list describes it

    def merge(self, other: ModelIdentity) -> ModelIdentity:
        """Return this identity, with its unknown fields taken from `other`."""
        return ModelIdentity(self.reported or other.reported, self.served or other.served)

    def describe_difference(self, later: ModelIdentity) -> str | None:
        """Return an error message if a field that both identities know differs."""
        for earlier_name, later_name in zip(self, later, strict=True):
            if earlier_name and later_name and earlier_name != later_name:
                return (
                    f"the model has changed: earlier answers are from {earlier_name!r}, and it is "
                    f"now {later_name!r}. Run with --fresh TAG to request all answers from the new "
                    "model, or set `mixed_models: true` on a model that is a router"
                )
        return None


class Chunk(FrozenModel):
    """The requests of one queue job. They belong to one run and one binding."""

    id: str
    run_id: str
    binding: ModelBinding
    requests: list[Request]
    expected_model: ModelIdentity = ModelIdentity()  # of the run's earlier responses


class ToolCall(FrozenModel):
    name: str
    arguments: str  # JSON text, as the model wrote it; not necessarily valid


class Response(BaseModel, defer_build=True, validate_by_name=True, serialize_by_alias=True):
    """A complete response, independent of the provider. It is stored as JSON, by alias."""

    text: str = ""
    finish: Literal["stop", "length", "refusal"] = "stop"
    reasoning: str = ""
    input_tokens: int = 0  # including cached tokens
    output_tokens: int = 0  # including reasoning tokens
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0  # the part of cache_write_tokens with a one-hour lifetime
    service_tier: str = ""  # as the response reports it, unless it is the standard tier
    reported_cost: float | None = None  # dollars, if the response states what was billed
    batched: bool = False
    tool_calls: list[ToolCall] = []
    is_empty: bool = False  # the provider confirmed that the model finished without any text
    logprobs: JsonValue = None
    requested_model: str = Field("", alias="asked")  # provider/name
    model: str = ""  # as the response reports it
    served_model: str = ""  # as a self-hosted server's model list names it
    fingerprint: str = ""
    received_at: int = Field(0, alias="at")  # Unix time

    @property
    def identity(self) -> ModelIdentity:
        return ModelIdentity(self.model, self.served_model)

    def to_stored_json(self) -> str:
        return self.model_dump_json(exclude_defaults=True)


class CompletionEvent(FrozenModel):
    """Tells a run's scheduler which of its requests have succeeded or failed."""

    succeeded_keys: list[str] = []
    errors_by_key: dict[str, str] = {}


def _canonicalize_json(value: JsonValue) -> JsonValue:
    if isinstance(value, dict):
        return {name: _canonicalize_json(child) for name, child in value.items()}
    if isinstance(value, list):
        return [_canonicalize_json(child) for child in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
