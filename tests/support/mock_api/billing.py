"""The mock API's request parsing, token counting, errors and prompt cache."""

import json
import math
import time
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter

from aiohttp import web

PRICES = {"input": 1.0, "output": 4.0, "cached": 0.1, "cache_write": 1.25}  # per million tokens
CACHE_CONTROL_FIELD = "cache_control"
CACHE_BREAKPOINT_FIELD = "prompt_cache_breakpoint"
CACHE_OPTIONS_FIELD = "prompt_cache_options"
CACHE_STEP_TOKENS = 128  # tokens between the prefixes that OpenAI's legacy models cache
MAX_WRITTEN_BREAKPOINTS = 4
MAX_READ_BREAKPOINTS = 80  # OpenAI only

_NON_PARAMETER_FIELDS = {
    "messages",
    "system",
    CACHE_CONTROL_FIELD,
    CACHE_OPTIONS_FIELD,
    "prompt_cache_key",
}
_encode_sorted_json = json.JSONEncoder(sort_keys=True).encode
_ANTHROPIC_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def count_tokens(text):
    """Count tokens by a rule that differs from evalfleet's initial estimate, most in Chinese."""
    non_ascii_count = len(text) - len(text.encode("ascii", "ignore"))
    return math.ceil((len(text) - non_ascii_count) / 4.4 + non_ascii_count * 1.3)


class MockApiError(Exception):
    """An error response, which can be rendered in OpenAI's or Anthropic's format."""

    def __init__(self, status, message, param=None, code=None):
        self.status = status
        self.message = message
        self.param = param
        self.code = code

    def build_body(self, is_anthropic):
        if is_anthropic:
            error_type = _ANTHROPIC_ERROR_TYPES.get(self.status, "api_error")
            return {"type": "error", "error": {"type": error_type, "message": self.message}}
        error_type = "invalid_request_error" if self.status < 500 else "server_error"
        fields = {
            "message": self.message,
            "type": error_type,
            "param": self.param,
            "code": self.code,
        }
        return {"error": fields}

    def build_response(self, is_anthropic):
        return web.json_response(self.build_body(is_anthropic), status=self.status)


@dataclass
class RecordedRequest:
    """A request that the mock API received, directly or in a batch."""

    path: str
    headers: dict
    body: dict
    received_at: float
    http_request: web.BaseRequest
    mock_api: object = None  # the MockApiServer that received it
    is_batched: bool = False

    @cached_property
    def prompt(self):
        return "\n".join([_extract_text(content) for _, content in self.turns])

    @property
    def item_text(self):
        return self.prompt.rpartition("Input: ")[2].partition("\n")[0]

    @property
    def is_anthropic(self):
        return self.path.endswith("/messages")

    @property
    def is_ollama(self):
        return self.path.endswith("/api/chat")

    @property
    def is_completion(self):
        return "prompt" in self.body

    @cached_property
    def turns(self):
        """The (role, content) pairs. A top-level `system` field comes first, with role None."""
        if self.is_completion:
            return [(None, self.body["prompt"])]
        system = [(None, self.body["system"])] if "system" in self.body else []
        return system + [(turn.get("role"), turn["content"]) for turn in self.body["messages"]]

    @property
    def blocks(self):
        return [block for _, content in self.turns if type(content) is list for block in content]

    @property
    def has_one_hour_cache_mark(self):
        controls = [block.get(CACHE_CONTROL_FIELD) or {} for block in (*self.blocks, self.body)]
        return self.is_anthropic and any(control.get("ttl") == "1h" for control in controls)

    @property
    def identity(self):
        """A hash of the prompt and parameters that ignores breakpoints, blocks and key order."""
        components = [self.prompt, *map(itemgetter(0), self.turns)]
        for name in sorted(self.body.keys() - _NON_PARAMETER_FIELDS):
            value = self.body[name]
            components += name, _encode_sorted_json(value) if type(value) in (dict, list) else value
        return hash(tuple(components))


def _extract_text(content):
    return content if type(content) is str else "".join(block["text"] for block in content)


def validate_cache_breakpoints(request, is_legacy_model):
    """Raise MockApiError if a cache field is malformed, or unsupported by the format or model."""
    blocks = request.blocks
    options = request.body.get(CACHE_OPTIONS_FIELD)
    if not blocks and options is None:
        return
    breakpoints = [
        block[CACHE_BREAKPOINT_FIELD] for block in blocks if CACHE_BREAKPOINT_FIELD in block
    ]
    if (is_legacy_model or request.is_anthropic) and (breakpoints or options is not None):
        name = CACHE_BREAKPOINT_FIELD if options is None else CACHE_OPTIONS_FIELD
        raise MockApiError(
            400, f"{name} is not supported on this model", name, "unsupported_parameter"
        )
    _validate_field(
        CACHE_OPTIONS_FIELD, options or {}, mode=(None, "implicit", "explicit"), ttl=(None, "30m")
    )
    for value in breakpoints:
        _validate_field(CACHE_BREAKPOINT_FIELD, value, mode=("explicit",), ttl=(None, "30m", "12h"))
    if request.is_anthropic:
        _validate_anthropic_blocks(request)


def _validate_anthropic_blocks(request):
    controls = [
        block[CACHE_CONTROL_FIELD]
        for block in (*request.blocks, request.body)
        if block.get(CACHE_CONTROL_FIELD) is not None
    ]
    for control in controls:
        _validate_field(CACHE_CONTROL_FIELD, control, type=("ephemeral",), ttl=(None, "5m", "1h"))
    if len(controls) > MAX_WRITTEN_BREAKPOINTS:
        raise MockApiError(
            400, f"At most {MAX_WRITTEN_BREAKPOINTS} blocks may have {CACHE_CONTROL_FIELD}"
        )
    if not all(block["text"].strip() for block in request.blocks):
        raise MockApiError(400, "A text block must not be blank")


def _validate_field(name, value, **allowed_values):
    """Raise MockApiError unless `value` is a dict with only the allowed keys and values."""
    is_valid = (
        isinstance(value, dict)
        and value.keys() <= allowed_values.keys()
        and all(value.get(key) in choices for key, choices in allowed_values.items())
    )
    if not is_valid:
        raise MockApiError(400, f"Invalid value for {name}", name, "invalid_value")


@dataclass(slots=True)
class TokenUsage:
    """One request's token counts. `input` includes `cache_read` and `cache_write`."""

    input: int
    output: int
    cache_read: int = 0
    cache_write: int = 0
    prefixes: tuple = ()  # the prefix keys to cache when the response is sent


class MockPromptCache:
    """A provider's prompt cache. Legacy OpenAI models cache automatically, with free writes."""

    def __init__(self):
        self._last_used_at = {}  # prefix key: time of the last write or read

    def fill_usage(self, request, usage, min_tokens, ttl_seconds, is_legacy_model):
        """Fill in the cache fields of `usage`, without changing the cache."""
        prompt = request.prompt
        is_automatic = is_legacy_model and not request.is_anthropic
        turn_starts, breakpoints = _locate_turns_and_breakpoints(request)
        if is_automatic:
            readable_ends = writable_ends = _find_step_boundaries(prompt, min_tokens)
        elif request.is_anthropic:
            readable_ends = writable_ends = breakpoints
        else:
            readable_ends = breakpoints[-MAX_READ_BREAKPOINTS:]
            writable_ends = breakpoints[-MAX_WRITTEN_BREAKPOINTS:]

        def measure_prefixes(end_offsets):
            """Return the token count of each prefix that is long enough to cache, by key."""
            token_counts = {}
            for end in end_offsets:
                token_count = count_tokens(prompt[:end])
                if token_count < min_tokens:
                    continue
                if is_automatic:
                    token_count -= (token_count - min_tokens) % CACHE_STEP_TOKENS
                turns = [(offset, role) for offset, role in turn_starts if offset < end]
                key = hash((request.is_anthropic, request.body["model"], prompt[:end], *turns))
                token_counts[key] = token_count
            return token_counts

        expiry_cutoff = time.monotonic() - ttl_seconds
        hits = {
            key: token_count
            for key, token_count in measure_prefixes(readable_ends).items()
            if self._last_used_at.get(key, -math.inf) > expiry_cutoff
        }
        cached_prefixes = hits | measure_prefixes(writable_ends)
        usage.prefixes = tuple(cached_prefixes)
        usage.cache_read = max(hits.values(), default=0)
        if not is_automatic:
            usage.cache_write = max(cached_prefixes.values(), default=0) - usage.cache_read

    def store_prefixes(self, prefixes):
        for prefix in prefixes:
            self._last_used_at[prefix] = time.monotonic()


def _locate_turns_and_breakpoints(request):
    """Return each turn's (prompt offset, role), and the prompt offset of each cache breakpoint."""
    field_name = CACHE_CONTROL_FIELD if request.is_anthropic else CACHE_BREAKPOINT_FIELD
    turn_starts = []
    breakpoints = []
    offset = 0
    for role, content in request.turns:
        turn_starts.append((offset, role))
        for block in [{"text": content}] if type(content) is str else content:
            offset += len(block["text"])
            if block.get(field_name):
                breakpoints.append(offset)
        offset += 1  # the newline between turns
    if _has_implicit_breakpoint(request):
        breakpoints.append(len(request.prompt))
    return turn_starts, breakpoints


def _has_implicit_breakpoint(request):
    """Return whether the entire prompt is cached without a breakpoint on its last block."""
    if request.is_anthropic:
        return bool(request.body.get(CACHE_CONTROL_FIELD))
    return (request.body.get(CACHE_OPTIONS_FIELD) or {}).get("mode") != "explicit"


def _find_step_boundaries(prompt, min_tokens):
    """Return the end offsets of the prefixes of `min_tokens` + k × CACHE_STEP_TOKENS tokens."""
    end_offsets = range(1, len(prompt) + 1)
    return [
        bisect_right(end_offsets, token_count - 1, key=lambda end: count_tokens(prompt[:end])) + 1
        for token_count in range(min_tokens, count_tokens(prompt) + 1, CACHE_STEP_TOKENS)
    ]
