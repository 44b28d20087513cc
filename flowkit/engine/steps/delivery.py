"""Handing outcomes to an action's code that runs in several tasks or threads.

Such code can tell in which order its steps ended, so a replay must show it the order of the log. It gets
one outcome at a time: when that is durable, when it has asked for every step that it had by then, and when
it has done all that it does about the previous one. A first run is served in just the same way.
"""

import asyncio
import heapq
import itertools
from collections.abc import Callable
from contextlib import suppress

from flowkit.engine.steps.awaits import Await, Awaiter
from flowkit.engine.steps.loop_hooks import has_ready_callbacks
from flowkit.engine.steps.replay import ReplayGate
from flowkit.engine.steps.run import ActiveRun

_MOST_TURNS = 32
"""Enough for a cancellation to pass through several nested task groups. Code that spins gets no more."""
_THREAD_POLL_SECONDS = 0.001
_THREAD_POLLS = 3


class Deliveries:
    """The outcomes that one run of the code has yet to get. `on_pause` is called when no more can go."""

    def __init__(self, run: ActiveRun, gate: ReplayGate, code: object, on_pause: Callable[[], None]) -> None:
        self._run = run
        self._gate = gate
        self._code = code
        self._on_pause = on_pause
        self._waiting: list[tuple[int, int, Await]] = []
        self._tickets = itertools.count()
        self._durable_through = 0
        self._task: asyncio.Task[None] | None = None
        self._running_thread: tuple[object, asyncio.Future[None]] | None = None

    def add(self, awaited: Await, order: int) -> None:
        heapq.heappush(self._waiting, (order, next(self._tickets), awaited))
        self.look_again()

    def look_again(self) -> None:
        if self._is_next_due() and not self._gate.is_delivering:
            self._gate.is_delivering = True
            self._task = self._run.services.start_task(self._deliver())

    def note_asking(self, awaited: Await) -> None:
        """Stop waiting for a thread that asks for another node, since it has handled the last outcome."""
        if self._running_thread and self._running_thread[0] == awaited.position.caller.owner:
            self._running_thread[1].cancel()

    def _is_next_due(self) -> bool:
        waiting = self._waiting
        while waiting and waiting[0][2].future.done():
            heapq.heappop(waiting)
        self._gate.has_outcomes_waiting = bool(waiting)
        return bool(waiting) and self._gate.has_asked_for_all_before(waiting[0][0])

    async def _deliver(self) -> None:
        writer = self._run.writer
        await self._tasks_have_blocked()
        while self._is_next_due():
            if self._waiting[0][0] > self._durable_through:
                self._durable_through = self._run.history.order
                if not writer.is_clean:
                    with suppress(Exception):
                        await writer.commit()
                if writer.failure:  # The code is about to be interrupted.
                    return
                continue
            awaited = heapq.heappop(self._waiting)[2]
            self._gate.note_given(awaited.cell)
            awaited.future.set_result(None)
            self._is_next_due()
            if awaited.awaiter is Awaiter.THREAD:
                await self._thread_has_blocked(awaited)
            await self._tasks_have_blocked()
        self._gate.is_delivering = False
        self._on_pause()

    async def _tasks_have_blocked(self) -> None:
        for _ in range(_MOST_TURNS):
            if not has_ready_callbacks(self._run.services.loop, self._code):
                return
            await asyncio.sleep(0)

    async def _thread_has_blocked(self, awaited: Await) -> None:
        """Nothing tells when a thread has ended or gone on to other work, so it gets a moment."""
        asked = self._run.services.loop.create_future()
        self._running_thread, polls = (awaited.position.caller.owner, asked), 0
        while polls < _THREAD_POLLS and not asked.done():
            if awaited.has_resumed:
                polls += 1
            await asyncio.wait([asked], timeout=_THREAD_POLL_SECONDS)
        self._running_thread = None
