"""Shuffling of options, some of which refer to the others by position."""

import json

import pytest

from evalfleet_scheduler.datasets.option_order import refers_to_positions, shuffle_item_options


@pytest.mark.parametrize(
    "option",
    [
        "Both A and B",
        "both (a) and (c)",
        "A, B & C",
        "a and c only",
        "Neither A nor B is a mammal",
        "Only option B",
        "None of the above.",
        "All the above",
        "All of the options listed above are correct",
        "Both 1 and 2",
        "以上都不对",
        "A和B",
        "Ninguna de las anteriores",
    ],
)
def test_reference_to_a_position_is_detected(option):
    assert refers_to_positions(["x", "y", "z", option])


@pytest.mark.parametrize(
    "option",
    ["Vitamins A and C", "A", "I and II", "18 and above", "None of these", "a + b", "3 and 4", ""],
)
def test_other_options_are_no_reference(option):
    assert not refers_to_positions(["x", "y", "z", option])


def test_shuffled_gold_letters_name_the_same_options():
    for seed in range(5):
        options, gold = shuffle_item_options(list("wxyz"), "AC", seed)
        assert list(gold) == sorted(gold)
        assert {options["ABCD".index(letter)] for letter in gold} == {"w", "y"}


def test_item_with_a_reference_keeps_its_order(load_test_dataset):
    option_lists = [["2", "4", "7", "Both A and B"], ["2", "4", "7", "9"]]
    content = json.dumps([{"text": "q", "o": options, "label": "D"} for options in option_lists])
    splits = load_test_dataset("a.json", content, {"type": "choice", "shuffle": True}, options="o")
    frames = [splits.test.shuffle_options(seed).frame.sort("row") for seed in range(5)]
    assert {tuple(frame["options"][0]) for frame in frames} == {tuple(option_lists[0])}
    assert len({tuple(frame["options"][1]) for frame in frames}) > 1
    assert "1 test items keep their order" in splits.notes[0]
