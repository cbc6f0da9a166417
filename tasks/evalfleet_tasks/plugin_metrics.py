"""Calls the user's metric functions: on each item, or on each cell's whole dataset."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from hashlib import blake2b
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from evalfleet_schemas.config.metric_declaration import MetricDeclaration
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import InputError
from evalfleet_tasks.metrics import declared, jackknife
from evalfleet_tasks.metrics.estimate import IntArray
from evalfleet_tasks.plugins import (
    PluginFunction,
    Plugins,
    accepts_arguments,
    get_plugin,
    list_parameters,
)
from evalfleet_tasks.registry import get_task_type

type RowGetter = Callable[[int], dict[str, Any]]  # by the `row` column of the answers

# The optional parameters of an item metric, by the name that a dataset metric has for each.
_OPTIONAL_PARAMETERS = {
    "rows": "row",
    "replies": "reply",
    "inputs": "input",
    "references": "references",
}
_ITEM_METRIC_HINT = (
    "A metric's first two parameters are one item's prediction and gold value, as text, unless "
    "they are named (predictions, golds). "
)
_DATASET_METRIC_HINT = 'Its arguments are lists of text, with "" for a missing prediction. '
_SKLEARN_LOSS_SUFFIXES = ("_loss", "_error")


def create_plugin_metric(
    task: Task, plugins: Plugins, name: str
) -> ItemPluginMetric | DatasetPluginMetric:
    """Choose the kind of metric by the function's signature. Raises InputError if it has none."""
    function = get_plugin(plugins, name, task.builtin_metrics)
    if (getattr(function, "__module__", None) or "").startswith("sklearn."):
        if not get_task_type(task).is_categorical:
            raise InputError(
                f"the metric {name} would get {task.type} answers as text; call it from a function "
                "of (predictions, golds) that converts them"
            )
        function = _adapt_sklearn_metric(function)
    parameters = list_parameters(function)
    if {"predictions", "golds"} <= set(parameters):
        return DatasetPluginMetric(name, function, parameters)
    return ItemPluginMetric(name, function, parameters)


def is_metric_function(function: Callable[..., Any]) -> bool:
    """Return whether `function` could be a metric, and not only a parser or a helper."""
    optional_names = {*_OPTIONAL_PARAMETERS, *_OPTIONAL_PARAMETERS.values()}
    keywords = optional_names.intersection(list_parameters(function)[2:])
    return accepts_arguments(function, 2, list(keywords))


class ItemPluginMetric:
    """A function of one item's prediction and gold value."""

    def __init__(self, name: str, function: Callable[..., Any], parameters: Sequence[str]) -> None:
        valid_keywords = list(_OPTIONAL_PARAMETERS.values())
        self._keywords = [keyword for keyword in parameters[2:] if keyword in valid_keywords]
        usage = f"(prediction, gold), then any of {', '.join(valid_keywords)}"
        self._function = PluginFunction(name, function, _ITEM_METRIC_HINT)
        self._function.validate_signature(2, self._keywords, usage)
        self.declaration = _read_declaration(name, function, is_item_mean=True)
        if math.isinf(self.declaration.worst_score) and "reply" not in self._keywords:
            raise InputError(
                f"the metric {name} has no worst score for an item without a prediction; make "
                f"that end of {name}.bounds finite, or add the parameter `reply` to be called for "
                "such items"
            )

    def score_answers(
        self, answers: pl.DataFrame, is_answered: pl.Expr, get_row: RowGetter
    ) -> pl.Series:
        """Return a score for each of `answers`; null for one that is failed or pending."""
        arguments = _select_arguments(answers, ["references", *self._keywords])
        arguments = arguments.hstack(answers.select(is_answered=is_answered))
        distinct = arguments.filter("is_answered").unique(maintain_order=True)
        scores = [self._score_item(item, get_row) for item in distinct.iter_rows(named=True)]
        distinct = distinct.with_columns(score=pl.Series(scores, dtype=pl.Float64))
        return arguments.join(distinct, arguments.columns, "left", maintain_order="left")["score"]

    def _score_item(self, item: dict[str, Any], get_row: RowGetter) -> float:
        if not item["prediction"] and "reply" not in self._keywords:
            return self.declaration.worst_score
        golds = [item["gold"]] if "references" in self._keywords else item["references"]
        keywords = {name: item[name] for name in self._keywords}
        if "row" in keywords:
            keywords["row"] = get_row(item["row"])
        scores = (
            _validate_score(
                self._function(item["prediction"], gold, **keywords),
                self._function.name,
                self.declaration,
            )
            for gold in golds
        )
        return max(scores) if self.declaration.higher_is_better else min(scores)


class DatasetPluginMetric:
    """A function of all the predictions and gold values of a cell under one seed."""

    def __init__(self, name: str, function: Callable[..., Any], parameters: Sequence[str]) -> None:
        self._optional_columns = {
            keyword: column
            for keyword, column in _OPTIONAL_PARAMETERS.items()
            if keyword in parameters
        }
        self._columns = {"predictions": "prediction", "golds": "gold"} | self._optional_columns
        usage = f"(predictions, golds), then any of {', '.join(_OPTIONAL_PARAMETERS)}"
        self._function = PluginFunction(name, function, _DATASET_METRIC_HINT)
        self._function.validate_signature(0, list(self._columns), usage)
        self.declaration = _read_declaration(name, function, is_item_mean=False)

    def score_trial(
        self, answers: pl.DataFrame, is_answered: pl.Expr, get_row: RowGetter
    ) -> pl.Series:
        """Return the list that `declared` describes for each answer of one cell and seed."""
        stored = np.zeros((answers.height, declared.STORED_WIDTH))
        items = answers.with_row_index("_index").filter(is_answered)
        is_complete = items.height == answers.height
        for block, sample in _iter_samples(items):
            # The function may reject a small sample, but must accept a complete cell.
            is_required = is_complete and block == declared.CELL_BLOCK
            value, influences = self._score_sample(sample, get_row, is_required)
            sample_id = (sample.select("row", "prediction", "reply").hash_rows() % 2**32).sum()
            constants = np.tile([sample_id, sample.height, value], (sample.height, 1))
            stored[sample["_index"].to_numpy(), block] = np.column_stack([constants, *influences])
        return pl.Series(stored).arr.to_list()

    def _score_sample(
        self, sample: pl.DataFrame, get_row: RowGetter, is_required: bool
    ) -> tuple[float, jackknife.Influences]:
        columns = _select_arguments(sample, list(self._optional_columns.values()))
        arguments = {name: columns[column].to_list() for name, column in self._columns.items()}
        if "rows" in arguments:
            arguments["rows"] = list(map(get_row, arguments["rows"]))

        def compute_value(indices: IntArray, reraise: bool = False) -> float:
            positions = indices.tolist()
            selected = {name: [values[i] for i in positions] for name, values in arguments.items()}
            try:
                value = self._function(**selected)
            except InputError:
                if reraise:
                    raise
                return math.nan
            if value is None or (_is_number(value) and not math.isfinite(value)):
                return math.nan
            return _validate_score(value, self._function.name, self.declaration)

        value = compute_value(np.arange(sample.height), is_required)
        if math.isnan(value) or sample.height == 1:
            return value, jackknife.Influences(np.zeros(sample.height), np.ones(sample.height))
        # If the score is undefined without some items, then they have a large influence on it.
        finite_bounds = [bound for bound in self.declaration.bounds if math.isfinite(bound)]
        fallback = max(
            [*finite_bounds, value - (abs(value) or 1)], key=lambda score: abs(score - value)
        )

        def compute_leave_out_value(indices: IntArray) -> float:
            with warnings.catch_warnings(action="ignore"):  # they would repeat for each call
                leave_out_value = compute_value(indices) if len(indices) else math.nan
            return fallback if math.isnan(leave_out_value) else leave_out_value

        if item_keys := self._get_interchangeable_keys(columns):
            influences = jackknife.compute_item_influences(
                compute_leave_out_value, value, item_keys
            )
        else:
            unit_ids = _compute_unit_ids(sample)
            influences = jackknife.compute_group_influences(
                compute_leave_out_value, value, unit_ids
            )
        return value, influences

    def _get_interchangeable_keys(self, columns: pl.DataFrame) -> list[tuple[str, str]] | None:
        """Return each item's prediction and gold value, if there are few distinct pairs.

        The first condition depends on the gold values alone, so that all cells use one method.
        """
        gold_count = columns["gold"].n_unique()
        if self._optional_columns or gold_count * (gold_count + 1) > jackknife.MAX_CALLS:
            return None
        pairs = columns.select("prediction", "gold")
        return pairs.rows() if pairs.n_unique() <= jackknife.MAX_CALLS else None


def _iter_samples(items: pl.DataFrame) -> Iterator[tuple[slice, pl.DataFrame]]:
    """Yield the sets of answered `items` that get a value, each with its block."""
    if items.is_empty():
        return
    yield declared.CELL_BLOCK, items
    if subset_columns := [name for name in ("group", "part") if name in items.columns]:
        for _, subset in items.group_by(pl.coalesce(subset_columns), maintain_order=True):
            yield declared.SUBSET_BLOCK, subset
    is_unusable = items["status"].is_in(["unparsed", "truncated"])
    if is_unusable.any():
        predictions = items["gold"].zip_with(is_unusable, items["prediction"])
        yield declared.BEST_CASE_BLOCK, items.with_columns(prediction=predictions)


def _select_arguments(answers: pl.DataFrame, optional_columns: Sequence[str]) -> pl.DataFrame:
    """Return `prediction`, `gold` and `optional_columns`, without nulls."""
    expressions = {name: pl.col(name) for name in ("prediction", "gold", *optional_columns)}
    if "references" in expressions and "references" not in answers.columns:
        expressions["references"] = pl.concat_list("gold")
    return answers.select(**expressions).with_columns(pl.col(pl.String).fill_null(""))


def _compute_unit_ids(sample: pl.DataFrame) -> IntArray:
    """Number the clusters, or else the items, in a random order that depends only on content."""
    is_clustered = "cluster" in sample.columns
    texts = sample["cluster" if is_clustered else "input"]
    hashes = pl.Series("hash", [blake2b(text.encode(), digest_size=8).digest() for text in texts])
    if is_clustered:
        return hashes.rank("dense").cast(pl.Int64).to_numpy()
    order = sample.select("variant", hashes).select(
        pl.arg_sort_by("hash", "variant", maintain_order=True)
    )
    return np.argsort(order.to_series().to_numpy())


def _adapt_sklearn_metric(function: Callable[..., Any]) -> Callable[..., Any]:
    def score_dataset(predictions: list[str], golds: list[str]) -> Any:
        return function(golds, predictions)

    defaults = {"higher_is_better": not function.__name__.endswith(_SKLEARN_LOSS_SUFFIXES)}
    for name, default in (defaults | {"bounds": None}).items():
        setattr(score_dataset, name, getattr(function, name, default))
    return score_dataset


def _read_declaration(
    name: str, function: Callable[..., Any], is_item_mean: bool
) -> MetricDeclaration:
    bounds = getattr(function, "bounds", None)
    if bounds is None:
        bounds = (0, 1) if is_item_mean else (-math.inf, math.inf)
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    if not (is_pair and all(map(_is_number, bounds)) and bounds[0] < bounds[1]):
        raise InputError(f"{name}.bounds must be (low, high) with low < high, not {bounds!r:.80}")
    higher_is_better = getattr(function, "higher_is_better", True)
    if not isinstance(higher_is_better, bool):
        raise InputError(
            f"{name}.higher_is_better must be True or False, not {higher_is_better!r:.80}"
        )
    low, high = (float(bound) if math.isfinite(bound) else None for bound in bounds)
    return MetricDeclaration(
        low=low, high=high, higher_is_better=higher_is_better, is_item_mean=is_item_mean
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "shape", None) in ((), (1,))  # NumPy, PyTorch


def _validate_score(value: Any, name: str, declaration: MetricDeclaration) -> float:
    """Return `value` as a float. One that exceeds a bound by a rounding error is that bound."""
    low, high = declaration.bounds
    score = math.nan
    if _is_number(value):
        score = float(value if isinstance(value, Real) else value.item())
    if not (math.isfinite(score) and low - 1e-9 <= score <= high + 1e-9):
        hint = f"; to allow it, set {name}.bounds" if math.isfinite(score) else ""
        raise InputError(
            f"the metric {name} must give a number from {low:g} to {high:g}, "
            f"not {value!r:.80}{hint}"
        )
    return min(high, max(low, score))
