"""Waiting for a session's mail, for as long as its host lives.

A mail watcher calls `look` when a journal's position or the session's state has changed, or at the time that
the last look asked for. Rings make that prompt, but are only hints: everything is also compared every
two seconds. What is compared is noted before the look that it causes, so a change during a look causes
another.

It holds the session's watcher claim. A mail watcher that is killed leaves that claim behind with its lock
free, and so anyone can tell that the session is dead, even from inside a sandbox.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeAlias

from journal import Journal, JournalError
from journal.core.watch import RECHECK_SECONDS
from projections.host.model import RETENTION_MS, Binding, Seat
from square.delivery import lifecycle
from square.delivery.ledger import ACCESS_ERRORS, Ledger, session_topic
from square.delivery.ownership import own_bindings
from square.delivery.routes import FRESH_MS
from square.delivery.session import Session
from square.delivery.state import SessionState, state_of
from square.rules import topics

RECHECK_MS = int(RECHECK_SECONDS * 1000)

Look: TypeAlias = Callable[[list[Binding], SessionState | None, int], Iterable[int]]
"""Given the bindings, the state and the time, it returns when to look again even if nothing changes."""


class MailWatcher:
    """The loop that waits for one session's mail. Any thread may call `request` and `stop`, at any time."""

    def __init__(self, ledger: Ledger, session: Session) -> None:
        self._ledger = ledger
        self._session = session
        self._holder = os.urandom(8).hex()
        self._claim_due = 0
        self._watch = ledger.journal.watch(session_topic(session.id))
        self._requests: deque[Callable[[], object]] = deque()
        self._seats: set[Seat] = set()
        self._watchers: dict[str, _SquareWatcher] = {}
        self._is_running = True

    def claim(self) -> bool:
        """Become the session's watcher, or go on being it, unless another is."""
        with self._ledger.journal.write() as tx:
            is_ours = self._ledger.claim(tx, "host.watcher", self._session.id, self._holder, RETENTION_MS)
        self._claim_due = tx.now + (FRESH_MS if is_ours else RECHECK_MS)
        return is_ours

    def request(self, work: Callable[[], object]) -> None:
        """Have `run` do some work, and then look."""
        self._requests.append(work)
        self._watch.interrupt()

    def stop(self) -> None:
        """Make `run` return, once it has dealt with what it was asked before."""
        self.request(lambda: setattr(self, "_is_running", False))

    def run(self, look: Look) -> None:
        """Look until stopped."""
        journal, position = self._ledger.journal, -1
        bindings: list[Binding] = []
        state, look_at = None, 0
        while self._is_running:
            try:
                if self._requests:
                    look_at = 0
                    self._requests.popleft()()
                    continue
                with journal.read() as tx:
                    latest = state_of(tx, self._session.id)
                    if (tx.position, latest) != (position, state):
                        bindings = own_bindings(tx, self._session.id)
                        position, state, look_at = tx.position, latest, 0
                if tx.now >= look_at:
                    look_at = min([*self._renew_and_watch(bindings, tx.now), *look(bindings, state, tx.now)])
            except ACCESS_ERRORS:
                look_at = journal.clock.now() + RECHECK_MS
            if not self._requests:
                self._watch.sleep(until=look_at)

    def close(self) -> None:
        """Stop watching, and give up the claim."""
        self._stop_watchers()
        self._watch.close()
        with suppress(*ACCESS_ERRORS), self._ledger.journal.write() as tx:
            self._ledger.release(tx, "host.watcher", self._session.id, self._holder)

    def _renew_and_watch(self, bindings: list[Binding], now: int) -> list[int]:
        """Renew what would run out, watch each square, and return when that is next needed."""
        if now >= self._claim_due:
            self.claim()
        lifecycle.renew(self._ledger, self._session, bindings)
        seats, soon = {binding.seat for binding in bindings}, now + RECHECK_MS
        if seats != self._seats:
            self._stop_watchers()
            self._ledger.close_squares()
            self._seats = seats
        for location in {seat.location for seat in seats} - self._watchers.keys():
            names = [seat.participant for seat in seats if seat.location == location]
            with suppress(*ACCESS_ERRORS):
                journal = self._ledger.square_journal(location)
                self._watchers[location] = _SquareWatcher(journal, names, lambda: self.request(lambda: None))
        unwatched = [soon for seat in seats if seat.location not in self._watchers]
        return [self._claim_due, *unwatched, *(max(one.updated_at + FRESH_MS, soon) for one in bindings)]

    def _stop_watchers(self) -> None:
        while self._watchers:
            self._watchers.popitem()[1].stop()


class _SquareWatcher(threading.Thread):
    """A thread that calls `on_change` whenever the position of a square's journal changes."""

    def __init__(self, journal: Journal, names: Iterable[str], on_change: Callable[[], object]) -> None:
        super().__init__(name="square-watcher", daemon=True)
        self._journal = journal
        self._on_change = on_change
        self._position = self._read_position()
        self._watch = journal.watch(*map(topics.inbox, names))
        self._is_stopped = False
        self.start()

    def run(self) -> None:
        with self._watch:
            while not self._is_stopped:
                position = self._read_position()
                if position != self._position:
                    self._position = position
                    self._on_change()
                self._watch.sleep()

    def stop(self) -> None:
        self._is_stopped = True
        self._watch.interrupt()
        self.join()

    def _read_position(self) -> int | None:
        with suppress(JournalError), self._journal.read() as tx:
            return tx.position
        return None
