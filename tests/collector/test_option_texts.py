"""The texts that stand for a shuffled choice item's letters."""

import polars as pl

from evalfleet_collector.option_texts import list_option_texts


def test_each_letter_gives_its_options_text():
    answers = pl.DataFrame({"gold": ["B", "AC", None], "options": [["x", "y", "z"]] * 3})
    texts = answers.select(list_option_texts("gold")).to_series()
    assert texts.to_list() == [["y"], ["x", "z"], []]
