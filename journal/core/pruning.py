"""Removing whole streams, and the record that tells removed positions from lost ones.

A gap in the positions is damage unless a `Pruned` event lists it. That event is in the log like any
other, so it has a checksum, and travels with every copy and export.

Streams interleave, so a prune may leave millions of gaps. To keep memory flat, the database sorts
the positions, one event lists a bounded number of ranges, and a reader merges those events lazily.
"""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, TypeAlias, TypeVar

import msgspec

from journal.core.envelope import MAX_INTEGER
from journal.core.events import Event
from journal.core.log import EventQuery, read_envelopes
from journal.core.store import Session
from journal.errors import Damaged, Unstorable

T = TypeVar("T")

Range: TypeAlias = tuple[int, int]
"""A first and a last position, both included."""

STREAM = "journal/pruned"
RANGES_PER_EVENT = 10_000

_BATCH = 1000


class Pruned(Event, tag="journal.pruned"):
    """The events at these positions were removed on purpose."""

    positions: list[Range]


class Extent(NamedTuple):
    """How much some streams hold."""

    events: int
    bytes: int
    last_position: int


def extent_of(session: Session, streams: Iterable[str]) -> Extent:
    """Measure what pruning these streams would remove."""
    sql = (  # With `+ 0`, no planner looks for the maximum by walking the whole log backwards.
        "SELECT count(*), CAST(sum(octet_length(data)) AS BIGINT), max(position + 0) "
        "FROM events WHERE stream = ?"
    )
    events = size = last = 0
    for stream in streams:
        [(count, length, position)] = session.execute(sql, (stream,))
        events, size, last = events + count, size + (length or 0), max(last, position or 0)
    return Extent(events, size, last)


def mark_streams(session: Session, streams: Iterable[str]) -> dict[str, int]:
    """List the streams' events in a temporary table for `remove_marked`, and count them by type."""
    session.execute("CREATE TEMPORARY TABLE journal_marked (position BIGINT PRIMARY KEY, type TEXT NOT NULL)")
    for batch in _batches(streams, _BATCH):
        if STREAM in batch:
            raise Unstorable(f"{STREAM} accounts for what is gone, and cannot be pruned: leave it out")
        session.execute_many(
            "INSERT INTO journal_marked SELECT position, type FROM events WHERE stream = ? "
            "ON CONFLICT DO NOTHING",
            [(stream,) for stream in batch],
        )
    return dict(session.execute("SELECT type, count(*) FROM journal_marked GROUP BY type"))


def remove_marked(session: Session) -> Iterator[Pruned]:
    """Delete the marked events, and yield the `Pruned` events that must be appended to record that."""
    for event in pruned_events(_as_ranges(_marked_positions(session))):
        session.execute_many("DELETE FROM events WHERE position BETWEEN ? AND ?", event.positions)
        yield event
    session.execute("DROP TABLE journal_marked")


def pruned_events(ranges: Iterable[Range]) -> Iterator[Pruned]:
    """Yield the events that list these ranges, which must be in order."""
    return map(Pruned, _batches(ranges, RANGES_PER_EVENT))


def pruned_ranges(session: Session) -> Iterator[Range]:
    """Yield, in order, every range that an intact `Pruned` event lists."""

    def ranges_of(first: Range, position: int) -> Iterator[Range]:
        yield first  # The merge asks for more only once it has come this far.
        for envelope in read_envelopes(session, EventQuery(position - 1, position)):
            yield from msgspec.json.decode(envelope.data, type=Pruned).positions[1:]

    sources = []
    # By type, not by stream: the index of streams may be the part of a file that is damaged.
    with suppress(Damaged):
        for envelope in read_envelopes(session, EventQuery(tags=(Pruned.__tag__,))):
            with suppress(msgspec.DecodeError):
                if envelope.intact and (ranges := msgspec.json.decode(envelope.data, type=Pruned).positions):
                    sources.append(ranges_of(ranges[0], envelope.position))
    yield from heapq.merge(*sources)


class Gaps:
    """Tells lost positions from pruned ones. It must be asked about gaps in ascending order."""

    def __init__(self, pruned: Iterable[Range]) -> None:
        self._pruned = iter(pruned)
        self._current = (0, 0)

    def lost(self, first: int, last: int) -> Iterator[Range]:
        """Yield the parts of a gap that no prune accounts for."""
        while first <= last:
            while self._current[1] < first:
                self._current = next(self._pruned, (MAX_INTEGER + 1, MAX_INTEGER + 1))
            start, end = self._current
            if first < start:
                yield first, min(last, start - 1)
            first = end + 1


def _marked_positions(session: Session) -> Iterator[int]:
    sql = f"SELECT position FROM journal_marked WHERE position > ? ORDER BY position LIMIT {_BATCH}"
    after = 0
    while rows := session.execute(sql, (after,)):
        yield from (position for (position,) in rows)
        after = rows[-1][0]


def _as_ranges(positions: Iterator[int]) -> Iterator[Range]:
    first = last = next(positions, 0)
    for position in positions:
        if position > last + 1:
            yield first, last
            first = position
        last = position
    if first:
        yield first, last


def _batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
