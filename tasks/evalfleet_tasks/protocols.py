"""The extension points `TaskType` and `Metric`. Implementations are listed in `registry`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
lazy import polars as pl

from evalfleet_schemas.columns import CLASS_METRICS
from evalfleet_schemas.config.dataset import Dataset
from evalfleet_schemas.config.task import Task
from evalfleet_tasks.extractor_output import Output
from evalfleet_tasks.metrics.estimate import Estimate, FloatArray, IntArray
from evalfleet_tasks.parsers.common import ParserInput

type ItemScore = float | list[float]
type GoldColumns = dict[str, Sequence[Any]]  # `gold`, and optionally `references` or `options`


class Item(NamedTuple):
    """The argument of `Metric.score_item`. Fields not in `Metric.item_fields` may be empty."""

    prediction: str
    gold: str = ""
    references: Sequence[str] = ()  # all gold values of a task that allows several
    input: str = ""
    reply: str = ""  # unaltered
    prediction_norm: str | None = None  # the option with the highest log-likelihood per character


class ItemArrays(NamedTuple):
    """The argument of `Metric.estimate_score`: one row per answered item of one seed."""

    scores: FloatArray | None = None  # this metric's results of `score_item`
    gold_labels: IntArray | None = None  # indexes into the task's labels
    predicted_labels: IntArray | None = None  # NO_LABEL where there is no prediction
    probabilities: FloatArray | None = None  # items × labels; NaN where the model gave none
    positive_label: int | None = None
    mean_cluster_size: float = 1


class NumericValues(NamedTuple):
    """One cell's predictions and gold values as numbers, for a task that has a numeric scale."""

    predicted: FloatArray  # NaN where there is no prediction
    gold: FloatArray
    low: float  # the ends of the scale
    high: float
    label_values: Sequence[float] = ()  # in the order of the task's labels

    @property
    def farthest_from_gold(self) -> FloatArray:
        """For each gold value, the end of the scale that is farther from it."""
        return np.where(self.gold > (self.low + self.high) / 2, self.low, self.high)

    @property
    def absolute_errors(self) -> FloatArray:
        """A missing prediction has the largest error that the scale allows."""
        predicted = np.where(np.isnan(self.predicted), self.farthest_from_gold, self.predicted)
        return np.asarray(np.abs(predicted - self.gold))


class CutoffCounts(NamedTuple):
    """A binary classifier's counts at each candidate probability cutoff."""

    true_positives: NDArray[Any]
    false_positives: NDArray[Any]
    positive_count: int
    negative_count: int


class UnscorableError(Exception):
    """A metric cannot decide an item's score. The item is reported as `unparsed`."""


class Metric:
    """A score of a cell. By default it is the mean of `score_item` over the items."""

    bounds: tuple[float, float] = (0.0, 1.0)  # either may be infinite
    higher_is_better = True
    is_item_mean = True  # required by early stopping
    has_item_scores = True  # False if `estimate_score` works from labels, without `score_item`
    item_fields: tuple[str, ...] = ("gold",)  # what `score_item` reads besides the prediction
    defines_correct = False  # a score of 1 is what the `correct` column means
    needs_probabilities = False
    is_computed_by_step = False  # item scores come from model calls, not from `score_item`
    is_poolable = True  # it is meaningful on two cells' answers together, as the paired test uses
    # What a seed with an undefined score counts as beside other seeds. None leaves it out, and
    # NaN makes the cell's score undefined.
    undefined_seed_score: float | None = None

    def __init__(self, task: Task) -> None:
        """Must be cheap: an instance is created for each estimate."""
        self.task = task

    @property
    def is_bounded(self) -> bool:
        """False for a metric in the units of the gold values, such as an error."""
        return all(map(math.isfinite, self.bounds))

    def prepare(self) -> None:
        """Load what `score_item` needs, before any model call. Raises ValueError on failure."""

    def score_item(self, item: Item) -> ItemScore:
        """Return the item's score, or a fixed-length list of statistics for `estimate_score`."""
        raise NotImplementedError

    def score_missing_prediction(self, item: Item) -> ItemScore:
        """Return the score of an unparsed, refused or truncated reply."""
        return 0.0

    def derive_item_scores(self, values: NumericValues) -> FloatArray | None:
        """Return item scores that depend on a whole cell, in place of those of `score_item`."""
        return None

    def estimate_score(self, items: ItemArrays) -> Estimate | None:
        """Return the score and each item's influence on it, or None if it is undefined."""
        return None if items.scores is None else Estimate.from_item_scores(items.scores)

    def get_perfect_scores(self, scores: FloatArray) -> FloatArray:
        """Return what the item `scores` would be if every prediction were the gold value."""
        low, high = self.bounds
        return np.full_like(scores, high if self.higher_is_better else low)

    def get_best_constant(self, gold: FloatArray) -> float | None:
        """Return the constant prediction with the best score on numeric `gold`, if there is one."""
        return None

    def score_cutoffs(self, counts: CutoffCounts) -> NDArray[Any]:
        """Return the objective that a fitted threshold maximizes; by default, accuracy's."""
        return np.asarray(counts.true_positives - counts.false_positives)


class GoldReader(Protocol):
    """A dataset's gold columns. A ValueError from a `parse` callback is reported with its row."""

    dataset: Dataset
    file_name: str
    column_label: str  # the quoted names of the gold columns, for error messages
    has_decimal_commas: bool  # the file's delimiter suggests that 1,5 means 1.5

    def parse_values[T](self, parse: Callable[[str], T]) -> list[T]:
        """Apply `parse` to the cleaned value of each row of the single gold column."""

    def parse_rows[R, T](self, parse: Callable[[R], T], rows: Sequence[R]) -> list[T]:
        """Apply `parse` to `rows`, which has one element per row of the table."""

    def get_rows(self, columns: Sequence[str]) -> list[tuple[Any, ...]]:
        """Return the raw values of `columns`."""

    def get_inputs(self) -> list[str]:
        """Return the input column as text."""

    def clean_value(self, value: str) -> str:
        """Apply the dataset's `extract` and `map`. Raises ValueError for an empty value."""

    def format_value(self, value: Any) -> str:
        """Return a raw value as text: JSON for lists, objects and booleans."""


@dataclass(frozen=True)
class GoldSample:
    """What `init` knows about a file's gold column when it infers the task."""

    values: Sequence[Any]  # raw
    counts: Mapping[str, int]  # of each value as stripped text, most frequent first
    train_values: Sequence[str]  # the train file's distinct values, most frequent first
    inputs: Sequence[str]  # of the first rows
    column_topic: str | None  # the column's name, unless it is generic, such as `label`
    has_options: bool
    has_decimal_commas: bool

    MAX_LABEL_COUNT: ClassVar[int] = 200

    @property
    def has_few_distinct_values(self) -> bool:
        return 1 < len(self.counts) <= min(self.MAX_LABEL_COUNT, max(3, len(self.values) / 2))


class InferredConfig(NamedTuple):
    """The keys that `init` writes under `task`, besides `type`, and under the dataset."""

    task: Mapping[str, Any] = {}
    dataset: Mapping[str, Any] = {}
    instruction: str | None = None  # for the prompts, in place of `TaskType.instruction`
    answer_noun: str | None = None  # likewise, in place of `TaskType.answer_noun`


class TaskType(ABC):
    """How one kind of task parses gold values and replies."""

    default_metrics: ClassVar[tuple[str, ...]]  # the first one ranks the cells
    config_keys: ClassVar[tuple[str, ...]] = ()  # its fields of `Task`, beyond the common ones

    has_labels: ClassVar = False  # gold is one of `labels`: allows baselines and stratification
    has_options: ClassVar = False  # each item has lettered options
    is_categorical: ClassVar = False  # has a confusion matrix and a majority-class score
    is_free_text: ClassVar = False  # the prediction is the reply's text; judges alone may score it
    is_json: ClassVar = False  # gold values and predictions are JSON text
    has_graded_errors: ClassVar = False  # it implements `measure_errors`
    allows_multiple_gold_columns: ClassVar = False
    uses_question: ClassVar = True  # `parse_response` reads the item's input

    # For the prompts that `init` writes.
    instruction: ClassVar[str]
    answer_noun: ClassVar[str]
    suggests_reasoning: ClassVar = True

    def __init__(self, task: Task) -> None:
        self.task = task

    @classmethod
    def get_default_metrics(cls, task: Task) -> tuple[str, ...]:
        """Return the metrics of `task` if it names none."""
        return cls.default_metrics

    @classmethod  # noqa: B027
    def validate_config(cls, task: Task) -> None:
        """Raise ValueError if `task` is incomplete or inconsistent."""

    @classmethod
    def infer_config(cls, sample: GoldSample) -> InferredConfig | None:
        """Return a configuration if the gold values look like this type's."""
        return None

    def prepare(self) -> None:  # noqa: B027
        """Build what `parse_response` needs, before any model call. Raises ValueError."""

    @abstractmethod
    def parse_gold(self, reader: GoldReader) -> GoldColumns:
        """Return the gold values in the form that predictions have."""

    def infer_task_fields(self, golds: Iterable[str]) -> Mapping[str, Any]:
        """Return the fields of `Task` that a dataset's parsed gold values imply."""
        return {}

    def convert_predictions(self, values: Sequence[Any], reader: GoldReader) -> Sequence[Any]:
        """Return a predictions file's cells, with those in the gold's notation as replies."""
        return values

    @abstractmethod
    def parse_response(self, reply: ParserInput) -> str | None:
        """Return the prediction, or None if the reply does not state exactly one."""

    def parse_step_output(self, reply: ParserInput) -> str | None:
        """Return the value that a step with this task passes on to later steps."""
        return self.parse_response(reply)

    def is_valid_step_output(self, value: str) -> bool:
        """Return whether later steps can rely on the form of `value`."""
        return True

    def format_example(self, gold: str) -> str:
        """Return the answer that a few-shot example shows. It is part of cache keys."""
        return gold

    def build_extractor_instruction(self, options: Sequence[str]) -> str:
        """Return what `task.extractor` is told to output. It is part of cache keys."""
        return "Output only the words of the reply that are its answer, copied exactly."

    def parse_extractor_output(self, output: Output) -> str | None:
        """Return the prediction, or None unless the whole output is one value of this type."""
        quotation = output.find_quotation()
        return None if quotation is None else output.parse_value(quotation)

    def get_class_metrics(self) -> Mapping[str, str]:
        """Return, for each metric of classes.csv, the metric that scores a `positive_label`.

        If these have item scores, they must all have the same, and one must be a default metric.
        """
        return {name: name for name in CLASS_METRICS} if self.has_labels else {}

    def list_labels(self, value: str) -> Sequence[str]:
        """Return the labels of a gold value or a prediction."""
        return [value]

    def measure_errors(self, answers: pl.DataFrame) -> FloatArray:
        """Return how far each `prediction` is from `gold`, if the type `has_graded_errors`.

        An error is 0 for a correct prediction, below 1 for a close one, and otherwise at least 1.
        """
        raise NotImplementedError

    def get_numeric_values(self, answers: pl.DataFrame) -> NumericValues | None:
        """Return the columns `prediction` and `gold` as numbers, if the task has a scale."""
        return None

    def get_dataset_warnings(self, golds: Sequence[str]) -> list[str]:
        """Return warnings about the test set's parsed gold values."""
        return []
