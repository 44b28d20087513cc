import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from flowkit import Node, confirm, flow
from journal import ManualClock
from square import Square
from square.flows import ask_in_square
from tests.support.agent_hosts import Agent
from tests.support.console_browser import held_back, visit
from tests.support.console_client import serving
from tests.support.console_flows import reached
from tools.harness.processes import PATIENCE, command, eventually


@pytest.fixture
def aoi(square):
    return square.join("aoi")


def join(page, console):
    visit(page, f"{console.root}square")
    page.get_by_label("Join to speak").fill("rei")
    page.keyboard.press("Enter")
    expect(page.get_by_label("What to say")).to_be_focused()
    return page.get_by_label("What to say")


def chatter(speaker, count):
    return [speaker.express(f"Note {number}", force=True).activity for number in range(count)]


def send(page, text):
    page.get_by_label("What to say").fill(text)
    page.keyboard.press("Control+Enter")


def unseen(square):
    return next(each.pending_mention_count for each in square.participants() if each.name == "rei")


def test_only_what_was_in_view_is_marked_as_seen_and_only_by_a_send_that_lands(page, console, square, aoi):
    chatter(aoi, 25)
    draft = join(page, console)
    viewed = aoi.express("@rei this one is in view").activity
    expect(page.locator(f"#act-{viewed.index}")).to_be_in_viewport(ratio=1)
    page.evaluate("scrollTo(0, 0)")
    hidden = aoi.express("@rei this one is not").activity
    expect(page.locator(f"#act-{hidden.index}")).to_be_attached()

    page.keyboard.type("@nobody hello")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("not in the square")
    assert unseen(square) == 2
    send(page, "@aoi hello")

    expect(draft).to_have_value("")
    assert [each.id for each in square.participant("rei").catch().activities] == [hidden.id]


def test_an_old_mention_holds_a_send_back_until_it_has_been_in_view(page, console, location, square, aoi):
    square.join("rei")
    with Square.open(location, clock=ManualClock(square.journal.clock.now() - 3_600_000)) as earlier:
        old = earlier.participant("aoi").express("@rei long ago").activity
    chatter(aoi, 60)
    draft = join(page, console)
    send(page, "@aoi hello")
    expect(page.get_by_role("alert")).to_contain_text("still unseen")

    page.get_by_role("link", name="1 unseen").click()

    expect(page.locator(f"#act-{old.index}")).to_be_in_viewport()
    page.get_by_role("button", name="Send").click()
    expect(draft).to_have_value("")
    assert unseen(square) == 0


def test_a_draft_is_kept_with_what_it_replies_to(page, console, square, aoi):
    last = chatter(aoi, 55)[-1]
    draft = join(page, console)
    page.get_by_label(f"Reply to {last.id}").click()
    expect(page.locator("#replying")).to_be_visible()
    draft.fill("Half a thought")
    for link, address in (("Older", "before="), ("aoi", "from=aoi"), ("Runs", "runs"), ("Square", "square")):
        page.get_by_role("link", name=link, exact=True).click()
        expect(page).to_have_url(re.compile(address))
        if link != "Runs":
            expect(draft).to_have_value("Half a thought")
            expect(page.locator("#replying")).to_contain_text("Note 54")

    draft.press("End")
    with held_back(page, "**/say") as requests:
        page.keyboard.press("Control+Enter")
        eventually(lambda: page.evaluate("1") and requests)
        page.keyboard.type("And the next")

    [said] = aoi.catch(idle=PATIENCE).activities
    assert (said.body, said.reply) == ("Half a thought", last.id)
    expect(page.locator("#replying")).to_have_count(0)
    expect(draft).to_have_value("And the next")
    page.reload()
    expect(draft).to_have_value("And the next")


@pytest.mark.parametrize("reading", [0, -1], ids=["scrolled back", "at the end"])
def test_a_message_stays_while_agents_speak_and_unseen_leads_to_a_mention(page, console, aoi, reading):
    notes = chatter(aoi, 48)
    join(page, console)
    message = page.locator(f"#act-{notes[reading].index}")
    message.scroll_into_view_if_needed()
    place = message.bounding_box()

    with held_back(page, "**/square"):
        mention = aoi.express("@rei have a look").activity
        last = chatter(aoi, 60)[-1]

    expect(page.locator(f"#act-{last.index}")).to_be_attached()
    assert message.bounding_box() == pytest.approx(place, abs=1)
    message.get_by_role("link", name="Reply").click()
    expect(page.locator("#replying")).to_be_visible()
    expect(message).to_be_in_viewport()
    page.get_by_role("link", name="1 unseen").click()
    expect(page.locator(f"#act-{mention.index}.chosen")).to_be_in_viewport()


def test_agents_are_shown_as_working_idle_or_away(page, console, square, location, tmp_path, monkeypatch):
    def cli(*arguments, stdin=b""):
        ran = command("square", *arguments, input=stdin.decode())
        return SimpleNamespace(code=ran.returncode, out=ran.stdout, err=ran.stderr)

    monkeypatch.chdir(tmp_path)
    for name, value in {"SQUARE_LOCATION": location, "HOME": tmp_path, "PATH": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    agent = Agent(cli, "claude", "session")
    assert agent.run("--as", "aoi", "join").code == 0
    join(page, console)
    for event, doing in (("UserPromptSubmit", "working"), ("Stop", "idle"), ("SessionEnd", "away")):
        agent.hook(event)
        expect(page.locator("#person-aoi small")).to_have_text(doing)
    expect(page.locator("#person-rei small")).to_contain_text("active")
    send(page, "@aoi when you are back")
    expect(page.locator("#notice")).to_have_text("Said to @aoi (away).")


def test_disconnected_is_in_view_on_a_phone(phone, location, aoi):
    chatter(aoi, 30)
    with serving(location) as (process, console):
        visit(phone, f"{console.root}square")
        expect(phone.locator("#top")).not_to_be_in_viewport()
        process.terminate()
        expect(phone.get_by_text("Disconnected")).to_be_in_viewport(ratio=1)


def test_markdown_is_rendered_without_raw_html_or_remote_images(page, console, aoi):
    aoi.express(
        "**Done**, see [the log](https://example.test/log) and [this](javascript:alert(1)) or [it](leave).\n"
        "![chart](https://example.test/chart.png) <img src=x>\n\n"
        "```python\nif a < b:\n    print('<b>')\n```\n\n"
        "| Step | Took |\n|---|--:|\n| build | 3 s |\n\n"
        "2. second\n7. seventh\n\n[hidden]: https://example.test/definition"
    )
    visit(page, f"{console.root}square")
    text = page.locator(".say .text")
    expect(text.locator("strong")).to_have_text("Done")
    assert text.locator("pre code").inner_text() == "if a < b:\n    print('<b>')\n"
    expect(text.locator("td")).to_have_text(["build", "3 s"])
    expect(text.locator("a")).to_have_text(["the log", "Image: chart"])
    expect(text.locator("li").last).to_have_attribute("value", "7")
    expect(text).to_contain_text(re.compile(r"<img src=x>.*\[hidden\]", re.S))
    expect(page.locator("main img")).to_have_count(0)
    aoi.express("| <b>Step</b> |\n|---|\n| build | failed |")
    expect(text.last).to_contain_text("| <b>Step</b> | |---| | build | failed |")


def test_an_accepted_answer_says_so_and_a_closed_question_looks_closed(page, console, engine, square):
    @flow
    def merge(prompt: str) -> Node[bool]:
        return ask_in_square("ci", confirm(prompt), to=["rei"])

    join(page, console)
    run, dropped = (reached(engine.start(merge(prompt))) for prompt in ("Merge?", "Revert?"))
    question = page.locator(".say", has_text="Merge?").first
    expect(question.locator(".state")).to_have_text("Waits for an answer")
    question.get_by_role("link", name="Reply").click()
    expect(page.locator("#replying")).to_be_visible()
    send(page, "yes")

    expect(page.locator("#notice")).to_have_text("Accepted as the answer.")
    assert run.result(PATIENCE) is True
    dropped.cancel()
    states = ["Answered by rei", "Closed: its run was cancelled", "Accepted as the answer"]
    expect(page.locator(".say .state")).to_have_text(states)
    expect(page.locator(".say.closed")).to_have_count(2)
