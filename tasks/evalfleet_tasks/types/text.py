"""`text`: the answer is free text, with one or more references."""

import re
from typing import Any

from evalfleet_tasks.extractor_output import Output
from evalfleet_tasks.metrics.text import is_short_answer_task
from evalfleet_tasks.no_answer import ALLOWS_NO_ANSWER_COLUMN, NO_ANSWER
from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.protocols import GoldColumns, GoldReader, GoldSample, InferredConfig, TaskType
from evalfleet_tasks.types.cell_values import parse_list
lazy from evalfleet_tasks.parsers.text import parse_full_text, parse_short_answer

# A step's output goes into later prompts, so changing this pattern would change cache keys.
_STEP_OUTPUT_PREFIX = re.compile(r"^[\s*]*(?:(?:final )?answer|答案|回答)[\s*]*[:：][\s*]*", re.I)
_MAX_SHORT_ANSWER_LENGTH = 80


class TextTask(TaskType):
    default_metrics = ("exact_match", "token_f1")
    config_keys = ("partial",)
    is_free_text = True
    allows_multiple_gold_columns = True
    instruction = "Give the right answer for the input."
    answer_noun = "answer"
    suggests_reasoning = False

    @classmethod
    def infer_config(cls, sample: GoldSample) -> InferredConfig:
        long_count = sum(
            isinstance(value, str) and len(value) > _MAX_SHORT_ANSWER_LENGTH
            for value in sample.values
        )
        if 2 * long_count > len(sample.values):  # summaries or translations, to be read whole
            return InferredConfig({"metrics": ["rougeL", "chrf", *cls.default_metrics]})
        return InferredConfig()

    def parse_gold(self, reader: GoldReader) -> GoldColumns:
        rows = reader.get_rows(reader.dataset.gold_columns)
        references = reader.parse_rows(lambda row: _parse_references(row, reader), rows)
        columns: GoldColumns = {
            "gold": [first for first, *_ in references],
            "references": references,
        }
        if reader.dataset.empty_gold == "keep":
            columns[ALLOWS_NO_ANSWER_COLUMN] = [True] * len(references)
        return columns

    def parse_response(self, reply: ParserInput) -> str | None:
        if is_short_answer_task(self.task):
            return parse_short_answer(reply)
        return parse_full_text(reply)

    def parse_extractor_output(self, output: Output) -> str | None:
        return output.find_quotation()

    def parse_step_output(self, reply: ParserInput) -> str | None:
        if reply.is_truncated:
            return None
        return _STEP_OUTPUT_PREFIX.sub("", reply.text).strip() or None


def _parse_references(row: tuple[Any, ...], reader: GoldReader) -> list[str]:
    """`row` has one value per gold column, each a reference or a list of references."""
    texts = []
    for cell in row:
        values = parse_list(cell)
        for value in [cell] if values is None else values:
            is_integer = isinstance(value, float) and value.is_integer()
            texts.append(reader.format_value(int(value) if is_integer else value))
    blank_texts = ("", "[]") if reader.dataset.empty_gold else ("",)  # a CSV file's empty list
    nonblank = [text for text in texts if text.strip() not in blank_texts]
    references = [reader.clean_value(text) or NO_ANSWER for text in nonblank or [""]]
    return [" ".join(references)] if reader.dataset.join else references
