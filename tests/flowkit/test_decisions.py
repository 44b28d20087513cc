"""What happens to a run after a walk, as a table, and the rules that keep that in one place."""

import itertools
import re

import pytest
from msgspec import Raw

from flowkit.engine.execution.decision import (
    Blocked,
    Cancel,
    Cause,
    Complete,
    Diverged,
    Fail,
    NextRound,
    Rewalk,
    RunPhase,
    RunState,
    Stopped,
    Undone,
    Unwind,
    decide,
    moved,
)
from flowkit.engine.steps.phases import StepPhase, StepState
from flowkit.runs.transitions import Park
from flowkit.values.failures import record_error
from projections.flows import Status
from projections.flows.events import RoundStarted, StepWaiting
from tools.harness.processes import ROOT

FORWARD, EXPIRED, CANCELLING, UNDOING_FAILURE, UNDOING_CANCEL = RunPhase

DONE = Complete(Raw(b"1"))
ERROR = record_error(KeyError("x"))
FAILED = Fail(ERROR, "a")
ROUND_3 = NextRound(RoundStarted("next", Raw(b"{}"), 3))
TIMER = StepWaiting("a", "sleep", "timer", until=50)
QUESTION = StepWaiting("b", "ask", "question", until=90, detail="Ship?")
DOUBT = StepWaiting("c", "wire", "in_doubt", detail="unknown")
RELEASED = Park(Status.PENDING, "released")


def for_repair(reason, until=None):
    return Park(Status.SUSPENDED, reason, until, str(ERROR), ("a",), ERROR)


@pytest.mark.parametrize(
    ("phase", "end", "facts", "expected"),
    [
        (FORWARD, DONE, {}, DONE),
        (FORWARD, DONE, {"has_undos": True, "has_news": True}, DONE),
        (FORWARD, FAILED, {}, FAILED),
        (FORWARD, FAILED, {"has_undos": True}, Unwind(FAILED)),
        (
            FORWARD,
            FAILED,
            {"has_undos": True, "suspends_on_failure": True, "deadline": 7},
            for_repair("failure", 7),
        ),
        (FORWARD, ROUND_3, {}, ROUND_3),
        (FORWARD, ROUND_3, {"max_rounds": 4}, ROUND_3),
        (FORWARD, Blocked((TIMER,)), {}, Park(Status.SUSPENDED, "timer", 50)),
        (FORWARD, Blocked((TIMER,)), {"deadline": 20}, Park(Status.SUSPENDED, "timer", 20)),
        (FORWARD, Blocked((TIMER,)), {"has_news": True}, Rewalk()),
        (FORWARD, Blocked((TIMER, QUESTION)), {}, Park(Status.SUSPENDED, "question", 50, "Ship?")),
        (FORWARD, Blocked((QUESTION, DOUBT)), {}, Park(Status.IN_DOUBT, "in_doubt", 90, "unknown")),
        (
            FORWARD,
            Diverged("why", ("a",)),
            {},
            Park(Status.PLAN_CHANGED, "plan_changed", None, "why", ("a",)),
        ),
        (FORWARD, Stopped(), {}, RELEASED),
        (CANCELLING, DONE, {}, Cancel()),
        (CANCELLING, FAILED, {"suspends_on_failure": True}, Cancel()),
        (CANCELLING, ROUND_3, {}, Cancel()),
        (CANCELLING, Diverged("why"), {}, Cancel()),
        (CANCELLING, Stopped(), {"has_undos": True}, Unwind(None)),
        (CANCELLING, Stopped(), {"may_arm_undos": True}, Rewalk()),
        (EXPIRED, Stopped(), {"may_arm_undos": True}, Rewalk()),
        (UNDOING_FAILURE, Undone(FAILED), {}, FAILED),
        (UNDOING_FAILURE, Undone(None), {}, Cancel()),
        (UNDOING_CANCEL, Undone(FAILED), {}, Cancel()),
        (UNDOING_FAILURE, FAILED, {"deadline": 7}, for_repair("undo_failed")),
        (UNDOING_CANCEL, Blocked((TIMER,)), {"deadline": 20}, Park(Status.SUSPENDED, "timer", 50)),
        (UNDOING_CANCEL, Stopped(), {}, RELEASED),
    ],
)
def test_what_follows_a_walk(phase, end, facts, expected):
    assert decide(RunState("run", phase, end, **facts)) == expected


@pytest.mark.parametrize("has_undos", [False, True])
@pytest.mark.parametrize(
    ("phase", "end", "facts", "words"),
    [
        (EXPIRED, DONE, {"suspends_on_failure": True}, "passed its deadline"),
        (FORWARD, ROUND_3, {"max_rounds": 3}, "all of its 3 rounds"),
        (FORWARD, Blocked(()), {}, "wait"),
    ],
)
def test_the_failures_that_the_engine_itself_decides_on(phase, end, facts, words, has_undos):
    decision = decide(RunState("run", phase, end, has_undos=has_undos, **facts))
    assert isinstance(decision, Unwind if has_undos else Fail)
    assert words in str((decision.failure if has_undos else decision).error)


@pytest.mark.parametrize("causes", list(itertools.permutations(Cause)))
def test_a_cancel_wins_in_whatever_order_it_comes(causes):
    phase = FORWARD
    for cause in causes:
        phase = moved(phase, cause)
    assert phase is UNDOING_CANCEL


def test_a_step_reports_only_the_moves_that_make_it_busy_or_idle():
    heard = []
    state = StepState(lambda state: heard.append(state.is_busy))
    for phase in ("queued", "working", "running", "awaiting_nodes", "running", "working", "ended"):
        state.move(StepPhase(phase))
    assert heard == [True, False, True, False]
    with pytest.raises(AssertionError, match="cannot go from ended to working"):
        state.move(StepPhase.WORKING)


def test_only_the_transitions_append_an_event_that_changes_a_status():
    made = re.compile(
        r"(?<!class )(?<!case e\.)\b"
        r"(RunClaimed|RunParked|RunUnwinding|CancelRequested|StepWoken|SlotGranted)\((?!\))"
    )
    appended = re.compile(
        r"\.(append|record)\([^\n]*\b(Run(Started|Resumed|Completed|Failed|Cancelled)|RoundStarted)\b"
    )
    sources = [path for package in ("flowkit", "square") for path in (ROOT / package).rglob("*.py")]
    found = {path.name for path in sources if made.search(text := path.read_text()) or appended.search(text)}
    assert found == {"transitions.py"}
