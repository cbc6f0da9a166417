"""The mock API's /completions, which echoes a prompt with simulated log-probabilities."""

import re
import zlib
from itertools import accumulate

from tests.support.mock_api.billing import TokenUsage

_TOKEN = re.compile(r" ?\w+| ?[^\w\s]|\s")
_BOS_TOKEN = "<s>"
_GENERATED_TOKEN = "\n"
_GENERATED_LOGPROB = -0.5


def split_tokens(text):
    return _TOKEN.findall(text)


def make_default_logprob(prefix, token):
    """Return a value from -9 to -1 that depends on the token and on all the text before it."""
    return -1 - zlib.crc32(f"{prefix}{token}".encode()) % 8000 / 1000


def count_completion_usage(request):
    return TokenUsage(1 + len(split_tokens(request.prompt)), 1)


def build_completion(request, model, logprob_hook, echo_format):
    """Return the response body. See `MockApiServer.echo_format`."""
    tokens = split_tokens(request.prompt)
    prefixes = accumulate(tokens, initial="")
    prompt_logprobs = {
        "tokens": [_BOS_TOKEN, *tokens],
        "token_logprobs": [None, *map(logprob_hook, prefixes, tokens, strict=False)],
    }
    logprobs = {"tokens": [_GENERATED_TOKEN], "token_logprobs": [_GENERATED_LOGPROB]}
    choice = {"index": 0, "text": _GENERATED_TOKEN, "finish_reason": "length"}
    body = {"id": "cmpl-1", "object": "text_completion", "model": model, "choices": [choice]}
    if request.body.get("echo") and echo_format == "separate":
        body["prompt"] = [{"text": request.prompt, "logprobs": prompt_logprobs}]
    elif request.body.get("echo") and echo_format == "inline":
        choice["text"] = request.prompt + _GENERATED_TOKEN
        logprobs = {name: prompt_logprobs[name] + logprobs[name] for name in logprobs}
    choice["logprobs"] = None if request.body.get("logprobs") is None else logprobs
    usage = count_completion_usage(request)
    body["usage"] = {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
    }
    return body
