"""Symbolic comparison through math-verify. Unbounded in time and memory: run it in the worker."""

import re
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify.grader import (
    is_assignment_relation,
    is_equation,
    should_treat_as_complex,
    take_first_relation,
    take_last_relation,
    verify,
)

# math-verify's unit removal would turn the expressions `2t` and `x + 3c` into `2` and `x + 3`.
_NORMALIZATION = NormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none"
)
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_ADJACENT_NUMBERS = re.compile(r"(?<![\w^])(?<!frac )\d+ \d")
_TRIGONOMETRIC_FUNCTION = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)")
_PRINTED_FLOAT = re.compile(r"\.0*[1-9]\d{11}")
_PRINTED_FLOAT_TOLERANCE = 1e-11
_EXACT_TOLERANCE = 1e-80
_EVALUATION_DIGITS = 100


def compare_symbolically(prediction: str, gold: str) -> bool:
    """Return whether both normalized LaTeX strings parse, whole, to equivalent expressions."""
    if prediction.count("'") != gold.count("'"):  # the parser drops the prime of f'(x)
        return False
    predicted, expected = _parse_latex(prediction), _parse_latex(gold)
    if predicted is None or expected is None:
        return False
    if is_equation(predicted) and not is_equation(expected):
        predicted = _get_stated_value(predicted)
    elif is_assignment_relation(expected) and not is_equation(predicted):
        expected = _get_stated_value(expected)
    if predicted is None:
        return False

    # math-verify treats any two sufficiently small values as equal, so compare numbers relatively.
    is_float = _PRINTED_FLOAT.search(prediction) or _PRINTED_FLOAT.search(gold)
    tolerance = _PRINTED_FLOAT_TOLERANCE if is_float else _EXACT_TOLERANCE
    difference = _get_relative_difference(predicted, expected)
    if difference is not None and difference > tolerance:
        return False
    if difference is not None and is_float:
        return True
    return _verify(predicted, expected)


def _verify(predicted: Any, expected: Any) -> bool:
    return bool(verify(expected, predicted, allow_set_relation_comp=True, timeout_seconds=None))


@lru_cache(maxsize=1024)
def _parse_latex(source: str) -> Any:
    """Return None for a syntax error. `math_verify.parse` would fall back to a fragment."""
    if _ADJACENT_NUMBERS.search(source):  # the parser would add them, like a mixed number
        return None
    # Exact fractions, because math-verify rounds decimals to six places before comparing them.
    source = re.sub(r"(?<![\d.])(\d*)\.(\d+)(?![\d.])", _format_as_fraction, source)
    source = source.replace(r"\%", r"\cdot\frac{1}{100}")
    try:
        return latex2sympy(
            source,
            is_real=not should_treat_as_complex(source),
            convert_degrees=bool(_TRIGONOMETRIC_FUNCTION.search(source)),
            normalization_config=_NORMALIZATION,
            conversion_config=_CONVERSION,
        )
    except Exception:  # the parser raises plain `Exception`
        return None


def _format_as_fraction(decimal: re.Match[str]) -> str:
    whole, fraction = decimal.groups()
    numerator = (whole + fraction).lstrip("0") or "0"
    return rf"\frac{{{numerator}}}{{{10 ** len(fraction)}}}"


def _get_stated_value(equation: Any) -> Any:
    """Return 3 for `x = 3` or `1 + 2 = 3`, and None for `2x + 1 = 3`, which states no value."""
    left, right = take_first_relation(equation).lhs, take_last_relation(equation).rhs
    is_function_value = isinstance(left, sympy.core.function.AppliedUndef)
    if is_assignment_relation(equation) or is_function_value or _verify(left, right):
        return right
    return None


def _get_relative_difference(predicted: Any, expected: Any) -> float | None:
    """Return None unless both expressions evaluate to finite, nonzero numbers."""
    values = []
    for expression in (predicted, expected):
        if not isinstance(expression, sympy.Expr) or expression.free_symbols:
            return None
        try:
            value = expression.doit().evalf(_EVALUATION_DIGITS, strict=True)
        except ArithmeticError, TypeError, ValueError, AttributeError:
            return None
        if not (value.is_number and value.is_finite):
            return None
        values.append(value)
    scale = max(abs(value) for value in values)
    return float(abs(values[0] - values[1]) / scale) if scale else None
