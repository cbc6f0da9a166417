"""The graph of compiled steps, and its lazy evaluation for one item.

Evaluation is synchronous. A node that needs a missing response raises `ResponsePending`, and is
evaluated again from its start once the response has arrived. Finished nodes are memoized.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from evalfleet_scheduler.prompts.template import STEP_FIELD_PREFIX, FieldGetter, TemplateError
from evalfleet_schemas.errors import ExperimentError
from evalfleet_schemas.messages import Message
from evalfleet_schemas.requests import Request, Response

type StepFunction = Callable[[ItemContext], Any]
# Returns the text that stands in for a missing response in a dry run; "" for generic text.
type PlaceholderFactory = Callable[[], str]
type RequestOrigin = Node | SharedRequests[Any]


class ResponsePending(BaseException):
    """Evaluation cannot continue until the response to `keys[0]` arrives.

    The arguments are the keys. Those after the first are of requests that were submitted ahead
    of their use. This is not an `Exception`, so that template rendering does not catch it.
    """

    @property
    def keys(self) -> tuple[str, ...]:
        return self.args


class StepFailed(BaseException):
    """A step has no output for an item. `status` becomes the status of the item's answer."""

    def __init__(self, status: str, message: str | None) -> None:
        self.status = status
        self.message = message

    @property
    def is_error(self) -> bool:
        """Whether the item has failed, as opposed to having an unusable reply that scores 0."""
        return self.status == "failed"


@dataclass(frozen=True, eq=False, kw_only=True)
class SharedRequests[T]:
    """A group of requests that belongs to no item, and whose one result many items read.

    They count in the run's cost, and not in a cell's. Once submitted, they are never withdrawn.
    """

    binding_name: str
    request_count: int
    build_request: Callable[[int], Request]  # by request index
    describe_request: Callable[[int], str]  # the subject of "... failed" in an error message
    compute_result: Callable[[Sequence[Response]], T]
    make_placeholder: Callable[[], T]  # the result in a dry run, if any response is missing


class ResponseProvider(Protocol):
    """Accepts the requests of nodes, and supplies their responses."""

    def submit_request(
        self, binding_name: str, key: str, messages: Sequence[Message], item_context: ItemContext
    ) -> None: ...

    def get_response(self, key: str, make_placeholder: PlaceholderFactory) -> Response:
        """Return a submitted request's response, or raise `ResponsePending` or `StepFailed`."""

    def get_shared_result[T](self, group: SharedRequests[T]) -> T:
        """Submit the group's requests unless that is done, and return its result.

        Raises `ResponsePending` until every request has an outcome, and then `StepFailed` if any
        has failed.
        """

    def is_stored(self, key: str) -> bool:
        """Return whether a pending response will come from the cache, without a model call."""

    def get_placeholder_text(self, keys: Iterable[str]) -> str | None:
        """Return placeholder text if a dry run has substituted the response to any of `keys`."""

    def record_follow_up(self, item_context: ItemContext, is_needed: bool | None) -> None:
        """Record whether an item needs a follow-up request; None if a placeholder decides it."""


class RequestTitle(NamedTuple):
    """What `plan` prints above a sample of a node's requests."""

    dataset: str
    step: str
    shots: int


@dataclass(frozen=True, eq=False)
class Node:
    """A compiled step under one axis assignment, or a part of one, such as its request."""

    evaluate: StepFunction
    inputs: Mapping[str, Node]  # the nodes that `steps.NAME` refers to
    get_fields: Callable[[int], FieldGetter]  # by item index
    output_name: str = ""  # if set, the results have its value in the column `steps.NAME`
    title: RequestTitle | None = None  # set for a request node


@dataclass(slots=True)
class NodeResult:
    """The outcome of one node for one item."""

    value: Any = ""
    failure: StepFailed | None = None
    # Set if `value` or `failure` is only the parsed form of this response.
    response: Response | None = None
    # An ordered set, including the keys of the nodes that this one has read.
    request_keys: dict[str, None] = field(default_factory=dict)
    # By output name, including the outputs of the nodes that this one has read.
    step_outputs: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class ItemState:
    """The memoized node results of one item, which all cells share."""

    index: int
    response_provider: ResponseProvider
    node_results: dict[Node, NodeResult] = field(default_factory=dict)
    # The keys that unfinished nodes wait for. Without this memo, evaluating siblings that share
    # inputs would take exponential time. Clear it when responses have arrived.
    pending_keys: dict[Node, tuple[str, ...]] = field(default_factory=dict)

    def evaluate_node(self, node: Node) -> NodeResult:
        """Return the node's result, or raise `ResponsePending`."""
        if node in self.node_results:
            return self.node_results[node]
        if node in self.pending_keys:
            raise ResponsePending(*self.pending_keys[node])
        result = NodeResult()
        try:
            result.value = node.evaluate(ItemContext(self, node, result))
            if node.output_name:
                result.step_outputs[node.output_name] = result.value
        except StepFailed as failure:
            result.failure = failure.with_traceback(None)
        except ResponsePending as pending:
            self.pending_keys[node] = pending.keys
            raise
        self.node_results[node] = result
        return result

    def evaluate_independent_nodes(self, nodes: Iterable[Node]) -> list[NodeResult]:
        """Evaluate nodes that are each needed even if another fails, requesting them together."""
        results: list[NodeResult] = []
        pending_keys: list[str] = []
        for node in nodes:
            try:
                results.append(self.evaluate_node(node))
            except ResponsePending as pending:
                pending_keys += pending.keys
            except ExperimentError:
                if not pending_keys:
                    raise
                break  # it is raised again once the earlier nodes have finished
        if pending_keys:
            raise ResponsePending(*dict.fromkeys(pending_keys))
        return results

    def request_siblings(
        self, pending: ResponsePending, siblings: Sequence[Node]
    ) -> tuple[str, ...]:
        """Submit the requests of `siblings`, and return their keys after those of `pending`.

        `siblings` are the nodes that will be read, in order, unless an earlier one fails. None
        is requested past a node that has failed, nor past a stored response, which may hold a
        failure and arrives at once. Repeating a finished run therefore sends no request.
        """
        keys = list(pending.keys)
        last_awaited_key: str | None = keys[0]
        for node in siblings:
            if last_awaited_key and self.response_provider.is_stored(last_awaited_key):
                break
            last_awaited_key = None
            try:
                if self.evaluate_node(node).failure:
                    break
            except ResponsePending as sibling_pending:
                keys += sibling_pending.keys
                last_awaited_key = sibling_pending.keys[0]
            except ExperimentError:
                break  # it is raised again when the node is read
        return tuple(dict.fromkeys(keys))


@dataclass(slots=True)
class ItemContext:
    """The argument of a `StepFunction`: the item, the node being evaluated, and its result."""

    item: ItemState
    node: Node
    result: NodeResult

    def get_output(self, node: Node, siblings: Sequence[Node] = ()) -> Any:
        """Return the value of `node`, and add its request keys and outputs to this result.

        `siblings` are nodes that the caller is certain to read next. If `node` has to wait for
        a response, their requests are submitted too.
        """
        try:
            input_result = self.item.evaluate_node(node)
        except ResponsePending as pending:
            if siblings:
                pending.args = self.item.request_siblings(pending, siblings)
            raise
        self.result.request_keys |= input_result.request_keys
        self.result.step_outputs |= input_result.step_outputs
        if input_result.failure:
            raise StepFailed(input_result.failure.status, input_result.failure.message)
        return input_result.value

    def forward_output(self, node: Node) -> Any:
        """Return the value of `node`, and adopt its response as this node's."""
        self.result.response = self.item.evaluate_node(node).response
        return self.get_output(node)

    def get_response(self, node: Node) -> Response:
        """Return the response that `node` forwards, or else its value as a response."""
        return self.item.evaluate_node(node).response or Response(text=str(self.get_output(node)))

    def make_field_getter(self, siblings_by_step: Mapping[str, Sequence[str]]) -> FieldGetter:
        """Return the function through which a template reads the item's columns and steps.

        `siblings_by_step` is the result of `find_sibling_steps` for that template.
        """
        inputs = self.node.inputs
        get_column = self.node.get_fields(self.item.index)

        def get_field(field_name: str) -> Any:
            if not field_name.startswith(STEP_FIELD_PREFIX):
                return get_column(field_name)
            step_name = field_name.removeprefix(STEP_FIELD_PREFIX)
            if step_name not in inputs:
                raise TemplateError(f"a step's name must be a literal, as in steps.{step_name}")
            siblings = [inputs[name] for name in siblings_by_step.get(step_name, ())]
            return self.get_output(inputs[step_name], siblings)

        return get_field
