"""Field-by-field comparison of two JSON values, with lists matched by their elements.

A field is a scalar or a list of the expected value. A list's score is the summed score of its
paired elements, divided by the length of the longer list.
"""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

lazy from scipy.optimize import linear_sum_assignment

lazy from evalfleet_tasks.normalization import fold_text

ROOT_PATH = "$"  # of a value that is not an object, or is an empty one

_DECIMAL_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?")
_PLAIN_KEY = re.compile(r'[^.\[\]"$]+')
_MAX_DEPTH = 50  # a value nested more deeply is compared as text
# Above this product of two lists' scalar counts, elements are paired greedily, in linear time.
_MAX_EXHAUSTIVE_COMPARISONS = 250_000
_MAX_GREEDY_CANDIDATES = 64  # for each expected element


class Scalar(NamedTuple):
    text: str  # without differences of letter case, whitespace and Unicode form
    number: float | None = None

    @classmethod
    def from_value(cls, value: Any, is_expected: bool) -> Scalar:
        """An expected string may be a number, because a spreadsheet's gold values are text."""
        text = "" if value is None else fold_text(str(value))
        if is_expected:
            return cls(text, float(value) if _DECIMAL_NUMBER.fullmatch(str(value)) else None)
        return cls(text, value if type(value) in (int, float) else None)

    def matches(self, other: Scalar) -> bool:
        if self.number is None or other.number is None:
            return self.text == other.text
        return self.number == other.number


type _Node = Scalar | list[_Node] | dict[str, _Node]
type _Pair = tuple[_Node, _Node]  # a predicted element and an expected one

_NULL = Scalar("")


def compute_field_accuracy(predicted: Any, expected: Any) -> float:
    """Return the mean score of the fields of `expected`."""
    return _score_node(_normalize(predicted, False), _normalize(expected, True))


def compute_field_scores(predicted: Any, expected: Any) -> dict[str, float]:
    """Return the score of each field of `expected` by path, such as `lines` or `lines[].price`.

    The paths depend only on `expected`.
    """
    return _score_paths(_normalize(predicted, False), _normalize(expected, True), "")


def normalize_keys[T](fields: dict[str, T]) -> dict[str, T]:
    return {unicodedata.normalize("NFC", key): value for key, value in fields.items()}


def is_empty_object(value: Any) -> bool:
    """Return whether `value` is an object that contains only nulls, blanks and empty containers."""
    return isinstance(value, dict) and _score_node(_normalize(value, False), {}) == 1


def _normalize(value: Any, is_expected: bool, depth: int = 0) -> _Node:
    if not isinstance(value, dict | list):
        return Scalar.from_value(value, is_expected)
    if depth == _MAX_DEPTH:
        return Scalar(json.dumps(value, sort_keys=True))
    if isinstance(value, list):
        return [_normalize(element, is_expected, depth + 1) for element in value]
    children = normalize_keys(value).items()
    return {key: _normalize(child, is_expected, depth + 1) for key, child in children}


def _score_node(predicted: _Node, expected: _Node) -> float:
    total, field_count = _sum_field_scores(predicted, expected)
    return total / field_count


def _sum_field_scores(predicted: _Node, expected: _Node) -> tuple[float, int]:
    """Return the summed score of the fields of `expected`, and their number."""
    if isinstance(expected, Scalar):
        return isinstance(predicted, Scalar) and predicted.matches(expected), 1
    if isinstance(expected, list):
        if not isinstance(predicted, list):
            return 0, 1
        return _score_list(_pair_elements(predicted, expected), predicted, expected), 1
    if not expected:
        return isinstance(predicted, dict) and not any(_iter_tokens(predicted)), 1
    fields = predicted if isinstance(predicted, dict) else {}
    total, field_count = 0.0, 0
    for key, child in expected.items():
        child_total, child_count = _sum_field_scores(fields.get(key, _NULL), child)
        total += child_total
        field_count += child_count
    return total, field_count


def _score_list(pairs: Sequence[_Pair], predicted: list[_Node], expected: list[_Node]) -> float:
    length = max(len(predicted), len(expected))
    return sum(_score_node(*pair) for pair in pairs) / length if length else 1.0


def _score_paths(predicted: _Node, expected: _Node, path: str) -> dict[str, float]:
    if isinstance(expected, dict) and expected:
        fields = predicted if isinstance(predicted, dict) else {}
        scores: dict[str, float] = {}
        for key, child in expected.items():
            name = key if _PLAIN_KEY.fullmatch(key) else json.dumps(key, ensure_ascii=False)
            scores |= _score_paths(
                fields.get(key, _NULL), child, f"{path}.{name}" if path else name
            )
        return scores
    if not (isinstance(expected, list) and expected):
        return {path or ROOT_PATH: _score_node(predicted, expected)}
    elements = predicted if isinstance(predicted, list) else []
    pairs = _pair_elements(elements, expected)
    scores = {path or ROOT_PATH: _score_list(pairs, elements, expected)}
    extra_count = max(0, len(elements) - len(expected))
    return scores | _score_element_paths(pairs, expected, extra_count, f"{path}[]")


def _score_element_paths(
    pairs: Sequence[_Pair], expected: list[_Node], extra_count: int, path: str
) -> dict[str, float]:
    """Score each field of a list's objects. It is wrong in every missing or extra element."""
    counts: dict[str, int] = defaultdict(lambda: extra_count)
    totals: dict[str, float] = defaultdict(float)
    for element in expected:
        if isinstance(element, dict):
            for field_path in _score_paths(_NULL, element, path):
                counts[field_path] += 1
    for predicted_element, element in pairs:
        if isinstance(element, dict):
            for field_path, score in _score_paths(predicted_element, element, path).items():
                totals[field_path] += score
    return {field_path: totals[field_path] / count for field_path, count in counts.items()}


def _pair_elements(predicted: list[_Node], expected: list[_Node]) -> list[_Pair]:
    """Pair equal elements, then the other containers so that their summed score is highest."""
    unpaired: dict[str, list[_Node]] = defaultdict(list)
    for element in predicted:
        unpaired[_get_sort_key(element)].append(element)
    pairs = []
    remaining_expected: list[_Node] = []
    # Sorting makes the choice between equally good pairings independent of the elements' order.
    keyed = sorted(((_get_sort_key(node), node) for node in expected), key=lambda pair: pair[0])
    for key, element in keyed:
        if unpaired.get(key):
            pairs.append((unpaired[key].pop(), element))
        elif not isinstance(element, Scalar):
            remaining_expected.append(element)
    remaining_predicted: list[_Node] = [
        element
        for key in sorted(unpaired)
        for element in unpaired[key]
        if not isinstance(element, Scalar)
    ]
    if len(remaining_predicted) * len(remaining_expected) <= 1:
        return [*pairs, *zip(remaining_predicted, remaining_expected, strict=False)]
    comparison_count = _count_scalars(remaining_predicted) * _count_scalars(remaining_expected)
    pair = _pair_optimally if comparison_count <= _MAX_EXHAUSTIVE_COMPARISONS else _pair_greedily
    return [*pairs, *pair(remaining_predicted, remaining_expected)]


def _pair_optimally(predicted: list[_Node], expected: list[_Node]) -> Iterator[_Pair]:
    scores = [[_score_node(first, second) for second in expected] for first in predicted]
    for row, column in zip(*linear_sum_assignment(scores, maximize=True), strict=True):
        yield predicted[row], expected[column]


def _pair_greedily(predicted: list[_Node], expected: list[_Node]) -> Iterator[_Pair]:
    """Pair by the number of shared values, among a few candidates that share the rarest ones."""
    predicted_tokens = [set(_iter_tokens(element)) for element in predicted]
    indices_by_token: dict[Hashable, list[int]] = defaultdict(list)
    for index, tokens in enumerate(predicted_tokens):
        for token in tokens:
            indices_by_token[token].append(index)
    candidates = []
    for expected_index, element in enumerate(expected):
        postings = sorted((indices_by_token[token] for token in _iter_tokens(element)), key=len)
        tokens = set(_iter_tokens(element))
        indices = (index for posting in postings for index in posting)
        for index in islice(indices, _MAX_GREEDY_CANDIDATES):
            candidates.append((-len(tokens & predicted_tokens[index]), expected_index, index))
    unpaired_predicted, unpaired_expected = dict(enumerate(predicted)), dict(enumerate(expected))
    for _, expected_index, index in sorted(candidates):
        if index in unpaired_predicted and expected_index in unpaired_expected:
            yield unpaired_predicted.pop(index), unpaired_expected.pop(expected_index)
    yield from zip(unpaired_predicted.values(), unpaired_expected.values(), strict=False)


def _get_sort_key(node: _Node) -> str:
    """Return text that is equal for matching nodes, whatever the order of their contents."""
    if isinstance(node, Scalar):
        return repr(_get_scalar_key(node))
    if isinstance(node, list):
        return f"[{','.join(sorted(map(_get_sort_key, node)))}]"
    fields = (f"{key!r}:{_get_sort_key(child)}" for key, child in node.items() if child != _NULL)
    return f"{{{','.join(sorted(fields))}}}"


def _get_scalar_key(scalar: Scalar) -> str | float:
    return float(scalar.text) + 0.0 if _DECIMAL_NUMBER.fullmatch(scalar.text) else scalar.text


def _iter_tokens(node: _Node, path: tuple[str, ...] = ()) -> Iterator[Hashable]:
    """Yield the key path and value of each scalar that is not null."""
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _iter_tokens(child, (*path, key))
    elif isinstance(node, list):
        for element in node:
            yield from _iter_tokens(element, path)
    elif node.text:
        yield path, _get_scalar_key(node)


def _count_scalars(node: _Node) -> int:
    """An empty container counts as one."""
    if isinstance(node, Scalar):
        return 1
    return max(1, sum(map(_count_scalars, node.values() if isinstance(node, dict) else node)))
