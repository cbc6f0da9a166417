"""Serializes the report's dataclasses for `report --format json`, whose keys must not change."""

from typing import Any

from evalfleet_collector.report.leaderboard import CommonScores, Leaderboard, LeaderboardRow
from evalfleet_collector.report.reference_tables import ReferenceTable
from evalfleet_collector.report.summary import RunSummary

# For each dataclass, the fields whose JSON key differs from their name.
_JSON_KEYS: dict[type, dict[str, str]] = {
    RunSummary: {"is_concluded": "complete"},
    Leaderboard: {"majority_baseline": "floor", "rows": "lines"},
    LeaderboardRow: {
        "is_complete": "complete",
        "early_stop_status": "stopped",
        "seed_range": "seeds",
        "is_seed_variance_dominant": "seeds_dominate",
        "difference_from_best": "behind",
        "p_value": "p",
        "secondary_scores": "others",
        "subset_scores": "parts",
        "item_count": "items",
        "tokens_per_item": "tokens",
        "dollars_per_1000_items": "cost",
        "status_counts": "shortfalls",
        "common_scores": "common",
        "extracted_count": "extracted",
    },
    CommonScores: {"item_count": "items"},
    ReferenceTable: {"column_groups": "amounts"},
}


def to_json_object(instance: object) -> dict[str, Any]:
    """Return a dataclass's values by JSON key. Pass this as `default` to `json.dumps`."""
    json_keys = _JSON_KEYS[type(instance)]
    return {json_keys.get(name, name): value for name, value in vars(instance).items()}
