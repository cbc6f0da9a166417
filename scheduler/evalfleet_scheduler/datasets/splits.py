"""Seeded partitions of a dataset's items: the train/test split, the holdout and folds.

Each function takes `Items.frame`, and keeps duplicates of an item, and clusters, together.
"""

import numpy as np
import polars as pl

from evalfleet_scheduler.datasets.content_hashes import HashArray, hash_texts, mix_hashes

# Added to the seed, so that one seed gives independent partitions.
_SPLIT_SALT = 2**63
_HOLDOUT_SALT = 2**63 + 2**62
_FOLD_SALT = 2**62


def compute_test_mask(
    frame: pl.DataFrame, test_fraction: float, seed: int, stratify_by_label: bool
) -> pl.Series:
    """Return whether each item is a test item. Each label and part gives `test_fraction`."""
    unit_ranks = pl.Series(mix_hashes(_hash_sampling_units(frame), seed + _SPLIT_SALT))
    frame = frame.with_columns(unit=unit_ranks, constant=0)
    strata = ["constant"]  # `over` needs at least one column
    if stratify_by_label:
        strata.append("gold")
    if "part" in frame.columns:
        strata.append("part")
    units = frame.group_by("unit").agg(pl.col(strata).min(), size=pl.len()).sort("unit")
    midpoint = pl.col("size").cum_sum() - pl.col("size") / 2
    is_test_unit = (midpoint < test_fraction * pl.col("size").sum()).over(strata)
    return frame["unit"].is_in(units.filter(is_test_unit)["unit"].implode())


def compute_holdout_mask(frame: pl.DataFrame, holdout_fraction: float, seed: int) -> pl.Series:
    """Return whether each item is held out, which does not depend on the other items."""
    uniform_values = mix_hashes(_hash_sampling_units(frame), seed + _HOLDOUT_SALT) / 2**64
    return pl.Series(uniform_values < holdout_fraction)


def compute_fold_indexes(frame: pl.DataFrame, fold_count: int) -> pl.Series:
    return pl.Series(mix_hashes(_hash_sampling_units(frame), _FOLD_SALT) % np.uint64(fold_count))


def _hash_sampling_units(frame: pl.DataFrame) -> HashArray:
    """Return the hash of each item's cluster, or its content hash if there are no clusters."""
    return (
        hash_texts(frame["cluster"])
        if "cluster" in frame.columns
        else frame["_content_hash"].to_numpy()
    )
