"""Measure agreement with published parses of real model replies, and the CPU time per parse.

python -m benchmarks.replies DIRECTORY

DIRECTORY has a `NAME.jsonl.gz` file for each set, with the fields `task`, `input`, `options`,
`gold`, `reply`, `authors_correct` and, where it was published, `authors_prediction`.
"""

import gzip
import json
import math
import sys
import tempfile
import time
import zlib
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from timeit import repeat

import evalfleet
from evalfleet_tasks.parsers.choices import parse_choice
from evalfleet_tasks.parsers.common import parse_response
from evalfleet_tasks.parsers.expressions import parse_expression
from evalfleet_tasks.parsers.json_values import parse_json
from evalfleet_tasks.parsers.labels import LabelParser
from evalfleet_tasks.parsers.numbers import parse_number
from evalfleet_tasks.parsers.text import parse_full_text, parse_short_answer
from evalfleet_tasks.parsers.verdicts import VerdictParser

SUBSETS = ("development", "held out", "all")
QUESTION = "Tom has 3 apples and buys 4. How many apples does he have?"
OPTIONS = ["five", "six", "seven", "eight"]
PARAGRAPH = (
    "We compare the 3 remaining cases, and note that option A gives 12 + 30 = 42, which is not "
    "positive. The **second** step needs care — the result depends on it.\n\n"
)
LONG_REPLY = PARAGRAPH * (23_000 // len(PARAGRAPH) + 1)
PARSERS_AND_CUES = {
    "classify": (
        LabelParser({name: [name] for name in ("positive", "negative")}),
        "Label: positive",
    ),
    "choice": (parse_choice, "Answer: C"),
    "number": (parse_number, "Answer: 7"),
    "math": (parse_expression, "\\boxed{7}"),
    "short text": (parse_short_answer, "Answer: seven"),
    "full text": (parse_full_text, "Answer: seven"),
    "json": (parse_json, '{"apples": 7}'),
    "judge": (VerdictParser(["fail", "pass"]), "Verdict: pass"),
}


def load_rows(path):
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def get_subset(row):
    """Return the row's subset. A third of the inputs was held out from parser development."""
    return "held out" if zlib.crc32(row["input"].encode()) % 3 == 0 else "development"


def score_rows(rows):
    """Yield each row with its row of `answers`, as `evalfleet score` produces it."""
    rows_by_task = defaultdict(list)
    for row in rows:
        rows_by_task[json.dumps(row["task"]), "options" in row].append(row)
    for (task_json, has_options), task_rows in rows_by_task.items():
        task = json.loads(task_json)
        with tempfile.TemporaryDirectory() as directory:
            items_path = Path(directory, "items.jsonl")
            replies_path = Path(directory, "model.jsonl")
            write_jsonl(items_path, [create_item(*pair) for pair in enumerate(task_rows)])
            replies = [{"id": i, "prediction": row["reply"]} for i, row in enumerate(task_rows)]
            write_jsonl(replies_path, replies)
            dataset = {"test": str(items_path), "input": "input", "gold": "gold"}
            if has_options:
                dataset["options"] = "options"
            if task["type"] == "choice":
                dataset["gold_is"] = "letter"
            experiment = {"name": "replies", "task": task, "datasets": {"items": dataset}}
            result = evalfleet.score(experiment, replies_path, out=Path(directory, "output"))
            for answer in result.answers.iter_rows(named=True):
                yield task_rows[answer["row"]], answer


def create_item(index, row):
    gold = row["gold"].lower() if row["task"]["type"] == "classify" else row["gold"]
    return {"id": index, "input": row["input"], "gold": gold, "options": row.get("options")}


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def agrees_with_authors(row, answer):
    """Compare predictions where the authors published theirs, and otherwise correctness."""
    if "authors_prediction" not in row:
        return answer["correct"] == row["authors_correct"]
    prediction = answer["prediction"]
    published = row["authors_prediction"]
    if row["task"]["type"] == "number" and prediction is not None and published is not None:
        return math.isclose(float(prediction), float(published), rel_tol=1e-6)
    return prediction == published


def count_outcomes(rows):
    """Return for each subset how many replies agree, differ with status `ok`, or are not parsed."""
    counts = {subset: Counter() for subset in SUBSETS}
    for row, answer in score_rows(rows):
        if agrees_with_authors(row, answer):
            outcome = "same"
        else:
            outcome = "different" if answer["status"] == "ok" else "no prediction"
        counts[get_subset(row)][outcome] += 1
        counts["all"][outcome] += 1
    return counts


def measure_cpu_milliseconds(parse, reply):
    parse_once = partial(parse_response, reply, "stop", parse, QUESTION, OPTIONS)
    return 1000 * min(repeat(parse_once, timer=time.process_time, repeat=20, number=10)) / 10


def main(directory):
    outcomes = ("same", "different", "no prediction")
    print(f"{'set':12}{'subset':13}{'replies':>8}" + "".join(f"{name:>15}" for name in outcomes))
    for path in sorted(Path(directory).glob("*.jsonl.gz")):
        for subset, counts in count_outcomes(load_rows(path)).items():
            percentages = "".join(
                f"{counts[name] / max(1, counts.total()):15.1%}" for name in outcomes
            )
            print(
                f"{path.name.partition('.')[0]:12}{subset:13}{counts.total():8}{percentages}",
                flush=True,
            )

    print(f"\n{'CPU ms':12}{'23 KB, no cue':>15}{'23 KB and cue':>15}{'cue alone':>15}")
    for name, (parse, cue) in PARSERS_AND_CUES.items():
        durations_ms = [
            measure_cpu_milliseconds(parse, text) for text in (LONG_REPLY, LONG_REPLY + cue, cue)
        ]
        print(f"{name:12}" + "".join(f"{milliseconds:15.3f}" for milliseconds in durations_ms))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
