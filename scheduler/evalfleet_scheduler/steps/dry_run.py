"""Evaluates steps without sending requests, to find their errors before any money is spent."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import cast

from evalfleet_scheduler.config.yaml_loader import ConfigPath
from evalfleet_scheduler.steps.compiler import StepPlan
from evalfleet_scheduler.steps.graph import (
    ItemContext,
    ItemState,
    PlaceholderFactory,
    ResponsePending,
    SharedRequests,
)
from evalfleet_schemas.errors import ExperimentError
from evalfleet_schemas.messages import Message
from evalfleet_schemas.requests import Response

_PLACEHOLDER_TEXT = "1"


class _DryRunProvider:
    """Discards requests. Every response is a placeholder, or else stays pending."""

    def __init__(self, use_placeholders: bool) -> None:
        self._use_placeholders = use_placeholders
        self._get_shared_placeholder = cache(lambda group: group.make_placeholder())

    def submit_request(
        self, binding_name: str, key: str, messages: Sequence[Message], item_context: ItemContext
    ) -> None:
        pass

    def get_response(self, key: str, make_placeholder: PlaceholderFactory) -> Response:
        if not self._use_placeholders:
            raise ResponsePending(key)
        return Response(text=make_placeholder() or _PLACEHOLDER_TEXT)

    def get_shared_result[T](self, group: SharedRequests[T]) -> T:
        return cast("T", self._get_shared_placeholder(group))

    def is_stored(self, key: str) -> bool:
        return True  # so that no sibling is rendered: its errors would not be reported

    def get_placeholder_text(self, keys: Iterable[str]) -> str | None:
        return _PLACEHOLDER_TEXT

    def record_follow_up(self, item_context: ItemContext, is_needed: bool | None) -> None:
        pass


def validate_by_dry_run(step_plans: Sequence[StepPlan], safe_paths: Collection[ConfigPath]) -> None:
    """Evaluate every item up to its first request, and the first item to its end.

    The latter uses placeholder responses, which can break a template that inspects them. So only
    errors of the steps at `safe_paths`, which inspect no response, are raised for it.
    """
    provider = _DryRunProvider(use_placeholders=False)
    for index in range(max(map(len, step_plans), default=0)):
        item = ItemState(index, provider)
        for step_plan in step_plans:
            if index < len(step_plan):
                with suppress(ResponsePending):
                    item.evaluate_node(step_plan.answer_node)

    first_item = ItemState(0, _DryRunProvider(use_placeholders=True))
    for step_plan in step_plans:
        for node in (step_plan.answer_node, *step_plan.grader_nodes.values()):
            try:
                first_item.evaluate_node(node)
            except ExperimentError as error:
                if error.config_path in safe_paths:
                    raise
