"""Which changes to an experiment cause new requests, and which reuse stored responses."""

import pytest

from tests.support.project import MODEL, PROMPT, TASK, make_headlines

CHAT_PROMPT = {"system": "Be brief.", "user": "Input: {{ input }}"}


@pytest.mark.parametrize(
    "change",
    [
        {"model": {"id": "myhost/other"}},
        {"prompts": {"p1": CHAT_PROMPT | {"system": "Be kind."}}},
        {"model": {"params": MODEL["params"] | {"temperature": 0.5}}},
        {"model": {"params": MODEL["params"] | {"novel": {"depth": 2}}}},
    ],
)
def test_changed_request_misses_the_cache(project, mock_api, change):
    project.write_experiment(prompts={"p1": CHAT_PROMPT})
    project.run_experiment()
    project.write_experiment(**{"prompts": {"p1": CHAT_PROMPT}} | change)
    project.run_experiment()
    assert mock_api.billed_count == 40


def test_other_endpoint_misses_the_cache_unless_endpoint_id_matches(project, mock_api):
    other_url = mock_api.url.replace("/v1", "/v2")
    project.run_experiment()
    project.run_experiment(MYHOST_BASE_URL=other_url, MYHOST_ENDPOINT_ID=mock_api.url)
    assert mock_api.billed_count == 20
    project.run_experiment(MYHOST_BASE_URL=other_url)
    assert mock_api.billed_count == 40


def test_each_seed_sends_its_own_request_above_temperature_zero(project, mock_api):
    project.write_experiment(model={"params": {"temperature": 1}}, seeds=[1, 2, 3])
    project.run_experiment()
    project.run_experiment()
    assert set(mock_api.billed_requests.values()) == {3} and mock_api.billed_count == 60


def test_renaming_reordering_and_adding_a_row_sends_only_that_row(project, mock_api):
    project.write_experiment(shots=[0, 4])
    project.run_experiment()
    project.write_data([("news 99", "news"), *reversed(make_headlines(20))], "renamed.csv")
    project.write_data(reversed(make_headlines(12, start=10_000_000)), "train.csv")
    project.write_experiment(
        shots=[0, 4], dataset={"test": "renamed.csv"}, prompts={"other": PROMPT}
    )
    project.run_experiment()
    assert [request.item_text for request in mock_api.requests[40:]] == ["news 99"] * 2


def test_new_gold_labels_and_wordings_rescore_without_requests(project, mock_api):
    project.run_experiment()
    original_accuracy = project.read_scores().filter(metric="accuracy")["value"].item()
    project.write_data(
        [(title, "news" if gold != "news" else "clickbait") for title, gold in make_headlines(20)]
    )
    project.write_experiment(task=TASK | {"labels": {"clickbait": "yes", "news": "no"}})
    project.run_experiment()
    accuracy = project.read_scores().filter(metric="accuracy")["value"].item()
    assert accuracy == pytest.approx(1 - original_accuracy)
    assert mock_api.billed_count == 20


def test_limit_samples_both_classes_and_larger_limit_reuses_the_sample(project, mock_api):
    project.write_data(make_headlines(1000))
    project.write_experiment(dataset={"train": None}, shots=[2])
    project.run_experiment("--limit", 100)
    assert 35 < project.read_answers().filter(gold="news").height < 65
    project.run_experiment("--limit", 200)
    assert mock_api.billed_count == 200


def test_duplicate_items_are_requested_once_and_reported(project, mock_api):
    project.write_data([("news 1", "news"), ("news 1", "clickbait"), ("news 10000000", "news")])
    stderr = project.run_experiment().stderr
    assert (mock_api.billed_count, project.read_answers().height) == (2, 3)
    assert (
        "duplicates: 1" in stderr and "conflicting labels: 1" in stderr and "overlap: 1" in stderr
    )
