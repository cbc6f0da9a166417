"""The finish reasons in a predictions file, as providers and inference servers spell them."""

from typing import Literal

from evalfleet_scheduler.datasets.table import Table, normalize_name, unwrap_singleton
from evalfleet_schemas.errors import InputError

type Finish = Literal["stop", "length", "refusal"]

COLUMN_NAMES = ("finish_reason", "finish", "stop_reason")  # in order of precedence
_SPELLINGS: dict[Finish, str] = {
    "stop": """stop end_turn end eos eos_token stop_sequence stop_token complete completed
        finished tool_calls tool_call tool_use function_call none null nan""",
    "length": """length max_tokens max_output_tokens max_completion_tokens max_new_tokens
        max_length model_length model_context_window_exceeded limit token_limit truncated""",
    "refusal": """refusal refused content_filter content_filtered safety recitation blocklist
        prohibited_content spii image_safety guardrail_intervened error_toxic sensitive""",
}
_FINISH_BY_SPELLING = {
    name: finish for finish, names in _SPELLINGS.items() for name in names.split()
}


def read_finish_reasons(table: Table, column: str) -> list[Finish]:
    """Return each row's finish reason. An empty value means `stop`."""
    finishes: list[Finish] = []
    for row, value in enumerate(map(unwrap_singleton, table.get_values(column))):
        # Accept an enum's repr (`FinishReason.STOP`) and a detail (`content_filter: RECITATION`).
        name = normalize_name(value.partition(":")[0].replace("-", " ")).removeprefix(
            "finishreason."
        )
        if not (finish := _FINISH_BY_SPELLING.get(name or "stop")):
            raise InputError(
                f"{table.get_row_location(row)}: unknown finish reason {value!r:.80} in the column "
                f"{column!r}; expected stop, length, refusal or a provider's name for one of them"
            )
        finishes.append(finish)
    return finishes
