"""Detects the prefix that the prompts of a cell share, for the provider's prompt cache."""

from collections.abc import Sequence

from evalfleet_schemas.messages import Message, list_texts

_MAX_COMPARISONS = 8


class SharedPrefixDetector:
    """Compares consecutive prompts until two pairs give the same length, which is then final."""

    def __init__(self) -> None:
        self._previous_messages: Sequence[Message] = ()
        self._measured_lengths: list[int] = []
        self._prefix_length: int | None = None

    def detect_length(self, messages: Sequence[Message]) -> int:
        """Return the prefix's length in characters, or 0 until it is determined."""
        if self._prefix_length is not None:
            return self._prefix_length
        if self._previous_messages and self._previous_messages != messages:
            length = _measure_common_prefix(self._previous_messages, messages)
            if length in self._measured_lengths or len(self._measured_lengths) == _MAX_COMPARISONS:
                self._prefix_length = min(length, max(self._measured_lengths))
                self._previous_messages = ()
                return self._prefix_length
            self._measured_lengths.append(length)
        self._previous_messages = messages
        return 0


def _measure_common_prefix(first: Sequence[Message], second: Sequence[Message]) -> int:
    """Return the length of the common prefix, rounded down to the end of a line or message."""
    length = 0
    for first_text, second_text in zip(list_texts(first), list_texts(second), strict=False):
        if first_text != second_text:
            first_lines = first_text.split("\n")[:-1]
            second_lines = second_text.split("\n")[:-1]
            for first_line, second_line in zip(first_lines, second_lines, strict=False):
                if first_line != second_line:
                    break
                length += len(first_line) + 1
            return length
        length += len(first_text)
    return length
