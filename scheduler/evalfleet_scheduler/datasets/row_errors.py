"""Collects the errors of a table's rows, so that one message lists them together."""

from evalfleet_scheduler.datasets.table import Table
from evalfleet_schemas.errors import InputError

_MAX_LISTED_MESSAGES = 6
_MAX_LISTED_LOCATIONS = 5  # of each message
_MAX_DISTINCT_MESSAGES = 1000  # a message with a spelling suggestion is slow to build


class RowErrors:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._rows_by_message: dict[str, list[int]] = {}

    def add_error(self, row: int, message: str) -> None:
        """Record an error of the row with index `row`. Raises InputError if there are too many."""
        self._rows_by_message.setdefault(message, []).append(row)
        if len(self._rows_by_message) > _MAX_DISTINCT_MESSAGES:
            raise InputError(self._format_errors(count_prefix="at least "))

    def raise_errors(self) -> None:
        """Raise InputError if any error was recorded."""
        if self._rows_by_message:
            raise InputError(self._format_errors())

    def _format_errors(self, count_prefix: str = "") -> str:
        groups = sorted(self._rows_by_message.items(), key=lambda group: -len(group[1]))
        lines = [
            f"{format_row_locations(self._table, rows)}: {message}"
            for message, rows in groups[:_MAX_LISTED_MESSAGES]
        ]
        row_count = len({row for _, rows in groups for row in rows})
        if row_count == len(lines) == 1:
            return lines[0]
        if omitted_count := sum(len(rows) for _, rows in groups[_MAX_LISTED_MESSAGES:]):
            lines.append(f"and {omitted_count:,} more")
        subject = "row is" if row_count == 1 else "rows are"
        heading = f"{self._table.name}: {count_prefix}{row_count:,} {subject} invalid:"
        return "\n  ".join([heading, *lines])


def format_row_locations(table: Table, rows: list[int]) -> str:
    """Return the locations of the first few `rows`, and the number of the others."""
    locations = "; ".join(map(table.get_row_location, rows[:_MAX_LISTED_LOCATIONS]))
    omitted_count = len(rows) - _MAX_LISTED_LOCATIONS
    return f"{locations} and {omitted_count:,} more" if omitted_count > 0 else locations
