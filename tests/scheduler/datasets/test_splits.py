"""The train/test split."""

from tests.scheduler.datasets.helpers import get_columns


def test_split_is_stratified_seeded_and_keeps_duplicates_together(load_test_dataset):
    content = "text,label\n" + "".join(
        f"t{n % 500},{'1' if n % 10 else 'NA'}\n" for n in range(1000)
    )
    splits = load_test_dataset("a.csv", content, split=0.3)
    assert dict(splits.test.frame["gold"].value_counts().rows()) == {"1": 270, "NA": 30}
    assert len(splits.pool) == 700 and not set(splits.pool.frame["input"]) & set(
        get_columns(splits, "input")
    )
    assert get_columns(load_test_dataset("a.csv", split=0.3), "row") == get_columns(splits, "row")
    assert get_columns(load_test_dataset("a.csv", split=0.3, seed=2), "row") != get_columns(
        splits, "row"
    )
