"""The runs that one worker is driving."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from flowkit.engine.execution.decision import Decision, Fail
from flowkit.engine.execution.execution import RunExecution
from flowkit.engine.execution.writer import FlushTimer
from flowkit.engine.logs import log
from flowkit.engine.runtime.services import Services
from flowkit.engine.worker.finder import WorkFinder
from flowkit.engine.worker.waiters import ResultWaiters, Stop
from flowkit.errors import Refused
from flowkit.plan.graph import Graph
from flowkit.runs.claims import Claim, Fenced
from flowkit.runs.lookup import existing
from flowkit.runs.stuck import is_stuck
from flowkit.runs.transitions import Park
from flowkit.runs.views import stuck_message
from flowkit.values.failures import as_failure
from journal import JournalError
from projections.flows import Run, Status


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
        self._rescan = rescan

    @property
    def room(self) -> int:
        """How many more runs may be claimed."""
        settings = self._services.settings
        if self._services.is_closing or not settings.works:
            return 0
        return max(0, settings.max_runs - len(self.executions) - self.reserved)

    def drive(self, claim: Claim, graph: Graph | None = None) -> None:
        execution = RunExecution(
            claim, graph, self._services, self._timer, partial(self._waiters.report, claim.id)
        )
        if self._services.is_closing:
            execution.release(keeping_irreversible_only=True)
        self.executions[claim.id] = execution
        self._services.spawn(self._drive(execution))

    def resume(self, before: Run, crashes: int) -> None:
        """Drive a run, given as it was before its claim. Its past may be long, so no write reads it."""
        try:
            with self._services.journal.read() as tx:
                run = existing(tx, before.id)
                is_rerun = before.status is Status.PENDING and before.reason != ""
                claim = Claim.read(tx, run, is_rerun=is_rerun, crashes=crashes)
        except Exception as error:
            self.drop(before.id, error)
            return
        if run.owner == self._services.worker_id:
            self.drive(claim)

    def drop(self, id: str, error: Exception) -> None:
        log("error", "the run could not be driven", execution=id, error=repr(error))
        self.dropped[id] = error
        self._rescan()

    def look_for_news(self, ids: Iterable[str]) -> None:
        """Have these runs read what others have appended to their streams."""
        for id in ids:
            if execution := self.executions.get(id):
                execution.writer.post(None)

    async def release_all(self, drain: float, grace: float) -> None:
        """Let steps finish for `drain` seconds, and irreversible ones for `grace`. Then stop the rest."""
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
        for id, execution in self.executions.items():
            execution.break_down(Fenced(id))

    async def _drive(self, execution: RunExecution) -> None:
        claim = execution.claim
        try:
            self._report(claim, await execution.drive())
        except Fenced:
            log("warning", "another worker has taken the run", execution=claim.id)
        except (Exception, SystemExit) as error:
            self.drop(claim.id, as_failure(error))
        finally:
            was_full = not self.room or claim.pool in self._services.settings.pool_limits
            del self.executions[claim.id]
        if execution.ending is not None:
            self._waiters.tell(claim.id, Stop(claim.history.flow, execution.ending))
        if was_full or execution.ending is None:
            self._rescan()

    def _report(self, claim: Claim, decision: Decision) -> None:
        if isinstance(decision, Fail):
            log("error", "run failed", execution=claim.id, flow=claim.history.flow, error=str(decision.error))
        elif isinstance(decision, Park) and decision.needs_repair:
            if decision.status is Status.PLAN_CHANGED:
                self._finder.decline(claim.id, claim.history.round, claim.resumed)
            self.log_if_stuck(claim.id)

    def log_if_stuck(self, id: str) -> None:
        """Say why a run needs a repair, with the commands that make one."""
        journal = self._services.journal
        with suppress(JournalError, Refused), journal.read() as tx:
            if is_stuck(run := existing(tx, id)):
                log("warning", stuck_message(tx, run, journal.location).replace("\n  ", "; "), execution=id)
