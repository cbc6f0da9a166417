import copy

import pytest
from anthropic import transform_schema
from hypothesis import given
from hypothesis import strategies as st

from evalfleet_backends.http.apis.anthropic_schema import adapt_schema
from evalfleet_schemas.errors import InputError

STRING = {"type": "string"}
OBJECT = {"type": "object", "properties": {"a": STRING}}
SCALAR_SCHEMAS = st.sampled_from(
    [
        {"type": "integer", "minimum": 1, "title": "Count"},
        {"type": "string", "format": "date"},
        {"type": ["string", "null"], "format": "phone", "maxLength": 9},
        {"type": "string", "enum": ["a", "b"]},
        {"const": 3},
        {"$ref": "#/$defs/item"},
    ]
)
SCHEMAS = st.recursive(
    SCALAR_SCHEMAS,
    lambda children: st.one_of(
        children.map(lambda schema: OBJECT | {"properties": {"minimum": schema, "oneOf": STRING}}),
        children.map(lambda schema: OBJECT | {"properties": {"b": schema}, "required": ["b"]}),
        children.map(lambda schema: {"type": "array", "items": schema, "minItems": 1}),
        children.map(lambda schema: {"type": "array", "items": schema, "minItems": 2}),
        children.map(lambda schema: {"oneOf": [schema, STRING]}),
        children.map(lambda schema: {"allOf": [schema]}),
    ),
    max_leaves=4,
)


def mask_descriptions(value):
    if isinstance(value, list):
        return [mask_descriptions(item) for item in value]
    if isinstance(value, dict):
        return {k: "" if k == "description" else mask_descriptions(v) for k, v in value.items()}
    return value


@given(SCHEMAS)
def test_adapted_schema_matches_sdk_and_input_is_unchanged(schema):
    schema = schema | {"$defs": {"item": OBJECT}}
    original = copy.deepcopy(schema)
    assert mask_descriptions(adapt_schema(schema)) == mask_descriptions(transform_schema(original))
    assert schema == original


def test_unsupported_constraints_move_into_the_description():
    adapted = adapt_schema({"type": "integer", "description": "Age", "minimum": 0})
    assert adapted == {"type": "integer", "description": 'Age\n\n{"minimum": 0}'}


def test_an_omitted_type_is_inferred_or_inherited():
    closed = OBJECT | {"additionalProperties": False}
    assert adapt_schema({"properties": {"a": STRING}}) == closed
    assert adapt_schema(STRING | {"oneOf": [{"format": "date"}]}) == {
        "anyOf": [STRING | {"format": "date"}]
    }


@pytest.mark.parametrize(
    "schema",
    [
        {},
        True,
        {"type": "object"},
        {"type": "object", "additionalProperties": STRING},
        OBJECT | {"required": ["b"]},
        OBJECT | {"oneOf": [{"properties": {"b": STRING}}]},
        {"allOf": [OBJECT, {"properties": {"b": STRING}}]},
    ],
)
def test_a_schema_whose_adaptation_would_exclude_expected_replies_is_rejected(schema):
    with pytest.raises(InputError, match=r"#/properties/field .*structured: false"):
        adapt_schema({"type": "object", "properties": {"field": schema}})
