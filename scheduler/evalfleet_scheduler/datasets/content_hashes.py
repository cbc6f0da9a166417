"""Content hashes of items, and the seeded permutations derived from them.

They decide item order, splits and few-shot examples, so any change here changes cache keys.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from evalfleet_scheduler.datasets.table import Table, to_text
from evalfleet_schemas.errors import InputError

type HashArray = NDArray[np.uint64]

_WHITESPACE = r"\s{2,}|[^\S ]"  # like \s+, but faster because it skips single spaces


def hash_texts(texts: pl.Series) -> HashArray:
    digests = [hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts.to_list()]
    return np.frombuffer(b"".join(digests), "<u8")


def hash_normalized_texts(texts: pl.Series) -> HashArray:
    """Hash `texts`, ignoring differences of letter case and whitespace."""
    return hash_texts(texts.str.to_lowercase().str.replace_all(_WHITESPACE, " ").str.strip_chars())


def hash_rows(table: Table, rows: pl.Series, column_names: Sequence[str]) -> pl.Series:
    """Return one hash for each index in `rows`, of that row's values in `column_names`."""
    columns = []
    for name in column_names:
        with suppress(InputError):  # a missing column is reported by the prompt that uses it
            columns.append(table.get_values(name))
    return hash_column_values(columns, rows)


def hash_column_values(columns: Sequence[Sequence[Any]], rows: pl.Series) -> pl.Series:
    """Return one hash for each index in `rows`, of that row's values in `columns`."""
    texts = ["\0".join([to_text(column[row]) for column in columns]) for row in rows]
    return pl.Series(hash_texts(pl.Series(texts, dtype=pl.String)))


def mix_hashes(hashes: HashArray, seed: int) -> HashArray:
    """Apply SplitMix64: each seed orders `hashes` differently, and equally on every machine."""
    mixed = hashes + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))
