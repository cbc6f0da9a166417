"""Builds the conclusion: the sentences that state a run's result, with its caveats."""

import math
from collections.abc import Iterator, Sequence

from evalfleet_collector.report.leaderboard import Leaderboard, LeaderboardRow
from evalfleet_collector.results.result import Result
from evalfleet_collector.statistics.imputation import UNUSABLE_STATUSES

# A tied cell is mentioned as cheaper if it uses less than this fraction of the best cell's tokens.
_MAX_CHEAPER_TOKEN_RATIO = 0.8


def build_conclusion(result: Result, leaderboards: list[Leaderboard]) -> str:
    """Return the conclusion. The ranking across datasets, if any, is first in `leaderboards`."""
    sentences = list(_describe_run_state(result))
    primary = leaderboards[0]
    per_dataset = [leaderboard for leaderboard in leaderboards if leaderboard.dataset is not None]
    shared_settings = [row.setting for row in primary.rows] if primary.dataset is None else []
    has_shared_leaders = all(board.rows[0].setting in shared_settings for board in per_dataset)
    if len(per_dataset) == 1 or has_shared_leaders:
        sentences.append(_describe_leaderboard(primary, result.manifest["options"]["held_out"]))
        sentences.extend(_describe_caveats(primary, ""))
        contested = [board.title for board in per_dataset if _list_contenders(board)]
        if len(leaderboards) > 1 and primary.winner and contested:
            sentences.append(
                f"On {', '.join(contested)} alone, unparsed or truncated replies could change "
                "the winner."
            )
    else:  # a dataset's leader did not run on every dataset, so there is no overall best setting
        sentences.append(f"Best by dataset: {'; '.join(map(_describe_leader, per_dataset))}.")
        for leaderboard in per_dataset:
            sentences.extend(_describe_caveats(leaderboard, f" on {leaderboard.dataset}"))
    return " ".join(sentences)


def _describe_run_state(result: Result) -> Iterator[str]:
    """Yield sentences about a run that is incomplete or stopped early."""
    call_counts = result.manifest["calls"]
    answered_count = call_counts["bought"] + call_counts["cached"]
    if not result.concluded:
        total_count = call_counts["total"]
        yield f"Incomplete: {answered_count:,} of {total_count:,} calls are answered so far."
    elif result.stopped_early:
        yield f"Stopped early, after {answered_count:,} calls."
        margins_by_dataset = {
            stop["axes"]["dataset"]: stop["margin"]
            for stop in result.stopped_early
            if stop["as"] == "finalist" and stop["margin"]
        }
        if margins_by_dataset:
            yield (
                f"On {', '.join(margins_by_dataset)}, with 95% confidence, no remaining cell is "
                f"more than {max(margins_by_dataset.values()):g} above the leader."
            )


def _describe_leader(leaderboard: Leaderboard) -> str:
    best = leaderboard.rows[0]
    if best.value is None:
        return f"on {leaderboard.dataset}, no score yet"
    if not best.standing:
        return f"on {leaderboard.dataset}, no cell"
    tied_count = sum(row.standing == "tied" for row in leaderboard.rows)
    ties = f", tied with {tied_count} more" if tied_count else ""
    return (
        f"on {leaderboard.dataset}, {best.label} ({_describe_score(leaderboard, best.value)}{ties})"
    )


def _describe_leaderboard(leaderboard: Leaderboard, is_holdout: bool) -> str:
    best = leaderboard.rows[0]
    scope = "Over all datasets" if leaderboard.dataset is None else f"On {leaderboard.dataset}"
    if best.value is None or best.low is None:
        return f"{scope} there is no {leaderboard.metric} to show."
    if is_holdout and leaderboard.dataset:
        scope += "'s holdout"
    if not best.standing:
        return (
            f"{scope} no cell is best: the cells have answered different items, and their "
            "pairwise comparisons form a cycle."
        )
    text = f"{scope}, {_describe_best_cell(leaderboard)}."
    baseline = leaderboard.majority_baseline
    if baseline and _get_interval_ends(leaderboard, best)[0] <= _orient(
        leaderboard, baseline.score
    ):
        relation = "above" if leaderboard.higher_is_better else "below"
        text += (
            f" That is not significantly {relation} the {leaderboard.baseline_name} of always "
            f"answering {baseline.label!r} ({leaderboard.format_score(baseline.score)})."
        )
    if not leaderboard.higher_is_better:
        text += " Lower is better."
    return text


def _orient(leaderboard: Leaderboard, score: float) -> float:
    """Return `score`, negated if lower is better."""
    return score if leaderboard.higher_is_better else -score


def _get_interval_ends(leaderboard: Leaderboard, row: LeaderboardRow) -> list[float]:
    """Return the worse and the better end of a scored row's interval, both oriented."""
    assert row.low is not None and row.high is not None
    return sorted(_orient(leaderboard, end) for end in (row.low, row.high))


def _describe_score(leaderboard: Leaderboard, score: float | None) -> str:
    return f"{leaderboard.metric} {leaderboard.format_score(score)}"


def _describe_best_cell(leaderboard: Leaderboard) -> str:
    """Return a clause with the best cell's score and how it compares with the other cells."""
    best, *others = leaderboard.rows
    low, high = map(leaderboard.format_score, (best.low, best.high))
    score = f"{_describe_score(leaderboard, best.value)} (95% interval {low} to {high})"
    competitor_count = sum(bool(row.standing) for row in others)
    if not competitor_count:
        return f"{best.label} has {score}"
    if leaderboard.winner:
        competitors = "other cell" if competitor_count == 1 else f"{competitor_count} other cells"
        return f"{best.label} is best, with {score}: significantly ahead of the {competitors}"
    tied = [row for row in others if row.standing == "tied" and not _is_tied_only_by_unusable(row)]
    tested = [row for row in tied if _is_tested_against(best, row)]
    clauses = []
    if tested:
        subject = f"{tested[0].label} is" if len(tested) == 1 else f"{len(tested)} other cells are"
        clauses.append(
            f"{subject} not significantly different "
            f"({_describe_test(best, tested)}){_describe_token_saving(best, tested)}"
        )
    if untested := [row for row in tied if not _is_tested_against(best, row)]:
        subject = untested[0].label if len(untested) == 1 else f"{len(untested)} other cells"
        clauses.append(f"{subject} could not be tested against it")
    lead = f"{best.label} leads, with {score}"
    return f"{lead}, but {', and '.join(clauses)}" if clauses else lead


def _is_tested_against(best: LeaderboardRow, row: LeaderboardRow) -> bool:
    """Return whether a paired or sequential test has compared `row` with `best`."""
    return bool(row.difference_from_best or (row.early_stop_status and best.early_stop_status))


def _describe_test(best: LeaderboardRow, tied: Sequence[LeaderboardRow]) -> str:
    """Name the test that found `tied` not significantly different from `best`."""
    if best.early_stop_status and any(row.early_stop_status for row in tied):
        is_all_sequential = all(row.early_stop_status for row in tied)
        return "sequential test" if is_all_sequential else "sequential and paired tests"
    return "paired test, Holm-corrected"


def _describe_token_saving(best: LeaderboardRow, tied: Sequence[LeaderboardRow]) -> str:
    """Return a clause about a complete tied cell that is much cheaper than `best`, if any."""
    cheapest = min(
        (row for row in (best, *tied) if row.is_complete),
        key=lambda row: row.tokens_per_item or math.inf,
        default=best,
    )
    if not (cheapest.tokens_per_item and best.tokens_per_item):
        return ""
    if cheapest.tokens_per_item >= _MAX_CHEAPER_TOKEN_RATIO * best.tokens_per_item:
        return ""
    saving = f"uses {1 - cheapest.tokens_per_item / best.tokens_per_item:.0%} fewer tokens"
    return f" and {saving}" if len(tied) == 1 else f"; of those, {cheapest.label} {saving}"


def _is_tied_only_by_unusable(row: LeaderboardRow) -> bool:
    """Return whether a tied cell is behind as scored, and tied only because of unusable replies."""
    difference = row.difference_from_best
    return bool(row.depends_on_unusable and difference and difference.low > 0)


def _list_contenders(leaderboard: Leaderboard) -> list[LeaderboardRow]:
    """Return the rows that might not be behind the best if all unusable replies could be parsed."""
    return [row for row in leaderboard.rows if row.depends_on_unusable]


def _describe_caveats(leaderboard: Leaderboard, scope: str) -> Iterator[str]:
    """Yield how missing and unusable replies affect the best cell. `scope` is "" or " on NAME"."""
    best = leaderboard.rows[0]
    if not best.standing:
        return
    missing_count = best.status_counts["failed"]
    if not best.early_stop_status:
        missing_count += best.status_counts["pending"]
    if missing_count and len(leaderboard.rows) > 1:
        yield (
            f"The best cell{scope} is incomplete, with {missing_count:,} of its answers missing, "
            "so cells are compared on the items that both have answered."
        )
    if contenders := _list_contenders(leaderboard):
        yield _describe_contenders(leaderboard, contenders, scope)
    elif (
        best.best_case is not None
        and _orient(leaderboard, best.best_case) > _get_interval_ends(leaderboard, best)[1]
    ):
        yield f"Its score{scope} is uncertain: {_describe_best_case(leaderboard, best)}."


def _describe_contenders(
    leaderboard: Leaderboard, contenders: Sequence[LeaderboardRow], scope: str
) -> str:
    strongest = max(
        contenders,
        key=lambda row: -math.inf if row.best_case is None else _orient(leaderboard, row.best_case),
    )
    if strongest.best_case is None:  # only the best cell has unusable replies
        best = leaderboard.rows[0]
        reason = f"{best.label} has {_describe_unusable(best)}, which could be wrong predictions"
    else:
        reason = _describe_best_case(leaderboard, strongest)
    affected = f" ({len(contenders)} cells are affected)" if len(contenders) > 1 else ""
    return (
        f"There is no clear winner{scope}, because unparsed or truncated replies could change the "
        f"ranking: {reason}{affected}."
    )


def _describe_best_case(leaderboard: Leaderboard, row: LeaderboardRow) -> str:
    return (
        f"{row.label} would have {_describe_score(leaderboard, row.best_case)} "
        f"with its {_describe_unusable(row)} counted as correct"
    )


def _describe_unusable(row: LeaderboardRow) -> str:
    """Return a phrase such as `12 unparsed and 3 truncated replies`."""
    counts = {status: row.status_counts[status] for status in UNUSABLE_STATUSES}
    phrase = " and ".join(f"{count:,} {status}" for status, count in counts.items() if count)
    return f"{phrase} {'reply' if sum(counts.values()) == 1 else 'replies'}"
