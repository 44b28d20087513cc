"""Building a square, joining and leaving it, and listening to a name or ignoring it.

Like `express` and `catch`, each is a function of a write transaction: it reads facts, decides,
appends and rings. It refuses before it writes, so a caller may catch the refusal and carry on.
"""

from typing import Literal

from journal import WriteTransaction
from projections import square as facts
from projections.square.model import Act, Context, Kind
from square.errors import SquareError, invalid
from square.limits import MAX_LISTENS
from square.results import Acted, Activity, Entered, activity_of
from square.rules import roster, topics


def build(
    tx: WriteTransaction, context: Context, *, cap: int | None, throttle: int | None, force: bool = False
) -> None:
    """Start an empty square. With `force` it replaces one, and touches nothing else in the journal."""
    if facts.is_built(tx) and not force:
        raise SquareError(
            "conflict",
            "this journal holds a square already: use Square.open, or force=True (--force) to start afresh",
        )
    facts.reset(tx, context, hard_cap=cap, throttle=throttle)
    tx.ring(topics.ACTIVITY, topics.EVERYONE)


def join(tx: WriteTransaction, name: str, *, takeover: bool = False) -> Entered:
    """Join under a name. If it is standing already, do nothing, or with `takeover` leave and rejoin."""
    fact = roster.look_up(tx, name)
    name = name if fact is None else fact.name
    kind: Literal["joined", "reconnected", "taken-over"] = "joined"
    if fact is not None and fact.joined:
        kind = "taken-over" if takeover else "reconnected"
    if kind == "taken-over":
        land_activity(tx, "done", name)
        if lease := facts.lease(tx, name):
            facts.remove_lease(tx, name, lease.lease_id)  # Or its catch would take the newcomer's mail.
        tx.ring(topics.inbox(name))
    landed = None if kind == "reconnected" else land_activity(tx, "join", name)
    count = facts.headcount(tx)
    return Entered(name, landed, kind, count.standing + count.done)


def join_implicitly(tx: WriteTransaction, name: str) -> Literal["joined", "active", "done"]:
    """Join a name automatically, unless it has chosen to leave, and return its state."""
    fact = roster.look_up(tx, name)
    if fact is not None and fact.done:
        return "done"
    return "joined" if join(tx, name).activity else "active"


def done(tx: WriteTransaction, name: str, body: str = "") -> Acted:
    """Leave. Whom the participant listened to is forgotten; whom they ignored is not."""
    refuse_done_body(body)
    landed = land_activity(tx, "done", roster.standing_name(tx, name))
    count = facts.headcount(tx)
    if count.known - count.done <= 1:
        tx.ring(topics.EVERYONE)
    return Acted(landed)


def refuse_done_body(body: str) -> None:
    """Refuse a body for `done`, which would reach nobody."""
    if body:
        raise invalid("done carries no words: express them first, then leave", reason="invalid_done_body")


def set_attention(tx: WriteTransaction, name: str, kind: Literal["listen", "ignore"], target: str) -> Acted:
    """Listen to a name or ignore it, whether or not anyone has it yet."""
    actor = roster.require_actor(tx, name)
    roster.look_up(tx, target)
    roster.require_standing(actor)
    current = facts.relation(tx, actor.name, target)
    if current is not None and current.kind == kind:
        return Acted(None)
    if kind == "listen" and sum(fact.kind == kind for fact in facts.attention(tx, name)) >= MAX_LISTENS:
        raise invalid(f"@{actor.name} listens to {MAX_LISTENS} names, the most allowed: unlisten one first")
    return Acted(land_activity(tx, kind, actor.name, target=target))


def unlisten(tx: WriteTransaction, name: str, target: str) -> bool:
    """Stop listening to a name, and return whether that changed anything."""
    actor = roster.standing_name(tx, name)
    roster.look_up(tx, target)
    current = facts.relation(tx, actor, target)
    if current is None or current.kind != "listen":
        return False
    facts.land(tx, Act("unlisten", actor, tx.now, target=target))
    tx.ring(topics.ACTIVITY)
    return True


def land_activity(
    tx: WriteTransaction, kind: Kind, actor: str, *, body: str | None = None, target: str | None = None
) -> Activity:
    """Record any activity but a say, and ring those who follow the square."""
    tx.ring(topics.ACTIVITY)
    return activity_of(facts.land(tx, Act(kind, actor, tx.now, body=body, target=target)))
