"""Passes the scheduler's item records to the collector, which joins them to their responses."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import batched, groupby

import polars as pl

from evalfleet_collector.join import ResponseJoiner
from evalfleet_scheduler.grid.grid import Trial
from evalfleet_scheduler.requests.generator import GridRequestGenerator
from evalfleet_scheduler.requests.item_records import build_item_records
from evalfleet_store.response_cache import ResponseCache
from evalfleet_tasks.scoring import Scorer

_ROWS_PER_JOIN = 50_000  # bounds the memory that a join takes


class ResponseLoader:
    """Loads a run's answers and requests as frames."""

    def __init__(
        self,
        request_generator: GridRequestGenerator,
        response_cache: ResponseCache,
        errors_by_key: Mapping[str, str],
    ) -> None:
        """`errors_by_key` is not copied: the scheduler adds to it as requests fail."""
        self.request_generator = request_generator
        self.response_cache = response_cache
        self.errors_by_key = errors_by_key
        self._joiner = ResponseJoiner(
            response_cache,
            request_generator.bindings,
            request_generator.get_binding_name,
            errors_by_key,
        )

    def load_trial_answers(
        self,
        trials: Sequence[Trial],
        scorer: Scorer,
        span: range | None = None,
        for_calibration: bool = False,
    ) -> Iterator[pl.DataFrame]:
        """Yield unscored answers, a few trials at a time. `span` limits them to item indices."""
        trials_per_join = max(1, _ROWS_PER_JOIN // len(span or trials[0].test_plan.items))
        for trial_batch in batched(trials, trials_per_join, strict=False):
            for _, group in groupby(trial_batch, lambda trial: type(trial.test_plan)):
                records = build_item_records(self.request_generator, group, for_calibration, span)
                yield self._joiner.join_item_records(records, scorer)

    def load_requests(self, keys: Sequence[str]) -> pl.DataFrame:
        """Return a row for each key, with its binding name as `source`, status, usage and cost."""
        return self._joiner.load_requests(keys)
