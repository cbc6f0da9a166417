"""Ranking and extraction, with real models."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet_scheduler.steps.kinds.spans import expand_spans, split_into_spans

FILLER = "The weather was mild that week. " * 40
ARTICLE = f"{FILLER}\nDr. Lee keeps a parrot. The parrot is called Mango.\nTaxes are due in April."


def test_a_span_is_found_past_the_first_window_and_lines_are_ranked(in_process_project):
    in_process_project.write_data(
        [("What is the parrot called?", "Mango", ARTICLE)], header=("title", "label", "text")
    )
    qa_model = {
        "id": "local/distilbert/distilbert-base-cased-distilled-squad",
        "params": {"window": 96},
    }
    span_step = {"extract": "{{ row.text }}", "model": qa_model}
    line_step = {"rank": "{{ row.text }}", "model": "local/sentence-transformers/all-MiniLM-L6-v2"}
    variants = {
        "span": span_step,
        "wide": span_step | {"unit": "sentence"},
        "line": line_step | {"above": 0.3},
    }
    in_process_project.write_experiment(
        task={"type": "text"}, dataset={"train": None}, steps={"answer": {"variants": variants}}
    )
    result = in_process_project.run_in_process()
    assert result.answers["prediction"].to_list() == [
        "Mango",
        "The parrot is called Mango.",
        "Dr. Lee keeps a parrot. The parrot is called Mango.",
    ]
    assert result.manifest["calls"]["total"] == 2


@pytest.mark.parametrize(
    "sentences",
    [
        ["Mr. J. Doe paid $3.50.", "“Why?”", "No one knows!"],
        ["1. Apples are red.", "They cost 5.", "Buy some"],
        ["他来了。", "“真的吗？”", "是的！"],
    ],
)
def test_text_splits_at_sentence_boundaries(sentences):
    text = " ".join(sentences)
    assert [text[start:end] for start, end in split_into_spans(text, "sentence")] == sentences


@given(st.text("aB1. \n!”。", max_size=40), st.sampled_from(["line", "sentence"]))
def test_spans_cover_the_text_in_order(text, unit):
    spans = split_into_spans(text, unit)
    assert "".join("".join(text[start:end].split()) for start, end in spans) == "".join(
        text.split()
    )
    assert [
        (start, end)
        for start, end, _ in expand_spans(text, [(start, start + 1, 1) for start, _ in spans], unit)
    ] == spans
