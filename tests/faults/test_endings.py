"""Made-up programs end, undo what they did, and neither lose nor double a message."""

import pytest

from tools.evidence.endings import faults_of


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_programs_end_rightly(first):
    assert {seed: faults for seed in range(first, first + 50) if (faults := faults_of(seed))} == {}


@pytest.mark.parametrize("warm_runs", [1, 1000])
def test_and_when_parked_runs_stay_warm(warm_runs):
    assert {seed: faults for seed in range(50) if (faults := faults_of(seed, warm_runs))} == {}


@pytest.mark.parametrize(
    ("fix", "fault"),
    [
        ("flowkit.engine.execution.late_undos.LateUndos.watch", "undone 0 times"),
        ("flowkit.runs.transitions.hand_over_undos", "undone 0 times"),
        ("flowkit.plan.walk.Walk.continue_after_failure", "arrived"),
    ],
)
def test_the_trial_fails_without_a_fix(monkeypatch, fix, fault):
    monkeypatch.setattr(fix, lambda *_: None)
    assert any(fault in found for seed in range(1000) for found in faults_of(seed))
