"""`ResponseWriter`, which buffers a worker's results and writes them to the store in groups."""

import asyncio
from collections import defaultdict

from evalfleet_schemas.errors import StoreUnavailableError
from evalfleet_store.protocols import Store, retry_until_available


class ResponseWriter:
    """Each `write_` method returns a future that completes once the result is in the store."""

    def __init__(self, store: Store) -> None:
        self.is_stalled = False  # a write is waiting for the store to become available
        self._store = store
        # by run id, then cache key
        self._responses: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._errors: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._flush_futures: list[asyncio.Future[None]] = []
        self._wake_event = asyncio.Event()

    def write_response(self, run_id: str, key: str, response_json: str) -> asyncio.Future[None]:
        self._responses[run_id][key] = response_json
        return self._create_flush_future()

    def write_failure(self, run_id: str, key: str, error_message: str) -> asyncio.Future[None]:
        self._errors[run_id][key] = error_message
        return self._create_flush_future()

    def _create_flush_future(self) -> asyncio.Future[None]:
        future = asyncio.get_running_loop().create_future()
        self._flush_futures.append(future)
        self._wake_event.set()
        return future

    async def run(self) -> None:
        """Flush the buffer whenever it has results, until cancelled."""
        while True:
            await self._wake_event.wait()
            self._wake_event.clear()
            responses, self._responses = self._responses, defaultdict(dict)
            errors, self._errors = self._errors, defaultdict(dict)
            futures, self._flush_futures = self._flush_futures, []
            for run_id in {*responses, *errors}:
                await self._save_with_retries(run_id, responses[run_id], errors[run_id])
            for future in futures:
                if not future.done():
                    future.set_result(None)

    async def _save_with_retries(
        self, run_id: str, responses: dict[str, str], errors_by_key: dict[str, str]
    ) -> None:
        async def save_results() -> None:
            try:
                await self._store.save_results(run_id, responses, errors_by_key)
            except StoreUnavailableError:
                self.is_stalled = True
                raise

        await retry_until_available(save_results)
        self.is_stalled = False
