"""The `prompt` step, whose output is a chat model's reply. The step `reply` is one too."""

from typing import Any

from evalfleet_scheduler.config.scorer_factory import ReplyParser, make_visible_text_parser
from evalfleet_scheduler.prompts.renderer import (
    MessageRenderer,
    PromptTemplate,
    list_prompt_templates,
)
from evalfleet_scheduler.steps.compile_context import CompileContext, RequestSpec
from evalfleet_scheduler.steps.graph import ItemContext, StepFailed, StepFunction
from evalfleet_scheduler.steps.kinds.likelihood import compile_likelihood_step
from evalfleet_scheduler.steps.protocols import StepKind
from evalfleet_scheduler.steps.template_analysis import find_sibling_steps
from evalfleet_scheduler.steps.values import wrap_json_output
from evalfleet_schemas.config.prompt import Prompt
from evalfleet_schemas.config.step import ANSWER_STEP, REPLY_STEP, Step
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.messages import Message
from evalfleet_schemas.requests import RequestKind
from evalfleet_tasks.registry import get_task_type

QUOTED_REPLY_CHARACTERS = 60  # of the end of a reply, in an error message
# Lets a step's choice task accept the letters A to J where the dataset has no options.
_BLANK_OPTIONS = [""] * 10


class ChatKind(StepKind):
    def list_templates(self, step: Step) -> list[str]:
        assert step.prompt
        return list_prompt_templates(step.prompt)

    def uses_cell_model(self, step: Step) -> bool:
        return step.model is None

    def compile_step(self, step: Step, context: CompileContext) -> StepFunction:
        if context.name == REPLY_STEP and context.dataset.task.method == "likelihood":
            prompt_spec = build_chat_request_spec(step, context, None, kind="likelihood")
            return compile_likelihood_step(prompt_spec, context)
        request_task = step.task
        if not request_task and context.name in context.dataset.dependencies.answer_producing_steps:
            request_task = context.dataset.task
        get_response = context.compile_request(build_chat_request_spec(step, context, request_task))
        parse_reply = _make_reply_parser(step, context)
        placeholder = _get_first_wording(request_task) if request_task else ""
        task_type = get_task_type(step.task) if step.task else None

        def get_reply(item_context: ItemContext) -> Any:
            response = get_response(item_context, lambda: placeholder)
            # Without a task of its own, the step forwards the response for the dataset's to parse.
            item_context.result.response = None if step.task else response
            options = None
            if task_type and task_type.has_options:
                options = context.get_options(item_context.item.index) or _BLANK_OPTIONS
            value, status = parse_reply(response.text, response.finish, options)
            if value is None:
                excerpt = response.text[-QUOTED_REPLY_CHARACTERS:]
                raise StepFailed(status, f"the reply of {context.name} is {status}: {excerpt!r}")
            return wrap_json_output(value) if task_type and task_type.is_json else value

        return get_reply


def build_chat_request_spec(
    step: Step,
    context: CompileContext,
    task: Task | None,
    can_read_gold: bool = False,
    kind: RequestKind = "chat",
) -> RequestSpec:
    """Register the model of a step with a `prompt`, and return how to build its requests.

    `task` is the task that will parse the reply, whose JSON schema the request may carry.
    """
    assert step.prompt
    model = step.model or context.assignment["model"]
    binding_name = context.dataset.register_model(
        context.config_path, model, kind, task, context.assignment["varied"]
    )
    render = _make_renderer(step, context, can_read_gold)
    siblings_by_step = find_sibling_steps(*_list_templates_in_render_order(step.prompt))

    def render_messages(item_context: ItemContext) -> list[Message]:
        return render(item_context.item.index, item_context.make_field_getter(siblings_by_step))

    return RequestSpec(binding_name, render_messages, _get_sample_index(context))


def _make_renderer(step: Step, context: CompileContext, can_read_gold: bool) -> MessageRenderer:
    dataset, assignment = context.dataset, context.assignment
    if context.name == REPLY_STEP:
        return dataset.get_renderer(
            "test", assignment["prompt"], assignment["shots"], assignment["examples"], context.seed
        )
    assert step.prompt
    hidden_columns = [] if can_read_gold else dataset.config.gold_columns
    prompt_template = PromptTemplate(
        context.config_path,
        step.prompt,
        step.task or dataset.task,
        hidden_columns,
        dataset.base_directory,
    )
    # Only `reply` has few-shot examples.
    return prompt_template.make_renderer(context.items, context.items, 0, lambda index: ())


def _list_templates_in_render_order(prompt: Prompt) -> list[str]:
    if isinstance(prompt, str):
        return [prompt]
    templates = [prompt.system or "", prompt.user]
    if prompt.fit and prompt.fit.cut.startswith("steps."):
        # Truncation reads this step before anything is rendered.
        templates.insert(0, "{{ " + prompt.fit.cut + " }}")
    return templates


def _get_sample_index(context: CompileContext) -> int:
    """Return the step's index among the steps with an identical definition."""
    steps = context.dataset.experiment.steps
    if context.name not in steps:
        return 0
    identical_names = [name for name, step in steps.items() if step == steps[context.name]]
    return identical_names.index(context.name)


def _make_reply_parser(step: Step, context: CompileContext) -> ReplyParser:
    if step.task:
        return context.dataset.scorer_factory.make_step_parser(context.config_path, step.task)
    is_scored = context.name in (REPLY_STEP, ANSWER_STEP)
    return make_visible_text_parser(allow_truncated=is_scored and context.dataset.task.partial)


def _get_first_wording(task: Task) -> str:
    """Return a reply that the task parses as its first label; "" if it has no labels."""
    return next((wordings[0] for wordings in task.label_wordings.values()), "")
