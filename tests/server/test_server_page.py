"""The page at `/`, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from server_helpers import KEYS

MARKUP = '<img src=x onerror="document.title=1">'


@pytest.fixture
def page():
    if (executable := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])
        yield browser.new_page()
        browser.close()


def test_side_by_side_translation(server, page, lines, expected):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(server.url)
    expect(page.get_by_role("alert")).to_have_text("an API key is required")
    page.get_by_label("API key").fill(KEYS["rival"])
    page.get_by_label("Text").fill(lines[0])
    page.get_by_role("button").click()
    expect(page.locator("output")).to_have_text([expected["none"][0], expected["rival"][0]])
    expect(page.get_by_label("Adapter").locator("option")).to_have_text(["rival"])

    page.route("**/translate", lambda route: route.fulfill(json={"translatedText": MARKUP}))
    page.get_by_role("button").click()
    expect(page.locator("output")).to_have_text([MARKUP, MARKUP])
    assert page.locator("img").count() == 0
    assert all(url.startswith(server.url) for url in requested_urls)
