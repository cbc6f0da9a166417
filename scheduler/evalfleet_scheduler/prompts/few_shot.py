"""Selects few-shot examples from a pool. An item or its duplicate is never its own example."""

from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple, Protocol

import polars as pl

from evalfleet_scheduler.datasets.items import Items
from evalfleet_scheduler.prompts.nearest_neighbors import NearestNeighborSelector
from evalfleet_schemas.errors import ExperimentError

# Maps an item's index to the pool indexes of its examples, in prompt order.
type ExampleLookup = Callable[[int], tuple[int, ...]]

ERRORS_STRATEGY = "errors"
_PROMPT_ORDER_SALT = 2**63
# Makes `errors` independent of `random`, so that `plan` never takes their requests for the same.
_ERRORS_SALT = 2**62


class ExampleSelector(Protocol):
    def select_examples(self, shots: int, content_hash: int, input_text: str) -> tuple[int, ...]:
        """Return the pool indexes of `shots` examples for an item, in prompt order."""


class Candidate(NamedTuple):
    prompt_order: int  # the sort key among the selected examples
    pool_index: int
    content_hash: int


class RoundRobinSelector:
    """Takes one candidate from each group in turn, skipping duplicates of the item."""

    def __init__(self, groups: list[list[Candidate]]) -> None:
        self._groups = groups
        self._candidate_hashes = {candidate.content_hash for group in groups for candidate in group}
        self._selections: dict[tuple[int, int | None], tuple[int, ...]] = {}

    def select_examples(self, shots: int, content_hash: int, input_text: str) -> tuple[int, ...]:
        # All items that are not candidates themselves share one selection.
        excluded_hash = content_hash if content_hash in self._candidate_hashes else None
        key = shots, excluded_hash
        if key not in self._selections:
            groups = [
                [candidate for candidate in group if candidate.content_hash != excluded_hash]
                for group in self._groups
            ]
            interleaved = [
                candidate for row in zip_longest(*groups) for candidate in row if candidate
            ]
            selected = sorted(interleaved[:shots])
            self._selections[key] = tuple(candidate.pool_index for candidate in selected)
        return self._selections[key]


class FewShotSampler:
    """Builds and caches a selector for each strategy, seed and subset (`part`) of a dataset.

    The strategies are `random`, `first`, `similar` and `errors`. Only `first` depends on the
    pool's order.
    """

    def __init__(
        self,
        dataset_name: str,
        pool: Items,
        max_shots: int,
        balance_labels: bool,
        test_content_hashes: pl.Series,
    ) -> None:
        """`errors` never uses a pool item whose hash is among `test_content_hashes`."""
        self._dataset_name = dataset_name
        self._pool = pool
        self._max_shots = max_shots
        self._balance_labels = balance_labels
        self._test_content_hashes = test_content_hashes
        self._selectors: dict[object, ExampleSelector] = {}

    def make_example_lookup(
        self, items: Items, strategy: str | None, shots: int, seed: int
    ) -> ExampleLookup | None:
        """Return the lookup for `items`. Raises ExperimentError if the pool is too small.

        Returns None for `errors`, whose examples come from `build_error_selector`.
        """
        if not shots:
            return lambda index: ()
        if strategy == ERRORS_STRATEGY:
            return None
        content_hashes = items.column_lists["_content_hash"]
        inputs = items.column_lists["input"]
        subsets = list_subsets(items, self._pool)
        selectors = {
            subset: self._get_selector(items, subset, strategy, seed)
            for subset in dict.fromkeys(subsets)
        }

        def get_examples(index: int) -> tuple[int, ...]:
            selector = selectors[subsets[index]]
            return selector.select_examples(shots, content_hashes[index], inputs[index])

        return get_examples

    def sample_probe_items(self, subset: str | None, max_count: int, seed: int) -> Items:
        """Return the pool items on which `errors` looks for mistakes, balanced between labels.

        Raises ExperimentError if the pool is too small.
        """
        pool = self._rank_pool(subset, ERRORS_STRATEGY, seed)
        self._validate_pool_size(pool.height, subset)
        if self._balance_labels:
            pool = pool.sort(pl.int_range(pl.len()).over("gold"), maintain_order=True)
        return replace(self._pool, frame=pool.head(max_count).select(self._pool.frame.columns))

    def build_error_selector(
        self, subset: str | None, mistakes: Collection[int], seed: int
    ) -> ExampleSelector:
        """Return a selector like that of `random`, which prefers the content hashes `mistakes`."""
        pool = self._rank_pool(subset, ERRORS_STRATEGY, seed ^ _ERRORS_SALT)
        is_mistake = pl.col("_content_hash").is_in(
            pl.Series(list(mistakes), dtype=pl.UInt64).implode()
        )
        return self._build_round_robin_selector(
            pool.sort(is_mistake, descending=True, maintain_order=True), self._balance_labels
        )

    def _get_selector(
        self, items: Items, subset: str | None, strategy: str | None, seed: int
    ) -> ExampleSelector:
        seed_key = seed if strategy == "random" else None
        items_key = id(items) if strategy == "similar" else None
        key = subset, strategy, seed_key, items_key
        if key not in self._selectors:
            pool = self._rank_pool(subset, strategy, seed)
            if subset is not None:
                items = items.filter(pl.col("part") == subset)
            item_hashes = items.frame["_content_hash"].implode()
            overlaps_items = pool["_content_hash"].is_in(item_hashes).any()
            self._validate_pool_size(pool.height - 1 if overlaps_items else pool.height, subset)
            self._selectors[key] = self._build_selector(pool, items, strategy)
        return self._selectors[key]

    def _rank_pool(self, subset: str | None, strategy: str | None, seed: int) -> pl.DataFrame:
        """Return the distinct candidates in order of preference, with their pool `index`."""
        pool = self._pool.frame.with_columns(
            rank=self._pool.compute_random_ranks(seed),
            # An independent order, because a model could learn that the labels alternate.
            prompt_order=self._pool.compute_random_ranks(seed + _PROMPT_ORDER_SALT),
        ).with_row_index()
        if subset is not None:
            pool = pool.filter(part=subset)
        if strategy == ERRORS_STRATEGY:
            pool = pool.filter(~pl.col("_content_hash").is_in(self._test_content_hashes.implode()))
        pool = pool.sort("row" if strategy == "first" else ["rank", "gold", "input"])
        return pool.filter(pl.col("_content_hash").is_first_distinct())

    def _build_selector(
        self, pool: pl.DataFrame, items: Items, strategy: str | None
    ) -> ExampleSelector:
        if strategy == "similar":
            return NearestNeighborSelector(pool.sort("_content_hash"), items.frame, self._max_shots)
        if strategy == "first":
            pool = pool.with_columns(prompt_order="row")
            return self._build_round_robin_selector(pool, balance_labels=False)
        return self._build_round_robin_selector(pool, self._balance_labels)

    def _build_round_robin_selector(
        self, pool: pl.DataFrame, balance_labels: bool
    ) -> ExampleSelector:
        # Labels are ordered by their first items, which decides those that get an extra example.
        frames = pool.partition_by("gold", maintain_order=True) if balance_labels else [pool]
        groups = []
        for frame in frames:
            # One extra candidate replaces a duplicate of the item.
            rows = (
                frame.head(self._max_shots + 1)
                .select("prompt_order", "index", "_content_hash")
                .rows()
            )
            groups.append([Candidate(*row) for row in rows])
        return RoundRobinSelector(groups)

    def _validate_pool_size(self, usable_count: int, subset: str | None) -> None:
        if self._max_shots > usable_count:
            pool_name = repr(self._dataset_name)
            if subset is not None:
                pool_name = f"part {subset!r} of {pool_name}"
            raise ExperimentError(
                ("shots",),
                f"{self._max_shots} examples are requested, but the pool of {pool_name} "
                f"({self._pool.table.name}) has only {usable_count} distinct examples per item",
            )


def list_subsets(items: Items, pool: Items) -> list[str | None]:
    """Return, by item index, the `part` of `pool` to draw from; None for the whole pool."""
    has_subsets = "part" in pool.frame.columns and "part" in items.frame.columns
    return items.column_lists["part"] if has_subsets else [None] * len(items)
