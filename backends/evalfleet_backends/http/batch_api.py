"""BatchApi, the base class of the clients for the providers' batch APIs."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, NamedTuple

import httpx

from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode
from evalfleet_backends.http.apis.json_values import MALFORMED_DATA_ERRORS, parse_json
from evalfleet_backends.http.endpoint import Endpoint
from evalfleet_backends.http.errors import parse_error_response
from evalfleet_backends.http.keep_alive import enable_keep_alive


class BatchNotCreatedError(BackendError):
    """An error before the request that creates the batch, so no batch can exist."""


class BatchOutput(NamedTuple):
    result_paths: list[str]  # URL paths of the JSON Lines results, relative to the base URL
    error: str = ""  # why it failed as a whole, before any request ran
    is_over_quota: bool = False  # it failed because the user's open batches have too many tokens


class BatchResultLine(NamedTuple):
    """One request's result. Status 0 is a request that never ran, and its body says why."""

    custom_id: str
    status: int
    body: Any
    is_unbilled: bool = False  # the provider states that the request failed


@contextmanager
def retry_malformed_response() -> Iterator[None]:
    """Convert the errors that come from reading a body of the wrong shape to a retryable one."""
    try:
        yield
    except MALFORMED_DATA_ERRORS as error:
        detail = f"malformed response from the batch API ({type(error).__name__})"
        raise BackendError(ErrorAction.RETRY, ErrorCode.SERVER_ERROR, detail, status=502) from None


def get_resource_id(resource: Any, field: str = "id") -> str:
    value = resource[field]
    if not isinstance(value, str):
        raise TypeError(f"{field} is not a string")
    return value


class BatchApi(ABC):
    max_requests: int
    max_bytes: int

    def __init__(self, endpoint: Endpoint, base_url: str, headers: dict[str, str]) -> None:
        self._endpoint = endpoint
        self._base_url = httpx.URL(base_url)
        # The content type differs between requests.
        headers = {name: value for name, value in headers.items() if name != "content-type"}
        self._client = httpx.AsyncClient(headers=headers, timeout=httpx.Timeout(600, connect=15))

    @abstractmethod
    def build_request_line(self, custom_id: str, body: dict[str, Any]) -> dict[str, Any]:
        """Wrap the `body` of a chat request as one entry of a batch."""

    async def create_batch(self, name: str, request_lines: Sequence[bytes]) -> str:
        """Create a batch that is tagged with `name` if possible, and return the provider's id."""
        with retry_malformed_response():
            return get_resource_id(await self._post_batch(name, request_lines))

    async def find_candidate_batches(
        self, name: str, request_count: int, created_after: float
    ) -> AsyncIterator[str]:
        """Yield the ids of batches that may be `name`, whose creation response was lost."""
        with retry_malformed_response():
            async for batch in self._list_candidates(name, request_count, created_after):
                yield get_resource_id(batch)

    async def get_batch_output(self, batch_id: str) -> BatchOutput | None:
        """Return the output of a batch, or None if it is still running."""
        with retry_malformed_response():
            return await self._poll_batch(batch_id)

    @abstractmethod
    async def _post_batch(self, name: str, request_lines: Sequence[bytes]) -> Any:
        """Create a batch, and return the provider's batch object."""

    @abstractmethod
    def _list_candidates(
        self, name: str, request_count: int, created_after: float
    ) -> AsyncIterator[Any]:
        """Yield the batch objects that match. `created_after` is a Unix time."""

    @abstractmethod
    async def _poll_batch(self, batch_id: str) -> BatchOutput | None:
        """Fetch the output of a batch, or None if it is still running."""

    @abstractmethod
    def _parse_result_line(self, result: Any) -> BatchResultLine: ...

    async def stream_results(self, path: str) -> AsyncIterator[BatchResultLine]:
        async with self._open_stream("GET", path) as response:
            remainder = b""
            async for chunk in response.aiter_bytes():  # aiter_lines would split at U+2028 too
                *lines, remainder = (remainder + chunk).split(b"\n")
                for line in filter(bytes.strip, lines):
                    yield self._parse_result_line(parse_json(line))
            if remainder.strip():
                yield self._parse_result_line(parse_json(remainder))

    async def close(self) -> None:
        await self._client.aclose()

    @asynccontextmanager
    async def _open_stream(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[httpx.Response]:
        url = self._base_url.copy_with(path=f"{self._base_url.path.rstrip('/')}/{path}")
        url = url.copy_merge_params(options.pop("params", {}))
        options["extensions"] = {"trace": _trace_connection}
        try:
            async with self._client.stream(method, url, **options) as response:
                if response.status_code != 200:
                    raise self._build_error(response, await response.aread())
                with retry_malformed_response():
                    yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise BackendError(
                ErrorAction.OUTAGE, ErrorCode.CONNECTION_FAILED, type(error).__name__
            ) from None
        except httpx.HTTPError as error:
            raise BackendError(
                ErrorAction.RETRY, ErrorCode.CONNECTION_BROKEN, type(error).__name__
            ) from None

    async def _request_json(self, method: str, path: str, **options: Any) -> Any:
        async with self._open_stream(method, path, **options) as response:
            content = await response.aread()
            body = parse_json(content)
            if not body.get("error"):
                return body
            error = self._build_error(response, content)
        if error.code in (ErrorCode.INVALID_KEY, ErrorCode.OUT_OF_CREDIT):
            raise error
        # An error inside HTTP 200 is a gateway's, and says nothing about the batch itself.
        raise BackendError(
            ErrorAction.RETRY, ErrorCode.SERVER_ERROR, error.detail, error.retry_after, status=502
        )

    def _build_error(self, response: httpx.Response, content: bytes) -> BackendError:
        text = self._endpoint.redact_secrets(content.decode(errors="replace"))
        outcome = parse_error_response(response.status_code, response.headers, text)
        if isinstance(outcome, BackendError):
            return outcome
        return BackendError(ErrorAction.FAIL, ErrorCode.REQUEST_REJECTED, outcome.text)

    async def _list_batches(self, path: str, cursor: str) -> AsyncIterator[Any]:
        """Yield all batch objects, newest first. `cursor` names the pagination parameter."""
        params: dict[str, Any] = {"limit": 100}
        while (page := await self._request_json("GET", path, params=params))["data"]:
            for batch in page["data"]:
                yield batch
            if not page.get("has_more"):
                return
            params[cursor] = page["data"][-1]["id"]


async def _trace_connection(event_name: str, event: dict[str, Any]) -> None:
    """Enable TCP keep-alive. httpx's `socket_options` would not apply to proxy connections."""
    if event_name.endswith(".connect_tcp.complete"):
        enable_keep_alive(event["return_value"].get_extra_info("socket"))
