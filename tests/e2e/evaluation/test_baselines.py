"""Trained baselines, and the detection example."""

import csv
import gzip
import random
import shutil
import signal
from pathlib import Path

import pytest

import evalfleet
from tests.support.mock_api.server import NO, YES
from tests.support.project import MODEL, TASK
from tests.support.redis_server import wait_until

DETECTION_EXAMPLE = Path(__file__).parents[3] / "examples/detection"
CUES = {"clickbait": ["amazing", "secret", "震惊"], "news": ["council", "budget", "会议"]}


def make_learnable_rows(count, start=0):
    rng = random.Random(start)
    for n in range(start, start + count):
        gold = "news" if n % 2 else "clickbait"
        words = [
            *rng.sample(CUES[gold], 2),
            *rng.choices(["a", "the", "on"], k=n % 5),
            str(n),
        ]
        yield " ".join(rng.sample(words, len(words))), gold


@pytest.fixture(autouse=True)
def training_data(project):
    project.write_data(make_learnable_rows(40))
    project.write_data(make_learnable_rows(120, 1000), "train.csv")


def make_tiny_bert(directory):
    """Save an untrained two-layer BERT, which is fine-tuned in a second."""
    import transformers

    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *"震惊会议",
        *CUES["clickbait"],
        *CUES["news"],
    ]
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(
        directory
    )
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    transformers.set_seed(1)
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=2, **sizes)
    transformers.BertModel(config).save_pretrained(directory)


@pytest.mark.parametrize("method", ["tfidf", "fasttext", "textcnn", "bilstm", "gated_cnn", "bert"])
def test_baseline_reaches_high_accuracy_on_separable_data(in_process_project, method):
    params = (
        {"checkpoint": "tiny", "learning_rate": 0.003, "epochs": 15} if method == "bert" else {}
    )
    if params:
        make_tiny_bert(in_process_project.directory / "tiny")
    task = TASK | {"labels": ["news", "clickbait"], "metrics": ["accuracy", "roc_auc"]}
    in_process_project.write_experiment(
        task=task, prompts={}, models={"m": {"id": f"baseline/{method}", "params": params}}
    )
    result = in_process_project.run_in_process()
    assert result.complete, result.manifest["failures"]
    assert result.scores["value"].min() >= 0.95


def test_baselines_are_ranked_cached_and_independent_of_test_labels(in_process_project, mock_api):
    in_process_project.write_experiment(
        models={"chat": MODEL, "tfidf": {"id": "baseline/tfidf", "train_sizes": [10, 100]}},
        seeds=[1, 2],
    )
    mock_api.reply_hook = lambda request: NO
    result = in_process_project.run_in_process(models=["myhost/other"])
    rows = result.scores.filter(metric="accuracy").select(
        "model", "prompt", "train_size", "standing"
    )
    assert rows.rows()[0] == ("myhost/other", "p1", None, "worse")
    assert rows["train_size"].to_list() == [None, 10, 100] and "best" in rows["standing"]
    assert result.manifest["calls"]["bought"] == 40 + 4

    in_process_project.write_data(
        [(title, "news") for title, _ in reversed(list(make_learnable_rows(40)))]
    )
    rerun = in_process_project.run_in_process(models=["myhost/other"])
    assert rerun.manifest["calls"]["bought"] == 0
    columns = "input", "train_size", "seed", "probability"
    assert set(rerun.answers.select(columns).rows()) == set(result.answers.select(columns).rows())


def test_training_spreads_over_workers_without_blocking_requests(project, mock_api, redis_server):
    slow = {"id": "baseline/textcnn", "params": {"epochs": 1_000_000}}
    project.write_experiment(models={"chat": MODEL, "slow": slow}, seeds=[1, 2])
    workers = [project.start_worker(redis_server.url) for _ in range(2)]
    run = project.start_cli("run", "e.yaml", "--redis", redis_server.url)

    def list_training_processes():
        return [Path(f"/proc/{w.pid}/task/{w.pid}/children").read_text().split() for w in workers]

    wait_until(lambda: all(list_training_processes()) and mock_api.billed_count == 40)
    run.send_signal(signal.SIGINT)
    assert run.wait_for_result(30).exit_code == 3
    wait_until(lambda: not any(list_training_processes()))
    assert dict(project.read_scores().select("model", "complete").unique().rows()) == {
        "chat": True,
        "slow": False,
    }


@pytest.mark.parametrize(
    ("model", "dataset", "expected"),
    [
        ({"id": "baseline/tfid"}, {}, "did you mean 'tfidf'"),
        ({"params": {"epochs": 3}}, {}, "no parameter 'epochs'"),
        ({"train_sizes": 500}, {}, "has 120 rows to train on"),
        ({}, {"train": None}, "nothing to train on"),
        ({}, {"train": "test.csv"}, "has 0 rows to train on"),
        ({}, {"task": {"type": "text"}}, "a baseline classifies"),
    ],
)
def test_invalid_baseline_configuration_is_refused(in_process_project, model, dataset, expected):
    in_process_project.write_experiment(
        models={"m": {"id": "baseline/tfidf"} | model}, dataset=dataset
    )
    with pytest.raises(evalfleet.InputError, match=expected):
        in_process_project.run_in_process()


@pytest.fixture
def detection_project(in_process_project):
    """Copy the detection example, with small generated files in its seven datasets' formats."""
    shutil.copytree(DETECTION_EXAMPLE, in_process_project.directory, dirs_exist_ok=True)
    for name in ("experiment.yaml", "variants.yaml"):
        lines = Path(name).read_text("utf-8").splitlines(keepends=True)
        in_process_project.write_file(
            name, "".join(line for line in lines if "sha256:" not in line)
        )
    codes = {"clickbait": 1, "news": 0}
    for name in ("dlc", "sina", "tencent", "wechat", "paper"):
        for split, rows in (
            ("test", make_learnable_rows(6)),
            ("train", make_learnable_rows(3200, 1000)),
        ):
            extra_columns = [] if name == "dlc" else ["正文\n第二行", "来源"]
            with in_process_project.write_file(f"data/{name}/{split}.csv", "").open(
                "w", encoding="utf-8"
            ) as file:
                csv.writer(file).writerows(
                    [codes[gold], title, *extra_columns] for title, gold in rows
                )
    in_process_project.write_file(
        "data/cnd/train2.csv",
        "label,title\n" + "".join(f"{g},{t}\n" for t, g in make_learnable_rows(3000)),
    )
    for name, label in (("clickbait", "clickbait"), ("non_clickbait", "news")):
        text = "".join(f"{title}\n\n" for title, gold in make_learnable_rows(3000) if gold == label)
        in_process_project.write_file(f"data/scc/{name}_data.gz", gzip.compress(text.encode()))
    return {"data": "data", "models": ["myhost/m"], "limit": 6, "progress": False}


def test_detection_example_reports_tables_in_both_languages(
    in_process_project, mock_api, detection_project
):
    def make_reply(request):
        is_clickbait = any(
            cue in request.prompt.rpartition("一个点击诱饵")[2].rpartition("a clickbait")[2]
            for cue in CUES["clickbait"]
        )
        if "点击诱饵" in request.prompt:
            return "是的" if is_clickbait else "不，这不是一个点击诱饵。"
        return YES if is_clickbait else NO

    mock_api.reply_hook = make_reply
    result = evalfleet.run(
        "experiment.yaml", only={"model": ["myhost/m", "TF-IDF"], "seed": 1}, **detection_project
    )
    assert result.scores.filter(metric="accuracy")["value"].to_list() == [1] * 7 * (2 * 4 + 3)
    title = next(make_learnable_rows(1))[0]
    assert {
        "I want you to detect whether the input sentence is clickbait or not.\n"
        f"Input: {title}\nOutput:",
        f"Sentence:{title}\nQuestion: Detect the above sentence is clickbait or not.\nAnswer:",
        f"请帮我检测 以下输入是或不是点击诱饵。\n输入: {title}\n输出:",
        f"句子:{title}\n问题: 检测上面的句子是或不是点击诱饵。\n回答:",
    } <= {request.prompt for request in mock_api.requests}

    report = in_process_project.run_cli("report", "runs/detection", "--format", "markdown").stdout
    assert [report.count(f"## Table {n}") for n in range(4, 9)] == [7, 3, 4, 3, 4]
    table_text = report.partition("## Table 5")[2].partition("##")[0]
    assert "accuracy, 600 rows · 20 shots" in table_text and "| TF-IDF |  | 1.000" in table_text
    assert (
        "| BERT | published | 0.713 |" in table_text
        and "| gpt-3.5-turbo · P1 | published" in table_text
    )


def test_variants_file_extends_detection_example(detection_project):
    plan = evalfleet.plan(
        "variants.yaml",
        only={"model": "myhost/m", "dataset": "Wechat"},
        data="data",
        models=["myhost/m"],
    )
    assert plan.cells == 3 * 3 * 2
    assert "正文: 正文\n第二行" in plan.samples[-1].messages[0][1]


def test_real_datasets_match_their_hashes(in_process_project, shared_data_directory):
    only = {"dataset": ["DLC", "CND", "SCC"], "model": "TF-IDF"}
    plan = evalfleet.plan(
        DETECTION_EXAMPLE / "experiment.yaml", data=shared_data_directory, only=only
    )
    assert plan.datasets["items"].to_list() == pytest.approx([717, 6309, 9600], abs=2)


def test_out_of_range_reference_score_is_refused(in_process_project):
    in_process_project.write_data(
        [("mine", "theirs", "82.5")], "scores.csv", ("dataset", "model", "accuracy")
    )
    in_process_project.write_experiment(references="scores.csv")
    with pytest.raises(evalfleet.InputError, match=r"scores\.csv:2: accuracy is 82\.5"):
        in_process_project.run_in_process()
