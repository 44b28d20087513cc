"""Made-up concurrent code observes the same in every replay, wherever its run parks or its worker dies."""

import random

import pytest

from tools.evidence.replays import replay_faults
from tools.harness.processes import output_of

NEVER = 10**6


def one_crash(seed, warm_runs=0):
    return replay_faults(seed, [random.Random(seed).randint(2, 25)], warm_runs)


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_replays_observe_what_the_first_run_did(first):
    assert {seed: faults for seed in range(first, first + 10) if (faults := one_crash(seed))} == {}


def test_and_what_a_run_observed_while_it_stayed_warm():
    assert {seed: faults for seed in range(20) if (faults := one_crash(seed, warm_runs=1))} == {}


@pytest.mark.parametrize("seed", [132, 212])
def test_with_a_crash_at_every_commit(seed):
    assert replay_faults(seed) == []


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_under_other_hash_seeds(hash_seed):
    source = "from tools.evidence.replays import replay_faults; print(replay_faults(201, [9]))"
    assert output_of(source, env={"PYTHONHASHSEED": hash_seed}) == "[]"


@pytest.mark.parametrize(
    ("fix", "without"),
    [
        ("flowkit.engine.steps.replay.ReplayGate.has_asked_for_all_before", lambda *_: True),
        ("flowkit.engine.steps.matching.CallMatcher._give_cause", lambda *_: True),
        ("flowkit.engine.steps.nested.NestedRuntime.set_timer", lambda *_: None),
    ],
)
def test_the_trial_fails_without_a_fix(monkeypatch, fix, without):
    monkeypatch.setattr("flowkit.engine.execution.parking._UNCLAIMED_SECONDS", 0.1)
    monkeypatch.setattr(fix, without)
    assert any(replay_faults(seed, [NEVER]) for seed in range(200))
