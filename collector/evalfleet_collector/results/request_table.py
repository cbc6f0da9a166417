"""The request table, which has a row per distinct request of a run, and its totals."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import polars as pl

from evalfleet_tasks.scoring import IS_ANSWERED

# Manifest keys: requests that this command executed, and requests answered from the cache.
_EXECUTED = "bought"
_CACHED = "cached"


class _Totals(NamedTuple):
    request_count: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0  # None if the cost of any request is unknown


def select_request_columns(answers: pl.DataFrame) -> pl.DataFrame:
    """Return the request table's columns. They hold no text, as there may be millions of rows."""
    return answers.drop_nulls(["key", "_binding"]).select(
        pl.col("key").hash(),
        pl.col("_binding", "reported_model", "served_model", "status").cast(pl.Categorical),
        "input_tokens",
        "output_tokens",
        "cost",
    )


def build_request_table(frames: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate frames from `select_request_columns`, keeping each request's first row."""
    return pl.concat(frames).filter(pl.col("key").is_first_distinct())


def compute_totals(request_table: pl.DataFrame, executed_keys: Sequence[str]) -> dict[str, Any]:
    """Return the manifest's `calls`, `tokens` and `cost`, split into executed and cached.

    Each string in `executed_keys` holds one or more cache keys, separated by spaces.
    """
    keys = pl.Series(executed_keys, dtype=pl.String).str.split(" ").explode(empty_as_null=False)
    outcome = (
        pl.when(~IS_ANSWERED)
        .then(pl.col("status").cast(pl.String))
        .when(pl.col("key").is_in(keys.hash().implode()))
        .then(pl.lit(_EXECUTED))
        .otherwise(pl.lit(_CACHED))
    )
    cost = pl.when(pl.col("cost").null_count() == 0).then(pl.sum("cost"))
    sums = request_table.group_by(outcome).agg(
        pl.len(), pl.sum("input_tokens", "output_tokens"), cost
    )
    totals = dict.fromkeys((_EXECUTED, _CACHED, "failed", "pending"), _Totals())
    totals |= {name: _Totals(*values) for name, *values in sums.iter_rows()}
    request_counts = {name: total.request_count for name, total in totals.items()}
    return {
        "calls": {"total": request_table.height} | request_counts,
        "tokens": {
            name: {"input": totals[name].input_tokens, "output": totals[name].output_tokens}
            for name in (_EXECUTED, _CACHED)
        },
        "cost": {name: totals[name].cost for name in (_EXECUTED, _CACHED)},
    }
