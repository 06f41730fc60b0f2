"""report.html in a real browser."""

import json
import shutil

from adaptation_support import read_record
from helpers import run_command
from playwright.sync_api import expect, sync_playwright

MARKUP = '<img src="missing.png"> &amp; {{ 1 + 1 }}'


def test_report_shows_results_as_text_and_loads_nothing(adapt_flags, finished_output):
    record = read_record(finished_output)
    record["sources"] = [f"{source} {MARKUP}" for source in record["sources"]]
    before, after = record["systems"]["before"], record["systems"]["after"]
    after["translations"] = [f"<b>{translation}" for translation in after["translations"]]
    (finished_output / "adaptation.json").write_text(json.dumps(record))
    run_command("adapt", adapt_flags)

    report_url, requested_urls = (finished_output / "report.html").as_uri(), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 380, "height": 800})
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(report_url)
        expect(page.locator("#verdict strong")).to_have_text("The adapter is better than the model alone.")
        chrf_cells = page.locator("#scores tbody tr").first.locator("td").all_inner_texts()
        assert chrf_cells[:2] == [f"{before['chrf']:.1f}", f"{after['chrf']:.1f}"]
        assert page.locator("#rejected tbody th").all_inner_texts() == ["Untranslated", "Duplicate"]
        assert page.locator("circle title").count() == len(record["valid_losses"])
        example = page.locator("#gains article").first
        index = record["sources"].index(example.locator(".source").text_content())
        assert example.locator(".before").text_content() == before["translations"][index]
        assert example.locator(".after").text_content() == after["translations"][index]
        expect(example.locator(".source")).to_have_css("direction", "ltr")
        expect(example.locator(".after")).to_have_css("direction", "rtl")
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert requested_urls == [report_url]
