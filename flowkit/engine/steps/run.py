"""What a step may know of its run, and ask of it."""

import asyncio
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from flowkit.engine.runtime.services import Services
from flowkit.plan.cells import Cell, Frame
from flowkit.plan.vertex import Vertex
from journal import Event, WriteTransaction
from projections.flows import History
from projections.flows.events import StepWaiting

T = TypeVar("T")


class Writer(Protocol):
    """Writes a run's events in order. `RunWriter` is the one implementation, and gives the details."""

    failure: Exception | None
    cancel_requested: bool

    @property
    def is_clean(self) -> bool: ...
    def record(self, *events: Event) -> None: ...
    def flush(self) -> None: ...
    def commit(self) -> "asyncio.Future[None]": ...
    def transact(self, function: Callable[[WriteTransaction], T]) -> "asyncio.Future[T]": ...
    def post(self, function: Callable[[WriteTransaction], object] | None) -> None: ...
    def fail(self, failure: Exception) -> None: ...


@dataclass(slots=True)
class DryReplay:
    """The steps and undos reached by a replay that starts no step and writes nothing."""

    steps: set[str] = field(default_factory=set)
    undos: set[tuple[str, ...]] = field(default_factory=set)
    """The address of each step that an undo covers, and then the names of its calls."""
    goals: frozenset[str] = frozenset()
    """If there are any, only the code around these steps runs, and only until it has reached them."""

    def runs_code_at(self, address: str) -> bool:
        return not self.goals or any(goal.startswith(f"{address}/") for goal in self.goals)


@dataclass(slots=True)
class ActiveRun:
    """A run that this worker owns."""

    id: str
    pool: str
    history: History
    writer: Writer
    services: Services
    is_rerun: bool
    """Whether no step has settled since the last worker left the run in the middle of its work."""
    priority: int = 0
    dry_replay: DryReplay | None = None
    """Set if it is being checked: plain code runs as far as its record goes, and no step starts."""
    out_of_order: set[str] = field(default_factory=set)
    """The actions whose code has shown that it cannot ask for its steps in the order of the log."""
    has_woken_warm: bool = False
    outcomes_in_flight: int = 0
    """How many steps wait for a commit that appends their outcome itself."""
    unverified: dict[str, Event] = field(default_factory=dict)
    """For each step that may have committed elsewhere, what puts it in doubt if it is given up."""

    @property
    def forbids_new_work(self) -> bool:
        """Whether it has been cancelled. Undos are not new work."""
        return self.writer.cancel_requested and self.history.unwinding is None


class Scheduler(Protocol):
    """Runs the nodes that an action's code awaits. `StepScheduler` is the one implementation."""

    def demand(
        self, vertex: Vertex, frame: Frame, reader: Callable[[Cell], None], expected: Collection[str] = ()
    ) -> Cell: ...
    def drop(self, *cells: Cell) -> None: ...
    def continue_after_failure(self, failed: Cell) -> None: ...
    async def end_frame(self, frame: Frame, unread: Iterable[Cell]) -> None: ...
    def doubts_with_undos(self, address: str) -> tuple[StepWaiting, ...]: ...
    def is_alone(self, address: str) -> bool: ...
    def drain(self, *, keeping_irreversible_only: bool) -> None: ...
    def release_held(self, frame: Frame) -> None: ...
    def give_up_replay(self, frame: Frame, error: BaseException | None = None) -> None: ...
    def has_busy_steps(self) -> bool: ...
