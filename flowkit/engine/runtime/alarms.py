"""Timers on the journal's clock, which may be a manual one, and may jump."""

import asyncio
import heapq
from collections.abc import Callable

from journal import Clock
from journal.core.watch import RECHECK_SECONDS


class Alarm:
    """One timer. It calls back at most once."""

    __slots__ = ("at", "callback")

    def __init__(self, at: int, callback: Callable[[], object]) -> None:
        self.at = at
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None

    def __lt__(self, other: "Alarm") -> bool:
        return self.at < other.at


class Alarms:
    """Only the loop may use these timers. Call `fire_due` when the clock has been moved by hand."""

    def __init__(self, loop: asyncio.AbstractEventLoop, clock: Clock) -> None:
        self._loop = loop
        self._clock = clock
        self._heap: list[Alarm] = []
        self._sweep_at = 1024
        self._timer: asyncio.TimerHandle | None = None

    def set(self, at: int, callback: Callable[[], object]) -> Alarm:
        if len(self._heap) > self._sweep_at:
            self._heap = sorted(alarm for alarm in self._heap if alarm.callback)
            self._sweep_at = 1024 + 2 * len(self._heap)
        alarm = Alarm(at, callback)
        heapq.heappush(self._heap, alarm)
        if self._heap[0] is alarm:
            self._set_timer()
        return alarm

    @property
    def next(self) -> int | None:
        """When the next alarm is due."""
        while self._heap and self._heap[0].callback is None:
            heapq.heappop(self._heap)
        return self._heap[0].at if self._heap else None

    def fire_due(self) -> None:
        now = self._clock.now()
        while self._heap and self._heap[0].at <= now:
            if callback := heapq.heappop(self._heap).callback:
                callback()
        self._set_timer()

    def close(self) -> None:
        self._heap.clear()
        self._set_timer()

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if (at := self.next) is not None:
            self._timer = self._loop.call_later(
                min(self._clock.seconds_until(at), RECHECK_SECONDS), self.fire_due
            )
