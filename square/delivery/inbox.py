"""A session's mail, which is the says that it has yet to see, and what may be done with each.

Mail is read afresh every time, from the says without a receipt and the ledger's record of attempts.
No position is kept between reads, so a say that was skipped once is never forgotten.
"""

from msgspec import Struct
from msgspec.structs import replace

from journal import Transaction
from journal.common.durations import backoff
from projections import host
from projections import square as facts
from projections.host.model import RETENTION_MS, Binding, Evidence, Seat
from projections.square.model import CatchLease, DirectedFilter, DirectedHead, Time, name_key
from square.delivery.ledger import Ledger
from square.delivery.ownership import is_in_force
from square.reading import presence, reservations

_FIRST_RETRY_MS = 5000
_LONGEST_RETRY_MS = 300_000


class Mail(Struct, frozen=True):
    """A say that a session has yet to see, without its text."""

    binding: Binding
    say: DirectedHead
    wake: Evidence | None = None
    presentation: Evidence | None = None
    """The latest attempt to show it in this session."""
    catch_until: Time | None = None
    """If a catch will take this say or is writing it out, when its lease or reservation expires."""

    @property
    def key(self) -> tuple[Seat, int]:
        """Its identity: the seat that it is for, and the index of its say."""
        return self.binding.seat, self.say.index

    @property
    def was_shown(self) -> bool:
        """Whether the session was shown it, although it was cut short or its receipt could not be written."""
        return self.presentation is not None and self.presentation.outcome in ("presented", "clipped")

    @property
    def is_cancelled(self) -> bool:
        """Whether the user has interrupted the session since it was said."""
        return self.say.index <= self.binding.cancelled_through

    def may_wake(self, now: int) -> bool:
        """Return whether a sender may wake the session for this. One that may have worked is not repeated.

        Evidence is forgotten after a week, so an older say wakes nobody.
        """
        is_untried = self.wake is None or self.wake.outcome in ("failed", "released")
        is_recent = self.say.at > now - RETENTION_MS
        return is_untried and is_recent and not self.was_shown and not self.is_cancelled


def retry_at(attempt: Evidence | None) -> int:
    """Return when a failed attempt is retried. The wait doubles with each failure, so retries never spin."""
    if attempt is None or attempt.outcome != "failed":
        return 0
    return attempt.at + int(backoff(_FIRST_RETRY_MS, attempt.attempt, longest=_LONGEST_RETRY_MS))


def mail_of(ledger: Ledger, tx: Transaction, binding: Binding) -> list[Mail]:
    """Return all of a binding's mail, oldest first, from one snapshot of its square."""
    name = binding.seat.participant
    unseen = DirectedFilter(after=binding.after, unseen_only=True)
    says = [say for page in facts.walk_directed(tx, name, unseen) for say in page]
    if not says or not is_in_force(tx, binding):
        return []
    lease = facts.lease(tx, name)
    lease_end = None
    if lease is not None and presence.is_lease_fresh(lease, facts.lease_time(tx), ledger.timings):
        lease_end = min(lease.expires_at, lease.heartbeat_at + ledger.timings.watch_stale_ms + 1)

    with ledger.journal.read() as ledger_tx:
        known = host.evidence(ledger_tx, binding.seat, says[0].index)
        for key, found in known.items():
            if found.outcome == "dispatching" and not ledger.is_claimed(ledger_tx, "host.wake", found.claim):
                known[key] = replace(found, outcome="unknown", message="its sender died or stalled")

    mail, reserved = [], reservations.reserved(tx, name)
    for say in says:
        shown = known.get((say.index, "presentation"))
        if shown is not None and shown.session_id != binding.session_id:
            shown = None
        catch_until = lease_end if lease is not None and _will_take(lease, say) else reserved.get(say.index)
        mail.append(Mail(binding, say, known.get((say.index, "wake")), shown, catch_until))
    return mail


def _will_take(lease: CatchLease, say: DirectedHead) -> bool:
    only = lease.filter
    if only is None:
        return True
    from_sender = only.participants is None or name_key(say.actor) in map(name_key, only.participants)
    return from_sender and (only.mention is None or say.route != "attention")
