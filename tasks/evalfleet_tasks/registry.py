"""The built-in task types and their metrics."""

from evalfleet_schemas.config.task import BERTSCORE, Task
from evalfleet_tasks.metrics import (
    classification,
    json_fields,
    numeric,
    regression,
    roc_auc,
    semeval,
    text,
)
from evalfleet_tasks.metrics.declared import create_declared_metric
from evalfleet_tasks.metrics.likelihood import NormalizedAccuracy
from evalfleet_tasks.protocols import GoldSample, InferredConfig, Metric, TaskType
from evalfleet_tasks.types import multilabel
from evalfleet_tasks.types.choice import ChoiceTask
from evalfleet_tasks.types.classify import ClassifyTask
from evalfleet_tasks.types.json_object import JsonTask
from evalfleet_tasks.types.math import MathAccuracy, MathTask
from evalfleet_tasks.types.number import NumberTask
from evalfleet_tasks.types.regression import RegressionTask
from evalfleet_tasks.types.text import TextTask

# From specific to general: `init` chooses the first type whose `infer_config` accepts the data.
TASK_TYPES: dict[str, type[TaskType]] = {
    "choice": ChoiceTask,
    "multilabel": multilabel.MultilabelTask,
    "json": JsonTask,
    "regression": RegressionTask,
    "number": NumberTask,
    "math": MathTask,
    "classify": ClassifyTask,
    "text": TextTask,
}

# By task type, because a name such as `accuracy` has a different definition in each.
METRICS: dict[str, dict[str, type[Metric]]] = {
    "choice": {"accuracy": classification.Accuracy, "accuracy_norm": NormalizedAccuracy},
    "multilabel": multilabel.METRICS,
    "json": {
        "field_accuracy": json_fields.FieldAccuracy,
        "exact_match": json_fields.JsonExactMatch,
        "valid": json_fields.SchemaValidity,
    },
    "regression": regression.METRICS,
    "number": {"accuracy": numeric.NumericAccuracy},
    "math": {"accuracy": MathAccuracy},
    "classify": {
        "accuracy": classification.Accuracy,
        "precision": classification.Precision,
        "recall": classification.Recall,
        "f1": classification.F1,
        "balanced_accuracy": classification.BalancedAccuracy,
        "roc_auc": roc_auc.RocAuc,
    },
    "text": {
        "exact_match": text.ExactMatch,
        "token_f1": text.TokenF1,
        "bleu": text.Bleu,
        "chrf": text.Chrf,
        "rouge1": text.Rouge1,
        "rouge2": text.Rouge2,
        "rougeL": text.RougeL,
        "semeval_bleu": semeval.SemevalBleu,
        BERTSCORE: text.BertScore,
    },
}


def get_task_type(task: Task) -> TaskType:
    return TASK_TYPES[task.type](task)


def infer_task_type(sample: GoldSample) -> tuple[str, InferredConfig]:
    """Return the name and configuration of the first task type that accepts `sample`."""
    configs = ((name, task_type.infer_config(sample)) for name, task_type in TASK_TYPES.items())
    return next((name, config) for name, config in configs if config is not None)


def get_metric(task: Task, name: str) -> Metric:
    """Return a plugin's or built-in metric, or for a judge the mean of its stored item scores."""
    if task.plugin_metrics and name in task.plugin_metrics:
        return create_declared_metric(task, task.plugin_metrics[name])
    return METRICS[task.type].get(name, Metric)(task)
