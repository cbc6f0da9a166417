"""Downloads data files from a URL or the Hugging Face hub, and caches them on disk."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

lazy import httpx
lazy from huggingface_hub import hf_hub_download, list_repo_files, try_to_load_from_cache
lazy from rich.console import Console
lazy from rich.markup import escape
lazy from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

from evalfleet_scheduler.datasets.files import check_file_size
from evalfleet_schemas.errors import InputError
from evalfleet_store.response_cache import get_data_directory

_HUB_ADDRESS = re.compile(r"hf://(datasets/)?([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)")


class _HubFile(NamedTuple):
    repository: str
    path: str
    options: dict[str, Any]  # keyword arguments of the hub client's functions


def is_remote_path(address: str) -> bool:
    return bool(re.match(r"(https?|hf)://", address))


def fetch_remote_file(address: str, sha256: str | None) -> Path:
    """Return the path of a local copy of `address`, downloading it unless it is cached."""
    if address.startswith("hf://"):
        with _resolve_hub_address(address) as file:
            cached_path = try_to_load_from_cache(file.repository, file.path, **file.options)
            if isinstance(cached_path, str):
                return Path(cached_path)
            return Path(hf_hub_download(file.repository, file.path, **file.options))
    file_name = hashlib.sha256(f"{address} {sha256}".encode()).hexdigest()[:32]
    path = get_data_directory() / "downloads" / file_name
    if not path.exists():
        _download_url(address, path, sha256)
    return path


def list_hub_files(address: str) -> list[str]:
    """Return the addresses of all files in the hub repository that `address` is in."""
    with _resolve_hub_address(address) as file:
        prefix = address.removesuffix(file.path)
        return [prefix + path for path in list_repo_files(file.repository, **file.options)]


def verify_sha256(actual_sha256: str, expected_sha256: str | None, name: str) -> None:
    if expected_sha256 and actual_sha256 != expected_sha256.lower():
        raise InputError(f"{name}: its SHA-256 is {actual_sha256}, not {expected_sha256}")


@contextmanager
def _resolve_hub_address(address: str) -> Iterator[_HubFile]:
    """Parse an hf:// address, and convert exceptions in the block to InputError."""
    match = _HUB_ADDRESS.fullmatch(address)
    if not match:
        raise InputError(f"{address}: expected hf://datasets/OWNER/NAME[@REVISION]/FILE")
    dataset_prefix, repository, revision, path = match.groups()
    options = {"repo_type": "dataset" if dataset_prefix else None, "revision": revision}
    try:
        yield _HubFile(repository, path, options)
    except Exception as error:  # the hub client's exceptions have no common base class
        raise InputError(f"{address}: {' '.join(str(error).split())[:300]}") from None


def _download_url(url: str, path: Path, sha256: str | None) -> None:
    """Stream `url` to a temporary file, and rename it to `path` once it is verified."""
    temporary_path = path.with_suffix(f".{os.getpid()}")
    digest = hashlib.sha256()
    progress_columns = "{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            httpx.stream("GET", url, follow_redirects=True, timeout=60) as response,
            temporary_path.open("wb") as file,
            Progress(*progress_columns, console=Console(stderr=True)) as progress,
        ):
            if response.is_error:
                raise InputError(f"{url}: HTTP {response.status_code}")
            size_bytes = int(response.headers.get("content-length", 0))
            check_file_size(size_bytes, url)
            task = progress.add_task(
                escape(Path(response.url.raw_path.decode()).name[:40]), total=size_bytes or None
            )
            for chunk in response.iter_bytes():
                digest.update(chunk)
                file.write(chunk)
                check_file_size(file.tell(), url)
                progress.update(task, completed=response.num_bytes_downloaded)
        if "text/html" in response.headers.get("content-type", "") and not sha256:
            raise InputError(f"{url}: this is a web page; give the address of the raw file")
        verify_sha256(digest.hexdigest(), sha256, url)
        temporary_path.replace(path)
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        raise InputError(f"{url}: cannot be downloaded: {error}") from None
    finally:
        temporary_path.unlink(missing_ok=True)
