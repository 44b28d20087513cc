"""The task that carries one step until it has settled or been told to stop.

It loops: wait if the step's record says that it is waiting, then take one turn. What a turn is depends
on the kind of step; see `attempts` and `transactional`. All that lasts is in the run's history, so a
step that is picked up after a crash is no special case.
"""

import asyncio
from typing import Protocol, TypeVar

from flowkit.engine.runtime.alarms import Alarm
from flowkit.engine.steps.call import StepCall
from flowkit.engine.steps.failures import failure_events
from flowkit.engine.steps.phases import StepPhase, StepState, StopReason
from flowkit.engine.steps.reporter import AttemptReporter
from flowkit.runs.claims import Fenced
from flowkit.values.failures import as_failure
from projections.flows import StepRecord
from projections.flows import events as e

T = TypeVar("T")


class StepListener(Protocol):
    """Whoever starts a step."""

    def is_held_back(self, address: str) -> bool: ...
    def busy_changed(self, state: StepState) -> None: ...
    def step_ended(self, step: "StepTask") -> None: ...
    def break_down(self, error: Exception) -> None: ...


class StepTask:
    """Starts at once, and tells its listener exactly once that it has ended.

    It is stopped only where that loses nothing: while it waits, or while its own asynchronous code runs.
    Anywhere else it finishes what it is doing first.
    """

    def __init__(self, call: StepCall, listener: StepListener) -> None:
        self.call = call
        self.state = StepState(listener.busy_changed)
        self._run = call.run
        self._services = call.run.services
        self._woken: asyncio.Future[None] | None = None
        self._alarm: Alarm | None = None
        self.waits: tuple[e.StepWaiting, ...] = ()
        """What it last waited for."""
        is_followed = self._services.observers.follow_attempts and not self._run.dry_replay
        self._reporter = AttemptReporter(call) if is_followed else None
        self._is_task_used = False
        """Whether an action's code has run in its task, and may have set context variables there."""
        self.task = self._services.start_task(self._main(listener), call.cell.new_context())

    async def take_turn(self) -> None:
        """Get the step as far as it can go now, and record where that is."""
        raise NotImplementedError

    def enter_code(self, attempt: int, *, resumed: bool) -> None:
        """Note that an action's code is about to run, in this task's context."""
        self._is_task_used = True
        if self._reporter:
            self._reporter.enter(attempt, resumed=resumed)

    def wake(self) -> None:
        """If the step is waiting, have it look again."""
        if self.state.phase is StepPhase.WAITING and self._woken and not self._woken.done():
            self._woken.set_result(None)
            self.state.move(StepPhase.WORKING)

    def stop(self, reason: StopReason) -> None:
        """Have the step end as soon as that loses nothing."""
        was_told = self.state.stop_reason is not None
        if not was_told or reason is StopReason.ABANDONED:
            self.state.stop_reason = reason
        if not was_told:
            self.interrupt()

    def interrupt(self) -> None:
        """End whatever the step is waiting for."""
        self.wake()

    def may_stay_warm(self) -> bool:
        """Return whether the step, which is idle, can stay as it is while its run is parked."""
        return self.state.stop_reason is None

    def pause(self) -> None:
        """Stop watching the clock, since the run is parking."""
        if self._alarm is not None:
            self._alarm.cancel()

    def resume(self) -> None:
        """Go on after `pause`."""
        if self.state.phase is StepPhase.WAITING:
            if (record := self.call.record) and self.blocked_on(record):
                self._set_alarm()
            else:
                self.wake()

    def may_go_on(self, record: StepRecord, wait: e.StepWaiting) -> bool:
        return record.woken or (wait.until is not None and wait.until <= self._services.clock.now())

    def blocked_on(self, record: StepRecord) -> tuple[e.StepWaiting, ...]:
        """Return the waits of which one must end before the step takes another turn."""
        return (record.wait,) if record.wait and not self.may_go_on(record, record.wait) else ()

    async def outcome_of(self, written: "asyncio.Future[T]") -> T:
        """Wait for a transaction that may settle the step."""
        self._run.outcomes_in_flight += 1
        try:
            return await written
        except asyncio.CancelledError:
            await self._run.writer.commit()  # It is written all the same, so the step must not start again.
            raise
        finally:
            self._run.outcomes_in_flight -= 1

    async def _main(self, listener: StepListener) -> None:
        state, task = self.state, self.task
        try:
            if not self._is_task_used:
                self._prepare()
            self._is_task_used = False
            while not state.stop_reason and not ((record := self.call.record) and record.settled):
                if self._is_task_used:  # What one attempt has set must not reach the next.
                    self.task = self._services.start_task(self._main(listener), self.call.cell.new_context())
                    return
                try:
                    if record and (
                        (waits := self.blocked_on(record)) or listener.is_held_back(record.address)
                    ):
                        await self._wait(waits)
                    else:
                        await self.take_turn()
                except asyncio.CancelledError:
                    if not state.stop_reason and self._services.is_loop_ending:
                        self._run.writer.fail(Fenced(self._run.id))
                        break
                    self.task.uncancel()  # An action's code has seen this task, and may cancel it later.
                if self._reporter:
                    self._reporter.turn_ended()
        except BaseException as error:
            listener.break_down(as_failure(error))
        finally:
            if self.task is task:
                if self._reporter:
                    self._reporter.turn_ended()
                state.move(StepPhase.WORKING)
                listener.step_ended(self)
                state.move(StepPhase.ENDED)

    def _prepare(self) -> None:
        """If the step has no input or key that can be stored, that is how it fails."""
        call = self.call
        try:
            call.prepare()
        except (Exception, SystemExit) as error:
            now = self._services.clock.now()
            self._run.writer.record(
                e.StepStarted(call.address, call.name), *failure_events(call, error, 1, now, now)
            )

    async def _wait(self, waits: tuple[e.StepWaiting, ...]) -> None:
        self.waits, self._woken = waits, self._services.loop.create_future()
        self._set_alarm()
        self._run.writer.flush()
        self.state.move(StepPhase.WAITING)
        try:
            await self._woken
        finally:
            self.state.move(StepPhase.WORKING)
            if self._alarm is not None:
                self._alarm.cancel()

    def _set_alarm(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        until = min((wait.until for wait in self.waits if wait.until is not None), default=None)
        self._alarm = None if until is None else self._services.alarms.set(until, self.wake)
