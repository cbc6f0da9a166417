"""Task types and metrics as extension points, and what `Scorer` does with them."""

import polars as pl
import pytest

import evalfleet
from evalfleet_collector.join import join_step_responses
from evalfleet_collector.statistics.score_matrix import split_cells
from evalfleet_schemas.config.task import Task
from evalfleet_schemas.errors import InputError
from evalfleet_tasks import extractor, registry
from evalfleet_tasks.protocols import Metric, TaskType
from evalfleet_tasks.scoring import Scorer

CLASSIFY = {"type": "classify", "labels": ["yes", "no"]}


class EchoTask(TaskType):
    default_metrics = ("echoes_input",)

    def parse_gold(self, reader):
        return {"gold": reader.parse_values(str.upper)}

    def parse_response(self, reply):
        return f"{reply.text} {reply.question}"


class EchoesInput(Metric):
    item_fields = ("input",)

    def score_item(self, item):
        return float(item.prediction == f"same {item.input}")


def test_a_registered_type_and_metric_need_no_other_change(
    in_process_project, mock_api, monkeypatch
):
    monkeypatch.setitem(registry.TASK_TYPES, "echo", EchoTask)
    monkeypatch.setitem(registry.METRICS, "echo", {"echoes_input": EchoesInput})
    in_process_project.write_data([("first", "a"), ("second", "b")])
    in_process_project.write_experiment(
        task={"type": "echo"}, dataset={"train": None}, prompts={"p": "{{ input }}"}
    )
    mock_api.reply_hook = lambda request: "same"
    result = in_process_project.run_in_process()
    assert result.scores.select("metric", "value").rows() == [("echoes_input", 1.0)]
    assert sorted(result.answers["gold"]) == ["A", "B"]
    assert "echo" in Task.model_json_schema()["properties"]["type"]["enum"]


def test_a_type_without_an_extractor_format_parses_a_quotation(monkeypatch):
    monkeypatch.setitem(registry.TASK_TYPES, "echo", EchoTask)
    task = Task(type="echo")
    assert "copied exactly" in extractor.build_messages(task, "maybe Rome", [])[1][1]
    output = extractor.Output("Rome", "maybe Rome", [], task, str.upper)
    assert extractor.parse_output(output) == "ROME"
    assert extractor.parse_output(output._replace(text="Paris")) is None


def test_errors_name_the_known_types_and_the_owner_of_a_key():
    with pytest.raises(ValueError, match=r"'classify', 'json', .* or 'text', not 'x'"):
        evalfleet.Task(type="x")
    with pytest.raises(ValueError, match="`tolerance` is for number tasks only"):
        evalfleet.Task(type="math", tolerance=0.1)


def test_default_metrics_are_registered():
    for name, task_type in registry.TASK_TYPES.items():
        assert set(task_type.default_metrics) <= registry.METRICS[name].keys()


def score_quarter(prediction, gold):
    return 0.25


def score_replies(scorer, replies, gold):
    rows = [scorer.parse_reply(reply, "stop") for reply in replies]
    answers = pl.DataFrame(rows, ["prediction", "status"], orient="row").with_columns(
        gold=pl.lit(gold), references=pl.lit([gold]), seed=0, model=pl.lit("m")
    )
    (cell,) = split_cells(scorer.score_answers(answers, lambda row: {}), ["model"], scorer.task)
    return cell


def test_a_plugin_metric_named_like_a_selected_builtin_is_rejected():
    with pytest.raises(InputError, match=r"task.metrics: 'f1' is .* rename"):
        Scorer(Task(**CLASSIFY, metrics=["f1"]), {"f1": score_quarter}, ("task",))


@pytest.mark.parametrize(
    "name",
    ["exact_match", "bleu", "bertscore", "correct", "status", "gold", "answered", "predicted"],
)
def test_a_plugin_metric_named_like_another_types_does_not_replace_accuracy(name):
    scorer = Scorer(Task(**CLASSIFY, metrics=[name, "accuracy"]), {name: score_quarter}, ())
    score_matrix = score_replies(scorer, ["yes", "no"], "yes").score_matrix
    assert (
        score_matrix.estimate_metric(name).value,
        score_matrix.estimate_metric("accuracy").value,
    ) == (
        0.25,
        0.5,
    )


@pytest.mark.parametrize("name", ["accuracy", "f1", "roc_auc"])
def test_a_text_task_may_have_plugins_named_like_classification_metrics(name):
    scorer = Scorer(Task(type="text", metrics=[name]), {name: score_quarter}, ())
    assert score_replies(scorer, ["yes"], "yes").score_matrix.estimate_metric(name).value == 0.25


REASONED_REPLY = "It is on the Tiber.\nAnswer: Rome"


def test_a_short_answer_task_takes_the_stated_answer():
    assert Scorer(Task(type="text"), {}, ()).parse_reply(REASONED_REPLY, "stop") == ("Rome", "ok")


@pytest.mark.parametrize("other_metric", ["chrf", "mine"])
def test_other_text_metrics_get_the_whole_reply(other_metric):
    task = Task(type="text", metrics=["exact_match", other_metric])
    scorer = Scorer(task, {"mine": score_quarter}, ())
    for gold in ("Rome", REASONED_REPLY):
        answers = score_replies(scorer, [REASONED_REPLY], gold).answers
        assert answers.select("prediction", "correct").row(0) == (REASONED_REPLY, True)


def test_a_text_step_outputs_its_whole_reply():
    scorer = Scorer(Task(type="text"), {}, ())
    assert scorer.parse_step_reply(REASONED_REPLY, "stop") == (REASONED_REPLY, "ok")
    assert scorer.parse_step_reply("**Answer:** <b>Rome</b>\n", "stop") == ("<b>Rome</b>", "ok")


def test_extracted_predictions_fill_only_unparsed_rows():
    absent = pl.lit(None, pl.String)
    slots = pl.DataFrame(
        {
            "reply": ["yes", "hmm", "hmm", "hmm"],
            "finish": ["stop", "stop", "stop", "length"],
            "extracted_prediction": ["no", "no", None, "no"],
        }
    ).with_columns(
        _answer_keys=pl.lit(["k"]),
        _forced_status=absent,
        error=absent,
        logprobs=absent,
        input=pl.lit("q"),
    )
    calls = pl.DataFrame({"key": ["k"], "cost": [0.0], "input_tokens": [1]})
    answers = join_step_responses(slots, calls, Scorer(Task(**CLASSIFY), {}, ()))
    assert answers.select("prediction", "status", "extracted").rows() == [
        ("yes", "ok", False),
        ("no", "ok", True),
        (None, "unparsed", False),
        (None, "truncated", False),
    ]
    assert "extracted_prediction" not in answers.columns
