"""One worker's time with one run: from its claim until it ends, parks, or is taken away.

Each pass walks the current round, or the undos, and then makes one write, which `decide` chooses.

A run that parks warm does so in the middle of a walk, which pauses. If this worker claims the run again,
the walk goes on. If the run is evicted, the walk is stopped, and `drive` returns the park that was written.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextvars import Context
from functools import partial
from typing import Any, Protocol

import msgspec

from flowkit.definition.declaration import Declaration
from flowkit.definition.flow import Flow
from flowkit.engine.derived_values import recorded_values, store_derived, stored_input
from flowkit.engine.execution import decision as d
from flowkit.engine.execution.decision import Cause, RunPhase
from flowkit.engine.execution.given_up_children import arm_undos, unread_children
from flowkit.engine.execution.late_results import LateResults
from flowkit.engine.execution.lost_commits import LostCommits
from flowkit.engine.execution.scheduler import StepScheduler
from flowkit.engine.execution.writer import FlushTimer, RunWriter
from flowkit.engine.plans import (
    CannotResume,
    children_ended,
    context_of,
    describe_namesakes,
    describe_new_plan,
    plan_of_round,
    plan_of_undo,
    planned,
    refuse_to_begin,
    source_of,
)
from flowkit.engine.runtime.alarms import Alarm
from flowkit.engine.runtime.services import Services
from flowkit.engine.steps.failures import FAILED_STEP
from flowkit.engine.steps.run import ActiveRun
from flowkit.errors import Defect, PlanError
from flowkit.plan.cells import Cell
from flowkit.plan.graph import Graph
from flowkit.plan.walk import Handoff
from flowkit.runs import transitions
from flowkit.runs.changes import lost_steps
from flowkit.runs.claims import Claim, Fenced
from flowkit.runs.lookup import existing
from flowkit.runs.rewinding import undo_prefix
from flowkit.values.error_classes import ErrorClasses, preferred_classes
from flowkit.values.failures import record_error
from flowkit.values.masking import masked, refuse_secret
from journal import Event, LockTimeout, Record, WriteTransaction
from journal.errors import JournalError, StorageFailed
from projections.flows import events as e
from projections.flows import links, runs

_WAKES = (e.StepWoken, e.SlotGranted, e.StepResolved)
_BYTES_PER_RUN = 40_000
_BYTES_PER_STEP = 2000
_COPIES_OF_A_VALUE = 3
"""Its JSON, the walk's value, and the copy that the code was given."""


class Owner(Protocol):
    """The worker's side of an execution."""

    def report_storage_error(self, id: str, error: JournalError) -> None:
        """Report a commit that has failed for a reason that may be temporary."""

    def keep_warm(self, execution: "RunExecution", parked: Record) -> None:
        """Take a run that has parked warm, and later `wake` or `evict` it."""

    def evict(self, id: str) -> None:
        """Evict a run if it is being kept warm."""


class RunExecution:
    """Drives one run. It leaves only by a write that ends or parks the run, or by raising.

    `lent` is the context of a caller who waits for the run.
    """

    def __init__(
        self,
        claim: Claim,
        graph: Graph | None,
        lent: Context | None,
        services: Services,
        timer: FlushTimer,
        owner: Owner,
    ) -> None:
        self.claim = claim
        self.writer = RunWriter(claim, timer, self._on_event, self.break_down)
        self.scheduler: StepScheduler | None = None
        self.ending: e.RunCompleted | e.RunFailed | e.RunCancelled | None = None
        """How the run ended, once that is durable."""
        self._history = claim.history
        self._run = ActiveRun(
            claim.id, claim.pool, claim.history, self.writer, services, claim.is_rerun, claim.priority
        )
        self._late_results = LateResults(self._run)
        self._lost_commits = LostCommits(self._run, self._late_results)
        self._services = services
        self._owner = owner
        self._deadline_alarm: Alarm | None = None
        self._warm_park: transitions.Park | None = None
        self._redefinitions = 0
        """The registry's count as the run began to park warm, before anyone could see it parked."""
        """How it has parked, from that commit until the commit of its next claim."""
        self._graph = graph
        self._lent = lent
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
        self._watch_deadline()
        try:
            while True:
                began_in = self._phase
                if began_in is not RunPhase.CANCELLING:
                    self._lost_commits.doubt_those_without_keys()
                if self._has_lookups_due(began_in):
                    await self._lost_commits.look_up(self._plan_in_context, is_halted=began_in in d.HALTED)
                end = await (self._walk_undos() if began_in in d.UNDOING else self._walk_round())
                if (self._history.doubts or self._run.unverified) and await self._account_for_doubts(end):
                    continue
                decision = await self.writer.transact(partial(self._conclude, end, began_in, self._phase))
                if isinstance(decision, d.Unwind):
                    self._move(Cause.UNWIND)
                elif isinstance(decision, d.NextRound):
                    self._previous_graph, self._graph = self._graph, None
                elif not isinstance(decision, d.Rewalk):
                    return decision
        except Fenced:
            if self._warm_park is None:
                raise
            return self._warm_park
        finally:
            self.writer.close()
            self.scheduler = None
            if self._deadline_alarm is not None:
                self._deadline_alarm.cancel()

    def release(self, *, keeping_irreversible_only: bool) -> None:
        """Give the run up once its steps in flight have ended."""
        self._is_releasing, self.writer.retries_storage_errors = True, False
        if self.scheduler is not None:
            self.scheduler.drain(keeping_irreversible_only=keeping_irreversible_only)

    def stop(self) -> None:
        """Interrupt every step."""
        self._late_results.stop()
        if self.scheduler is not None:
            self.scheduler.stop()

    def break_down(self, error: Exception) -> None:
        """Stop for good, unless this is a failed commit that the writer will try again."""
        if isinstance(error, StorageFailed | LockTimeout):
            self._owner.report_storage_error(self.claim.id, error)
            if self.writer.failure is None:
                return
        self.writer.fail(error)
        self.stop()

    # Parking warm

    @property
    def may_wake(self) -> bool:
        """Whether a run that has parked warm is just as it was then."""
        deadline = self.claim.deadline
        is_in_time = deadline is None or deadline > self._services.clock.now()
        is_paused = self.scheduler is not None and self.scheduler.is_paused
        return is_in_time and is_paused and not (self.writer.has_held_writes or self.writer.failure)

    def footprint(self) -> tuple[int, int]:
        """Return about how many bytes it holds, and how many threads."""
        assert self.scheduler is not None
        history = self._history
        steps = max(len(history.steps), len(self._graph.nodes) if self._graph else 0)
        values = _COPIES_OF_A_VALUE * (len(history.input) + history.result_bytes)
        size = _BYTES_PER_RUN + _BYTES_PER_STEP * steps + values
        return size, sum(code.thread is not None for code in self.scheduler.codes())

    def wake(self, news: list[Record], claim: Callable[[WriteTransaction], object]) -> None:
        """Go on after parking warm. `claim` raises `Fenced` or takes the run, ahead of any other write."""
        assert self.scheduler is not None
        self._run.is_rerun, self._run.has_woken_warm = False, True
        self.writer.post(claim)  # The woken steps' own writes share its commit.
        self.writer.stop_holding(news)
        self._watch_deadline()
        self.scheduler.resume()

    def evict(self) -> None:
        """Interrupt the code of a run that has parked warm."""
        self.break_down(Fenced(self.claim.id))

    @property
    def has_stale_code(self) -> bool:
        """Whether anything has been declared again since the run parked warm."""
        return self._redefinitions != self._services.registry.redefinitions

    def _park_warm(self, blocked: d.Blocked) -> bool:
        assert self.scheduler is not None
        if self._phase is not RunPhase.FORWARD or self._history.doubts or self._services.is_closing:
            return False
        self._redefinitions = self._services.registry.redefinitions
        self.scheduler.pause(partial(self._owner.evict, self.claim.id))
        self.writer.transact_and_hold(partial(self._write_park, blocked)).add_done_callback(self._after_park)
        return True

    def _write_park(self, blocked: d.Blocked, tx: WriteTransaction) -> tuple[transitions.Park, Record] | None:
        """Park, unless there is news. So the run is never ended here, with its code still suspended."""
        is_woken = any(self._history.steps[wait.step].woken for wait in blocked.waits)
        if is_woken or self.writer.has_external_events:
            return None
        id, version = self.claim.id, tx.version(e.stream_of(self.claim.id))
        park = d.decide(d.RunState(id, RunPhase.FORWARD, blocked, deadline=self.claim.deadline))
        assert isinstance(park, transitions.Park)
        transitions.park(tx, id, self.claim.pool, park)
        return park, next(runs.events_after(tx, id, version))

    def _after_park(self, written: "asyncio.Future[tuple[transitions.Park, Record] | None]") -> None:
        if written.exception() or self.scheduler is None:  # The writer has reported that.
            return
        if (result := written.result()) is None:
            self.writer.stop_holding()
            self.scheduler.resume()
            return
        self._warm_park, parked = result
        if self._deadline_alarm is not None:
            self._deadline_alarm.cancel()
        self._owner.keep_warm(self, parked)

    def _watch_deadline(self) -> None:
        if self.claim.deadline is not None:
            expire = partial(self._move, Cause.DEADLINE)
            self._deadline_alarm = self._services.alarms.set(self.claim.deadline, expire)

    def _on_event(self, event: Event) -> None:
        if isinstance(event, e.CancelRequested):
            self._move(Cause.CANCEL)
        elif isinstance(event, e.RunClaimed):
            self._warm_park = None
        elif isinstance(event, _WAKES) and self.scheduler is not None:
            self.scheduler.on_step_woken(event.step)
        elif isinstance(event, e.ENDINGS):
            self.ending = event

    def _move(self, cause: Cause) -> None:
        self._phase = d.moved(self._phase, cause)
        if self._phase in d.HALTED:
            self.stop()

    def _has_lookups_due(self, phase: RunPhase) -> bool:
        is_halted = phase in d.HALTED
        return (is_halted or not self._is_releasing) and self._lost_commits.are_due(is_halted=is_halted)

    async def _account_for_doubts(self, end: d.WalkEnd) -> bool:
        """If the run is ending, deal with the doubts that its walk has left. Say if that settled any."""
        if isinstance(end, d.Blocked | d.Diverged | d.Stopped) and self._phase not in d.HALTED:
            return False
        return await self._lost_commits.account_for_given_up(self._plan_in_context)

    def _conclude(
        self, end: d.WalkEnd, began_in: RunPhase, phase: RunPhase, tx: WriteTransaction
    ) -> d.Decision:
        id, history, graph = self.claim.id, self._history, self._graph
        phase = d.moved(phase, Cause.CANCEL) if self.writer.cancel_requested else phase
        if self._has_lookups_due(phase):
            return d.Rewalk()
        flow = self._services.registry.get(history.flow, history.origin, history.step_names)
        was_halted = began_in is RunPhase.FORWARD and phase in d.HALTED
        waits = end.waits if isinstance(end, d.Blocked) else history.doubts.values()
        is_woken = any(history.steps[wait.step].woken for wait in waits)
        state = d.RunState(
            id,
            phase,
            end,
            has_undos=self._may_have_undos(end, phase),
            may_arm_undos=was_halted
            and graph is not None
            and any(node.kind == "undo" for node in graph.nodes),
            suspends_on_failure=isinstance(flow, Flow) and flow.suspend_on_failure,
            max_rounds=runs.admission(tx, id).max_rounds if isinstance(end, d.NextRound) else None,
            deadline=self.claim.deadline,
            has_news=self.writer.has_external_events or is_woken,
            doubts=tuple(history.doubts.values()),
            has_unknown_commit=phase in d.HALTED and self._lost_commits.are_in_doubt,
        )
        match decision := d.decide(state):
            case d.Complete(value):
                if history.undos and self._hands_over_undos(tx):
                    transitions.hand_over_undos(tx, id, history.undos.values())
                transitions.end(tx, id, e.RunCompleted(value, history.count_failed_items()))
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

    def _may_have_undos(self, end: d.WalkEnd, phase: RunPhase) -> bool:
        if self._history.undos or self.writer.was_given_undos:
            return True
        may_unwind = phase in d.HALTED or isinstance(end, d.Fail | d.NextRound)
        return may_unwind and bool(unread_children(self._history))

    def _hands_over_undos(self, tx: WriteTransaction) -> bool:
        started = runs.admission(tx, self.claim.id)
        first = self._services.registry.get(started.flow, started.origin, self._history.step_names)
        return not isinstance(first, Flow) or first.is_undone_with_parent

    async def _walk(self, graph: Graph, prefix: str, ceiling: e.Groups, context: Context) -> Cell | d.WalkEnd:
        """Return the root's cell if it has settled, or else why it has not."""
        starts_steps = not (self._phase in d.HALTED or self._is_releasing or self.writer.failure)
        park_warm = self._park_warm if self._services.settings.warm_runs else None
        self.scheduler = StepScheduler(
            self._run, self.break_down, starts_steps=starts_steps, park_warm=park_warm
        )
        out_of_order = len(self._run.out_of_order)
        end = await self.scheduler.run(graph.root, prefix, ceiling, context)
        if len(self._run.out_of_order) > out_of_order:
            return await self._walk(graph, prefix, ceiling, context)
        return self._masked_with_source(end) if isinstance(end, d.Diverged) else end

    async def _walk_round(self) -> d.WalkEnd:
        if self._is_releasing and self._phase is RunPhase.FORWARD:
            return d.Stopped()
        try:
            graph, context = self._plan_in_context()
        except CannotResume as unfit:
            can_never_run = self._history.plan is None and unfit.defect is not None
            return (
                self._failure(unfit.defect) if can_never_run and unfit.defect else self._diverged(str(unfit))
            )
        root = await self._walk(graph, "", self._history.ceiling, context)
        if not isinstance(root, Cell):
            return root
        if root.error is not None:
            return self._failure(root.error, self._raises_of_first_flow() if self._history.round else None)
        if self._may_owe_undos_to_parent() and (unfinished := await self._wait_for_children()):
            return unfinished
        try:
            if isinstance(root.value, Handoff):
                return self._hand_off(root.value)
            return self._complete(graph.target, root.value)
        except Exception as error:
            return self._failure(error)

    def _may_owe_undos_to_parent(self) -> bool:
        """Return whether a parent would need the undo of a child that this run has given up."""
        if not unread_children(self._history):
            return False
        with self._services.journal.read() as tx:
            return bool(links.parents(tx, self.claim.id))

    async def _wait_for_children(self) -> d.WalkEnd | None:
        """Wait for the children that were given up, and arm the undos of those that succeeded."""
        history = self._history
        if any(step.child and step.status == "abandoned" for step in history.steps.values()):
            waiting = children_ended(sum(history.generations.values()))
            if unfinished := await self._walk_undo(waiting, e.UNDO_PREFIX, (), Context()):
                return unfinished
        doubts = await arm_undos(self._run, self._late_results, self._plan_in_context)
        return d.Blocked(doubts) if doubts else None

    async def _walk_undos(self) -> d.WalkEnd:
        """Wait for the children's undos, and then run this run's, newest first."""
        if unfinished := await self._wait_for_children():
            return unfinished
        try:
            for plan in self._undo_plans():
                if unfinished := await self._walk_undo(*plan):
                    return unfinished
        except CannotResume as unfit:
            return self._diverged(f"an undo cannot run: {unfit}")
        unwinding = self._history.unwinding
        return d.Undone(d.Fail(unwinding.error, unwinding.step) if unwinding and unwinding.error else None)

    async def _walk_undo(
        self, graph: Graph, prefix: str, ceiling: e.Groups, context: Context
    ) -> d.WalkEnd | None:
        """Walk one of the plans of an unwinding run, and return why it has not succeeded."""
        root = await self._walk(graph, prefix, ceiling, context)
        if not isinstance(root, Cell):
            return root
        return None if root.error is None else self._failure(root.error)

    def _undo_plans(self) -> Iterator[tuple[Graph, str, e.Groups, Context]]:
        """Yield the plan of each undo, with its addresses' prefix, its ceiling and context."""
        history, registry = self._history, self._services.registry
        for armed in reversed(list(history.undos.values())):
            for index, call in enumerate(armed.calls):
                context, prefix = context_of(registry, armed.variables, self._lent), undo_prefix(armed, index)
                graph = context.copy().run(
                    plan_of_undo, registry, history, call, prefix, self.claim.pool, record=self.writer.record
                )
                yield graph, prefix, call.ceiling, context

    def _plan_in_context(self) -> tuple[Graph, Context]:
        context = context_of(self._services.registry, self._history.variables, self._lent)
        graph = self._graph = context.copy().run(self._plan)
        if classes := graph.target.error_classes:
            preferred_classes.set(classes)  # For the walk, which this task begins, and then for the steps.
            context.run(preferred_classes.set, classes)
        return graph, context

    def _plan(self) -> Graph:
        history, registry = self._history, self._services.registry
        graph = self._graph or plan_of_round(
            registry, history, self.claim.pool, lent=self._lent, record=self.writer.record
        )
        if graph is not self._graph and (fault := describe_namesakes(history, graph)):
            raise CannotResume(fault)
        if history.plan is None or history.plan.digest != graph.digest:
            plan = planned(graph)
            if history.plan is None:
                try:
                    refuse_to_begin(graph, self._previous_graph)
                except PlanError as error:
                    raise CannotResume(str(error), error) from None
            adopts = self._services.settings.on_plan_change == "adopt"
            if history.plan is not None and (not adopts or lost_steps(history, plan.outline)):
                raise CannotResume(describe_new_plan(history, graph))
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
        if target.limits and target.name != self._history.flow:
            with self._services.journal.read() as tx:
                if existing(tx, self.claim.id).flow != target.name:
                    raise Defect(
                        f"{target.name} has a limit on its runs, and a run keeps those that it began "
                        "with: use `.child(...)` or `.detached(...)`"
                    )
        number, ceiling = self._history.round + 1, handoff.ceiling.groups
        return d.NextRound(
            e.RoundStarted(target.name, data, number, ceiling, target.origin, self._history.variables)
        )

    def _failure(self, error: Exception, raises: ErrorClasses | None = None) -> d.Fail:
        recorded = record_error(error, faults=self._services.settings.faults, raises=raises)
        return d.Fail(recorded, vars(error).get(FAILED_STEP, ""))

    def _raises_of_first_flow(self) -> ErrorClasses | None:
        """The caller knows only the flow that it started, whichever round fails."""
        with self._services.journal.read() as tx:
            started = runs.admission(tx, self.claim.id)
        flow = self._services.registry.get(started.flow, started.origin)
        return flow.raises if flow else None

    def _diverged(self, detail: str) -> d.Diverged:
        return self._masked_with_source(d.Diverged(detail))

    def _masked_with_source(self, end: d.Diverged) -> d.Diverged:
        source = source_of(self._services.registry, self._history.flow)
        return msgspec.structs.replace(end, detail=masked(end.detail), source=source)
