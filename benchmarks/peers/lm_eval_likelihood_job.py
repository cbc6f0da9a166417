"""Score the items of job.json by log-likelihood in lm-evaluation-harness, into samples.json."""

import json
import os
from pathlib import Path

os.environ.update(TQDM_DISABLE="1", LMEVAL_LOG_LEVEL="ERROR")  # read on import

from datasets import Dataset
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

job = json.loads(Path("job.json").read_text())
task = {
    "task": "job",
    "custom_dataset": lambda **_: {
        name: Dataset.from_list(job[name]) for name in ("test", "train")
    },
    "test_split": "test",
    "fewshot_split": "train",
    "num_fewshot": job["shots"],
    "output_type": "multiple_choice",
    "doc_to_text": job["prompt"],
    "doc_to_choice": "options",
    "doc_to_target": "gold",
    "metric_list": [
        {"metric": name, "aggregation": "mean", "higher_is_better": True}
        for name in ("acc", "acc_norm")
    ],
}
results = simple_evaluate(
    model="hf",
    model_args={"pretrained": job["model"], "dtype": "float32"},
    device="cpu",
    batch_size=8,
    tasks=[task],
    task_manager=TaskManager(include_defaults=False),
    bootstrap_iters=0,
)
samples = [
    {
        "log_likelihoods": [float(value) for value, _ in sample["filtered_resps"]],
        "acc": sample["acc"],
        "acc_norm": sample["acc_norm"],
    }
    for sample in sorted(results["samples"]["job"], key=lambda sample: sample["doc_id"])
]
Path("samples.json").write_text(json.dumps(samples))
