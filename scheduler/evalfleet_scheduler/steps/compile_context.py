"""`CompileContext`: what a step kind uses to compile its templates and requests."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from evalfleet_scheduler.config.yaml_loader import ConfigPath
from evalfleet_scheduler.datasets.items import Items
from evalfleet_scheduler.prompts.renderer import validate_template_columns
from evalfleet_scheduler.prompts.template import TemplateError
from evalfleet_scheduler.prompts.variables import build_task_variables
from evalfleet_scheduler.steps.dataset_context import DatasetContext
from evalfleet_scheduler.steps.graph import (
    ItemContext,
    Node,
    PlaceholderFactory,
    RequestTitle,
    StepFunction,
)
from evalfleet_scheduler.steps.template_analysis import find_sibling_steps, parse_template
from evalfleet_scheduler.steps.values import wrap_text_output
from evalfleet_schemas.config.step import REPLY_STEP
from evalfleet_schemas.errors import ExperimentError
from evalfleet_schemas.messages import Message
from evalfleet_schemas.requests import Response

# A value for each of some axes: those of the grid, and steps with variants.
type AxisAssignment = Mapping[str, Any]
# Submits an item's request unless that is done, and returns its response.
type RequestFunction = Callable[[ItemContext, PlaceholderFactory], Response]
# The same, but returns None for an item that does not need the request.
type FollowUpFunction = Callable[[ItemContext, PlaceholderFactory], Response | None]

_SAMPLE_SEED_STRIDE = 2**63  # greater than any seed of an experiment; part of cache keys


class RequestSpec(NamedTuple):
    """How to build an item's request."""

    binding_name: str
    render_messages: Callable[[ItemContext], list[Message]]
    sample_index: int = 0  # gives identical steps different cache keys above temperature 0
    is_seeded: bool = True  # False if all seeds share one response


@dataclass(frozen=True)
class CompileContext:
    """The position of a step: its dataset, seed, config path, axis assignment and inputs."""

    dataset: DatasetContext
    seed: int
    config_path: ConfigPath
    name: str = ""  # of the step, or of the step of which this is a case
    assignment: AxisAssignment = field(default_factory=dict)
    inputs: Mapping[str, Node] = field(default_factory=dict)  # the steps that its templates name
    cases: Mapping[str, Node] = field(default_factory=dict)  # its compiled `cases`

    @cached_property
    def items(self) -> Items:
        return self.dataset.get_items("test", self.seed)

    def build_node(self, evaluate: StepFunction, output_name: str = "") -> Node:
        """Return a node with this step's inputs. A node is evaluated once for each item."""
        return Node(evaluate, self.inputs, self.dataset.get_field_getters(self.seed), output_name)

    def compile_template(self, source: str) -> StepFunction:
        """Return a function that renders `source` for an item."""
        template = parse_template(source)
        first_item_fields = self.dataset.get_field_getters(self.seed)(0)
        validate_template_columns(self.config_path, [template], first_item_fields)
        render = template.bind_context(build_task_variables(self.dataset.task) | {"examples": []})
        siblings_by_step = find_sibling_steps(source)

        def render_item(item_context: ItemContext) -> str:
            try:
                return wrap_text_output(render(item_context.make_field_getter(siblings_by_step)))
            except TemplateError as error:
                raise self.make_item_error(item_context, str(error)) from None

        return render_item

    def compile_request(self, spec: RequestSpec) -> RequestFunction:
        """Return a function that submits an item's request and returns its response."""
        request_node = self._build_request_node(spec)

        def get_response(context: ItemContext, make_placeholder: PlaceholderFactory) -> Response:
            key = context.get_output(request_node)
            return context.item.response_provider.get_response(key, make_placeholder)

        return get_response

    def compile_follow_up(
        self, spec: RequestSpec, is_needed: Callable[[ItemContext], bool | None]
    ) -> FollowUpFunction:
        """Compile a request that is sent only for items whose earlier response is unreadable.

        `is_needed` returns None if that response is a dry run's placeholder. The request is then
        forecast too, so that the cost ceiling includes it.
        """
        request_node = self._build_request_node(spec)

        def submit_if_needed(item_context: ItemContext) -> str | None:
            needs_request = is_needed(item_context)
            item_context.item.response_provider.record_follow_up(item_context, needs_request)
            return None if needs_request is False else str(request_node.evaluate(item_context))

        conditional_node = replace(request_node, evaluate=submit_if_needed)

        def get_response(
            context: ItemContext, make_placeholder: PlaceholderFactory
        ) -> Response | None:
            key = context.get_output(conditional_node)
            if key is None:
                return None
            return context.item.response_provider.get_response(key, make_placeholder)

        return get_response

    def get_options(self, item_index: int) -> list[str] | None:
        """Return a choice item's options, in this seed's order."""
        options = self.items.column_lists.get("options")
        return options[item_index] if options else None

    def parse_prediction(self, response: Response, item_index: int) -> tuple[str | None, str]:
        """Return the prediction and status that scoring will derive from `response`."""
        question = self.items.column_lists["input"][item_index]
        return self.dataset.prediction_parser(
            response.text, response.finish, self.get_options(item_index), question
        )

    def make_item_error(self, item_context: ItemContext, message: str) -> ExperimentError:
        """Return an error that names this step and the item's file and line."""
        location = self.items.get_item_location(item_context.item.index)
        return ExperimentError(self.config_path, f"for the item at {location}: {message}")

    def _build_request_node(self, spec: RequestSpec) -> Node:
        """Return a node that submits the request, and whose value is its cache key.

        As a separate node, the prompt is rendered once, however often the step is reevaluated.
        """
        seed = self.seed if spec.is_seeded else 0
        compute_key = self.dataset.make_key_function(
            spec.binding_name, seed + spec.sample_index * _SAMPLE_SEED_STRIDE
        )

        def submit_request(item_context: ItemContext) -> str:
            messages = spec.render_messages(item_context)
            key = compute_key(messages)
            item_context.result.request_keys[key] = None
            provider = item_context.item.response_provider
            provider.submit_request(spec.binding_name, key, messages, item_context)
            return key

        path_names = [str(key) for key in self.config_path[1:] if key not in ("variants", "cases")]
        shots = self.assignment["shots"] if self.name == REPLY_STEP else 0
        title = RequestTitle(self.dataset.name, " ".join(path_names), shots)
        return replace(self.build_node(submit_request), title=title)
