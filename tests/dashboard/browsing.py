"""Fixtures that open the dashboard in real Chromium. A test module imports them all."""

import os
import re
import shutil

import pytest
from dashboard.conftest import client, project
from dashboard.serving import TOKEN
from playwright.sync_api import expect, sync_playwright
from support import PATIENCE

__all__ = ["browser", "client", "page", "project", "visit"]

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH. See test-extras in CONTRIBUTING.md."
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    """No test may see a script fail, the policy refuse anything, or a request go elsewhere."""
    faults = []
    page = browser.new_page(viewport={"width": 1200, "height": 800}, color_scheme="light")
    page.set_default_timeout(PATIENCE * 1000)
    page.on("pageerror", faults.append)
    page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
    is_ours = re.compile(r"http://127\.0\.0\.1:|data:").match  # A video's controls are `data:`.
    page.on("request", lambda request: is_ours(request.url) or faults.append(request.url))
    yield page
    page.close()
    assert not faults


@pytest.fixture
def visit(client, page):
    def visit(run=None, tab=""):
        page.goto(f"{client.url}/#token={TOKEN}")
        expect(page.get_by_role("heading", name="Runs", exact=True)).to_be_visible()
        if run:
            page.get_by_role("link", name=run, exact=True).click()
        if tab:
            page.get_by_role("link", name=tab, exact=True).click()

    return visit


def photograph(page, name):
    """Save a screenshot for a person to look at, if DASHBOARD_SCREENSHOTS names a folder."""
    if folder := os.environ.get("DASHBOARD_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")
