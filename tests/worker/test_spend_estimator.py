"""Reservations learned from a provider that bills beyond `max_tokens`."""

from pathlib import Path

from evalfleet_backends.http.credentials import ProviderSettings
from evalfleet_backends.registry import resolve_target
from evalfleet_schemas.price import Price
from evalfleet_schemas.requests import ModelBinding, Response
from evalfleet_worker.spend_estimator import SpendEstimator


def test_overrun_after_a_long_prompt_is_reserved_for_a_short_one():
    binding = ModelBinding(
        target=resolve_target("openai/gpt-4o", ProviderSettings({}), Path()),
        params={"max_tokens": 10},
        price=Price(input=1, output=4),
    )
    estimator = SpendEstimator(binding)
    estimator.record_response(4000, Response(input_tokens=1000, output_tokens=2000))
    reservation = estimator.compute_reservation(max_input_tokens=100).amount
    assert reservation.tokens == 100 + 2000
    assert reservation.dollars >= (100 * 1 + 2000 * 4) / 1e6 - 1e-12
