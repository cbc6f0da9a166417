"""Run the detection study on the five datasets with local test files, at a size for two cores.

python -m benchmarks.detection DATA [STEP ...] [--limit N]

DATA is a directory with the files that the experiment names as `local`. The steps are baselines,
bert, choice, chat, variants, errors and race. Results go to runs/detection-STEP, and every step
resumes.
"""

import argparse
from pathlib import Path

import evalfleet
from evalfleet.cli.output import format_result
from evalfleet_scheduler.config.compiler import GridOptions, compile_experiment
from evalfleet_scheduler.config.yaml_loader import YamlLoader

EXAMPLE_DIRECTORY = Path(__file__).parents[1] / "examples/detection"
SMALL_BASELINES = ["TextCNN", "BiLSTM", "GatedCNN", "fastText", "TF-IDF"]
# Sina's and Tencent's train files are unavailable, so their test files are split, which leaves
# enough rows for one training size each. None keeps the experiment's sizes.
AVAILABLE_TRAIN_SIZES = {"DLC": None, "CND": None, "SCC": None, "Sina": [200], "Tencent": [400]}


def load_available_experiment(file_name="experiment.yaml"):
    """Load an experiment of the study, and apply AVAILABLE_TRAIN_SIZES."""
    experiment = YamlLoader(EXAMPLE_DIRECTORY / file_name).load_experiment()
    split_datasets = {
        name: experiment.datasets[name].model_copy(
            update={"train": None, "split": 0.3, "train_sizes": train_sizes}
        )
        for name, train_sizes in AVAILABLE_TRAIN_SIZES.items()
        if train_sizes
    }
    overrides = {
        "datasets": experiment.datasets | split_datasets,
        "references": str(EXAMPLE_DIRECTORY / "published.csv"),
    }
    return experiment.model_copy(update=overrides)


def run_stage(name, data_directory, limit, experiment=None, models=(), **axis_filter):
    """Run the cells that match `axis_filter` on at most `limit` items, and print the result."""
    result = evalfleet.run(
        experiment or load_available_experiment(),
        data=data_directory,
        out=f"runs/detection-{name}",
        limit=limit,
        models=models,
        only={"dataset": list(AVAILABLE_TRAIN_SIZES)} | axis_filter,
        progress=False,
    )
    print(*format_result(result), sep="\n", flush=True)


def run_baselines_stage(data_directory, limit=None):
    run_stage("baselines", data_directory, limit, model=SMALL_BASELINES)


def run_bert_stage(data_directory, limit=1000):
    run_stage("bert", data_directory, limit, model="BERT", seed=1)


def run_choice_stage(data_directory, limit=1000):
    """Select the best method on a split of the training rows, without using any test item."""
    experiment = load_available_experiment()
    train_sizes = {"DLC": 600, "SCC": 2000}
    axis_filter = {"dataset": list(train_sizes), "model": ["TF-IDF"]}
    compiled = compile_experiment(experiment, GridOptions(only=axis_filter, data=data_directory))
    datasets = {
        name: evalfleet.Dataset(
            test=compiled.grid.splits[name].training_pool.frame.select("input", "gold"),
            split=0.5,
            input="input",
            gold="gold",
            train_sizes=train_size,
        )
        for name, train_size in train_sizes.items()
    }
    run_stage(
        "choice",
        data_directory,
        limit,
        experiment.model_copy(update={"datasets": datasets, "references": None, "tables": {}}),
        dataset=list(datasets),
        model=[*SMALL_BASELINES, "BERT"],
        seed=1,
    )


def run_chat_stage(data_directory, limit=40):
    model = evalfleet.Model(
        id="local/HuggingFaceTB/SmolLM2-135M-Instruct", params={"max_tokens": 24, "temperature": 0}
    )
    experiment = load_available_experiment().model_copy(update={"models": {"SmolLM2-135M": model}})
    # One dataset at a time, so that more requests in a batch share their few-shot prefix.
    for dataset_name in AVAILABLE_TRAIN_SIZES:
        evalfleet.run(
            experiment,
            data=data_directory,
            out="runs/detection-chat",
            limit=limit,
            only={"dataset": dataset_name, "seed": 1},
            progress=False,
        )
    run_stage("chat", data_directory, limit, experiment, seed=1)


def run_variants_stage(data_directory, limit=200):
    model_id = "local/google/flan-t5-base"
    run_stage(
        "variants",
        data_directory,
        limit,
        load_available_experiment("variants.yaml"),
        models=[model_id],
        dataset="DLC",
        model=model_id,
        prompt="P1",
        seed=1,
    )


def run_errors_stage(data_directory, limit=200):
    model = evalfleet.Model(
        id="local/google/flan-t5-base", params={"max_tokens": 16, "temperature": 0}
    )
    experiment = load_available_experiment("errors.yaml")
    experiment = experiment.model_copy(update={"models": {"flan-t5-base": model}})
    run_stage("errors", data_directory, limit, experiment, dataset="DLC", prompt="P1", seed=1)


def run_race_stage(data_directory, limit=2000):
    """Collect six cells of real answers, as input for benchmarks.races."""
    experiment = load_available_experiment()
    headlines_path = EXAMPLE_DIRECTORY.parent / "headlines/experiment.yaml"
    headlines = YamlLoader(headlines_path).load_experiment()
    params = {"max_tokens": 12, "temperature": 0}
    models = {
        name: evalfleet.Model(id=f"local/google/{name}", params=params)
        for name in ("flan-t5-small", "flan-t5-base")
    }
    prompts = experiment.prompts | {"which-site": headlines.prompts["which-site"]}
    experiment = experiment.model_copy(
        update={"task": headlines.task, "prompts": prompts, "models": models}
    )
    run_stage("race", data_directory, limit, experiment, dataset="SCC", shots=0, seed=1)


STAGES = {
    "baselines": run_baselines_stage,
    "bert": run_bert_stage,
    "choice": run_choice_stage,
    "chat": run_chat_stage,
    "variants": run_variants_stage,
    "errors": run_errors_stage,
    "race": run_race_stage,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("steps", nargs="*", choices=STAGES)
    parser.add_argument("--limit", type=int, help="items per dataset; overrides each step's limit")
    options = parser.parse_args()
    overrides = {"limit": options.limit} if options.limit else {}
    for name in options.steps or STAGES:
        STAGES[name](options.data, **overrides)


if __name__ == "__main__":
    main()
