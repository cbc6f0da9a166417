"""Removal of the reasoning that a model marks up in its reply."""

import re

_TAG_NAME = r"(?:(?:seed:)?think|thinking|reasoning|thoughts?|scratchpad)"
# Keyed by the first character, because a search for one literal prefix is much faster than a
# search for alternatives. The group `closing` matches in the delimiters that end reasoning.
_DELIMITERS = {
    "<": re.compile(
        rf"<(?i:{_TAG_NAME}>|\|begin_of_thought\|>|\|start_thinking\|>|\|channel\|>analysis"
        rf"|(?P<closing>/{_TAG_NAME}>|\|end_of_thought\|>|\|end_thinking\|>"
        r"|\|channel\|>final[^<]{0,20}(?:<\|constrain\|>\w{1,20})?<\|message\|>))"
    ),
    "[": re.compile(r"\[(?P<closing>/)?THINK\]"),
    "◁": re.compile(r"◁(?P<closing>/)?think▷"),
}
_RESPONSE_TOKEN = re.compile(
    r"<\|(?:(?:begin|end)_of_(?:solution|box)|(?:START|END)_RESPONSE|return|end)\|>"
)
# The harmony format as it appears when a server drops its special tokens.
_PLAIN_ANALYSIS_CHANNEL = re.compile(r"\s*(?:assistant)?analysis[A-Z][a-z ]")
_PLAIN_FINAL_CHANNEL = "assistantfinal"


def remove_reasoning(text: str) -> str | None:
    """Return the text after the last reasoning block, or None if that block is not closed.

    An opening delimiter is not required, because chat templates put it in the prompt. Later steps
    send the result in their prompts, so whitespace is preserved: it is part of their cache keys.
    """
    start = find_reasoning_end(text)
    if start is None:
        return None
    visible_text = text[start:]
    return _RESPONSE_TOKEN.sub("", visible_text) if "<" in visible_text else visible_text


def find_reasoning_end(text: str) -> int | None:
    """Return the index after the last reasoning block: 0 without one, None if it is not closed."""
    end = 0
    last_opening_index = 0 if _PLAIN_ANALYSIS_CHANNEL.match(text) else -1
    if _PLAIN_FINAL_CHANNEL in text:
        end = text.rindex(_PLAIN_FINAL_CHANNEL) + len(_PLAIN_FINAL_CHANNEL)
    for first_character, pattern in _DELIMITERS.items():
        if first_character not in text:
            continue
        for delimiter in pattern.finditer(text):
            if delimiter["closing"]:
                end = max(end, delimiter.end())
            else:
                last_opening_index = max(last_opening_index, delimiter.start())
    return None if last_opening_index >= end else end
