"""The items that steps write to a run's named streams.

They are kept beside the run's own events, so a replay never reads them. An event holds a batch of items and
the offset of its last, which a binary search over the versions finds. So they need no table.
"""

from bisect import bisect_right
from collections.abc import Iterator
from hashlib import blake2b

from journal import Transaction
from projections.flows.events import StreamMarked, StreamWritten

_PAGE_BATCHES = 256
_PAGE_BYTES = 1 << 20


def prefix_of(run: str) -> str:
    """Return what the names of all of a run's streams of items and of marks begin with."""
    return f"run-stream/{run}/"


def items_stream(run: str, name: str) -> str:
    """Return the journal's stream for a run's stream of this name. It is also the topic of its readers."""
    return prefix_of(run) + _key(name)


def marks_stream(run: str, name: str, step: str) -> str:
    """Return the journal's stream that says how far one step has got in a run's stream."""
    return f"{items_stream(run, name)}-{_key(step)}"


def names(tx: Transaction, run: str) -> Iterator[str]:
    """Yield the name of each of a run's streams, with one index lookup for each."""
    sql = "SELECT stream FROM events WHERE stream > ? AND stream < ? ORDER BY stream LIMIT 1"
    after = prefix = prefix_of(run)
    while rows := tx.execute(sql, (after, f"{prefix}g")):
        stream = rows[0][0]
        first = tx.event(stream, 1)
        # The id of another run may begin with this one's and a slash.
        if first and isinstance(first.event, StreamWritten) and items_stream(run, first.event.name) == stream:
            yield first.event.name
            stream += "-g"  # Past its marks.
        after = stream


def last_offset(tx: Transaction, stream: str) -> int:
    """Return how many items a stream holds."""
    return _offset_at(tx, stream, tx.version(stream))


def version_before(tx: Transaction, stream: str, offset: int) -> int:
    """Return the version of the last batch that holds nothing after an offset."""
    versions = range(1, tx.version(stream) + 1)
    return bisect_right(versions, offset, key=lambda version: _offset_at(tx, stream, version))


def page(tx: Transaction, stream: str, after_version: int) -> list[StreamWritten]:
    """Return the next few batches."""
    batches: list[StreamWritten] = []
    size = 0
    for record in tx.stream(stream, after_version):
        assert isinstance(record.event, StreamWritten)
        batches.append(record.event)
        size += len(record.event.items)
        if size >= _PAGE_BYTES or len(batches) == _PAGE_BATCHES:
            break
    return batches


def last_mark(tx: Transaction, stream: str) -> StreamMarked | None:
    """Return how far a step has got, if it has written anything."""
    record = tx.event(stream, tx.version(stream))
    return record.event if record and isinstance(record.event, StreamMarked) else None


def _offset_at(tx: Transaction, stream: str, version: int) -> int:
    record = tx.event(stream, version)
    return record.event.through if record and isinstance(record.event, StreamWritten) else 0


def _key(text: str) -> str:
    return blake2b(text.encode(), digest_size=12).hexdigest()
