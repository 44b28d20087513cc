"""One step, from being wanted until it has settled or been told to stop.

A step is a task that loops: wait if its record says that it is waiting, then take one turn. What a
turn is depends on the kind of step; see `attempts` and `transactional`. All of its state is in the run's
history, so a step that is picked up after a crash is in no special case.

A step is stopped by cancelling its task, but only where that loses nothing: while it waits, or while
its own asynchronous code runs. Anywhere else it finishes what it is doing, and then sees the flag.
"""

import asyncio
import contextvars
import reprlib
from collections.abc import Awaitable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from flowkit.definition.action import Action
from flowkit.definition.identity import digest
from flowkit.definition.nodes import Call, Node
from flowkit.definition.references import Known
from flowkit.engine.ledger import Fenced
from flowkit.engine.logs import log
from flowkit.engine.nested import FAILED_STEP
from flowkit.errors import (
    Defect,
    IrreversibleRetryRequiresIdempotencyKey,
    PlanError,
    UncanonicalIdempotencyKey,
)
from flowkit.plan.walk import Cell
from flowkit.retry import GiveUp, RetryAfter, RetryPolicy
from flowkit.values.canonical import Uncanonical, canonical_json
from flowkit.values.codec import RECORDED_DEPTH, ValueCodec, round_trip
from flowkit.values.failures import record_error
from flowkit.values.masking import any_revealed, masked, refuse_secret
from flowkit.values.recorded import recorded_values, store_derived
from journal import Event
from projections.flows import StepRecord
from projections.flows import events as e

if TYPE_CHECKING:
    from flowkit.engine.context import StepContext
    from flowkit.engine.drive import Drive

T = TypeVar("T")

PREVIEW_BYTES = 120

_ID: ValueCodec[str] = ValueCodec(str)


def result_codec(call: Call[Any]) -> ValueCodec[Any]:
    return _ID if call.via == "detached" else call.target.contract.result


def is_child(call: Call[Any], pool: str) -> bool:
    """Return whether a call's work is a run of its own. A step for another pool than its run's is one."""
    return call.via != "step" or call.target.pool not in ("", pool)


class StepRun:
    def __init__(self, drive: "Drive", cell: Cell) -> None:
        assert isinstance(cell.vertex.node, Call)
        self.drive = drive
        self.cell = cell
        self.call: Call[Any] = cell.vertex.node
        self.target = self.call.target
        self.name = self.target.name
        self.address = cell.address
        self.ceiling = cell.ceiling
        self.arguments: Mapping[str, Known] = {}
        self.declared_key: str | None = None
        self.key_is_object = False
        self.context: StepContext | None = None
        self.stopping = False
        self.abandoned = False
        self.waiting = False
        self.live_error: BaseException | None = None
        self.value: tuple[Any, ...] = ()
        """The result as a replay would see it, if it is at hand."""
        self._given = cell.arguments
        self._input = b"{}"
        self.busy = False
        self._cancellable = False
        self._wake: asyncio.Future[None] | None = None
        self.set_busy(True)
        self.task = drive.worker.loop.create_task(self._main(), context=contextvars.Context())

    @property
    def record(self) -> StepRecord | None:
        return self.drive.history.steps.get(self.address)

    @cached_property
    def invocation_key(self) -> str:
        history = self.drive.history
        generation = history.generations.get(self.address, 0)
        return digest(self.drive.id, history.round, self.address, generation, size=16)

    @property
    def is_child(self) -> bool:
        return is_child(self.call, self.drive.pool)

    @property
    def is_irreversible(self) -> bool:
        return isinstance(self.target, Action) and self.target.tier == "irreversible" and not self.is_child

    async def take_turn(self) -> None:
        raise NotImplementedError

    def set_busy(self, busy: bool) -> None:
        """Say whether the step can get on by itself. A run none of whose steps can may park."""
        if busy != self.busy:
            self.busy = busy
            self.drive.count_busy(1 if busy else -1)

    def wake(self) -> None:
        if self._wake is not None and not self._wake.done():
            self._wake.set_result(None)
            self.set_busy(True)

    def interrupt(self) -> None:
        if not self.stopping:
            self.stopping = True
            self.set_busy(True)
            if self.context is not None:
                self.context.interrupted = True
            if self._cancellable:
                self.task.cancel()

    async def interruptibly(self, work: Awaitable[T]) -> T:
        self._cancellable = True
        try:
            return await work
        finally:
            self._cancellable = False

    def started(
        self, attempt: int, snapshot: str | None = None, began_at: int | None = None
    ) -> e.StepStarted:
        data = self._input
        if any_revealed():
            shown = masked(data.decode(), keep=PREVIEW_BYTES, url_passwords=False)
        else:
            shown = data[:PREVIEW_BYTES].decode(errors="ignore")
        whole = len(data) <= PREVIEW_BYTES
        return e.StepStarted(
            step=self.address,
            name=self.name,
            digest="" if whole else digest(msgspec.Raw(data)),
            preview=shown if whole else f"{shown[:PREVIEW_BYTES]}…",
            attempt=attempt,
            tier=self.target.tier if isinstance(self.target, Action) else "sealed",
            idempotency_key=self.declared_key,
            snapshot=snapshot,
            began_at=began_at,
        )

    def store(self, value: object) -> msgspec.Raw:
        """Return a result as JSON, and keep it as it will be read back."""
        if isinstance(value, Node):
            message = f"{self.name} returned {value!r}, which would never run: await it, or call `.run()`"
            raise PlanError("node_as_value", message, value.site)
        codec, what = result_codec(self.call), f"the result of {self.name}"
        if self.is_child or self.target.built_in:  # It has been read from the journal.
            data, copy = round_trip(codec, value, what, RECORDED_DEPTH)
        else:
            data, copy = codec.round_trip(value, what)
            refuse_secret(data, what, recorded=recorded_values(self.drive.history))
        self.value = (copy,)
        return msgspec.Raw(data)

    def failure(
        self, error: BaseException, attempt: int, started_at: int, now: int, causes: tuple[str, ...] = ()
    ) -> list[Event]:
        """Decide on the live exception whether to try again, and return the events that say so."""
        try:
            delay = self._delay_after(error, attempt, now - started_at)
            if delay is not None:
                self.check_repeatable(attempt, causes)
        except Exception as refusal:
            refusal.__cause__ = refusal.__cause__ or error
            error, delay = refusal, None
        self.live_error = error
        recorded = record_error(error, faults=self.drive.worker.settings.faults)
        log(
            "warning",
            "step failed",
            execution=self.drive.id,
            step=self.name,
            attempt=attempt,
            error=str(recorded),
        )
        if delay is None:
            collected = self.cell.frame.collects and not isinstance(error, Defect)
            return [e.StepFailed(self.address, recorded, collected=collected, causes=causes)]
        return [
            e.StepFailed(self.address, recorded, final=False, causes=causes),
            e.StepWaiting(
                self.address, self.name, "backoff", until=now + round(delay), detail=str(recorded)[:200]
            ),
        ]

    def _delay_after(self, error: BaseException, attempt: int, elapsed: int) -> float | None:
        if not isinstance(self.target, Action) or self.is_child:
            return None
        # A nested step's `RetryAfter` was a request to its own policy, which has turned it down.
        asked = isinstance(error, RetryAfter) and FAILED_STEP not in vars(error)
        policy = self.target.retry or (RetryPolicy() if asked else None)
        if policy is None:
            return None
        from random import random

        delay = policy.decide(attempt, error, elapsed_ms=max(0, elapsed), random=random())
        return None if isinstance(delay, GiveUp) else delay

    def check_repeatable(self, attempt: int, causes: tuple[str, ...] = ()) -> None:
        """Refuse another try if it would repeat a keyless irreversible step: this, or a nested one."""
        steps = self.drive.history.steps
        repeated = [self.target] if self.is_irreversible and self.declared_key is None else []
        for cause in filter(None, map(steps.get, causes)):
            if cause.tier == "irreversible" and cause.idempotency_key is None:
                repeated += filter(None, [self.drive.worker.catalog.get(cause.name)])
        for action in repeated:
            if isinstance(action, Action) and not action.transactional:
                raise IrreversibleRetryRequiresIdempotencyKey(
                    f"{action.name} is irreversible, so attempt {attempt} of {self.name} cannot be repeated: "
                    f"give {action.name} an `idempotency_key`"
                )

    async def _main(self) -> None:
        try:
            self._prepare()
            while not self.stopping and not ((record := self.record) and record.settled):
                if record and record.wait and not self._may_go_on(record, record.wait):
                    await self._wait(record.wait)
                else:
                    await self.take_turn()
        except asyncio.CancelledError:
            if not self.stopping:
                self.drive.ledger.fail(Fenced(self.drive.id))  # The loop itself is being shut down.
        except Exception as error:
            self.drive.troubled(error)
        finally:
            self._end()

    def _end(self) -> None:
        try:
            self.drive.step_ended(self)
        except Exception as error:
            self.drive.troubled(error)
        self.set_busy(False)
        del self.task  # These two refer back to the step, which would then wait for the garbage collector.
        self.context = None

    def _prepare(self) -> None:
        """Work out the step's input and key. If it has none that can be stored, that is how it fails."""
        try:
            self.arguments = store_derived(
                partial(self.target.contract.store, self._given), self.drive.history
            )
            self._input = self.target.contract.encode(self.arguments)
            self.declared_key = self._declared_key()
            self._refuse_stored_secret()
        except Exception as error:
            now = self.drive.worker.clock.now()
            self.drive.ledger.record(
                e.StepStarted(self.address, self.name), *self.failure(error, 1, now, now)
            )

    def _declared_key(self) -> str | None:
        action = self.target
        key = action.idempotency_key if isinstance(action, Action) else None
        text = None if key is None else self._key_text(key)
        record = self.record  # The key that the other side has seen stands, whatever the code now says.
        return text if record is None or record.idempotency_key is None else record.idempotency_key

    def _key_text(self, key: Any) -> str:
        contract = self.target.contract
        try:
            key = contract.invoke(key, contract.fresh(self.arguments)) if callable(key) else key
        except Exception as error:
            raise UncanonicalIdempotencyKey(f"the key of {self.name} raised {error!r}") from error
        if not isinstance(key, str | Mapping) or key == "":
            raise UncanonicalIdempotencyKey(
                f"the key of {self.name} must be text or a dict, not {reprlib.repr(key)}"
            )
        self.key_is_object = isinstance(key, Mapping)
        try:
            text = canonical_json(key if isinstance(key, str) else dict(key)).decode()
        except Uncanonical as error:
            raise UncanonicalIdempotencyKey(f"the key of {self.name} is not plain JSON: {error}") from None
        return key if isinstance(key, str) else text

    def _refuse_stored_secret(self) -> None:
        """A key is recorded whole, and so is the input of a child or a question."""
        if any_revealed() and self.record is None:  # A step that has begun has recorded them already.
            whole = self._input if self.is_child or self.target.built_in else b""
            data = whole + (self.declared_key or "").encode()
            refuse_secret(data, self.name, recorded=recorded_values(self.drive.history))

    def _may_go_on(self, record: StepRecord, wait: e.StepWaiting) -> bool:
        return record.woken or (wait.until is not None and wait.until <= self.drive.worker.clock.now())

    async def _wait(self, wait: e.StepWaiting) -> None:
        worker = self.drive.worker
        self._wake = worker.loop.create_future()
        alarm = None if wait.until is None else worker.alarms.set(wait.until, self.wake)
        self.waiting = True
        self.drive.ledger.flush()
        self.set_busy(False)
        try:
            await self.interruptibly(self._wake)
        finally:
            self.waiting = False
            if alarm is not None:
                alarm.cancel()
