"""The phases of a step that is under way. All that changes one goes through `StepState.move`.

A step starts out WORKING, and comes back to that between any two other phases. A run is idle, and may
park, when none of its steps is in a busy phase.
"""

from collections.abc import Callable
from enum import StrEnum


class StepPhase(StrEnum):
    """What a step is doing now."""

    WORKING = "working"
    """The engine is at work for it, for example on a commit. That is never cut short."""
    QUEUED = "queued"
    """It waits, in memory, for a thread or for its turn in the workspace."""
    RUNNING = "running"
    """Its action's code runs."""
    AWAITING_NODES = "awaiting_nodes"
    """Its action's code waits for nested steps."""
    WAITING = "waiting"
    """The journal says what it waits for, so its run may park."""
    ENDED = "ended"


MOVES = {
    StepPhase.WORKING: {StepPhase.QUEUED, StepPhase.RUNNING, StepPhase.WAITING, StepPhase.ENDED},
    StepPhase.QUEUED: {StepPhase.WORKING},
    StepPhase.RUNNING: {StepPhase.AWAITING_NODES, StepPhase.WORKING},
    StepPhase.AWAITING_NODES: {StepPhase.RUNNING, StepPhase.WORKING},
    StepPhase.WAITING: {StepPhase.WORKING},
    StepPhase.ENDED: set(),
}
BUSY = {StepPhase.WORKING, StepPhase.QUEUED, StepPhase.RUNNING}
"""The phases from which a step gets on by itself."""


class StopReason(StrEnum):
    """Why a step has been told to stop."""

    RUN_STOPPING = "run_stopping"
    """Its run is parking, ending or leaving this worker. If the run goes on, so does the step."""
    ABANDONED = "abandoned"
    """Nothing wants its result any more."""


class StepState:
    """A step's phase, and whether it has been told to stop.

    `on_busy_change` is called as it is made, and then each time that it leaves or enters the busy phases.
    """

    __slots__ = ("_on_busy_change", "phase", "stop_reason")

    def __init__(self, on_busy_change: "Callable[[StepState], None]") -> None:
        self.phase = StepPhase.WORKING
        self.stop_reason: StopReason | None = None
        self._on_busy_change = on_busy_change
        on_busy_change(self)

    @property
    def is_busy(self) -> bool:
        return self.phase in BUSY

    def move(self, phase: StepPhase) -> None:
        before = self.phase
        if phase is not before:
            assert phase in MOVES[before], f"a step cannot go from {before} to {phase}"
            self.phase = phase
            if (phase in BUSY) != (before in BUSY):
                self._on_busy_change(self)
