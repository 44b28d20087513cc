from decimal import Decimal

import pytest
from playwright.sync_api import expect

from flowkit import Node, ask_json, confirm, flow
from square.flows import ask_in_square
from tests.support.console_browser import visit
from tests.support.console_flows import approval, reached

either_screen = pytest.mark.parametrize("screen", ["page", "touchscreen"])


def aim_at(target, screen):
    """Return where something is that the reader is about to press."""
    if screen == "page":
        target.hover()
    return pytest.approx(target.bounding_box(), abs=1)


@either_screen
def test_rows_keep_their_places_and_stay_current(request, screen, console, engine):
    page = request.getfixturevalue(screen)
    older, newer = (reached(engine.start(approval(id), id=id)) for id in ("older", "newer"))
    visit(page, f"{console.root}runs?status=suspended")
    row = page.get_by_role("link", name="older")
    place = aim_at(row, screen)

    for id in ("third", "fourth"):
        reached(engine.start(approval(id), id=id))
    newer.cancel()

    expect(page.locator("#list .state")).to_have_text(["cancelled", "suspended"])
    assert row.bounding_box() == place
    page.locator("#behind").click()
    expect(page.locator("#list .id")).to_have_text(["fourth", "third", older.id])


@either_screen
def test_the_square_does_not_carry_off_a_reply_link(request, screen, console, engine, square):
    @flow
    def deletion() -> Node[bool]:
        return ask_in_square("ci", confirm("Delete staging?"), to=["aoi"])

    page, aoi = request.getfixturevalue(screen), square.join("aoi")
    for number in range(15):
        aoi.express(f"Note {number}", force=True)
    reached(engine.start(deletion()))
    visit(page, f"{console.root}square")
    reply = page.locator(".say").filter(has_text="Delete staging?").get_by_role("link", name="Reply")
    place = aim_at(reply, screen)

    said = aoi.express("One more", force=True).activity

    expect(page.locator(f"#act-{said.index}")).to_be_attached()
    assert reply.bounding_box() == place


def test_a_card_that_is_sent_back_moves_no_other_and_keeps_its_turn(touchscreen, console, engine):
    @flow
    def pricing() -> Node[Decimal]:
        return ask_json("Price?", Decimal)

    for node in (pricing(), approval("draft")):
        reached(engine.start(node))
    visit(touchscreen, f"{console.root}questions")
    yes = touchscreen.get_by_role("button", name="Yes")
    place = aim_at(yes, "touchscreen")

    engine.answer(engine.questions()[0].token, "dear", by="Aoi")

    expect(touchscreen.locator(".standing").first).to_contain_text("Sent back: ")
    assert yes.bounding_box() == place
    touchscreen.get_by_text("Details").tap()
    expect(touchscreen.get_by_text("by Aoi, was sent back")).to_be_visible()
    touchscreen.reload()
    expect(touchscreen.locator(".prompt")).to_have_text(["Price?", "Publish it?"])
