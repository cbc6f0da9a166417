"""Backend errors. Retries, billing and stopping depend on their fields, never on their text."""

from dataclasses import dataclass
from enum import Enum, auto, unique
from typing import NamedTuple

from evalfleet_schemas.errors import InputError
from evalfleet_schemas.requests import Response
from evalfleet_schemas.spend import SPEND_LIMIT_MESSAGE


class MissingApiKeyError(InputError):
    """A hosted provider's API key is not set."""


class ErrorAction(Enum):
    RETRY = auto()
    OUTAGE = auto()  # retry, without counting the attempt against the request
    THROTTLE = auto()  # lower the request rate, then retry
    FAIL = auto()  # fail this request
    STOP = auto()  # stop serving this model on this worker


@unique
class ErrorCode(Enum):
    """The kind of failure. A member's value is only its display text."""

    TIMEOUT = "request timed out"
    CONNECTION_FAILED = "cannot connect"
    CONNECTION_BROKEN = "connection broken"
    PROXY_REFUSED = "proxy rejected the connection"
    UNTRUSTED_CERTIFICATE = "certificate not trusted"
    SERVER_ERROR = "server error"
    RATE_LIMITED = "rate limited"
    CREDIT_RESERVED = "credit is reserved by other requests"
    DAILY_QUOTA = "daily quota exhausted"
    OUT_OF_CREDIT = "out of credit"
    INVALID_KEY = "API key rejected"
    MODEL_NOT_FOUND = "model or URL not found"
    REDIRECTED = "redirected (redirects are not followed)"
    UNSUPPORTED_PARAMETER = "unsupported parameter"
    MAX_TOKENS_RENAMED = "max_tokens is not supported"
    REQUEST_REJECTED = "rejected"
    REQUEST_TOO_LARGE = "request too large"
    PROMPT_TOO_LONG = "prompt too long"
    UNSUPPORTED_SERVER = "unsupported server"
    EMPTY_RESPONSE = "empty reply"
    RESPONSE_INCOMPLETE = "incomplete reply"
    RESPONSE_TOO_LARGE = "reply too large"
    EXCEEDS_RATE_LIMIT = "request exceeds the per-minute token limit"
    SPEND_LIMIT_REACHED = SPEND_LIMIT_MESSAGE
    MODEL_CHANGED = "the model has changed"
    NO_VISIBLE_OUTPUT = "every reply is empty and truncated"
    MODEL_LOAD_FAILED = "the model does not load"
    TRAINING_FAILED = "training failed"
    TRAINING_CRASHED = "the training process crashed"
    INTERNAL_ERROR = "internal error"


_POSSIBLY_BILLED_CODES = frozenset(
    {
        ErrorCode.TIMEOUT,
        ErrorCode.CONNECTION_BROKEN,
        ErrorCode.RESPONSE_TOO_LARGE,
        ErrorCode.RESPONSE_INCOMPLETE,
        ErrorCode.INTERNAL_ERROR,
    }
)
_GATEWAY_STATUSES = frozenset({408, 502, 504, 524})  # the upstream server may have finished


class RateLimitHeaders(NamedTuple):
    """The rate limits reported in a response's headers."""

    limits: dict[str, float]  # per minute, by meter
    consumed_tokens: float | None = None  # the token limit minus the remaining tokens


@dataclass
class BackendError(Exception):
    action: ErrorAction
    code: ErrorCode
    detail: str = ""
    retry_after: float | None = None  # seconds, from Retry-After or the error body
    meter: str | None = None  # the rate limit that the provider reports as exceeded
    rate_limit_headers: RateLimitHeaders | None = None
    status: int | None = None  # the HTTP status, or the one embedded in an HTTP 200 body
    # An incomplete response. Its usage is counted, but it is never stored.
    partial_response: Response | None = None

    @property
    def may_be_billed(self) -> bool:
        """Whether the provider may have processed the request despite the error."""
        if self.code is ErrorCode.SERVER_ERROR:
            return self.status in _GATEWAY_STATUSES
        return self.code in _POSSIBLY_BILLED_CODES

    @property
    def summary(self) -> str:
        """A short label without request-specific text, by which retries are counted."""
        return f"HTTP {self.status}" if self.code is ErrorCode.SERVER_ERROR else self.code.value

    def __str__(self) -> str:
        if self.detail.startswith(self.summary):
            return self.detail
        return f"{self.summary}: {self.detail}" if self.detail else self.summary


def summarize_exception(error: Exception) -> str:
    """Return the type and message of `error` as one short line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]
