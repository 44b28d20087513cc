"""Catching: taking the says that reached you. They are chosen and marked as seen in one transaction."""

from collections.abc import Callable, Collection
from typing import Literal, TypeAlias

from msgspec import Struct

from journal import Transaction, WriteTransaction
from projections import square as facts
from projections.square.model import DirectedFilter, ParticipantFact
from square.errors import invalid
from square.limits import DEFAULT_PAGE, MAX_PAGE, check_count
from square.reading import presence, reservations
from square.results import Activity, Caught, activity_of
from square.rules import roster
from square.rules.names import activity_id, parse_id

Outcome: TypeAlias = Literal["caught", "empty-now", "capped", "quorum", "stale", "replaced"]
CatchEnding: TypeAlias = tuple[Outcome, Caught]


class Wanted(Struct, frozen=True, kw_only=True):
    """Which says to catch: one by its id, or a page of the unseen ones that pass the filters."""

    id: str | None = None
    from_: tuple[str, ...] | None = None
    mention: bool | None = None
    """Only those that mention the viewer, answer them or ring the bell."""
    limit: int | None = None

    @property
    def filter(self) -> DirectedFilter:
        """The unseen says that this asks for."""
        return DirectedFilter(unseen_only=True, senders=self.from_, addressed_only=bool(self.mention))


Take: TypeAlias = Callable[[WriteTransaction, str, Wanted], Caught]
"""How a catch takes its says: `catch`, or the `take` of a `Handover`."""


def checked_viewer(tx: Transaction, name: str, wanted: Wanted, *, waits: bool = False) -> ParticipantFact:
    """Return the viewer, who need not be standing, and refuse options that do not fit together."""
    viewer = roster.require_known(tx, name)
    if wanted.limit is not None:
        check_count(wanted.limit, "limit", most=MAX_PAGE)
    if wanted.id is not None and (waits or wanted != Wanted(id=wanted.id)):
        raise invalid("an id names one activity: leave out idle, from, mention and limit")
    return viewer


def has_mail(tx: Transaction, viewer: ParticipantFact, wanted: Wanted) -> bool:
    """Return whether a catch would find something."""
    return viewer.unseen_count > 0 and bool(_unreserved(tx, viewer, wanted, 1))


def catch(tx: WriteTransaction, name: str, wanted: Wanted) -> Caught:
    """Return the oldest matching says, even from before the viewer last joined, and mark them seen."""
    viewer = checked_viewer(tx, name, wanted)
    says = choose(tx, viewer, wanted)
    facts.mark_seen(tx, viewer.name, [say.index for say in says], tx.now)
    return result(tx, name, wanted, says)


def choose(tx: Transaction, viewer: ParticipantFact, wanted: Wanted) -> tuple[Activity, ...]:
    """Return the says that a catch would take."""
    if wanted.id is None:
        indexes = _unreserved(tx, viewer, wanted, wanted.limit or DEFAULT_PAGE)
    else:
        indexes = [_index_said_to(tx, viewer, wanted.id)]
    return tuple(activity_of(act, "full") for act in facts.activities(tx, indexes))


def result(
    tx: Transaction,
    name: str,
    wanted: Wanted,
    says: tuple[Activity, ...] = (),
    *,
    idle_expired: bool = False,
    as_if_seen: Collection[int] = (),
) -> Caught:
    """Return the result of a catch that took these says, with the viewer's cursor and what remains.

    `as_if_seen` has the indexes of those that have yet to get their receipts.
    """
    cursor = presence.cursor(tx, roster.require_known(tx, name), as_if_seen)
    remaining = facts.directed_count(tx, name, wanted.filter) - len(as_if_seen)
    return Caught(says, None if cursor < 0 else activity_id(cursor), remaining, idle_expired)


def _unreserved(tx: Transaction, viewer: ParticipantFact, wanted: Wanted, limit: int) -> list[int]:
    """Return the indexes of the oldest matching says that no other catch is writing out."""
    reserved = reservations.reserved(tx, viewer.name)
    says = facts.directed(tx, viewer.name, wanted.filter, limit=limit + len(reserved)).items
    return [say.index for say in says if say.index not in reserved][:limit]


def _index_said_to(tx: Transaction, viewer: ParticipantFact, id: str) -> int:
    index = parse_id(id)
    if facts.directed_at(tx, viewer.name, index) is None:
        exists = facts.activity_head(tx, index) is not None
        raise invalid(
            f"{id} was not said to @{viewer.name}: read it in the history"
            if exists
            else f"there is no {id}: check the id",
            reason="not_addressed",
            activity_id=id,
            activity_exists=exists,
        )
    return index
