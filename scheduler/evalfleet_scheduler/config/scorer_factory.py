"""Builds each dataset's scorer, and the parsers of steps' replies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from evalfleet_scheduler.config.yaml_loader import ConfigPath
from evalfleet_schemas.config.experiment import Experiment
from evalfleet_schemas.config.step import ANSWER_STEP
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import ExperimentError
from evalfleet_tasks.parsers.common import ParserInput, parse_response
from evalfleet_tasks.registry import METRICS, get_metric, get_task_type
from evalfleet_tasks.scoring import Plugins, Scorer

NEEDS_LOGPROBS_MESSAGE = (
    "it needs label probabilities: add `logprobs: true, top_logprobs: 5` to a model's params"
)
_REPLY_READING_KEYS = ("extract", "parser", "extractor")
_RESERVED_JUDGE_NAMES = ("accuracy",)  # it decides the `correct` column of any task that has it


class ReplyParser(Protocol):
    def __call__(
        self, reply: str, finish: str, options: Sequence[str] | None = None, question: str = ""
    ) -> tuple[str | None, str]:
        """Return the reply's parsed value, or None, and its status."""


@dataclass(frozen=True)
class ScorerFactory:
    """Combines an experiment's tasks with the user's plugins."""

    experiment: Experiment
    plugins: Plugins

    def make_scorer(self, dataset_name: str) -> Scorer:
        """Return a dataset's scorer, after validating that its metrics can be computed."""
        task = self.experiment.get_task(dataset_name)
        config_path: ConfigPath = ("task",)
        if self.experiment.datasets[dataset_name].task:
            config_path = ("datasets", dataset_name, "task")
        self._validate_probability_metrics(task, config_path)
        self._validate_gold(task, dataset_name)
        self._validate_judge_names(task)
        if task.method == "likelihood":
            self._validate_likelihood_task(task, dataset_name, config_path)
        scorer = self._build_scorer(task, config_path)
        if self.experiment.select and task.metric_names[0] in scorer.dataset_metric_names:
            raise ExperimentError(
                (*config_path, "metrics"),
                f"`select` cannot choose cells by {task.metric_names[0]}, which is a function of "
                "the whole dataset; put another metric first",
            )
        return scorer

    def make_prediction_parser(self, task: Task) -> ReplyParser:
        """Return the parser that derives an item's prediction from its answer."""
        return self._build_scorer(task, ("task",)).parse_reply

    def make_step_parser(self, step_path: ConfigPath, task: Task) -> ReplyParser:
        """Return the parser that derives a step's output from its reply."""
        if task.method == "likelihood":
            message = "`likelihood` is for the task of a dataset, not of a step"
            raise ExperimentError((*step_path, "task", "method"), message)
        return self._build_scorer(task, (*step_path, "task")).parse_step_reply

    def _build_scorer(self, task: Task, config_path: ConfigPath) -> Scorer:
        return Scorer(task, self.plugins, config_path, self.experiment.judge_names)

    def _validate_probability_metrics(self, task: Task, config_path: ConfigPath) -> None:
        has_probabilities = any(
            model.is_baseline or "logprobs" in model.params | model.vary
            for model in self.experiment.models.values()
        )
        for name in task.metric_names:
            if get_metric(task, name).needs_probabilities and not has_probabilities:
                message = f"{name}: {NEEDS_LOGPROBS_MESSAGE}"
                raise ExperimentError((*config_path, "metrics"), message)

    def _validate_gold(self, task: Task, dataset_name: str) -> None:
        has_only_judges = set(task.metric_names) <= set(self.experiment.judge_names)
        is_gold_optional = get_task_type(task).is_free_text and has_only_judges
        if not (self.experiment.datasets[dataset_name].gold or is_gold_optional):
            raise ExperimentError(
                ("datasets", dataset_name),
                f"`gold` is missing; it is required for task type {task.type!r}"
                + (", unless every metric is a judge" if get_task_type(task).is_free_text else ""),
            )

    def _validate_likelihood_task(
        self, task: Task, dataset_name: str, config_path: ConfigPath
    ) -> None:
        """Refuse everything that reads a generated reply."""
        if not self.experiment.datasets[dataset_name].options:
            raise ExperimentError(
                ("datasets", dataset_name),
                "`options` is missing; `method: likelihood` needs the options' texts from columns",
            )
        conflicts: list[ConfigPath] = [
            *((*config_path, key) for key in _REPLY_READING_KEYS if getattr(task, key)),
            *(("steps", name) for name in self.experiment.judge_names if name in task.metric_names),
        ]
        if conflicts:
            message = "it reads a reply, and `method: likelihood` generates none"
            raise ExperimentError(conflicts[0], message)
        if ANSWER_STEP in self.experiment.steps:
            raise ExperimentError(
                ("steps", ANSWER_STEP),
                "with `method: likelihood`, the answer is the most likely option after one of "
                "`prompts`, which may read other steps",
            )

    def _validate_judge_names(self, task: Task) -> None:
        reserved_names = {*_RESERVED_JUDGE_NAMES, *task.builtin_metrics}
        for metrics in METRICS.values():
            reserved_names.update(name for name in metrics if metrics[name].is_computed_by_step)
        for name in self.experiment.judge_names:
            if name in reserved_names:
                raise ExperimentError(("steps", name), "a metric has this name; rename the judge")


def make_visible_text_parser(allow_truncated: bool = False) -> ReplyParser:
    """Return a parser whose value is the reply without its reasoning."""

    def strip_text(reply: ParserInput) -> str | None:
        return None if reply.is_truncated and not allow_truncated else reply.text.strip()

    def parse_reply(
        reply: str, finish: str, options: Sequence[str] | None = None, question: str = ""
    ) -> tuple[str | None, str]:
        return parse_response(reply, finish, strip_text)

    return parse_reply
