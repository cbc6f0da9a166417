"""What a run records about a plugin metric, so that it can be reported without the plugin."""

import math

from evalfleet_schemas.config.base import ConfigModel


class MetricDeclaration(ConfigModel):
    low: float | None = None  # None if there is no bound, because JSON has no infinity
    high: float | None = None
    higher_is_better: bool = True
    is_item_mean: bool = True  # False for a function of the whole dataset

    @property
    def bounds(self) -> tuple[float, float]:
        low = -math.inf if self.low is None else self.low
        return low, math.inf if self.high is None else self.high

    @property
    def worst_score(self) -> float:
        low, high = self.bounds
        return low if self.higher_is_better else high
