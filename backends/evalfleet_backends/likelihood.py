"""What the backends share for `likelihood` requests: their parameters and their messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from evalfleet_schemas.messages import Message, require_text

# They affect only generated text. A model may have them for its other tasks.
GENERATION_PARAMS = frozenset(
    {
        "chat_template_kwargs",
        "frequency_penalty",
        "logit_bias",
        "logprobs",
        "max_completion_tokens",
        "max_tokens",
        "min_p",
        "n",
        "presence_penalty",
        "reasoning_effort",
        "repetition_penalty",
        "response_format",
        "seed",
        "stop",
        "temperature",
        "tool_choice",
        "tools",
        "top_k",
        "top_logprobs",
        "top_p",
    }
)


def remove_generation_params(params: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in params.items() if name not in GENERATION_PARAMS}


def get_context_and_continuation(messages: Sequence[Message]) -> tuple[str, str]:
    """Return a request's two texts. The whitespace between them belongs to the continuation."""
    (_, context), (_, continuation) = require_text(messages)
    return context, continuation
