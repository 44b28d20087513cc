"""Recording that steps have succeeded while no walk was waiting for them, together with their undos.

Such a result comes from the step's own database, from its child, or from a person. Only the code that asked
for the step knows its undo, and the run may never go there again: it is being cancelled, or that code has
lost a race. So the run is replayed on the side, as it stood when the step began, until it comes there.

A result is recorded in one commit with the undos that this finds, or not at all. So a crash loses no undo,
and neither does code that has changed: the step stays open, for a worker that can reach it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextvars import Context
from functools import partial

from msgspec.structs import replace

from flowkit.engine.execution.decision import Diverged
from flowkit.engine.execution.dry_walk import DryWalk
from flowkit.engine.execution.earlier_undos import EarlierUndos
from flowkit.engine.plans import CannotResume
from flowkit.engine.steps.reporter import report_late_result
from flowkit.engine.steps.run import ActiveRun, DryReplay
from flowkit.plan.graph import Graph
from flowkit.runs import transitions
from flowkit.runs.lookup import existing
from journal import Event, Record
from projections.flows import History, runs
from projections.flows import events as e

Planner = Callable[[], tuple[Graph, Context]]
"""Gives the round's plan and its context, or raises `CannotResume`."""

UNREACHED = (
    "it has taken effect, but this worker's code has changed or no longer comes to it, so its undo is not "
    "known. Bring the old code back and settle it again, adopt the run if its new plan has the step, "
    "or undo it by hand and settle it with an error"
)
_LONGEST_REPLAY_SECONDS = 300
"""Changed code may wait for ever before it comes to the step, and a cancel must not wait with it."""


class LateResults:
    """Those of one run."""

    def __init__(self, run: ActiveRun) -> None:
        self._run = run
        self._history = run.history
        self._walk: DryWalk | None = None

    def may_have_undo(self, address: str) -> bool:
        history = self._history
        outline = history.plan.outline if history.plan else ()
        may_arm = history.is_in_code(address) or any(node.kind == "undo" for node in outline)
        return may_arm and not address.startswith(e.UNDO_PREFIX)

    async def record(self, results: Iterable[e.StepCompleted], plan: Planner) -> set[str]:
        """Record results and their undos. Return the addresses of those that the code does not reach."""
        by_code: dict[str, list[e.StepCompleted]] = defaultdict(list)
        for result in results:
            if self.may_have_undo(result.step):
                by_code[self._history.code_around(result.step)].append(result)
            else:
                self._complete(result)
        unreached: set[str] = set()
        for code, together in by_code.items():
            if (undos := await self._find_undos(code, together, plan)) is None:
                unreached |= {result.step for result in together}
            else:
                self._complete(*together, undos=undos)
        return unreached

    def stop(self) -> None:
        """Interrupt the replay that is under way, which then has not reached its steps."""
        if self._walk is not None:
            self._walk.stop()

    def _complete(self, *results: e.StepCompleted, undos: Iterable[e.UndoArmed] = ()) -> None:
        run = self._run
        run.writer.record(*results, *undos)
        for result in results:
            if (step := self._history.steps[result.step]).child is None:  # A child reports its own.
                report_late_result(run, step)
            if step.registered:
                run.writer.post(partial(transitions.release_slot, run=run.id, step=result.step))

    async def _find_undos(
        self, code: str, results: list[e.StepCompleted], plan: Planner
    ) -> list[e.UndoArmed] | None:
        """Return the undos that some code arms once it has these results, or nothing if it never asks."""
        run, services = self._run, self._run.services
        try:
            graph, context = plan()
        except CannotResume:
            return None
        await run.writer.commit()
        with services.journal.read() as tx:
            records = list(runs.events_after(tx, run.id, existing(tx, run.id).round_version - 1))
        reached = DryReplay(goals=frozenset(result.step for result in results))
        history = _as_first_wanted(records, code, reached.goals)
        for result in results:
            history.apply(result, services.clock.now())
        armed_before = {*history.undos, *self._history.undos}
        self._walk = DryWalk(run.id, run.pool, history, services, reached)
        limit = services.loop.call_later(_LONGEST_REPLAY_SECONDS, self.stop)
        try:
            end = await self._walk.run(graph, context)
        finally:
            limit.cancel()
            self._walk = None
        unfit = end.steps if isinstance(end, Diverged) else ()
        if not (reached.goals <= reached.steps and reached.goals.isdisjoint(unfit)):
            return None
        earlier = EarlierUndos(self._history)
        # Code that has ended only in this replay has not succeeded, so the undos around it do not count.
        return [
            armed
            for address, armed in history.undos.items()
            if address not in armed_before and history.code_around(address) == code and not earlier.has(armed)
        ]


def _as_first_wanted(records: list[Record], code: str, steps: frozenset[str]) -> History:
    """Fold a round as if nothing had been given up, and only some code had gone on, since a step began."""
    history, whole = History(), History()
    for record in records:
        whole.apply(record.event, record.at)
    began = min(whole.steps[address].first_order for address in steps)
    for order, record in enumerate(records):
        event = record.event
        if order <= began or _stands(event, code):
            # Consent is given to children, which may have begun since, and none of which this replay runs.
            history.apply(replace(event, consent={}) if isinstance(event, e.RunResumed) else event, record.at)
    return history


def _stands(event: Event, code: str) -> bool:
    match event:
        case e.StepAbandoned() | e.JoinDecided() | e.RunUnwinding() | e.RunFailed():
            return False
        case e.RunPlanned() | e.RunResumed() | e.ValueFilled():
            return True
        case e.ItemsListed(each=address) | e.ItemEnded(item=address):
            return address.startswith(f"{code}/" if code else "")
        case _:
            address = getattr(event, "step", "")
            return bool(address) and address.startswith(f"{code}/" if code else "")
