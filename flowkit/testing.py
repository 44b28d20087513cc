"""Testing flows: virtual time, fakes for actions, and crashes wherever they could happen."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

from flowkit.definition.action import Action, Implementation
from flowkit.engine.attempts import AttemptedStep
from flowkit.engine.catalog import Catalog
from flowkit.engine.engine import Engine
from flowkit.engine.ledger import Fenced
from flowkit.engine.outcomes import Stop
from flowkit.engine.worker import Worker
from flowkit.errors import PlanError, Stuck
from flowkit.plan.graph import Graph
from flowkit.plan.interpret import Interpretation, interpret
from flowkit.runs.admission import Request
from flowkit.runs.views import steps_of
from flowkit.runs.waking import existing
from journal import Duration, Journal, Location, ManualClock, Transaction, WriteTransaction
from journal.common.durations import milliseconds
from journal.core.group_commit import Done, GroupCommit, Work
from projections.flows import History
from projections.flows.events import StepCompleted, StepFailed, run_of

__all__ = ["START", "Interpretation", "TestEngine", "interpret"]

START = 1_767_225_600_000
"""Where virtual time begins: the start of 2026, UTC."""

MAX_JUMPS = 100_000
_POLL_SECONDS = 0.0005
_HUNG_SECONDS = 0.25


class TestEngine(Engine):
    """The real engine, on a journal in memory and a clock that moves only when it must.

    Waiting for a result skips to the next timer whenever nothing else can happen, and raises `Stuck`
    if the run then waits for something that only the test can give. It serves every pool.

    Args:
        fakes: Code to use in place of actions' own. An irreversible action must have one.
        crash_after: The worker is killed once a step with this name has settled.
        crash_at: The worker is killed just before it makes its commit of this number, from 1.

    After a crash a new worker takes over, with nothing but the journal. Other options are `Engine`'s.
    """

    __test__ = False

    def __init__(
        self,
        journal: Location | Journal = ":memory:",
        *,
        fakes: Mapping[Action[..., Any], Callable[..., Any]] | None = None,
        crash_after: str | Action[..., Any] | None = None,
        crash_at: int | None = None,
        implementations: Iterable[Implementation] = (),
        **options: Any,
    ) -> None:
        self.crashed = False
        """Whether the crash that was asked for has happened."""
        self._crash_after = crash_after.name if isinstance(crash_after, Action) else crash_after
        self._crash_at = crash_at
        self._restart: asyncio.Task[None] | None = None
        if not isinstance(journal, Journal):
            options.setdefault("clock", ManualClock(START))
        faked = [action.implement(fake, override=True) for action, fake in (fakes or {}).items()]
        super().__init__(journal, implementations=[*implementations, *faked], **options)
        if not isinstance(self.journal.clock, ManualClock):
            raise ValueError("a TestEngine needs a ManualClock: give the journal one")
        self.clock = self.journal.clock

    @classmethod
    def crashing_at_every_commit(cls, **options: Any) -> Iterator[Self]:
        """Yield open engines, each with a new journal, that crash at the first commit, the second, and so on.

        The last has more commits to spare than the test made, and so does not crash.
        """
        for commit in itertools.count(1):
            with cls(crash_at=commit, **options) as engine:
                yield engine
            if not engine.crashed:
                return

    def settle(self) -> None:
        """Return once nothing more can happen until the clock moves, or word comes from outside."""
        self._call(self._settle)

    async def asettle(self) -> None:
        """Like `settle`, without blocking the event loop."""
        await self._acall(self._settle)

    def advance(self, duration: Duration) -> None:
        """Move the clock forward, stopping at each timer on the way to let it take effect."""
        self._call(self._advance, duration)

    async def aadvance(self, duration: Duration) -> None:
        """Like `advance`, without blocking the event loop."""
        await self._acall(self._advance, duration)

    async def _outcome(self, id: str) -> Stop | None:
        for _ in range(MAX_JUMPS):
            await self._settle()
            with self.journal.read() as tx:
                run = existing(tx, id)
                if stop := self._open_worker.outcomes.stop_of(tx, run):
                    return stop
            if (timer := self._next_timer()) is None:
                break
            self.clock.set(timer)
        message = (
            f"run {id!r} is {run.status} ({run.reason}), and time alone will not end it: "
            "answer or signal it first"
        )
        raise Stuck(id, run.status.value, run.reason, message)

    def _new_catalog(self, implementations: Iterable[Implementation]) -> Catalog:
        return _CautiousCatalog(implementations, self._look_again)

    def _new_worker(self) -> Worker:
        self._serve_every_pool()
        return super()._new_worker()

    def _writes(self) -> GroupCommit:
        return _MortalWrites(super()._writes(), self._dies_before, self._dies_after, self._crash)

    def _look_again(self) -> None:
        if self._worker is not None:
            self._serve_every_pool()
            self._worker.agenda.pools = self._settings.pools
        super()._look_again()

    def _serve_every_pool(self) -> None:
        pools = self._settings.pools | {each.pool for each in self._catalog.runnable()}
        self._settings = replace(self._settings, pools=pools)

    async def _admit(self, request: Request, graph: Graph) -> None:
        await self._restarted()
        try:
            await super()._admit(request, graph)
        except Fenced:
            await self._admit(request, graph)

    async def _stop(self, drain: Duration) -> None:
        self._crash_at = self._crash_after = None
        await self._restarted()
        await super()._stop(drain)

    async def _advance(self, duration: Duration) -> None:
        until = self.clock.now() + milliseconds(duration)
        await self._settle()
        while self.clock.now() < until:
            self.clock.set(min(until, self._next_timer() or until))
            await self._settle()

    def _next_timer(self) -> int | None:
        timers = (self._open_worker.alarms.next, self._open_worker.agenda.next_due)
        return min((at for at in timers if at is not None), default=None)

    async def _settle(self) -> None:
        while True:
            await self._restarted()
            self._open_worker.alarms.ring()
            await self._rest()
            try:
                if not await self._open_worker.scan() and self._restart is None and self._is_resting():
                    return
            except Fenced:
                continue

    async def _rest(self) -> None:
        while not self._is_resting() and self._restart is None:
            await asyncio.sleep(_POLL_SECONDS)

    def _is_resting(self) -> bool:
        return all(
            ownership.drive is not None
            and (ownership.drive.resting or _only_hung_steps(ownership.drive.busy_steps()))
            for ownership in self._open_worker.owned.values()
        )

    def _dies_before(self, commit: int) -> bool:
        return not self.crashed and commit == self._crash_at

    def _dies_after(self, tx: Transaction, first: int) -> bool:
        if self.crashed or self._crash_after is None:
            return False
        settled = tx.events(after=first - 1, types=[StepCompleted, StepFailed])
        return any(
            step.record.settled and self._crash_after in (step.name, step.action)
            for run in {run_of(record.stream) for record in settled}
            for step in steps_of(History.read(tx, existing(tx, run)))
        )

    def _crash(self) -> None:
        self.crashed = True
        self._open_worker.halt()
        self._restart = asyncio.get_running_loop().create_task(self._replace_worker())

    async def _replace_worker(self) -> None:
        dead = self._open_worker
        await dead.abort()
        await self.journal.awrite(dead.presence.leave)  # What the next worker does on finding it dead.
        self._worker = self._new_worker()

    async def _restarted(self) -> None:
        if (restart := self._restart) is not None:
            await asyncio.shield(restart)
            self._restart = None


def _only_hung_steps(busy: list[Any]) -> bool:
    """Whether all that keeps a run busy is code that seems to be waiting for its virtual timeout."""
    return bool(busy) and all(
        isinstance(step, AttemptedStep)
        and step.target.timeout_ms is not None
        and step.running_since is not None
        and time.monotonic() - step.running_since > _HUNG_SECONDS
        for step in busy
    )


class _CautiousCatalog(Catalog):
    def require_code(self, action: Action[..., Any], pool: str, site: object) -> None:
        super().require_code(action, action.pool, site)
        if action.tier == "irreversible" and not self.was_given_code(action):
            message = (
                f"{action.name} is irreversible, so a test must say what runs: fakes={{{action.name}: ...}}"
            )
            raise PlanError("unfaked_action", message, site)


class _MortalWrites(GroupCommit):
    """One worker's writes, of which none is taken after its crash."""

    def __init__(
        self,
        writes: GroupCommit,
        dies_before: Callable[[int], bool],
        dies_after: Callable[[Transaction, int], bool],
        crash: Callable[[], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._writes = writes
        self._dies_before = dies_before
        self._dies_after = dies_after
        self._crash = crash
        self._commits = 0
        self._current: WriteTransaction | None = None
        self._dead = False
        self._reported = False

    def post(self, work: Work, done: Done) -> None:
        def mortal_work(tx: WriteTransaction) -> object:
            if tx is not self._current:
                self._current, self._commits = tx, self._commits + 1
                self._dead |= self._dies_before(self._commits)
            if self._dead:
                raise Fenced("the worker has crashed")
            first = tx.position + 1
            result = work(tx)
            self._dead |= self._dies_after(tx, first)
            return result

        def report_death(result: object, error: BaseException | None) -> None:
            if self._dead and not self._reported:
                self._reported = True
                self._crash()
            done(result, error)

        self._writes.post(mortal_work, report_death)
