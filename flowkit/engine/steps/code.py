"""Running an action's code once: on the loop or in a thread, under its timeout, with its nested steps."""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from flowkit.definition.action import Action
from flowkit.definition.nodes import runtime_in_use
from flowkit.definition.references import refuses_tests
from flowkit.definition.runtime import step_in_progress
from flowkit.definition.scope import current_scope
from flowkit.engine.runtime.alarms import Alarm
from flowkit.engine.runtime.threads import ThreadSlot
from flowkit.engine.steps.call import StepCall
from flowkit.engine.steps.context import StepContext
from flowkit.engine.steps.loop_hooks import watched_code
from flowkit.engine.steps.nested import Interrupt, NestedRuntime
from flowkit.engine.steps.phases import StepPhase, StepState
from flowkit.engine.steps.run import Scheduler
from flowkit.errors import InDoubt, StepTimeout
from flowkit.values.failures import is_ctrl_c

_SHORTEST_EXTRA_MS = 1000


class Discarded(Exception):
    """The attempt was interrupted, and how it ended says nothing about the step."""


class StillRunning(Exception):
    """An irreversible action's thread is long past its timeout, so nobody knows how it will end."""


def fail_running_step(error: BaseException) -> None:
    """Fail the step whose code started the current task or callback, if one did."""
    if isinstance(nested := runtime_in_use.get(), NestedRuntime):
        nested.abort(error)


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
        self.thread: asyncio.Future[Any] | None = None
        self._call = call
        self._tier = action.tier
        self._scheduler = scheduler
        self._alarm: Alarm | None = None
        self._timeout_ms = action.timeout_ms
        self._state = state
        self._context = context
        self._slot = slot
        self._task = self.nested.task
        self._timed_out_at: int | None = None

    @property
    def hangs(self) -> bool:
        """Whether a test has said that the code will not end until it is interrupted."""
        return self._context.hangs and not self._context.interrupted

    @property
    def seconds_allowed(self) -> float:
        """How long after `timed_since` the engine next acts."""
        return max(self._timeout_ms or 0, 0 if self._timed_out_at is None else _SHORTEST_EXTRA_MS) / 1000

    async def run(self, code: Callable[..., Any]) -> object:
        """Return what the code returns, or raise what counts as its failure, or `Discarded`."""
        nested = self.nested
        step_in_progress.set(self._context)
        runtime_in_use.set(nested)
        watched_code.set(nested)
        if self._call.run.history.is_of_first_release:
            refuses_tests.set(False)
        current_scope.set(nested.scope)
        value = error = None
        self.start_timeout()
        self._state.move(StepPhase.RUNNING)
        try:
            value = await (
                self._call.invoke(code) if self._slot is None else self._run_in_thread(code, self._slot)
            )
        except BaseException as raised:
            if isinstance(raised, GeneratorExit) or (self._slot is None and is_ctrl_c(raised)):
                raise
            error = raised
        self._state.move(StepPhase.WORKING)
        self.stop_timeout()
        if self._task and self._task.cancelling():
            await self._forget_cancellations(self._task)
        current_scope.set(None)
        nested.close()
        if nested.has_run_nodes:
            await nested.end_steps()
        self._raise_unless_returned(error)
        return value

    def start_timeout(self) -> None:
        if self._timeout_ms is not None:
            services = self._call.run.services
            self._alarm = services.alarms.set(services.clock.now() + self._timeout_ms, self._time_out)
            self.timed_since = time.monotonic()

    def stop_timeout(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
            self.timed_since = None

    def interrupt(self) -> None:
        """Ask the code to end. A thread cannot be made to, so it only hears of it at its next node."""
        self._context.interrupted = True
        self.nested.close()
        if self._task and self._slot is None and self._state.phase is StepPhase.RUNNING:
            self._task.cancel()

    async def _forget_cancellations(self, task: "asyncio.Task[Any]") -> None:
        """The code may cancel its own task, and a task group before Python 3.13 leaves it marked so."""
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0)  # One may still be on its way.
        if self._call.run.services.is_loop_ending and not self._state.stop_reason:
            raise asyncio.CancelledError
        while task.uncancel():
            pass

    def _time_out(self) -> None:
        services = self._call.run.services
        now = services.clock.now()
        if self._slot is not None and self._tier != "sealed" and self._is_worth_waiting(now):
            self._alarm = services.alarms.set(
                now + max(self._timeout_ms or 0, _SHORTEST_EXTRA_MS), self._time_out
            )
            self.timed_since = time.monotonic() if self._timed_out_at is None else self.timed_since
        elif self._task:
            self.timed_since = None
            self._task.cancel()  # A thread is left behind.
        self._timed_out_at = now if self._timed_out_at is None else self._timed_out_at
        self._context.interrupted = True
        self.nested.close()

    def _is_worth_waiting(self, now: int) -> bool:
        """Return whether to wait on for a timed-out thread, so that its effects are still recorded."""
        if self._timed_out_at is None:
            return True
        may_end = self._state.stop_reason is not None or not self._scheduler.is_alone(self._call.address)
        return may_end and now < self._timed_out_at + self._call.run.services.settings.grace

    async def _run_in_thread(self, code: Callable[..., Any], slot: ThreadSlot) -> object:
        self.thread = self._call.run.services.threads.start(partial(self._invoke_in_thread, code))
        value, error = await (self.thread if self._timeout_ms is None else asyncio.shield(self.thread))
        if error is not None:
            raise asyncio.CancelledError if isinstance(error, Interrupt) else error
        if inspect.iscoroutine(value):  # An async function behind a plain decorator.
            slot.give_up()
            self._slot = None
            return await value
        return value

    def _invoke_in_thread(self, code: Callable[..., Any]) -> object:
        self.nested.thread = threading.get_ident()
        return self._call.invoke(code)

    def _raise_unless_returned(self, error: BaseException | None) -> None:
        name, nested = self._call.name, self.nested
        was_cut_short = error is not None or nested.was_cut_short
        is_running = self.thread is not None and not self.thread.done()
        if is_running and self._timed_out_at is not None and self._tier == "irreversible":
            raise StillRunning
        is_handed_over = self._state.stop_reason and self._call.run.services.is_closing
        if isinstance(error, InDoubt) and self._tier == "irreversible" and not is_handed_over:
            raise error
        if was_cut_short and self._state.stop_reason:
            raise Discarded
        if nested.exit is not None:
            raise nested.exit
        if self._timed_out_at is not None and (was_cut_short or self._tier == "compensable"):
            raise StepTimeout(f"{name} ran past its timeout of {(self._timeout_ms or 0) / 1000:g} s")
        if isinstance(error, asyncio.CancelledError):
            raise RuntimeError(f"{name} awaited something that had been cancelled") from error
        if (error := nested.defect or error) is not None:
            raise error
        if not nested.check_complete():
            raise Discarded
