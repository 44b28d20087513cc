"""The runs that one worker is driving, and the way to and from those that it keeps warm."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import Context
from typing import NamedTuple

from flowkit.engine.execution.decision import Decision, Fail
from flowkit.engine.execution.execution import RunExecution
from flowkit.engine.execution.writer import FlushTimer
from flowkit.engine.logs import log
from flowkit.engine.runtime.services import Services
from flowkit.engine.worker.finder import WorkFinder
from flowkit.engine.worker.waiters import ResultWaiters, RunStop
from flowkit.engine.worker.waiting_callers import WaitingCallers
from flowkit.engine.worker.warm import WarmRuns, is_only_news
from flowkit.errors import Refused
from flowkit.plan.graph import Graph
from flowkit.runs import transitions
from flowkit.runs.claims import Claim, Fenced, find_if_due
from flowkit.runs.lookup import existing
from flowkit.runs.stuck import is_stuck
from flowkit.runs.transitions import Park
from flowkit.runs.views import stuck_message
from flowkit.values.failures import as_failure
from journal import JournalError, Record, Transaction, WriteTransaction
from projections.flows import Run, Status, runs

_HEAD_START_SECONDS = 0.002
_LONGEST_CLAIM_SECONDS = 0.05
"""A commit that fails is tried again for ever, and the worker's other work must not wait for that."""


class _Driver(NamedTuple):
    task: "asyncio.Task[None]"
    lent: Context | None


class OwnedRuns:
    """Gives each claimed run a task, and says what became of it: to those who wait, and in the log.

    `rescan` is called when the worker may have something new to do.
    """

    def __init__(
        self,
        services: Services,
        timer: FlushTimer,
        finder: WorkFinder,
        waiters: ResultWaiters,
        waiting_callers: WaitingCallers,
        rescan: Callable[[], None],
    ) -> None:
        self.executions: dict[str, RunExecution] = {}
        self.dropped: dict[str, Exception] = {}
        """Runs that are still ours in the journal, and that we could not go on driving."""
        self.reserved = 0
        """How many runs are being admitted with a claim."""
        self._services = services
        self._timer = timer
        self._finder = finder
        self._waiters = waiters
        self._waiting_callers = waiting_callers
        self._rescan = rescan
        self._warm = WarmRuns(services)
        self._drivers: dict[str, _Driver] = {}
        """The latest task of each run that is driven, is warm, or has been evicted and has yet to end."""

    @property
    def room(self) -> int:
        """How many more runs may be claimed."""
        settings = self._services.settings
        if self._services.is_closing or not settings.is_worker:
            return 0
        return max(0, settings.max_runs - len(self.executions) - self.reserved)

    def drive(self, claim: Claim, graph: Graph | None, lent: Context | None) -> None:
        self._warm.evict(claim.id)
        context = self._services.observers.restored(self._services.journal, claim.id, lent)
        execution = RunExecution(claim, graph, context, self._services, self._timer, self)
        if self._services.is_closing:
            execution.release(keeping_irreversible_only=True)
        self.executions[claim.id] = execution
        task = self._services.spawn(self._drive(execution, self._drivers.get(claim.id)))
        self._drivers[claim.id] = _Driver(task, lent)

    def wake_if_warm(self, tx: Transaction, id: str, renew_lease: Callable[[WriteTransaction], None]) -> bool:
        """Have a run that is due go on from memory, and say whether it could. It claims itself."""
        if id not in self._warm:
            return False
        driver, taken = self._drivers[id], None
        with suppress(Exception):  # If its record is at fault, a replay says so for this run alone.
            has_same_caller = self._waiting_callers.context_for(tx, id) is driver.lent
            taken = self._warm.take(tx, id) if has_same_caller else None
        if taken is None:
            self._warm.evict(id)
            return False
        execution, news = taken

        def claim(tx: WriteTransaction) -> None:
            writer = execution.writer
            latest = runs.events_after(tx, id, writer.version) if writer.has_external_events else ()
            run = find_if_due(tx, id) if is_only_news(latest) else None
            if run is None or not transitions.claim(tx, run, self._services.worker_id):
                raise Fenced(id)
            renew_lease(tx)

        self.executions[id] = execution
        self._services.tasks.add(driver.task)
        execution.wake(news, claim)
        return True

    async def wake_if_alone(self, renew_lease: Callable[[WriteTransaction], None]) -> None:
        """If the only run that is ready is warm here, let it reach its next step before any other work.

        With no other run in line there is no turn to respect, and a full look would add to its delay.
        """
        if not (self._warm and self.room) or self._services.settings.pool_limits:
            return
        with suppress(Exception):  # The look that follows reports it.
            with self._services.journal.read() as tx:
                id = runs.only_pending(tx)
                if id is None or not self.wake_if_warm(tx, id, renew_lease):
                    return
            async with asyncio.timeout(_LONGEST_CLAIM_SECONDS):
                await self.executions[id].writer.commit()
            await asyncio.sleep(_HEAD_START_SECONDS)

    def keep_warm(self, execution: RunExecution, parked: Record) -> None:
        id = execution.claim.id
        if self.executions.get(id) is not execution or self._services.is_closing or not execution.may_wake:
            execution.evict()
            return
        del self.executions[id]
        self._services.tasks.discard(self._drivers[id].task)
        self._warm.keep(execution, parked)
        self._rescan()

    def evict(self, id: str) -> None:
        self._warm.evict(id)

    def report_storage_error(self, id: str, error: JournalError) -> None:
        self._waiters.report(id, error)

    def resume(self, before: Run, crashes: int) -> None:
        """Drive a run that has just been claimed. `before` is its row before that.

        Its history may be long, so it is read here and not in the transaction that claimed it.
        """
        try:
            with self._services.journal.read() as tx:
                run = existing(tx, before.id)
                is_rerun = before.status is Status.PENDING and before.reason != ""
                claim = Claim.read(tx, run, is_rerun=is_rerun, crashes=crashes)
                lent = self._waiting_callers.context_for(tx, run.id)
        except Exception as error:
            self.drop(before.id, error)
            return
        if run.owner == self._services.worker_id:
            self.drive(claim, None, lent)

    def drop(self, id: str, error: Exception) -> None:
        log("error", "the run could not be driven", run=id, error=repr(error))
        self.dropped[id] = error
        self._rescan()

    def look_for_news(self, ids: Iterable[str]) -> None:
        """Have these runs read what others have appended to their streams."""
        for id in ids:
            if execution := self.executions.get(id):
                execution.writer.post(None)

    async def release_all(self, drain: float, grace: float) -> None:
        """Let steps finish for `drain` seconds, and irreversible ones for `grace`. Then stop the rest."""
        self._evict_all()
        tasks = self._services.tasks
        if drain and self.executions:
            log("info", "draining", runs=len(self.executions), grace=drain)
        for keeping_irreversible_only, seconds in ((False, drain), (True, grace - drain)):
            for execution in self.executions.values():
                execution.release(keeping_irreversible_only=keeping_irreversible_only)
            if tasks and seconds:
                await asyncio.wait(tasks, timeout=seconds)
        for execution in self.executions.values():
            execution.stop()
        await self._services.join()

    def halt(self) -> None:
        """Stop as a killed process would, writing and starting nothing more."""
        self._services.is_closing = True
        self._evict_all()
        for id, execution in self.executions.items():
            execution.break_down(Fenced(id))

    def _evict_all(self) -> None:
        self._warm.evict_all()
        self._services.tasks.update(each.task for each in self._drivers.values() if not each.task.done())

    async def _drive(self, execution: RunExecution, evicted: _Driver | None) -> None:
        claim = execution.claim
        try:
            if evicted is not None:  # Its `finally` blocks come before the code runs again.
                await asyncio.wait([evicted.task])
            self._report(claim, await execution.drive())
        except Fenced:
            log("warning", "another worker has taken the run", run=claim.id)
        except (Exception, SystemExit) as error:
            if self.executions.get(claim.id) is execution:
                self.drop(claim.id, as_failure(error))
        finally:
            was_full = not self.room or claim.pool in self._services.settings.pool_limits
            if is_owned := self.executions.get(claim.id) is execution:
                del self.executions[claim.id]
            if self._drivers[claim.id].task is asyncio.current_task(self._services.loop):
                del self._drivers[claim.id]
        if execution.ending is not None:
            self._waiters.tell(claim.id, RunStop(claim.history.flow, execution.ending))
        if is_owned and (was_full or execution.ending is None):
            self._rescan()

    def _report(self, claim: Claim, decision: Decision) -> None:
        if isinstance(decision, Fail):
            log("error", "run failed", run=claim.id, flow=claim.history.flow, error=str(decision.error))
        elif isinstance(decision, Park) and decision.needs_repair:
            if decision.status is Status.PLAN_CHANGED:
                self._finder.decline(claim.id, claim.history.round, claim.resumed)
            self.log_if_stuck(claim.id)

    def log_if_stuck(self, id: str) -> None:
        """Say why a run needs a repair, with the commands that make one."""
        journal = self._services.journal
        with suppress(JournalError, Refused), journal.read() as tx:
            if is_stuck(run := existing(tx, id)):
                log("warning", stuck_message(tx, run, journal.location).replace("\n  ", "; "), run=id)
