"""The worker: finds runs that need driving, claims them, and gives them up again. It lives on one loop."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from flowkit.engine.execution.writer import FlushTimer, Writes
from flowkit.engine.logs import log
from flowkit.engine.runtime.services import Services
from flowkit.engine.worker.finder import Due, WorkFinder
from flowkit.engine.worker.lease import Death, WorkerLease
from flowkit.engine.worker.owned import OwnedRuns
from flowkit.engine.worker.suspects import Suspects
from flowkit.engine.worker.triggers import Trigger, fire
from flowkit.engine.worker.waiters import ResultWaiters, Stop
from flowkit.plan.graph import Graph
from flowkit.runs import claims, limits, transitions
from flowkit.runs.admission import Request
from flowkit.runs.claims import Claim, Fenced
from flowkit.runs.crashes import ORPHANED, crashes_since_progress
from flowkit.runs.topics import SETTLED, pool_topic, worker_topic
from journal import Journal, JournalError, WriteTransaction
from journal.core.group_commit import resolve
from journal.core.watch import Watch
from journal.errors import Closed, ConnectionLost, LockTimeout, OutcomeUnknown, StorageFailed
from projections.flows import Run, runs

_CLAIMS_PER_SCAN = 256
_AFTER_WORK_SECONDS = 0.005
"""There may be more to claim, but the runs just claimed should get going first."""
_WATCHING_OTHERS_SECONDS = 0.25
_AFTER_TROUBLE_SECONDS = 0.5
_NOT_A_TRIGGERS_FAULT = (StorageFailed, LockTimeout, ConnectionLost, OutcomeUnknown, Fenced)


class Worker:
    """Serves from the moment it is made. Every run that it claims is driven, or given up in the journal."""

    def __init__(self, services: Services, writes: Writes, triggers: list[Trigger]) -> None:
        self.services = services
        self.finder = WorkFinder(services.registry, services.settings, triggers)
        self.waiters = ResultWaiters(self.finder.may_match)
        self.lease = WorkerLease(services.journal, services.settings, services.worker_id)
        self.owned = OwnedRuns(
            services, FlushTimer(writes, services.clock), self.finder, self.waiters, self.rescan
        )
        self._suspects = Suspects(self.owned.executions, services.settings.lease)
        self._journal = services.journal
        self._settings = services.settings
        self._writes = writes
        self._next_expiry: int | None = None
        """When the first lease of another worker that owns runs runs out."""
        self._seen = 0
        """The position up to which the owned runs have been told of news."""
        self._scanning = asyncio.Lock()
        self._watch: Watch | None = None
        self._failure: str | None = None
        services.serving = services.start_task(self._serve())
        services.serving.add_done_callback(self._stopped_serving)

    def check_serving(self) -> None:
        """Raise `Closed` if this worker has ended without being closed."""
        if self._failure is not None:
            raise Closed(self._failure)

    def rescan(self) -> None:
        """Look for work again. Any thread may call this."""
        if (watch := self._watch) is not None:
            watch.interrupt()

    async def start(self, request: Request, graph: Graph) -> None:
        """Admit a run, and claim it in the same commit if this worker can drive it."""
        self.check_serving()
        pool, owned = request.target.pool, self.owned
        # A pool with a limit is served in turn, by the scan, which counts what it holds.
        is_mine = owned.room > 0 and pool in self.finder.pools and pool not in self._settings.pool_limits
        owned.reserved += is_mine
        admitted: asyncio.Future[None] = self.services.loop.create_future()

        def admit(tx: WriteTransaction) -> Claim | None:
            claim = claims.admit(tx, request, self.lease.id, claim=is_mine)
            if claim is not None:
                self.lease.renew(tx)
            return claim

        def after_commit(claim: Claim | None, error: BaseException | None) -> None:
            owned.reserved -= is_mine
            if claim is not None:
                owned.drive(claim, graph)
            elif is_mine and isinstance(error, OutcomeUnknown) and request.id not in owned.executions:
                owned.drop(request.id, error)
            elif is_mine and owned.room == 1:
                self.rescan()  # The place that was reserved is free again.
            resolve(admitted, None, error)

        # This goes on even if the caller gives up, who must not leave a claim that nobody acts on.
        self._writes.post(admit, after_commit)
        await admitted

    async def outcome(self, id: str) -> Stop | None:
        """Wait until a run has ended or is stuck. Return nothing if it is gone."""
        self.check_serving()
        with self.waiters.expecting(id) as future:
            if id not in self.owned.executions:
                with self._journal.read() as tx:
                    self.waiters.look(tx, id)
            return await future

    async def scan(self) -> bool:
        """Do whatever the journal asks of this worker now, and return whether there was anything."""
        async with self._scanning:
            executions = self.owned.executions
            with self._journal.read() as tx:
                for id in self.waiters:
                    if id not in executions:
                        self.waiters.look(tx, id)
                if not self._settings.works:
                    return False
                with_news = runs.owned_by(tx, self.lease.id, changed_after=self._seen)
                self.owned.look_for_news(with_news)
                self._seen = tx.position
                dead, due, must_grant = list[str](), Due([], []), False
                if not self.services.is_closing:
                    dead, self._next_expiry = self.lease.others(tx)
                    room = min(self.owned.room, _CLAIMS_PER_SCAN)
                    due = self.finder.due(tx, room, executions, self._suspects.held())
                    must_grant = limits.has_slots_to_hand_on(tx)
            must_write = bool(dead or due.runs or must_grant)
            if must_write or self.owned.dropped:
                await self._claim(dead, due.runs)
            await self._fire(due.triggers)
            return must_write or bool(with_news or due.triggers)

    async def close(self, drain: float) -> None:
        """Give up every run. Steps get `drain` seconds to finish, and irreversible ones the whole grace."""
        self.services.is_closing = True
        async with self._scanning:
            self._next_expiry = self.finder.next_due = None
        await self.owned.release_all(drain, max(drain, self._settings.grace / 1000))
        with suppress(JournalError):  # Then the liveness lock, or the lease, says that we have gone.
            if self.lease.was_taken:
                await self._writes.submit(self.lease.leave)
        await self.shut_down()

    async def shut_down(self) -> None:
        """Stop serving, and write nothing more."""
        serving = self.services.serving
        serving.remove_done_callback(self._stopped_serving)
        serving.cancel()
        await asyncio.wait([serving])
        for id in self.waiters:
            self.waiters.fail(
                id, Closed(f"the engine was closed before run {id!r} had ended: the run is not lost")
            )
        self.services.close()
        self.lease.close()

    def _stopped_serving(self, serving: "asyncio.Task[None]") -> None:
        cause = "its tasks were cancelled" if serving.cancelled() else repr(serving.exception())
        self._failure = f"this engine's worker has stopped ({cause}), and its runs are not lost: open another"
        if self.owned.executions or not serving.cancelled():
            log("error", self._failure)
        self.owned.halt()
        self.lease.close()  # Others take it for dead at once.
        for id in self.waiters:
            self.waiters.fail(id, Closed(self._failure))

    async def _serve(self) -> None:
        services = self.services
        with services.clock.on_jump(lambda: services.loop.call_soon_threadsafe(services.alarms.fire_due)):
            while True:
                topics = self._topics()
                with self._journal.watch(*topics) as self._watch:
                    while topics == self._topics():
                        await self._scan_and_sleep(self._watch)

    async def _scan_and_sleep(self, watch: Watch) -> None:
        try:
            await self._heartbeat()
            found_work = await self.scan()
        except Exception as error:
            log("error", "the worker could not look for work", error=repr(error))
            if isinstance(error, JournalError):
                for id in self.waiters:
                    self.waiters.report(id, error)
            await asyncio.sleep(_AFTER_TROUBLE_SECONDS)
            return
        pause = self.lease.heartbeat_seconds
        if found_work or self._next_expiry or self._suspects.held():
            pause = min(pause, _AFTER_WORK_SECONDS if found_work else _WATCHING_OTHERS_SECONDS)
        until = min((at for at in (self.finder.next_due, self._next_expiry) if at is not None), default=None)
        await watch.asleep(until=until, timeout=pause)

    def _topics(self) -> set[str]:
        if not self._settings.works:
            return {SETTLED}
        triggered = (topic for trigger in self.finder.triggers for topic in trigger.topics)
        return {SETTLED, worker_topic(self.lease.id), *map(pool_topic, self.finder.pools), *triggered}

    async def _heartbeat(self) -> None:
        executions = self.owned.executions
        if (executions or self.services.overruns) and self.lease.is_heartbeat_due:
            self.lease.crashes = max((each.crashes for each in executions.values()), default=0)
            await self._writes.submit(self.lease.renew)
            self.lease.note_heartbeat()
            # If we were taken for dead, the steps of the runs that we have lost should stop now.
            with self._journal.read() as tx:
                self.owned.look_for_news(executions.keys() - runs.owned_by(tx, self.lease.id))

    async def _claim(self, dead: list[str], due: list[str]) -> None:
        """In one commit, free dead workers' runs, give up those that broke down, and claim those due."""
        dropped, worker = dict(self.owned.dropped), self.lease.id

        def write(tx: WriteTransaction) -> tuple[list[Death], list[tuple[Run, int]]]:
            deaths = [death for other in dead if (death := self.lease.release_dead_worker(tx, other))]
            for id, error in dropped.items():
                claims.give_up(tx, id, worker, error)
            transitions.grant_slots(tx)
            found = {id: run for id in due if (run := claims.find_if_due(tx, id))}
            crashes = {
                id: crashes_since_progress(tx, id) if run.reason == ORPHANED else 0
                for id, run in found.items()
            }
            claimed = [(found[id], crashes[id]) for id in self._suspects.choose(crashes)]
            for run, count in claimed:
                transitions.claim(tx, run, worker)
                self.lease.crashes = max(self.lease.crashes, count)
            limits.take_back_unserved(tx)
            if claimed:
                self.lease.renew(tx)
            return deaths, claimed

        try:
            deaths, claimed = await self._writes.submit(write)
        except OutcomeUnknown as error:  # The claims may stand, and nothing would drive them.
            self.owned.dropped |= dict.fromkeys(due, error)
            raise
        for id in dropped:
            del self.owned.dropped[id]
        for death in deaths:
            self._suspects.has_found_culprit = death.culprit is not None
            if death.culprit is not None:
                self.owned.log_if_stuck(death.culprit)
            if death.lease is not None:
                self.lease.remove_stale(death.lease)
        for run, crashes in claimed:
            self.owned.resume(run, crashes)

    async def _fire(self, triggers: list[Trigger]) -> None:
        writes = [self._writes.submit(partial(fire, trigger, self._settings.ceiling)) for trigger in triggers]
        outcomes: list[Callable[[Journal], object] | BaseException | None] = (
            await asyncio.gather(*writes, return_exceptions=True) if writes else []
        )
        trouble = None
        for trigger, outcome in zip(triggers, outcomes, strict=True):
            if isinstance(outcome, _NOT_A_TRIGGERS_FAULT):
                trouble = outcome
            else:
                error = outcome if isinstance(outcome, BaseException) else None
                self.finder.note_outcome(trigger, error, self.services.clock.now())
            if callable(outcome):
                self.services.after_commit([outcome])
        if trouble is not None:
            raise trouble
