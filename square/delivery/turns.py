"""What the events of a turn mean, whichever host reports them."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from projections import square as facts
from square.delivery import lifecycle, tickets
from square.delivery.ledger import ACCESS_ERRORS, Ledger
from square.delivery.ownership import own_bindings
from square.delivery.session import Session
from square.delivery.state import Phase, SessionState, update_state
from square.delivery.tool_calls import ToolCall
from square.rules import topics
from square.writing.leased_catch import IN_SESSION


class TurnTracker:
    """Keeps one session's state in step with its host."""

    def __init__(self, ledger: Ledger, session: Session) -> None:
        self._ledger = ledger
        self._session = session

    def mark(self, phase: Phase, **changes: object) -> None:
        """Record the session's phase, unless it is over: a closed terminal may leave a turn running."""
        now = self._ledger.journal.clock.now()

        def marked(state: SessionState) -> SessionState:
            return state if state.is_over else replace(state, phase=phase, at=now, **changes)

        update_state(self._ledger, self._session.id, marked, first=self._session.first_state(now))

    def prompted(self, *, by_person: bool, turn: str = "") -> None:
        """Record that a turn has begun."""
        self.end_background_catches()
        self.mark("working", turn=turn, has_background_catch=False, **({"wakes": 0} if by_person else {}))

    def used_tools(self, calls: Sequence[ToolCall], output: str) -> None:
        """Record that tools have returned this output."""
        with suppress(*ACCESS_ERRORS):
            tickets.redeem(self._ledger, self._session, output)
        has_worked = any(call.is_work for call in calls)
        # Marked first, since that catch may not have begun to wait yet.
        is_catching = any(call.leaves_a_catch_running for call in calls)
        self.mark("working", has_background_catch=is_catching, **({"wakes": 0} if has_worked else {}))
        self.end_background_catches()
        lifecycle.drop_generated_names(self._ledger, self._session)

    def stopped(self) -> None:
        """Record that the turn is over."""
        self.end_background_catches()
        self.mark("idle")

    def interrupted(self, at: int | None = None) -> None:
        """Record that the user has interrupted the turn, now or at an earlier time."""
        lifecycle.cancel(self._ledger, self._session, at)
        self.end_background_catches()
        self.mark("interrupted")

    def end_background_catches(self) -> None:
        """End the session's waiting catches. The turn has gone on, so nobody would read what they took."""
        with self._ledger.journal.read() as ledger_tx:
            seats = [binding.seat for binding in own_bindings(ledger_tx, self._session.id)]
        for seat in seats:
            with suppress(*ACCESS_ERRORS):
                journal = self._ledger.square_journal(seat.location)
                with journal.read() as tx:
                    lease = facts.lease(tx, seat.participant)
                if lease is not None and lease.lease_id.startswith(IN_SESSION):
                    with journal.write() as tx:
                        facts.remove_lease(tx, seat.participant, lease.lease_id)
                        tx.ring(topics.inbox(seat.participant))
