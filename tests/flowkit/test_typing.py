import pytest

from tools.harness.processes import ROOT, command


@pytest.mark.slow
def test_mypy_accepts_right_wirings_and_the_examples_and_rejects_each_wrong_one():
    files = [
        *(f"tests/flowkit/wirings/{name}.py" for name in ("right", "wrong")),
        *(f"examples/{name}.py" for name in ("agent_loop", "incremental_build", "team")),
    ]
    checked = command("mypy", "--strict", *files, cwd=ROOT, timeout=170)
    assert checked.stdout == "Success: no issues found in 5 source files\n"
