"""Walking the log to find what was changed or lost. The doctor and every kind of copy share this."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from journal.core.envelope import Envelope
from journal.core.log import EventQuery, read_envelopes
from journal.core.pruning import Gaps, Range, pruned_ranges
from journal.core.store import Session
from journal.core.transaction import Transaction
from journal.errors import Damaged
from journal.maintenance.progress import Progress, silently, tracked


class Problem(msgspec.Struct, frozen=True, omit_defaults=True):
    """Something stored that is not what was written, or does not follow from it."""

    message: str
    position: int = 0
    """Where in the log it starts; 0 if it is elsewhere."""
    through: int = 0
    """For missing events, the position of the last."""
    table: str | None = None
    key: dict[str, Any] | None = None

    def __str__(self) -> str:
        return self.message


def check_log(tx: Transaction, progress: Progress = silently) -> Iterator[Problem]:
    """Yield each event that is changed or missing, in order."""
    findings = tracked(scan_log(tx.session, tx.position), "checking the log", tx.position, progress)
    return (found for found in findings if isinstance(found, Problem))


def intact_events(
    session: Session, head: int, *, through: int | None = None, pruned: Iterable[Range] | None = None
) -> Iterator[Envelope]:
    """Like `scan_log`, but raise `Damaged` at the first problem."""
    for found in scan_log(session, head, through=through, pruned=pruned):
        if isinstance(found, Problem):
            raise Damaged(f"{found}: restore a backup, or save what comes before it with `journal salvage`")
        yield found


def scan_log(
    session: Session, head: int, *, through: int | None = None, pruned: Iterable[Range] | None = None
) -> Iterator[Envelope | Problem]:
    """Yield each intact event, and a problem in place of each that is not.

    `head` is the last position that was given out. `pruned` replaces the ranges that the log lists as pruned.
    """
    gaps = Gaps(pruned_ranges(session) if pruned is None else pruned)
    seen = 0
    try:
        for position, envelope in _rows(session, through):
            if position <= seen:
                raise Damaged("they are out of order")
            if position > seen + 1:
                yield from map(_missing, gaps.lost(seen + 1, min(position - 1, head)))
            if envelope is None or not envelope.intact:
                yield Problem(f"the event at position {position} was changed", position)
            elif position > head:
                yield Problem(f"the event at position {position} was never committed", position)
            else:
                yield envelope
            seen = position
    except Damaged:
        yield Problem(f"the events from position {seen + 1} on cannot be read", seen + 1)
    else:
        yield from map(_missing, gaps.lost(seen + 1, head if through is None else through))


def _rows(session: Session, through: int | None) -> Iterator[tuple[int, Envelope | None]]:
    """Yield each row's position, with `None` for a row that the driver refuses, such as bad UTF-8."""
    position = 0
    while True:
        try:
            for envelope in read_envelopes(session, EventQuery(position, through)):
                position = envelope.position
                yield position, envelope
            return
        except Damaged:
            [(position,)] = session.execute(
                "SELECT min(position) FROM events WHERE position > ?", (position,)
            )
            if position is None or (through is not None and position > through):
                return
            yield position, _read_one(session, position)


def _read_one(session: Session, position: int) -> Envelope | None:
    """Read one row by itself, since a page of rows may be refused for the fault of a later one."""
    with suppress(Damaged):
        return next(read_envelopes(session, EventQuery(position - 1, position)), None)
    return None


def _missing(lost: Range) -> Problem:
    first, last = lost
    which = f"event at position {first} is" if first == last else f"events at positions {first} to {last} are"
    return Problem(f"the {which} missing", first, last)
