"""The parser interface, and the status of a parsed reply."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from evalfleet_tasks.parsers.structure.reasoning import remove_reasoning
from evalfleet_tasks.parsers.structure.refusals import is_refusal

type Status = Literal["ok", "unparsed", "refused", "truncated", "failed", "pending"]
type Parser = Callable[[ParserInput], str | None]


class ParserInput(NamedTuple):
    text: str  # the reply without its reasoning
    is_truncated: bool = False
    question: str = ""  # the item's input
    options: Sequence[str] = ()  # of a choice item


def parse_response(
    text: str, finish: str, parse: Parser, question: str = "", options: Sequence[str] = ()
) -> tuple[str | None, Status]:
    """Return the prediction and the status of the reply `text`, whose finish reason is `finish`."""
    if finish == "refusal":
        return None, "refused"
    visible_text = remove_reasoning(text)
    if visible_text is None:
        return None, "truncated"
    is_truncated = finish == "length"
    prediction = parse(ParserInput(visible_text, is_truncated, question, options))
    if prediction is not None:
        return prediction, "ok"
    if is_truncated:
        return None, "truncated"
    return None, "refused" if is_refusal(visible_text) else "unparsed"
