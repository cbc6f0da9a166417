"""A mock chat API on a real socket that enforces rate limits, injects faults and keeps a bill.

It implements OpenAI's, Anthropic's and Ollama's formats, and /completions with `echo`.
Its replies are simulated, and measure no model.
"""

import asyncio
import hashlib
import json
import math
import threading
import time
from collections import Counter

import uvloop
from aiohttp import web

from tests.support.mock_api.batches import BATCH_ROUTE, MockBatchApi
from tests.support.mock_api.billing import (
    PRICES,
    MockApiError,
    MockPromptCache,
    RecordedRequest,
    TokenUsage,
    count_tokens,
    validate_cache_breakpoints,
)
from tests.support.mock_api.completions import (
    build_completion,
    count_completion_usage,
    make_default_logprob,
)

YES, NO = "Yes, it is a clickbait", "No, it is not a clickbait"
_CHAT_TEMPLATE_TOKENS = 7  # added to each prompt
_BATCH_PRICE_MULTIPLIER = 0.5
_ANTHROPIC_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "content_filter": "refusal",
    "tool_calls": "tool_use",
}


def make_default_reply(request):
    """Classify items named `bait …` and `news …`, correctly for about five prompts in six."""
    is_wrong = hashlib.sha256(request.prompt.encode()).digest()[0] < 43
    return YES if request.item_text.startswith("bait") != is_wrong else NO


def make_error_response(status, message="something went wrong", headers=None, **fields):
    body = {"error": {"message": message, "type": "error", "param": None, "code": None} | fields}
    return web.json_response(body, status=status, headers=headers)


class MockApiServer:
    """Serves on a background thread until `close`. Tests configure it through its attributes.

    With `record=False`, `requests` stays empty, which saves memory in long runs.
    """

    def __init__(self, port=0, ssl=None, host="127.0.0.1", record=True):
        # Takes a RecordedRequest. Returns the reply text, or a dict of message fields (`content`,
        # `refusal`, `tool_calls` in OpenAI's format), `finish_reason`, `logprobs`, and these:
        #   thinking_tokens  billed and reported as output, regardless of `max_tokens`
        #   service_tier     reported and billed; overrides the request's
        #   usage            merged into the reported usage (None omits it); the bill is unchanged
        self.reply_hook = make_default_reply
        # For /completions. Takes the text before a token, and the token.
        self.logprob_hook = make_default_logprob
        # Where `echo` puts the prompt's tokens: "inline" before the generated ones, as vLLM does;
        # "separate", as Together does; or "ignored", as llama.cpp does
        self.echo_format = "inline"
        self.models = None  # the model objects that GET /models lists; None responds with 404
        self.reported_model = None  # overrides the model name in replies
        self.ollama_version = "0.40.2"
        self.ollama_context_length = 4096  # in tokens; only /api/chat has a limit
        self.tier_multipliers = {"priority": 2, "flex": 0.5}
        # Takes a RecordedRequest, and may be async. A returned response replaces the normal one.
        self.fault_hook = None
        self.latency = 0.0  # seconds, or a function that returns them
        # MockRateLimit objects, keyed by "requests", "tokens", "input-tokens" or "output-tokens"
        self.limits = {}
        # What counts against the "tokens" limit: input + max_tokens ("sum"), the larger of those
        # two ("larger"), or input + actual output ("used")
        self.token_count_rule = "sum"
        self.sends_limit_headers = False
        self.slots = None  # a semaphore that limits concurrency, as on a small local server
        self.api_key = None
        self.prices = dict(PRICES)  # remove "cache_write" to simulate a legacy OpenAI model
        self.is_caching_enabled = False
        self.min_cached_tokens = 1024
        self.cache_ttl = 300  # seconds
        self.batches = MockBatchApi(self)

        self.dollars = 0.0
        self.tokens = Counter()  # billed tokens, by price category
        self.requests = []
        self.billed_requests = Counter()  # by RecordedRequest.identity
        self.charges = []  # (timestamp, usage by limit name) for each admitted request
        self.throttle_times = []  # the timestamp of each request that exceeded a limit
        self.request_count = self.in_flight = self.peak_in_flight = 0

        self._records_requests = record
        self._prompt_cache = MockPromptCache()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._runner = self._run_on_loop(self._start_server(host, port, ssl))
        self.port = self._runner.addresses[0][1]
        self.url = f"http{'s' if ssl else ''}://{host}:{self.port}/v1"

    def _run_on_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start_server(self, host, port, ssl):
        server = web.Server(self._handle_request, access_log=None, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=0.05)
        await runner.setup()
        await web.TCPSite(runner, host, port, ssl_context=ssl, backlog=4096).start()
        return runner

    def close(self):
        if self._thread.is_alive():
            self._run_on_loop(self._runner.cleanup())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    @property
    def billed_count(self):
        # list() takes a snapshot, since the server thread may add keys concurrently.
        return sum(list(self.billed_requests.values()))

    @property
    def _is_legacy_model(self):
        return "cache_write" not in self.prices

    async def _handle_request(self, request):
        if route := BATCH_ROUTE.search(request.path):
            return self._check_api_key(request) or await self.batches.handle_request(
                request, *route.groups()
            )
        if request.method == "GET":
            return self._check_api_key(request) or self._handle_get(request)
        body = json.loads(await request.content.read())
        recorded_request = RecordedRequest(
            request.path_qs, request.headers, body, time.monotonic(), request, self
        )
        self.request_count += 1
        if self._records_requests:
            self.requests.append(recorded_request)
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        try:
            if error_response := self._check_api_key(request):
                return error_response
            response = self.fault_hook and self.fault_hook(recorded_request)
            if asyncio.iscoroutine(response):
                response = await response
            if response is None:
                response = await self._serve_chat_request(recorded_request)
            return response
        except MockApiError as error:
            return error.build_response(recorded_request.is_anthropic)
        finally:
            self.in_flight -= 1

    def _handle_get(self, request):
        if request.path.endswith("/api/version"):
            return web.json_response({"version": self.ollama_version})
        if self.models is None or not request.path.endswith("/models"):
            return make_error_response(404, f"No such route: {request.path}")
        return web.json_response({"object": "list", "data": self.models})

    def _check_api_key(self, request):
        """Return a 401 response if the request's API key is wrong, and otherwise None."""
        provided_key = request.headers.get("Authorization") or request.headers.get("x-api-key", "")
        if self.api_key and provided_key.removeprefix("Bearer ") != self.api_key:
            return make_error_response(
                401, f"Incorrect API key provided: {provided_key}", code="invalid_api_key"
            )
        return None

    async def _serve_chat_request(self, request):
        if request.is_ollama and self._overflows_ollama_context(request):
            message = "the input length exceeds the context length"
            return web.json_response({"error": message}, status=400)
        reply_fields, usage = self._generate_reply(request)
        limited_input_tokens = usage.input
        if request.is_anthropic:  # its cache reads do not count against rate limits
            limited_input_tokens -= usage.cache_read
        exceeded_limit = self._apply_rate_limits(request, limited_input_tokens, usage.output)
        headers = self._build_limit_headers(request.is_anthropic)
        if exceeded_limit:
            self.throttle_times.append(request.received_at)
            limit_name, wait_seconds = exceeded_limit
            headers["retry-after"] = str(math.ceil(wait_seconds))
            message = f"Rate limit reached on {limit_name} per min"
            return make_error_response(
                429, message, headers, type=limit_name, code="rate_limit_exceeded"
            )
        self._bill_request(request, reply_fields, usage)
        latency = self.latency() if callable(self.latency) else self.latency
        if self.slots:
            async with self.slots:
                await asyncio.sleep(latency)
        elif latency:
            await asyncio.sleep(latency)
        return web.json_response(
            self._build_response_body(request, reply_fields, usage), headers=headers
        )

    def _overflows_ollama_context(self, request):
        """Unless truncation is disabled, Ollama answers a prompt of any length."""
        context_length = request.body.get("options", {}).get("num_ctx", self.ollama_context_length)
        return (
            request.body.get("truncate") is False and count_tokens(request.prompt) > context_length
        )

    def bill_and_build_body(self, request, **overrides):
        """Bill a request and return its reply's body, bypassing rate limits and latency.

        `overrides` replace fields of the dict that `reply_hook` returns.
        """
        reply_fields, usage = self._generate_reply(request, overrides)
        self._bill_request(request, reply_fields, usage)
        return self._build_response_body(request, reply_fields, usage)

    def _generate_reply(self, request, overrides=None):
        """Return the reply's fields (see `reply_hook`) and its TokenUsage."""
        if request.is_completion:
            if not request.path.endswith("/v1/completions"):
                raise MockApiError(400, "`messages` is required")
            return {}, count_completion_usage(request)
        validate_cache_breakpoints(request, self._is_legacy_model)
        reply = self.reply_hook(request)
        reply_fields = {"content": reply} if isinstance(reply, str) else reply
        if overrides:
            reply_fields = reply_fields | overrides
        output_tokens = count_tokens(reply_fields.get("content") or "") + reply_fields.get(
            "thinking_tokens", 0
        )
        for tool_call in reply_fields.get("tool_calls") or ():
            output_tokens += count_tokens(json.dumps(tool_call["function"]))
        usage = TokenUsage(count_tokens(request.prompt) + _CHAT_TEMPLATE_TOKENS, output_tokens)
        if self.is_caching_enabled:
            self._prompt_cache.fill_usage(
                request, usage, self.min_cached_tokens, self.cache_ttl, self._is_legacy_model
            )
        return reply_fields, usage

    def _bill_request(self, request, reply_fields, usage):
        service_tier = reply_fields.get("service_tier") or request.body.get("service_tier")
        if request.is_batched:
            multiplier = _BATCH_PRICE_MULTIPLIER
        else:
            multiplier = self.tier_multipliers.get(service_tier, 1)
        self.billed_requests[request.identity] += 1
        for category, token_count in (
            ("input", usage.input - usage.cache_read - usage.cache_write),
            ("output", usage.output),
            ("cached", usage.cache_read),
            ("cache_write", usage.cache_write),
        ):
            if token_count:
                self.tokens[category] += token_count
                price = self.prices.get(category, self.prices["input"])
                if category == "cache_write" and request.has_one_hour_cache_mark:
                    price = self.prices.get("cache_write_1h", 2 * self.prices["input"])
                self.dollars += token_count * price * multiplier / 1e6

    def _build_response_body(self, request, reply_fields, usage):
        build_body = _build_anthropic_message if request.is_anthropic else _build_openai_completion
        model = self.reported_model or f"{request.body['model']}-simulated"
        if request.is_completion:
            return build_completion(request, model, self.logprob_hook, self.echo_format)
        if request.is_ollama:
            return _build_ollama_response(model, reply_fields, usage)
        body = build_body(model, reply_fields, usage.input, usage.output)
        if self.is_caching_enabled:
            self._prompt_cache.store_prefixes(usage.prefixes)
            body["usage"] |= _build_cache_usage(usage, request.is_anthropic, self._is_legacy_model)
            if request.has_one_hour_cache_mark:
                body["usage"]["cache_creation"] = {
                    "ephemeral_5m_input_tokens": 0,
                    "ephemeral_1h_input_tokens": usage.cache_write,
                }
        if request.is_anthropic and request.is_batched:
            body["usage"]["service_tier"] = "batch"
        if "service_tier" in reply_fields:
            parent = body["usage"] if request.is_anthropic else body
            parent["service_tier"] = reply_fields["service_tier"]
        if reply_fields.get("usage", {}) is None:
            del body["usage"]
        elif "usage" in reply_fields:
            body["usage"] |= reply_fields["usage"]
        return body

    def _apply_rate_limits(self, request, input_tokens, output_tokens):
        """Charge the request to all limits, or return (limit name, wait seconds) if one is full."""
        body = request.body
        max_tokens = body.get("max_completion_tokens") or body.get("max_tokens") or output_tokens
        token_count_by_rule = {
            "sum": input_tokens + max_tokens,
            "larger": max(input_tokens, max_tokens),
            "used": input_tokens + output_tokens,
        }
        amounts = {
            "requests": 1,
            "tokens": token_count_by_rule[self.token_count_rule],
            "input-tokens": input_tokens,
            "output-tokens": output_tokens,
        }
        for limit_name, limit in self.limits.items():
            if wait_seconds := limit.get_wait_seconds(amounts[limit_name]):
                return limit_name, wait_seconds
        for limit_name, limit in self.limits.items():
            limit.charge(amounts[limit_name])
        self.charges.append((request.received_at, amounts))
        return None

    def _build_limit_headers(self, is_anthropic):
        if not self.sends_limit_headers:
            return {}
        template = "anthropic-ratelimit-{0}-{1}" if is_anthropic else "x-ratelimit-{1}-{0}"
        headers = {}
        for limit_name, limit in self.limits.items():
            headers[template.format(limit_name, "limit")] = str(round(limit.per_minute))
            headers[template.format(limit_name, "remaining")] = str(limit.get_remaining())
        return headers


def _build_cache_usage(usage, is_anthropic, is_legacy_model):
    if is_anthropic:
        return {
            "input_tokens": usage.input - usage.cache_read - usage.cache_write,
            "cache_creation_input_tokens": usage.cache_write,
            "cache_read_input_tokens": usage.cache_read,
        }
    write_details = {} if is_legacy_model else {"cache_write_tokens": usage.cache_write}
    return {"prompt_tokens_details": {"cached_tokens": usage.cache_read} | write_details}


def _build_openai_completion(model, reply_fields, input_tokens, output_tokens):
    message = {"role": "assistant", "content": None, "refusal": None} | reply_fields
    for name in ("thinking_tokens", "service_tier", "usage"):
        message.pop(name, None)
    choice_fields = {
        name: message.pop(name) for name in ("finish_reason", "logprobs") if name in message
    }
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"} | choice_fields],
        "usage": {
            "prompt_tokens": input_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
        },
    }


def _build_anthropic_message(model, reply_fields, input_tokens, output_tokens):
    thinking = {"type": "thinking", "thinking": "Let me see.", "signature": "x"}
    blocks = [thinking]
    if reply_fields.get("content") is not None:
        blocks.append({"type": "text", "text": reply_fields["content"]})
    for tool_call in reply_fields.get("tool_calls") or ():
        function = tool_call["function"]
        block = {"type": "tool_use", "id": tool_call["id"], "name": function["name"]}
        blocks.append(block | {"input": json.loads(function["arguments"])})
    finish_reason = reply_fields.get("finish_reason", "stop")
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": blocks,
        "stop_reason": _ANTHROPIC_STOP_REASONS.get(finish_reason, finish_reason),
        "stop_sequence": None,
        "usage": {"input_tokens": input_tokens, "output_tokens": output_tokens},
    }


def _build_ollama_response(model, reply_fields, usage):
    message = {"role": "assistant", "content": reply_fields.get("content") or ""}
    if "reasoning" in reply_fields:
        message["thinking"] = reply_fields["reasoning"]
    for tool_call in reply_fields.get("tool_calls") or ():
        function = tool_call["function"]
        function = function | {"arguments": json.loads(function["arguments"])}
        message.setdefault("tool_calls", []).append({"function": function})
    body = {
        "model": model,
        "message": message,
        "done": True,
        "done_reason": "length" if reply_fields.get("finish_reason") == "length" else "stop",
        "prompt_eval_count": usage.input,
        "eval_count": usage.output,
    }
    if "logprobs" in reply_fields:
        body["logprobs"] = reply_fields["logprobs"]["content"]
    return body
