"""Testing flows: virtual time, fakes for actions, and crashes wherever they could happen."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from flowkit.definition.action import Action, Implementation
from flowkit.engine.engine import Engine
from flowkit.engine.simulation import CautiousRegistry, Crash, SimulatedWorker
from flowkit.plan.interpret import Interpretation, interpret
from journal import Duration, Journal, Location, ManualClock

__all__ = ["START", "Interpretation", "TestEngine", "interpret"]

START = 1_767_225_600_000
"""Where virtual time begins: the start of 2026, UTC."""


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
    registry_class = CautiousRegistry
    worker_class = SimulatedWorker
    embedded: SimulatedWorker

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
        if not isinstance(journal, Journal):
            options.setdefault("clock", ManualClock(START))
        faked = [action.implement(fake, override=True) for action, fake in (fakes or {}).items()]
        super().__init__(journal, implementations=[*implementations, *faked], **options)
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
        """Return once nothing more can happen until the clock moves, or word comes from outside."""
        self.embedded.call(self.embedded.settle)

    async def asettle(self) -> None:
        """Like `settle`, without blocking the event loop."""
        await self.embedded.acall(self.embedded.settle)

    def advance(self, duration: Duration) -> None:
        """Move the clock forward, stopping at each timer on the way to let it take effect."""
        self.embedded.call(self.embedded.advance, duration)

    async def aadvance(self, duration: Duration) -> None:
        """Like `advance`, without blocking the event loop."""
        await self.embedded.acall(self.embedded.advance, duration)
