"""The one source of time. Times are whole milliseconds since the Unix epoch."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from journal.common.durations import Duration, milliseconds


class Clock:
    """The system's clock."""

    def now(self) -> int:
        """Return the time."""
        return time.time_ns() // 1_000_000

    def seconds_until(self, at: int) -> float:
        """Return how long a waiter should really sleep for this clock to reach `at`."""
        return max(0, at - self.now()) / 1000

    @contextmanager
    def on_jump(self, callback: Callable[[], object]) -> Iterator[None]:
        """Call back, from any thread, whenever this clock is moved by hand during the block."""
        yield


class ManualClock(Clock):
    """A clock that moves only when told to, and wakes whatever waits on it when it does."""

    def __init__(self, ms: int = 0) -> None:
        self._now = int(ms)
        self._callbacks: list[Callable[[], object]] = []

    def now(self) -> int:
        return self._now

    def set(self, ms: int) -> None:
        """Move to a time, later or earlier."""
        self._now = int(ms)
        for callback in tuple(self._callbacks):
            callback()

    def advance(self, duration: Duration) -> None:
        """Move forward."""
        self.set(self._now + milliseconds(duration))

    def seconds_until(self, at: int) -> float:
        return 0 if at <= self._now else math.inf

    @contextmanager
    def on_jump(self, callback: Callable[[], object]) -> Iterator[None]:
        self._callbacks.append(callback)
        try:
            yield
        finally:
            self._callbacks.remove(callback)
