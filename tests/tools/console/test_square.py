from datetime import UTC, datetime, timedelta

import pytest

from flowkit import Node, confirm, done, flow, prune
from journal_tools.ui import conversation
from square.flows import Said, ask_in_square, say, task_in_square
from tests.support.console_flows import reached


@pytest.fixture
def aoi(square):
    return square.join("aoi")


def test_someone_joins_replies_and_leaves(console, square, aoi):
    assert "say" not in console.page("square")
    assert console.post("join", name=" @rei ") == "You joined as @rei."
    asked = aoi.express("@rei is it ready?").activity
    page = console.page("square", reply=asked.index)
    assert "Not yet seen by rei" in page[f"act-{asked.index}"]
    assert "1 unseen" in page["people"]

    assert console.post("say", page.hidden("say"), body="It is.\r\nShip it.") == "Said to @aoi."

    [reply] = aoi.catch().activities
    assert (reply.actor, reply.body, reply.reply) == ("rei", "It is.\nShip it.", asked.id)
    page = console.page("square")
    assert "Seen by rei rei replied" in page[f"act-{asked.index}"]
    assert "aoi @rei is it ready? It is. Ship it. Seen by aoi" in page[f"act-{reply.index}"]
    console.post("leave", page.hidden("leave"))
    assert [each.name for each in square.participants() if each.state == "active"] == ["aoi"]
    assert "join" in console.page("square")


def test_what_the_square_refuses_is_explained(console, aoi):
    for name in ("", "two words", "a\0b"):
        assert "name" in console.refusal("join", name=name)
    console.post("join", name="rei")
    assert "blank" in console.refusal("say", name="rei", body=" ")
    assert "aoi" in console.refusal("say", name="rei", body="@aio hello")
    assert "has not happened" in console.refusal("say", name="rei", body="Yes.", reply=99)
    assert "join" in console.refusal("say", name="stranger", body="Hello.")
    aoi.hold("lunch")
    assert console.page("square")["hold"] == "Held by aoi lunch"
    assert "lunch" in console.refusal("say", name="rei", body="@aoi hello")


def test_a_button_marks_what_the_page_knew_of_as_seen_and_a_bell_reaches_everyone(console, square, aoi):
    console.post("join", name="rei")
    aoi.express("@rei one"), aoi.express("@rei two")
    page = console.page("square")
    assert "2 unseen" in page["people"]
    late = aoi.express("@rei three").activity
    console.post("catch-up", page.hidden("catch-up"))
    assert [each.id for each in square.participant("rei").catch().activities] == [late.id]
    assert console.post("say", name="rei", body="All hands.", bell="on") == "Said to @aoi."
    assert "to nobody" in console.post("say", name="rei", body="A note.")


def test_the_conversation_is_paged_and_filtered(console, square, aoi, monkeypatch):
    monkeypatch.setattr(conversation, "PAGE_SIZE", 3)
    rei = square.join("rei")
    for number in range(5):
        (rei if number % 2 else aoi).express(f"say {number}")

    def shown(page):
        return [each["id"].removeprefix("act-") for each in page.all("li", "talk")]

    latest = console.page("square")
    older = console.page(next(link for link in latest.links() if "before=" in link))
    assert (shown(older), shown(latest)) == (["1", "2", "3"], ["4", "5", "6"])
    assert shown(console.page(older.links("newer")[0])) == shown(latest)
    assert shown(console.page("square?from=REI")) == ["1", "3", "5"]


def test_an_activity_links_to_its_step_and_back_in_every_round(console, engine, aoi):
    @flow
    def herald(left: int) -> Node[None]:
        return say("herald", "Hear ye.", to=["aoi"]).then(herald.to(left - 1) if left else done(None))

    engine.run(herald(2), id="herald")
    activities = aoi.catch().activities
    assert len(activities) == 3
    for left, activity in zip((2, 1, 0), activities, strict=True):
        [origin] = [
            link for link in console.page("square").links(f"act-{activity.index}") if "origin" in link
        ]
        page = console.page(origin)
        assert page["input"] == f'Input {{ "left": {left} }}'
        assert f"square?at={activity.index}#act-{activity.index}" in page.links("step")
    assert "No step made act/0" in console.page("origin", 404, at=0)["main"]


def test_an_activity_whose_run_was_pruned_says_so(console, engine, aoi):
    @flow
    def herald() -> Node[Said]:
        return say("herald", "Hear ye.")

    index = engine.run(herald(), id="herald").activity.index
    console.page("origin", at=index)
    prune(engine.journal, before=datetime.now(UTC) + timedelta(days=1))
    assert "pruned" in console.page("origin", 404, at=index)["main"]


def test_a_page_of_says_to_a_crowd_ends_early_and_the_next_goes_on(console, square, aoi, monkeypatch):
    monkeypatch.setattr(conversation, "MOST_READERS", 3)
    square.join("rei")
    for _ in range(20):
        aoi.express("@rei again")
    latest = console.page("square")
    older = console.page(next(link for link in latest.links() if "before=" in link))
    assert [each["id"] for page in (older, latest) for each in page.all("li", "talk")] == [
        f"act-{index}" for index in range(22)
    ]
    assert "act-3" in console.page("square", at=3)


def test_many_readers_are_counted(console, square, aoi):
    readers = [square.join(f"agent{number}") for number in range(8)]
    index = aoi.express("All hands.", bell=True).activity.index
    readers[3].catch()
    assert "Seen by agent3 Not yet seen by 7 agent0" in console.page("square")[f"act-{index}"]


def test_a_reply_answers_a_flows_question(console, engine, square):
    @flow
    def merge() -> Node[bool]:
        return ask_in_square("ci", confirm("Merge?"), to=["rei"])

    console.post("join", name="rei")
    run = reached(engine.start(merge(), id="merge"))
    waiting = console.page(console.page("run", id="merge").links("plan")[0])
    talk = console.page(next(link for link in waiting.links("step") if link.startswith("square")))
    replying = console.page(next(link for link in talk.links("talk") if "reply=" in link))
    console.post("say", replying.hidden("say"), body="yes")
    assert run.result() is True


def test_a_task_is_finished_by_ticking_a_box_and_read_as_a_thread(console, engine, square, aoi, monkeypatch):
    @flow
    def count() -> Node[int]:
        return task_in_square("lead", "Count them.", to="rei", returns=int)

    console.post("join", name="rei")
    run = reached(engine.start(count()))
    task = square.history(limit=1)[0]
    aside = aoi.express("Something else.").activity
    assert "This is the result" not in console.page("square", reply=aside.index)["say"]
    page = console.page("square", reply=task.index)
    assert "This is the result" in page["say"]
    assert "Said as progress" in console.post("say", page.hidden("say"), body="On it, _@aoi_.")
    assert aoi.catch().activities[0].body == "On it, _@aoi_."
    assert "not JSON" in console.post("say", page.hidden("say"), body="many", finish="on")
    console.post("say", page.hidden("say"), body="7", finish="on")
    assert run.result() == 7

    monkeypatch.setattr(conversation, "PAGE_SIZE", 3)
    first = console.page(next(link for link in console.page("square").links("talk") if "thread=" in link))
    second = console.page(first.links("newer")[0])
    assert [each["id"] for page in (first, second) for each in page.all("li", "talk")] == [
        f"act-{task.index + offset}" for offset in (0, 2, 3, 4, 5)
    ]
    assert "newer" not in second


def test_markdown_drops_no_sign_from_a_figure_or_a_path(console, aoi):
    written = r"pay 2*3*4 or (a+b)*(c+d)*2**3**4 to C:\dir\_x, \\host, __init__.py, src/*.py and lib/*.js"
    said = aoi.express(f"{written} (*soon*), **really**.").activity
    assert f"{written} ( soon ), really ." in console.page("square")[f"act-{said.index}"]
