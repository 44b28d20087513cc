"""A handle on one run: look at it, wait for it, and mend it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Generator, Iterator
from functools import partial
from typing import Any, Generic, TypeVar, overload

import msgspec

from flowkit.definition.declaration import Declaration
from flowkit.definition.runtime import step_in_progress
from flowkit.engine.adoption import adoption_of
from flowkit.engine.embedded import EmbeddedWorker
from flowkit.engine.follow_stream import afollow_stream, follow_stream
from flowkit.engine.logs import log
from flowkit.engine.steps.context import StepContext
from flowkit.engine.worker.waiters import RunStop
from flowkit.errors import Cancelled, InvalidValue, Refused, Stuck
from flowkit.runs import adopting, inbox, repair, transitions
from flowkit.runs.adopting import Adoption, AdoptionReport
from flowkit.runs.changes import join_names
from flowkit.runs.lookup import existing, existing_or_queued
from flowkit.runs.streams import StreamCursor, StreamItem
from flowkit.runs.stuck import find_stuck_run
from flowkit.runs.views import Outcome, StepView, steps_of, stuck_message
from flowkit.values.details import details_of
from flowkit.values.error_classes import preferring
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

    def input(self) -> dict[str, Any]:
        """Return the arguments that the run was started with, by name."""
        with self._journal.read() as tx:
            started = runs.admission(tx, existing(tx, self.id).id)
        if (target := self._registry.get(started.flow, started.origin)) is None:
            return msgspec.json.decode(started.input, type=dict[str, Any])
        return {name: known.value for name, known in target.contract.decode(started.input).items()}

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
        if stop := self._worker.ending_of(self.id):
            return self._value_of(self._outcome(stop))
        return self._value_of(self._worker.call(self._await_outcome, timeout))

    async def aresult(self, timeout: Duration | None = None) -> T:
        """Like `result`, without blocking the event loop."""
        return self._value_of(await self._worker.acall(self._await_outcome, timeout))

    def __await__(self) -> Generator[Any, None, T]:
        return self.aresult().__await__()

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

    @overload
    def stream(
        self, name: str, type: type[U], *, after: int = 0, wait: bool = True
    ) -> Generator[StreamItem[U]]: ...
    @overload
    def stream(
        self, name: str, type: Any = Any, *, after: int = 0, wait: bool = True
    ) -> Generator[StreamItem[Any]]: ...
    def stream(
        self, name: str, type: Any = Any, *, after: int = 0, wait: bool = True
    ) -> Generator[StreamItem[Any]]:
        """Yield the items that the run's steps write to a stream, in order, until the run has ended.

        `after` is the offset of the last item that the reader has. Without `wait`, stop at the last so far.
        """
        return follow_stream(self._worker, self._cursor(name, type, after), wait=wait)

    @overload
    def astream(
        self, name: str, type: type[U], *, after: int = 0, wait: bool = True
    ) -> AsyncGenerator[StreamItem[U]]: ...
    @overload
    def astream(
        self, name: str, type: Any = Any, *, after: int = 0, wait: bool = True
    ) -> AsyncGenerator[StreamItem[Any]]: ...
    def astream(
        self, name: str, type: Any = Any, *, after: int = 0, wait: bool = True
    ) -> AsyncGenerator[StreamItem[Any]]:
        """Like `stream`, without blocking the event loop."""
        return afollow_stream(self._worker, self._cursor(name, type, after), wait=wait)

    def cancel(self, *, by: str = "") -> bool:
        """Cancel the run and all of its descendants, and say whether that took effect. Undos still run."""
        return self._worker.write(partial(transitions.cancel, run=self.id, by=by))

    async def acancel(self, *, by: str = "") -> bool:
        """Like `cancel`, without blocking the event loop."""
        return await self._worker.awrite(partial(transitions.cancel, run=self.id, by=by))

    def resume(self, *, by: str = "") -> bool:
        """Lift a `park`, or rerun the step or undo whose failure parked the run. False if it has ended."""
        return self._worker.write(partial(repair.resume, id=self.id, by=by))

    async def aresume(self, *, by: str = "") -> bool:
        """Like `resume`, without blocking the event loop."""
        return await self._worker.awrite(partial(repair.resume, id=self.id, by=by))

    def retry(self, *, from_step: str | None = None, repeat: Collection[str] = (), by: str = "") -> None:
        """Run again the steps that failed, or `from_step`, and then whatever depends on them.

        If that would repeat an irreversible step, it must be named in `repeat`.
        """
        self._worker.write(partial(repair.retry, id=self.id, from_step=from_step, repeat=repeat, by=by))

    async def aretry(
        self, *, from_step: str | None = None, repeat: Collection[str] = (), by: str = ""
    ) -> None:
        """Like `retry`, without blocking the event loop."""
        await self._worker.awrite(
            partial(repair.retry, id=self.id, from_step=from_step, repeat=repeat, by=by)
        )

    def adopt(
        self, *, repeat: Collection[str] = (), keep: Collection[str] = (), dry_run: bool = False
    ) -> AdoptionReport:
        """Go on under this engine's code, keeping every step that still matches, and say what that repeats.

        A finished step in `keep` stands for the call that has taken its place, whatever that is given. If an
        irreversible step may be repeated, it must be named in `repeat`. A `dry_run` changes nothing.
        """
        adoption, report = self._plan_adoption(repeat, keep, dry_run)
        if dry_run:
            return report
        return self._worker.write(partial(adopting.adopt, id=self.id, adoption=adoption, repeat=repeat))

    async def aadopt(
        self, *, repeat: Collection[str] = (), keep: Collection[str] = (), dry_run: bool = False
    ) -> AdoptionReport:
        """Like `adopt`, without blocking the event loop."""
        adoption, report = self._plan_adoption(repeat, keep, dry_run)
        if dry_run:
            return report
        return await self._worker.awrite(
            partial(adopting.adopt, id=self.id, adoption=adoption, repeat=repeat)
        )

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
        self._worker.write(self._settlement(step, value, error, rerun, by))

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
        await self._worker.awrite(self._settlement(step, value, error, rerun, by))

    def __repr__(self) -> str:
        return f"Handle({self.id!r})"

    async def _await_outcome(self, timeout: Duration | None) -> Outcome[T]:
        """Return the run's error and do not raise it: between threads, asyncio strips a `TimeoutError`."""
        wait = self._ending if timeout is None else partial(self._ending_within, timeout)
        caller = step_in_progress.get()
        return await (caller.while_waiting(wait) if isinstance(caller, StepContext) else wait())

    def _value_of(self, outcome: Outcome[T]) -> T:
        if outcome.error is not None:
            if outcome.status is Status.FAILED:
                vars(outcome.error).setdefault("__notes__", []).append(  # A frozen error refuses `add_note`.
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
                if (run := existing_or_queued(tx, self.id)) is None:
                    raise TimeoutError(f"run {self.id!r} is still queued by its schedule") from None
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
        return None if event is None else self._outcome(RunStop(run.round_flow, event))

    def _outcome(self, stop: RunStop) -> Outcome[T]:
        target = self._declaration(stop.flow)
        return preferring(target.error_classes if target else (), self._read_outcome, stop, target)

    def _read_outcome(self, stop: RunStop, target: Declaration[..., Any] | None) -> Outcome[T]:
        match stop.event:
            case e.RunCompleted(data):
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

    def _cursor(self, name: str, type: Any, after: int) -> StreamCursor[Any]:
        with self._journal.read() as tx:
            return StreamCursor(tx, self.id, name, type, after)

    def _ends_by(self, position: int) -> bool:
        with self._journal.read() as tx:
            run = existing(tx, self.id)
            ending = tx.event(e.stream_of(self.id), run.outcome_version or 0) if run.status.ended else None
        return ending is not None and ending.position <= position

    def _plan_adoption(
        self, repeat: Collection[str], keep: Collection[str], dry_run: bool
    ) -> tuple[Adoption, AdoptionReport]:
        with self._journal.read() as tx:
            run = existing(tx, self.id)
            history = History.read(tx, run)
        adoption = adoption_of(self._registry, run, history, keep)
        with self._journal.read() as tx:
            report = adopting.dry_run(tx, self.id, adoption, repeat)
        if report.repeats and not (dry_run or report.needs_consent):
            log(
                "warning",
                "adopting this run repeats steps",
                run=self.id,
                steps=join_names(report.repeats),
            )
        return adoption, report

    def _settlement(
        self, step: str, value: object, error: Exception | None, rerun: bool, by: str
    ) -> Callable[[WriteTransaction], None]:
        if (value is not _UNSET) + (error is not None) + rerun != 1:
            raise Refused("invalid_settlement", "give just one of a value, error= and rerun=True")
        if not isinstance(error, Exception | None):
            raise Refused("invalid_settlement", f"error= takes an exception, as in RuntimeError({error!r})")
        stored = None if value is _UNSET else inbox.stored(value, "the value")
        details = details_of(value) if stored else ()

        def settle(tx: WriteTransaction) -> None:
            record = repair.step_in_doubt(tx, self.id, step)
            if stored and (action := self._registry.get(record.name, record.origin)):
                try:
                    action.contract.result.encoding.decode(stored.data, "the value", stored.kind, details)
                except InvalidValue as misfit:
                    raise Refused("invalid_value", str(misfit)) from None
            verdict: Any = "completed" if stored else "rerun" if rerun else "failed"
            recorded = record_error(error) if error is not None else None
            repair.settle(tx, self.id, e.StepResolved(record.address, verdict, stored, recorded, by, details))

        return settle
