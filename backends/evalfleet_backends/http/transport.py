"""Sends HTTP requests to one server, and converts connection errors to BackendError."""

import asyncio
import re
import socket
import ssl
from collections.abc import Callable
from typing import Any, NamedTuple

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode
from evalfleet_backends.http.keep_alive import enable_keep_alive

MAX_RESPONSE_BYTES = 64 * 2**20
_IDLE_CONNECTION_SECONDS = 4


class HttpResponse(NamedTuple):
    status: int
    headers: dict[str, str]  # with lower-case names
    content: bytes


class _Request(httpx.Request):
    """Has only the attributes that the transport reads, to avoid recomputing the headers."""

    extensions = {"timeout": {"connect": 15}}

    def __init__(self, method: str, url: httpx.URL, headers: httpx.Headers, body: bytes) -> None:
        self.method, self.url, self.headers, self._body = method, url, headers, body

    @property
    def content(self) -> bytes:
        return self._body


class _KeepAliveTransport(AiohttpTransport):
    """Enables TCP keep-alive. The base class accepts `socket_options` but does not apply them."""

    def get_client(self) -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(
            limit=0, keepalive_timeout=_IDLE_CONNECTION_SECONDS, socket_factory=_create_socket
        )
        return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())


def _create_socket(address_info: aiohttp.AddrInfoType) -> socket.socket:
    connection = socket.socket(*address_info[:3])
    enable_keep_alive(connection)
    return connection


class HttpTransport:
    """Uses httpx's aiohttp transport directly, since httpx's client and pool are CPU-heavy."""

    def __init__(
        self,
        url: str,
        headers: dict[str, str],
        proxy: str | None,
        redact_secrets: Callable[[str], str],
    ) -> None:
        self._url = httpx.URL(url)
        self._headers = httpx.Headers(headers)
        self._redact_secrets = redact_secrets
        self._transport = _KeepAliveTransport(
            verify=self._url.scheme == "https" or proxy is not None,  # certificates load slowly
            proxy=httpx.Proxy(proxy) if proxy else None,
        )

    async def post(self, body: bytes, timeout_seconds: float, url: str = "") -> HttpResponse:
        """Send a POST request, by default to the transport's URL. `url` is as for `get`."""
        request = _Request("POST", httpx.URL(url) if url else self._url, self._headers, body)
        return await self._send(request, timeout_seconds)

    async def get(self, url: str, timeout_seconds: float) -> HttpResponse:
        """Send a GET request. `url` must be on the same server, since the API key is sent."""
        return await self._send(
            _Request("GET", httpx.URL(url), self._headers, b""), timeout_seconds
        )

    async def _send(self, request: _Request, timeout_seconds: float) -> HttpResponse:
        try:
            # One timeout for the whole exchange: keep-alive bytes would defeat a read timeout.
            async with asyncio.timeout(timeout_seconds):
                response = await self._transport.handle_async_request(request)
                headers = {
                    name.decode("latin-1").lower(): value.decode("latin-1")
                    for name, value in response.headers.raw
                }
                content = await _read_body(response, "content-encoding" in headers)
        except TimeoutError:
            raise BackendError(
                ErrorAction.RETRY, ErrorCode.TIMEOUT, f"{timeout_seconds:g} s; see `timeout`"
            ) from None
        except (httpx.RequestError, aiohttp.ClientError, OSError) as error:
            raise self._translate_connection_error(error.__cause__ or error) from None
        return HttpResponse(response.status_code, headers, content)

    def _translate_connection_error(self, error: BaseException) -> BackendError:
        detail = self._redact_secrets(re.sub(r" ssl:(<.*?>|\w+)", "", str(error)))[:200]
        if isinstance(error, ssl.SSLCertVerificationError):
            hint = "set SSL_CERT_FILE to your CA certificate"
            return BackendError(
                ErrorAction.STOP, ErrorCode.UNTRUSTED_CERTIFICATE, f"{detail}; {hint}"
            )
        if isinstance(error, aiohttp.ClientHttpProxyError):  # its text may hold the proxy's login
            return BackendError(ErrorAction.OUTAGE, ErrorCode.PROXY_REFUSED, f"HTTP {error.status}")
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            return BackendError(ErrorAction.OUTAGE, ErrorCode.CONNECTION_FAILED, detail)
        return BackendError(ErrorAction.RETRY, ErrorCode.CONNECTION_BROKEN, detail)

    async def close(self) -> None:
        await self._transport.aclose()


async def _read_body(response: httpx.Response, is_compressed: bool) -> bytes:
    """Read up to MAX_RESPONSE_BYTES. aiohttp releases the connection at the end of the body."""
    content = bytearray()
    chunks: Any = response.aiter_bytes() if is_compressed else response.stream
    async for chunk in chunks:
        content += chunk
        if len(content) > MAX_RESPONSE_BYTES:
            await response.aclose()
            raise BackendError(
                ErrorAction.FAIL,
                ErrorCode.RESPONSE_TOO_LARGE,
                f"over {MAX_RESPONSE_BYTES >> 20} MiB",
            )
    return bytes(content)
