"""Appending items to a run's stream, and reading them back a page at a time."""

from collections.abc import Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from flowkit.errors import Refused
from flowkit.runs.lookup import existing
from flowkit.runs.topics import ending_topic
from flowkit.values.codec import ValueCodec
from flowkit.values.masking import masked
from journal import Transaction, WriteTransaction
from journal.common.names import name_fault
from journal.common.terminal import counted, one_line
from projections.flows import streams
from projections.flows.events import DECLARED, StreamMarked, StreamValue, StreamWritten
from projections.flows.json_view import JsonView

T = TypeVar("T")

_BYTES_PER_ITEM = 10
"""What an item costs a reader beside its value."""

_decode_items = msgspec.json.Decoder(list[StreamValue]).decode


class StreamItem(JsonView, msgspec.Struct, Generic[T], frozen=True):
    """A value that a step wrote to a stream."""

    value: T
    offset: int
    """Its place in the stream, from 1. Give it as `after` to go on from here."""
    step: str
    """Which step wrote it. This is opaque, and unique within the run."""
    attempt: int
    """Which of that step's attempts wrote it. It rises whenever the step starts over, also after a crash."""
    restarts: bool
    """Whether the step starts over with this item, so that all its earlier items are void."""


class Batch(NamedTuple):
    """Items that have no offsets yet, as a JSON array."""

    items: bytes
    size: int
    attempt: int
    restarts: bool


def checked_name(name: str) -> str:
    if fault := name_fault(name, "a stream's name"):
        raise Refused("invalid_name", masked(fault))
    return name


def codec_of(type: Any) -> ValueCodec[Any]:
    try:
        return ValueCodec(type)
    except TypeError as error:
        raise Refused("invalid_type", f"a stream's items cannot be of the type {type!r}: {error}") from None


def append_items(
    tx: WriteTransaction, run: str, name: str, step: str, batches: Iterable[Batch], mark: StreamMarked | None
) -> None:
    """Append one step's items and its mark, and wake the readers."""
    stream = streams.items_stream(run, name)
    through = streams.last_offset(tx, stream)
    for batch in batches:
        through += batch.size
        tx.append(
            stream,
            StreamWritten(name, step, batch.attempt, through, msgspec.Raw(batch.items), batch.restarts),
        )
        tx.ring(stream)
    if mark is not None:
        tx.append(streams.marks_stream(run, name, step), mark)


def latest_items(tx: Transaction, run: str, name: str, most_bytes: int) -> list[StreamItem[msgspec.Raw]]:
    """Return about so many bytes of a stream's last items as they are stored, less those that are void."""
    stream = streams.items_stream(run, name)
    items: list[StreamItem[msgspec.Raw]] = []
    attempts: dict[str, int] = {}
    for version in range(tx.version(stream), 0, -1):
        batch = record.event if (record := tx.event(stream, version)) else None
        assert isinstance(batch, StreamWritten)
        stands = attempts.setdefault(batch.step, batch.attempt) == batch.attempt
        for back, stored in enumerate(reversed(_decode_items(batch.items))):
            if most_bytes <= 0:
                return items[::-1]
            most_bytes -= len(stored.data) + _BYTES_PER_ITEM
            if stands:
                items.append(StreamItem(stored.data, batch.through - back, batch.step, batch.attempt, False))
    return items[::-1]


class StreamCursor(Generic[T]):
    """A reader's place in a stream. Making one refuses a run, a name, a type or an offset that is wrong."""

    def __init__(self, tx: Transaction, run: str, name: str, type: Any, after: int) -> None:
        self.run = existing(tx, run).id
        self._name = checked_name(name)
        self._stream = streams.items_stream(run, name)
        self.topics = self._stream, ending_topic(run)
        self.is_caught_up = False
        """Whether the last page was the last that existed."""
        self.has_ended = False
        """Whether the run had ended too, so that no more can come."""
        self.position = tx.position
        """Where the journal ended when the last page was read."""
        self._codec: ValueCodec[T] = codec_of(type)
        last = streams.last_offset(tx, self._stream)
        if isinstance(after, bool) or not isinstance(after, int) or not 0 <= after <= last:
            raise Refused(
                "invalid_offset",
                f"after is 0 or the offset of an item, not {one_line(repr(after), 80)}: "
                f"the stream {name!r} of run {run!r} has {counted(last, 'item')}",
            )
        self._after = after
        self._version = streams.version_before(tx, self._stream, after) if after else 0

    def next_page(self, tx: Transaction) -> Iterator[StreamItem[T]]:
        """Move on by a page. Its items are decoded one by one, and outlive the transaction."""
        run = existing(tx, self.run)
        batches = streams.page(tx, self._stream, self._version)
        self.is_caught_up = self._version + len(batches) == tx.version(self._stream)
        self.has_ended, self.position = self.is_caught_up and run.status.ended, tx.position
        self._version += len(batches)
        return (item for batch in batches for item in self._items_of(batch))

    def _items_of(self, batch: StreamWritten) -> Iterator[StreamItem[T]]:
        values = _decode_items(batch.items)
        first = batch.through - len(values) + 1
        for offset, stored in enumerate(values, first):
            if offset > self._after:
                value = self._decode(stored, f"item {offset} of the stream {self._name!r}")
                yield StreamItem(value, offset, batch.step, batch.attempt, batch.restarts and offset == first)

    def _decode(self, stored: StreamValue, what: str) -> T:
        if stored.kind == DECLARED:
            return self._codec.recall(stored.data, what)
        return self._codec.encoding.decode(stored.data, what, stored.kind, stored.details)
