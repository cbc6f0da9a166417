"""The node that gives judges and model-based metrics the text of an item's answer."""

from evalfleet_scheduler.config.scorer_factory import make_visible_text_parser
from evalfleet_scheduler.steps.compile_context import CompileContext
from evalfleet_scheduler.steps.graph import ItemContext, Node, StepFailed
from evalfleet_tasks.registry import get_task_type


def build_graded_answer_node(
    answer_node: Node, extractor_node: Node | None, context: CompileContext
) -> Node:
    """Return the node of `steps.answer`.

    It fails for an answer that has no prediction, which therefore scores 0 without a request.
    """
    task = context.dataset.task
    parse_visible_text = make_visible_text_parser(allow_truncated=True)
    parse_full_text = None
    if get_task_type(task).is_free_text:
        # As a step's output, a text answer is kept in full, not reduced to a stated final answer.
        parse_full_text = context.dataset.scorer_factory.make_step_parser(context.config_path, task)

    def get_answer_text(item_context: ItemContext) -> str | None:
        item = item_context.item
        response = item_context.get_response(answer_node)
        prediction, status = context.parse_prediction(response, item.index)
        if prediction is None and extractor_node:
            prediction = item_context.get_output(extractor_node)
        keys = item.evaluate_node(answer_node).request_keys | item_context.result.request_keys
        if prediction is None and not item.response_provider.get_placeholder_text(keys):
            raise StepFailed(status, None)
        if parse_full_text:
            full_text = parse_full_text(response.text, response.finish)[0] or prediction
            if full_text:
                return full_text
        return parse_visible_text(response.text, "stop")[0]

    return context.build_node(get_answer_text)
