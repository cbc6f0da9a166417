"""The `by` step, which evaluates the one of its `cases` that an expression names."""

from typing import Any

from evalfleet_scheduler.config.yaml_loader import ConfigPath
from evalfleet_scheduler.datasets.table import normalize_name
from evalfleet_scheduler.steps.compile_context import CompileContext
from evalfleet_scheduler.steps.graph import ItemContext, StepFunction
from evalfleet_scheduler.steps.protocols import StepKind
from evalfleet_scheduler.steps.template_analysis import wrap_expression
from evalfleet_schemas.config.experiment import Experiment
from evalfleet_schemas.config.step import Step
from evalfleet_schemas.errors import ExperimentError, format_suggestion


class SwitchKind(StepKind):
    inspects_inputs = True

    def list_templates(self, step: Step) -> list[str]:
        assert step.by
        return [wrap_expression(step.by)]

    def validate_step(self, step: Step, config_path: ConfigPath, experiment: Experiment) -> None:
        """If `by` names a step that outputs labels, require a case for each, or `otherwise`."""
        assert step.by and step.cases
        input_name = step.by.strip("{} ").removeprefix("steps.")
        task = experiment.steps[input_name].task if input_name in experiment.steps else None
        if not task or not isinstance(task.labels, dict) or step.otherwise is not None:
            return
        case_names = set(map(normalize_name, step.cases))
        if unhandled_labels := set(map(normalize_name, task.labels)) - case_names:
            raise ExperimentError(
                config_path, f"{input_name} may give {min(unhandled_labels)!r}, which has no case"
            )

    def compile_step(self, step: Step, context: CompileContext) -> StepFunction:
        assert step.by
        render_case_name = context.compile_template(wrap_expression(step.by))
        case_nodes = {normalize_name(name): node for name, node in context.cases.items()}

        def evaluate_case(item_context: ItemContext) -> Any:
            case_name = render_case_name(item_context)
            if case_node := case_nodes.get(normalize_name(case_name)):
                return item_context.forward_output(case_node)
            if step.otherwise is not None:
                return ""  # an empty output is replaced by `otherwise`
            hint = format_suggestion(case_name, case_nodes)
            raise context.make_item_error(
                item_context, f"there is no case {case_name!r:.80}, and no `otherwise`; {hint}"
            )

        return evaluate_case
