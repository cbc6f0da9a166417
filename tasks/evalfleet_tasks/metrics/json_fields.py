"""Metrics of JSON answers: field-by-field comparison, and validity against the schema."""

import json
import re
from collections.abc import Callable
from typing import Any

lazy from jsonschema import Draft202012Validator, SchemaError
lazy from referencing import Registry
lazy from referencing.exceptions import Unresolvable
lazy from referencing.jsonschema import DRAFT202012

from evalfleet_tasks.protocols import Item, Metric
lazy from evalfleet_tasks.metrics.json_matching import (
    Scalar,
    compute_field_accuracy,
    is_empty_object,
    normalize_keys,
)


class FieldAccuracy(Metric):
    """The mean score of the gold value's fields. A list is one field, with partial credit."""

    def score_item(self, item: Item) -> float:
        return compute_field_accuracy(json.loads(item.prediction), json.loads(item.gold))


class JsonExactMatch(Metric):
    defines_correct = True

    def score_item(self, item: Item) -> float:
        return float(are_values_equal(json.loads(item.prediction), json.loads(item.gold)))


class SchemaValidity(Metric):
    item_fields = ()

    def prepare(self) -> None:
        self._is_valid = compile_schema(self.task.json_schema or {})

    def score_item(self, item: Item) -> float:
        return float(self._is_valid(item.prediction))


def compile_schema(schema: dict[str, Any]) -> Callable[[str], bool]:
    """Return a validator of JSON text. Raises ValueError for an invalid schema or `$ref`."""
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"not a JSON Schema, at {error.json_path}: {error.message}") from None
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    for reference in re.findall(r'"\$ref": "([^"]*)"', json.dumps(schema, ensure_ascii=False)):
        try:
            resolver.lookup(reference)
        except Unresolvable:
            raise ValueError(
                f"the $ref {reference!r} points to nothing inside the schema"
            ) from None
    validator = Draft202012Validator(schema, registry=Registry())  # never fetches a `$ref`
    return lambda text: bool(validator.is_valid(json.loads(text)))


def are_values_equal(predicted: Any, expected: Any) -> bool:
    """Ignore letter case and Unicode form, and let a spreadsheet's `"12.50"` equal 12.5."""
    if expected == {}:
        return is_empty_object(predicted)
    if isinstance(expected, dict):
        if not isinstance(predicted, dict):
            return False
        predicted, expected = normalize_keys(predicted), normalize_keys(expected)
        keys = predicted.keys() | expected.keys()
        return all(are_values_equal(predicted.get(key), expected.get(key)) for key in keys)
    if isinstance(expected, list):
        if not isinstance(predicted, list) or len(predicted) != len(expected):
            return False
        return all(map(are_values_equal, predicted, expected, strict=True))
    return Scalar.from_value(predicted, False).matches(Scalar.from_value(expected, True))
