"""Loads responses from the cache into a frame."""

import polars as pl

from evalfleet_store.response_cache import ResponseCache

TOKEN_COLUMNS = pl.col("^.*_tokens$")

# The fields of a stored response's JSON that results need.
_RESPONSE_SCHEMA = {
    "text": pl.String,
    "finish": pl.String,
    "model": pl.String,
    "input_tokens": pl.Int64,
    "output_tokens": pl.Int64,
    "cached_tokens": pl.Int64,
    "cache_write_tokens": pl.Int64,
    "cache_write_1h_tokens": pl.Int64,
    "service_tier": pl.String,
    "reported_cost": pl.Float64,
    "batched": pl.Boolean,
    "served_model": pl.String,
}
_KEYS_PER_QUERY = 100_000
_MAX_TOKEN_COUNT = 10**9


def load_responses(
    keys: pl.Series, response_cache: ResponseCache, with_logprobs: bool = False
) -> pl.DataFrame:
    """Return a row for each key with a stored response: its reply, usage and billing fields."""
    # One query is made even for no keys, so that the frame has its columns.
    responses = pl.concat(
        _decode_responses(keys.slice(start, _KEYS_PER_QUERY), response_cache, with_logprobs)
        for start in range(0, len(keys) + 1, _KEYS_PER_QUERY)
    )
    # Release 0.2.0 stored any usage that a reply reported. A count beyond Int64 decodes as null.
    is_out_of_range = pl.any_horizontal(~TOKEN_COLUMNS.is_between(0, _MAX_TOKEN_COUNT))
    has_invalid_usage = is_out_of_range.fill_null(False) | pl.col("has_overflow")
    # A prompt that a content filter rejected reached no model, and is not billed.
    is_filtered = (
        pl.col("finish").eq_missing("refusal")
        & pl.col("model").is_null()
        & pl.col("input_tokens").is_null()
    )
    return responses.select(
        "key",
        pl.col("text").fill_null("").alias("reply"),
        pl.col("finish").fill_null("stop"),
        pl.when(~has_invalid_usage).then(TOKEN_COLUMNS).fill_null(0),
        "batched",
        "service_tier",
        "reported_cost",
        "served_model",
        "logprobs",
        _is_filtered=is_filtered,
        reported_model="model",
    )


def _decode_responses(
    keys: pl.Series, response_cache: ResponseCache, with_logprobs: bool
) -> pl.DataFrame:
    rows = response_cache.read_responses(keys.sort().to_list())
    response_json = pl.col("answer")
    needs_logprobs = response_json.str.contains('"logprobs":', literal=True) & with_logprobs
    return pl.DataFrame(rows, {"key": pl.String, "answer": pl.String}, orient="row").select(
        "key",
        response_json.str.json_decode(pl.Struct(_RESPONSE_SCHEMA)).struct.unnest(),
        logprobs=pl.when(needs_logprobs).then(response_json).str.json_path_match("$.logprobs"),
        has_overflow=response_json.str.contains(r'_tokens":-?\d{19}'),
    )
