"""The base class and the field types that all configuration models share."""

import re
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    WithJsonSchema,
    model_validator,
)

from evalfleet_schemas.errors import format_suggestion

T = TypeVar("T")


class UnknownKeyError(ValueError):
    def __init__(self, key: str, hint: str) -> None:
        super().__init__(f"unknown key; {hint}")
        self.key = key


class ConfigModel(BaseModel):
    """An immutable section of the experiment file, which rejects unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        valid_keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in value:
            if key not in valid_keys and key not in cls.model_fields:
                raise UnknownKeyError(str(key), format_suggestion(str(key), valid_keys))
        return value


class JsonSchemaAlternatives:
    """An annotation that adds to a field's JSON Schema the other forms its validator accepts."""

    def __init__(self, *schemas: dict[str, Any]) -> None:
        self._schemas = schemas

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: GetJsonSchemaHandler) -> Any:
        return {"anyOf": [handler(core_schema), *self._schemas]}


def validate_distinct[T](values: list[T]) -> list[T]:
    seen: set[str] = set()
    for value in map(repr, values):
        if value in seen:
            raise ValueError(f"{value} is listed twice")
        seen.add(value)
    return values


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple | range) or value is None else [value]


def _validate_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return pattern


SCALAR_SCHEMA = {"type": ["string", "number", "boolean"]}  # `1` and `true` are read as text
NonEmptyText = Annotated[str, Field(min_length=1), WithJsonSchema(SCALAR_SCHEMA)]
RegexPattern = Annotated[str, AfterValidator(_validate_regex)]
OneOrMany = Annotated[
    list[T],
    Field(min_length=1),
    BeforeValidator(_wrap_in_list),
    AfterValidator(validate_distinct),
    JsonSchemaAlternatives(SCALAR_SCHEMA),
]
