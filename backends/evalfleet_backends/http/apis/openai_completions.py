"""Log-likelihoods from OpenAI's Completions protocol, whose `echo` returns the prompt's tokens."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from evalfleet_backends.errors import BackendError, ErrorAction, ErrorCode
from evalfleet_backends.http.apis.json_values import MALFORMED_DATA_ERRORS, coerce_string
from evalfleet_backends.http.apis.openai_chat import parse_usage
from evalfleet_backends.http.apis.token_alignment import find_continuation
from evalfleet_backends.http.apis.usage import UNKNOWN_USAGE, validate_usage
from evalfleet_backends.http.endpoint import Endpoint
from evalfleet_backends.likelihood import get_context_and_continuation, remove_generation_params
from evalfleet_schemas.errors import InputError
from evalfleet_schemas.messages import Message
from evalfleet_schemas.requests import ModelBinding, Response

# Part of cache keys. Not every server accepts `max_tokens: 0`.
_ECHO_PARAMS = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
_RESERVED_PARAMS = ("echo", "prompt", "suffix", "truncate_prompt_tokens")


def build_likelihood_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the params of a `likelihood` binding, given those of its model."""
    for name in _RESERVED_PARAMS:
        if name in params:
            raise InputError(f"the parameter `{name}` cannot be set with `method: likelihood`")
    return remove_generation_params(params) | _ECHO_PARAMS


def build_completions_url(endpoint: Endpoint) -> str:
    return endpoint.build_url(f"{endpoint.url.path}/completions")


def build_likelihood_request(binding: ModelBinding, messages: Sequence[Message]) -> dict[str, Any]:
    prompt = "".join(get_context_and_continuation(messages))
    return binding.params | {"model": binding.target.model, "prompt": prompt}


def parse_likelihood_response(
    body: Mapping[str, Any], binding: ModelBinding, messages: Sequence[Message], request_size: int
) -> Response:
    """Return a response whose text is the continuation's log-likelihood.

    Raises BackendError unless the server has given the log-probabilities of the whole prompt, and
    one of MALFORMED_DATA_ERRORS if `body` is no completion.
    """
    choice = body["choices"][0]
    if choice.get("error") or choice.get("finish_reason") in ("error", "abort"):
        raise ValueError("the choice is an error")
    usage = parse_usage(body.get("usage"), reports_cost=False) or UNKNOWN_USAGE
    response = Response(
        **validate_usage(usage, binding, request_size, has_output=False)._asdict(),
        model=coerce_string(body.get("model")),
        fingerprint=coerce_string(body.get("system_fingerprint")),
    )
    if choice.get("finish_reason") == "content_filter":
        response.finish = "refusal"
        return response

    # Together gives the prompt separately. Other servers list it before the generated token.
    separate_tokens, separate_logprobs = _read_logprobs((body.get("prompt") or [None])[0])
    tokens, logprobs = _read_logprobs(choice)
    prompt_token_count = len(tokens) - 1 if len(tokens) - 1 == usage.input_tokens else None
    if separate_tokens:
        tokens, logprobs = separate_tokens, separate_logprobs
        prompt_token_count = len(tokens)
    # The first token has no log-probability, and the last one may be generated.
    prompt_logprobs = logprobs[1 : prompt_token_count or max(2, len(tokens) - 1)]
    if not any(filter(_is_logprob, prompt_logprobs)):  # some servers fill in null or 0
        raise _make_unsupported_error(response)

    context, continuation = get_context_and_continuation(messages)
    span = find_continuation(tokens, context, continuation, prompt_token_count)
    if span is None:
        detail = (
            "the tokens that the server echoed do not match the prompt and the option; "
            "it may have truncated or altered the prompt"
        )
        raise BackendError(
            ErrorAction.FAIL, ErrorCode.RESPONSE_INCOMPLETE, detail, partial_response=response
        )
    if not all(map(_is_logprob, logprobs[span])):
        raise _make_unsupported_error(response)
    response.text = repr(math.fsum(logprobs[span]))
    return response


def _read_logprobs(part: Any) -> tuple[list[str], list[Any]]:
    """Return the tokens of a choice or a prompt and their log-probabilities, or empty lists."""
    try:
        tokens, logprobs = part["logprobs"]["tokens"], part["logprobs"]["token_logprobs"]
        if len(tokens) == len(logprobs):
            return list(map(coerce_string, tokens)), list(logprobs)
    except MALFORMED_DATA_ERRORS:
        pass
    return [], []


def _is_logprob(value: object) -> bool:
    """A server's rounding can make the log-probability of a certain token slightly positive."""
    return isinstance(value, int | float) and -math.inf < value < 1e-3


def _make_unsupported_error(response: Response) -> BackendError:
    detail = (
        "/completions with `echo` and `logprobs` did not return the log-probabilities of the "
        "prompt's tokens, which `method: likelihood` needs"
    )
    return BackendError(
        ErrorAction.STOP, ErrorCode.UNSUPPORTED_SERVER, detail, partial_response=response
    )
