"""An engine's own worker, and the loop that it lives on."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from flowkit.definition.runtime import is_step_process, step_in_progress
from flowkit.engine.execution.writer import Writes
from flowkit.engine.registry import Registry
from flowkit.engine.runtime.loop import EngineLoop
from flowkit.engine.runtime.services import Services
from flowkit.engine.settings import Settings
from flowkit.engine.steps.code import fail_running_step
from flowkit.engine.steps.loop_hooks import watch
from flowkit.engine.worker.observed_writes import ObservedWrites
from flowkit.engine.worker.schedules import Schedule, Schedules
from flowkit.engine.worker.triggers import Trigger
from flowkit.engine.worker.waiters import RunStop
from flowkit.engine.worker.waiting_callers import WaitingCallers
from flowkit.engine.worker.worker import Worker
from flowkit.errors import PlanError
from flowkit.runs.admission import Request
from flowkit.sites import caller_site
from journal import Journal, WriteTransaction
from journal.core.watch import Watch
from journal.errors import Closed
from projections.flows import runs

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
        self.schedules = Schedules()
        self.waiting_callers = WaitingCallers()
        self.worker: Worker
        self._loop: EngineLoop | None = None
        self._opening = threading.Lock()
        self._is_closed = False
        registry.on_change = self.look_again

    def open(self, loop: asyncio.AbstractEventLoop | None) -> EngineLoop:
        """Start on the caller's running loop, or with none in a thread, unless it has started already."""

        async def make_worker() -> None:
            self.worker = self.make_worker()  # Here, since it may be at work before the caller wakes.

        with self._opening:
            if self._is_closed:
                raise Closed("this engine has been closed: open another")
            if self._live_loop() is None:
                _refuse_in_step_process(self.settings)
                opened = EngineLoop(loop, fail_running_step)
                if loop:
                    self.worker = self.make_worker()
                else:
                    opened.call(make_worker())
                self._loop = opened
            assert self._loop is not None
            return self._loop

    def call(self, function: Callable[..., Coroutine[Any, Any, T]], *arguments: object) -> T:
        """Run a coroutine function on the worker's loop, and block until it has ended."""
        return self.open(None).call(function(*arguments))

    def acall(self, function: Callable[..., Coroutine[Any, Any, T]], *arguments: object) -> Awaitable[T]:
        """Like `call`, for a task that awaits it at once."""
        # Only steps gain by the caller's loop, which may end long before the engine does.
        loop = asyncio.get_running_loop() if self.settings.is_worker else None
        return self.open(loop).acall(function(*arguments))

    def ending_of(self, id: str) -> RunStop | None:
        """Return how a run has ended, if it has. That spares a thread the way to the loop and back."""
        if not self.open(None).may_block() or id in self.worker.owned.executions:
            return None
        self.worker.check_serving()
        with self.journal.read() as tx:
            run = runs.find(tx, id)
            return self.worker.waiters.stop_of(tx, run) if run and run.status.ended else None

    def wait_for_news(self, watch: Watch, run: str, position: int) -> None:
        """Block a reader of a run, who has seen the journal up to a position, until there may be more."""
        if self.settings.is_worker:
            self.open(None).refuse_to_block()
        watch.sleep()

    async def await_news(self, watch: Watch, run: str, position: int) -> None:
        """Like `wait_for_news`, on any loop."""
        if self.settings.is_worker:
            self.open(asyncio.get_running_loop())
        await watch.asleep()

    def write(self, work: Callable[[WriteTransaction], T]) -> T:
        """Commit some work in the caller's thread, and tell the observers what it has done to runs."""
        observers = self.settings.observers
        with self.journal.write() as tx:
            result, news = observers.with_news(work, tx)
        observers.tell(news)
        return result

    def awrite(self, work: Callable[[WriteTransaction], T]) -> Awaitable[T]:
        """Like `write`, on the caller's loop."""
        return self._observed_writes().submit(work)

    def add_schedule(self, schedule: Schedule) -> None:
        """Fire a schedule from now on, in place of any of its name. Any thread may call this."""
        if self.schedules.add(schedule):
            self.triggers.append(self.schedules)
        if self._loop is not None:
            self.worker.rescan()

    def look_again(self) -> None:
        """Have the worker look for work with new code or triggers. Any thread may call this."""
        if self._loop is not None:
            self.worker.finder.reconsider()
            self.worker.rescan()

    def on_stop_signal(self) -> None:
        """Take no more work, and stop trusting failures. A signal handler may call this."""
        if self._loop is not None:
            self.worker.services.was_signalled = self.worker.services.is_closing = True

    def close(self, drain: float) -> None:
        loop = None if self._is_closed else self._live_loop()
        if loop is not None:
            loop.call(self.stop(drain))
        self.settings.observers.close(self.settings.grace / 1000)  # They may still start runs meanwhile.
        if loop is not None:
            loop.close()
        self._is_closed = True

    async def aclose(self, drain: float) -> None:
        loop = None if self._is_closed else self._live_loop()
        if loop is not None:
            await loop.acall(self.stop(drain))
        if observers := self.settings.observers:
            await asyncio.to_thread(observers.close, self.settings.grace / 1000)
        if loop is not None:
            loop.close()
        self._is_closed = True

    def make_worker(self) -> Worker:
        watch(asyncio.get_running_loop())
        services = Services(self.journal, self.registry, self.settings)
        return Worker(services, self.make_writes(), self.triggers, self.waiting_callers)

    def make_writes(self) -> Writes:
        return self._observed_writes()

    async def start(self, requests: Sequence[Request]) -> list[str]:
        return await self.worker.start(requests)

    def outcome(self, id: str) -> Awaitable[RunStop | None]:
        return self.worker.outcome(id)

    async def stop(self, drain: float) -> None:
        await self.worker.close(drain)

    def _live_loop(self) -> EngineLoop | None:
        """Return the worker's loop, unless that has closed.

        Then give up the worker's lease, so that the next one takes over.
        """
        if self._loop is not None and self._loop.loop.is_closed():
            self._loop = None
            self.worker.lease.abandon()
            self.worker.services.abandon()
        return self._loop

    def _observed_writes(self) -> Writes:
        writes, observers = self.journal.group_commit(), self.settings.observers
        return ObservedWrites(writes, observers) if observers else writes


def _refuse_in_step_process(settings: Settings) -> None:
    """Refuse an engine that would do the program's work again, when a step's process imports it."""
    if not is_step_process():
        return
    if step_in_progress.get() is None:
        raise PlanError(
            "engine_in_step_process",
            "a step's process imported this file, which then began to use an engine: "
            'put that under `if __name__ == "__main__":`, or move the action to another module',
            caller_site(),
        )
    if settings.is_worker:
        message = "an action with process=True cannot be a worker: give its engine `worker=False`"
        raise PlanError("engine_in_step_process", message, caller_site())
