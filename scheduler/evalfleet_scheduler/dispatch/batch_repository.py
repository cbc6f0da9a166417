"""A source's open batches, as this machine's archive and the fleet know them."""

import json

from pydantic import BaseModel

from evalfleet_schemas.requests import ModelBinding
from evalfleet_schemas.spend import Ledger, LedgerEntry, Spend, make_ledger_merger
from evalfleet_store.local_store import LocalStore
from evalfleet_store.protocols import Store
from evalfleet_store.response_cache import ResponseCache


class BatchRecord(BaseModel, defer_build=True):
    name: str
    keys: list[str]
    ledger: str
    ceiling: Spend
    max_request_ceiling: Spend | None = None  # of any one request; absent in older records
    began: float
    sending: float = 0  # when its sender was last known to be at it
    id: str | None = None
    sure: bool = False  # that the id is this batch's
    strangers: list[str] = []  # ids that turned out not to be

    def compute_max_spend(self, request_count: int) -> Spend:
        """Return an upper bound on the cost of any `request_count` of the batch's requests."""
        bound = Spend().add(self.max_request_ceiling or self.ceiling, request_count)
        return Spend(*map(min, bound, self.ceiling, strict=True))


class BatchRepository:
    def __init__(self, binding: ModelBinding, store: Store, response_cache: ResponseCache) -> None:
        self.open_batches: dict[str, BatchRecord] = {}
        self.batched_keys: set[str] = set()  # their keys
        self._store, self._response_cache, self._prefix = (
            store,
            response_cache,
            f"batch {binding.id} ",
        )
        self._closed: set[str] = set()

    async def sync_records(self) -> bool:
        """Take in what other runs have recorded, here or on the fleet. False if none is open."""
        for name, text in (await self._update_shared_records({})).items():
            if name not in self._closed and not self._response_cache.scan_metadata(
                self._prefix + name
            ):
                self._response_cache.set_metadata(self._prefix + name, text)
        self.load_local_records()
        return bool(self.open_batches)

    def load_local_records(self) -> None:
        for note, text in self._response_cache.scan_metadata(self._prefix).items():
            if (name := note.removeprefix(self._prefix)) not in self.open_batches:
                self.open_batches[name] = BatchRecord.model_validate_json(text)
                self.batched_keys.update(self.open_batches[name].keys)

    def save_record(self, record: BatchRecord) -> None:
        self._response_cache.set_metadata(self._prefix + record.name, record.model_dump_json())
        self.open_batches[record.name] = record
        self.batched_keys.update(record.keys)

    async def publish_record(self, record: BatchRecord) -> None:
        self.save_record(record)
        await self._update_shared_records({record.name: record.model_dump_json()})

    async def get_last_send_time(self, record: BatchRecord) -> float:
        texts = [*self._response_cache.scan_metadata(self._prefix + record.name).values()]
        texts += filter(None, [(await self._update_shared_records({})).get(record.name)])
        return max(
            [record.began, *(BatchRecord.model_validate_json(text).sending for text in texts)]
        )

    async def close_batch(self, record: BatchRecord, spent: Spend, held: Spend) -> None:
        settled = Ledger(entries={record.name: LedgerEntry(1, spent, held)})
        for store in (LocalStore(self._response_cache), self._store):
            await store.update_state(record.ledger, make_ledger_merger(settled))
        await self._update_shared_records({record.name: None})
        self._response_cache.set_metadata(self._prefix + record.name, None)
        self._closed.add(record.name)
        self.open_batches.pop(record.name, None)
        self.batched_keys.difference_update(record.keys)

    async def _update_shared_records(self, changes: dict[str, str | None]) -> dict[str, str]:
        def change(state: str, now: float) -> tuple[str, dict[str, str]]:
            merged = json.loads(state or "{}") | changes
            records = {name: text for name, text in merged.items() if text}
            return json.dumps(records), records

        if isinstance(self._store, LocalStore):
            return {}
        return await self._store.update_state(self._prefix, change)
