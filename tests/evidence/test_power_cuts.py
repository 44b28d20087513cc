import pytest

from tests.evidence.power import Tally, cut_a_migration, cut_the_workload


def test_no_power_cut_breaks_a_promise_of_flows_or_the_square(tmp_path):
    cut_the_workload(tmp_path, tally := Tally(), seed=0, finish_every=4)
    assert tally.broken == []
    assert tally.faults > 40


@pytest.mark.parametrize("version", [1, 2])
def test_a_power_cut_leaves_an_old_square_whole_or_migrated(tmp_path, version):
    cut_a_migration(tmp_path, tally := Tally(), seed=version, version=version)
    assert tally.broken == []
    assert tally.faults > 5


def test_without_syncs_the_workload_does_lose_commits(tmp_path):
    cut_the_workload(tmp_path, tally := Tally(), seed=0, syncs=False, finish_every=1000)
    assert any("the log had reached" in promise for promise in tally.broken)


def test_without_syncs_a_migration_does_break(tmp_path):
    cut_a_migration(tmp_path, tally := Tally(), seed=0, syncs=False)
    assert tally.broken
