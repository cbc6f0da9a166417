"""Checks that must pass before a run sends its first request."""

import asyncio
from collections.abc import Mapping

from evalfleet_backends.registry import validate_target
from evalfleet_scheduler.config.compiler import CompiledExperiment
from evalfleet_scheduler.requests.forecast import forecast_requests
from evalfleet_scheduler.requests.generator import GridRequestGenerator
from evalfleet_schemas.errors import InputError
from evalfleet_schemas.heartbeat import HEARTBEAT_INTERVAL, LEASE_SECONDS, RunStatus
from evalfleet_store.local_store import LocalStore
from evalfleet_store.protocols import Store
from evalfleet_store.response_cache import ResponseCache


async def validate_backends(
    compiled: CompiledExperiment, response_cache: ResponseCache, conflicts: Mapping[str, str]
) -> None:
    """Raise InputError if a model has uncached requests that this process cannot send.

    A model whose responses are all stored needs neither its API key nor its libraries.
    `conflicts` holds further reasons not to send requests, by binding name.
    """
    errors_by_binding = dict(conflicts)
    for name, binding in compiled.grid.bindings.items():
        try:
            validate_target(binding.target, compiled.provider_settings)
        except InputError as error:
            errors_by_binding[name] = str(error)
    if not errors_by_binding:
        return
    request_generator = GridRequestGenerator(compiled.grid, response_cache, is_dry_run=True)
    store = LocalStore(response_cache)
    async for name, requests, cached_keys in forecast_requests(request_generator, store):
        if name in errors_by_binding and len(cached_keys) < len(requests):
            raise InputError(f"model {name}: {errors_by_binding[name]}")


async def ensure_no_live_run(status: RunStatus, store: Store) -> None:
    """Raise InputError if another run of the experiment is sending requests outside batches.

    That run would send the requests that this one puts in a batch. The check is repeated for the
    length of a lease, so that the heartbeat of a run that was just killed can expire.
    """
    for _ in range(int(LEASE_SECONDS / HEARTBEAT_INTERVAL) + 2):
        runs = await store.list_heartbeats(RunStatus)
        if not any(run.name == status.name and not run.uses_batch_api for run in runs):
            return
        await asyncio.sleep(HEARTBEAT_INTERVAL)
    raise InputError("--batch: another run of this experiment is making live calls; stop it first")
