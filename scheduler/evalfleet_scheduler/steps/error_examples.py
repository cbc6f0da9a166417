"""`examples: errors`: few-shot examples drawn from the model's zero-shot mistakes on the pool.

A *probe* is the zero-shot request for one pool item. The probes of a model and prompt are shared
by all shot counts and seeds, and no example is selected until every one of them has a response.
"""

from collections.abc import Sequence
from functools import cache, partial

import polars as pl

from evalfleet_scheduler.datasets.items import Items
from evalfleet_scheduler.prompts.few_shot import ExampleSelector, list_subsets
from evalfleet_scheduler.steps.compile_context import CompileContext
from evalfleet_scheduler.steps.dataset_context import DatasetContext
from evalfleet_scheduler.steps.graph import ItemContext, Node, SharedRequests
from evalfleet_schemas.config.step import REPLY_STEP
from evalfleet_schemas.errors import ExperimentError
from evalfleet_schemas.requests import Request, Response
from evalfleet_tasks.registry import get_metric, get_task_type
from evalfleet_tasks.scoring import Scorer

MAX_PROBES = 200  # for each model and prompt, and each subset (`part`) of a dataset
_PROBE_SEED = 0  # of the probes' cache keys and option order, so that all seeds share them

# The content hashes of the pool items that the model answered incorrectly.
type Mistakes = frozenset[int]


class ErrorExampleCompiler:
    """Builds the nodes that select one dataset's examples, for all of its cells and seeds."""

    def __init__(self, dataset: DatasetContext) -> None:
        """Raise `ExperimentError` if mistakes cannot be determined for this dataset."""
        _validate_dataset(dataset)
        self._dataset = dataset
        self._scorer = _build_default_scorer(dataset)
        self._get_probes = cache(self._build_probes)

    def build_examples_node(self, context: CompileContext) -> Node:
        """Return the node whose value is an item's examples, as indexes into the pool.

        `context` is that of the step `reply`.
        """
        dataset, assignment = self._dataset, context.assignment
        if context.inputs:
            raise ExperimentError(
                context.config_path,
                "`examples: errors` sends this prompt for items of the pool, on which steps do "
                f"not run, but it reads steps.{min(context.inputs)}",
            )
        binding_name = dataset.register_model(
            context.config_path, assignment["model"], "chat", dataset.task, assignment["varied"]
        )
        subsets = list_subsets(context.items, dataset.splits.pool)
        probes_by_subset = {
            subset: self._get_probes(binding_name, assignment["prompt"], subset)
            for subset in dict.fromkeys(subsets)
        }
        columns = context.items.column_lists

        @cache
        def get_selector(subset: str | None, mistakes: Mistakes) -> ExampleSelector:
            return dataset.few_shot_sampler.build_error_selector(subset, mistakes, context.seed)

        def select_examples(item_context: ItemContext) -> tuple[int, ...]:
            index = item_context.item.index
            provider = item_context.item.response_provider
            mistakes = provider.get_shared_result(probes_by_subset[subsets[index]])
            return get_selector(subsets[index], mistakes).select_examples(
                assignment["shots"], columns["_content_hash"][index], columns["input"][index]
            )

        return context.build_node(select_examples)

    def _build_probes(
        self, binding_name: str, prompt_name: str, subset: str | None
    ) -> SharedRequests[Mistakes]:
        dataset = self._dataset
        items = dataset.few_shot_sampler.sample_probe_items(subset, MAX_PROBES, dataset.config.seed)
        if dataset.task.shuffle:
            items = items.shuffle_options(_PROBE_SEED)
        render_messages = dataset.get_prompt_template(prompt_name).make_renderer(
            items, items, 0, lambda index: ()
        )
        compute_key = dataset.make_key_function(binding_name, _PROBE_SEED)

        def build_request(index: int) -> Request:
            messages = render_messages(index)
            return Request(compute_key(messages), messages)

        for index in range(len(items)):  # raises a template's errors before any request is sent
            render_messages(index)
        return SharedRequests(
            binding_name=binding_name,
            request_count=len(items),
            build_request=build_request,
            describe_request=lambda index: (
                f"the zero-shot call for the pool item at {items.get_item_location(index)}, "
                "which `examples: errors` requires,"
            ),
            compute_result=partial(_find_mistakes, self._scorer, items),
            make_placeholder=frozenset,
        )


def _validate_dataset(dataset: DatasetContext) -> None:
    task = dataset.task
    ranking_metric = task.metric_names[0]
    is_graded_by_model = (
        ranking_metric in dataset.dependencies.judge_names
        or get_metric(task, ranking_metric).is_computed_by_step
    )
    task_type = get_task_type(task)
    defines_correct = task_type.is_categorical or any(
        get_metric(task, name).defines_correct for name in task_type.get_default_metrics(task)
    )
    known_metrics = {*task.builtin_metrics, *dataset.dependencies.judge_names}
    plugin_metrics = [name for name in task.metric_names if name not in known_metrics]
    if not dataset.splits.has_train:
        reason = (
            f"would read test labels, because {dataset.name!r} has no other pool; give it a "
            "`train` file, or `split: 0.3`"
        )
    elif is_graded_by_model:
        reason = f"cannot be combined with a first metric that needs calls: {ranking_metric}"
    elif not defines_correct:
        reason = f"requires answers that are right or wrong, and a {task.type} task has none"
    elif plugin_metrics and not task_type.is_categorical:
        reason = f"finds mistakes by built-in metrics, and would ignore {plugin_metrics[0]}"
    elif task.extractor:
        reason = "cannot be combined with `task.extractor`"
    elif task.method != "generate":
        reason = f"cannot be combined with `method: {task.method}`"
    elif REPLY_STEP not in dataset.dependencies.answer_producing_steps:
        reason = "compares `steps.reply` with the gold value, so `answer` must output it unchanged"
    else:
        return
    raise ExperimentError(("examples",), f"`errors` {reason}")


def _build_default_scorer(dataset: DatasetContext) -> Scorer:
    """Return a scorer with the task's parser and default metrics, which decide `correct`."""
    task = dataset.task.model_copy(update={"metrics": None})
    return Scorer(task, dataset.scorer_factory.plugins, ("task",))


def _find_mistakes(scorer: Scorer, items: Items, responses: Sequence[Response]) -> Mistakes:
    """Return the items whose response is not `correct`, as it would be scored in the results."""
    options = items.column_lists.get("options") or [None] * len(items)
    rows = [
        (response.text, *scorer.parse_reply(response.text, response.finish, item_options, question))
        for response, item_options, question in zip(
            responses, options, items.column_lists["input"], strict=True
        )
    ]
    schema = dict.fromkeys(("reply", "prediction", "status"), pl.String)
    answers = items.frame.hstack(pl.DataFrame(rows, schema, orient="row"))
    answers = scorer.score_answers(answers.with_columns(error=pl.lit(None, pl.String)))
    return frozenset(answers.filter(~pl.col("correct").fill_null(False))["_content_hash"])
