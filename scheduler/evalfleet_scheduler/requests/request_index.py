"""A compact mapping from cache keys to integers."""

import numpy as np
from numpy.typing import NDArray

_PREFIX_HEX_DIGITS = 16  # the first half of a key, as a 64-bit integer


class RequestIndex:
    """Maps each key to its position: a number that encodes the request's plan and item.

    Keys are added to the dict `positions`. `freeze` replaces it with sorted arrays of key
    prefixes, which take a tenth of the memory and so leave more for scoring.
    """

    def __init__(self) -> None:
        self.positions: dict[str, int] = {}
        self._sorted_prefixes: NDArray[np.uint64] = np.zeros(0, np.uint64)
        self._sorted_positions: NDArray[np.int64] = np.zeros(0, np.int64)

    def freeze(self) -> None:
        key_halves = np.frombuffer(bytes.fromhex("".join(self.positions)), ">u8")
        prefixes = key_halves[::2].astype(np.uint64)
        order = prefixes.argsort()
        self._sorted_prefixes = prefixes[order]
        self._sorted_positions = np.fromiter(self.positions.values(), np.int64)[order]
        self.positions.clear()

    def get_position(self, key: str) -> int | None:
        if self.positions:
            return self.positions.get(key)
        prefix = np.uint64(int(key[:_PREFIX_HEX_DIGITS], 16))
        index = self._sorted_prefixes.searchsorted(prefix)
        if index < len(self._sorted_prefixes) and self._sorted_prefixes[index] == prefix:
            return int(self._sorted_positions[index])
        return None
