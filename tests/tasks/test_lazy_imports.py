import subprocess
import sys

SCRIPT = """
import sys
from evalfleet_tasks.metrics import lazy_imports as libraries

assert libraries.import_scipy_special().betainc(1, 2, 0.5) == 0.75
assert libraries.import_rouge_scorer().RougeScorer(["rougeL"], tokenizer=object())
assert not {"nltk", "numpy.testing"} & sys.modules.keys()
assert (sys.get_lazy_imports(), sys.get_lazy_imports_filter()) == ("normal", None)

from rouge_score.rouge_scorer import RougeScorer
from scipy import stats

assert abs(stats.binomtest(12, 14).pvalue - 0.012939) < 1e-6
assert RougeScorer(["rouge1"], use_stemmer=True).score("jumps", "jumping")["rouge1"].fmeasure == 1
"""


def test_unused_submodules_are_skipped_and_remain_importable():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
