"""Made-up crowds of runs pass none of their limits, and all end."""

import pytest

from tools.evidence.lines import line_faults


@pytest.mark.parametrize("first", range(0, 100, 25))
def test_limits_hold_and_every_run_ends(first):
    assert {seed: faults for seed in range(first, first + 25) if (faults := line_faults(seed))} == {}


@pytest.mark.parametrize("warm_runs", [2, 1000])
def test_and_when_parked_runs_stay_warm(warm_runs):
    assert {seed: faults for seed in range(20) if (faults := line_faults(seed, warm_runs))} == {}


@pytest.mark.parametrize(
    ("fix", "without", "fault"),
    [
        ("flowkit.runs.limit_usage.count_taken", lambda *_: 0, "a step passed its concurrency"),
        ("flowkit.runs.transitions.queue_run", lambda *_: None, "a run passed its concurrency"),
        ("flowkit.runs.limit_usage.count_start", lambda *_: None, "a step passed its rate"),
        ("flowkit.runs.limit_usage.count_start", lambda *_: None, "a run passed its rate"),
        ("flowkit.engine.steps.transactional.refuse_deadlock", lambda *_: None, "has not ended"),
    ],
)
def test_the_trial_fails_without_a_fix(monkeypatch, fix, without, fault):
    monkeypatch.setattr(fix, without)
    assert any(fault in found for seed in range(300) for found in line_faults(seed))
