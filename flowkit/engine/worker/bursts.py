"""Sharing commits with a caller who starts one run after another.

Each start needs a commit of its own before it returns. Between two of them, the runs already started would
make another, so in a burst their writes wait for the next start.
"""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from flowkit.engine.execution.writer import Writes
from journal import WriteTransaction
from journal.core.group_commit import Done, Work

T = TypeVar("T")

_GAP_SECONDS = 0.003
"""A start that follows the last one's return this soon is part of a burst. No write is held for longer."""


class BurstWrites:
    """The writes of a worker's runs. They keep their order, and none is acknowledged before it is durable."""

    def __init__(self, writes: Writes) -> None:
        self._writes = writes
        self._held: list[tuple[Work, Done]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._returned_at = 0.0

    def post(self, work: Work, done: Done) -> None:
        if self._timer is None:
            self._writes.post(work, done)
        else:
            self._held.append((work, done))

    def submit(self, work: Callable[[WriteTransaction], T]) -> "asyncio.Future[T]":
        self.release()
        return self._writes.submit(work)

    def post_start(self, work: Work, done: Done) -> None:
        """Commit a start at once, with whatever has waited for it."""
        is_burst = time.monotonic() - self._returned_at < _GAP_SECONDS

        def after_commit(result: object, error: BaseException | None) -> None:
            self._returned_at = time.monotonic()
            if is_burst and self._timer is None:
                self._timer = asyncio.get_running_loop().call_later(_GAP_SECONDS, self.release)
            done(result, error)

        self.release()
        self._writes.post(work, after_commit)

    def release(self) -> None:
        """End the burst."""
        self._returned_at = 0.0
        if self._timer is not None:
            self._timer.cancel()
            held, self._held, self._timer = self._held, [], None
            for work, done in held:
                self._writes.post(work, done)
