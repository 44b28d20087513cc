"""A step's lock on the workspace: it waits for a `Workspace.turn` without holding a thread or the loop."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from flowkit.engine.logs import log
from flowkit.engine.runtime.semaphore import PrioritySemaphore
from flowkit.engine.steps.call import StepCall
from flowkit.workspace import Files, Workspace
from flowkit.workspace.changes import record_name
from journal.common.durations import backoff

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.02
_FIRST_STEP_ASIDE_SECONDS = 1.0
_STEP_ASIDE_SECONDS = 0.1
_SILENT_SECONDS = 8


class WorkspaceLock:
    """Held while one attempt's own code runs, and lent out while that code waits for other steps."""

    def __init__(self, workspace: Workspace, files: Files | None, call: StepCall, *, undoable: bool) -> None:
        self._workspace = workspace
        self._files = files
        self._turn = workspace.turn(files, undoable=undoable, priority=call.priority)
        self._threads = call.run.services.threads
        self._queues = call.run.services.workspace_queues
        self._where = {"run": call.run.id, "step": call.name}
        self._record: str | None = None
        self._first_snapshot = ""
        self._loop = asyncio.get_running_loop()
        self._transition_lock = asyncio.Lock()
        self._loans = 0
        self._is_over = False

    async def take(self, is_interrupted: Callable[[], bool]) -> None:
        """Wait for the turn, unless the step is interrupted first."""
        turn = self._turn
        if turn.try_take_at_once():
            return
        queue, rank = self._queues.setdefault(turn.kind, PrioritySemaphore()), turn.rank
        while True:
            async with queue.hold(rank):
                await self._keep_asking(
                    lambda: self._is_over or is_interrupted() or queue.has_waiter_before(rank)
                )
                if turn.is_held or self._is_over or is_interrupted():
                    return
                await self._in_thread(turn.pause)

    async def _keep_asking(self, should_stop: Callable[[], bool]) -> None:
        turn, began = self._turn, time.monotonic()
        step_aside_after, aside_until, tries = _FIRST_STEP_ASIDE_SECONDS, began, 0
        while not turn.try_take_at_once():
            ask = partial(turn.try_take, stands_aside=time.monotonic() < aside_until)
            if await self._in_thread(ask):
                return
            tries += 1
            await asyncio.sleep(backoff(_FIRST_PAUSE_SECONDS, tries, longest=_LONGEST_PAUSE_SECONDS))
            if should_stop():
                return
            if time.monotonic() - began > step_aside_after:
                if step_aside_after >= _SILENT_SECONDS:
                    log("warning", "a step waits for others to leave the workspace", **self._where)
                # The step in its way may be waiting for one of those behind it.
                aside_until, step_aside_after = time.monotonic() + _STEP_ASIDE_SECONDS, 2 * step_aside_after

    async def begin_attempt(self, step: str, first_snapshot: str | None) -> str:
        """Undo a compensable step's changes so far, track its next ones, and return its first snapshot.

        `step` is a key that all of its attempts share.
        """
        return await self._in_thread(partial(self._begin_attempt, step, first_snapshot))

    async def end_attempt(self) -> list[str]:
        """Record what a compensable step has changed, and return the files."""
        if self._record is None:
            return []
        async with self._transition_lock:
            return await self._in_thread(self._turn.stop_tracking) or []

    async def finish(self, *, will_retry: bool) -> None:
        """Give up the turn for good. Work that must be done again is undone first, so nobody builds on it."""
        if will_retry and self._record is not None:
            async with self._transition_lock:
                with suppress(Exception):  # The next attempt tries again, and reports it.
                    if self._turn.is_held:
                        await self._in_thread(partial(self._undo, self._record, self._first_snapshot))
        self._is_over = True
        await self._hold_if_wanted(lambda: True)

    def abandon(self) -> None:
        """Release whatever `finish` has not, without waiting."""
        self._is_over = True
        if not self._transition_lock.locked():  # Or else whoever has that lock does so next.
            self._turn.abandon()

    async def lend_while(self, wait: Callable[[], Awaitable[T]], is_interrupted: Callable[[], bool]) -> T:
        """Let other steps have the workspace while the step's code waits for them, on any loop."""
        try:
            await self._change_loans(+1, is_interrupted)
            return await wait()
        finally:
            await self._change_loans(-1, is_interrupted)

    async def _change_loans(self, change: int, is_interrupted: Callable[[], bool]) -> None:
        if asyncio.get_running_loop() is self._loop:
            self._loans += change
            await self._hold_if_wanted(is_interrupted)
        elif not self._is_over:
            changing = asyncio.run_coroutine_threadsafe(
                self._change_loans(change, is_interrupted), self._loop
            )
            await asyncio.shield(asyncio.wrap_future(changing))

    async def _hold_if_wanted(self, is_interrupted: Callable[[], bool]) -> None:
        try:
            async with self._transition_lock:
                if self._loans or self._is_over:
                    await self._give_up()
                elif not (self._turn.is_held or is_interrupted()):
                    await self.take(is_interrupted)
                    if self._record is not None and self._turn.is_held:
                        await self._in_thread(partial(self._track_from_now, self._record))
        finally:
            if self._is_over:
                self.abandon()

    async def _give_up(self) -> None:
        if self._turn.has_notice:
            await self._in_thread(self._turn.give_up)
        else:
            self._turn.give_up()

    def _begin_attempt(self, step: str, first_snapshot: str | None) -> str:
        if first_snapshot:
            self._undo(record_name(first_snapshot, step), first_snapshot)
        snapshot = self._workspace.snapshot(self._files)
        self._first_snapshot = first_snapshot or snapshot
        self._record = record_name(self._first_snapshot, step)
        self._turn.track(self._record, snapshot, afresh=True)
        return self._first_snapshot

    def _undo(self, record: str, first_snapshot: str) -> None:
        if kept := self._workspace.undo(record, first_snapshot):
            log("info", "a step's files were restored", **self._where, replaced=str(kept))

    def _track_from_now(self, record: str) -> None:
        self._turn.track(record, self._workspace.snapshot(self._files), afresh=False)

    async def _in_thread(self, function: Callable[[], T]) -> T:
        """A cancellation waits for the thread, since only one at a time may use the turn."""
        working = asyncio.ensure_future(self._threads.call(function))
        try:
            result: T = await asyncio.shield(working)
        except asyncio.CancelledError:
            while not working.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([working])
            raise
        return result
