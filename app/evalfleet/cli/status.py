"""`evalfleet status`: the active runs, workers, queues and rate limits in a store."""

from collections.abc import Iterator, Sequence
from typing import Any

from evalfleet.cli.terminal import format_table
from evalfleet_schemas.heartbeat import RunStatus, WorkerStatus
from evalfleet_schemas.requests import PROTOCOL_VERSION
from evalfleet_store.protocols import Store
from evalfleet_worker.rate_limit.state import METERS, PRIVATE_KEY_PREFIX, RateLimitState

_USAGE_WINDOW_SECONDS = 10  # over which rate-limit usage is averaged
_ALWAYS_LISTED_METERS = "rpm", "tpm"

type StatusRow = dict[str, Any]


async def get_status(store: Store) -> dict[str, list[StatusRow]]:
    """Return the status tables by name. All keys are part of `status --json`."""
    runs = await store.list_heartbeats(RunStatus)
    workers = await store.list_heartbeats(WorkerStatus)
    rate_limit_states, now = await store.read_states()
    return {
        "runs": [
            {"name": run.name, "id": run.id, "done": run.done}
            | run.model_dump(include={"total", "cached", "failed"})
            for run in runs
        ],
        "workers": [row for worker in workers for row in _iter_worker_rows(worker)],
        "queues": await _list_queue_rows(store, runs, workers),
        "budgets": [
            row
            for key, state_json in rate_limit_states.items()
            for row in _iter_rate_limit_rows(key, RateLimitState.from_json(state_json, now), now)
        ],
    }


async def _list_queue_rows(
    store: Store, runs: Sequence[RunStatus], workers: Sequence[WorkerStatus]
) -> list[StatusRow]:
    targets = {
        binding.target.queue_name: binding.target for run in runs for binding in run.bindings
    }
    rows = []
    for queue_name, target in targets.items():
        rows.append(
            {
                "model": target.id,
                "endpoint": target.endpoint,
                "waiting_chunks": await store.queue.get_queue_depth(queue_name),
                "workers": sum(queue_name in worker.consumers for worker in workers),
            }
        )
    return rows


def _iter_worker_rows(worker: WorkerStatus) -> Iterator[StatusRow]:
    """Yield a row per queue that the worker consumes and per error, or a single idle row."""
    base_row = {"id": worker.id, "model": None, "in_flight": 0, "answered": 0, "retries": 0}
    for consumer in worker.consumers.values():
        yield base_row | {
            "model": consumer.model,
            "in_flight": consumer.in_flight,
            "answered": consumer.answered,
            "retries": sum(consumer.retries.values()),
            "state": consumer.current_error or "serving",
        }
    error_messages = {
        error.message for errors in worker.serve_errors.values() for error in errors.values()
    }
    for error_message in sorted(error_messages):
        yield base_row | {"state": f"not serving: {error_message}"}
    if not worker.consumers and not error_messages:
        is_compatible = worker.protocol == PROTOCOL_VERSION
        yield base_row | {"state": "idle" if is_compatible else "incompatible version"}


def _iter_rate_limit_rows(key: str, state: RateLimitState, now: float) -> Iterator[StatusRow]:
    """Yield each meter's recent usage per minute, if this is a shared rate limit that is in use."""
    has_active_client = any(lease.expires_at > now for lease in state.clients.values())
    if key.startswith(PRIVATE_KEY_PREFIX) or not has_active_client:
        return
    limits = state.get_effective_limits()
    window_end = int(now)
    window_start = max(window_end - _USAGE_WINDOW_SECONDS, int(state.started_at) + 1)
    window_start = min(window_start, window_end - 1)
    for meter in METERS:
        if meter in limits or meter in _ALWAYS_LISTED_METERS:
            usage = state.sum_usage(meter, window_start, window_end)
            usage_per_minute = 60 * usage / (window_end - window_start)
            limit = limits.get(meter)
            yield {
                "budget": key,
                "meter": meter,
                "rate": round(usage_per_minute),
                "limit": limit and round(limit),
                "used": limit and round(usage_per_minute / limit, 3),
            }


def format_status(status: dict[str, list[StatusRow]]) -> Iterator[str]:
    for title, rows in status.items():
        if rows:
            header = [column.replace("_", " ") for column in rows[0]]
            table = format_table(header, [map(_format_value, row.values()) for row in rows])
            yield f"{title.capitalize()}\n{table}\n"
        elif title in ("runs", "workers"):
            yield f"No {title}."


def _format_value(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.0%}"
    if isinstance(value, int):
        return f"{value:,}"
    return value or "-"
