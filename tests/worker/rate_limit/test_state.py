"""The rate-limit policy, on its own and against a simulated provider."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet_schemas.config.model import Limits
from evalfleet_schemas.heartbeat import LEASE_SECONDS
from evalfleet_worker.rate_limit.state import RateLimitState, UsageReport
from tests.support.simulations.rate_limit import measure_utilization, simulate_rate_limit

TPM = 1_000_000
CONFIGURED_LIMITS = Limits(tpm=TPM)


@pytest.mark.parametrize("kind", ["bucket", "fixed", "sliding"])
def test_configured_limit_is_utilized_under_each_enforcement_algorithm(kind):
    utilization, throttled_fraction = measure_utilization(
        simulate_rate_limit(30, TPM, CONFIGURED_LIMITS, kind), TPM, 0, 30
    )
    assert utilization >= 0.97 and throttled_fraction <= 0.005


@pytest.mark.parametrize("kind", ["bucket", "fixed", "sliding"])
def test_limit_is_learned_from_throttles_alone(kind):
    utilization, throttled_fraction = measure_utilization(
        simulate_rate_limit(40, TPM, kind=kind), TPM, 5, 40
    )
    assert utilization >= 0.85 and throttled_fraction <= 0.05


@pytest.mark.parametrize("limits", [CONFIGURED_LIMITS, Limits()])
def test_rate_decreases_under_competing_usage_and_recovers(limits):
    attempts = simulate_rate_limit(
        80, TPM, limits, competing_usage=lambda now: 0.6 * TPM / 60 * (20 < now < 50)
    )
    utilization, throttled_fraction = measure_utilization(attempts, TPM, 30, 50)
    assert 0.33 < utilization < 0.45 and throttled_fraction < 0.05
    assert measure_utilization(attempts, TPM, 65, 80)[0] > 0.95


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.15])
def test_random_throttles_do_not_stall_the_run(noise):
    assert (
        measure_utilization(
            simulate_rate_limit(90, TPM, CONFIGURED_LIMITS, noise=noise), TPM, 0, 90
        )[0]
        > 0.65
    )


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=60), st.booleans())
def test_no_interval_exceeds_the_rate_by_more_than_one_request(sizes, is_strict):
    state = RateLimitState(is_window_strict=is_strict)
    usages = [{"rpm": 1, "tpm": size} for size in sizes]
    scheduled = []
    state.renew_lease("client", 0, Limits(tpm=120_000, rpm=600), 1, 0)
    while usages:
        send_times = dict(state.schedule_requests(usages, 8, 0))
        scheduled += [(send_time, usages[index]["tpm"]) for index, send_time in send_times.items()]
        usages = [usage for index, usage in enumerate(usages) if index not in send_times]
    for first, (start, _) in enumerate(scheduled):
        for last in range(first + 1, len(scheduled)):
            span_seconds = scheduled[last][0] - start
            assert last - first <= 10 * span_seconds
            assert sum(size for _, size in scheduled[first:last]) <= 2000 * (
                span_seconds + is_strict
            )


@given(st.integers(1, 50), st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 80))))
def test_shares_never_exceed_the_concurrency_limit(limit, renewals):
    state = RateLimitState()
    shares = {}
    for client_id, requested_slots in renewals:
        shares[client_id] = state.renew_lease(
            client_id, 0, Limits(concurrency=limit), requested_slots, 0
        )
        assert sum(shares.values()) <= limit


def test_expired_lease_releases_its_share_and_limits():
    state = RateLimitState()
    state.renew_lease("expired", 0, Limits(concurrency=8, rpm=10), 50, 8)
    assert state.renew_lease("client", 1, Limits(concurrency=8), 50, 0) == 0
    assert state.renew_lease("client", LEASE_SECONDS + 1, Limits(concurrency=8), 50, 0) == 8
    assert state.get_effective_limits() == {}


def test_lower_of_configured_and_header_limit_applies():
    state = RateLimitState()
    state.renew_lease("client", 0, Limits(rpm=100, tpm=5000), 1, 0)
    state.apply_usage_report(UsageReport(header_limits={"rpm": 500, "tpm": 1000}), 0)
    assert state.get_effective_limits() == {"rpm": 100, "tpm": 1000}


def test_usage_over_the_estimate_delays_the_next_request():
    state = RateLimitState()
    state.renew_lease("client", 0, Limits(tpm=6000), 1, 0)
    state.apply_usage_report(UsageReport(usage_corrections=[(0, {"tpm": 300})]), 0)
    assert state.schedule_requests([{"rpm": 1, "tpm": 1}], 1, 0) == [
        (0, pytest.approx(3, rel=0.02))
    ]


def test_idle_state_is_reset():
    state_json = RateLimitState(updated_at=100, header_limits={"rpm": 5}).model_dump_json()
    assert (
        RateLimitState.from_json(state_json, 110).header_limits
        and not RateLimitState.from_json(state_json, 1000).header_limits
    )


def test_raising_a_limit_shortens_the_pending_delay():
    state = RateLimitState()
    usage = [{"rpm": 1, "tpm": 1}]
    state.renew_lease("client", 0, Limits(rpm=1), 1, 0)
    state.schedule_requests(usage, 1, 0)
    state.renew_lease("client", 1, Limits(rpm=6000), 1, 0)
    assert state.schedule_requests(usage, 1, 1)[0][1] < 1.1
