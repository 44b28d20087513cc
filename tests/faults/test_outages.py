import pytest

from tools.evidence.outages import outage, sweep
from tools.harness.faulty_disk import BROKEN, FULL


@pytest.mark.parametrize("error", [FULL, BROKEN])
def test_one_engine_gets_through_a_failure_at_every_write_of_every_commit(tmp_path, error):
    disk, broken = sweep(tmp_path, error)
    assert broken == []
    assert disk.failures > 200


@pytest.mark.parametrize("at", [0, 60, 120, 180])
def test_one_engine_gets_through_an_outage_that_lasts(tmp_path, at):
    disk, broken = outage(tmp_path, FULL, at)
    assert broken == []
    assert disk.failures > 1
