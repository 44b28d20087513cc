"""Replaying a run's plain code against its record, with no step started and nothing written."""

import asyncio

from flowkit.engine.execution.decision import Diverged
from flowkit.engine.execution.dry_walk import DryWalk
from flowkit.engine.plans import context_of
from flowkit.engine.registry import Registry
from flowkit.engine.runtime.services import Services
from flowkit.engine.settings import Settings
from flowkit.engine.steps.loop_hooks import watch
from flowkit.engine.steps.run import DryReplay
from flowkit.plan.graph import Graph
from journal import Journal
from projections.flows import History, Labels, Run


async def divergence_of(
    journal: Journal, registry: Registry, settings: Settings, run: Run, history: History, graph: Graph
) -> str | None:
    """Say how this code departs from a run's record, if it does. This uses `history` up."""
    watch(asyncio.get_running_loop())
    services = Services(journal, registry, settings)
    services.serving = services.start_task(asyncio.sleep(0))
    reached = DryReplay()
    walk = DryWalk(run.id, run.pool, history, services, reached)
    try:
        end = await walk.run(graph, context_of(registry, history.variables))
        return end.detail if isinstance(end, Diverged) else _removed_undo(history, reached)
    finally:
        await services.close()


def _removed_undo(history: History, reached: DryReplay) -> str | None:
    """Describe an undo that is armed for steps which the code has asked for again, now without it."""
    for armed in history.undos.values():
        names = [call.name for call in armed.calls]
        is_of_a_child = any(armed.step.startswith(f"{address}/") for address in armed.covers)
        if is_of_a_child or any((address, *names) in reached.undos for address in armed.covers):
            continue
        for step in (step for address in armed.covers for step in history.subtree(address)):
            if step.address in reached.steps and not (step.excused or step.was_given_up):
                return (
                    f"{Labels(history)[step.address]} no longer has the undo {', '.join(names)}, which this "
                    "run has armed and will call if it fails. Bring it back, or adopt the run and keep the "
                    "action in every worker's `flows=[...]`"
                )
    return None
