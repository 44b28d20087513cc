"""Offering a session its mail for as long as the session lasts, even if no sender wakes it.

Each look reads each square in one snapshot, so it ends however busy the writers are. Mail that it
withholds sets a time to look again, because a lease expires without any write.

It claims the session before any mail arrives, so the many recipients of one bell do not queue for the
ledger. The host has one page at a time. Says that a shown page only counted are not offered again, or a
long backlog would start turn after turn. They can still be caught, and later pages count them too. Like
those from before an interrupt, they are offered with the user's next prompt.
"""

import math
from collections.abc import Callable
from contextlib import suppress

from projections.host.model import Binding, Seat
from square.delivery import brake
from square.delivery.inbox import Mail, retry_at
from square.delivery.ledger import ACCESS_ERRORS, Ledger
from square.delivery.mail_watcher import RECHECK_MS, MailWatcher
from square.delivery.ownership import own_bindings
from square.delivery.presenter import Offer, Presenter
from square.delivery.session import Session
from square.delivery.state import SessionState
from square.delivery.turns import TurnTracker

_CLAIM_MS = 600_000
_OFFER_MS = 600_000
"""A host takes a page at the end of the step that its agent is in, which may be a long one."""


class Receiver:
    """Offers mail: `run` calls `deliver` with each page. Any thread may call the rest, at any time."""

    def __init__(self, ledger: Ledger, session: Session, deliver: Callable[[Offer], object]) -> None:
        self.looks = 0
        """How often it has read the mail, which shows whether it is spinning."""
        self.mail_watcher = MailWatcher(ledger, session)
        self._ledger = ledger
        self._session = session
        self._deliver = deliver
        self._presenter = Presenter(ledger, session.id, _CLAIM_MS)
        self._offer: Offer | None = None
        self._offer_ends = 0
        self._is_prompted = False
        """Whether the offer goes with a person's prompt, and so wakes nobody."""
        self._claim_due = 0
        self._counted: set[tuple[Seat, int]] = set()

    @property
    def offer_id(self) -> str | None:
        """The id of the offer that the host has yet to answer."""
        return None if self._offer is None else self._offer.id

    def shown(self, offer_id: str) -> None:
        """Acknowledge that the model has an offer's text."""
        self.mail_watcher.request(lambda: self._close_offer(offer_id, None))

    def failed(self, offer_id: str, message: str) -> None:
        """Report that the host did not take an offer. It is made again, after a wait that grows."""
        self.mail_watcher.request(lambda: self._close_offer(offer_id, message))

    def cancel(self) -> None:
        """Report that the user interrupted the session."""
        self.mail_watcher.request(self._cancel)

    def prompted(self) -> None:
        """Report a person's prompt. All that waits is offered before any later request is dealt with."""
        self.mail_watcher.request(self._prompted)

    def stop(self) -> None:
        """Make `run` return, once it has dealt with what it was told before."""
        self.mail_watcher.stop()

    def run(self) -> None:
        """Offer mail until stopped."""
        try:
            self.mail_watcher.run(self._look)
        finally:
            with suppress(*ACCESS_ERRORS):
                self._withdraw("the receiver stopped")
                if self._claim_due:
                    self._presenter.release()
            self.mail_watcher.close()

    def _look(self, bindings: list[Binding], state: SessionState | None, now: int) -> list[int]:
        self.looks += 1
        if self._offer is not None and now >= self._offer_ends:
            self._close_offer(self._offer.id, "the host neither showed it nor said why")
        if not bindings:
            return []
        if not self._has_claim(now):
            return [now + RECHECK_MS]  # Another has it, and may die with it.
        times = [self._offer_ends] if self._offer else self._make_offer(bindings, now)
        return [*times, self._claim_due, *([now + RECHECK_MS] if self._presenter.skipped_a_square else [])]

    def _has_claim(self, now: int) -> bool:
        if now >= self._claim_due and self._presenter.claim():
            self._claim_due = now + _CLAIM_MS // 2
        return now < self._claim_due

    def _make_offer(self, bindings: list[Binding], now: int) -> list[int]:
        """Offer what is due, and return the times at which what was withheld may be."""

        def may_offer(mail: Mail) -> bool:
            return not mail.is_cancelled and mail.key not in self._counted

        waiting = self._presenter.unshown_mail(bindings)
        if not self._presenter.skipped_a_square:
            self._counted &= {one.key for one in waiting}
        offer = self._presenter.offer(
            waiting, lambda one: may_offer(one) and retry_at(one.presentation) <= now
        )
        if offer is None:
            return [_next_look(mail, now) for mail in filter(may_offer, waiting)]
        if not brake.allows(self._ledger, offer.mail):
            return []
        self._open_offer(offer, now, is_prompted=False)
        return [self._offer_ends]

    def _prompted(self) -> None:
        TurnTracker(self._ledger, self._session).prompted(by_person=True)
        with self._ledger.journal.read() as tx:
            bindings = own_bindings(tx, self._session.id)
        if self._offer is not None or not bindings or not self._has_claim(tx.now):
            return
        if offer := self._presenter.offer(self._presenter.unshown_mail(bindings), lambda _: True):
            self._open_offer(offer, tx.now, is_prompted=True)

    def _open_offer(self, offer: Offer, now: int, *, is_prompted: bool) -> None:
        self._offer, self._offer_ends, self._is_prompted = offer, now + _OFFER_MS, is_prompted
        self._deliver(offer)

    def _close_offer(self, offer_id: str, failure: str | None) -> None:
        offer = self._offer
        if offer is None or offer.id != offer_id:
            return
        self._offer = None
        if failure is not None:
            self._presenter.give_up(offer, "failed", failure)
            return
        self._counted.update(one.key for one in offer.mail)
        self._presenter.shown(offer.page.whole, offer.page.clipped)
        if not self._is_prompted:
            brake.count(self._ledger, offer.mail)

    def _cancel(self) -> None:
        TurnTracker(self._ledger, self._session).interrupted()
        self._withdraw("the user interrupted")

    def _withdraw(self, why: str) -> None:
        offer, self._offer = self._offer, None
        if offer is not None:
            self._presenter.give_up(offer, "released", why)


def _next_look(mail: Mail, now: int) -> int:
    if mail.catch_until is None:
        return retry_at(mail.presentation)
    # A catch may give its lease back early, which moves no position, and a server's clock may be behind ours.
    soon = now + RECHECK_MS
    return math.ceil(mail.catch_until) if now < mail.catch_until < soon else soon
