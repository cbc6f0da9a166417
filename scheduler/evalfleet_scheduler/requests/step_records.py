"""Evaluates a step plan for one item, and records the outcome as a row of a frame."""

import json
from collections.abc import Sequence
from typing import Any

import polars as pl

from evalfleet_scheduler.steps.compiler import StepPlan
from evalfleet_scheduler.steps.graph import ItemState, NodeResult

type StepRecord = dict[str, Any]

MAX_OUTPUT_CHARACTERS = 500  # of a step's output, in the results
PENDING_RECORD: StepRecord = {"_forced_status": "pending"}
_SCHEMA: dict[str, pl.DataType] = {
    "key": pl.String(),  # of the answer's last request
    "reply": pl.String(),
    "finish": pl.String(),
    "logprobs": pl.String(),
    "reported_model": pl.String(),
    "_forced_status": pl.String(),  # the item's status, if it is not derived from `reply`
    "error": pl.String(),
    "keys": pl.List(pl.String),  # of all the item's requests
    "_answer_keys": pl.List(pl.String),  # without the graders' and the extractor's
}


def evaluate_step_plan(step_plan: StepPlan, item: ItemState) -> StepRecord:
    """Return the item's record, or raise `ResponsePending`."""
    answer = item.evaluate_node(step_plan.answer_node)
    record = _build_answer_record(answer)
    request_keys = dict(answer.request_keys)
    # The task parses a forwarded response itself, and may find a prediction in a truncated one.
    failure = None if answer.response else answer.failure

    if step_plan.extractor_node and not failure:
        extraction = item.evaluate_node(step_plan.extractor_node)
        request_keys |= extraction.request_keys
        failure = extraction.failure
        record["extracted_prediction"] = None if failure else extraction.value

    grades = item.evaluate_independent_nodes(step_plan.grader_nodes.values())
    for name, grade in zip(step_plan.grader_nodes, grades, strict=True):
        request_keys |= grade.request_keys
        record[f"score_{name}"] = 0.0 if grade.failure else grade.value
        if grade.failure and grade.failure.is_error:
            failure = grade.failure

    if failure:
        record["_forced_status"] = failure.status
        record["error"] = failure.message
    record["keys"] = list(request_keys)
    return record


def build_failure_record(error_message: str) -> StepRecord:
    return {"_forced_status": "failed", "error": error_message}


def build_record_frame(step_plan: StepPlan, records: Sequence[StepRecord]) -> pl.DataFrame:
    schema = dict(_SCHEMA)
    schema |= {name: pl.String() for row in records for name in row if name.startswith("steps.")}
    schema |= {f"score_{name}": pl.Float64() for name in step_plan.grader_nodes}
    if step_plan.extractor_node:
        schema["extracted_prediction"] = pl.String()
    return pl.DataFrame(records, schema)


def _build_answer_record(answer: NodeResult) -> StepRecord:
    keys = list(answer.request_keys)
    record: StepRecord = {"key": keys[-1] if keys else None, "_answer_keys": keys}
    for name, output in answer.step_outputs.items():
        record[f"steps.{name}"] = str(output)[:MAX_OUTPUT_CHARACTERS]
    if response := answer.response:
        record["reply"] = response.text
        record["finish"] = response.finish
        record["reported_model"] = response.model or None
        record["logprobs"] = json.dumps(response.logprobs) if response.logprobs else None
    elif not answer.failure:
        record["reply"] = str(answer.value)
        record["finish"] = "stop"
    return record
