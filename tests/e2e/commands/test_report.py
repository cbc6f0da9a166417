"""The report, in a real browser and in its other formats."""

import json
import shutil
from dataclasses import replace

import polars as pl
import pytest
from playwright.sync_api import sync_playwright

from evalfleet.cli.output import format_result
from evalfleet_collector.report import item_browser
from evalfleet_collector.results.output_directory import write_output_directory
from tests.support.mock_api.server import NO, YES, make_error_response
from tests.support.project import DATASET, PROMPT, TASK, make_headlines

MARKUP = "</script><img src=x onerror=alert(1)><a href='x'>&amp;"


@pytest.fixture
def open_report(in_process_project):
    """Opens report.html in Chromium. Script errors, dialogs and network requests fail the test."""
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("chromium-browser")
        chromium = playwright.chromium.launch(executable_path=path)
        unexpected_events = []

        def record_network_request(request):
            if not request.url.startswith(("file:", "data:")):
                unexpected_events.append(request)

        def open_page(**options):
            page = chromium.new_page(**options)
            for event_name in ("pageerror", "dialog"):
                page.on(event_name, lambda event: unexpected_events.append(event))
            page.on("request", record_network_request)
            page.goto((in_process_project.directory / "runs/study/report.html").as_uri())
            return page

        yield open_page
        chromium.close()
        assert not unexpected_events


def test_html_report_shows_conclusion_charts_and_items(in_process_project, mock_api, open_report):
    in_process_project.write_data(
        [
            (title, gold, "b" if int(title.split()[1]) < 10 else "a")
            for title, gold in make_headlines(40)
        ],
        header=("title", "label", "site"),
    )
    in_process_project.write_experiment(
        prompts={"keen": "Keen " + PROMPT, "shy": PROMPT}, shots=[0, 2]
    )

    def make_reply(request):
        if request.item_text == "news 0":
            return "哈哈"
        return (
            YES
            if request.prompt.startswith("Keen") and request.item_text.startswith("bait")
            else NO
        )

    mock_api.reply_hook = make_reply
    in_process_project.run_in_process()
    page = open_report()
    assert "keen · 0 shots leads, with accuracy 0.975" in page.inner_text(".conclusion")
    assert page.locator(".js-plotly-plot:visible").count() == 5
    assert page.locator(".confusion .heatmap-label").all_text_contents() == ["20", "19", "1"]
    page.select_option(".column", label="site")
    assert "b (10)" in page.text_content(".chart-grid section:last-child > .chart.breakdown")
    assert "1 unparsed" in page.inner_text("table") and "always answering" in page.inner_text(
        "main"
    )

    rows = page.locator(".list > details")
    page.select_option(".other-cell", label="where it disagrees with shy · 0 shots")
    assert page.inner_text(".count") == "20 of 40 items."
    page.fill("input", "BAIT 39")
    assert rows.count() == 1
    page.fill("input", "")
    page.select_option(".other-cell", "")
    page.select_option(".outcome", "always-wrong")
    page.select_option(".browser .cell", label="shy · 2 shots")
    rows.locator("summary").click()
    page.click("text=the exact prompt")
    assert page.inner_text(".reply") == "哈哈"
    sent_prompts = [
        request.prompt
        for request in mock_api.requests
        if request.item_text == "news 0" and request.prompt.startswith("I") and NO in request.prompt
    ]
    assert [page.text_content(".prompt")] == sent_prompts


def test_markup_is_escaped_in_incomplete_report_on_narrow_dark_screen(
    in_process_project, mock_api, open_report
):
    in_process_project.write_data(
        [(MARKUP + str(n), MARKUP if n % 2 else "新闻", MARKUP[n % 2 :]) for n in range(12)],
        header=("title", "label", MARKUP),
    )
    dataset = DATASET | {"train": None}
    task = TASK | {"labels": [MARKUP, "新闻"], "positive": MARKUP}
    in_process_project.write_experiment(
        task=task,
        datasets={MARKUP: dataset, "数据": dataset},
        prompts={MARKUP: PROMPT, "b": "B" + PROMPT},
    )
    mock_api.reply_hook = lambda request: MARKUP
    mock_api.fault_hook = lambda request: (
        make_error_response(400, MARKUP) if request.prompt[0] == "B" else None
    )
    in_process_project.run_in_process()
    page = open_report(viewport={"width": 375, "height": 700}, color_scheme="dark")
    assert page.inner_text(".conclusion").startswith("Incomplete: 12 of 24 calls")
    page.click("nav button:nth-child(2)")
    page.locator("main:visible .list summary").first.click()
    assert page.inner_text(".reply") == MARKUP
    assert page.locator("img, main a").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 23, 28)"


def test_extracted_answers_are_counted_and_tagged(in_process_project, open_report):
    result = in_process_project.run_in_process()
    assert "extracted" not in result.scores.columns
    result = replace(result, answers=result.answers.with_columns(extracted=pl.col("row") < 3))
    write_output_directory(result, lambda key: [])
    assert in_process_project.read_scores()["extracted"].unique().to_list() == [3]
    header, row = next(format_result(result)).splitlines()[-2:]
    assert (header.split()[-1], row.split()[-1]) == ("extracted", "3")
    page = open_report()
    column = page.locator("thead th").all_inner_texts().index("extracted")
    assert page.locator("tbody tr > *").nth(column).inner_text() == "3"
    assert page.locator(".list .tag.extracted").count() == 3
    page.select_option(".outcome", "extracted")
    assert page.inner_text(".count") == "3 of 20 items."


def test_item_browser_states_that_it_sampled_a_large_run(
    in_process_project, open_report, monkeypatch
):
    monkeypatch.setattr(item_browser, "MAX_ANSWERS", 50)
    in_process_project.write_data(make_headlines(300))
    in_process_project.run_in_process()
    assert "a random sample of all 300" in open_report().inner_text(".count")


def test_report_is_rebuilt_from_the_output_directory_alone(project):
    project.run_experiment()
    report = project.directory / "runs/study/report.html"
    original_html = report.read_text("utf-8")
    for path in (report, project.directory / "test.csv", project.directory / "e.yaml"):
        path.unlink()
    project.run_cli("report", "runs/study", EVALFLEET_HOME="empty")
    assert report.read_text("utf-8") == original_html
    assert (
        "did you mean 'label'"
        in project.run_cli("report", "runs/study", "--by", "lable", status=2).stderr
    )


def test_text_formats_escape_special_characters(project):
    project.write_experiment(prompts={"=a|b_ \\input{x} <b>\x1b[2J": PROMPT})
    project.run_experiment()
    outputs = {
        format_name: project.run_cli("report", "runs/study", "--format", format_name).stdout
        for format_name in ("markdown", "latex", "csv", "json")
    }
    assert not any("\x1b" in text for text in outputs.values())
    assert r"| =a\|b\_ \\input{x} \<b\>" in outputs["markdown"]
    assert (
        r"=a\textbar{}b\_ \textbackslash{}input\{x\}" in outputs["latex"]
        and r"\toprule" in outputs["latex"]
    )
    assert ",'=a|b" in outputs["csv"]
    value = json.loads(outputs["json"])["boards"][0]["lines"][0]["value"]
    assert value == project.read_scores()["value"][0]


def test_numeric_and_multilabel_tasks_have_their_own_error_charts(
    in_process_project, mock_api, open_report
):
    errors = [0, 0.0001, 0.005]
    in_process_project.write_data([(f"dose {n}", n / 10_000) for n in range(30)], "doses.csv")
    in_process_project.write_data([(f"tags {n}", '["a", "b"]') for n in range(9)], "tags.csv")
    tasks = {
        "doses": {"type": "regression", "metrics": ["mae"]},
        "tags": {"type": "multilabel", "labels": ["a", "b", "c"]},
    }
    in_process_project.write_experiment(
        datasets={
            name: DATASET | {"test": f"{name}.csv", "train": None, "task": task}
            for name, task in tasks.items()
        },
        prompts={"p": "{{ input }}"},
    )

    def make_reply(request):
        kind, index = request.prompt.split()[0], int(request.prompt.split()[1])
        if kind == "tags":
            return ["a, b", "a", "c"][index % 3]
        return f"{index / 10_000 + errors[index % 3]:.4f}"

    mock_api.reply_hook = make_reply
    in_process_project.run_in_process()
    page = open_report()
    assert "mae 0.00170" in page.inner_text(".conclusion")
    for tab_index, (chart, item_count) in enumerate([(".predictions", 10), (".label-errors", 3)]):
        page.locator("nav button").nth(tab_index).click()
        panel = page.locator("main").nth(tab_index)
        assert panel.locator(f"{chart} .point").count() > 3
        assert not panel.locator(".confusion").is_visible()
        for outcome in ("close", "always-wrong"):
            panel.locator(".outcome").select_option(outcome)
            assert panel.locator(".count").inner_text().startswith(f"{item_count} of ")
