"""What `init` infers from files in the layouts of public benchmarks and of common exports."""

import csv
import io
import json
import re

import polars as pl
import pytest
import yaml

from evalfleet.cli.init.command import create_experiment_file
from evalfleet.cli.init.inference_types import InferenceOptions
from evalfleet_schemas.config.dataset import FileFormat
from evalfleet_schemas.errors import InputError

ROW_COUNT = 24
WORDS = [f"{stem}{ending}" for stem in ("bal", "cor", "dun", "fen") for ending in "aeiouy"]
LONG_HEADER = "Please paste the whole of the customer's words here, exactly as they were written"
NLI_LABELS = "entailment", "neutral", "contradiction"


def make_sentence(index):
    return f"The {WORDS[index % 24]} was left near the {WORDS[(index * 7 + 3) % 24]} all day"


def make_question(index):
    return f"Where is the {WORDS[index % 24]} kept?"


def make_passage(index):
    return f"It is kept in {WORDS[index - 1]} town by the river. {make_sentence(index)}."


def make_id(index):
    return f"{(index + 7) * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**96:024x}"


def make_options(index):
    return [WORDS[(index + offset) % 24] for offset in range(4)]


def pick(values, index):
    return values[index % len(values)]


def make_file(name, make_row):
    """Return the content of the file `name`. A row that is a list has no header."""
    rows = [make_row(index) for index in range(ROW_COUNT)]
    if name.endswith(".jsonl"):
        return "".join(json.dumps(row) + "\n" for row in rows)
    if isinstance(rows[0], dict):
        rows = [list(rows[0]), *(row.values() for row in rows)]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter="\t" if name.endswith(".tsv") else ",").writerows(rows)
    return buffer.getvalue()


@pytest.fixture
def run_init(tmp_path):
    """Return a function that runs `init` on a file, and returns what it inferred as a flat dict."""

    def run(name, content, **given):
        path = tmp_path / name
        if content is not None:
            path.write_text(make_file(name, content) if callable(content) else content)
        output_path = tmp_path / "experiment.yaml"
        output_path.unlink(missing_ok=True)
        lines = create_experiment_file(
            str(path), FileFormat(), output_path, model_id="my/m", given=InferenceOptions(**given)
        )
        experiment = yaml.safe_load(output_path.read_text())
        (dataset,) = experiment["datasets"].values()
        prompt = experiment["prompts"]["direct"]
        context = re.findall(r"{{ row\['(.+?)'\]", prompt)
        inferred = {"context": context, "prompt": prompt, "summary": "\n".join(lines)}
        return {"options": None, "empty_gold": None} | dataset | experiment["task"] | inferred

    return run


def expect(input_column, gold_column, task_type, *context, **keys):
    expected = {"input": input_column, "gold": gold_column, "type": task_type}
    return expected | {"context": list(context), "options": None, "empty_gold": None} | keys


# By file name: a function from an index to a row, and what `init` should infer.
# fmt: off
LAYOUTS = {
    "squad2.jsonl": (
        lambda n: {"id": make_id(n), "title": "Towns", "context": make_passage(n),
                   "question": make_question(n),
                   "answers": {"text": [WORDS[n - 1]] * (n % 3), "answer_start": [14] * (n % 3)}},
        expect("question", "answers.text", "text", "title", "context", empty_gold="keep"),
    ),
    "squad2_flat.csv": (
        lambda n: {"context": make_passage(n), "question": make_question(n),
                   "answer": WORDS[n - 1] if n % 3 else "", "is_impossible": not n % 3},
        expect("question", "answer", "text", "context", empty_gold="keep"),
    ),
    "mnli.tsv": (
        lambda n: {"index": n, "promptID": 900 + n // 3, "pairID": f"{900 + n}n", "genre": "slate",
                   "sentence1_parse": f"(ROOT {make_sentence(n // 3)})",
                   "sentence1": make_sentence(n // 3), "sentence2": make_sentence(n + 1),
                   "label1": pick(NLI_LABELS, n // 2), "gold_label": pick(NLI_LABELS, n)},
        expect("sentence1", "gold_label", "classify", "sentence2"),
    ),
    "snli.jsonl": (
        lambda n: {"sentence1": make_sentence(n), "sentence2": make_sentence(n + 1),
                   "gold_label": pick(NLI_LABELS, n) if n else "-"},
        expect("sentence1", "gold_label", "classify", "sentence2", empty_gold="skip",
               labels=sorted(NLI_LABELS), map={"-": ""}),
    ),
    "snli_numbers.csv": (
        lambda n: {"text": make_sentence(n), "label": n % 3 if n else -1},
        expect("text", "label", "classify", empty_gold="skip", labels=["0", "1", "2"]),
    ),
    "signed_sentiment.csv": (
        lambda n: {"text": make_sentence(n), "label": n % 3 - 1},
        expect("text", "label", "classify", labels=["-1", "0", "1"]),
    ),
    "entities.jsonl": (
        lambda n: {"text": make_sentence(n), "output": [{"name": WORDS[n], "age": n}] * (n % 3)},
        expect("text", "output", "json", empty_gold="keep"),
    ),
    "anli.jsonl": (
        lambda n: {"uid": make_id(n), "premise": make_passage(n), "hypothesis": make_sentence(n),
                   "label": n % 3, "reason": make_question(n)},
        expect("premise", "label", "classify", "hypothesis"),
    ),
    "mrpc.tsv": (
        lambda n: {"Quality": n % 2, "#1 ID": 7000 + n, "#2 ID": 8000 + n,
                   "#1 String": make_sentence(n), "#2 String": make_sentence(n + 1)},
        expect("#1 String", "Quality", "classify", "#2 String"),
    ),
    "qqp.tsv": (
        lambda n: {"id": n, "qid1": 2 * n, "qid2": 2 * n + 1, "question1": make_question(n),
                   "question2": make_question(n + 1), "is_duplicate": n % 2},
        expect("question1", "is_duplicate", "classify", "question2"),
    ),
    "qnli.tsv": (
        lambda n: {"index": n, "question": make_question(n), "sentence": make_sentence(n),
                   "label": pick(["entailment", "not_entailment"], n)},
        expect("question", "label", "classify", "sentence"),
    ),
    "stsb.tsv": (
        lambda n: {"index": n, "genre": pick(["news", "forum"], n), "year": 2012 + n % 3,
                   "source1": "none", "sentence1": make_sentence(n),
                   "sentence2": make_sentence(n + 1), "score": f"{n / 5:.3f}"},
        expect("sentence1", "score", "regression", "sentence2", range=[0, 5]),
    ),
    "nli_without_header.tsv": (
        lambda n: [make_sentence(n), make_sentence(n + 5), pick(NLI_LABELS, n)],
        expect("column1", "column3", "classify", "column2"),
    ),
    "mmlu.csv": (
        lambda n: [make_question(n), "summary", n, "y", WORDS[n], pick("DABC", n) if n else "B"],
        expect("column1", "column6", "choice", options=[f"column{n}" for n in range(2, 6)]),
    ),
    "mmlu_pro.jsonl": (
        lambda n: {"question_id": 70 + n, "question": make_question(n), "options": make_options(n),
                   "answer": pick("ABCD", n), "answer_index": n % 4, "category": pick("xy", n)},
        expect("question", "answer", "choice", options=["options"]),
    ),
    "arc.jsonl": (
        lambda n: {"id": f"Mercury_{7000 + n}", "question": make_question(n),
                   "choices": {"text": make_options(n), "label": list("ABCD" if n else "1234")},
                   "answerKey": pick("ABCD", n) if n else "2"},
        expect("question", "answerKey", "choice", options=["choices.text"]),
    ),
    "arc.csv": (
        lambda n: {"AnswerKey": pick("AB", n) if n else "2",
                   "question": make_question(n) + (" (A) x (B) y" if n else " (1) x (2) y")},
        expect("question", "AnswerKey", "choice"),
    ),
    "hellaswag.jsonl": (
        lambda n: {"ind": 3 * n, "activity_label": pick(WORDS, n // 6), "ctx_a": make_passage(n),
                   "ctx_b": "he", "ctx": f"{make_passage(n)} he", "split": "val", "label": n % 4,
                   "endings": make_options(n), "source_id": f"activitynet~v_{n}"},
        expect("ctx", "label", "choice", options=["endings"]),
    ),
    "winogrande.jsonl": (
        lambda n: {"qID": make_id(n), "sentence": f"{make_sentence(n)} as _ was.",
                   "option1": WORDS[n], "option2": WORDS[n - 1], "answer": pick("12", n)},
        expect("sentence", "answer", "choice", options=["option1", "option2"]),
    ),
    "copa.jsonl": (
        lambda n: {"premise": make_sentence(n), "choice1": WORDS[n], "choice2": WORDS[n - 1],
                   "question": pick(["cause", "effect"], n // 2), "label": n % 2, "idx": n},
        expect("premise", "label", "choice", "question", options=["choice1", "choice2"]),
    ),
    "medmcqa.jsonl": (
        lambda n: {"question": make_question(n), "opa": "u", "opb": "v", "cop": n % 2,
                   "choice_type": pick(["single", "multi"], n // 3), "exp": make_passage(n)},
        expect("question", "cop", "choice", options=["opa", "opb"]),
    ),
    "boolq.jsonl": (
        lambda n: {"question": make_question(n), "title": WORDS[n], "answer": n % 2 == 0,
                   "passage": make_passage(n)},
        expect("question", "answer", "classify", "title", "passage",
               labels={"true": ["yes"], "false": ["no"]}),
    ),
    "triviaqa.jsonl": (
        lambda n: {"Question": make_question(n), "QuestionId": f"tc_{n}",
                   "QuestionSource": "http://example.org/", "EntityPages": [{"Title": WORDS[n]}],
                   "Answer": {"Aliases": [WORDS[n], f"the {WORDS[n]}"], "Value": WORDS[n],
                              "Type": "WikipediaEntity"}},
        expect("Question", "Answer.Aliases", "text"),
    ),
    "pubmedqa.jsonl": (
        lambda n: {"pubid": 2000 + 9 * n, "question": make_question(n),
                   "context": {"contexts": [make_passage(n)], "labels": ["AIM", "RESULTS"],
                               "reasoning_required_pred": pick(["yes", "no", "maybe"], n)},
                   "long_answer": make_sentence(n),
                   "final_decision": pick(["yes", "no", "maybe"], n)},
        expect("question", "final_decision", "classify", "context.contexts"),
    ),
    "math.jsonl": (
        lambda n: {"problem": make_question(n), "level": f"Level {n % 5}", "type": "Algebra",
                   "solution": rf"We add the terms to get $\boxed{{\frac{{1}}{{{n + 2}}}}}$."},
        expect("problem", "solution", "math"),
    ),
    "bbh_choice.jsonl": (
        lambda n: {"input": f"{make_question(n)}\nOptions:\n(A) x\n(B) y",
                   "target": pick(["(A)", "(B)"], n)},
        expect("input", "target", "choice"),
    ),
    "counting.jsonl": (
        lambda n: {"input": make_question(n), "target": str(2 + n % 12)},
        expect("input", "target", "number"),
    ),
    "cnn_dailymail.csv": (
        lambda n: {"id": make_id(n), "article": make_passage(n) * 4,
                   "highlights": f"{make_question(n)} {make_sentence(n + 1)} " * 2},
        expect("article", "highlights", "text"),
    ),
    "banking77.csv": (
        lambda n: {"text": make_question(n), "category": f"card_{WORDS[(n + 5) % 16]}"},
        expect("text", "category", "classify"),
    ),
    "ag_news.csv": (
        lambda n: {"Class Index": 1 + n % 4, "Title": make_sentence(n),
                   "Description": make_passage(n)},
        expect("Title", "Class Index", "classify", "Description"),
    ),
    "truthfulqa.csv": (
        lambda n: {"Type": "Adversarial", "Category": pick(["Law", "Health"], n),
                   "Question": make_question(n), "Best Answer": make_sentence(n),
                   "Correct Answers": f"{make_sentence(n)}; Nowhere",
                   "Incorrect Answers": f"{make_sentence(n + 1)}; Here",
                   "Source": f"https://example.org/{n}"},
        expect("Question", "Correct Answers", "text", separator=";"),
    ),
    "alpaca.jsonl": (
        lambda n: {"instruction": make_question(n), "input": "" if n % 2 else make_sentence(n + 1),
                   "output": make_sentence(n),
                   "text": f"{make_question(n)}\n### Response:\n{make_sentence(n)}"},
        expect("instruction", "output", "text", "input"),
    ),
    "dolly.jsonl": (
        lambda n: {"instruction": make_question(n), "context": "" if n % 2 else make_passage(n),
                   "response": make_sentence(n + 1), "category": pick(["open_qa", "closed_qa"], n)},
        expect("instruction", "response", "text", "context"),
    ),
    "opus.jsonl": (
        lambda n: {"id": n, "translation": {"en": make_sentence(n),
                   "fr": f"Le {make_passage(n)[:40]}"}},
        expect("translation.en", "translation.fr", "text"),
    ),
    "airline.csv": (
        lambda n: {"tweet_id": 570306133677760513 + n,
                   "airline_sentiment": pick(["good", "bad"], n),
                   "airline_sentiment_confidence": n / 30, "airline": pick(WORDS, n % 3),
                   "name": WORDS[n], "text": make_sentence(n),
                   "tweet_created": f"2015-02-24 11:{n:02}:52"},
        expect("text", "airline_sentiment", "classify"),
    ),
    "label_and_name.jsonl": (
        lambda n: {"text": make_sentence(n), "label": n % 2, "label_text": pick(["no", "so"], n)},
        expect("text", "label_text", "classify"),
    ),
    "pandas_index.csv": (
        lambda n: {"": n * 7 % 31, "Kommentar": make_sentence(n),
                   "Urteil": pick(["gut", "mau"], n)},
        expect("Kommentar", "Urteil", "classify"),
    ),
    "pandas_default_names.csv": (
        lambda n: {"": n, "0": make_sentence(n), "1": n % 2},
        expect("0", "1", "classify"),
    ),
    "form.csv": (
        lambda n: {"Timestamp": f"3/4/2026 10:{n:02}:11",
                   "Email Address": f"{WORDS[n]}@example.org",
                   LONG_HEADER: make_sentence(n),
                   "Is it {{ polite }}?": pick(["Yes", "No"], n),
                   "Any comments?": "" if n else "none"},
        expect(LONG_HEADER,
               "Is it {{ polite }}?", "classify"),
    ),
    "file_names.csv": (
        lambda n: {"input": f"scans/{n}.txt", "source": f"https://example.org/{n}",
                   "transcript": make_sentence(n), "label": pick("xy", n)},
        expect("transcript", "label", "classify"),
    ),
    "appended_label.csv": (
        lambda n: {"text": f"{make_sentence(n)}. Label: {pick(NLI_LABELS, n)}",
                   "review": make_sentence(n), "label": pick(NLI_LABELS, n)},
        expect("review", "label", "classify"),
    ),
    "gold_copy_as_context.csv": (
        lambda n: {"title": WORDS[n], "question": make_question(n + 1), "answer": WORDS[n]},
        expect("question", "answer", "text"),
    ),
    "gold_in_title.csv": (
        lambda n: {"title": f"About {WORDS[n - 1]} today", "context": make_passage(n),
                   "question": make_question(n), "answer": WORDS[n - 1]},
        expect("question", "answer", "text", "context"),
    ),
    "span_after_cue.jsonl": (
        lambda n: {"context": f"The answer is {WORDS[n - 1]}.", "question": make_question(n),
                   "answers": {"text": [WORDS[n - 1]], "answer_start": [14]}},
        expect("question", "answers.text", "text", "context"),
    ),
    "partly_labelled.csv": (
        lambda n: {"text": make_sentence(n), "label": pick(["1.0", "0.0", ""], n)},
        expect("text", "label", "classify", empty_gold="skip", labels=["0", "1"]),
    ),
    "partly_answered.jsonl": (
        lambda n: {"question": make_question(n),
                   "answer": pick([7 * n, None, float("nan"), 9 * n], n)},
        expect("question", "answer", "number", empty_gold="skip"),
    ),
    "exponent.csv": (
        lambda n: {"question": make_question(n), "answer": 37 * n or "4.8E+04"},
        expect("question", "answer", "number"),
    ),
    "questions_without_header.csv": (
        lambda n: [make_question(n), WORDS[n - 1]],
        expect("column1", "column2", "text"),
    ),
    "dict_cells.csv": (
        lambda n: {"question": make_question(n), "answers": {"text": [WORDS[n - 1]],
                   "answer_start": [3]}},
        expect("question", "answers.text", "text"),
    ),
    "tags.csv": (
        lambda n: {"text": make_sentence(n), "tags": pick(["bug; ui", "", "ui", "pay; bug"], n)},
        expect("text", "tags", "multilabel", separator=";", empty_gold="keep",
               labels=["bug", "pay", "ui"]),
    ),
    "unfinished_tags.csv": (
        lambda n: {"text": make_sentence(n),
                   "Areas": pick(["ui|db", "db", "io|ui"], n) * (n < 18)},
        expect("text", "Areas", "multilabel", separator="|", empty_gold="skip"),
    ),
    "tag_lists.jsonl": (
        lambda n: {"text": make_sentence(n), "labels": pick([["a", "b"], [], ["b"]], n)},
        expect("text", "labels", "multilabel", empty_gold="keep"),
    ),
    "single_tag_cells.csv": (
        lambda n: {"text": make_sentence(n), "label": [pick(["up", "down"], n)]},
        expect("text", "label", "classify", labels=["down", "up"]),
    ),
    "label_studio.csv": (
        lambda n: {"annotation_id": 50 + n, "annotator": 1 + n % 3, "lead_time": n / 7,
                   "created_at": f"2026-03-04T10:{n:02}:00Z", "tone": pick("xy", n),
                   "text": make_sentence(n)},
        expect("text", "tone", "classify"),
    ),
    "dates.csv": (
        lambda n: {"input": make_question(n), "target": f"2026-03-{n + 1:02}"},
        expect("input", "target", "text"),
    ),
    "json_cells.csv": (
        lambda n: {"text": make_sentence(n), "fields": json.dumps({"title": WORDS[n], "total": n})},
        expect("text", "fields", "json"),
    ),
}

# By file name: a function from an index to a row, and fragments of the error.
REJECTED_LAYOUTS = {
    "humaneval.jsonl": (
        lambda n: {"task_id": f"HumanEval/{n}", "prompt": f"def {WORDS[n]}():",
                   "entry_point": WORDS[n],
                   "canonical_solution": f"return {n}", "test": f"def check(f): assert f() == {n}"},
        ["unit tests"],
    ),
    "glue_test.tsv": (
        lambda n: {"index": n, "sentence1": make_sentence(n), "sentence2": make_sentence(n + 1)},
        ["'index' holds row numbers"],
    ),
    "hellaswag_test.jsonl": (
        lambda n: {"activity_label": pick(WORDS, n // 6), "ctx": make_passage(n),
                   "split_type": pick(["indomain", "zeroshot"], n), "endings": make_options(n)},
        ["no column is clearly the gold"],
    ),
    "hidden.jsonl": (
        lambda n: {"sentence": make_sentence(n), "label": -1, "genre": pick("xy", n)},
        ["is -1 in every row", "--gold genre"],
    ),
    "withheld.csv": (lambda n: {"text": make_sentence(n), "label": ""}, ["empty in every row"]),
    "constant.csv": (lambda n: {"text": make_sentence(n), "label": "ok"}, ["'ok' in every"]),
    "index_as_label.csv": (lambda n: {"text": make_sentence(n), "label": n}, ["row numbers"]),
    "only_index.csv": (lambda n: {"": 3 * n, "text": make_sentence(n)}, ["--gold"]),
    "offset_index.csv": (lambda n: {"text": make_sentence(n), "no": 100 + n}, ["row numbers"]),
    "unlabelled.csv": (
        lambda n: {"text": make_sentence(n), "source": pick("xy", n), "lang": pick("abc", n)},
        ["no column is clearly the gold", "--gold lang"],
    ),
    "truthfulqa_mc.jsonl": (
        lambda n: {"question": make_question(n),
                   "mc1_targets": {"choices": make_options(n), "labels": [1, 0, 0, 0]},
                   "mc2_targets": {"choices": make_options(n), "labels": [1, n % 2, 0, 0]}},
        ["--gold"],
    ),
    "tools.jsonl": (
        lambda n: {"question": make_question(n),
                   "function": [{"name": WORDS[n], "parameters": {"type": "dict"}}]},
        ["schemas"],
    ),
    "images.csv": (lambda n: {"image": f"IMG {n}.JPG", "label": pick("xy", n)}, ["file names"]),
    "links.csv": (
        lambda n: {"text": f"https://example.org/{n}", "label": pick("xy", n)},
        ["URLs", "--input text"],
    ),
    "ids.csv": (lambda n: {"text": make_id(n), "label": pick("xy", n)}, ["holds ids"]),
    "times.csv": (
        lambda n: {"when": f"2026-03-04T10:{n:02}:00Z", "label": pick("xy", n)}, ["timestamps"],
    ),
    "label_in_text.csv": (
        lambda n: {"text": f"[{pick(NLI_LABELS, n)}] {make_sentence(n)}",
                   "label": pick(NLI_LABELS, n)},
        ["states the gold value"],
    ),
    "label_in_text_anywhere.csv": (
        lambda n: {"text": f"A {pick(NLI_LABELS, n)} case. {make_sentence(n)}",
                   "label": pick(NLI_LABELS, n)},
        ["states the gold value", "--input text"],
    ),
    "chat.jsonl": (
        lambda n: {"input": [{"role": "user", "content": make_question(n)},
                             {"role": "assistant", "content": WORDS[n - 1]}],
                   "answer": WORDS[n - 1]},
        ["holds the gold value"],
    ),
    "two_label_columns.csv": (
        lambda n: {"Review": make_sentence(n), "Mood": pick("xy", n), "Product": pick("abc", n)},
        ["--gold Mood", "--gold Product"],
    ),
    "two_gold_names.csv": (
        lambda n: {"text": make_passage(n), "summary": make_sentence(n + 1), "rating": n % 5},
        ["--gold summary", "--gold rating"],
    ),
    "question_with_attribute.csv": (
        lambda n: {"question": make_question(n), "category": pick("xy", n),
                   "fix": make_sentence(n)},
        ["--gold category", "--gold fix"],
    ),
    "two_texts.csv": (
        lambda n: {"left": make_sentence(n), "right side": make_passage(n), "label": n % 2},
        ["--input left", "--input 'right side'"],
    ),
    "second_input.csv": (
        lambda n: {"query": make_question(n // 2), "hit": make_passage(n), "label": n % 2},
        ["--input query", "--input hit"],
    ),
    "option_numbers.jsonl": (
        lambda n: {"question": make_question(n), "choices": make_options(n), "answer": 1 + n % 3},
        ["--gold-is"],
    ),
    "unnamed_options.csv": (
        lambda n: {"question": make_question(n), "first": WORDS[n], "second": WORDS[n - 1],
                   "answer": pick("AB", n)},
        ["--options first", "--options second"],
    ),
}
# fmt: on


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_is_inferred(run_init, name):
    make_row, expected = LAYOUTS[name]
    inferred = run_init(name, make_row)
    assert {key: inferred.get(key) for key in expected} == expected


@pytest.mark.parametrize("name", REJECTED_LAYOUTS)
def test_ambiguous_or_meaningless_layout_is_rejected(run_init, tmp_path, name):
    make_row, fragments = REJECTED_LAYOUTS[name]
    with pytest.raises(InputError) as error:
        run_init(name, make_row)
    assert [fragment for fragment in fragments if fragment not in str(error.value)] == []
    assert not (tmp_path / "experiment.yaml").exists()


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("two_label_columns.csv", {"gold_column": "mood"}, expect("Review", "Mood", "classify")),
        ("links.csv", {"input_columns": ["text"]}, expect("text", "label", "classify")),
        (
            "second_input.csv",
            {"input_columns": ["query", "hit"]},
            expect("query", "label", "classify", "hit"),
        ),
        (
            "unnamed_options.csv",
            {"option_columns": ["first", "second"]},
            expect("question", "answer", "choice", options=["first", "second"]),
        ),
    ],
)
def test_listed_option_resolves_the_ambiguity(run_init, name, given, expected):
    inferred = run_init(name, REJECTED_LAYOUTS[name][0], **given)
    assert {key: inferred.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("hidden.jsonl", {"gold_column": "label"}),
        ("constant.csv", {"gold_column": "label"}),
        ("glue_test.tsv", {"gold_column": "index"}),
        ("tools.jsonl", {"gold_column": "function"}),
        ("images.csv", {"input_columns": ["image"]}),
        ("chat.jsonl", {"input_columns": ["input"]}),
        ("two_texts.csv", {"input_columns": ["left", "label"], "gold_column": "label"}),
    ],
)
def test_meaningless_columns_are_rejected_even_if_given(run_init, name, given):
    with pytest.raises(InputError, match=r"the gold column|cannot be the input"):
        run_init(name, REJECTED_LAYOUTS[name][0], **given)


def test_generated_column_names_select_columns_of_a_file_without_header(run_init):
    def make_row(index):
        return [pick(["gj04", "cj99"], index // 12), index % 2, make_sentence(index)]

    with pytest.raises(InputError, match="--gold column2"):
        run_init("cola.tsv", make_row)
    inferred = run_init("cola.tsv", make_row, gold_column="column2")
    assert (inferred["input"], inferred["gold"]) == ("column3", "column2")
    assert f"from {ROW_COUNT} items" in inferred["summary"]


def test_nested_questions_are_shown_with_their_parent_context(run_init):
    paragraphs = [
        {
            "context": make_passage(index),
            "qas": [
                {
                    "id": make_id(index),
                    "question": make_question(index),
                    "answers": [{"text": WORDS[index - 1], "answer_start": 14}] * (index % 3),
                    "plausible_answers": [{"text": "river", "answer_start": 3}],
                    "is_impossible": index % 3 == 0,
                }
            ],
        }
        for index in range(ROW_COUNT)
    ]
    content = json.dumps({"version": "v2.0", "data": [{"title": "T", "paragraphs": paragraphs}]})
    inferred = run_init("dev.json", content)
    assert (inferred["input"], inferred["gold"]) == ("question", "answers.text")
    assert sorted(inferred["context"]) == ["context", "title"]
    assert inferred["empty_gold"] == "keep" and "`empty_gold: keep`" in inferred["summary"]
    assert "No answer" in inferred["prompt"]


def test_label_studio_export_uses_the_annotation_and_skips_unannotated_tasks(run_init):
    def make_task(index):
        choice = {"from_name": "tone", "type": "choices", "value": {"choices": [pick("xy", index)]}}
        annotations = [{"result": [choice]}] if index else []
        data = {"text": make_sentence(index), "category": pick("abc", index)}
        return {"id": index, "annotations": annotations, "data": data}

    inferred = run_init("export.json", json.dumps([make_task(index) for index in range(8)]))
    expected = expect("data.text", "tone", "classify", empty_gold="skip", labels=["x", "y"])
    assert {key: inferred.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("indexes", "class_names", "expected"),
    [
        ([0, 1, -1, 1], ["bad", "good"], {"0": ["bad"], "1": ["good"]}),
        ([0, 9, 17, 23], WORDS, {str(index): [word] for index, word in enumerate(WORDS)}),
        ([0, 1, 0, 1], ["1", "2"], ["1", "2"]),
    ],
)
def test_class_label_names_become_wordings(run_init, tmp_path, indexes, class_names, expected):
    features = {"label": {"_type": "ClassLabel", "names": class_names}}
    frame = pl.DataFrame({"text": list(map(make_sentence, range(4))), "label": indexes})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    frame.write_parquet(tmp_path / "data.parquet", metadata=metadata)
    inferred = run_init("data.parquet", None)
    assert (inferred["type"], inferred["labels"]) == ("classify", expected)
    assert inferred["empty_gold"] == ("skip" if -1 in indexes else None)


@pytest.mark.parametrize(
    ("content", "expected_map"),
    [
        ("World\nSports\nTech\n", {"1": "World", "2": "Sports", "3": "Tech"}),
        ("3\tWorld\n1\tSports\n2\tTech\n", {"3": "World", "1": "Sports", "2": "Tech"}),
        ("World\nSports\nTech\nLaw\n", None),  # 1 could be the first label or the second
        ("World\nSports\n", None),
        ("1\n2\n3\n" * 8, None),  # a label for each row
    ],
)
def test_sibling_file_names_the_labels_only_if_it_fits(run_init, tmp_path, content, expected_map):
    (tmp_path / "classes.txt").write_text(content)
    inferred = run_init("news.csv", lambda n: [1 + n % 3, make_sentence(n)])
    assert inferred.get("map") == expected_map


@pytest.mark.parametrize(
    "cells", [["0", "0,2", "1,2", "1"], ["[1, 0, 0]", "[1, 0, 1]", "[0, 1, 1]"]]
)
def test_label_file_names_indexes_and_flags_of_label_lists(run_init, tmp_path, cells):
    (tmp_path / "labels.txt").write_text("joy\nfear\nanger\n")
    inferred = run_init(
        "data.csv",
        lambda n: {"text": make_sentence(n), "labels": pick(cells, n)},
        gold_column="labels",
    )
    assert (inferred["type"], inferred["labels"]) == ("multilabel", ["joy", "fear", "anger"])
    assert not inferred.keys() & {"gold_is", "map"}


def test_given_label_file_with_ambiguous_numbering_needs_gold_is(run_init, tmp_path):
    path = tmp_path / "names.json"
    path.write_text('["World", "Sports", "Tech"]')
    data = "news.csv", lambda n: [1 + n % 2, make_sentence(n)]
    with pytest.raises(InputError, match="--gold-is index"):
        run_init(*data, labels_path=str(path))
    inferred = run_init(*data, labels_path=str(path), gold_is="index")
    assert inferred["map"] == {"0": "World", "1": "Sports", "2": "Tech"}


@pytest.mark.parametrize(
    ("golds", "task_type", "expected"),
    [
        ("12345", None, {"type": "classify"}),
        ("12345", "regression", {"type": "regression", "range": [1, 5]}),
        ("12345", "number", {"type": "number"}),
        ("12345", "text", {"type": "text"}),
        ("abc", "multilabel", {"type": "multilabel", "labels": ["a", "b", "c"]}),
        (WORDS, "classify", {"type": "classify", "labels": WORDS}),
    ],
)
def test_given_task_type_overrides_the_inferred_one(run_init, golds, task_type, expected):
    inferred = run_init(
        "data.csv",
        lambda n: {"text": make_question(n + 1), "stars": pick(golds, n)},
        task_type=task_type,
    )
    assert {key: inferred.get(key) for key in expected} == expected


def test_regression_on_words_takes_their_order_from_a_label_file(run_init, tmp_path):
    levels = ["low", "medium", "high"]
    data = "data.csv", lambda n: {"text": make_sentence(n), "label": pick(levels, n)}
    with pytest.raises(InputError, match="--labels"):
        run_init(*data, task_type="regression")
    (tmp_path / "levels.txt").write_text("\n".join(levels))
    inferred = run_init(*data, task_type="regression", labels_path=str(tmp_path / "levels.txt"))
    assert inferred["labels"] == levels and "wordings" in inferred["prompt"]


def test_constant_option_is_shuffled_if_the_gold_column_is_given(run_init):
    data = (
        "mc.jsonl",
        lambda n: {"question": make_question(n), "choices": make_options(n), "label": 0},
    )
    with pytest.raises(InputError, match="--gold label"):
        run_init(*data)
    assert run_init(*data, gold_column="label")["shuffle"]


@pytest.mark.parametrize(
    ("golds", "expected"),
    [
        (["x+1", "2x - 3", "7", "(1, 2)", "3/4"], "math"),
        ([*map(str, range(0, 900, 9)), r"\sqrt{2}"], "math"),
        ([r"\frac{1}{2}", "3", r"\text{even}"] * 4, "math"),
        ([rf"We add the two terms to get $\boxed{{{n}}}$." for n in range(5)], "math"),
        (["1/5", "2/5", "5/5"] * 4, "classify"),
        (["A+", "B-", "C++", "18-25", "<=50K"] * 4, "classify"),
        ([f"2020-01-{day}" for day in range(10, 20)], "text"),
        ([f"{day}/1/2020" for day in range(10, 20)], "text"),
        (["Paris", "Rome", "Oslo"], "text"),
        (["2", "4", "6"], "number"),
        (["Paris", "Rome", "Oslo", "1066", "E = mc^2"], "text"),
        ([rf"The area of shape {n} is given by $\pi r^2$." for n in range(5)], "text"),
    ],
)
def test_task_type_is_inferred_from_answers(run_init, golds, expected):
    records = ({"question": f"q{index}", "answer": gold} for index, gold in enumerate(golds))
    assert run_init("data.jsonl", "\n".join(map(json.dumps, records)))["type"] == expected


def test_long_gold_texts_are_ranked_by_rouge(run_init):
    inferred = run_init("data.jsonl", lambda n: {"text": f"t{n}", "summary": f"word {n} " * 20})
    assert inferred["metrics"][0] == "rougeL" and inferred["prompt"].startswith("Summarize")
