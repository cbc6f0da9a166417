"""The step kinds, and the metrics that are computed by a model call."""

from collections.abc import Callable

from evalfleet_scheduler.steps.compile_context import CompileContext
from evalfleet_scheduler.steps.graph import Node
from evalfleet_scheduler.steps.kinds import (
    bertscore,
    chat,
    classify,
    judge,
    spans,
    switch,
    template,
)
from evalfleet_scheduler.steps.protocols import StepKind
from evalfleet_schemas.config.step import Step
from evalfleet_schemas.config.task import BERTSCORE

# By `Step.kind`, the YAML key that selects the kind.
STEP_KINDS: dict[str, StepKind] = {
    "text": template.TemplateKind(),
    "by": switch.SwitchKind(),
    "prompt": chat.ChatKind(),
    "rank": spans.RankKind(),
    "extract": spans.ExtractKind(),
    "classify": classify.ClassifyKind(),
    "rubric": judge.JudgeKind(),
}

# For each built-in metric with `is_computed_by_step`: the function that, given the node of the
# answer's text, builds the node of the item's score.
METRIC_NODE_BUILDERS: dict[str, Callable[[Node, CompileContext], Node]] = {
    BERTSCORE: bertscore.build_bertscore_node,
}


def get_step_kind(step: Step) -> StepKind:
    """Return the kind of a step. Of a step with `variants`, pass one variant."""
    return STEP_KINDS[step.kind]
