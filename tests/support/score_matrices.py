"""Builds a `ScoreMatrix` directly from arrays of gold values and predictions."""

from functools import cache

import numpy as np

from evalfleet_collector.statistics.score_matrix import ScoreMatrix
from evalfleet_schemas.config.task import Task
from evalfleet_tasks.protocols import NumericValues
from evalfleet_tasks.registry import get_metric, get_task_type

NO_ANSWER = -2  # as a predicted label: the request failed or is pending


@cache
def make_classify_task(class_count, positive):
    labels = [str(label) for label in range(class_count)]
    positive_label = None if positive is None else str(positive)
    return Task(type="classify", labels=labels, positive=positive_label)


def make_score_matrix(gold, *predictions_by_seed, positive=None, classes=3, clusters=None):
    """`classes` is the number of labels, and `clusters` has each item's cluster index."""
    predicted_labels = np.array(predictions_by_seed)
    gold_labels = np.broadcast_to(gold, predicted_labels.shape)
    return ScoreMatrix(
        task=make_classify_task(classes, positive),
        is_answered=predicted_labels != NO_ANSWER,
        correct=(gold_labels == predicted_labels).astype(float),
        gold_labels=gold_labels,
        predicted_labels=predicted_labels,
        clusters=clusters,
    )


@cache
def make_task(task_type, label_count=0):
    return Task(type=task_type, labels=[f"{label:02}" for label in range(label_count)])


def make_regression_matrix(gold, predictions, label_count=0, clusters=None):
    """`predictions` is seeds × items, with NaN for an unparsed reply. Labels count from 0."""
    task = make_task("regression", label_count)
    gold = np.broadcast_to(gold, predictions.shape)
    label_values = list(get_task_type(task).values_by_label.values())
    scale = label_values or [gold.min(), gold.max()]
    values = NumericValues(predictions, gold, scale[0], scale[-1], label_values)
    item_scores = {
        name: get_metric(task, name).derive_item_scores(values) for name in task.metric_names
    }
    is_answered = np.full(predictions.shape, True)
    return ScoreMatrix(
        task, is_answered, 1.0 * (predictions == gold), item_scores, clusters=clusters
    )


def make_multilabel_matrix(gold, predictions, clusters=None):
    """`predictions` is a boolean array of seeds × items × labels, with at most 32 labels."""
    label_count = gold.shape[-1]
    gold = np.broadcast_to(gold, predictions.shape)
    correct = 1.0 * (predictions == gold).all(axis=-1)
    counts = [labels.sum(axis=-1) for labels in (gold & predictions, gold, predictions)]
    bit_sets = [labels @ 2.0 ** np.arange(label_count) for labels in (gold, predictions)]
    item_scores = {
        "micro_f1": np.stack(counts, axis=-1).astype(float),
        "macro_f1": np.stack(bit_sets, axis=-1),
        "exact_match": correct,
    }
    task = make_task("multilabel", label_count)
    return ScoreMatrix(task, np.full(correct.shape, True), correct, item_scores, clusters=clusters)
