"""Queries which model a self-hosted server has loaded, since some ignore the requested name."""

import asyncio
import json
import math
import time
from http.client import HTTPException
from typing import Any
from urllib.request import HTTPRedirectHandler, Request, build_opener

from evalfleet_backends.http.apis.json_values import MALFORMED_DATA_ERRORS
from evalfleet_backends.http.endpoint import Endpoint
from evalfleet_backends.http.providers import create_provider_api

_TIMEOUT_SECONDS = 2
_CACHE_SECONDS = 10
_UNAVAILABLE_CACHE_SECONDS = 0.2
_MAX_BODY_BYTES = 2**22
_MAX_DESCRIPTION_LENGTH = 200


class ServedModelMonitor:
    """Caches the server's description of the model that serves requests for `model`."""

    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._endpoint = endpoint
        self._model = model
        self._served_model = ""
        self._expires_at = math.inf if endpoint.provider.is_hosted else -math.inf
        self._lock = asyncio.Lock()

    async def get_served_model(self) -> str:
        """Return the loaded model's description, or "" if the server has never given one."""
        if time.monotonic() > self._expires_at:
            async with self._lock:
                if time.monotonic() > self._expires_at:
                    await self._refresh()
        return self._served_model

    def invalidate(self) -> None:
        """Expire the cached description, since the server may have restarted with another model."""
        if self._expires_at < math.inf:
            self._expires_at = -math.inf

    async def _refresh(self) -> None:
        served_model = await asyncio.to_thread(self._fetch_served_model)
        self._served_model = served_model or self._served_model
        if served_model is None and not self._served_model:
            self._expires_at = math.inf
        else:
            is_unavailable = served_model == ""
            lifetime = _UNAVAILABLE_CACHE_SECONDS if is_unavailable else _CACHE_SECONDS
            self._expires_at = time.monotonic() + lifetime

    def _fetch_served_model(self) -> str | None:
        """Return "" if the server is temporarily unavailable, and None if it has no usable list."""
        api = create_provider_api(self._endpoint.provider)
        url = self._endpoint.build_url(api.build_model_list_path(self._endpoint))
        request = Request(url, headers=api.build_headers(self._endpoint))
        try:
            with build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS) as response:
                listing = json.loads(response.read(_MAX_BODY_BYTES))
            description = api.describe_served_model(listing, self._model)
        except (OSError, HTTPException) as error:
            is_unavailable = getattr(error, "code", 503) in (502, 503, 504)
            return "" if is_unavailable and not isinstance(error, TimeoutError) else None
        except MALFORMED_DATA_ERRORS:
            return None
        if description is None:
            return None
        return description.encode(errors="replace").decode()[:_MAX_DESCRIPTION_LENGTH]


class _NoRedirects(HTTPRedirectHandler):
    """The API key goes only to the configured endpoint."""

    def redirect_request(self, *arguments: Any, **keywords: Any) -> None:
        return None
