"""Per-item and corpus metrics."""

import json
import random
import re
import string
import unicodedata
from collections import Counter

import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from evalfleet_schemas.config.task import Task
from evalfleet_tasks.metrics.numeric import is_close
from evalfleet_tasks.protocols import Item, ItemArrays
from evalfleet_tasks.registry import get_metric

TEXT_TASK = Task(type="text")
JSON_TASK = Task(type="json", schema={"type": "object"})
TEXT_METRICS = ("exact_match", "token_f1", "rouge1", "rouge2", "rougeL", "bleu", "chrf")


def estimate_corpus(name, predictions, references, task=TEXT_TASK):
    metric = get_metric(task, name)
    metric.prepare()
    scores = [
        metric.score_item(Item(prediction, golds[0], golds))
        for prediction, golds in zip(predictions, references, strict=True)
    ]
    return metric.estimate_score(ItemArrays(np.array(scores, float)))


def score_item(name, prediction, *references, task=TEXT_TASK):
    return estimate_corpus(name, [prediction], [references], task).value


def score_json(name, prediction, gold):
    return score_item(name, json.dumps(prediction), json.dumps(gold), task=JSON_TASK)


def test_field_accuracy_is_the_mean_over_fields():
    gold = {"id": "007", "price": "12.50", "in": {"stock": True, "tags": ["a", "b"]}}
    prediction = {"id": 7, "price": 12.5, "in": {"stock": True, "tags": ["a"]}}
    assert score_json("field_accuracy", prediction, gold) == 2.5 / 4


@pytest.mark.parametrize("name", ["field_accuracy", "exact_match"])
def test_json_keys_and_values_match_across_unicode_forms(name):
    assert score_json(name, {"cafe\u0301": "Zu\u0308rich ３"}, {"café": "zürich 3"}) == 1
    assert score_json(name, {"area": "2³"}, {"area": "23"}) == 0


def test_tolerance_is_relative():
    assert [is_close("101", "100", tolerance) for tolerance in (0, 0.01)] == [False, True]
    assert not is_close("10000000000001", "10000000000000", 0)


@pytest.mark.parametrize(
    "pair",
    """x-1|x+1; x-1|x1; x - 1|x + 1; 2^3|23; 2³|23; 2*3|23; (1,2)|12; (12,3)|(1,23); [2,5)|(2,5]
    C++|C; C++|C#; 1-2|12; A|; A|the; -5|5; −5|5; -$5|$5; 3.5|35; .5|5; 3:45|345; 1/2|12; 1½|11/2
    A+|A; A-|A; <5|>5; <5|5; x=1|x1; -x|x; -\\pi|\\pi; (x+1)^2|x+1^2; \\frac{12}{3}|\\frac{1}{23}
    vitamin A|vitamin; A, B|B; a b c|b c; ?|!; दिन|दान; ข้าว|ขาว; かき|かぎ; 간|갈; عَلِمَ|عِلْم
    零下-5度|零下5度""".replace("\n", ";").split(";"),
)
def test_different_answers_do_not_match(pair):
    first, second = pair.strip().split("|")
    assert score_item("exact_match", first, second) == 0


@pytest.mark.parametrize(
    "pair",
    """The Eiffel Tower!|eiffel  tower; 1,000|1000; $5|5; 50%|50; +5|5; F-16|F16; 3-D|3d; U.S.|US
    **Paris**|Paris; - Paris|Paris; A.|a; x + 1|x+1; (1, 2)|(1,2); 1990–1995|1990-1995; −5|-5
    ２０２０年|2020年; ｶﾞｽ|ガス; ٢٠٢٠|2020; كتـــاب|كتاب; ﻻ|لا; भारत।|भारत; น้ํา|น้ำ; 2³|2^3
    a cat|cat; it’s|it's; 東京。|東京; กรุง\u200bเทพ|กรุงเทพ""".replace("\n", ";").split(";"),
)
def test_spellings_of_one_answer_match(pair):
    first, second = pair.strip().split("|")
    assert score_item("exact_match", first, "other", second) == 1


def tokenize_as_squad(text):
    text = "".join(character for character in text.lower() if character not in string.punctuation)
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def test_ordinary_answers_score_as_in_squad():
    phrases = """a king; The; an; well-known; O'Neil; U.S.; 1,200; (born; 1950); "Rome"; St.; AT&T
    war,; 45%; $30; end.; and/or; COVID-19; 19th-century; yes!""".replace("\n", ";").split(";")
    generator = random.Random(0)
    for _ in range(500):
        texts = [" ".join([*generator.choices(phrases, k=3), "town"]) for _ in range(2)]
        predicted, expected = map(tokenize_as_squad, texts)
        overlap = (Counter(predicted) & Counter(expected)).total()
        f1 = 2 * overlap / (len(predicted) + len(expected))
        assert score_item("token_f1", *texts) == pytest.approx(f1), texts


def test_token_f1_takes_the_best_reference_and_splits_unspaced_scripts():
    assert score_item("token_f1", "big red dog", "red dog", "cat") == 0.8
    assert score_item("token_f1", "北京市。", "北京") == 0.8
    assert score_item("token_f1", "ปูนา", "ปู") == 0.5


PREDICTIONS = ["the cat sat on the mat… today", "", "a quick brown fox’s leap over a dog (犬)"]
REFERENCES = [
    ["the cat sat on a mat today", "a cat sat"],
    ["nothing here"],
    ["the quick brown fox’s leap over the dog (犬)"],
]


@pytest.mark.parametrize(
    ("name", "library"), [("bleu", sacrebleu.corpus_bleu), ("chrf", sacrebleu.corpus_chrf)]
)
def test_corpus_scores_equal_sacrebleu(name, library):
    streams = [[references[0] for references in REFERENCES], ["a cat sat", None, None]]
    estimate = estimate_corpus(name, PREDICTIONS, REFERENCES)
    assert estimate.value == pytest.approx(library(PREDICTIONS, streams).score / 100)
    assert estimate.influence.argmin() == 1  # the empty prediction


def test_chinese_bleu_equals_sacrebleu():
    prediction, reference = "我今天买了3个iPhone，很高兴。", "我昨天买了3个iPhone, 非常高兴。"
    expected = sacrebleu.corpus_bleu([prediction], [[reference]], tokenize="zh").score / 100
    assert score_item("bleu", prediction, reference) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["rouge1", "rouge2", "rougeL"])
def test_english_rouge_equals_rouge_score(name):
    prediction = "The cat’s 2nd_mat, well-worn: sat on 3.5 today"
    expected = RougeScorer([name]).score_multi(REFERENCES[0], prediction)[name].fmeasure
    assert score_item(name, prediction, *REFERENCES[0]) == expected


SENTENCES = {  # a sentence, and the same with its last word changed
    "hindi": ("लड़की रोज़ सुबह गरम दूध पीती", "लड़की रोज़ सुबह गरम दूध पाता"),
    "thai": ("ฉันชอบกินข้าวผัดกุ้ง", "ฉันชอบกินข้าวผัดไก่"),
    "japanese": ("わたしはまいあさパンをたべます", "わたしはまいあさパンをかいます"),
    "korean": ("나는 매일 아침 따뜻한 우유를 마신다", "나는 매일 아침 따뜻한 우유를 만든다"),
    "arabic": ("أَكَلَ الوَلَدُ في البَيْتِ خُبْزًا طازَجًا", "أَكَلَ الوَلَدُ في البَيْتِ خُبْزًا يابِسًا"),
}


@pytest.mark.parametrize("language", SENTENCES)
@pytest.mark.parametrize("name", TEXT_METRICS)
def test_metrics_handle_other_scripts_and_unicode_forms(name, language):
    sentence, changed = SENTENCES[language]
    assert score_item(name, unicodedata.normalize("NFD", sentence), sentence) == pytest.approx(1)
    score = score_item(name, changed, sentence)
    assert score == 0 if name == "exact_match" else 0.5 < score < 1


def test_rouge_keeps_combining_marks():
    assert score_item("rouge1", "मिल", "माल") == 0


@pytest.mark.parametrize("name", TEXT_METRICS)
def test_perfect_scores_are_those_of_the_reference_itself(name):
    metric, reference = get_metric(TEXT_TASK, name), "one two three four five"
    metric.prepare()
    missing = metric.score_missing_prediction(Item("", references=[reference]))
    perfect = metric.score_item(Item(reference, references=[reference]))
    assert metric.get_perfect_scores(np.array([missing], float)).tolist() == [perfect]
