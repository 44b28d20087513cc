"""A live project moves to a server, and comes home."""

import pytest

from flowkit import Engine, Node, confirm, flow, sleep, wait_for
from journal import Journal, ManualClock
from journal.errors import Missing
from journal.maintenance.copying import new_journal
from square import Square
from tests.support.running import calls, note, parked
from tools.harness.bank import deposit, envelopes, positions
from tools.harness.processes import command, eventually

WEEK = 7 * 86_400


@flow
def order(name: str) -> Node[str]:
    waits = confirm("Ship it?").branch(lambda yes: yes, then=sleep(WEEK), otherwise=sleep(0))
    return note(f"took {name}").then(waits).then(note(wait_for("paid", str).output))


def move(source, target):
    done = command("journal", "replay", source, "--into", target)
    assert (done.returncode, done.stderr) == (0, "")
    with Journal(source, mode="read") as old, Journal(target, mode="read") as new:
        assert envelopes(new) == envelopes(old)


def test_parked_runs_and_a_square_go_on_after_each_move(location, tmp_path):
    first, home, clock = tmp_path / "first.journal", tmp_path / "home.journal", ManualClock(10**12)
    calls.clear()
    with Engine(first, clock=clock) as engine, Square.build(engine.journal, "Orders.") as square:
        for name in ("away", "back"):
            parked(engine.start(order(name), id=name))
        tokens = {question.run: question.token for question in engine.questions()}
        square.join("aoi")
        square.join("rei").express("@aoi we are moving")

    move(first, location)
    with Engine(location, flows=[order], clock=clock) as engine, Square.open(engine.journal) as square:
        for token in tokens.values():
            engine.answer(token, True)
        eventually(lambda: [run.reason for run in engine.runs()] == ["timer", "timer"])
        engine.signal("away", "paid", "paid away")
        clock.advance(WEEK)
        assert engine.handle("away").result() == "paid away"
        assert square.participant("aoi").catch().activities[-1].body == "@aoi we are moving"
        parked(engine.handle("back"))

    move(location, home)
    with Engine(home, flows=[order], clock=clock) as engine, Square.open(engine.journal) as square:
        engine.signal("back", "paid", "paid back")
        assert [engine.handle(name).result() for name in ("away", "back")] == ["paid away", "paid back"]
        assert not square.participant("aoi").catch().activities
    assert calls == ["took away", "took back", "paid away", "paid back"]


def test_a_move_never_replaces_a_journal(location, open_journal, tmp_path):
    deposit(open_journal(), "a", 1)
    Journal(tmp_path / "other").close()
    done = command("journal", "replay", tmp_path / "other", "--into", location)
    assert (done.returncode, "already exists" in done.stderr, positions(open_journal())) == (2, True, [1])


def test_a_copy_that_fails_leaves_nothing(location, open_journal):
    def fail():
        with new_journal(location) as copy:
            deposit(copy, "a", 1)
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    with pytest.raises(Missing):
        open_journal(mode="read")
    with open_journal().read() as tx:
        assert tx.execute("SELECT nspname FROM pg_namespace WHERE nspname LIKE 'partial%'") == []
