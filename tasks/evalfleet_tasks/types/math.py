"""`math`: the answer is an expression, usually LaTeX, and any equivalent one is correct."""

import re
from collections.abc import Sequence
from functools import cache

from evalfleet_tasks.extractor_output import Output
from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.protocols import (
    GoldColumns,
    GoldReader,
    GoldSample,
    InferredConfig,
    Item,
    Metric,
    TaskType,
)
from evalfleet_tasks.types.number import FORMATTED_NUMBER
lazy from evalfleet_tasks.equivalence.checker import EquivalenceChecker
lazy from evalfleet_tasks.equivalence.client import SymbolicComparator
lazy from evalfleet_tasks.parsers.expressions import parse_expression

_BOX_OPENING = re.compile(r"\\(?:boxed|fbox)\s*\{")
_LATEX_NOTATION = re.compile(
    r"\\(?:[dt]?frac|sqrt|pi|infty|cdot|times|left|text|circ|begin|pm|log|ln|sin|cos)(?![a-z])"
    r"|[\w)}]\^[-\w({\\]|\d\{,\}\d|[√π]|\bsqrt\(|^\$.+\$$"
)
# Dates, ranges and grades do not match. Labels such as `4/5` do, but they repeat.
_PLAIN_NOTATION = re.compile(
    r"-?\d+/\d+|[(\[]-?[\d./]+(?:, ?-?[\d./]+)+[)\]]"
    r"|(?=.*[a-z])(?!.*[a-z]{3})[-(]*[\da-z.]+(?:\)* ?[-+*/=] ?[-(]*[\da-z.]+|\)\([\da-z]+)+\)*"
)
_PROSE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{3,}(?: [A-Za-z]{2,}){2}")
_MIN_MATH_SHARE = 0.7
_MATH_KEYWORD = re.compile(r"\\(?:text|begin|end|math)\w*\{[^{}]*\}|\\[A-Za-z]+|sqrt")
_PROSE_WORD = re.compile(r"[^\W\d_]{4}")


class MathTask(TaskType):
    default_metrics = ("accuracy",)
    instruction = "Solve the problem."
    answer_noun = "LaTeX expression"

    @classmethod
    def infer_config(cls, sample: GoldSample) -> InferredConfig | None:
        if not all(isinstance(value, str | int | float) for value in sample.values):
            return None
        values_repeat = 2 * len(sample.counts) <= len(sample.values)
        expression_count = number_count = 0
        for value, count in sample.counts.items():
            is_latex = _LATEX_NOTATION.search(value) and not _PROSE.search(value)
            is_plain = not values_repeat and len(value) < 100 and _PLAIN_NOTATION.fullmatch(value)
            if is_latex or is_plain or _BOX_OPENING.search(value):
                expression_count += count
            elif FORMATTED_NUMBER.fullmatch(value):
                number_count += count
        math_share = (expression_count + number_count) / len(sample.values)
        return InferredConfig() if expression_count and math_share >= _MIN_MATH_SHARE else None

    def parse_gold(self, reader: GoldReader) -> GoldColumns:
        return {"gold": reader.parse_values(_parse_gold_expression)}

    def parse_response(self, reply: ParserInput) -> str | None:
        return parse_expression(reply)

    def build_extractor_instruction(self, options: Sequence[str]) -> str:
        return (
            "Output only the mathematical expression that the reply gives as its result, in LaTeX "
            "on one line. Do not calculate or simplify."
        )

    def parse_extractor_output(self, output: Output) -> str | None:
        expression = output.text.removesuffix(".").strip("*`$ ")
        if expression[:2] + expression[-2:] in (r"\(\)", r"\[\]"):
            expression = expression[2:-2].strip()
        if "\n" in expression or _PROSE_WORD.search(_MATH_KEYWORD.sub(" ", expression)):
            return None
        if expression.startswith(r"\boxed{") and expression.endswith("}"):
            expression = expression.removeprefix(r"\boxed{").removesuffix("}")
        return expression if output.parse_value(rf"\boxed{{{expression}}}") else None


class MathAccuracy(Metric):
    item_fields = ("gold", "input")
    defines_correct = True

    def score_item(self, item: Item) -> float:
        return float(_get_checker().is_equivalent(item.prediction, item.gold, item.input))


@cache
def _get_checker() -> EquivalenceChecker:
    """All datasets share one subprocess and its cache."""
    return EquivalenceChecker(SymbolicComparator())


def _parse_gold_expression(value: str) -> str:
    r"""Return the content of a worked solution's last `\boxed{}`, or else `value` itself."""
    if unbraced := re.search(r"\\boxed +([^\s{$]+)\s*\$[^$]*$", value):
        return unbraced[1]
    openings = list(_BOX_OPENING.finditer(value))
    if not openings:
        if len(_PROSE.findall(value)) > 2:
            raise ValueError(
                f"{value!r:.80} is prose without a \\boxed{{}} answer; "
                "set the dataset's `extract`, or choose another `gold` column"
            )
        return value
    start, depth = openings[-1].end(), 1
    for brace in re.compile(r"\\.|[{}]").finditer(value, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0 and (content := value[start : brace.start()].strip()):
            return content
        if depth == 0:
            break
    raise ValueError(f"the last \\boxed{{}} of {value[-80:]!r} is empty or unclosed")
