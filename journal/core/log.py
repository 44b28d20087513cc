"""Reading the table `events`, a page at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from journal.core.codec import check_text
from journal.core.envelope import Envelope, Record, checksum
from journal.core.events import Event, EventTypes
from journal.core.store import Row, Session
from journal.errors import Damaged

COLUMNS = "position, txn, stream, version, type, shape, at, data, checksum"
INSERT_EVENT = f"INSERT INTO events ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"

PAGE_EVENTS = 1000
PAGE_CHARACTERS = 8 << 20

_STREAM_PAGE = (
    f"SELECT {COLUMNS} FROM events WHERE stream = ? AND version > ? ORDER BY version LIMIT {PAGE_EVENTS}"
)


class EventQuery(NamedTuple):
    """Which events to read. It doubles as the cursor of a reader that pages."""

    after: int = 0
    through: int | None = None
    stream: str | None = None
    stream_prefix: str | None = None
    tags: tuple[str, ...] | None = None
    last_seen: int = 0
    """The position of the last event that the reader got, which says where in `stream` to go on."""

    def page_sql(self) -> tuple[str, list[object]]:
        """Return the SQL for the next page, and its parameters."""
        # In one stream, versions are in the order of positions, and the index has them ready.
        order, position = ("position", "position") if self.stream is None else ("version", "position + 0")
        conditions = [f"{position} > ?"]
        parameters: list[object] = [self.after]
        if self.through is not None:
            conditions.append(f"{position} <= ?")
            parameters.append(self.through)
        if self.stream is not None:
            # If that event has been pruned, the stream's versions have started again.
            conditions.append(
                "stream = ? AND version > coalesce((SELECT version FROM events WHERE position = ?), 0)"
            )
            parameters += (self.stream, self.last_seen)
        if self.stream_prefix:
            conditions.append(f"substr(stream, 1, {len(self.stream_prefix)}) = ?")
            parameters.append(self.stream_prefix)
        if self.tags is not None:
            conditions.append(f"type IN ({', '.join('?' * len(self.tags)) or 'NULL'})")
            parameters += self.tags
        where = " AND ".join(conditions)
        return f"SELECT {COLUMNS} FROM events WHERE {where} ORDER BY {order} LIMIT {PAGE_EVENTS}", parameters


def checked_query(
    known: EventTypes,
    after: int,
    through: int | None,
    stream: str | None,
    stream_prefix: str | None,
    types: Iterable[type[Event] | str] | None,
) -> EventQuery:
    """Check a reader's filters, and register the event classes that they name."""
    tags = None
    if types is not None:
        wanted = [types] if isinstance(types, str | type) else list(types)
        known.add(kind for kind in wanted if not isinstance(kind, str))
        tags = tuple(kind if isinstance(kind, str) else kind.__tag__ for kind in wanted)
    for text in (stream, stream_prefix, *(tags or ())):
        check_text(text or "", "the filter")
    return EventQuery(after, through, stream, stream_prefix, tags)


def read_envelopes(session: Session, first: EventQuery) -> Iterator[Envelope]:
    """Yield events as they are stored, whether or not they are intact."""
    query: EventQuery | None = first
    while query is not None:
        page, query = read_page(session, query)
        yield from map(Envelope._make, page)


def read_page(session: Session, query: EventQuery) -> tuple[list[Row], EventQuery | None]:
    """Return the next rows, and the query that continues after them unless they were the last."""
    page, more = _fill_page(session, *query.page_sql())
    if not more:
        return page, None
    last = page[-1][0]
    if last <= query.after:
        raise Damaged(f"the events after position {query.after} are out of order: run `journal doctor`")
    return page, query._replace(after=last, last_seen=last)


def read_stream_page(session: Session, stream: str, after_version: int) -> tuple[list[Row], bool]:
    """Return the next rows of one stream, and whether more may follow."""
    page, more = _fill_page(session, _STREAM_PAGE, (stream, after_version))
    if more and page[-1][3] <= after_version:
        raise Damaged(f"the events of stream {stream!r} are out of order: run `journal doctor`")
    return page, more


def _fill_page(session: Session, sql: str, parameters: Sequence[object]) -> tuple[list[Row], bool]:
    page: list[Row] = []
    room = PAGE_CHARACTERS
    try:
        with closing(session.scan(sql, parameters)) as rows:
            for row in rows:
                page.append(row)
                room -= len(row[7])
                if room < 0:
                    return page, True
    except TypeError:  # A damaged row's data is not text. Its checksum will report that.
        return page, True
    except Damaged:
        if not page:  # Otherwise the reader gets these first, and the next page raises.
            raise
        return page, True
    return page, len(page) == PAGE_EVENTS


def decode_page(page: list[Row], types: EventTypes) -> Iterator[Record]:
    """Check and decode rows one by one, so that a reader gets every event before a bad one."""
    decode = types.decode
    for position, transaction, stream, version, tag, shape, at, data, stored in page:
        if checksum(position, transaction, stream, version, tag, shape, at, data) != stored:
            raise Damaged(
                f"the event at position {position} was changed after it was written: run `journal doctor`"
            )
        yield Record(position, transaction, stream, version, tag, at, decode(position, tag, shape, data))
