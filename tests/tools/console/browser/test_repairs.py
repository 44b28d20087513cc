import re
from dataclasses import dataclass
from datetime import date

import pytest
from playwright.sync_api import expect

from flowkit import Engine, Node, action, each, flow, gather, park
from flowkit.errors import InDoubt
from projections.flows.events import StepStarted
from tests.support.console_browser import held_back, press, visit
from tests.support.console_flows import approval, echo, reached
from tools.harness.processes import PATIENCE, eventually

paid, broken = [], set()


@pytest.fixture(autouse=True)
def afresh():
    paid.clear()
    broken.clear()


@action(tier="irreversible")
async def pay(what: str) -> str:
    paid.append(what)
    return what


@action
async def ship(what: str) -> str:
    if what in broken:
        raise LookupError(f"no {what}")
    return what


@flow
def order(what: str) -> Node[str]:
    return pay(what).undo(echo).then(ship(what))


@flow
def instalments(left: int) -> Node[str]:
    return pay(f"{left} left").then(instalments.to(left - 1)) if left else echo("paid up")


@dataclass
class Receipt:
    number: int
    day: date


@action(tier="irreversible")
async def wire(cents: int) -> Receipt:
    raise InDoubt("the bank did not answer")


def open_step(page, label):
    page.locator("#steps").get_by_role("link").filter(has=page.get_by_text(label, exact=True)).click()
    expect(page.locator("#step h2")).to_have_text(label)


def is_refused_until_ticked(form, boxes, button="Run again"):
    before = list(paid)
    expect(form.locator(".check")).to_have_text([f"Allow the irreversible {box}" for box in boxes])
    for box in form.get_by_role("checkbox").all():
        press(form, button)
        label = re.escape(box.get_attribute("value")).replace(r"\*", r"\d+")
        expect(form.get_by_role("alert")).to_contain_text(re.compile(f"irreversible {label}.*tick each one"))
        box.check()
    assert paid == before
    press(form, button)


def test_running_again_from_an_irreversible_step_needs_its_box_and_no_other(page, console, engine):
    @flow
    def thrice() -> Node[str]:
        return pay("before").then(pay("this")).then(pay("after"))

    engine.run(thrice(), id="thrice")
    visit(page, f"{console.root}run?id=thrice")
    open_step(page, "pay#2")
    page.get_by_text("Run again from this step").click()

    is_refused_until_ticked(page.locator("#step"), ["pay#2 to repeat", "pay#3 to repeat"])

    eventually(lambda: paid == ["before", "this", "after", "this", "after"])
    expect(page.locator("#interventions")).to_contain_text(
        "Rei ran it again from pay#2, repeating the irreversible pay#2, pay#3"
    )
    expect(page.locator("#step .attempt")).to_contain_text(
        ["Attempt 1 completed", "Attempt 1 before a retry"]
    )


@pytest.mark.parametrize(("job", "box"), [("own", "pay"), ("child", "order/pay"), ("parked", "order/pay")])
def test_a_retry_after_an_undo_needs_the_box_and_consent_reaches_a_child(page, console, engine, job, box):
    @flow(suspend_on_failure=job == "parked", version=job)
    def shop() -> Node[str]:
        return order("mug") if job == "own" else order.child("mug")

    broken.add("mug")
    run = engine.start(shop(), id="shop")
    eventually(lambda: run.status() == "failed" or run.info().reason == "failure")
    broken.clear()
    visit(page, f"{console.root}run?id=shop")
    menu, button = ("#resume", "Resume the run") if job == "parked" else ("#retry", "Run again")
    page.locator(f"{menu} summary").click()

    is_refused_until_ticked(page.locator(menu), [f"{box} to repeat"], button)

    expect(page.locator("#status")).to_have_text("completed")
    assert paid == ["mug", "mug"]


def test_boxes_list_a_childs_earlier_rounds_and_no_child_that_repeats_nothing(page, console, engine):
    @flow
    def harmless(text: str) -> Node[str]:
        return echo(text)

    @flow
    def plan() -> Node[list[str]]:
        return echo("go").then(harmless.child("x")).then(instalments.child(2)).then(each(["a", "b"], pay))

    engine.run(plan(), id="plan")
    visit(page, f"{console.root}run?id=plan")
    open_step(page, "echo")
    page.get_by_text("Run again from this step").click()

    boxes = ["instalments/round[*]/pay to repeat, 2 times", "each[*]/pay to repeat, 2 times"]
    is_refused_until_ticked(page.locator("#step"), boxes)

    eventually(lambda: sorted(paid) == sorted(["2 left", "1 left", "a", "b"] * 2))


def test_the_page_says_who_did_what_and_shows_the_attempts_before_a_retry(page, console, engine):
    @flow
    def delivery() -> Node[str]:
        return ship("mug").then(park("audit")).then(approval("draft"))

    broken.add("mug")
    reached(engine.start(delivery(), id="delivery"), "failed")
    broken.clear()
    visit(page, f"{console.root}run?id=delivery")
    page.locator("#error").get_by_role("link", name="In ship").click()
    expect(page.locator("#step")).to_contain_text("no mug")
    page.get_by_text("Retry…").click()
    expect(page.locator("#retry").get_by_role("checkbox")).to_have_count(0)
    press(page.locator("#retry"), "Run again", name="Aoi")
    page.get_by_text("Resume…").click()
    press(page.locator("#resume"), "Resume the run", name="Ken")
    expect(page.locator(".question")).to_be_visible()
    page.get_by_text("Cancel…").click()
    press(page.locator("#cancel"), "Cancel the run")

    deeds = ["Aoi retried the run", "Ken resumed the run", "Rei cancelled the run"]
    expect(page.locator("#interventions li")).to_have_text([re.compile(rf"{deed}\d{{4}}-") for deed in deeds])
    expect(page.locator("#step")).to_contain_text(re.compile("Attempt 1 before a retry failed.*no mug", re.S))
    expect(page.locator("#plan")).to_contain_text("done on a retry")


def test_a_refusal_outlasts_its_form(page, console, engine):
    broken.add("mug")
    run = reached(engine.start(ship("mug"), id="mug"), "failed")
    broken.clear()
    visit(page, f"{console.root}run?id=mug")
    page.get_by_text("Retry…").click()
    with held_back(page, "**/run?*"):
        run.retry()
        run.result(PATIENCE)
        press(page.locator("#retry"), "Run again")
        expect(page.get_by_role("alert")).to_contain_text("no failed step")
    expect(page.locator("#retry")).to_have_count(0)
    expect(page.locator("#notice")).to_contain_text("no failed step")


def test_a_settle_form_shows_the_type_keeps_a_refused_value_and_stays_in_its_place(page, console, engine):
    @flow
    def payroll() -> Node[tuple[Receipt, Receipt]]:
        return gather(wire(100), wire(200))

    run = reached(engine.start(payroll(), id="payroll"), "in_doubt")
    visit(page, f"{console.root}run?id=payroll")
    first, second = (page.locator("#doubts form", has_text=f'"cents":{cents}') for cents in (100, 200))
    expect(first.locator(".returns")).to_have_text("It returns Receipt")
    first.get_by_label("It succeeded").check()
    result = first.get_by_label("Its result as JSON")
    for typed, reason in (
        ('{"number": "7"}', "this step returns Receipt, and its result.day is missing"),
        ('{"number": 7, "day": "soon"}', "That result was refused"),
    ):
        result.fill(typed)
        press(first, "Settle")
        expect(first).to_contain_text(reason, ignore_case=True)
        expect(result).to_have_value(typed)
    page.reload()
    expect(result).to_have_value(typed)
    button = first.get_by_role("button", name="Settle")
    button.hover()
    place = button.bounding_box()

    run.settle("wire", Receipt(7, date(2027, 1, 15)), by="Aoi")

    expect(first.get_by_role("status")).to_contain_text("Aoi settled wire: it succeeded")
    expect(button).to_be_disabled()
    assert button.bounding_box() == pytest.approx(place, abs=1)
    second.get_by_label("It failed").check()
    second.get_by_label("What went wrong").fill("bounced")
    press(second, "Settle")
    expect(page.locator("#interventions")).to_contain_text("Rei settled wire#2: it failed with bounced")


def test_a_verdict_is_not_carried_over_to_a_later_attempt(page, console, engine):
    run = reached(engine.start(wire(100), id="wire"), "in_doubt")
    visit(page, f"{console.root}run?id=wire")
    cards = page.locator("#doubts form")
    cards.get_by_label("It had no effect").check()
    with held_back(page, "**/run?*"):
        run.settle("wire", rerun=True, by="Aoi")
        eventually(lambda: len(list(engine.journal.events(types=[StepStarted]))) == 2)
        reached(run, "in_doubt")
        press(cards, "Settle")
        expect(cards.get_by_role("alert")).to_contain_text("has changed since it was shown")

    expect(cards.get_by_role("status")).to_contain_text(["Aoi settled wire", "Not settled"])
    expect(cards.first.get_by_role("button", name="Settle")).to_be_disabled()
    expect(cards.last).to_contain_text("It is not the first")
    expect(cards.last.locator(":checked")).to_have_count(0)


def test_a_retry_in_bulk_is_counted_first_and_takes_only_what_was_counted(page, console, engine):
    def failed(node, id, customer="acme"):
        return reached(engine.start(node, id=id, labels={"customer": customer}), "failed")

    broken.add("mug")
    plain, risky, other = failed(ship("mug"), "a"), failed(order("mug"), "b"), failed(ship("mug"), "c", "x")
    visit(page, f"{console.root}runs?status=failed&label=customer=acme")
    page.get_by_role("link", name="Retry all…").click()
    expect(page.locator("#confirm h2")).to_have_text(
        "2 of 2 matching runs would be retried, with every box ticked"
    )
    late = failed(ship("mug"), "d")
    broken.clear()

    press(page, "Retry up to 2 runs")

    expect(page.locator(".standing")).to_contain_text("1 of 2 runs retried. 1 refused, for an irreversible")
    assert plain.result(PATIENCE) == "mug"
    assert [run.status() for run in (risky, other, late)] == ["failed"] * 3
    page.reload()
    page.get_by_label("Allow the irreversible pay to repeat in 1 run").check()
    press(page, "Retry up to 2 runs")
    expect(page.locator(".standing")).to_have_text("2 of 2 runs retried.")
    assert (risky.result(PATIENCE), late.result(PATIENCE), paid) == ("mug", "mug", ["mug", "mug"])
    visit(page, f"{console.root}run?id=b")
    expect(page.locator("#interventions")).to_contain_text("Rei retried the run")


def test_a_cancel_in_bulk_needs_a_filter_and_says_what_it_leaves(page, console, location):
    with Engine(location) as engine:
        engine.run(echo("hi"), id="post-0")
        runs = [reached(engine.start(approval("draft"), id=id)) for id in ("post-1", "post-2", "other")]
        visit(page, f"{console.root}runs")
        expect(page.locator("#bulk")).to_have_count(0)
        page.get_by_label("Id starts with").fill("post-")
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Cancel all…").click()
        expect(page.locator("#confirm")).to_contain_text("1 left alone, such as this: run 'post-0' had ended")

        press(page, "Cancel 2 runs")

        expect(page.locator("#confirm")).to_have_text("2 of 2 runs cancelled.", use_inner_text=True)
        assert [run.status() for run in runs] == ["cancelled", "cancelled", "suspended"]
        assert "no filter" in console.refusal("change-all", change="cancel", by="rei")
        stale = {"change": "cancel", "prefix": "o", "counted": "another", "by": "rei"}
        assert "out of date" in console.refusal("change-all", **stale)
