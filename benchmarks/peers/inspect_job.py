"""Run the benchmark job in Inspect, and print the accuracy."""

import json
import os
from pathlib import Path

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.scorer import match
from inspect_ai.solver import generate

os.environ.update(INSPECT_CACHE_DIR="cache", INSPECT_TRACE_LEVEL="error")  # no trace of each call
job = json.loads(Path("job.json").read_text())
samples = [Sample(row["prompt"], target=row["gold"]) for row in job["rows"]]
_, [log] = inspect_ai.eval_set(
    inspect_ai.Task(samples, solver=generate(cache=True), scorer=match("exact")),
    model="openai-api/myhost/some-model",  # given an aiohttp client, it keeps no cache between runs
    log_dir="inspect",  # a set whose log is complete is not run again
    max_tokens=16,
    temperature=0,
    max_connections=job["in_flight"],  # fixed, to disable adaptive ramp-up
    display="none",
    score_display=False,  # metrics are computed once, at the end
    log_samples=False,  # the log holds only the totals, and the live viewer gets no data
    log_realtime=False,
    log_model_api=False,
    ctl_server=False,  # no control socket
)
assert log.status == "success", log.error
print(log.results.scores[0].metrics["accuracy"].value)
