"""The owner's pen: every write that a worker makes for one run goes through here, in order.

Each write first compares the stream's version with the last one it knew. If they differ, someone
else has appended: a notice, such as a wake or a cancellation, which is passed on; or a change of
owner, which fences this worker out for good. So ownership costs no extra read.

The history takes in a recorded event at once, ahead of its commit. That is safe because nothing
outside the process happens on the strength of it before `commit` returns, and because a ledger that
cannot commit either tries again or is thrown away with its history.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from msgspec import Struct

from flowkit.engine.logs import log
from journal import Clock, Event, LockTimeout, Record, WriteTransaction
from journal.core.group_commit import GroupCommit
from journal.errors import StorageFailed
from projections.flows import History
from projections.flows import events as e

T = TypeVar("T")

_LAZY_SECONDS = 0.005
_RETRY_SECONDS = 0.5
_CHANGES_OF_OWNER = (e.RunClaimed, e.RunParked, *e.ENDINGS)


class Fenced(Exception):
    """The run is no longer this worker's."""


class Reader(Protocol):
    """Whoever a ledger reports to."""

    def noticed(self, event: Event) -> None:
        """Take in an event that was not recorded from memory."""

    def troubled(self, error: Exception) -> None:
        """Hear that a write has failed."""


class _Work(Struct):
    function: Callable[[WriteTransaction], Any] | None
    future: "asyncio.Future[Any]"
    result: Any = None


class Desk:
    """What the ledgers of one worker share."""

    def __init__(self, writes: GroupCommit, clock: Clock) -> None:
        self.writes = writes
        self.clock = clock
        self.loop = asyncio.get_running_loop()
        self._to_remind: dict[Ledger, None] = {}

    def remind(self, ledger: "Ledger") -> None:
        """Call on a ledger before long. They share one timer, since most will have nothing left by then."""
        if not self._to_remind:
            self.loop.call_later(_LAZY_SECONDS, self._ring)
        self._to_remind[ledger] = None

    def _ring(self) -> None:
        ledgers, self._to_remind = self._to_remind, {}
        for ledger in ledgers:
            ledger.flush_if_left()


class Ledger:
    def __init__(self, desk: Desk, run: str, version: int, history: History, reader: Reader) -> None:
        self.unread: Sequence[Event] = ()
        """During a write, what others have appended since the last one."""
        self.stirred = False
        """During a write, whether the stream holds anything that the history has not taken in."""
        self.failure: Exception | None = None
        self.patient = True
        """Whether to try again after a storage failure."""
        self._desk = desk
        self._run = run
        self._stream = e.stream_of(run)
        self._version = version
        self._history = history
        self._reader: Reader | None = reader
        self._queue: list[Event | _Work] = []
        self._batch: list[Event | _Work] = []
        self._writing = False
        self._urgent = False
        self._has_written = False

    @property
    def clean(self) -> bool:
        """Whether nothing is left to write: all that has been recorded is durable, unless it has failed."""
        return not (self._queue or self._writing)

    def record(self, *events: Event) -> None:
        """Queue events for the next commit, which comes within a few milliseconds at the latest."""
        if self.failure is None:
            now = self._desk.clock.now()
            for event in events:
                self._history.apply(event, now)
            self._queue += events
            self._desk.remind(self)

    def commit(self) -> "asyncio.Future[None]":
        """Make all that has been recorded durable, and learn what others have appended."""
        return self.transact(None)

    def transact(self, function: Callable[[WriteTransaction], T] | None) -> "asyncio.Future[T]":
        """Call a function in the next commit, after what has been recorded. It may be called again."""
        future: asyncio.Future[T] = self._desk.loop.create_future()
        if self.failure is not None:
            future.set_exception(self.failure)
        else:
            self._queue.append(_Work(function, future))
            self.flush()
        return future

    def post(self, function: Callable[[WriteTransaction], None] | None) -> "asyncio.Future[None]":
        """Like `transact`, for a caller who does not wait. A failure reaches the run by way of `troubled`."""
        future = self.transact(function)
        future.add_done_callback(asyncio.Future.exception)
        return future

    def flush(self) -> None:
        if self._writing:
            self._urgent = True
        elif self._queue:
            self._submit()

    def flush_if_left(self) -> None:
        """Flush, unless commits come often enough by themselves that the next will take what is queued."""
        if not self._has_written:
            self.flush()
        elif self._queue:
            self._desk.remind(self)
        self._has_written = False

    def fail(self, failure: Exception) -> None:
        """Write nothing more."""
        self.failure = self.failure or failure
        if not self._writing:
            for item in (*self._batch, *self._queue):
                if isinstance(item, _Work) and not item.future.done():
                    item.future.set_exception(self.failure)
            self._batch.clear()
            self._queue.clear()

    def close(self) -> None:
        """Write nothing more, and report nothing more."""
        self.fail(Fenced(self._run))
        self._reader = None

    def _submit(self) -> None:
        self._writing, self._has_written, self._urgent = True, True, False
        self._desk.writes.post(self._write, self._written)

    def _write(self, tx: WriteTransaction) -> tuple[int, list[Record]]:
        stream = self._stream
        version = tx.version(stream)
        news = [] if version == self._version else list(tx.stream(stream, self._version))
        if news or self.unread:
            self.unread = [record.event for record in news]
            if any(isinstance(event, _CHANGES_OF_OWNER) for event in self.unread):
                raise Fenced(self._run)
        if self.failure or version < self._version:
            raise Fenced(self._run)
        # The queue is taken as late as this, so that a step's start can still join the last one's settlement.
        taken = self._queue[:]
        del self._queue[: len(taken)]  # In a thread, more may have come since.
        self._batch += taken
        events: list[Event] = []
        for item in self._batch:
            if not isinstance(item, _Work):
                events.append(item)
            elif item.function is not None:
                version = tx.append(stream, *events)
                events.clear()
                self.stirred = bool(news)
                item.result = item.function(tx)
                news += tx.stream(stream, version)
        return tx.append(stream, *events), news

    def _written(self, written: tuple[int, list[Record]], error: BaseException | None) -> None:
        if error is not None:
            self._not_written(error if isinstance(error, Exception) else Fenced(self._run))
            return
        self._writing = False
        self._version, news = written
        batch, self._batch = self._batch, []
        for record in news:
            self._history.apply(record.event, record.at)
        for item in batch:
            if isinstance(item, _Work) and not item.future.done():
                item.future.set_result(item.result)
        for record in news:
            if self._reader is not None:
                self._reader.noticed(record.event)
        if self.failure is not None:
            self.fail(self.failure)
        elif self._urgent:
            self.flush()

    def _not_written(self, error: Exception) -> None:
        if isinstance(error, StorageFailed | LockTimeout) and self.patient and self.failure is None:
            log("warning", "a commit failed and will be tried again", execution=self._run, error=str(error))
            self._desk.loop.call_later(_RETRY_SECONDS, self._submit)
        else:
            self._writing = False
            self.fail(error)
        if self._reader is not None:
            self._reader.troubled(error)
