"""Label probabilities from the log probabilities of a reply's tokens."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from evalfleet_tasks.parsers.structure.cues import find_statements
from evalfleet_tasks.parsers.structure.reasoning import find_reasoning_end

_MARKUP_CHARACTERS = " \n*\"'`"


class LabelProbabilities:
    """Reads probabilities at the first token that distinguishes the labels' wordings."""

    def __init__(self, wordings: Mapping[str, Sequence[str]]) -> None:
        self._label_count = len(wordings)
        self._label_indexes_by_prefix: dict[str, set[int]] = {}
        self._patterns: dict[str | None, re.Pattern[str]] = {}
        for index, (label, label_wordings) in enumerate(wordings.items()):
            self._patterns[label] = _compile_wordings([*label_wordings, label])
            for wording in map(str.lower, (*label_wordings, label)):
                for end in range(1, len(wording) + 1):
                    self._label_indexes_by_prefix.setdefault(wording[:end], set()).add(index)
        all_wordings = [wording for texts in wordings.values() for wording in texts]
        self._patterns[None] = _compile_wordings(all_wordings)

    def __call__(self, logprobs: str, prediction: str | None) -> list[float] | None:
        """Return each label's probability, or None if the JSON `logprobs` does not give them."""
        try:
            return self._compute_probabilities(json.loads(logprobs), prediction)
        except LookupError, TypeError, ValueError, OverflowError:
            return None

    def _compute_probabilities(
        self, tokens: list[dict[str, Any]], prediction: str | None
    ) -> list[float] | None:
        text = "".join(token["token"] for token in tokens)
        label_start = self._find_label_start(text, prediction)
        if label_start is None:
            return None
        end = 0
        for token in tokens:
            prefix = text[label_start:end]
            end += len(token["token"])
            if end > label_start and len(self._get_label_indexes(text[label_start:end])) == 1:
                return self._normalize_alternatives(prefix, token)
        return None

    def _find_label_start(self, text: str, prediction: str | None) -> int | None:
        """Return the index of the wording after the reasoning and the last cue that has one."""
        offset = find_reasoning_end(text) or 0
        statements = find_statements(text[offset:], include_label_keys=True)
        for start in reversed([0, *(statement.start for statement in statements)]):
            if match := self._patterns[prediction].search(text, offset + start):
                return match.start()
        return None

    def _normalize_alternatives(self, prefix: str, token: dict[str, Any]) -> list[float] | None:
        logprobs = {entry["token"]: entry["logprob"] for entry in (token, *token["top_logprobs"])}
        probabilities = [0.0] * self._label_count
        for alternative, logprob in logprobs.items():
            indexes = self._get_label_indexes(prefix + alternative)
            if len(indexes) == 1:
                probabilities[min(indexes)] += math.exp(logprob)
        total = sum(probabilities)
        if len(logprobs) == 1 or not total:
            return None
        return [probability / total for probability in probabilities]

    def _get_label_indexes(self, prefix: str) -> set[int]:
        return self._label_indexes_by_prefix.get(prefix.lower().strip(_MARKUP_CHARACTERS), set())


def _compile_wordings(wordings: list[str]) -> re.Pattern[str]:
    """Return a pattern for any of `wordings`, or its first clause, as whole words."""
    forms = {form for wording in wordings for form in (wording, re.split("[,，]", wording)[0])}
    alternatives = "|".join(map(re.escape, sorted(forms - {""})))
    return re.compile(rf"(?<![a-z0-9])(?:{alternatives})(?![a-z0-9])", re.I)
