"""Prints untrusted text safely, and formats tables for a terminal."""

import re
import sys
from collections.abc import Iterable, Sequence

lazy from rich.cells import cell_len

# C0 and C1 controls except tab and newline, and the bidirectional overrides and isolates.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: object) -> str:
    """Replace control characters with backslash escapes, to prevent terminal escape injection."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def print_text(text: object = "", *, to_stderr: bool = False) -> None:
    """Print `text` with its control characters escaped, and flush."""
    print(escape_control_characters(text), file=sys.stderr if to_stderr else sys.stdout, flush=True)


def format_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Return aligned columns, never truncated or wrapped. Numeric columns are right-aligned."""
    text_rows = [
        [escape_control_characters(value).replace("\n", " ") for value in row]
        for row in (header, *rows)
    ]
    columns = [_pad_column(column) for column in zip(*text_rows, strict=True)]
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _pad_column(values: Sequence[str]) -> list[str]:
    """Pad a column, whose header is `values[0]`, to one width. Numbers are right-aligned."""
    width = max(map(cell_len, values))
    is_numeric = all(re.fullmatch(r"[\d,.%]*|-", value) for value in values[1:])
    padded_values = []
    for value in values:
        padding = " " * (width - cell_len(value))
        padded_values.append(padding + value if is_numeric else value + padding)
    return padded_values
