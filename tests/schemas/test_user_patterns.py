"""Tests of user-supplied regular expressions: the timeout, and equivalence with `re`."""

import random
import re
import time
import warnings

import pytest

from evalfleet_schemas import user_patterns
from evalfleet_schemas.errors import InputError
from evalfleet_schemas.user_patterns import find_first_match, find_last_match


def describe_match(match):
    return match and (match.span(), match.groups())


@pytest.mark.parametrize("find_match", [find_first_match, find_last_match])
def test_catastrophic_backtracking_times_out(find_match, monkeypatch):
    monkeypatch.setattr(user_patterns, "TIMEOUT_SECONDS", 0.1)
    initial_cpu_seconds = time.process_time()
    with pytest.raises(InputError, match=r"`\(a\|aa\)\+\$` exceeded the time limit of 0.1 s"):
        find_match("(a|aa)+$", "a" * 80 + "!")
    assert time.process_time() - initial_cpu_seconds < 2


def test_nested_repetition_matches_ordinary_replies():
    pattern = r"(?:\w+\s?)+: (yes|no)"
    reply = "First guess: no. Final answer: yes"
    assert find_first_match(pattern, reply)[1] == "no"
    assert find_last_match(pattern, reply)[1] == "yes"
    assert find_last_match(pattern, "I have thought about this for a long time, sorry") is None


def test_random_patterns_match_as_in_re():
    rng = random.Random(0)
    tokens = [
        *"ade1:,{}[]()|*+?^$. ",
        *["{e}", "{d<=1}", "{1,2}", "{,2}", "{,}", "{}", "[[:alpha:]]", "[^]a]", "(?:", "(?=a)"],
        *[r"\{", r"\[", r"\w", r"\b", r"\z", r"\Z", r"\N{DIGIT ONE}", "(?#[)", r"\\"],
    ]
    compared_count = 0
    for _ in range(2500):
        pattern = "".join(rng.choices(tokens, k=rng.randint(1, 5)))
        try:
            with warnings.catch_warnings(action="ignore"):
                reference = re.compile(pattern)
        except re.error:
            continue
        text = "".join(rng.choices([*"ade1:,{}[] \\\n", "{e}", "a]"], k=12))
        expected = [describe_match(match) for match in reference.finditer(text)] or [None]
        assert describe_match(find_first_match(pattern, text)) == expected[0], (pattern, text)
        assert describe_match(find_last_match(pattern, text)) == expected[-1], (pattern, text)
        compared_count += 1
    assert compared_count > 1000
