"""Offering a session its mail for as long as the session lasts, even if no sender wakes it.

The receiver looks at the mail again when a journal's position has changed, or when mail that it
withheld may have become due. Rings make that prompt, but are only hints: each journal's position is
also compared every two seconds. Three rules keep it right:

- A position is noted before the look that it causes, so a change during a look causes another.
- A look reads each square in one snapshot, so it ends however busy the writers are.
- Withheld mail sets a time to look again, because a lease expires without any write.

It claims the session before any mail arrives, so an offer needs no write, and the many recipients of
one bell do not queue for the ledger. The host has one page at a time. Says that a shown page only
counted are not offered again, or a long backlog would start turn after turn. They can still be caught,
and later pages count them too.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from journal import Journal, JournalError
from journal.core.watch import RECHECK_SECONDS
from projections.host.model import Binding, Seat
from square.delivery import lifecycle
from square.delivery.inbox import Mail, retry_at
from square.delivery.ledger import ACCESS_ERRORS, Ledger, open_bindings, session_topic
from square.delivery.presenter import Offer, Presenter
from square.delivery.routes import FRESH_MS
from square.delivery.session import Session
from square.rules import topics

_RECHECK_MS = int(RECHECK_SECONDS * 1000)
_CLAIM_MS = 600_000
_OFFER_MS = 600_000
"""A host takes a page at the end of the step that its agent is in, which may be a long one."""


class Receiver:
    """`run` calls `deliver` with each offer. Any thread may call the other methods, even before it."""

    def __init__(self, ledger: Ledger, session: Session, deliver: Callable[[Offer], object]) -> None:
        self.looks = 0
        """How often it has read the mail, which shows whether it is spinning."""
        self._ledger = ledger
        self._session = session
        self._deliver = deliver
        self._presenter = Presenter(ledger, session.id, _CLAIM_MS)
        self._watch = ledger.journal.watch(session_topic(session.id))
        self._requests: deque[Callable[[], object]] = deque()
        self._seats: set[Seat] = set()
        self._watchers: dict[str, _SquareWatcher] = {}
        self._offer: Offer | None = None
        self._offer_ends = 0
        self._claim_due = 0
        self._counted: set[tuple[Seat, int]] = set()
        self._look_at: int | None = 0
        self._is_running = True

    def shown(self, offer_id: str) -> None:
        """Acknowledge that the model has an offer's text."""
        self._request(lambda: self._close_offer(offer_id, None))

    def failed(self, offer_id: str, message: str) -> None:
        """Report that the host did not take an offer. It is made again, after a wait that grows."""
        self._request(lambda: self._close_offer(offer_id, message))

    def cancel(self) -> None:
        """Report that the user interrupted the session."""
        self._request(self._cancel)

    def stop(self) -> None:
        """Make `run` return, once it has dealt with what it was told before."""
        self._request(lambda: setattr(self, "_is_running", False))

    def run(self) -> None:
        """Offer mail until stopped."""
        journal, position = self._ledger.journal, -1
        bindings: list[Binding] = []
        try:
            while self._is_running:
                try:
                    if self._requests:
                        self._look_at = 0
                        self._requests.popleft()()
                        continue
                    with journal.read() as tx:
                        if tx.position != position:
                            bindings = open_bindings(tx, self._session.id)
                            position, self._look_at = tx.position, 0
                    if self._look_at is not None and tx.now >= self._look_at:
                        self._look_at = self._look(bindings, tx.now)
                except ACCESS_ERRORS:
                    self._look_at = journal.clock.now() + _RECHECK_MS
                if not self._requests:
                    self._watch.sleep(until=self._look_at)
        finally:
            self._stop_watchers()
            self._watch.close()
            with suppress(*ACCESS_ERRORS):
                self._withdraw("the receiver stopped")
                if self._claim_due:
                    self._presenter.release()

    def _request(self, work: Callable[[], object]) -> None:
        self._requests.append(work)
        self._watch.interrupt()

    def _look(self, bindings: list[Binding], now: int) -> int | None:
        """Make an offer if one is due, and return when to look again even if nothing changes."""
        self.looks += 1
        lifecycle.renew(self._ledger, self._session, bindings)
        self._start_watchers(bindings)
        soon = now + _RECHECK_MS
        times = [max(binding.updated_at + FRESH_MS, soon) for binding in bindings]
        if self._offer is not None and now >= self._offer_ends:
            self._close_offer(self._offer.id, "the host neither showed it nor said why")
        if bindings and now >= self._claim_due and self._presenter.claim():
            self._claim_due = now + _CLAIM_MS // 2
        if now < self._claim_due:
            times.append(self._claim_due)
            times += [self._offer_ends] if self._offer else self._make_offer(bindings, now)
        elif bindings:
            times.append(soon)  # Another has the claim, and may die with it.
        has_unwatched = any(seat.location not in self._watchers for seat in self._seats)
        if self._presenter.skipped_a_square or has_unwatched:
            times.append(soon)
        return min(times, default=None)

    def _make_offer(self, bindings: list[Binding], now: int) -> list[int]:
        """Offer what is due, and return the times at which what was withheld may be."""

        def may_offer(mail: Mail) -> bool:
            return not mail.is_cancelled and _key(mail) not in self._counted

        waiting = self._presenter.unshown_mail(bindings)
        if not self._presenter.skipped_a_square:
            self._counted &= set(map(_key, waiting))
        self._offer = self._presenter.offer(
            waiting, lambda one: may_offer(one) and retry_at(one.presentation) <= now
        )
        if self._offer is not None:
            self._offer_ends = now + _OFFER_MS
            self._deliver(self._offer)
            return [self._offer_ends]
        return [_next_look(mail, now) for mail in filter(may_offer, waiting)]

    def _close_offer(self, offer_id: str, failure: str | None) -> None:
        offer = self._offer
        if offer is None or offer.id != offer_id:
            return
        self._offer = None
        if failure is None:
            self._counted.update(map(_key, offer.mail))
            self._presenter.shown(offer)
        else:
            self._presenter.give_up(offer, "failed", failure)

    def _cancel(self) -> None:
        lifecycle.cancel(self._ledger, self._session)
        self._withdraw("the user interrupted")

    def _withdraw(self, why: str) -> None:
        offer, self._offer = self._offer, None
        if offer is not None:
            self._presenter.give_up(offer, "released", why)

    def _start_watchers(self, bindings: list[Binding]) -> None:
        seats = {binding.seat for binding in bindings}
        if seats != self._seats:
            self._stop_watchers()
            self._ledger.close_squares()
            self._seats = seats
        for location in {seat.location for seat in seats} - self._watchers.keys():
            names = [seat.participant for seat in seats if seat.location == location]
            with suppress(*ACCESS_ERRORS):
                journal = self._ledger.square_journal(location)
                self._watchers[location] = _SquareWatcher(journal, names, lambda: self._request(lambda: None))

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


def _next_look(mail: Mail, now: int) -> int:
    if mail.catch_until is None:
        return retry_at(mail.presentation)
    # A catch may give its lease back early, which moves no position, and a server's clock may be behind ours.
    soon = now + _RECHECK_MS
    return math.ceil(mail.catch_until) if now < mail.catch_until < soon else soon


def _key(mail: Mail) -> tuple[Seat, int]:
    return mail.binding.seat, mail.say.index
