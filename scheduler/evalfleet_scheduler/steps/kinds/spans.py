"""The `rank` and `extract` steps, whose output is the spans of a text that best match a query."""

import json
import math
import re
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from evalfleet_scheduler.steps.graph import ItemContext, PlaceholderFactory, StepFunction
from evalfleet_scheduler.steps.protocols import StepKind
from evalfleet_schemas.config.step import Step
from evalfleet_schemas.messages import Message
from evalfleet_schemas.requests import RequestKind, Response

# Deferred, because it imports the prompt renderer, which imports `ScoredSpans` from here.
lazy from evalfleet_scheduler.steps.compile_context import CompileContext, RequestSpec

type Span = tuple[int, int]  # start and end, in characters

_LINE_BREAK = re.compile(r"\n")
_SENTENCE_BREAK = re.compile(
    r"\n|(?<=[。！？])(?![”’。！？])|(?<=[。！？][”’])"
    r"|(?:(?<=[.!?])|(?<=[.!?][\"”’)]))[ \t\xa0]+(?=[\"“‘(]?[A-Z\d])"
)
# A period that ends no sentence: after an initial, a title, or the number of a list entry.
_ABBREVIATION = re.compile(r"(?:\b(?:[A-Z]|Mrs?|Ms|Dr|St|Jr|Sr|Sen|Rep|Gov|Prof|No|vs)|^\s*\d+)\.$")
_MAX_ABBREVIATION_CHARACTERS = 9
_PLACEHOLDER_EXTRACTION = "[[0, 40, 1]]"


class ScoredSpan(NamedTuple):
    text: str
    score: float
    start: int

    def __str__(self) -> str:
        return self.text


class ScoredSpans(list[ScoredSpan]):
    """The output of a span step, which prints one span per line."""

    def __str__(self) -> str:
        return "\n".join(map(str, self))

    def truncate(self, length: int) -> ScoredSpans:
        """Return the spans within the first `length` characters of the printed form."""
        kept_spans = ScoredSpans()
        for span in self:
            if length <= 0:
                break
            kept_spans.append(span._replace(text=span.text[:length]))
            length -= len(span.text) + 1
        return kept_spans


class _SpanKind(StepKind):
    """Sends the query and the text's passages to an encoder, and keeps the best spans."""

    request_kind: RequestKind

    @abstractmethod
    def get_text_template(self, step: Step) -> str: ...

    @abstractmethod
    def split_into_passages(self, step: Step, text: str) -> list[Span]:
        """Return the spans of `text` that follow the query in the request, one per message."""

    @abstractmethod
    def select_spans(
        self, step: Step, text: str, get_response: Callable[[PlaceholderFactory], Response]
    ) -> ScoredSpans:
        """Return the step's output, given a function that returns the encoder's response."""

    def list_templates(self, step: Step) -> list[str]:
        return [self.get_text_template(step), step.query]

    def compile_step(self, step: Step, context: CompileContext) -> StepFunction:
        assert step.model
        binding_name = context.dataset.register_model(
            context.config_path, step.model, self.request_kind
        )
        render_query = context.compile_template(step.query)
        text_node = context.build_node(context.compile_template(self.get_text_template(step)))

        def render_messages(item_context: ItemContext) -> list[Message]:
            text = item_context.get_output(text_node)
            passages = [text[start:end] for start, end in self.split_into_passages(step, text)]
            return [("user", content) for content in (render_query(item_context), *passages)]

        get_response = context.compile_request(RequestSpec(binding_name, render_messages))

        def find_spans(item_context: ItemContext) -> ScoredSpans:
            text = item_context.get_output(text_node)
            if not text:
                return ScoredSpans()
            return self.select_spans(step, text, partial(get_response, item_context))

        return find_spans


class RankKind(_SpanKind):
    """Scores each line or sentence by the cosine similarity of its embedding to the query's."""

    request_kind: RequestKind = "embed"

    def get_text_template(self, step: Step) -> str:
        assert step.rank
        return step.rank

    def split_into_passages(self, step: Step, text: str) -> list[Span]:
        return split_into_spans(text, step.unit)

    def select_spans(
        self, step: Step, text: str, get_response: Callable[[PlaceholderFactory], Response]
    ) -> ScoredSpans:
        spans = self.split_into_passages(step, text)
        similarities = json.loads(get_response(lambda: json.dumps([1] * len(spans))).text)
        ranges = [(*span, score) for span, score in zip(spans, similarities, strict=True)]
        return _arrange_spans(_rank_spans(text, ranges, step.above)[: step.top], step)


class ExtractKind(_SpanKind):
    """Finds the spans that answer the query, with a question-answering model."""

    request_kind: RequestKind = "extract"

    def get_text_template(self, step: Step) -> str:
        assert step.extract
        return step.extract

    def split_into_passages(self, step: Step, text: str) -> list[Span]:
        return [(0, len(text))]

    def select_spans(
        self, step: Step, text: str, get_response: Callable[[PlaceholderFactory], Response]
    ) -> ScoredSpans:
        ranges = json.loads(get_response(lambda: _PLACEHOLDER_EXTRACTION).text)
        if step.unit:
            ranges = expand_spans(text, ranges, step.unit)
        # A text may repeat an answer. In reverse order, its best occurrence overwrites the others.
        ranked_spans = _rank_spans(text, ranges, step.above)
        spans_by_text = {span.text.casefold(): span for span in reversed(ranked_spans)}
        distinct_spans = sorted(spans_by_text.values(), key=_get_rank_key)
        return _arrange_spans(distinct_spans[: step.top or 1], step)


def split_into_spans(text: str, unit: str | None) -> list[Span]:
    """Return the spans of the sentences, or by default the lines, without surrounding space."""
    separator_pattern = _SENTENCE_BREAK if unit == "sentence" else _LINE_BREAK
    spans = []
    start = 0
    for separator in separator_pattern.finditer(f"{text}\n"):
        segment = text[start : separator.start()]
        if separator[0] != "\n" and _ABBREVIATION.search(segment[-_MAX_ABBREVIATION_CHARACTERS:]):
            continue
        if stripped := segment.strip():
            span_start = start + segment.index(stripped)
            spans.append((span_start, span_start + len(stripped)))
        start = separator.end()
    return spans


def expand_spans(
    text: str, ranges: Iterable[Sequence[float]], unit: str
) -> list[tuple[int, int, float]]:
    """Return the sentences or lines that `ranges` overlap, each with the sum of their scores.

    A range, in the argument and in the result, is (start, end, score).
    """
    unit_spans = split_into_spans(text, unit)
    unit_ends = [end for _, end in unit_spans]
    scores: dict[Span, float] = {}
    for start, end, score in ranges:
        if not text[int(start) : int(end)].strip():
            continue
        first_index = bisect_right(unit_ends, start)
        last_index = bisect_right(unit_ends, end - 1)
        for span in unit_spans[first_index : last_index + 1]:
            scores[span] = scores.get(span, 0) + score
    return [(*span, score) for span, score in scores.items()]


def _rank_spans(
    text: str, ranges: Iterable[Sequence[float]], threshold: float | None
) -> list[ScoredSpan]:
    """Return the non-blank (start, end, score) ranges that score above `threshold`, best first."""
    min_score = -math.inf if threshold is None else threshold
    spans = [
        ScoredSpan(text[int(start) : int(end)], score, int(start)) for start, end, score in ranges
    ]
    kept_spans = [span for span in spans if span.score > min_score and span.text.strip()]
    return sorted(kept_spans, key=_get_rank_key)


def _get_rank_key(span: ScoredSpan) -> tuple[float, int]:
    return -span.score, span.start


def _arrange_spans(ranked_spans: list[ScoredSpan], step: Step) -> ScoredSpans:
    """Return the spans in the step's `order`."""
    if step.order == "text":
        return ScoredSpans(sorted(ranked_spans, key=lambda span: span.start))
    return ScoredSpans(ranked_spans)
