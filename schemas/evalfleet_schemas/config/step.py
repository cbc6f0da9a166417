"""The `steps` and `select` sections of an experiment."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, PositiveInt, field_validator, model_validator

from evalfleet_schemas.config.base import (
    SCALAR_SCHEMA,
    ConfigModel,
    JsonSchemaAlternatives,
    NonEmptyText,
    validate_distinct,
)
from evalfleet_schemas.config.model import ModelOrId
from evalfleet_schemas.config.prompt import Prompt
from evalfleet_schemas.config.task import Task

REPLY_STEP = "reply"  # the implicit step that sends the experiment's `prompts` to its `models`
ANSWER_STEP = "answer"  # the step whose output is scored; without one, `reply` is scored


class StepKeys(NamedTuple):
    """The keys that a step of one kind takes, besides the key that selects the kind."""

    allowed: tuple[str, ...] = ()
    required: tuple[str, ...] = ()  # a subset of `allowed`


_SPAN_KEYS = StepKeys(("model", "query", "unit", "top", "above", "order"), required=("model",))
_COMMON_KEYS = ("when", "otherwise", "use")
# By the key that selects the kind. Each but `variants` is implemented in the scheduler's
# `steps.registry.STEP_KINDS`.
KEYS_BY_KIND = {
    "text": StepKeys(),
    "prompt": StepKeys(("model", "task", "scale")),
    "rubric": StepKeys(("model", "scale"), required=("model",)),
    "rank": _SPAN_KEYS,
    "extract": _SPAN_KEYS,
    "classify": StepKeys(("model", "label"), required=("model", "label")),
    "by": StepKeys(("cases",), required=("cases",)),
    "variants": StepKeys(),
}


def _validate_step_name(name: str) -> str:
    if not re.fullmatch(r"(?!\d|_)\w{1,40}", name):
        raise ValueError("a step's name starts with a letter, and has only letters, digits and _")
    if name == REPLY_STEP:
        raise ValueError("this name is reserved for the reply to the experiment's `prompts`")
    return name


def _merge_shared_keys(variant: Any, step: dict[str, Any]) -> Any:
    """Return a raw variant, with the keys beside `variants` in `step` that suit its kind."""
    variant = {"text": variant} if isinstance(variant, str) else variant or {}
    if not isinstance(variant, dict):
        return variant  # validation rejects it
    excluded_keys = {"variants"}
    if kind := next((kind for kind in KEYS_BY_KIND if variant.get(kind)), None):
        excluded_keys.update(KEYS_BY_KIND, *(keys.allowed for keys in KEYS_BY_KIND.values()))
        excluded_keys.difference_update(KEYS_BY_KIND[kind].allowed)
    return {key: value for key, value in step.items() if key not in excluded_keys} | variant


StepName = Annotated[str, AfterValidator(_validate_step_name)]
VerdictScale = Annotated[
    dict[NonEmptyText, Annotated[float, Field(ge=0, le=1)]],
    Field(min_length=2),
    JsonSchemaAlternatives({"type": "array", "items": SCALAR_SCHEMA}),
]


class Step(ConfigModel):
    """Computes one more value for each item, which templates read as `steps.NAME`."""

    text: NonEmptyText | None = Field(None, description="A template, rendered as the output.")
    prompt: Prompt | None = Field(None, description="The output is a chat model's reply to it.")
    rubric: NonEmptyText | None = Field(None, description="A chat model grades the answer by it.")
    rank: NonEmptyText | None = Field(
        None, description="A text whose lines or sentences are ranked by similarity."
    )
    extract: NonEmptyText | None = Field(
        None, description="A text in which a QA model finds spans."
    )
    classify: NonEmptyText | None = Field(
        None, description="A text whose label a baseline predicts, after training on the pool."
    )
    by: NonEmptyText | None = Field(
        None, description="An expression whose value names one of the cases."
    )
    cases: dict[NonEmptyText, Step] | None = Field(None, min_length=1)
    variants: dict[NonEmptyText, Step] | None = Field(
        None, min_length=1, description="Alternative steps, which form an axis."
    )

    model: ModelOrId | None = Field(None, description="Defaults to the cell's model.")
    task: Task | None = Field(None, description="How the reply is parsed.")
    scale: VerdictScale | None = Field(
        None, description="A judge's verdicts, with scores or worst first."
    )
    label: NonEmptyText | None = Field(
        None, description="An expression that gives the label of a row of the pool."
    )
    query: NonEmptyText = "{{ input }}"
    unit: Literal["line", "sentence"] | None = Field(None, description="The unit of a span.")
    top: PositiveInt | None = Field(None, description="Spans to keep; 1 for `extract`.")
    above: float | None = Field(None, description="Keep only spans with a higher score.")
    order: Literal["score", "text"] = "score"

    when: NonEmptyText | None = Field(
        None, description="An expression; if false, the step is skipped."
    )
    otherwise: str | None = Field(None, description="The output if skipped or empty.")
    use: dict[NonEmptyText, NonEmptyText] = Field(
        {}, description="Fixed values for the axes that it reads."
    )

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: Any) -> Any:
        return {"anyOf": [handler(core), {"type": "string"}]}

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        """Expand a bare template to `text`, and move the keys beside `variants` into them."""
        if isinstance(value, str):
            return {"text": value}
        if not (isinstance(value, dict) and isinstance(value.get("variants"), dict)):
            return value
        variants = value["variants"].items()
        return {"variants": {name: _merge_shared_keys(raw, value) for name, raw in variants}}

    @field_validator("model", mode="before")
    @classmethod
    def _validate_model_id(cls, model: Any) -> Any:
        if isinstance(model, str) and "/" not in model:
            raise ValueError(
                f"give provider/name; for one of `models`, write use: {{model: {model}}}"
            )
        return model

    @field_validator("scale", mode="before")
    @classmethod
    def _expand_scale_list(cls, scale: Any) -> Any:
        """Spread a list of verdicts, worst first, evenly over the scores 0 to 1."""
        if not isinstance(scale, list):
            return scale
        verdicts = validate_distinct([str(verdict) for verdict in scale])
        return {verdict: index / max(1, len(scale) - 1) for index, verdict in enumerate(verdicts)}

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        given_keys = [
            key for key, field in Step.model_fields.items() if getattr(self, key) != field.default
        ]
        kind_keys = [key for key in KEYS_BY_KIND if key in given_keys]
        if len(kind_keys) != 1:
            raise ValueError(f"a step has exactly one of: {', '.join(KEYS_BY_KIND)}")
        (kind_key,) = kind_keys
        for key in given_keys:
            if key not in (kind_key, *KEYS_BY_KIND[kind_key].allowed, *_COMMON_KEYS):
                raise ValueError(f"`{key}` does not go with `{kind_key}`")
        for key in KEYS_BY_KIND[self.kind].required:
            if key not in given_keys:
                subject = "a judge" if self.is_judge else f"`{kind_key}`"
                raise ValueError(f"{subject} needs `{key}`")
        return self

    @model_validator(mode="after")
    def _validate_values(self) -> Self:
        if self.model and self.model.vary:
            raise ValueError("a step's model cannot have `vary`; use `variants`")
        if self.model and self.model.is_baseline and not self.classify:
            raise ValueError("a step's model can be a baseline only with `classify`")
        if self.model and self.classify and (not self.model.is_baseline or self.model.train_sizes):
            raise ValueError(
                "`classify` needs a baseline, such as baseline/tfidf, with no `train_sizes`"
            )
        if self.task and self.task.extractor:
            raise ValueError(
                "`extractor` is for the experiment's or a dataset's task, not a step's"
            )
        if self.is_judge and (self.when or self.otherwise or self.task or self.use):
            raise ValueError("a judge takes no `when`, `otherwise`, `task` or `use`")
        _, *nested_steps = self.iter_nested_steps()
        if any(step.variants or step.is_judge for step in nested_steps):
            raise ValueError(
                "a variant or case cannot be a judge or have `variants`; make it a named step"
            )
        return self

    @property
    def kind(self) -> str:
        """The step's key in `KEYS_BY_KIND`. It is "rubric" for a judge with a `prompt` too."""
        if self.is_judge:
            return "rubric"
        fields = Step.model_fields
        return next(key for key in KEYS_BY_KIND if getattr(self, key) != fields[key].default)

    @property
    def is_judge(self) -> bool:
        """Whether the step's output is a score of the answer, and its name a metric."""
        return bool(self.rubric or self.scale)

    def iter_nested_steps(self) -> Iterator[Step]:
        """Yield this step, and then its variants or cases, recursively."""
        yield self
        for nested_step in (self.variants or self.cases or {}).values():
            yield from nested_step.iter_nested_steps()


class SelectionConfig(ConfigModel):
    """Takes each item's answer from the cell that scored best on other items of its group."""

    by: NonEmptyText | None = Field(None, description="An expression that gives an item's group.")
    folds: int = Field(5, ge=2, le=100, description="The number of cross-validation folds.")
    source: NonEmptyText | None = Field(
        None, alias="from", description="Choose on this dataset instead."
    )
