"""Resolves a local model's name to a fixed revision of its weights, and validates them."""

import hashlib
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

lazy from huggingface_hub import hf_hub_download, try_to_load_from_cache

from evalfleet_schemas.errors import InputError
from evalfleet_schemas.requests import Target

MISSING_EXTRA_MESSAGE = "needs the `local` extra: run `pip install '.[local]'` in the checkout"
# Modules that no text computation here runs, and that checkpoints often omit.
_UNUSED_MODULES = {
    "pooler",
    "audio_tower",
    "multi_modal_projector",
    "vision_model",
    "vision_tower",
    "visual",
}
_HASHED_SUFFIXES = (".json", ".safetensors", ".model", ".txt", ".jinja")


def resolve_revision(name: str, directory: Path) -> tuple[str, str]:
    """Return a directory and its hash, or a hub id (`org/name[@revision]`) and its commit."""
    path = directory / Path(name).expanduser()
    if (path / "config.json").is_file():
        return str(path.resolve()), _hash_model_directory(path)

    repository, _, revision = name.partition("@")
    try:
        # Prefer the downloaded commit, so that a run is reproducible and works offline.
        config = try_to_load_from_cache(repository, "config.json", revision=revision or None)
        if not isinstance(config, str):
            config = hf_hub_download(repository, "config.json", revision=revision or None)
    except Exception as error:  # the hub client has no common base for its errors
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"{name!r} is neither a model directory nor on the Hugging Face hub: {reason}"
        ) from None
    return repository, Path(config).parent.name


def validate_local_target(target: Target) -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise InputError(f"{target.id} {MISSING_EXTRA_MESSAGE}")
    if target.revision.startswith("sha256:") and not Path(target.model, "config.json").is_file():
        raise InputError(f"the model directory {target.model} has no config.json on this machine")


def check_missing_weights(names: Iterable[str], architecture: str) -> None:
    """Raise InputError if a weight that is used is in `names`: it is randomly initialized."""
    missing_names = sorted(name for name in names if _UNUSED_MODULES.isdisjoint(name.split(".")))
    if missing_names:
        raise InputError(
            f"the checkpoint lacks {len(missing_names)} of the weights of {architecture}, such as "
            f"{missing_names[0]}; it is incomplete, or was trained for another task"
        )


def build_load_options(target: Target) -> dict[str, Any]:
    """Return `from_pretrained` options that pin the revision and disable remote code."""
    is_directory = target.revision.startswith("sha256:")
    if is_directory and _hash_model_directory(Path(target.model)) != target.revision:
        raise InputError(
            f"{target.model} has different weights here than on the scheduler's machine"
        )
    return {"revision": None if is_directory else target.revision, "trust_remote_code": False}


def _hash_model_directory(directory: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(directory.iterdir()):
        if path.suffix in _HASHED_SUFFIXES and path.is_file():
            with path.open("rb") as file:
                digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{digest.hexdigest()}"
