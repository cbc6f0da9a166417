"""The examples and the manual's code run, and match the experiment schema."""

import json
import re
from pathlib import Path

import jsonschema
import polars as pl
import pytest
import yaml

import evalfleet
from evalfleet_scheduler.config.yaml_loader import YamlLoader

REPOSITORY_ROOT = Path(__file__).parents[3]
EXAMPLES = sorted((REPOSITORY_ROOT / "examples").glob("*/*.yaml"))
SEPARATELY_TESTED = ("detection", "spoiling", "likelihood")
SMALL_EXAMPLES = [file for file in EXAMPLES if file.parent.name not in SEPARATELY_TESTED]


@pytest.mark.parametrize("file", SMALL_EXAMPLES, ids=lambda file: file.parent.name)
def test_example_scores_zero_for_nonsense_and_one_for_gold(in_process_project, mock_api, file):
    mock_api.reply_hook = lambda request: "Hmm"
    nonsense_result = evalfleet.run(file, models=["myhost/blank"])
    is_error = pl.col("metric").is_in(["mae", "rmse"])
    scores = nonsense_result.scores.filter(~is_error)
    assert nonsense_result.complete and scores["value"].max() < 0.1
    items = nonsense_result.answers.unique("input").to_dicts()

    def reply_with_gold(request):
        item = max(items, key=lambda item: request.prompt.rfind(item["input"]))
        if "options" not in item:
            return item["gold"]
        gold_option = item["options"]["ABCD".index(item["gold"])]
        return re.search(f"(.)\\. {gold_option}\n", request.prompt)[1]  # its shuffled letter

    mock_api.reply_hook = reply_with_gold
    scores = evalfleet.run(file, models=["myhost/oracle"]).scores
    assert scores.filter(~is_error)["value"].min() == pytest.approx(1)
    assert scores.filter(is_error)["value"].sum() == 0


def test_code_blocks_in_the_manual_run(in_process_project, mock_api):
    def read_code_block(page, language):
        text = (REPOSITORY_ROOT / "docs" / page).read_text("utf-8")
        return re.search(f"```{language}\n(.*?)```", text, re.S)[1]

    in_process_project.write_file("experiment.yaml", read_code_block("experiments.md", "yaml"))
    exec(read_code_block("python.md", "python"), {})
    assert mock_api.billed_count == 20 * 2 * 3 + 2


def test_json_schema_accepts_examples_and_rejects_unknown_key(project):
    schema = json.loads(project.run_cli("schema").stdout)
    for file in reversed(EXAMPLES):
        experiment = yaml.safe_load(file.read_text())
        jsonschema.validate(experiment, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(experiment | {"shot": 1}, schema)


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_example_params_are_valid_for_reasoning_models(file):
    for model in YamlLoader(file).load_experiment().models.values():
        needs_reasoning_off = model.params.keys() & {"temperature", "logprobs", "max_tokens"}
        is_replaced_in_readme = file.parent.name == "headlines"  # by Claude, keeping the params
        if is_replaced_in_readme or model.id.startswith("anthropic/"):
            assert not needs_reasoning_off
        elif model.id.startswith("openai/") and needs_reasoning_off:
            assert model.params["reasoning_effort"] == "none"
