"""The node that sends a reply which the task's rules leave unparsed to `task.extractor`."""

from evalfleet_scheduler.config.scorer_factory import make_visible_text_parser
from evalfleet_scheduler.steps.compile_context import CompileContext, RequestSpec
from evalfleet_scheduler.steps.dataset_context import DatasetContext
from evalfleet_scheduler.steps.graph import ItemContext, Node
from evalfleet_schemas.errors import ExperimentError
from evalfleet_schemas.messages import Message
from evalfleet_tasks import extractor


def build_extractor_node(answer_node: Node, context: CompileContext) -> Node:
    """Return a node whose value is the extracted prediction, or None if there is none."""
    return context.build_node(_Extractor(answer_node, context).extract_prediction)


class _Extractor:
    def __init__(self, answer_node: Node, context: CompileContext) -> None:
        self._answer_node = answer_node
        self._context = context
        self._task = context.dataset.task
        self._parse_visible_text = make_visible_text_parser()
        # `extract` and `parser` describe the evaluated model's replies, not the extractor's.
        self._parse_value = context.dataset.scorer_factory.make_prediction_parser(
            self._task.model_copy(update={"extract": None, "parser": None})
        )
        # Unseeded, so that identical replies share one request and one prediction.
        spec = RequestSpec(_register_model(context.dataset), self._render_messages, is_seeded=False)
        self._get_response = context.compile_follow_up(spec, self._is_unparsed)

    def extract_prediction(self, item_context: ItemContext) -> str | None:
        response = self._get_response(item_context, lambda: "")
        if response is None:
            return None
        output = extractor.Output(
            text=self._parse_visible_text(response.text, response.finish)[0] or "",
            reply=self._get_visible_reply(item_context),
            options=self._get_options(item_context),
            task=self._task,
            parse_value=lambda value: self._parse_value(value, "stop")[0],
        )
        return extractor.parse_output(output)

    def _is_unparsed(self, item_context: ItemContext) -> bool | None:
        """Return whether the reply has text but no prediction; None if it is a placeholder."""
        if self._get_placeholder_reply(item_context):
            return None
        response = item_context.get_response(self._answer_node)
        _, status = self._context.parse_prediction(response, item_context.item.index)
        return status == "unparsed" and bool(self._get_visible_reply(item_context))

    def _render_messages(self, item_context: ItemContext) -> list[Message]:
        reply = self._get_placeholder_reply(item_context) or self._get_visible_reply(item_context)
        return extractor.build_messages(self._task, reply, self._get_options(item_context))

    def _get_placeholder_reply(self, item_context: ItemContext) -> str | None:
        answer_keys = item_context.item.evaluate_node(self._answer_node).request_keys
        return item_context.item.response_provider.get_placeholder_text(answer_keys)

    def _get_visible_reply(self, item_context: ItemContext) -> str:
        response = item_context.get_response(self._answer_node)
        return self._parse_visible_text(response.text, "stop")[0] or ""

    def _get_options(self, item_context: ItemContext) -> list[str]:
        return self._context.get_options(item_context.item.index) or []


def _register_model(dataset: DatasetContext) -> str:
    """Return the extractor's binding name, which includes the dataset's if the task is its own."""
    assert dataset.task.extractor
    if not dataset.config.task:
        return dataset.register_model(("task", "extractor"), dataset.task.extractor, "chat")
    # The binding is named after the last key of the path, so errors need their real path back.
    naming_path = ("task", f"extractor of {dataset.name}")
    try:
        return dataset.register_model(naming_path, dataset.task.extractor, "chat")
    except ExperimentError as error:
        message = str(error).removeprefix(f"{'.'.join(naming_path)}: ")
        raise ExperimentError(("datasets", dataset.name, "task", "extractor"), message) from None
