"""Compare `method: likelihood` with lm-evaluation-harness, item for item.

    python -m benchmarks.likelihood FILE [--model ID] [--items N] [--shots 0|1]

FILE is JSON Lines, optionally gzipped, with `input`, a list of `options` and a letter in `gold`.
It needs uv, which installs the harness in an environment that borrows this one's torch.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from string import ascii_uppercase

import numpy as np
import polars as pl
from platformdirs import user_cache_path

PROMPT = "Question: {{ input }}\nAnswer:"
JOB_PATH = Path(__file__).parent / "peers/lm_eval_likelihood_job.py"
ITEM_SCHEMA = {"input": pl.String, "options": pl.List(pl.String), "gold": pl.String}
MAX_ITEM_CHARACTERS = 300  # of the input and the longest option; bounds the running time
MAX_DIFFERENCE = 1e-3  # between two log-likelihoods


def install_harness(environment):
    """Return the environment's interpreter. accelerate's dependencies would include torch."""
    python = environment / "bin/python"
    for arguments in (
        ["venv", "--allow-existing", "-p", sys.executable, environment],
        ["pip", "install", "-p", python, "lm-eval==0.4.13", "psutil"],
        ["pip", "install", "-p", python, "--no-deps", "accelerate"],
    ):
        subprocess.run(["uv", "--quiet", *arguments], check=True)
    return python


def sample_items(path, count):
    """Return distinct short items, with stripped options and the gold option's index."""
    options = pl.col("options").list.eval(pl.element().str.strip_chars())
    longest_option = options.list.eval(pl.element().str.len_chars()).list.max()
    return (
        pl.read_ndjson(path, schema=ITEM_SCHEMA)
        .unique("input", keep="first", maintain_order=True)
        .filter(pl.col("input").str.len_chars() + longest_option <= MAX_ITEM_CHARACTERS)
        .sample(count, seed=1)
        .with_columns(options, pl.col("gold").replace_strict(list(ascii_uppercase), range(26)))
    )


def measure_cpu_seconds(command, directory, **variables):
    """Run `command`, and return its CPU time."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        command, cwd=directory, env=os.environ | variables, check=True, stdout=sys.stderr
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def run_evalfleet(directory, splits, options):
    for name, items in splits.items():
        items.write_ndjson(directory / f"{name}.jsonl")
    dataset = {"input": "input", "options": "options", "gold": "gold", "gold_is": "index"}
    experiment = {
        "name": "job",
        "task": {"type": "choice", "method": "likelihood"},
        "datasets": {"job": {name: f"{name}.jsonl" for name in splits} | dataset},
        "prompts": {"plain": {"user": PROMPT}},
        "models": {"model": f"local/{options.model}"},
        "shots": [options.shots],
    }
    (directory / "e.yaml").write_text(json.dumps(experiment))
    command = [sys.executable, "-m", "evalfleet", "run", "e.yaml"]
    seconds = measure_cpu_seconds(command, directory, EVALFLEET_HOME=str(directory / "home"))
    answers = pl.read_parquet(directory / "runs/job/answers.parquet").sort("row")
    return answers.select("log_likelihoods", acc="correct", acc_norm="score_accuracy_norm"), seconds


def run_harness(directory, splits, options):
    job = {name: items.to_dicts() for name, items in splits.items()}
    job |= {"prompt": PROMPT, "model": options.model, "shots": options.shots}
    (directory / "job.json").write_text(json.dumps(job))
    command = [install_harness(options.env.resolve()), JOB_PATH]
    seconds = measure_cpu_seconds(command, directory, PYTHONPATH=sysconfig.get_path("purelib"))
    return pl.read_json(directory / "samples.json"), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--items", type=int, default=100)
    parser.add_argument("--shots", type=int, choices=(0, 1), default=0)
    parser.add_argument(
        "--env", type=Path, default=user_cache_path("evalfleet-peers") / "lm-eval-hf"
    )
    options = parser.parse_args()

    items = sample_items(options.file, options.items + 1)
    splits = {"train": items[:1], "test": items[1:]}  # so that both tools select the same example
    with tempfile.TemporaryDirectory() as directory:
        actual, actual_seconds = run_evalfleet(Path(directory), splits, options)
        expected, expected_seconds = run_harness(Path(directory), splits, options)

    differences = np.abs(
        np.concat((actual["log_likelihoods"] - expected["log_likelihoods"]).to_list())
    )
    print(f"{options.model}: {actual.height} items, {len(differences)} options")
    print(f"largest difference of a log-likelihood: {differences.max():.1e}")
    mismatch_count = 0
    for metric in ("acc", "acc_norm"):
        count = (actual[metric].cast(float) != expected[metric]).sum()
        mismatch_count += count
        print(
            f"{metric}: evalfleet {actual[metric].mean():.3f}, "
            f"lm-eval {expected[metric].mean():.3f}, different on {count} items"
        )
    print(f"CPU seconds: evalfleet {actual_seconds:.0f}, lm-eval {expected_seconds:.0f}")
    if mismatch_count or differences.max() > MAX_DIFFERENCE:
        sys.exit("FAILED: the results differ")


if __name__ == "__main__":
    main()
