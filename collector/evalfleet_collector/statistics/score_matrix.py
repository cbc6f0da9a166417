"""A cell's results as arrays of seeds × items, from which each of its metrics is estimated."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from evalfleet_schemas.columns import ITEM_SCORE_PREFIX, UNSUCCESSFUL_STATUSES
from evalfleet_schemas.config.task import Task
from evalfleet_tasks.metrics.classification import NO_LABEL
from evalfleet_tasks.metrics.estimate import Estimate, FloatArray, IntArray
from evalfleet_tasks.protocols import ItemArrays, Metric
from evalfleet_tasks.registry import get_metric, get_task_type
from evalfleet_tasks.scoring import IS_ANSWERED

type BoolArray = NDArray[np.bool_]
type ItemSelector = NDArray[Any]  # a boolean mask over items, or item indices

# The fields of `ScoreMatrix` that are arrays of seeds × items, or None.
_ARRAY_FIELDS = ("is_answered", "correct", "gold_labels", "predicted_labels", "probabilities")


@dataclass(frozen=True)
class ScoreMatrix:
    """The inputs of a cell's metrics. All arrays but `clusters` start with axes seeds × items."""

    task: Task
    is_answered: BoolArray  # False where the request failed or is pending
    correct: FloatArray  # the `correct` column: 1, 0, or NaN where unanswered
    # By metric name. A corpus-level metric such as BLEU has a third axis of statistics.
    item_scores: dict[str, FloatArray] = field(default_factory=dict)
    gold_labels: IntArray | None = None  # indices into the task's labels, if it has any
    predicted_labels: IntArray | None = None  # NO_LABEL where there is no prediction
    probabilities: FloatArray | None = None  # seeds × items × labels, if a metric needs them
    clusters: IntArray | None = None  # each item's cluster index, if the dataset has a `cluster`

    @property
    def seed_count(self) -> int:
        return len(self.is_answered)

    @property
    def item_count(self) -> int:
        return int(self.is_answered.shape[1])

    @property
    def answered_mask(self) -> BoolArray:
        """For each item, whether it has an answer under at least one seed."""
        return np.asarray(self.is_answered.any(axis=0))

    @property
    def _mean_cluster_size(self) -> float:
        if self.clusters is None:
            return 1
        return self.item_count / int(np.count_nonzero(np.bincount(self.clusters)))

    def get_item_scores(self, metric: str) -> FloatArray:
        """Return the item scores of `metric`, or `correct` if none are stored for it."""
        return self.item_scores.get(metric, self.correct)

    def map_arrays(self, transform: Callable[[NDArray[Any]], NDArray[Any]]) -> Self:
        """Return a copy with `transform` applied to every array of seeds × items."""
        arrays: dict[str, Any] = {
            name: transform(array)
            for name in _ARRAY_FIELDS
            if (array := getattr(self, name)) is not None
        }
        item_scores = {metric: transform(scores) for metric, scores in self.item_scores.items()}
        return replace(self, item_scores=item_scores, **arrays)

    def select_items(self, items: ItemSelector) -> Self:
        clusters = None if self.clusters is None else self.clusters[items]
        return replace(self.map_arrays(lambda array: array[:, items]), clusters=clusters)

    def concat_items(self, other: ScoreMatrix) -> Self:
        """Return the pooled sample: these items, then those of `other`, without clusters.

        If the seed counts differ, both sides' seeds are repeated up to the least common multiple.
        """
        seed_count = math.lcm(self.seed_count, other.seed_count)

        def concat_arrays(first: NDArray[Any] | None, second: NDArray[Any] | None) -> Any:
            if first is None or second is None:
                return None
            resized = [
                np.resize(array, (seed_count, *array.shape[1:])) for array in (first, second)
            ]
            return np.concatenate(resized, axis=1)

        arrays = {
            name: concat_arrays(getattr(self, name), getattr(other, name)) for name in _ARRAY_FIELDS
        }
        item_scores = {
            metric: concat_arrays(scores, other.item_scores[metric])
            for metric, scores in self.item_scores.items()
            if metric in other.item_scores
        }
        return replace(self, item_scores=item_scores, clusters=None, **arrays)

    def estimate_metric(self, metric: str, label: str | None = None) -> Estimate | None:
        """Return the mean over seeds of `metric` on the answered items, or None if undefined.

        `label` is the positive class of a per-class metric; by default, the task's `positive`.
        """
        definition = get_metric(self.task, metric)
        seed_estimates = []
        undefined_scores = []
        influence = np.zeros(self.item_count)
        for seed, is_answered in enumerate(self.is_answered):
            if not is_answered.any():
                continue
            items = slice(None) if is_answered.all() else is_answered  # a slice avoids copies
            estimate = self._estimate_for_seed(metric, definition, label, seed, items)
            if estimate:
                seed_estimates.append(estimate)
                influence[items] += estimate.influence
            elif definition.undefined_seed_score is not None:
                undefined_scores.append(definition.undefined_seed_score)
        if not seed_estimates or any(map(math.isnan, undefined_scores)):
            return None
        seed_count = len(seed_estimates)
        return Estimate(
            by_seed=np.array([*(estimate.value for estimate in seed_estimates), *undefined_scores]),
            influence=influence / seed_count,
            effective_count=sum(e.effective_count for e in seed_estimates) / seed_count,
            extra_variance=sum(e.extra_variance for e in seed_estimates) / seed_count,
            bounds=definition.bounds,
            item_scale=max(estimate.item_scale for estimate in seed_estimates),
        ).adjust_for_clusters(self.clusters)

    def _estimate_for_seed(
        self,
        metric_name: str,
        metric: Metric,
        label: str | None,
        seed: int,
        items: BoolArray | slice,
    ) -> Estimate | None:
        def slice_array(array: NDArray[Any] | None) -> NDArray[Any] | None:
            return None if array is None else array[seed][items]

        label = label or self.task.positive
        # `correct` must not substitute for the scores of a judge that has not graded anything.
        can_use_correct = metric.defines_correct or not metric.has_item_scores
        scores = self.item_scores.get(metric_name, self.correct if can_use_correct else None)
        labels = list(self.task.label_wordings)
        return metric.estimate_score(
            ItemArrays(
                scores=slice_array(scores),
                gold_labels=slice_array(self.gold_labels),
                predicted_labels=slice_array(self.predicted_labels),
                probabilities=slice_array(self.probabilities),
                positive_label=None if label is None else labels.index(label),
                mean_cluster_size=self._mean_cluster_size,
            )
        )


@dataclass(frozen=True)
class CellResult:
    """One cell's answers and scores on one dataset."""

    axes: dict[str, Any]
    answers: pl.DataFrame  # grouped by seed; every seed has the same items in the same order
    score_matrix: ScoreMatrix
    status_counts: dict[str, int]  # for each of UNSUCCESSFUL_STATUSES
    early_stop_status: str = ""  # "dropped" or "finalist" if the cell stopped early

    @property
    def items(self) -> pl.DataFrame:
        """One row for each item: the answers of the first seed."""
        return self.answers.head(self.score_matrix.item_count)

    @property
    def is_complete(self) -> bool:
        return self.status_counts["failed"] == 0 and self.status_counts["pending"] == 0

    def split_by_subset(self) -> dict[str, ScoreMatrix]:
        """Split the items by the dataset's `by` column, or else by the files of its pattern."""
        subset_columns = [name for name in ("group", "part") if name in self.items.columns]
        if not subset_columns:
            return {}
        subsets = self.items.select(subset=pl.coalesce(subset_columns)).with_row_index()
        groups = subsets.drop_nulls().group_by("subset", maintain_order=True).agg("index")
        return {
            subset: self.score_matrix.select_items(indices)
            for subset, indices in groups.iter_rows()
        }

    def get_answer_indices(self, item_indices: IntArray) -> IntArray:
        """Return the row indices in `answers` of the given items, grouped by seed."""
        seed_offsets = np.arange(self.score_matrix.seed_count) * self.score_matrix.item_count
        return np.asarray(seed_offsets[:, None] + item_indices).ravel()

    def count_gold_labels(self, items: ItemSelector) -> Counter[str]:
        """Return the number of the given items that have each gold label."""
        task_type = get_task_type(self.score_matrix.task)
        golds = self.items["gold"].gather(np.arange(self.items.height)[items])
        counts: Counter[str] = Counter()
        for gold, count in golds.value_counts().iter_rows():
            counts.update(dict.fromkeys(task_type.list_labels(gold), count))
        return counts

    def measure_errors(self, item_indices: IntArray | None = None) -> FloatArray:
        """Return `TaskType.measure_errors` as seeds × items, or else 1 minus `correct`.

        An error is NaN where the request failed or is pending.
        """
        matrix, answers = self.score_matrix, self.answers.select("prediction", "gold")
        if item_indices is not None:
            matrix = matrix.select_items(item_indices)
            answers = answers[self.get_answer_indices(item_indices)]
        task_type = get_task_type(matrix.task)
        if not task_type.has_graded_errors:
            return 1 - matrix.correct
        errors = task_type.measure_errors(answers).reshape(matrix.correct.shape)
        return np.where(matrix.is_answered, errors, np.nan)

    def align_to_task(self, task: Task) -> Self:
        """Return a copy whose label indices and metrics are those of another run's `task`."""
        answers = self.answers
        if "probabilities" in answers.columns:
            current_labels = list(self.score_matrix.task.label_wordings)
            label_order = [current_labels.index(label) for label in task.label_wordings]
            answers = answers.with_columns(pl.col("probabilities").list.gather(label_order))
        return replace(self, score_matrix=_build_score_matrix(answers, task))


def average_over_seeds(values: FloatArray) -> FloatArray:
    """Return each item's mean of the `values` that are not NaN, or NaN if it has none."""
    counts = (~np.isnan(values)).sum(axis=0)
    return np.asarray(np.nansum(values, axis=0) / np.where(counts, counts, np.nan))


def split_cells(answers: pl.DataFrame, axes: Sequence[str], task: Task) -> Iterator[CellResult]:
    """Yield the cells of one dataset's `answers`, in which each cell's rows are contiguous."""
    offset = 0
    for row_count, axis_values in answers.select(pl.struct(axes).rle().struct.unnest()).iter_rows():
        cell_answers = answers.slice(offset, row_count)
        counts = dict(cell_answers["status"].value_counts().iter_rows())
        yield CellResult(
            axes=axis_values,
            answers=cell_answers,
            score_matrix=_build_score_matrix(cell_answers, task),
            status_counts={status: counts.get(status, 0) for status in UNSUCCESSFUL_STATUSES},
        )
        offset += row_count


def _build_score_matrix(answers: pl.DataFrame, task: Task) -> ScoreMatrix:
    seed_count = answers["seed"].n_unique()
    expressions = _build_array_expressions(task, "probabilities" in answers.columns)
    arrays: dict[str, Any] = {
        column.name: _reshape_by_seed(column, seed_count)
        for column in answers.select(**expressions)
    }
    item_scores = _build_item_scores(answers, task, seed_count)
    clusters = None
    if "cluster" in answers.columns and answers["cluster"].is_not_null().any():
        cluster_names = answers["cluster"].head(answers.height // seed_count)
        clusters = cluster_names.rank("dense").cast(pl.Int64).to_numpy() - 1
    return ScoreMatrix(task, item_scores=item_scores, clusters=clusters, **arrays)


def _build_item_scores(answers: pl.DataFrame, task: Task, seed_count: int) -> dict[str, FloatArray]:
    """Return the stored or derived item scores of the task's metrics and its per-class metrics."""
    task_type = get_task_type(task)
    values = task_type.get_numeric_values(answers)

    def load_scores(metric: str) -> FloatArray | None:
        scores = answers.get_column(ITEM_SCORE_PREFIX + metric, default=None)
        if scores is not None and scores.null_count() < answers.height:
            return _reshape_by_seed(scores, seed_count)
        derived = get_metric(task, metric).derive_item_scores(values) if values else None
        return None if derived is None else derived.reshape(seed_count, -1, *derived.shape[1:])

    item_scores = {metric: load_scores(metric) for metric in task.metric_names}
    class_metrics = task_type.get_class_metrics().values()
    for metric in class_metrics:
        scores = item_scores[metric] if metric in item_scores else load_scores(metric)
        if scores is not None:
            item_scores |= dict.fromkeys(class_metrics, scores)
            break
    return {metric: scores for metric, scores in item_scores.items() if scores is not None}


def _build_array_expressions(task: Task, has_probabilities: bool) -> dict[str, pl.Expr]:
    """Return the expression that computes each array field of `ScoreMatrix` that `task` needs."""
    expressions = {"is_answered": IS_ANSWERED, "correct": pl.col("correct").cast(pl.Float64)}
    labels = list(task.label_wordings)
    if get_task_type(task).has_labels:
        for field_name, column in (("gold_labels", "gold"), ("predicted_labels", "prediction")):
            expressions[field_name] = pl.col(column).replace_strict(
                labels, range(len(labels)), default=NO_LABEL, return_dtype=pl.Int64
            )
    if any(get_metric(task, name).needs_probabilities for name in task.metric_names):
        probabilities = pl.col("probabilities") if has_probabilities else pl.lit(None)
        expressions["probabilities"] = probabilities.cast(pl.Array(pl.Float64, len(labels)))
    return expressions


def _reshape_by_seed(column: pl.Series, seed_count: int) -> NDArray[Any]:
    """Convert a column to an array of seeds × items. The elements of lists become a third axis."""
    if column.dtype == pl.List:
        width = int(column.list.len().max())  # type: ignore[arg-type]
        column = column.cast(pl.Array(pl.Float64, width))
    values = column.to_numpy()
    return values.reshape(seed_count, -1, *values.shape[1:])
