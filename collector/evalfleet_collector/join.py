"""Joins item records to stored responses, giving each item its prediction, status and cost."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase

import polars as pl

from evalfleet_collector.costs import add_cost_column
from evalfleet_collector.stored_responses import TOKEN_COLUMNS, load_responses
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.requests import ModelBinding
from evalfleet_store.response_cache import ResponseCache
from evalfleet_tasks.parsers.logprobs import LabelProbabilities
from evalfleet_tasks.scoring import Scorer

_INPUT_HASH = "_input_hash"


@dataclass(frozen=True)
class ResponseJoiner:
    """Reads the outcomes of a run's requests, as frames."""

    response_cache: ResponseCache
    bindings: Mapping[str, ModelBinding]
    get_binding_name: Callable[[str], str]  # by key
    errors_by_key: Mapping[str, str]  # of the requests that failed in this run

    def join_item_records(self, records: pl.DataFrame, scorer: Scorer) -> pl.DataFrame:
        """Add each item's reply, prediction, status, tokens and cost.

        Either all records come from steps, and list their requests in `_answer_keys`, or none does.
        """
        if "_answer_keys" not in records.columns:
            return add_cost_column(self._join_single_responses(records, scorer), self.bindings)
        keys = records["_answer_keys"].explode(empty_as_null=True).drop_nulls().unique()
        return join_step_responses(records, self.load_requests(keys.to_list()), scorer)

    def load_requests(self, keys: Sequence[str]) -> pl.DataFrame:
        """Return a row for each key, with its `_binding` name, status, usage and cost."""
        requests = pl.DataFrame(
            {"key": keys, "_binding": [self.get_binding_name(key) for key in keys]},
            {"key": pl.String, "_binding": pl.String},
        )
        failed_keys = pl.Series(list(self.errors_by_key), dtype=pl.String)
        status = (
            pl.when(pl.col("reply").is_not_null())
            .then(pl.lit("ok"))
            .when(pl.col("key").is_in(failed_keys.implode()))
            .then(pl.lit("failed"))
            .otherwise(pl.lit("pending"))
        )
        responses = load_responses(requests["key"], self.response_cache)
        requests = requests.join(responses, "key", "left").with_columns(status=status)
        return add_cost_column(requests, self.bindings)

    def _join_single_responses(self, records: pl.DataFrame, scorer: Scorer) -> pl.DataFrame:
        """Join records that have one `key` each, and for a baseline a `_prediction_index`."""
        keys = (
            records.select("key", trained=pl.col("_prediction_index").is_not_null())
            .drop_nulls()
            .unique()
        )
        chat_keys = keys.filter(~pl.col("trained"))["key"]
        training_keys = keys.filter("trained")["key"]
        responses = load_responses(chat_keys, self.response_cache, scorer.task_type.has_labels)
        baselines = _load_baseline_predictions(training_keys, self.response_cache, scorer.task)

        answered_keys = pl.concat([responses["key"], baselines["key"].unique()]).to_frame()
        errors = pl.DataFrame(
            {"key": list(self.errors_by_key), "error": list(self.errors_by_key.values())},
            {"key": pl.String, "error": pl.String},
        ).join(answered_keys, "key", "anti")

        answers = left_join(left_join(records, responses, ["key"]), errors, ["key"])
        answers = _parse_replies(answers, scorer).drop("finish")
        if baselines.height:
            answers = _merge_baseline_predictions(answers, baselines)
        return answers.drop("_prediction_index")


def join_step_responses(
    records: pl.DataFrame, requests: pl.DataFrame, scorer: Scorer
) -> pl.DataFrame:
    """Parse the replies of records from steps, and add the summed usage of their `_answer_keys`.

    These records carry their reply, because a template or a predictions file may have produced it.
    """
    item_keys = (
        records.select(key="_answer_keys").with_row_index().explode("key", empty_as_null=True)
    )
    is_cost_known = (pl.col("cost").is_not_null() | pl.col("key").is_null()).all()
    usage = (
        left_join(item_keys, requests, ["key"])
        .group_by("index", maintain_order=True)
        .agg(TOKEN_COLUMNS.sum(), pl.when(is_cost_known).then(pl.sum("cost")))
    )
    answers = records.hstack(usage.drop("index"))
    if scorer.task.method == "likelihood":
        answers = _choose_options(answers)
    else:
        answers = _parse_replies(answers, scorer)
    answers = answers.with_columns(
        pl.when(pl.col("_forced_status").is_null()).then("prediction"),
        status=pl.coalesce("_forced_status", "status"),
    ).drop("_forced_status", "_answer_keys")
    if "extracted_prediction" in answers.columns:
        return _apply_extracted_predictions(answers)
    return answers


def left_join(left: pl.DataFrame, right: pl.DataFrame, on: Sequence[str]) -> pl.DataFrame:
    """Left-join, keeping the order of `left` and matching null to null."""
    return left.join(right, on, "left", nulls_equal=True, maintain_order="left")


def _apply_extracted_predictions(answers: pl.DataFrame) -> pl.DataFrame:
    """Fill in unparsed rows from `extracted_prediction`, and flag them in `extracted`."""
    is_extracted = (pl.col("status") == "unparsed") & pl.col("extracted_prediction").is_not_null()
    return answers.with_columns(
        prediction=pl.when(is_extracted).then("extracted_prediction").otherwise("prediction"),
        status=pl.when(is_extracted).then(pl.lit("ok")).otherwise("status"),
        extracted=is_extracted,
    ).drop("extracted_prediction")


def _choose_options(answers: pl.DataFrame) -> pl.DataFrame:
    """Add `log_likelihoods`, the predictions by their sum and per character, and `status`."""

    def get_best_letter(scores: pl.Expr) -> pl.Expr:
        """Of equal scores, the first wins."""
        letters = dict(enumerate(ascii_uppercase))
        return scores.list.arg_max().replace_strict(letters, return_dtype=pl.String)

    log_likelihoods = pl.col("logprobs").str.json_decode(pl.List(pl.Float64))
    lengths = pl.col("options").list.eval(pl.element().str.len_chars())
    return answers.with_columns(
        log_likelihoods=log_likelihoods,
        prediction=get_best_letter(log_likelihoods),
        prediction_norm=get_best_letter(log_likelihoods / lengths),
        status=pl.lit("ok"),  # an item without log-likelihoods has a `_forced_status`
    ).drop("logprobs")


def _parse_replies(answers: pl.DataFrame, scorer: Scorer) -> pl.DataFrame:
    """Add `prediction` and `status`. Each distinct combination of arguments is parsed once."""
    columns: list[str] = [n for n in ("reply", "finish", "options") if n in answers.columns]
    question = pl.lit("")
    if scorer.task_type.uses_question:
        # Joining on the input itself would copy its text once for each cell and seed.
        answers = answers.with_columns(pl.col("input").hash().alias(_INPUT_HASH))
        columns.append(_INPUT_HASH)
        question = pl.col("input")
    distinct = answers.select(*columns, question=question).drop_nulls(columns).unique(columns)
    options = pl.col("options") if "options" in columns else pl.lit(None)
    arguments = distinct.select("reply", "finish", options, "question")
    parsed = pl.DataFrame(
        [scorer.parse_reply(*row) for row in arguments.iter_rows()],
        {"prediction": pl.String, "status": pl.String},
        orient="row",
    )
    status_without_reply = (
        pl.when(pl.col("error").is_null()).then(pl.lit("pending")).otherwise(pl.lit("failed"))
    )
    answers = left_join(answers, distinct.select(columns).hstack(parsed), columns)
    answers = answers.with_columns(pl.col("status").fill_null(status_without_reply))
    if scorer.task_type.has_labels and answers["logprobs"].null_count() < answers.height:
        answers = _add_label_probabilities(answers, scorer.task)
    return answers.drop("logprobs", _INPUT_HASH, strict=False)


def _add_label_probabilities(answers: pl.DataFrame, task: Task) -> pl.DataFrame:
    """Add `probabilities`, a list in the order of the task's labels, and `probability`."""
    wordings = dict(task.label_wordings)
    if task.positive and len(wordings) == 2:  # "not spam" counts for the label that is not "spam"
        (negative,) = wordings.keys() - {task.positive}
        wordings[negative] = [*wordings[negative], f"not {task.positive}"]
    compute_probabilities = LabelProbabilities(wordings)
    rows = answers.select("logprobs", "prediction", "status").iter_rows()
    probabilities = [
        compute_probabilities(logprobs, prediction) if logprobs and status != "refused" else None
        for logprobs, prediction, status in rows
    ]
    answers = answers.with_columns(pl.Series("probabilities", probabilities, pl.List(pl.Float64)))
    return answers.with_columns(_build_probability_column(task))


def _build_probability_column(task: Task) -> pl.Expr:
    """Return `probability`: that of the positive label, or without one the highest."""
    probabilities = pl.col("probabilities").list
    if not task.positive:
        return probabilities.max().alias("probability")
    positive_index = list(task.label_wordings).index(task.positive)
    return probabilities.get(positive_index).alias("probability")


def _load_baseline_predictions(
    keys: pl.Series, response_cache: ResponseCache, task: Task
) -> pl.DataFrame:
    """Return a row per item of each baseline's response, by `key` and `_prediction_index`.

    A response is a JSON matrix of probabilities: a row per item, a column per sorted label.
    """
    matrix = pl.col("reply").str.json_decode(pl.List(pl.List(pl.Float64))).alias("probabilities")
    responses = load_responses(keys, response_cache).select("key", "reported_model", matrix)
    if not responses.height:
        return responses
    sorted_labels = sorted(task.label_wordings)
    task_order = [sorted_labels.index(label) for label in task.label_wordings]
    probabilities = pl.col("probabilities").list
    best_label = probabilities.arg_max().replace_strict(range(len(sorted_labels)), sorted_labels)
    return (
        responses.explode("probabilities", empty_as_null=False)
        .with_columns(
            probabilities.gather(task_order),
            _prediction_index=pl.int_range(pl.len()).over("key"),
            reply=best_label,
            prediction=best_label,
            status=pl.lit("ok"),
        )
        .with_columns(_build_probability_column(task))
    )


def _merge_baseline_predictions(answers: pl.DataFrame, baselines: pl.DataFrame) -> pl.DataFrame:
    """Join `baselines` to `answers`, preferring its values in the columns that both have."""
    join_columns = ["key", "_prediction_index"]
    shared_columns = [
        name for name in baselines.columns if name in answers.columns and name not in join_columns
    ]
    return (
        left_join(answers, baselines, join_columns)
        .with_columns(pl.coalesce(f"{name}_right", name).alias(name) for name in shared_columns)
        .drop(f"{name}_right" for name in shared_columns)
    )
