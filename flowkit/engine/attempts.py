"""Steps whose turn is an attempt of an action's own code, outside any transaction."""

import asyncio
import inspect
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from flowkit.definition.action import Action, is_async
from flowkit.definition.nodes import runtime_in_use
from flowkit.definition.runtime import step_in_progress
from flowkit.definition.scope import current_scope
from flowkit.engine.context import StepContext
from flowkit.engine.nested import FAILED_STEP, Interrupt, Nest
from flowkit.engine.step import StepRun, result_codec
from flowkit.errors import Defect, InfraInterruptRetriesExhausted, InvalidValue, StepTimeout
from flowkit.retry import GiveUp, InfraInterrupt
from flowkit.runs.limits import reserve_start, take_slot
from flowkit.runs.waking import grant_slots
from journal import Event, WriteTransaction
from projections.flows import StepRecord
from projections.flows import events as e

if TYPE_CHECKING:
    from flowkit.engine.surroundings import Surroundings

_IN_DOUBT = "it was started, and its worker stopped before recording how it ended"


class _Discarded(Exception):
    """The attempt was interrupted, and how it ended says nothing about the step."""


class AttemptedStep(StepRun):
    target: Action[..., Any]

    holds_thread_slot = False
    nest: Nest | None = None
    running_since: float | None = None
    """While its code runs and has not passed its timeout: since when, in real time."""
    _expired = False
    _in_line = False
    _in_thread = False
    _interrupts = 0

    def interrupt(self) -> None:
        super().interrupt()
        if self.nest is not None:
            self.nest.close()

    async def take_turn(self) -> None:
        record, action, worker = self.record, self.target, self.drive.worker
        in_doubt = record and record.unsettled and self.is_irreversible and record.idempotency_key is None
        if record and in_doubt:
            self._follow_verdict(record)
            return
        code = worker.catalog.code_of(action)
        assert code is not None
        self._in_thread = not is_async(code)
        surroundings = self._surroundings()
        try:
            if surroundings and await surroundings.enter_and_reuse():
                self._give_up_limits()
                return
            # The slot comes before the start is recorded: a step that only queued is never in doubt.
            if self._in_thread:
                await self.take_thread_slot()
            limited = action.concurrency or action.rate
            if not self.stopping and (not limited or await self.drive.ledger.transact(self._pass_limits)):
                await self._attempt(code, surroundings)
        finally:
            self.give_up_thread_slot()
            if surroundings:
                await surroundings.leave(will_retry=self.record is not None and not self.record.settled)

    async def take_thread_slot(self) -> None:
        if not self.stopping:
            await self.interruptibly(self.drive.worker.threads.acquire(self.cell.vertex.priority))
            self.holds_thread_slot = True

    def give_up_thread_slot(self) -> None:
        if self.holds_thread_slot:
            self.holds_thread_slot = False
            self.drive.worker.threads.release()

    def _may_go_on(self, record: StepRecord, wait: e.StepWaiting) -> bool:
        # A run that was stuck has lost its place in line, so each drive asks for the slot once.
        return super()._may_go_on(record, wait) or (wait.reason == "concurrency" and not self._in_line)

    def _surroundings(self) -> "Surroundings | None":
        action = self.target
        keyed = action.tier == "sealed" and self.declared_key is not None
        declares = action.cache or action.files or action.tier == "compensable"
        if not (keyed or declares or self.drive.worker.settings.workspace):
            return None
        from flowkit.engine.surroundings import Surroundings

        return Surroundings(self)

    def _follow_verdict(self, record: StepRecord) -> None:
        """Act on a person's word about a step in doubt, or wait for it."""
        resolution, detail = record.resolution, _IN_DOUBT
        if resolution and resolution.error:
            self.drive.ledger.record(
                e.StepFailed(self.address, resolution.error, collected=self.cell.frame.collects)
            )
            return
        if resolution and resolution.value:
            try:
                value = result_codec(self.call).decode(
                    resolution.value.data, "the value", kind=resolution.value.kind
                )
                self.drive.ledger.record(e.StepCompleted(self.address, self.store(value)))
                return
            except InvalidValue as error:
                detail = f"{detail}; it was settled, but {error}"
        self.drive.ledger.record(e.StepWaiting(self.address, self.name, "in_doubt", detail=detail))

    def _pass_limits(self, tx: WriteTransaction) -> bool:
        action, record, stream = self.target, self.record, e.stream_of(self.drive.id)
        waited = record.wait.reason if record and record.wait else None
        self._in_line = True
        if action.concurrency:
            if waited != "concurrency" or (record and record.woken):
                tx.append(stream, e.StepWaiting(self.address, self.name, "concurrency"))
            if not take_slot(tx, self.drive.id, self.address, self.name, action.concurrency):
                return False
        if action.rate and (turn := reserve_start(tx, self.name, *action.rate, has_waited=waited == "rate")):
            if action.concurrency:
                tx.append(stream, e.StepReleased(self.address))
                grant_slots(tx)
            tx.append(stream, e.StepWaiting(self.address, self.name, "rate", until=turn))
            return False
        return True

    async def _attempt(self, code: Callable[..., Any], surroundings: "Surroundings | None") -> None:
        ledger, clock, record = self.drive.ledger, self.drive.worker.clock, self.record
        number = record.attempt if record else 1
        started_at = (
            record.started_at if record and record.attempts and record.status != "reopened" else clock.now()
        )
        if record and record.wait and record.wait.reason == "interrupted" and not self._interrupts:
            self._interrupts = _unfinished_starts(record)  # It was parked or moved meanwhile.
        snapshot = await surroundings.prepare() if surroundings else None
        # All that came before must be durable. A start that can be lost at no cost gets no commit of its own.
        # After a crash it does, so that the log says which step keeps killing workers.
        matters = self.target.tier != "sealed" or self.declared_key is not None or self.drive.is_rerun
        must_commit = matters or not ledger.clean
        ledger.record(self.started(number, snapshot, None if must_commit else clock.now()))
        # From here on a worker that is closing lets an irreversible step finish, or it would be in doubt.
        context = self.context = StepContext(self, number, started_at)
        if must_commit:
            committed = ledger.commit()
            if record is None:  # Retries with no delay would otherwise never let the loop turn.
                self.drive.hurry_if_alone(self)
            await committed
        if self.stopping:
            return
        try:
            if surroundings is None:
                outcome = e.StepCompleted(self.address, self.store(await self._run(code, context)))
            else:
                outcome = await surroundings.around(context, partial(self._run, code, context))
            events: list[Event] = [outcome]
        except _Discarded:
            return
        except (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            if error is ledger.failure:
                raise
            events = self._failed(error, number, started_at)
        finally:
            context.close()
            self.nest = None
        ledger.record(*events)
        self._give_up_limits()

    def _give_up_limits(self) -> None:
        if self.target.concurrency:
            self.drive.ledger.record(e.StepReleased(self.address))
            self.drive.ledger.post(grant_slots)

    def _failed(self, error: BaseException, number: int, started_at: int) -> list[Event]:
        """Return the events that end an attempt, or that pause it if only the infrastructure failed."""
        now, policy = self.drive.worker.clock.now(), self.target.interrupt_retry
        if policy and isinstance(error, InfraInterrupt) and FAILED_STEP not in vars(error):
            self._interrupts += 1
            delay = policy.decide(self._interrupts, error)
            try:
                if isinstance(delay, GiveUp):
                    raise InfraInterruptRetriesExhausted(self.name, self._interrupts)
                self.check_repeatable(number)
                return [e.StepWaiting(self.address, self.name, "interrupted", until=now + round(delay))]
            except Defect as verdict:
                verdict.__cause__, error = error, verdict
        self._interrupts = 0
        return self.failure(error, number, started_at, now, self.nest.causes_of(error) if self.nest else ())

    async def _run(self, code: Callable[..., Any], context: StepContext) -> object:
        nest = self.nest = Nest(self)
        step_in_progress.set(context)
        runtime_in_use.set(nest)
        current_scope.set(nest.scope)
        worker, contract, timeout = self.drive.worker, self.target.contract, self.target.timeout_ms
        alarm = None if timeout is None else worker.alarms.set(worker.clock.now() + timeout, self._expire)
        value, error, self.running_since = None, None, time.monotonic()
        try:
            call = partial(contract.invoke, code, contract.fresh(self.arguments))
            value = await (self._call_in_thread(call) if self._in_thread else self.interruptibly(call()))
        except (GeneratorExit, KeyboardInterrupt):
            raise
        except BaseException as raised:
            error = raised
        expired, self._expired, self.running_since = self._expired, False, None
        if alarm is not None:
            alarm.cancel()
        if self.task.cancelling() and not (expired or self.stopping):
            raise asyncio.CancelledError  # The loop itself is being shut down.
        while self.task.uncancel():
            pass
        current_scope.set(None)
        if nest.close():
            await nest.finish()
        if self.stopping and (error is not None or nest.cut_short):
            raise _Discarded
        if expired and (error is not None or nest.cut_short):
            raise StepTimeout(f"{self.name} ran past its timeout of {(timeout or 0) / 1000:g} s")
        if isinstance(error, asyncio.CancelledError):
            raise RuntimeError(f"{self.name} awaited something that had been cancelled") from error
        if (error := nest.defect or error) is not None:
            raise error
        if not nest.check_complete():
            raise _Discarded
        return value

    def _expire(self) -> None:
        assert self.context is not None
        assert self.nest is not None
        self._expired, self.running_since = True, None
        self.context.interrupted = True
        self.set_busy(True)
        self.nest.close()
        self.task.cancel()

    async def _call_in_thread(self, call: Callable[[], object]) -> object:
        value, error = await self.drive.worker.threads.start(call)
        if error is not None:
            raise asyncio.CancelledError if isinstance(error, Interrupt | KeyboardInterrupt) else error
        if inspect.iscoroutine(value):  # An async function behind a plain decorator.
            self.give_up_thread_slot()
            return await self.interruptibly(value)
        return value


def _unfinished_starts(record: StepRecord) -> int:
    """Count how often the present attempt has been started."""
    return len(list(itertools.takewhile(lambda start: start.ended_at is None, reversed(record.attempts))))
