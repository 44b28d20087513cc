"""What a worker lends to each of its runs and steps."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterable
from contextvars import Context
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from flowkit.engine.logs import log
from flowkit.engine.registry import Registry
from flowkit.engine.runtime.alarms import Alarms
from flowkit.engine.runtime.semaphore import PrioritySemaphore
from flowkit.engine.runtime.threads import Threads
from flowkit.engine.settings import Settings
from journal import Journal

if TYPE_CHECKING:
    from flowkit.engine.runtime.processes import Processes

T = TypeVar("T")


class Services:
    """One worker's loop, clock, timers, threads and code. It knows nothing of runs. Make it on the loop."""

    def __init__(self, journal: Journal, registry: Registry, settings: Settings) -> None:
        self.worker_id = f"{os.uname().nodename}:{os.getpid()}:{os.urandom(4).hex()}"
        self.journal = journal
        self.clock = journal.clock
        self.registry = registry
        self.settings = settings
        self.observers = settings.observers
        self.loop = asyncio.get_running_loop()
        self.loop_thread = threading.get_ident()
        self.alarms = Alarms(self.loop, self.clock)
        self.threads = Threads(self.loop, settings.threads)
        self.workspace_queues: WeakValueDictionary[object, PrioritySemaphore] = WeakValueDictionary()
        """Of the steps that wait for the same kind of turn in the workspace, only the first keeps asking."""
        self.tasks: set[asyncio.Task[None]] = set()
        """The work that closing waits for."""
        self.overruns: dict[str, asyncio.Future[Any]] = {}
        """The threads that have outlived their timeouts, by their steps' keys."""
        self.is_closing = False
        self.was_signalled = False
        """Whether the process has been told to stop, and so perhaps its steps' subprocesses too."""
        self.serving: asyncio.Task[None]
        """The worker's own task. Only the end of the loop, or of the worker, cancels it."""

    @cached_property
    def processes(self) -> "Processes":
        from flowkit.engine.runtime.processes import Processes  # Most programs never pay for them.

        return Processes(self.settings.processes)

    @property
    def is_loop_ending(self) -> bool:
        return self.serving.cancelling() > 0

    def start_task(self, work: Coroutine[Any, Any, T], context: Context | None = None) -> asyncio.Task[T]:
        """Make a task in a context, or in an empty one. It starts later even if the loop's are eager."""
        return asyncio.Task(work, loop=self.loop, context=Context() if context is None else context)

    def spawn(self, work: Coroutine[None, None, None], context: Context | None = None) -> asyncio.Task[None]:
        """Do some work that closing waits for."""
        task = self.start_task(work, context)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    def after_commit(
        self, functions: Iterable[Callable[[Journal], object]], context: Context | None = None, **where: str
    ) -> None:
        """Call what a commit has left to do, one by one, in a thread. A failure is only logged."""

        async def call_each() -> None:
            for function in functions:
                try:
                    await self.threads.call(function, self.journal)
                except Exception as error:
                    log("error", "after_commit failed", **where, error=repr(error))

        self.spawn(call_each(), context)

    async def join(self) -> None:
        """Wait until all that was spawned has ended."""
        while self.tasks:
            await asyncio.wait(self.tasks)

    async def close(self) -> None:
        self.alarms.close()
        if "processes" in vars(self):
            await self.processes.close()
        self.threads.close()

    def abandon(self) -> None:
        """Like `close`, once the loop has ended."""
        if "processes" in vars(self):
            self.processes.abandon()
        self.threads.close()
