"""The worker: finds runs that need driving, claims them, and gives them up again. It lives on one loop."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from flowkit.engine.alarms import Alarms
from flowkit.engine.catalog import Catalog
from flowkit.engine.ledger import Fenced
from flowkit.engine.logs import log
from flowkit.engine.outcomes import Outcomes
from flowkit.engine.ownership import Ownership
from flowkit.engine.presence import Presence
from flowkit.engine.settings import Settings
from flowkit.engine.threads import Threads
from flowkit.engine.triggers import Starter, Trigger
from flowkit.plan.graph import Graph
from flowkit.runs.admission import Request, admit, link
from flowkit.runs.waking import SETTLED, existing, grant_slots, pool_topic, slots_to_grant, worker_topic
from flowkit.values.failures import record_error
from journal import Journal, JournalError, LockTimeout, Transaction, WriteTransaction
from journal.errors import Closed, StorageFailed
from journal.watch import Watch
from projections.flows import History, Run, Status, runs
from projections.flows import events as e

_CLAIMS_PER_SCAN = 256
_WATCHING_OTHERS_SECONDS = 0.25
_AFTER_TROUBLE_SECONDS = 0.5
_HEARTBEATS_PER_LEASE = 6


class Worker:
    def __init__(
        self,
        journal: Journal,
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
        self.triggers = triggers
        self.owned: dict[str, Ownership] = {}
        self.next_due: int | None = None
        """When a parked run or a trigger is next due, as of the last scan."""
        self._declined: dict[str, int] = {}
        self.outcomes = Outcomes(self._declined)
        self.presence = Presence(journal, settings.lease)
        self._starter = starter
        self._tasks: set[asyncio.Task[None]] = set()
        self._dropped: dict[str, Exception] = {}
        """Runs that are still ours in the journal, and that we could not go on driving."""
        self._expiry: int | None = None
        self._seen = 0
        self._seen_declined = 0
        self._renewed = time.monotonic()
        self._renewed_at = self.clock.now()
        self._scanning = asyncio.Lock()
        self._closing = False
        self._watch: Watch | None = None
        self._serving = self.loop.create_task(self._serve(), context=contextvars.Context())

    def rescan(self, *, code_changed: bool = False) -> None:
        """Look for work again. Any thread may call this."""
        if code_changed:
            self._declined.clear()
            self._seen_declined = 0
        if (watch := self._watch) is not None:
            watch.interrupt()

    async def start(self, request: Request, graph: Graph) -> None:
        """Admit a run, and claim it in the same commit if this worker can drive it."""
        mine = self._has_room() and request.target.pool in self.settings.pools

        def start(tx: WriteTransaction) -> bool:
            known = admit(tx, request)
            if request.parent is not None:
                link(tx, request.parent, request.id, awaited=False)
            if known is None:
                return mine and self._claim(tx, request.id, 0)
            # A parked run would otherwise not learn of changed code until it was woken.
            if (
                mine
                and known.status is Status.SUSPENDED
                and not known.round
                and known.plan not in (None, graph.digest)
            ):
                tx.append(e.stream_of(known.id), e.RunResumed("check"))
                tx.ring(pool_topic(known.pool))
            return False

        def started(write: "asyncio.Future[bool]") -> None:
            if not write.cancelled() and write.exception() is None and write.result():
                self._own(request.id, graph)

        # Shielded: a caller who gives up must not leave a claim that nobody acts on.
        write = asyncio.ensure_future(self.journal.awrite(start))
        write.add_done_callback(started)
        await asyncio.shield(write)

    async def outcome(self, id: str) -> Run | None:
        """Wait until a run has ended or is stuck, and return it."""
        future = self.outcomes.expect(id)
        if id not in self.owned:
            with self.journal.read() as tx:
                self.outcomes.look(tx, id)
        return await future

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
                gone, self._expiry = ([], None) if self._closing else self.presence.others(tx)
                ready, due = ([], []) if self._closing else self._find_work(tx)
                must_grant = not self._closing and slots_to_grant(tx)
            for id in nudged:
                if ownership := self.owned.get(id):
                    ownership.ledger.post(None)
            if gone or ready or due or must_grant or self._dropped:
                await self._act(gone, ready, due)
            return bool(nudged or gone or ready or due or must_grant)

    async def close(self, drain: float) -> None:
        """Give up every run. Steps get `drain` seconds to finish, and irreversible ones the whole grace."""
        self._closing = True
        async with self._scanning:
            pass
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
                await self.journal.awrite(self.presence.leave)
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
            for id in self.outcomes if isinstance(error, JournalError) else ():
                self.outcomes.fail(id, error)
            await asyncio.sleep(_AFTER_TROUBLE_SECONDS)
            return
        until = min((at for at in (self.next_due, self._expiry) if at is not None), default=None)
        timeout = 0 if busy else min(beat, _WATCHING_OTHERS_SECONDS) if self._expiry else beat
        await watch.asleep(until=until, timeout=timeout)

    def _topics(self) -> set[str]:
        if not self.settings.works:
            return {SETTLED}
        triggered = (topic for trigger in self.triggers for topic in trigger.topics)
        return {SETTLED, worker_topic(self.presence.id), *map(pool_topic, self.settings.pools), *triggered}

    async def _heartbeat(self, beat: float) -> None:
        now, since = self.clock.now(), time.monotonic() - self._renewed
        if not self.owned or (since < beat and abs(now - self._renewed_at) < beat * 1000):
            return
        held = await self.journal.awrite(self.presence.renew)
        self._renewed, self._renewed_at = time.monotonic(), now
        if not held:  # Someone took us for dead. Each run's next write will tell whether it is still ours.
            for ownership in self.owned.values():
                ownership.ledger.post(None)

    def _has_room(self) -> bool:
        return self.settings.works and not self._closing and len(self.owned) < self.settings.max_runs

    def _find_work(self, tx: Transaction) -> tuple[list[str], list[Trigger]]:
        room = min(self.settings.max_runs - len(self.owned), _CLAIMS_PER_SCAN)
        known = {each.name for each in self.catalog.runnable()}
        soonest = sorted(
            row for pool in self.settings.pools for name in runs.due_flows(tx, pool) if name in known
            for row in runs.soonest(tx, pool, name, max(room, 0))
        )  # fmt: skip
        ready = [id for due_at, _, id in soonest if due_at <= max(tx.now, runs.NOW) and id not in self.owned][
            :room
        ]
        for run in runs.declined_after(tx, self._seen_declined):
            is_ours = run.round_flow in known and run.pool in self.settings.pools
            if is_ours and self._declined.get(run.id) != run.resumed:
                if len(ready) >= room or run.id in self.owned:
                    break
                ready.append(run.id)
            else:
                self._seen_declined = run.nudged
        triggers = [(due_at, each) for each in self.triggers if (due_at := each.due_at(tx)) is not None]
        times = [row[0] for row in soonest] + [due_at for due_at, _ in triggers]
        self.next_due = min((at for at in times if at > tx.now), default=None)
        return list(dict.fromkeys(ready)), [trigger for due_at, trigger in triggers if due_at <= tx.now]

    async def _act(self, gone: list[str], ready: list[str], due: list[Trigger]) -> None:
        dropped = dict(self._dropped)

        def act(tx: WriteTransaction) -> tuple[list[str], list[str]]:
            proofs = [self.presence.succeed(tx, worker) for worker in gone]
            for id, error in dropped.items():
                self._set_aside(tx, id, error)
            grant_slots(tx)
            return proofs, [id for id in ready if self._claim_if_ready(tx, id)]

        proofs, claimed = await self.journal.awrite(act)
        for id in dropped:
            del self._dropped[id]
        for proof in proofs:
            self.journal.bury(proof)
        for id in claimed:
            self._own(id, None)
        for trigger in due:
            await self.journal.awrite(partial(self._fire, trigger))

    def _fire(self, trigger: Trigger, tx: WriteTransaction) -> None:
        trigger.fire(tx, self._starter(tx))

    def _claim_if_ready(self, tx: WriteTransaction, id: str) -> bool:
        run = runs.find(tx, id)
        if run is None or run.owner is not None:
            return False
        is_due = run.due_at is not None and run.due_at <= max(tx.now, runs.NOW)
        return (is_due or run.status is Status.PLAN_CHANGED) and self._claim(tx, id, run.epoch)

    def _claim(self, tx: WriteTransaction, id: str, epoch: int) -> bool:
        self.presence.renew(tx)
        tx.append(e.stream_of(id), e.RunClaimed(self.presence.id, epoch + 1))
        return True

    def _set_aside(self, tx: WriteTransaction, id: str, error: Exception) -> None:
        """Give up a run that broke down: for another try if the store was at fault, else for a person."""
        if (run := runs.find(tx, id)) is None or run.owner != self.presence.id:
            return
        if isinstance(error, Fenced | StorageFailed | LockTimeout):
            self.presence.release(tx, [id], str(error))
        else:
            recorded = record_error(error)
            parked = e.RunParked(Status.SUSPENDED, "engine_error", detail=str(recorded)[:500], error=recorded)
            tx.append(e.stream_of(id), parked)
            tx.ring(SETTLED)

    def _own(self, id: str, graph: Graph | None) -> None:
        try:
            with self.journal.read() as tx:
                run = existing(tx, id)
                if run.owner != self.presence.id:
                    return
                ownership = Ownership(self, run, History.read(tx, run), tx.version(e.stream_of(id)), graph)
        except Exception as error:
            self._drop(id, error)
            return
        if self._closing:
            ownership.release(keeping_irreversible_only=True)
        self.owned[id] = ownership
        task = self.loop.create_task(self._keep(ownership), context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _keep(self, ownership: Ownership) -> None:
        id = ownership.id
        try:
            await ownership.keep()
        except Fenced:
            log("warning", "another worker has taken the run", execution=id)
        except Exception as error:
            self._drop(id, error)
        finally:
            was_full = len(self.owned) >= self.settings.max_runs
            del self.owned[id]
        with suppress(JournalError), self.journal.read() as tx:
            run = runs.find(tx, id)
            if ownership.declined and run is not None:
                self._declined[id] = ownership.run.resumed
            self.outcomes.look(tx, id)
            if was_full or (run is not None and not run.status.ended):
                self.rescan()

    def _drop(self, id: str, error: Exception) -> None:
        log("error", "the run could not be driven", execution=id, error=repr(error))
        self._dropped[id] = error
        self.rescan()
