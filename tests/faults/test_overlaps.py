"""Made-up histories of a schedule keep to its overlap policy, and account for every time."""

from collections import Counter

import pytest

from tools.evidence.overlaps import overlap_faults


def test_schedules_keep_to_their_policies():
    seen = Counter()
    assert {seed: faults for seed in range(24) if (faults := overlap_faults(seed, seen))} == {}
    assert seen.keys() == {"skipped: missed", "skipped: overlap", "cancelled"}


@pytest.mark.parametrize(
    ("fix", "without", "fault"),
    [
        ("flowkit.runs.overlap.blocking_run", lambda *_: None, "overlapped"),
        ("projections.flows.links.children", lambda *_: [], "overlapped"),
        ("flowkit.engine.worker.schedules.Schedule._skip", lambda *_, **__: print, "lost in silence"),
    ],
)
def test_the_trial_fails_without_a_fix(monkeypatch, fix, without, fault):
    monkeypatch.setattr(fix, without)
    seeds = range(3, 400, 4) if fault == "overlapped" else range(1, 400, 4)  # Those of `cancel`, or `skip`.
    assert any(fault in found for seed in seeds for found in overlap_faults(seed))
