"""Adapts a JSON Schema to the subset that Anthropic's structured outputs accept.

Objects are closed, `oneOf` becomes `anyOf`, and unsupported constraints move into `description`,
where the model can read them.
"""

import json
from typing import Any, NoReturn

from evalfleet_schemas.errors import InputError

_STRING_FORMATS = (
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "uri", "ipv4", "ipv6", "uuid"),
)
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_IGNORED_KEYWORDS = ("$schema", "$id", "$comment")


def adapt_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Raise InputError, naming the location, if the result would exclude expected replies."""
    try:
        return _adapt_subschema(schema, "#")
    except TypeError:
        _reject("#", "has a keyword whose value is of the wrong type")


def _adapt_subschema(schema: Any, pointer: str) -> dict[str, Any]:
    if not isinstance(schema, dict):
        _reject(pointer, "has no `type`")
    remaining = {name: value for name, value in schema.items() if name not in _IGNORED_KEYWORDS}
    adapted: dict[str, Any] = {}
    for keyword in ("$defs", "definitions"):
        if keyword in remaining:
            adapted[keyword] = _adapt_mapping(remaining.pop(keyword), f"{pointer}/{keyword}")

    combinator = next((keyword for keyword in _COMBINATORS if keyword in remaining), None)
    if "$ref" in remaining:
        if "properties" in remaining:
            _reject(pointer, "has `properties` beside `$ref`")
        adapted["$ref"] = remaining.pop("$ref")
        remaining.pop("type", None)
    elif literals := _pop_literals(remaining):
        adapted |= literals
        remaining.pop("type", None)
    elif combinator and "properties" not in remaining and "items" not in remaining:
        adapted |= _adapt_combinator(remaining, combinator, pointer)
    else:
        adapted |= _adapt_typed_schema(remaining, pointer)

    if "title" in remaining and "$ref" not in adapted:
        adapted["title"] = remaining.pop("title")
    paragraphs = [str(remaining.pop("description"))] if "description" in remaining else []
    if remaining:
        paragraphs.append(json.dumps(remaining, ensure_ascii=False))
    if paragraphs:
        adapted["description"] = "\n\n".join(paragraphs)
    return adapted


def _adapt_mapping(schemas: Any, pointer: str) -> dict[str, Any]:
    if not isinstance(schemas, dict):
        _reject(pointer, "is not a mapping")
    return {name: _adapt_subschema(schema, f"{pointer}/{name}") for name, schema in schemas.items()}


def _pop_literals(remaining: dict[str, Any]) -> dict[str, Any]:
    """Remove and return `enum` and `const`, which are supported for scalars only."""
    literals = {}
    values = remaining.get("enum")
    if isinstance(values, list) and values and all(map(_is_scalar, values)):
        literals["enum"] = remaining.pop("enum")
    if "const" in remaining and _is_scalar(remaining["const"]):
        literals["const"] = remaining.pop("const")
    return literals


def _is_scalar(value: object) -> bool:
    return not isinstance(value, dict | list)


def _adapt_combinator(remaining: dict[str, Any], keyword: str, pointer: str) -> dict[str, Any]:
    inherited = {"type": remaining.pop("type")} if "type" in remaining else {}
    branches = []
    for index, branch in enumerate(remaining.pop(keyword)):
        if isinstance(branch, dict):
            branch = inherited | branch
        branches.append(_adapt_subschema(branch, f"{pointer}/{keyword}/{index}"))
    if keyword != "allOf":
        return {"anyOf": branches}
    if sum("properties" in branch or "$ref" in branch for branch in branches) > 1:
        _reject(pointer, "combines several objects with `allOf`")  # closed, they exclude each other
    return {"allOf": branches}


def _adapt_typed_schema(remaining: dict[str, Any], pointer: str) -> dict[str, Any]:
    if "type" in remaining:
        schema_type = remaining.pop("type")
    elif "properties" in remaining:
        schema_type = "object"
    elif "items" in remaining:
        schema_type = "array"
    else:
        _reject(pointer, "has no `type`")
    types = schema_type if isinstance(schema_type, list) else [schema_type]
    adapted = {"type": schema_type}
    if "object" in types:
        adapted |= _adapt_object(remaining, pointer)
    if "array" in types:
        if isinstance(remaining.get("items"), dict) and "prefixItems" not in remaining:
            adapted["items"] = _adapt_subschema(remaining.pop("items"), f"{pointer}/items")
        if remaining.get("minItems") in (0, 1):
            adapted["minItems"] = remaining.pop("minItems")
    if "string" in types and remaining.get("format") in _STRING_FORMATS:
        adapted["format"] = remaining.pop("format")
    return adapted


def _adapt_object(remaining: dict[str, Any], pointer: str) -> dict[str, Any]:
    properties = _adapt_mapping(remaining.pop("properties", {}), f"{pointer}/properties")
    is_closed = remaining.pop("additionalProperties", True) is False
    if "patternProperties" in remaining or not (properties or is_closed):
        _reject(pointer, "is an object whose keys are not all listed in `properties`")

    expected_names = set(remaining.get("required", ()))
    for keyword in _COMBINATORS:
        for branch in remaining.get(keyword, ()):
            if not isinstance(branch, dict) or "$ref" in branch:
                _reject(pointer, f"extends its `properties` through `{keyword}`")
            expected_names.update(branch.get("properties", ()), branch.get("required", ()))
    if missing_names := sorted(expected_names - properties.keys()):
        _reject(pointer, f"does not list {missing_names[0]!r} in its own `properties`")

    adapted = {"properties": properties, "additionalProperties": False}
    if "required" in remaining:
        adapted["required"] = remaining.pop("required")
    return adapted


def _reject(pointer: str, problem: str) -> NoReturn:
    raise InputError(
        f"Anthropic's structured outputs cannot express this JSON Schema: {pointer} {problem}; "
        "change the schema, or set `structured: false` in the task and describe it in the prompt"
    )
