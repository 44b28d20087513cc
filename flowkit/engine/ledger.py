"""The owner's pen: every write that a worker makes for one run goes through here, in order.

Each write first compares the stream's version with the last one it knew. If they differ, someone
else has appended: a notice, such as a wake or a cancellation, which is passed on; or a change of
owner, which fences this worker out for good. So ownership costs no extra read.

The history takes in a recorded event at once, ahead of its commit. That is safe because nothing
outside the process happens on the strength of it before `commit` returns, and because a ledger that
cannot commit either tries again or is thrown away with its history.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from flowkit.engine.logs import log
from journal import Event, Journal, LockTimeout, Record, WriteTransaction
from journal.errors import StorageFailed
from projections.flows import History, runs
from projections.flows import events as e

T = TypeVar("T")

_LAZY_SECONDS = 0.005
_RETRY_SECONDS = 0.5
_CHANGES_OF_OWNER = (e.RunClaimed, e.RunParked, *e.ENDINGS)


class Fenced(Exception):
    """The run is no longer this worker's."""


class _Work(NamedTuple):
    function: Callable[[WriteTransaction], Any] | None
    future: "asyncio.Future[Any]"


class Ledger:
    """`noticed` gets each event that was not recorded from memory. `troubled` gets each storage failure."""

    def __init__(
        self,
        journal: Journal,
        run: str,
        version: int,
        history: History,
        noticed: Callable[[Event], None],
        troubled: Callable[[Exception], None],
    ) -> None:
        self.unread: list[Event] = []
        """During a write, what others have appended since the last one."""
        self.stirred = False
        """During a write, whether the stream holds anything that the history has not taken in."""
        self.failure: Exception | None = None
        self.patient = True
        """Whether to try again after a storage failure."""
        self._journal = journal
        self._run = run
        self._stream = e.stream_of(run)
        self._version = version
        self._history = history
        self._noticed = noticed
        self._troubled = troubled
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Event | _Work] = deque()
        self._batch: list[Event | _Work] = []
        self._writing = False
        self._urgent = False
        self._lazy: asyncio.TimerHandle | None = None

    @property
    def clean(self) -> bool:
        """Whether all that has been recorded is durable."""
        return not (self._queue or self._writing)

    def record(self, *events: Event) -> None:
        """Queue events for the next commit, which comes within a few milliseconds at the latest."""
        if self.failure is None:
            now = self._journal.clock.now()
            for event in events:
                self._history.apply(event, now)
            self._queue += events
            if self._lazy is None:
                self._lazy = self._loop.call_later(_LAZY_SECONDS, self._flush_lazily)

    def commit(self) -> "asyncio.Future[None]":
        """Make all that has been recorded durable, and learn what others have appended."""
        return self.transact(None)

    def transact(self, function: Callable[[WriteTransaction], T] | None) -> "asyncio.Future[T]":
        """Call a function in the next commit, after what has been recorded. It may be called again."""
        future: asyncio.Future[T] = self._loop.create_future()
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

    def fail(self, failure: Exception) -> None:
        """Write nothing more."""
        self.failure = self.failure or failure
        if not self._writing:
            for item in (*self._batch, *self._queue):
                if isinstance(item, _Work) and not item.future.done():
                    item.future.set_exception(self.failure)
            self._batch.clear()
            self._queue.clear()

    def _flush_lazily(self) -> None:
        self._lazy = None
        self.flush()

    def _submit(self) -> None:
        self._writing, self._urgent = True, False
        asyncio.ensure_future(self._journal.awrite(self._write)).add_done_callback(self._written)

    def _write(self, tx: WriteTransaction) -> tuple[int, list[Any], list[Record]]:
        version = tx.version(self._stream)
        news = [] if version == self._version else list(runs.events_after(tx, self._run, self._version))
        self.unread = [record.event for record in news]
        if (
            self.failure
            or version < self._version
            or any(isinstance(n, _CHANGES_OF_OWNER) for n in self.unread)
        ):
            raise Fenced(self._run)
        # The queue is taken as late as this, so that a step's start can still join the last one's settlement.
        self._batch += [self._queue.popleft() for _ in range(len(self._queue))]
        results: list[Any] = []
        events: list[Event] = []
        for item in (*self._batch, None):
            if isinstance(item, Event):
                events.append(item)
            elif item is not None and item.function is None:
                results.append(None)
            else:
                version = tx.append(self._stream, *events)
                events.clear()
                if item is not None and item.function is not None:
                    self.stirred = bool(news)
                    results.append(item.function(tx))
                    if tx.version(self._stream) > version:
                        news += runs.events_after(tx, self._run, version)
        return version, results, news

    def _written(self, write: "asyncio.Future[tuple[int, list[Any], list[Record]]]") -> None:
        error = Fenced(self._run) if write.cancelled() else write.exception()
        if isinstance(error, StorageFailed | LockTimeout) and self.patient and self.failure is None:
            log("warning", "a commit failed and will be tried again", execution=self._run, error=str(error))
            self._loop.call_later(_RETRY_SECONDS, self._submit)
            self._troubled(error)
            return
        self._writing = False
        if error is not None:
            assert isinstance(error, Exception)
            self.fail(error)
            self._troubled(error)
            return
        self._version, results, news = write.result()
        batch, self._batch = self._batch, []
        for record in news:
            self._history.apply(record.event, record.at)
        for work, result in zip((item for item in batch if isinstance(item, _Work)), results, strict=True):
            if not work.future.done():
                work.future.set_result(result)
        for record in news:
            self._noticed(record.event)
        if self.failure is not None:
            self.fail(self.failure)
        elif self._urgent:
            self.flush()
