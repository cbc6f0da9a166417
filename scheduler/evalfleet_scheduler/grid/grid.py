"""The grid: a trial for each cell and seed, with the plan that builds its requests."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

from evalfleet_scheduler.datasets.items import DatasetSplits, Items
from evalfleet_scheduler.grid.baseline_requests import build_training_payload, validate_trainable
from evalfleet_scheduler.grid.cells import Cell
from evalfleet_scheduler.prompts.few_shot import ERRORS_STRATEGY
from evalfleet_scheduler.steps.compiler import StepCompiler, StepPlan, list_step_metrics
from evalfleet_scheduler.steps.dataset_context import DatasetContext, SplitName
from evalfleet_scheduler.steps.dry_run import validate_by_dry_run
from evalfleet_scheduler.steps.error_examples import ErrorExampleCompiler
from evalfleet_schemas.cache_key import compute_training_key
from evalfleet_schemas.config.step import SelectionConfig
from evalfleet_schemas.errors import ExperimentError, InputError
from evalfleet_schemas.messages import Message
from evalfleet_schemas.requests import ModelBinding, Request

MAX_ANSWERS = 20_000_000


@dataclass(frozen=True, eq=False)
class SingleRequestPlan:
    """The fast path without steps: one request per item, or for a baseline one for all items.

    Cells and seeds whose requests are identical share a plan.
    """

    binding_name: str
    items: Items
    render_messages: Callable[[int], list[Message]]  # by item index
    compute_key: Callable[[Sequence[Message]], str]
    build_training_payload: Callable[[], str] | None = None  # set for a baseline

    @property
    def is_training_request(self) -> bool:
        return self.build_training_payload is not None

    def build_request(self, index: int) -> Request:
        if self.build_training_payload:
            payload = self.build_training_payload()
            return Request(compute_training_key(self.compute_key, payload), (), 0, payload)
        messages = self.render_messages(index)
        return Request(self.compute_key(messages), messages)

    def __len__(self) -> int:
        """Return the number of requests."""
        return 1 if self.is_training_request else len(self.items)


@dataclass(frozen=True, eq=False)
class Trial:
    """A cell under one seed."""

    index: int  # in `Grid.trials`
    cell: Cell
    seed: int
    test_plan: SingleRequestPlan | StepPlan
    calibration_plan: SingleRequestPlan | None = None  # the items on which a threshold is fitted


@dataclass(frozen=True, eq=False)
class Grid:
    """All trials of a run, and their distinct plans."""

    bindings: dict[str, ModelBinding]  # by binding name
    splits: dict[str, DatasetSplits]  # by dataset name
    trials: list[Trial]
    single_request_plans: list[SingleRequestPlan]
    step_plans: list[StepPlan]  # including `selection_plans`
    # The plans that compute items' groups, by dataset name and name in `select`.
    selection_plans: dict[tuple[str, str], StepPlan]


def build_grid(
    datasets: Sequence[DatasetContext],
    cells: Sequence[Cell],
    seeds: Sequence[int],
    selections: Mapping[str, SelectionConfig],
    bindings: dict[str, ModelBinding],
) -> Grid:
    """Compile a plan for each cell and seed, validating prompts and steps against the data.

    `bindings` is the model resolver's dict, which grows as the plans register their models.
    """
    splits = {dataset.name: dataset.splits for dataset in datasets}
    if len(seeds) * sum(len(splits[cell.dataset].test) for cell in cells) > MAX_ANSWERS:
        raise InputError(f"the grid is over {MAX_ANSWERS:,} answers; use --only or --limit")
    needs_steps = _needs_step_plans(datasets, cells)
    plan_cache = _SingleRequestPlanCache()
    trials: list[Trial] = []
    selection_plans = {}
    for dataset in datasets:
        get_error_compiler = cache(partial(ErrorExampleCompiler, dataset))
        get_compiler = cache(partial(StepCompiler, dataset, get_error_compiler=get_error_compiler))
        for cell in (cell for cell in cells if cell.dataset == dataset.name):
            for seed in seeds:
                calibration_plan = None
                if cell.has_fitted_threshold:
                    calibration_plan = plan_cache.get_chat_plan(dataset, "calibration", cell, seed)
                test_plan: SingleRequestPlan | StepPlan
                if cell.is_baseline:
                    test_plan = plan_cache.get_training_plan(dataset, cell, seed)
                elif needs_steps:
                    test_plan = get_compiler(seed).compile_cell(cell.assignment)
                else:
                    test_plan = plan_cache.get_chat_plan(dataset, "test", cell, seed)
                trials.append(Trial(len(trials), cell, seed, test_plan, calibration_plan))
        for name, selection in selections.items():
            plan = get_compiler(seeds[0]).compile_selection(name, selection)
            selection_plans[dataset.name, name] = plan

    step_plans = [trial.test_plan for trial in trials if isinstance(trial.test_plan, StepPlan)]
    step_plans += selection_plans.values()
    safe_paths = {path for dataset in datasets for path in dataset.dependencies.dry_run_safe_paths}
    validate_by_dry_run(step_plans, safe_paths)
    return Grid(bindings, splits, trials, plan_cache.list_plans(), step_plans, selection_plans)


def _needs_step_plans(datasets: Sequence[DatasetContext], cells: Sequence[Cell]) -> bool:
    """Return whether the chat cells go through steps.

    Either all do or none, because one binding cannot serve both kinds of plan.
    """
    features = [
        f"the metric {name}" for dataset in datasets for name in list_step_metrics(dataset.task)
    ]
    if any(dataset.task.extractor for dataset in datasets):
        features.insert(0, "`task.extractor`")
    if any(cell.examples == ERRORS_STRATEGY for cell in cells):
        features.insert(0, "`examples: errors`")
    if any(dataset.task.method == "likelihood" for dataset in datasets):
        features.insert(0, "`method: likelihood`")
    if features and any(cell.has_fitted_threshold for cell in cells):
        raise ExperimentError(("threshold",), f"`fitted` cannot be combined with {features[0]}")
    return bool(features) or any(
        dataset.experiment.steps or dataset.predictions for dataset in datasets
    )


class _SingleRequestPlanCache:
    """Builds `SingleRequestPlan`s, and returns the same one wherever the requests are identical."""

    def __init__(self) -> None:
        self._plans: dict[object, SingleRequestPlan] = {}

    def list_plans(self) -> list[SingleRequestPlan]:
        return list(self._plans.values())

    def get_chat_plan(
        self, dataset: DatasetContext, split_name: SplitName, cell: Cell, seed: int
    ) -> SingleRequestPlan:
        assert cell.prompt is not None
        binding_name = _register_cell_model(dataset, cell)
        is_prompt_seeded = dataset.task.shuffle or cell.examples == "random"
        prompt_seed = seed if is_prompt_seeded else 0
        renderer_arguments = split_name, cell.prompt, cell.shots, cell.examples, prompt_seed
        sampling_seed = dataset.get_sampling_seed(binding_name, seed)
        plan_key = binding_name, dataset.name, renderer_arguments, sampling_seed
        if plan_key not in self._plans:
            self._plans[plan_key] = SingleRequestPlan(
                binding_name,
                dataset.get_items(split_name, seed),
                dataset.get_renderer(*renderer_arguments),
                dataset.make_key_function(binding_name, seed),
            )
        return self._plans[plan_key]

    def get_training_plan(
        self, dataset: DatasetContext, cell: Cell, seed: int
    ) -> SingleRequestPlan:
        binding_name = _register_cell_model(dataset, cell)
        validate_trainable(dataset.name, dataset.splits, dataset.task, cell.train_size)
        plan = SingleRequestPlan(
            binding_name,
            dataset.splits.test,
            render_messages=lambda index: [],
            # The seed is in the payload, which is built only when the request is.
            compute_key=dataset.make_key_function(binding_name, 0),
            build_training_payload=partial(
                build_training_payload,
                dataset.splits.training_pool,
                dataset.task.label_wordings,
                dataset.splits.test.column_lists["input"],
                cell.train_size,
                seed,
            ),
        )
        return self._plans.setdefault((binding_name, dataset.name, cell.train_size, seed), plan)


def _register_cell_model(dataset: DatasetContext, cell: Cell) -> str:
    assert cell.model
    return dataset.register_model(
        ("models", cell.model), cell.model, "chat", dataset.task, cell.assignment["varied"]
    )
