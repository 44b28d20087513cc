"""Showing a session its mail once.

    claim -> read -> give the text to the host -> write receipts -> record the says that got none

The claim is on the session, so only one of several simultaneous hooks shows the mail. Receipts are
written only after the host has the text: a presenter that dies before that loses nothing, and one that
dies just after it causes a repeat.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Literal

from msgspec import Struct

from journal import WriteTransaction
from projections import host
from projections import square as facts
from projections.host.events import Attempted
from projections.host.model import Binding, Evidence, Outcome
from square.delivery import wording
from square.delivery.inbox import Mail, mail_of
from square.delivery.ledger import ACCESS_ERRORS, Ledger
from square.delivery.ownership import is_in_force

_HOOK_CLAIM_MS = 5000


class Offer(Struct, frozen=True):
    """A page of text that a host is being given. `mail` has the says that it shows or only counts."""

    id: str
    page: wording.Page
    mail: list[Mail]


class Presenter:
    """Presents to one session, from every square in which it has a name. Its claim lasts `claim_ms`."""

    def __init__(self, ledger: Ledger, session_id: str, claim_ms: int = _HOOK_CLAIM_MS) -> None:
        self.skipped_a_square = False
        """Whether the latest `unshown_mail` had to skip a square that it could not read."""
        self._ledger = ledger
        self._session_id = session_id
        self._claim_ms = claim_ms
        self._holder = os.urandom(8).hex()

    def unshown_mail(self, bindings: Sequence[Binding]) -> list[Mail]:
        """Return the mail for the session's bindings that it has not been shown."""
        self.skipped_a_square = False
        found: list[Mail] = []
        for binding in bindings:
            try:
                with self._ledger.square_journal(binding.seat.location).read() as tx:
                    found += mail_of(self._ledger, tx, binding)
            except ACCESS_ERRORS:
                self.skipped_a_square = True
        # These were shown whole while their square could not be written.
        presented = [one for one in found if one.presentation and one.presentation.outcome == "presented"]
        self._write_receipts(presented)
        return [one for one in found if not one.was_shown]

    def at_boundary(self, show: Callable[[str], object]) -> bool:
        """Call `show` with what is waiting, if anything is, and return whether it was called."""
        unshown = self.unshown_mail(self._ledger.bindings(self._session_id))
        waiting = {one.binding.seat.location for one in unshown if one.catch_until is None}
        # Where no receipt can be written, the same words would come back at every boundary.
        open_for_receipts = set(filter(self._can_write, waiting))
        if not open_for_receipts or not self.claim():
            return False
        try:
            unshown = self.unshown_mail(self._ledger.bindings(self._session_id))
            offer = self.offer(unshown, lambda one: one.binding.seat.location in open_for_receipts)
            if offer is not None:
                try:
                    show(offer.page.text)
                except OSError as error:
                    self.give_up(offer, "failed", str(error))
                    raise
                self.shown(offer)
            return offer is not None
        finally:
            self.release()

    def claim(self) -> bool:
        """Become the session's only presenter, or go on being it, unless another is."""
        with self._ledger.journal.write() as tx:
            return self._claim(tx)

    def release(self) -> None:
        """Give up the claim, so that another presenter can take it."""
        with self._ledger.journal.write() as tx:
            self._ledger.release(tx, "host.presentation", self._session_id, self._holder)

    def offer(self, unshown: Sequence[Mail], is_due: Callable[[Mail], bool]) -> Offer | None:
        """Make a page of the mail that is due. `unshown` must have been read while holding the claim."""
        waiting = [one for one in unshown if one.catch_until is None]
        if not (due := list(filter(is_due, waiting))):
            return None
        page = wording.page(due, self._body_of, also_waiting=len(waiting) - len(due))
        return Offer(os.urandom(8).hex(), page, due)

    def shown(self, offer: Offer) -> None:
        """Record that the host has the page. Only a say that was shown whole counts as seen."""
        without_receipt = self._write_receipts(offer.page.whole)
        if without_receipt or offer.page.clipped:
            with self._ledger.journal.write() as tx:
                self._record(tx, without_receipt, "presented")
                self._record(tx, offer.page.clipped, "clipped")

    def give_up(self, offer: Offer, outcome: Literal["failed", "released"], message: str) -> None:
        """Record that the host `failed` to take a page, or that we `released` it by taking it back."""
        with self._ledger.journal.write() as tx:
            if self._claim(tx):  # Whoever took the claim over may be showing it.
                self._record(tx, offer.mail, outcome, message)

    def _claim(self, tx: WriteTransaction) -> bool:
        return self._ledger.claim(tx, "host.presentation", self._session_id, self._holder, self._claim_ms)

    def _record(
        self, tx: WriteTransaction, mail: Sequence[Mail], outcome: Outcome, message: str = ""
    ) -> None:
        for seat, pieces in groupby(mail, lambda one: one.binding.seat):
            attempts = {one.say.index: one.presentation.attempt if one.presentation else 0 for one in pieces}
            attempt = max(attempts.values()) + 1
            evidence = Evidence("presentation", outcome, self._session_id, tx.now, attempt, message=message)
            host.record(tx, Attempted(seat, tuple(attempts), evidence))

    def _write_receipts(self, mail: Sequence[Mail]) -> list[Mail]:
        """Write receipts, and return the mail whose square would not take them."""
        without_receipt = []
        for binding, group in groupby(mail, lambda one: one.binding):
            pieces, seat = list(group), binding.seat
            try:
                with self._ledger.square_journal(seat.location).write() as tx:
                    if is_in_force(tx, binding):  # After a takeover it is the newcomer's to catch.
                        facts.mark_seen(tx, seat.participant, [one.say.index for one in pieces], tx.now)
            except ACCESS_ERRORS:
                without_receipt += pieces
        return without_receipt

    def _can_write(self, location: str) -> bool:
        with suppress(*ACCESS_ERRORS), self._ledger.square_journal(location).write():
            return True
        return False

    def _body_of(self, mail: Mail) -> str:
        with self._ledger.square_journal(mail.binding.seat.location).read() as tx:
            say = facts.activity(tx, mail.say.index)
        return (say.body or "") if say else ""
