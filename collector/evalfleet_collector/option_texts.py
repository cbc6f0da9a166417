"""Replaces the letters of choice items, which shuffling changes, with their options' texts."""

from string import ascii_uppercase

import polars as pl


def list_option_texts(column: str) -> pl.Expr:
    """Return a list with the text of each letter of `column`, such as `AC`, from `options`."""
    texts = [
        pl.when(pl.col(column).str.contains(letter, literal=True)).then(
            pl.col("options").list.get(index, null_on_oob=True)
        )
        for index, letter in enumerate(ascii_uppercase)
    ]
    return pl.concat_list(texts).list.drop_nulls()
