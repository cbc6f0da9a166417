"""The columns of a run's output tables, with their types, in the order in which they are written.

Every table starts with the run's axes, which the experiment names and so are not declared here.
A table has only those of its declared columns that apply to the run. docs/results.md lists them.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

ITEM_SCORE_PREFIX = "score_"  # followed by a metric's name
STEP_OUTPUT_PREFIX = "steps."  # followed by a step's name
DATA_COLUMN_PREFIX = "data."  # in items.parquet, followed by the name of a column of the dataset

UNSUCCESSFUL_STATUSES = ("unparsed", "refused", "truncated", "failed", "pending")
CLASS_METRICS = ("precision", "recall", "f1")  # classes.csv has a row for each of these


class Column(NamedTuple):
    name: str
    dtype: Any  # the Python type of its non-null values
    is_prefix: bool = False  # declares all columns whose names start with `name`

    def matches(self, column_name: str) -> bool:
        return column_name.startswith(self.name) if self.is_prefix else column_name == self.name


ANSWER_COLUMNS = (
    Column("seed", int),
    Column("row", int),
    Column("input", str),
    Column("gold", str),
    Column("reply", str),
    Column("prediction", str),
    Column("status", str),
    Column("correct", bool),
    Column("options", list[str]),
    Column("references", list[str]),
    Column("part", str),
    Column("group", str),
    Column("cluster", str),
    Column("variant", int),
    Column("key", str),
    Column("keys", list[str]),
    Column("finish", str),
    Column("input_tokens", int),
    Column("output_tokens", int),
    Column("cached_tokens", int),
    Column("reported_model", str),
    Column("error", str),
    Column("probabilities", list[float]),
    Column("probability", float),
    Column("log_likelihoods", list[float]),
    Column("prediction_norm", str),
    Column("cost", float),
    Column("cutoff", float),
    Column("extracted", bool),
    Column("selected_by", str),
    Column(STEP_OUTPUT_PREFIX, str, is_prefix=True),
    # A corpus-level metric such as BLEU stores a list of statistics for each item.
    Column(ITEM_SCORE_PREFIX, float | list[float] | list[int], is_prefix=True),
)

_ESTIMATE_COLUMNS = (
    Column("metric", str),
    Column("value", float),
    Column("low", float),
    Column("high", float),
    Column("rows", int),
    Column("complete", bool),
)
SCORE_COLUMNS = (
    *_ESTIMATE_COLUMNS,
    Column("standing", str),
    Column("p", float),
    Column("seed_sd", float),
    Column("seed_min", float),
    Column("seed_max", float),
    *(Column(status, int) for status in UNSUCCESSFUL_STATUSES),
    Column("extracted", int),
    Column("best_case", float),
)
CLASS_COLUMNS = (Column("label", str), *_ESTIMATE_COLUMNS)
SUBSET_COLUMNS = (Column("part", str), *_ESTIMATE_COLUMNS)
FIELD_COLUMNS = (Column("field", str), *_ESTIMATE_COLUMNS)

COLUMNS_BY_FILE = {
    "answers.parquet": ANSWER_COLUMNS,
    "scores.csv": SCORE_COLUMNS,
    "classes.csv": CLASS_COLUMNS,
    "parts.csv": SUBSET_COLUMNS,
    "fields.csv": FIELD_COLUMNS,
}
# The names of the declared columns of all tables, without the prefixes.
COLUMN_NAMES = frozenset(
    column.name for table in COLUMNS_BY_FILE.values() for column in table if not column.is_prefix
)


def sort_column_names(
    names: Collection[str], axes: Sequence[str], columns: Sequence[Column]
) -> list[str]:
    """Return `names` in output order: the axes, the declared `columns`, then any others."""
    declared_names = [name for column in columns for name in names if column.matches(name)]
    return list(dict.fromkeys([*axes, *declared_names, *names]))
