"""Run the benchmark job in lm-deluge, which collects replies without scoring them."""

import json
import sys
from pathlib import Path

from lm_deluge import LLMClient
from lm_deluge.cache import LevelDBCache, SqliteCache
from lm_deluge.models import register_model

job = json.loads(Path("job.json").read_text())
register_model("mock", "some-model", job["url"], "MYHOST_API_KEY")
client = LLMClient(
    "mock",
    max_new_tokens=16,
    temperature=0,
    max_concurrent_requests=job["in_flight"],
    max_requests_per_minute=10**9,  # disables its client-side rate limiting
    max_tokens_per_minute=10**12,
    cache=(SqliteCache if "SQLite" in sys.argv else LevelDBCache)("cache"),
)
prompts = [row["prompt"] for row in job["rows"]]
assert all(client.process_prompts_sync(prompts, return_completions_only=True, show_progress=False))
print("null")
