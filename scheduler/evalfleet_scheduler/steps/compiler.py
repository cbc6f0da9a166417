"""Compiles steps into nodes. The code for each step kind is in `kinds`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from evalfleet_scheduler.config.yaml_loader import ConfigPath
from evalfleet_scheduler.datasets.items import Items
from evalfleet_scheduler.prompts.few_shot import ERRORS_STRATEGY
from evalfleet_scheduler.prompts.template import EXAMPLES_INPUT
from evalfleet_scheduler.steps.compile_context import AxisAssignment, CompileContext
from evalfleet_scheduler.steps.dataset_context import NO_VARIED_PARAMS, DatasetContext
from evalfleet_scheduler.steps.error_examples import ErrorExampleCompiler
from evalfleet_scheduler.steps.graded_answer import build_graded_answer_node
from evalfleet_scheduler.steps.graph import ItemContext, Node, StepFailed, StepFunction
from evalfleet_scheduler.steps.kinds.extractor import build_extractor_node
from evalfleet_scheduler.steps.registry import METRIC_NODE_BUILDERS, get_step_kind
from evalfleet_scheduler.steps.template_analysis import wrap_expression
from evalfleet_scheduler.steps.values import is_truthy
from evalfleet_schemas.config.step import ANSWER_STEP, REPLY_STEP, SelectionConfig, Step
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.requests import Response
from evalfleet_tasks.registry import get_metric


@dataclass(frozen=True, eq=False)
class StepPlan:
    """The compiled steps of one cell under one seed."""

    items: Items
    answer_node: Node
    grader_nodes: dict[str, Node]  # by metric name; the value of each is the item's score
    extractor_node: Node | None = None

    def __len__(self) -> int:
        return len(self.items)


class StepCompiler:
    """Compiles one dataset's steps under one seed.

    Cells share a step's node if they agree on the axes that the step depends on.
    """

    def __init__(
        self,
        dataset: DatasetContext,
        seed: int,
        get_error_compiler: Callable[[], ErrorExampleCompiler],
    ) -> None:
        """`get_error_compiler` returns the same instance for all seeds, which share its probes."""
        self._dataset = dataset
        self._get_error_compiler = get_error_compiler
        self._dependencies = dataset.dependencies
        self._items = dataset.get_items("test", seed)
        self._make_context = partial(CompileContext, dataset, seed)
        self._nodes_by_step_and_axes: dict[object, Node] = {}
        self._get_extractor_node = cache(self._build_extractor_node)
        self._get_predictions_node = cache(self._build_predictions_node)

    def compile_cell(self, assignment: AxisAssignment) -> StepPlan:
        answer_node = self._compile_answer(assignment)
        extractor_node = self._get_extractor_node(answer_node)
        grader_nodes = {
            name: self._compile_named_step(name, assignment)
            for name in self._dependencies.judge_names
        }
        for name in list_step_metrics(self._dataset.task):
            context = self._make_context(("task", "metrics", name))
            graded_answer_node = self._compile_graded_answer(assignment)
            grader_nodes[name] = METRIC_NODE_BUILDERS[name](graded_answer_node, context)
        return StepPlan(self._items, answer_node, grader_nodes, extractor_node)

    def compile_selection(self, name: str, selection: SelectionConfig) -> StepPlan:
        """Return a plan whose answer is each item's group, for an entry of `select`."""
        config_path, step = self._dependencies.build_grouping_step(name, selection)
        group_node = self._compile_step(config_path, step, {"varied": NO_VARIED_PARAMS}, "")
        return StepPlan(self._items, group_node, {})

    def _compile_answer(self, assignment: AxisAssignment) -> Node:
        if assignment["model"] in self._dataset.predictions:
            return self._get_predictions_node(assignment["model"])
        return self._compile_named_step(self._dependencies.answer_step, assignment)

    def _compile_graded_answer(self, assignment: AxisAssignment) -> Node:
        answer_node = self._compile_answer(assignment)
        extractor_node = self._get_extractor_node(answer_node)
        return build_graded_answer_node(answer_node, extractor_node, self._make_context(("task",)))

    def _compile_input(self, name: str, assignment: AxisAssignment) -> Node:
        if name == ANSWER_STEP:
            return self._compile_graded_answer(assignment)
        return self._compile_named_step(name, assignment)

    def _compile_named_step(self, name: str, assignment: AxisAssignment) -> Node:
        axes = self._dependencies.find_axes(name, assignment)
        if "model" in axes:
            axes |= {"varied"}
        node_key = name, *((axis, assignment[axis]) for axis in sorted(axes))
        if node_key not in self._nodes_by_step_and_axes:
            config_path, step = self._dependencies.resolve_variant(name, assignment)
            # The answer and the judges' scores have their own columns in the results.
            is_intermediate = name != self._dependencies.answer_step and not step.is_judge
            self._nodes_by_step_and_axes[node_key] = self._compile_step(
                config_path, step, assignment, name, output_name=name if is_intermediate else ""
            )
        return self._nodes_by_step_and_axes[node_key]

    def _compile_step(
        self,
        config_path: ConfigPath,
        step: Step,
        assignment: AxisAssignment,
        name: str,
        output_name: str = "",
    ) -> Node:
        assignment = {**assignment, **step.use}
        if "model" in step.use:  # a model that `use` names has no `vary`
            assignment["varied"] = NO_VARIED_PARAMS
        inputs = {
            input_name: self._compile_input(input_name, assignment)
            for input_name in self._dependencies.list_input_steps(config_path, step)
        }
        cases = {
            case: self._compile_step((*config_path, "cases", case), case_step, assignment, name)
            for case, case_step in (step.cases or {}).items()
        }
        context = self._make_context(config_path, name, assignment, inputs, cases)
        if name == REPLY_STEP and assignment["examples"] == ERRORS_STRATEGY:
            examples_node = self._get_error_compiler().build_examples_node(context)
            context = replace(context, inputs={EXAMPLES_INPUT: examples_node})
        evaluate = get_step_kind(step).compile_step(step, context)
        if step.when or step.otherwise is not None:
            evaluate = _apply_when_and_otherwise(evaluate, step, context)
        return context.build_node(evaluate, output_name)

    def _build_extractor_node(self, answer_node: Node) -> Node | None:
        if not self._dataset.task.extractor:
            return None
        return build_extractor_node(answer_node, self._make_context(("task", "extractor")))

    def _build_predictions_node(self, path: str) -> Node:
        """Return an answer node that reads the predictions file `path` instead of a model."""
        responses = self._dataset.predictions[path]
        rows = self._items.column_lists["row"]

        def get_prediction(item_context: ItemContext) -> str:
            response: Response = responses[rows[item_context.item.index]]
            item_context.result.response = response
            return response.text

        return self._make_context(()).build_node(get_prediction)


def list_step_metrics(task: Task) -> list[str]:
    """Return the task's built-in metrics whose item scores require a model call."""
    return [name for name in task.metric_names if get_metric(task, name).is_computed_by_step]


def _apply_when_and_otherwise(
    evaluate: StepFunction, step: Step, context: CompileContext
) -> StepFunction:
    """Wrap `evaluate` to return `otherwise` if `when` is false or there is no usable output."""
    render_condition = context.compile_template(wrap_expression(step.when or "true"))
    render_fallback = context.compile_template(step.otherwise or "")

    def evaluate_conditionally(item_context: ItemContext) -> Any:
        try:
            if is_truthy(render_condition(item_context)):
                output = evaluate(item_context)
                if output not in ("", []):
                    return output
        except StepFailed as failure:
            if failure.is_error or step.otherwise is None:
                raise
        item_context.result.response = None
        return render_fallback(item_context)

    return evaluate_conditionally
