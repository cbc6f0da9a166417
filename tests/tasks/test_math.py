"""The math task: equivalence, its resource limits, and whole runs."""

import gzip
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

from evalfleet_schemas.config.task import Task
from evalfleet_tasks.equivalence.checker import EquivalenceChecker
from evalfleet_tasks.equivalence.client import SymbolicComparator
from evalfleet_tasks.protocols import Item
from evalfleet_tasks.registry import get_metric
from evalfleet_tasks.scoring import Scorer
from evalfleet_tasks.types import math

TASK = Task(type="math")
EQUIVALENT = r"""
0.5 | \frac12; 2 \frac{1}{7} | \frac{15}{7}; 2 1/2 | 2.5; 50625 | 50,625; 10000 | 10{,}000
\sqrt{8} | 2\sqrt2; sqrt(8) | 2√2; x=3 | 3; 2x+1 | y=2x+1; (x+1)^2 | x^2+2x+1; x² | x^2
2,1 | 1,2; \{2,1\} | 1, 2; x=1 or x=2 | 2,1; (0.5,2) | \left(\frac12, 2\right); x=1,y=2 | (1,2)
1\pm\sqrt2 | 1+\sqrt2, 1-\sqrt2; 90 | 90^\circ; 5 | 5\text{ cm}; 5 inches | 5\text{ in}
0.5 | 50\%; 50 | 50\%; 12.5% | \frac18; 0.\overline{3} | \frac13; \frac13 | 0.3333333333333333
East | \text{east}; B | \text{(B)}; x>2 | (2,\infty); 3i+2 | 2+3i; 1e3 | 1000; 101 | 101_2
5\text{ million} | 5000000; \$1,000.50 | 1000.5; 2x+y=3 | y=3-2x; 1+2=3 | 3; 2^0.5 | \sqrt2
0.25\pi | \frac{\pi}{4}; \frac{1,000}{3} | \frac{1000}{3}; \sin 30^\circ | 0.5; $4a - 2$ | -2+4a
\begin{pmatrix}0.5\\2\end{pmatrix} | \begin{pmatrix} 1/2 \\ 2 \end{pmatrix}; \odd{ 1 } + | \odd{1}+
"""
DIFFERENT = r"""
x-1 | x+1; (2,5] | [2,5); [1,2] | (1,2); (1,23) | (12,3); (2,1) | (1,2); 12 | (1,2); 23 | 2^3
\{1,2\} | (1,2); (1,2) | \{1,2\}; 1 | 1,2; 1,2,3 | 1,2; x=2,y=1 | x=1,y=2; \pm 3 | 3; r | R
0.333333 | \frac13; 0.0000001 | 0.0000002; 2^{-100} | 0; 3.14159265 | \pi; 10^{200}+1 | 10^{200}
9\% | 9; 2t | 2; x+3c | x+3; 2x+1=3 | 3; y=3 | x=3; x>3 | 3; 3 + | 3; 1 2 | 3; 21/2 | 2 1/2
seat | east; 5\text{ m} | 5\text{ cm}; 5\text{ million} | 5; 5\text{ or more} | 5; 101_3 | 101_2
2:15 | 4:30; f'(x) | f(x); \frac{1}{0} | \frac{2}{0}; \odd{2} + | \odd{1} +; \text{not }3 | 3
"""


def split_pairs(table):
    return [pair.strip().split(" | ") for pair in table.strip().replace("\n", ";").split(";")]


def score_answer(prediction, gold, question=""):
    return get_metric(TASK, "accuracy").score_item(Item(prediction, gold, input=question))


def test_equivalent_answers_match():
    assert [pair for pair in split_pairs(EQUIVALENT) if not score_answer(*pair)] == []


def test_different_answers_do_not_match():
    assert [pair for pair in split_pairs(DIFFERENT) if score_answer(*pair)] == []


def test_a_percent_sign_is_optional_only_if_the_question_asks_for_a_percentage():
    assert score_answer(r"25\%", "25", "What percent of 8 is 2?") == 1
    assert score_answer(r"25\%", "25", "What is 5 squared?") == 0


def test_identical_text_and_rational_numbers_need_no_subprocess():
    checker = EquivalenceChecker(comparator=None)
    assert checker.is_equivalent(r"\dfrac{x}{2} + 9^{9^{9^9}}", r"\frac{x}{2}+9^{9^{9^9}}")
    assert checker.is_equivalent("(0.75, 1)", r"(\frac{3}{4},1)")
    assert not checker.is_equivalent("3", "4")


def test_a_timeout_off_the_main_thread_is_reported_as_unparsed(monkeypatch):
    comparator = SymbolicComparator(timeout=1.5)
    monkeypatch.setattr(math, "_get_checker", lambda: EquivalenceChecker(comparator))
    answers = pl.DataFrame({"prediction": ["9^{9^{9^9}}", "2^2"]}).with_columns(
        gold=pl.lit("4"), input=pl.lit("q"), status=pl.lit("ok"), error=pl.lit(None, pl.String)
    )
    with ThreadPoolExecutor() as executor:
        marked = executor.submit(Scorer(TASK, {}, ()).score_answers, answers).result()
    comparator.close()
    assert marked.select("status", "correct").rows() == [("unparsed", False), ("ok", True)]
    assert "exceeded the limit of 1.5 s" in marked["error"][0]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")
def test_the_worker_exits_at_the_memory_limit_even_if_the_error_is_caught():
    script = """
from evalfleet_tasks.equivalence import worker
worker.limit_memory()
print("limited", flush=True)
try:
    bytearray(worker.MAX_MEMORY_BYTES)
except MemoryError:
    print("caught")
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (1, "limited\n")


def test_a_run_reads_the_gold_value_from_a_worked_solution(in_process_project, mock_api):
    solutions = [r"Halving gives $\boxed{\frac{1}{2}}$.", r"So it is $\boxed 7$.", "0.25"]
    in_process_project.write_data(
        [(f"problem {index}", solution) for index, solution in enumerate(solutions)]
    )
    in_process_project.write_experiment(
        task={"type": "math"}, dataset={"train": None}, prompts={"p": "{{ input }}"}
    )
    mock_api.reply_hook = lambda request: "0.5"
    answers = in_process_project.run_in_process().answers.sort("row")
    assert answers["gold"].to_list() == [r"\frac{1}{2}", "7", "0.25"]
    assert answers["correct"].to_list() == [True, False, False]


def test_verdicts_agree_with_published_ones(shared_data_directory):
    scorer, agreements = Scorer(TASK, {}, ()), []
    with gzip.open(shared_data_directory / "replies/math.jsonl.gz") as file:
        for row in map(json.loads, file):
            prediction, _ = scorer.parse_reply(row["reply"], "stop", question=row["input"])
            is_correct = bool(prediction and score_answer(prediction, row["gold"], row["input"]))
            agreements.append(is_correct == row["authors_correct"])
    assert sum(agreements) >= 0.99 * len(agreements)
