"""Steps that run as attempts of an action's own code, outside any transaction.

    workspace lock -> cache -> thread slot -> shared limits -> snapshot -> start recorded -> code -> outcome

All that a step must queue for comes before its start is recorded, so one that only queued is never in doubt.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from flowkit.definition.action import Action, is_async
from flowkit.definition.closures import ClosureCall
from flowkit.engine.runtime.threads import ThreadSlot
from flowkit.engine.steps.call import StepCall, result_codec
from flowkit.engine.steps.code import CodeRun, Discarded, StillRunning
from flowkit.engine.steps.context import StepContext
from flowkit.engine.steps.doubts import STILL_RUNNING, in_doubt, needs_verdict, verdict_on
from flowkit.engine.steps.failures import (
    FAILED_STEP,
    check_repeatable,
    failure_events,
    nested_causes,
    unfinished_starts,
    was_killed_by_stop_signal,
)
from flowkit.engine.steps.nested import NestedRuntime
from flowkit.engine.steps.overrun import OverrunWait, overrun_of, track_overrun
from flowkit.engine.steps.phases import StepPhase, StopReason
from flowkit.engine.steps.run import Scheduler
from flowkit.engine.steps.task import StepListener, StepTask
from flowkit.errors import Defect, InDoubt, InfraInterruptRetriesExhausted, StepTimeout
from flowkit.retry import GiveUp, InfraInterrupt
from flowkit.runs import limits, transitions
from flowkit.values.failures import is_ctrl_c, record_error
from journal import Event
from projections.flows import StepRecord
from projections.flows import events as e

if TYPE_CHECKING:
    from flowkit.engine.steps.cache import StepCache
    from flowkit.engine.steps.in_process import ProcessAttempt
    from flowkit.engine.steps.workspace import WorkspaceScope

_LIMITS = ("concurrency", "rate")
_SIGNAL_SECONDS = 0.25
"""A signal to the whole process group may end a step's command before this process has heard it."""


class AttemptedStep(StepTask):
    """Runs an action's code at most once for each recorded start, and only when all before is durable."""

    def __init__(self, call: StepCall, listener: StepListener, scheduler: Scheduler) -> None:
        super().__init__(call, listener)
        assert isinstance(call.target, Action)
        self.code_run: CodeRun | None = None
        """The attempt under way."""
        self.overrun_wait: OverrunWait | None = None
        self._action: Action[..., Any] = call.target
        self._scheduler = scheduler
        self._has_asked_for_slot = False
        self._interruptions = 0
        self._scope: WorkspaceScope | None = None
        self._cache: StepCache | None = None
        self._process: ProcessAttempt | None = None
        self._setup_error: Exception | None = None
        """What went wrong before the attempt. It is recorded as the attempt's failure, and no code runs."""
        self._doubts: tuple[e.StepWaiting, ...] = ()
        """Steps that the code has left in doubt. Only a replay can arm their undos, so it is not settled."""

    def interrupt(self) -> None:
        if self.state.phase is StepPhase.QUEUED:
            self.task.cancel()
        elif self.code_run is not None:
            self.code_run.interrupt()
        super().interrupt()

    def may_stay_warm(self) -> bool:
        if self.code_run is None:
            return super().may_stay_warm()
        # Parking gives up a limit's slot, and must give up a claim to files.
        scope, effects = self._scope, self.call.cell.vertex.effects
        holds_files = scope is not None and bool(scope.files is not None or (effects and effects.writes))
        return not (self._has_concurrency or holds_files) and self.code_run.nested.only_awaits_nodes()

    def pause(self) -> None:
        super().pause()
        if self.code_run is not None:
            self.code_run.stop_timeout()
            if self._reporter:  # Observers hear the same of a park whether or not the run stays warm.
                self._reporter.turn_ended()

    def resume(self) -> None:
        super().resume()
        if self.code_run is not None and self.state.phase is not StepPhase.WORKING:
            self.code_run.start_timeout()  # As a replay would.
            if self._reporter and (record := self.call.record):
                self.call.cell.new_context().run(self._reporter.enter, record.attempt, resumed=True)

    def may_go_on(self, record: StepRecord, wait: e.StepWaiting) -> bool:
        # A run that was stuck has lost its place in line, so each new owner asks for the slot once.
        return super().may_go_on(record, wait) or (wait.reason in _LIMITS and not self._has_asked_for_slot)

    def blocked_on(self, record: StepRecord) -> tuple[e.StepWaiting, ...]:
        if self._run.dry_replay:
            return ()
        if self._doubts and all(self._run.history.steps[each.step].is_in_doubt for each in self._doubts):
            return self._doubts
        if record.wait is None:
            return self._nested_waits(record)
        # The run must not park in a backoff, or another worker could try again beside the thread.
        return () if record.wait.reason == "backoff" and overrun_of(self.call) else super().blocked_on(record)

    def _nested_waits(self, record: StepRecord) -> tuple[e.StepWaiting, ...]:
        """A limited action whose code would only come back to the same waits does not ask for its slot."""
        if not (record.was_parked and record.status == "running" and self._has_concurrency):
            return ()
        inner = [each for each in self._run.history.subtree(record.address) if each.status != "abandoned"]
        waits = [(each, each.wait) for each in inner if each.wait]
        has_news = any(StepTask.may_go_on(self, *each) for each in waits)
        return () if has_news else tuple(wait for _, wait in waits)

    async def take_turn(self) -> None:
        record = self.call.record
        if record and record.unsettled and self.call.is_irreversible and needs_verdict(record):
            codec, collected = result_codec(self.call.node), self.call.cell.frame.collects
            self._run.writer.record(verdict_on(record, codec, self.call.store, collected=collected))
            return
        if thread := overrun_of(self.call):
            await self._wait_for(thread)
            return
        node = self.call.node
        code = node.code if type(node) is ClosureCall else self._services.registry.code_of(self._action)
        assert code is not None
        slot = self._slot_for(code)
        if self._run.dry_replay:
            await self._attempt(code, slot)
            self.state.stop_reason = self.state.stop_reason or StopReason.RUN_STOPPING  # There is no retry.
            return
        try:
            if self._uses_workspace_or_cache() and await self._enter_and_reuse():
                return
            if slot and not self.state.stop_reason:
                await self._queue_for(slot.take())
            if self._process and not self.state.stop_reason:
                await self._queue_for(self._process.load(code))
            if not self.state.stop_reason and (not self.call.quotas or await self._pass_limits()):
                await self._attempt(code, slot)
        finally:
            if self._process:
                self._process.leave()
            if slot:
                slot.give_up()
            if self._scope:
                await self._scope.leave()

    def _slot_for(self, code: Any) -> ThreadSlot | None:
        """Return what the code must hold to run: a thread's slot, a process's, or nothing on the loop."""
        services, action = self._services, self._action
        if action.process and not (self._run.dry_replay or services.registry.is_faked(action)):
            from flowkit.engine.steps.in_process import ProcessAttempt  # Most programs never pay for it.

            self._process, threads = ProcessAttempt(self.call), services.processes.threads
        elif is_async(code):
            return None
        else:
            threads = services.threads
        return ThreadSlot(threads, self.call.priority)

    async def _wait_for(self, thread: "asyncio.Future[Any]") -> None:
        self.overrun_wait = OverrunWait(self.call, self._action, thread)
        await self._queue_for(self.overrun_wait.wait())
        if not thread.done():
            error = StepTimeout(f"{self.call.name} was not tried again, as its last thread has not ended")
            collected = self.call.cell.frame.collects
            await self._settle(e.StepFailed(self.call.address, record_error(error), collected=collected))

    def _uses_workspace_or_cache(self) -> bool:
        action = self._action
        declares = action.cache or action.files or action.tier == "compensable"
        is_keyed = action.tier == "sealed" and self.call.declared_key is not None
        return bool(declares or is_keyed or self._services.settings.workspace)

    async def _enter_and_reuse(self) -> bool:
        """Wait for the workspace. Then settle the step from the cache, and say whether that was possible."""
        # These import the workspace, which would add a tenth to the start-up of programs that have none.
        from flowkit.engine.steps.cache import StepCache
        from flowkit.engine.steps.workspace import WorkspaceScope

        call, self._cache, self._setup_error = self.call, None, None
        self._scope = scope = WorkspaceScope(call, self._action, self.state)
        try:
            await self._queue_for(scope.enter())
            if StepCache.applies_to(call, self._action) and not self.state.stop_reason:
                self._cache = StepCache(call, self._action, scope.files)
                if (value := await self._cache.reuse()) is not None:
                    attempt = call.record.attempt if call.record else 1
                    await self._settle(
                        call.started(attempt),
                        e.StepCompleted(call.address, value, cached=True, entry=self._cache.stream),
                    )
                    return True
        except Exception as error:
            self._setup_error = error
        return False

    async def _queue_for(self, turn: Awaitable[None]) -> None:
        self.state.move(StepPhase.QUEUED)
        try:
            await turn
        finally:
            self.state.move(StepPhase.WORKING)

    @property
    def _has_concurrency(self) -> bool:
        return bool(self._action.limits and self._action.limits.concurrency)

    async def _pass_limits(self) -> bool:
        self._has_asked_for_slot = True
        run, address, record = self._run, self.call.address, self.call.record
        is_resuming = bool(record and record.unsettled and run.history.enclosed_by(address))
        # An attempt that goes on after a wait has been counted against the rate already.
        quotas = [quota for quota in self.call.quotas if not (is_resuming and quota.period)]
        return not quotas or await run.writer.transact(
            lambda tx: limits.admit_step(tx, run.id, address, quotas, self.call.priority, record)
        )

    async def _attempt(self, code: Any, slot: ThreadSlot | None) -> None:
        call, writer, record = self.call, self._run.writer, self.call.record
        number = record.attempt if record else 1
        is_resumed = bool(record and record.unsettled and self._run.history.is_midway(record))
        has_begun = record and record.attempts and record.status != "reopened"
        started_at = record.started_at if record and has_begun else self._services.clock.now()
        if record and record.wait and record.wait.reason == "interrupted" and not self._interruptions:
            self._interruptions = unfinished_starts(record)  # It was parked or moved meanwhile.
        snapshot = await self._take_snapshot(self._scope) if self._scope else None
        # All that came before must be durable. A start that can be lost at no cost gets no commit of its own.
        # After a crash it does, so that the log says which step keeps killing workers.
        matters = self._action.tier != "sealed" or call.declared_key is not None or self._run.is_rerun
        must_commit = matters or not writer.is_clean
        writer.record(call.started(number, snapshot, None if must_commit else self._services.clock.now()))
        if must_commit:
            await writer.commit()
        if self.state.stop_reason:
            return
        self.enter_code(number, resumed=is_resumed)
        context = StepContext(call, number, started_at, scope=self._scope)
        code_run = self._process.code_run if self._process else CodeRun
        self.code_run = code_run(call, self._action, self.state, context, slot, self._scheduler)
        try:
            events: list[Event] = [
                await self._complete_in(self._scope, partial(self.code_run.run, code))
                if self._scope
                else e.StepCompleted(call.address, call.store(await self.code_run.run(code)))
            ]
        except Discarded:
            return
        except StillRunning:
            events = [in_doubt(call.address, call.name, result_codec(call.node), STILL_RUNNING)]
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:
            if error is writer.failure or (slot is None and is_ctrl_c(error)):
                raise
            if await self._failed_from_stop_signal(error):
                return
            events = self._events_after(error, number, started_at)
            if self._failed_during_replay(self.code_run.nested, events[-1], error):
                return
        finally:
            context.close()
            if (thread := self.code_run.thread) and not thread.done():
                track_overrun(call, thread)
            # The task's context holds `nested`, so both would be left to the garbage collector.
            self.code_run.nested.task = None
            self.code_run = None
        self._doubts = self._scheduler.doubts_with_undos(call.address) if self._run.history.doubts else ()
        if self._doubts:
            return
        await self._settle(*events)
        if context.outside is not None and isinstance(events[-1], e.StepCompleted):
            self._services.spawn(context.outside.follow_up(writer.commit()))

    def _failed_during_replay(self, code: NestedRuntime, last: Event, error: BaseException) -> bool:
        """Park the run if its code fails before its replay has caught up. A failure would start the undos."""
        record, is_final = self.call.record, isinstance(last, e.StepFailed)
        is_own = not (isinstance(error, StepTimeout) and FAILED_STEP not in vars(error))
        if record and is_final and is_own and code.gate.went_further_before(record.settled_order, error):
            self._scheduler.give_up_replay(code.frame, error)
            return True
        return False

    async def _failed_from_stop_signal(self, error: BaseException) -> bool:
        """If the signal that is stopping this worker may have caused a failure, hand the step over."""
        services, was_killed = self._services, was_killed_by_stop_signal(error)
        if was_killed and not services.is_closing:
            await asyncio.sleep(_SIGNAL_SECONDS)
        if not (
            services.is_closing if was_killed else services.was_signalled and not self.call.is_irreversible
        ):
            return False
        self._scheduler.drain(keeping_irreversible_only=False)
        self.stop(StopReason.RUN_STOPPING)
        return True

    async def _take_snapshot(self, scope: "WorkspaceScope") -> str | None:
        try:
            return None if self._setup_error else await scope.take_snapshot()
        except Exception as error:
            self._setup_error = error
            return None

    async def _complete_in(
        self, scope: "WorkspaceScope", run_code: Callable[[], Awaitable[object]]
    ) -> e.StepCompleted:
        if self._setup_error is not None:
            raise self._setup_error
        completed, evidence = await scope.watch(run_code)
        return await self._cache.share(completed, evidence) if self._cache else completed

    async def _settle(self, *events: Event) -> None:
        run, written, record = self._run, None, self.call.record
        # A step that is answered from the cache may still be in line.
        has_slot = self._has_concurrency or (record and record.wait and record.wait.reason in _LIMITS)
        # The history takes in a recorded event at once, and so before those that the log will have first.
        if run.outcomes_in_flight:
            written = run.writer.transact(lambda tx: tx.append(e.stream_of(run.id), *events))
        else:
            run.writer.record(*events)
        if has_slot:
            run.writer.post(partial(transitions.release_slot, run=run.id, step=self.call.address))
        if written is not None:
            await self.outcome_of(written)

    def _events_after(self, error: BaseException, number: int, started_at: int) -> list[Event]:
        """Return the events that end an attempt, or that pause it if only the infrastructure failed."""
        call, now, policy = self.call, self._services.clock.now(), self._action.interrupt_retry
        if policy and isinstance(error, InfraInterrupt) and FAILED_STEP not in vars(error):
            self._interruptions += 1
            delay = policy.decide(self._interruptions, error)
            try:
                if isinstance(delay, GiveUp):
                    raise InfraInterruptRetriesExhausted(call.name, self._interruptions)
                check_repeatable(call, number)
                return [e.StepWaiting(call.address, call.name, "interrupted", until=now + round(delay))]
            except Defect as verdict:
                verdict.__cause__, error = error, verdict
        self._interruptions = 0
        self._run.unverified.pop(call.address, None)
        causes = nested_causes(self._run.history, call.address, error)
        if not (isinstance(error, InDoubt) and call.is_irreversible):
            return failure_events(call, error, number, started_at, now, causes)
        doubt = in_doubt(call.address, call.name, result_codec(call.node), record_error(error).message[:500])
        if self._action.retry and call.declared_key and not self.state.stop_reason:
            events = failure_events(call, error, number, started_at, now, causes)
            if not isinstance(events[-1], e.StepFailed):
                if call.record and call.record.commits_outside:
                    self._run.unverified[call.address] = doubt
                return events
        return [doubt]
