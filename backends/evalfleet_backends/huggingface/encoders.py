"""Engines for encoder models: embedding similarity, BERTScore and extractive QA."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch

from evalfleet_backends.errors import BackendError
from evalfleet_backends.huggingface.loading import PretrainedLoader, transformers_module
from evalfleet_schemas.messages import require_text
from evalfleet_schemas.requests import ModelBinding, Request, Response

MAX_SPANS = 20
_BATCH_TOKENS = 2048
_MAX_QUESTION_TOKENS = 96
_DEFAULT_WINDOW_TOKENS = 512
_DEFAULT_OVERLAP_TOKENS = 128
_DEFAULT_MAX_SPAN_TOKENS = 30
_MAX_CANDIDATES_PER_WINDOW = 300


class _Span(NamedTuple):
    """Ordered by score. `start` and `end` are character offsets."""

    score: float
    start: int
    end: int


class Encoder(ABC):
    """The base of engines whose request is a list of texts, and whose response text is JSON."""

    reuses_prefix = False

    def __init__(self, pretrained: PretrainedLoader, model: Any) -> None:
        self._name = pretrained.name
        self._model = model
        # `_run_forward_pass` removes padding from the right.
        self._tokenizer = pretrained.load_tokenizer(padding_side="right")
        position_count = model.config.get_text_config().max_position_embeddings
        self._max_input_tokens = min(self._tokenizer.model_max_length, position_count)

    def run_batch(
        self, binding: ModelBinding, requests: Sequence[Request]
    ) -> list[Response | BackendError]:
        text_lists = [[text for _, text in require_text(request.messages)] for request in requests]
        with torch.inference_mode():
            outputs = list(self._compute_outputs(text_lists, binding.params))
        token_counts = (sum(map(len, self._tokenizer(texts)["input_ids"])) for texts in text_lists)
        return [
            Response(text=json.dumps(output), input_tokens=token_count, model=self._name)
            for output, token_count in zip(outputs, token_counts, strict=True)
        ]

    @abstractmethod
    def _compute_outputs(
        self, text_lists: list[list[str]], params: dict[str, Any]
    ) -> Iterator[Any]:
        """Yield a JSON-serializable output for each request's texts."""

    def _run_forward_pass(self, encoded: Any, *output_names: str) -> list[Any]:
        """Return each sequence's outputs without padding. Sequences are batched by length."""
        lengths = list(map(len, encoded["input_ids"]))
        input_names = [name for name in self._tokenizer.model_input_names if name in encoded]
        remaining_indices = sorted(range(len(lengths)), key=lengths.__getitem__)
        results: dict[int, Any] = {}
        while remaining_indices:
            max_batch_size = max(1, _BATCH_TOKENS // lengths[remaining_indices[-1]])
            batch_size = min(len(remaining_indices), max_batch_size)
            batch = [remaining_indices.pop() for _ in range(batch_size)]
            inputs = {name: [encoded[name][index] for index in batch] for name in input_names}
            padded = self._tokenizer.pad(inputs, return_tensors="pt").to(self._model.device)
            output = self._model(**padded)
            stacked = torch.stack([output[name] for name in output_names], -1)
            values = stacked.squeeze(-1).float().cpu()
            for row, index in enumerate(batch):
                results[index] = values[row, : lengths[index]]
        return [results[index] for index in range(len(lengths))]

    def _compute_hidden_states(self, text_lists: list[list[str]]) -> Iterator[list[Any]]:
        """Yield the last hidden states of each request's texts, encoding duplicates once."""
        unique_texts = list(dict.fromkeys(text for texts in text_lists for text in texts))
        stripped_texts = [text.strip() for text in unique_texts]
        encoded = self._tokenizer(
            stripped_texts, truncation=True, max_length=self._max_input_tokens
        )
        states = self._run_forward_pass(encoded, "last_hidden_state")
        states_by_text = dict(zip(unique_texts, states, strict=True))
        return ([states_by_text[text] for text in texts] for texts in text_lists)


class Embedder(Encoder):
    """Cosine similarity of mean-pooled embeddings, as in most sentence-transformers models."""

    def __init__(self, binding: ModelBinding) -> None:
        pretrained = PretrainedLoader(binding)
        super().__init__(pretrained, pretrained.load_model(transformers_module.AutoModel))

    def _compute_outputs(
        self, text_lists: list[list[str]], params: dict[str, Any]
    ) -> Iterator[Any]:
        for states in self._compute_hidden_states(text_lists):
            vectors = torch.nn.functional.normalize(
                torch.stack([state.mean(0) for state in states])
            )
            yield [round(cosine, 5) for cosine in (vectors[1:] @ vectors[0]).tolist()]


class BertScorer(Encoder):
    """F1 of greedily matched tokens (Zhang et al., 2020), with no weighting or rescaling."""

    def __init__(self, binding: ModelBinding) -> None:
        pretrained = PretrainedLoader(binding)
        model = pretrained.load_model(
            transformers_module.AutoModel, num_hidden_layers=binding.params["layer"]
        )
        super().__init__(pretrained, model)

    def _compute_outputs(
        self, text_lists: list[list[str]], params: dict[str, Any]
    ) -> Iterator[Any]:
        for states in self._compute_hidden_states(text_lists):
            candidate, *references = map(torch.nn.functional.normalize, states)
            yield [self._compute_f1(candidate @ reference.T) for reference in references]

    @staticmethod
    def _compute_f1(cosines: Any) -> float:
        # The first and last (special) tokens can be matched, but are excluded from the means.
        precision, recall = (cosines.amax(axis)[1:-1].mean() for axis in (1, 0))
        return float((2 * precision * recall / (precision + recall)).nan_to_num())


class SpanExtractor(Encoder):
    """Reads a text in overlapping windows. A span scores P(start) × P(end) within its window."""

    def __init__(self, binding: ModelBinding) -> None:
        pretrained = PretrainedLoader(binding)
        super().__init__(
            pretrained, pretrained.load_model(transformers_module.AutoModelForQuestionAnswering)
        )

    def _compute_outputs(
        self, text_lists: list[list[str]], params: dict[str, Any]
    ) -> Iterator[Any]:
        window_tokens = min(self._max_input_tokens, params.get("window", _DEFAULT_WINDOW_TOKENS))
        overlap_tokens = min(params.get("overlap", _DEFAULT_OVERLAP_TOKENS), window_tokens // 2)
        max_span_tokens = params.get("max_tokens", _DEFAULT_MAX_SPAN_TOKENS)
        max_question_tokens = min(_MAX_QUESTION_TOKENS, window_tokens // 4)
        for question, text in text_lists:
            encoded = self._tokenizer(
                self._truncate_text(question, max_question_tokens),
                text,
                truncation="only_second",
                max_length=window_tokens,
                stride=overlap_tokens,
                return_overflowing_tokens=True,
            )
            logits = self._run_forward_pass(encoded, "start_logits", "end_logits")
            spans = [
                span
                for window, window_logits in zip(encoded.encodings, logits, strict=True)
                for span in _find_best_spans(window, window_logits, max_span_tokens)
            ]
            best_spans = islice(_remove_overlapping_spans(spans), MAX_SPANS)
            yield [(span.start, span.end, float(f"{span.score:.5g}")) for span in best_spans]

    def _truncate_text(self, text: str, max_tokens: int) -> str:
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        offsets = encoded["offset_mapping"]
        return text[: offsets[max_tokens][0]] if len(offsets) > max_tokens else text


def _find_best_spans(window: Any, logits: Any, max_span_tokens: int) -> Iterator[_Span]:
    """Yield the most probable spans in one window, expanded to whole words.

    The first token means "no answer": it is included in the softmax, but is in no span.
    """
    is_text = torch.tensor([sequence_id == 1 for sequence_id in window.sequence_ids])
    is_in_softmax = is_text.clone().index_fill_(0, torch.tensor([0]), True)
    probabilities = logits.masked_fill(~is_in_softmax[:, None], -1e4).softmax(0)
    start_scores, end_scores = probabilities.masked_fill(~is_text[:, None], 0).T
    scores = torch.outer(start_scores, end_scores).triu().tril(max_span_tokens - 1).flatten()
    best = scores.topk(min(_MAX_CANDIDATES_PER_WINDOW, int((scores > 0).sum())))
    for score, flat_index in zip(best.values.tolist(), best.indices.tolist(), strict=True):
        start_token, end_token = divmod(flat_index, len(start_scores))
        start, _ = window.word_to_chars(window.token_to_word(start_token), 1)
        _, end = window.word_to_chars(window.token_to_word(end_token), 1)
        yield _Span(score, start, end)


def _remove_overlapping_spans(spans: list[_Span]) -> Iterator[_Span]:
    """Yield non-empty spans by descending score, omitting any that overlaps a better one."""
    selected: list[_Span] = []
    for span in sorted(spans, reverse=True):
        overlaps = any(span.start < other.end and other.start < span.end for other in selected)
        if span.start < span.end and not overlaps:
            selected.append(span)
            yield span
