"""Group commit: the writes that one turn of an event loop asks for share one transaction."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, TypeAlias, TypeVar

from journal.core.transaction import WriteTransaction
from journal.errors import ConnectionLost, LockTimeout, NestedTransaction, StorageFailed

T = TypeVar("T")

Work: TypeAlias = Callable[[WriteTransaction], Any]
Outcome: TypeAlias = tuple[Any, BaseException | None]
Done: TypeAlias = Callable[[Any, BaseException | None], None]

_TRIES = 3
_BRIEF_SECONDS = 0.01
_WORTH_WAITING_FOR = (LockTimeout, NestedTransaction, StorageFailed)


class GroupCommit:
    """Collects one event loop's writes and commits them together, in the order asked.

    A free lock is taken on the loop itself, since handing each commit to a thread costs a third of
    the commit rate. When the lock is busy, the whole transaction moves to a thread: the loop never
    waits for a lock, and no thread holds one while it waits for the loop. A server may be far
    away, so its commits stay on the loop only while they are as brief as a file's.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        write: Callable[..., AbstractContextManager[WriteTransaction]],
        *,
        remote: bool,
    ) -> None:
        self._loop = loop
        self._write = write
        self._remote = remote
        self._last_seconds = math.inf
        self._works: list[Work] = []
        self._callbacks: list[Done] = []
        self._busy = False

    def submit(self, work: Callable[[WriteTransaction], T]) -> "asyncio.Future[T]":
        """Call `work` in the next commit, unless the future is cancelled first."""
        return submit_through(self.post, work, self._loop)

    def post(self, work: Work, done: Done) -> None:
        """Call `work` in the next commit, and then `done`, on the loop, with its result and its error."""
        self._works.append(work)
        self._callbacks.append(done)
        if not self._busy:
            self._schedule()

    def _schedule(self) -> None:
        # A due timer runs last in the loop's next turn, so tasks made just now can still join the commit.
        self._busy = True
        self._loop.call_at(0, self._start)

    def _start(self) -> None:
        works, callbacks, self._works, self._callbacks = self._works, self._callbacks, [], []
        may_be_slow = self._remote and self._last_seconds * len(works) > _BRIEF_SECONDS
        outcomes = None if may_be_slow else self._commit(works, timeout=0)
        if outcomes is not None:
            self._finish(callbacks, outcomes)
            return

        def commit_in_thread() -> None:
            outcomes = self._commit(works, timeout=None)
            with suppress(RuntimeError):  # The loop has closed meanwhile.
                self._loop.call_soon_threadsafe(self._finish, callbacks, outcomes)

        # Not the loop's executor, which user code can fill with work that waits for this commit.
        try:
            threading.Thread(target=commit_in_thread, name="journal-commit").start()
        except RuntimeError as error:  # The process may have no more threads.
            self._finish(callbacks, [(None, error)] * len(works))

    def _commit(
        self, works: Sequence[Work], timeout: float | None, tries: int = _TRIES
    ) -> list[Outcome] | None:
        """Return the outcome of each piece of work, or `None` if `timeout` is 0 and the lock is busy."""
        began = None
        try:
            with self._write(timeout=timeout) as tx:
                began = time.monotonic()
                return [(works[0](tx), None)] if len(works) == 1 else [_isolated(tx, work) for work in works]
        except BaseException as error:  # Even an interrupt must reach the callers, or they wait for ever.
            if timeout == 0 and began is None and isinstance(error, _WORTH_WAITING_FOR):
                return None
            if isinstance(error, ConnectionLost) and tries > 1:
                return self._commit(works, timeout, tries - 1)
            return [(None, error)] * len(works)
        finally:
            self._last_seconds = math.inf if began is None else time.monotonic() - began

    def _finish(self, callbacks: Sequence[Done], outcomes: Any) -> None:
        for done, (result, error) in zip(callbacks, outcomes, strict=True):
            try:
                done(result, error)
            except Exception as fault:  # The others must still hear of their commit.
                self._loop.call_exception_handler({"message": f"{done!r} raised", "exception": fault})
        self._busy = False
        if self._works:
            self._schedule()


def submit_through(
    post: Callable[[Work, Done], None], work: Callable[[WriteTransaction], T], loop: asyncio.AbstractEventLoop
) -> "asyncio.Future[T]":
    """Post some work, and return the future of its outcome. Cancelling that in time skips the work."""
    future: asyncio.Future[T] = loop.create_future()
    post(lambda tx: None if future.cancelled() else work(tx), partial(resolve, future))
    return future


def resolve(future: "asyncio.Future[T]", result: T, error: BaseException | None) -> None:
    """Give a future the outcome of some work, unless its caller has given up."""
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    elif isinstance(error, StopIteration):  # A future cannot hold this exception.
        future.set_exception(RuntimeError("the work given to `awrite` raised StopIteration"))
    else:
        future.set_exception(error)


def _isolated(tx: WriteTransaction, work: Work) -> Outcome:
    try:
        return tx.isolated(work), None
    except Exception as error:
        return None, error
