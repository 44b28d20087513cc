"""Which names belong to agents. A square keeps this itself, so that it is known on every machine.

A *stay* lasts from a join until the name leaves. A mark is for one stay, and so lapses by itself.
"""

from typing import Literal, TypeAlias

from journal import Lease, Transaction, WriteTransaction
from projections import square as facts
from projections.square.model import MAX_INDEX, ActivityHead, ParticipantFact
from projections.square.queries import stored_key

Mark: TypeAlias = Literal["here", "away"]

_KIND = "square.agent"


def stay_of(tx: Transaction, fact: ParticipantFact) -> str:
    """Return an id for a participant's latest stay, which is unique even across rebuilds of the square."""
    return stay_from(tx, facts.activity_head(tx, fact.last_join_index))


def stay_from(tx: Transaction, join: ActivityHead | None) -> str:
    """Return the id of the stay that a join began."""
    return f"{facts.header(tx).built}/{join.index}/{join.at}" if join else ""


def mark_of(tx: Transaction, name: str) -> Mark | None:
    """Return the mark of a name's latest stay. None means that no agent's session has had it."""
    lease = tx.leases(_KIND).get(stored_key(name))
    fact = None if lease is None else facts.participant(tx, name)
    if lease is None or fact is None or lease.holder != stay_of(tx, fact):
        return None
    return "away" if lease.note == "away" else "here"


def is_away(tx: Transaction, name: str) -> bool:
    """Return whether a name's session has ended, and nobody has done anything under the name since."""
    lease, fact = tx.leases(_KIND).get(stored_key(name)), facts.participant(tx, name)
    if lease is None or fact is None or mark_of(tx, name) != "away":
        return False
    latest = max(fact.last_active_at, facts.receipt_facts(tx, fact.name).latest_at or 0)
    catch = facts.lease(tx, name)
    return latest <= lease.renewed_at and (catch is None or catch.heartbeat_at <= lease.renewed_at)


def put_mark(tx: WriteTransaction, name: str, stay: str, mark: Mark) -> None:
    """Mark a name for one stay."""
    tx.leases(_KIND).put(Lease(stored_key(name), stay, tx.now, MAX_INDEX, mark))


def has_marks(tx: Transaction) -> bool:
    """Return whether any agent has ever had a name here."""
    return bool(tx.leases(_KIND).all())
