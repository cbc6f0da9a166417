"""The node that computes the metric `bertscore`, with a local encoder."""

import json

from evalfleet_scheduler.steps.compile_context import CompileContext, RequestSpec
from evalfleet_scheduler.steps.graph import ItemContext, Node
from evalfleet_schemas.config.model import Model
from evalfleet_schemas.messages import Message

# Hashed into cache keys, so it must never change.
BERTSCORE_MODEL = Model(id="local/FacebookAI/roberta-large", params={"layer": 17})


def build_bertscore_node(answer_node: Node, context: CompileContext) -> Node:
    """Return a node whose value is the answer's best F1 over the references, clamped to [0, 1]."""

    def render_messages(item_context: ItemContext) -> list[Message]:
        answer = item_context.get_output(answer_node)
        references = context.items.get_references(item_context.item.index)
        return [("user", text) for text in (answer, *references)]

    binding_name = context.dataset.register_model(context.config_path, BERTSCORE_MODEL, "bertscore")
    get_response = context.compile_request(RequestSpec(binding_name, render_messages))

    def score_answer(item_context: ItemContext) -> float:
        f1_scores = json.loads(get_response(item_context, lambda: "[0]").text)
        return float(max(0, min(1, max(f1_scores))))

    return context.build_node(score_answer)
