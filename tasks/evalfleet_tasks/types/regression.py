"""`regression`: the answer is a number or one of ordered labels, and a near miss earns credit."""

import re
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property

import numpy as np
lazy import polars as pl

from evalfleet_schemas.config.task import Task
from evalfleet_tasks.extractor_output import Output
from evalfleet_tasks.metrics.estimate import FloatArray
from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.protocols import (
    GoldColumns,
    GoldReader,
    GoldSample,
    InferredConfig,
    NumericValues,
    TaskType,
)
from evalfleet_tasks.types.classify import ClassifyTask
from evalfleet_tasks.types.number import NumberTask
lazy from evalfleet_tasks.parsers.ratings import parse_rating, remove_scale

_DECIMAL = re.compile(r"[-+]?(?:\d{1,30}(?:\.\d*)?|\.\d+)(?:[eE]-\d\d?)?")
_MAX_MAGNITUDE = 1e30  # the statistics raise values to the fourth power
# `init` takes the first of these that contains the gold values.
_COMMON_SCALES = ((0, 1), (-1, 1), (1, 5), (0, 5), (1, 7), (1, 10), (0, 10), (-5, 5), (-10, 10))
_PERCENT_SCALE = (0, 100)
_SCORE_NAME = re.compile(r"score|rating|similarity|relatedness|intensity|quality|grade", re.I)
_MIN_FRACTIONAL_SHARE = 0.2
_MIN_DISTINCT_SCORES = 4


class RegressionTask(TaskType):
    default_metrics = ("spearman", "pearson", "mae", "rmse")
    config_keys = ("labels", "descriptions", "range")
    has_graded_errors = True
    instruction = "Rate the input."
    answer_noun = "number"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        # Gold values, examples and the extractor's output are those of a simpler type.
        self._value_type = ClassifyTask(task) if task.labels else NumberTask(task)

    @classmethod
    def get_default_metrics(cls, task: Task) -> tuple[str, ...]:
        return (*cls.default_metrics, "quadratic_kappa") if task.labels else cls.default_metrics

    @classmethod
    def validate_config(cls, task: Task) -> None:
        if task.range and task.labels:
            raise ValueError("a regression task takes `range` or `labels`, not both")
        if task.range and not -_MAX_MAGNITUDE < task.range[0] < task.range[1] < _MAX_MAGNITUDE:
            raise ValueError(f"`range` must be [lowest, highest], not {list(task.range)}")
        if not task.labels or isinstance(task.labels, str):
            return
        if len(task.labels) < 2:
            raise ValueError("a regression task needs at least two ordered `labels`, or none")
        ClassifyTask.validate_config(task)
        steps = np.diff(list(cls(task).values_by_label.values()))
        if not ((steps > 0).all() or (steps < 0).all()):
            raise ValueError(f"numeric `labels` must be in order, not {', '.join(task.labels)}")

    @classmethod
    def infer_config(cls, sample: GoldSample) -> InferredConfig | None:
        """Accept real-valued scores on a common scale, but not the answers of word problems."""
        has_commas = sample.has_decimal_commas and any("," in text for text in sample.counts)
        texts = [*sample.counts, *sample.train_values]
        texts = [text.replace(",", ".") if has_commas else text for text in texts if text]
        if len(texts) < _MIN_DISTINCT_SCORES or not all(map(_DECIMAL.fullmatch, texts)):
            return None
        numbers = np.array([float(text) for text in texts])
        is_real_valued = (numbers % 1 != 0).mean() >= _MIN_FRACTIONAL_SHARE
        scales: Sequence[tuple[int, int]] = _COMMON_SCALES
        if _SCORE_NAME.search(sample.column_topic or ""):
            scales = (*scales, _PERCENT_SCALE)
            if not is_real_valued and np.ptp(numbers) <= 10:  # a few integers are class labels
                return None
        elif not is_real_valued or _are_problems(sample.inputs):
            return None
        for low, high in scales:
            if low <= numbers.min() and numbers.max() <= high:
                subject = re.sub(r"[\W_]+", " ", sample.column_topic or "score").strip()
                return InferredConfig(
                    task={"range": [low, high]},
                    dataset={"decimal": ","} if has_commas else {},
                    instruction=f"Estimate the {subject}, on a scale from {low} to {high}.",
                )
        return None

    @cached_property
    def values_by_label(self) -> dict[str, float]:
        """Each label's number if all labels are numbers, and otherwise its index."""
        labels = self.task.label_wordings
        if self._has_numeric_values:
            return {label: float(label) for label in labels}
        return {label: float(index) for index, label in enumerate(labels)}

    def prepare(self) -> None:
        self._value_type.prepare()

    def parse_gold(self, reader: GoldReader) -> GoldColumns:
        columns = self._value_type.parse_gold(reader)
        if self.task.labels:
            return columns
        return {"gold": reader.parse_rows(self._normalize_gold, columns["gold"])}

    def parse_response(self, reply: ParserInput) -> str | None:
        if not self._has_numeric_values:
            return self._value_type.parse_response(reply)
        scale_maximum = self._scale[1] if self._scale else None
        predictions = {self._parse_number(reply, scale_maximum)}
        if self._has_wordings and (text := remove_scale(reply.text, scale_maximum)[0]):
            label = self._value_type.parse_response(reply._replace(text=text))
            if label and not re.search(rf"(?<!\d){re.escape(label)}(?!\d)", text):
                predictions.add(label)  # given by a wording, not by its number
        predictions.discard(None)
        return predictions.pop() if len(predictions) == 1 else None

    def is_valid_step_output(self, value: str) -> bool:
        return not self.task.labels or value in self.task.label_wordings

    def format_example(self, gold: str) -> str:
        return self._value_type.format_example(gold)

    def build_extractor_instruction(self, options: Sequence[str]) -> str:
        if self.task.labels:
            return self._value_type.build_extractor_instruction(options)
        return (
            "Output only the one number that the reply gives as its rating or estimate, in digits "
            "and without a unit. Keep a stated maximum, as in 3/10. Do not calculate or round."
        )

    def parse_extractor_output(self, output: Output) -> str | None:
        if not self.task.labels and re.fullmatch(r"[\d.]+/\d+", output.stripped_text):
            return output.parse_value(output.stripped_text)
        return self._value_type.parse_extractor_output(output)

    def get_dataset_warnings(self, golds: Sequence[str]) -> list[str]:
        if len(set(golds)) > 1:
            return []
        return ["all gold values are equal, so correlations are undefined"]

    def measure_errors(self, answers: pl.DataFrame) -> FloatArray:
        """Return absolute errors in standard deviations of the gold values."""
        values = self.get_numeric_values(answers)
        errors = values.absolute_errors / (values.gold.std() or 1)
        return np.where(np.isnan(values.predicted), np.maximum(1, errors), errors)

    def get_numeric_values(self, answers: pl.DataFrame) -> NumericValues:
        columns = pl.col("prediction", "gold")
        if not self._has_numeric_values:
            columns = columns.replace_strict(self.values_by_label, default=None)
        predicted, gold = (one.to_numpy() for one in answers.select(columns.cast(pl.Float64)))
        low, high = self._scale or (gold.min(), gold.max())
        if low == high:  # a missing prediction must still have an error
            low -= abs(low) or 1
        return NumericValues(predicted, gold, low, high, list(self.values_by_label.values()))

    @cached_property
    def _has_numeric_values(self) -> bool:
        return all(map(_DECIMAL.fullmatch, self.task.label_wordings))

    @cached_property
    def _has_wordings(self) -> bool:
        return any(wordings != [label] for label, wordings in self.task.label_wordings.items())

    @cached_property
    def _scale(self) -> tuple[float, float] | None:
        values = self.values_by_label.values()
        return (min(values), max(values)) if values else self.task.range

    def _parse_number(self, reply: ParserInput, scale_maximum: float | None) -> str | None:
        """With labels, the number must be one of them or lie between two."""
        number = parse_rating(reply, scale_maximum)
        if number is None or abs(float(number)) > _MAX_MAGNITUDE:
            return None
        if not (self.task.labels and self._scale):
            return number
        if not self._scale[0] <= float(number) <= self._scale[1]:
            return None
        labels = (label for label, value in self.values_by_label.items() if value == float(number))
        return next(labels, number)

    def _normalize_gold(self, text: str) -> str:
        """Return the number in the form that predictions have: `5` for `5.0`."""
        number = Fraction(text)
        low, high = self.task.range or (-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        if not low <= float(number) <= high:
            raise ValueError(
                f"the gold value {text:.80} is outside the `range` {low:g} to {high:g}"
            )
        return str(number.numerator) if number.is_integer() else repr(float(number))


def _are_problems(inputs: Sequence[str]) -> bool:
    """Return whether most `inputs` are questions or have numbers to calculate with."""
    return sum(bool(re.search(r"[\d?？]", text)) for text in inputs) > 0.7 * len(inputs)
