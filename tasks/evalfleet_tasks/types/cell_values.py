"""Values as spreadsheets and data frames export them."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

_CONTAINER = re.compile(r"\s*(\[.*\]|\{.*\}|array\(\[.*\))\s*", re.DOTALL)
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# A token that ends an element, and the whitespace after it if another element follows directly.
_ELEMENT_END = re.compile(rf"""({_STRING}|[\w.]++|[\]}})])(\s++(?=[\w'"\[{{.]|-[\d.]))?""")
_MISSING_VALUE_NAMES = ("nan", "NaN", "null")
_NUMPY_CONSTRUCTOR = re.compile(r"list|(np\.)?array|np\.(str_|bool_?|u?int\d+|float\d+)")


def strip_zero_decimals(value: str) -> str:
    """Return `1` for `1.0` or `1,00`."""
    return re.sub(r"(?<=\d)[.,]0+$", "", value)


def parse_list(value: Any) -> list[Any] | None:
    """Return `value` as a list, also if a CSV cell holds it as text. None if it is no list."""
    parsed = parse_container(value)
    return parsed if isinstance(parsed, list) else None


def parse_container(value: Any) -> Any:
    """Parse text that is a list or mapping in the notation of JSON, Python or NumPy.

    Any other value is returned unchanged. Raises ValueError if the elements are ambiguous, or if
    NumPy abbreviated them.
    """
    if not isinstance(value, str) or not _CONTAINER.fullmatch(value):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    # NumPy writes no commas, and Python would concatenate such adjacent strings.
    source = _ELEMENT_END.sub(lambda match: match[1] + ("," if match[2] else ""), value.strip())
    try:
        with warnings.catch_warnings(action="ignore"):  # invalid escape sequences
            parsed = _evaluate_literal(ast.parse(source, mode="eval").body)
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        return value
    if isinstance(parsed, list):
        if parsed == [...]:  # an omission in a quotation
            return value
        _check_list_notation(value, parsed, has_added_commas=source != value.strip())
    return parsed


def _check_list_notation(text: str, elements: list[Any], has_added_commas: bool) -> None:
    if ... in elements:
        raise ValueError(f"the list {text:.80} is abbreviated with `...`; save it as JSON")
    is_flat = not any(isinstance(element, list | dict) for element in elements)
    if has_added_commas and is_flat and "," in re.sub(_STRING, "", text):
        raise ValueError(f"the list {text:.80} lacks some of its commas; save it as JSON")


def _evaluate_literal(node: ast.expr | None) -> Any:
    """Extend `ast.literal_eval` to `nan`, `array([1], dtype=int32)` and `np.int64(1)`."""
    match node:
        case ast.List(elements) | ast.Tuple(elements):
            return [_evaluate_literal(element) for element in elements]
        case ast.Dict(keys, values):
            return {
                str(_evaluate_literal(key)): _evaluate_literal(value)
                for key, value in zip(keys, values, strict=True)
            }
        case ast.Name(name) if name in _MISSING_VALUE_NAMES:
            return None
        case ast.Call(function, [argument]) if _NUMPY_CONSTRUCTOR.fullmatch(ast.unparse(function)):
            return _evaluate_literal(argument)
        case ast.Constant() | ast.UnaryOp():
            return ast.literal_eval(node)
    raise ValueError("not a literal")
