"""The configuration of a task: its type, metrics and type-specific keys.

This module imports a higher layer, the one exception to the layer contract: the task types define
which values of `type` and which keys are valid, and `Task(...)` must validate them regardless of
what its caller has imported. The import is lazy because the registry imports this module.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from evalfleet_schemas.config.base import (
    SCALAR_SCHEMA,
    ConfigModel,
    JsonSchemaAlternatives,
    NonEmptyText,
    OneOrMany,
    RegexPattern,
    validate_distinct,
)
from evalfleet_schemas.config.metric_declaration import MetricDeclaration
from evalfleet_schemas.config.model import ModelOrId
lazy from evalfleet_tasks import registry

BERTSCORE = "bertscore"


def _add_task_type_enum(schema: dict[str, Any]) -> None:
    schema["enum"] = sorted(registry.TASK_TYPES)


Labels = Annotated[
    dict[
        NonEmptyText, Annotated[OneOrMany[NonEmptyText], JsonSchemaAlternatives({"type": "null"})]
    ],
    JsonSchemaAlternatives({"type": "array", "items": SCALAR_SCHEMA}),
]


class Task(ConfigModel):
    """How replies are parsed and scored against the gold values."""

    type: str = Field(json_schema_extra=_add_task_type_enum)
    metrics: OneOrMany[str] | None = Field(None, description="The first one ranks the cells.")
    extract: RegexPattern | None = Field(None, description="Read only this part of each reply.")
    parser: str | None = Field(None, description="A plugin function that reads each reply first.")
    extractor: ModelOrId | None = Field(
        None, description="A model that reads the replies that the rules leave unparsed."
    )
    labels: Labels | str = Field(
        {}, description="Each gold value with the wordings that mean it; or a list; or a file."
    )
    descriptions: dict[NonEmptyText, str] = Field(
        {}, description="Label descriptions, for use in prompts."
    )
    positive: NonEmptyText | None = Field(
        None, description="The label whose precision, recall and F1 are reported."
    )
    multi_select: bool = Field(
        False, description="Read replies as sets of options. Implied by a gold value with several."
    )
    shuffle: bool = Field(False, description="Reorder each item's options, by seed.")
    method: Literal["generate", "likelihood"] = Field(
        "generate", description="`likelihood` picks the option with the highest log-probability."
    )
    tolerance: float = Field(0, ge=0, lt=1, description="The maximum relative error accepted.")
    range: tuple[float, float] | None = Field(
        None, description="The lowest and the highest value of a rating scale."
    )
    partial: bool = Field(False, description="Score a reply truncated at the token limit.")
    json_schema: dict[str, JsonValue] | None = Field(None, alias="schema")
    structured: bool = Field(True, description="Request the provider's structured output.")
    # By metric name. `Scorer` sets it from the plugins, and the manifest stores it.
    plugin_metrics: SkipJsonSchema[dict[str, MetricDeclaration] | None] = None

    @field_validator("type")
    @classmethod
    def _validate_type(cls, name: str) -> str:
        known_names = sorted(registry.TASK_TYPES)
        if name.lower() not in known_names:
            *others, last = map(repr, known_names)
            raise ValueError(f"should be {', '.join(others)} or {last}, not {name!r:.80}")
        return name.lower()

    @field_validator("labels", mode="before")
    @classmethod
    def _add_default_wordings(cls, labels: Any) -> Any:
        if isinstance(labels, list):
            labels = dict.fromkeys(validate_distinct([str(label) for label in labels]))
        if isinstance(labels, dict):
            return {label: wordings or [label] for label, wordings in labels.items()}
        return labels

    @model_validator(mode="after")
    def _validate_type_specific_keys(self) -> Self:
        task_types = registry.TASK_TYPES
        for key, field in Task.model_fields.items():
            owners = [name for name, owner in task_types.items() if key in owner.config_keys]
            if owners and self.type not in owners and getattr(self, key) != field.default:
                raise ValueError(f"`{field.alias or key}` is for {' and '.join(owners)} tasks only")
        task_types[self.type].validate_config(self)
        return self

    @property
    def label_wordings(self) -> dict[str, list[str]]:
        assert isinstance(self.labels, dict), "the file of labels has not been read"
        return self.labels

    @property
    def metric_names(self) -> list[str]:
        """The names of the metrics to report. The first one ranks the cells."""
        return self.metrics or list(registry.TASK_TYPES[self.type].get_default_metrics(self))

    @property
    def builtin_metrics(self) -> tuple[str, ...]:
        """The names of all built-in metrics of this task's type."""
        return tuple(registry.METRICS[self.type])
