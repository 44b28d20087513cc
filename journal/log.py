"""Reading the table `events`, a page at a time."""

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from journal.envelope import Record, checksum
from journal.errors import Damaged
from journal.events import EventTypes
from journal.store import Row, Session

COLUMNS = "position, txn, stream, version, type, shape, at, data, checksum"

PAGE_EVENTS = 1000
PAGE_CHARACTERS = 8 << 20


class Selection(NamedTuple):
    """Which events to read. It doubles as the cursor of a reader that pages."""

    after: int = 0
    through: int | None = None
    stream: str | None = None
    stream_prefix: str | None = None
    tags: tuple[str, ...] | None = None
    after_version: int = 0

    def query(self) -> tuple[str, list[object]]:
        # In one stream, versions are in the order of positions, and the index has them ready.
        order, position = ("position", "position") if self.stream is None else ("version", "position + 0")
        conditions = [f"{position} > ?"]
        parameters: list[object] = [self.after]
        if self.through is not None:
            conditions.append(f"{position} <= ?")
            parameters.append(self.through)
        if self.stream is not None:
            conditions.append("stream = ? AND version > ?")
            parameters += (self.stream, self.after_version)
        if self.stream_prefix:
            conditions.append(f"substr(stream, 1, {len(self.stream_prefix)}) = ?")
            parameters.append(self.stream_prefix)
        if self.tags is not None:
            conditions.append(f"type IN ({', '.join('?' * len(self.tags)) or 'NULL'})")
            parameters += self.tags
        where = " AND ".join(conditions)
        return f"SELECT {COLUMNS} FROM events WHERE {where} ORDER BY {order} LIMIT {PAGE_EVENTS}", parameters


def read_page(session: Session, selection: Selection) -> tuple[list[Row], Selection | None]:
    """Return the next rows, and the selection that continues after them unless they were the last."""
    page: list[Row] = []
    characters = 0
    with closing(session.scan(*selection.query())) as rows:
        for row in rows:
            page.append(row)
            characters += len(row[7]) if type(row[7]) is str else 0
            if characters > PAGE_CHARACTERS:
                break
    if len(page) < PAGE_EVENTS and characters <= PAGE_CHARACTERS:
        return page, None
    return page, selection._replace(after=page[-1][0], after_version=page[-1][3])


def decode_page(page: list[Row], types: EventTypes) -> Iterator[Record]:
    """Check and decode rows one by one, so that a reader gets every event before a bad one."""
    for position, transaction, stream, version, tag, shape, at, data, stored in page:
        if checksum(position, transaction, stream, version, tag, shape, at, data) != stored:
            raise Damaged(
                f"the event at position {position} was changed after it was written: run `journal doctor`"
            )
        yield Record(
            position, transaction, stream, version, tag, at, types.decode(position, tag, shape, data)
        )
