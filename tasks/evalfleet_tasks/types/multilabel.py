"""`multilabel`: the answer is any number of the task's labels, as a JSON list in their order."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
lazy import polars as pl

from evalfleet_schemas.config.task import Task
from evalfleet_tasks.extractor_output import Output
from evalfleet_tasks.metrics import multilabel
from evalfleet_tasks.metrics.estimate import FloatArray
from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.parsers.json_values import as_json
from evalfleet_tasks.protocols import (
    GoldColumns,
    GoldReader,
    GoldSample,
    InferredConfig,
    Metric,
    TaskType,
)
from evalfleet_tasks.types.classify import ClassifyTask
from evalfleet_tasks.types.multilabel_gold import make_prediction_reader, read_label_sets
from evalfleet_tasks.types.multilabel_inference import infer_label_lists
lazy from evalfleet_tasks.parsers.sets.label_sets import LabelVocabulary
lazy from evalfleet_tasks.parsers.sets.set_parser import SetParser

METRICS: dict[str, type[Metric]] = {
    "micro_f1": multilabel.MicroF1,
    "macro_f1": multilabel.MacroF1,
    "exact_match": multilabel.SetExactMatch,
    "macro_precision": multilabel.MacroPrecision,
    "macro_recall": multilabel.MacroRecall,
}
# The metric that gives one label's score, if `ItemArrays.positive_label` is that label. All three
# have the same item statistics, which every run stores as those of `macro_f1`.
LABEL_METRICS = {"precision": "macro_precision", "recall": "macro_recall", "f1": "macro_f1"}

_MAX_LISTED_LABELS = 5


class MultilabelTask(TaskType):
    default_metrics = ("micro_f1", "macro_f1", "exact_match")
    config_keys = ("labels", "descriptions")
    is_json = True
    has_graded_errors = True
    allows_multiple_gold_columns = True
    uses_question = False
    instruction = (
        "Which of these labels apply to the text: {{ wordings.values() | join(', ') }}? "
        'Separate them with commas, or say "none".'
    )
    answer_noun = "labels"

    @classmethod
    def validate_config(cls, task: Task) -> None:
        if not isinstance(task.labels, str) and len(task.labels) < 2:
            raise ValueError("a multilabel task needs at least two `labels`")
        ClassifyTask.validate_config(task)

    @classmethod
    def infer_config(cls, sample: GoldSample) -> InferredConfig | None:
        return None if sample.has_options else infer_label_lists(sample)

    def prepare(self) -> None:
        self._parser = SetParser(LabelVocabulary(self.task.label_wordings))

    def parse_gold(self, reader: GoldReader) -> GoldColumns:
        label_sets = read_label_sets(reader, self.task)
        values = {labels: self._serialize_labels(labels) for labels in set(label_sets)}
        return {"gold": [values[labels] for labels in label_sets]}

    def convert_predictions(self, values: Sequence[Any], reader: GoldReader) -> Sequence[Any]:
        read_prediction = make_prediction_reader(reader, self.task)
        label_sets = (None if value is None else read_prediction(value) for value in values)
        return [
            value if labels is None else self.format_example(self._serialize_labels(labels))
            for value, labels in zip(values, label_sets, strict=True)
        ]

    def parse_response(self, reply: ParserInput) -> str | None:
        labels = self._parser(reply)
        return None if labels is None else self._serialize_labels(labels)

    def format_example(self, gold: str) -> str:
        wordings = [self.task.label_wordings[label][0] for label in json.loads(gold)]
        if not self._can_list_plainly:
            return as_json(wordings)
        return ", ".join(wordings) or "none"

    def build_extractor_instruction(self, options: Sequence[str]) -> str:
        _, *label_lines = ClassifyTask(self.task).build_extractor_instruction(options).split("\n")
        instruction = (
            "Output a JSON list of every label that the reply chooses, or [] if it says that no "
            "label applies. A reply that chooses a label which is not listed here gives no such "
            "answer. Write each label exactly as it is written here:"
        )
        return "\n".join([instruction, *label_lines])

    def parse_extractor_output(self, output: Output) -> str | None:
        is_list = re.fullmatch(r"\[.*\]|[^\n.:]*", output.stripped_text, re.S)
        return output.parse_value(output.text) if is_list else None

    def get_dataset_warnings(self, golds: Sequence[str]) -> list[str]:
        used_labels = {label for gold in set(golds) for label in json.loads(gold)}
        unused = [label for label in self.task.label_wordings if label not in used_labels]
        if not unused or not any(name.startswith("macro_") for name in self.task.metric_names):
            return []
        names = ", ".join(unused[:_MAX_LISTED_LABELS])
        if len(unused) > _MAX_LISTED_LABELS:
            names += f" and {len(unused) - _MAX_LISTED_LABELS} more"
        return [f"labels without a test item count as 0 in macro averages: {names}"]

    def get_class_metrics(self) -> Mapping[str, str]:
        return LABEL_METRICS

    def list_labels(self, value: str) -> Sequence[str]:
        return list(json.loads(value))

    def measure_errors(self, answers: pl.DataFrame) -> FloatArray:
        """Return Jaccard distances: a prediction is close if it has one of the gold labels."""
        gold, predicted = (
            answers[name].str.json_decode(pl.List(pl.String)) for name in ("gold", "prediction")
        )
        union_sizes = gold.list.set_union(predicted).list.len().clip(lower_bound=1)
        distances = gold.list.set_symmetric_difference(predicted).list.len() / union_sizes
        return np.asarray(distances.fill_null(1).to_numpy())

    def _serialize_labels(self, labels: Collection[str]) -> str:
        return as_json(sorted(labels, key=self._label_indexes.__getitem__))

    @cached_property
    def _label_indexes(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.task.label_wordings)}

    @cached_property
    def _can_list_plainly(self) -> bool:
        """False if a comma-separated list, or "none", would be ambiguous."""
        wordings = [text for texts in self.task.label_wordings.values() for text in texts]
        return not any("," in text or text.casefold() == "none" for text in wordings)
