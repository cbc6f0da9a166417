"""The labels of a multilabel task, as a vocabulary for `SetParser`."""

import re
from collections.abc import Iterator, Mapping, Sequence

from evalfleet_schemas.unicode_ranges import CJK_RANGES
from evalfleet_tasks.parsers.sets.lists import Members, remove_markup
from evalfleet_tasks.parsers.structure.sentences import to_lowercase

_WORD_SEPARATOR = re.compile(r"(?<=\w)[ _-]+(?=\w)")
_WORD_START = rf"(?<![^\W{CJK_RANGES}])|(?=[{CJK_RANGES}])"
_NAME_END = re.compile(rf"(?<=[{CJK_RANGES}])|(?![^\W{CJK_RANGES}]|[#]|\+(?!\w)|[-./']\w)")


class LabelVocabulary:
    def __init__(self, wordings: Mapping[str, Sequence[str]]) -> None:
        """Raises ValueError if two labels share a wording."""
        self.members = list(wordings)
        self._labels_by_name: dict[str, str] = {}
        for label, label_wordings in wordings.items():
            for wording in label_wordings:
                owner = self._labels_by_name.setdefault(_fold_name(remove_markup(wording)), label)
                if owner != label:
                    raise ValueError(f"{wording!r} would mean both {owner!r} and {label!r}")
        for label in wordings:
            self._labels_by_name.setdefault(_fold_name(remove_markup(label)), label)
        self._labels_by_name.pop("", None)
        self._max_name_length = max(map(len, self._labels_by_name), default=0)
        names = "|".join(map(re.escape, sorted(self._labels_by_name, key=len, reverse=True)))
        self._mention = re.compile(rf"(?:{_WORD_START})(?:{names})(?=s?(?:{_NAME_END.pattern}))")

    def match_element(self, text: str, start: int) -> tuple[Members, int] | None:
        """Match the longest wording, so that one which contains a separator stays whole."""
        for end in range(min(len(text), start + self._max_name_length + 4), start, -1):
            if _NAME_END.match(text, end):
                label = self._labels_by_name.get(_fold_name(text[start:end]))
                if label is not None:
                    return frozenset([label]), end
        return None

    def find_mentions(self, text: str) -> Iterator[tuple[str, int, int]]:
        folded = to_lowercase(text).replace("_", " ").replace("-", " ")  # keeps the indexes
        for match in self._mention.finditer(folded):
            yield self._labels_by_name[match[0]], *match.span()


def _fold_name(name: str) -> str:
    return _WORD_SEPARATOR.sub(" ", to_lowercase(name))
