"""Selection of few-shot examples from a pool."""

import zlib
from collections import Counter

import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from evalfleet_scheduler.datasets.items import Items
from evalfleet_scheduler.prompts.few_shot import FewShotSampler

POOLS = st.lists(
    st.tuples(st.text("abcd", min_size=1, max_size=3), st.sampled_from("xyz")), min_size=1
)


def make_items(rows):
    frame = pl.DataFrame(rows, ["input", "gold"], orient="row").with_row_index("row")
    content_hashes = pl.Series([zlib.crc32(text.encode()) for text, _ in rows], dtype=pl.UInt64)
    return Items(None, frame.with_columns(_content_hash=content_hashes))


def draw_examples(rows, seed, shots, item="other", strategy="random"):
    items = make_items([(item, "x")])
    sampler = FewShotSampler("d", make_items(rows), shots, True, items.frame["_content_hash"])
    get_examples = sampler.make_example_lookup(items, strategy, shots, seed)
    return [rows[index] for index in get_examples(0)]


@given(
    POOLS,
    st.integers(0, 9),
    st.integers(0, 8),
    st.sampled_from(["random", "similar"]),
    st.randoms(use_true_random=False),
)
def test_examples_ignore_pool_order_and_exclude_the_item(rows, seed, shots, strategy, rng):
    item = rows[0][0]
    shots = min(shots, len({text for text, _ in rows}) - 1)
    examples = draw_examples(rows, seed, shots, item, strategy)
    assert examples == draw_examples(rng.sample(rows, len(rows)), seed, shots, item, strategy)
    inputs = [text for text, _ in examples]
    assert item not in inputs and len(set(inputs)) == len(inputs) == shots


def test_first_and_similar_strategies_select_expected_examples():
    rows = [
        (text, "x") for text in ("rain in Oslo", "股市大跌", "cats chase mice", "big cats", "股市")
    ]
    assert draw_examples(rows, 1, 2, "rain in Oslo", "first") == rows[1:3]
    assert draw_examples(rows, 1, 2, "do cats chase birds", "similar") == [rows[3], rows[2]]
    assert draw_examples(rows, 1, 1, "今日股市大跌", "similar") == [rows[1]]


def test_examples_are_as_balanced_as_the_pool_allows_and_differ_by_seed():
    rows = [(str(n), "rare" if n < 3 else "common") for n in range(100)]
    assert Counter(gold for _, gold in draw_examples(rows, 1, 4)) == {"rare": 2, "common": 2}
    assert Counter(gold for _, gold in draw_examples(rows, 1, 10)) == {"rare": 3, "common": 7}
    assert draw_examples(rows, 1, 4) != draw_examples(rows, 2, 4)
