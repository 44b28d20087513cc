"""The large scenarios, at a small size. The script exits with an error on any wrong result."""

import sys

import pytest

from tools.harness.processes import PATIENCE, ROOT, started


@pytest.mark.parametrize(
    ("scenario", "last_row"),
    [("parked", "repeating no step"), ("rounds", "losing no message"), ("fan_out", "those 3 and the sum")],
)
@pytest.mark.slow
def test_a_scenario_gives_the_right_results(scenario, last_row):
    script = ROOT / "tools" / "bench" / "flow_scenarios.py"
    with started(sys.executable, script, "--scale", 0.004, scenario) as process:
        table = process.communicate(timeout=PATIENCE)[0]
    assert (process.returncode, last_row in table.splitlines()[-1]) == (0, True)
