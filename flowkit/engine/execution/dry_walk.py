"""A walk that replays plain code against a history in memory. It starts no step, and writes nothing."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any

from flowkit.engine.execution.decision import Blocked, Diverged, Stopped
from flowkit.engine.execution.scheduler import StepScheduler
from flowkit.engine.runtime.services import Services
from flowkit.engine.steps.run import ActiveRun, DryReplay
from flowkit.plan.cells import Cell
from flowkit.plan.graph import Graph
from journal import Clock, Event, WriteTransaction
from projections.flows import History


class DryWalk:
    """Notes what it reaches in `reached`, and what it would have recorded in `history`."""

    def __init__(self, id: str, pool: str, history: History, services: Services, reached: DryReplay) -> None:
        writer = _DryWriter(history, services.clock)
        self._run = ActiveRun(id, pool, history, writer, services, is_rerun=False, dry_replay=reached)
        self._scheduler: StepScheduler | None = None

    async def run(self, graph: Graph, context: Context) -> Cell | Blocked | Diverged | Stopped:
        run = self._run
        while True:
            out_of_order = len(run.out_of_order)
            self._scheduler = StepScheduler(run, self._break_down, starts_steps=True)
            end = await self._scheduler.run(graph.root, "", run.history.ceiling, context.copy())
            if run.writer.failure is not None:
                raise run.writer.failure
            if len(run.out_of_order) == out_of_order:
                return end

    def stop(self) -> None:
        if self._scheduler is not None:
            self._scheduler.stop()

    def _break_down(self, error: Exception) -> None:
        self._run.writer.fail(error)
        self.stop()


class _DryWriter:
    """Tells only the history in memory."""

    cancel_requested = False
    is_clean = True

    def __init__(self, history: History, clock: Clock) -> None:
        self.failure: Exception | None = None
        self._history = history
        self._clock = clock

    def record(self, *events: Event) -> None:
        for event in events:
            self._history.apply(event, self._clock.now())

    def transact(self, function: Callable[[WriteTransaction], Any] | None) -> "asyncio.Future[Any]":
        done = asyncio.get_running_loop().create_future()
        done.set_result(None)
        return done

    def commit(self) -> "asyncio.Future[None]":
        return self.transact(None)

    def post(self, function: Callable[[WriteTransaction], object] | None) -> None:
        pass

    def flush(self) -> None:
        pass

    def fail(self, failure: Exception) -> None:
        self.failure = failure
