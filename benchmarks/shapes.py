"""Measure the duration of each command on experiments of different shapes, at two sizes.

python -m benchmarks.shapes [SHAPE ...] [--items N ...]
"""

import argparse
import random
import time
from contextlib import closing
from typing import NamedTuple

from benchmarks.common import (
    CONCURRENCY,
    LATENCY_SECONDS,
    compile_source,
    create_project,
    print_table_header,
    print_table_row,
)
from tests.support.mock_api.server import MockApiServer
from tests.support.project import MODEL, PRICE


class Shape(NamedTuple):
    vocabulary: list
    words_per_item: int
    experiment_keys: dict


rng = random.Random(1)
WORDS = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(5000)]
CHINESE_CHARACTERS = [chr(0x4E00 + n) for n in range(3000)]
INTENT_LABELS = [f"{WORDS[n]}_{WORDS[n + 100]}" for n in range(77)]
STEPS = {
    "summary": {"prompt": "Summarise: {{ input }}"},
    "verdict": {"rubric": "Is it right?", "model": MODEL},
}
SHAPES = {
    "headlines": Shape(WORDS, 12, {}),
    "long articles": Shape(WORDS, 1500, {}),
    "Chinese": Shape(CHINESE_CHARACTERS, 40, {"shots": [10]}),
    "77 labels": Shape(
        WORDS, 12, {"task": {"type": "classify", "labels": INTENT_LABELS}, "shots": [10]}
    ),
    "similar examples": Shape(WORDS, 12, {"shots": [10], "examples": ["similar"]}),
    "a step and a judge": Shape(
        WORDS, 12, {"steps": STEPS, "prompts": {"p": "{{ steps.summary }}"}}
    ),
    "cut to fit": Shape(
        WORDS, 1500, {"prompts": {"p": {"user": "{{ input }}?", "fit": {"tokens": 500}}}}
    ),
    "text metrics": Shape(
        WORDS, 30, {"task": {"type": "text", "metrics": ["token_f1", "bleu", "rougeL"]}}
    ),
}
COMMANDS = {
    "plan": ("plan", "e.yaml"),
    "run": ("run", "e.yaml"),
    "cached run": ("run", "e.yaml"),
    "report": ("report", "runs/study"),
    "compare": ("compare", "runs/study", "runs/study"),
}


def measure_command_seconds(project, arguments):
    started_at = time.monotonic()
    project.run_cli(*arguments)
    return time.monotonic() - started_at


def measure_shape(shape, item_count):
    """Return the duration in seconds of each of COMMANDS."""
    task = shape.experiment_keys.get("task", {})
    labels = task.get("labels", ["clickbait", "news"])
    is_text_task = task.get("type") == "text"

    def generate_rows():
        for _ in range(item_count):
            text = " ".join(rng.choices(shape.vocabulary, k=shape.words_per_item))
            yield text, text if is_text_task else rng.choice(labels)

    def build_reply(request):
        if request.prompt.startswith("Grade"):
            return "Verdict: pass"
        if is_text_task or request.prompt.startswith("Summarise"):
            return request.prompt[-150:]
        return labels[len(request.prompt) % len(labels)]

    with closing(MockApiServer(record=False)) as mock_api, create_project(mock_api) as project:
        mock_api.reply_hook = build_reply
        mock_api.latency = LATENCY_SECONDS
        project.write_data(generate_rows())
        project.write_data(generate_rows(), "train.csv")
        project.write_experiment(
            model={"limits": {"concurrency": CONCURRENCY}, "price": PRICE}, **shape.experiment_keys
        )
        return [measure_command_seconds(project, arguments) for arguments in COMMANDS.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", choices=SHAPES)
    parser.add_argument("--items", nargs="+", type=int, default=[200, 10_000])
    options = parser.parse_args()
    compile_source()
    print(f"Seconds for {' / '.join(f'{count:,}' for count in options.items)} items\n")
    print_table_header("Shape", *COMMANDS)
    for name in options.shapes or SHAPES:
        durations_by_size = [measure_shape(SHAPES[name], count) for count in options.items]
        cells = [
            " / ".join(f"{seconds:.1f}" for seconds in command_durations)
            for command_durations in zip(*durations_by_size, strict=True)
        ]
        print_table_row(name, *cells)


if __name__ == "__main__":
    main()
