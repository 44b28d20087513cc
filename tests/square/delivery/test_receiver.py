"""A plugin's receiver finds its own mail, whether or not anyone pushes it."""

import json
import os
import queue
import re
import sys
import threading
from contextlib import contextmanager
from datetime import timedelta

import pytest

from flowkit import Engine, Node, flow
from journal import LockTimeout, WriteTransaction
from journal.core.watch import Watch
from projections import square as facts
from projections.square.model import Act, CatchLease, LeaseFilter
from square import Square
from square.delivery.ledger import Ledger, ledger_path
from square.delivery.receiver import Receiver
from square.delivery.session import Session
from square.flows import Said, say
from tests.support.agent_hosts import unseen
from tools.harness.processes import PATIENCE, eventually, started


class Listener:
    """A receiver in a thread, and the offers that it makes."""

    def __init__(self, ledger, session_id):
        self.ledger = ledger
        self.offers = queue.SimpleQueue()
        self.receiver = Receiver(ledger, Session(session_id, "pi"), self.offers.put)
        self.thread = threading.Thread(target=self.receiver.run)
        self.sleeps = 0

    def next(self):
        return self.offers.get(timeout=PATIENCE)

    def take(self):
        offer = self.next()
        self.receiver.shown(offer.id)
        return offer.page.text

    def stays_quiet(self):
        """Let it check its journals ten more times, and say whether it had nothing to offer."""
        enough = self.sleeps + 10
        eventually(lambda: self.sleeps >= enough)
        return self.offers.empty()


@pytest.fixture
def listen(clock, monkeypatch):
    """Start receivers in a world where no commit rings anyone, and journals are checked often instead."""
    listeners, sleep = {}, Watch.sleep

    def counted_sleep(watch, **options):
        if listener := listeners.get(threading.current_thread()):
            listener.sleeps += 1
        sleep(watch, **options)

    def listen(agent):
        listener = Listener(Ledger(ledger_path(os.environ), clock=clock), agent.id)
        listeners[listener.thread] = listener
        listener.thread.start()
        return listener

    monkeypatch.setattr(WriteTransaction, "ring", lambda *_: None)
    monkeypatch.setattr("journal.core.watch.RECHECK_SECONDS", 0.005)
    monkeypatch.setattr(Watch, "sleep", counted_sleep)
    yield listen
    for thread, listener in listeners.items():
        listener.receiver.stop()
        thread.join()
        listener.ledger.close()


@contextmanager
def chatter(speaker):
    """Keep a square's position moving, with says for nobody."""
    enough = threading.Event()

    def talk():
        while not enough.is_set():
            speaker.express("unrelated")

    thread = threading.Thread(target=talk)
    thread.start()
    try:
        yield
    finally:
        enough.set()
        thread.join()


def position(journal):
    with journal.read() as tx:
        return tx.position


def test_discovery_needs_no_hint_passes_withheld_mail_and_returns_to_it_on_expiry(
    build, agent, listen, clock, ledger
):
    square, _, kai, noise = build("rei", "kai", "noise")
    aoi = listen(agent("pi", "aoi"))
    with square.journal.write() as tx:
        facts.put_lease(tx, "aoi", CatchLease("id", tx.now, tx.now + 1000, LeaseFilter(("rei",), None)))
        for number in range(150):  # More than a page of the index.
            facts.land(tx, Act("say", "rei", tx.now, body=f"withheld {number}.", mentions=("aoi",)))
    with chatter(noise):
        kai.express("@aoi behind all those")
        text = aoi.take()
        assert ("behind all those" in text, "withheld" in text) == (True, False)
        eventually(lambda: unseen(square, "aoi") == 150)

    clock.set(clock.now() + 999)
    assert aoi.stays_quiet()
    before = position(square.journal), position(ledger.journal)
    clock.set(clock.now() + 1)
    offer = aoi.next()
    assert "withheld 0." in offer.page.text
    assert (position(square.journal), position(ledger.journal)) == before

    for wait in (5000, 10_000):
        looks = aoi.receiver.looks
        aoi.receiver.failed(offer.id, "the host is busy")
        assert aoi.stays_quiet()
        assert aoi.stays_quiet()
        assert aoi.receiver.looks - looks <= 3
        clock.set(clock.now() + wait - 1)
        assert aoi.stays_quiet()
        clock.set(clock.now() + 1)
        offer = aoi.next()
        assert "withheld 0." in offer.page.text


def test_a_backlog_starts_one_turn_and_later_pages_still_count_it(build, agent, listen):
    square, rei = build("rei")
    session = agent("pi", "aoi")
    for number in range(20):
        rei.express(f"@aoi item {number} " + "x" * 400)
    aoi = listen(session)
    left = int(re.search(r"(\d+) more not shown", aoi.take())[1])
    assert aoi.stays_quiet()
    assert unseen(square, "aoi") == left
    rei.express("@aoi news")
    text = aoi.take()
    assert ("news" in text, "item" in text, f"{left} more not shown" in text) == (True, False, True)


def test_nothing_is_seen_until_the_host_says_so_and_a_silent_host_is_asked_again(build, agent, listen, clock):
    square, rei = build("rei")
    aoi = listen(agent("pi", "aoi"))
    rei.express("@aoi ready?")
    first = aoi.next()
    aoi.receiver.shown("some other id")
    for wait in (timedelta(minutes=10), timedelta(seconds=5)):
        assert aoi.stays_quiet()
        clock.advance(wait)
    second = aoi.next()
    assert (second.page.text, unseen(square, "aoi")) == (first.page.text, 1)
    aoi.receiver.shown(second.id)
    eventually(lambda: unseen(square, "aoi") == 0)


def test_a_ledger_that_was_locked_for_an_acknowledgement_shuts_out_no_later_mail(
    build, agent, listen, monkeypatch
):
    _, rei = build("rei")
    aoi = listen(agent("pi", "aoi"))
    rei.express("@aoi " + "cut short, which the ledger must note " * 9)
    offer = aoi.next()

    def locked():
        raise LockTimeout("somebody is stuck")

    with monkeypatch.context() as patch:
        patch.setattr(aoi.ledger.journal, "write", locked)
        aoi.receiver.shown(offer.id)
        assert aoi.stays_quiet()
    rei.express("@aoi two")
    assert "two" in aoi.take()


def test_a_receiver_follows_its_sessions_names(build, agent, listen, public):
    _, rei = build("rei")
    session = agent("pi", id="one")
    aoi = listen(session)
    assert aoi.stays_quiet()
    session.run("--as", "aoi", "join")
    rei.express("@aoi here")
    assert "@aoi here" in aoi.take()
    session.run("--location", public.journal.location, "--as", "kai", "join")
    public.join("rei").express("@kai there")
    assert "@kai there" in aoi.take()

    rei.express("@aoi in flight")
    offer = aoi.next()
    heir = agent("claude")
    heir.run("--as", "aoi", "join", "--kick")
    aoi.receiver.shown(offer.id)
    rei.express("@aoi afterwards")
    assert aoi.stays_quiet()
    assert re.findall("@aoi (in flight|afterwards)", heir.hook()) == ["in flight", "afterwards"]


@pytest.mark.sqlite_only
def test_a_square_that_cannot_be_read_is_tried_again(agent, listen, location, home, clock):
    session = agent("pi", id="one")
    with Square.build(location, "We ship today.", clock=clock) as square:
        session.run("--as", "aoi", "join")
        square.join("rei").express("@aoi ready?")
    away = (home / "test.journal").rename(home / "away")
    aoi = listen(session)
    assert aoi.stays_quiet()
    away.rename(location)
    clock.advance(timedelta(seconds=2))
    assert "ready?" in aoi.take()


def test_of_two_receivers_for_a_session_one_offers_until_it_stops(build, agent, listen, clock):
    _, rei = build("rei")
    session = agent("pi", "aoi")
    first = listen(session)
    assert first.stays_quiet()
    second = listen(session)
    for _ in range(3):  # Longer than a claim lasts.
        clock.advance(timedelta(minutes=5))
        assert first.stays_quiet()
    rei.express("@aoi ready?")
    first.next()
    assert second.stays_quiet()
    first.receiver.stop()
    first.thread.join()
    clock.advance(timedelta(seconds=2))
    assert "ready?" in second.take()


def test_a_flows_say_is_discovered(build, agent, listen):
    @flow
    def announce() -> Node[Said]:
        return say("release", "@aoi it is out")

    square, *_ = build()
    aoi = listen(agent("pi", "aoi"))
    with Engine(square.journal) as engine:
        engine.start(announce())
        assert "from @release to @aoi (mention)\n\n@aoi it is out" in aoi.take()


def test_the_command_speaks_lines_of_json(build, agent, clock, monkeypatch):
    square, rei = build("rei")
    aoi = agent("pi", "aoi")
    argv = (sys.executable, "-m", "square", "receive", "--channel", "pi", "--session", aoi.id)

    def hear():
        return json.loads(receiver.stdout.readline())

    def tell(**message):
        print(json.dumps(message), end="\r\n\n", file=receiver.stdin, flush=True)

    rei.express("@aoi one\u2028line")
    with started(*argv) as receiver:
        assert hear() == {"type": "ready"}
        assert "one" in hear()["text"]
    with started(*argv) as receiver:  # The first was killed with the page in hand.
        _, mail = hear(), hear()
        tell(type="nonsense")
        assert "skipped" in hear()["message"]
        tell(type="shown", id=mail["id"])
        rei.express("@aoi two")
        assert "two" in hear()["text"]
        tell(type="cancel")
        receiver.stdin.close()
        assert (receiver.wait(PATIENCE), unseen(square, "aoi")) == (0, 1)
    # Each process's clock runs on from this time, and the last must not end before the others' receipts.
    monkeypatch.setenv("SQUARE_NOW_MS", str(clock.now() + 300_000))
    with started(*argv) as receiver:
        rei.express("@aoi three")
        _, mail = hear(), hear()
        assert re.findall("@aoi (two|three)", mail["text"]) == ["three"]
        tell(type="end")
        assert receiver.wait(PATIENCE) == 0
    assert {one.name: one.availability for one in square.participants()}["aoi"] == "away"
