"""Formats plans, results and comparisons for the terminal."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import polars as pl

from evalfleet.cli.terminal import format_table
from evalfleet.durations import format_duration
from evalfleet.execution.planner import ASSUMED_DISAGREEMENT, Plan
from evalfleet_collector.comparison import CellComparison
from evalfleet_collector.report.field_table import format_field_table
from evalfleet_collector.report.number_formats import choose_decimal_count, format_score
from evalfleet_collector.report.summary import summarize_result
from evalfleet_collector.report.text_formats import (
    build_leaderboard_table,
    format_p_value,
    format_spending_summary,
)
from evalfleet_collector.results.result import Result
from evalfleet_scheduler.requests.prompt_samples import PromptSample
from evalfleet_schemas.spend import format_dollars

_MAX_SAMPLE_CHARACTERS = 2000  # per message
_MAX_LISTED_FAILURES = 5
_MAX_LISTED_FIELDS = 12
_MAX_FIELD_TABLE_CELLS = 3
_MAX_LISTED_ITEMS = 5  # for each side of a comparison
_MAX_LISTED_LABELS = 5
_PLAN_COUNT_HEADERS = {
    "calls": "calls",
    "cached": "cached",
    "to_send": "to send",
    "input_tokens": "tokens in",
    "output_tokens": "tokens out",
}
_VERDICT_VERBS = {"pass": "is not", "fail": "is", "inconclusive": "may or may not be"}


def format_json(value: object) -> str:
    """Serialize `value`, with frames as lists of rows and other objects as their attributes."""

    def to_serializable(child: Any) -> object:
        return child.to_dicts() if isinstance(child, pl.DataFrame) else vars(child)

    return json.dumps(value, indent=2, default=to_serializable)


def format_count(count: int, noun: str) -> str:
    """Return "1 item" or "1,200 items", for a noun with a regular plural."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_plan(plan: Plan) -> Iterator[str]:
    for sample in plan.samples:
        yield from _format_prompt_sample(sample)
    header = ["model", *_PLAN_COUNT_HEADERS.values(), "cost", "at most", "time, at least"]
    yield format_table(header, map(_format_model_row, plan.models.to_dicts()))
    yield ""
    yield from map(_format_detectable_difference, plan.datasets.to_dicts())
    yield from (f"Note: {note}" for note in plan.notes)
    for model in plan.models.filter(pl.col("cost").is_null())["model"]:
        yield f"Note: the price of {model} is unknown; set its `price: {{input: …, output: …}}`"
    if plan.models.filter(pl.col("pilot") == 0)["output_tokens"].sum():
        yield (
            "Note: token counts are rough estimates; after `run --limit 50` they are based on "
            "stored replies"
        )
    cost = "cost unknown" if plan.cost is None else f"about {format_dollars(plan.cost)}"
    if plan.most_cost:
        cost += f", at most {format_dollars(plan.most_cost)}"
    if plan.spent:
        cost += f"; spent {format_dollars(plan.spent)} so far"
    yield f"{plan.name}: {format_count(plan.to_send, 'call')} to send, {cost}. Nothing was sent."


def _format_prompt_sample(sample: PromptSample) -> Iterator[str]:
    yield f"--- {sample.dataset}, prompt {sample.prompt}, {format_count(sample.shots, 'shot')} ---"
    for role, content in sample.messages:
        omitted_count = len(content) - _MAX_SAMPLE_CHARACTERS
        if omitted_count > 0:
            half = _MAX_SAMPLE_CHARACTERS // 2
            marker = f"[… {omitted_count:,} more characters …]"
            content = f"{content[:half]}\n{marker}\n{content[-half:]}"
        yield content if len(sample.messages) == 1 else f"[{role}] {content}"
    yield ""


def _format_model_row(row: dict[str, Any]) -> list[str]:
    lacks_max_tokens = row["cost"] is not None and row["most_cost"] is None
    return [
        row["model"],
        *(f"{row[column]:,}" for column in _PLAN_COUNT_HEADERS),
        format_dollars(row["cost"]),
        "no max_tokens" if lacks_max_tokens else format_dollars(row["most_cost"]),
        "unknown" if row["least_seconds"] is None else format_duration(row["least_seconds"]),
    ]


def _format_detectable_difference(row: dict[str, Any]) -> str:
    size = f"{format_count(row['items'], 'item')}, {format_count(row['cells'], 'cell')}"
    if not row["has_proportion_metric"]:
        return f"{row['dataset']}: {size}."
    if not row["detectable"]:
        return f"{row['dataset']}: {size}. Too few items to detect any difference in accuracy."
    return (
        f"{row['dataset']}: {size}. The minimum detectable difference in accuracy is about "
        f"{row['detectable']:.3f}, assuming that cells disagree on {ASSUMED_DISAGREEMENT:.0%} "
        "of items."
    )


def format_result(result: Result) -> Iterator[str]:
    summary = summarize_result(result)
    # The leaderboard over all datasets comes last.
    for leaderboard in sorted(summary.boards, key=lambda leaderboard: leaderboard.dataset is None):
        header, *rows = build_leaderboard_table(leaderboard)
        yield f"\n{leaderboard.title}\n{format_table(header, rows)}"
        field_table = format_field_table(result, leaderboard, _MAX_FIELD_TABLE_CELLS)
        if 1 < len(field_table[1:]) <= _MAX_LISTED_FIELDS:
            yield f"\n{format_table(field_table[0], field_table[1:])}"
    yield f"\n{summary.conclusion}\n"
    yield from (f"Note: {note}" for note in summary.notes)
    yield from _format_reply_hints(result.answers)
    manifest = result.manifest
    for error_message, count in islice(manifest["failures"].items(), _MAX_LISTED_FAILURES):
        yield f"{count:,} failed: {error_message}"
    for model, reason in manifest["stopped"].items():
        yield f"Stopped {model}: {reason}"
    if manifest["calls"]["total"]:
        yield format_spending_summary(manifest)
    yield f"Report and results: {result.folder / 'report.html'}"
    yield from _format_resume_hints(result)


def _format_reply_hints(answers: pl.DataFrame) -> Iterator[str]:
    """Explain how to avoid unparsed and truncated replies, if there are any."""
    unparsed_replies = answers["reply"].filter(answers["status"] == "unparsed")
    if unparsed_replies.len():
        example = unparsed_replies.mode().min()
        yield f"Unparsed replies count as wrong. The most common is {example!r:.100}"
        if "extracted" in answers.columns:
            yield "`task.extractor` could not parse them either. Prompt for a fixed answer format."
        else:
            yield (
                "Prompt for a fixed answer format, or set `task.extractor` to a model that "
                "extracts the answers."
            )
    if (answers["status"] == "truncated").any():
        yield "Truncated replies count as wrong. Raise `max_tokens` in the model's `params`."


def _format_resume_hints(result: Result) -> Iterator[str]:
    """Explain how to finish the run, if it is incomplete."""
    manifest = result.manifest
    calls = manifest["calls"]
    if manifest["in_batches"]:
        yield (
            f"{manifest['in_batches']:,} calls are in the provider's batches, which are still "
            "running. The next run collects their answers."
        )
    if manifest["spend_limit_reached"]:
        yield (
            "Incomplete: the spend cap was reached. Run again with a higher cap to resume; "
            "only the missing calls are sent."
        )
    elif calls["failed"] or calls["pending"]:
        yield (
            f"Incomplete: {format_count(calls['failed'], 'call')} failed and "
            f"{calls['pending']:,} pending. Run the same command again to resume; only those "
            "calls are sent."
        )
    elif not result.concluded:
        yield (
            "Incomplete: no calls are pending, so running again will not help. "
            "Fix the errors listed above first."
        )


def format_comparisons(
    comparisons: Sequence[CellComparison], margin: float | None
) -> Iterator[str]:
    pair_count = len(comparisons)
    interval_name = "95% interval"
    if pair_count > 1:
        interval_name += f" (simultaneous for all {pair_count} pairs)"
    for pair in comparisons:
        yield from _format_pair_scores(pair, interval_name)
        yield from _format_label_changes(pair, _MAX_LISTED_LABELS if pair_count == 1 else 0)
        yield from _format_differing_items(pair, _MAX_LISTED_ITEMS if pair_count == 1 else 0)
        yield from (f"  Note: {note}" for note in pair.notes)
        if pair.verdict:
            verb = _VERDICT_VERBS[pair.verdict]
            relation = "below" if pair.higher_is_better else "above"
            line = f"  {pair.verdict.upper()}: B {verb} more than {margin:g} {relation} A."
            if pair.items_needed:
                line += f" About {pair.items_needed:,} items are needed for a verdict."
            yield line
        yield ""


def _format_pair_scores(pair: CellComparison, interval_name: str) -> Iterator[str]:
    decimal_count = choose_decimal_count(pair.is_bounded, (pair.a_value, pair.b_value))
    direction = "" if pair.higher_is_better else " (lower is better)"
    yield f"{pair.dataset}: {pair.metric} on {format_count(pair.items, 'item')}{direction}"
    yield f"  A  {format_score(pair.a_value, decimal_count)}  {pair.a}"
    yield f"  B  {format_score(pair.b_value, decimal_count)}  {pair.b}"
    if pair.difference is not None:
        difference, low, high = (
            f"{value:+.{decimal_count}f}" for value in (pair.difference, pair.low, pair.high)
        )
        yield f"  B - A = {difference}, {interval_name} {low} to {high}, {format_p_value(pair.p)}"


def _format_label_changes(pair: CellComparison, max_listed_count: int) -> Iterator[str]:
    lines = [
        f"    {label}: A {a_value:.3f}  B {b_value:.3f}  on {format_count(row_count, 'item')}"
        for label, row_count, a_value, b_value in pair.labels.head(max_listed_count).iter_rows()
        if a_value != b_value
    ]
    if lines:
        yield "  Largest changes in a label's F1:"
        yield from lines


def _format_differing_items(pair: CellComparison, max_listed_count: int) -> Iterator[str]:
    for side in ("B", "A"):
        won_items = pair.flips.filter(winner=side)
        listed_items = won_items.head(max_listed_count)
        heading = f"  {side} does better on {format_count(won_items.height, 'item')}"
        yield f"{heading}:" if listed_items.height else heading
        for row, input_text, gold, _, answer_a, answer_b in listed_items.iter_rows():
            yield (
                f"    row {row}: {input_text!r:.70}  gold {gold!r:.30}  "
                f"A {answer_a!r:.40}  B {answer_b!r:.40}"
            )
