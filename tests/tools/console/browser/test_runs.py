import asyncio
import re
import signal
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from flowkit import Engine, Node, RetryPolicy, action, ask, done, each, fail, flow, sleep, step, wait_for
from journal import ManualClock
from tests.support.console_browser import press, visit
from tests.support.console_flows import approval, echo, reached
from tools.harness.processes import PATIENCE, eventually, python

WORKER = """
    import asyncio, sys
    from flowkit import Engine, Node, action, flow

    @action(name="grind")
    async def grind() -> None:
        await asyncio.Event().wait()

    @flow(name="inner")
    def inner() -> Node[None]:
        return grind()

    @flow(name="outer")
    def outer() -> Node[None]:
        return inner.child()

    Engine(sys.argv[1], lease=float(sys.argv[2])).run(outer(), id="outer")
"""


@action
async def invert(number: int) -> float:
    return 1 / number


@action
async def same(number: int) -> int:
    return number


def is_zero(number):
    return number == 0


ITEMS = {
    "fail": (lambda n: same(n).branch(is_zero, then=fail(ValueError("nought")), otherwise=same(n)), "nought"),
    "map": (lambda n: same(n).map(lambda n: 1 / n), "division by zero"),
    "no step": (lambda n: done(n).map(lambda n: 1 / n), "division by zero"),
    "earlier step": (lambda n: invert(n).then(same(n)), "division by zero"),
    "catch": (lambda n: invert(n).catch(ZeroDivisionError, done(0.0)), None),
    "done": (lambda n: done(n).branch(is_zero, then=done(0.0), otherwise=invert(n)), None),
}


@pytest.mark.parametrize("ending", ITEMS)
def test_counts_and_filters_follow_each_items_outcome(page, console, engine, ending):
    body, error = ITEMS[ending]

    @flow(version=ending)
    def batch() -> Node[None]:
        return each([1, 0, 2, 0, 4], body, errors="collect").then(done(None))

    engine.run(batch(), id="batch")
    visit(page, f"{console.root}runs")
    expect(page.locator("#list .state")).to_have_text(["completed", *["2 items failed"] * bool(error)])
    page.get_by_role("link", name="batch").click()
    counts = ["3 completed", "2 failed"] if error else ["5 completed"]
    expect(page.locator("#plan .note")).to_have_text([*counts, "of 5 items"])
    expect(page.locator("#retry")).to_have_count((ending == "earlier step" and 1) or 0)
    page.locator("#plan a").click()
    page.get_by_role("link", name="Failed 2" if error else "Completed 5").click()
    expect(page.locator(".timeline li")).to_have_count(2 if error else 5)
    if error:
        expect(page.locator(".timeline .label")).to_contain_text(["each[1]", "each[3]"])
        page.locator(".timeline a").first.click()
        expect(page.locator("#item, #step")).to_contain_text(error)


def test_items_that_have_not_started_or_were_cut_short_are_not_completed(page, console, engine):
    @flow
    def batch() -> Node[list[None]]:
        return each([0, *[3600] * 4], lambda n: same(n).then(sleep(n)), concurrency=2)

    run = engine.start(batch(), id="batch")
    visit(page, f"{console.root}run?id=batch")
    counts = page.locator("#plan .note")
    expect(counts).to_have_text(["2 not started", "1 completed", "2 waiting", "of 5 items"])
    run.cancel()
    expect(counts).to_have_text(["2 not started", "1 completed", "2 abandoned", "of 5 items"])
    page.locator("#plan a").click()
    page.get_by_role("link", name="Not started 2").click()
    expect(page.locator(".timeline .label")).to_have_text(["each[3]", "each[4]"])


@pytest.mark.parametrize(
    ("stop", "lease"), [(signal.SIGKILL, 600), (signal.SIGSTOP, 1)], ids=["dead", "stalled"]
)
def test_a_run_whose_worker_is_gone_says_so_and_what_to_do(page, console, location, stop, lease):
    with Engine(location, worker=False) as engine, python(WORKER, location, lease) as worker:
        [inner] = eventually(lambda: engine.runs(flow="inner"))
        eventually(lambda: engine.handle(inner.id).steps() and engine.handle("outer").status() == "suspended")
        assert console.page("run", id=inner.id)["status"] == "running"
        visit(page, f"{console.root}workers")
        expect(page.locator("#list")).to_contain_text(f":{worker.pid}:")
        with engine.journal.write():  # So that it is not stopped while it has the lock.
            worker.send_signal(stop)

        expect(page.locator("main")).to_contain_text("No worker is alive")
        expect(page.locator("#counts a")).to_have_text(["1 suspended", "1 whose worker is gone"])
        page.locator(".gone").get_by_role("link", name=inner.id).click()
        expect(page.locator("#status")).to_have_text("worker gone")
        expect(page.locator("#why")).to_contain_text(
            re.compile("its worker .* is gone.*flowkit worker", re.S)
        )
        expect(page.locator(".timeline")).to_contain_text("interrupted")
        page.get_by_role("link", name="outer").click()
        expect(page.locator("#why")).to_contain_text(re.compile("and its worker .* is gone"))
        expect(page.locator("#children .state")).to_have_text("worker gone")
        visit(page, f"{console.root}runs?status=running")
        expect(page.locator("#list .state")).to_have_text("worker gone")


def test_an_agent_loop_that_waits_for_a_person_is_waiting_and_then_has_one_attempt(page, console, engine):
    @action
    async def agent() -> str:
        return await echo(await ask("First?")) + await ask("Second?")

    engine.start(agent(), id="agent")
    visit(page, f"{console.root}run?id=agent")
    page.locator("#plan a").click()
    for prompt in ("First?", "Second?"):
        card = page.locator(".question", has_text=prompt)
        card.locator("textarea").fill("yes")
        expect(page.locator("#status")).to_have_text("suspended")
        expect(page.locator("#plan .note")).to_have_text("waiting")
        expect(page.locator("#step .state")).to_have_text("waiting")
        press(card, "Send answer")
    expect(page.locator("#plan .note")).to_have_text(re.compile("^done in"))
    expect(page.locator("#step .attempt")).to_have_text([re.compile("^Attempt 1 completed")])
    expect(page.locator(".timeline li").first.locator(".bar")).to_have_count(1)


def test_children_are_filtered_by_status(page, console, engine):
    @flow
    def one(number: int) -> Node[float]:
        return invert(number)

    @flow
    def family() -> Node[None]:
        return each([*range(1, 12), 0], one.child, errors="collect").then(done(None))

    engine.run(family(), id="family")
    visit(page, f"{console.root}run?id=family")
    expect(page.locator("#children .chips a")).to_have_text(["All 12", "Completed 11", "Failed 1"])
    page.get_by_role("link", name="Failed 1").click()
    expect(page.locator("#children li .state")).to_have_text(["failed"])


def test_runs_are_found_by_label_and_by_time_in_the_readers_zone(open_page, console, location):
    clock = ManualClock(round(datetime(2026, 3, 1, 14, tzinfo=UTC).timestamp() * 1000))
    with Engine(location, clock=clock) as engine:
        engine.run(echo("hi"), id="sunday", labels={"customer": "acme"})
        clock.advance(7200)
        engine.run(echo("hi"), id="monday", labels={"customer": "acme"})
        engine.run(same(1), id="other", labels={"customer": "globex"})
    page = open_page(timezone_id="Asia/Tokyo")
    visit(page, f"{console.root}runs")
    listed = page.locator("#list .id")
    page.get_by_role("link", name="customer=acme").first.click()
    expect(listed).to_have_text(["monday", "sunday"])
    page.get_by_label("Since").fill("the other day")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("is not a time")
    page.get_by_label("Since").fill("2026-03-02")
    page.keyboard.press("Enter")
    expect(listed).to_have_text(["monday"])
    expect(page.locator("#list time")).to_have_attribute("title", "2026-03-02 01:00:00 JST")

    page.get_by_role("link", name="Clear").click()
    expect(listed).to_have_count(3)
    page.get_by_label("Flow").select_option("same")
    page.get_by_role("link", name="Completed").click()
    expect(listed).to_have_text(["other"])
    expect(page.get_by_label("Flow")).to_have_value("same")


def test_times_within_sentences_are_in_the_readers_zone(open_page, console, location):
    @flow
    def nap() -> Node[None]:
        return sleep(3600)

    clock = ManualClock(round(datetime(2126, 3, 1, 14, tzinfo=UTC).timestamp() * 1000))
    with Engine(location, clock=clock) as engine:
        reached(engine.start(nap(), id="nap"))
    page = open_page(timezone_id="Asia/Tokyo")
    visit(page, f"{console.root}run?id=nap")
    expect(page.locator("#why")).to_contain_text("until 2126-03-02 00:00:00")
    page.locator("#plan a").click()
    expect(page.locator("#step")).to_contain_text(re.compile("23:00:00 JST.*until 2126-03-02 00:00", re.S))
    page.get_by_role("link", name="its events").click()
    expect(page.locator("#events")).to_contain_text("until 2126-03-02 00:00:00")


def test_a_traceback_wraps_and_shows_its_end(phone, console, engine):
    def first(depth):
        return second(depth - 1)

    def second(depth):
        return first(depth) if depth else {}["a line that is a good deal wider than the screen of any phone"]

    @action
    async def deep() -> None:
        first(20)

    reached(engine.start(deep(), id="deep"), "failed")
    visit(phone, f"{console.root}run?id=deep")
    box, text = (
        phone.locator(each).bounding_box() for each in ("#error .traceback", "#error .traceback span")
    )
    assert text["width"] <= box["width"] < 340
    assert text["y"] < box["y"] < text["y"] + text["height"] <= box["y"] + box["height"]


def test_j_and_k_keep_their_place(page, console, engine):
    @flow
    def chain() -> Node[int]:
        return same(same(same(1).output).output)

    engine.run(chain(), id="chain")
    runs = {id: reached(engine.start(approval(id), id=id)) for id in "cba"}
    focused = page.locator(":focus")
    visit(page, f"{console.root}runs?status=suspended")
    page.keyboard.type("jj")
    reached(engine.start(approval("new"), id="new"))
    runs["b"].cancel()
    expect(page.locator("#list .id")).to_have_text(["new", "a", "c"])
    page.keyboard.type("j")
    expect(focused).to_have_text("c")
    page.keyboard.press("Enter")
    page.wait_for_url("**/run?id=c")
    page.go_back()
    page.keyboard.type("k")
    expect(focused).to_have_text("a")

    visit(page, f"{console.root}run?id=chain")
    page.keyboard.type("jj\n")
    expect(page.locator("#step")).to_be_focused()
    page.keyboard.type("j")
    expect(focused).to_contain_text("same#3")


def test_rows_can_be_told_apart_on_a_phone(phone, console, engine):
    @action(name="reconcile_the_ledgers_of_every_subsidiary")
    async def reconcile(number: int) -> int:
        return number

    @flow
    def twice() -> Node[int]:
        return reconcile(reconcile(1).output)

    for number in (1, 2):
        engine.run(twice(), id=f"nightly-reconciliation@2026-03-09T02:30:00-04:00-{number}")
    is_cut = "all => all.map(each => each.scrollWidth > each.clientWidth)"
    visit(phone, f"{console.root}runs")
    expect(phone.locator("#list time:visible")).to_have_count(2)
    assert phone.locator("#list td:first-child").evaluate_all(is_cut) == [False, False]
    phone.locator("#list .id").first.click()
    expect(phone.locator(".timeline .label")).to_have_count(2)
    assert phone.locator(".timeline .label").evaluate_all(is_cut) == [False, False]


def test_a_runs_streams_are_live_and_drop_what_a_step_has_taken_back(page, console, engine):
    @action(retry=RetryPolicy(initial=0.001))
    async def write() -> None:
        if step().attempt == 1:
            step().stream("answer").write("Helo")
            await wait_for("again", None)
            raise ConnectionError
        for token in ("Hello", ", <b>you</b>"):
            step().stream("answer").write(token)
        step().stream("usage").write({"tokens": 2})
        await asyncio.sleep(3600)

    engine.start(write(), id="chat")
    visit(page, f"{console.root}run?id=chat")
    expect(page.locator("#streams pre")).to_have_text(["Helo"])
    engine.signal("chat", "again")
    expect(page.locator("#streams pre")).to_have_text(["Hello, <b>you</b>", '{"tokens": 2}'])
    assert page.evaluate("window.mark")


def test_workers_show_their_load_and_the_lines_for_a_limit(page, console, engine):
    @flow(concurrency=1)
    def sync(number: int) -> Node[None]:
        return sleep(3600)

    for number in range(3):
        reached(engine.start(sync(number)))
    visit(page, f"{console.root}workers")
    expect(page.locator("#list tbody tr")).to_have_count(1)
    expect(page.locator("#lines td")).to_have_text(["sync", "1 of 1", "2"])
    page.get_by_role("link", name="3 suspended").click()
    expect(page.locator("#list .id")).to_have_count(3)


def test_a_schedule_is_paused_triggered_and_resumed(page, console, engine):
    engine.schedule("yearly", echo("hi"), cron="0 3 29 2 *", tz="UTC", overlap="skip")
    visit(page, f"{console.root}schedules")
    card = page.locator(".schedule")
    expect(card).to_contain_text("-02-29 03:00:00")
    page.get_by_text("Pause…").click()
    press(card.locator("details[open]"), "Pause the schedule")
    expect(card).to_contain_text(re.compile("paused.*by Rei", re.S))
    page.get_by_text("Trigger…").click()
    press(card.locator("details[open]"), "Queue a run", name="Aoi")
    expect(card).to_contain_text("Triggeredby Aoi")
    [run] = eventually(engine.runs)
    assert engine.handle(run.id).result(PATIENCE) == "hi"
    page.get_by_text("Resume…").click()
    press(card.locator("details[open]"), "Resume the schedule")
    expect(card.locator(".state")).to_have_text("on")
    page.get_by_role("link", name="all of its runs").click()
    expect(page.locator("#list .id")).to_have_text([run.id])
