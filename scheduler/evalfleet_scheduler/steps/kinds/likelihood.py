"""The step `reply` under `method: likelihood`, which makes one request for each option."""

from collections.abc import Callable, Sequence
from string import ascii_uppercase as LETTERS

from evalfleet_scheduler.steps.compile_context import CompileContext, RequestSpec
from evalfleet_scheduler.steps.graph import ItemContext, Node, StepFailed, StepFunction
from evalfleet_schemas.errors import ExperimentError
from evalfleet_schemas.messages import Message, Role, require_text
from evalfleet_schemas.requests import Response

# The defaults of lm-evaluation-harness. They are part of cache keys.
_OPTION_DELIMITER = " "
_EXAMPLE_DELIMITER = "\n\n"
_DELIMITERS_BY_ROLE: dict[Role, str] = {
    "system": _EXAMPLE_DELIMITER,
    "user": _OPTION_DELIMITER,
    "assistant": _EXAMPLE_DELIMITER,
}


def compile_likelihood_step(prompt_spec: RequestSpec, context: CompileContext) -> StepFunction:
    """Return a function that scores each option as a continuation of `prompt_spec`'s messages.

    Its response lists the options as text, and has their log-likelihoods as `logprobs`.
    """
    option_lists: list[list[str]] = context.items.column_lists["options"]
    _validate_options(option_lists, context)
    prompt_node = context.build_node(_make_prompt_renderer(prompt_spec, context))
    option_nodes = [
        _build_option_node(prompt_spec.binding_name, prompt_node, option_index, context)
        for option_index in range(max(map(len, option_lists), default=0))
    ]

    def score_options(item_context: ItemContext) -> str:
        options = option_lists[item_context.item.index]
        nodes = option_nodes[: len(options)]
        results = item_context.item.evaluate_independent_nodes(nodes)
        if any(result.failure for result in results):
            for result in results:  # the item's cost includes the requests that succeeded
                item_context.result.request_keys |= result.request_keys
            raise next(result.failure for result in results if result.failure)
        log_likelihoods = [float(result.value.text) for result in results]
        ranking = sorted(range(len(options)), key=lambda index: -log_likelihoods[index])
        # The results show the last request as the item's, so that is the most likely option's.
        for index in reversed(ranking):
            item_context.get_output(nodes[index])
        text = _format_ranking(ranking, options, log_likelihoods)
        item_context.result.response = Response(
            text=text, logprobs=[*log_likelihoods], model=results[0].value.model
        )
        return text

    return score_options


def _validate_options(option_lists: Sequence[Sequence[str]], context: CompileContext) -> None:
    for index, options in enumerate(option_lists):
        if "" in options:
            raise ExperimentError(
                ("datasets", context.dataset.name, "options"),
                f"option {LETTERS[options.index('')]} of the item at "
                f"{context.items.get_item_location(index)} is empty, so it has no log-likelihood",
            )


def _make_prompt_renderer(
    prompt_spec: RequestSpec, context: CompileContext
) -> Callable[[ItemContext], str]:
    """Return a function that joins an item's messages into plain text, ending in the delimiter."""

    def render_prompt(item_context: ItemContext) -> str:
        messages = require_text(prompt_spec.render_messages(item_context))
        prompt = "".join(text + _DELIMITERS_BY_ROLE[role] for role, text in messages)
        if prompt.isspace():
            raise context.make_item_error(item_context, "the prompt is empty")
        return prompt

    return render_prompt


def _build_option_node(
    binding_name: str, prompt_node: Node, option_index: int, context: CompileContext
) -> Node:
    """Return a node whose value is the response for one of the item's options."""
    option_lists = context.items.column_lists["options"]

    def render_messages(item_context: ItemContext) -> list[Message]:
        prompt: str = item_context.get_output(prompt_node)
        option = option_lists[item_context.item.index][option_index]
        # Tokenizers attach whitespace to the word that follows it.
        stripped_prompt = prompt.rstrip()
        return [("user", stripped_prompt), ("assistant", prompt[len(stripped_prompt) :] + option)]

    get_response = context.compile_request(RequestSpec(binding_name, render_messages))

    def get_scored_response(item_context: ItemContext) -> Response:
        response = get_response(item_context, lambda: "0")
        if response.finish == "refusal":
            message = f"the provider refused option {LETTERS[option_index]}: {response.text}"
            raise StepFailed("refused", message)
        return response

    return context.build_node(get_scored_response)


def _format_ranking(
    ranking: Sequence[int], options: Sequence[str], log_likelihoods: Sequence[float]
) -> str:
    return "\n".join(
        f"{LETTERS[index]}. {options[index]} [{log_likelihoods[index]:.2f}; "
        f"{log_likelihoods[index] / len(options[index]):.3f} per character]"
        for index in ranking
    )
