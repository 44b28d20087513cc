"""Writes that tell observers what they have done to runs."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from flowkit.engine.execution.writer import Writes
from flowkit.engine.observing.observers import Observers
from journal import WriteTransaction
from journal.core.group_commit import Done, Work, submit_through

T = TypeVar("T")


class ObservedWrites:
    """A loop's group commit. Reports are read in the transaction, and told only if that commits."""

    def __init__(self, writes: Writes, observers: Observers) -> None:
        self._writes = writes
        self._observers = observers

    def submit(self, work: Callable[[WriteTransaction], T]) -> "asyncio.Future[T]":
        return submit_through(self.post, work, asyncio.get_running_loop())

    def post(self, work: Work, done: Done) -> None:
        def committed(outcome: Any, error: BaseException | None) -> None:
            result, news = outcome or (None, [])
            try:
                done(result, error)
            finally:
                if news:  # After the attempts that ended in this commit, whose futures `done` has resolved.
                    asyncio.get_running_loop().call_soon(self._observers.tell, news)

        self._writes.post(partial(self._observers.with_news, work), committed)
