"""Result sizes of the template operations that can allocate far more than their arguments hold.

Each estimator has its operation's signature, and runs before it.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from evalfleet_scheduler.prompts.render_budget import (
    ELEMENT_SIZE,
    check_integer_bits,
    current_budget,
)

_PRINTF_FIELD = re.compile(r"%(?:\((.*?)\)+)?[-#0 +]*(\*|\d*)(?:\.(\*|\d*))?.", re.DOTALL)


def _measure_size(value: Any) -> int:
    return current_budget.get().measure_size(value)


def estimate_printf(template: Any, values: Any) -> int:
    if isinstance(template, bytes):
        template = template.decode("latin-1")
    size = len(template)
    for field in _PRINTF_FIELD.finditer(template):
        current_budget.get().check_deadline()
        key, *widths = field.groups()
        if key is not None and isinstance(values, Mapping):
            size += _measure_size(values.get(key, values))
        for width in widths:
            if width == "*" and isinstance(values, tuple):
                size += max((abs(value) for value in values if isinstance(value, int)), default=0)
            elif width and width != "*":
                size += int(width)
    return size


def _estimate_format(value: Any, /, *arguments: Any, **keywords: Any) -> int:
    return estimate_printf(str(value), keywords or arguments)


def _estimate_padding(value: Any, width: int = 0, *_: Any) -> int:
    return width


def _estimate_to_bytes(value: Any, length: int = 1, *_: Any, **__: Any) -> int:
    return length


def _estimate_expandtabs(text: Any, tabsize: int = 8) -> int:
    return int(text.count("\t" if isinstance(text, str) else b"\t")) * tabsize


def _estimate_replace(text: Any, old: Any, new: Any, count: int | None = None) -> int:
    match_count = text.count(old)
    if count is not None and count >= 0:
        match_count = min(match_count, count)
    return int(len(text) + match_count * (len(new) - len(old)))


def _estimate_replace_filter(s: Any, old: Any, new: Any, count: int | None = None) -> int:
    return _estimate_replace(str(s), str(old), str(new), count)


def _estimate_translate(text: Any, table: Any, *_: Any, **__: Any) -> int:
    if isinstance(text, bytes):
        return len(text)
    replacements = table.items() if isinstance(table, dict) else enumerate(table)
    size = len(text)
    for code_point, replacement in replacements:
        if isinstance(code_point, int) and isinstance(replacement, str) and len(replacement) > 1:
            current_budget.get().check_deadline()
            size += text.count(chr(code_point)) * len(replacement)
    return size


def _estimate_join(separator: Any, parts: list[Any]) -> int:
    return len(separator) * len(parts) + sum(map(current_budget.get().measure_size, parts))


def _estimate_join_filter(value: list[Any], d: Any = "", attribute: Any = None) -> int:
    if attribute is not None:  # only a part of each element is output
        return len(str(d)) * len(value) + (_measure_size(value) if len(value) > 100 else 0)
    return _estimate_join(str(d), value)


def _get_indent_width(indent: int | str | None) -> int:
    return len(indent) if isinstance(indent, str) else indent or 0


def _estimate_indent(s: Any, width: int | str = 4, *_: Any, **__: Any) -> int:
    return (len(str(s).splitlines()) + 1) * _get_indent_width(width)


def _estimate_tojson(value: Any, indent: int | str | None = None) -> int:
    def count_indents(node: Any, depth: int) -> int:
        children = node.values() if isinstance(node, dict) else node
        if not isinstance(node, dict | list | tuple):
            return depth
        return 2 * depth + sum(count_indents(child, depth + 1) for child in children)

    width = _get_indent_width(indent)
    return width * (1 + count_indents(value, 0)) if width else 0


def _estimate_wordwrap(
    s: Any,
    width: int = 79,
    break_long_words: bool = True,
    wrapstring: str | None = None,
    break_on_hyphens: bool = True,
) -> int:
    line_count = 2 * len(s) // max(width, 1) + len(s.splitlines())
    return int(line_count * len(wrapstring or "\n"))


def _estimate_urlize(value: Any, *arguments: Any, **keywords: Any) -> int:
    return str(value).count(".") * _measure_size([*arguments, *keywords.values()])


def _estimate_batch(value: Any, linecount: int, fill_with: Any = None) -> int:
    return 0 if fill_with is None else linecount * (ELEMENT_SIZE + _measure_size(fill_with))


def _estimate_slice(value: Any, slices: int, fill_with: Any = None) -> int:
    return slices * (ELEMENT_SIZE + _measure_size(fill_with))


def _estimate_round(value: Any, precision: int = 0, method: str = "common") -> int:
    check_integer_bits(3 * abs(precision or 0))  # it computes 10 ** precision
    return 0


METHOD_ESTIMATORS: dict[str, Callable[..., int]] = {
    "center": _estimate_padding,
    "ljust": _estimate_padding,
    "rjust": _estimate_padding,
    "zfill": _estimate_padding,
    "expandtabs": _estimate_expandtabs,
    "join": _estimate_join,
    "replace": _estimate_replace,
    "to_bytes": _estimate_to_bytes,
    "translate": _estimate_translate,
}
FILTER_ESTIMATORS: dict[str, Callable[..., int]] = {
    "batch": _estimate_batch,
    "center": _estimate_padding,
    "format": _estimate_format,
    "indent": _estimate_indent,
    "join": _estimate_join_filter,
    "replace": _estimate_replace_filter,
    "round": _estimate_round,
    "slice": _estimate_slice,
    "tojson": _estimate_tojson,
    "urlize": _estimate_urlize,
    "wordwrap": _estimate_wordwrap,
}
