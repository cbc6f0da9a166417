"""The `text` step, whose output is a rendered template."""

import re
from functools import partial

from evalfleet_scheduler.steps.compile_context import CompileContext
from evalfleet_scheduler.steps.graph import ItemContext, StepFunction
from evalfleet_scheduler.steps.protocols import StepKind
from evalfleet_schemas.config.step import Step

_SINGLE_STEP_TEMPLATE = re.compile(r"\s*{{\s*steps\.(\w+)\s*}}\s*")


class TemplateKind(StepKind):
    """A template that is only `{{ steps.NAME }}` forwards that step's value and response."""

    def list_templates(self, step: Step) -> list[str]:
        assert step.text
        return [step.text]

    def get_forwarded_step(self, step: Step) -> str | None:
        assert step.text
        match = _SINGLE_STEP_TEMPLATE.fullmatch(step.text)
        return match[1] if match else None

    def compile_step(self, step: Step, context: CompileContext) -> StepFunction:
        assert step.text
        if forwarded_name := self.get_forwarded_step(step):
            return partial(ItemContext.forward_output, node=context.inputs[forwarded_name])
        return context.compile_template(step.text)
