"""`Experiment`, the root model of the experiment file."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    field_validator,
    model_validator,
)

from evalfleet_schemas.config.base import ConfigModel, NonEmptyText, OneOrMany
from evalfleet_schemas.config.dataset import Dataset
from evalfleet_schemas.config.model import Limits, Model, ModelOrId
from evalfleet_schemas.config.prompt import Prompt
from evalfleet_schemas.config.step import SelectionConfig, Step, StepName
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import format_suggestion


class ReportTableConfig(ConfigModel):
    """A table of the report, with reference scores beside the run's."""

    datasets: OneOrMany[NonEmptyText] | None = None
    shots: OneOrMany[NonNegativeInt] | None = None
    metrics: OneOrMany[str] | None = None
    baselines: bool = True


class Experiment(ConfigModel):
    """A grid of datasets, models, prompts, shots and seeds."""

    name: NonEmptyText
    task: Task | None = None
    datasets: dict[NonEmptyText, Dataset] = Field(min_length=1)
    prompts: dict[NonEmptyText, Prompt] = {}
    models: dict[NonEmptyText, ModelOrId] = {}
    steps: dict[StepName, Step] = Field({}, description="Each is `steps.NAME` in templates.")
    select: dict[NonEmptyText, SelectionConfig] = Field(
        {}, description="Cells that select the best of other cells."
    )
    shots: OneOrMany[Annotated[NonNegativeInt, Field(le=10_000)]] = [0]
    seeds: OneOrMany[Annotated[NonNegativeInt, Field(lt=2**63)]] = [1]
    examples: OneOrMany[Literal["random", "first", "similar", "errors"]] = Field(
        ["random"], description="How examples are chosen."
    )
    threshold: OneOrMany[Literal["none", "fitted"]] = Field(
        ["none"],
        description="`fitted` decides by label probability, at a cutoff fitted on the pool.",
    )

    references: NonEmptyText | None = Field(None, description="A file of external scores.")
    tables: dict[NonEmptyText, ReportTableConfig] = {}

    @classmethod
    def build_file_schema(cls) -> dict[str, Any]:
        """Return the JSON Schema for editors. A file with `extends` may omit required keys."""
        schema = cls.model_json_schema()
        definitions = schema.pop("$defs")
        return {"$defs": definitions, "anyOf": [schema, {"required": ["extends"]}]}

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if not re.fullmatch(r'(?!\.)[^\x00-\x1f/\\:*?"<>|]{1,80}', name):
            raise ValueError(
                'must be a directory name of up to 80 characters, with none of /\\:*?"<>|'
            )
        return name

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        for name, dataset in self.datasets.items():
            if not (dataset.task or self.task):
                raise ValueError(f"`task` is missing, here and in dataset {name!r}")
        dataset_names = {title: table.datasets or [] for title, table in self.tables.items()}
        for title, selection in self.select.items():
            if selection.source:
                dataset_names[title] = [selection.source]
        for title, names in dataset_names.items():
            for name in names:
                if name not in self.datasets:
                    hint = format_suggestion(name, self.datasets)
                    raise ValueError(f"{title!r} has no dataset {name!r}; {hint}")
        return self

    @model_validator(mode="after")
    def _validate_extractors(self) -> Self:
        if any(model.vary or model.is_baseline for model in self.extractors):
            raise ValueError("`task.extractor` must be one chat model: no baseline and no `vary`")
        return self

    @property
    def extractors(self) -> list[Model]:
        tasks = [self.get_task(name) for name in self.datasets]
        return [task.extractor for task in tasks if task.extractor]

    @property
    def judge_names(self) -> list[str]:
        return [name for name, step in self.steps.items() if step.is_judge]

    def resolve_limits(self, model: Model) -> Limits:
        """Return the strictest limits of all models with `model`'s id or in its limit group."""
        steps = [nested for step in self.steps.values() for nested in step.iter_nested_steps()]
        step_models = [step.model for step in steps if step.model]
        all_models = [model, *self.models.values(), *step_models, *self.extractors]
        same_id_limits = [other.limits for other in all_models if other.id == model.id]
        group = Limits.merge_strictest(same_id_limits).group
        shared_limits = [
            other.limits
            for other in all_models
            if other.id == model.id or (group and other.limits.group == group)
        ]
        return Limits.merge_strictest(shared_limits)

    def get_task(self, dataset: str) -> Task:
        task = self.datasets[dataset].task or self.task
        assert task is not None
        return task

    def get_prompts(self, dataset: str) -> dict[str, Prompt]:
        return self.datasets[dataset].prompts or self.prompts
