"""Showing a session its mail.

    claim -> read -> give the text to the host -> evidence that the model got it -> write receipts

The claim is on the session, so only one of several simultaneous hooks shows the mail. A host may take
back what it was given, so receipts wait for evidence. Without it, a say is shown again.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from journal import WriteTransaction
from projections import host
from projections import square as facts
from projections.host.events import Attempted
from projections.host.model import Binding, Evidence, Outcome
from square.delivery import brake, wording
from square.delivery.inbox import Mail, mail_of
from square.delivery.ledger import ACCESS_ERRORS, Ledger
from square.delivery.ownership import is_in_force, own_bindings
from square.delivery.state import Offered, read_state, state_of, update_state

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

    def at_boundary(self, show: Callable[[str], object], *, prolongs: bool, opening: str = "") -> bool:
        """Call `show` with what is waiting, if anything is, and return whether it was called.

        `prolongs` says that showing this would make a turn longer, so the brake may forbid it.
        """
        waiting = {one.binding.seat.location for one in self._not_offered() if one.catch_until is None}
        # Where no receipt can be written, the same words would come back at every boundary.
        open_for_receipts = set(filter(self._can_write, waiting))
        if not open_for_receipts or not self.claim():
            return False
        try:
            offer = self.offer(
                self._not_offered(), lambda one: one.binding.seat.location in open_for_receipts, opening
            )
            if offer is None or (prolongs and not brake.allows(self._ledger, offer.mail)):
                return False
            try:
                show(offer.page.text)
            except OSError as error:
                self.give_up(offer, "failed", str(error))
                raise
            given = [Offered(one.binding.seat, one.say.index, True) for one in offer.page.whole]
            given += [Offered(one.binding.seat, one.say.index, False) for one in offer.page.clipped]
            update_state(
                self._ledger,
                self._session_id,
                lambda old: replace(old, offered=(*old.offered, *given), stage="given"),
            )
            if prolongs:
                brake.count(self._ledger, offer.mail)
            return True
        finally:
            self.release()

    def confirm(self) -> None:
        """Write receipts for what `at_boundary` has shown, now that the model has answered."""
        state = read_state(self._ledger, self._session_id)
        if state is None or not state.offered:
            return
        is_whole = {(one.seat, one.index): one.is_whole for one in state.offered}
        mail = [
            one for one in self.unshown_mail(self._ledger.bindings(self._session_id)) if one.key in is_whole
        ]
        self.shown([one for one in mail if is_whole[one.key]], [one for one in mail if not is_whole[one.key]])
        update_state(
            self._ledger,
            self._session_id,
            lambda old: replace(old, offered=tuple(one for one in old.offered if one not in state.offered)),
        )

    def claim(self) -> bool:
        """Become the session's only presenter, or go on being it, unless another is."""
        with self._ledger.journal.write() as tx:
            return self._claim(tx)

    def release(self) -> None:
        """Give up the claim, so that another presenter can take it."""
        with self._ledger.journal.write() as tx:
            self._ledger.release(tx, "host.presentation", self._session_id, self._holder)

    def offer(
        self, unshown: Sequence[Mail], is_due: Callable[[Mail], bool], opening: str = ""
    ) -> Offer | None:
        """Make a page of the mail that is due. `unshown` must have been read while holding the claim."""
        waiting = [one for one in unshown if one.catch_until is None]
        if not (due := list(filter(is_due, waiting))):
            return None
        page = wording.page(due, self._body_of, also_waiting=len(waiting) - len(due), opening=opening)
        return Offer(os.urandom(8).hex(), page, due)

    def shown(self, whole: Sequence[Mail], clipped: Sequence[Mail]) -> None:
        """Record that the model has these. Only a say that was shown whole counts as seen."""
        without_receipt = self._write_receipts(whole)
        if without_receipt or clipped:
            with self._ledger.journal.write() as tx:
                self._record(tx, without_receipt, "presented")
                self._record(tx, clipped, "clipped")

    def give_up(self, offer: Offer, outcome: Literal["failed", "released"], message: str) -> None:
        """Record that the host `failed` to take a page, or that we `released` it by taking it back."""
        with self._ledger.journal.write() as tx:
            if self._claim(tx):  # Whoever took the claim over may be showing it.
                self._record(tx, offer.mail, outcome, message)

    def _not_offered(self) -> list[Mail]:
        with self._ledger.journal.read() as tx:
            bindings, state = own_bindings(tx, self._session_id), state_of(tx, self._session_id)
        offered = {(one.seat, one.index) for one in state.offered} if state else set()
        return [one for one in self.unshown_mail(bindings) if one.key not in offered]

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
