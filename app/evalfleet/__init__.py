"""Find the best model, prompt and number of examples for your labelled data."""

lazy from evalfleet.api import plan, plan_async, run, run_async, score
lazy from evalfleet.execution.planner import Plan
lazy from evalfleet_collector.results.result import Result, load
lazy from evalfleet_schemas.config.dataset import Dataset, File
lazy from evalfleet_schemas.config.experiment import Experiment
lazy from evalfleet_schemas.config.model import Limits, Model
lazy from evalfleet_schemas.config.prompt import ChatPrompt
lazy from evalfleet_schemas.config.step import Step
lazy from evalfleet_schemas.config.task import Task
lazy from evalfleet_schemas.errors import EvalfleetError, InputError

__all__ = [
    "ChatPrompt",
    "Dataset",
    "EvalfleetError",
    "Experiment",
    "File",
    "InputError",
    "Limits",
    "Model",
    "Plan",
    "Result",
    "Step",
    "Task",
    "load",
    "plan",
    "plan_async",
    "run",
    "run_async",
    "score",
]
