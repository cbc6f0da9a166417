"""The mock API's batch endpoints: OpenAI's, including its file endpoints, and Anthropic's."""

import asyncio
import itertools
import json
import random
import re
import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from aiohttp import web

from tests.support.mock_api.billing import MockApiError, RecordedRequest

BATCH_ROUTE = re.compile(
    r"/(files|batches|messages/batches)(?:/([^/]+))?(?:/(content|cancel|results))?$"
)
CHAT_PATH = "/v1/chat/completions"
MESSAGES_PATH = "/v1/messages"
POLL_INTERVAL = 0.01  # seconds
SECONDS_PER_DAY = 86400


class _BatchFormat(NamedTuple):
    """A provider's format and limits for the requests in a batch."""

    path: str
    body_field: str
    custom_id_pattern: str
    max_requests: int
    max_bytes: float


_OPENAI_FORMAT = _BatchFormat(CHAT_PATH, "body", r".+", 50_000, 200e6)
_ANTHROPIC_FORMAT = _BatchFormat(MESSAGES_PATH, "params", r"[A-Za-z0-9_-]{1,64}", 100_000, 256e6)


class BatchResult(NamedTuple):
    custom_id: str
    outcome: str  # Anthropic's terms: "succeeded", "errored", "canceled" or "expired"
    payload: dict | MockApiError | None  # the response body, the error, or None if it never ran


@dataclass
class MockBatch:
    id: str
    is_anthropic: bool
    http_request: web.BaseRequest  # the request that created the batch
    requests: list = field(default_factory=list)  # RecordedRequest objects, in submission order
    custom_ids: list = field(default_factory=list)
    metadata: dict | None = None
    input_file_id: str | None = None
    status: str = "in_progress"  # OpenAI's terms, for both providers
    error: dict | None = None  # set if the entire batch fails
    results: list = field(default_factory=list)  # BatchResult objects
    files: dict = field(default_factory=dict)  # file ids, keyed by "output" and "error"
    times: dict = field(default_factory=lambda: {"created": time.time()})  # timestamps by status

    @property
    def has_ended(self):
        return self.status not in ("validating", "in_progress", "cancelling")

    def set_status(self, status):
        self.status = status
        self.times[status] = time.time()


class _MockApiErrorWithBody(MockApiError):
    def __init__(self, status, error_body):
        self.status = status
        self._error_body = error_body

    def build_body(self, is_anthropic):
        return self._error_body


class MockBatchApi:
    """The batch endpoints of a MockApiServer. Tests configure them through the attributes."""

    def __init__(self, mock_api):
        self.processing_seconds = 0.2
        self.max_requests = self.max_bytes = None  # None: the provider's own limits
        # Takes a RecordedRequest, and returns "expired", (status, message) or None.
        self.request_outcome_hook = None
        # Like MockApiServer.fault_hook, for one batched request. Synchronous, and JSON only.
        self.request_fault_hook = None
        # Takes a new OpenAI batch, and returns (code, message) to fail it, or None.
        self.batch_failure_hook = None
        # Takes a new batch, and may be async. A returned response replaces the normal one.
        self.after_create_hook = None
        # Takes the HTTP method and path, and is otherwise like `after_create_hook`.
        self.fault_hook = None
        self.completed_before_cancel = 0  # the number of requests that a cancelled batch completes
        self.created = []
        self.files = {}  # contents by file id
        self._mock_api = mock_api
        self._id_counter = itertools.count(1)

    async def handle_request(self, request, resource, id, action):
        """Route an HTTP request. The last three arguments are the groups of BATCH_ROUTE."""
        is_anthropic = resource == "messages/batches"
        if response := await _call_hook(self.fault_hook, request.method, request.path):
            return response
        for batch in self.created:
            self._advance_batch(batch)
        try:
            if resource == "files":
                return await self._handle_file_request(request, id, action)
            return await self._handle_batch_request(request, is_anthropic, id, action)
        except MockApiError as error:
            return error.build_response(is_anthropic)

    async def _handle_file_request(self, request, id, action):
        if (request.method, id) == ("POST", None):
            return await self._upload_file(request)
        if id not in self.files:
            raise MockApiError(404, f"No such file: {id}")
        if (request.method, action) == ("GET", "content"):
            return web.Response(body=self.files[id])
        if (request.method, action) == ("DELETE", None):
            del self.files[id]
            return web.json_response({"id": id, "object": "file", "deleted": True})
        raise MockApiError(404, "No such route")

    async def _upload_file(self, request):
        if request.content_type != "multipart/form-data":
            raise MockApiError(400, "Expected multipart/form-data")
        form = {}
        filename = None
        async for form_field in await request.multipart():
            form[form_field.name] = bytearray()
            filename = form_field.filename or filename
            while not form_field.at_eof():
                form[form_field.name] += await form_field.read_chunk(2**18)
        if form.get("purpose") != b"batch":
            raise MockApiError(400, "Expected the purpose 'batch'", "purpose")
        if not form.get("file") or not (filename or "").endswith(".jsonl"):
            raise MockApiError(400, "Expected a .jsonl file that is not empty", "file")
        return web.json_response(
            {
                "id": self._save_file(bytes(form["file"])),
                "object": "file",
                "bytes": len(form["file"]),
                "created_at": int(time.time()),
                "filename": filename,
                "purpose": "batch",
                "status": "processed",
            }
        )

    def _save_file(self, content):
        id = f"file-{next(self._id_counter)}"
        self.files[id] = content
        return id

    async def _handle_batch_request(self, request, is_anthropic, id, action):
        if (request.method, id) == ("POST", None):
            return await self._create_batch(request, is_anthropic)
        batches_by_id = {
            batch.id: batch for batch in self.created[::-1] if batch.is_anthropic == is_anthropic
        }
        if (request.method, id) == ("GET", None):
            return _build_list_page(request, batches_by_id, is_anthropic)
        if not (batch := batches_by_id.get(id)):
            raise MockApiError(404, f"No such batch: {id}")
        if (request.method, action) == ("GET", "results") and is_anthropic:
            if not batch.has_ended:
                raise MockApiError(400, "This batch has no results yet")
            lines = map(_build_anthropic_result_line, batch.results)
            return web.Response(body=_encode_json_lines(lines))
        if (request.method, action) == ("POST", "cancel"):
            if batch.has_ended:
                raise MockApiError(
                    400 if is_anthropic else 409, "Cannot cancel a batch that has ended"
                )
            batch.set_status("cancelling")
        elif (request.method, action) != ("GET", None):
            raise MockApiError(404, "No such route")
        return web.json_response(_serialize_batch(batch))

    async def _create_batch(self, request, is_anthropic):
        content = await request.content.read()
        id = f"{'msgbatch' if is_anthropic else 'batch'}_{next(self._id_counter)}"
        batch = MockBatch(id, is_anthropic, request)
        if is_anthropic:
            self._load_requests(batch, _parse_json_object(content).get("requests"), len(content))
        else:
            self._load_requests_from_file(batch, _parse_json_object(content))
        self.created.append(batch)
        response = web.json_response(_serialize_batch(batch))
        asyncio.get_running_loop().call_later(POLL_INTERVAL, self._poll_batch, batch)
        return await _call_hook(self.after_create_hook, batch) or response

    def _load_requests_from_file(self, batch, body):
        for name, expected in (("endpoint", CHAT_PATH), ("completion_window", "24h")):
            if body.get(name) != expected:
                raise MockApiError(400, f"Expected the {name} {expected!r}", name)
        batch.input_file_id = body.get("input_file_id")
        batch.metadata = body.get("metadata")
        metadata_items = (batch.metadata or {}).items()
        if len(metadata_items) > 16 or any(
            len(key) > 64 or not isinstance(value, str) or len(value) > 512
            for key, value in metadata_items
        ):
            raise MockApiError(400, "Invalid metadata", "metadata")
        if (content := self.files.get(batch.input_file_id)) is None:
            raise MockApiError(400, f"No such file: {batch.input_file_id}", "input_file_id")
        batch.status = "validating"
        try:
            self._load_requests(
                batch, [_parse_json_object(line) for line in content.splitlines()], len(content)
            )
            failure = self.batch_failure_hook and self.batch_failure_hook(batch)
        except MockApiError as error:
            failure = error.code, error.message
        if failure:
            code, message = failure
            batch.error = {"code": code, "message": message, "line": None, "param": None}

    def _load_requests(self, batch, entries, size_bytes):
        """Validate the submitted `entries`, and add them to `batch`."""
        batch_format = _ANTHROPIC_FORMAT if batch.is_anthropic else _OPENAI_FORMAT
        max_bytes = batch_format.max_bytes if self.max_bytes is None else self.max_bytes
        max_requests = batch_format.max_requests if self.max_requests is None else self.max_requests
        if size_bytes > max_bytes:
            raise MockApiError(413, "The batch is too large", code="file_too_large")
        if not entries or not isinstance(entries, list):
            raise MockApiError(400, "The batch has no requests", code="empty_file")
        if len(entries) > max_requests:
            raise MockApiError(400, "The batch has too many requests", code="too_many_tasks")
        for entry in entries:
            _validate_entry(entry, batch_format)
            batch.custom_ids.append(entry["custom_id"])
            batch.requests.append(
                RecordedRequest(
                    path=batch_format.path,
                    headers=batch.http_request.headers,
                    body=entry[batch_format.body_field],
                    received_at=time.monotonic(),
                    http_request=batch.http_request,
                    mock_api=self._mock_api,
                    is_batched=True,
                )
            )
        if len(set(batch.custom_ids)) < len(entries):
            raise MockApiError(400, "Each custom_id must be unique", code="duplicate_custom_id")
        if (
            not batch.is_anthropic
            and len({request.body.get("model") for request in batch.requests}) > 1
        ):
            raise MockApiError(400, "A batch may ask only one model", code="mismatched_model")

    def _poll_batch(self, batch):
        self._advance_batch(batch)
        if not batch.has_ended:
            asyncio.get_running_loop().call_later(POLL_INTERVAL, self._poll_batch, batch)

    def _advance_batch(self, batch):
        if batch.status == "validating" or (batch.error and not batch.has_ended):
            batch.set_status("failed" if batch.error else "in_progress")
        if batch.status == "cancelling":
            self._finish_batch(batch, "cancelled", self.completed_before_cancel)
        elif (
            not batch.has_ended and time.time() - batch.times["created"] >= self.processing_seconds
        ):
            self._finish_batch(batch, "completed", len(batch.requests))

    def _finish_batch(self, batch, status, completed_count):
        """Run the first `completed_count` requests, cancel the rest, and publish the results."""
        batch.set_status(status)
        for index, (id, request) in enumerate(zip(batch.custom_ids, batch.requests, strict=True)):
            if index < completed_count:
                batch.results.append(BatchResult(id, *self._run_request(request)))
            else:
                batch.results.append(BatchResult(id, "canceled", None))
        random.Random(0).shuffle(batch.results)
        if status == "completed" and any(result.outcome == "expired" for result in batch.results):
            del batch.times[status]
            batch.set_status("expired")
        if not batch.is_anthropic:
            self._write_result_files(batch)

    def _write_result_files(self, batch):
        successes = [result for result in batch.results if result.outcome == "succeeded"]
        failures = [result for result in batch.results if result.outcome != "succeeded"]
        for name, results in (("output", successes), ("error", failures)):
            if results:
                lines = map(_build_openai_result_line, results)
                batch.files[name] = self._save_file(_encode_json_lines(lines))

    def _run_request(self, request):
        """Return the outcome and the payload of a BatchResult."""
        required_fields = ["model", "messages"]
        if request.is_anthropic:
            required_fields.append("max_tokens")
        try:
            for name in required_fields:
                if not request.body.get(name):
                    raise MockApiError(400, f"{name} is required", name)
            outcome = self.request_outcome_hook and self.request_outcome_hook(request)
            if outcome == "expired":
                return "expired", None
            if outcome:
                raise MockApiError(*outcome)
            response = self.request_fault_hook and self.request_fault_hook(request)
            if response is None:
                return "succeeded", self._mock_api.bill_and_build_body(request)
            if response.status != 200:
                raise _MockApiErrorWithBody(response.status, json.loads(response.body))
            return "succeeded", json.loads(response.body)
        except MockApiError as error:
            return "errored", error


def _validate_entry(entry, batch_format):
    id = entry.get("custom_id")
    body_field = batch_format.body_field
    if not isinstance(id, str) or not re.fullmatch(batch_format.custom_id_pattern, id):
        raise MockApiError(400, f"Invalid custom_id: {id!r}", code="invalid_custom_id")
    if not isinstance(entry.get(body_field), dict):
        raise MockApiError(400, f"{id} has no {body_field}", code="missing_required_parameter")
    route = entry.get("method"), entry.get("url")
    if batch_format is _OPENAI_FORMAT and route != ("POST", CHAT_PATH):
        raise MockApiError(400, f"{id} is not a POST to {CHAT_PATH}", code="invalid_url")


async def _call_hook(hook, *arguments):
    """Call an optional, possibly async hook, and return its result if that is a response."""
    response = hook and hook(*arguments)
    if asyncio.iscoroutine(response):
        response = await response
    return response if isinstance(response, web.StreamResponse) else None


def _parse_json_object(content):
    try:
        if isinstance(parsed := json.loads(content), dict):
            return parsed
    except ValueError:
        pass
    raise MockApiError(400, "Expected a JSON object", code="invalid_json_line")


def _encode_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _build_list_page(request, batches_by_id, is_anthropic):
    ids = list(batches_by_id)
    limit = request.query.get("limit", "20")
    if not limit.isdecimal() or not 1 <= int(limit) <= (1000 if is_anthropic else 100):
        raise MockApiError(400, f"Invalid limit: {limit}", "limit")
    if cursor := request.query.get("after_id" if is_anthropic else "after"):
        if cursor not in batches_by_id:
            raise MockApiError(400, f"No such batch: {cursor}")
        ids = ids[ids.index(cursor) + 1 :]
    page_ids = ids[: int(limit)]
    page = {
        "data": [_serialize_batch(batches_by_id[id]) for id in page_ids],
        "first_id": page_ids[0] if page_ids else None,
        "last_id": page_ids[-1] if page_ids else None,
        "has_more": len(page_ids) < len(ids),
    }
    return web.json_response(page if is_anthropic else page | {"object": "list"})


def _serialize_batch(batch):
    outcome_counts = Counter(result.outcome for result in batch.results)
    serialize = _serialize_anthropic_batch if batch.is_anthropic else _serialize_openai_batch
    return serialize(batch, outcome_counts)


def _serialize_openai_batch(batch, outcome_counts):
    times = batch.times | {"expires": batch.times["created"] + SECONDS_PER_DAY}
    has_failed = batch.status == "failed"
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": CHAT_PATH,
        "completion_window": "24h",
        "status": batch.status,
        "errors": {"object": "list", "data": [batch.error]} if has_failed else None,
        "input_file_id": batch.input_file_id,
        "output_file_id": batch.files.get("output"),
        "error_file_id": batch.files.get("error"),
        "metadata": batch.metadata,
        "request_counts": {
            "total": len(batch.requests) if "in_progress" in times else 0,
            "completed": outcome_counts["succeeded"],
            "failed": outcome_counts.total() - outcome_counts["succeeded"],
        },
    } | {f"{name}_at": int(timestamp) for name, timestamp in times.items()}


def _serialize_anthropic_batch(batch, outcome_counts):
    def format_timestamp(timestamp):
        return timestamp and datetime.fromtimestamp(timestamp, UTC).isoformat().replace(
            "+00:00", "Z"
        )

    pending_status = "canceling" if batch.status == "cancelling" else "in_progress"
    results_url = f"{batch.http_request.url.with_query(None)}/{batch.id}/results"
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": "ended" if batch.has_ended else pending_status,
        "request_counts": {"processing": len(batch.requests) - outcome_counts.total()}
        | {
            outcome: outcome_counts[outcome]
            for outcome in ("succeeded", "errored", "canceled", "expired")
        },
        "created_at": format_timestamp(batch.times["created"]),
        "expires_at": format_timestamp(batch.times["created"] + SECONDS_PER_DAY),
        "ended_at": format_timestamp(batch.times[batch.status]) if batch.has_ended else None,
        "cancel_initiated_at": format_timestamp(batch.times.get("cancelling")),
        "archived_at": None,
        "results_url": results_url if batch.has_ended else None,
    }


def _build_openai_result_line(result):
    id, outcome, payload = result
    line = {"id": "batch_req_1", "custom_id": id, "response": None, "error": None}
    if payload is None:
        code = "batch_expired" if outcome == "expired" else "batch_cancelled"
        return line | {"error": {"code": code, "message": "The batch ended before this was run"}}
    if outcome == "errored":
        status, body = payload.status, payload.build_body(is_anthropic=False)
    else:
        status, body = 200, payload
    return line | {"response": {"status_code": status, "request_id": "req_1", "body": body}}


def _build_anthropic_result_line(result):
    fields = {"type": result.outcome}
    if result.outcome == "succeeded":
        fields["message"] = result.payload
    elif result.outcome == "errored":
        fields["error"] = result.payload.build_body(is_anthropic=True)
    return {"custom_id": result.custom_id, "result": fields}
