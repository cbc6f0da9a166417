"""`evalfleet compare`: pairs the items of two runs or cells, and tests their difference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from evalfleet_collector.option_texts import list_option_texts
from evalfleet_collector.results.result import Result
from evalfleet_collector.statistics.imputation import get_unusable_mask
from evalfleet_collector.statistics.non_inferiority import (
    GateOutcome,
    Verdict,
    evaluate_non_inferiority,
)
from evalfleet_collector.statistics.numeric_caveats import describe_numeric_caveats
from evalfleet_collector.statistics.paired_test import compute_paired_difference
from evalfleet_collector.statistics.ranking import (
    format_cell_label,
    get_cell_setting,
    get_ranking_metric,
)
from evalfleet_collector.statistics.score_matrix import BoolArray, CellResult, average_over_seeds
from evalfleet_schemas.errors import InputError, format_suggestion
from evalfleet_tasks.metrics.estimate import ALPHA, FloatArray, IntArray
from evalfleet_tasks.registry import get_metric, get_task_type


@dataclass(frozen=True)
class CellComparison:
    """The comparison of cell B with cell A. The field names are the keys of `compare --json`."""

    dataset: str
    a: str  # the cell's label
    b: str
    metric: str
    items: int  # the number of items compared
    a_value: float | None
    b_value: float | None
    difference: float | None  # B's score minus A's
    low: float | None  # the confidence interval of `difference`
    high: float | None
    p: float | None
    verdict: Verdict | None  # None without a margin
    items_needed: int | None  # to resolve an inconclusive verdict
    notes: list[str]
    flips: pl.DataFrame  # the items on which one side is correct more often, or closer to gold
    higher_is_better: bool
    is_bounded: bool  # False for a metric in the units of the gold values
    labels: pl.DataFrame  # if items have several labels: each one's F1, largest changes first


class _PairedItems(NamedTuple):
    """Two cells, and the index in each of every item that they have in common."""

    a: CellResult
    b: CellResult
    a_indices: IntArray
    b_indices: IntArray

    @property
    def is_complete(self) -> bool:
        return self.a.is_complete and self.b.is_complete

    @property
    def unpaired_count(self) -> int:
        return self.a.items.height + self.b.items.height - 2 * len(self.a_indices)


def select_cells(result: Result, axis_filter: Mapping[str, str]) -> list[CellResult]:
    """Return the cells with the given axis values. Raises InputError if there are none."""
    cells = [cell for dataset_cells in result.cells.values() for cell in dataset_cells]
    for axis, value in axis_filter.items():
        if axis not in cells[0].axes:
            suggestion = format_suggestion(axis, cells[0].axes)
            raise InputError(f"{result.folder}: no axis {axis!r}; {suggestion}")
        valid_values = dict.fromkeys(str(cell.axes[axis]) for cell in cells)
        if value not in valid_values:
            suggestion = format_suggestion(value, valid_values)
            raise InputError(f"{result.folder}: no {axis} {value!r}; {suggestion}")
        cells = [cell for cell in cells if str(cell.axes[axis]) == value]
    return cells


def match_cells(
    a_cells: Sequence[CellResult], b_cells: Sequence[CellResult]
) -> list[tuple[CellResult, CellResult]]:
    """Pair each cell of B with the cell of A that has the same values on A's varying axes."""
    key_axes = [axis for axis in a_cells[0].axes if len({cell.axes[axis] for cell in a_cells}) > 1]
    if "dataset" not in key_axes and len({cell.axes["dataset"] for cell in b_cells}) > 1:
        key_axes.insert(0, "dataset")

    def get_key(cell: CellResult) -> tuple[Any, ...]:
        return tuple(cell.axes.get(axis) for axis in key_axes)

    a_by_key = {get_key(cell): cell for cell in a_cells}
    b_keys = {get_key(cell) for cell in b_cells}
    unmatched = [("A", cell) for cell in a_cells if get_key(cell) not in b_keys]
    unmatched += [("B", cell) for cell in b_cells if get_key(cell) not in a_by_key]
    if unmatched:
        side, cell = unmatched[0]
        selector = ",".join(f"{axis}={cell.axes.get(axis)}" for axis in key_axes)
        raise InputError(
            f"the cell {selector} is on one side only, {side}. Name the cells to compare, as in "
            f"RUN:{selector}"
        )
    return [(a_by_key[get_key(cell)], cell) for cell in b_cells]


def compare_cells(
    cell_pairs: Sequence[tuple[CellResult, CellResult]], metric: str | None, margin: float | None
) -> list[CellComparison]:
    """Compare each pair. Intervals and p values are Bonferroni-corrected for the number of pairs.

    `metric` defaults to A's ranking metric. With `margin`, each comparison has a verdict.
    """
    return [
        _compare_cell_pair(a, b, metric or get_ranking_metric(a), margin, len(cell_pairs))
        for a, b in cell_pairs
    ]


def combine_verdicts(comparisons: Sequence[CellComparison]) -> Verdict | None:
    """Return the worst verdict, or None if the comparisons had no margin."""
    verdicts = {comparison.verdict for comparison in comparisons}
    if "fail" in verdicts:
        return "fail"
    if "inconclusive" in verdicts:
        return "inconclusive"
    return verdicts.pop()


def _compare_cell_pair(
    a: CellResult, b: CellResult, metric: str, margin: float | None, pair_count: int
) -> CellComparison:
    _validate_comparable(a, b, metric)
    definition = get_metric(a.score_matrix.task, metric)
    max_margin = definition.bounds[1] - max(0, definition.bounds[0])
    if margin is not None and 0 < max_margin <= margin:
        raise InputError(
            f"--margin {margin:g}: a margin for {metric} must be below {max_margin:g}, "
            f"such as {0.02 * max_margin:g}"
        )
    b = b.align_to_task(a.score_matrix.task)
    paired = _pair_items(a, b)
    is_unscored = (
        _find_unscored_items(a, metric)[paired.a_indices]
        | _find_unscored_items(b, metric)[paired.b_indices]
    )
    difference = compute_paired_difference(
        a.score_matrix.select_items(paired.a_indices[~is_unscored]),
        b.score_matrix.select_items(paired.b_indices[~is_unscored]),
        metric,
    )
    has_same_responses = paired.is_complete and _have_same_responses(paired)
    notes = _build_notes(paired, metric, int(is_unscored.sum()), has_same_responses)
    if not difference and metric in (a.score_matrix.task.plugin_metrics or ()):
        notes.append(
            f"{metric} has no stored value for the items that both sides have answered; score "
            "both sides on the same items"
        )
    alpha = ALPHA / pair_count
    if margin is None:
        outcome = GateOutcome(None)
    elif not (difference and paired.is_complete):
        outcome = GateOutcome("inconclusive")
    elif has_same_responses and difference.value == 0 and paired.unpaired_count == 0:
        outcome = GateOutcome("pass")
    else:
        item_count = min(a.items.height, b.items.height)
        unusable_count = _count_unusable_on_both_sides(paired)
        outcome = evaluate_non_inferiority(difference, margin, alpha, item_count, unusable_count)
    low, high = difference.compute_interval(alpha) if difference else (None, None)
    return CellComparison(
        dataset=a.axes["dataset"],
        a=format_cell_label(get_cell_setting(a)),
        b=format_cell_label(get_cell_setting(b)),
        metric=metric,
        items=difference.item_count if difference else 0,
        a_value=difference.first_score if difference else None,
        b_value=difference.second_score if difference else None,
        difference=difference.value if difference else None,
        low=low,
        high=high,
        p=min(1.0, difference.p_value * pair_count) if difference else None,
        verdict=outcome.verdict,
        items_needed=outcome.required_item_count,
        notes=[*notes, outcome.note] if outcome.note else notes,
        flips=_find_flipped_items(paired),
        higher_is_better=definition.higher_is_better,
        is_bounded=definition.is_bounded,
        labels=_compare_labels(paired),
    )


def _validate_comparable(a: CellResult, b: CellResult, metric: str) -> None:
    a_task, b_task = a.score_matrix.task, b.score_matrix.task
    for task in (a_task, b_task):
        if metric not in task.metric_names:
            suggestion = format_suggestion(metric, task.metric_names)
            raise InputError(f"both sides must have been scored by {metric!r}; {suggestion}")
    for name in set(a_task.metric_names) & set(b_task.metric_names):
        a_metric, b_metric = get_metric(a_task, name), get_metric(b_task, name)
        attributes = ["is_item_mean", *(["bounds", "higher_is_better"] if name == metric else [])]
        if any(getattr(a_metric, key) != getattr(b_metric, key) for key in attributes):
            raise InputError(
                f"the two sides define the metric {name!r} with different parameters, bounds or "
                "direction; run both again with the same plugin"
            )
    if (
        a_task.type != b_task.type
        or set(a_task.label_wordings) != set(b_task.label_wordings)
        or a_task.positive != b_task.positive
    ):
        raise InputError(
            "the two sides have different tasks or labels: task.type, task.labels and "
            "task.positive must be equal"
        )


def _pair_items(a: CellResult, b: CellResult) -> _PairedItems:
    """Pair items by content, because row numbers can differ between runs."""
    pairs = _build_item_keys(a).join(
        _build_item_keys(b), ["input", "gold", "occurrence"], maintain_order="left"
    )
    if pairs.is_empty():
        raise InputError(f"the two sides of {a.axes['dataset']!r} have no item in common")
    return _PairedItems(a, b, pairs["index"].to_numpy(), pairs["index_right"].to_numpy())


def _build_item_keys(cell: CellResult) -> pl.DataFrame:
    """Return each item's `index` and join key: `input`, `gold`, `occurrence` among duplicates."""
    gold = pl.col("gold")
    task_type = get_task_type(cell.score_matrix.task)
    if task_type.is_json and task_type.task.labels:  # two runs may order their labels differently
        gold = gold.str.json_decode(pl.List(pl.String)).list.sort().list.join("\n")
    if task_type.has_options:
        # Shuffling the options changes the gold letter, so use the option's text if it has any.
        texts = list_option_texts("gold")
        gold = (
            pl.when(texts.list.contains("")).then(gold).otherwise(texts.list.sort().list.join("\n"))
        )
    items = cell.items.select("input", "variant", gold=gold).with_row_index()
    occurrence = pl.int_range(pl.len()).over("input", "gold")
    return items.sort("variant", "index").with_columns(occurrence=occurrence)


def _build_notes(
    paired: _PairedItems, metric: str, unscored_count: int, has_same_responses: bool
) -> list[str]:
    notes = [
        f"{side} is incomplete, so the verdict of a gate is inconclusive"
        for side, cell in (("A", paired.a), ("B", paired.b))
        if not cell.is_complete
    ]
    if paired.unpaired_count:
        notes.append(
            f"{paired.unpaired_count:,} items are on one side only, or differ in gold, and are "
            "excluded"
        )
    for side, cell in (("A", paired.a), ("B", paired.b)):
        notes.extend(f"{side}: {note}" for note in describe_numeric_caveats(cell, metric))
    if unscored_count:
        notes.append(f"{unscored_count:,} items have no {metric} on one side, and are excluded")
    if has_same_responses:
        subject = "the paired items have" if paired.unpaired_count else "both sides have"
        notes.append(
            f"{subject} the same stored answers; to request new ones, run with --fresh TAG"
        )
    return notes


def _find_unscored_items(cell: CellResult, metric: str) -> BoolArray:
    """Return a mask of the items with a parsed reply but no input for `metric`, e.g. logprobs."""
    matrix = cell.score_matrix
    metric_inputs = matrix.get_item_scores(metric)
    if get_metric(matrix.task, metric).needs_probabilities and matrix.probabilities is not None:
        metric_inputs = matrix.probabilities
    is_missing = np.isnan(metric_inputs).reshape(*matrix.is_answered.shape, -1).any(axis=2)
    is_parsed = (cell.answers["status"] == "ok").to_numpy().reshape(is_missing.shape)
    return np.asarray((is_missing & is_parsed).any(axis=0))


def _count_unusable_on_both_sides(paired: _PairedItems) -> int:
    """Count the items that are unparsed or truncated under every seed of both cells."""
    is_unusable_in_a = get_unusable_mask(paired.a).all(axis=0)[paired.a_indices]
    is_unusable_in_b = get_unusable_mask(paired.b).all(axis=0)[paired.b_indices]
    return int((is_unusable_in_a & is_unusable_in_b).sum())


def _have_same_responses(paired: _PairedItems) -> bool:
    """Return whether the paired items have the same cache keys, replies and predictions."""

    def collect_responses(cell: CellResult, item_indices: IntArray) -> set[tuple[Any, ...]]:
        answers = cell.answers[cell.get_answer_indices(item_indices)]
        return set(answers.select("key", "reply", "prediction").iter_rows())

    a_responses = collect_responses(paired.a, paired.a_indices)
    return a_responses == collect_responses(paired.b, paired.b_indices)


def _compare_labels(paired: _PairedItems) -> pl.DataFrame:
    """Return each label's gold count and F1 on both sides; nothing if items have one label."""
    task_type = get_task_type(paired.a.score_matrix.task)
    metric = task_type.get_class_metrics().get("f1")
    if task_type.is_categorical or not metric:
        return pl.DataFrame()
    is_common = (
        paired.a.score_matrix.answered_mask[paired.a_indices]
        & paired.b.score_matrix.answered_mask[paired.b_indices]
    )
    a_matrix = paired.a.score_matrix.select_items(paired.a_indices[is_common])
    b_matrix = paired.b.score_matrix.select_items(paired.b_indices[is_common])
    gold_counts = paired.a.count_gold_labels(paired.a_indices[is_common])
    rows = []
    for label in task_type.task.label_wordings:
        a, b = a_matrix.estimate_metric(metric, label), b_matrix.estimate_metric(metric, label)
        if a and b:
            rows.append((label, gold_counts[label], a.value, b.value))
    labels = pl.DataFrame(rows, ["label", "rows", "a_value", "b_value"], orient="row")
    if labels.is_empty():
        return labels
    # A rare label's F1 varies by chance, so a change is weighed against its standard error.
    change = (pl.col("b_value") - pl.col("a_value")).abs() * pl.col("rows").sqrt()
    return labels.sort(change, descending=True, maintain_order=True)


def _find_flipped_items(paired: _PairedItems) -> pl.DataFrame:
    """Return the items whose mean error over seeds differs between the sides, with a reply each.

    If errors have a size, the largest differences come first.
    """
    a_errors = paired.a.measure_errors(paired.a_indices)
    b_errors = paired.b.measure_errors(paired.b_indices)
    b_gains = average_over_seeds(a_errors) - average_over_seeds(b_errors)
    flipped = np.flatnonzero(np.abs(b_gains) > 1e-9)
    if get_task_type(paired.a.score_matrix.task).has_graded_errors:
        flipped = flipped[np.argsort(-np.abs(b_gains[flipped]), kind="stable")]
    is_b_better = b_gains[flipped] > 0
    a_indices, b_indices = paired.a_indices[flipped], paired.b_indices[flipped]
    flipped_items: pl.DataFrame = paired.a.items[a_indices]
    return flipped_items.select(
        "row",
        "input",
        "gold",
        winner=pl.Series(np.where(is_b_better, "B", "A"), dtype=pl.String),
        a_reply=_select_example_replies(paired.a, a_indices, a_errors[:, flipped], ~is_b_better),
        b_reply=_select_example_replies(paired.b, b_indices, b_errors[:, flipped], is_b_better),
    )


def _select_example_replies(
    cell: CellResult, item_indices: IntArray, errors: FloatArray, is_winner: BoolArray
) -> pl.Series:
    """Return one seed's reply per item: the best where `is_winner`, and else the worst."""
    seeds = np.where(is_winner, np.nanargmin(errors, axis=0), np.nanargmax(errors, axis=0))
    return cell.answers["reply"].gather(seeds * cell.items.height + item_indices)
