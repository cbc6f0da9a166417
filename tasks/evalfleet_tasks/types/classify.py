"""`classify`: the answer is one of the task's labels."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import format_suggestion
from evalfleet_tasks.extractor_output import Output
from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.parsers.labels import LabelParser
from evalfleet_tasks.protocols import GoldColumns, GoldReader, GoldSample, InferredConfig, TaskType
from evalfleet_tasks.types.cell_values import strip_zero_decimals
lazy from evalfleet_tasks.normalization import fold_text

_BINARY_LABELS = (("0", "1"), ("false", "true"), ("no", "yes"))
_SINGLETON_LIST = re.compile(r"""^\[(?:['"]|(?=\d+\]))(.*?)['"]?\]$""")
_LIST_OF_STRINGS = re.compile(r"""\[['"].*['"],? +['"]""")


class ClassifyTask(TaskType):
    default_metrics = ("accuracy", "precision", "recall", "f1", "balanced_accuracy")
    config_keys = ("labels", "descriptions", "positive")
    has_labels = True
    is_categorical = True
    uses_question = False
    instruction = "Classify the text as one of: {{ wordings.values() | join(', ') }}."
    answer_noun = "label"

    @classmethod
    def validate_config(cls, task: Task) -> None:
        if isinstance(task.labels, str):  # a file name; validated again once the file is read
            return
        if len(task.labels) < 2:
            raise ValueError("a classify task needs at least two `labels`")
        for label in filter(None, (task.positive, *task.descriptions)):
            if label not in task.labels:
                raise ValueError(
                    f"{label!r} is not a label; {format_suggestion(label, task.labels)}"
                )

    @classmethod
    def infer_config(cls, sample: GoldSample) -> InferredConfig | None:
        has_lists = any(isinstance(value, list) and len(value) > 1 for value in sample.values)
        has_lists = has_lists or any(map(_LIST_OF_STRINGS.match, sample.counts))
        if has_lists or not sample.has_few_distinct_values:
            return None
        # A delimited file holds a list of one label as text.
        has_list_cells = all(
            isinstance(value, str) and _SINGLETON_LIST.fullmatch(value) for value in sample.values
        )
        dataset = {"extract": _SINGLETON_LIST.pattern} if has_list_cells else {}
        return InferredConfig(_infer_labels(sample), dataset)

    def prepare(self) -> None:
        self._parser = LabelParser(self.task.label_wordings)

    def parse_gold(self, reader: GoldReader) -> GoldColumns:
        return {"gold": reader.parse_values(lambda value: self._find_label(value, reader))}

    def parse_response(self, reply: ParserInput) -> str | None:
        return self._parser(reply)

    def build_extractor_instruction(self, options: Sequence[str]) -> str:
        lines = ["Output the one label that the reply chooses, exactly as it is written here:"]
        for label, wordings in self.task.label_wordings.items():
            synonyms = [json.dumps(text, ensure_ascii=False) for text in wordings if text != label]
            suffix = f" (a reply may say {' or '.join(synonyms)})" if synonyms else ""
            lines.append(f"- {label}{suffix}")
        return "\n".join(lines)

    def parse_extractor_output(self, output: Output) -> str | None:
        wordings = self.task.label_wordings
        if output.text in wordings:
            return output.text
        name = output.stripped_text.casefold()
        matches = [label for label in wordings if label.casefold() == name]
        if not matches:
            matches = [label for label in wordings if name in map(str.casefold, wordings[label])]
        return matches[0] if len(matches) == 1 else None

    def format_example(self, gold: str) -> str:
        return self.task.label_wordings[gold][0]

    def _find_label(self, value: str, reader: GoldReader) -> str:
        """Return the task's spelling: `yes` for `Yes`, and `1` for a spreadsheet's `1.0`."""
        if value in self.task.label_wordings:
            return value
        matches = self._labels_by_key.get(_fold_label(value))
        matches = matches or self._labels_by_key.get(strip_zero_decimals(value), [])
        if len(matches) != 1:
            raise ValueError(
                f"{value!r:.80} in {reader.column_label} is not one of the task's labels; "
                f"{format_suggestion(value, self.task.label_wordings)}"
            )
        return matches[0]

    @cached_property
    def _labels_by_key(self) -> dict[str, list[str]]:
        labels: dict[str, list[str]] = {}
        for label in self.task.label_wordings:
            labels.setdefault(_fold_label(label), []).append(label)
        return labels


def list_labels(sample: GoldSample) -> list[str]:
    """Return the distinct gold values, sorted, each in its most frequent spelling."""
    spellings: dict[str, str] = {}
    for value in [*sample.counts, *sample.train_values]:
        match = _SINGLETON_LIST.fullmatch(value)
        label = re.sub(r"(?<=\d)\.0$", "", match[1] if match else value)
        spellings.setdefault(_fold_label(label), label)
    return sorted(filter(None, spellings.values()), key=_get_sort_key)


def _infer_labels(sample: GoldSample) -> dict[str, Any]:
    """Return the task's `labels`, and `positive` if they are binary."""
    labels = list_labels(sample)
    spellings = {_fold_label(label): label for label in labels}
    for negative, positive in _BINARY_LABELS:
        if spellings.keys() != {negative, positive}:
            continue
        if positive == "yes" or sample.column_topic:
            wordings = {spellings[positive]: ["yes"], spellings[negative]: ["no"]}
            return {"labels": wordings, "positive": spellings[positive]}
        return {"labels": labels, "positive": spellings[positive]}
    return {"labels": labels}


def _fold_label(label: str) -> str:
    return fold_text(label.replace("_", " "))


def _get_sort_key(label: str) -> tuple[int, str]:
    return (int(label) if re.fullmatch(r"-?\d{1,18}", label) else 0, label)
