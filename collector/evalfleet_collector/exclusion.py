"""Keeps responses out of the scores when the model behind a name changed between requests."""

from collections.abc import Iterator, Mapping
from functools import reduce

import polars as pl

from evalfleet_schemas.requests import ModelBinding, ModelIdentity


def find_mixed_model_bindings(
    request_table: pl.DataFrame, bindings: Mapping[str, ModelBinding]
) -> Iterator[list[str]]:
    """Yield the binding names of each target whose responses came from more than one model."""
    identities_by_queue: dict[str, list[ModelIdentity]] = {}
    rows = request_table.select("_binding", "reported_model", "served_model").unique().rows()
    for binding_name, reported_model, served_model in rows:
        binding = bindings[binding_name]
        if binding.is_billed and not binding.mixed_models:
            identity = ModelIdentity(reported_model or "", served_model or "")
            identities_by_queue.setdefault(binding.target.queue_name, []).append(identity)
    for queue_name, identities in identities_by_queue.items():
        expected = reduce(ModelIdentity.merge, identities)
        if any(map(expected.describe_difference, identities)):
            yield [name for name in bindings if bindings[name].target.queue_name == queue_name]


def mark_excluded_as_failed(answers: pl.DataFrame, exclusions: Mapping[str, str]) -> pl.DataFrame:
    """Fail each answer that used an excluded response. `exclusions` maps keys to error messages."""
    if not exclusions:
        return answers
    keys = pl.col("keys") if "keys" in answers.columns else pl.concat_list("key")
    errors = keys.list.eval(pl.element().replace_strict(exclusions, default=None))
    error = errors.list.drop_nulls().list.first()
    return answers.with_columns(
        status=pl.when(error.is_null()).then("status").otherwise(pl.lit("failed")),
        prediction=pl.when(error.is_null()).then("prediction"),
        error=pl.coalesce(error, "error"),
    )
