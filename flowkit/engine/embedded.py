"""An engine's own worker, and the loop that it lives on."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from flowkit.engine.execution.writer import Writes
from flowkit.engine.registry import Registry
from flowkit.engine.runtime.loop import EngineLoop
from flowkit.engine.runtime.services import Services
from flowkit.engine.settings import Settings
from flowkit.engine.steps.code import fail_running_step
from flowkit.engine.steps.loop_hooks import watch
from flowkit.engine.worker.triggers import Trigger
from flowkit.engine.worker.waiters import Stop
from flowkit.engine.worker.worker import Worker
from flowkit.plan.graph import Graph
from flowkit.runs.admission import Request
from journal import Journal
from journal.errors import Closed

T = TypeVar("T")


class EmbeddedWorker:
    """Starts a worker when it is first needed, and lets any thread or loop reach it.

    The coroutines here must run on the worker's loop, so give them to `call` or `acall`.
    """

    def __init__(self, journal: Journal, registry: Registry, settings: Settings) -> None:
        self.journal = journal
        self.registry = registry
        self.settings = settings
        self.triggers: list[Trigger] = []
        self.worker: Worker
        self._loop: EngineLoop | None = None
        self._opening = threading.Lock()
        self._is_closed = False
        registry.on_change = self.look_again

    def open(self, loop: asyncio.AbstractEventLoop | None) -> EngineLoop:
        """Start on the caller's running loop, or with none in a thread, unless it has started already."""

        async def make_worker() -> Worker:
            return self.make_worker()

        with self._opening:
            if self._is_closed:
                raise Closed("this engine has been closed: open another")
            if self._loop is None:
                opened = EngineLoop(loop, fail_running_step)
                self.worker = self.make_worker() if loop else opened.call(make_worker())
                self._loop = opened
            return self._loop

    def call(self, function: Callable[..., Coroutine[Any, Any, T]], *arguments: object) -> T:
        """Run a coroutine function on the worker's loop, and block until it has ended."""
        return self.open(None).call(function(*arguments))

    def acall(self, function: Callable[..., Coroutine[Any, Any, T]], *arguments: object) -> Awaitable[T]:
        """Like `call`, for a task that awaits it at once."""
        return self.open(asyncio.get_running_loop()).acall(function(*arguments))

    def look_again(self) -> None:
        """Have the worker look for work with new code or triggers. Any thread may call this."""
        if self._loop is not None:
            self.worker.finder.reconsider()
            self.worker.rescan()

    def hear_stop_signal(self) -> None:
        """Take no more work, and stop trusting failures. A signal handler may call this."""
        if self._loop is not None:
            self.worker.services.was_signalled = self.worker.services.is_closing = True

    def close(self, drain: float) -> None:
        if self._loop is not None and not self._is_closed:
            self._loop.call(self.stop(drain))
            self._loop.close()
        self._is_closed = True

    async def aclose(self, drain: float) -> None:
        if self._loop is not None and not self._is_closed:
            await self._loop.acall(self.stop(drain))
            self._loop.close()
        self._is_closed = True

    def make_worker(self) -> Worker:
        watch(asyncio.get_running_loop())
        return Worker(Services(self.journal, self.registry, self.settings), self.make_writes(), self.triggers)

    def make_writes(self) -> Writes:
        return self.journal.group_commit()

    async def start(self, request: Request, graph: Graph) -> None:
        await self.worker.start(request, graph)

    def outcome(self, id: str) -> Awaitable[Stop | None]:
        return self.worker.outcome(id)

    async def stop(self, drain: float) -> None:
        await self.worker.close(drain)
