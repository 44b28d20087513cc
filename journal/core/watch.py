"""Sleeping until a topic is rung, without missing a ring and without relying on one."""

import select
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from typing import Self

from journal.common.clock import Clock
from journal.common.self_pipe import SelfPipe
from journal.core.store import Listener

RECHECK_SECONDS = 2.0
"""The longest sleep. A writer may die between its commit and its ring."""


class Watch:
    """Listens for topics from the moment it is made. Check the journal, sleep, and check again.

    A sleep may end for no reason, so the caller must always check. A ring that comes between two
    sleeps is not lost: it ends the second one at once.
    """

    def __init__(self, topics: Collection[str], listener: Listener, clock: Clock, watches: "Watches") -> None:
        self.topics = frozenset(topics)
        self._listener = listener
        self._clock = clock
        self._interruption = SelfPipe()
        self._cleanup = ExitStack()
        self._cleanup.callback(self._interruption.close)
        self._cleanup.callback(listener.close)
        self._cleanup.callback(watches.discard, self)
        self._cleanup.enter_context(clock.on_jump(self.interrupt))
        watches.add(self)
        self._arm()

    def sleep(self, *, until: int | None = None, timeout: float | None = None) -> None:
        """Block until a ring, the clock's time `until`, or `timeout` real seconds, whichever is first."""
        poll = select.poll()
        for descriptor in self._descriptors:
            poll.register(descriptor, select.POLLIN)
        poll.poll(self._seconds(until, timeout) * 1000)
        self._arm()

    async def asleep(self, *, until: int | None = None, timeout: float | None = None) -> None:
        """Like `sleep`, without blocking the event loop."""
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
        self._arm()

    def interrupt(self) -> None:
        """End the current or the next sleep. Any thread may call this."""
        self._interruption.ring()

    def close(self) -> None:
        """Stop listening."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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
