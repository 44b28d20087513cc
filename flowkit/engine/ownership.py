"""One worker's time with one run: from its claim until it ends, parks, or is taken away.

Each pass walks the current round, or the undos, and then makes one concluding write. That write looks
again at what others have appended, and if it would be wrong by then, the pass is made anew.
"""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import msgspec

from flowkit.authority.capabilities import Ceiling
from flowkit.definition.declaration import Declaration
from flowkit.definition.flow import Flow
from flowkit.engine.drive import Drive
from flowkit.engine.ledger import Ledger
from flowkit.engine.nested import FAILED_STEP
from flowkit.engine.outcomes import Stop
from flowkit.engine.plans import Unfit, children_ended, plan_of, planned, source_of
from flowkit.errors import DeadlineExceeded, Defect, MaxRoundsExceeded
from flowkit.plan.checks import dependency_cycle
from flowkit.plan.graph import Graph
from flowkit.plan.walk import Cell, Frame, Handoff
from flowkit.runs import endings
from flowkit.runs.changes import describe_change, lost_steps
from flowkit.runs.rewinding import undo_address
from flowkit.runs.waking import SETTLED, grant_slots, pool_topic
from flowkit.values.codec import round_trip
from flowkit.values.failures import record_error
from flowkit.values.masking import masked, refuse_secret
from flowkit.values.recorded import recorded_values, store_derived
from journal import Event, LockTimeout, Transaction, WriteTransaction
from journal.errors import StorageFailed
from projections.flows import History, Run, Status, links, runs
from projections.flows import events as e

if TYPE_CHECKING:
    from flowkit.engine.worker import Worker

_WAKES = (e.StepWoken, e.SlotGranted, e.StepResolved)
_RELEASED = e.RunParked(Status.PENDING, "released")

Conclusion = Callable[[WriteTransaction], bool]
"""A write that says whether the run has left this worker."""


def _again(tx: WriteTransaction) -> bool:
    return False


class Claim(msgspec.Struct, frozen=True):
    """A run as its new owner found it."""

    id: str
    pool: str
    deadline: int | None
    history: History
    version: int
    cancelling: bool = False
    resumed: int = 0
    is_rerun: bool = False
    """Whether its last worker left it in mid work."""

    @classmethod
    def read(cls, tx: Transaction, run: Run, *, is_rerun: bool = False) -> Self:
        history, version = History.read(tx, run), tx.version(e.stream_of(run.id))
        return cls(run.id, run.pool, run.deadline, history, version, run.cancelling, run.resumed, is_rerun)

    @classmethod
    def of_new(cls, id: str, started: e.RunStarted, *others: Event) -> Self:
        """Like `read`, for a run whose only events are these, and which has no steps yet."""
        history = History()
        for event in (started, *others):
            history.apply(event, 0)
        return cls(id, started.pool, started.deadline, history, 1 + len(others))


class Ownership:
    def __init__(self, worker: "Worker", claim: Claim, graph: Graph | None) -> None:
        self.id = claim.id
        self.claim = claim
        self.worker = worker
        self.history = claim.history
        self.ledger = Ledger(worker.desk, claim.id, claim.version, claim.history, self)
        self.drive: Drive | None = None
        self.declined = False
        self.ending: Stop | None = None
        """How the run ended, once that is durable."""
        self._graph = graph
        self._cancelling = claim.cancelling
        self._expired = claim.deadline is not None and claim.deadline <= worker.clock.now()
        self._releasing = False
        self._admission: e.RunStarted | None = None

    async def keep(self) -> None:
        """Drive the run until it has left this worker. Raises if the ledger fails."""
        alarm = (
            None if self.claim.deadline is None else self.worker.alarms.set(self.claim.deadline, self._expire)
        )
        try:
            left = False
            while not left:
                conclusion = await (self._unwind() if self.history.unwinding else self._round())
                left = await self.ledger.transact(conclusion)
        finally:
            self.ledger.close()
            self.drive = None
            if alarm is not None:
                alarm.cancel()

    def release(self, *, keeping_irreversible_only: bool) -> None:
        """Give the run up once its steps in flight have ended."""
        self._releasing, self.ledger.patient = True, False
        if self.drive is not None:
            self.drive.drain(keeping_irreversible_only=keeping_irreversible_only)

    def stop(self) -> None:
        if self.drive is not None:
            self.drive.stop()

    def is_being_cancelled(self) -> bool:
        """In a write: whether a cancellation forbids new work. Undos are not new work."""
        return self._cancel_requested() and self.history.unwinding is None

    def troubled(self, error: Exception) -> None:
        if isinstance(error, StorageFailed | LockTimeout):
            self.worker.outcomes.report(self.id, error)
            if self.ledger.failure is None:
                return
        self.ledger.fail(error)
        self.stop()

    def _cancel_requested(self) -> bool:
        return self._cancelling or any(isinstance(event, e.CancelRequested) for event in self.ledger.unread)

    def _recorded(self, error: Exception) -> e.ErrorRecord:
        return record_error(error, faults=self.worker.settings.faults)

    def noticed(self, event: Event) -> None:
        if isinstance(event, e.CancelRequested):
            self._cancelling = True
            self._halt()
        elif isinstance(event, _WAKES) and self.drive and (step := self.drive.live.get(event.step)):
            step.wake()
        elif isinstance(event, e.ENDINGS):
            self.ending = Stop(self.history.flow, event)

    def _expire(self) -> None:
        self._expired = True
        self._halt()

    def _halt(self) -> None:
        if self.history.unwinding is None:
            self.stop()

    def _walk(
        self, graph: Graph, prefix: str, ceiling: e.Groups, *, dispatching: bool = True
    ) -> Awaitable[Cell]:
        self.drive = Drive(
            self, dispatching=dispatching and not self._releasing and self.ledger.failure is None
        )
        allowed = Ceiling(ceiling).intersect(self.worker.settings.ceiling)
        return self.drive.run(graph.root, Frame(prefix, allowed))

    async def _round(self) -> Conclusion:
        halted = self._cancelling or self._expired
        if self._releasing and not halted:
            return partial(self._park, _RELEASED)
        try:
            graph = self._graph = self._plan()
        except Unfit as unfit:
            if halted:
                return self._halted()
            if self.history.plan is None and unfit.defect is not None:
                return partial(self._fail, unfit.defect)
            return partial(self._decline, str(unfit), ())
        cell = await self._walk(graph, "", self.history.ceiling, dispatching=not halted)
        if self._cancelling or self._expired:
            # One more pass, which starts nothing, arms the undos of children that had just ended.
            may_arm_more = not halted and any(vertex.kind == "undo" for vertex in graph.nodes)
            return _again if may_arm_more else self._halted()
        if not cell.settled:
            return self._pause()
        try:
            if cell.error is not None:
                raise cell.error
            if isinstance(cell.value, Handoff):
                return self._hand_off(cell.value)
            target = self._target()
            what = f"the result of {target.name}"
            data, _ = store_derived(
                partial(round_trip, target.contract.result, cell.value, what), self.history
            )
            refuse_secret(data, what, recorded=recorded_values(self.history))
        except Exception as error:
            return partial(self._fail, cell.error or error)
        return partial(self._end, e.RunCompleted(msgspec.Raw(data)))

    def _target(self) -> Declaration[..., Any]:
        target = self.worker.catalog.get(self.history.flow)
        assert target is not None
        return target

    def _plan(self) -> Graph:
        history = self.history
        graph = self._graph or plan_of(self.worker.catalog, history.flow, history.input, self.claim.pool)
        if history.plan is None or history.plan.digest != graph.digest:
            plan = planned(graph)
            adopts = self.worker.settings.on_plan_change == "adopt"
            if history.plan is not None and (not adopts or lost_steps(history, plan.outline)):
                raise Unfit(describe_change(history, plan.outline))
            self.ledger.record(plan)
        return graph

    def _hand_off(self, handoff: Handoff) -> Conclusion:
        target, following = handoff.call.target, self.history.round + 1
        arguments = store_derived(partial(target.contract.store, handoff.arguments), self.history)
        data = target.contract.encode(arguments)
        refuse_secret(data, f"the input of {target.name}", recorded=recorded_values(self.history))
        if target.pool not in ("", self.claim.pool):
            raise Defect(
                f"{target.name} runs in the pool {target.pool!r}, and a run stays in its own: "
                "use `.child(...)`"
            )
        self._graph = None

        def hand_off(tx: WriteTransaction) -> bool:
            if self.is_being_cancelled():
                return False
            most = self._max_rounds(tx)
            if most is not None and following >= most:
                return self._fail(MaxRoundsExceeded(f"run {self.id!r} has had all of its {most} rounds"), tx)
            started = e.RoundStarted(target.name, msgspec.Raw(data), following, handoff.ceiling.groups)
            children = links.unfinished_children(tx, self.id)
            tx.append(e.stream_of(self.id), started)
            endings.cancel_unwanted(tx, children)
            grant_slots(tx)
            return False

        return hand_off

    def _max_rounds(self, tx: WriteTransaction) -> int | None:
        self._admission = self._admission or runs.admission(tx, self.id)
        return self._admission.max_rounds

    def _halted(self) -> Conclusion:
        if self._cancelling:
            return partial(self._start_ending, None, "")
        return partial(self._fail, DeadlineExceeded(f"run {self.id!r} has passed its deadline"))

    def _fail(self, error: Exception, tx: WriteTransaction) -> bool:
        recorded = self._recorded(error)
        step = vars(error).get(FAILED_STEP, "")
        target = self.worker.catalog.get(self.history.flow)
        if isinstance(target, Flow) and target.suspend_on_failure and not self._expired:
            return self._stuck("failure", recorded, step, tx)
        return self._start_ending(recorded, step, tx)

    def _start_ending(self, error: e.ErrorRecord | None, step: str, tx: WriteTransaction) -> bool:
        if not self.history.undos:
            return self._end(e.RunFailed(error, step) if error else e.RunCancelled(), tx)
        tx.append(e.stream_of(self.id), e.RunUnwinding(error, step))
        endings.cancel_awaited_children(tx, self.id)
        grant_slots(tx)
        return False

    def _end(self, ending: e.RunCompleted | e.RunFailed | e.RunCancelled, tx: WriteTransaction) -> bool:
        if self.is_being_cancelled() and not isinstance(ending, e.RunCancelled):
            return False
        endings.end(tx, self.id, ending)
        return True

    async def _unwind(self) -> Conclusion:
        """Wait for the children's undos, and then run this run's, newest first."""
        history = self.history
        assert history.unwinding is not None
        try:
            for graph, prefix, ceiling in self._undo_plans():
                cell = await self._walk(graph, prefix, ceiling)
                if not cell.settled:
                    return self._pause()
                if cell.error is not None:
                    failed_step = vars(cell.error).get(FAILED_STEP, "")
                    return partial(self._stuck, "undo_failed", self._recorded(cell.error), failed_step)
        except Unfit as unfit:
            return partial(self._decline, f"an undo cannot run: {unfit}", ())
        return partial(self._end_unwound, history.unwinding)

    def _undo_plans(self) -> Iterator[tuple[Graph, str, e.Groups]]:
        """Yield each plan to walk while unwinding, with the prefix of its addresses and its ceiling."""
        history = self.history
        if any(step.child and step.status == "abandoned" for step in history.steps.values()):
            yield children_ended(sum(history.generations.values())), e.UNDO_PREFIX, ()
        for armed in reversed(list(history.undos.values())):
            for index, call in enumerate(armed.calls):
                graph = plan_of(self.worker.catalog, call.name, call.input, self.claim.pool)
                yield graph, f"{undo_address(armed.step)}:{index}/", call.ceiling

    def _end_unwound(self, unwinding: e.RunUnwinding, tx: WriteTransaction) -> bool:
        error = None if self._cancel_requested() else unwinding.error
        return self._end(e.RunFailed(error, unwinding.step) if error else e.RunCancelled(), tx)

    def _pause(self) -> Conclusion:
        """Conclude a walk that ended before its root had settled."""
        assert self.drive is not None
        if self.drive.divergence is not None:
            return partial(self._decline, *self.drive.divergence)
        waiting = self.drive.parked_on
        if waiting is None:
            return partial(self._park, _RELEASED)
        if not waiting:
            return partial(self._fail, dependency_cycle())
        waits = [record.wait for record in waiting if record.wait]
        doubt = next((wait for wait in waits if wait.reason == "in_doubt"), None)
        shown = doubt or next((wait for wait in waits if wait.reason == "question"), waits[0])
        until = min((wait.until for wait in waits if wait.until is not None), default=None)
        parked = e.RunParked(
            Status.IN_DOUBT if doubt else Status.SUSPENDED, shown.reason, until, shown.detail
        )
        return lambda tx: (
            not (self.ledger.stirred or any(record.woken for record in waiting)) and self._park(parked, tx)
        )

    def _decline(self, detail: str, steps: tuple[str, ...], tx: WriteTransaction) -> bool:
        self.declined = True
        source = source_of(self.worker.catalog, self.history.flow)
        parked = e.RunParked(
            Status.PLAN_CHANGED, "plan_changed", detail=masked(detail), steps=steps, source=source
        )
        return self._park(parked, tx)

    def _stuck(self, reason: str, error: e.ErrorRecord, step: str, tx: WriteTransaction) -> bool:
        steps = (step,) if step else ()
        return self._park(e.RunParked(Status.SUSPENDED, reason, None, str(error)[:500], steps, error), tx)

    def _park(self, parked: e.RunParked, tx: WriteTransaction) -> bool:
        if self.is_being_cancelled() and parked.status is not Status.PENDING:
            return False
        if self.claim.deadline is not None and self.history.unwinding is None:
            parked = msgspec.structs.replace(
                parked, until=min(self.claim.deadline, parked.until or self.claim.deadline)
            )
        tx.append(e.stream_of(self.id), parked)
        grant_slots(tx)
        if parked.status in (Status.PENDING, Status.PLAN_CHANGED) or parked.until is not None:
            tx.ring(pool_topic(self.claim.pool))
        if parked.error or parked.status in (Status.PLAN_CHANGED, Status.IN_DOUBT):
            tx.ring(SETTLED)
        return True
