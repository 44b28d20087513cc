"""Measuring what takes the space in a journal."""

from collections import Counter

import msgspec

from journal.journal import Journal
from journal.maintenance.progress import Progress, silently

LARGEST_STREAMS = 10

_STRIDE = 100_000
_SIZE = "count(*), CAST(sum(octet_length(data)) AS BIGINT)"


class Usage(msgspec.Struct, frozen=True):
    """The rows of a table, or the events of a type or a stream, and the bytes that they take."""

    name: str
    count: int
    bytes: int


class Stats(msgspec.Struct, frozen=True):
    """One snapshot's sizes, largest first. Tables count their indexes; events count their data alone."""

    position: int
    events: int
    bytes: int
    free_bytes: int
    """The part of `bytes` that holds nothing, and that `Journal.compact` would give back."""
    tables: list[Usage]
    types: list[Usage]
    largest_streams: list[Usage]


def stats(journal: Journal, *, progress: Progress = silently) -> Stats:
    """Measure a journal. It is only read."""
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    with journal.read() as tx:
        after = 0
        while first := tx.execute("SELECT min(position) FROM events WHERE position > ?", (after,))[0][0]:
            after = min(first + _STRIDE, max(first, tx.position))
            sql = f"SELECT type, {_SIZE} FROM events WHERE position BETWEEN ? AND ? GROUP BY type"
            for tag, count, size in tx.execute(sql, (first, after)):
                counts[tag] += count
                sizes[tag] += size
            progress("measuring", min(after, tx.position), tx.position)
        streams = tx.execute(
            f"SELECT stream, {_SIZE} FROM events GROUP BY stream ORDER BY 3 DESC, 1 LIMIT {LARGEST_STREAMS}"
        )
        space = tx.session.space()
        tables = [
            Usage(name, tx.session.execute(f"SELECT count(*) FROM {_quoted(name)}")[0][0], size)
            for name, size in Counter(space.tables).most_common()
        ]
        types = [Usage(tag, counts[tag], size) for tag, size in sizes.most_common()]
        largest = [Usage(*row) for row in streams]
        return Stats(tx.position, counts.total(), space.total, space.free, tables, types, largest)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
