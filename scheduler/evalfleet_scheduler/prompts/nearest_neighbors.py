"""The `similar` few-shot strategy: nearest neighbours by TF-IDF cosine similarity."""

import re
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl
lazy from sklearn.feature_extraction.text import TfidfVectorizer

from evalfleet_schemas.unicode_ranges import CJK_RANGES

_WORD = re.compile(rf"[{CJK_RANGES}]|[^\W{CJK_RANGES}]+|[?!]")
_MAX_BLOCK_ITEMS = 256
_MAX_BLOCK_ELEMENTS = 4_000_000  # of the items × pool similarity matrix


def _extract_terms(text: str) -> list[str]:
    """Return the words and word bigrams, and an empty term so that no vector is zero."""
    words = _WORD.findall(text.lower())
    return ["", *words, *map(" ".join, pairwise(words))]


class NearestNeighborSelector:
    """Computes the neighbours of `items` lazily, one block of items at a time."""

    def __init__(self, pool: pl.DataFrame, items: pl.DataFrame, max_shots: int) -> None:
        # Fitted on the pool alone, so that adding a test item changes no other item's examples.
        self._vectorizer: Any = TfidfVectorizer(analyzer=_extract_terms, sublinear_tf=True)
        self._pool_vectors = self._vectorizer.fit_transform(pool["input"].to_list()).T.tocsr()
        self._pool_indexes = pool["index"].to_numpy()
        self._pool_hashes = pool["_content_hash"].to_numpy()
        self._items = items.select("input", "_content_hash")
        self._max_shots = max_shots
        self._neighbors: dict[tuple[str, int], list[int]] = {}
        self._processed_count = 0

    def select_examples(self, shots: int, content_hash: int, input_text: str) -> tuple[int, ...]:
        """Return pool indexes with the most similar last, so that it is next to the item."""
        while (input_text, content_hash) not in self._neighbors:
            self._process_next_block()
        return tuple(reversed(self._neighbors[input_text, content_hash][:shots]))

    def _process_next_block(self) -> None:
        pool_size = len(self._pool_hashes)
        block_size = max(1, min(_MAX_BLOCK_ITEMS, _MAX_BLOCK_ELEMENTS // pool_size))
        block = self._items.slice(self._processed_count, block_size)
        self._processed_count += block.height
        item_vectors = self._vectorizer.transform(block["input"].to_list())
        cosines = (item_vectors @ self._pool_vectors).toarray()
        # Integer keys with ties broken by position, so that every machine selects the same.
        sort_keys = np.rint(-1e6 * cosines).astype(np.int64) * pool_size + np.arange(pool_size)
        is_duplicate = block["_content_hash"].to_numpy()[:, None] == self._pool_hashes
        sort_keys[is_duplicate] = pool_size  # above every other key
        smallest_keys = np.partition(sort_keys, self._max_shots - 1)[:, : self._max_shots]
        neighbors = self._pool_indexes[np.sort(smallest_keys) % pool_size]
        self._neighbors.update(zip(block.rows(), neighbors.tolist(), strict=True))
