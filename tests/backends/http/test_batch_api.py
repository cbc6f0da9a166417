"""The batch client's connections. tests/e2e/execution/test_batches.py covers its requests."""

import socket

import pytest

from evalfleet_backends.http import batch_api
from evalfleet_backends.http.credentials import ProviderSettings
from evalfleet_backends.http.keep_alive import enable_keep_alive
from evalfleet_backends.http.providers import create_provider_api


@pytest.mark.anyio
async def test_batch_connections_have_tcp_keep_alive(mock_api, monkeypatch):
    keep_alive_flags = []

    def record_keep_alive(connection):
        enable_keep_alive(connection)
        keep_alive_flags.append(connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))

    monkeypatch.setattr(batch_api, "enable_keep_alive", record_keep_alive)
    endpoint = ProviderSettings({"OPENAI_BASE_URL": mock_api.url}).get_endpoint("openai")
    client = create_provider_api(endpoint.provider).create_batch_api(endpoint)
    assert [batch_id async for batch_id in client.find_candidate_batches("name", 1, 0)] == []
    await client.close()
    assert len(keep_alive_flags) == 1 and keep_alive_flags[0]
