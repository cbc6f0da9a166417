"""The invariants of spend and scores under random faults. benchmarks/fault_mixes.py runs more."""

import pytest

from tests.support.simulations.fault_mixes import FaultMix, check_mix


@pytest.mark.parametrize("mix", [FaultMix.draw(seed) for seed in range(4)], ids=repr)
def test_invariants_hold(mix, tmp_path):
    check_mix(mix, tmp_path)
