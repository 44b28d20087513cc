import json

import apsw
import pytest

from journal import Event
from journal_tools.ui import events
from tests.support.console_flows import echo


class Noted(Event, tag="test.noted"):
    text: str


class Rare(Event, tag="test.rare"):
    pass


def positions(console, address):
    """Return what a listing shows, from page to page until there is no older one."""
    page = console.page(address)
    found = [int(each["id"].removeprefix("event-")) for each in page.all("li", "events")]
    older = [link for link in page.links("pages") if "before=" in link]
    return found + (positions(console, older[0]) if older else [])


def test_paging_finds_each_event_that_matches_once(console, open_journal, monkeypatch):
    monkeypatch.setattr(events, "PAGE_SIZE", 7)
    monkeypatch.setattr(events, "MOST_SEARCHED", 25)
    journal = open_journal()
    with journal.write() as tx:
        for number in range(100):
            tx.append(("a/1", "a/2", "b%")[number % 3], Rare() if number % 45 == 0 else Noted("x"))
    for query, filters in {
        "": {},
        "type=test.rare": {"types": [Rare]},
        "prefix=a/": {"stream_prefix": "a/"},
        "stream=+b%25+": {"stream": "b%"},
        "stream=a/1&type=test.rare": {"stream": "a/1", "types": [Rare]},
    }.items():
        expected = [record.position for record in journal.events(**filters)]
        assert positions(console, f"journal?{query}") == expected[::-1] != []
    assert "Searched back to position 76" in console.page("journal", type="none")["pages"]


def test_a_long_event_is_cut_and_can_be_had_whole(console, open_journal):
    with open_journal().write() as tx:
        tx.append("notes", Noted("é" * 100_000))
    page = console.page("journal")
    assert ("more bytes" in page["events"], len(page.source) < 20_000) == (True, True)
    whole = console.request("GET", page.links("events")[-1])
    assert (whole.headers["content-type"], json.loads(whole.text)) == (
        "application/json",
        {"text": "é" * 100_000},
    )
    console.page("event", 404, position=2)


def test_a_runs_events_are_told_in_words(console, engine):
    engine.run(echo("hi"), id="post")
    log = console.page(console.page("run", id="post").links("facts")[-1])
    assert 'echo completed: "hi"' in log["events"]


def test_a_large_journal_is_checked_only_on_request(console, engine, monkeypatch):
    monkeypatch.setattr(events, "MOST_AUTO_CHECKED", 1)
    engine.run(echo("hi"))
    assert "Not checked yet" in console.page("journal")["doctor"]
    console.post("check")
    assert "Clean The doctor checked the log to position" in console.page("journal")["doctor"]


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("damage", "remedy"),
    [
        ("UPDATE flow_runs SET flow = 'other'", "journal rebuild"),
        ("DROP TABLE flow_questions", "journal rebuild"),
        ("UPDATE events SET data = '{}' WHERE position = 2", "journal salvage"),
    ],
)
def test_the_doctor_names_damage_and_its_remedy(console, engine, location, damage, remedy):
    engine.run(echo("hi"))
    engine.close()
    connection = apsw.Connection(location)
    connection.execute(damage)
    connection.close()
    verdict = console.page("journal")["doctor"]
    assert (verdict.startswith("Damaged"), remedy in verdict) == (True, True)
