"""Metrics of label sets, equal to scikit-learn's on indicator matrices with `zero_division=0`.

Gold values and predictions are JSON lists of labels. A reply without a prediction has no labels.
"""

import json
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalfleet_tasks.metrics.classification import ClassRatios
from evalfleet_tasks.metrics.estimate import Estimate, FloatArray, IntArray
from evalfleet_tasks.protocols import Item, ItemArrays, Metric

_WORD_BITS = 32  # a float64 holds such an integer exactly
_MAX_RARE_COUNT = 5  # gold items of a label that another sample could have missed
_BIAS_STANDARD_ERRORS = 1.2  # leaves part of the interval's 1.96 for the sampling error


class SetExactMatch(Metric):
    """Whether the predicted labels are exactly the gold labels."""

    defines_correct = True

    def score_item(self, item: Item) -> float:
        return float(item.prediction == item.gold)


class MicroF1(Metric):
    """An item's statistics are its counts of true positives, gold labels and predicted labels."""

    is_item_mean = False

    def score_item(self, item: Item) -> list[float]:
        gold, predicted = _load_labels(item.gold), _load_labels(item.prediction)
        return [float(len(labels)) for labels in (gold & predicted, gold, predicted)]

    def score_missing_prediction(self, item: Item) -> list[float]:
        return self.score_item(item)

    def get_perfect_scores(self, scores: FloatArray) -> FloatArray:
        return np.repeat(scores[..., 1:2], 3, axis=-1)

    def estimate_score(self, items: ItemArrays) -> Estimate | None:
        if items.scores is None:
            return None
        true_positives, denominators = items.scores[:, 0], items.scores[:, 1:].mean(axis=1)
        total = float(denominators.sum())
        if not total:
            return Estimate.from_value(0.0, np.zeros(len(denominators)), 0)
        value = float(true_positives.sum()) / total
        # An item's labels are not independent, so the sample size is Kish's number of items.
        effective_count = total**2 / float(denominators @ denominators)
        influence = (true_positives - value * denominators) / total
        return Estimate.from_value(value, influence, min(total, effective_count))


class LabelRatioMetric(Metric):
    """The mean over all labels of `ClassRatioMetric`'s ratio, or that of `positive_label` alone.

    An item's statistics are two bit sets, of its gold and its predicted labels, split into words.
    The bits are in the labels' sorted order, so that runs which order them differently compare.
    """

    is_item_mean = False
    gold_weight: float

    def score_item(self, item: Item) -> list[float]:
        word_count = -(-len(self._bit_indexes) // _WORD_BITS)
        words = [0.0] * (2 * word_count)
        for offset, labels in ((0, item.gold), (word_count, item.prediction)):
            for label in _load_labels(labels):
                word_index, bit_index = divmod(self._bit_indexes[label], _WORD_BITS)
                words[offset + word_index] += 1 << bit_index
        return words

    def score_missing_prediction(self, item: Item) -> list[float]:
        return self.score_item(item)

    def get_perfect_scores(self, scores: FloatArray) -> FloatArray:
        gold_words, _ = np.split(scores, 2, axis=-1)
        return np.concatenate([gold_words, gold_words], axis=-1)

    def estimate_score(self, items: ItemArrays) -> Estimate | None:
        if items.scores is None:
            return None
        item_count, label_count = len(items.scores), len(self._bit_indexes)
        gold, predicted = np.split(items.scores.astype("<u4"), 2, axis=1)
        if items.positive_label is not None:
            bit_index = self._bit_indexes[list(self.task.label_wordings)[items.positive_label]]
            gold, predicted = _select_bit(gold, bit_index), _select_bit(predicted, bit_index)
            label_count = 1
        # Each is a pair of arrays: the item index and the label index of every occurrence.
        matches, golds, predictions = map(_find_set_bits, (gold & predicted, gold, predicted))
        true_positives, gold_counts, predicted_counts = (
            np.bincount(labels, minlength=label_count)
            for _, labels in (matches, golds, predictions)
        )
        weight = self.gold_weight
        denominators = weight * gold_counts + (1 - weight) * predicted_counts
        classes = ClassRatios(true_positives, denominators, np.full(label_count, True))

        influence = np.zeros(item_count)
        for (item_indexes, labels), derivatives in (
            (matches, classes.slopes),
            (golds, -weight * classes.slopes * classes.ratios),
            (predictions, (weight - 1) * classes.slopes * classes.ratios),
        ):
            influence += np.bincount(item_indexes, derivatives[labels], minlength=item_count)
        estimate = classes.estimate_mean(influence)
        bias = _estimate_unseen_label_bias(gold_counts / items.mean_cluster_size, classes.ratios)
        extra_variance = estimate.extra_variance + (bias / _BIAS_STANDARD_ERRORS) ** 2
        return replace(estimate, extra_variance=extra_variance)

    @cached_property
    def _bit_indexes(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(sorted(self.task.label_wordings))}


class MacroPrecision(LabelRatioMetric):
    gold_weight = 0.0


class MacroRecall(LabelRatioMetric):
    gold_weight = 1.0


class MacroF1(LabelRatioMetric):
    gold_weight = 0.5


def _estimate_unseen_label_bias(gold_counts: FloatArray, ratios: FloatArray) -> float:
    """Return how much the mean of `ratios` loses because the sample misses rare labels.

    A sample without rare labels is taken to miss none: its absent labels do not occur at all.
    """
    is_seen = gold_counts > 0
    rare_count = (is_seen & (gold_counts <= _MAX_RARE_COUNT)).sum()
    unseen_count = min(rare_count, (~is_seen).sum())
    return float(unseen_count * ratios[is_seen].mean() / len(ratios)) if unseen_count else 0.0


def _load_labels(value: str) -> set[str]:
    return set(json.loads(value)) if value else set()


def _select_bit(words: NDArray[Any], index: int) -> NDArray[Any]:
    """Return bit `index` of each row of `words`, as a bit set of one word."""
    word_index, bit_index = divmod(index, _WORD_BITS)
    return (words[:, word_index, None] >> bit_index) & 1


def _find_set_bits(words: NDArray[Any]) -> tuple[IntArray, IntArray]:
    """Return the row index and the bit index of each set bit. Only nonzero bytes are unpacked."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    rows, columns = np.nonzero(octets)
    bits = np.unpackbits(octets[rows, columns][:, None], axis=1, bitorder="little")
    octet_indexes, bit_indexes = np.nonzero(bits)
    return rows[octet_indexes], 8 * columns[octet_indexes] + bit_indexes
