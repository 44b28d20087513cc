"""Nodes that an action's own code runs.

The code cannot be stored, so unless its run stays warm it is interrupted to park, and to resume it is run
again from the top while its steps replay. `matching` finds each call's record, `replay` holds new steps back
meanwhile, and `delivery` keeps the order in which concurrent code gets its outcomes.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from functools import cached_property, partial
from queue import SimpleQueue
from typing import Any, TypeVar

from flowkit.definition.action import Action
from flowkit.definition.closures import ClosureCall
from flowkit.definition.nodes import Node
from flowkit.definition.scope import Scope
from flowkit.engine.runtime.threads import ThreadSlot
from flowkit.engine.steps.awaits import Await, Awaiter
from flowkit.engine.steps.call import StepCall
from flowkit.engine.steps.callers import Callers
from flowkit.engine.steps.code_tasks import CodeTasks
from flowkit.engine.steps.context import StepContext
from flowkit.engine.steps.delivery import Deliveries
from flowkit.engine.steps.matching import is_interchangeable
from flowkit.engine.steps.phases import StepPhase, StepState
from flowkit.engine.steps.planning import NestedPlanner
from flowkit.engine.steps.remarks import StepRemarks
from flowkit.engine.steps.replay import ReplayGate
from flowkit.engine.steps.run import Scheduler
from flowkit.engine.steps.suspended import may_task_hold_something, may_thread_hold_something
from flowkit.engine.steps.timers import CodeTimer, CodeTimers
from flowkit.errors import Defect, PlanError
from flowkit.plan.cells import Cell, Frame
from flowkit.values.copies import copy_of
from projections.flows.events import PatchDecided

T = TypeVar("T")

_REPLAYS_PER_TURN = 256


class Interrupt(BaseException):
    """Unwinds a synchronous action whose run is parking or ending, as cancellation does an async one."""


class NestedRuntime:
    """Gives `await node` and `node.run()` their meaning, for one run of an action's code.

    The code gets a nested step's outcome only once that is durable.
    """

    def __init__(
        self,
        call: StepCall,
        action: Action[..., Any],
        state: StepState,
        context: StepContext,
        slot: ThreadSlot | None,
        scheduler: Scheduler,
    ) -> None:
        self.scope = Scope(owners=(action,), effects=call.cell.vertex.effects)
        self.gate = context.gate = ReplayGate(call.run, call.address)
        self.defect: Defect | None = None
        """A defect that was raised into the code. Catching it does not make it go away."""
        self.exit: BaseException | None = None
        """A `sys.exit` in one of the code's own tasks or callbacks."""
        self.was_cut_short = False
        """Whether an `await` was interrupted, so that whatever the code went on to return is void."""
        self.loop = call.run.services.loop
        self.task = asyncio.current_task(self.loop)
        self.thread: int | None = None
        """For synchronous code, the id of its own thread."""
        self._call = call
        self._action = action
        self._state = state
        self._context = context
        self._slot = slot
        self._scheduler = scheduler
        self._services = call.run.services
        self._pending: dict[Await, None] = {}
        self._blocked = 0
        """How many of the pending awaits keep a task or a thread waiting."""
        self._answered: set[Await] = set()
        """Those of the pending awaits that have their outcome, and have yet to go on."""
        self._unread: tuple[Cell, ...] = ()
        """The outcomes that were on their way to the code when it was interrupted."""
        self._awaits = 0
        self._last_asked_at = 0.0
        self.is_closed = False

    @property
    def runs_nodes(self) -> bool:
        return self._action.tier == "sealed" and not self._context.is_over

    @property
    def has_run_nodes(self) -> bool:
        return self._awaits > 0

    @property
    def awaits_nodes(self) -> bool:
        return self._blocked > 0 and not self.is_closed

    @property
    def frame(self) -> Frame:
        return self._planner.frame

    @cached_property
    def timers(self) -> CodeTimers:
        return CodeTimers(self._call.run, self, self._action.package)

    async def arun(self, node: Node[T]) -> T:
        loop = asyncio.get_running_loop()
        position = self._callers.here(asyncio.current_task(loop))
        awaited = Await(position, Awaiter.TASK if loop is self.loop else Awaiter.THREAD)
        try:
            if loop is self.loop:
                return await self._evaluate(node, awaited)
            on_our_loop = asyncio.run_coroutine_threadsafe(self._evaluate_elsewhere(node, awaited), self.loop)
            try:
                return await asyncio.wrap_future(on_our_loop)
            except TimeoutError:  # Between threads, asyncio replaces one with a bare copy.
                if not (awaited.has_outcome and awaited.cell.error):
                    raise
            raise awaited.cell.error
        finally:
            _note_resumed(node, awaited)

    def run(self, node: Node[T]) -> T:
        if threading.get_ident() == self._services.loop_thread:
            raise PlanError(
                "invalid_continuation", f"in an async action, write `await {node.name}(...)`", node.site
            )
        if self.is_closed:
            self.was_cut_short = True
            raise Interrupt
        awaited = Await(self._callers.here(None), Awaiter.THREAD)
        # Lighter than `run_coroutine_threadsafe`, whose second future nobody could cancel.
        ended: SimpleQueue[asyncio.Task[T]] = SimpleQueue()

        def start() -> None:
            asyncio.Task(self._evaluate_for_thread(node, awaited), loop=self.loop).add_done_callback(
                ended.put
            )

        self.loop.call_soon_threadsafe(start, context=copy_context())
        task = ended.get()
        _note_resumed(node, awaited)
        if task.cancelled():
            raise Interrupt
        return task.result()

    def start_task(self, create: Callable[..., Any], coroutine: object, options: dict[str, Any]) -> object:
        if self.is_closed or self._action.tier != "sealed":
            return create(coroutine, **options)
        self.gate.is_concurrent = True
        return self._tasks.start(create, coroutine, options)

    def is_patched(self, name: str) -> bool:
        """Any thread may call this. What it records comes before whatever that thread asks for next."""
        if name not in self._patches:
            record = self._call.record
            known = next((each for each in record.patches if each.name == name), None) if record else None
            self._patches[name] = known.is_patched if known else not self.gate.is_replaying
            if known is None:
                decided = partial(
                    self._call.run.writer.record, PatchDecided(self._call.address, name, self._patches[name])
                )
                if threading.get_ident() == self._services.loop_thread:
                    decided()
                else:
                    self.loop.call_soon_threadsafe(decided)
        return self._patches[name]

    def has_busy_steps(self) -> bool:
        return self._scheduler.has_busy_steps()

    def is_busy(self, for_seconds: float) -> bool:
        """Return whether a task is busy with work of its own, unless that has lasted for too long."""
        threads = sum(each.awaiter is Awaiter.THREAD for each in self._pending)
        return (
            self.loop.time() < self._last_asked_at + for_seconds
            and self._tasks.count_waiting_for_io() > threads
        )

    def only_awaits_nodes(self) -> bool:
        """Return whether the code has caught up, holds nothing, and will not go on until a node settles."""
        gate, home, awaiters = self.gate, self._action.package, [each.awaiter for each in self._pending]
        if self.is_closed or gate.unclaimed or gate.held or gate.has_outcomes_waiting:
            return False
        if Awaiter.THREAD in awaiters:  # Any other than its own is taken from some pool.
            return not (
                gate.is_concurrent or self.thread is None or may_thread_hold_something(self.thread, home)
            )
        if gate.is_concurrent and (
            self._tasks.count_waiting_for_io() or self._tasks.count_asleep() > awaiters.count(Awaiter.SLEEP)
        ):
            return False
        is_holding = any(may_task_hold_something(each, home) for each in self._tasks.coroutines())
        return not is_holding and self.timers.are_all_steps()

    def flush(self) -> None:
        self._context.flush()

    def set_timer(self, when: float, fire: "partial[object]", context: Context | None) -> CodeTimer | None:
        if (
            self.is_closed
            or self._action.tier != "sealed"
            or (task := asyncio.current_task(self.loop)) is None
        ):
            return None
        return self.timers.set(when, fire, context, self._callers.here(task))

    def await_timer(self, node: Node[None], awaiter: Awaiter, fire: Callable[[], None]) -> Await:
        """Have a timer's step fire it, unless the await's future is cancelled first."""
        self.gate.is_concurrent = True
        self._ask(node, awaited := Await(self._callers.of_timers, awaiter))

        def on_done(future: "asyncio.Future[None]") -> None:
            self._end(awaited, is_wanted=not future.cancelled())
            if not future.cancelled():
                fire()

        awaited.future.add_done_callback(on_done)
        return awaited

    def close(self) -> None:
        """Interrupt every `await` of a node, now and from now on."""
        self.is_closed = True
        if self._blocked and self._state.stop_reason:
            self._context.discard_output()
        for awaited in self._pending:
            self.was_cut_short |= awaited.awaiter in (Awaiter.TASK, Awaiter.THREAD)
            awaited.future.cancel()
            self._update_phase()

    def abort(self, exit: BaseException) -> None:
        """End the code, which then fails with this."""
        if self.task and not self.is_closed:
            self.exit = exit
            self.close()
            self.task.cancel()

    def end_steps(self) -> Awaitable[None]:
        """Stop the steps that the code has left running, and wait until they have."""
        return self._scheduler.end_frame(self.frame, self._unread)

    def check_complete(self) -> bool:
        """After the code has returned: refuse unused nodes, and say whether it claimed all of its past."""
        if self.scope.unused:
            self._planner.refuse_unused()
        if self.gate.unclaimed:
            self._scheduler.give_up_replay(self.frame)
        return not self.gate.unclaimed

    @cached_property
    def _planner(self) -> NestedPlanner:
        return NestedPlanner(self._call, self._action, self.scope, self.gate)  # Few actions run any node.

    @cached_property
    def _callers(self) -> Callers:
        return Callers(self.task, self.thread)

    @cached_property
    def _patches(self) -> dict[str, bool]:
        return {}

    @cached_property
    def _tasks(self) -> CodeTasks:
        assert self.task is not None
        return CodeTasks(self.loop, self._callers, self.task)

    @cached_property
    def _deliveries(self) -> Deliveries:
        return Deliveries(self._call.run, self.gate, self, self._go_on_if_caught_up)

    async def _evaluate_elsewhere(self, node: Node[T], awaited: Await) -> T:
        """`_evaluate` as a coroutine, so that none of it runs until it is on the engine's loop."""
        return await self._evaluate(node, awaited)

    async def _evaluate_for_thread(self, node: Node[T], awaited: Await) -> T:
        """A thread that waits gives up its slot meanwhile, so that nested steps never starve for one."""
        slot = self._slot
        if slot is None:  # An async action has started a thread of its own.
            return await self._evaluate(node, awaited)
        slot.give_up()
        try:
            return await self._evaluate(node, awaited)
        finally:
            if not (self.is_closed or self._pending):
                await slot.take()
                if self.is_closed:
                    slot.give_up()

    def _evaluate(self, node: Node[T], awaited: Await) -> Awaitable[T]:
        return self._context.while_waiting(partial(self._demand, node, awaited))

    async def _demand(self, node: Node[T], awaited: Await) -> T:
        if self.is_closed:
            self.was_cut_short = True
            await asyncio.sleep(0)  # Code that catches this and asks again must not block the loop.
            raise asyncio.CancelledError
        gate, writer, is_wanted = self.gate, self._call.run.writer, True
        gate.is_concurrent |= bool(awaited.position.caller.lineage)
        self._ask(node, awaited)
        try:
            if not awaited.future.done():
                await awaited.future
            elif self._awaits % _REPLAYS_PER_TURN == 0:
                await asyncio.sleep(0)  # A long replay must not starve the heartbeat.
            if awaited in self._answered and (writer.failure or not writer.is_clean):
                await writer.commit()
        except asyncio.CancelledError:
            is_wanted = False
            raise
        finally:
            self._end(awaited, is_wanted=is_wanted)
        cell, awaited.has_outcome = awaited.cell, True
        awaited.root.readers += 1  # The code has read it, so it keeps its messages whoever else gives it up.
        if cell.error is not None:
            self._scheduler.continue_after_failure(cell)
            self.defect = cell.error if isinstance(cell.error, Defect) else self.defect
            raise cell.error
        value: T = copy_of(cell.value)
        return value

    def _ask(self, node: Node[Any], awaited: Await) -> None:
        self.gate.may_be_replayed = True
        if self._context.streams is not None:
            self._context.streams.before_node()
        try:
            self._planner.plan(node, awaited)
        except Defect as defect:
            self.defect = defect
            raise
        awaited.future = self.loop.create_future()
        self._pending[awaited] = None
        if awaited.awaiter is not Awaiter.TIMEOUT:
            self._blocked += 1
        self._awaits += 1
        if awaited.position.timers:
            self.timers.note_await(awaited)
        has_parts = self.gate.past and len(awaited.vertices) > 1
        expected = (
            [self.frame.prefix + each.key for each in awaited.vertices if each.is_recorded]
            if has_parts
            else ()
        )
        awaited.cell = self._scheduler.demand(
            awaited.root, self.frame, partial(self._answer, awaited), expected
        )
        if type(node) is ClosureCall:
            node.remarks = StepRemarks(self._call.run, awaited.cell.address, lambda: self.is_closed)
        if self.gate.is_concurrent:
            self._last_asked_at = self.loop.time()
            self._deliveries.note_asking(awaited)
        self._go_on_if_caught_up()

    def _end(self, awaited: Await, *, is_wanted: bool) -> None:
        if not is_wanted:
            self._abandon_await(awaited.cell)
        del self._pending[awaited]
        if awaited.awaiter is not Awaiter.TIMEOUT:
            self._blocked -= 1
        self._answered.discard(awaited)
        self._callers.ended_awaits = awaited.ending.number = self._callers.ended_awaits + 1
        self._planner.forget(awaited.vertices)
        self._go_on_if_caught_up()

    def _abandon_await(self, cell: Cell) -> None:
        is_awaited = any(each.root is cell.vertex and not each.future.done() for each in self._pending)
        # An outcome that is being replayed may have reached the code, the first time.
        if is_awaited or (cell.settled and (cell.vertex.readers or self.gate.unclaimed)):
            return
        if not self.is_closed:
            self._scheduler.drop(cell)
        elif cell.settled:
            self._unread += (cell,)

    def _answer(self, awaited: Await, cell: Cell) -> None:
        if awaited.future.done():
            return
        if self.gate.is_concurrent:
            self._deliveries.add(awaited, cell.order)
        else:
            self.gate.note_given(cell)
            awaited.future.set_result(None)
            self._answered.add(awaited)
        self._update_phase()

    def _go_on_if_caught_up(self) -> None:
        if self.gate.has_outcomes_waiting:
            self._deliveries.look_again()
        if self.gate.held and self.gate.has_caught_up and not self.is_closed:
            self._scheduler.release_held(self.frame)
        self._update_phase()

    def _update_phase(self) -> None:
        # A task that the code has left behind may outlive the attempt, and must not change the phase then.
        if self._state.phase in (StepPhase.RUNNING, StepPhase.AWAITING_NODES) and not self._context.is_over:
            only_waits = self.awaits_nodes and not self._answered and not self.gate.is_delivering
            self._state.move(StepPhase.AWAITING_NODES if only_waits else StepPhase.RUNNING)


def _note_resumed(node: Node[Any], awaited: Await) -> None:
    """In the task or thread that awaited: note the step as the cause of the calls that follow."""
    position, awaited.has_resumed = awaited.position, True
    position.caller.awaits, position.caller.sleeps = position.caller.awaits + 1, 0
    if awaited.has_outcome and awaited.cell.order and not is_interchangeable(node):
        position._replace(after=awaited.root.key).enter()
