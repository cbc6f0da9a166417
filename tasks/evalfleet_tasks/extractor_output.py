"""The argument of `TaskType.parse_extractor_output`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from evalfleet_schemas.config.task import Task


class Output(NamedTuple):
    """An extractor's output, with what it is validated against."""

    text: str
    reply: str  # the reply that the extractor was given
    options: Sequence[str]
    task: Task
    parse_value: Callable[[str], str | None]  # the task's built-in parser

    @property
    def stripped_text(self) -> str:
        """`text` without surrounding emphasis and quotes, or a final period."""
        return self.text.removesuffix(".").strip("*`\"' ").removesuffix(".")

    def find_quotation(self) -> str | None:
        """Return the text if it occurs in `reply`, so that an extractor cannot invent an answer."""
        reply = " ".join(self.reply.casefold().split())
        for quotation in (self.text, self.stripped_text):
            if " ".join(quotation.casefold().split()) in reply:
                return quotation
        return None
