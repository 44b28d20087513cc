"""Appending to the square. These keep the log well formed. The `square` package decides who may do what."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from journal import Unstorable, WriteTransaction
from projections.square.activity_index import activity_head
from projections.square.events import STREAM, Built, RoutesChanged, Seen, event_of
from projections.square.head import header
from projections.square.leases import clear_leases
from projections.square.model import MAX_INDEX, Act, Context, Route, Time
from projections.square.participant_index import owner_of
from projections.square.receipt_index import receipt_of
from projections.square.route_index import routes_by_slot
from projections.square.text import escape


def reset(tx: WriteTransaction, context: Context, *, hard_cap: int | None, throttle: int | None) -> None:
    """Start an empty square. Earlier events stay in the log, and no longer count."""
    tx.append(STREAM, escape(Built(hard_cap, throttle, context.preamble, context.warmup)))
    clear_leases(tx)


def land(tx: WriteTransaction, act: Act) -> Act:
    """Give an activity the next index, record it, and return it as a reader will see it."""
    index = _next_index(tx)
    if act.reply is not None and not 0 <= act.reply < index:
        raise Unstorable(f"act/{index} cannot answer act/{act.reply}: a reply points backwards")
    if not act.actor and act.kind not in ("hold", "resume"):
        raise Unstorable(f"a {act.kind} needs an actor")
    tx.append(STREAM, event_of(replace(act, index=index)))
    landed = activity_head(tx, index)
    assert landed is not None
    return replace(act, index=index, ordinal=landed.ordinal)


def mark_seen(tx: WriteTransaction, name: str, indexes: Iterable[int], at: Time) -> int:
    """Record the receipts that a participant lacks, and count them. A first receipt's time stands."""
    owner = owner_of(tx, name)
    new = tuple(index for index in dict.fromkeys(indexes) if receipt_of(tx, owner, index) is None)
    if new:
        if min(new) < 0 or max(new) >= _next_index(tx):
            raise Unstorable(f"{name!r} cannot have seen {list(new)}: not all of these have been assigned")
        tx.append(STREAM, Seen(escape(owner), new, at))
    return len(new)


def replace_routes(tx: WriteTransaction, routes: Sequence[Route]) -> bool:
    """Make these the routes, in this order, and say whether that changed anything.

    Only the difference is recorded, so publishing one route among hundreds logs one.
    """
    kept = 0
    removed = []
    for slot, route in routes_by_slot(tx).items():
        if kept < len(routes) and route == routes[kept]:
            kept += 1
        else:
            removed.append(slot)
    if not removed and kept == len(routes):
        return False
    _next_index(tx)
    tx.append(STREAM, RoutesChanged(tuple(removed), escape(tuple(routes[kept:]))))
    return True


def _next_index(tx: WriteTransaction) -> int:
    """Return the next index, unless a counter has reached its end."""
    totals = header(tx)
    if max(totals.next_index, totals.revision) >= MAX_INDEX:
        raise Unstorable("this square has used up its indexes or its revisions: build a new one")
    return totals.next_index
