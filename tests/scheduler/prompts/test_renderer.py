"""The messages that are rendered for an experiment's items."""

from evalfleet_scheduler.config.compiler import GridOptions, compile_experiment
from evalfleet_scheduler.requests.generator import GridRequestGenerator
from tests.support.project import make_headlines


def render_messages(project, **overrides):
    project.write_experiment(**overrides)
    generator = GridRequestGenerator(compile_experiment("e.yaml", GridOptions()).grid, None)
    return [request.messages for request in generator.take_ready_requests("small", 1000)]


def test_other_test_items_are_examples_without_train_file(in_process_project):
    in_process_project.write_data(make_headlines(3))
    for ((_, prompt),) in render_messages(in_process_project, dataset={"train": None}, shots=[2]):
        assert [prompt.count(title) for title, _ in make_headlines(3)] == [1, 1, 1]


def test_duplicate_in_train_file_is_excluded_from_examples(in_process_project):
    in_process_project.write_data([("Same  text", "news")])
    in_process_project.write_data([("same text", "news"), *make_headlines(2)], "train.csv")
    ((_, prompt),) = render_messages(in_process_project, shots=[2])[0]
    assert "same text" not in prompt and prompt.count("Input:") == 3


def test_chat_prompt_renders_examples_as_turns(in_process_project):
    in_process_project.write_data([("item", "news")])
    in_process_project.write_data([("example", "clickbait")], "train.csv")
    chat_prompt = {"system": "One of {{ labels | join(', ') }}.", "user": "T: {{ row.title }}"}
    assert render_messages(in_process_project, prompts={"p": chat_prompt}, shots=[1]) == [
        [
            ("system", "One of clickbait, news."),
            ("user", "T: example"),
            ("assistant", "Yes, it is a clickbait"),
            ("user", "T: item"),
        ]
    ]
