"""Reports a run's progress: a live display on a terminal, and periodic log lines elsewhere."""

import time
from collections import deque
from collections.abc import Mapping
from dataclasses import asdict, dataclass

lazy from rich.console import Console
lazy from rich.live import Live
lazy from rich.text import Text

from evalfleet.cli.log_config import get_logger
from evalfleet.cli.streams import get_error_stream
from evalfleet.cli.terminal import escape_control_characters
from evalfleet.durations import format_duration
from evalfleet_collector.report.text_formats import format_total_spend
from evalfleet_scheduler.dispatch.scheduler import Scheduler
from evalfleet_scheduler.dispatch.spend_ledger import SpendLedger
from evalfleet_schemas.spend import format_dollars

_FIRST_LOG_DELAY_SECONDS = 2.0
_LOG_INTERVAL_SECONDS = 5.0
_RATE_WINDOW_SAMPLES = 150  # about 30 seconds
_BAR_WIDTH = 24


@dataclass(frozen=True, kw_only=True)
class _ProgressSnapshot:
    """The field names are the keys of the `progress` log line."""

    done: int
    total: int
    cached: int
    failed: int
    rate: float  # requests per second
    left: str | None  # the estimated remaining duration
    spent: str | None
    saved: str | None  # the cost of the requests that the cache answered
    in_batches: int
    retries: dict[str, int]  # by error


class ProgressReporter:
    """A `ProgressCallback` that writes to standard error. Call `close` when the run ends."""

    def __init__(self, is_interactive: bool) -> None:
        self._is_interactive = is_interactive
        self._live_display: Live | None = None
        self._rate_samples: deque[tuple[float, int]] = deque(maxlen=_RATE_WINDOW_SAMPLES)
        self._next_log_time = time.monotonic() + _FIRST_LOG_DELAY_SECONDS
        self._previous_notices: dict[str, str] = {}

    def __call__(self, scheduler: Scheduler, spend_ledger: SpendLedger) -> None:
        status = scheduler.status
        rate = self._measure_rate(status.executed)
        saved_dollars = spend_ledger.estimate_cache_savings(scheduler)
        snapshot = _ProgressSnapshot(
            done=status.done,
            total=status.total,
            cached=status.cached,
            failed=status.failed,
            rate=round(rate, 1),
            left=format_duration((status.total - status.done) / rate) if rate else None,
            spent=format_total_spend(spend_ledger.summarize_spend(is_running=True)),
            saved=format_dollars(saved_dollars) if saved_dollars else None,
            in_batches=scheduler.batched_request_count,
            retries=dict(scheduler.retry_counts),
        )
        if self._is_interactive:
            self._update_live_display(snapshot, scheduler.notices | scheduler.stop_reasons)
        else:
            self._log_progress(snapshot, scheduler.notices)

    def close(self) -> None:
        if self._live_display:
            self._live_display.stop()

    def _measure_rate(self, executed_count: int) -> float:
        """Record a sample, and return the requests per second over the recent samples."""
        now = time.monotonic()
        if self._rate_samples and executed_count < self._rate_samples[-1][1]:
            self._rate_samples.clear()  # the count restarted, because the holdout run began
        self._rate_samples.append((now, executed_count))
        start_time, start_count = self._rate_samples[0]
        return (executed_count - start_count) / (now - start_time) if now > start_time else 0

    def _log_progress(self, snapshot: _ProgressSnapshot, notices: Mapping[str, str]) -> None:
        for model, notice in notices.items():
            # The text after the colon is detail, which may change while the problem stays.
            previous_notice = self._previous_notices.get(model, "")
            if notice.partition(":")[0] != previous_notice.partition(":")[0]:
                get_logger().warning("waiting", model=model, cause=notice)
        self._previous_notices = dict(notices)
        now = time.monotonic()
        if now >= self._next_log_time:
            self._next_log_time = now + _LOG_INTERVAL_SECONDS
            fields = {
                name: value for name, value in asdict(snapshot).items() if value or name == "done"
            }
            get_logger().info("progress", **fields)

    def _update_live_display(self, snapshot: _ProgressSnapshot, notices: Mapping[str, str]) -> None:
        if not self._live_display:
            console = Console(file=get_error_stream())
            self._live_display = Live(console=console, auto_refresh=False, transient=True)
            self._live_display.start()
        filled_width = _BAR_WIDTH * snapshot.done // max(1, snapshot.total)
        text = Text.assemble(
            ("━" * filled_width, "green"),
            ("━" * (_BAR_WIDTH - filled_width), "dim"),
            f" {_format_counters(snapshot)}",
        )
        warnings = [f"{model}: {notice}" for model, notice in notices.items()]
        if snapshot.retries:
            counts = (f"{count:,} × {error}" for error, count in snapshot.retries.items())
            warnings.insert(0, f"retries: {', '.join(counts)}")
        for warning in warnings:
            text.append(f"\n{escape_control_characters(warning)}", "yellow")
        self._live_display.update(text, refresh=True)


def _format_counters(snapshot: _ProgressSnapshot) -> str:
    counters = [f"{snapshot.done:,}/{snapshot.total:,}", f"{snapshot.cached:,} cached"]
    if snapshot.failed:
        counters.append(f"{snapshot.failed:,} failed")
    if snapshot.left:
        counters += [f"{snapshot.rate:,}/s", f"{snapshot.left} left"]
    else:
        counters.append("waiting for answers")
    if snapshot.in_batches:
        counters.append(f"{snapshot.in_batches:,} in batches")
    if snapshot.spent:
        counters.append(f"spent {snapshot.spent}")
    if snapshot.saved:
        counters.append(f"saved {snapshot.saved}")
    return " · ".join(counters)
