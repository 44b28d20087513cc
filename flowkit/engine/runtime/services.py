"""What a worker lends to each of its runs and steps."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine, Iterable
from weakref import WeakValueDictionary

from flowkit.engine.logs import log
from flowkit.engine.registry import Registry
from flowkit.engine.runtime.alarms import Alarms
from flowkit.engine.runtime.threads import Threads
from flowkit.engine.settings import Settings
from journal import Journal


class Services:
    """One worker's loop, clock, timers, threads and code. It knows nothing of runs. Make it on the loop."""

    def __init__(self, journal: Journal, registry: Registry, settings: Settings) -> None:
        self.journal = journal
        self.clock = journal.clock
        self.registry = registry
        self.settings = settings
        self.loop = asyncio.get_running_loop()
        self.loop_thread = threading.get_ident()
        self.alarms = Alarms(self.loop, self.clock)
        self.threads = Threads(self.loop, settings.threads)
        self.workspace_lines: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()
        """Of the steps that wait for the same kind of turn in the workspace, only the first keeps asking."""
        self.tasks: set[asyncio.Task[None]] = set()
        """The work that closing waits for."""

    def spawn(self, work: Coroutine[None, None, None]) -> None:
        """Do some work in a task that inherits no context variables."""
        task = self.loop.create_task(work, context=contextvars.Context())
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    def after_commit(self, functions: Iterable[Callable[[Journal], object]], **where: str) -> None:
        """Call what a commit has left to do, one by one, in a thread. A failure is only logged."""

        async def call_each() -> None:
            for function in functions:
                try:
                    await self.threads.call(function, self.journal)
                except Exception as error:
                    log("error", "after_commit failed", **where, error=repr(error))

        self.spawn(call_each())

    async def join(self) -> None:
        """Wait until all that was spawned has ended."""
        while self.tasks:
            await asyncio.wait(self.tasks)

    def close(self) -> None:
        self.alarms.close()
        self.threads.close()
