"""The statuses that runs and workers publish as heartbeats, and their timing."""

import os
import re
import secrets
import socket

from pydantic import BaseModel, ConfigDict, ValidationError

from evalfleet_schemas.requests import PROTOCOL_VERSION, ModelBinding
from evalfleet_schemas.spend import SpendLimit

LEASE_SECONDS = 8.0  # a run or worker without a heartbeat for this long counts as dead
HEARTBEAT_INTERVAL = 0.25  # seconds

# A run is nearly done when at most this many requests are left, or 1/20 of them if that is more.
_NEARLY_DONE_REQUEST_COUNT = 64
_NEARLY_DONE_DIVISOR = 20


class StatusModel(BaseModel):
    model_config = ConfigDict(defer_build=True)


class ConsumerStatus(StatusModel):
    """The status of one worker's consumer of one queue."""

    model: str
    in_flight: int = 0
    answered: int = 0
    retries: dict[str, int] = {}  # by error summary
    current_error: str | None = None  # an ongoing outage or exhausted quota


class ServeError(StatusModel):
    """Why a worker does not serve a model binding for a run."""

    message: str
    # True if a request failed, and False if the worker is not configured for the model.
    was_attempted: bool = False
    is_spend_limit: bool = False
    is_model_change: bool = False
    is_key_missing: bool = False


class Heartbeat(StatusModel):
    id: str
    protocol: int = PROTOCOL_VERSION


# The names of these two classes are stored in Redis keys and SQLite rows, so they must not change.
class WorkerStatus(Heartbeat):
    consumers: dict[str, ConsumerStatus] = {}  # by queue
    serve_errors: dict[str, dict[str, ServeError]] = {}  # by run id, then binding id
    active_run_ids: set[str] = set()  # runs for which it may still send or finish a request


class RunStatus(Heartbeat):
    name: str = ""
    bindings: list[ModelBinding] = []  # the active ones: workers drop the chunks of any other
    uses_batch_api: bool = False
    spend_limit: SpendLimit = SpendLimit()
    total: int = 0
    cached: int = 0
    executed: int = 0
    failed: int = 0

    @property
    def done(self) -> int:
        return self.cached + self.executed + self.failed

    @property
    def is_nearly_done(self) -> bool:
        """Whether some requests have succeeded, and few are left."""
        succeeded_count = self.cached + self.executed
        max_remaining = max(_NEARLY_DONE_REQUEST_COUNT, self.total // _NEARLY_DONE_DIVISOR)
        return succeeded_count > 0 and self.total - self.done <= max_remaining


def parse_heartbeat[H: Heartbeat](status_class: type[H], text: str | bytes) -> H | None:
    """Parse a status, or return None if it is invalid.

    A status of another protocol version keeps only its `id` and `protocol`.
    """
    try:
        envelope = Heartbeat.model_validate_json(text)
        if envelope.protocol == PROTOCOL_VERSION:
            return status_class.model_validate_json(text)
        return status_class(id=envelope.id, protocol=envelope.protocol)
    except ValidationError:
        return None


def generate_process_id() -> str:
    host = re.sub(r"[^A-Za-z0-9]+", "-", socket.gethostname())[:30]
    return f"{host}-{os.getpid()}-{secrets.token_hex(3)}"
