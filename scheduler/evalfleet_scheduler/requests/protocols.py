"""The interface through which the dispatcher takes requests and reports their results."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from evalfleet_schemas.messages import Message
from evalfleet_schemas.requests import ModelBinding, Request, Response


class RequestGenerator(Protocol):
    @property
    def bindings(self) -> Mapping[str, ModelBinding]:
        """The models that requests go to, by binding name."""

    @property
    def total_requests(self) -> int:
        """The estimated number of distinct requests in the run."""

    @property
    def progress_marker(self) -> object:
        """A value that changes when requests may have become ready without any new response."""

    def take_ready_requests(self, binding_name: str, max_count: int) -> list[Request]:
        """Return new requests that can be sent now. Later results may make more of them ready."""

    def record_results(
        self, binding_name: str, answered_keys: Sequence[str], errors_by_key: Mapping[str, str]
    ) -> None:
        """Record finished requests. The responses to `answered_keys` must be in the local cache."""

    def read_responses(self, keys: Sequence[str]) -> dict[str, Response]:
        """Return the stored responses to `keys`, omitting keys that have none."""

    def find_incomplete_responses(self, binding_name: str, keys: Collection[str]) -> list[str]:
        """Return the keys among `keys` whose stored responses must be requested again."""

    def expects_requests(self, binding_name: str) -> bool:
        """Return whether a binding that has no ready request may have one later."""

    def get_messages(self, key: str) -> Sequence[Message]:
        """Return the messages of a request that `take_ready_requests` has returned."""
