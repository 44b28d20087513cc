"""Which session has a name, and what the ledger keeps."""

import json
import os
import re
from contextlib import ExitStack
from datetime import timedelta

import pytest
from msgspec import UNSET
from msgspec.structs import replace

from projections import square as facts
from projections import verify
from projections.host.model import DAY_MS, Binding, Seat
from square import Square
from square.delivery import routes
from square.delivery.ledger import ledger_path
from square.delivery.session import Session
from tests.support.agent_hosts import unseen
from tools.harness.processes import PATIENCE, python


def routes_of(square):
    with square.journal.read() as tx:
        return [(route.participant, route.session_id, route.epoch) for route in facts.routes(tx)]


def standing(square):
    return sorted(one.name for one in square.participants() if one.state == "active")


@pytest.mark.parametrize("words", ["join", "express @rei", "catch --now", "catch --idle 1s", "hold", "done"])
def test_a_second_session_is_refused_a_name(build, agent, words):
    square, rei = build("rei")
    agent("claude", "aoi")
    rei.express("@aoi for the first")
    before = square.history()
    ran = agent("codex").run("--as", "AOI", *words.split())
    assert ran.code == 2
    assert "belongs to another session" in ran.err
    assert "join --kick" in ran.err
    assert (square.history(), unseen(square, "aoi")) == (before, 1)


def test_a_takeover_moves_the_name_its_mail_and_its_route(build, agent):
    square, rei = build("rei")
    old, new = agent("codex", "aoi", "old"), agent("codex", id="new")
    rei.express("@aoi before")
    assert "was taken over" in new.run("--as", "aoi", "join", "--kick").out
    assert routes_of(square) == [("aoi", "new", 2)]
    assert old.hook() is old.hook("SessionEnd") is None
    assert old.run("--as", "aoi", "express", "@rei hello").code == 2
    assert standing(square) == ["aoi", "rei"]
    assert "before" in new.hook()


def test_a_person_acts_under_any_name_and_takes_none_over(build, agent, cli):
    build("rei")
    aoi = agent("claude", "aoi")
    assert cli("--as", "aoi", "express", "@rei by hand").code == 0
    assert "only an agent's session" in cli("--as", "aoi", "join", "--kick").err
    assert aoi.run("express", "@rei still mine").code == 0


def test_a_session_need_not_repeat_its_only_name(build, agent):
    build("rei")
    aoi = agent("claude", "aoi")
    assert json.loads(aoi.run("express", "@rei hi", "--json").out)["activity"]["actor"] == "aoi"
    aoi.run("--as", "kai", "join")
    assert "one of aoi, kai" in aoi.run("express", "@rei hi").err


def test_join_tells_only_a_session_that_nothing_wakes_how_to_wait(build, agent):
    build()
    told = {host: agent(host).run("--as", host, "join").out for host in ("claude", "codex", "pi", "paseo")}
    assert [host for host in told if "catch --idle" in told[host]] == ["claude", "pi"]
    assert ("square install claude" in told["claude"], "--idle 100s" in told["claude"]) == (True, True)
    attached = agent("claude", id="attached")
    attached.hook("SessionStart")
    assert "catch --idle" not in attached.run("--as", "aoi", "join").out


def test_of_sessions_that_race_for_a_name_one_gets_it(build, location):
    square, _ = build("rei", clock=None)
    source = """
        import sys
        from square.cli import join, program
        from square.delivery import ownership
        print()
        input()
        sys.exit(program.run(["--location", sys.argv[1], "--as", "aoi", "join", "--json"]))
    """
    with ExitStack() as stack:
        racers = [
            stack.enter_context(python(source, location, env={**os.environ, "CODEX_THREAD_ID": f"t{number}"}))
            for number in range(4)
        ]
        for racer in racers:
            racer.stdout.readline()
        for racer in racers:
            print(file=racer.stdin, flush=True)
        answers = [json.loads(racer.communicate(timeout=PATIENCE)[0]) for racer in racers]
    codes = [answer.get("error", {}).get("code") for answer in answers]
    assert codes.count("already_joined") == 3
    assert routes_of(square) == [("aoi", f"t{codes.index(None)}", 1)]


@pytest.mark.parametrize("restart", ["resumed", "new session", "crashed"])
@pytest.mark.slow
def test_ten_restarts_leave_one_roster_entry_and_the_mail(public, agent, monkeypatch, restart):
    monkeypatch.setenv("SQUARE_PARTICIPANT_NAME", "aoi")
    here = ("--location", public.journal.location)
    rei, aoi = public.join("rei"), agent("claude", id="first")
    aoi.hook("SessionStart")
    rei.express("@aoi " + "a long one stays unseen until it is caught " * 90)
    for number in range(10):
        rei.express(f"@aoi item {number}")
        if restart != "crashed":
            aoi.hook("SessionEnd")
            assert standing(public) == ["aoi", "rei"]
        aoi = aoi if restart == "resumed" else agent("claude", id=f"session-{number}")
        text = aoi.hook("SessionStart")
        if restart == "crashed":  # With no watcher, nobody can know that.
            assert "that was set for another session" in text
            aoi.run(*here, "--as", "aoi", "join", "--kick")
            text = aoi.hook()
        assert re.findall(r"item (\d)", text) == [str(number)]
        aoi.hook("Stop")
    assert standing(public) == ["aoi", "rei"]
    assert len(public.participants()) == (12 if restart == "crashed" else 2)
    assert agent("claude", id="rival").run(*here, "join").code == 2
    assert "a long one" in aoi.run(*here, "catch", "--now").out


def test_a_resumed_session_returns_to_its_squares_unless_it_chose_to_leave(build, agent):
    square, _ = build("rei")
    aoi = agent("codex", "aoi")
    aoi.hook("SessionEnd")
    assert (standing(square), routes_of(square)) == (["aoi", "rei"], [])
    aoi.hook("SessionStart", source="resume")
    assert (standing(square), routes_of(square)) == (["aoi", "rei"], [("aoi", aoi.id, 2)])
    aoi.run("done")
    aoi.hook("SessionEnd")
    aoi.hook("SessionStart", source="resume")
    assert (standing(square), routes_of(square)) == (["rei"], [])


def test_a_session_joins_its_folders_public_square_once(public, agent):
    session = agent("claude", id="abc")
    for source in ("startup", "compact"):
        assert "You are @claude-ba7816bf8f01 in the square" in session.hook("SessionStart", source=source)
    assert [(one.kind, one.actor) for one in public.history()] == [("join", "claude-ba7816bf8f01")]


def test_a_rebuilt_square_owes_nothing_to_the_old_ones_sessions(build, agent, location, clock):
    _, rei = build("rei")
    old = agent("claude", "aoi", "old")
    rei.express("@aoi " + "cut short " * 30)
    old.hook()
    with Square.build(location, "Afresh.", force=True, clock=clock) as square:
        rei, new = square.join("rei"), agent("claude", "aoi", "new")
        rei.express("@aoi the same id")
        assert old.hook() is None
        assert "the same id" in new.hook()


@pytest.mark.sqlite_only
def test_a_square_is_the_same_by_any_path(build, agent, location, home):
    build("rei")
    agent("claude", "aoi")
    (home / "link.square").symlink_to(location)
    assert "another session" in agent("pi").run("--location", "link.square", "--as", "aoi", "join").err


def test_inbox_counts_without_marking_anything(build, agent, cli):
    square, rei = build("rei")
    aoi = agent("claude", "aoi")
    aoi.run("--as", "kai", "join")
    rei.express("@aoi one")
    rei.express("@aoi two")
    found = json.loads(cli("inbox", "--for-session", aoi.id, "--json").out)
    assert [(row["namePreview"], row["pending"]) for row in found["rows"]] == [("aoi", 2), ("kai", 0)]
    assert "1 of 2 shown" in cli("inbox", "--for-session", aoi.id, "--limit", 1).out
    assert "no name" in cli("inbox", "--for-session", "other").out
    assert unseen(square, "aoi") == 2


def test_the_ledger_is_private_and_forgets_all_but_living_sessions(build, agent, clock, ledger):
    _, rei = build("rei")
    living, gone = agent("codex", "aoi"), agent("codex", "kai")
    for _ in range(12):
        clock.advance(timedelta(days=1))
        rei.express("@aoi good morning")
        assert "good morning" in living.hook()
    assert (len(ledger.bindings(living.id)), ledger.bindings(gone.id)) == (1, [])
    kept = [record.at for record in ledger.journal.events(stream_prefix="host/")]
    assert clock.now() - min(kept) == 8 * DAY_MS
    assert verify(ledger.journal).clean
    path = ledger_path(os.environ)
    assert [one.stat().st_mode & 0o777 for one in (path, path.parent)] == [0o600, 0o700]
    assert agent("codex", id="next").run("--as", "kai", "join").code == 0


def test_a_ledger_that_cannot_be_made_is_explained_and_the_words_are_kept(build, agent, home):
    build("rei", "aoi")
    (home / ".square").write_text("in the way")
    ran = agent("codex").run("--as", "aoi", "express", "@rei hello")
    assert "SQUARE_HOST_LEDGER_ROOT" in ran.err
    assert [draft.read_text() for draft in home.glob("drafts/*.md")] == ["@rei hello"]


BINDING = Binding(Seat("/a.square", "aoi", "stay"), "one", "codex", 1, 0, 0)
ROUTE = routes.route_to(Session("one", "codex"), BINDING, DAY_MS)
OTHER = replace(ROUTE, participant="kai")


@pytest.mark.parametrize(
    ("old", "is_kept"),
    [
        ([replace(ROUTE, updated_at=1)], True),
        ([replace(ROUTE, updated_at=9 * DAY_MS, participant="AOI")], True),
        ([replace(ROUTE, updated_at=0)], False),
        ([replace(ROUTE, epoch=2)], False),
        ([replace(ROUTE, epoch=True)], False),
        ([replace(ROUTE, address={"threadId": "two"})], False),
        ([ROUTE, ROUTE], False),
    ],
)
def test_publishing_keeps_one_fresh_equal_route_and_moves_anything_else_to_the_end(old, is_kept):
    assert routes.published([*old, OTHER], ROUTE) == ([*old, OTHER] if is_kept else [OTHER, ROUTE])


def test_only_the_newest_routes_that_a_binding_vouches_for_are_selected():
    tied = [replace(ROUTE, kind="paseo", epoch=UNSET), ROUTE]
    newer = replace(ROUTE, updated_at=2 * DAY_MS)
    changes = [{"epoch": epoch} for epoch in (2, True, "1", None)] + [
        {"session_id": "ONE"},
        {"location": "/b"},
    ]
    unvouched = [replace(newer, **change) for change in changes]
    assert routes.selected([replace(ROUTE, updated_at=1), *unvouched, *tied, OTHER], BINDING) == tied
