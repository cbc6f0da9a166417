"""Writes the two prompt templates with which `evalfleet init` starts an experiment."""

import re
from typing import Any

from evalfleet.cli.init import column_names
from evalfleet.cli.init.column_profiles import Column
from evalfleet.cli.init.dataset_inference import InferredDataset
from evalfleet_tasks.no_answer import NO_ANSWER
from evalfleet_tasks.registry import TASK_TYPES

_NO_ANSWER_INSTRUCTION = f'If the input does not give one, the answer is "{NO_ANSWER}".'


def build_starter_prompts(inferred: InferredDataset) -> dict[str, Any]:
    """Return the experiment's `prompts`: `direct`, and either `reasoned` or `chat`."""
    task_type = TASK_TYPES[inferred.task["type"]]
    answer_noun = inferred.answer_noun or task_type.answer_noun
    question = _build_question(inferred)
    item = _build_item_template(inferred, variable_prefix="")
    example = _build_item_template(inferred, variable_prefix="example.")
    examples = (
        "{% for example in examples %}\n"
        + example
        + "\nAnswer: {{ example.answer }}\n\n{% endfor %}"
    )
    instruction = f"{question} Reply with the {answer_noun} alone."
    prompts: dict[str, Any] = {"direct": f"{instruction}\n\n{examples}\n{item}\nAnswer:\n"}
    if task_type.suggests_reasoning:
        reasoning = f'Think briefly, then end with "Answer: " and the {answer_noun}.'
        prompts["reasoned"] = f"{question} {reasoning}\n\n{examples}\n{item}\n"
    else:
        prompts["chat"] = {"system": instruction, "user": item}
    return prompts


def _build_question(inferred: InferredDataset) -> str:
    """Return the task type's instruction, or a more specific one that the columns suggest."""
    task_type = TASK_TYPES[inferred.task["type"]]
    gold = inferred.roles.gold
    labels = inferred.task.get("labels")
    if isinstance(labels, dict) and list(labels.values()) == [["yes"], ["no"]]:
        return _build_yes_no_question(inferred)
    if task_type.is_free_text and gold.key in column_names.SUMMARY_NAMES:
        return "Summarize the text."
    if task_type.is_free_text and column_names.is_language_name(gold.key):
        return f"Translate the text into this language: {gold.key}."
    instruction = inferred.instruction or task_type.instruction
    if task_type.is_free_text and inferred.dataset.get("empty_gold") == "keep":
        return f"{instruction} {_NO_ANSWER_INSTRUCTION}"
    return f"{_format_title(gold)} {instruction}" if "?" in gold.name else instruction


def _build_yes_no_question(inferred: InferredDataset) -> str:
    """Derive the question from the gold column's name: `is_spam` asks "Is the text spam?"."""
    gold = inferred.roles.gold
    if "?" in gold.name:  # a form's question
        return f"{_format_title(gold)} Answer yes or no."
    if gold.has_generated_name or column_names.is_gold_name(gold.key):
        return "Is the answer yes or no?"
    topic = column_names.format_words(gold.name).removeprefix("is ")
    is_pair = all(column_names.PAIR_MEMBER_NAME.fullmatch(one.key) for one in inferred.roles.shown)
    return f"Is the {'pair' if is_pair else 'text'} {topic}, yes or no?"


def _build_item_template(inferred: InferredDataset, variable_prefix: str) -> str:
    """Return the Jinja lines that show an item's prompt columns and its options."""
    roles = inferred.roles
    lines = []
    for number, column in enumerate(roles.shown, 1):
        title = "Input"
        if len(roles.shown) > 1:
            title = f"Text {number}" if column.has_generated_name else _format_title(column)
        variable = "input" if column is roles.input else f"row[{column.name!r}]"
        if _has_text_lists(column):
            variable = f"row[{column.name!r}] | join(' ')"
        lines.append(f"{title}: {{{{ {variable_prefix}{variable} }}}}")
    if roles.options:
        lines.append(f"{{{{ {variable_prefix}options }}}}")
    return "\n".join(lines)


def _format_title(column: Column) -> str:
    """Return the column's name without a parent's, and without Jinja's delimiters."""
    name = column.name if " " in column.name else column.name.rpartition(".")[2]
    title = " ".join(re.sub(r"[{}]", "", name).split())
    return title[:1].upper() + title[1:]


def _has_text_lists(column: Column) -> bool:
    """Return whether the values are lists of paragraphs, which read better joined."""
    return all(
        isinstance(value, list) and all(isinstance(element, str) for element in value)
        for value in column.values
    )
