"""Tests of the cache key: its pinned values, and which request fields it depends on."""

from itertools import product

from evalfleet_schemas.cache_key import make_key_function
from evalfleet_schemas.requests import ModelBinding, Target

TARGET = Target(provider="openai", endpoint="https://api.openai.com/v1", model="m")


def compute_key(messages=(("user", "你好"),), seed=1, fresh=None, target=TARGET, **params):
    return make_key_function(ModelBinding(target=target, params=params), seed, fresh)(messages)


def test_keys_match_pinned_values():
    """If this fails, the change would make users pay again for every stored answer."""
    assert compute_key(temperature=0, max_tokens=16) == "ebc9bc64dc6dc2b7d48824b0a4db45c8"
    assert compute_key(seed=2, fresh="march", stop=["\n"]) == "4cddf9ab007cb556530cd0bc00c9386b"


def test_key_ignores_parameter_formatting_and_provider_name():
    assert compute_key(temperature=0, a={"x": 1, "y": 2}) == compute_key(
        a={"y": 2.0, "x": 1}, temperature=0.0
    )
    assert compute_key() == compute_key(target=TARGET.model_copy(update={"provider": "renamed"}))


def test_key_depends_on_seed_unless_temperature_is_zero():
    assert compute_key(seed=1, temperature=0) == compute_key(seed=2, temperature=0)
    assert compute_key(seed=1) != compute_key(seed=2)


def test_key_depends_on_model_revision():
    assert compute_key() != compute_key(target=TARGET.model_copy(update={"revision": "abc"}))


def test_different_messages_have_different_keys():
    """The contents imitate a message's header, so keys collide if the framing is incomplete."""
    headers = ["user", "\nuser", "\nuser\n", "\nuser \n", "\nuser 0\n", "user 0\n"]
    messages = list(product(["system", "user"], ["", "a", "b", "ab", *headers]))
    prompts = [prompt for length in range(3) for prompt in product(messages, repeat=length)]
    assert len({compute_key(prompt) for prompt in prompts}) == len(prompts)
