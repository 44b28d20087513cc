"""Nodes that an action's own code runs.

The code cannot be paused, so to park it is interrupted, and to resume it is run again from the top
while its steps replay. They are matched by key and occurrence, never by order of arrival.
"""

import asyncio
import threading
from collections.abc import Awaitable
from contextvars import copy_context
from functools import cached_property, partial
from queue import SimpleQueue
from typing import Any, TypeVar

from flowkit.definition.action import Action
from flowkit.definition.nodes import Node
from flowkit.definition.scope import Scope
from flowkit.engine.runtime.threads import ThreadSlot
from flowkit.engine.steps.call import StepCall
from flowkit.engine.steps.context import StepContext
from flowkit.engine.steps.phases import StepPhase, StepState
from flowkit.engine.steps.planning import NestedPlanner
from flowkit.engine.steps.replay import ReplayGate
from flowkit.engine.steps.run import Scheduler
from flowkit.errors import Defect, PlanError
from flowkit.plan.cells import Cell
from flowkit.plan.vertex import Vertex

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
        self.gate = context.gate = ReplayGate(call.run.history, call.address)
        self.defect: Defect | None = None
        """A defect that was raised into the code. Catching it does not make it go away."""
        self.exit: BaseException | None = None
        """A `sys.exit` in one of the code's own tasks or callbacks."""
        self.was_cut_short = False
        """Whether an `await` was interrupted, so that whatever the code went on to return is void."""
        self.task = asyncio.current_task(call.run.services.loop)
        self._call = call
        self._action = action
        self._state = state
        self._context = context
        self._slot = slot
        self._scheduler = scheduler
        self._services = call.run.services
        self._first_thread: int | None = None
        self._pending: dict[asyncio.Future[Cell], Vertex] = {}
        self._answered: set[asyncio.Future[Cell]] = set()
        """Those of the pending awaits that have their outcome, and have yet to go on."""
        self._unread: tuple[Cell, ...] = ()
        """The outcomes that were on their way to the code when it was interrupted."""
        self._awaits = 0
        self._is_closed = False

    @property
    def has_run_nodes(self) -> bool:
        return self._awaits > 0

    async def arun(self, node: Node[T]) -> T:
        loop = self._services.loop
        if asyncio.get_running_loop() is not loop:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.arun(node), loop))
        if not self._is_closed:
            self.gate.is_concurrent |= asyncio.current_task(loop) is not self.task
        return await self._evaluate(node)

    def run(self, node: Node[T]) -> T:
        loop, thread = self._services.loop, threading.get_ident()
        if thread == self._services.loop_thread:
            raise PlanError(
                "invalid_continuation", f"in an async action, write `await {node.name}(...)`", node.site
            )
        if self._is_closed:
            self.was_cut_short = True
            raise Interrupt
        self._first_thread = self._first_thread or thread
        self.gate.is_concurrent |= self._first_thread != thread
        # Lighter than `run_coroutine_threadsafe`, whose second future nobody could cancel.
        ended: SimpleQueue[asyncio.Task[T]] = SimpleQueue()

        def start() -> None:
            asyncio.Task(self._evaluate_for_thread(node), loop=loop).add_done_callback(ended.put)

        loop.call_soon_threadsafe(start, context=copy_context())
        if (task := ended.get()).cancelled():
            raise Interrupt
        return task.result()

    def close(self) -> None:
        """Interrupt every `await` of a node, now and from now on."""
        self._is_closed = True
        for future in self._pending:
            self.was_cut_short = True
            future.cancel()
            self._update_phase()

    def abort(self, exit: BaseException) -> None:
        """End the code, which then fails with this."""
        if self.task and not self._is_closed:
            self.exit = exit
            self.close()
            self.task.cancel()

    def end_steps(self) -> Awaitable[None]:
        """Stop the steps that the code has left running, and wait until they have."""
        return self._scheduler.end_frame(self._planner.frame, self._unread)

    def check_complete(self) -> bool:
        """After the code has returned: refuse unused nodes, and say whether it claimed all of its past."""
        if self.scope.unused:
            self._planner.refuse_unused()
        if self.gate.unclaimed:
            self._scheduler.diverge(*self.gate.divergence())
        return not self.gate.unclaimed

    @cached_property
    def _planner(self) -> NestedPlanner:
        return NestedPlanner(self._call, self._action, self.scope, self.gate)  # Few actions run any node.

    async def _evaluate_for_thread(self, node: Node[T]) -> T:
        """A thread that waits gives up its slot meanwhile, so that nested steps never starve for one."""
        slot = self._slot
        if slot is None:  # An async action has started a thread of its own.
            return await self._evaluate(node)
        slot.give_up()
        try:
            return await self._evaluate(node)
        finally:
            if not (self._is_closed or self._pending):
                await slot.take()
                if self._is_closed:
                    slot.give_up()

    def _evaluate(self, node: Node[T]) -> Awaitable[T]:
        return self._context.while_waiting(partial(self._demand, node))

    async def _demand(self, node: Node[T]) -> T:
        if self._is_closed:
            self.was_cut_short = True
            await asyncio.sleep(0)  # Code that catches this and asks again must not block the loop.
            raise asyncio.CancelledError
        try:
            root, vertices = self._planner.plan(node)
        except Defect as defect:
            self.defect = defect
            raise
        writer, future = self._call.run.writer, self._services.loop.create_future()
        self._pending[future] = root
        self._awaits += 1
        cell = self._scheduler.demand(root, self._planner.frame, partial(self._answer, future))
        try:
            if not future.done():
                self._update_phase()
                await future
                self.gate.awaits_news = False
            elif self._awaits % _REPLAYS_PER_TURN == 0:
                await asyncio.sleep(0)  # A long replay must not starve the heartbeat.
            if writer.failure or not writer.is_clean:
                await writer.commit()
        except asyncio.CancelledError:
            self._lose_interest(cell)
            raise
        finally:
            del self._pending[future]
            self._answered.discard(future)
            self._planner.forget(vertices)
            self._update_phase()
        root.readers += 1  # The code has read it, so it keeps its messages whoever else gives it up.
        if cell.error is not None:
            self._scheduler.go_past(cell)
            self.defect = cell.error if isinstance(cell.error, Defect) else self.defect
            raise cell.error
        value: T = cell.value
        return value

    def _lose_interest(self, cell: Cell) -> None:
        # An outcome that is being replayed did reach the code, the first time.
        if self._is_awaited(cell.vertex) or (cell.settled and (cell.vertex.readers or self.gate.unclaimed)):
            return
        if not self._is_closed:
            self._scheduler.drop(cell)
        elif cell.settled:
            self._unread += (cell,)

    def _is_awaited(self, root: Vertex) -> bool:
        return any(vertex is root and not future.done() for future, vertex in self._pending.items())

    def _answer(self, future: "asyncio.Future[Cell]", cell: Cell) -> None:
        if not future.done():
            future.set_result(cell)
            self._answered.add(future)
            self._update_phase()

    def _update_phase(self) -> None:
        # A task that the code has left behind may outlive the attempt, and then has no say.
        if self._state.phase in (StepPhase.RUNNING, StepPhase.AWAITING_NODES) and not self._context.is_over:
            only_waits = self._pending and not self._answered and not self._is_closed
            self._state.move(StepPhase.AWAITING_NODES if only_waits else StepPhase.RUNNING)
