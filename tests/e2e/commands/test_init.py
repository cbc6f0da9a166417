"""`evalfleet init`: the command, and runs of the experiments that it generates."""

import csv
import json
import re

import pytest
import yaml
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import accuracy_score, f1_score, mean_absolute_error, root_mean_squared_error
from sklearn.preprocessing import MultiLabelBinarizer

from tests.support.project import make_headlines


def to_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read_experiment(project, path="experiment.yaml"):
    return yaml.safe_load((project.directory / path).read_text())


def score_generated_experiment(project, data_path):
    """Run a bare `init` and then its first prompt, and return the scores by metric."""
    project.run_cli("init", data_path, "--model", "myhost/m")
    project.run_cli("run", "experiment.yaml", "--only", "prompt=direct", "--out", "out")
    return dict(project.read_scores("out").select("metric", "value").iter_rows())


# By file name: its content, and the keys expected in the dataset and in the task.
DATA_FILES = {
    "algebra.jsonl": (
        to_json_lines(
            {"problem": f"q{n}", "answer": [n, rf"\frac{{1}}{{{n}}}"][n % 2]} for n in range(6)
        ),
        {"input": "problem", "gold": "answer"},
        {"type": "math"},
    ),
    "reviews.csv": (
        "Export\n\nid;Review;Mood\n"
        + "".join(f"{n};a review, no. {n};{['Good', 'bad'][n % 2]}\n" for n in range(12)),
        {"input": "Review", "gold": "Mood"},
        {"type": "classify", "labels": ["Good", "bad"]},
    ),
    "spam.tsv": (
        "text\tis_spam\n" + "".join(f"message {n}\t{n % 2}\n" for n in range(12)),
        {"input": "text", "gold": "is_spam"},
        {"type": "classify", "labels": {"1": ["yes"], "0": ["no"]}, "positive": "1"},
    ),
    "bare.csv": (
        "".join(f'"{n % 3}","sentence {n}"\n' for n in range(30)),
        {"input": "column2", "gold": "column1", "columns": ["column1", "column2"]},
        {"type": "classify", "labels": ["0", "1", "2"]},
    ),
    "exam.csv": (
        "".join(f"Which is item {n}?,w{n},x{n},y{n},z{n},{'ABCD'[n % 4]}\n" for n in range(12)),
        {"input": "column1", "gold": "column6", "options": [f"column{n}" for n in range(2, 6)]},
        {"type": "choice"},
    ),
    "science.jsonl": (
        to_json_lines(
            {
                "question": f"q{n}",
                "choices": {"text": ["x", "y"], "label": ["A", "B"]},
                "answerKey": "AB"[n % 2],
            }
            for n in range(6)
        ),
        {"input": "question", "gold": "answerKey", "options": ["choices.text"]},
        {"type": "choice"},
    ),
    "puzzles.json": (
        json.dumps(
            {
                "note": "x",
                "examples": [{"input": f"q{n}\n(A) x\n(B) y", "target": "(B)"} for n in range(6)],
            }
        ),
        {"input": "input", "gold": "target"},
        {"type": "choice"},
    ),
    "sums.jsonl": (
        to_json_lines({"question": f"q{n}", "answer": f"1 + 1\n#### {n},000"} for n in range(1, 7)),
        {"input": "question", "gold": "answer", "extract": "#### *(.+)"},
        {"type": "number"},
    ),
    "reading.jsonl": (
        to_json_lines(
            {
                "context": "c",
                "question": f"q{n}",
                "answers": {"text": [f"a{n}", "b"], "answer_start": [1, 2]},
            }
            for n in range(6)
        ),
        {"input": "question", "gold": "answers.text"},
        {"type": "text"},
    ),
    "stems.jsonl": (
        to_json_lines(
            {
                "question": {
                    "stem": f"q{n}",
                    "choices": [{"text": "x", "label": "A"}, {"text": "y", "label": "B"}],
                },
                "answerKey": "AB"[n % 2],
            }
            for n in range(6)
        ),
        {"input": "question.stem", "gold": "answerKey", "options": ["question.choices.text"]},
        {"type": "choice"},
    ),
    "pairs.jsonl": (
        to_json_lines(
            {"translation": {"de": f"Ein Satz, Nummer {n}", "en": f"Sentence {n}"}}
            for n in range(6)
        ),
        {"input": "translation.de", "gold": "translation.en"},
        {"type": "text"},
    ),
    "stories.csv": (
        "Body;Question;Answer\n" + "".join(f"Story {n};How many?;{n},5\n" for n in range(6)),
        {"input": "Question", "gold": "Answer", "decimal": ","},
        {"type": "number"},
    ),
    "forms.jsonl": (
        to_json_lines({"text": f"t{n}", "output": {"age": n, "tags": ["x"]}} for n in range(6)),
        {"input": "text", "gold": "output"},
        {"type": "json"},
    ),
}


@pytest.mark.parametrize("name", DATA_FILES)
def test_init_writes_an_experiment_that_runs(project, mock_api, name):
    content, expected_dataset, expected_task = DATA_FILES[name]
    project.write_file(name, content)
    assert expected_dataset["gold"] in project.run_cli("init", name, "--model", "myhost/m").stdout
    experiment = read_experiment(project)
    assert expected_dataset.items() <= experiment["datasets"][name.partition(".")[0]].items()
    assert expected_task.items() <= experiment["task"].items()
    project.run_cli("run", "experiment.yaml")
    assert len(experiment["prompts"]) == 2 and mock_api.billed_count >= 12


def test_init_detects_train_file_and_api_key_and_never_overwrites(project):
    project.write_data(make_headlines(20))
    stdout = project.run_cli("init", "test.csv", ANTHROPIC_API_KEY="k").stdout
    assert "train.csv" in stdout and "anthropic/" in stdout
    assert "exists already" in project.run_cli("init", "test.csv", status=2).stderr
    assert (project.directory / "evalfleet.schema.json").is_file()


def test_generated_gsm8k_experiment_scores_numbers(project, mock_api, shared_data_directory):
    project.run_cli(
        "init", shared_data_directory / "general/gsm8k/test.jsonl", "--model", "myhost/m"
    )
    mock_api.reply_hook = lambda request: "She makes $18.00"
    project.run_cli("run", "experiment.yaml", "--only", "prompt=direct")
    answers = project.read_answers(f"runs/{read_experiment(project)['name']}")
    assert answers.height == 1319
    assert answers["correct"].equals(answers["gold"] == "18", check_names=False)
    assert answers["correct"][0]


def test_goemotions_is_scored_as_by_scikit_learn(project, mock_api, shared_data_directory):
    directory = shared_data_directory / "general/goemotions"
    names = (directory / "labels.txt").read_text().split()
    rows = list(csv.reader((directory / "dev.tsv").read_text().splitlines(), delimiter="\t"))
    golds = [[names[int(index)] for index in indexes.split(",")] for _, indexes, _ in rows]
    first_golds = {row[0].strip(): gold[0] for row, gold in zip(rows, golds, strict=True)}

    def predict_labels(text):
        labels = [first_golds[text], names[len(text) % len(names)]]
        return set([labels, labels[:1], labels[1:], []][len(text) % 5 % 4])

    def reply_with_labels(request):
        assert ", ".join(names) in request.prompt
        return ", ".join(predict_labels(request.item_text)) or "none"

    mock_api.reply_hook = reply_with_labels
    scores = score_generated_experiment(project, directory / "dev.tsv")
    binarizer = MultiLabelBinarizer(classes=names)
    gold = binarizer.fit_transform(golds)
    predicted = binarizer.transform([predict_labels(text.strip()) for text, _, _ in rows])
    assert scores == pytest.approx(
        {
            "micro_f1": f1_score(gold, predicted, average="micro"),
            "macro_f1": f1_score(gold, predicted, average="macro"),
            "exact_match": accuracy_score(gold, predicted),
        }
    )


def test_stsb_is_scored_as_by_scipy(project, mock_api, shared_data_directory):
    def predict_similarity(*sentences):
        first, second = (set(sentence.lower().split()) for sentence in sentences)
        return round(5 * len(first & second) / len(first | second), 2)

    def reply_with_similarity(request):
        assert "similarity of the two texts, on a scale from 0 to 5" in request.prompt
        sentences = re.search(r"Text 1: (.*)\nText 2: (.*)\n", request.prompt).groups()
        return str(predict_similarity(*sentences))

    mock_api.reply_hook = reply_with_similarity
    path = shared_data_directory / "general/stsb/dev.csv"
    scores = score_generated_experiment(project, path)
    rows = list(csv.reader(path.read_text().splitlines()))
    gold = [float(score) for _, _, score in rows]
    predicted = [predict_similarity(first, second) for first, second, _ in rows]
    assert scores == pytest.approx(
        {
            "spearman": spearmanr(gold, predicted).statistic,
            "pearson": pearsonr(gold, predicted).statistic,
            "mae": mean_absolute_error(gold, predicted),
            "rmse": root_mean_squared_error(gold, predicted),
        }
    )


def test_gold_with_an_exponent_is_scored_as_a_number(project, mock_api):
    replies = {"Sum a": "48000", "Sum b": "3.50", "Keep all 12 apples": "12 apples"}
    golds = "4.8E+04", "3.5", "12"
    project.write_data(list(zip(replies, golds, strict=True)), "sums.csv", ("question", "answer"))
    mock_api.reply_hook = lambda request: replies[request.item_text]
    assert score_generated_experiment(project, "sums.csv") == {"accuracy": 1.0}


def test_options_settle_what_the_data_leaves_open(project):
    rows = (f"first text {n},second text {n},{n % 5},{'xy'[n % 2]}\n" for n in range(12))
    project.write_file("pairs.csv", "".join(rows))
    command = "init", "pairs.csv", "--model", "myhost/m", "--columns", "left,right,grade,batch"
    assert "--gold grade" in project.run_cli(*command, status=2).stderr
    command += "--gold", "grade"
    assert "--input right" in project.run_cli(*command, status=2).stderr
    command += "--input", "left", "--input", "right"
    assert "'regression'" in project.run_cli(*command, "--task", "regresion", status=2).stderr
    project.run_cli(*command, "--task", "regression")
    assert read_experiment(project)["task"] == {"type": "regression", "range": [0, 4]}
    assert "Right: second text" in project.run_cli("plan", "experiment.yaml").stdout


def test_copies_of_a_file_get_different_experiment_names(project):
    names = set()
    for directory in ("first", "second"):
        (project.directory / directory).mkdir()
        project.write_file(f"{directory}/data.tsv", DATA_FILES["spam.tsv"][0])
        path = f"{directory}/experiment.yaml"
        project.run_cli("init", f"{directory}/data.tsv", "--model", "myhost/m", "--out", path)
        names.add(read_experiment(project, path)["name"])
    assert len(names) == 2 and all(name.startswith("data-") for name in names)


def test_suggested_params_are_valid_for_reasoning_models(project):
    project.write_file("spam.tsv", DATA_FILES["spam.tsv"][0])
    project.run_cli("init", "spam.tsv", DEEPSEEK_API_KEY="k")
    assert read_experiment(project)["models"] == {
        "deepseek-flash": {"id": "deepseek/deepseek-flash"}
    }
    comments = re.findall(r"^#   (.*)", (project.directory / "experiment.yaml").read_text(), re.M)
    assert yaml.safe_load("\n".join(comments))["params"] == {"max_tokens": 4096}
