"""Truncation of a prompt to a token limit."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from evalfleet_scheduler.prompts.truncation import load_tokenizer, truncate_prompt

tokenize = load_tokenizer(None, Path())


def render_messages(text):
    return [("user", f"Text:{text}|Answer:")]


@given(
    st.lists(st.sampled_from(["word ", "a", "标", " " * 40, "\n"]), max_size=300),
    st.integers(6, 80),
)
def test_longest_prefix_within_token_limit_is_kept(fragments, max_tokens):
    text = "".join(fragments)
    candidates = [render_messages(text[:end]) for end in (0, *tokenize(text))]
    within_limit = [
        messages for messages in candidates if len(tokenize(messages[0][1])) <= max_tokens
    ]
    assert truncate_prompt(render_messages, text, max_tokens, tokenize) == within_limit[-1]


def test_only_prefix_of_long_text_is_tokenized():
    tokenized_lengths = []

    def tokenize_and_record(text):
        tokenized_lengths.append(len(text))
        return tokenize(text)

    truncate_prompt(render_messages, "word " * 200_000, 100, tokenize_and_record)
    assert sum(tokenized_lengths) < 10_000
