"""Enumerates the requests that a run would make, without sending any."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from evalfleet_scheduler.requests.generator import GridRequestGenerator
from evalfleet_schemas.requests import ModelBinding, Request
from evalfleet_store.protocols import Store

_BATCH_SIZE = 512


class ForecastBatch(NamedTuple):
    binding_name: str
    requests: list[Request]
    cached_keys: set[str]


async def forecast_requests(
    request_generator: GridRequestGenerator, store: Store
) -> AsyncIterator[ForecastBatch]:
    """Yield every request of a dry-run generator, in batches.

    A missing response is replaced by a placeholder, so requests that depend on it are estimates.
    """
    has_progressed = True
    while has_progressed:
        has_progressed = False
        initial_marker = request_generator.progress_marker
        for name, binding in request_generator.bindings.items():
            # A baseline's request holds its whole training set.
            batch_size = 1 if binding.kind == "fit" else _BATCH_SIZE
            requests = request_generator.take_ready_requests(name, batch_size)
            if not requests:
                continue
            has_progressed = True
            keys = [request.key for request in requests]
            cached_keys = await store.find_cached_keys(keys)
            cached_keys -= set(request_generator.find_incomplete_responses(name, cached_keys))
            yield ForecastBatch(name, requests, cached_keys)
            request_generator.record_results(name, list(cached_keys), {})
            missing_keys = [key for key in keys if key not in cached_keys]
            request_generator.record_placeholders(name, missing_keys)
        has_progressed = has_progressed or request_generator.progress_marker != initial_marker


def get_throughput_key(binding: ModelBinding) -> str:
    """Return the cache's metadata key for the requests per second of a model's last run."""
    return f"pace {binding.id}"
