"""Parses a task's replies and scores its predictions, using the user's plugins if it names any."""

from collections.abc import Mapping, Sequence
from functools import partial

import polars as pl

from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import ExperimentError
from evalfleet_schemas.user_patterns import find_last_match
from evalfleet_tasks.no_answer import (
    ALLOWS_NO_ANSWER_COLUMN,
    is_answerability_wrong,
    normalize_no_answers,
)
from evalfleet_tasks.parsers.common import Parser, ParserInput, Status, parse_response
from evalfleet_tasks.plugin_metrics import (
    DatasetPluginMetric,
    ItemPluginMetric,
    RowGetter,
    create_plugin_metric,
    is_metric_function,
)
from evalfleet_tasks.plugins import PluginParser, UnknownPluginError
from evalfleet_tasks.plugins import Plugins as Plugins
from evalfleet_tasks.protocols import Item, ItemScore, Metric, UnscorableError
from evalfleet_tasks.registry import get_metric, get_task_type

IS_ANSWERED = ~pl.col("status").is_in(["failed", "pending"])

# Where a task has this metric, it decides the `correct` column.
_CORRECT_METRIC = "accuracy"
_SCORING_ERROR = "_scoring_error"


class Scorer:
    """Validates a task's plugins and metrics on construction, which precedes any model call."""

    def __init__(
        self,
        task: Task,
        plugins: Plugins,
        config_path: tuple[str | int, ...],
        judges: Sequence[str] = (),
    ) -> None:
        """`config_path` is the task's key path in the experiment, for error messages."""
        self.task = task.model_copy(update={"plugin_metrics": None})
        self.task_type = get_task_type(task)
        self._judges = judges
        try:
            self._plugin_parser = PluginParser(plugins, task.parser) if task.parser else None
        except UnknownPluginError as error:
            raise ExperimentError((*config_path, "parser"), str(error)) from None
        try:
            # Default metrics are always scored, because one of them defines `correct`.
            names = dict.fromkeys([*self.task_type.default_metrics, *task.metric_names])
            metrics = {name: self._create_metric(name, plugins) for name in names}
        except (UnknownPluginError, ValueError) as error:
            raise ExperimentError((*config_path, "metrics"), str(error)) from None
        self._metrics = _select_instances(metrics, Metric)
        self._item_plugins = _select_instances(metrics, ItemPluginMetric)
        self._dataset_plugins = _select_instances(metrics, DatasetPluginMetric)
        declarations = {
            name: metric.declaration
            for name, metric in metrics.items()
            if not isinstance(metric, Metric)
        }
        self.task = task.model_copy(update={"plugin_metrics": declarations or None})
        try:
            self.task_type.prepare()
            for metric in self._metrics.values():
                metric.prepare()
        except ValueError as error:
            raise ExperimentError(config_path, str(error)) from None

    @property
    def dataset_metric_names(self) -> list[str]:
        """The plugin metrics that are functions of the whole dataset."""
        return list(self._dataset_plugins)

    def parse_reply(
        self, reply: str, finish: str, options: Sequence[str] | None = None, question: str = ""
    ) -> tuple[str | None, Status]:
        """Return the reply's prediction and status. `question` is the item's input."""
        return self._parse_reply(self.task_type.parse_response, reply, finish, options, question)

    def parse_step_reply(
        self, reply: str, finish: str, options: Sequence[str] | None = None, question: str = ""
    ) -> tuple[str | None, Status]:
        """Return a step's output and status. An output that later steps cannot use is unparsed."""
        parse = self.task_type.parse_step_output
        value, status = self._parse_reply(parse, reply, finish, options, question)
        if value is not None and not self.task_type.is_valid_step_output(value):
            return None, "unparsed"
        return value, status

    def score_answers(
        self, answers: pl.DataFrame, get_row: RowGetter | None = None
    ) -> pl.DataFrame:
        """Add `correct`, and `score_NAME` for each metric that scores items individually.

        `get_row` is required if the task has plugin metrics.
        """
        scored = {name: metric for name, metric in self._metrics.items() if metric.has_item_scores}
        computed = {name: one for name, one in scored.items() if not one.is_computed_by_step}
        allows_no_answer = ALLOWS_NO_ANSWER_COLUMN in answers.columns
        if allows_no_answer:
            answers = normalize_no_answers(answers.drop(ALLOWS_NO_ANSWER_COLUMN))
        if computed:
            answers = _add_item_scores(answers, computed, allows_no_answer)
        for name, plugin in self._item_plugins.items():
            assert get_row
            scores = plugin.score_answers(answers, IS_ANSWERED, get_row)
            answers = answers.with_columns(scores.alias(f"score_{name}"))
        columns = {"correct": self._get_correct_expression()}
        columns |= {f"score_{name}": pl.col(f"score_{name}") for name in scored}
        return answers.with_columns(
            pl.when(IS_ANSWERED).then(column).alias(name) for name, column in columns.items()
        )

    def score_trials(
        self, answers: pl.DataFrame, trial_columns: Sequence[str], get_row: RowGetter
    ) -> pl.DataFrame:
        """Add `score_NAME` for each plugin metric of the whole dataset.

        `trial_columns` identify a cell and seed, whose rows must be contiguous and complete.
        """
        if not self._dataset_plugins:
            return answers
        trial_size = answers.height // answers.n_unique(trial_columns)
        for name, plugin in self._dataset_plugins.items():
            scores = [
                plugin.score_trial(trial, IS_ANSWERED, get_row)
                for trial in answers.iter_slices(trial_size)
            ]
            column = pl.when(IS_ANSWERED).then(pl.lit(pl.concat(scores)))
            answers = answers.with_columns(column.alias(f"score_{name}"))
        return answers

    def _create_metric(
        self, name: str, plugins: Plugins
    ) -> Metric | ItemPluginMetric | DatasetPluginMetric:
        if name in self.task.builtin_metrics:
            is_selected = name in self.task.metric_names
            if is_selected and name in plugins and is_metric_function(plugins[name]):
                raise ValueError(
                    f"{name!r} is both a built-in metric of {self.task.type} tasks and a plugin "
                    "function; rename the function"
                )
            return get_metric(self.task, name)
        if name in self._judges:
            return _JudgeMetric(self.task)
        return create_plugin_metric(self.task, plugins, name)

    def _get_correct_expression(self) -> pl.Expr:
        ranking_metric = self.task.metric_names[0]
        if _CORRECT_METRIC in self._metrics:
            name = _CORRECT_METRIC if self._metrics[_CORRECT_METRIC].has_item_scores else None
        elif _CORRECT_METRIC in self._item_plugins:
            name = _CORRECT_METRIC
        elif ranking_metric in self._judges:
            name = ranking_metric
        else:
            name = next((key for key, one in self._metrics.items() if one.defines_correct), None)
        if name is None:
            return pl.col("prediction").eq_missing(pl.col("gold"))
        return pl.col(f"score_{name}") == 1

    def _parse_reply(
        self, parse: Parser, reply: str, finish: str, options: Sequence[str] | None, question: str
    ) -> tuple[str | None, Status]:
        if finish == "length" and self.task.partial:
            finish = "stop"
        if self.task.extract or self._plugin_parser:
            parse = partial(self._parse_selected_text, parse)
        return parse_response(reply, finish, parse, question, options or ())

    def _parse_selected_text(self, parse: Parser, reply: ParserInput) -> str | None:
        """Apply the task's `extract`, then its plugin parser, then `parse`."""
        if self.task.extract:
            match = find_last_match(self.task.extract, reply.text)
            if not match or (reply.is_truncated and match.end() == len(reply.text)):
                return None
            reply = reply._replace(text=match[match.lastindex or 0], is_truncated=False)
        if self._plugin_parser:
            text = None if reply.is_truncated else self._plugin_parser.parse_reply(reply.text)
            if text is None:
                return None
            reply = reply._replace(text=text)
        return parse(reply)


class _JudgeMetric(Metric):
    is_computed_by_step = True


def _select_instances[T](values: Mapping[str, object], value_type: type[T]) -> dict[str, T]:
    return {name: value for name, value in values.items() if isinstance(value, value_type)}


def _add_item_scores(
    answers: pl.DataFrame, metrics: dict[str, Metric], allows_no_answer: bool
) -> pl.DataFrame:
    """Score each distinct item once. One that a metric cannot score becomes `unparsed`."""
    fields = {field for metric in metrics.values() for field in metric.item_fields}
    keys = ["prediction", *sorted(fields.intersection(answers.columns))]
    distinct = answers.select(keys).unique()
    items = [
        Item(**row) for row in distinct.with_columns(pl.col("prediction").fill_null("")).to_dicts()
    ]
    if allows_no_answer:
        items = [
            item._replace(prediction="")
            if is_answerability_wrong(item.prediction, item.references)
            else item
            for item in items
        ]
    errors: list[str | None] = [None] * len(items)
    for name, metric in metrics.items():
        scores: list[ItemScore] = []
        for index, item in enumerate(items):
            try:
                score = metric.score_item if item.prediction else metric.score_missing_prediction
                scores.append(score(item))
            except UnscorableError as error:
                errors[index] = str(error)
                scores.append(metric.score_missing_prediction(item._replace(prediction="")))
        dtype = pl.Float64 if metric.is_item_mean else None  # lists of statistics are inferred
        distinct = distinct.with_columns(pl.Series(f"score_{name}", scores, dtype))
    distinct = distinct.with_columns(pl.Series(_SCORING_ERROR, errors, pl.String))
    answers = answers.join(distinct, keys, "left", nulls_equal=True, maintain_order="left")
    if any(errors):
        is_scored = pl.col(_SCORING_ERROR).is_null()
        answers = answers.with_columns(
            prediction=pl.when(is_scored).then("prediction"),
            status=pl.when(is_scored).then("status").otherwise(pl.lit("unparsed")),
            error=pl.coalesce(_SCORING_ERROR, "error"),
        )
    return answers.drop(_SCORING_ERROR)
