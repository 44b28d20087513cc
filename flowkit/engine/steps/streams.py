"""What one run of an action's code writes to streams, on its way to the journal.

Items gather in memory, and go to the run's writer at the next tick of a short timer, before the code asks
for a node, and when it ends. So they are fenced, and are in order with the run's own events.
"""

import asyncio
import threading
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, TypeAlias

import msgspec

from flowkit.definition.identity import digest
from flowkit.engine.derived_values import recorded_values
from flowkit.engine.steps.call import StepCall
from flowkit.engine.steps.replay import ReplayGate
from flowkit.engine.steps.stream_draft import StreamDraft
from flowkit.engine.steps.stream_secrets import SecretFilter, refuse_short_secret
from flowkit.errors import Defect, InvalidValue
from flowkit.runs.streams import Batch, append_items, checked_name, codec_of
from flowkit.values.codec import ValueCodec, store_undeclared
from flowkit.values.details import details_of
from flowkit.values.masking import refuse_secret
from journal import WriteTransaction
from journal.core.sizes import SizeLimit
from projections.flows import streams
from projections.flows.events import DECLARED, StreamMarked, StreamValue

MAX_ITEM_BYTES = 16 << 20
MAX_UNCOMMITTED_BYTES = 64 << 20

_ITEM_LIMIT = SizeLimit(MAX_ITEM_BYTES, "write it in parts")
_BACKLOG_LIMIT = SizeLimit(MAX_UNCOMMITTED_BYTES, "`await stream.drain()` now and then")
_BACKPRESSURE_BYTES = 4 << 20
"""With more than this uncommitted, a writer that can wait does."""
_TICK_SECONDS = 0.025
_FLOOD_ITEMS = 10
"""After a tick with so many items, the next three are left out. Nobody reads that fast."""

_Item: TypeAlias = tuple[bytes, bool]
"""An item's JSON, and whether the code was replaying when it wrote that."""


class StreamWriter:
    """One stream, for one run of the code, in any thread. See `Stream` for the meanings."""

    def __init__(
        self, owner: "StepStreams", draft: StreamDraft, secrets: SecretFilter[_Item], type: object
    ) -> None:
        self.draft = draft
        self.secrets = secrets
        self.type = type
        self._owner = owner
        self._codec = None if type is None else codec_of(type)

    @property
    def is_stale(self) -> bool:
        return self.draft.is_stale

    def write(self, value: object) -> None:
        self._owner.add(self, stored_item(value, self.draft.name, self._codec))

    async def drain(self) -> None:
        await self._owner.drain()


def stored_item(value: object, name: str, codec: ValueCodec[Any] | None) -> StreamValue:
    """Return an item of a stream as it is stored, or raise `InvalidValue`."""
    what = f"an item of the stream {name!r}"
    if codec is not None:
        data, _ = codec.encoding.round_trip(value, what, limit=_ITEM_LIMIT)
        refuse_short_secret(value, what)
        return StreamValue(msgspec.Raw(data), DECLARED)
    try:
        typed = store_undeclared(value, what, _ITEM_LIMIT)
    except InvalidValue as error:
        error.add_note(
            "With `step().stream(name, type)`, a stream takes whatever a result of that type may be."
        )
        raise
    refuse_short_secret(value, what)
    return StreamValue(typed.data, typed.kind, details_of(value))


class StepStreams:
    """The streams of one run of the code. With `tx`, the step is transactional, and its items go there."""

    def __init__(
        self, call: StepCall, attempt: int, gate: ReplayGate | None, tx: WriteTransaction | None
    ) -> None:
        self._call = call
        self._services = call.run.services
        self._attempt = attempt
        self._gate = gate
        self._tx = tx
        round = call.run.history.round
        self._step = f"{call.address}@{round}" if round else call.address
        self._writers: dict[str, StreamWriter] = {}
        self._condition = threading.Condition()
        """Guards the drafts and all below, and is notified when a writer may have less to wait for."""
        self._commits: set[asyncio.Future[None]] = set()
        self._unsent_bytes = self._sent_bytes = 0
        self._is_tick_due = False
        self._next_tick_after = 0.0
        self._is_muted = False
        self._is_closed = False

    def open(self, name: str, type: object) -> StreamWriter:
        checked_name(name)
        with self._condition:
            if (writer := self._writers.get(name)) is None:
                recorded = partial(recorded_values, self._call.run.history)
                refuse_secret(name, "a stream's name", recorded=recorded())
                secrets = SecretFilter[_Item](f"an item of the stream {name!r}", recorded, _with_data)
                writer = self._writers[name] = StreamWriter(self, self._new_draft(name), secrets, type)
            elif writer.type != type:
                writer = self._writers[name] = StreamWriter(self, writer.draft, writer.secrets, type)
            return writer

    def add(self, writer: StreamWriter, value: StreamValue) -> None:
        draft, item = writer.draft, msgspec.json.encode(value)
        can_wait = self._tx is None and threading.get_ident() != self._services.loop_thread
        with self._condition:
            while (
                can_wait and self._backlog > _BACKPRESSURE_BYTES and not (self._is_muted or self._is_closed)
            ):
                self._condition.wait()
            if self._is_muted:
                return
            if self._is_closed:
                raise Defect(
                    f"attempt {self._attempt} of {self._call.name} is over, so its stream {draft.name!r} "
                    "takes no more: wait for the task or thread that writes before the action returns"
                )
            if (backlog := self._backlog + len(item)) > MAX_UNCOMMITTED_BYTES:
                what = f"what {self._call.name} has written to streams, and has yet to commit,"
                raise InvalidValue(f"{what} {_BACKLOG_LIMIT.excess(backlog)}")
            is_replaying = bool(self._gate and self._gate.is_replaying)
            self._add_to_draft(draft, writer.secrets.add((item, is_replaying), value.data))

    async def drain(self) -> None:
        if threading.get_ident() != self._services.loop_thread:
            return  # There `write` itself has waited.
        while self._backlog > _BACKPRESSURE_BYTES:
            self.flush()
            if self._commits:
                await asyncio.wait(self._commits)

    def before_node(self) -> None:
        """Put what the code has written ahead of the step that it now asks for."""
        gate = self._gate
        with self._condition:
            self.release_held()
            if gate and not (gate.is_replaying or gate.is_concurrent):
                self._stop_repeating()
        self.flush()

    def release_held(self) -> None:
        """Stop holding back what may be the start of a secret, since no next write is coming soon."""
        with self._condition:
            for writer in self._writers.values():
                self._add_to_draft(writer.draft, writer.secrets.release())

    def flush(self) -> None:
        """Hand over what has gathered. Only the loop may call this, or the step's transaction."""
        is_replayable = bool(self._gate and self._gate.may_be_replayed)
        with self._condition:
            drafts = [writer.draft for writer in self._writers.values()]
            taken = [(draft.name, *draft.take(is_replayable=is_replayable)) for draft in drafts]
            size, self._unsent_bytes, self._is_tick_due = self._unsent_bytes, 0, False
            self._sent_bytes += size
            if sum(batch.size for _, batches, _ in taken for batch in batches) >= _FLOOD_ITEMS:
                self._next_tick_after = self._services.loop.time() + 3 * _TICK_SECONDS
        if not (news := [(name, batches, mark) for name, batches, mark in taken if batches or mark]):
            return
        append = partial(_append, self._call.run.id, self._step, news)
        if self._tx is not None:
            append(self._tx)
        else:
            self._commits.add(commit := self._call.run.writer.transact(append))
            commit.add_done_callback(partial(self._committed, size))

    def mute(self) -> None:
        """Drop whatever is written from now on, since the engine has given up this run of the code."""
        with self._condition:
            self._is_muted = True
            self._condition.notify_all()

    def close(self, *, was_interrupted: bool = False) -> None:
        """Hand over the rest, ahead of the step's outcome."""
        with self._condition:
            if self._is_closed:
                return
            self.release_held()
            if not (self._is_muted or (self._gate and self._gate.unclaimed)):
                self._stop_repeating()
            self._is_closed = True
            self._is_muted |= was_interrupted
            self._condition.notify_all()
        self.flush()

    @property
    def _backlog(self) -> int:
        return self._unsent_bytes + self._sent_bytes

    def _add_to_draft(self, draft: StreamDraft, items: list[_Item]) -> None:
        for item, is_replaying in items:
            draft.add(item, is_replaying=is_replaying)
            if draft.has_news:
                self._unsent_bytes += len(item)
                self._flush_soon()

    def _stop_repeating(self) -> None:
        for writer in self._writers.values():
            writer.draft.stop_repeating()

    def _new_draft(self, name: str) -> StreamDraft:
        call, record = self._call, self._call.record
        starts = record.attempts if record else []
        stream, mark = streams.marks_stream(call.run.id, name, self._step), None
        if self._tx is not None:
            mark = streams.last_mark(self._tx, stream)
        elif len(starts) > 1 or call.address in call.run.history.generations:
            with self._services.journal.read() as tx:  # All of earlier starts was committed before this one.
                mark = streams.last_mark(tx, stream)
        # A park or a crash leaves this as it is, and a failure or a retry of the run changes it.
        key = digest(call.invocation_key, sum(start.ended_at is not None for start in starts))
        return StreamDraft(name, self._attempt, key, mark, is_replay=bool(self._gate and self._gate.past))

    def _flush_soon(self) -> None:
        if self._is_tick_due or self._tx is not None:
            return
        self._is_tick_due, loop = True, self._services.loop
        # Ticks are at the same times for every step, so that all of a worker's streams share a commit.
        tick = (max(loop.time(), self._next_tick_after) // _TICK_SECONDS + 1) * _TICK_SECONDS
        with suppress(RuntimeError):  # The loop has closed, and the attempt with it.
            loop.call_soon_threadsafe(loop.call_at, tick, self.flush, context=Context())

    def _committed(self, size: int, commit: "asyncio.Future[None]") -> None:
        self._commits.discard(commit)
        with self._condition:
            self._sent_bytes -= size
            self._is_muted |= commit.exception() is not None  # The run is no longer this worker's.
            self._condition.notify_all()


def _with_data(item: _Item, data: msgspec.Raw) -> _Item:
    stored, is_replaying = item
    value = msgspec.structs.replace(msgspec.json.decode(stored, type=StreamValue), data=data)
    return msgspec.json.encode(value), is_replaying


def _append(
    run: str, step: str, news: list[tuple[str, list[Batch], StreamMarked | None]], tx: WriteTransaction
) -> None:
    for name, batches, mark in news:
        append_items(tx, run, name, step, batches, mark)
