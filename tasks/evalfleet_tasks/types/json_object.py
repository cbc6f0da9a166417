"""`json`: the answer is a JSON value that conforms to the task's schema."""

import json
from collections.abc import Sequence
from typing import Any

from evalfleet_schemas.config.task import Task
from evalfleet_tasks.extractor_output import Output
from evalfleet_tasks.metrics.json_fields import compile_schema
from evalfleet_tasks.parsers.common import ParserInput
from evalfleet_tasks.parsers.json_values import parse_json
from evalfleet_tasks.protocols import GoldColumns, GoldReader, GoldSample, InferredConfig, TaskType

_SCHEMA_SAMPLE_SIZE = 1000
_JSON_TYPES = {
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


class JsonTask(TaskType):
    default_metrics = ("field_accuracy", "exact_match", "valid")
    config_keys = ("json_schema", "structured")
    is_json = True
    allows_multiple_gold_columns = True
    uses_question = False
    instruction = "Describe the input as JSON that fits this schema: {{ schema }}"
    answer_noun = "JSON"
    suggests_reasoning = False

    @classmethod
    def validate_config(cls, task: Task) -> None:
        if not task.json_schema:
            raise ValueError("a json task needs a `schema`")

    @classmethod
    def infer_config(cls, sample: GoldSample) -> InferredConfig | None:
        objects = sample.values
        if all(isinstance(value, list) for value in sample.values):
            objects = [element for value in sample.values for element in value]
        if not objects or not all(isinstance(value, dict) for value in objects):
            return None
        return InferredConfig({"schema": _infer_schema(sample.values[:_SCHEMA_SAMPLE_SIZE])})

    def prepare(self) -> None:
        self._is_valid = compile_schema(self.task.json_schema or {})

    def parse_gold(self, reader: GoldReader) -> GoldColumns:
        rows = reader.get_rows(reader.dataset.gold_columns)
        empty_value = "[]" if (self.task.json_schema or {}).get("type") == "array" else "{}"
        golds = reader.parse_rows(lambda row: _parse_gold_json(row, reader) or empty_value, rows)
        return {"gold": golds}

    def parse_response(self, reply: ParserInput) -> str | None:
        return parse_json(reply)

    def build_extractor_instruction(self, options: Sequence[str]) -> str:
        schema = json.dumps(self.task.json_schema, ensure_ascii=False)
        return (
            "Output only JSON with the values that the reply states. Omit every field that the "
            f"reply does not state. The JSON Schema is:\n{schema}"
        )

    def parse_extractor_output(self, output: Output) -> str | None:
        try:
            value = json.loads(output.text)
        except ValueError, RecursionError:
            return None
        return output.parse_value(output.text) if value else None

    def is_valid_step_output(self, value: str) -> bool:
        return self._is_valid(value)


def _parse_gold_json(row: tuple[Any, ...], reader: GoldReader) -> str:
    """Several gold columns are the fields of one object; a single one holds the whole value.

    The result is empty for a null or blank value, which `empty_gold: keep` allows.
    """
    if len(row) > 1:
        return reader.format_value(dict(zip(reader.dataset.gold_columns, row, strict=True)))
    text = reader.clean_value(reader.format_value(row[0]))
    try:
        value = json.loads(text or "null")
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{reader.column_label} is not JSON: {error}") from None
    if value is None:
        return reader.clean_value("")
    if not isinstance(value, dict | list):  # no reply is parsed as a scalar
        raise ValueError(f"{reader.column_label} must be a JSON object or array, not {text:.80}")
    return reader.format_value(value)


def _infer_schema(values: Sequence[Any]) -> dict[str, Any]:
    types = sorted({_JSON_TYPES.get(type(value), "string") for value in values})
    schema: dict[str, Any] = {"type": types[0] if len(types) == 1 else types}
    if objects := [value for value in values if isinstance(value, dict)]:
        keys = list(dict.fromkeys(key for value in objects for key in value))
        schema["properties"] = {
            key: _infer_schema([value.get(key) for value in objects]) for key in keys
        }
        schema |= {"required": keys, "additionalProperties": False}
    if "array" in types:
        elements = [element for value in values if isinstance(value, list) for element in value]
        schema["items"] = _infer_schema(elements or [""])
    return schema
