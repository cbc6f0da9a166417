"""Shortens one field of a prompt until the whole prompt fits a number of tokens."""

import math
import re
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from pathlib import Path

lazy import tokenizers
lazy from huggingface_hub import hf_hub_download

from evalfleet_scheduler.prompts.template import TemplateError
from evalfleet_schemas.errors import InputError
from evalfleet_schemas.messages import Message, list_texts

# Returns the end offset of each token, which is 0 for a special token that is not in the text.
type Tokenizer = Callable[[str], list[int]]

_TOKEN = re.compile(r" ?[A-Za-z]{1,5}|\s+|.", re.S)  # slightly more tokens than real vocabularies
_INITIAL_CHARACTERS_PER_TOKEN = 5
_MARGIN_TOKENS = 16


def truncate_prompt(
    render: Callable[[str], list[Message]], text: str, max_tokens: int, tokenize: Tokenizer
) -> list[Message]:
    """Return `render(prefix)` for the longest prefix of `text` that gives at most `max_tokens`."""

    @cache
    def count_tokens(prefix: str) -> int:
        return sum(len(tokenize(content)) for content in list_texts(render(prefix)))

    # Start from a prefix that is already too long, so that the rest is never tokenized.
    length = _INITIAL_CHARACTERS_PER_TOKEN * max_tokens
    while length < len(text) and count_tokens(text[:length]) < max_tokens + _MARGIN_TOKENS:
        length *= 2
    text = text[:length]
    token_ends: list[int] = []
    while (token_count := count_tokens(text)) > max_tokens:
        if not text:
            raise TemplateError(
                f"the prompt has {token_count} tokens without the text to cut; "
                f"`fit.tokens` is {max_tokens}"
            )
        if not token_ends:
            token_ends = [end for end in tokenize(text) if end]
            # The template may insert the text more than once.
            inserted_token_count = token_count - count_tokens("")
            insertion_count = max(1, round(inserted_token_count / max(1, len(token_ends))))
        removed_count = math.ceil((token_count - max_tokens) / insertion_count)
        token_ends = token_ends[:-removed_count]
        text = text[: token_ends[-1]] if token_ends else ""
    return render(text)


@cache
def load_tokenizer(name: str | None, base_directory: Path) -> Tokenizer:
    """Load the tokenizer of a model directory or hub id. If `name` is None, return an estimator."""
    if name is None:
        return lambda text: list(accumulate(map(len, _TOKEN.findall(text))))
    try:
        local_path = base_directory / name / "tokenizer.json"
        path = str(local_path) if local_path.is_file() else hf_hub_download(name, "tokenizer.json")
        tokenizer = tokenizers.Tokenizer.from_file(path)
    except Exception as error:  # neither library's exceptions have a common base class
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"the tokenizer {name!r} does not load: {reason}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: [end for _, end in tokenizer.encode(text).offsets]
