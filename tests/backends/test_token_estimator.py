import random

import pytest

from evalfleet_backends.token_estimator import TokenEstimator, measure_prompt
from evalfleet_schemas.requests import Response
from tests.support.mock_api.server import count_tokens


def test_estimates_converge_for_english_and_chinese():
    estimator, rng = TokenEstimator(), random.Random(1)
    for _ in range(40):
        text = rng.choice(["word ", "新闻"]) * rng.randint(5, 400)
        estimator.record_usage(
            measure_prompt([("user", text)]), Response(input_tokens=count_tokens(text) + 7)
        )
    for text in ("other " * 300, "点击诱饵" * 200, "mixed 文本 " * 50):
        estimate = estimator.estimate_input_tokens(measure_prompt([("user", text)]))
        assert estimate == pytest.approx(count_tokens(text) + 7, rel=0.02)


@pytest.mark.parametrize(
    ("rule", "tokens"), [("sum", 600), ("larger", 500), ("used", 110), ("input", 100)]
)
def test_token_count_rule_is_applied_and_inferred(rule, tokens):
    estimator, response = TokenEstimator(), Response(input_tokens=100, output_tokens=10)
    assert estimator.measure_quota_usage(response, 500, rule)["tpm"] == tokens
    assert estimator.infer_token_count_rule(tokens, response, 500, "sum") == rule


def test_assumed_rule_is_kept_if_no_rule_matches():
    response = Response(input_tokens=100, output_tokens=10)
    assert TokenEstimator().infer_token_count_rule(40, response, 500, "sum") == "sum"


def test_cached_input_is_exempt_only_if_configured():
    response = Response(input_tokens=100, cached_tokens=80)
    assert (
        TokenEstimator(exempts_cached_tokens=True).measure_quota_usage(response, 5, "used")[
            "input_tpm"
        ]
        == 20
    )
    assert TokenEstimator().measure_quota_usage(response, 5, "used")["input_tpm"] == 100
