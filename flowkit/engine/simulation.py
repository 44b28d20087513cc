"""What makes a `TestEngine`: a worker that moves a manual clock, and that can be killed at any commit."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from weakref import WeakSet

from flowkit.definition.action import Action
from flowkit.engine.embedded import EmbeddedWorker
from flowkit.engine.execution.scheduler import StepScheduler
from flowkit.engine.execution.writer import Writes
from flowkit.engine.fakes import FakePeople
from flowkit.engine.logs import log
from flowkit.engine.registry import Registry
from flowkit.engine.settings import Settings
from flowkit.engine.steps.attempts import AttemptedStep
from flowkit.engine.steps.task import StepTask
from flowkit.engine.worker.waiters import RunStop
from flowkit.errors import PlanError, Stuck
from flowkit.runs.admission import Request
from flowkit.runs.claims import Fenced
from flowkit.runs.lookup import existing, existing_or_queued
from flowkit.runs.views import steps_of, why_waiting
from journal import Duration, Journal, ManualClock, Transaction, WriteTransaction
from journal.common.durations import milliseconds
from journal.core.group_commit import Done, Work, submit_through
from journal.core.watch import Watch
from projections.flows import History, Run
from projections.flows.events import StepCompleted, StepFailed, run_of

T = TypeVar("T")

MAX_JUMPS = 100_000
_POLL_SECONDS = 0.0005
HANG_AFTER_SECONDS = 10.0
_TAKEN_TO_HANG = (
    f"a step has run for {HANG_AFTER_SECONDS:g} s, so the clock may skip to its timeout: "
    "raise `TestEngine(hang_after=)` if it is slow, or fake it with `hang` if it should time out"
)


class FakeRequiringRegistry(Registry):
    """Refuses to plan an irreversible action unless the test has said what runs in its place."""

    def require_code(self, action: Action[..., Any], pool: str, site: object) -> None:
        super().require_code(action, action.pool, site)
        if action.tier == "irreversible" and not self.was_given_code(action):
            message = (
                f"{action.name} is irreversible, so a test must say what runs: fakes={{{action.name}: ...}}"
            )
            raise PlanError("unfaked_action", message, site)


@dataclass
class Crash:
    """When to kill the worker, once: just before this commit, or after a step of this name has settled."""

    at_commit: int | None = None
    after_step: str | None = None
    has_happened: bool = False


class SimulatedWorker(EmbeddedWorker):
    """Serves every pool, skips to the next timer when it is idle, and is replaced if killed."""

    def __init__(self, journal: Journal, registry: Registry, settings: Settings) -> None:
        super().__init__(
            journal, registry, replace(settings, serves_every_pool=True, has_idle_heartbeat=False)
        )
        self.crash = Crash()
        self.people = FakePeople({})
        self.hang_after = HANG_AFTER_SECONDS
        self._warned_of_hang: WeakSet[StepTask] = WeakSet()
        self._restart: asyncio.Task[None] | None = None

    def make_writes(self) -> Writes:
        return _CrashingWrites(super().make_writes(), self.crash, self._kill)

    async def start(self, requests: Sequence[Request]) -> list[str]:
        await self._restarted()
        try:
            return await super().start(requests)
        except Fenced:
            return await self.start(requests)

    async def outcome(self, id: str) -> RunStop | None:
        for _ in range(MAX_JUMPS):
            await self.settle()
            with self.journal.read() as tx:
                run = existing_or_queued(tx, id)
                if run and (stop := self.worker.waiters.stop_of(tx, run)):
                    return stop
            if (timer := self.next_timer()) is None:
                break
            self._set_clock(timer)
        if run is None:
            raise Stuck(id, "pending", "schedule", f"run {id!r} is queued, and time alone will not start it")
        raise _stuck_without_input(self.journal, run)

    def ending_of(self, id: str) -> None:
        """Return nothing, so that every result comes through `outcome`, which lets other runs work."""

    def wait_for_news(self, watch: Watch, run: str, position: int) -> None:
        self.call(self._pass_time, run, position)

    async def await_news(self, watch: Watch, run: str, position: int) -> None:
        await self.acall(self._pass_time, run, position)

    async def stop(self, drain: float) -> None:
        self.crash.at_commit = self.crash.after_step = None
        await self._restarted()
        await super().stop(drain)

    async def advance(self, duration: Duration) -> None:
        until = self.journal.clock.now() + milliseconds(duration)
        await self.settle()
        while self.journal.clock.now() < until:
            self._set_clock(min(until, self.next_timer() or until))
            await self.settle()

    async def settle(self) -> None:
        while True:
            await self._restarted()
            self.worker.services.alarms.fire_due()
            while not self._is_at_rest() and self._restart is None:
                await asyncio.sleep(_POLL_SECONDS)
            try:
                is_idle = not await self.worker.scan() and self._restart is None and self._is_at_rest()
            except Fenced:
                continue
            if is_idle and not self.people.answer(self.journal):
                return

    async def _pass_time(self, id: str, position: int) -> None:
        """Return once the journal has grown. Unlike `settle`, that may be while a step is at work."""
        jumps = 0
        while True:
            await self._restarted()
            self.worker.services.alarms.fire_due()
            try:
                is_idle = self._is_at_rest() and not await self.worker.scan() and self._is_at_rest()
            except Fenced:
                continue
            with self.journal.read() as tx:
                if tx.position != position:
                    return
                run = existing(tx, id)
            if not is_idle or self._restart is not None or self.people.answer(self.journal):
                await asyncio.sleep(_POLL_SECONDS)
            elif (timer := self.next_timer()) is not None and (jumps := jumps + 1) <= MAX_JUMPS:
                self._set_clock(timer)
            else:
                raise _stuck_without_input(self.journal, run)

    def _set_clock(self, at: int) -> None:
        assert isinstance(self.journal.clock, ManualClock)
        self.journal.clock.set(at)

    def next_timer(self) -> int | None:
        timers = (self.worker.services.alarms.next, self.worker.finder.next_due)
        return min((at for at in timers if at is not None), default=None)

    def _is_at_rest(self) -> bool:
        return all(
            each.scheduler is not None
            and (
                each.scheduler.is_at_rest
                or (each.writer.is_clean and self._has_only_hung_steps(each.scheduler))
            )
            for each in self.worker.owned.executions.values()
        )

    def _has_only_hung_steps(self, scheduler: StepScheduler) -> bool:
        """Whether all that keeps a run busy is code for which the clock need not wait."""
        busy = [step for step in scheduler.live.values() if step.state.is_busy]
        return bool(busy) and all(map(self._is_hung, busy))

    def _is_hung(self, step: StepTask) -> bool:
        """Return whether a step has called `hang`, or has outlasted its timeout or `hang_after` in real time.

        Until then the clock stands still, so that it never skips past work that would finish.
        """
        if not isinstance(step, AttemptedStep):
            return False
        if code := step.code_run:
            if code.hangs:
                return True
            since, allowed = code.timed_since, code.seconds_allowed
        else:
            since, allowed = step.overrun_wait.since if step.overrun_wait else None, math.inf
        if since is None or time.monotonic() - since <= min(allowed, self.hang_after):
            return False
        if self.hang_after == HANG_AFTER_SECONDS < allowed and step not in self._warned_of_hang:
            self._warned_of_hang.add(step)
            log("warning", _TAKEN_TO_HANG, step=step.call.name)
        return True

    def _kill(self) -> None:
        self.worker.owned.halt()
        self._restart = asyncio.get_running_loop().create_task(self._replace_worker())

    async def _replace_worker(self) -> None:
        dead = self.worker
        await dead.shut_down()
        await dead.services.join()
        await self.journal.awrite(dead.lease.leave)  # What the next worker does on finding it dead.
        self.worker = self.make_worker()

    async def _restarted(self) -> None:
        if (restart := self._restart) is not None:
            await asyncio.shield(restart)
            self._restart = None


def _stuck_without_input(journal: Journal, run: Run) -> Stuck:
    with journal.read() as tx:
        why = why_waiting(tx, run)
    message = (
        f"run {run.id!r} is {run.status} ({run.reason}), and time alone will not end it: "
        f"{why}, so answer or signal it first"
    )
    return Stuck(run.id, run.status.value, run.reason, message)


class _CrashingWrites:
    """One worker's writes, of which none is taken after its crash.

    The work of the commit that it dies at is done and then rolled back, as a kill would have it: what a
    transactional step's code did outside the journal stays done.
    """

    def __init__(self, writes: Writes, crash: Crash, kill: Callable[[], None]) -> None:
        self._writes = writes
        self._crash = crash
        self._kill = kill
        self._commits = 0
        self._current: WriteTransaction | None = None
        self._is_dead = self._is_dying = False

    def submit(self, work: Callable[[WriteTransaction], T]) -> "asyncio.Future[T]":
        return submit_through(self.post, work, asyncio.get_running_loop())

    def post(self, work: Work, done: Done) -> None:
        crash = self._crash

        def work_or_crash(tx: WriteTransaction) -> object:
            if tx is not self._current:
                self._current, self._commits = tx, self._commits + 1
                self._is_dying = (
                    not (self._is_dead or crash.has_happened) and self._commits == crash.at_commit
                )
                self._is_dead |= self._is_dying
            if self._is_dying:
                with suppress(Exception):
                    work(tx)
            if self._is_dead:
                raise Fenced("the worker has crashed")
            before = tx.position
            result = work(tx)
            if not crash.has_happened and crash.after_step is not None:
                self._is_dead = _has_settled(tx, before, crash.after_step)
            return result

        def report_death(result: object, error: BaseException | None) -> None:
            if self._is_dead and not crash.has_happened:
                crash.has_happened = True
                self._kill()
            done(result, error)

        self._writes.post(work_or_crash, report_death)


def _has_settled(tx: Transaction, after: int, name: str) -> bool:
    runs = {run_of(record.stream) for record in tx.events(after=after, types=[StepCompleted, StepFailed])}
    steps = (step for run in runs for step in steps_of(History.read(tx, existing(tx, run))))
    return any(step.record.settled and name in (step.name, step.action) for step in steps)
