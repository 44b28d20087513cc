"""The worker: finds runs that need driving, claims them, and gives them up again. It lives on one loop."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

from flowkit.engine.agenda import Agenda, Due
from flowkit.engine.alarms import Alarms
from flowkit.engine.catalog import Catalog
from flowkit.engine.ledger import Desk, Fenced
from flowkit.engine.logs import log
from flowkit.engine.outcomes import Outcomes, Stop
from flowkit.engine.ownership import Claim, Ownership
from flowkit.engine.presence import Presence
from flowkit.engine.settings import Settings
from flowkit.engine.threads import Threads
from flowkit.engine.triggers import Starter, Trigger
from flowkit.errors import Refused
from flowkit.plan.graph import Graph
from flowkit.runs import endings
from flowkit.runs.admission import Request, first_events, joined, link, offer
from flowkit.runs.waking import SETTLED, existing, grant_slots, pool_topic, slots_to_grant, worker_topic
from flowkit.values.failures import record_error
from journal import Journal, JournalError, LockTimeout, WriteTransaction
from journal.core.group_commit import GroupCommit, resolve
from journal.core.watch import Watch
from journal.errors import Closed, OutcomeUnknown, StorageFailed
from projections.flows import Run, Status, runs
from projections.flows import events as e

_CLAIMS_PER_SCAN = 256
_AFTER_WORK_SECONDS = 0.005
"""There may be more to claim, but the runs just claimed should get going first."""
_WATCHING_OTHERS_SECONDS = 0.25
_AFTER_TROUBLE_SECONDS = 0.5
_HEARTBEATS_PER_LEASE = 6


class Worker:
    def __init__(
        self,
        journal: Journal,
        writes: GroupCommit,
        catalog: Catalog,
        settings: Settings,
        triggers: list[Trigger],
        starter: Callable[[WriteTransaction], Starter],
    ) -> None:
        self.journal = journal
        self.clock = journal.clock
        self.catalog = catalog
        self.settings = settings
        self.loop = asyncio.get_running_loop()
        self.thread = threading.get_ident()
        self.alarms = Alarms(self.loop, self.clock)
        self.threads = Threads(self.loop, settings.threads)
        self.workspace_lines: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()
        self.progress_lock = threading.Lock()
        self.agenda = Agenda(catalog, settings, triggers)
        self.owned: dict[str, Ownership] = {}
        self.outcomes = Outcomes(self.agenda.may_match)
        self.presence = Presence(journal, settings)
        self.desk = Desk(writes, self.clock)
        self._writes = writes
        self._starter = starter
        self._tasks: set[asyncio.Task[None]] = set()
        self._dropped: dict[str, Exception] = {}
        """Runs that are still ours in the journal, and that we could not go on driving."""
        self._expiry: int | None = None
        self._seen = 0
        self._starting = 0
        """How many runs are being admitted with a claim, and so have a place kept."""
        self._renewed = time.monotonic()
        self._renewed_at = self.clock.now()
        self._scanning = asyncio.Lock()
        self._closing = False
        self._watch: Watch | None = None
        self._serving = self.loop.create_task(self._serve(), context=contextvars.Context())

    def rescan(self, *, code_changed: bool = False) -> None:
        """Look for work again. Any thread may call this."""
        if code_changed:
            self.agenda.reconsider()
        if (watch := self._watch) is not None:
            watch.interrupt()

    def spawn(self, work: Coroutine[None, None, None]) -> None:
        """Do some work in a task, which closing waits for."""
        task = self.loop.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def after_commit(self, functions: Iterable[Callable[[Journal], object]], **where: str) -> None:
        """Call what a commit has left to do, one by one, in a thread. A failure is only logged."""

        async def call_each() -> None:
            for function in functions:
                try:
                    await self.threads.call(function, self.journal)
                except Exception as error:
                    log("error", "after_commit failed", **where, error=repr(error))

        self.spawn(call_each())

    async def start(self, request: Request, graph: Graph) -> None:
        """Admit a run, and claim it in the same commit if this worker can drive it."""
        pool = request.target.pool
        # A pool with a limit is served in turn, by the scan, which counts what it holds.
        mine = self._room() > 0 and pool in self.agenda.pools and pool not in self.settings.pool_limits
        self._starting += mine

        admitted: asyncio.Future[None] = self.loop.create_future()

        def started(claim: Claim | None, error: BaseException | None) -> None:
            self._starting -= mine
            if claim is not None:
                self._own(claim, graph)
            elif mine and isinstance(error, OutcomeUnknown) and request.id not in self.owned:
                self._drop(request.id, error)
            elif mine and self._room() == 1:
                self.rescan()  # The place that was kept is free again.
            resolve(admitted, None, error)

        # This goes on even if the caller gives up, who must not leave a claim that nobody acts on.
        self._writes.post(partial(self._admit, request, graph, mine), started)
        await admitted

    async def outcome(self, id: str) -> Stop | None:
        """Wait until a run has ended or is stuck."""
        future: asyncio.Future[Stop | None] = self.loop.create_future()
        self.outcomes.expect(id, future)
        try:
            if id not in self.owned:
                with self.journal.read() as tx:
                    self.outcomes.look(tx, id)
            return await future
        finally:
            self.outcomes.forget(id, future)

    async def scan(self) -> bool:
        """Do whatever the journal asks of this worker now, and return whether there was anything."""
        async with self._scanning:
            with self.journal.read() as tx:
                for id in self.outcomes:
                    if id not in self.owned:
                        self.outcomes.look(tx, id)
                if not self.settings.works:
                    return False
                nudged = runs.owned_by(tx, self.presence.id, nudged_after=self._seen)
                self._seen = tx.position
                gone, due, must_grant = list[str](), Due([], []), False
                if not self._closing:
                    gone, self._expiry = self.presence.others(tx)
                    due = self.agenda.due(tx, min(self._room(), _CLAIMS_PER_SCAN), self.owned)
                    must_grant = slots_to_grant(tx)
            self._look_for_news(nudged)
            must_write = bool(gone or due.runs or must_grant)
            if must_write or self._dropped:
                await self._take_up(gone, due.runs)
            await self._fire(due.triggers)
            return must_write or bool(nudged or due.triggers)

    async def close(self, drain: float) -> None:
        """Give up every run. Steps get `drain` seconds to finish, and irreversible ones the whole grace."""
        self._closing = True
        async with self._scanning:
            self._expiry = self.agenda.next_due = None
        if drain and self.owned:
            log("info", "draining", runs=len(self.owned), grace=drain)
        grace = max(drain, self.settings.grace / 1000)
        for keeping_irreversible_only, seconds in ((False, drain), (True, grace - drain)):
            for ownership in self.owned.values():
                ownership.release(keeping_irreversible_only=keeping_irreversible_only)
            if self._tasks and seconds:
                await asyncio.wait(self._tasks, timeout=seconds)
        for ownership in self.owned.values():
            ownership.stop()
        while self._tasks:
            await asyncio.wait(self._tasks)
        with suppress(JournalError):  # Then the lifeline, or the lease, says that we have gone.
            if self.presence.has_worked:
                await self._writes.submit(self.presence.leave)
        await self._shut_down()

    def halt(self) -> None:
        """Stop as a killed process would, writing and starting nothing more."""
        self._closing = True
        for ownership in self.owned.values():
            ownership.troubled(Fenced(ownership.id))

    async def abort(self) -> None:
        """Halt, and wait until every task has ended."""
        self.halt()
        await self._shut_down()
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def _shut_down(self) -> None:
        self._serving.cancel()
        await asyncio.wait([self._serving])
        for id in self.outcomes:
            self.outcomes.fail(
                id, Closed(f"the engine was closed before run {id!r} had ended: the run is not lost")
            )
        self.alarms.close()
        self.threads.close()
        self.presence.close()

    async def _serve(self) -> None:
        with self.clock.on_jump(lambda: self.loop.call_soon_threadsafe(self.alarms.ring)):
            while True:
                topics = self._topics()
                with self.journal.watch(*topics) as self._watch:
                    while topics == self._topics():
                        await self._turn(self._watch)

    async def _turn(self, watch: Watch) -> None:
        beat = self.settings.lease / 1000 / _HEARTBEATS_PER_LEASE
        try:
            await self._heartbeat(beat)
            busy = await self.scan()
        except Exception as error:
            log("error", "the worker could not look for work", error=repr(error))
            if isinstance(error, JournalError):
                for id in self.outcomes:
                    self.outcomes.report(id, error)
            await asyncio.sleep(_AFTER_TROUBLE_SECONDS)
            return
        until = min((at for at in (self.agenda.next_due, self._expiry) if at is not None), default=None)
        pause = _AFTER_WORK_SECONDS if busy else _WATCHING_OTHERS_SECONDS if self._expiry else beat
        await watch.asleep(until=until, timeout=min(pause, beat))

    def _topics(self) -> set[str]:
        if not self.settings.works:
            return {SETTLED}
        triggered = (topic for trigger in self.agenda.triggers for topic in trigger.topics)
        return {SETTLED, worker_topic(self.presence.id), *map(pool_topic, self.agenda.pools), *triggered}

    async def _heartbeat(self, beat: float) -> None:
        now, since = self.clock.now(), time.monotonic() - self._renewed
        if not self.owned or (since < beat and abs(now - self._renewed_at) < beat * 1000):
            return
        await self._writes.submit(self.presence.renew)
        self._renewed, self._renewed_at = time.monotonic(), now
        # If we were taken for dead, the steps of the runs that we have lost should stop now.
        with self.journal.read() as tx:
            self._look_for_news(self.owned.keys() - runs.owned_by(tx, self.presence.id))

    def _look_for_news(self, ids: Iterable[str]) -> None:
        for id in ids:
            if ownership := self.owned.get(id):
                ownership.ledger.post(None)

    def _room(self) -> int:
        if self._closing or not self.settings.works:
            return 0
        return max(0, self.settings.max_runs - len(self.owned) - self._starting)

    def _admit(self, request: Request, graph: Graph, mine: bool, tx: WriteTransaction) -> Claim | None:
        """Admit a run, and return it if it was claimed."""
        known, stream, claim = joined(tx, request), e.stream_of(request.id), None
        if known is None and mine:
            events = (*first_events(request, tx.now), e.RunClaimed(self.presence.id, 1))
            tx.append(stream, *events)
            claim = Claim.of_new(request.id, *events)
        elif known is None:
            offer(tx, request)
        elif mine and _is_parked_under_another_plan(known, graph):
            tx.append(stream, e.RunResumed("check"))  # Or it would not learn so until it was woken.
            tx.ring(pool_topic(known.pool))
        if request.parent is not None:
            self._link_to_parent(tx, existing(tx, request.parent), request)
            claim = claim and Claim.read(tx, existing(tx, request.id))  # It may be cancelled already.
        if claim is not None:
            self.presence.renew(tx)
        return claim

    def _link_to_parent(self, tx: WriteTransaction, parent: Run, request: Request) -> None:
        # This write goes round the parent's ledger, so it must do its own fencing.
        if parent.owner != self.presence.id:
            message = f"run {parent.id!r} has left this worker, so its code here may start nothing more"
            raise Refused("not_owned", message)
        link(tx, parent.id, request.id, awaited=False, step=request.step)
        if parent.cancelling and not request.step.startswith(e.UNDO_PREFIX):
            endings.cancel(tx, request.id)

    async def _take_up(self, gone: list[str], ready: list[str]) -> None:
        dropped = dict(self._dropped)

        def act(tx: WriteTransaction) -> tuple[list[str], list[Run]]:
            proofs = [self.presence.succeed(tx, worker) for worker in gone]
            for id, error in dropped.items():
                self._set_aside(tx, id, error)
            grant_slots(tx)
            claimed = [run for id in ready if (run := self._claim_if_ready(tx, id))]
            if claimed:
                self.presence.renew(tx)
            return proofs, claimed

        try:
            proofs, claimed = await self._writes.submit(act)
        except OutcomeUnknown as error:  # The claims may stand, and nothing would drive them.
            self._dropped |= dict.fromkeys(ready, error)
            raise
        for id in dropped:
            del self._dropped[id]
        for proof in proofs:
            self.journal.remove_stale(proof)
        for run in claimed:
            self._replay(run.id, is_rerun=run.status is Status.PENDING and run.reason != "")

    async def _fire(self, triggers: list[Trigger]) -> None:
        def fire(trigger: Trigger, tx: WriteTransaction) -> Callable[[Journal], object] | None:
            return trigger.fire(tx, self._starter(tx))

        # All are fired before any error is raised, so that a broken one cannot starve the rest.
        writes = [self._writes.submit(partial(fire, trigger)) for trigger in triggers]
        outcomes = await asyncio.gather(*writes, return_exceptions=True) if writes else []
        for afterwards in filter(callable, outcomes):
            self.after_commit([afterwards])
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome

    def _claim_if_ready(self, tx: WriteTransaction, id: str) -> Run | None:
        """Claim a run, and return it as it was."""
        run = runs.find(tx, id)
        if run and run.owner is None and (runs.has_come(run.due_at, tx) or run.status is Status.PLAN_CHANGED):
            tx.append(e.stream_of(id), e.RunClaimed(self.presence.id, run.epoch + 1))
            return run
        return None

    def _set_aside(self, tx: WriteTransaction, id: str, error: Exception) -> None:
        """Give up a run that broke down: for another try if the store was at fault, else for a person."""
        if (run := runs.find(tx, id)) is None or run.owner != self.presence.id:
            return
        if isinstance(error, Fenced | StorageFailed | LockTimeout | OutcomeUnknown):
            self.presence.release(tx, [id], str(error))
        else:
            recorded = record_error(error)
            parked = e.RunParked(Status.SUSPENDED, "engine_error", detail=str(recorded)[:500], error=recorded)
            tx.append(e.stream_of(id), parked)
            tx.ring(SETTLED)

    def _replay(self, id: str, *, is_rerun: bool) -> None:
        """Take on a run that has been claimed. Its past may be long, so it is not read in a write."""
        try:
            with self.journal.read() as tx:
                run = existing(tx, id)
                claim = Claim.read(tx, run, is_rerun=is_rerun)
        except Exception as error:
            self._drop(id, error)
            return
        if run.owner == self.presence.id:
            self._own(claim, None)

    def _own(self, claim: Claim, graph: Graph | None) -> None:
        ownership = Ownership(self, claim, graph)
        if self._closing:
            ownership.release(keeping_irreversible_only=True)
        self.owned[ownership.id] = ownership
        self.spawn(self._keep(ownership))

    async def _keep(self, ownership: Ownership) -> None:
        id = ownership.id
        try:
            await ownership.keep()
        except Fenced:
            log("warning", "another worker has taken the run", execution=id)
        except Exception as error:
            self._drop(id, error)
        finally:
            was_full = not self._room() or ownership.claim.pool in self.settings.pool_limits
            del self.owned[id]
        if ownership.declined:
            self.agenda.decline(id, ownership.history.round, ownership.claim.resumed)
        if ownership.ending is not None:
            self.outcomes.tell(id, ownership.ending)
        if was_full or ownership.ending is None:
            self.rescan()

    def _drop(self, id: str, error: Exception) -> None:
        log("error", "the run could not be driven", execution=id, error=repr(error))
        self._dropped[id] = error
        self.rescan()


def _is_parked_under_another_plan(run: Run, graph: Graph) -> bool:
    return run.status is Status.SUSPENDED and run.round == 0 and run.plan not in (None, graph.digest)
