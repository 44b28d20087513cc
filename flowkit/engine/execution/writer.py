"""Every write that a worker makes for one run goes through here, in order.

Each write first compares the stream's version with the last one it knew. If they differ, someone
else has appended: news, such as a wake or a cancellation, which is passed on; or a change of
owner, which fences this worker out for good. So ownership costs no extra read.

The history takes in a recorded event at once, ahead of its commit. That is safe because nothing
outside the process happens on the strength of it before `commit` returns, and because a writer that
cannot commit either tries again or is thrown away with its history.
"""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

from msgspec import Struct

from flowkit.engine.logs import log
from flowkit.runs.claims import Claim, Fenced
from journal import Clock, Event, LockTimeout, Record, WriteTransaction
from journal.core.group_commit import Done, Work
from journal.errors import StorageFailed
from projections.flows import events as e

T = TypeVar("T")

_LAZY_SECONDS = 0.005
_RETRY_SECONDS = 0.5
_CHANGES_OF_OWNER = (e.RunClaimed, e.RunParked, *e.ENDINGS)


class Writes(Protocol):
    """A loop's group commit, as `Journal.group_commit` gives it."""

    def post(self, work: Work, done: Done) -> None: ...
    def submit(self, work: Callable[[WriteTransaction], T]) -> "asyncio.Future[T]": ...


class _Work(Struct):
    function: Callable[[WriteTransaction], Any] | None
    future: "asyncio.Future[Any]"
    result: Any = None


class FlushTimer:
    """Soon flushes what writers have left queued. They share one timer, since most leave nothing."""

    def __init__(self, writes: Writes, clock: Clock) -> None:
        self.writes = writes
        self.clock = clock
        self.loop = asyncio.get_running_loop()
        self._due: dict[Callable[[], None], None] = {}

    def call_soon(self, flush: Callable[[], None]) -> None:
        if not self._due:
            self.loop.call_later(_LAZY_SECONDS, self._fire)
        self._due[flush] = None

    def _fire(self) -> None:
        due, self._due = self._due, {}
        for flush in due:
            flush()


class RunWriter:
    """Commits one run's events in the order given, and nothing once the run has another owner.

    `on_event` hears of each committed event that was not given to `record`, and `on_write_error` of each
    commit that fails.
    """

    def __init__(
        self,
        claim: Claim,
        timer: FlushTimer,
        on_event: Callable[[Event], None],
        on_write_error: Callable[[Exception], None],
    ) -> None:
        self.cancel_requested = claim.cancelling
        """Whether a cancel has been seen. During a write, that includes the very latest."""
        self.was_given_undos = False
        """Whether a child has been seen to hand over its undos, in the same way."""
        self.has_external_events = False
        """During a write, whether the stream holds anything that the history has not taken in."""
        self.failure: Exception | None = None
        self.retries_storage_errors = True
        self._timer = timer
        self._run = claim.id
        self._stream = e.stream_of(claim.id)
        self._version = claim.version
        self._history = claim.history
        self._on_event = on_event
        self._on_write_error = on_write_error
        self._queue: list[Event | _Work] = []
        self._batch: list[Event | _Work] = []
        self._writing = False
        self._wants_flush = False
        self._has_written = False
        self._is_holding = False

    @property
    def is_clean(self) -> bool:
        """Whether nothing is left to write: all that has been recorded is durable, unless it has failed."""
        return not (self._queue or self._writing or self._is_holding)

    @property
    def has_held_writes(self) -> bool:
        return any(not isinstance(item, _Work) or item.function for item in self._queue)

    @property
    def version(self) -> int:
        """The stream's version, as far as the history has taken it in."""
        return self._version

    def record(self, *events: Event) -> None:
        """Queue events for the next commit, which comes within a few milliseconds at the latest."""
        if self.failure is None:
            now = self._timer.clock.now()
            for event in events:
                self._history.apply(event, now)
            self._queue += events
            self._timer.call_soon(self._flush_if_left)

    def commit(self) -> "asyncio.Future[None]":
        """Make all that has been recorded durable, and learn what others have appended."""
        return self.transact(None)

    def transact(self, function: Callable[[WriteTransaction], T] | None) -> "asyncio.Future[T]":
        """Call a function in the next commit, after what has been recorded. It may be called again."""
        future: asyncio.Future[T] = self._timer.loop.create_future()
        if self.failure is not None:
            future.set_exception(self.failure)
        else:
            self._queue.append(_Work(function, future))
            self.flush()
        return future

    def post(self, function: Callable[[WriteTransaction], object] | None) -> None:
        """Like `transact`, for a caller who does not wait. A failure goes to `on_write_error`."""
        self.transact(function).add_done_callback(asyncio.Future.exception)

    def transact_and_hold(self, function: Callable[[WriteTransaction], T]) -> "asyncio.Future[T]":
        """Like `transact` on a clean writer, for a park. Later writes wait for `stop_holding`."""
        assert self.is_clean
        future: asyncio.Future[T] = self._timer.loop.create_future()
        self._batch, self._is_holding = [_Work(function, future)], True
        self._submit()
        return future

    def stop_holding(self, news: Iterable[Record] = ()) -> None:
        """Write again, after taking in what others have appended while the run was parked."""
        for record in news:
            self._history.apply(record.event, record.at)
            self._version = record.version
        self._is_holding = False
        self.flush()

    def flush(self) -> None:
        if self._is_holding:
            return
        if self._writing:
            self._wants_flush = True
        elif self._queue:
            self._submit()

    def _flush_if_left(self) -> None:
        """Flush, unless commits come often enough by themselves that the next will take what is queued."""
        if not self._has_written:
            self.flush()
        elif self._queue:
            self._timer.call_soon(self._flush_if_left)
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
        self._on_event, self._on_write_error = _ignore, _ignore

    def _submit(self) -> None:
        self._writing, self._has_written, self._wants_flush = True, True, False
        self._timer.writes.post(self._write, self._written)

    def _write(self, tx: WriteTransaction) -> tuple[int, list[Record]]:
        stream = self._stream
        version = tx.version(stream)
        news = [] if version == self._version else list(tx.stream(stream, self._version))
        for record in news:
            if isinstance(record.event, _CHANGES_OF_OWNER):
                raise Fenced(self._run)
            self.cancel_requested |= isinstance(record.event, e.CancelRequested)
            self.was_given_undos |= isinstance(record.event, e.UndoArmed)
        if self.failure or version < self._version:
            raise Fenced(self._run)
        # The queue is taken as late as this, so that a step's start can still join the last one's settlement.
        taken = [] if self._is_holding else self._queue[:]
        del self._queue[: len(taken)]  # In a thread, more may have come since.
        self._batch += taken
        events: list[Event] = []
        for item in self._batch:
            if not isinstance(item, _Work):
                events.append(item)
            elif item.function is not None:
                version = tx.append(stream, *events)
                events.clear()
                self.has_external_events = bool(news)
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
            self.cancel_requested |= isinstance(record.event, e.CancelRequested)
            self._on_event(record.event)
        if self.failure is not None:
            self.fail(self.failure)
        elif self._wants_flush:
            self.flush()

    def _not_written(self, error: Exception) -> None:
        if (
            isinstance(error, StorageFailed | LockTimeout)
            and self.retries_storage_errors
            and self.failure is None
        ):
            log("warning", "a commit failed and will be tried again", run=self._run, error=str(error))
            self._timer.loop.call_later(_RETRY_SECONDS, self._submit)
        else:
            self._writing = False
            self.fail(error)
        self._on_write_error(error)


def _ignore(_: object) -> None:
    pass
