"""`number`: the answer is one number."""

import re
from collections.abc import Collection, Sequence

from evalfleet_tasks.extractor_output import Output
from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.protocols import GoldColumns, GoldReader, GoldSample, InferredConfig, TaskType
lazy from evalfleet_tasks.parsers.numbers import parse_number

FORMATTED_NUMBER = re.compile(r"[-+−]?[$€£¥]?-?[\d,.]*\d(?:[eE][-+]?\d\d?)?(?: ?[%€])?")
_GROUPED_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}(,\d\d)*(,\d{3})+(\.\d+)?")
_PLAIN_NUMBER = re.compile(r"[-+]?((\d{1,99}\.?\d*|\.\d+)([eE][-+]?\d\d?)?|\d+/[1-9]\d*)")
_BARE_QUANTITY = re.compile(r"\s*[-+$]?\d[\d,.]* [^\W\d]+\.?\s*")
_GSM8K_ANSWER = re.compile(r"#### *[-$]?[\d.,]+$")
_EXTRACTED_NUMBER = re.compile(r"[-+−]?\$?(?:\d[\d,]*(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+|/\d+)?%?")
_MAX_OFFSET_CODE_COUNT = 10  # more class codes than this start at 0 or 1


class NumberTask(TaskType):
    default_metrics = ("accuracy",)
    config_keys = ("tolerance",)
    instruction = "Solve the problem."
    answer_noun = "number"

    @classmethod
    def infer_config(cls, sample: GoldSample) -> InferredConfig | None:
        if all(map(_GSM8K_ANSWER.search, sample.counts)):
            return InferredConfig(dataset={"extract": "#### *(.+)"})
        if not all(map(FORMATTED_NUMBER.fullmatch, sample.counts)):
            return None
        has_repeats = len(sample.counts) < len(sample.values) or sample.counts.keys() == {"0", "1"}
        if has_repeats and sample.has_few_distinct_values and _are_class_codes(sample.counts):
            return None
        if sample.has_decimal_commas and any("," in value for value in sample.counts):
            return InferredConfig(dataset={"decimal": ","})
        return InferredConfig()

    def parse_gold(self, reader: GoldReader) -> GoldColumns:
        return {"gold": reader.parse_values(lambda value: _parse_gold_number(value, reader))}

    def parse_response(self, reply: ParserInput) -> str | None:
        number = parse_number(reply)
        if number is None and _BARE_QUANTITY.fullmatch(reply.text):
            # A reply such as "12 apples" is an answer, even if the question has the same words.
            return parse_number(reply._replace(question=""))
        return number

    def build_extractor_instruction(self, options: Sequence[str]) -> str:
        return (
            "Output only the one number that the reply gives as its result, in digits and without "
            "a unit. Do not calculate or round."
        )

    def parse_extractor_output(self, output: Output) -> str | None:
        number = output.stripped_text
        return output.parse_value(number) if _EXTRACTED_NUMBER.fullmatch(number) else None


def _parse_gold_number(value: str, reader: GoldReader) -> str:
    """Return `value` without symbols or digit grouping, and with a decimal point."""
    decimal_mark = reader.dataset.decimal
    digits = re.sub(r"[\s$€£¥%'’]", "", value).replace("−", "-")
    if not decimal_mark and reader.has_decimal_commas and re.search(r",|\.\d{3}$", digits):
        raise ValueError(f"is the mark in {value!r} a decimal point? Set `decimal` to ',' or '.'")
    if decimal_mark == ",":
        digits = digits.translate(str.maketrans(",.", ".,"))
    if _GROUPED_NUMBER.fullmatch(digits):
        digits = digits.replace(",", "")
    if not _PLAIN_NUMBER.fullmatch(digits):
        hint = "set `decimal` if it is" if "," in digits else "`extract` can take one out of it"
        raise ValueError(f"{value!r:.80} in {reader.column_label} is not a number; {hint}")
    return digits


def _are_class_codes(values: Collection[str]) -> bool:
    """Return whether `values` are integers that have few gaps or are zero-padded."""
    if not all(re.fullmatch(r"-?\d{1,9}(\.0)?", value) for value in values):
        return False
    numbers = [float(value) for value in values]
    is_dense = max(numbers) - min(numbers) <= 2 * len(values)
    if len(values) > _MAX_OFFSET_CODE_COUNT and min(numbers) > 1:  # counts, rather than codes
        is_dense = False
    return is_dense or any(re.match(r"0\d", value) for value in values)
