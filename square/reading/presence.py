"""Where a participant is in the conversation. Three measures differ on purpose.

The *cursor* is how far they have missed nothing. It stops before the first say for them, since their
latest join, that they have not seen, and passes over whatever was not for them. All that is for them
beyond it is *unread*, even a say that they have picked out since. *Pending* says are just the unseen
ones. The *anchor* is the last say or done that they were demonstrably there for: they acted, or took
a receipt, at it or later.
"""

from typing import Literal

from journal import Transaction
from projections import square as facts
from projections.square.model import (
    VISIBLE_KINDS,
    Act,
    ActivityFilter,
    CatchLease,
    DirectedFilter,
    DirectedHead,
    ParticipantFact,
    name_key,
)
from square.admission import is_capped
from square.limits import Timings
from square.results import Activity, activity_of


def cursor(tx: Transaction, fact: ParticipantFact) -> int:
    """Return the index up to which a participant has missed nothing, or -1."""
    hole = _first_unseen(tx, fact)
    passed = ActivityFilter(
        after=fact.last_join_index, before=hole.index if hole else None, kinds=VISIBLE_KINDS, has_actor=True
    )
    last = facts.activity_heads(tx, passed, newest=True, limit=1).items
    return last[0].index if last else fact.last_join_index


def unread_count(tx: Transaction, fact: ParticipantFact) -> int:
    """Count the says for a participant that lie beyond their cursor."""
    hole = _first_unseen(tx, fact)
    return 0 if hole is None else fact.directed_count - hole.ordinal + 1


def latest_unread(tx: Transaction, fact: ParticipantFact, limit: int) -> list[DirectedHead]:
    """Return the last of the says beyond a participant's cursor."""
    hole = _first_unseen(tx, fact)
    if hole is None:
        return []
    return facts.directed(tx, fact.name, DirectedFilter(after=hole.index - 1), newest=True, limit=limit).items


def anchor(tx: Transaction, fact: ParticipantFact) -> int:
    """Return the last say or done that a participant was there for since their latest join, or -1."""
    evidence = facts.activity_head(tx, max(fact.last_index, facts.receipt_facts(tx, fact.name).latest_index))
    if fact.last_join_index < 0 or evidence is None or evidence.last_public < fact.last_join_index:
        return -1
    return evidence.last_public


def ending(tx: Transaction, fact: ParticipantFact) -> Literal["capped", "quorum"] | None:
    """Return why the conversation is over for a participant: no says left, or every peer gone."""
    if is_capped(facts.header(tx), fact):
        return "capped"
    count = facts.headcount(tx)
    peers = count.known - 1
    return "quorum" if peers > 0 and count.done - fact.done == peers else None


def is_fresh(lease: CatchLease | None, now: int, timings: Timings) -> bool:
    """Return whether a lease shows that its catch is still waiting."""
    return lease is not None and lease.expires_at > now and now - lease.heartbeat_at <= timings.watch_stale_ms


def perceive(tx: Transaction, act: Act, viewer: str | None) -> Activity:
    """Return an activity as a viewer sees it in passing: a say that was not for them has no body."""
    if act.kind != "say":
        return activity_of(act, "full")
    concerned = viewer is not None and (
        name_key(viewer) == name_key(act.actor or "") or facts.directed_at(tx, viewer, act.index)
    )
    return activity_of(act, "full" if concerned else "presence")


def _first_unseen(tx: Transaction, fact: ParticipantFact) -> DirectedHead | None:
    if fact.unseen_count == 0:
        return None
    which = DirectedFilter(after=fact.last_join_index, unseen_only=True)
    return next(iter(facts.directed(tx, fact.name, which, limit=1).items), None)
