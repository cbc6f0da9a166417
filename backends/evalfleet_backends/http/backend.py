"""HttpBackend: sends requests to an HTTP API, using the provider's ProviderApi."""

import asyncio
import json
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from pydantic_core import to_json

from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode
from evalfleet_backends.http.apis import openai_completions
from evalfleet_backends.http.apis.json_values import MALFORMED_DATA_ERRORS, parse_json
from evalfleet_backends.http.apis.responses import build_response
from evalfleet_backends.http.endpoint import Endpoint, Provider
from evalfleet_backends.http.errors import parse_error_response
from evalfleet_backends.http.prompt_cache import PromptCachePolicy
from evalfleet_backends.http.providers import create_provider_api
from evalfleet_backends.http.served_model import ServedModelMonitor
from evalfleet_backends.protocols import Backend, BackendResult, Capabilities
from evalfleet_schemas.errors import InputError
from evalfleet_schemas.requests import ModelBinding, Request, Response
lazy from evalfleet_backends.http.transport import HttpTransport

_VERSION_TIMEOUT_SECONDS = 30.0
_DEFAULT_TIMEOUT_SECONDS = 600  # without `max_tokens`
_BASE_TIMEOUT_SECONDS = 120  # with `max_tokens`, plus the time to generate that many
_MIN_OUTPUT_TOKENS_PER_SECOND = 10
_MIN_REDACTED_KEY_LENGTH = 12  # a shorter key, such as "none", may be a word of a reply
_CONNECTION_ERROR_CODES = (ErrorCode.CONNECTION_FAILED, ErrorCode.CONNECTION_BROKEN)


class HttpBackend(Backend):
    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self.capabilities = build_capabilities(endpoint.provider)
        self._endpoint = endpoint
        self._api = create_provider_api(endpoint.provider)
        self._url = self._api.build_url(endpoint, model)
        self._proxy_url = _find_proxy_url(self._url)
        self._max_tokens_field = endpoint.provider.max_tokens_field
        self._shared_fields: dict[str, dict[str, Any]] = {}  # by binding id
        self._unchecked_version_path = self._api.build_version_path(endpoint)
        self._version_lock = asyncio.Lock()
        self._prompt_cache_policy = PromptCachePolicy()
        self._served_model_monitor = ServedModelMonitor(endpoint, model)

    @cached_property
    def _transport(self) -> HttpTransport:
        """Created on first use, so that a fully cached run does not import aiohttp."""
        headers = self._api.build_headers(self._endpoint)
        return HttpTransport(self._url, headers, self._proxy_url, self._endpoint.redact_secrets)

    def open(self) -> None:
        _ = self._transport

    async def close(self) -> None:
        if "_transport" in vars(self):
            await self._transport.close()

    async def get_served_model(self) -> str:
        return await self._served_model_monitor.get_served_model()

    async def send_request(self, binding: ModelBinding, request: Request) -> BackendResult:
        try:
            if self._unchecked_version_path:
                await self._check_server_version()
            if binding.kind == "likelihood":
                return await self._post_likelihood_request(binding, request)
            if not binding.use_cache_breakpoints:
                return await self._post_request(binding, request, has_cache_breakpoint=False)
            with self._prompt_cache_policy.acquire_entry(request) as cache_entry:
                result = await self._post_request(binding, request, cache_entry is not None)
                if cache_entry:
                    cache_entry.record_response(result.response)
                return result
        except BackendError as error:
            if error.code in _CONNECTION_ERROR_CODES:
                self._served_model_monitor.invalidate()
            raise

    def build_request_body(
        self, binding: ModelBinding, request: Request, has_cache_breakpoint: bool
    ) -> dict[str, Any]:
        shared_fields = self._shared_fields.get(binding.id)
        if shared_fields is None:
            shared_fields = self._api.build_shared_fields(binding, self._max_tokens_field)
            self._shared_fields[binding.id] = shared_fields
        prefix_length = request.shared_prefix_length if has_cache_breakpoint else 0
        return self._api.build_request(binding, shared_fields, request.messages, prefix_length)

    def parse_response(
        self,
        status: int,
        headers: dict[str, str],
        content: bytes,
        binding: ModelBinding,
        request_size: int,
    ) -> Response:
        """Convert the response to a request of `request_size` bytes, or raise BackendError."""

        def convert_body(body: Any) -> Response:
            return build_response(self._api.parse_response(body), binding, request_size)

        return self._convert_response(status, headers, content, binding, convert_body)

    def _convert_response(
        self,
        status: int,
        headers: dict[str, str],
        content: bytes,
        binding: ModelBinding,
        convert_body: Callable[[Any], Response],
    ) -> Response:
        """Apply `convert_body` to the JSON of a successful response, or classify the error."""
        if status == 200 and (response := self._parse_success_body(content, convert_body)):
            return response
        body = self._endpoint.redact_secrets(_unescape_body(content))
        outcome = parse_error_response(status, headers, body, self._list_sent_fields(binding))
        if isinstance(outcome, Response):
            return outcome
        if outcome.code is ErrorCode.INVALID_KEY:
            outcome.detail += f" ({self._endpoint.api_key_hint})"
        raise self._api.refine_error(outcome, content)

    def _list_sent_fields(self, binding: ModelBinding) -> set[str]:
        """Return the names by which an error may refer to a parameter of all of the requests."""
        # "model" and "provider" also occur in unrelated error messages.
        field_names = {*self._shared_fields.get(binding.id, ())} - {"model", "provider"}
        field_names.update(binding.params)
        if binding.use_cache_breakpoints:
            field_names |= {"prompt_cache_options", "prompt_cache_breakpoint"}
        return field_names

    async def _post_request(
        self, binding: ModelBinding, request: Request, has_cache_breakpoint: bool
    ) -> BackendResult:
        sent_max_tokens_field = self._max_tokens_field  # a concurrent request may change it
        body = to_json(self.build_request_body(binding, request, has_cache_breakpoint))
        status, headers, content = await self._transport.post(body, self._compute_timeout(binding))
        rate_limit_headers = self._api.parse_rate_limits(headers)
        try:
            response = self.parse_response(status, headers, content, binding, len(body))
        except BackendError as error:
            error.rate_limit_headers = rate_limit_headers
            if error.code is ErrorCode.MAX_TOKENS_RENAMED and not sent_max_tokens_field:
                self._max_tokens_field = "max_completion_tokens"
                self._shared_fields.clear()
                error.action = ErrorAction.RETRY
            raise
        return BackendResult(response, rate_limit_headers)

    async def _post_likelihood_request(
        self, binding: ModelBinding, request: Request
    ) -> BackendResult:
        body = to_json(openai_completions.build_likelihood_request(binding, request.messages))
        url = openai_completions.build_completions_url(self._endpoint)
        timeout_seconds = self._compute_timeout(binding)
        status, headers, content = await self._transport.post(body, timeout_seconds, url)
        rate_limit_headers = self._api.parse_rate_limits(headers)
        convert_body = partial(
            openai_completions.parse_likelihood_response,
            binding=binding,
            messages=request.messages,
            request_size=len(body),
        )
        try:
            response = self._convert_response(status, headers, content, binding, convert_body)
        except BackendError as error:
            error.rate_limit_headers = rate_limit_headers
            raise
        return BackendResult(response, rate_limit_headers)

    async def _check_server_version(self) -> None:
        async with self._version_lock:
            if self._unchecked_version_path:
                url = self._endpoint.build_url(self._unchecked_version_path)
                response = await self._transport.get(url, _VERSION_TIMEOUT_SECONDS)
                self._api.check_version(response.content)
                self._unchecked_version_path = None

    def _compute_timeout(self, binding: ModelBinding) -> float:
        """Return the timeout of one attempt, in seconds."""
        if binding.timeout:
            return binding.timeout
        queue_seconds = self._endpoint.provider.max_queue_seconds
        if not binding.max_output_tokens:
            return queue_seconds + _DEFAULT_TIMEOUT_SECONDS
        generation_seconds = binding.max_output_tokens / _MIN_OUTPUT_TOKENS_PER_SECOND
        return queue_seconds + _BASE_TIMEOUT_SECONDS + generation_seconds

    def _parse_success_body(
        self, content: bytes, convert_body: Callable[[Any], Response]
    ) -> Response | None:
        """Parse the body of an HTTP 200 response. Return None if it is an error or malformed."""
        if len(self._endpoint.api_key) >= _MIN_REDACTED_KEY_LENGTH:
            content = content.replace(self._endpoint.api_key.encode(), b"***")
        try:
            body = parse_json(content)
            if body.get("error"):
                return None
            return convert_body(body)
        except MALFORMED_DATA_ERRORS:
            return None


def build_capabilities(provider: Provider) -> Capabilities:
    return Capabilities(
        token_count_rule=provider.token_count_rule,
        exempts_cached_tokens=provider.exempts_cached_tokens,
        supports_batch_api=provider.supports_batch_api,
        ignores_model_name=provider.ignores_model_name,
    )


def _unescape_body(content: bytes) -> str:
    """Decode an error body without optional escapes such as `\\/`, which would defeat redaction."""
    try:
        return json.dumps(parse_json(content), ensure_ascii=False)
    except ValueError, RecursionError:
        return content.decode(errors="replace")


def _find_proxy_url(request_url: str) -> str | None:
    """Return the proxy that the environment configures for `request_url`, if any."""
    url = urlsplit(request_url)
    proxies = getproxies()
    proxy_url = proxies.get(url.scheme) or proxies.get("all")
    if not proxy_url or proxy_bypass(url.netloc):
        return None
    if "://" not in proxy_url:
        proxy_url = f"http://{proxy_url}"
    if not proxy_url.startswith(("http://", "https://")):
        raise InputError(
            "the proxy in the environment is not an HTTP proxy; set HTTPS_PROXY to an http:// or "
            "https:// URL"
        )
    return proxy_url
