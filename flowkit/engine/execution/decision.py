"""The phases of a run on its worker, and what happens after each walk of its plan. All of this is pure.

A run goes FORWARD until it ends, or until a cancel or its deadline halts it. If it then has undos, or
fails with some, it unwinds. After each walk, `decide` says what to write. It is called in the very
transaction that writes that, so it sees whatever others have appended meanwhile.
"""

from enum import StrEnum
from typing import TypeAlias

from msgspec import Raw, Struct
from msgspec.structs import replace

from flowkit.errors import DeadlineExceeded, MaxRoundsExceeded
from flowkit.plan.checks import dependency_cycle
from flowkit.runs.transitions import Park
from flowkit.values.failures import record_error
from projections.flows import ErrorRecord, Status
from projections.flows.events import RoundStarted, StepWaiting


class RunPhase(StrEnum):
    """Where a run is heading."""

    FORWARD = "forward"
    EXPIRED = "expired"
    """Its deadline has passed."""
    CANCELLING = "cancelling"
    UNDOING_FAILURE = "undoing_failure"
    UNDOING_CANCEL = "undoing_cancel"


class Cause(StrEnum):
    """What moves a run to another phase."""

    DEADLINE = "deadline"
    CANCEL = "cancel"
    UNWIND = "unwind"


MOVES = {
    (RunPhase.FORWARD, Cause.DEADLINE): RunPhase.EXPIRED,
    (RunPhase.FORWARD, Cause.CANCEL): RunPhase.CANCELLING,
    (RunPhase.FORWARD, Cause.UNWIND): RunPhase.UNDOING_FAILURE,
    (RunPhase.EXPIRED, Cause.CANCEL): RunPhase.CANCELLING,
    (RunPhase.EXPIRED, Cause.UNWIND): RunPhase.UNDOING_FAILURE,
    (RunPhase.CANCELLING, Cause.UNWIND): RunPhase.UNDOING_CANCEL,
    (RunPhase.UNDOING_FAILURE, Cause.CANCEL): RunPhase.UNDOING_CANCEL,
}
"""Any other cause leaves the phase as it is."""
HALTED = (RunPhase.EXPIRED, RunPhase.CANCELLING)
UNDOING = (RunPhase.UNDOING_FAILURE, RunPhase.UNDOING_CANCEL)


def moved(phase: RunPhase, cause: Cause) -> RunPhase:
    return MOVES.get((phase, cause), phase)


# How a walk can end. The first three are decisions as well.


class Complete(Struct, frozen=True):
    """The run has its result."""

    value: Raw


class Fail(Struct, frozen=True):
    """The run has failed, at the step with this address if that is known."""

    error: ErrorRecord
    step: str = ""


class NextRound(Struct, frozen=True):
    """The run goes on as another flow."""

    started: RoundStarted


class Blocked(Struct, frozen=True):
    """No step can get on by itself. These are what they wait for."""

    waits: tuple[StepWaiting, ...]


class Diverged(Struct, frozen=True):
    """This worker's code does not fit the run's history."""

    detail: str
    steps: tuple[str, ...] = ()
    source: str = ""
    unclaimed: tuple[str, ...] = ()
    at_risk: tuple[str, ...] = ()


class Stopped(Struct, frozen=True):
    """The walk was told to stop."""


class Undone(Struct, frozen=True):
    """Every undo has run. `failure` is why, unless the run was cancelled."""

    failure: Fail | None


WalkEnd: TypeAlias = Complete | Fail | NextRound | Blocked | Diverged | Stopped | Undone


class Cancel(Struct, frozen=True):
    """End the run as cancelled."""


class Unwind(Struct, frozen=True):
    """Start on the undos. `failure` is why, unless the run was cancelled."""

    failure: Fail | None


class Rewalk(Struct, frozen=True):
    """Write nothing, and walk again."""


Decision: TypeAlias = Complete | Fail | Cancel | NextRound | Unwind | Park | Rewalk


class RunState(Struct, frozen=True):
    """All that a decision depends on."""

    id: str
    phase: RunPhase
    end: WalkEnd
    has_undos: bool = False
    """Whether any undo is armed, or will be if a child turns out to have succeeded."""
    may_arm_undos: bool = False
    """Whether the plan has undos, and the walk began before the run was halted."""
    suspends_on_failure: bool = False
    max_rounds: int | None = None
    deadline: int | None = None
    has_news: bool = False
    """Whether a step may have been woken since the walk looked."""
    doubts: tuple[StepWaiting, ...] = ()
    """The irreversible steps that may or may not have taken effect."""
    has_unknown_commit: bool = False
    """Whether one of them could not be looked up in its database. That holds up even a cancel."""


_RELEASE = Park(Status.PENDING, "released")


def decide(state: RunState) -> Decision:
    """Say what happens to a run next. Only a cancel ends one while an effect is unaccounted for."""
    if state.phase in UNDOING:
        return _while_undoing(state)
    decision = _while_going_on(state)
    is_ending = isinstance(decision, Complete | Fail | NextRound | Unwind)
    if state.has_unknown_commit or (state.doubts and is_ending and state.phase is not RunPhase.CANCELLING):
        doubt = Park(Status.IN_DOUBT, "in_doubt", detail=state.doubts[0].detail)
        return Rewalk() if state.has_news else doubt
    return decision


def _while_going_on(state: RunState) -> Decision:
    if state.phase in HALTED:
        if state.may_arm_undos:
            return Rewalk()  # One more walk, which starts nothing, arms the undos of steps that just ended.
        if state.phase is RunPhase.CANCELLING:
            return Unwind(None) if state.has_undos else Cancel()
        expired = Fail(record_error(DeadlineExceeded(f"run {state.id!r} has passed its deadline")))
        return Unwind(expired) if state.has_undos else expired
    match end := state.end:
        case NextRound(started) if state.max_rounds is not None and started.round >= state.max_rounds:
            exceeded = MaxRoundsExceeded(f"run {state.id!r} has had all of its {state.max_rounds} rounds")
            return _after_failure(state, Fail(record_error(exceeded)))
        case Complete() | NextRound():
            return end
        case Fail():
            return _after_failure(state, end)
        case _:
            return _pause(state, state.deadline)


def _while_undoing(state: RunState) -> Decision:
    match end := state.end:
        case Undone(failure):
            return Cancel() if failure is None or state.phase is RunPhase.UNDOING_CANCEL else failure
        case Fail():
            return _for_repair("undo_failed", end, None)
        case _:
            return _pause(state, None)  # Undos must finish, however late.


def _after_failure(state: RunState, failure: Fail) -> Decision:
    if state.suspends_on_failure:
        return _for_repair("failure", failure, state.deadline)
    return Unwind(failure) if state.has_undos else failure


def _for_repair(reason: str, failure: Fail, deadline: int | None) -> Park:
    steps = (failure.step,) if failure.step else ()
    return Park(Status.SUSPENDED, reason, deadline, str(failure.error)[:500], steps, failure.error)


def _pause(state: RunState, deadline: int | None) -> Decision:
    match state.end:
        case Diverged(detail, steps, source, unclaimed, at_risk):
            return Park(
                Status.PLAN_CHANGED, "plan_changed", deadline, detail, steps, None, source, unclaimed, at_risk
            )
        case Blocked(()):
            return decide(replace(state, end=Fail(record_error(dependency_cycle()))))
        case Blocked() if state.has_news:
            return Rewalk()
        case Blocked(waits):
            doubt = next((wait for wait in waits if wait.reason == "in_doubt"), None)
            shown = doubt or next((wait for wait in waits if wait.reason == "question"), waits[0])
            times = [time for time in (deadline, *(wait.until for wait in waits)) if time is not None]
            return Park(
                Status.IN_DOUBT if doubt else Status.SUSPENDED,
                shown.reason,
                min(times, default=None),
                shown.detail,
            )
        case _:
            return _RELEASE
