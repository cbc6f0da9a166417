"""The configuration of a model: its id, request parameters, rate limits and price."""

import math
import re
from collections.abc import Sequence
from itertools import product
from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, PositiveFloat, PositiveInt, field_validator, model_validator

from evalfleet_schemas.config.base import (
    ConfigModel,
    JsonSchemaAlternatives,
    NonEmptyText,
    OneOrMany,
)
from evalfleet_schemas.price import Price

_MAX_VARIATIONS = 1000
_RESERVED_PARAMS = {
    "model": "the model is set by `id`",
    "messages": "the messages come from `prompts`",
    "system": "put the system message in the prompt",
    "stream": "replies are not streamed",
    "api_key": "keys come from <PROVIDER>_API_KEY, never from an experiment",
    "base_url": "the endpoint comes from <PROVIDER>_BASE_URL, never from an experiment",
}


class Limits(ConfigModel):
    """Rate and concurrency limits of one model, shared by all workers. Rates are per minute."""

    rpm: PositiveFloat | None = None
    tpm: PositiveFloat | None = None
    input_tpm: PositiveFloat | None = None
    output_tpm: PositiveFloat | None = None
    concurrency: PositiveInt | None = Field(None, le=100_000)
    group: NonEmptyText | None = None

    @classmethod
    def merge_strictest(cls, all_limits: Sequence[Self]) -> Self:
        """Return the minimum of each field over those of `all_limits` that set it."""
        merged: dict[str, Any] = {}
        for limits in all_limits:
            for name, value in limits.model_dump(exclude_none=True).items():
                merged[name] = min(merged.get(name, value), value)
        return cls(**merged)


class Model(ConfigModel):
    """A model and the parameters to send it."""

    id: str = Field(description="provider/name")
    params: dict[str, JsonValue] = Field({}, description="Sent unchanged in each request.")
    vary: dict[str, OneOrMany[JsonValue]] = Field({}, description="Parameters that are axes.")
    limits: Limits = Limits()
    price: Price | None = Field(None, description="Dollars per million tokens.")
    prompt_cache: bool = Field(True, description="Mark shared prefixes for the provider's cache.")
    mixed_models: bool = Field(
        False, description="Accept replies from different models, as a router gives."
    )
    train_sizes: OneOrMany[PositiveInt] | None = Field(
        None, description="A baseline's training set sizes."
    )
    timeout: PositiveFloat | None = Field(None, description="Seconds per attempt.")

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_id(cls, value: Any) -> Any:
        return {"id": value} if isinstance(value, str) else value

    @field_validator("id")
    @classmethod
    def _validate_id(cls, id: str) -> str:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*/[^\x00-\x1f]+", id):
            raise ValueError(f"{id!r} is not provider/name, such as ollama/llama3.2")
        return id

    @model_validator(mode="after")
    def _validate_params(self) -> Self:
        if self.train_sizes and not self.is_baseline:
            raise ValueError("`train_sizes` is for baselines; a chat model has `shots`")
        if math.prod(map(len, self.vary.values())) > _MAX_VARIATIONS:
            raise ValueError(f"`vary` makes over {_MAX_VARIATIONS:,} combinations")
        varied_params = [(name, value) for name, values in self.vary.items() for value in values]
        for name, value in (*self.params.items(), *varied_params):
            if name in _RESERVED_PARAMS:
                raise ValueError(f"{name!r} cannot be set: {_RESERVED_PARAMS[name]}")
            if name == "n" and value != 1:
                raise ValueError("only the first of `n` replies would be scored; use `seeds`")
            if name in ("max_tokens", "max_completion_tokens") and not (
                type(value) is int and value > 0
            ):
                raise ValueError(f"{name} must be a positive integer, not {value!r}")
            if name == "temperature" and not (isinstance(value, int | float) and value >= 0):
                raise ValueError(f"temperature must be a non-negative number, not {value!r}")
        return self

    @property
    def is_baseline(self) -> bool:
        return self.id.lower().startswith("baseline/")

    def list_param_variations(self) -> list[dict[str, JsonValue]]:
        """Return each combination of the values in `vary`; one empty dict if there are none."""
        return [
            dict(zip(self.vary, values, strict=True)) for values in product(*self.vary.values())
        ]


ModelOrId = Annotated[Model, JsonSchemaAlternatives({"type": "string"})]
