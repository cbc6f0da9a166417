"""Renders a prompt to the messages for each item, with few-shot examples and truncation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Protocol

from evalfleet_scheduler.config.yaml_loader import ConfigPath
from evalfleet_scheduler.datasets.items import Items
from evalfleet_scheduler.prompts.few_shot import ExampleLookup
from evalfleet_scheduler.prompts.template import (
    EXAMPLES_INPUT,
    INPUT_FIELD,
    OPTIONS_FIELD,
    STEP_FIELD_PREFIX,
    FieldGetter,
    RowProxy,
    Template,
    TemplateError,
)
from evalfleet_scheduler.prompts.truncation import load_tokenizer, truncate_prompt
from evalfleet_scheduler.prompts.variables import build_task_variables, make_field_getters
from evalfleet_scheduler.steps.kinds.spans import ScoredSpans
from evalfleet_schemas.config.prompt import ChatPrompt, Prompt, TruncationConfig
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import ExperimentError, InputError
from evalfleet_schemas.messages import Message
from evalfleet_tasks.registry import get_task_type

type RenderFunction = Callable[[FieldGetter], list[Message]]


class MessageRenderer(Protocol):
    def __call__(self, index: int, get_field: FieldGetter | None = None) -> list[Message]:
        """Return an item's messages. `get_field` overrides its values, to add step outputs."""


class PromptTemplate:
    """A prompt's compiled system and user templates. Its errors name `config_path`."""

    def __init__(
        self,
        config_path: ConfigPath,
        prompt: Prompt,
        task: Task,
        hidden_columns: Sequence[str],
        base_directory: Path,
    ) -> None:
        """`hidden_columns` are the gold columns, which the prompt may read only in examples."""
        self._config_path = config_path
        self._task = task
        self._task_type = get_task_type(task)
        self._hidden_columns = hidden_columns
        chat_prompt = prompt if isinstance(prompt, ChatPrompt) else ChatPrompt(user=prompt)
        with attach_config_path(config_path):
            self._system = Template(chat_prompt.system) if chat_prompt.system else None
            self._user = Template(chat_prompt.user)
            self.templates = [template for template in (self._system, self._user) if template]
            self._truncator: _PromptTruncator | None = None
            if chat_prompt.fit:
                self._truncator = _PromptTruncator(chat_prompt.fit, self.templates, base_directory)
        self._variables = {name for template in self.templates for name in template.variables}
        if not self._variables & {"input", "row", "steps"}:
            raise ExperimentError(
                config_path, "the prompt never uses {{ input }}, so no item would be shown"
            )
        self._has_example_turns = (
            isinstance(prompt, ChatPrompt) and "examples" not in self._variables
        )

    def validate_options_usage(self, has_option_columns: bool) -> None:
        """Check that the prompt shows the options if the dataset has them in separate columns."""
        if "options" in self._variables and not self._task_type.has_options:
            raise ExperimentError(self._config_path, "only a choice task has `options`")
        reads_unshuffled_columns = "row" in self._variables and not self._task.shuffle
        may_show_options = bool(self._variables & {"options", "steps"}) or reads_unshuffled_columns
        if has_option_columns and not may_show_options and self._task.method == "generate":
            raise ExperimentError(
                self._config_path, "the prompt never uses {{ options }}, so none would be shown"
            )

    def make_renderer(
        self, items: Items, pool: Items, shots: int, get_examples: ExampleLookup | None
    ) -> MessageRenderer:
        """Return the renderer for `items`. `get_examples` returns indexes into `pool`.

        It is None if they depend on responses. They are then read from the step's `EXAMPLES_INPUT`.
        """
        if shots and not (self._has_example_turns or "examples" in self._variables):
            raise ExperimentError(
                self._config_path, f"shots is {shots}, but the prompt never uses `examples`"
            )
        get_item_fields = make_field_getters(items, self._hidden_columns)
        get_pool_fields = make_field_getters(pool, ())
        validate_template_columns(self._config_path, self.templates, get_item_fields(0))

        @lru_cache(256)
        def get_render_function(pool_indexes: tuple[int, ...]) -> RenderFunction:
            render = self._bind_examples(
                [(get_pool_fields(index), pool.frame["gold"][index]) for index in pool_indexes]
            )
            return partial(self._truncator.render_truncated, render) if self._truncator else render

        def render_messages(index: int, get_field: FieldGetter | None = None) -> list[Message]:
            get_field = get_field or get_item_fields(index)
            try:
                if get_examples:
                    pool_indexes = get_examples(index)
                else:
                    pool_indexes = get_field(STEP_FIELD_PREFIX + EXAMPLES_INPUT)
                return get_render_function(pool_indexes)(get_field)
            except TemplateError as error:
                message = f"for the item at {items.get_item_location(index)}: {error}"
                raise ExperimentError(self._config_path, message) from None

        return render_messages

    def validate_by_dry_run(
        self, render_messages: MessageRenderer, items: Items, has_per_item_examples: bool
    ) -> None:
        """Raise ExperimentError, before any request is sent, if an item cannot be rendered."""
        can_fail_per_item = any(
            template.can_fail_per_item or (has_per_item_examples and template.reads_example_rows)
            for template in self.templates
        )
        if can_fail_per_item:
            for index in range(len(items)):
                render_messages(index)
        elif self._truncator:
            # Truncation is slow, and fails only if the prompt is too long without that field.
            get_item_fields = make_field_getters(items, self._hidden_columns)
            for index in range(len(items)):
                get_field = self._truncator.blank_truncated_field(get_item_fields(index))
                render_messages(index, get_field)
        else:
            render_messages(0)

    def _format_answer(self, get_field: FieldGetter, gold: str) -> str:
        """Return an example's answer, in the form in which the model's is read."""
        if self._task.method == "likelihood":
            return str(dict(get_field(OPTIONS_FIELD))[gold])
        return self._task_type.format_example(gold)

    def _bind_examples(self, examples: Sequence[tuple[FieldGetter, str]]) -> RenderFunction:
        """Return a function that renders an item after `examples`, each with its gold value."""
        example_variables = [
            {
                "input": get_field(INPUT_FIELD),
                "options": get_field(OPTIONS_FIELD),
                "row": RowProxy(get_field),
                "gold": gold,
                "answer": self._format_answer(get_field, gold),
            }
            for get_field, gold in examples
        ]
        context = build_task_variables(self._task) | {"examples": example_variables}
        render_system = self._system.bind_context(context) if self._system else None
        render_user = self._user.bind_context(context)
        example_turns: list[Message] = []
        if self._has_example_turns:
            for get_field, gold in examples:
                example_turns.append(("user", render_user(get_field)))
                example_turns.append(("assistant", self._format_answer(get_field, gold)))
        if render_system:
            return lambda get_field: [
                ("system", render_system(get_field)),
                *example_turns,
                ("user", render_user(get_field)),
            ]
        return lambda get_field: [*example_turns, ("user", render_user(get_field))]


class _PromptTruncator:
    """Implements a prompt's `fit`: truncates one field until the messages are within the limit."""

    def __init__(
        self, config: TruncationConfig, templates: Sequence[Template], base_directory: Path
    ) -> None:
        field_names = {}  # by their spelling in a template
        for template in templates:
            if "input" in template.variables:
                field_names["input"] = INPUT_FIELD
            field_names |= {f"row.{name}": name for name in template.columns}
            field_names |= {f"steps.{name}": STEP_FIELD_PREFIX + name for name in template.steps}
        if config.cut not in field_names:
            raise TemplateError(
                f"`fit` cuts {config.cut}, but the prompt has only {sorted(field_names)}"
            )
        self._config = config
        self._truncated_field = field_names[config.cut]
        self._tokenize = load_tokenizer(config.tokenizer, base_directory)

    def render_truncated(self, render: RenderFunction, get_field: FieldGetter) -> list[Message]:
        value = get_field(self._truncated_field)
        if isinstance(value, list | dict) and not isinstance(value, ScoredSpans):
            raise TemplateError(f"`fit` cuts text; join {self._config.cut} in a step, and cut that")

        def render_prefix(text: str) -> list[Message]:
            prefix = value.truncate(len(text)) if isinstance(value, ScoredSpans) else text
            return render(lambda name: prefix if name == self._truncated_field else get_field(name))

        return truncate_prompt(render_prefix, str(value), self._config.tokens, self._tokenize)

    def blank_truncated_field(self, get_field: FieldGetter) -> FieldGetter:
        """Return a getter that gives an empty string for the truncated field, if that is text."""

        def get_blanked_field(name: str) -> Any:
            value = get_field(name)
            return "" if name == self._truncated_field and isinstance(value, str) else value

        return get_blanked_field


@contextmanager
def attach_config_path(config_path: ConfigPath) -> Iterator[None]:
    """Convert a TemplateError or InputError in the block to an ExperimentError at `config_path`."""
    try:
        yield
    except (TemplateError, InputError) as error:
        raise ExperimentError(config_path, str(error)) from None


def validate_template_columns(
    config_path: ConfigPath, templates: Iterable[Template], get_field: FieldGetter
) -> None:
    """Raise ExperimentError if a template reads a column that is missing or hidden."""
    with attach_config_path(config_path):
        for template in templates:
            for column in template.columns:
                get_field(column)


def list_prompt_templates(prompt: Prompt) -> list[str]:
    return [prompt] if isinstance(prompt, str) else [prompt.user, prompt.system or ""]


def find_common_prompt_columns(prompts: Iterable[Prompt]) -> list[str]:
    """Return the columns that every prompt reads. An invalid prompt is reported when it is used."""
    column_sets = []
    with suppress(TemplateError):
        for prompt in prompts:
            templates = map(Template, list_prompt_templates(prompt))
            column_sets.append({column for template in templates for column in template.columns})
    return sorted(set.intersection(*column_sets)) if column_sets else []
