"""Formats a run's summary as text: single values, tables, Markdown, LaTeX and JSON."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from evalfleet_collector.report.json_output import to_json_object
from evalfleet_collector.report.leaderboard import Leaderboard, LeaderboardRow
from evalfleet_collector.report.number_formats import format_score
from evalfleet_collector.report.summary import RunSummary
from evalfleet_schemas.spend import format_dollars

type TextTable = list[list[str]]  # the header, then the rows

LEGEND = (
    "best: the best score, comparing cells on the items that both have answered. tied: not "
    "significantly different from the best (paired test, Holm-corrected, 5% level), at least in "
    "its best case, where its unparsed and truncated replies count as correct."
)
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
    }
)
_MARKDOWN_SYNTAX_PATTERN = (
    r"[\\`*\[\]<>|&#~$!]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # an underscore that is not inside a word
    r"|(?<=\w):(?=//)"  # the colon of a URL, which would become a link
)


def format_p_value(p_value: float | None) -> str:
    if p_value is None:
        return ""
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def format_interval(board: Leaderboard, row: LeaderboardRow) -> str:
    if row.value is None:
        return ""
    return f"{board.format_score(row.low)} to {board.format_score(row.high)}"


def format_best_case(board: Leaderboard, row: LeaderboardRow) -> str:
    return "" if row.best_case is None else board.format_score(row.best_case)


def format_common_scores(board: Leaderboard, row: LeaderboardRow) -> str:
    scores = row.common_scores
    if not scores:
        return ""
    value, best_value = map(board.format_score, (scores.value, scores.best_value))
    return f"{value} vs {best_value} on {scores.item_count:,} items"


def format_seed_range(board: Leaderboard, row: LeaderboardRow) -> str:
    """Return the lowest and highest score of any seed, with `*` if seed variance dominates."""
    if not row.seed_range:
        return ""
    min_score, max_score = row.seed_range
    if min_score == max_score:
        return ""
    marker = "*" if row.is_seed_variance_dominant else ""
    return f"{board.format_score(min_score)} to {board.format_score(max_score)}{marker}"


def format_status_counts(row: LeaderboardRow) -> str:
    """Return the counts of unsuccessful answers, such as `INCOMPLETE: 2 unparsed, 1 failed`."""
    counts = dict(row.status_counts)
    if row.early_stop_status:
        del counts["pending"]  # the items after the stop are not needed
    phrases = [f"{count:,} {status}" for status, count in counts.items() if count]
    if row.early_stop_status:
        return ", ".join([f"stopped after {row.item_count:,} items", *phrases])
    prefix = "" if row.is_complete else "INCOMPLETE: "
    return prefix + ", ".join(phrases)


def format_spending_summary(manifest: Mapping[str, Any]) -> str:
    """Describe this command's sent and cached calls, and the experiment's total spend."""
    call_counts = manifest["calls"]
    text = (
        f"{call_counts['total']:,} calls: "
        f"{call_counts['bought']:,} sent now ({_format_usage(manifest, 'bought')}), "
        f"{call_counts['cached']:,} cached ({_format_usage(manifest, 'cached')} saved)."
    )
    if None in manifest.get("cost", {}).values():
        text += " Some calls have no known cost, and are excluded from the cost totals."
    if total_spend := format_total_spend(manifest.get("spending", {})):
        text += f" In all its runs, this experiment has spent {total_spend}"
        unconfirmed_dollars = manifest["spending"]["unsure"]
        if unconfirmed_dollars > 0:
            text += f", with {format_dollars(unconfirmed_dollars)} for calls of unknown outcome"
        text += "."
    return text


def _format_usage(manifest: Mapping[str, Any], origin: str) -> str:
    """Return the tokens and cost that the manifest has under `origin`: "bought" or "cached"."""
    text = f"{sum(manifest['tokens'][origin].values()):,} tokens"
    dollars = manifest.get("cost", {}).get(origin)
    return f"{text}, {format_dollars(dollars)}" if dollars else text


def format_total_spend(spending: Mapping[str, Any]) -> str:
    """Format the manifest's `spending` with its caps, such as `$31 of $50`."""
    phrases = []
    max_cost = spending.get("max_cost")
    if max_cost is not None:
        phrases.append(f"{format_dollars(spending['dollars'])} of {format_dollars(max_cost)}")
    elif spending.get("dollars"):
        phrases.append(format_dollars(spending["dollars"]))
    if spending.get("max_tokens"):
        phrases.append(f"{spending['tokens']:,} of {spending['max_tokens']:,} tokens")
    return " and ".join(phrases)


def build_leaderboard_table(leaderboard: Leaderboard) -> TextTable:
    """Return the leaderboard as text, omitting the columns that are empty in every row."""
    rows = leaderboard.rows
    columns = [
        [axis, *(_format_optional(row.setting[axis]) for row in rows)] for axis in rows[0].setting
    ]
    columns.append([leaderboard.metric, *(leaderboard.format_score(row.value) for row in rows)])
    columns.append(["95% interval", *(format_interval(leaderboard, row) for row in rows)])
    if len(rows) > 1:
        columns.append(["", *("" if row.standing == "worse" else row.standing for row in rows)])
    columns.append(["best case", *(format_best_case(leaderboard, row) for row in rows)])
    columns.append(["against the best", *(format_common_scores(leaderboard, row) for row in rows)])
    columns.append(["by seed", *(format_seed_range(leaderboard, row) for row in rows)])
    for metric in rows[0].secondary_scores:
        scores = (row.secondary_scores[metric] for row in rows)
        columns.append([metric, *(leaderboard.format_score(score, metric) for score in scores)])
    for subset in rows[0].subset_scores:
        scores = (row.subset_scores.get(subset) for row in rows)
        columns.append([subset, *map(leaderboard.format_score, scores)])
    columns.append(["per 1,000 items", *map(_format_cost, rows)])
    columns.append(["items", *(f"{row.item_count:,}" for row in rows)])
    columns.append(["extracted", *(_format_optional(row.extracted_count, ",") for row in rows)])
    columns.append(["", *map(format_status_counts, rows)])
    non_empty_columns = [column for column in columns if any(column[1:])]
    return [list(row) for row in zip(*non_empty_columns, strict=True)]


def _format_optional(value: object, format_spec: str = "") -> str:
    return "" if value is None else format(value, format_spec)


def _format_cost(row: LeaderboardRow) -> str:
    return format_dollars(row.dollars_per_1000_items) if row.dollars_per_1000_items else ""


def _iter_titled_tables(summary: RunSummary) -> Iterator[tuple[str, TextTable]]:
    for leaderboard in summary.boards:
        yield leaderboard.title, build_leaderboard_table(leaderboard)
    for title, tables in summary.tables.items():
        for table in tables:
            header = [
                f"{metric}, {group}" for group in table.column_groups for metric in table.metrics
            ]
            rows = [[row.label, row.source, *map(format_score, row.scores)] for row in table.rows]
            yield f"{title}: {table.dataset}", [["", "", *header], *rows]


def render_markdown(summary: RunSummary) -> str:
    blocks = [f"# {_escape_markdown(summary.name)}", _escape_markdown(summary.conclusion)]
    for title, table in _iter_titled_tables(summary):
        header, *rows = (f"| {line} |" for line in _join_rows(table, " | ", _escape_markdown))
        separator = "|" + "---|" * len(table[0])
        blocks += [f"## {_escape_markdown(title)}", "\n".join([header, separator, *rows])]
    notes = [f"Note: {_escape_markdown(note)}" for note in summary.notes]
    return "\n\n".join([*blocks, LEGEND, *notes])


def render_latex(summary: RunSummary) -> str:
    blocks = []
    for title, table in _iter_titled_tables(summary):
        header, *rows = (line + r" \\" for line in _join_rows(table, " & ", _escape_latex))
        caption = _escape_latex(f"{summary.name}: {title}")
        alignments = "l" * len(table[0])
        lines = [
            r"\begin{table}\centering",
            rf"\caption{{{caption}}}",
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\toprule",
            header,
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
        blocks.append("\n".join(lines))
    return f"% Needs \\usepackage{{booktabs}}.\n% {LEGEND}\n" + "\n\n".join(blocks)


def render_json(summary: RunSummary) -> str:
    return json.dumps(summary, default=to_json_object, indent=2)


def _join_rows(table: TextTable, delimiter: str, escape_text: Callable[[str], str]) -> list[str]:
    return [delimiter.join(map(escape_text, row)) for row in table]


def _escape_markdown(text: str) -> str:
    return re.sub(_MARKDOWN_SYNTAX_PATTERN, r"\\\g<0>", _collapse_whitespace(text))


def _escape_latex(text: str) -> str:
    return _collapse_whitespace(text).translate(_LATEX_ESCAPES)


def _collapse_whitespace(text: str) -> str:
    """Replace each run of whitespace and control characters with one space."""
    return " ".join(re.sub("[\x00-\x1f\x7f-\x9f]", " ", text).split())
