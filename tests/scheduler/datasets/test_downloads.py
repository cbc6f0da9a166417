"""Data files at a URL or on the Hugging Face hub."""

import functools
import hashlib
import http.server
import threading
from pathlib import Path

import pytest

from evalfleet_schemas.errors import InputError
from tests.scheduler.datasets.helpers import CSV_TEXT, ROWS, get_columns


class FileRequestHandler(http.server.SimpleHTTPRequestHandler):
    """Serves a directory, with the revision headers of the Hugging Face hub."""

    def end_headers(self):
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", '"abc"')
        super().end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def file_server(tmp_path):
    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(FileRequestHandler, directory=tmp_path)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()


def test_url_is_verified_and_downloaded_once(load_test_dataset, file_server):
    Path("a.csv").write_bytes(CSV_TEXT.encode())
    sha256 = hashlib.sha256(CSV_TEXT.encode()).hexdigest()
    with pytest.raises(InputError, match=f"its SHA-256 is {sha256}"):
        load_test_dataset({"path": f"{file_server}/a.csv", "sha256": "0" * 64})
    with pytest.raises(InputError, match="HTTP 404"):
        load_test_dataset(f"{file_server}/b.csv")
    file = {"path": f"{file_server}/a.csv?raw=1", "sha256": sha256}
    load_test_dataset(file)
    Path("a.csv").unlink()
    assert get_columns(load_test_dataset(file), "input", "gold") == ROWS


def test_hub_file_is_downloaded(project, file_server, tmp_path):
    directory = tmp_path / "datasets/someone/set/resolve/main"
    directory.mkdir(parents=True)
    (project.directory / "test.csv").rename(directory / "rows.csv")
    project.write_experiment(dataset={"test": "hf://datasets/someone/set/rows.csv"})
    project.run_experiment(HF_ENDPOINT=file_server, HF_HOME=str(tmp_path / "hub"))
    assert project.read_answers().height == 20
