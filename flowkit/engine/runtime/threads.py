"""Threads for synchronous actions.

Slots limit how many are working. A thread that waits for a node gives up its slot meanwhile, so
there may be more threads than slots, and nested steps can never starve for one.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeAlias

from flowkit.engine.runtime.semaphore import PrioritySemaphore

_Returned: TypeAlias = tuple[Any, BaseException | None]
_Job: TypeAlias = tuple[contextvars.Context, Callable[[], Any], "asyncio.Future[_Returned]"]


class Threads:
    """Daemon threads that are kept for reuse, and slots given by priority. Only the loop may call these."""

    def __init__(self, loop: asyncio.AbstractEventLoop, slots: int) -> None:
        self._loop = loop
        self._slots = slots
        self.semaphore = PrioritySemaphore(slots)
        self._idle: list[SimpleQueue[_Job | None]] = []

    def start(self, function: Callable[[], Any]) -> "asyncio.Future[_Returned]":
        """Call a function in a thread, in the current context. The future gives its result or its error."""
        future: asyncio.Future[_Returned] = self._loop.create_future()
        if self._idle:
            jobs = self._idle.pop()
        else:
            jobs = SimpleQueue()
            # A daemon, so that one which hangs past its timeout cannot keep the process alive.
            threading.Thread(target=self._work, args=(jobs,), name="flowkit-step", daemon=True).start()
        jobs.put((contextvars.copy_context(), function, future))
        return future

    async def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Do some of the engine's own blocking work. It takes no slot."""
        result, error = await self.start(lambda: function(*arguments))
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._slots = 0
        while self._idle:
            self._idle.pop().put(None)

    def _work(self, jobs: "SimpleQueue[_Job | None]") -> None:
        while (job := jobs.get()) is not None:
            context, function, future = job
            try:
                outcome: _Returned = context.run(function), None
            except BaseException as error:
                outcome = None, error
            try:
                self._loop.call_soon_threadsafe(self._finish, jobs, future, outcome)
            except RuntimeError:  # The loop has closed.
                return
            del job, context, function, future, outcome

    def _finish(
        self, jobs: "SimpleQueue[_Job | None]", future: "asyncio.Future[_Returned]", outcome: _Returned
    ) -> None:
        if len(self._idle) < self._slots:
            self._idle.append(jobs)
        else:
            jobs.put(None)
        if not future.done():
            future.set_result(outcome)


class ThreadSlot:
    """One step's right to a working thread. Taking or giving it up twice is harmless."""

    def __init__(self, threads: Threads, priority: int) -> None:
        self._threads = threads
        self._priority = priority
        self._is_held = False

    async def take(self) -> None:
        if not self._is_held:
            await self._threads.semaphore.acquire((-self._priority,))
            self.give_up()  # Another of the step's threads may have taken one meanwhile.
            self._is_held = True

    def give_up(self) -> None:
        if self._is_held:
            self._is_held = False
            self._threads.semaphore.release()
