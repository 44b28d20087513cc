"""Nodes that an action's own code runs.

The code cannot be paused, so to park it is interrupted, and to resume it is run again from the top
while its steps replay. They are matched by key and occurrence, never by order of arrival. New work
waits until every recorded step has been asked for again, so changed code cannot act on half a past.
"""

import asyncio
import threading
from collections.abc import Awaitable
from contextvars import copy_context
from functools import cached_property, partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from flowkit.definition.action import Action
from flowkit.definition.nodes import Call, Done, Node
from flowkit.definition.scope import Scope
from flowkit.errors import ConcurrentKeylessDispatch, Defect, PlanError
from flowkit.plan.checks import structural_faults
from flowkit.plan.graph import Builder
from flowkit.plan.vertex import Vertex
from flowkit.plan.walk import Cell, Frame

if TYPE_CHECKING:
    from flowkit.engine.attempts import AttemptedStep

T = TypeVar("T")

FAILED_STEP = "__flowkit_step__"
"""The key, in a rebuilt exception's `__dict__`, of the address of the step that failed with it."""

_SPENT: Node[None] = Done(None)
_REPLAYS_PER_TURN = 256


class Interrupt(BaseException):
    """Unwinds a synchronous action whose run is parking or ending, as cancellation does an async one."""


class Nest:
    """The runtime of one attempt."""

    # Every attempt has one, and few run any node. So all that can start out shared does.
    defect: Defect | None = None
    """A defect that was raised into the code. Catching it does not make it go away."""
    cut_short = False
    """Whether an `await` was interrupted, so that whatever the code went on to return is void."""
    concurrent = False
    """Whether the code has awaited nodes from several tasks or threads."""
    live_steps = 0
    """How many of its steps have started and not ended. The drive keeps the count."""
    _closed = False
    _caller: int | None = None
    _awaits = 0
    _passed: frozenset[object] = frozenset()

    def __init__(self, step: "AttemptedStep") -> None:
        self.scope = Scope(owners=(step.target,), effects=step.cell.vertex.effects)
        self.held: list[Cell] = []
        """New steps that wait for the recorded ones to be claimed."""
        self.step = step
        self._drive = step.drive
        self._pending: dict[asyncio.Future[Cell], Vertex] = {}
        self._in_flight: dict[str, Vertex] = {}
        self.unclaimed = step.drive.history.owed_by(step.address)
        """The recorded steps that the code has not yet asked for again."""

    @cached_property
    def _builder(self) -> Builder:
        return Builder(self.scope, forgetful=True)

    @cached_property
    def _frame(self) -> Frame:
        frame = Frame(f"{self.step.address}/", self.step.ceiling)
        frame.owner = self
        return frame

    async def arun(self, node: Node[T]) -> T:
        loop = self._drive.worker.loop
        if asyncio.get_running_loop() is not loop:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.arun(node), loop))
        if not self._closed:
            self.concurrent |= asyncio.current_task(loop) is not self.step.task
        return await self._evaluate(node)

    def run(self, node: Node[T]) -> T:
        worker = self._drive.worker
        if threading.get_ident() == worker.thread:
            raise PlanError(
                "invalid_continuation", f"in an async action, write `await {node.name}(...)`", node.site
            )
        if self._closed:
            self.cut_short = True
            raise Interrupt
        self._caller = self._caller or threading.get_ident()
        self.concurrent |= self._caller != threading.get_ident()
        # Lighter than `run_coroutine_threadsafe`, whose second future nobody could cancel.
        ended: SimpleQueue[asyncio.Task[T]] = SimpleQueue()
        context = copy_context()

        def start() -> None:
            task = worker.loop.create_task(self._evaluate_for_thread(node), context=context)
            task.add_done_callback(ended.put)

        worker.threads.mailbox.post(start)
        if (task := ended.get()).cancelled():
            raise Interrupt
        return task.result()

    def close(self) -> bool:
        """Interrupt every `await` of a node, now and from now on, and say whether there has been any."""
        self._closed = True
        for future in self._pending:
            self.cut_short = True
            future.cancel()
        return self._awaits > 0

    async def finish(self) -> None:
        """Stop the steps that the code has left running, and wait until they have."""
        self.step.set_busy(True)
        if self._drive.dispatching:
            for cell in list(self._frame.cells.values()):
                if not cell.settled:
                    self._drive.walk.drop(cell)
            self._drive.advance()
        if self.live_steps:  # Looking for them costs as much as the whole run has in flight.
            await self._drive.steps_ended(self._frame.prefix)

    def check_complete(self) -> bool:
        """After the code has returned: refuse unused nodes, and say whether it claimed all of its past."""
        if self.scope.unused:
            for diagnostic in self._builder.unused():
                diagnostic.raise_if_fatal()
        if self.unclaimed:
            self._drive.diverge(self)
        return not self.unclaimed

    def causes_of(self, error: BaseException) -> tuple[str, ...]:
        """Return the failed steps that the code did not get past: those it raised, or ran nothing after."""
        history, own = self._drive.history, self.step.address
        steps = [step for address in history.enclosed_by(own) for step in history.subtree(address)]
        last_start = max((step.first_order for step in steps if step.members is None), default=0)
        raised: set[object] = set()
        pending, seen = [error], set()
        while pending:
            link = pending.pop()
            if id(link) not in seen:
                seen.add(id(link))
                raised.add(vars(link).get(FAILED_STEP))
                pending += filter(None, (link.__cause__, link.__context__))
                pending += link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        failed = {
            step.address: step
            for step in steps
            if step.status == "failed" and (step.address in raised or step.settled_order > last_start)
        }
        within = {cause: None for step in failed.values() if step.failure for cause in step.failure.causes}
        joins = [step.address for step in steps if failed and step.members and step.first_order > last_start]
        return (*failed, *within, *joins)

    async def _evaluate_for_thread(self, node: Node[T]) -> T:
        self.step.give_up_thread_slot()
        try:
            return await self._evaluate(node)
        finally:
            if not (self._closed or self._pending or self.step.holds_thread_slot):
                await self._drive.worker.threads.acquire(self.step.cell.vertex.priority)
                if self._closed or self.step.holds_thread_slot:
                    self._drive.worker.threads.release()
                else:
                    self.step.holds_thread_slot = True

    def _evaluate(self, node: Node[T]) -> Awaitable[T]:
        turn = None if self._closed or self.step.context is None else self.step.context.turn
        return (
            self._evaluate_now(node) if turn is None else turn.lend_while(partial(self._evaluate_now, node))
        )

    async def _evaluate_now(self, node: Node[T]) -> T:
        if self._closed:
            self.cut_short = True
            await asyncio.sleep(0)  # Code that catches this and asks again must not block the loop.
            raise asyncio.CancelledError
        try:
            vertices = self._plan(node)
        except Defect as defect:
            self.defect = defect
            raise
        drive, future = self._drive, self._drive.worker.loop.create_future()
        root = self._pending[future] = vertices[-1] if vertices else self._builder.vertex_of(node)
        self._awaits += 1
        cell = drive.walk.demand(root, self._frame, partial(self._resolve, future))
        if self.held and not self.unclaimed:
            drive.start_steps(self.held)
        drive.advance()
        try:
            if not future.done():
                self.step.set_busy(False)
            elif self._awaits % _REPLAYS_PER_TURN == 0:
                await asyncio.sleep(0)  # A long replay must not starve the heartbeat.
            await future
            if drive.ledger.failure or not drive.ledger.clean:
                await drive.ledger.commit()
        except asyncio.CancelledError:
            if not (self._closed or cell.settled or self._is_awaited(root)):  # The code has lost interest.
                drive.walk.drop(cell)
                drive.advance()
            raise
        finally:
            del self._pending[future]
            self._let_go(vertices)
            if self.step.nest is self:  # A task that the code left behind may outlive the attempt.
                self.step.set_busy(
                    self._closed or not self._pending or any(each.done() for each in self._pending)
                )
        if cell.error is not None:
            self.defect = cell.error if isinstance(cell.error, Defect) else self.defect
            raise cell.error
        value: T = cell.value
        return value

    def _is_awaited(self, root: Vertex) -> bool:
        return any(vertex is root and not future.done() for future, vertex in self._pending.items())

    def _resolve(self, future: "asyncio.Future[Cell]", cell: Cell) -> None:
        if not future.done():
            future.set_result(cell)
            self.step.set_busy(True)

    def _plan(self, node: Node[Any]) -> list[Vertex]:
        action = self.step.target
        if action.tier != "sealed":
            message = (
                f"{action.name} is {action.tier}, and only a sealed action may run nodes, "
                "since it must be rerun to resume"
            )
            raise PlanError("nested_in_unsealed", message, node.site)
        vertices = self._builder.add(node)
        diagnostics, self._builder.diagnostics = self._builder.diagnostics, []
        for diagnostic in diagnostics:
            diagnostic.raise_if_fatal()
        self._check(node, vertices)
        steps = [vertex for vertex in vertices if vertex.is_step and vertex.item is None]
        for vertex in steps:
            self._refuse_twin(vertex)
        for vertex in steps:
            self._in_flight[vertex.base] = vertex
        if self.unclaimed:
            self.unclaimed -= {self._frame.prefix + vertex.key for vertex in vertices if vertex.is_recorded}
        return vertices

    def _check(self, node: Node[Any], vertices: list[Vertex]) -> None:
        """Refuse what could not run. A loop mostly awaits lone calls of actions that have passed before."""
        lone = node.target if len(vertices) == 1 and isinstance(node, Call) and node.via == "step" else None
        if lone is not None and lone in self._passed:
            return
        for diagnostic in structural_faults(vertices, may_hand_off=False):
            diagnostic.raise_if_fatal()
        self._drive.worker.catalog.preflight(vertices, self._drive.pool)
        if lone is not None:
            self._passed |= {lone}

    def _refuse_twin(self, vertex: Vertex) -> None:
        assert isinstance(vertex.node, Call)
        target, twin = vertex.node.target, self._in_flight.get(vertex.base)
        if twin is None or self._frame.prefix + vertex.key in self._drive.history.steps:
            return
        keyed = isinstance(target, Action) and target.tier == "sealed" and target.idempotency_key is not None
        if not keyed and not (target.built_in and target.name == "sleep"):
            raise ConcurrentKeylessDispatch(
                f"{vertex.node.site}: two equal calls of {target.name} are in flight, and a replay could not "
                "tell them apart: await flowkit's `gather(...)` of both, or give them different arguments"
            )

    def _let_go(self, vertices: list[Vertex]) -> None:
        """Drop finished steps' arguments, or a loop over a growing list would hold all its versions."""
        for vertex in vertices:
            if self._in_flight.get(vertex.base) is vertex:
                del self._in_flight[vertex.base]
            if vertex.is_step and (cell := self._frame.cells.get(vertex)) and cell.settled:
                vertex.node = _SPENT
