"""`DatasetContext`: everything that is needed to build one dataset's requests."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from evalfleet_scheduler.config.model_resolver import ModelResolver
from evalfleet_scheduler.config.scorer_factory import ReplyParser, ScorerFactory
from evalfleet_scheduler.config.yaml_loader import ConfigPath
from evalfleet_scheduler.datasets.items import DatasetSplits, Items
from evalfleet_scheduler.prompts.few_shot import FewShotSampler
from evalfleet_scheduler.prompts.renderer import MessageRenderer, PromptTemplate
from evalfleet_scheduler.prompts.template import FieldGetter
from evalfleet_scheduler.prompts.variables import make_field_getters
from evalfleet_schemas.cache_key import make_key_function
from evalfleet_schemas.config.model import Model
from evalfleet_schemas.config.step import REPLY_STEP
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import ExperimentError
from evalfleet_schemas.messages import Message
from evalfleet_schemas.requests import RequestKind, Response
from evalfleet_tasks.registry import get_task_type

if TYPE_CHECKING:
    from evalfleet_scheduler.steps.dependencies import StepDependencies

# "calibration" is the part of the pool on which thresholds are fitted.
type SplitName = Literal["test", "pool", "calibration"]

CALIBRATION_ITEM_COUNT = 200
NO_VARIED_PARAMS = "{}"


class DatasetContext:
    """One dataset's items, task and prompts, with the run's models and parsers.

    The `get_*` attributes are cached, so that cells and seeds share what they have in common.
    """

    def __init__(
        self,
        dependencies: StepDependencies,
        splits: DatasetSplits,
        *,
        max_shots: int,
        model_resolver: ModelResolver,
        scorer_factory: ScorerFactory,
        base_directory: Path,
        fresh_tag: str | None,
        predictions: Mapping[str, Sequence[Response]],
    ) -> None:
        """`predictions` are the responses that `score` has read, by file and then by row."""
        self.dependencies = dependencies
        self.experiment = dependencies.experiment
        self.name = dependencies.dataset_name
        self.config = self.experiment.datasets[self.name]
        self.task = self.experiment.get_task(self.name)
        self.splits = splits
        self.scorer_factory = scorer_factory
        self.base_directory = base_directory
        self.predictions = predictions
        self._model_resolver = model_resolver
        self._fresh_tag = fresh_tag
        self.few_shot_sampler = FewShotSampler(
            self.name,
            splits.pool,
            max_shots,
            get_task_type(self.task).has_labels,
            splits.test_content_hashes,
        )
        self._validated_prompts: set[tuple[SplitName, str, str | None]] = set()

        self.get_items = cache(self._build_items)
        self.get_field_getters = cache(self._build_field_getters)
        self.get_renderer = cache(self._build_renderer)
        self.get_prompt_template = cache(self._build_prompt_template)
        self._get_split = cache(self._select_split)

    @cached_property
    def prediction_parser(self) -> ReplyParser:
        return self.scorer_factory.make_prediction_parser(self.task)

    def register_model(
        self,
        config_path: ConfigPath,
        model: str | Model,
        kind: RequestKind,
        task: Task | None = None,
        varied_json: str = NO_VARIED_PARAMS,
    ) -> str:
        """Register a `ModelBinding` (a model with its request parameters), and return its name.

        `model` is a key of the experiment's `models`, or is defined inline at `config_path`.
        `task`, if given, determines the parameters that its replies need, such as a JSON schema.
        `varied_json` is a JSON object with the cell's value of each parameter in `vary`.
        """
        return self._model_resolver.register_model(
            config_path, model, kind, task, json.loads(varied_json), (self.name, self.splits)
        )

    def get_sampling_seed(self, binding_name: str, seed: int) -> int | None:
        return self._model_resolver.bindings[binding_name].get_sampling_seed(seed)

    def make_key_function(self, binding_name: str, seed: int) -> Callable[[Sequence[Message]], str]:
        """Return the function that computes a request's cache key from its messages."""
        return make_key_function(self._model_resolver.bindings[binding_name], seed, self._fresh_tag)

    def _select_split(self, split_name: SplitName) -> Items:
        if split_name == "test":
            return self.splits.test
        if split_name == "pool":
            return self.splits.pool
        items = self.splits.training_pool.head(CALIBRATION_ITEM_COUNT)
        if not (
            self.task.positive and self.splits.has_train and items.frame["gold"].n_unique() == 2
        ):
            raise ExperimentError(
                ("threshold",),
                "`fitted` requires two labels, a `positive` one, and a `train` or `split` of "
                f"{self.name!r}",
            )
        return items

    def _build_items(self, split_name: SplitName, seed: int) -> Items:
        """Return a split's items, with their options shuffled if the task says so."""
        items = self._get_split(split_name)
        return items.shuffle_options(seed) if self.task.shuffle else items

    def _build_field_getters(self, seed: int) -> Callable[[int], FieldGetter]:
        """Return the test items' template fields by index, without the gold columns."""
        return make_field_getters(self.get_items("test", seed), self.config.gold_columns)

    def _build_prompt_template(self, prompt_name: str) -> PromptTemplate:
        config_path, step = self.dependencies.resolve_variant(REPLY_STEP, {"prompt": prompt_name})
        assert step.prompt
        prompt_template = PromptTemplate(
            config_path, step.prompt, self.task, self.config.gold_columns, self.base_directory
        )
        prompt_template.validate_options_usage(bool(self.config.options))
        return prompt_template

    def _build_renderer(
        self, split_name: SplitName, prompt_name: str, shots: int, strategy: str | None, seed: int
    ) -> MessageRenderer:
        """Return the renderer of one of `prompts`. `strategy` is the value of `examples`."""
        example_lookup = self.few_shot_sampler.make_example_lookup(
            self._get_split(split_name), strategy, shots, seed
        )
        items = self.get_items(split_name, seed)
        prompt_template = self.get_prompt_template(prompt_name)
        pool = self.get_items("pool", seed) if shots else self.splits.pool
        renderer = prompt_template.make_renderer(items, pool, shots, example_lookup)

        # `steps.dry_run` validates a prompt that may read step outputs or its examples' node.
        may_read_nodes = self.experiment.steps or example_lookup is None
        validation_key = split_name, prompt_name, strategy
        if not may_read_nodes and validation_key not in self._validated_prompts:
            self._validated_prompts.add(validation_key)
            has_per_item_examples = strategy == "similar" or "part" in items.column_lists
            prompt_template.validate_by_dry_run(renderer, items, has_per_item_examples)
        return renderer
