"""Families: runs that links join, in either direction. No run refers to one outside its family."""

from collections.abc import Iterator
from typing import NamedTuple

from journal import Transaction
from projections.flows import links, runs
from projections.flows.events import Status, cache_stream, stream_of
from projections.flows.runs import Run

ENDED = tuple(status for status in Status if status.ended)


class Ended(NamedTuple):
    """A run that has ended, as a search for families meets it."""

    position: int
    id: str
    parent: str | None


def count_ended(tx: Transaction, by: int) -> int:
    """Return how many runs had ended by a time."""
    sql = "SELECT count(*) FROM flow_runs WHERE status = ? AND updated_at <= ?"
    return sum(tx.execute(sql, (status.value, by))[0][0] for status in ENDED)


def ended(tx: Transaction, status: Status, by: int, *, after: int, limit: int) -> list[Ended]:
    """Return the runs that had ended so by a time, oldest first, from after a position."""
    sql = (
        "SELECT position, id, parent FROM flow_runs WHERE status = ? AND position > ? AND updated_at <= ? "
        "ORDER BY position LIMIT ?"
    )
    return [Ended(*row) for row in tx.execute(sql, (status.value, after, by, limit))]


def members(tx: Transaction, id: str) -> Iterator[Run]:
    """Yield a run and all of its relatives."""
    pending, seen = [id], {id}
    while pending:
        if run := runs.find(tx, pending.pop()):
            yield run
            unseen = {*links.children(tx, run.id), *links.parents(tx, run.id)} - seen
            seen |= unseen
            pending += sorted(unseen)


def streams_of(tx: Transaction, id: str) -> list[str]:
    """Return a run's own stream, and those of the cache entries that it keeps to itself."""
    prefix = cache_stream("", id)
    sql = "SELECT DISTINCT stream FROM events WHERE stream > ? AND stream < ?"
    found = tx.execute(sql, (prefix, f"{prefix}~"))  # Keys are hexadecimal.
    # The entries of a run `a/b` begin like those of a run `a`.
    return [stream_of(id), *(stream for (stream,) in found if "/" not in stream.removeprefix(prefix))]
