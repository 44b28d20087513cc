"""What makes a `TestEngine`: a worker that moves a manual clock, and that can be killed at any commit."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from flowkit.definition.action import Action
from flowkit.engine.embedded import EmbeddedWorker
from flowkit.engine.execution.scheduler import StepScheduler
from flowkit.engine.execution.writer import Writes
from flowkit.engine.registry import Registry
from flowkit.engine.settings import Settings
from flowkit.engine.steps.attempts import AttemptedStep
from flowkit.engine.steps.task import StepTask
from flowkit.engine.worker.waiters import Stop
from flowkit.errors import PlanError, Stuck
from flowkit.plan.graph import Graph
from flowkit.runs.admission import Request
from flowkit.runs.claims import Fenced
from flowkit.runs.lookup import existing
from flowkit.runs.views import steps_of
from journal import Duration, Journal, ManualClock, Transaction, WriteTransaction
from journal.common.durations import milliseconds
from journal.core.group_commit import Done, Work, resolve
from projections.flows import History
from projections.flows.events import StepCompleted, StepFailed, run_of

T = TypeVar("T")

MAX_JUMPS = 100_000
_POLL_SECONDS = 0.0005
_HUNG_SECONDS = 0.25


class CautiousRegistry(Registry):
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
    """When to kill the worker, once: before this commit, or after a step of this name has settled."""

    at_commit: int | None = None
    after_step: str | None = None
    has_happened: bool = False


class SimulatedWorker(EmbeddedWorker):
    """Serves every pool, skips to the next timer when it is idle, and is replaced if killed."""

    def __init__(self, journal: Journal, registry: Registry, settings: Settings) -> None:
        super().__init__(journal, registry, replace(settings, serves_every_pool=True))
        self.crash = Crash()
        self._restart: asyncio.Task[None] | None = None

    def make_writes(self) -> Writes:
        return _MortalWrites(super().make_writes(), self.crash, self._kill)

    async def start(self, request: Request, graph: Graph) -> None:
        await self._restarted()
        try:
            await super().start(request, graph)
        except Fenced:
            await self.start(request, graph)

    async def outcome(self, id: str) -> Stop | None:
        for _ in range(MAX_JUMPS):
            await self.settle()
            with self.journal.read() as tx:
                run = existing(tx, id)
                if stop := self.worker.waiters.stop_of(tx, run):
                    return stop
            if (timer := self._next_timer()) is None:
                break
            self._set_clock(timer)
        message = (
            f"run {id!r} is {run.status} ({run.reason}), and time alone will not end it: "
            "answer or signal it first"
        )
        raise Stuck(id, run.status.value, run.reason, message)

    async def stop(self, drain: float) -> None:
        self.crash.at_commit = self.crash.after_step = None
        await self._restarted()
        await super().stop(drain)

    async def advance(self, duration: Duration) -> None:
        until = self.journal.clock.now() + milliseconds(duration)
        await self.settle()
        while self.journal.clock.now() < until:
            self._set_clock(min(until, self._next_timer() or until))
            await self.settle()

    async def settle(self) -> None:
        while True:
            await self._restarted()
            self.worker.services.alarms.fire_due()
            while not self._is_at_rest() and self._restart is None:
                await asyncio.sleep(_POLL_SECONDS)
            try:
                if not await self.worker.scan() and self._restart is None and self._is_at_rest():
                    return
            except Fenced:
                continue

    def _set_clock(self, at: int) -> None:
        assert isinstance(self.journal.clock, ManualClock)
        self.journal.clock.set(at)

    def _next_timer(self) -> int | None:
        timers = (self.worker.services.alarms.next, self.worker.finder.next_due)
        return min((at for at in timers if at is not None), default=None)

    def _is_at_rest(self) -> bool:
        return all(
            each.scheduler is not None
            and (each.scheduler.is_at_rest or (each.writer.is_clean and _has_only_hung_steps(each.scheduler)))
            for each in self.worker.owned.executions.values()
        )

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


def _has_only_hung_steps(scheduler: StepScheduler) -> bool:
    """Whether all that keeps a run busy is code that seems to be waiting for its virtual timeout."""
    busy = [step for step in scheduler.live.values() if step.state.is_busy]
    return bool(busy) and all(map(_is_hung, busy))


def _is_hung(step: StepTask) -> bool:
    if not isinstance(step, AttemptedStep):
        return False
    since = step.code_run.timed_since if step.code_run else step.outlasting.since if step.outlasting else None
    return since is not None and time.monotonic() - since > _HUNG_SECONDS


class _MortalWrites:
    """One worker's writes, of which none is taken after its crash."""

    def __init__(self, writes: Writes, crash: Crash, kill: Callable[[], None]) -> None:
        self._writes = writes
        self._crash = crash
        self._kill = kill
        self._commits = 0
        self._current: WriteTransaction | None = None
        self._is_dead = False

    def submit(self, work: Callable[[WriteTransaction], T]) -> "asyncio.Future[T]":
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.post(work, partial(resolve, future))
        return future

    def post(self, work: Work, done: Done) -> None:
        crash = self._crash

        def mortal_work(tx: WriteTransaction) -> object:
            if tx is not self._current:
                self._current, self._commits = tx, self._commits + 1
                self._is_dead |= not crash.has_happened and self._commits == crash.at_commit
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

        self._writes.post(mortal_work, report_death)


def _has_settled(tx: Transaction, after: int, name: str) -> bool:
    runs = {run_of(record.stream) for record in tx.events(after=after, types=[StepCompleted, StepFailed])}
    steps = (step for run in runs for step in steps_of(History.read(tx, existing(tx, run))))
    return any(step.record.settled and name in (step.name, step.action) for step in steps)
