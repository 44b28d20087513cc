"""`TestEngine`: the real engine, with virtual time, fakes and crashes."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import copy_context
from typing import Any, Self

from flowkit.definition.action import Action, Implementation
from flowkit.definition.flow import flow_fakes
from flowkit.engine.engine import Engine
from flowkit.engine.fakes import Fakes
from flowkit.engine.simulation import HANG_AFTER_SECONDS, Crash, FakeRequiringRegistry, SimulatedWorker
from flowkit.runs.admission import Request
from journal import Duration, Journal, Location, ManualClock
from journal.common.durations import checked_seconds

START = 1_767_225_600_000
"""Where virtual time begins: the start of 2026, UTC."""


class TestEngine(Engine):
    """The real engine, on a journal in memory and a clock that moves only when it must.

    Waiting for a result skips to the next timer whenever nothing else can happen, and raises `Stuck`
    if the run then waits for something that only the test can give. It serves every pool, and replays
    a run at each wake unless it is given `warm_runs`.

    Args:
        fakes: Code to use in place of an action's or a flow's own, or to answer a kind of question, such
            as `confirm`. An irreversible action must have one.
        hang_after: In real time, how long a step with a longer timeout may run before it is taken to hang.
        crash_after: The worker is killed once a step with this name has settled.
        crash_at: The worker is killed just before it makes its commit of this number, from 1.

    After a crash a new worker takes over, with nothing but the journal. Other options are `Engine`'s.
    """

    __test__ = False
    registry_class = FakeRequiringRegistry
    worker_class = SimulatedWorker
    says_what_runs_wait_for = False
    embedded: SimulatedWorker

    def __init__(
        self,
        journal: Location | Journal = ":memory:",
        *,
        fakes: Mapping[Callable[..., Any], Callable[..., Any]] | None = None,
        hang_after: Duration = HANG_AFTER_SECONDS,
        crash_after: str | Action[..., Any] | None = None,
        crash_at: int | None = None,
        implementations: Iterable[Implementation] = (),
        **options: Any,
    ) -> None:
        if not isinstance(journal, Journal):
            options.setdefault("clock", ManualClock(START))
        options.setdefault("warm_runs", 0)  # Or a test would not see what only a replay shows.
        faked, hang_seconds = Fakes(fakes or {}), checked_seconds(hang_after, "hang_after")
        super().__init__(journal, implementations=[*implementations, *faked.actions], **options)
        self.registry.flow_fakes = faked.flows
        self.embedded.people, self.embedded.hang_after = faked.people, hang_seconds
        if not isinstance(self.journal.clock, ManualClock):
            raise ValueError("a TestEngine needs a ManualClock: give the journal one")
        self.clock = self.journal.clock
        self.embedded.crash = Crash(
            crash_at, crash_after.name if isinstance(crash_after, Action) else crash_after
        )

    @property
    def crashed(self) -> bool:
        """Whether the crash that was asked for has happened."""
        return self.embedded.crash.has_happened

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
        """Return once nothing more can happen until the clock moves, or word comes from outside.

        By then the observers have heard of all that has happened.
        """
        self.embedded.call(self.embedded.settle)
        self.embedded.settings.observers.wait()

    async def asettle(self) -> None:
        """Like `settle`, without blocking the event loop."""
        await self.embedded.acall(self.embedded.settle)
        if observers := self.embedded.settings.observers:
            await asyncio.to_thread(observers.wait)

    def advance(self, duration: Duration) -> None:
        """Move the clock forward, stopping at each timer on the way to let it take effect."""
        self.embedded.call(self.embedded.advance, duration)

    async def aadvance(self, duration: Duration) -> None:
        """Like `advance`, without blocking the event loop."""
        await self.embedded.acall(self.embedded.advance, duration)

    def _request(self, *arguments: Any, **options: Any) -> Request:
        context = copy_context()  # A run is first planned by its caller.
        context.run(flow_fakes.set, self.registry.flow_fakes)
        return context.run(super()._request, *arguments, **options)
