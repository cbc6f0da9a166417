"""Metrics of free text: SQuAD's exact match and token F1, BLEU, chrF, ROUGE and BERTScore."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
lazy from sacrebleu.metrics.bleu import BLEU
lazy from sacrebleu.metrics.chrf import CHRF

from evalfleet_schemas.config.task import Task
from evalfleet_tasks.metrics.estimate import Estimate, FloatArray
from evalfleet_tasks.metrics.lazy_imports import import_rouge_scorer
from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.protocols import Item, ItemArrays, Metric
lazy from evalfleet_tasks import normalization
lazy from evalfleet_tasks.parsers.text import parse_short_answer

_SHORT_ANSWER_METRICS = {"exact_match", "token_f1"}


def is_short_answer_task(task: Task) -> bool:
    """Return whether predictions are stated final answers rather than whole replies."""
    return _SHORT_ANSWER_METRICS.issuperset(task.metric_names)


@lru_cache(maxsize=256)
def _get_stated_answer(text: str) -> str:
    return parse_short_answer(ParserInput(text)) or text


def _has_answer_cue(text: str) -> bool:
    stated_answer = _get_stated_answer(text)
    if stated_answer == text:
        return False
    return normalization.tokenize_answer(stated_answer) != normalization.tokenize_answer(text)


class ShortAnswerMetric(Metric, ABC):
    """Compares the tokens of the stated final answer with those of the best reference."""

    item_fields = ("references",)

    def score_item(self, item: Item) -> float:
        return max(self._score_against(item.prediction, text) for text in item.references)

    def _score_against(self, prediction: str, reference: str) -> float:
        # If the reference contains an answer cue, then so may a correct summary or translation.
        if not is_short_answer_task(self.task) and not _has_answer_cue(reference):
            prediction = _get_stated_answer(prediction)
        return self._compare_tokens(*map(normalization.tokenize_answer, (prediction, reference)))

    @abstractmethod
    def _compare_tokens(self, predicted: Sequence[str], expected: Sequence[str]) -> float: ...


class ExactMatch(ShortAnswerMetric):
    defines_correct = True

    def _compare_tokens(self, predicted: Sequence[str], expected: Sequence[str]) -> float:
        return float(predicted == expected)


class TokenF1(ShortAnswerMetric):
    def _compare_tokens(self, predicted: Sequence[str], expected: Sequence[str]) -> float:
        overlap = Counter(predicted) & Counter(expected)
        return 2 * overlap.total() / (len(predicted) + len(expected))


class Rouge(Metric):
    """rouge-score's F-measure without stemming, against the best reference."""

    item_fields = ("references",)
    rouge_type: str

    def prepare(self) -> None:
        # The library's tokenizer drops every character outside a-z and 0-9.
        tokenizer = SimpleNamespace(tokenize=normalization.tokenize_words)
        self._scorer = import_rouge_scorer().RougeScorer([self.rouge_type], tokenizer=tokenizer)

    def score_item(self, item: Item) -> float:
        scores = self._scorer.score_multi(item.references, item.prediction)
        return float(scores[self.rouge_type].fmeasure)


class Rouge1(Rouge):
    rouge_type = "rouge1"


class Rouge2(Rouge):
    rouge_type = "rouge2"


class RougeL(Rouge):
    rouge_type = "rougeL"


class CorpusMetric(Metric, ABC):
    """A sacreBLEU score, divided by 100. Item scores are n-gram counts, summed over the items."""

    is_item_mean = False
    item_fields = ("references",)

    def score_item(self, item: Item) -> list[float]:
        texts = map(normalization.normalize_unicode, (item.prediction, *item.references))
        return self._count_ngrams(*texts)

    def score_missing_prediction(self, item: Item) -> list[float]:
        return self.score_item(item)  # the references' lengths still count

    def estimate_score(self, items: ItemArrays) -> Estimate | None:
        counts = items.scores
        if counts is None:
            return None
        totals = counts.sum(axis=0)
        gradient = np.zeros(len(totals))
        for index, step in enumerate(np.eye(len(totals))):
            if totals[index] > 1:
                rise = self._score_totals(totals + step) - self._score_totals(totals - step)
                gradient[index] = rise / 2
        influence = (counts - counts.mean(axis=0)) @ gradient
        return Estimate.from_value(min(1.0, self._score_totals(totals)), influence, len(counts))

    def _count_ngrams(self, prediction: str, *references: str) -> list[float]:
        return _extract_statistics(self._get_scorer(), prediction, references)

    def _score_totals(self, totals: FloatArray) -> float:
        return float(self._get_scorer()._compute_score_from_stats(totals.tolist()).score) / 100

    @abstractmethod
    def _get_scorer(self) -> Any: ...


class Bleu(CorpusMetric):
    def get_perfect_scores(self, scores: FloatArray) -> FloatArray:
        """The layout is: prediction length, reference length, matched n-grams, all n-grams."""
        length = scores[..., 1:2]
        ngrams = np.maximum(length - np.arange(scores.shape[-1] // 2 - 1), 0)
        return np.concatenate([length, length, ngrams, ngrams], axis=-1)

    def _count_ngrams(self, prediction: str, *references: str) -> list[float]:
        if not normalization.is_mostly_unspaced(references[0]):
            return super()._count_ngrams(prediction, *references)
        # The `zh` tokenizer splits Han characters and CJK punctuation, but not kana or Thai.
        prediction, *segmented = map(normalization.segment_unspaced, (prediction, *references))
        return _extract_statistics(_get_bleu_scorer("zh"), prediction, segmented)

    def _get_scorer(self) -> Any:
        return _get_bleu_scorer("13a")


class Chrf(CorpusMetric):
    def get_perfect_scores(self, scores: FloatArray) -> FloatArray:
        """The layout is, for each order: predicted, reference and matched n-grams."""
        return np.repeat(scores[..., 1::3], 3, axis=-1)

    def _get_scorer(self) -> Any:
        return _get_chrf_scorer()


class BertScore(Metric):
    is_computed_by_step = True


@cache
def _get_bleu_scorer(tokenizer: str) -> Any:
    return BLEU(tokenize=tokenizer)


@cache
def _get_chrf_scorer() -> Any:
    return CHRF()


def _extract_statistics(scorer: Any, prediction: str, references: Sequence[str]) -> list[float]:
    reference_streams = [[reference] for reference in references]
    return list(scorer._extract_corpus_statistics([prediction], reference_streams)[0])
