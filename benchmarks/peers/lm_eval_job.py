"""Run the benchmark job in lm-evaluation-harness, and print the accuracy."""

import json
import os
from pathlib import Path

# Read on import: no downloads, no progress bars, and only errors are logged.
os.environ.update(HF_HUB_OFFLINE="1", TQDM_DISABLE="1", LMEVAL_LOG_LEVEL="ERROR")

from datasets import Dataset
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

job = json.loads(Path("job.json").read_text())
task = {
    "task": "job",
    "custom_dataset": lambda **_: {"test": Dataset.from_list(job["rows"])},  # no Arrow files
    "test_split": "test",
    "output_type": "generate_until",
    "doc_to_text": "prompt",  # column names, so that no template is rendered
    "doc_to_target": "gold",
    "generation_kwargs": {"max_gen_toks": 16, "temperature": 0, "do_sample": False, "until": []},
    "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
}
results = simple_evaluate(
    model="local-chat-completions",  # loads no tokenizer
    model_args={
        "model": "some-model",
        "base_url": f"{job['url']}/chat/completions",
        "num_concurrent": job["in_flight"],
    },
    apply_chat_template=True,  # chat APIs require it
    tasks=[task],
    task_manager=TaskManager(include_defaults=False),  # skips indexing the bundled tasks
    use_cache="cache",
    bootstrap_iters=0,  # no standard errors
    log_samples=False,  # no record of each item
)
print(results["results"]["job"]["exact_match,none"])
