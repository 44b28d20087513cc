"""Replaying a run's plain code against its record, with no step started and nothing written."""

import asyncio
from collections.abc import Callable
from typing import Any

from flowkit.engine.execution.decision import Diverged
from flowkit.engine.execution.scheduler import StepScheduler
from flowkit.engine.registry import Registry
from flowkit.engine.runtime.services import Services
from flowkit.engine.settings import Settings
from flowkit.engine.steps.loop_hooks import watch
from flowkit.engine.steps.run import ActiveRun
from flowkit.plan.graph import Graph
from journal import Clock, Event, Journal, WriteTransaction
from projections.flows import History, Run


async def divergence_of(
    journal: Journal, registry: Registry, settings: Settings, run: Run, history: History, graph: Graph
) -> str | None:
    """Say why a worker would stop this run as changed, if it would. This uses `history` up."""
    watch(asyncio.get_running_loop())
    services = Services(journal, registry, settings)
    services.serving = services.start_task(asyncio.sleep(0))
    writer = _DryWriter(history, journal.clock)
    active = ActiveRun(run.id, run.pool, history, writer, services, is_rerun=False, only_replays=True)

    def break_down(error: Exception) -> None:
        writer.fail(error)
        scheduler.stop()

    try:
        while True:
            scheduler, out_of_order = (
                StepScheduler(active, break_down, starts_steps=True),
                {*active.out_of_order},
            )
            end = await scheduler.run(graph.root, "", history.ceiling)
            if writer.failure is not None:
                raise writer.failure
            if active.out_of_order == out_of_order:
                return end.detail if isinstance(end, Diverged) else None
    finally:
        services.close()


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
