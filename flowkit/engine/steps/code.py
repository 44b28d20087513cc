"""Running an action's code once: on the loop or in a thread, under its timeout, with its nested steps."""

import asyncio
import inspect
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from flowkit.definition.action import Action
from flowkit.definition.nodes import runtime_in_use
from flowkit.definition.runtime import step_in_progress
from flowkit.definition.scope import current_scope
from flowkit.engine.runtime.threads import ThreadSlot
from flowkit.engine.steps.call import StepCall
from flowkit.engine.steps.context import StepContext
from flowkit.engine.steps.nested import Interrupt, NestedRuntime
from flowkit.engine.steps.phases import StepPhase, StepState
from flowkit.engine.steps.run import Scheduler
from flowkit.errors import StepTimeout


class Discarded(Exception):
    """The attempt was interrupted, and how it ended says nothing about the step."""


class CodeRun:
    """One run of an action's code, in the step's own task. With a thread `slot`, the code is synchronous.

    When `run` ends, no step that the code started is still under way.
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
        self.nested = NestedRuntime(call, action, state, context, slot, scheduler)
        self.timed_since: float | None = None
        """While the code runs and its timeout has yet to pass: since when, in real time."""
        self._call = call
        self._timeout_ms = action.timeout_ms
        self._state = state
        self._context = context
        self._slot = slot
        self._task = self.nested.task
        self._has_timed_out = False

    async def run(self, code: Callable[..., Any]) -> object:
        """Return what the code returns, or raise what counts as its failure, or `Discarded`."""
        nested, services, timeout = self.nested, self._call.run.services, self._timeout_ms
        step_in_progress.set(self._context)
        runtime_in_use.set(nested)
        current_scope.set(nested.scope)
        alarm = value = error = None
        if timeout is not None:
            alarm = services.alarms.set(services.clock.now() + timeout, self._time_out)
            self.timed_since = time.monotonic()
        self._state.move(StepPhase.RUNNING)
        try:
            value = await (
                self._call.invoke(code) if self._slot is None else self._run_in_thread(code, self._slot)
            )
        except (GeneratorExit, KeyboardInterrupt):
            raise
        except BaseException as raised:
            error = raised
        self._state.move(StepPhase.WORKING)
        if alarm is not None:
            alarm.cancel()
            self.timed_since = None
        assert self._task is not None
        if self._task.cancelling() and not (self._has_timed_out or self._state.stop_reason):
            raise asyncio.CancelledError  # The loop itself is being shut down.
        while self._task.uncancel():
            pass
        current_scope.set(None)
        nested.close()
        if nested.has_run_nodes:
            await nested.end_steps()
        self._raise_unless_returned(error)
        return value

    def interrupt(self) -> None:
        """Ask the code to end. A thread cannot be made to, so it only hears of it at its next node."""
        self._context.interrupted = True
        self.nested.close()
        if self._task and self._slot is None and self._state.phase is StepPhase.RUNNING:
            self._task.cancel()

    def _time_out(self) -> None:
        self._has_timed_out, self.timed_since = True, None
        self._context.interrupted = True
        self.nested.close()
        if self._task:
            self._task.cancel()  # A thread is left behind.

    async def _run_in_thread(self, code: Callable[..., Any], slot: ThreadSlot) -> object:
        value, error = await self._call.run.services.threads.start(partial(self._call.invoke, code))
        if error is not None:
            raise asyncio.CancelledError if isinstance(error, Interrupt | KeyboardInterrupt) else error
        if inspect.iscoroutine(value):  # An async function behind a plain decorator.
            slot.give_up()
            self._slot = None
            return await value
        return value

    def _raise_unless_returned(self, error: BaseException | None) -> None:
        name, nested = self._call.name, self.nested
        was_cut_short = error is not None or nested.was_cut_short
        if was_cut_short and self._state.stop_reason:
            raise Discarded
        if was_cut_short and self._has_timed_out:
            raise StepTimeout(f"{name} ran past its timeout of {(self._timeout_ms or 0) / 1000:g} s")
        if isinstance(error, asyncio.CancelledError):
            raise RuntimeError(f"{name} awaited something that had been cancelled") from error
        if (error := nested.defect or error) is not None:
            raise error
        if not nested.check_complete():
            raise Discarded
