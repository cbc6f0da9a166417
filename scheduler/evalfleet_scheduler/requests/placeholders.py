"""Statistics of stored responses, from which a dry run estimates the missing ones."""

from collections import Counter, defaultdict

from evalfleet_scheduler.steps.graph import RequestOrigin

_DEFAULT_REPLY_CHARACTERS = 200
_KEY_PREFIX_CHARACTERS = 6
_FILLER = " word"


class PlaceholderEstimator:
    """Estimates each request node's reply length, and how often its follow-ups are needed."""

    def __init__(self) -> None:
        self._total_characters: Counter[RequestOrigin] = Counter()
        self._response_counts: Counter[RequestOrigin] = Counter()
        self._lengths_by_key: dict[str, int] = {}  # of the placeholders, in characters
        # By follow-up node and item index; None where the earlier response is a placeholder.
        self._is_follow_up_needed: dict[tuple[RequestOrigin, int], bool | None] = {}
        self._follow_up_counts: defaultdict[RequestOrigin, Counter[bool | None]] = defaultdict(
            Counter
        )

    def record_stored_reply(self, node: RequestOrigin, text: str) -> None:
        self._total_characters[node] += len(text)
        self._response_counts[node] += 1

    def add_placeholder(self, node: RequestOrigin, key: str) -> None:
        """Fix the placeholder's length now, so that prompts that include it never change."""
        length = _DEFAULT_REPLY_CHARACTERS
        if self._response_counts[node]:
            length = self._total_characters[node] // self._response_counts[node]
        self._lengths_by_key.setdefault(key, length)

    def has_placeholder(self, key: str) -> bool:
        return key in self._lengths_by_key

    def build_text(self, key: str) -> str:
        """Return filler text that starts with the key, so that different items' texts differ."""
        length = self._lengths_by_key[key]
        text = key[:_KEY_PREFIX_CHARACTERS] + _FILLER * (length // len(_FILLER))
        return text[: max(_KEY_PREFIX_CHARACTERS, length)]

    def record_follow_up(
        self, node: RequestOrigin, item_index: int, is_needed: bool | None
    ) -> None:
        if (node, item_index) not in self._is_follow_up_needed:
            self._is_follow_up_needed[node, item_index] = is_needed
            self._follow_up_counts[node][is_needed] += 1

    def estimate_probability(self, node: RequestOrigin, item_index: int) -> float:
        """Return the probability that a forecast request will be sent.

        For a follow-up to a placeholder, it is the share of the node's stored responses that
        needed one, or 0 if none is stored. For any other request it is 1.
        """
        if self._is_follow_up_needed.get((node, item_index), True):
            return 1
        counts = self._follow_up_counts[node]
        return counts[True] / max(1, counts[True] + counts[False])
