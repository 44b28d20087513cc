import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from tools.harness.processes import PATIENCE

OFFLINE = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
)


@pytest.fixture(scope="package")
def browser():
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("no `chromium` on PATH: install it to test the console in a browser")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def open_page(browser):
    """Open pages whose script must not fail, and which must keep to their security policy and to loopback."""
    faults = []

    def open_page(**options):
        context = stack.enter_context(browser.new_context(**options))
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent.url))
        if options.get("java_script_enabled", True):
            # A link's page can be used before its script has loaded, and then works as it does without one.
            page.add_locator_handler(page.locator("body:has(#live:empty)"), lambda: None)
        return page

    with ExitStack() as stack:
        yield open_page
    assert faults == []


@pytest.fixture
def page(open_page):
    return open_page()


@pytest.fixture
def phone(open_page):
    return open_page(viewport={"width": 340, "height": 700})


@pytest.fixture
def touchscreen(open_page):
    return open_page(viewport={"width": 390, "height": 900}, has_touch=True, is_mobile=True)
