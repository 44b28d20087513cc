import re
import time
from datetime import timedelta

import pytest

from flowkit import (
    Engine,
    Node,
    RetryPolicy,
    Secret,
    action,
    ask,
    done,
    each,
    fail,
    flow,
    gather,
    park,
    race,
    sleep,
    step,
    wait_for,
)  # fmt: skip
from journal import ManualClock
from journal_tools.ui import listing, picture
from projections.flows import events
from tests.support.console_client import MARKUP, Html
from tests.support.console_flows import approval, echo, reached
from tools.harness.processes import PATIENCE, eventually, python

IN_DOUBT = """
    import os, sys
    from flowkit import Engine, action

    @action(name="wire", tier="irreversible")
    def wire(cents: int) -> str:
        os._exit(9)

    Engine(sys.argv[1]).run(wire(1200), id="payout")
"""


@action
async def count_up(size: int) -> list[int]:
    return list(range(size))


@action
async def invert(number: int) -> float:
    return 1 / number


def boxes(page):
    """Return the label and state of each box of the plan."""
    return re.findall(r"<title>(.*?)</title>", page.source.partition('class="plan')[2].partition("</svg>")[0])


def test_runs_are_filtered_and_paged_newest_first(console, engine, monkeypatch):
    monkeypatch.setattr(listing, "PAGE_SIZE", 2)
    for id in "abc":
        engine.run(echo(id), id=id)
        reached(engine.start(approval(id), id=f"{id} & ?#/"))

    def listed(address):
        page = console.page(address)
        ids = [console.page(link)["title"] for link in page.links("list")]
        older = [link for link in page.links() if "before=" in link]
        return ids + (listed(older[0]) if older else [])

    assert listed("runs?flow=echo") == [f"echo / {id} completed" for id in "cba"]
    assert [title.split(" suspended")[0] for title in listed("runs?status=suspended")] == [
        f"approval / {id} & ?#/" for id in "cba"
    ]
    assert len(listed("runs")) == 6
    assert "No run matches" in console.page("runs", flow="echo", status="failed")["main"]
    assert "nobody" in console.page("run", 404, id="nobody")["main"]
    assert console.page("run", id=" a ")["status"] == "completed"


def test_a_run_shows_its_plan_by_state_and_why_it_waits(console, engine):
    run = reached(engine.start(approval("draft"), id="post"))
    page = console.page("run", id="post")
    assert boxes(page) == [
        "echo: completed", "confirm: waiting", "echo#2: not started", "done", "branch", "result: not started",
    ]  # fmt: skip
    assert "waits for an answer to: Publish it?" in page["why"]
    assert page["input"] == 'Input { "text": "draft" }'
    assert 'Result "draft"' in console.page(page.links("plan")[0])["step"]

    engine.answer(engine.questions()[0].token, True, by="rei")
    run.result()

    page = console.page("run", id="post")
    assert (page["result"], "why" in page) == ('Result "published"', False)
    assert "Publish it? true by rei" in page["answered"]
    arrows = [each["class"] for each in page.all("path", "plan") if "class" in each]
    assert (arrows.count("arrow"), arrows.count("arrow untaken")) == (4, 2)


def test_each_attempt_has_a_bar_and_a_traceback(console, engine):
    failures = [KeyError("second"), OSError("first")]

    @action(retry=RetryPolicy(max_attempts=3, initial=0.001))
    async def flaky() -> None:
        if failures:
            raise failures.pop() from LookupError("beneath")

    engine.run(flaky(), id="flaky")
    page = console.page(console.page("run", id="flaky").links("steps")[0])
    bars = [each["class"] for each in page.all("rect", "steps")]
    assert bars == ["wait", "bar is-failed", "bar is-failed", "bar"]
    assert re.search(r"Attempt 2 .*KeyError.* in flaky .*beneath.*Attempt 1 .*OSError first", page["step"])


def test_a_long_wait_does_not_squeeze_the_other_steps_out_of_sight(console, location):
    clock = ManualClock(time.time_ns() // 1_000_000 - 86_500_000)

    @action
    async def work(seconds: int) -> None:
        clock.advance(timedelta(seconds=seconds))

    @flow
    def patient() -> Node[str]:
        return work(1).then(work(2)).then(ask("Anyone?"))

    with Engine(location, clock=clock) as engine:
        reached(engine.start(patient(), id="patient"))
    page = console.page("run", id="patient")
    assert "1 d, long lulls shortened" in page["steps"]
    widths = [each["width"] for each in page.all("rect", "steps") if each["class"] == "wait"]
    assert widths == ["25.0%", "50.0%", "25.0%"]


def test_a_fan_out_is_one_node_with_counts_that_opens_into_its_items(console, engine):
    @flow
    def wide() -> Node[None]:
        return each(count_up(1200).output, invert, concurrency=200, errors="collect").then(done(None))

    engine.run(wide(), id="wide")
    page = console.page("run", id="wide")
    assert boxes(page) == ["count_up: completed", "each invert: failed", "result: completed"]
    assert "1,199 completed 1 failed" in page["plan"]
    assert len(page.all("li", "steps")) == 2

    items = console.page(page.links("plan")[1])
    assert "1\N{EN DASH}50 of 1,200" in items["steps"]
    assert "each[50]/invert" in console.page(items.links("steps")[-1])["steps"]
    failed = console.page(next(link for link in items.links("steps") if "state=failed" in link))
    assert len(failed.all("li", "steps")) == 1
    assert "ZeroDivisionError" in console.page(failed.links("steps")[-1])["step"]


def test_a_fan_out_within_a_fan_out_opens_level_by_level(console, engine):
    @flow
    def nested() -> Node[list[list[list[int]]]]:
        return each(count_up(4).output, lambda size: each(count_up(size).output, count_up))

    engine.run(nested(), id="nested")
    page = console.page("run", id="nested")
    assert "4 completed" in page["plan"]
    outer = console.page(page.links("plan")[1])
    item = console.page(outer.links("steps")[-1])
    assert "each[3]/each \N{MULTIPLICATION SIGN} 3" in item["steps"]
    inner = console.page(item.links("steps")[-1])
    assert len(inner.all("li", "steps")) == 3


def test_large_plans_and_every_kind_of_node_are_drawn(console, engine):
    @flow
    def side_by_side() -> Node[list[str]]:
        return gather(echo(str(number)) for number in range(30))

    @flow
    def long_chain() -> Node[str]:
        node = echo("x")
        for _ in range(picture.MAX_BOXES + 5):
            node = echo(node.output)
        return node

    @flow
    def mixed() -> Node[str]:
        rescued = invert(0).catch(ZeroDivisionError, lambda error: done(0.0))
        return rescued.then(each([], echo)).then(race(echo("fast"), sleep(3600))).then(echo("x").undo(echo))

    @flow
    def nothing() -> Node[None]:
        return done(None)

    for each_flow in (side_by_side, long_chain, mixed, nothing):
        engine.run(each_flow(), id=each_flow.name)
    page = console.page("run", id="side_by_side")
    assert (boxes(page), "30 completed" in page["plan"]) == (["echo: completed", "result: completed"], True)
    assert len(console.page(page.links("plan")[0]).all("li", "steps")) == 30
    assert f"the first {picture.MAX_BOXES} nodes" in console.page("run", id="long_chain")["plan"]
    assert {"invert: failed", "sleep: abandoned", "race: completed"} < {
        *boxes(console.page("run", id="mixed"))
    }
    assert boxes(console.page("run", id="nothing")) == ["result: completed"]


def test_a_slow_read_does_not_hold_its_page_up(console, engine, may_read):
    run = reached(engine.start(approval("draft"), id="post"))

    early = console.request("GET", "run?id=post").text
    assert ("data-busy" in early, "Reading a large run" in early) == (True, True)
    may_read.set()
    assert "plan" in console.page("run", id="post")

    may_read.clear()
    run.cancel()
    reached(run, "cancelled")
    stale = console.request("GET", "run?id=post").text
    assert ("data-busy" in stale, Html(stale)["status"]) == (True, "suspended")
    may_read.set()
    assert console.page("run", id="post")["status"] == "cancelled"


def test_children_and_rounds_can_be_walked(console, engine):
    @flow
    def greet(left: int) -> Node[str]:
        return echo(f"hello {left}")

    @flow
    def countdown(left: int) -> Node[str]:
        return greet.child(left).then(countdown.to(left - 1) if left else wait_for("go", str))

    engine.start(countdown(2), id="loop")
    eventually(lambda: engine.handle("loop").info().reason == "signal")
    page = console.page("run", id="loop")
    assert [console.page(link)["input"] for link in page.links("rounds")] == [
        f'Input {{ "left": {left} }}' for left in (2, 1, 0)
    ]
    assert "flowkit signal loop go JSON" in page["why"]
    children = [console.page(link) for link in page.links("children") if "#" not in link]
    assert sorted(child["result"] for child in children) == [f'Result "hello {n}"' for n in range(3)]
    assert "run?id=loop" in children[0].links("facts")
    assert "its last is 2" in console.page("run", 404, id="loop", round=3)["main"]


def test_a_run_that_no_worker_has_taken_says_so(console, location):
    with Engine(location, worker=False) as engine:
        engine.start(approval("draft"), id="post")
    assert "waits for a worker that knows approval" in console.page("run", id="post")["why"]


def test_cancelling_records_who_did_it(console, engine):
    run = reached(engine.start(approval("draft"), id="post"))
    form = console.page("run", id="post").hidden("cancel")
    for name in ("", "  ", "x" * 201, "a\0b"):
        assert "give your name" in console.refusal("cancel", form, by=name)

    console.post("cancel", form, by=" Rei  Ito ")

    reached(run, "cancelled")
    assert [each.event.by for each in engine.journal.events(types=[events.CancelRequested])] == ["Rei Ito"]
    assert "cancel" not in console.page("run", id="post")
    assert "ended already" in console.refusal("cancel", form, by="rei")
    assert "ended already" in console.refusal("resume", form)


def test_a_parked_run_is_resumed(console, engine):
    @flow
    def paused() -> Node[str]:
        return park("until the audit is over").then(echo("went on"))

    run = reached(engine.start(paused(), id="paused"))
    page = console.page("run", id="paused")
    assert "until the audit is over" in page["why"]
    console.post("resume", page.hidden("resume"))
    assert run.result() == "went on"


def test_a_run_whose_code_has_changed_names_the_command_that_adopts_it(console, location):
    @flow(name="approval")
    def changed(text: str) -> Node[str]:
        return echo("something else")

    with Engine(location) as engine:
        reached(engine.start(approval("draft"), id="post"))
    with Engine(location, flows=[changed]) as engine:
        engine.answer(engine.questions()[0].token, True)
        reached(engine.handle("post"), "plan_changed")
    page = console.page("run", id="post")
    assert ("flowkit adopt" in page["why"], "resume" in page) == (True, False)


def test_a_retry_repeats_what_is_irreversible_only_when_allowed(console, engine):
    sent, broken = [], [ConnectionError("no route")]

    @action(tier="irreversible")
    async def send(text: str) -> str:
        sent.append(text)
        return text

    @action
    async def confirm_receipt(text: str) -> str:
        if broken:
            raise broken.pop()
        return text

    @flow
    def mail() -> Node[str]:
        return confirm_receipt(send(echo("hi").output).output)

    run = reached(engine.start(mail(), id="mail"), "failed")
    page = console.page("run", id="mail")
    assert "ConnectionError no route" in page["error"]
    console.post("retry", page.hidden("retry"))
    assert (run.result(), sent) == ("hi", ["hi"])

    page = console.page(page.links("plan")[0])
    assert "retry" not in page
    assert "irreversible send: tick each one" in console.refusal("retry", page.hidden("step"))
    [box] = [each["value"] for each in page.all("input", "step") if each["name"] == "repeat"]
    console.post("retry", page.hidden("step"), repeat=box)
    assert (run.result(), sent) == ("hi", ["hi", "hi"])


@pytest.mark.parametrize(
    ("fields", "card", "shown"),
    [
        ({"verdict": "rerun"}, "result", '"wired again"'),
        ({"verdict": "completed", "value": ' "by hand"\r\n'}, "result", '"by hand"'),
        ({"verdict": "failed", "error": "bounced"}, "error", "bounced"),
    ],
)
def test_a_step_in_doubt_is_settled(console, location, fields, card, shown):
    @action(name="wire", tier="irreversible")
    def wire(cents: int) -> str:
        return "wired again"

    with python(IN_DOUBT, location) as process:
        assert process.wait(PATIENCE) == 9
    with Engine(location, flows=[wire]) as engine:
        run = reached(engine.handle("payout"), "in_doubt")
        page = console.page("run", id="payout")
        assert ("in doubt" in page["why"], boxes(page)[0]) == (True, "wire: in doubt")
        form = [*page.hidden(settling(page)), ("by", "rei")]
        assert "choose how" in console.refusal("settle", form)
        assert "not JSON" in console.refusal("settle", form, verdict="completed", value="“by hand”")
        assert "what went wrong" in console.refusal("settle", form, verdict="failed", error=" ")
        assert "clear the result" in console.refusal("settle", form, verdict="rerun", value='"found"')
        assert "clear that field" in console.refusal("settle", form, verdict="completed", error="bounced")

        console.post("settle", form, **fields)

        eventually(lambda: run.status().ended)
        assert shown in console.page("run", id="payout")[card]
        assert [each.event.by for each in engine.journal.events(types=[events.StepResolved])] == ["rei"]
        assert "not in doubt" in console.refusal("settle", form, **fields)


def settling(page):
    [id] = [form["id"] for form in page.all("form") if form["action"] == "settle"]
    return id


def test_a_failed_undo_is_settled_by_hand_and_found_from_the_parent(console, engine):
    @action
    async def unbook(what: str) -> None:
        raise OSError("the hotel is closed")

    @flow
    def stay() -> Node[None]:
        return echo("hotel").undo(unbook).then(fail(LookupError("no flight")))

    @flow
    def trip() -> Node[None]:
        return stay.child()

    run = reached(engine.start(trip(), id="trip"))
    eventually(lambda: engine.runs(flow="stay")[0].reason == "undo_failed")
    page = console.page(console.page("run", id="trip").links("why")[0])
    assert "the hotel is closed" in page["why"]
    console.post("settle", page.hidden(settling(page)), verdict="completed", by="rei")
    reached(run, "failed")


def test_stored_text_is_text_on_every_page(console, engine):
    @action(name=MARKUP.replace("/", ""))
    async def shout(text: str) -> str:
        raise ValueError(f"{text}\x1b\u202e")

    @flow
    def marked(text: str) -> Node[str]:
        return ask(text, context={text: text}).then(shout(text))

    run = reached(engine.start(marked(MARKUP), id=MARKUP))
    pages = [console.page("questions")]
    engine.answer(engine.questions()[0].token, MARKUP, by=MARKUP)
    reached(run, "failed")
    pages += [console.page("run", id=MARKUP), console.page("run", 404, id=f"{MARKUP}?")]
    pages += [console.page(address) for address in (*pages[1].links("plan"), "runs", "questions", "journal")]
    for page in pages:
        assert "<script>window.ran=1</script>" in page["main"]
        assert page.all("img") + page.all("script") == []
    assert f"{MARKUP}\\x1b\\u202e" in pages[1]["error"]


def test_a_secret_is_shown_only_by_name(console, engine, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "hunter2hunter2")

    @action
    async def sign_in(key: Secret) -> None:
        step().emit(f"trying {key.reveal()}")
        raise PermissionError(f"{key.reveal()} was refused")

    reached(engine.start(sign_in(Secret.env("SHOP_KEY")), id="secret"), "failed")
    page, log = console.page("run", id="secret"), console.page("journal")
    addresses = (
        "runs",
        "journal",
        *page.links(),
        *(link for link in log.links() if link.startswith("event")),
    )
    everything = "".join(console.page(address).source for address in addresses)
    assert "<secret SHOP_KEY> was refused" in page["error"]
    assert "hunter2" not in page.source + everything


def test_a_step_that_has_been_undone_is_not_shown_as_completed(console, engine):
    @flow
    def trip() -> Node[None]:
        return echo("plan").then(echo("hotel").undo(echo)).then(fail(LookupError("no flight")))

    reached(engine.start(trip(), id="trip"), "failed")
    assert boxes(console.page("run", id="trip"))[:2] == ["echo: completed", "echo#2: undone"]


def test_an_item_with_failed_items_of_its_own_has_partly_failed(console, engine):
    @flow
    def batches() -> Node[None]:
        def batch(texts):
            return each(texts, lambda text: echo(text).map(int), errors="collect").map(len)

        return each([["1", "2"], ["3", "x"]], batch).then(echo("done")).map(lambda _: None)

    engine.run(batches(), id="batches")
    page = console.page("run", id="batches")
    assert "1 completed 1 partly failed of 2 items" in page["plan"]
    assert "Partly failed 1" in console.page(page.links("plan")[0])["steps"]


def test_earlier_attempts_say_how_many_retries_ago_they_were(console, engine):
    @action
    async def ship() -> None:
        raise LookupError("no mug")

    run = engine.start(ship(), id="ship")
    for _ in range(2):
        reached(run, "failed").retry()
    reached(run, "failed")
    step = console.page(console.page("run", id="ship").links("plan")[0])["step"]
    assert re.findall("Attempt 1(.*?) failed", step) == ["", " before a retry", " before the last 2 retries"]


def test_a_schedule_says_when_no_worker_is_alive(console, location):
    with Engine(location) as engine:
        engine.schedule("yearly", echo("hi"), cron="0 3 29 2 *", tz="UTC")
        eventually(lambda: "yearly on" in console.page("schedules")["main"])
    assert re.search("yearly no worker .* no worker is alive to start it", console.page("schedules")["main"])
