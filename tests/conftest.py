"""Fixtures shared by all tests: the mock API, a project directory and a Redis server."""

import gc
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.mock_api.server import MockApiServer
from tests.support.project import Project
from tests.support.redis_server import RedisServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def mock_api():
    # With torch loaded, a full garbage collection blocks the server beyond a request's timeout.
    gc.freeze()
    mock_api = MockApiServer()
    yield mock_api
    mock_api.close()
    gc.unfreeze()


@pytest.fixture
def project(tmp_path, mock_api):
    project = Project(tmp_path / "project", mock_api.url, use_forkserver=True)
    yield project
    project.close()


@pytest.fixture
def in_process_project(project, monkeypatch):
    """Return the project, with its directory and environment applied to this process."""
    monkeypatch.chdir(project.directory)
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("EVALFLEET_REDIS_URL", raising=False)
    return project


@pytest.fixture
def redis_server(tmp_path):
    server = RedisServer(tmp_path / "redis")
    yield server
    server.stop()


@pytest.fixture
def shared_data_directory():
    """Return the directory of third-party datasets, which the repository does not include."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs ../shared/data")
    return directory
