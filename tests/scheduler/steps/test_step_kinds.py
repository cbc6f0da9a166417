"""Step kinds as an extension point."""

from evalfleet_scheduler.steps.compile_context import RequestSpec
from evalfleet_scheduler.steps.protocols import StepKind
from evalfleet_scheduler.steps.registry import METRIC_NODE_BUILDERS, STEP_KINDS
from evalfleet_schemas.config.step import KEYS_BY_KIND, StepKeys
from evalfleet_tasks.registry import METRICS
from tests.support.project import MODEL


class UppercaseReplyKind(StepKind):
    """Sends `query` to the step's model. The field is borrowed, since a test cannot add one."""

    def list_templates(self, step):
        return [step.query]

    def compile_step(self, step, context):
        render_query = context.compile_template(step.query)
        binding_name = context.dataset.register_model(context.config_path, step.model, "chat")
        spec = RequestSpec(binding_name, lambda item: [("user", render_query(item))])
        get_response = context.compile_request(spec)
        return lambda item: get_response(item, lambda: "").text.upper()


def test_registered_kind_runs_with_inputs_and_conditions(in_process_project, mock_api, monkeypatch):
    monkeypatch.setitem(KEYS_BY_KIND, "query", StepKeys(("model",), required=("model",)))
    monkeypatch.setitem(STEP_KINDS, "query", UppercaseReplyKind())
    mock_api.reply_hook = lambda request: request.prompt
    steps = {
        "tagged": "<{{ input }}>",
        "answer": {
            "query": "{{ steps.tagged }}",
            "model": MODEL,
            "when": "'bait' in input",
            "otherwise": "skipped",
        },
    }
    in_process_project.write_experiment(task={"type": "text"}, steps=steps)
    replies = in_process_project.run_in_process().answers["reply"]
    assert (replies[0], replies[-1], mock_api.request_count) == ("<BAIT 1>", "skipped", 10)


def test_every_configurable_kind_and_step_metric_is_implemented():
    assert STEP_KINDS.keys() == KEYS_BY_KIND.keys() - {"variants"}
    metrics = {name: metric for group in METRICS.values() for name, metric in group.items()}
    step_metrics = {name for name, metric in metrics.items() if metric.is_computed_by_step}
    assert METRIC_NODE_BUILDERS.keys() == step_metrics
