import pytest

from tools.evidence.power import cut_a_migration, cut_a_prune, cut_the_workload
from tools.evidence.tally import Tally


def test_no_power_cut_breaks_a_promise_of_flows_or_the_square(tmp_path):
    cut_the_workload(tmp_path, tally := Tally(), seed=0, finish_every=4)
    assert tally.broken == []
    assert tally.faults > 40


@pytest.mark.parametrize("version", [1, 2])
def test_a_power_cut_leaves_an_old_square_whole_or_migrated(tmp_path, version):
    cut_a_migration(tmp_path, tally := Tally(), seed=version, version=version)
    assert tally.broken == []
    assert tally.faults > 5


def test_a_power_cut_leaves_each_family_of_runs_whole_or_archived(tmp_path):
    cut_a_prune(tmp_path, tally := Tally(), seed=0)
    assert tally.broken == []
    assert tally.seen["images with 2 runs left to prune"] > 0


def test_without_syncs_the_workload_does_lose_commits(tmp_path):
    cut_the_workload(tmp_path, tally := Tally(), seed=0, syncs=False, finish_every=1000)
    assert any("the log had reached" in promise for promise in tally.broken)


@pytest.mark.parametrize("cut", [cut_a_migration, cut_a_prune])
def test_without_syncs_a_migration_and_a_prune_do_break(tmp_path, cut):
    tally = Tally()
    for seed in range(10):  # An image may keep every unsynced write, by luck.
        (folder := tmp_path / str(seed)).mkdir()
        cut(folder, tally, seed=seed, syncs=False)
        if tally.broken:
            break
    assert tally.broken
