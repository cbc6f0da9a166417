"""`Column`: what a sample of a column's values says about its role."""

import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from statistics import fmean
from typing import Any

from evalfleet.cli.init import column_names
from evalfleet_scheduler.datasets.table import Table, get_nested_value, unwrap_singleton
from evalfleet_tasks.protocols import GoldSample
from evalfleet_tasks.types.cell_values import parse_container
from evalfleet_tasks.types.number import FORMATTED_NUMBER

_SAMPLE_ROW_COUNT = 2000
_MIN_MATCH_SHARE = 0.9  # of the values, for a pattern to describe a column
_MAX_LABEL_WORD_COUNT = 4
_MIN_INDEX_ROW_COUNT = 4
_MAX_FIELD_COUNT = 50
_FILE_EXTENSIONS = (
    "jpe?g|png|gif|bmp|tiff?|webp|svg|heic|wav|mp3|flac|ogg|m4a|mp4|avi|mov|pdf|txt|docx?|xlsx?"
    "|pptx?|csv|tsv|jsonl?|xml|html?|md|eml|npy|dcm|zip|gz"
)
# Values that refer to an item and say nothing about it, by their description in messages.
REFERENCE_PATTERNS = {
    "URLs": re.compile(r"(?:[a-z][a-z0-9+]{1,9}://|www\.|data:\w+/)\S+", re.I),
    "file names": re.compile(
        rf"(?:\S+ ){{0,2}}\S+\.(?:{_FILE_EXTENSIONS})|(?:/[\w.-]+){{2,}}", re.I
    ),
    "email addresses": re.compile(r"[\w.+-]+@[\w-]+\.[\w.-]+"),
    "timestamps": re.compile(
        r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d))"
        r"(?:,?[ T]\d\d?:\d\d.{0,24})?"
        r"|(?:\w{3},? )?(?:\w{3} \d\d?|\d\d? \w{3}),?(?: \d{4})? \d\d?:\d\d:\d\d.{0,16}"
    ),
    "ids": re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{24,64}", re.I),
}
_ROW_NUMBER = re.compile(r"\d{1,9}")
_ID_TOKEN = re.compile(r"(?=.*\d)[A-Za-z0-9_:/#.-]{4,}")
_RANDOM_TOKEN = re.compile(r"[A-Za-z0-9_-]{5,}")
_SCHEMA_KEY = re.compile(r"""["'](?:properties|parameters|\$schema|input_schema)["']: *\{""")
_TAG_SEPARATOR = re.compile(r" *[,;|] *")
_UNSPACED_TEXT = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{2}")


class Column:
    """A column, or a field of a column of objects. All columns of a table sample the same rows."""

    def __init__(self, table: Table, name: str, parent: Column | None = None) -> None:
        self.name = name
        self.key = column_names.make_name_key(name)
        self.parent = parent
        self.values = table.get_values(name)
        row_count = table.row_count
        row_indexes = random.Random(0).sample(range(row_count), min(row_count, _SAMPLE_ROW_COUNT))
        # A delimited file holds lists and objects as text.
        self.sample = [_parse_cell(self.values[index]) for index in sorted(row_indexes)]
        self._is_table_index = name == table.index_column

    @cached_property
    def row_texts(self) -> list[str]:
        """The sample as text, which is empty for a blank value."""
        return ["" if is_blank(value) else unwrap_singleton(value).strip() for value in self.sample]

    @cached_property
    def texts(self) -> list[str]:
        return [text for text in self.row_texts if text]

    @cached_property
    def mean_length(self) -> float:
        return fmean(map(len, self.texts or [""]))

    @property
    def filled_share(self) -> float:
        return len(self.texts) / len(self.sample)

    @property
    def has_generated_name(self) -> bool:
        return bool(column_names.GENERATED_NAME.fullmatch(self.key))

    @cached_property
    def has_objects(self) -> bool:
        """Whether the values are objects, or lists of objects or of lists."""
        elements = (
            value[0] if isinstance(value, list) and value else None for value in self.sample
        )
        return any(isinstance(value, dict) for value in self.sample) or any(
            isinstance(element, dict | list) for element in elements
        )

    @cached_property
    def is_numeric(self) -> bool:
        return self.matches(FORMATTED_NUMBER.fullmatch)

    @cached_property
    def is_categorical(self) -> bool:
        """Whether the values, or the tags that they list, are short and repeat."""
        if self.has_objects:
            return False
        tag_lists = [
            list(map(str, value)) if isinstance(value, list) else _TAG_SEPARATOR.split(text)
            for value, text in zip(self.sample, self.row_texts, strict=True)
            if text
        ]
        tags = [tag for tag_list in tag_lists for tag in tag_list]
        return _are_categories(self.texts) or _are_categories(tags)

    @cached_property
    def is_text(self) -> bool:
        """Whether the values are free text, of any length."""
        is_other = self.has_objects or self.is_numeric or self.is_categorical
        return bool(self.texts) and not is_other and not self.reference_kind

    @cached_property
    def is_prose(self) -> bool:
        return self.is_text and _compute_mean_word_count(self.texts) >= 2

    @cached_property
    def is_question(self) -> bool:
        return self.key in column_names.QUESTION_NAMES or self.matches(
            lambda text: text.endswith(("?", "？")), min_share=0.6
        )

    @cached_property
    def is_schema(self) -> bool:
        return self.matches(lambda text: text[0] in "[{" and _SCHEMA_KEY.search(text))

    @cached_property
    def reference_kind(self) -> str | None:
        """What the values are if they only refer to items, such as "URLs"."""
        for kind, pattern in REFERENCE_PATTERNS.items():
            if self.matches(pattern.fullmatch):
                return kind
        if (self._is_table_index and not self._has_words()) or self._is_row_index():
            return "row numbers"
        return "ids" if self._has_ids() else None

    def matches(self, predicate: Callable[[str], Any], min_share: float = _MIN_MATCH_SHARE) -> bool:
        """Return whether `predicate` holds for at least `min_share` of the nonblank values."""
        allowed_misses = (1 - min_share) * len(self.texts)
        for text in self.texts:
            if not predicate(text):
                allowed_misses -= 1
                if allowed_misses < 0:
                    return False
        return bool(self.texts)

    def is_part_of(self, other: Column) -> bool:
        return self.name == other.name or self.name.startswith((f"{other.name}.", f"{other.name}["))

    def parse_objects(self, values: list[Any]) -> list[Any]:
        """Return `values`, which are this column's, with objects parsed if they are text."""
        return list(map(_parse_cell, values)) if self.has_objects else values

    def _has_words(self) -> bool:
        """An index may hold the items' texts, as the keys of `{question: {…}}` do."""
        return self.matches(lambda text: " " in text, min_share=0.5)

    def _is_row_index(self) -> bool:
        if len(self.values) < _MIN_INDEX_ROW_COUNT or not self.matches(str.isdecimal, min_share=1):
            return False
        texts = [unwrap_singleton(value).strip() for value in self.values]
        if len(set(texts)) < len(texts) or not all(map(_ROW_NUMBER.fullmatch, texts)):
            return False
        if self.key in ("column1", "unnamed_0"):  # pandas' index, which filtering leaves with gaps
            return True
        numbers = list(map(int, texts))
        is_consecutive = max(numbers) - min(numbers) < len(numbers)
        return is_consecutive and (min(numbers) <= 1 or numbers == sorted(numbers))

    def _has_ids(self) -> bool:
        is_unique = len(set(self.texts)) > _MIN_MATCH_SHARE * len(self.texts)
        if column_names.is_identifier_name(self.key):
            is_label_code = column_names.is_gold_name(self.key.partition("_")[0])
            return not (is_label_code and self.is_categorical)
        if not is_unique or len(self.texts) < _MIN_INDEX_ROW_COUNT:
            return False
        if self.is_numeric:  # such as a post's id or a Unix time
            return self.matches(re.compile(r"\d{9,}").fullmatch)
        if self.matches(_ID_TOKEN.fullmatch):
            return True
        has_equal_lengths = len(set(map(len, self.texts))) == 1
        has_digits = self.matches(re.compile(r"\d").search, min_share=0.5)
        return has_equal_lengths and has_digits and self.matches(_RANDOM_TOKEN.fullmatch)


def profile_columns(table: Table) -> list[Column]:
    """Return the table's columns, each followed by its fields if its values are objects."""
    columns = [Column(table, name) for name in table.columns]
    return [member for column in columns for member in (column, *_profile_fields(table, column))]


def is_blank(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(is_blank, value))
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and value.strip() in ("", "[]"))


def _parse_cell(value: Any) -> Any:
    with suppress(ValueError):  # reported with its row when the dataset is loaded
        return parse_container(value)
    return value


def _profile_fields(table: Table, parent: Column) -> Iterator[Column]:
    """Yield the fields that most rows have. Others are keys of a mapping, and so are data."""
    objects = [value for value in parent.sample if isinstance(value, dict)]
    for key in list(objects[0])[:_MAX_FIELD_COUNT] if objects else ():
        present_count = sum(get_nested_value(value, key) is not None for value in objects)
        if re.fullmatch(r"[\w-]+", key) and 2 * present_count > len(objects):
            field = Column(table, f"{parent.name}.{key}", parent)
            yield field
            if parent.parent is None:
                yield from _profile_fields(table, field)


def _are_categories(texts: Sequence[str]) -> bool:
    distinct_count = len(set(texts))
    max_count = min(GoldSample.MAX_LABEL_COUNT, max(3, len(texts) / 2), len(texts) - 1)
    if not 0 < distinct_count <= max_count:
        return False
    return _compute_mean_word_count(texts) <= _MAX_LABEL_WORD_COUNT


def _compute_mean_word_count(texts: Sequence[str]) -> float:
    """In a script without spaces, two characters count as a word."""
    prefixes = [text[:200] for text in texts]
    return fmean(len(text.split()) + len(_UNSPACED_TEXT.findall(text)) for text in prefixes)
