"""Agreement with the published readings of real replies, through the whole scoring path."""

import pytest

from benchmarks.replies import count_outcomes, load_rows


@pytest.mark.parametrize(
    ("name", "min_same", "max_different"), [("medagents", 0.97, 0.01), ("mathvista", 0.94, 0.025)]
)
def test_agreement(shared_data_directory, name, min_same, max_different):
    counts = count_outcomes(load_rows(shared_data_directory / "replies" / f"{name}.jsonl.gz"))[
        "all"
    ]
    assert counts["same"] / counts.total() >= min_same
    assert counts["different"] / counts.total() <= max_different
