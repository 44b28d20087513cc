"""A handle on one run: look at it, wait for it, and mend it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Generator, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec

from flowkit.definition.declaration import Declaration
from flowkit.definition.runtime import step_in_progress
from flowkit.engine.adoption import adoption_of
from flowkit.engine.embedded import EmbeddedWorker
from flowkit.engine.steps.context import StepContext
from flowkit.engine.worker.waiters import Stop
from flowkit.errors import Cancelled, InvalidValue, Refused, Stuck
from flowkit.runs import inbox, repair, transitions
from flowkit.runs.lookup import existing
from flowkit.runs.stuck import find_stuck_run
from flowkit.runs.views import Outcome, StepView, steps_of, stuck_message
from flowkit.values.details import details_of, with_details
from flowkit.values.failures import rebuild_error, record_error
from journal import Duration, Record, Transaction, WriteTransaction
from journal.common.durations import seconds
from projections.flows import History, Run, Status, runs
from projections.flows import events as e

T = TypeVar("T")
U = TypeVar("U")

_UNSET: Any = object()


class Handle(Generic[T]):
    """A run, by its id. Awaiting the handle gives the run's result.

    Only `adopt` needs the flow's code. Without that code, results are plain JSON data.
    """

    def __init__(self, worker: EmbeddedWorker, id: str) -> None:
        self.id = id
        self._worker = worker
        self._journal = worker.journal
        self._registry = worker.registry

    def info(self) -> Run:
        """Return the run's row: its flow, status, times and owner."""
        with self._journal.read() as tx:
            return existing(tx, self.id)

    def status(self) -> Status:
        """Return where the run stands."""
        return self.info().status

    def poll(self) -> Outcome[T] | None:
        """Return how the run has ended or why it is parked, or nothing while it is under way."""
        with self._journal.read() as tx:
            return self._outcome_of(tx, existing(tx, self.id))

    def steps(self) -> list[StepView]:
        """Return the steps of the current round, in the order in which they began."""
        with self._journal.read() as tx:
            return steps_of(History.read(tx, existing(tx, self.id)))

    def result(self, timeout: Duration | None = None) -> T:
        """Wait for the run, and return its result or raise its error.

        Raises `Cancelled`, `Stuck` if only a person can get it going again, or `TimeoutError` after
        `timeout` of real time. The run itself is never affected.
        """
        return self._worker.call(self._result, timeout)

    async def aresult(self, timeout: Duration | None = None) -> T:
        """Like `result`, without blocking the event loop."""
        return await self._worker.acall(self._result, timeout)

    def __await__(self) -> Generator[Any, None, T]:
        return self._worker.acall(self._result, None).__await__()

    def follow(self, *, after: int = 0) -> Iterator[Record]:
        """Yield the run's events after a position, as they commit, until it has ended."""
        if self._ends_by(after):
            return
        for record in self._journal.follow(after=after, stream=e.stream_of(self.id)):
            yield record
            if isinstance(record.event, e.ENDINGS) and self._ends_by(record.position):
                return

    async def afollow(self, *, after: int = 0) -> AsyncIterator[Record]:
        """Like `follow`, without blocking the event loop."""
        if self._ends_by(after):
            return
        async for record in self._journal.afollow(after=after, stream=e.stream_of(self.id)):
            yield record
            if isinstance(record.event, e.ENDINGS) and self._ends_by(record.position):
                return

    def cancel(self, *, by: str = "") -> bool:
        """Cancel the run and all of its descendants, and say whether that took effect. Undos still run."""
        return self._write(partial(transitions.cancel, run=self.id, by=by))

    async def acancel(self, *, by: str = "") -> bool:
        """Like `cancel`, without blocking the event loop."""
        return await self._journal.awrite(partial(transitions.cancel, run=self.id, by=by))

    def resume(self) -> bool:
        """Lift a `park`, or rerun the step or undo whose failure parked the run. False if it has ended."""
        return self._write(partial(repair.resume, id=self.id))

    async def aresume(self) -> bool:
        """Like `resume`, without blocking the event loop."""
        return await self._journal.awrite(partial(repair.resume, id=self.id))

    def retry(self, *, from_step: str | None = None, repeat: Collection[str] = ()) -> None:
        """Run again the steps that failed, or `from_step`, and then whatever depends on them.

        If that would repeat an irreversible step, it must be named in `repeat`.
        """
        self._write(partial(repair.retry, id=self.id, from_step=from_step, repeat=repeat))

    async def aretry(self, *, from_step: str | None = None, repeat: Collection[str] = ()) -> None:
        """Like `retry`, without blocking the event loop."""
        await self._journal.awrite(partial(repair.retry, id=self.id, from_step=from_step, repeat=repeat))

    def adopt(self, *, repeat: Collection[str] = (), keep: Collection[str] = ()) -> None:
        """Go on under this engine's code, keeping every step that still matches.

        A finished step in `keep` stands for the new call of its name, whatever that is given. If an
        irreversible step may be repeated, it must be named in `repeat`.
        """
        self._write(self._adoption(repeat, keep))

    async def aadopt(self, *, repeat: Collection[str] = (), keep: Collection[str] = ()) -> None:
        """Like `adopt`, without blocking the event loop."""
        await self._journal.awrite(self._adoption(repeat, keep))

    def settle(
        self,
        step: str,
        value: object = _UNSET,
        *,
        error: Exception | None = None,
        rerun: bool = False,
        by: str = "",
    ) -> None:
        """Say how a step in doubt ended: with `value`, with `error`, or not at all, so it may `rerun`."""
        self._write(self._settlement(step, value, error, rerun, by))

    async def asettle(
        self,
        step: str,
        value: object = _UNSET,
        *,
        error: Exception | None = None,
        rerun: bool = False,
        by: str = "",
    ) -> None:
        """Like `settle`, without blocking the event loop."""
        await self._journal.awrite(self._settlement(step, value, error, rerun, by))

    def __repr__(self) -> str:
        return f"Handle({self.id!r})"

    def _write(self, work: Callable[[WriteTransaction], U]) -> U:
        with self._journal.write() as tx:
            return work(tx)

    async def _result(self, timeout: Duration | None) -> T:
        wait = self._ending if timeout is None else partial(self._ending_within, timeout)
        caller = step_in_progress.get()
        outcome = await (caller.while_waiting(wait) if isinstance(caller, StepContext) else wait())
        if outcome.error is not None:
            if outcome.status is Status.FAILED:
                outcome.error.add_note(
                    f"This is the recorded error of run {self.id!r}. "
                    f"To run what failed again, call engine.handle({self.id!r}).retry()."
                )
            raise outcome.error
        return outcome.value  # type: ignore[return-value]

    async def _ending_within(self, timeout: Duration) -> Outcome[T]:
        try:
            async with asyncio.timeout(seconds(timeout)):
                return await self._ending()
        except TimeoutError:
            with self._journal.read() as tx:
                run = existing(tx, self.id)
                if not (run.status.ended and (ending := self._outcome_of(tx, run))):
                    why = f" ({run.reason})" if run.reason else ""
                    raise TimeoutError(f"run {self.id!r} is still {run.status}{why}, and goes on") from None
            return ending

    async def _ending(self) -> Outcome[T]:
        while (stop := await self._worker.outcome(self.id)) is None or isinstance(stop.event, e.RunParked):
            with self._journal.read() as tx:
                run = existing(tx, self.id)
                # Otherwise it has been mended meanwhile, and the wait goes on.
                if (stuck := find_stuck_run(tx, run)) and (parked := self._outcome_of(tx, stuck)):
                    message = stuck_message(tx, run, self._journal.location)
                    raise Stuck(stuck.id, stuck.status.value, stuck.reason, message) from parked.error
        return self._outcome(stop)

    def _outcome_of(self, tx: Transaction, run: Run) -> Outcome[T] | None:
        event = None if run.status is Status.PENDING else runs.outcome(tx, run)
        return None if event is None else self._outcome(Stop(run.round_flow, event))

    def _outcome(self, stop: Stop) -> Outcome[T]:
        match stop.event:
            case e.RunCompleted(data):
                target = self._declaration(stop.flow)
                what = f"the recorded result of run {self.id!r}"
                value = target.contract.result.recall(data, what) if target else msgspec.json.decode(data)
                return Outcome(Status.COMPLETED, value)
            case e.RunFailed(error):
                return Outcome(Status.FAILED, error=rebuild_error(error), detail=str(error))
            case e.RunParked() as parked:
                cause = rebuild_error(parked.error) if parked.error else None
                return Outcome(parked.status, None, cause, parked.reason, parked.detail, parked.until)
            case _:
                return Outcome(Status.CANCELLED, error=Cancelled(f"run {self.id!r} was cancelled"))

    def _declaration(self, name: str) -> Declaration[..., Any] | None:
        if len(self._registry.named(name)) < 2:
            return self._registry.get(name)
        with self._journal.read() as tx:
            history = History.read(tx, existing(tx, self.id))
        return self._registry.get(name, history.origin, history.step_names)

    def _ends_by(self, position: int) -> bool:
        with self._journal.read() as tx:
            run = existing(tx, self.id)
            ending = tx.event(e.stream_of(self.id), run.outcome_version or 0) if run.status.ended else None
        return ending is not None and ending.position <= position

    def _adoption(self, repeat: Collection[str], keep: Collection[str]) -> Callable[[WriteTransaction], None]:
        with self._journal.read() as tx:
            run = existing(tx, self.id)
            history = History.read(tx, run)
        adoption = adoption_of(self._registry, run, history, keep)
        return partial(repair.adopt, id=self.id, adoption=adoption, repeat=repeat)

    def _settlement(
        self, step: str, value: object, error: Exception | None, rerun: bool, by: str
    ) -> Callable[[WriteTransaction], None]:
        if (value is not _UNSET) + (error is not None) + rerun != 1:
            raise Refused("invalid_settlement", "give just one of a value, error= and rerun=True")
        if not isinstance(error, Exception | None):
            raise Refused("invalid_settlement", f"error= takes an exception, as in RuntimeError({error!r})")
        stored = None if value is _UNSET else inbox.stored(value, "the value")

        def settle(tx: WriteTransaction) -> None:
            record = repair.step_in_doubt(tx, self.id, step)
            result = stored
            if stored and (action := self._registry.get(record.name, record.origin)):
                codec = action.contract.result
                try:
                    meant = with_details(
                        codec.decode(stored.data, "the value", kind=stored.kind), details_of(value)
                    )
                    result = e.Typed(msgspec.Raw(codec.round_trip(meant, "the value")[0]), stored.kind)
                except InvalidValue as misfit:
                    raise Refused("invalid_value", str(misfit)) from None
            verdict: Any = "completed" if stored else "rerun" if rerun else "failed"
            recorded = record_error(error) if error is not None else None
            repair.settle(tx, self.id, e.StepResolved(record.address, verdict, result, recorded, by))

        return settle
