"""The worker: finds runs that need driving, claims them, and gives them up again. It lives on one loop."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat

from flowkit.engine.execution.writer import FlushTimer, Writes
from flowkit.engine.logs import log
from flowkit.engine.runtime.services import Services
from flowkit.engine.worker.bursts import BurstWrites
from flowkit.engine.worker.finder import Due, WorkFinder
from flowkit.engine.worker.lease import DeadWorker, WorkerLease
from flowkit.engine.worker.owned import OwnedRuns
from flowkit.engine.worker.peers import PATIENCE_SECONDS, Peers
from flowkit.engine.worker.suspects import Suspects
from flowkit.engine.worker.triggers import Trigger, fire
from flowkit.engine.worker.waiters import ResultWaiters, RunStop
from flowkit.engine.worker.waiting_callers import WaitingCallers
from flowkit.runs import claims, limits, transitions
from flowkit.runs.admission import Request, with_earlier_id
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
_WATCH_ENDINGS_SECONDS = 2.0
"""A run that is waited for may park and wake many times, and changing topics costs more than a scan."""
_NOT_A_TRIGGERS_FAULT = (StorageFailed, LockTimeout, ConnectionLost, OutcomeUnknown, Fenced)


class Worker:
    """Serves from the moment it is made. Every run that it claims is driven, or given up in the journal."""

    def __init__(
        self, services: Services, writes: Writes, triggers: list[Trigger], waiting_callers: WaitingCallers
    ) -> None:
        self.services = services
        self._peers = Peers(services.worker_id)
        self.finder = WorkFinder(services.registry, services.settings, triggers, self._peers)
        self.waiters = ResultWaiters(self.finder.may_match)
        self.lease = WorkerLease(services.journal, services.settings, services.worker_id)
        self._bursts = BurstWrites(writes)
        self.owned = OwnedRuns(
            services,
            FlushTimer(self._bursts, services.clock),
            self.finder,
            self.waiters,
            waiting_callers,
            self.rescan,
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
        self._watches_endings_until = 0.0
        self._is_new = True
        self._has_sent_idle_heartbeat = False
        services.serving = services.start_task(self._serve())
        services.serving.add_done_callback(self._stopped_serving)

    @property
    def _shares_runs(self) -> bool:
        """Return whether this worker shares runs with its peers.

        It must know a flow, and be visible while idle.
        """
        return self._settings.has_idle_heartbeat and bool(self.services.registry.runnable())

    def check_serving(self) -> None:
        """Raise `Closed` if this worker has ended without being closed."""
        if self._failure is not None:
            raise Closed(self._failure)

    def rescan(self) -> None:
        """Look for work again. Any thread may call this."""
        if (watch := self._watch) is not None:
            watch.interrupt()

    async def start(self, requests: Sequence[Request]) -> list[str]:
        """Admit runs, all or none, and return their ids. Claim those that this worker can drive."""
        self.check_serving()
        owned, pools, mine = self.owned, self.finder.pools, list[bool]()
        for request in requests:
            mine.append(owned.room > 0 and request.target.pool in pools and not self._must_queue(request))
            if mine[-1]:
                owned.reserved += 1
        admitted: asyncio.Future[None] = self.services.loop.create_future()

        def admit(tx: WriteTransaction) -> list[Claim | None]:
            nonlocal requests
            requests = [with_earlier_id(tx, request) for request in requests]
            claimed = [
                claims.admit(tx, request, self.lease.id, claim=is_mine)
                for request, is_mine in zip(requests, mine, strict=True)
            ]
            if any(claimed):
                self.lease.renew(tx)
            return claimed

        def after_commit(claimed: list[Claim | None] | None, error: BaseException | None) -> None:
            for request, is_mine, claim in zip(requests, mine, claimed or repeat(None), strict=False):
                if is_mine:
                    owned.reserved -= 1
                if claim is not None:
                    owned.drive(claim, request.graph, request.lent)
                elif is_mine and isinstance(error, OutcomeUnknown) and request.id not in owned.executions:
                    owned.drop(request.id, error)
                elif is_mine and owned.room == 1:
                    self.rescan()  # The place that was reserved is free again.
            resolve(admitted, None, error)

        # This goes on even if the caller gives up, who must not leave a claim that nobody acts on.
        self._bursts.post_start(admit, after_commit)
        await admitted
        return [request.id for request in requests]

    async def outcome(self, id: str) -> RunStop | None:
        """Wait until a run has ended or is stuck. Return nothing if it is gone."""
        self.check_serving()
        self._bursts.release()
        with self.waiters.expecting(id) as future:
            if id not in self.owned.executions:
                with self._journal.read() as tx:
                    self.waiters.look(tx, id)
                if not (future.done() or (self._watch is not None and SETTLED in self._watch.topics)):
                    self.rescan()
            return await future

    async def scan(self) -> bool:
        """Do whatever the journal asks of this worker now, and return whether there was anything."""
        async with self._scanning:
            executions = self.owned.executions
            with self._journal.read() as tx:
                self.waiters.look_for_news(tx, executions)
                if not self._settings.is_worker:
                    return False
                with_news = runs.owned_by(tx, self.lease.id, changed_after=self._seen)
                self.owned.look_for_news(with_news)
                self._seen = tx.position
                dead, due, must_grant = list[str](), Due([], []), False
                if not self.services.is_closing:
                    alive, dead, self._next_expiry = self.lease.others(tx)
                    self._peers.look(
                        tx, alive if alive and self._shares_runs else [], lambda: self.finder.offer
                    )
                    room = min(self.owned.room, _CLAIMS_PER_SCAN)
                    due = self.finder.due(tx, room, executions, self._suspects.held())
                    must_grant = limits.has_slots_to_hand_on(tx, self.finder.serves)
                cold = [id for id in due.runs if not self.owned.wake_if_warm(tx, id, self.lease.renew)]
            must_write = bool(dead or cold or must_grant)
            if must_write or self.owned.dropped:
                await self._claim(dead, cold)
            await self._fire(due.triggers)
            if not (self._peers.is_announced or self.services.is_closing):
                await self._writes.submit(self._announce)
            return must_write or bool(with_news or due.runs or due.triggers)

    async def close(self, drain: float) -> None:
        """Give up every run. Steps get `drain` seconds to finish, and irreversible ones the whole grace."""
        self.services.is_closing = True
        async with self._scanning:
            self._next_expiry = self.finder.next_due = None
        await self.owned.release_all(drain, max(drain, self._settings.grace / 1000))
        try:
            if self.lease.was_taken or self._has_sent_idle_heartbeat:
                await self._writes.submit(self.lease.leave)
        except JournalError:
            self.lease.abandon()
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
        await self.services.close()
        self.lease.close()

    def _must_queue(self, request: Request) -> bool:
        """Return whether a new run must wait to be claimed, and not begin here at once.

        It waits behind a backlog, in a pool with a limit, and if a peer has fewer runs.
        """
        target, owned_count = request.target, len(self.owned.executions) + self.owned.reserved
        if self.finder.has_backlog or target.pool in self._settings.pool_limits:
            return True
        # The steps of a caller who waits see all of its context variables, which only this process has.
        return request.lent is None and self._peers.has_one_less_busy(target.pool, target.name, owned_count)

    def _announce(self, tx: WriteTransaction) -> None:
        self._peers.announce(tx, self.finder.offer)
        self.lease.renew(tx)  # An offer is removed with its worker's lease.

    def _stopped_serving(self, serving: "asyncio.Task[None]") -> None:
        cause = "its tasks were cancelled" if serving.cancelled() else repr(serving.exception())
        self._failure = f"this engine's worker has stopped ({cause}), and its runs are not lost: open another"
        if self.owned.executions or not serving.cancelled():
            log("error", self._failure)
        self.owned.halt()
        self.lease.abandon()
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
        if self._peers.left:
            pause = min(pause, PATIENCE_SECONDS / 2)
        until = min((at for at in (self.finder.next_due, self._next_expiry) if at is not None), default=None)
        await watch.asleep(
            until=until, timeout=pause, first=partial(self.owned.wake_if_alone, self.lease.renew)
        )

    def _topics(self) -> set[str]:
        if not self._settings.is_worker:
            return {SETTLED}
        topics = {worker_topic(self.lease.id), *map(pool_topic, self.finder.pools)}
        topics.update(topic for trigger in self.finder.triggers for topic in trigger.topics)
        # Hearing of every ending costs a look for each, and the worker knows of its own runs' anyway.
        if self.finder.triggers or self.waiters.waits_for_any_but(self.owned.executions):
            self._watches_endings_until = time.monotonic() + _WATCH_ENDINGS_SECONDS
        return topics | {SETTLED} if time.monotonic() < self._watches_endings_until else topics

    async def _heartbeat(self) -> None:
        executions = self.owned.executions
        if (executions or self.services.overruns) and self.lease.is_heartbeat_due:
            self.lease.crashes = max((each.crashes for each in executions.values()), default=0)
            await self._writes.submit(self.lease.renew)
            self.lease.note_heartbeat()
            # If we were taken for dead, the steps of the runs that we have lost should stop now.
            with self._journal.read() as tx:
                self.owned.look_for_news(executions.keys() - runs.owned_by(tx, self.lease.id))
        elif self._needs_idle_heartbeat():
            # Only `stats` depends on it, so nothing waits for it, and a failure is left to the next one.
            self._has_sent_idle_heartbeat = True
            self._writes.post(self.lease.renew, lambda result, error: None)
            self.lease.note_heartbeat()
        self._is_new = False

    def _needs_idle_heartbeat(self) -> bool:
        settings = self._settings
        if not (settings.is_worker and settings.has_idle_heartbeat) or self.services.is_closing:
            return False
        # A schedule may come after the worker has started, and must not seem to have no worker.
        is_unheard_of = self.finder.triggers and not (self._has_sent_idle_heartbeat or self.lease.was_taken)
        is_due = self._is_new or is_unheard_of or self.lease.is_idle_heartbeat_due
        return bool(is_due and self.services.registry.runnable())

    async def _claim(self, dead: list[str], due: list[str]) -> None:
        """In one commit, free dead workers' runs, give up those that broke down, and claim those due."""
        dropped, worker = dict(self.owned.dropped), self.lease.id

        def write(tx: WriteTransaction) -> tuple[list[DeadWorker], list[tuple[Run, int]]]:
            dead_workers = [freed for other in dead if (freed := self.lease.release_dead_worker(tx, other))]
            for id, error in dropped.items():
                claims.give_up(tx, id, worker, error)
            transitions.grant_slots(tx)
            found = {id: run for id in due if (run := claims.find_if_due(tx, id))}
            crashes = {
                id: crashes_since_progress(tx, id) if run.reason == ORPHANED else 0
                for id, run in found.items()
            }
            chosen = self._suspects.choose(crashes)
            claimed = [(found[id], crashes[id]) for id in chosen if transitions.claim(tx, found[id], worker)]
            for _, count in claimed:
                self.lease.crashes = max(self.lease.crashes, count)
            limits.take_back_unserved(tx, self.finder.serves)
            if claimed:
                self.lease.renew(tx)
            return dead_workers, claimed

        try:
            dead_workers, claimed = await self._writes.submit(write)
        except OutcomeUnknown as error:  # The claims may stand, and nothing would drive them.
            self.owned.dropped |= dict.fromkeys(due, error)
            raise
        for id in dropped:
            del self.owned.dropped[id]
        for dead_worker in dead_workers:
            self._suspects.has_blamed_a_run = dead_worker.blamed_run is not None
            if dead_worker.blamed_run is not None:
                self.owned.log_if_stuck(dead_worker.blamed_run)
            if dead_worker.lease is not None:
                self.lease.remove_stale(dead_worker.lease)
        for run, crashes in claimed:
            self.owned.resume(run, crashes)

    async def _fire(self, triggers: list[Trigger]) -> None:
        writes = [self._writes.submit(partial(fire, trigger, self._settings)) for trigger in triggers]
        outcomes: list[Callable[[Journal], object] | BaseException | None] = (
            await asyncio.gather(*writes, return_exceptions=True) if writes else []
        )
        journal_error = None
        for trigger, outcome in zip(triggers, outcomes, strict=True):
            if isinstance(outcome, _NOT_A_TRIGGERS_FAULT):
                journal_error = outcome
            else:
                error = outcome if isinstance(outcome, BaseException) else None
                self.finder.note_outcome(trigger, error, self.services.clock.now())
            if callable(outcome):
                self.services.after_commit([outcome])
        if journal_error is not None:
            raise journal_error
