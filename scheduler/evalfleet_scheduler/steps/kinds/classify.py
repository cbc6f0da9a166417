"""The `classify` step, whose output is the label that a baseline trained on the pool predicts."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

import polars as pl

from evalfleet_scheduler.config.yaml_loader import ConfigPath
from evalfleet_scheduler.datasets.items import Items
from evalfleet_scheduler.grid.baseline_requests import (
    build_training_payload,
    validate_training_pool,
)
from evalfleet_scheduler.prompts.renderer import attach_config_path
from evalfleet_scheduler.prompts.template import TemplateError
from evalfleet_scheduler.prompts.variables import build_task_variables, make_field_getters
from evalfleet_scheduler.steps.compile_context import CompileContext
from evalfleet_scheduler.steps.graph import ItemContext, SharedRequests, StepFunction
from evalfleet_scheduler.steps.protocols import StepKind
from evalfleet_scheduler.steps.template_analysis import parse_template, wrap_expression
from evalfleet_schemas.cache_key import compute_training_key
from evalfleet_schemas.config.experiment import Experiment
from evalfleet_schemas.config.step import Step
from evalfleet_schemas.errors import ExperimentError
from evalfleet_schemas.requests import Request, Response


class ClassifyKind(StepKind):
    """One training request predicts every item of the dataset."""

    def list_templates(self, step: Step) -> list[str]:
        """Omit `label`, which is never evaluated for a test item and so may read `gold`."""
        assert step.classify
        return [step.classify]

    def validate_step(self, step: Step, config_path: ConfigPath, experiment: Experiment) -> None:
        assert step.classify and step.label
        with attach_config_path(config_path):
            text_template = parse_template(step.classify)
            label_template = parse_template(wrap_expression(step.label))
        if "steps" in text_template.variables | label_template.variables:
            raise ExperimentError(
                config_path,
                "`classify` and `label` cannot read steps, which do not run on the pool",
            )
        if not text_template.variables & {"input", "row", "options"}:
            raise ExperimentError(
                config_path, '`classify` is a template of the text to classify: write "{{ input }}"'
            )

    def compile_step(self, step: Step, context: CompileContext) -> StepFunction:
        training = _build_training_request(step, context)

        def get_label(item_context: ItemContext) -> str:
            item = item_context.item
            return item.response_provider.get_shared_result(training)[item.index]

        return get_label


def _build_training_request(step: Step, context: CompileContext) -> SharedRequests[list[str]]:
    """Return the request whose result is each item's predicted label."""
    assert step.classify and step.model
    dataset = context.dataset
    validate_training_pool(context.config_path, dataset.name, dataset.splits, None)
    binding_name = dataset.register_model(context.config_path, step.model, "fit")
    pool = _build_labelled_pool(step, context)
    pool_labels = pool.column_lists["gold"]
    labels = sorted(set(pool_labels))
    test_texts = _render_items(step.classify, context.items, dataset.config.gold_columns, context)
    compute_key = dataset.make_key_function(binding_name, 0)  # the seed is in the payload

    def build_request(index: int) -> Request:
        payload = build_training_payload(pool, labels, test_texts, None, context.seed)
        return Request(compute_training_key(compute_key, payload), (), 0, payload)

    def parse_labels(responses: Sequence[Response]) -> list[str]:
        return [labels[row.index(max(row))] for row in json.loads(responses[0].text)]

    return SharedRequests(
        binding_name=binding_name,
        request_count=1,
        build_request=build_request,
        describe_request=lambda index: f"the training of {context.name}",
        compute_result=parse_labels,
        # With the pool's label frequencies, `plan` estimates how often each branch is taken.
        make_placeholder=lambda: list(islice(cycle(pool_labels), len(test_texts))),
    )


def _build_labelled_pool(step: Step, context: CompileContext) -> Items:
    """Return the training pool, with the step's texts as `input` and its labels as `gold`."""
    assert step.classify and step.label
    pool = context.dataset.splits.training_pool
    texts = _render_items(step.classify, pool, context.dataset.config.gold_columns, context)
    labels = [
        text.strip() for text in _render_items(wrap_expression(step.label), pool, (), context)
    ]
    if "" in labels:
        location = pool.get_item_location(labels.index(""))
        raise ExperimentError(context.config_path, f"`label` is empty for the item at {location}")
    label_count = len(set(labels))
    if not 1 < label_count < len(labels):
        raise ExperimentError(
            context.config_path,
            f"`label` must name classes, but has {label_count:,} distinct values in the "
            f"{len(labels):,} rows of the pool",
        )
    return replace(
        pool, frame=pool.frame.with_columns(input=pl.Series(texts), gold=pl.Series(labels))
    )


def _render_items(
    source: str, items: Items, hidden_columns: Sequence[str], context: CompileContext
) -> list[str]:
    """Render the template `source` for each of `items`. It may not read `hidden_columns`."""
    render = parse_template(source).bind_context(build_task_variables(context.dataset.task))
    get_fields = make_field_getters(items, hidden_columns)
    texts = []
    with attach_config_path(context.config_path):
        for index in range(len(items)):
            try:
                texts.append(render(get_fields(index)))
            except TemplateError as error:
                location = items.get_item_location(index)
                raise TemplateError(f"for the item at {location}: {error}") from None
    return texts
