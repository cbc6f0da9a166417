"""Numeric equality within a tolerance."""

from fractions import Fraction

from evalfleet_tasks.protocols import Item, Metric

_FLOAT_TOLERANCE = Fraction(1, 10**12)  # a fraction such as 1/3 is predicted as a printed float


class NumericAccuracy(Metric):
    defines_correct = True

    def score_item(self, item: Item) -> float:
        return float(is_close(item.prediction, item.gold, self.task.tolerance))


def is_close(prediction: str, gold: str, tolerance: float) -> bool:
    """Return whether the error relative to `gold` is at most `tolerance`."""
    predicted, expected = Fraction(prediction), Fraction(gold)
    max_error = Fraction(str(tolerance))
    if not (predicted.is_integer() and expected.is_integer()):
        max_error = max(max_error, _FLOAT_TOLERANCE)
    return abs(predicted - expected) <= max_error * abs(expected)
