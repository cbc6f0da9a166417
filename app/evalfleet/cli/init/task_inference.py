"""Infers the task from the gold values, with the dataset keys that the task needs."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import StatisticsError, correlation
from typing import Any

from evalfleet.cli.init import column_names
from evalfleet.cli.init.column_profiles import Column, is_blank
from evalfleet.cli.init.gold_column import describe_constant
from evalfleet.cli.init.inference_types import ColumnRoles, InferenceOptions, InferredTask
from evalfleet.cli.init.label_names import name_labels
from evalfleet.cli.init.missing_gold import find_placeholders, infer_empty_gold
from evalfleet.cli.init.option_columns import has_inline_options
from evalfleet_scheduler.datasets.table import Table, to_text
from evalfleet_tasks.protocols import GoldSample, InferredConfig
from evalfleet_tasks.registry import TASK_TYPES, infer_task_type
from evalfleet_tasks.types.classify import list_labels

_INPUT_SAMPLE_ROW_COUNT = 20
_MIN_SIMILARITY_CORRELATION = 0.3
_MAX_LABEL_LENGTH = 60
_MAX_DISTINCT_LABEL_SHARE = 0.8
_LABEL_WORDS = "label", "class", "category", "intent", "sentiment", "topic", "emotion"
# Gold names that say what kind of value the column holds.
_TOPIC_NAMES = *column_names.ATTRIBUTE_NAMES, "labels", "emotions", "similarity"


def infer_task(
    table: Table,
    roles: ColumnRoles,
    train_gold: Column | None,
    given: InferenceOptions,
    data_path: Path,
) -> InferredTask:
    """Return the task of the type `given`, or else of the first type that accepts the gold."""
    gold = roles.gold
    class_names = table.get_class_names(gold.name)
    placeholders = {"-1"} if class_names else find_placeholders(gold)
    sample = _build_sample(table, roles, train_gold, placeholders)
    has_label_names = bool(class_names or given.labels_path)
    type_name, config = _select_type(sample, gold, given.task_type, has_label_names)
    task_type = TASK_TYPES[type_name]
    inferred = InferredTask(
        {"type": type_name, **config.task},
        dict(config.dataset),
        config.instruction,
        config.answer_noun,
    )

    if given.labels_path or "labels" in task_type.config_keys:
        name_labels(inferred, sample, class_names, given, data_path)
    gold_is = given.gold_is or ("index" if class_names else None)
    if gold_is and task_type.has_options:
        inferred.dataset["gold_is"] = gold_is
    if roles.options and describe_constant(gold):
        inferred.task["shuffle"] = True
        inferred.notes.append("the right option is always the same, so the options are shuffled")
    if task_type.is_free_text and _has_joined_references(gold):
        inferred.dataset["separator"] = ";"

    inferred.dataset.pop("empty_gold", None)
    golds = [gold, train_gold] if train_gold else [gold]
    if empty_gold := infer_empty_gold(table, golds, task_type, placeholders):
        inferred.dataset["empty_gold"] = empty_gold.value
        inferred.notes.append(empty_gold.note)
    if placeholders and not class_names:  # the gold reader takes a ClassLabel's -1 as empty
        value_map = dict.fromkeys(sorted(placeholders), "")
        inferred.dataset["map"] = inferred.dataset.get("map", {}) | value_map
    return inferred


def _build_sample(
    table: Table, roles: ColumnRoles, train_gold: Column | None, placeholders: set[str]
) -> GoldSample:
    values = _list_labelled_values(roles.gold, placeholders)
    counts = _count_values(values)
    train_values = _list_labelled_values(train_gold, placeholders) if train_gold else []
    return GoldSample(
        values=roles.gold.parse_objects(values),
        counts=counts,
        train_values=list(_count_values(train_values)),
        inputs=roles.input.texts[:_INPUT_SAMPLE_ROW_COUNT],
        column_topic=_infer_topic(roles, len(counts)),
        has_options=bool(roles.options) or has_inline_options(roles.input, roles.gold),
        has_decimal_commas=table.uses_decimal_commas,
    )


def _list_labelled_values(gold: Column, placeholders: set[str]) -> list[Any]:
    return [
        value for value in gold.values if not is_blank(value) and str(value) not in placeholders
    ]


def _count_values(values: Sequence[Any]) -> dict[str, int]:
    """Count the values as stripped text, most frequent first."""
    return dict(Counter(to_text(value).strip() for value in values).most_common())


def _infer_topic(roles: ColumnRoles, distinct_count: int) -> str | None:
    """Return what the gold values measure, or None if the column's name is generic."""
    gold = roles.gold
    is_generic = gold.has_generated_name or column_names.is_gold_name(gold.key)
    if distinct_count <= 2 and gold.matches(re.compile(r"[\w.]+").fullmatch):
        if roles.input.is_question and {text.casefold() for text in gold.texts} == {
            "true",
            "false",
        }:
            return gold.name  # a yes-or-no question, as in BoolQ
        is_label = column_names.get_last_word(gold.key) in column_names.GOLD_SUFFIXES
        return None if is_generic or is_label else gold.name
    if is_generic and _measures_similarity(roles):
        return "similarity of the two texts"
    return None if is_generic and gold.key not in _TOPIC_NAMES else gold.name


def _measures_similarity(roles: ColumnRoles) -> bool:
    """Return whether the gold is a number that rises with the word overlap of two texts."""
    if len(roles.shown) != 2 or not roles.gold.is_numeric or roles.input.is_question:
        return False
    overlaps, scores = [], []
    with suppress(ValueError, StatisticsError):
        for *texts, score in zip(
            *(column.row_texts for column in (*roles.shown, roles.gold)), strict=True
        ):
            first, second = (set(re.findall(r"\w+", text.casefold())) for text in texts)
            if score and first:
                overlaps.append(len(first & second) / len(first | second))
                scores.append(float(score.replace(",", ".")))
        return correlation(overlaps, scores) >= _MIN_SIMILARITY_CORRELATION
    return False


def _select_type(
    sample: GoldSample, gold: Column, given_type: str | None, has_label_names: bool
) -> tuple[str, InferredConfig]:
    if given_type:
        return given_type, _configure_type(given_type, sample)
    if has_label_names and not sample.has_options:  # any lists are then lists of labels
        sample = replace(sample, column_topic="labels")
    type_name, config = infer_task_type(sample)
    task_type = TASK_TYPES[type_name]
    are_distinct_answers = len(sample.counts) == len(sample.values) and _has_free_form_name(gold)
    is_binary = "positive" in config.task
    if task_type.has_labels and are_distinct_answers and not (is_binary or has_label_names):
        # In a file of two or three rows, a list of labels would give the answers away.
        return _infer_type_without_labels(sample)
    if "labels" in config.task or task_type.has_options:
        return type_name, config
    if has_label_names or (task_type.is_free_text and _has_many_labels(sample, gold)):
        type_name = next(name for name, other in TASK_TYPES.items() if other.has_labels)
        return type_name, _configure_type(type_name, sample)
    return type_name, config


def _has_free_form_name(gold: Column) -> bool:
    key = (gold.parent or gold).key
    is_output = key in (*column_names.OUTPUT_NAMES, *column_names.SUMMARY_NAMES)
    return (is_output or column_names.is_answer_name(key)) and not key.endswith("label")


def _infer_type_without_labels(sample: GoldSample) -> tuple[str, InferredConfig]:
    configs = ((name, task_type.infer_config(sample)) for name, task_type in TASK_TYPES.items())
    return next((name, one) for name, one in configs if one and "labels" not in one.task)


def _has_many_labels(sample: GoldSample, gold: Column) -> bool:
    """Return whether a column named as labels has nearly as many as rows, as a small sample may."""
    max_count = min(sample.MAX_LABEL_COUNT, _MAX_DISTINCT_LABEL_SHARE * len(sample.values))
    return (
        column_names.get_last_word(gold.key) in _LABEL_WORDS
        and 1 < len(sample.counts) <= max_count
        and all(
            isinstance(value, str) and len(value) <= _MAX_LABEL_LENGTH for value in sample.values
        )
    )


def _configure_type(type_name: str, sample: GoldSample) -> InferredConfig:
    """Return a configuration for the type, even if it would not have accepted `sample`."""
    task_type = TASK_TYPES[type_name]
    config = task_type.infer_config(sample)
    if config is None and "labels" in task_type.config_keys and task_type.is_json:
        config = task_type.infer_config(replace(sample, column_topic="labels"))
    if config is not None:
        return config
    if "range" in task_type.config_keys:
        return _configure_scale(sample)
    if "labels" in task_type.config_keys:
        return InferredConfig({"labels": list_labels(sample)})
    return InferredConfig()


def _configure_scale(sample: GoldSample) -> InferredConfig:
    """Return the range of numeric gold values. Others need ordered labels, from --labels."""
    texts = [*sample.counts, *sample.train_values]
    has_commas = sample.has_decimal_commas and any("," in text for text in texts)
    try:
        numbers = [float(text.replace(",", "." if has_commas else "")) for text in texts]
        low, high = math.floor(min(numbers)), math.ceil(max(numbers))
    except ValueError, OverflowError:
        return InferredConfig()
    subject = column_names.format_words(sample.column_topic or "score")
    return InferredConfig(
        {"range": [low, high]},
        {"decimal": ","} if has_commas else {},
        f"Estimate the {subject}, on a scale from {low} to {high}.",
    )


def _has_joined_references(gold: Column) -> bool:
    """Return whether a plural column lists its references with semicolons, as TruthfulQA does."""
    is_plural = column_names.get_last_word(gold.key) in ("answers", "references")
    is_text = all(isinstance(value, str | None) for value in gold.sample)
    return is_plural and is_text and gold.matches(lambda text: ";" in text, min_share=0.3)
