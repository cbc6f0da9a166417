"""The non-inferiority test behind the regression gate, `compare --margin`."""

import math
from typing import Literal, NamedTuple

from evalfleet_collector.statistics.paired_test import PairedDifference

type Verdict = Literal["pass", "fail", "inconclusive"]

MAX_UNCOMPARED_FRACTION = 0.05  # of the smaller side's items
# How far past the margin the uncompared items may be able to move the interval, in margins.
MAX_MARGIN_OVERSHOOT = 0.5


class GateOutcome(NamedTuple):
    verdict: Verdict | None
    required_item_count: int | None = None  # the sample size that would resolve "inconclusive"
    note: str | None = None  # why the compared items are not representative, if they are not


def evaluate_non_inferiority(
    difference: PairedDifference, margin: float, alpha: float, item_count: int, unusable_count: int
) -> GateOutcome:
    """Pass if the interval of the improvement lies above −`margin`, and fail if it lies below.

    The verdict is inconclusive if the compared items do not represent the smaller side's
    `item_count` items. `unusable_count` of them are unparsed or truncated on both sides.
    """
    low, high = difference.compute_improvement_interval(alpha)
    uncompared_fraction = (item_count - difference.item_count) / item_count
    coverage = (
        f"only {difference.item_count:,} of the smaller side's {item_count:,} items are compared"
    )
    if uncompared_fraction > MAX_UNCOMPARED_FRACTION:
        note = f"{coverage}; a gate needs {1 - MAX_UNCOMPARED_FRACTION:.0%}"
        return GateOutcome("inconclusive", note=note)
    is_pass, is_fail = low > -margin, high < -margin
    if not (is_pass or is_fail):
        return GateOutcome("inconclusive", difference.estimate_required_items(-margin, alpha))

    # Bounds on the interval if every uncompared item had the largest difference, either way.
    uncompared_effect = uncompared_fraction * _get_max_item_difference(difference)
    worst_case_low = (1 - uncompared_fraction) * low - uncompared_effect
    best_case_high = (1 - uncompared_fraction) * high + uncompared_effect
    tolerance = MAX_MARGIN_OVERSHOOT * margin
    could_fail = worst_case_low < -margin - tolerance
    could_pass = best_case_high > -margin + tolerance
    if (is_pass and could_fail) or (is_fail and could_pass):
        note = f"{coverage}; at a margin of {margin:g} the others could reverse the verdict"
        return GateOutcome("inconclusive", note=note)
    if is_pass and unusable_count / item_count > MAX_UNCOMPARED_FRACTION:
        note = (
            f"{unusable_count:,} of {item_count:,} items are unparsed or truncated on both sides, "
            f"where a regression cannot be detected; a pass allows {MAX_UNCOMPARED_FRACTION:.0%}"
        )
        return GateOutcome("inconclusive", note=note)
    return GateOutcome("pass" if is_pass else "fail")


def _get_max_item_difference(difference: PairedDifference) -> float:
    """Return the metric's range, or for an unbounded one the largest difference observed."""
    if math.isfinite(difference.max_magnitude):
        return difference.max_magnitude
    units = difference.paired_differences
    largest_observed = float(abs(units).max()) * len(units)
    return max(largest_observed, difference.first_score, difference.second_score)
