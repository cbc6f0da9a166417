"""OpenAI's Batch API: requests are uploaded as a JSON Lines file."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

from evalfleet_backends.errors import BackendError
from evalfleet_backends.http.batch_api import (
    BatchApi,
    BatchNotCreatedError,
    BatchOutput,
    BatchResultLine,
    get_resource_id,
    retry_malformed_response,
)

_QUEUE_QUOTA_ERROR = "token_limit_exceeded"  # the limit on tokens in all of a user's open batches


class OpenAIBatchApi(BatchApi):
    max_requests = 50_000
    max_bytes = 195_000_000
    _CHAT_PATH = "/v1/chat/completions"

    def build_request_line(self, custom_id: str, body: dict[str, Any]) -> dict[str, Any]:
        return {"custom_id": custom_id, "method": "POST", "url": self._CHAT_PATH, "body": body}

    async def _post_batch(self, name: str, request_lines: Sequence[bytes]) -> Any:
        upload = {"file": (f"evalfleet-{name}.jsonl", b"\n".join(request_lines))}
        try:
            file = await self._request_json(
                "POST", "files", data={"purpose": "batch"}, files=upload
            )
            with retry_malformed_response():
                file_id = get_resource_id(file)
        except BackendError as error:  # the file may exist, but no batch does
            raise BatchNotCreatedError(
                error.action, error.code, error.detail, error.retry_after, status=error.status
            ) from None
        batch = {"input_file_id": file_id, "endpoint": self._CHAT_PATH, "completion_window": "24h"}
        return await self._request_json(
            "POST", "batches", json=batch | {"metadata": {"evalfleet": name}}
        )

    async def _list_candidates(
        self, name: str, request_count: int, created_after: float
    ) -> AsyncIterator[Any]:
        async for batch in self._list_batches("batches", "after"):
            if batch["created_at"] < created_after:
                return
            if (batch.get("metadata") or {}).get("evalfleet") == name:
                yield batch

    async def _poll_batch(self, batch_id: str) -> BatchOutput | None:
        batch = await self._request_json("GET", f"batches/{batch_id}")
        if batch["status"] not in ("completed", "failed", "expired", "cancelled"):
            return None
        file_ids = filter(None, (batch.get("output_file_id"), batch.get("error_file_id")))
        result_paths = [f"files/{file_id}/content" for file_id in file_ids]
        if batch["status"] != "failed":
            return BatchOutput(result_paths)
        errors = (batch.get("errors") or {}).get("data") or [{"code": "no cause given"}]
        message = f"{errors[0].get('code')}: {errors[0].get('message')}"
        is_over_quota = _QUEUE_QUOTA_ERROR in message
        return BatchOutput(result_paths, self._endpoint.redact_secrets(message), is_over_quota)

    def _parse_result_line(self, result: Any) -> BatchResultLine:
        custom_id = get_resource_id(result, "custom_id")
        if response := result.get("response"):
            return BatchResultLine(custom_id, int(response["status_code"]), response.get("body"))
        return BatchResultLine(custom_id, 0, result["error"]["code"].removeprefix("batch_"))
