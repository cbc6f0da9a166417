"""Tracks a `SharedRequests` group until all of its requests have an outcome."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import cast

from evalfleet_scheduler.steps.graph import ResponsePending, SharedRequests, StepFailed
from evalfleet_schemas.requests import Response

# A response, the error message of a failed request, or None for a dry run's placeholder.
type RequestOutcome = Response | str | None


class SharedRequestTracker[T]:
    """Computes a group's result once. Every item that needs it calls `get_result`."""

    def __init__(
        self, group: SharedRequests[T], keys: Sequence[str], outcomes: Mapping[str, RequestOutcome]
    ) -> None:
        """`keys` are by request index. `outcomes` is not copied: the executor adds to it."""
        self._group = group
        self._keys = keys
        self._outcomes = outcomes
        self._awaited_keys = sorted(keys)  # in the order in which the executor sends them

    def get_result(self) -> T:
        """Return the result, or raise `ResponsePending` or `StepFailed`.

        Items wait for the last request alone, so that they are not resumed by every response.
        """
        while self._awaited_keys:
            if self._awaited_keys[-1] not in self._outcomes:
                raise ResponsePending(self._awaited_keys[-1])
            self._awaited_keys.pop()
        if self._error_message:
            raise StepFailed("failed", self._error_message)
        return self._result

    @cached_property
    def _error_message(self) -> str | None:
        for index, key in enumerate(self._keys):
            outcome = self._outcomes[key]
            if isinstance(outcome, str):
                return f"{self._group.describe_request(index)} failed: {outcome}"
        return None

    @cached_property
    def _result(self) -> T:
        outcomes = [self._outcomes[key] for key in self._keys]
        if None in outcomes:
            return self._group.make_placeholder()
        return self._group.compute_result(cast("list[Response]", outcomes))
