"""Steps that the console's browser tests share."""

from contextlib import contextmanager

from playwright.sync_api import expect


def visit(page, address):
    """Open a page, and leave a mark on it that a reload would wipe."""
    page.goto(address)
    expect(page.locator("#live")).to_have_text("Live")
    page.evaluate("window.mark = true")


def press(within, button, *, name="Rei"):
    """Sign a form, and send it."""
    within.get_by_label("Your name").fill(name)
    within.get_by_role("button", name=button).click()


@contextmanager
def held_back(page, pattern):
    """Keep a page's requests from the server until the block ends, as a slow network would."""
    routes, is_holding = [], True
    page.route(pattern, lambda route: routes.append(route) if is_holding else route.continue_())
    yield routes
    is_holding = False
    for route in routes:
        route.continue_()
