"""Whom each say reached, fixed when it landed.

`seen` is part of the key, so one b-tree serves as both the record and the inbox: a recipient's
unseen says lie together, however many they have read. The CROSS JOINs keep SQLite from starting at
the other table, where a search could walk a whole history.
"""

from collections.abc import Iterable, Iterator
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from journal import Tables
from journal.core.store import Row
from projections.square.activity_index import activity_head
from projections.square.model import DirectedFilter, DirectedHead, Page, PendingGroup, Recipient, as_time
from projections.square.participant_index import participant
from projections.square.queries import PAGE_SIZE, Reader, one_of, page_of, page_sizes, stored_key, upper_bound
from projections.square.text import unescape

SCHEMA = """
CREATE TABLE square_audience (
    recipient_key TEXT NOT NULL,
    seen BIGINT NOT NULL,
    idx BIGINT NOT NULL,
    route TEXT NOT NULL,
    place BIGINT NOT NULL,
    ordinal BIGINT NOT NULL,
    PRIMARY KEY (recipient_key, seen, idx));
"""

_FROM = "FROM square_audience d CROSS JOIN square_activities a WHERE a.idx = d.idx"


class Entry(Struct):
    """A row of the table: a say reached a recipient, at `place` in its audience, as their `ordinal`th say."""

    recipient: Recipient
    index: int
    place: int
    ordinal: int
    seen: bool = False

    def row(self) -> Row:
        name, route = self.recipient.name, self.recipient.route
        return stored_key(name), int(self.seen), self.index, route, self.place, self.ordinal


def audience(tx: Reader, index: int) -> list[Recipient]:
    """Return whom a say reached: those mentioned, the author it answers, then listeners."""
    rows = tx.execute(
        "SELECT p.name, d.route FROM square_participants p CROSS JOIN square_audience d "
        "WHERE d.recipient_key = p.name_key AND d.seen IN (0, 1) AND d.idx = ? ORDER BY d.place",
        (index,),
    )
    return [Recipient(unescape(name), route) for name, route in rows]


def directed(
    tx: Reader, recipient: str, which: DirectedFilter, *, newest: bool = False, limit: int = PAGE_SIZE
) -> Page[DirectedHead]:
    """Return the oldest or the newest says that reached a recipient and match."""
    found = [
        DirectedHead(index, as_time(at), unescape(actor), route, bool(seen), ordinal)
        for where, parameters in _ranges(recipient, which)
        for index, at, actor, route, seen, ordinal in tx.execute(
            f"SELECT d.idx, a.at, a.actor, d.route, d.seen, d.ordinal {_FROM} AND {where} "
            f"ORDER BY d.idx {'DESC' if newest else 'ASC'} LIMIT ?",
            [*parameters, limit + 1],
        )
    ]
    return page_of(sorted(found, key=attrgetter("index"), reverse=newest), limit, newest)


def walk_directed(
    tx: Reader, recipient: str, which: DirectedFilter, *, newest: bool = False, expected: int = PAGE_SIZE
) -> Iterator[list[DirectedHead]]:
    """Yield every page of `directed`, oldest or newest first. The first holds `expected` says."""
    for limit in page_sizes(expected):
        page = directed(tx, recipient, which, newest=newest, limit=limit)
        yield page.items
        if not page.has_more:
            return
        first, last = page.items[0].index, page.items[-1].index
        which = replace(which, before=first) if newest else replace(which, after=last)


def directed_at(tx: Reader, recipient: str, index: int) -> DirectedHead | None:
    """Return how one say reached a recipient, if it did."""
    return next(iter(directed(tx, recipient, DirectedFilter(index - 1, index + 1)).items), None)


def directed_count(tx: Reader, recipient: str, which: DirectedFilter) -> int:
    """Count the says that reached a recipient and match."""
    if which == DirectedFilter(unseen_only=True):
        known = participant(tx, recipient)
        return 0 if known is None else known.unseen_count
    ranges = _ranges(recipient, which)
    return sum(tx.execute(f"SELECT count(*) {_FROM} AND {where}", values)[0][0] for where, values in ranges)


def pending_audience(tx: Reader, after: int, through: int, limit: int) -> Page[PendingGroup]:
    """Return the oldest says in a range that someone standing has not seen since they last joined.

    `limit` counts says, and each comes with all such recipients, so a bell is never split.
    """
    waiting: dict[int, list[tuple[int, Recipient]]] = {}
    for key, name, joined_at in tx.execute(
        "SELECT name_key, name, last_join_index FROM square_participants WHERE pending_count > 0"
    ):
        for index, place, route in tx.execute(
            "SELECT idx, place, route FROM square_audience "
            "WHERE recipient_key = ? AND seen = 0 AND idx > ? AND idx <= ? ORDER BY idx LIMIT ?",
            (key, max(after, joined_at), through, limit + 1),
        ):
            waiting.setdefault(index, []).append((place, Recipient(unescape(name), route)))
    groups = []
    for index in sorted(waiting)[:limit]:
        say = activity_head(tx, index)
        assert say is not None
        recipients = tuple(recipient for _, recipient in sorted(waiting[index]))
        groups.append(PendingGroup(index, say.at, say.actor or "", recipients))
    return Page(groups, len(waiting) > limit)


def insert_all(tx: Tables, entries: Iterable[Entry]) -> None:
    tx.execute_many("INSERT INTO square_audience VALUES (?, ?, ?, ?, ?, ?)", map(Entry.row, entries))


def mark_seen(tx: Tables, recipient: str, index: int) -> bool:
    """Mark a say as seen by a recipient, and return whether it was unseen."""
    sql = "UPDATE square_audience SET seen = 1 WHERE recipient_key = ? AND seen = 0 AND idx = ? RETURNING idx"
    return bool(tx.execute(sql, (stored_key(recipient), index)))


def _ranges(recipient: str, which: DirectedFilter) -> list[tuple[str, list[object]]]:
    """Return a condition for the unseen says, and another for the seen ones if they are wanted."""
    where = "d.recipient_key = ? AND d.seen = ? AND d.idx > ? AND d.idx < ?"
    senders = {stored_key(name) for name in which.senders or ()}
    if which.senders is not None:
        where += f" AND {one_of('a.actor_key', senders)}"
    if which.addressed_only:
        where += " AND d.route <> 'attention'"
    return [
        (where, [stored_key(recipient), seen, which.after, upper_bound(which.before), *senders])
        for seen in ((0,) if which.unseen_only else (0, 1))
    ]
