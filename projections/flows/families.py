"""Families: runs that links join, in either direction. No run refers to one outside its family."""

from collections.abc import Iterator
from typing import NamedTuple

from journal import Transaction
from journal.core.store import Row
from projections.flows import links, runs
from projections.flows.events import Status, cache_stream, stream_of
from projections.flows.runs import Run

_ENDED = sorted(status.value for status in Status if status.ended)


class Ended(NamedTuple):
    """A run that has ended, as a search for families meets it."""

    status: str
    flow: str
    position: int
    id: str
    parent: str | None


def count_ended(tx: Transaction, by: int) -> int:
    """Return how many runs had ended by a time."""
    sql = "SELECT count(*) FROM flow_runs WHERE status = ? AND updated_at <= ?"
    return sum(tx.execute(sql, (status, by))[0][0] for status in _ENDED)


def ended(tx: Transaction, by: int, *, after: Ended | None, limit: int) -> list[Ended]:
    """Return the next runs that had ended by a time, in the order of the index that lists them."""
    sql = (
        "SELECT status, flow, position, id, parent FROM flow_runs "
        "WHERE (status, flow, position) > (?, ?, ?) AND status <= ? AND updated_at <= ? "
        "ORDER BY status, flow, position LIMIT ?"
    )
    rows: list[Row] = []
    for status in _ENDED:
        start = max((status, "", 0), after[:3] if after else ("", "", 0))
        rows += tx.execute(sql, (*start, status, by, limit - len(rows)))
    return [Ended(*row) for row in rows]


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
