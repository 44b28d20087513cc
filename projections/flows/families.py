"""Families: runs that links join, in either direction. No run refers to one outside its family."""

from collections.abc import Iterator
from typing import NamedTuple

from journal import Transaction
from journal.core.store import Row
from projections.flows import links, runs, streams
from projections.flows.events import Status, cache_stream, stream_of
from projections.flows.runs import Run

_ENDED = sorted(status.value for status in Status if status.ended)


class Ended(NamedTuple):
    """A run that has ended, with the columns by which `ended` pages through them."""

    status: str
    flow: str
    started_at: int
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
        "SELECT status, flow, started_at, position, id, parent FROM flow_runs "
        "WHERE (status, flow, started_at, position) > (?, ?, ?, ?) AND status <= ? AND updated_at <= ? "
        "ORDER BY status, flow, started_at, position LIMIT ?"
    )
    rows: list[Row] = []
    for status in _ENDED:
        start = max((status, "", 0, 0), after[:4] if after else ("", "", 0, 0))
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


def started_by(tx: Transaction, run: Run) -> Iterator[Run]:
    """Yield a run, those that it has started, and so on. One that it has only joined is another's."""
    pending = [run]
    while pending:
        yield (member := pending.pop())
        children = (runs.find(tx, child) for child in links.children(tx, member.id))
        pending += (child for child in children if child and child.parent == member.id)


def streams_of(tx: Transaction, id: str) -> list[str]:
    """Return a run's own stream, those of its items, and those of the cache entries that only it uses."""
    return [stream_of(id), *_under(tx, streams.prefix_of(id)), *_under(tx, cache_stream("", id))]


def _under(tx: Transaction, prefix: str) -> list[str]:
    sql = "SELECT DISTINCT stream FROM events WHERE stream > ? AND stream < ?"
    found = tx.execute(sql, (prefix, f"{prefix}~"))  # Keys are hexadecimal.
    # The streams of a run `a/b` begin like those of a run `a`.
    return [stream for (stream,) in found if "/" not in stream.removeprefix(prefix)]
