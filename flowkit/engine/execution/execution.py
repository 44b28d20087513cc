"""One worker's time with one run: from its claim until it ends, parks, or is taken away.

Each pass walks the current round, or the undos, and then makes one write, which `decide` chooses.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec

from flowkit.definition.declaration import Declaration
from flowkit.definition.flow import Flow
from flowkit.engine.execution import decision as d
from flowkit.engine.execution.decision import Cause, RunPhase
from flowkit.engine.execution.scheduler import StepScheduler
from flowkit.engine.execution.writer import FlushTimer, RunWriter
from flowkit.engine.plans import (
    Unfit,
    children_ended,
    declaration_of,
    describe_new_plan,
    foreign_code,
    plan_of,
    plan_of_round,
    planned,
    refuse_to_begin,
    source_of,
)
from flowkit.engine.recorded import recorded_values, store_derived, stored_input
from flowkit.engine.runtime.services import Services
from flowkit.engine.steps.doubts import unwanted_verdict
from flowkit.engine.steps.failures import FAILED_STEP
from flowkit.engine.steps.run import ActiveRun
from flowkit.errors import Defect, PlanError
from flowkit.plan.cells import Cell
from flowkit.plan.graph import Graph
from flowkit.plan.walk import Handoff
from flowkit.runs import transitions
from flowkit.runs.changes import lost_steps
from flowkit.runs.claims import Claim
from flowkit.runs.rewinding import undo_address
from flowkit.values.codec import ValueCodec
from flowkit.values.failures import record_error
from flowkit.values.masking import masked, refuse_secret
from journal import Event, LockTimeout, WriteTransaction
from journal.errors import JournalError, StorageFailed
from projections.flows import events as e
from projections.flows import runs

_WAKES = (e.StepWoken, e.SlotGranted, e.StepResolved)
_ANY: ValueCodec[Any] = ValueCodec(Any)


class RunExecution:
    """Drives one run. It leaves only by a write that ends or parks the run, or by raising.

    `on_storage_error` hears of each commit that fails for a reason that may pass.
    """

    def __init__(
        self,
        claim: Claim,
        graph: Graph | None,
        services: Services,
        timer: FlushTimer,
        on_storage_error: Callable[[JournalError], None],
    ) -> None:
        self.claim = claim
        self.writer = RunWriter(claim, timer, self._on_event, self.break_down)
        self.scheduler: StepScheduler | None = None
        self.ending: e.RunCompleted | e.RunFailed | e.RunCancelled | None = None
        """How the run ended, once that is durable."""
        self._history = claim.history
        self._run = ActiveRun(claim.id, claim.pool, claim.history, self.writer, services, claim.is_rerun)
        self._services = services
        self._on_storage_error = on_storage_error
        self._graph = graph
        self._previous_graph: Graph | None = None
        self._phase = RunPhase.UNDOING_FAILURE if claim.history.unwinding else RunPhase.FORWARD
        self._is_releasing = False
        if claim.cancelling:
            self._move(Cause.CANCEL)
        if claim.deadline is not None and claim.deadline <= services.clock.now():
            self._move(Cause.DEADLINE)

    @property
    def crashes(self) -> int:
        """How many workers the run has lost since a step last settled."""
        return self.claim.crashes if self._run.is_rerun else 0

    async def drive(self) -> d.Decision:
        """Return the decision by which the run has left this worker. Raises if its writer fails."""
        deadline, expire = self.claim.deadline, partial(self._move, Cause.DEADLINE)
        alarm = None if deadline is None else self._services.alarms.set(deadline, expire)
        try:
            while True:
                began_in = self._phase
                end = await (self._walk_undos() if began_in in d.UNDOING else self._walk_round())
                if self._history.doubts and self._account_for_doubts(end):
                    continue
                decision = await self.writer.transact(partial(self._conclude, end, began_in, self._phase))
                if isinstance(decision, d.Unwind):
                    self._move(Cause.UNWIND)
                elif isinstance(decision, d.NextRound):
                    self._previous_graph, self._graph = self._graph, None
                elif not isinstance(decision, d.Rewalk):
                    return decision
        finally:
            self.writer.close()
            self.scheduler = None
            if alarm is not None:
                alarm.cancel()

    def release(self, *, keeping_irreversible_only: bool) -> None:
        """Give the run up once its steps in flight have ended."""
        self._is_releasing, self.writer.retries_storage_errors = True, False
        if self.scheduler is not None:
            self.scheduler.drain(keeping_irreversible_only=keeping_irreversible_only)

    def stop(self) -> None:
        """Interrupt every step."""
        if self.scheduler is not None:
            self.scheduler.stop()

    def break_down(self, error: Exception) -> None:
        """Stop for good, unless this is a failed commit that the writer will try again."""
        if isinstance(error, StorageFailed | LockTimeout):
            self._on_storage_error(error)
            if self.writer.failure is None:
                return
        self.writer.fail(error)
        self.stop()

    def _on_event(self, event: Event) -> None:
        if isinstance(event, e.CancelRequested):
            self._move(Cause.CANCEL)
        elif isinstance(event, _WAKES) and self.scheduler is not None:
            self.scheduler.wake(event.step)
        elif isinstance(event, e.ENDINGS):
            self.ending = event

    def _move(self, cause: Cause) -> None:
        self._phase = d.moved(self._phase, cause)
        if self._phase in d.HALTED:
            self.stop()

    def _account_for_doubts(self, end: d.WalkEnd) -> bool:
        """Show the doubts that the walk has left behind, or record their verdicts. Say if there was any."""
        if isinstance(end, d.Blocked | d.Diverged | d.Stopped) and self._phase not in d.HALTED:
            return False
        history, has_settled = self._history, False
        for address, doubt in list(history.doubts.items()):
            record = history.steps[address]
            if record.resolution:
                action = self._services.registry.get(record.name, record.origin)
                self.writer.record(unwanted_verdict(record, action.contract.result if action else _ANY))
                has_settled = True
            elif record.wait is None:
                self.writer.record(doubt)
        return has_settled

    def _conclude(
        self, end: d.WalkEnd, began_in: RunPhase, phase: RunPhase, tx: WriteTransaction
    ) -> d.Decision:
        id, history, graph = self.claim.id, self._history, self._graph
        phase = d.moved(phase, Cause.CANCEL) if self.writer.cancel_requested else phase
        flow = self._services.registry.get(history.flow, history.origin, history.step_names)
        was_halted = began_in is RunPhase.FORWARD and phase in d.HALTED
        waits = end.waits if isinstance(end, d.Blocked) else history.doubts.values()
        is_woken = any(history.steps[wait.step].woken for wait in waits)
        state = d.RunState(
            id,
            phase,
            end,
            has_undos=bool(history.undos) or self.writer.was_given_undos,
            may_arm_undos=was_halted
            and graph is not None
            and any(node.kind == "undo" for node in graph.nodes),
            suspends_on_failure=isinstance(flow, Flow) and flow.suspend_on_failure,
            max_rounds=runs.admission(tx, id).max_rounds if isinstance(end, d.NextRound) else None,
            deadline=self.claim.deadline,
            has_news=self.writer.has_external_events or is_woken,
            doubts=tuple(history.doubts.values()),
        )
        match decision := d.decide(state):
            case d.Complete(value):
                if history.undos and self._hands_over_undos(tx):
                    transitions.hand_over_undos(tx, id, history.undos.values())
                transitions.end(tx, id, e.RunCompleted(value))
            case d.Fail(error, step):
                transitions.end(tx, id, e.RunFailed(error, step))
            case d.Cancel():
                transitions.end(tx, id, e.RunCancelled())
            case d.NextRound(started):
                transitions.next_round(tx, id, started)
            case d.Unwind(failure):
                transitions.unwind(
                    tx, id, failure.error if failure else None, failure.step if failure else ""
                )
            case transitions.Park():
                transitions.park(tx, id, self.claim.pool, decision)
        return decision

    def _hands_over_undos(self, tx: WriteTransaction) -> bool:
        started = runs.admission(tx, self.claim.id)
        first = self._services.registry.get(started.flow, started.origin, self._history.step_names)
        return not isinstance(first, Flow) or first.is_undone_with_parent

    async def _walk(self, graph: Graph, prefix: str, ceiling: e.Groups) -> Cell | d.WalkEnd:
        """Return the root's cell if it has settled, or else why it has not."""
        starts_steps = not (self._phase in d.HALTED or self._is_releasing or self.writer.failure)
        self.scheduler = StepScheduler(self._run, self.break_down, starts_steps=starts_steps)
        out_of_order = len(self._run.out_of_order)
        end = await self.scheduler.run(graph.root, prefix, ceiling)
        if len(self._run.out_of_order) > out_of_order:
            return await self._walk(graph, prefix, ceiling)
        return self._to_record(end) if isinstance(end, d.Diverged) else end

    async def _walk_round(self) -> d.WalkEnd:
        if self._is_releasing and self._phase is RunPhase.FORWARD:
            return d.Stopped()
        try:
            graph = self._graph = self._plan()
        except Unfit as unfit:
            can_never_run = self._history.plan is None and unfit.defect is not None
            return (
                self._failure(unfit.defect) if can_never_run and unfit.defect else self._diverged(str(unfit))
            )
        root = await self._walk(graph, "", self._history.ceiling)
        if not isinstance(root, Cell):
            return root
        if root.error is not None:
            return self._failure(root.error)
        try:
            if isinstance(root.value, Handoff):
                return self._hand_off(root.value)
            return self._complete(graph.target, root.value)
        except Exception as error:
            return self._failure(error)

    async def _walk_undos(self) -> d.WalkEnd:
        """Wait for the children's undos, and then run this run's, newest first."""
        try:
            for graph, prefix, ceiling in self._undo_plans():
                root = await self._walk(graph, prefix, ceiling)
                if not isinstance(root, Cell):
                    return root
                if root.error is not None:
                    return self._failure(root.error)
        except Unfit as unfit:
            return self._diverged(f"an undo cannot run: {unfit}")
        unwinding = self._history.unwinding
        return d.Undone(d.Fail(unwinding.error, unwinding.step) if unwinding and unwinding.error else None)

    def _undo_plans(self) -> Iterator[tuple[Graph, str, e.Groups]]:
        """Yield each plan to walk while unwinding, with the prefix of its addresses and its ceiling."""
        history = self._history
        if any(step.child and step.status == "abandoned" for step in history.steps.values()):
            yield children_ended(sum(history.generations.values())), e.UNDO_PREFIX, ()
        for armed in reversed(list(history.undos.values())):
            for index, call in enumerate(armed.calls):
                undo = declaration_of(self._services.registry, call.name, call.origin)
                graph = plan_of(self._services.registry, undo, call.input, self.claim.pool)
                yield graph, f"{undo_address(armed.step)}:{index}/", call.ceiling

    def _plan(self) -> Graph:
        history, registry = self._history, self._services.registry
        graph = self._graph or plan_of_round(registry, history, self.claim.pool)
        if graph is not self._graph and (fault := foreign_code(history, graph)):
            raise Unfit(fault)
        if history.plan is None or history.plan.digest != graph.digest:
            plan = planned(graph)
            if history.plan is None:
                try:
                    refuse_to_begin(graph, self._previous_graph)
                except PlanError as error:
                    raise Unfit(str(error), error) from None
            adopts = self._services.settings.on_plan_change == "adopt"
            if history.plan is not None and (not adopts or lost_steps(history, plan.outline)):
                raise Unfit(describe_new_plan(history, graph))
            self.writer.record(plan)
        return graph

    def _complete(self, target: Declaration[..., Any], value: object) -> d.Complete:
        what = f"the result of {target.name}"
        data, _ = store_derived(
            partial(target.contract.result.encoding.round_trip, value, what), self._history
        )
        refuse_secret(data, what, recorded=recorded_values(self._history))
        return d.Complete(msgspec.Raw(data))

    def _hand_off(self, handoff: Handoff) -> d.NextRound:
        target = handoff.call.target
        data = stored_input(target, handoff.arguments, self._history, f"the input of {target.name}")
        if target.pool not in ("", self.claim.pool):
            raise Defect(
                f"{target.name} runs in the pool {target.pool!r}, and a run stays in its own: "
                "use `.child(...)`"
            )
        number, ceiling = self._history.round + 1, handoff.ceiling.groups
        return d.NextRound(e.RoundStarted(target.name, data, number, ceiling, target.origin))

    def _failure(self, error: Exception) -> d.Fail:
        return d.Fail(
            record_error(error, faults=self._services.settings.faults), vars(error).get(FAILED_STEP, "")
        )

    def _diverged(self, detail: str) -> d.Diverged:
        return self._to_record(d.Diverged(detail))

    def _to_record(self, end: d.Diverged) -> d.Diverged:
        source = source_of(self._services.registry, self._history.flow)
        return msgspec.structs.replace(end, detail=masked(end.detail), source=source)
