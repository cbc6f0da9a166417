"""Typing of unquoted YAML scalars, and escapes in quoted ones."""

import pytest

from evalfleet_scheduler.config.compiler import GridOptions, compile_experiment
from evalfleet_scheduler.config.yaml_loader import YamlLoader
from evalfleet_schemas.errors import InputError

UNQUOTED_VALUES_YAML = """
name: 2027
task:
  type: classify
  labels: {yes: [Yes, true], no: No, 007: , NA: , 1: one, null: nothing}
  positive: yes
datasets:
  d: {test: test.csv, input: title, gold: label}
prompts: {1: "{{ input }}"}
models:
  a: &base
    id: myhost/a
    params: {temperature: 0, top_p: 1e-1, logprobs: true, stop: [no, "5"], effort: none}
  b: {<<: *base, id: myhost/b, limits: {tpm: 1_000_000}}
seeds: 3
"""


def test_unquoted_scalars_stay_text_except_in_params(in_process_project):
    in_process_project.write_file("e.yaml", UNQUOTED_VALUES_YAML)
    golds = ["yes", "no", "007", "NA", "1", "null"]
    in_process_project.write_data([(f"item {gold}", gold) for gold in golds])
    compiled = compile_experiment("e.yaml", GridOptions())
    experiment = compiled.experiment
    assert list(experiment.task.labels) == golds
    assert experiment.task.labels["yes"] == ["Yes", "true"]
    assert compiled.grid.splits["d"].test.frame.sort("row")["gold"].to_list() == golds
    params = {
        "temperature": 0,
        "top_p": 0.1,
        "logprobs": True,
        "stop": ["no", "5"],
        "effort": "none",
    }
    assert experiment.models["b"].params == params
    assert (experiment.models["b"].limits.tpm, experiment.seeds) == (1e6, [3])


@pytest.mark.parametrize(
    ("scalar", "message"),
    [
        (
            r'"Put it in \boxed{}"',
            r"\\b of \\boxed is the control character U\+0008.*single quotes",
        ),
        (r'"é \frac{1}{2}"', r"U\+000C"),
        (r'"2 \times 3"', r"U\+0009"),
        (r'"data\reviews.csv"', r"U\+000D"),
        (r'"(\d+)"', "unknown escape.*single quotes"),
    ],
)
def test_unintended_escape_is_rejected(tmp_path, scalar, message):
    (tmp_path / "e.yaml").write_text(f"name: e\nprompt: {scalar}\n")
    with pytest.raises(InputError, match=rf"e\.yaml:2: .*{message}"):
        YamlLoader(tmp_path / "e.yaml").parse_file()


def test_intended_escapes_are_kept(tmp_path):
    (tmp_path / "e.yaml").write_text(r"""["a\nnext\tto\r\n\\boxed\f", '\boxed']""")
    assert YamlLoader(tmp_path / "e.yaml").parse_file() == ["a\nnext\tto\r\n\\boxed\f", r"\boxed"]
