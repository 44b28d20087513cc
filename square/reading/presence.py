"""How far a participant has read. There are four measures, which differ on purpose.

The *cursor* is the last activity before the first say for them, since their latest join, that they
have not seen. Every say for them after the cursor is *unread*, even one that they have since caught by
its id. A say is *pending* only if they have not seen it. The *last witnessed* activity is the last
say or done that they were certainly present for: they acted, or saw a say, at it or later.
"""

from collections.abc import Collection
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


def cursor(tx: Transaction, fact: ParticipantFact, as_if_seen: Collection[int] = ()) -> int:
    """Return the index of the last activity before a participant's first unseen say, or -1."""
    missed = _first_unseen(tx, fact, as_if_seen)
    before = missed.index if missed else None
    passed = ActivityFilter(after=fact.last_join_index, before=before, kinds=VISIBLE_KINDS, has_actor=True)
    last = facts.activity_heads(tx, passed, newest=True, limit=1).items
    return last[0].index if last else fact.last_join_index


def unread_count(tx: Transaction, fact: ParticipantFact) -> int:
    """Count the says for a participant that lie beyond their cursor."""
    missed = _first_unseen(tx, fact)
    return 0 if missed is None else fact.directed_count - missed.ordinal + 1


def latest_unread(tx: Transaction, fact: ParticipantFact, limit: int) -> list[DirectedHead]:
    """Return the last of the says beyond a participant's cursor."""
    missed = _first_unseen(tx, fact)
    if missed is None:
        return []
    unread = DirectedFilter(after=missed.index - 1)
    return facts.directed(tx, fact.name, unread, newest=True, limit=limit).items


def last_witnessed(tx: Transaction, fact: ParticipantFact) -> int:
    """Return the last say or done that a participant was there for since their latest join, or -1."""
    evidence = facts.activity_head(tx, max(fact.last_index, facts.receipt_facts(tx, fact.name).latest_index))
    if fact.last_join_index < 0 or evidence is None or evidence.last_public < fact.last_join_index:
        return -1
    return evidence.last_public


def end_of_conversation(tx: Transaction, fact: ParticipantFact) -> Literal["capped", "quorum"] | None:
    """Return why the conversation is over for a participant: no says left, or every peer gone."""
    if is_capped(facts.header(tx), fact):
        return "capped"
    count = facts.headcount(tx)
    peers = count.known - 1
    return "quorum" if peers > 0 and count.done - fact.done == peers else None


def is_lease_fresh(lease: CatchLease | None, now: int, timings: Timings) -> bool:
    """Return whether a lease shows that its catch is still waiting."""
    if lease is None:
        return False
    # A clock drops fractions of a millisecond, so those of a migrated lease must not outlast it.
    return lease.expires_at // 1 > now and now - lease.heartbeat_at // 1 <= timings.watch_stale_ms


def as_seen_by(tx: Transaction, act: Act, viewer: str | None) -> Activity:
    """Return an activity as a viewer may see it: a say that did not reach them has no body."""
    if act.kind != "say":
        return activity_of(act, "full")
    concerned = viewer is not None and (
        name_key(viewer) == name_key(act.actor or "") or facts.directed_at(tx, viewer, act.index)
    )
    return activity_of(act, "full" if concerned else "presence")


def _first_unseen(
    tx: Transaction, fact: ParticipantFact, as_if_seen: Collection[int] = ()
) -> DirectedHead | None:
    if fact.unseen_count == 0:
        return None
    which = DirectedFilter(after=fact.last_join_index, unseen_only=True)
    says = facts.directed(tx, fact.name, which, limit=1 + len(as_if_seen)).items
    return next((say for say in says if say.index not in as_if_seen), None)
