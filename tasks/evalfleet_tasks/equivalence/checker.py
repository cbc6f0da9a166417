"""Decides equivalence from the text and structure where possible, and else symbolically."""

import re
from dataclasses import dataclass

from evalfleet_tasks.equivalence import latex
from evalfleet_tasks.equivalence.client import SymbolicComparator
from evalfleet_tasks.equivalence.latex import Collection

_PERCENT_SIGN = r"\%"
_PERCENT_QUESTION = re.compile(r"per ?cent|%|％|百分", re.I)
_ASSIGNED_TUPLE = re.compile(r"^\([a-z](?:, ?[a-z])+\) ?= ?|^[A-Za-z] ?(?:=|\\in) ?(?=[(\[]|\\\{)")
_BASE_NUMERAL = re.compile(r"(\d[\dA-F]*)(?:_\{?(\d+)\}?)?")
_CLOCK_TIME = re.compile(r"\d\d?:[0-5]\d")
_UNORDERED_BRACKETS = ("", "{}")


@dataclass(frozen=True)
class EquivalenceChecker:
    comparator: SymbolicComparator

    def is_equivalent(self, prediction: str, gold: str, question: str = "") -> bool:
        """Return whether two LaTeX or plain-text expressions denote the same answer.

        `question` decides whether `25%` may stand for a gold value of 25.
        Raises UnscorableError if the comparison exceeds the time or memory limit.
        """
        if prediction.replace(", ", ",") == gold.replace(", ", ","):
            return True
        prediction, gold = latex.normalize_latex(prediction), latex.normalize_latex(gold)
        if gold.endswith(_PERCENT_SIGN) != prediction.endswith(_PERCENT_SIGN) and (
            gold.endswith(_PERCENT_SIGN) or _PERCENT_QUESTION.search(question)
        ):
            numbers = prediction.removesuffix(_PERCENT_SIGN), gold.removesuffix(_PERCENT_SIGN)
            if self._compare(*numbers):
                return True
        return self._compare(prediction, gold)

    def _compare(self, prediction: str, gold: str) -> bool:
        if latex.get_canonical_text(prediction) == latex.get_canonical_text(gold):
            return True
        predicted = latex.split_collection(_ASSIGNED_TUPLE.sub("", prediction))
        expected = latex.split_collection(_ASSIGNED_TUPLE.sub("", gold))
        # `\pm` stands for two elements, and only the symbolic parser expands it.
        if predicted and expected and not _is_expanded_list(prediction, gold, predicted, expected):
            return self._compare_collections(predicted, expected)
        return self._compare_values(prediction, gold)

    def _compare_collections(self, predicted: Collection, expected: Collection) -> bool:
        if len(predicted.elements) != len(expected.elements):
            return False
        if expected.brackets in _UNORDERED_BRACKETS:
            if predicted.brackets not in _UNORDERED_BRACKETS:
                return False
            return self._compare_unordered(predicted.elements, expected.elements)
        if predicted.brackets == "{}":
            return False
        may_be_interval = len(expected.elements) == 2
        if may_be_interval and (predicted.brackets or "()") != expected.brackets:
            return False
        return all(map(self._compare, predicted.elements, expected.elements, strict=True))

    def _compare_unordered(self, predicted: list[str], expected: list[str]) -> bool:
        unmatched = list(predicted)
        for gold in expected:
            match = next((element for element in unmatched if self._compare(element, gold)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return True

    def _compare_values(self, prediction: str, gold: str) -> bool:
        prediction, predicted_unit = latex.split_unit(prediction)
        gold, expected_unit = latex.split_unit(gold)
        if predicted_unit and expected_unit and predicted_unit != expected_unit:
            return False
        predicted_text, expected_text = map(latex.get_canonical_text, (prediction, gold))
        if predicted_text == expected_text:
            return True
        if latex.is_natural_language(gold) or _CLOCK_TIME.fullmatch(expected_text):
            return predicted_text.casefold() == expected_text.casefold()

        predicted, expected = latex.parse_rational(prediction), latex.parse_rational(gold)
        if predicted is not None and expected is not None:
            return predicted == expected
        numerals = _BASE_NUMERAL.fullmatch(predicted_text), _BASE_NUMERAL.fullmatch(expected_text)
        if numerals[0] and numerals[1] and (bases := {numerals[0][2], numerals[1][2]} - {None}):
            return numerals[0][1] == numerals[1][1] and len(bases) == 1
        return self.comparator.compare(prediction, gold)


def _is_expanded_list(
    prediction: str, gold: str, predicted: Collection, expected: Collection
) -> bool:
    is_unordered = {predicted.brackets, expected.brackets} <= set(_UNORDERED_BRACKETS)
    return is_unordered and r"\pm" in prediction + gold
