"""`square catch --idle`, which waits under a lease and knows when the conversation is over.

The lease tells others that this participant is listening, and keeps a second catch from competing
with the first. Heartbeats renew it, so the lease of a killed catch expires by itself.
"""

import os
from contextlib import suppress

from journal import Journal, JournalError, Transaction, WriteTransaction
from projections import square as facts
from projections.square.model import CatchLease, LeaseFilter
from square import catch
from square.catch import CatchEnding, Outcome, Take, Wanted
from square.errors import SquareError
from square.limits import Timings
from square.reading import presence
from square.results import Caught
from square.rules import roster, topics
from square.writing.waiting import Script, Sleep

IN_SESSION = "session-"
"""Begins the lease id of a catch in an agent's shell, which ends if the agent's turn goes on without it."""


class LeasedCatch:
    """One waiting catch. Give its `script` to `waiting.run`."""

    def __init__(
        self,
        journal: Journal,
        name: str,
        wanted: Wanted,
        idle_ms: int,
        timings: Timings,
        take: Take,
        *,
        in_session: bool = False,
    ) -> None:
        self._journal = journal
        self._name = name
        self._wanted = wanted
        self._idle_ms = idle_ms
        self._timings = timings
        self._take = take
        self._lease_id = (IN_SESSION if in_session else "") + os.urandom(8).hex()
        self._heartbeat_due = 0
        self._last_hold_change: int | None = None
        self._quiet_until: int | None = None

    def script(self, *, replace: bool) -> Script[CatchEnding]:
        """Take the lease, wait for an outcome, and give the lease back however the wait ends."""
        ended: CatchEnding | None = None
        try:
            ended = yield lambda tx: self._begin(tx, replace)
            while ended is None:
                with self._journal.read() as tx:
                    must_write = self._outcome(tx) is not None or tx.now >= self._heartbeat_due
                if must_write:
                    ended = yield self._end_or_renew
                else:
                    until = min(self._heartbeat_due, self._quiet_until or self._heartbeat_due)
                    poll = self._timings.watch_poll_ms / 1000
                    yield Sleep([topics.inbox(self._name), topics.EVERYONE], until, poll)
            outcome, caught = ended
            return outcome, caught
        finally:
            if ended is None and self._heartbeat_due:
                with suppress(JournalError), self._journal.write(timeout=2) as tx:
                    facts.remove_lease(tx, self._name, self._lease_id)

    def _begin(self, tx: WriteTransaction, replace: bool) -> CatchEnding | None:
        viewer = catch.checked_viewer(tx, self._name, self._wanted, waits=True)
        for sender in self._wanted.from_ or ():
            roster.require_known(tx, sender)
        if presence.is_lease_fresh(facts.lease(tx, viewer.name), facts.lease_time(tx), self._timings):
            if not replace:
                raise SquareError(
                    "conflict",
                    f"another catch is waiting for @{viewer.name}: let it finish, or replace it",
                    {"reason": "already_catching"},
                )
            tx.ring(topics.inbox(viewer.name))
        self._name = viewer.name
        self._renew(tx)
        return self._end(tx)

    def _end_or_renew(self, tx: WriteTransaction) -> CatchEnding | None:
        ended = self._end(tx)
        if ended is None:
            self._renew(tx)
        return ended

    def _end(self, tx: WriteTransaction) -> CatchEnding | None:
        outcome = self._outcome(tx)
        if outcome is None:
            return None
        facts.remove_lease(tx, self._name, self._lease_id)
        if outcome == "caught":
            return outcome, self._take(tx, self._name, self._wanted)
        if facts.participant(tx, self._name) is None:  # The square was reset.
            return outcome, Caught((), None, 0, False)
        return outcome, catch.result(tx, self._name, self._wanted, idle_expired=outcome == "stale")

    def _outcome(self, tx: Transaction) -> Outcome | None:
        """Return how the wait ends, if it ends now. Unseen says come before the end of the conversation."""
        lease, viewer = facts.lease(tx, self._name), facts.participant(tx, self._name)
        is_ours = lease is not None and lease.lease_id == self._lease_id
        is_fresh = presence.is_lease_fresh(lease, facts.lease_time(tx), self._timings)
        if viewer is None or not is_ours or not is_fresh:
            return "replaced"
        if (change := facts.header(tx).last_hold_change) != self._last_hold_change:
            self._last_hold_change = change
            self._quiet_until = None if facts.hold(tx) else tx.now + self._idle_ms
        if self._quiet_until is None:
            return None
        if catch.has_mail(tx, viewer, self._wanted):
            return "caught"
        return presence.end_of_conversation(tx, viewer) or ("stale" if tx.now >= self._quiet_until else None)

    def _renew(self, tx: WriteTransaction) -> None:
        now = facts.lease_time(tx)
        only = LeaseFilter(self._wanted.from_, self._name if self._wanted.mention else None)
        expiry = now + self._timings.watch_stale_ms
        lease = CatchLease(self._lease_id, now, expiry, None if only == LeaseFilter() else only)
        facts.put_lease(tx, self._name, lease)
        self._heartbeat_due = tx.now + self._timings.watch_heartbeat_ms
