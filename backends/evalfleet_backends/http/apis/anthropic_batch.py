"""Anthropic's Message Batches API."""

from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from typing import Any

from evalfleet_backends.http.batch_api import (
    BatchApi,
    BatchOutput,
    BatchResultLine,
    get_resource_id,
)


class AnthropicBatchApi(BatchApi):
    max_requests = 100_000
    max_bytes = 250_000_000

    def build_request_line(self, custom_id: str, body: dict[str, Any]) -> dict[str, Any]:
        return {"custom_id": custom_id, "params": body}

    async def _post_batch(self, name: str, request_lines: Sequence[bytes]) -> Any:
        content = b'{"requests":[' + b",".join(request_lines) + b"]}"
        headers = {"content-type": "application/json"}
        return await self._request_json(
            "POST", "messages/batches", content=content, headers=headers
        )

    async def _list_candidates(
        self, name: str, request_count: int, created_after: float
    ) -> AsyncIterator[Any]:
        """Match by size: a batch has no metadata, so only its results identify it."""
        async for batch in self._list_batches("messages/batches", "after_id"):
            if datetime.fromisoformat(batch["created_at"]).timestamp() < created_after:
                return
            if sum(batch["request_counts"].values()) == request_count:
                yield batch

    async def _poll_batch(self, batch_id: str) -> BatchOutput | None:
        batch = await self._request_json("GET", f"messages/batches/{batch_id}")
        # Its `results_url` is not followed: the key goes only to the configured endpoint.
        has_ended = batch["processing_status"] == "ended"
        return BatchOutput([f"messages/batches/{batch_id}/results"]) if has_ended else None

    def _parse_result_line(self, result: Any) -> BatchResultLine:
        custom_id = get_resource_id(result, "custom_id")
        outcome = result["result"]
        if body := outcome.get("message") or outcome.get("error"):
            return BatchResultLine(custom_id, 200, body, is_unbilled="message" not in outcome)
        return BatchResultLine(custom_id, 0, outcome["type"])
