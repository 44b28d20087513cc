"""Sleeping until a topic is rung, without missing a ring and without relying on one."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import ExitStack

from journal.common.clock import Clock
from journal.common.self_pipe import SelfPipe, wait_until_readable
from journal.core.store import Listener

RECHECK_SECONDS = 2.0
"""The longest sleep. A writer may die between its commit and its ring."""


class Watch(ExitStack):
    """Listens for topics from when it is made until it is closed. Check the journal, sleep, and check again.

    A sleep may end for no reason, so the caller must always check. A ring that comes between two
    sleeps is not lost: it ends the second one at once.
    """

    def __init__(self, topics: Collection[str], listener: Listener, clock: Clock, watches: "Watches") -> None:
        super().__init__()
        self.topics = frozenset(topics)
        self._listener = listener
        self._clock = clock
        self._interruption = SelfPipe()
        self.callback(self._interruption.close)
        self.callback(listener.close)
        self.callback(watches.discard, self)
        self.enter_context(clock.on_jump(self.interrupt))
        watches.add(self)
        self._arm()

    def sleep(self, *, until: int | None = None, timeout: float | None = None) -> None:
        """Block until a ring, the clock's time `until`, or `timeout` real seconds, whichever is first."""
        wait_until_readable(self._descriptors, self._seconds(until, timeout))
        self._arm()

    async def asleep(
        self,
        *,
        until: int | None = None,
        timeout: float | None = None,
        first: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        """Like `sleep`, without blocking the event loop.

        `first` is for what is urgent. It is awaited as the sleep ends, before the work of listening again.
        """
        import asyncio  # Importing it takes longer than a short command's work.

        loop = asyncio.get_running_loop()
        woken = asyncio.Event()
        timer = loop.call_later(self._seconds(until, timeout), woken.set)
        for descriptor in self._descriptors:
            loop.add_reader(descriptor, woken.set)
        try:
            await woken.wait()
        finally:
            timer.cancel()
            for descriptor in self._descriptors:
                loop.remove_reader(descriptor)
        if first is not None:
            await first()
        self._arm()

    def interrupt(self) -> None:
        """End the current or the next sleep. Any thread may call this."""
        self._interruption.ring()

    def _arm(self) -> None:
        self._descriptors = (*self._interruption.arm(), *self._listener.arm())

    def _seconds(self, until: int | None, timeout: float | None) -> float:
        longest = RECHECK_SECONDS if timeout is None else max(0, min(RECHECK_SECONDS, timeout))
        return longest if until is None else min(longest, self._clock.seconds_until(until))


class Watches(set[Watch]):
    """One journal's open watches, which hear its own commits even where the store cannot ring."""

    def ring(self, topics: Iterable[str]) -> None:
        for watch in tuple(self):
            if not watch.topics.isdisjoint(topics):
                watch.interrupt()

    def interrupt_all(self) -> None:
        for watch in tuple(self):
            watch.interrupt()
