"""Cache keys. They must be stable across versions: a change invalidates stored responses."""

import hashlib
import json
from collections.abc import Callable, Sequence

from evalfleet_schemas.messages import Message, serialize_for_key
from evalfleet_schemas.requests import ModelBinding

KEY_VERSION = 1  # incrementing it would orphan every stored response

type KeyFunction = Callable[[Sequence[Message]], str]


def make_key_function(binding: ModelBinding, seed: int, fresh_tag: str | None) -> KeyFunction:
    """Return a function from a request's messages to its cache key."""
    settings = [
        KEY_VERSION,
        binding.kind,
        binding.target.identity,
        binding.canonical_params,
        binding.get_sampling_seed(seed),
        fresh_tag,
    ]
    settings_digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())

    def compute_key(messages: Sequence[Message]) -> str:
        digest = settings_digest.copy()
        for encoded_message in serialize_for_key(messages):
            digest.update(encoded_message)
        return digest.hexdigest()[:32]

    return compute_key


def compute_training_key(compute_key: KeyFunction, training_payload: str) -> str:
    """Return the key of a baseline's training request, whose payload is hashed as one message."""
    return compute_key([("user", training_payload)])
