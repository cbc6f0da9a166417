"""Invalid input is reported with its location and reason, before any request is sent."""

import pytest

from evalfleet.cli.main import main
from tests.support.project import PROMPT, TASK, make_headlines


@pytest.fixture
def get_error_message(in_process_project, mock_api, capsys):
    def run_and_get_stderr(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(["run", "e.yaml", *arguments])
        assert (exit_info.value.code, mock_api.request_count) == (2, 0)
        return capsys.readouterr().err

    return run_and_get_stderr


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"shot": [0]}, "shot: unknown key; did you mean 'shots'?"),
        ({"model": {"limits": {"tmp": 5}}}, "models.small.limits.tmp: unknown key"),
        ({"model": {"id": "gpt"}}, "'gpt' is not provider/name"),
        ({"model": {"id": "nowhere/m"}}, "set NOWHERE_BASE_URL"),
        ({"model": {"id": "openai/m"}}, "OPENAI_API_KEY"),
        ({"model": {"params": {"base_url": "http://x"}}}, "never from an experiment"),
        ({"model": {"params": {"max_tokens": "many"}}}, "max_tokens must be a positive integer"),
        ({"shots": [0, -1]}, "shots.1: should be greater than or equal to 0"),
        ({"seeds": [1, 1]}, "1 is listed twice"),
        ({"name": "../up"}, "name: must be a directory name"),
        ({"task": None}, "`task` is missing"),
        ({"models": {}}, "`models` is missing"),
        ({"prompts": {}}, "`prompts` is missing"),
        ({"task": TASK | {"positive": "clickbiat"}}, "did you mean 'clickbait'?"),
        ({"task": TASK | {"metrics": ["acuracy"]}}, "did you mean 'accuracy'?"),
        ({"task": TASK | {"labels": {"clickbait": "Yes", "news": "yes."}}}, "would mean both"),
        ({"dataset": {"test": "gone.csv"}}, "gone.csv: No such file"),
        ({"dataset": {"input": "titel"}}, "did you mean 'title'?"),
        ({"dataset": {"input": "label"}}, "cannot be the gold column"),
        ({"prompts": {"p1": "{{ input }} {{ row.body }}"}}, "no column 'body'"),
        ({"prompts": {"p1": "{{ input }} {{ row.label }}"}}, "gives the answer away"),
        ({"prompts": {"p1": "{{ input }} {{ row['lab' ~ 'el'] }}"}}, "gives the answer away"),
        ({"prompts": {"p1": "{{ title }}"}}, "prompts.p1: there is no variable 'title'"),
        ({"prompts": {"p1": "Is {input} bait?"}}, "never uses {{ input }}"),
        ({"prompts": {"p1": "{{ input }"}}, "line 1 of the template"),
        ({"prompts": {"p1": {"sytem": "x", "user": PROMPT}}}, "p1.sytem: unknown key"),
        ({"prompts": {"p1": "{{ input.__class__.__mro__ }}"}}, "unsafe"),
        ({"prompts": {"p1": "{{ input * 10000000000 }}"}}, "too large"),
        ({"prompts": {"p1": "{{ 1 // (input != 'news 18') }}"}}, "item at test.csv:21"),
        ({"prompts": {"p1": "{{ input }}"}, "shots": [0, 5]}, "never uses `examples`"),
        ({"shots": [13]}, "has only 12"),
    ],
)
def test_invalid_experiment_is_rejected(in_process_project, get_error_message, overrides, expected):
    in_process_project.write_experiment(**overrides)
    assert expected in get_error_message()


def test_error_includes_line_number(in_process_project, get_error_message):
    text = (in_process_project.directory / "e.yaml").read_text()
    in_process_project.write_file("e.yaml", text.replace("gold:", "gld:"))
    line_number = text[: text.index("gold:")].count("\n") + 1
    assert f"e.yaml:{line_number}: datasets.mine.gld" in get_error_message()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "expected keys"),
        ("name: a\nname: b\n", "e.yaml:2: name: this key is given twice"),
        ("name: a\n\tshots: 1\n", "e.yaml:2: not valid YAML"),
        ("prompts:\n  p: {{ input }}\n", "needs quotes"),
        ("a: &a [*a]\n", "levels"),
        ("a: " + "[" * 5000, "nested too deeply"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30)),
            "values",
        ),
    ],
    ids=range(7),
)
def test_malformed_yaml_is_rejected(in_process_project, get_error_message, text, expected):
    in_process_project.write_file("e.yaml", text)
    assert expected in get_error_message()


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([("two\nlines", "news"), ("x", "nwes")], "test.csv:4: 'nwes' in 'label' is not one of"),
        ([("x", "news"), ("y", "")], "test.csv:3: 'label' is empty"),
        ([("x", "news"), ("y", "news", "z")], "test.csv:3: 3 values for 2 columns"),
        ([], "no rows"),
    ],
)
def test_invalid_data_row_is_rejected(in_process_project, get_error_message, rows, expected):
    in_process_project.write_data(rows)
    assert expected in get_error_message()


def test_shots_above_pool_size_are_rejected(in_process_project, get_error_message):
    in_process_project.write_data(make_headlines(3, start=500), "train.csv")
    in_process_project.write_experiment(shots=[5])
    assert "has only 3" in get_error_message()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--only", "shots=3"], "there is no shots '3'"),
        (["--only", "modle=x"], "did you mean 'model'?"),
        (["--model", "bare"], "--model: 'bare' is not provider/name"),
        (["--limit", "0"], "above 0"),
        (["--out", "test.csv/x"], "cannot write results"),
        (["--redis", "localhost"], "not of the form redis://"),
    ],
)
def test_invalid_command_option_is_rejected(get_error_message, arguments, expected):
    assert expected in get_error_message(*arguments)
