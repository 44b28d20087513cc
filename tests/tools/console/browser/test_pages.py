import re

from playwright.sync_api import expect

from tests.support.console_browser import visit
from tests.support.console_client import MARKUP, serving
from tests.support.console_flows import approval, echo, naming, reached
from tools.harness.processes import PATIENCE, eventually


def test_a_question_is_answered_and_its_run_finishes_without_a_reload(page, engine, location):
    run = reached(engine.start(approval("The draft."), id="post"))
    with serving(location) as (process, console):
        visit(page, f"{console.root}run?id=post")
        expect(page.locator("#status")).to_have_text("suspended")
        page.get_by_role("button", name="Yes").click()
        expect(page.locator(".question input:invalid")).to_be_focused()
        page.keyboard.type("Rei\n")
        assert len(engine.questions()) == 1

        page.get_by_role("button", name="Yes").click()

        expect(page.locator("#status")).to_have_text("completed")
        expect(page.locator("#result")).to_contain_text("published")
        expect(page.locator("#answered")).to_contain_text("by Rei")
        expect(page.locator(".node.is-completed")).to_have_count(4)
        assert (page.evaluate("window.mark"), run.result()) == (True, "published")
        process.terminate()
        expect(page.locator("#live")).to_have_text("Disconnected")


def test_what_is_being_typed_survives_updates_and_refusals(page, console, engine):
    first, second = (reached(engine.start(naming(prompt))) for prompt in ("First?", "Second?"))
    visit(page, f"{console.root}questions")
    card = page.locator(".question", has_text="Second?")
    card.get_by_label("Your name").fill(" ")
    card.locator("textarea").press_sequentially("Half")

    first.cancel()
    engine.start(naming("Third?"))

    expect(page.locator(".prompt")).to_have_text(["First?", "Second?", "Third?"])
    page.keyboard.type(" and half")
    page.keyboard.press("Control+Enter")
    expect(card.get_by_role("alert")).to_contain_text("Give your name")
    card.get_by_label("Your name").fill("Rei")
    page.keyboard.press("Enter")
    assert second.result(PATIENCE) == "Half and half"
    expect(page.locator(".standing")).to_have_text(
        ["Closed: its run was cancelled", "Answered by Rei: Half and half", "Waits for an answer"]
    )
    expect(page.get_by_label("Your name").last).to_have_value("Rei")


def test_a_double_click_answers_only_one_question(page, console, engine):
    first, second = (reached(engine.start(approval(text))) for text in ("one", "two"))
    visit(page, f"{console.root}questions")
    expect(page.locator(".question")).to_have_count(2)
    page.get_by_label("Your name").first.fill("Rei")
    page.get_by_role("button", name="Yes").first.click()
    expect(page.locator(".standing").first).to_have_text("Answered by Rei: Yes")
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.get_by_role("button", name="No").last.click()
    assert (first.result(PATIENCE), second.result(PATIENCE)) == ("published", "declined")


def test_a_run_that_is_slow_to_read_fills_in_by_itself(page, console, engine, may_read):
    engine.run(echo("hi"), id="slow")
    visit(page, f"{console.root}run?id=slow")
    expect(page.locator("main")).to_contain_text("Reading a large run")
    may_read.set()
    expect(page.locator("#result")).to_contain_text("hi")
    assert page.evaluate("window.mark")


def test_someone_replies_in_the_square_and_sees_it_read(page, console, square):
    aoi = square.join("aoi")
    visit(page, f"{console.root}square")
    page.get_by_label("Join to speak").fill("rei")
    page.keyboard.press("Enter")
    expect(page.get_by_label("What to say")).to_be_focused()
    page.keyboard.type("Looks ")
    asked = aoi.express("@rei can you review it?").activity

    page.get_by_label(f"Reply to {asked.id}").click()
    expect(page.get_by_label("What to say")).to_be_focused()
    page.keyboard.type("right.")
    page.keyboard.press("Control+Enter")

    [reply] = aoi.catch(idle=PATIENCE).activities
    assert (reply.actor, reply.body, reply.reply) == ("rei", "Looks right.", asked.id)
    expect(page.locator(f"#act-{reply.index}")).to_contain_text("Seen by aoi")
    expect(page.locator("#replying")).to_have_count(0)
    expect(page.get_by_label("What to say")).to_have_value("")
    assert page.evaluate("window.mark")


def test_a_body_full_of_markup_is_text_when_loaded_and_when_it_arrives(page, console, square):
    aoi = square.join("aoi")
    aoi.express(MARKUP)
    visit(page, f"{console.root}square")
    aoi.express(MARKUP)
    expect(page.locator(".say .text")).to_have_text([MARKUP, MARKUP])
    expect(page.locator("main img, main script")).to_have_count(0)
    assert page.evaluate("window.ran") is None


def test_a_browser_without_the_token_is_refused_even_after_a_visit_with_it(page, console, engine):
    engine.run(echo("private"), id="private")
    visit(page, f"{console.root}runs")
    for path in ("", "runs", "wrong/runs"):
        assert page.goto(f"http://{console.host}/{path}").status == 403
        assert "lacks the console's token" in page.inner_text("body")


def test_the_keyboard_reaches_sections_runs_steps_and_actions(page, console, engine):
    run = reached(engine.start(approval("draft"), id="older"))
    engine.run(echo("hi"), id="newer")
    visit(page, f"{console.root}journal")
    page.keyboard.type("gr")
    page.wait_for_url("**/runs")
    page.keyboard.type("/gq")
    expect(page.get_by_label("Run id")).to_have_value("gq")
    page.keyboard.press("Escape")
    page.keyboard.type("jjkj\n")
    page.wait_for_url("**/run?id=older")
    expect(page.locator("#steps")).to_be_visible()
    page.keyboard.type("j\n")
    expect(page.locator("#step")).to_be_focused()
    expect(page).to_have_url(re.compile("step="))
    page.go_back()
    expect(page.locator("#step")).to_have_count(0)

    page.get_by_text("Cancel…").focus()
    for key in ("Enter", "Tab", "R", "Enter"):
        page.keyboard.press(key)
    eventually(lambda: run.status() == "cancelled")


def test_no_page_is_wider_than_a_phone(phone, console, engine, square):
    page, long = phone, "w" * 200
    reached(engine.start(approval(long), id=long, labels={"customer": long}))
    engine.schedule(long, echo("hi"), cron="0 3 * * *")
    square.join(long).express(f"{long}\n\n```\n{long}\n```\n\n|{long}|b|\n|-|-|\n|1|2|")
    bulk = f"bulk?change=cancel&prefix={long}"
    for address in ("runs", f"run?id={long}", bulk, "questions", "workers", "schedules", "square", "journal"):
        visit(page, console.root + address)
        expect(page.locator("[data-busy]")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 340, address
